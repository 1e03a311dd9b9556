"""Rebuild the shipped shape and profile models from the faces that `label_with_mediapipe.py` labelled:

python scripts/build_shape_model.py $LIPSPLINE_DATA build/labelled.npz lipspline/weights/shape.safetensors
"""

import sys
from collections import Counter
from pathlib import Path

import torch
from safetensors.torch import save_file
from training_faces import load_faces

from lipspline.conventions import RING_POINT_COUNT
from lipspline.vision.contours import compute_contour_error
from lipspline.vision.point_model import clamp_weights
from lipspline.vision.shapes import fit_shape_models

VIDEO_WEIGHT = 20  # in still images; a video's frames show one person, but only they show speech
CREDIT = (
    "Fitted on the Face Research Lab London and Canada sets (DeBruine, Jones 2017) and on GRID "
    "(Cooke, Barker, Cunningham, Shao 2006), both CC BY 4.0. Smiling faces and GRID are model-labelled."
)


def main(data: Path, model_labelled: Path, output: Path) -> None:
    faces = load_faces(data, model_labelled)
    frame_counts = Counter(faces.names)
    weights = torch.tensor([min(1.0, VIDEO_WEIGHT / frame_counts[name]) for name in faces.names])
    train_mask = ~faces.held_out
    models = fit_shape_models(
        faces.images[train_mask], faces.shapes[train_mask], weights[train_mask], prior_images=0
    )
    save_file(models.state_dict(), output, metadata={"credit": CREDIT})

    outer = faces.shapes[faces.held_out, :RING_POINT_COUNT]
    pose, shape_weights = models.single_points.encode(outer)
    error = compute_contour_error(models.single_points.decode(pose, clamp_weights(shape_weights)), outer)
    print(f"fitted on {int(train_mask.sum())} images; held-out contour error {error.mean():.2%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
