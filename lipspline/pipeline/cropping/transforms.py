"""The geometry of crops: a smooth path through the tracked mouths of each shot, and sampling along it.

Positions are complex, as x + iy in the frame's pixels. Times are seconds.
"""

import math
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.data.media.frames import Box
from lipspline.parallel.threads import limit_op_threads
from lipspline.pipeline.frames import FrameBatch, Roi

_GRID_STEP_SECONDS = 0.02  # Paths are smoothed on this grid.
_WINDOW_DEVIATIONS = 3  # A smoothing window is truncated at this many standard deviations.
_CENTRE_SECONDS, _TILT_SECONDS, _SIZE_SECONDS = 0.07, 0.3, 0.6  # The standard deviations of those windows.
_SLOPE_PRIOR = 0.03  # Keeps a line through a few points from following their noise, in squared deviations.
_MAX_JUMP, _MAX_SPEED = (
    0.5,
    2.0,
)  # Mouth widths, plus mouth widths a second, that a mouth moves within a shot.
_CUT_SHIFT, _CUT_LOG_SCALE = 0.2, np.log(1.15)  # A smaller move or zoom is a cut if the scene changes too.
_PAN_TOLERANCE = 0.6  # Two steps of a pan differ by less than this fraction of the faster.
_MIN_SHOT_SECONDS = 0.15  # A shorter shot with no face is a slip of the tracker.
_WARP_BATCH_PIXELS = 32 * 96 * 96  # More overflow the caches.
_MAX_SAMPLING_STEP = 1.4  # Pixels per crop pixel. A larger region is downsampled first, or it would alias.
_BOX_STEP = 16  # Pixels. Boxes come in few sizes, because each size needs a converter.
_MAX_BOX_RATIO = 1.5  # Of the side of a box around several crops, to that of one.


class MouthPath(NamedTuple):
    """The frames `(n,)` of a clip in which the mouth was found."""

    times: np.ndarray
    centre: np.ndarray
    corner_vector: np.ndarray
    scene: np.ndarray  # The number of abrupt changes of the picture so far.
    typical_width: np.ndarray  # Pixels, of the average mouth in a face of this size; NaN where not measured.

    def select(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(field[index] for field in self))

    @classmethod
    def join(cls, paths: list[Self]) -> Self:
        return cls(*map(np.concatenate, zip(*paths, strict=True)))

    def find_cuts(self) -> np.ndarray:
        """`(n - 1,)`: whether each frame but the first begins another shot."""
        widths = abs(self.corner_vector)
        steps, periods, log_scales = np.diff(self.centre), np.diff(self.times), np.diff(np.log(widths))
        shifts = abs(steps) / np.minimum(widths[1:], widths[:-1])
        has_jumped = shifts > _MAX_JUMP + _MAX_SPEED * periods
        has_shifted = shifts > _CUT_SHIFT
        has_moved = has_shifted | (abs(log_scales) > _CUT_LOG_SCALE)
        is_new_scene = np.diff(self.scene) > 0
        # A fast pan changes the scene too, but its steps resemble each other.
        velocities = steps / periods
        speeds, accelerations = abs(velocities), abs(np.diff(velocities))
        is_similar = accelerations < _PAN_TOLERANCE * np.maximum(speeds[1:], speeds[:-1])
        is_steady = np.append(False, is_similar) | np.append(is_similar, False)
        return (has_jumped | (has_moved & is_new_scene)) & ~(is_steady & has_shifted)

    def split_shots(self) -> list[Self]:
        edges = [0, *(np.flatnonzero(self.find_cuts()) + 1).tolist(), len(self.times)]
        return [self.select(slice(*pair)) for pair in pairwise(edges)]


