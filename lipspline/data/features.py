"""The features of a corpus: recordings hold frames, and labels are segments of recordings."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import prod
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lipspline.data.copies import find_originals
from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry, encode_words
from lipspline.data.storage import files
from lipspline.data.storage.frame_store import FrameWriter, read_rows
from lipspline.data.storage.invalid_frames import to_array, validate_clip
from lipspline.data.storage.limits import check_memory
from lipspline.data.storage.migrations import encode_json, migrate_features
from lipspline.data.storage.paths import (
    encode_names,
    find_corpus_root,
    find_corpus_route,
    normalise_name,
    relativize_errors,
    relativize_path,
)
from lipspline.errors import InputError
from lipspline.words.sequences import FeatureSequence

KIND = "features"
_BATCH_FRAME_COUNT = 1 << 15  # The number of padded frames that are read at once.
_TIME_TOLERANCE_SECONDS = 0.002  # Above the rounding error of float32 times, and below a frame period.


class RecordingInfo(NamedTuple):
    """One contiguous excerpt of a source file, and its rows in `FeatureSet.frames`."""

    first_row: int
    frame_count: int
    source: str  # A digest, equal for all excerpts of one file.
    start_time: float = 0.0  # The time of its first frame in that file, in seconds.


class Recording(NamedTuple):
    """A recording as a learner may use it. Frames in no segment and not excluded are background."""

    sequence: FeatureSequence  # (T, F), with times from its first frame. Excluded frames are zeroed.
    segment_indices: Tensor  # (S,) int64 indices into the feature set; S is 0 for pure background.
    segment_frames: Tensor  # (S, 2) int64 first frame and stop frame of each segment.
    excluded_mask: Tensor  # (T,) bool: labelled frames that are not selected, such as held-out clips.


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """N labelled segments of R recordings, with F features a frame. A clip is a recording with one segment.

    Length, indices and labels refer to segments, which may overlap: a sentence contains its words.
    Selecting segments or columns copies no frames.
    """

    frames: dict[str, np.ndarray]  # The fields of `FeatureSequence`, and any "contours", with a row a frame.
    starts: Tensor  # (N,) int64 first row of each segment in `frames`.
    lengths: Tensor  # (N,) int64
    stored_names: tuple[str, ...]  # The columns of the stored features.
    feature_names: tuple[str, ...]  # The selected columns.
    entries: tuple[Entry, ...]
    digests: tuple[str, ...]  # Equal for a clip that is listed twice.
    settings: dict[str, Any]  # The extraction settings; {} for features from another program.
    skipped: tuple[InputError, ...]  # The error of each input that was left out.
    stored_recordings: tuple[RecordingInfo, ...]  # In row order.
    deselected_rows: Tensor  # (K, 2) int64 first and stop rows of the segments that `select` dropped.

    def __len__(self) -> int:
        return len(self.entries)

    @cached_property
    def features(self) -> Tensor:
        """`(N, T, F)`, zero-padded to the longest segment. Read a large corpus with `get_batch`."""
        return self.read_padded("features")

    @cached_property
    def times(self) -> Tensor:
        """`(N, T)` seconds from each segment's first frame."""
        return self.read_padded("times")

    @cached_property
    def weights(self) -> Tensor:
        """`(N, T)` in [0, 1]; 0 for padding and for frames where tracking failed."""
        return self.read_padded("weights")

    @cached_property
    def contours(self) -> Tensor | None:
        """`(N, T, 28, 2)` in the input's pixels."""
        return self.read_padded("contours") if self.has_contours else None

    @property
    def has_contours(self) -> bool:
        return "contours" in self.frames

    @cached_property
    def durations(self) -> Tensor:
        """`(N,)` seconds from each segment's first frame to its last."""
        return self._read_time_spans(self._segment_rows).diff()[:, 0]

    @cached_property
    def words(self) -> tuple[str, ...]:
        """The distinct words, in natural order."""
        return encode_words(self.entries)[0]

    @cached_property
    def speakers(self) -> tuple[str, ...]:
        """The distinct speakers, in natural order."""
        return encode_names([entry.speaker for entry in self.entries])[0]

    @cached_property
    def labels(self) -> Tensor:
        """`(N,)` indices into `words`; `NO_LABEL` for a segment with no word."""
        return torch.tensor(encode_words(self.entries)[1], dtype=torch.int64)

    @cached_property
    def speaker_ids(self) -> Tensor:
        """`(N,)` indices into `speakers`."""
        return torch.tensor(encode_names([entry.speaker for entry in self.entries])[1], dtype=torch.int64)

    @cached_property
    def originals(self) -> Tensor:
        """`(N,)` int64 index of the first segment that shows the same take, which may be itself."""
        return torch.from_numpy(find_originals(self))

    @cached_property
    def recordings(self) -> tuple[RecordingInfo, ...]:
        """The R excerpts of the source files that have a selected segment."""
        indices = _find_recordings(self.stored_recordings, self.starts).tolist()
        sources = {self.stored_recordings[index].source for index in indices}
        return tuple(recording for recording in self.stored_recordings if recording.source in sources)

    @cached_property
    def recording_indices(self) -> Tensor:
        """`(N,)` int64 indices into `recordings`."""
        return _find_recordings(self.recordings, self.starts)

    @cached_property
    def frame_offsets(self) -> Tensor:
        """`(N,)` int64 index of each segment's first frame in its recording."""
        first_rows = torch.tensor([recording.first_row for recording in self.recordings], dtype=torch.int64)
        return self.starts - first_rows[self.recording_indices]

    def iter_batch_indices(self) -> Iterator[Tensor]:
        """The indices of all segments, in batches of similar length that are small enough to pad."""
        lengths, order = self.lengths.sort(descending=True, stable=True)
        first = 0
        while first < len(order):
            max_length = int(lengths[first])
            candidate_lengths = lengths[first : first + max(1, _BATCH_FRAME_COUNT // max_length)]
            batch_size = int((2 * candidate_lengths >= max_length).sum())
            yield order[first : first + batch_size]
            first += batch_size

    def get_batch(self, indices: Tensor | slice = slice(None)) -> FeatureSequence:
        """The segments at `indices`, zero-padded: `(n, T, F)`."""
        return FeatureSequence(*(self.read_padded(name, indices) for name in FeatureSequence._fields))

    def get_segment(self, index: int) -> FeatureSequence:
        """One segment: `(T, F)`."""
        arrays = (self.read(name, slice(index, index + 1)) for name in FeatureSequence._fields)
        return FeatureSequence(*map(torch.from_numpy, arrays))

    def get_recording(self, index: int) -> Recording:
        """`recordings[index]` with its selected segments, and a mask of the frames not to fit on."""
        recording = self.recordings[index]
        features, times, weights = self.whole_recordings.get_segment(index)
        indices = (self.recording_indices == index).nonzero()[:, 0]
        segment_frames = self._segment_rows[indices] - recording.first_row

        # Labels are matched by time, because a joined set can hold several excerpts of the same frames.
        spans = torch.tensor(self._labelled_spans[recording.source], dtype=torch.float64)
        margins = torch.tensor([-_TIME_TOLERANCE_SECONDS, _TIME_TOLERANCE_SECONDS])
        labelled_frames = torch.searchsorted(times.double(), spans - recording.start_time + margins)
        selected_frames = {tuple(bounds) for bounds in segment_frames.tolist()}
        excluded_mask = torch.zeros(len(times), dtype=torch.bool)
        for first, stop in {tuple(bounds) for bounds in labelled_frames.tolist()} - selected_frames:
            excluded_mask[first:stop] = True
        for first, stop in segment_frames[self.labels[indices] >= 0].tolist():
            excluded_mask[first:stop] = False
        sequence = FeatureSequence(features * ~excluded_mask[:, None], times, weights * ~excluded_mask)
        return Recording(sequence, indices, segment_frames, excluded_mask)

    @cached_property
    def whole_recordings(self) -> Self:
        """One unlabelled segment for each of `recordings`, excluded frames included, with its speaker."""
        sources = (self.recordings[index].source for index in self.recording_indices.tolist())
        entries = dict(zip(sources, self.entries, strict=True))
        return replace(
            self,
            starts=torch.tensor([recording.first_row for recording in self.recordings]),
            lengths=torch.tensor([recording.frame_count for recording in self.recordings]),
            entries=tuple(
                Entry(entries[source].path, speaker=entries[source].speaker, start=start_time or None)
                for _, _, source, start_time in self.recordings
            ),
            digests=tuple(f"{source}/{start_time}" for _, _, source, start_time in self.recordings),
        )

    def read_padded(self, name: str, indices: Tensor | slice = slice(None)) -> Tensor:
        """`read`, as `(n, T, ...)` with zeros after the end of each segment."""
        lengths = self.lengths[indices].numpy()
        valid_mask = np.arange(lengths.max()) < lengths[:, None]
        row_shape = (len(self.feature_names),) if name == "features" else self.frames[name].shape[1:]
        check_memory(
            Path(self.entries[int(self.lengths.argmax())].path), 4 * valid_mask.size * prod(row_shape)
        )
        values = np.zeros((*valid_mask.shape, *row_shape), np.float32)
        values[valid_mask] = self.read(name, indices)
        return torch.from_numpy(values)

    def read(self, name: str, indices: Tensor | slice = slice(None)) -> np.ndarray:
        """The "features", "times", "weights" or "contours" of the segments at `indices`, concatenated."""
        starts, lengths = self.starts[indices].numpy(), self.lengths[indices].numpy()
        rows = np.repeat(starts - lengths.cumsum() + lengths, lengths) + np.arange(lengths.sum())
        values = self.read_rows(name, rows)
        if name == "times":
            return values - np.repeat(values[lengths.cumsum() - lengths], lengths)
        if name == "features" and self.feature_names != self.stored_names:
            return values.take([self.stored_names.index(column) for column in self.feature_names], 1)
        return values

    def read_rows(self, name: str, rows: np.ndarray) -> np.ndarray:
        """A copy of some `rows` of the stored array `name`."""
        return read_rows(self.frames[name], rows)

    def select(self, indices: Tensor | Sequence[int], as_background: bool = False) -> Self:
        """The segments at `indices`, which may be a mask. Labels then count only the remaining words.

        The frames of the other segments are excluded from their recordings, or become background with
        `as_background`. A source file with no remaining segment is dropped with its background.
        """
        indices = torch.arange(len(self))[indices.cpu() if isinstance(indices, Tensor) else list(indices)]
        dropped_mask = torch.full((len(self),), not as_background).index_fill(0, indices, False)
        return replace(
            self,
            starts=self.starts[indices],
            lengths=self.lengths[indices],
            entries=tuple(self.entries[index] for index in indices.tolist()),
            digests=tuple(self.digests[index] for index in indices.tolist()),
            deselected_rows=torch.cat([self.deselected_rows, self._segment_rows[dropped_mask]]),
        )

    def split_off_word(self, word: str) -> tuple[Self, Self | None]:
        """The segments of other words, and those of `word` if it has any."""
        if word not in self.words:
            return self, None
        word_mask = self.labels == self.words.index(word)
        return self.select(~word_mask), self.select(word_mask)

    def cut_segments(self, cuts: Sequence[tuple[int, float, float, Entry]]) -> Self:
        """A segment for each (index, start, end, entry), in seconds from the first frame of segment `index`.

        The rest of each segment that is cut becomes background.
        """
        starts, lengths, digests = [], [], []
        for index, start, end, entry in cuts:
            first, stop = np.searchsorted(self.read("times", slice(index, index + 1)), [start, end]).tolist()
            if first == stop:
                raise InputError("the segment contains no frame", entry.name)
            starts.append(int(self.starts[index]) + first)
            lengths.append(stop - first)
            digests.append(f"{self.digests[index]}/{first}-{stop}")
        return replace(
            self.select([index for index, *_ in cuts]),
            starts=torch.tensor(starts),
            lengths=torch.tensor(lengths),
            entries=tuple(entry for *_, entry in cuts),
            digests=tuple(digests),
            skipped=(),
        )

    def select_columns(self, names: Sequence[str] | None) -> Self:
        """The features with these `names`, in that order. None selects all."""
        if names is None or tuple(names) == self.feature_names:
            return self
        if missing_names := [name for name in names if name not in self.feature_names]:
            available = ", ".join(self.feature_names[:12]) + (", ..." if len(self.feature_names) > 12 else "")
            raise InputError(f"no feature named {missing_names[0]!r}; the features are {available}")
        return replace(self, feature_names=tuple(names))

    def append_columns(self, names: Sequence[str], values: Iterable[Tensor]) -> "FeatureSet":
        """A copy with more features. `values` has a `(T, len(names))` tensor for each of `recordings`."""
        builder = FeatureSetBuilder((*self.feature_names, *names), self.settings)
        builder.add_feature_set(self, values)
        return builder.build(self.skipped)

    def drop_contours(self) -> Self:
        return replace(self, frames={name: self.frames[name] for name in FeatureSequence._fields})

    @classmethod
    def join(cls, feature_sets: Sequence["FeatureSet"]) -> "FeatureSet":
        """The segments of all `feature_sets`, which have the same features, in order."""
        first = feature_sets[0]
        if len(feature_sets) == 1:
            return first
        if not all(features.has_contours for features in feature_sets):
            feature_sets = [features.drop_contours() for features in feature_sets]
        builder = FeatureSetBuilder(first.feature_names, first.settings)
        for features in feature_sets:
            builder.add_feature_set(features)
        return builder.build([error for features in feature_sets for error in features.skipped])

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write a features file. Its paths are relative to the corpus."""
        files.save_chunked_arrays(path, KIND, *self._serialise(path), overwrite)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        arrays, settings, version = files.load_arrays(path, KIND)
        root = os.path.normpath(Path(path).parent / settings["corpus"]) if settings.get("corpus") else ""
        return cls.from_tensors(arrays, settings, version, root)

    def to_tensors(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """The tensors and JSON settings that a model embeds. Excluded frames are zeroed."""
        arrays, settings = self._serialise()
        tensors = {
            name: torch.from_numpy(np.concatenate(list(array.read()))).reshape(array.shape)
            for name, array in arrays.items()
        }
        if len(tensors["deselected"]):
            masks = [self.get_recording(index).excluded_mask for index in range(len(self.recordings))]
            for name in tensors.keys() & {"features", "weights", "contours"}:
                tensors[name][torch.cat(masks)] = 0
        return tensors, settings

    @classmethod
    def from_tensors(
        cls,
        tensors: Mapping[str, Any],
        settings: Mapping[str, Any],
        version: int = files.FORMAT_VERSION,
        root: str = "",
    ) -> Self:
        """The inverse of `to_tensors`, for CPU tensors or arrays of the file format `version`."""
        arrays = {name: np.asarray(tensor) for name, tensor in tensors.items()}
        arrays, settings = migrate_features(arrays, settings, version)
        labels = json.loads(arrays.pop("clips").tobytes())
        recordings = json.loads(arrays.pop("recordings").tobytes())
        starts, lengths, deselected_rows = (
            torch.tensor(arrays.pop(name)) for name in ("starts", "lengths", "deselected")
        )
        return cls(
            arrays,
            starts,
            lengths,
            stored_names=tuple(settings["feature_names"]),
            feature_names=tuple(settings["feature_names"]),
            entries=tuple(Entry(Path(root, path), *fields) for path, *fields, _ in labels),
            digests=tuple(label[-1] for label in labels),
            settings=settings["extraction"],
            skipped=tuple(InputError(cause, path) for path, cause in settings["skipped"]),
            stored_recordings=tuple(RecordingInfo(*fields) for fields in recordings),
            deselected_rows=deselected_rows.reshape(-1, 2),
        )

    def _serialise(
        self, path: str | Path | None = None
    ) -> tuple[dict[str, files.ChunkedArray], dict[str, Any]]:
        root = find_corpus_root(entry.path for entry in self.entries)
        route = path and find_corpus_route(root, path)
        whole = self.whole_recordings
        first_rows = whole.lengths.cumsum(0) - whole.lengths
        recordings = [
            [row, *info[1:]] for row, info in zip(first_rows.tolist(), self.recordings, strict=True)
        ]
        clip_paths = [relativize_path(entry.path, root).as_posix() for entry in self.entries]
        labels = [
            [clip_path, entry.word, entry.speaker, entry.start, entry.end, entry.text, entry.split, digest]
            for clip_path, entry, digest in zip(clip_paths, self.entries, self.digests, strict=True)
        ]
        starts, deselected_rows = self._relocate_segments(first_rows)
        indexes = {
            "starts": starts.numpy(),
            "lengths": self.lengths.numpy(),
            "deselected": deselected_rows.numpy(),
            "clips": encode_json(labels),
            "recordings": encode_json(recordings),
        }
        arrays = {name: files.ChunkedArray.from_array(array) for name, array in indexes.items()}
        for name in self.frames:
            shape = (int(whole.lengths.sum()), *whole.read(name, slice(1)).shape[1:])
            arrays[name] = files.ChunkedArray(np.dtype(np.float32), shape, partial(whole._iter_blocks, name))
        skipped = [[error.path, error.cause] for error in relativize_errors(self.skipped, root)]
        settings = {"feature_names": self.feature_names, "extraction": self.settings, "skipped": skipped}
        return arrays, settings | {"corpus": route and Path(route).as_posix()}

    def _iter_blocks(self, name: str) -> Iterator[np.ndarray]:
        block_sizes = (self.lengths.cumsum(0) // _BATCH_FRAME_COUNT).unique(return_counts=True)[1]
        return (self.read(name, indices) for indices in torch.arange(len(self)).split(block_sizes.tolist()))

    def _relocate_segments(self, first_rows: Tensor) -> tuple[Tensor, Tensor]:
        """`starts` and `deselected_rows` in a copy whose `recordings` begin at `first_rows` `(R,)`."""
        old_rows, frame_counts = self.whole_recordings.starts, self.whole_recordings.lengths
        indices = _find_recordings(self.recordings, self.deselected_rows[:, 0])
        offsets = self.deselected_rows - old_rows[indices, None]
        is_inside = (indices >= 0) & (offsets[:, 0] < frame_counts[indices])
        deselected_rows = (first_rows[indices, None] + offsets)[is_inside]
        return first_rows[self.recording_indices] + self.frame_offsets, deselected_rows

    @cached_property
    def _segment_rows(self) -> Tensor:
        """`(N, 2)` first and stop rows."""
        return torch.stack([self.starts, self.starts + self.lengths], 1)

    def _read_time_spans(self, rows: Tensor) -> Tensor:
        """`(n, 2)` times of the first and last frame within each pair of first and stop `rows`."""
        return torch.from_numpy(self.read_rows("times", rows.numpy() - [0, 1]))

    @cached_property
    def _labelled_spans(self) -> dict[str, list[tuple[float, float]]]:
        """For each source file, the first and last frame times of its segments, selected or not."""
        rows = torch.cat([self._segment_rows, self.deselected_rows])
        indices = _find_recordings(self.stored_recordings, rows[:, 0]).tolist()
        spans = defaultdict(list)
        for index, (start, end) in zip(indices, self._read_time_spans(rows).tolist(), strict=True):
            _, _, source, start_time = self.stored_recordings[index]
            spans[source].append((start_time + start, start_time + end))
        return spans

    @classmethod
    def from_sequences(
        cls,
        sequences: Sequence[Any],
        words: Sequence[str] | None = None,
        speakers: Sequence[str] | None = None,
        times: Sequence[Any] | None = None,
        weights: Sequence[Any] | None = None,
        *,
        feature_names: Sequence[str] | None = None,
        names: Sequence[str] | None = None,
        entries: Sequence[Entry] | None = None,
        digests: Sequence[str] | None = None,
        settings: dict[str, Any] | None = None,
        contours: Sequence[Any] | None = None,
        skipped: Sequence[InputError] = (),
    ) -> "FeatureSet":
        """From a `(T, F)` array or tensor for each clip; landmarks `(T, P, 2)` are flattened.

        Give `words` (and optionally `speakers` and the clips' `names`), or `entries`. `times` and `weights`
        hold a `(T,)` for each clip and default to 25 frames/s and 1. A frame with a NaN gets weight 0.
        Without `settings`, so does an outlier or a frame that a tracker filled with a constant.
        `digests` default to a hash of each clip's features.
        """
        clip_count = len(sequences)
        if clip_count == 0:
            raise InputError("sequences: there are no clips")
        lists = {"words": words, "speakers": speakers, "times": times, "weights": weights, "names": names}
        for name, values in (lists | {"entries": entries, "digests": digests}).items():
            if values is not None and len(values) != clip_count:
                raise InputError(
                    f"{name}: expected one for each of {clip_count} clips, received {len(values)}"
                )
        if feature_names is None:
            feature_names = [f"f{index + 1}" for index in range(prod(np.shape(sequences[0])[1:]))]
        builder = FeatureSetBuilder(feature_names, settings or {})
        for index, entry in enumerate(_make_entries(words, speakers, names) if entries is None else entries):
            arrays = (None if values is None else values[index] for values in (sequences, times, weights))
            sequence = validate_clip(entry.name, *arrays, is_external=not settings)
            if (feature_count := sequence.features.shape[1]) != len(feature_names):
                cause = f"expected {len(feature_names)} features a frame, received {feature_count}"
                raise InputError(cause, entry.name)
            digest = (
                digests[index]
                if digests
                else hashlib.sha256(sequence.features.numpy().tobytes()).hexdigest()[:32]
            )
            clip_contours = None if contours is None else torch.tensor(to_array(contours[index]))
            builder.add_segment(builder.add_recording(sequence, clip_contours, digest), entry, digest)
        return builder.build(skipped)


class FeatureSetBuilder:
    """Collects recordings and their segments in bounded memory. Frames spill to a file in `directory`."""

    def __init__(
        self, feature_names: Sequence[str], settings: Mapping[str, Any], directory: Path | None = None
    ) -> None:
        self._feature_names = tuple(feature_names)
        self._settings = dict(settings)
        self._writer = FrameWriter(directory)
        self._recordings: list[RecordingInfo] = []
        self._segments: list[tuple[int, int, Entry, str]] = []
        self._deselected_rows = [torch.zeros(0, 2, dtype=torch.int64)]
        self._copied_rows: dict[tuple[int, int], int] = {}

    def add_recording(
        self, sequence: FeatureSequence, contours: Tensor | None, source: str, start_time: float = 0.0
    ) -> RecordingInfo:
        """Store one contiguous excerpt, `(T, F)`. Its times are shifted to start at 0.

        Args:
            contours: `(T, 28, 2)`, for all recordings or for none.
            source: a digest of the file's content, equal for all its excerpts.
            start_time: the time of the first frame in that file, in seconds.
        """
        tensors = sequence._asdict() | ({} if contours is None else {"contours": contours})
        arrays = {name: tensor.numpy(force=True) for name, tensor in tensors.items()}
        first_row = self._writer.add(arrays | {"times": arrays["times"] - arrays["times"][0]})
        self._recordings.append(RecordingInfo(first_row, len(sequence.times), source, float(start_time)))
        return self._recordings[-1]

    def add_segment(
        self, recording: RecordingInfo, entry: Entry, digest: str, frames: slice = slice(None)
    ) -> None:
        """Label some `frames` of a recording, by default all. Segments keep the order of these calls."""
        first, stop, _ = frames.indices(recording.frame_count)
        if stop <= first:
            raise InputError("the segment contains no frame", entry.name)
        self._segments.append((recording.first_row + first, stop - first, entry, digest))

    def add_feature_set(self, features: FeatureSet, extra_columns: Iterable[Tensor] = ()) -> None:
        """Copy recordings and segments. Selections from one feature set share their recordings."""
        whole, extra_values = features.whole_recordings, iter(extra_columns)
        first_rows = []
        for index, (old_row, _, source, start_time) in enumerate(features.recordings):
            key = id(features.frames["features"]), old_row
            if key not in self._copied_rows:
                sequence = whole.get_segment(index)
                if (values := next(extra_values, None)) is not None:
                    sequence = sequence._replace(features=torch.cat([sequence.features, values.cpu()], 1))
                contours = whole.read("contours", slice(index, index + 1)) if whole.has_contours else None
                self._copied_rows[key] = self.add_recording(
                    sequence, None if contours is None else torch.from_numpy(contours), source, start_time
                ).first_row
            first_rows.append(self._copied_rows[key])
        starts, deselected_rows = features._relocate_segments(torch.tensor(first_rows, dtype=torch.int64))
        self._segments += zip(
            starts.tolist(), features.lengths.tolist(), features.entries, features.digests, strict=True
        )
        self._deselected_rows.append(deselected_rows)

    def build(self, skipped: Iterable[InputError] = ()) -> FeatureSet:
        if not self._segments:
            raise InputError("there are no clips")
        starts, lengths, entries, digests = zip(*self._segments, strict=True)
        return FeatureSet(
            self._writer.finish(),
            torch.tensor(starts),
            torch.tensor(lengths),
            stored_names=self._feature_names,
            feature_names=self._feature_names,
            entries=entries,
            digests=digests,
            settings=self._settings,
            skipped=tuple(skipped),
            stored_recordings=tuple(self._recordings),
            deselected_rows=torch.cat(self._deselected_rows),
        )


def _find_recordings(recordings: Sequence[RecordingInfo], rows: Tensor) -> Tensor:
    """For each of `rows`, the index of the last recording that starts at or before it."""
    first_rows = torch.tensor([recording.first_row for recording in recordings], dtype=torch.int64)
    return torch.searchsorted(first_rows, rows.contiguous(), right=True) - 1


def _make_entries(
    words: Sequence[str] | None, speakers: Sequence[str] | None, names: Sequence[str] | None
) -> list[Entry]:
    if words is None:
        raise InputError("words: each clip needs one")
    return [
        Entry(
            Path(f"clip{i + 1}" if names is None else names[i]),
            normalise_name(str(word)),
            DEFAULT_SPEAKER if speakers is None else normalise_name(str(speakers[i])),
        )
        for i, word in enumerate(words)
    ]
