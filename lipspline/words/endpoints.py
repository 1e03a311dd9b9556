"""End points and normalised time (Wang 2008, section IV). Each clip is handled by itself."""

import torch
from torch import Tensor

from lipspline.words.sequences import FeatureSequence, close_gaps, compute_clip_means, get_time_span

THRESHOLD = 0.1  # a significant change, as a fraction of the clip's largest


def find_endpoints(clips: FeatureSequence, threshold: float = THRESHOLD) -> tuple[Tensor, Tensor]:
    """Return the times at which the word starts and ends, each (N, 1) seconds.

    It starts at the frame before the first significant change from the clip's first frame, and ends at the
    frame after the last one from its last frame, so a clip that moves from the outset loses nothing.
    Change is the distance over all features, each in units of its frame-to-frame steps in this clip,
    times its autocorrelation: units then do not matter, nor do features that are white noise. A still
    clip is not trimmed.
    """
    features, times, weights = close_gaps(clips)
    features = features.detach()
    valid_mask = weights > 0
    frame_indices = torch.arange(valid_mask.shape[1], device=valid_mask.device)
    last_index = (valid_mask.sum(1, keepdim=True) - 1).clamp_min(0)
    steps = (features.diff(dim=1).square() * valid_mask[:, 1:, None]).sum(1, keepdim=True)  # (N, 1, F)
    rounding = 1e-12 * features.square().sum(1, keepdim=True) + 1e-30
    centred = features - compute_clip_means(clips).detach()[:, None]
    variation = (centred.square() * valid_mask[..., None]).sum(1, keepdim=True)
    autocorrelation = (1 - steps / (2 * variation)).clamp_min(0)
    salience = torch.where(steps > rounding, autocorrelation.square() / steps, 0)

    def differs_from(reference: Tensor) -> Tensor:
        change = ((features - reference).square() * salience).sum(-1) * valid_mask
        return change > threshold**2 * change.amax(1, keepdim=True)

    final = features.gather(1, last_index[..., None].expand_as(steps))
    start = (
        frame_indices.where(differs_from(features[:, :1]), frame_indices.shape[0]).amin(1, keepdim=True) - 1
    )
    end = frame_indices.where(differs_from(final), -1).amax(1, keepdim=True) + 1
    has_movement = start < end
    return times.gather(1, start.where(has_movement, 0)), times.gather(1, end.where(has_movement, last_index))


def normalise_time(clips: FeatureSequence, endpoints: bool = True) -> FeatureSequence:
    """Rescale the times of `clips` to run from 0 to 1, with weight 0 outside that range.

    The range is the word between its `endpoints`, or else the whole clip. A single frame lies at 0.5.
    """
    start, end = find_endpoints(clips) if endpoints else get_time_span(clips)
    valid_mask = (clips.weights > 0) & (clips.times >= start) & (clips.times <= end)
    has_duration = end > start
    times = ((clips.times - start) / (end - start).where(has_duration, 1)).where(has_duration, 0.5)
    return FeatureSequence(
        clips.features * valid_mask[..., None], times * valid_mask, clips.weights * valid_mask
    )
