"""Crops and their positions in the frames. Poses and contours are in the pixels of the whole frames."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from lipspline.kernels import can_use_kernels
from lipspline.vision.contours import View, sample_patches
from lipspline.vision.sampling import downsample_frames, sample_at, to_float

_SPARSE_STEP = 8  # pixels between the samples of a subsampled crop


def prepare_pixels(pixels: Tensor) -> Tensor:
    """Convert `pixels` to float once for torch's ops; the kernels read uint8 directly."""
    return pixels if pixels.dtype == torch.uint8 and can_use_kernels(pixels) else to_float(pixels)


class Crops(NamedTuple):
    """N crops of one size, a frame each."""

    pixels: Tensor  # (N, 1 or 3, h, w), uint8 or float from 0 to 1
    origin: Tensor  # (N, 2) where in the frame the centre of the crop's first pixel lies
    scale: Tensor  # (N, 1) pixels of the frame to one of the crop

    @classmethod
    def from_pixels(cls, pixels: Tensor, origin: Tensor, zoom: Tensor) -> Self:
        return cls(prepare_pixels(pixels), origin, zoom)

    @classmethod
    def whole(cls, frames: Tensor, factor: int = 1) -> Self:
        """All of `frames` `(N, C, H, W)`, downsampled by `factor`."""
        dtype = torch.promote_types(frames.dtype, torch.float32)
        origin = frames.new_full((frames.shape[0], 2), (factor - 1) / 2, dtype=dtype)
        pixels = downsample_frames(frames, factor) if factor > 1 else frames
        return cls.from_pixels(pixels, origin, torch.full_like(origin[:, :1], factor))

    def to_crop_pose(self, pose: Tensor) -> Tensor:
        """`pose` `(N, 4)` in the crops' pixels."""
        return torch.cat([pose[:, :2] - self.origin, pose[:, 2:]], 1) / self.scale

    def to_frame_points(self, points: Tensor) -> Tensor:
        """`points` `(N, P, 2)` of the crops, in the frames' pixels."""
        return torch.addcmul(self.origin[:, None], points, self.scale[:, None])

    def sample_patches(self, pose: Tensor, view: View) -> Tensor:
        """Float patches `(N, C, h, w)` at `pose` `(N, 4)`."""
        return sample_patches(to_float(self.pixels), self.to_crop_pose(pose), view)

    def at(self, points: Tensor) -> Tensor:
        """Values `(N, C, P)` from 0 to 1 at `points` `(N, P, 2)`."""
        return sample_at(self.pixels, *((points - self.origin[:, None]) / self.scale[:, None]).unbind(-1))

    def subsample(self) -> Tensor:
        """A few evenly spread pixels `(N, C, ·, ·)` of each crop, from 0 to 1."""
        return to_float(self.pixels.detach()[..., ::_SPARSE_STEP, ::_SPARSE_STEP])