class SimilarityTransform(NamedTuple):
    """From the pixels of each of T square crops to those of its frame."""

    centre: np.ndarray
    step: np.ndarray  # From one of a crop's pixels to the next on its right.

    def select(self, index: np.ndarray | slice) -> Self:
        return type(self)(*(field[index] for field in self))

    def to_matrices(self, size: int) -> np.ndarray:
        """`(T, 2, 3)`: from x, y, 1 in a crop of `size` pixels a side to x, y in the frame."""
        origin = self.centre - self.step * (size - 1) / 2 * (1 + 1j)
        columns = np.stack([self.step, 1j * self.step, origin], -1)
        return np.stack([columns.real, columns.imag], 1)

    def map_to_crop(self, points: np.ndarray, size: int) -> np.ndarray:
        """Return `points` `(T, P)` of the frames in the crops' pixels."""
        return (points - self.centre[:, None]) / self.step[:, None] + (size - 1) / 2 * (1 + 1j)

    def compute_radii(self, size: int) -> np.ndarray:
        """`(T,)` frame pixels from each crop's centre to the sides of the upright box around it."""
        return size / 2 * (abs(self.step.real) + abs(self.step.imag)) + 1

    def compute_bounds(self, size: int) -> list[tuple[float, float]]:
        """Return the range of y that the crops cover, and then that of x."""
        radii = self.compute_radii(size)
        return [((axis - radii).min(), (axis + radii).max()) for axis in (self.centre.imag, self.centre.real)]

    def compute_roi(self, size: int, frame_size: tuple[int, int]) -> Roi:
        """Return the region of the frame that the crops cover, downsampled as far as they allow."""
        scale = math.ceil(abs(self.step).min() / _MAX_SAMPLING_STEP)
        axes = []
        for (low, high), frame_side in zip(self.compute_bounds(size), frame_size, strict=True):
            # Even starts and sizes: chroma has every other pixel, and FFmpeg rounds odd sizes differently.
            start = int(max(0, min(low, frame_side - 2 * scale))) // 2 * 2
            length = _BOX_STEP * math.ceil(max(1, high - start) / scale / _BOX_STEP)
            length = min(length, (frame_side - start) // (2 * scale) * 2) or 1
            axes.append((start, min(scale * length, frame_side), length))
        starts, sides, lengths = zip(*axes, strict=True)
        return Roi(Box(*starts, *sides), lengths, scale)


def smooth_path(times: np.ndarray, values: np.ndarray, query_times: np.ndarray, seconds: float) -> np.ndarray:
    """Local linear regression with a Gaussian window, which does not lag behind a steady movement.

    Gaps are bridged by straight lines, and the first and last values are held.
    """
    grid = times[0] + _GRID_STEP_SECONDS * np.arange(round((times[-1] - times[0]) / _GRID_STEP_SECONDS) + 1)
    radius = round(_WINDOW_DEVIATIONS * seconds / _GRID_STEP_SECONDS)
    lags = np.arange(-radius, radius + 1) * _GRID_STEP_SECONDS / seconds
    window = np.exp(-(lags**2) / 2)

    def compute_moment(series: np.ndarray, power: int) -> np.ndarray:
        return np.convolve(series, window * lags**power)[radius : radius + len(grid)]

    ones, path = np.ones(len(grid)), np.interp(grid, times, values)
    total = compute_moment(ones, 0)
    mean_lag, mean = compute_moment(ones, 1) / total, compute_moment(path, 0) / total
    covariance = compute_moment(path, 1) / total - mean_lag * mean
    variance = compute_moment(ones, 2) / total - mean_lag**2
    return np.interp(query_times, grid, mean - mean_lag * covariance / (variance + _SLOPE_PRIOR))


def fit_transforms(
    path: MouthPath, scene_changes: np.ndarray, times: np.ndarray, mouth_width: float
) -> SimilarityTransform:
    """Place crops at the ascending `times`, with the average mouth level and `mouth_width` pixels wide.

    Args:
        scene_changes: the times of the frames that differ abruptly from the one before.
    """
    shots = path.split_shots()
    lasting = [
        shot
        for shot in shots
        if np.isfinite(shot.typical_width).any() or np.ptp(shot.times) >= _MIN_SHOT_SECONDS
    ]
    shots = MouthPath.join(lasting or shots).split_shots()
    starts = [
        scene_changes[before.scene[-1]]
        if after.scene[0] > before.scene[-1]
        else (before.times[-1] + after.times[0]) / 2
        for before, after in pairwise(shots)
    ]
    centres, steps = [], []
    for shot, shot_times in zip(shots, np.split(times, np.searchsorted(times, starts)), strict=True):
        # The face's size sets the scale, as speech does not change it. With no face, it is constant.
        sized = shot.select(np.isfinite(shot.typical_width))
        width = np.median(abs(shot.corner_vector))
        if len(sized.times):
            log_widths = np.log(sized.typical_width)
            width = np.exp(smooth_path(sized.times, log_widths, shot_times, _SIZE_SECONDS))
        angles = np.unwrap(np.angle(shot.corner_vector))
        tilt = smooth_path(shot.times, angles, shot_times, _TILT_SECONDS)
        centres.append(smooth_path(shot.times, shot.centre, shot_times, _CENTRE_SECONDS))
        steps.append(width / mouth_width * np.exp(1j * tilt))
    return SimilarityTransform(np.concatenate(centres), np.concatenate(steps))


def warp_frames(frames: FrameBatch, transforms: SimilarityTransform, size: int) -> Tensor:
    """Return a crop of each frame, uint8 `(T, 3, size, size)`. A frame's edge pixels are repeated."""
    batch_size = max(1, _WARP_BATCH_PIXELS // size**2)
    crops = torch.empty(len(frames), 3, size, size, dtype=torch.uint8)
    spans = [
        slice(first, min(first + batch_size, len(frames))) for first in range(0, len(frames), batch_size)
    ]
    while spans:
        span = spans.pop()
        batch = transforms.select(span)
        extent = max(high - low for low, high in batch.compute_bounds(size))
        if extent > _MAX_BOX_RATIO * 2 * batch.compute_radii(size).min():
            middle = (span.start + span.stop) // 2
            spans += [slice(span.start, middle), slice(middle, span.stop)]
            continue
        roi = batch.compute_roi(size, frames.size)
        # `grid_sample` has -1 and 1 at the outer edges of the box.
        matrices = batch.to_matrices(size)
        matrices[:, :, 2] += 0.5 - np.array([roi.box.left, roi.box.top])
        matrices *= 2 / np.array([[roi.box.width], [roi.box.height]])
        matrices[:, :, 2] -= 1
        with limit_op_threads():
            x_step, y_step, origin = torch.from_numpy(matrices.astype(np.float32))[..., None].unbind(2)
            pixel = torch.arange(size, dtype=torch.float32)
            grid = (origin + y_step * pixel)[..., None] + (x_step * pixel)[..., None, :]
            region = torch.from_numpy(frames.read(span, roi)).float()
            sampled = F.grid_sample(
                region, grid.permute(0, 2, 3, 1), padding_mode="border", align_corners=False
            )
            crops[span] = sampled.add_(0.5)
    return crops
