"""What `LipReader` takes as clips. The kind of each input is decided here, once."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from lipspline.conventions import Progress
from lipspline.data.corpora.entry import Entry
from lipspline.data.exchange import is_feature_file, open_features
from lipspline.data.features import FeatureSet
from lipspline.data.storage.files import read_file_kind
from lipspline.data.storage.paths import ARRAY_SUFFIXES, TABLE_SUFFIXES
from lipspline.data.video import Clip
from lipspline.errors import BadClipsError, InputError
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.sources import ClipLike, InMemory, Source, to_source
from lipspline.reader.data_source import DataSource

type Clips = ClipLike | Measured | FeatureSet | Iterable[ClipLike | Measured]
NO_VIDEO = "this model was trained on features of your own, and reads no video"
_BATCH_FRAME_COUNT = 1 << 15
_BATCH_DIMENSION_COUNT = 5  # Of an array that holds several clips.


class Input(NamedTuple):
    name: str  # A path as it was given, or the input's number.
    content: FeatureSet | Measured | Source | InputError


def list_clips(clips: Clips) -> list[Any]:
    """One clip, or any collection of clips: a list, a generator, an array of paths or a batch of frames."""
    if isinstance(clips, np.ndarray) and clips.dtype.kind in "OU":
        return list(clips.reshape(-1))
    if isinstance(clips, np.ndarray | Tensor):
        return list(clips) if clips.ndim == _BATCH_DIMENSION_COUNT else [clips]
    is_single = isinstance(clips, str | bytes | Mapping | Clip | InMemory | Measured)  # These iterate too.
    return [clips] if is_single or not isinstance(clips, Iterable) else list(clips)


def open_inputs(clips: Clips, extractor: Extractor, reads_video: bool) -> list[Input]:
    """Open the features files among `clips`. A path of no known kind is taken for a video."""
    inputs = []
    for number, clip in enumerate(list_clips(clips), 1):
        is_path = isinstance(clip, str | os.PathLike)
        name = str(clip) if is_path else clip.name if isinstance(clip, Entry) else f"clip {number}"
        try:
            if isinstance(clip, FeatureSet):
                name = "features"
            elif is_path and _is_features_path(Path(clip)):
                clip = open_features(clip, labelled=False)
            elif not reads_video:
                raise InputError(NO_VIDEO)
            elif not isinstance(clip, Measured):
                clip = to_source(clip, extractor.fps)
            elif (count := clip.features.shape[1]) != len(names := extractor.module.feature_names):
                raise InputError(f"it has {count} features a frame; this model's recipe has {len(names)}")
        except InputError as error:
            clip = attribute_error(error, name)
        inputs.append(Input(name, clip))
    return inputs


def _is_features_path(path: Path) -> bool:
    is_exchange_format = path.suffix.lower() in TABLE_SUFFIXES | ARRAY_SUFFIXES
    return is_feature_file(path) if is_exchange_format else read_file_kind(path) is not None


def attribute_error(error: InputError, name: str) -> InputError:
    return error if error.path else InputError(error.cause, name)


def split_inputs(inputs: Sequence[Input]) -> tuple[dict[int, Any], dict[int, Any]]:
    """The contents that must be tracked, and the other contents, each by input index."""
    videos = {index: content for index, (_, content) in enumerate(inputs) if isinstance(content, Source)}
    return videos, {index: content for index, (_, content) in enumerate(inputs) if index not in videos}


def _iter_measured(extractor: Extractor, inputs: Sequence[Input]) -> Iterator[tuple[int, Any]]:
    """Each input's index and content, with videos replaced by their `Measured` or error, as they finish."""
    videos, others = split_inputs(inputs)
    indices = list(videos)
    yield from others.items()
    yield from ((indices[position], lips) for position, lips in extractor.stream(list(videos.values())))


def open_labelled_clips(clips: Clips, extractor: Extractor, reads_video: bool) -> DataSource:
    """The clips of `fit(clips, words)`. Frames in memory are measured now, and files when they are loaded."""
    inputs = open_inputs(clips, extractor, reads_video)
    contents: list[Any] = [item.content for item in inputs]
    if all(isinstance(content, Entry | FeatureSet) for content in contents):
        return DataSource(contents)
    outcomes = {i: x if isinstance(x, InputError) else [x] for i, x in _iter_measured(extractor, inputs)}
    entries = [Entry(Path(item.name)) for item in inputs]
    return DataSource(extractor.feature_set(collect_results(outcomes, None), entries))


def iter_feature_sets(
    extractor: Extractor, inputs: Sequence[Input], progress: Progress | None
) -> Iterator[tuple[list[int], FeatureSet | InputError]]:
    """The indices of some inputs, and their features or error. Clips are batched, one segment each."""
    batch: dict[int, Measured] = {}
    frame_count = 0
    for done_count, (index, content) in enumerate(_iter_measured(extractor, inputs), 1):
        if isinstance(content, Measured):
            batch[index] = content
            frame_count += len(content.times)
        else:
            yield [index], content
        if batch and (frame_count > _BATCH_FRAME_COUNT or done_count == len(inputs)):
            names = [inputs[index].name for index in batch]
            entries = [Entry(Path(name)) for name in names]
            # Complete settings would hash the tracker's weights.
            settings = {"recipe": extractor.module.recipe}
            yield list(batch), extractor.feature_set(list(batch.values()), entries, names, settings=settings)
            batch, frame_count = {}, 0
        if progress:
            progress(done_count, len(inputs))


def collect_results[T](
    outcomes: Mapping[int, list[T] | InputError], errors: list[InputError] | None
) -> list[T]:
    """The results in input order. Errors are appended to `errors`, or raised together if that is None."""
    ordered = [outcomes[index] for index in sorted(outcomes)]
    new_errors = [outcome for outcome in ordered if isinstance(outcome, InputError)]
    if errors is not None:
        errors += new_errors
    elif new_errors:
        raise BadClipsError(new_errors)
    return [result for outcome in ordered if isinstance(outcome, list) for result in outcome]
