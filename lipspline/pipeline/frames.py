"""Batches of frames, and the regions that are cut from them. Video is converted to RGB only where cut."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.data.media.conversion import VideoPicture
from lipspline.data.media.frames import Box, Frame, make_sampling_grid
from lipspline.data.video import stack_frames

CROP_SIZE = (96, 128)  # The height and width of the networks' input.
SMALL_FRAME_PIXELS = 200 * 160  # Frames up to this area are probably mouth crops, and are converted whole.
_MAX_MOUTH_WIDTH, _MAX_ENLARGED_MOUTH_WIDTH = 60, 56  # In a crop's pixels.
# Frame pixels per crop pixel. There are few values, so that a steady mouth keeps one; 1 resamples nothing.
_SCALES = (0.25, 0.5, 1, *(base * 2**power for power in range(7) for base in (1.5, 2)))
_SHOT_CHANGE_LEVELS, _SHOT_CHANGE_FRACTION = 40, 0.15  # So many sampled pixels change by so many grey levels.


class Roi(NamedTuple):
    """A region of interest: a `box` of the frame, resized to `size` at `scale` frame pixels per pixel."""

    box: Box
    size: tuple[int, int]
    scale: float

    @property
    def origin(self) -> complex:
        """The centre of the region's first pixel in the frame, as x + iy."""
        return complex(self.box.left, self.box.top) + (self.scale - 1) / 2 * (1 + 1j)

    @classmethod
    def around_mouth(cls, centre: complex, mouth_width: float, frame_size: tuple[int, int]) -> Self:
        """The region for one crop of a mouth at `centre`. It is smaller than a crop if the frame is."""
        for scale in _SCALES:
            if mouth_width <= scale * (_MAX_MOUTH_WIDTH if scale >= 1 else _MAX_ENLARGED_MOUTH_WIDTH):
                break
        step = 1 if scale == 1 else 4  # So many crop pixels span whole samples of the chroma planes.
        axes = []
        for middle, frame_side, crop_side in zip(
            (centre.imag, centre.real), frame_size, CROP_SIZE, strict=True
        ):
            size = min(crop_side, int(frame_side / scale) // step * step) or 1
            side = min(frame_side, math.ceil(size * scale))
            axes.append((int(min(max(middle - side / 2, 0), frame_side - side)) // 2 * 2, side, size))
        starts, sides, sizes = zip(*axes, strict=True)
        return cls(Box(*starts, *sides), sizes, scale)

    @classmethod
    def whole_frame(cls, frame_size: tuple[int, int], scale: float | None = None) -> Self:
        """All of a frame, by default at a `scale` that fits it into one crop."""
        if scale is None:
            scale = max(frame_size[0] / CROP_SIZE[0], frame_size[1] / CROP_SIZE[1])
            scale = 1 if 0.5 < scale <= 1 else scale
        size = max(1, round(frame_size[0] / scale)), max(1, round(frame_size[1] / scale))
        return cls(Box(0, 0, *frame_size), size, scale)


class FrameBatch:
    """Consecutive frames of one size.

    Args:
        frames: uint8 RGB `(T, 3, H, W)` with any strides, or a list of pictures or `(3, H, W)` arrays.
    """

    def __init__(self, frames: np.ndarray | list[VideoPicture | np.ndarray]) -> None:
        self.frames = frames
        first = frames[0]
        self.size: tuple[int, int] = first.size if isinstance(first, VideoPicture) else first.shape[1:]

    @classmethod
    def from_decoded(cls, frames: Sequence[Frame]) -> Self:
        first = frames[0].pixels
        if isinstance(first, VideoPicture) and math.prod(first.size) > SMALL_FRAME_PIXELS:
            return cls([frame.pixels for frame in frames])  # type: ignore[misc]
        return cls(stack_frames(frames))

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def pixel_count(self) -> int:
        return len(self.frames) * self.size[0] * self.size[1]

    def select(self, indices: np.ndarray) -> "FrameBatch":
        frames = self.frames
        return FrameBatch(
            [frames[index] for index in indices] if isinstance(frames, list) else frames[indices]
        )

    def cut(self, span: slice, box: Box, out: np.ndarray) -> None:
        """Fill `out` `(n, 3, h, w)` with the `box` of the n frames in `span`, resized to fit."""
        if isinstance(self.frames, np.ndarray):
            region = self.frames[(span, slice(None), *box.index)]
            if region.shape != out.shape:
                region = resize_frames(torch.from_numpy(region.copy(order="K")), out.shape[2:]).numpy()
            out[...] = region
            return
        for frame, target in zip(self.frames[span], out, strict=True):
            if isinstance(frame, VideoPicture):
                target[...] = frame.read_region(box, target.shape[1:]).transpose(2, 0, 1)
            else:
                FrameBatch(frame[None]).cut(slice(None), box, target[None])

    def read(self, span: slice, roi: Roi) -> np.ndarray:
        """Return `roi` of the frames in `span`: uint8 `(n, 3, h, w)`, with the channels last in memory."""
        pixels = np.empty((len(self.frames[span]), *roi.size, 3), np.uint8).transpose(0, 3, 1, 2)
        self.cut(span, roi.box, pixels)
        return pixels

    def sample_pixels(self) -> np.ndarray:
        """Return the brightness of a sparse grid in each frame: int16 `(T, P)`, from 0 to 255."""
        index = (..., 1, *make_sampling_grid(*self.size))
        if isinstance(self.frames, np.ndarray):
            return self.frames[index].astype(np.int16).reshape(len(self), -1)
        grids = [
            frame.sample_brightness() if isinstance(frame, VideoPicture) else frame[index]
            for frame in self.frames
        ]
        return np.array(grids, np.int16).reshape(len(self), -1)


def resize_frames(frames: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize uint8 `(N, 3, H, W)`. Only the CPU interpolates integers, which is many times faster."""
    if frames.shape[2:] == size:
        return frames
    resized = F.interpolate(
        frames if frames.is_cpu else frames.float(), size, mode="bilinear", antialias=True
    )
    return resized if frames.is_cpu else resized.round_().byte()


def detect_shot_change(samples: np.ndarray, earlier: np.ndarray) -> np.ndarray:
    """`(T,)`: whether each frame's `samples` `(T, P)` show another scene than the `earlier` samples."""
    return (abs(samples - earlier) > _SHOT_CHANGE_LEVELS).sum(1) > _SHOT_CHANGE_FRACTION * samples.shape[1]


def detect_cuts(samples: np.ndarray, previous_samples: np.ndarray | None) -> np.ndarray:
    """`(T,)`: whether each frame differs abruptly from the one before, which may end the previous batch."""
    first = samples[:1] if previous_samples is None else previous_samples[-1:]
    return detect_shot_change(samples, np.concatenate([first, samples[:-1]]))
