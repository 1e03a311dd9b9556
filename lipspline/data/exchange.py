"""Import and export of per-frame features as CSV, TSV or .npz."""

import csv
import math
from array import array
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from lipspline.conventions import DEFAULT_FPS, RING_POINT_COUNT
from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry
from lipspline.data.features import KIND, FeatureSet
from lipspline.data.media.arrays import list_npz_arrays, read_npz
from lipspline.data.storage.files import read_file_kind
from lipspline.data.storage.limits import check_file
from lipspline.data.storage.outputs import open_output
from lipspline.data.storage.paths import (
    TABLE_SUFFIXES,
    find_corpus_root,
    find_corpus_route,
    is_clip_file,
    is_image,
    normalise_name,
    relativize_path,
    translate_os_errors,
)
from lipspline.data.storage.tables import Table, escape_cell, read_table
from lipspline.errors import InputError, add_error_context

_LABEL_COLUMNS = ("clip", "word", "speaker", "digest", "text", "split")  # In .npz, each name ends in "s".
_WORD_COLUMNS = ("word", "label", "class", "target")
_TIMING_COLUMNS = ("frame", "time", "weight")
_RESERVED_COLUMNS = frozenset({*_LABEL_COLUMNS, *_TIMING_COLUMNS, "path", *_WORD_COLUMNS, "index", "id"})
_LANDMARK_NAMES = tuple(
    f"{ring}{point}.{axis}"
    for ring in ("outer", "inner")
    for point in range(RING_POINT_COUNT)
    for axis in "xy"
)


def is_feature_file(path: str | Path) -> bool:
    """Whether `path` is for `open_features` and not for `list_corpus`.

    A table is a manifest if it has a `path` column and no `frame` column.
    """
    path = Path(path)
    if read_file_kind(path) is not None:
        return True
    if not path.is_file():
        return False
    if path.suffix.lower() in TABLE_SUFFIXES:
        columns = read_table(path, header_only=True).columns
        return "frame" in columns or ("clip" in columns and "path" not in columns)
    if is_clip_file(path) or is_image(path):
        return path.suffix.lower() == ".npz" and "features" in list_npz_arrays(path)
    return True  # Any other file is reported as a damaged features file.


def open_features(path: str | Path, labelled: bool = True) -> FeatureSet:
    """Read features that lipspline saved, or a CSV, TSV or .npz file from any program.

    With `labelled`, if any clip has a word, each needs a word or a text.
    """
    path = Path(path)
    with translate_os_errors(path):
        check_file(path)
        if read_file_kind(path) is None and path.suffix.lower() in TABLE_SUFFIXES:
            return _import_table(read_table(path), labelled)
        if read_file_kind(path) is None and path.suffix.lower() == ".npz":
            arrays = read_npz(path)
            with add_error_context(path):
                return _import_arrays(arrays, labelled)
        return FeatureSet.load(path)


def export_features(features: FeatureSet, path: str | Path, overwrite: bool = False) -> None:
    """Write the labelled segments as CSV, TSV or .npz, by the suffix. Any other suffix calls `save`."""
    path = Path(path)
    if path.suffix.lower() not in (*TABLE_SUFFIXES, ".npz"):
        features.save(path, overwrite)
        return
    export = _export_arrays if path.suffix.lower() == ".npz" else _export_table
    with open_output(path, KIND, overwrite) as temporary:
        export(features, _make_label_columns(features, path), temporary)


def as_landmarks(features: FeatureSet) -> FeatureSet:
    """The tracked contours in place of the features: outer0.x, outer0.y, ..., inner13.y."""
    if (contours := features.frames.get("contours")) is None:
        raise InputError("these features were not tracked from video, so they have no contours")
    frames = features.frames | {"features": contours.reshape(len(contours), -1)}
    return replace(
        features, frames=frames, stored_names=_LANDMARK_NAMES, feature_names=_LANDMARK_NAMES, settings={}
    )


