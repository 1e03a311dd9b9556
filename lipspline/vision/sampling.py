"""Validating, converting, downsampling and sampling images."""

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.errors import InputError
from lipspline.kernels import can_use_kernels, needs_gradient
from lipspline.kernels.checked import register_fast_path
from lipspline.precision import promote_to_float32

LUMA = (0.299, 0.587, 0.114)  # of red, green and blue
_MAX_INT16_FACTOR = 11  # 11² × 255 < 2¹⁵


def make_constant_vector(like: Tensor, *values: float) -> Tensor:
    """A vector made on the device of `like`, since a copy from the host would synchronise."""
    return torch.stack([like.new_full((), value) for value in values])


def to_grey(images: Tensor) -> Tensor:
    """Luma `(..., 1, H, W)` of `(..., C, H, W)`, with C 1 or 3."""
    if images.shape[-3] == 1:
        return images
    red, green, blue = images.split(1, -3)
    return (LUMA[0] * red).add_(green, alpha=LUMA[1]).add_(blue, alpha=LUMA[2])


def to_float(images: Tensor) -> Tensor:
    """uint8 from 0 to 255, or any float from 0 to 1, as at least float32 from 0 to 1."""
    return images.float().mul_(1 / 255) if images.dtype == torch.uint8 else promote_to_float32(images)


def sanitise_coordinates(coordinates: Tensor, images: Tensor) -> Tensor:
    """Make `coordinates` finite if there will be a backward pass: `grid_sample`'s crashes on a NaN."""
    has_backward = coordinates.requires_grad or images.requires_grad
    return coordinates.nan_to_num(0, 0, 0) if has_backward else coordinates


def sample_at(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Bilinear values `(N, C, ...)` of `(N, C, H, W)` at pixels `x`, `y` `(N, ...)`; edges are repeated."""
    fused = images.dtype == torch.uint8 and can_use_kernels(x) and not needs_gradient(x, y)
    return (_fused if fused else _sample_at)([images, x, y], [])[0]


def _sample_at(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    images, x, y = to_float(rows[0]), *rows[1:]
    height, width = images.shape[-2:]
    grid = torch.stack([(x + (1 - width) / 2) * (2 / width), (y + (1 - height) / 2) * (2 / height)], -1)
    grid = sanitise_coordinates(grid, images).flatten(1, -2)[:, None]
    values = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return [values.reshape(*images.shape[:2], *x.shape[1:])]


def _run_kernel(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    from lipspline.kernels.sampling import sample_points

    return [sample_points(*rows)]


_fused = register_fast_path("sample_at", _sample_at, _run_kernel)


def make_valid_mask(video: Tensor, lengths: Tensor | None) -> Tensor:
    """Check `video` `(B, T, 1 or 3, H, W)`, and return a mask `(B, T)` that is False at its padding."""
    if video.ndim != 5 or video.shape[2] not in (1, 3) or 0 in video.shape:
        raise InputError(f"video: expected shape (B, T, 1 or 3, H, W), received {tuple(video.shape)}")
    if video.dtype != torch.uint8 and not video.is_floating_point():
        raise InputError(f"video: expected uint8, or float from 0 to 1, received {video.dtype}")
    if lengths is None:
        return torch.ones(video.shape[:2], dtype=torch.bool, device=video.device)
    if lengths.shape != video.shape[:1]:
        raise InputError(f"lengths: expected shape ({len(video)},), received {tuple(lengths.shape)}")
    return torch.arange(video.shape[1], device=video.device) < lengths.to(video.device)[:, None]


def downsample_frames(frames: Tensor, factor: int) -> Tensor:
    """Float `(..., C, H // factor, W // factor)` in [0, 1], by averaging uint8 or float frames."""
    scale = 1 / 255 if frames.dtype == torch.uint8 else 1
    if factor > 1:  # integers sum many times faster than `avg_pool2d` averages their floats
        sum_dtype = torch.int16 if factor <= _MAX_INT16_FACTOR else torch.int32
        frames = frames.to(sum_dtype) if frames.dtype == torch.uint8 else promote_to_float32(frames)
        for dim in (-2, -1):
            step = min(factor, frames.shape[dim])
            blocks = frames.narrow(dim, 0, frames.shape[dim] // step * step).unflatten(dim, (-1, step))
            first, *others = blocks.unbind(dim)
            frames = sum(others, first)
            scale /= step
    return promote_to_float32(frames) if scale == 1 else promote_to_float32(frames).mul_(scale)


def downsample_pose(pose: Tensor, factor: int) -> Tensor:
    """`pose` `(..., 4)` in the pixels of frames downsampled by `factor`."""
    return pose if factor == 1 else torch.cat([pose[..., :2] - (factor - 1) / 2, pose[..., 2:]], -1) / factor
