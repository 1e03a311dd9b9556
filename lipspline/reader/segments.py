"""From labelled segments to the windows of a word model: with context, and at refined times."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.features import FeatureSet
from lipspline.search.background import compute_held_out_means
from lipspline.search.frames import (
    MAX_MARGIN_SECONDS,
    Frames,
    Lattice,
    Spans,
    compute_movement,
    fit_window_curves,
    iter_windows,
    resample_clips,
    sum_over_spans,
)
from lipspline.search.spans import embed_windows, make_embedding
from lipspline.words.chunks import index_fields
from lipspline.words.classifier import Summaries
from lipspline.words.default.warped import WarpedSplineClassifier
from lipspline.words.default.warps import Curves
from lipspline.words.training import Moments

_MIN_FRAME_SHIFT_SECONDS = 1 / 30
_SEPARATOR_SECONDS = 0.3  # of repeated, invisible frames at each end of a recording
_MIN_CONTEXT_SECONDS = 0.12
_PAUSE_RANGE_SECONDS = (0.1, 0.3)  # from a word
_PAUSE_MOVEMENT_FRACTION = 0.17  # of that within the word
_MIN_WINDOW_SECONDS, _MAX_RUNNING_PADDING_SECONDS = 0.44, 0.08  # In running speech, context is other words.
_REFINEMENT_STEPS = (2, 2, 1)  # Frames between the candidate ends of a window, in each iteration.
_CANDIDATE_RADIUS = 2  # steps
_SHIFT_PENALTY = 1.0  # per squared second, on the scale of a cosine
_DURATION_PENALTY = 0.5  # per squared log ratio


class Context(NamedTuple):
    """The recordings of N segments, concatenated into one."""

    frames: Frames
    spans: Spans
    has_context: Tensor  # (N,) whether a segment has visible frames on both sides.


def estimate_frame_shift(features: FeatureSet) -> float:
    """Seconds between the frames of the search: the segments' median frame period, within a limit."""
    periods = (features.durations / (features.lengths - 1))[features.durations > 0]
    if not len(periods):
        return 1 / DEFAULT_FPS
    return max(1 / round(1 / float(periods.median()), 2), _MIN_FRAME_SHIFT_SECONDS)


def move_segments(
    features: FeatureSet, start_shifts: Tensor | float, end_shifts: Tensor | float
) -> FeatureSet:
    """Move the segments' ends by seconds `(N,)`, within their recordings and not into excluded segments."""
    whole, indices = features.whole_recordings, features.recording_indices
    rates = ((whole.lengths - 1) / whole.durations.clamp_min(1e-6))[indices]
    starts, stops = features.starts, features.starts + features.lengths
    first_rows, stop_rows = whole.starts[indices], (whole.starts + whole.lengths)[indices]
    if len(features.deselected_rows):
        excluded_starts, excluded_stops = features.deselected_rows.T.sort().values
        before = excluded_stops[(torch.searchsorted(excluded_starts.contiguous(), starts) - 1).clamp_min(0)]
        following = torch.searchsorted(excluded_stops.contiguous(), stops, right=True)
        after = excluded_starts[following.clamp_max(len(excluded_starts) - 1)]
        first_rows = first_rows.maximum(before.minimum(starts).where(excluded_starts[0] < starts, 0))
        stop_rows = stop_rows.minimum(after.maximum(stops).where(following < len(excluded_starts), stop_rows))
    starts = (starts + (start_shifts * rates).round().long()).clamp(first_rows, stop_rows - 1)
    stops = (stops + (end_shifts * rates).round().long()).clamp(starts + 1, stop_rows)
    return replace(features, starts=starts, lengths=stops - starts)


def read_context(features: FeatureSet, frame_shift: float, device: torch.device) -> Context:
    padding, frame_count = round(_SEPARATOR_SECONDS / frame_shift), 0
    recordings, bounds = [], torch.zeros(len(features), 2, dtype=torch.int64)
    for index in range(len(features.recordings)):
        sequence, segment_indices, segment_frames, _ = features.get_recording(index)
        recordings.append(resample_clips(index_fields(sequence, None), frame_shift, padding))
        times = sequence.times[segment_frames - torch.tensor([0, 1])]
        bounds[segment_indices] = (
            frame_count + padding + (times / frame_shift).round().long() + torch.tensor([0, 1])
        )
        frame_count += recordings[-1].features.shape[1]
    frames = Frames(*(torch.cat(field, 1).to(device) for field in zip(*recordings, strict=True)))
    starts, stops = bounds.to(device).T
    recording, length = torch.zeros_like(starts), math.ceil(_MIN_CONTEXT_SECONDS / frame_shift)
    sides = Spans(recording, starts - length, starts), Spans(recording, stops, stops + length)
    before, after = (sum_over_spans(frames.visible_mask, side) > length / 2 for side in sides)
    return Context(frames, Spans(recording, starts, stops), before & after)