def _make_label_columns(features: FeatureSet, output_path: Path) -> dict[str, Sequence[str]]:
    """Each segment's labels, with a unique clip name. Empty optional columns are omitted."""
    root = find_corpus_root(entry.path for entry in features.entries)
    route = find_corpus_route(root, output_path) or Path()
    name_counts: Counter[str] = Counter()
    names = []
    for entry in features.entries:
        name = replace(entry, path=route / relativize_path(entry.path, root)).name
        name_counts[name] += 1
        names.append(name if name_counts[name] == 1 else f"{name} #{name_counts[name]}")
    columns = {
        field: [getattr(entry, field) or "" for entry in features.entries]
        for field in ("word", "speaker", "text", "split")
    }
    labels = {"clip": names, "digest": features.digests, **columns}
    return {name: labels[name] for name in _LABEL_COLUMNS if name == "word" or any(labels[name])}


def _export_table(features: FeatureSet, labels: dict[str, Sequence[str]], path: Path) -> None:
    if reserved_names := [name for name in features.feature_names if name.casefold() in _RESERVED_COLUMNS]:
        raise InputError(f"{reserved_names[0]!r} is a reserved column name; rename that feature or use .npz")
    # Without the byte-order mark, Excel does not read UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="," if path.suffix.lower() == ".csv" else "\t")
        writer.writerow([*labels, *_TIMING_COLUMNS, *map(escape_cell, features.feature_names)])
        for index in range(len(features)):
            values, times, weights = features.get_segment(index)
            cells = [escape_cell(column[index]) for column in labels.values()]
            rows = np.column_stack([times, weights, values])
            # A float32 prints as the shortest text that parses back exactly.
            writer.writerows([*cells, frame, *map(str, row)] for frame, row in enumerate(rows))


def _export_arrays(features: FeatureSet, labels: dict[str, Sequence[str]], path: Path) -> None:
    tensors = {
        name: getattr(features, name) for name in ("features", "lengths", "times", "weights", "contours")
    }
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items() if tensor is not None}
    arrays |= {f"{name}s": values for name, values in labels.items()}
    with path.open("wb") as file:
        np.savez(file, feature_names=features.feature_names, **arrays)


def _make_entry(clip: str, word: str, speaker: str, text: str, split: str) -> Entry:
    word, speaker, text, split = map(normalise_name, (word, speaker, text, split.casefold()))
    return Entry(Path(clip), word, speaker or DEFAULT_SPEAKER, text=text or None, split=split or None)


def _import_table(table: Table, labelled: bool) -> FeatureSet:
    clip_column = "clip" if "clip" in table.columns else "path"
    word_column = next(
        (name for name in _WORD_COLUMNS if name in table.columns and table.has_values(name)), None
    )
    speaker_column = table.find_speaker_column()
    names = [
        name
        for name in table.names
        if name.casefold() not in {"", speaker_column, *_RESERVED_COLUMNS}
        and not name.startswith("Unnamed: ")  # The row index that pandas writes.
        and table.has_numbers(name)
    ]
    if clip_column not in table.columns or not names:
        raise InputError("expected rows of clip, word and numbers (in a manifest: path, word)", table.path)
    timing_columns = [name for name in _TIMING_COLUMNS if name in table.columns]
    time_column = next((name for name in ("time", "frame") if name in table.columns), None)
    numeric_columns = [(table.columns[name.casefold()], name) for name in timing_columns + names]

    clips: dict[tuple[str, str, str], array] = {}
    entries, digests = [], []
    for row in table:
        speaker = table.get_name(row, speaker_column) if speaker_column else ""
        word, text = table.get_cell(row, word_column), table.get_cell(row, "text")
        if labelled and word_column and not text:
            word = table.get_name(row, word_column)
        key = table.get_name(row, clip_column), word, speaker
        if key not in clips:
            clips[key] = array("d")
            entries.append(_make_entry(*key, text, table.get_cell(row, "split")))
            digests.append(table.get_cell(row, "digest"))
        numbers = [table.parse_number(row[index], name) for index, name in numeric_columns]
        if time_column and not math.isfinite(numbers[timing_columns.index(time_column)]):
            raise table.make_error(f"the {time_column} is missing or not finite")
        clips[key].extend(numbers)

    sequences, times, weights = [], [], []
    for values in clips.values():
        rows = np.array(values).reshape(-1, len(numeric_columns))
        timing = dict(zip(timing_columns, rows.T, strict=False))
        clip_times = timing.get("time", timing.get("frame", np.arange(len(rows))) / DEFAULT_FPS)
        order = np.argsort(clip_times, kind="stable")  # The rows may have been sorted by another column.
        sequences.append(rows[order, len(timing) :])
        times.append(clip_times[order])
        weights.append(timing.get("weight", np.ones(len(rows)))[order])
    feature_indices = np.flatnonzero(~_find_label_columns(sequences))
    if not len(feature_indices):
        raise InputError("no numeric column changes within a clip, so there are no features", table.path)
    with add_error_context(table.path):
        return FeatureSet.from_sequences(
            [sequence[:, feature_indices] for sequence in sequences],
            times=times,
            weights=weights,
            feature_names=[names[index] for index in feature_indices],
            entries=entries,
            digests=digests if all(digests) else None,
        )


