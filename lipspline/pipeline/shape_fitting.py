"""`fit_shape`: shape and profile models from a directory of images with landmarks."""

import re
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from lipspline.conventions import Progress
from lipspline.data.corpora.landmarks import read_landmarks
from lipspline.data.storage import files
from lipspline.data.storage.outputs import check_output
from lipspline.data.video import read_clip
from lipspline.errors import InputError
from lipspline.pipeline.extractor import SHAPE_KIND
from lipspline.vision.contours import resample_lips
from lipspline.vision.shapes import fit_shape_models


class _LazyImages(Sequence[Tensor]):
    """Reads each image on access, because a directory of photos may not fit in memory."""

    def __init__(self, paths: Sequence[Path], progress: Progress | None) -> None:
        self.paths = paths
        self.progress = progress

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Tensor:  # type: ignore[override]
        image = read_clip(self.paths[index]).frames[0]
        if self.progress:
            self.progress(index + 1, len(self))
        return image


def fit_shape(
    images: str | Path, output: str | Path, overwrite: bool = False, progress: Progress | None = None
) -> int:
    """Fit and save models of the directory's images that have .pts files. Returns their count."""
    paths, outer_contours, inner_contours = zip(*read_landmarks(Path(images)), strict=True)
    check_output(output, SHAPE_KIND, [images, *Path(images).glob("*.[pP][tT][sS]")], overwrite)
    rings = [torch.stack(list(map(resample_lips, contours))) for contours in (outer_contours, inner_contours)]
    try:
        models = fit_shape_models(_LazyImages(paths, progress), torch.cat(rings, 1))
    except InputError as error:
        if match := re.fullmatch(r"image (\d+): (.*)", str(error)):
            raise InputError(match[2], paths[int(match[1]) - 1]) from error
        raise
    files.save_tensors(output, SHAPE_KIND, models.state_dict(), {"images": len(paths)}, overwrite)
    return len(paths)
