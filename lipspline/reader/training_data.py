"""The labelled features that a model keeps, so that its words can change without the videos."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.corpora.text import WordSplitter
from lipspline.data.features import FeatureSet
from lipspline.data.storage.paths import find_corpus_root, make_natural_sort_key, relativize_path
from lipspline.errors import InputError

# Of the shorter span. Neighbouring words that are cut with margins share up to half.
_MIN_CORRECTION_OVERLAP = 0.6


def _get_sources(features: FeatureSet) -> list[str]:
    """The content digest of each segment's file."""
    return [features.recordings[index].source for index in features.recording_indices.tolist()]


def remove_private_data(features: FeatureSet, earlier: FeatureSet | None = None) -> FeatureSet:
    """Drop contours and errors. Make paths relative to the corpus, and distinct from those of `earlier`."""
    root = find_corpus_root(entry.path for entry in features.entries)
    earlier_files = zip(earlier.entries, _get_sources(earlier), strict=True) if earlier else ()
    earlier_sources = {entry.path: source for entry, source in earlier_files}
    entries = []
    for entry, source in zip(features.entries, _get_sources(features), strict=True):
        path = relativize_path(entry.path, root)
        if earlier_sources.get(path, source) != source:
            path = path.with_stem(f"{path.stem}-{source[:6]}")
        entries.append(replace(entry, path=path))
    # A user's own features keep all their columns, whose names tell how to normalise them.
    names = features.feature_names if features.settings else features.stored_names
    return replace(features.drop_contours(), feature_names=names, entries=tuple(entries), skipped=())


def _get_spans(features: FeatureSet) -> list[tuple[tuple[str, bool], float, float]]:
    """For each segment: its file and whether it is a word, then its start and end in that file."""
    spans = []
    durations = features.durations.tolist()
    for entry, source, duration in zip(features.entries, _get_sources(features), durations, strict=True):
        start = entry.start or 0
        spans.append(((source, bool(entry.word)), start, entry.end or start + duration))
    return spans


def merge_training_data(earlier: FeatureSet, later: FeatureSet) -> tuple[FeatureSet, int]:
    """Join two feature sets. A label of `later` replaces any of `earlier` on the same span of the same file.

    Returns:
        The joined set, and the number of labels that were replaced.
    """
    later_spans = defaultdict(list)
    for key, start, end in _get_spans(later):
        later_spans[key].append((start, end))
    later_digests = set(later.digests)
    retained_indices = [
        index
        for index, (key, start, end) in enumerate(_get_spans(earlier))
        if earlier.digests[index] not in later_digests
        and not any(_is_same_span(start, end, *span) for span in later_spans[key])
    ]
    later = later.select_columns(earlier.feature_names)
    parts = [earlier.select(retained_indices, as_background=True), later] if retained_indices else [later]
    joined = FeatureSet.join(parts)
    # The folds of training depend on the order, so it is that of `list_corpus`.
    keys = [
        (*map(make_natural_sort_key, (e.speaker, e.word, e.path.as_posix())), e.start or 0)
        for e in joined.entries
    ]
    return joined.select(sorted(range(len(keys)), key=keys.__getitem__)), len(earlier) - len(retained_indices)


def _is_same_span(start: float, end: float, other_start: float, other_end: float) -> bool:
    overlap = min(end, other_end) - max(start, other_start)
    return overlap > _MIN_CORRECTION_OVERLAP * min(end - start, other_end - other_start)


def remove_labels(features: FeatureSet, words: set[str], clips: Iterable[str | Path | int]) -> FeatureSet:
    """Drop `clips`, and turn `words` into background. In transcripts they become `IGNORE_LABEL`."""
    clip_indices = _find_clip_indices(features, clips)
    features = features.select([index for index in range(len(features)) if index not in clip_indices])
    indices = [index for index, entry in enumerate(features.entries) if entry.word not in words]
    features = features.select(indices, as_background=True)
    splitter = WordSplitter([*features.words, *words])
    entries = []
    for entry in features.entries:
        tokens = [IGNORE_LABEL if word in words else word for word in splitter.split(entry.text or "")]
        entries.append(replace(entry, text=" ".join(tokens)) if IGNORE_LABEL in tokens else entry)
    if all(entry.word == IGNORE_LABEL for entry in entries):
        raise InputError("no word would be left; expected at least 1")
    return replace(features, entries=tuple(entries))


def _find_clip_indices(features: FeatureSet, clips: Iterable[str | Path | int]) -> set[int]:
    """The segments that `clips` name: by number from 1, by their stored name, or as a file on disk."""
    keys = [
        {str(number), entry.name, str(entry.path), source}
        for number, (entry, source) in enumerate(
            zip(features.entries, _get_sources(features), strict=True), 1
        )
    ]
    indices = set()
    for clip in map(str, clips):
        matches = [index for index, names in enumerate(keys) if clip in names]
        if not matches and Path(clip).exists():
            digest = compute_clip_digest(Entry(Path(clip)))
            matches = [index for index, names in enumerate(keys) if digest in names]
        if not matches:
            raise InputError(f"the model has no clip {clip!r}; `lipspline info --clips` lists them")
        indices.update(matches)
    return indices
