"""From labelled segments to a feature set of recordings: which excerpts to measure, and storing them."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np

from lipspline.conventions import Progress
from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.features import FeatureSetBuilder, RecordingInfo
from lipspline.data.storage.cache import Cache
from lipspline.data.video import TIME_TOLERANCE_SECONDS, estimate_duration
from lipspline.errors import InputError
from lipspline.parallel.runner import Outcomes
from lipspline.pipeline.driver import Measured, has_enough_frames
from lipspline.pipeline.sources import Excerpt

CONTEXT_SECONDS = 10.0  # Kept on each side of a segment.
SAMPLE_SECONDS = 4.0  # The duration of one sample of the rest of a file.
_MAX_SAMPLE_COUNT = 15  # Per file, and at most one per segment.
_SPLIT_SECONDS = 120.0  # A longer excerpt ends at the next gap between segments, to spread the work.
_END_TOLERANCE_SECONDS = 0.25  # A segment that ends later after the last frame is decoded alone.

type Plan = dict[Entry, list[Entry]]  # Each excerpt to measure, and the segments in it.


def _get_span(entry: Entry) -> tuple[float, float]:
    return entry.start or 0.0, math.inf if entry.end is None else entry.end


def plan_excerpts(segments: Sequence[Entry]) -> Plan:
    """Choose disjoint excerpts of each file: the context of its `segments`, and samples of the rest."""
    by_file = defaultdict(list)
    for segment in sorted(dict.fromkeys(segments), key=_get_span):
        by_file[segment.path].append(segment)
    plan: Plan = {}
    for path, file_segments in by_file.items():
        spans: list[tuple[float, float, list[Entry]]] = []
        for segment in file_segments:
            start, end = _get_span(segment)
            first, last, members = spans[-1] if spans else (0.0, -math.inf, [])
            gap = start - (last - CONTEXT_SECONDS)
            if gap > 2 * CONTEXT_SECONDS:
                spans.append((max(0.0, start - CONTEXT_SECONDS), end + CONTEXT_SECONDS, [segment]))
            elif gap >= 0 and start - first > _SPLIT_SECONDS:
                middle = start - gap / 2
                spans[-1:] = [(first, middle, members), (middle, end + CONTEXT_SECONDS, [segment])]
            else:
                spans[-1] = first, max(last, end + CONTEXT_SECONDS), [*members, segment]
        for first, last, members in spans:
            plan[Excerpt(path, start=first or None, end=None if last == math.inf else last)] = members
        sample_count = min(len(file_segments), _MAX_SAMPLE_COUNT)
        for start in _choose_samples(path, [span[:2] for span in spans], sample_count):
            plan[Excerpt(path, start=start, end=start + SAMPLE_SECONDS)] = []
    return plan


def _choose_samples(path: Path, spans: list[tuple[float, float]], max_count: int) -> list[float]:
    """Return the starts of evenly spread samples of the file outside `spans`."""
    duration = 0.0
    if spans != [(0, math.inf)]:
        with suppress(InputError):  # Decoding reports it, for each segment.
            duration = estimate_duration(path)
    edges = np.minimum([0, *np.ravel(spans), duration], duration).reshape(-1, 2)
    starts = np.concatenate([np.arange(low, high - SAMPLE_SECONDS, SAMPLE_SECONDS) for low, high in edges])
    count = min(max_count, len(starts))
    return [float(starts[(2 * index + 1) * len(starts) // (2 * count)]) for index in range(count)]


def _locate_segment(segment: Entry, excerpt: Entry, lips: Measured) -> slice | None:
    """Return the frames of `segment` among `lips`, or None if they are incomplete or lack a mouth."""
    start, end = _get_span(segment)
    if (start, end) == _get_span(excerpt):
        return slice(None)
    times = lips.times.numpy().astype(np.float64) + (excerpt.start or 0)
    first, stop = np.searchsorted(times + TIME_TOLERANCE_SECONDS, [start, end]).tolist()
    is_complete = start >= 0 and first < stop and (segment.end or 0) <= times[-1] + _END_TOLERANCE_SECONDS
    visible_count = int(lips.weights[first:stop].count_nonzero())
    return slice(first, stop) if is_complete and has_enough_frames(visible_count, stop - first) else None


def add_segments(
    builder: FeatureSetBuilder,
    entries: Sequence[Entry],
    measure: Callable[[list[Entry]], Outcomes[Measured]],
    cache: Cache,
    progress: Progress | None,
) -> dict[Entry, InputError]:
    """Measure the recordings around `entries`, and add both to `builder`. Returns the bad entries' errors."""
    digest_cut = functools.cache(lambda *cut: compute_clip_digest(Entry(cut[0], start=cut[1], end=cut[2])))
    errors: dict[Entry, InputError] = {}
    located: dict[Entry, tuple[RecordingInfo, slice]] = {}

    def get_digest(entry: Entry) -> str:
        return digest_cut(entry.path, entry.start, entry.end)

    def list_pending() -> list[Entry]:
        return [entry for entry in entries if entry not in located and entry not in errors]

    def run_plan(plan: Plan) -> None:
        keys = {excerpt: type(excerpt).__name__ + get_digest(excerpt) for excerpt in plan}
        for excerpt, outcome in _measure_with_cache(keys, measure, cache):
            if isinstance(outcome, InputError):
                errors.update({entry: outcome for entry in plan[excerpt] if entry.name == excerpt.name})
            else:
                source = get_digest(Entry(excerpt.path))
                start_time = (excerpt.start or 0) + float(outcome.times[0])
                recording = builder.add_recording(outcome.to_sequence(), outcome.contours, source, start_time)
                for entry in plan[excerpt]:
                    if frames := _locate_segment(entry, excerpt, outcome):
                        located[entry] = recording, frames
            if progress:
                progress(len(located) + len(errors), segment_count)

    segment_count = len(set(entries))
    for entry in entries:
        try:
            get_digest(entry)
        except InputError as error:
            errors[entry] = error
    run_plan(plan_excerpts(list_pending()))
    # A fault may lie in a segment's context only. If not, measuring it alone gives an error that names it.
    if remaining := list_pending():
        run_plan({entry: [entry] for entry in remaining})
    for entry in entries:
        if entry in located:
            recording, frames = located[entry]
            builder.add_segment(recording, entry, get_digest(entry), frames)
    return errors


def _measure_with_cache(
    keys: Mapping[Entry, str], measure: Callable[[list[Entry]], Outcomes[Measured]], cache: Cache
) -> Iterator[tuple[Entry, Measured | InputError]]:
    """Yield each excerpt in `keys` with its outcome, from the cache if that has its key."""
    by_key = defaultdict(list)
    for excerpt, key in keys.items():
        by_key[key].append(excerpt)
    for key, tensors in cache.iter_items():
        yield from ((excerpt, Measured(**tensors)) for excerpt in by_key.pop(key, ()))
    excerpts = list(chain.from_iterable(by_key.values()))
    for index, outcome in measure(excerpts):
        if isinstance(outcome, Measured):
            cache.add(keys[excerpts[index]], outcome._asdict())
        yield excerpts[index], outcome
