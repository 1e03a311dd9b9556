"""Read images labelled with iBUG .pts files, for fitting shape models."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.data.storage.paths import is_image, list_directory
from lipspline.data.storage.tables import read_text
from lipspline.errors import BadClipsError, InputError

_MOUTH_POINT_COUNT, _OUTER_POINT_COUNT, _FACE_POINT_COUNT = 20, 12, 68
_NUMBER = r"([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)"
_POINT = re.compile(rf"{_NUMBER}\s+{_NUMBER}")
_HEADER = re.compile(r"(?:version\s*:.*|n_points\s*:\s*(\d{1,9}))?\s*[{}]?", re.IGNORECASE)


class LabelledImage(NamedTuple):
    """Both rings start at the image-left corner and run over the upper lip. The top-left pixel is 0, 0."""

    path: Path
    outer: Tensor  # (12, 2) x, y
    inner: Tensor  # (8, 2)


def read_pts(path: str | Path) -> tuple[Tensor, Tensor]:
    """The outer `(12, 2)` and inner `(8, 2)` lips from a file of 68 face points or 20 mouth points."""
    points, declared_count = [], None
    for number, line in enumerate(map(str.strip, read_text(Path(path)).splitlines()), 1):
        if point := _POINT.fullmatch(line):
            points.append([float(point[1]), float(point[2])])
        elif header := _HEADER.fullmatch(line):
            declared_count = int(header[1]) if header[1] else declared_count
        else:
            raise InputError(f"line {number}: expected x and y, as in 36.9 94.2, found {line[:40]!r}", path)
    if declared_count not in (None, len(points)):
        raise InputError(f"n_points is {declared_count}, but {len(points)} points follow", path)
    if len(points) not in (_MOUTH_POINT_COUNT, _FACE_POINT_COUNT):
        raise InputError(f"expected 68 face points or 20 mouth points, found {len(points)}", path)
    mouth = torch.tensor(points[-_MOUTH_POINT_COUNT:]) - 1  # iBUG counts pixels from 1
    if not mouth.isfinite().all() or mouth[0].equal(mouth[_OUTER_POINT_COUNT // 2]):
        raise InputError("the mouth's points do not outline a mouth", path)
    return mouth[:_OUTER_POINT_COUNT], mouth[_OUTER_POINT_COUNT:]


def read_landmarks(directory: str | Path) -> list[LabelledImage]:
    """Each NAME.pts in `directory`, with the image of the same name. Unlabelled images are skipped."""
    files, images = list_directory(Path(directory)), defaultdict(list)
    for image in filter(is_image, files):
        images[image.stem].append(image)
    labelled_images, errors = [], []
    for file in (file for file in files if file.suffix.lower() == ".pts"):
        try:
            if len(images[file.stem]) != 1:
                raise InputError(f"expected one image of the same name, found {len(images[file.stem])}", file)
            labelled_images.append(LabelledImage(images[file.stem][0], *read_pts(file)))
        except InputError as error:
            errors.append(error)
    if errors or not labelled_images:
        raise BadClipsError(errors) if errors else InputError("no .pts files in it", directory)
    return labelled_images