def _find_label_columns(sequences: Sequence[np.ndarray]) -> np.ndarray:
    """`(F,)` bool: columns that differ between clips and never within one, such as a class or take number."""
    minima = np.stack([np.fmin.reduce(sequence) for sequence in sequences])
    maxima = np.stack([np.fmax.reduce(sequence) for sequence in sequences])
    differs_between_clips = np.fmax.reduce(maxima) > np.fmin.reduce(minima)
    return differs_between_clips & ~(maxima > minima).any(0) & (max(map(len, sequences)) > 1)


def _read_lengths(features: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    clip_count, frame_count = features.shape[:2]
    if lengths is None:
        rows = features.reshape(clip_count, frame_count, -1)
        if frame_count > 2 and (rows[:, -2:] == 0).all((1, 2)).any() and rows.shape[2] > 1:
            raise InputError("some clips end in zeros; add lengths, or pad with NaN")
        return frame_count - np.isfinite(rows).any(2)[:, ::-1].argmax(1)
    if lengths.shape != (clip_count,) or not np.isin(lengths, np.arange(1, frame_count + 1)).all():
        raise InputError(
            f"expected lengths of shape ({clip_count},), each an integer from 1 to {frame_count}"
        )
    return lengths.astype(int)


def _import_arrays(arrays: dict[str, np.ndarray], labelled: bool) -> FeatureSet:
    if "features" not in arrays or (labelled and "words" not in arrays):
        raise InputError(f"expected the arrays features and words, found {', '.join(arrays)}")
    features = arrays["features"]
    if features.ndim not in (3, 4) or features.size == 0:
        raise InputError(f"features: expected numbers (N, T, F), received {features.dtype} {features.shape}")
    lengths = _read_lengths(features, arrays.get("lengths"))

    def read_sequences(name: str) -> list[np.ndarray] | None:
        if (values := arrays.get(name)) is None:
            return None
        if values.shape[:2] != features.shape[:2] or values.dtype.kind not in "fiub":
            raise InputError(
                f"expected numbers {features.shape[:2]}, received {values.dtype} {values.shape}", name
            )
        return [clip[:length] for clip, length in zip(values, lengths, strict=True)]

    def read_strings(name: str, count: int | None = len(features)) -> list[str]:
        values = arrays[name].ravel().tolist() if name in arrays else [""] * (count or 0)
        if count not in (None, len(values)):
            raise InputError(f"{name}: expected one for each of {count} clips, received {len(values)}")
        return [
            value.decode(errors="replace") if isinstance(value, bytes) else str(value) for value in values
        ]

    clips = [name or f"clip{number}" for number, name in enumerate(read_strings("clips"), 1)]
    digests = read_strings("digests")
    return FeatureSet.from_sequences(
        read_sequences("features") or [],
        times=read_sequences("times"),
        weights=read_sequences("weights"),
        contours=read_sequences("contours"),
        feature_names=read_strings("feature_names", None) or None,
        entries=list(map(_make_entry, clips, *map(read_strings, ("words", "speakers", "texts", "splits")))),
        digests=digests if all(digests) else None,
    )
