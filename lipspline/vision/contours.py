"""Lip contours: their point layout, their measures, and the patches aligned to them.

A ring has 14 points: 0 is the image-left corner, 1 to 6 lie evenly along the upper lip, 7 is the right
corner and 8 to 13 lead back along the lower lip. Points are x, y with the top-left pixel's centre at 0, 0.

A pose `(..., 4)` is the mouth's centre x, y and the vector x, y from its left corner to its right.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import RIGHT_CORNER_INDEX
from lipspline.vision.sampling import make_constant_vector, sanitise_coordinates


class View(NamedTuple):
    """An upright patch centred on the mouth. All three sizes are in patch pixels."""

    height: int
    width: int
    mouth_width: float


MOUTH_WIDTHS = View(1, 1, 1.0)  # the origin is the mouth's centre, and the unit is its width


def compute_norm(vectors: Tensor) -> Tensor:
    """Euclidean length over the last dimension, clamped above zero for use as a divisor."""
    return torch.linalg.vector_norm(vectors, dim=-1).clamp_min(1e-6)


def _resample_lip(lip: Tensor) -> Tensor:
    """`(..., P, 2)` from corner to corner -> `(..., 7, 2)` evenly spaced, without the last corner."""
    for _ in range(3):  # four-point subdivision: a smooth curve through the labels, where chords would cut in
        ends = 2 * lip[..., [0, -1], :] - lip[..., [1, -2], :]
        padded = torch.cat([ends[..., :1, :], lip, ends[..., 1:, :]], -2)
        middle = (9 * (lip[..., :-1, :] + lip[..., 1:, :]) - padded[..., :-3, :] - padded[..., 3:, :]) / 16
        lip = torch.cat([torch.stack([lip[..., :-1, :], middle], -2).flatten(-3, -2), lip[..., -1:, :]], -2)
    sides = lip.diff(dim=-2)
    side_lengths = compute_norm(sides)
    starts = side_lengths.cumsum(-1) - side_lengths
    steps = torch.arange(RIGHT_CORNER_INDEX).to(lip)
    arc_lengths = side_lengths.sum(-1, keepdim=True) * steps / RIGHT_CORNER_INDEX
    covered = ((arc_lengths[..., None] - starts[..., None, :]) / side_lengths[..., None, :]).clamp(0, 1)
    return lip[..., :1, :] + covered @ sides


def resample_lips(ring: Tensor) -> Tensor:
    """A labelled ring `(..., P, 2)`, with its corners at 0 and P/2, as our ring `(..., 14, 2)`."""
    corner = ring.shape[-2] // 2
    upper = ring[..., : corner + 1, :]
    lower = torch.cat([ring[..., corner:, :], ring[..., :1, :]], -2)
    return torch.cat([_resample_lip(upper), _resample_lip(lower)], -2)


def compute_polygon_area(ring: Tensor) -> Tensor:
    """Area `(...)` of `(..., P, 2)`; positive in our point order."""
    x, y = (ring - ring[..., :1, :]).unbind(-1)
    return (x * y.roll(-1, -1) - y * x.roll(-1, -1)).sum(-1) / 2


def compute_polygon_distance(points: Tensor, ring: Tensor) -> Tensor:
    """Distance `(..., N)` from each of `(..., N, 2)` to the closed polygon `(..., P, 2)`."""
    sides = (ring.roll(-1, -2) - ring)[..., None, :, :]
    offsets = points[..., :, None, :] - ring[..., None, :, :]  # (..., N, P, 2)
    along = ((offsets * sides).sum(-1) / compute_norm(sides).square()).clamp(0, 1)
    return compute_norm(offsets - along[..., None] * sides).amin(-1)


def compute_contour_error(fitted: Tensor, labelled: Tensor, labelled_outer: Tensor | None = None) -> Tensor:
    """Mean distance `(...)` from labelled points to the fitted polygon, in labelled mouth widths.

    For an inner contour, `labelled_outer` gives the corners.
    """
    outer = labelled if labelled_outer is None else labelled_outer
    width = compute_norm(outer[..., outer.shape[-2] // 2, :] - outer[..., 0, :])
    return compute_polygon_distance(labelled, fitted).mean(-1) / width


def compute_mouth_pose(outer: Tensor) -> Tensor:
    """Pose `(..., 4)` of the ring `(..., 14, 2)`."""
    return torch.cat([outer.mean(-2), outer[..., RIGHT_CORNER_INDEX, :] - outer[..., 0, :]], -1)


def _rotate_and_scale(points: Tensor, factor: Tensor) -> Tensor:
    """Complex product of `(..., P, 2)` and `(..., 2)`. Not a matmul, which autocast and TF32 would round."""
    (x, y), (cos, sin) = points.unbind(-1), factor[..., None, :].unbind(-1)
    return torch.stack([(x * cos).addcmul_(y, sin, value=-1), (x * sin).addcmul_(y, cos)], -1)


def _shift(points: Tensor, x: float, y: float) -> Tensor:
    return points if x == y == 0 else torch.stack([points[..., 0] + x, points[..., 1] + y], -1)


def map_to_image(points: Tensor, pose: Tensor, view: View) -> Tensor:
    """Patch pixels `(..., P, 2)` to image pixels."""
    centred = _shift(points, (1 - view.width) / 2, (1 - view.height) / 2)
    return _rotate_and_scale(centred, pose[..., 2:] / view.mouth_width) + pose[..., None, :2]


def map_to_patch(points: Tensor, pose: Tensor, view: View) -> Tensor:
    """Image pixels `(..., P, 2)` to patch pixels."""
    inverse = torch.stack([pose[..., 2], -pose[..., 3]], -1) / compute_norm(pose[..., 2:]).square()[..., None]
    centred = _rotate_and_scale(points - pose[..., None, :2], inverse * view.mouth_width)
    return _shift(centred, (view.width - 1) / 2, (view.height - 1) / 2)


def _make_offsets(pixels: int, mouth_width: float, like: Tensor) -> Tensor:
    """`(pixels,)` mouth widths from the middle of a patch's row or column to each of its pixels."""
    extent = (pixels - 1) / 2 / mouth_width
    return torch.linspace(-extent, extent, pixels, device=like.device, dtype=like.dtype)


def sample_patches(images: Tensor, pose: Tensor, view: View) -> Tensor:
    """Bilinear patches `(N, C, h, w)` of images `(N, C, H, W)` at poses `(N, 4)`; edges are repeated."""
    height, width = images.shape[-2:]
    centre, right = sanitise_coordinates(pose, images).unflatten(1, (2, 2, 1)).unbind(1)  # (N, xy, 1)
    down = torch.stack([-right[:, 1], right[:, 0]], 1)
    rows, columns = (_make_offsets(size, view.mouth_width, pose) for size in (view.height, view.width))
    to_grid = make_constant_vector(pose, 2 / width, 2 / height)[:, None]
    along = torch.addcmul(centre + 0.5, columns, right) * to_grid - 1
    grid = along[:, :, None] + (rows * down * to_grid)[..., None]  # (N, xy, h, w): long rows vectorise
    return F.grid_sample(images, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False)