def is_running_speech(context: Context, frame_shift: float) -> bool:
    """Whether the median word with context lacks a pause on one side."""
    frames, spans = context.frames, index_fields(context.spans, context.has_context)
    deviation = frames.features[frames.visible_mask].std(0) + 1e-9
    movement = compute_movement(frames.features / deviation, frame_shift)
    inside = sum_over_spans(movement, spans) / (spans.stop - spans.start)
    visible_movement = movement.where(frames.visible_mask, torch.inf)[..., None]
    (near, far), minima = (round(seconds / frame_shift) for seconds in _PAUSE_RANGE_SECONDS), []
    for start in (spans.start - far, spans.stop + near):
        side = Spans(spans.recording, start, start + max(1, far - near))
        minima.append(torch.cat([window.amin((1, 2)) for _, window in iter_windows(visible_movement, side)]))
    return bool((torch.maximum(*minima) / inside.clamp_min(1e-12)).median() > _PAUSE_MOVEMENT_FRACTION)


def find_adjoining(spans: Spans) -> Tensor:
    """A mask `(N,)` of the `spans` of one recording that touch or overlap the previous or the next."""
    starts, order = spans.start.sort()
    touches = spans.stop[order[:-1]] >= starts[1:]
    return (F.pad(touches, (1, 0)) | F.pad(touches, (0, 1)))[order.argsort()]


def choose_padding(features: FeatureSet, is_running: bool, frame_shift: float) -> float:
    """Seconds of context to add at each end of the segments of `features`, a multiple of `frame_shift`."""
    shortfall = (_MIN_WINDOW_SECONDS - float(features.durations.median()) - frame_shift) / 2
    seconds = min(max(0, shortfall), _MAX_RUNNING_PADDING_SECONDS) if is_running else MAX_MARGIN_SECONDS
    return frame_shift * round(seconds / frame_shift)


def summarise_curves(curves: Curves) -> Summaries:
    """`curves` as the default classifier's `fit` takes them. It reads no moments but the frame count."""
    ones = torch.ones_like(curves.coefficients[:, 0])
    return Summaries(Moments(ones, ones, ones[:, :1]), curves)


def refine_windows(
    context: Context, labels: Tensor, lattice: Lattice, make_classifier: Callable[[], WarpedSplineClassifier]
) -> Spans:
    """Move the ends of each window with context to where it best matches its word's other windows."""
    frames, labelled, movable_mask = context
    movable_mask = movable_mask & (torch.bincount(labels)[labels] > 1)
    windows, rows = labelled, torch.arange(len(labels), device=labels.device)
    offsets = torch.arange(-_CANDIDATE_RADIUS, _CANDIDATE_RADIUS + 1, device=labels.device)
    start_offsets, stop_offsets = torch.cartesian_prod(offsets, offsets).T
    for step in _REFINEMENT_STEPS if movable_mask.any() else ():
        curves = fit_window_curves(frames, windows, lattice)
        classifier = make_classifier().fit(summarise_curves(curves), labels)
        embedding = make_embedding(classifier)
        _, targets = compute_held_out_means(embedding.embed(curves), labels)
        starts = windows.start[:, None] + step * start_offsets * movable_mask[:, None]  # (N, candidates)
        stops = (windows.stop[:, None] + step * stop_offsets * movable_mask[:, None]).maximum(starts + 1)
        candidates = Spans(torch.zeros_like(starts).flatten(), starts.flatten(), stops.flatten())
        directions, log_durations = embed_windows(embedding, frames, candidates, lattice)
        matches = (directions.unflatten(0, starts.shape) * targets[:, None]).sum(2)
        shifts = (starts - labelled.start[:, None]).square() + (stops - labelled.stop[:, None]).square()
        stretches = (log_durations.view_as(starts) - classifier.log_duration[0, labels, None]).square()
        best = (
            matches - _SHIFT_PENALTY * lattice.frame_shift**2 * shifts - _DURATION_PENALTY * stretches
        ).argmax(1)
        windows = Spans(windows.recording, starts[rows, best], stops[rows, best])
    return windows
