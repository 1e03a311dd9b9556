"""Ragged batches of feature sequences, in the one form that the word models work on."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.checks import check_shape
from lipspline.conventions import DEFAULT_FPS
from lipspline.errors import InputError


class FeatureSequence(NamedTuple):
    """Checked clips. Padding and missing frames have weight 0, and their features and times are 0."""

    features: Tensor  # (N, T, F), float32 or float64
    times: Tensor  # (N, T) seconds
    weights: Tensor  # (N, T) in [0, 1]


def make_sequences(
    features: Tensor,
    lengths: Tensor | None = None,
    times: Tensor | None = None,
    weights: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> FeatureSequence:
    """Check shapes, and give weight 0 to frames that are past `lengths` or hold a NaN or an infinity.

    The result has `dtype` (the features' by default), or float32 in place of anything narrower.
    """
    check_features(features)
    clip_count, frame_count = features.shape[:2]
    check_shape("lengths", lengths, (clip_count,))
    check_shape("times", times, (clip_count, frame_count))
    check_shape("weights", weights, (clip_count, frame_count))

    features = features.to(torch.promote_types(dtype or features.dtype, torch.float32))
    frame_indices = torch.arange(frame_count, device=features.device)
    times = frame_indices.to(features) / DEFAULT_FPS if times is None else times.to(features)
    times = times.expand(clip_count, frame_count)
    weights = torch.ones_like(times) if weights is None else weights.to(features)
    valid_mask = features.isfinite().all(-1) & times.isfinite() & (weights > 0)
    if lengths is not None:
        valid_mask = valid_mask & (frame_indices < lengths.to(features.device)[:, None])
    features = features.where(valid_mask[..., None], 0)
    return FeatureSequence(features, times.where(valid_mask, 0), weights.where(valid_mask, 0))


def check_features(features: Tensor) -> None:
    """Reject `features` that are not (N, T, F) with T, F > 0."""
    if features.ndim != 3 or 0 in features.shape[1:]:
        raise InputError(f"features: expected shape (clips, frames, features), got {tuple(features.shape)}")


def close_gaps(clips: FeatureSequence) -> FeatureSequence:
    """Move each clip's frames of weight 0 behind the others, which keep their order."""
    valid_mask = clips.weights > 0
    gap_rank = valid_mask.sum(1, keepdim=True) + (~valid_mask).cumsum(1)
    destination = torch.where(valid_mask, valid_mask.cumsum(1), gap_rank) - 1
    return FeatureSequence(
        clips.features.scatter(1, destination[..., None].expand_as(clips.features), clips.features),
        clips.times.scatter(1, destination, clips.times),
        clips.weights.scatter(1, destination, clips.weights),
    )


def compute_clip_means(clips: FeatureSequence) -> Tensor:
    """Each clip's weighted mean over time, (N, F); 0 for a clip with no frames."""
    weights = clips.weights[..., None]
    return (clips.features * weights).sum(1) / weights.sum(1).clamp_min(1e-12)


def get_time_span(clips: FeatureSequence) -> tuple[Tensor, Tensor]:
    """Times of each clip's first and last frame of positive weight, each (N, 1); 0 if it has none."""
    valid_mask = clips.weights > 0
    has_frames = valid_mask.any(1, keepdim=True)
    first = clips.times.where(valid_mask, torch.inf).amin(1, keepdim=True)
    last = clips.times.where(valid_mask, -torch.inf).amax(1, keepdim=True)
    return first.where(has_frames, 0), last.where(has_frames, 0)


def interpolate_features(clips: FeatureSequence, times: Tensor) -> Tensor:
    """Features at `times` (N, L), (N, L, F): linear between frames of positive weight, constant outside."""
    features, frame_times, weights = close_gaps(clips)
    valid_mask = weights > 0
    preceding_count = ((frame_times[:, None] <= times[..., None]) & valid_mask[:, None]).sum(-1)  # (N, L)
    before = (preceding_count - 1).clamp_min(0)
    after = preceding_count.minimum(valid_mask.sum(1, keepdim=True) - 1).clamp_min(0)
    start, end = frame_times.gather(1, before), frame_times.gather(1, after)
    fraction = ((times - start) / (end - start).where(end > start, 1)).clamp(0, 1)
    low, high = (features.gather(1, i[..., None].expand(-1, -1, features.shape[2])) for i in (before, after))
    return low + fraction[..., None] * (high - low)
