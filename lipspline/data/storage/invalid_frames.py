"""Validate a clip's features, and detect the unmarked failures of an external tracker.

Each clip is tested by itself, so the result is the same in training and in prediction.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.errors import InputError
from lipspline.words.sequences import FeatureSequence

_MIN_FRAME_COUNT = 4  # Fewer frames give no estimate of the step size.
_MIN_WIDE_FEATURE_COUNT = 8  # So many features are rarely all equal by chance.
_MAX_STEPS_IF_WIDE, _MAX_STEPS_IF_NARROW = 1.5, 3.0  # Distance to a valid frame, in large steps.
_LARGE_STEP_QUANTILE = 0.9
_SPARSE_ZERO_FRACTION = 0.5  # In sparser features, such as counts, a frame of zeros is valid.
_MAX_OUTLIER_FRACTION = 0.25
_BRIEF_OUTLIER_RATIO, _OUTLIER_RATIO = 20.0, 1000.0  # To the largest distance of an inlier from the median.
_MAX_BRIEF_FRAME_COUNT = 2  # A longer run may be the word itself, in a clip that is otherwise still.


def to_array(values: Any, dtype: type = np.float32) -> np.ndarray:
    return np.asarray(values.detach().cpu().double() if isinstance(values, Tensor) else values, dtype)


def validate_clip(name: str, values: Any, times: Any, weights: Any, *, is_external: bool) -> FeatureSequence:
    """Check shapes and ranges. Frames with a missing value get weight 0, as do external dropouts."""
    values = to_array(values)
    if values.ndim < 2 or values.size == 0:
        raise InputError(f"expected features of shape (frames, features), received {values.shape}", name)
    values, frame_count = values.reshape(len(values), -1), len(values)
    times = np.arange(frame_count) / DEFAULT_FPS if times is None else to_array(times, np.float64)
    weights = np.ones(frame_count, np.float32) if weights is None else to_array(weights)
    for label, array in (("times", times), ("weights", weights)):
        if array.shape != (frame_count,):
            raise InputError(f"expected {label} of shape ({frame_count},), received {array.shape}", name)
    if not (np.isfinite(times).all() and (times[1:] > times[:-1]).all()):
        raise InputError("each frame needs a time, later than that of the frame before", name)
    if ((weights < 0) | (weights > 1)).any():
        raise InputError("weights must lie between 0 and 1", name)
    valid_mask = np.isfinite(values).all(1) & np.isfinite(weights)
    if not valid_mask.any():
        raise InputError("every frame has a missing value", name)
    if is_external:
        valid_mask &= ~_find_invalid_frames(values, valid_mask & (weights > 0))
    if not valid_mask.all():
        values, weights = np.where(valid_mask[:, None], values, 0), np.where(valid_mask, weights, 0)
    return FeatureSequence(*(torch.tensor(array) for array in (values, times, weights)))


def _find_invalid_frames(values: np.ndarray, valid_mask: np.ndarray) -> np.ndarray:
    """`(T,)` bool: the frames of `values` `(T, F)` within `valid_mask` `(T,)` that are not measurements."""
    invalid_mask = np.zeros(len(values), bool)
    rows = np.flatnonzero(valid_mask)
    frames = values[rows].astype(np.float64)
    is_constant = (frames == frames[:, :1]).all(1) & (frames.shape[1] > 1)
    invalid_mask[rows[~is_constant]] = _find_outliers(frames[~is_constant])
    if is_constant.any():
        inliers = frames[~is_constant & ~invalid_mask[rows]]
        invalid_mask[rows[is_constant]] = _find_fill_values(frames[is_constant, 0], inliers)
    invalid_mask[rows[~is_constant]] |= _find_missed_points(frames[~is_constant])
    return invalid_mask


def _find_missed_points(frames: np.ndarray) -> np.ndarray:
    """The frames with a point at (0, 0), the usual mark of a missed point, far from its other positions."""
    is_zero = frames == 0
    is_missed = np.zeros_like(is_zero)
    for column in np.flatnonzero(is_zero.any(0) & (2 * is_zero.sum(0) < len(frames) - _MIN_FRAME_COUNT)):
        positions = frames[~is_zero[:, column], column]
        step = np.quantile(np.abs(np.diff(positions)), _LARGE_STEP_QUANTILE)
        is_missed[:, column] = is_zero[:, column] & (
            0 < _BRIEF_OUTLIER_RATIO * step < np.abs(positions).min()
        )
    return (is_missed[:, 1:] & is_missed[:, :-1]).any(1)


def _find_fill_values(constants: np.ndarray, inliers: np.ndarray) -> np.ndarray:
    """Whether a frame filled with each of `constants`, such as 0 or -1, is far from all `inliers`."""
    if len(inliers) < _MIN_FRAME_COUNT - 1 or (inliers == 0).mean() >= _SPARSE_ZERO_FRACTION:
        return np.zeros(len(constants), bool)
    step = np.quantile(np.linalg.norm(np.diff(inliers, axis=0), axis=1), _LARGE_STEP_QUANTILE)
    max_steps = _MAX_STEPS_IF_WIDE if inliers.shape[1] >= _MIN_WIDE_FEATURE_COUNT else _MAX_STEPS_IF_NARROW
    unique_constants, indices = np.unique(constants, return_inverse=True)
    distances = np.array([np.linalg.norm(inliers - value, axis=1).min() for value in unique_constants])
    return (distances > max_steps * step)[indices] & (step > 0)


def _find_outliers(frames: np.ndarray) -> np.ndarray:
    """The frames beyond a wide gap in the distances from the median. Continuous motion leaves no gap."""
    if len(frames) < _MIN_FRAME_COUNT:
        return np.zeros(len(frames), bool)
    distances = np.linalg.norm(frames - np.median(frames, 0), axis=1)
    largest = np.sort(distances)[-int(_MAX_OUTLIER_FRACTION * len(frames)) - 1 :]
    for index in np.flatnonzero((largest[1:] > _BRIEF_OUTLIER_RATIO * largest[:-1]) & (largest[:-1] > 0)):
        is_outlier = distances > largest[index]
        run_lengths = np.diff(np.flatnonzero(np.diff(is_outlier, prepend=False, append=False)))[::2]
        if (
            run_lengths.max() <= _MAX_BRIEF_FRAME_COUNT
            or largest[index + 1] > _OUTLIER_RATIO * largest[index]
        ):
            return is_outlier
    return np.zeros(len(frames), bool)
