"""Recordings at a fixed frame rate, and the lattice of their spans that may be words."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.words.chunks import make_batch_slices
from lipspline.words.default.warps import CURVE_SIZE, Curves, fit_span_curves
from lipspline.words.normalising import normalise_word
from lipspline.words.sequences import FeatureSequence, close_gaps

MAX_GAP_SECONDS = 0.3  # A longer interval without a mouth is not interpolated.
MAX_MARGIN_SECONDS = 0.2  # The lips move this long before and after the sound of an isolated word.
_TIME_TOLERANCE_SECONDS = 1e-3
_MIN_VISIBLE_FRACTION = 0.6
_MARGIN_FRACTION = 0.19  # of the median window
_LENGTH_RATIO = 1.09  # between consecutive window lengths
_LENGTH_RANGE = 1.2  # beyond the shortest and the longest word
_STEPS_PER_WINDOW = 10
_DECISION_DELAY_SECONDS = 0.12
_MOVEMENT_SECONDS = 0.08


class Frames(NamedTuple):
    """B recordings, resampled to one frame every `Lattice.frame_shift` seconds."""

    features: Tensor  # (B, T, F)
    visible_mask: Tensor  # (B, T) False for padding and where no mouth was tracked.

    def crop(self, start: int, stop: int | None = None) -> "Frames":
        return Frames(self.features[:, start:stop], self.visible_mask[:, start:stop])


class Spans(NamedTuple):
    """N half-open ranges of frames. Each field is `(N,)` int64."""

    recording: Tensor
    start: Tensor
    stop: Tensor

    def extend(self, frame_count: int) -> "Spans":
        """Add `frame_count` frames at each end. A negative count leaves at least one frame."""
        change = (
            ((self.start - self.stop + 2) // 2).clamp_min(frame_count) if frame_count < 0 else frame_count
        )
        return Spans(self.recording, self.start - change, self.stop + change)


class Lattice(NamedTuple):
    """The candidate spans. Words do not overlap, but their windows, which add the margins, may."""

    frame_shift: float  # seconds
    margin: int  # Frames of context at each end of a word.
    stride: int  # Frames between the ends of consecutive spans.
    lengths: tuple[int, ...]  # In frames: ascending multiples of `stride`.
    feature_names: tuple[str, ...]  # For `normalise_word`; empty for a user's own features.

    @property
    def delay(self) -> int:
        """Lattice steps for which a word in a stream waits for a better path."""
        return max(1, round(_DECISION_DELAY_SECONDS / self.frame_shift / self.stride))

    @property
    def look_ahead(self) -> int:
        """Frames after a span that a scorer may read. The rest of the margin arrives during the delay."""
        return max(2, self.margin - self.delay * self.stride)

    @property
    def look_back(self) -> int:
        """Frames before the end of a span that a scorer may read."""
        return self.lengths[-1] + self.margin + self.look_ahead


def make_lattice(durations: Tensor, frame_shift: float, names: tuple[str, ...], is_dense: bool) -> Lattice:
    """A lattice for words whose windows last `durations` `(C,)` seconds; with every length if `is_dense`."""
    margin = round(min(MAX_MARGIN_SECONDS, _MARGIN_FRACTION * float(durations.median())) / frame_shift)
    shortest = float(durations.min()) / frame_shift
    longest = float(durations.max()) / frame_shift * _LENGTH_RANGE
    if is_dense:
        return Lattice(frame_shift, margin, 1, tuple(range(1, max(2, round(longest) - margin))), names)
    stride = max(1, int(shortest // _STEPS_PER_WINDOW))
    count = math.ceil(math.log(longest / shortest * _LENGTH_RANGE, _LENGTH_RATIO))
    windows = [shortest / _LENGTH_RANGE * _LENGTH_RATIO**index for index in range(count + 1)]
    lengths = {stride * max(1, round((window - 2 * margin) / stride)) for window in windows}
    return Lattice(frame_shift, margin, stride, tuple(sorted(lengths)), names)


def resample_frames(clips: FeatureSequence, frame_shift: float, start: int, stop: int) -> Frames:
    """Frames `start` to `stop` of `clips`. Across a long gap and beyond each end, a frame is repeated."""
    features, times, weights = close_gaps(clips)
    times = times.double().where(weights > 0, torch.inf)
    queries = frame_shift * torch.arange(start, stop, dtype=torch.float64, device=times.device)
    queries = queries.repeat(len(times), 1)
    following = torch.searchsorted(times, queries + _TIME_TOLERANCE_SECONDS)
    before = (following - 1).clamp_min(0)
    after = following.minimum((weights > 0).sum(1, keepdim=True) - 1).clamp_min(0)
    elapsed = queries - times.gather(1, before)
    interval = times.gather(1, after) - times.gather(1, before)
    is_bridged = (interval > 0) & (interval <= MAX_GAP_SECONDS)
    fraction = (elapsed / interval).where(is_bridged, 0).clamp(0, 1).to(features)
    rows = torch.arange(len(times), device=times.device)[:, None]
    values = torch.lerp(features[rows, before], features[rows, after], fraction[..., None])
    return Frames(values, is_bridged | (elapsed.abs() <= _TIME_TOLERANCE_SECONDS))


def resample_clips(clips: FeatureSequence, frame_shift: float, padding: int = 0) -> Frames:
    """All frames of `clips`, with `padding` more at each end."""
    return resample_frames(
        clips, frame_shift, -padding, count_frames(clips.times.max(), frame_shift) + padding
    )


def count_frames(last_time: Tensor | float, frame_shift: float) -> int:
    """The number of resampled frames from time 0 to `last_time` seconds."""
    return math.floor((float(last_time) + _TIME_TOLERANCE_SECONDS) / frame_shift) + 1


def sum_over_spans(values: Tensor, spans: Spans) -> Tensor:
    """Sums `(N,)` of `values` `(B, T)`, which are 0 beyond the recordings' ends."""
    sums = F.pad(values.cumsum(1), (1, 0))
    start, stop = (bound.clamp(0, values.shape[1]) for bound in spans[1:])
    return sums[spans.recording, stop] - sums[spans.recording, start]


