"""The labelled faces that the shipped models are fitted on, and the held-out people."""

import json
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT
from lipspline.vision.contours import View, compute_mouth_pose, map_to_image, map_to_patch, resample_lips


class Faces(NamedTuple):
    images: Tensor  # (N, 3, 224, 224) uint8
    shapes: Tensor  # (N, 28, 2): the outer ring, then the inner
    names: list[str]  # set/file; the frames of one video share a name
    held_out: Tensor  # (N,) bool: never fitted on


def compute_opening(inner: Tensor) -> Tensor:
    """The vector `(..., 2)` from the upper lip's middle to the lower's, in rings `(..., 14, 2)`."""
    return inner[..., 10:12, :].mean(-2) - inner[..., 3:5, :].mean(-2)


def list_held_out_people(data: Path) -> set[str]:
    """File names of every fifth person of lips-london; the smiling set uses the same names."""
    return set(sorted(json.loads((data / "lips-london/lips.json").read_text()))[::5])


def load_faces(data: Path, model_labelled: Path) -> Faces:
    """lips-london with its authors' points; the other faces as `label_with_mediapipe.py` labelled them."""
    stored = np.load(model_labelled)
    names = stored["names"].tolist()
    shapes = torch.cat([resample_lips(torch.from_numpy(stored[ring])) for ring in ("outer", "inner")], 1)
    people = list_held_out_people(data)
    held_out = torch.tensor([Path(name).name in people for name in names])
    labels = json.loads((data / "lips-london/lips.json").read_text())
    london = torch.tensor([names.index(f"lips-london/{file}") for file in labels])
    reference = resample_lips(torch.tensor([[rings["outer"], rings["inner"]] for rings in labels.values()]))
    # MediaPipe draws the outer contour a little inside where people do, so its mean offset is subtracted.
    pose, unit_view = compute_mouth_pose(shapes[:, :RING_POINT_COUNT]), View(1, 1, 1)
    outer = map_to_patch(shapes[:, :RING_POINT_COUNT], pose, unit_view)
    offset = (map_to_patch(reference[:, 0], pose[london], unit_view) - outer[london])[~held_out[london]].mean(
        0
    )
    shapes[:, :RING_POINT_COUNT] = map_to_image(outer + offset, pose, unit_view)
    shapes[london] = reference.flatten(1, 2)
    return Faces(torch.from_numpy(stored["images"]).permute(0, 3, 1, 2), shapes, names, held_out)