def list_spans(frames: Frames, lattice: Lattice, stops: Tensor) -> tuple[Spans, Tensor]:
    """The visible spans that end at `stops` `(S,)`, and their mask in the `(B, S, L)` lattice."""
    recordings = torch.arange(len(frames.features), device=stops.device)
    recording, stop, length = torch.meshgrid(
        recordings, stops, stops.new_tensor(lattice.lengths), indexing="ij"
    )
    spans = Spans(recording, stop - length, stop)
    mask = (sum_over_spans(frames.visible_mask, spans) >= _MIN_VISIBLE_FRACTION * length) & (spans.start >= 0)
    return Spans(*(field[mask] for field in spans)), mask


def iter_windows(values: Tensor, spans: Spans, hidden_count: int = 0) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the indices `(n,)` of spans of equal length, and their `values` `(n, length, F)`.

    The last `hidden_count` frames of each span repeat the frame before them.
    """
    lengths = spans.stop - spans.start
    for length in lengths.unique().tolist():
        members = (lengths == length).nonzero()[:, 0]
        offsets = torch.arange(length, device=values.device).clamp_max(length - 1 - hidden_count)
        for batch in make_batch_slices(len(members), 4 * max(length, CURVE_SIZE) * values.shape[2], values):
            indices = members[batch]
            columns = (spans.start[indices, None] + offsets).clamp(0, values.shape[1] - 1)
            rows = spans.recording[indices, None] * values.shape[1] + columns
            yield indices, F.embedding(rows, values.flatten(0, 1))


def make_curve_matrix(values: Tensor) -> Tensor:
    """The curve `(CURVE_SIZE, F)` through evenly spaced `values` `(T, F)`, about their mean."""
    times = (torch.arange(len(values), device=values.device)[None] + 0.5) / len(values)
    clip = FeatureSequence(values[None], times, torch.ones_like(times))
    return fit_span_curves(clip, times.new_zeros(1, 1), times.new_ones(1, 1)).coefficients[0]


@lru_cache(maxsize=256)
def _get_smoother(length: int, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return make_curve_matrix(torch.eye(length)).to(device)


def iter_curves(
    frames: Frames, windows: Spans, lattice: Lattice, hidden_count: int = 0
) -> Iterator[tuple[Tensor, Curves]]:
    """Yield indices into `windows`, and those windows' curves."""
    for indices, values in iter_windows(frames.features, windows, hidden_count):
        count, length, _ = values.shape
        values = normalise_word(values, values.new_ones(count, length), lattice.feature_names)
        log_duration = values.new_full((count,), math.log(length * lattice.frame_shift))
        yield indices, Curves(_get_smoother(length, values.device) @ values, log_duration)


def fit_window_curves(frames: Frames, windows: Spans, lattice: Lattice) -> Curves:
    """The curves of `windows`, in their order."""
    count, feature_count = len(windows.start), frames.features.shape[2]
    result = Curves(
        frames.features.new_empty(count, CURVE_SIZE, feature_count), frames.features.new_empty(count)
    )
    for indices, curves in iter_curves(frames, windows, lattice):
        result.coefficients[indices], result.log_duration[indices] = curves
    return result


def get_movement_radius(frame_shift: float) -> int:
    """The frames on each side of a frame that its movement depends on."""
    return max(1, round(_MOVEMENT_SECONDS / frame_shift))


def compute_movement(features: Tensor, frame_shift: float) -> Tensor:
    """The mean squared change `(B, T)` around each frame of standardised `features` `(B, T, F)`."""
    radius = get_movement_radius(frame_shift)
    means = F.avg_pool1d(F.pad(features.mT, (radius, radius), "replicate"), radius, 1)
    return (means[..., radius + 1 :] - means[..., : -radius - 1]).square().mean(1)
