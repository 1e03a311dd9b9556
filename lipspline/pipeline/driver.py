"""The driver: chunks of frames are located and then measured, and each frame comes out once it is final.

Files, arrays, crops and live streams all use one `PipelineRun`.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT
from lipspline.errors import InputError
from lipspline.parallel.threads import limit_op_threads
from lipspline.pipeline.inference import BATCH_FRAMES, FACE_NUMBER, VISIBLE_THRESHOLD, Networks, TrackResult
from lipspline.pipeline.locate import (
    FAINT_THRESHOLD,
    NO_MOUTH,
    FaceChoice,
    Framing,
    MouthTracker,
    run_coroutines,
)
from lipspline.pipeline.measure import (
    COLOUR,
    CONFIDENCE,
    CONTOURS,
    FACE,
    FEATURES,
    TIME,
    LookaheadBuffer,
    Measurer,
)
from lipspline.pipeline.sources import CHUNK_PIXELS, Chunk
from lipspline.pipeline.speakers import SpeakerSelector
from lipspline.vision.timeline import MAX_LOOK_AHEAD
from lipspline.words.sequences import FeatureSequence

MIN_CONFIDENCE = 0.1  # Frames up to this confidence have weight 0.
_BATCHES_PER_STEP = 4  # So many frames are located before any is measured, to fill the searches' batches.
_STEP_PIXELS = {"cpu": 2 * CHUNK_PIXELS, "cuda": 4 * CHUNK_PIXELS}
_MAX_GREY_DIFFERENCE = 1.5  # Grey levels between colour channels.
_MIN_VISIBLE_FRACTION, _MIN_VISIBLE_COUNT = 0.25, 25  # Of a usable clip's frames; either is enough.


class Measured(NamedTuple):
    """Consecutive frames of one clip, on the CPU. Where no mouth was followed, all but the times are 0."""

    features: Tensor  # (T, F)
    contours: Tensor  # (T, 28, 2) in the clip's pixels: the outer ring, then the inner
    confidence: Tensor  # (T,)
    times: Tensor  # (T,) seconds
    face: Tensor  # (T,) int64, which of the clip's faces the frame shows, counted from 1

    @classmethod
    def from_table(cls, table: np.ndarray) -> Self:
        contours = table[:, CONTOURS].reshape(len(table), 2 * RING_POINT_COUNT, 2)
        columns = table[:, FEATURES], contours, table[:, CONFIDENCE], table[:, TIME]
        tensors = [torch.from_numpy(column.copy()) for column in columns]
        return cls._make([*tensors, torch.from_numpy(table[:, FACE].astype(np.int64))])

    @classmethod
    def join(cls, pieces: list[Self]) -> Self:
        return pieces[0] if len(pieces) == 1 else cls(*map(torch.cat, zip(*pieces, strict=True)))

    @property
    def weights(self) -> Tensor:
        """`(T,)` the weight of each frame in a word: its confidence, or 0 where the mouth is lost."""
        confidence = self.confidence.numpy()
        return torch.from_numpy(confidence * (confidence > MIN_CONFIDENCE))

    def to_sequence(self, device: torch.device | None = None) -> FeatureSequence:
        return FeatureSequence(*(tensor.to(device) for tensor in (self.features, self.times, self.weights)))


class Located(NamedTuple):
    """A chunk without its frames, the runs of crops in it, and the attributes of its `MouthTracker`."""

    chunk: Chunk
    runs: list[TrackResult]
    has_confirmed_track: bool
    failure: InputError | None


class Output(NamedTuple):
    """The next final frames of source `clip`, as a table. The last output has an unusable clip's error."""

    clip: int
    table: np.ndarray | None
    is_last: bool
    error: InputError | None


def has_enough_frames(visible_count: int, frame_count: int) -> bool:
    """Whether a clip that shows a mouth in `visible_count` of its frames is usable."""
    return visible_count >= min(_MIN_VISIBLE_FRACTION * frame_count, _MIN_VISIBLE_COUNT)


class StreamState:
    """The state of one recording between chunks. It does not grow with the recording's length."""

    def __init__(self, column_count: int) -> None:
        self.buffers: defaultdict[float, LookaheadBuffer] = defaultdict(LookaheadBuffer)  # By face number.
        self.times = np.zeros(0, np.float32)  # Of the frames that are not final yet.
        self.is_ended = False
        self._column_count = column_count
        self._selector = SpeakerSelector(column_count)
        self._has_confirmed_track = False
        self._failure: InputError | None = None
        self._frame_count = self._visible_count = 0
        self._max_colour = 0.0

    def append(self, located: Located) -> None:
        chunk, runs, self._has_confirmed_track, self._failure = located
        self.times = np.concatenate([self.times, chunk.times])
        self.is_ended = chunk.is_last
        for run in runs:
            self.buffers[run.placements[0, FACE_NUMBER]].append(run)

    def emit_final_frames(self, tables: Sequence[np.ndarray]) -> np.ndarray:
        """Return the rows that no later frame can change, given the measurements of each of `buffers`."""
        times, tracks = self.times, [table[:, : self._column_count] for table in tables]
        if not self.is_ended:
            horizon = np.float64(times[-1]) - MAX_LOOK_AHEAD
            times = times[times <= horizon]
            tracks = [track[track[:, TIME] <= horizon] for track in tracks]
            for face, table, track in zip(list(self.buffers), tables, tracks, strict=True):
                if len(track) == len(table):  # The track has ended.
                    del self.buffers[face]
                elif len(track):
                    self.buffers[face].release(track[:, TIME], table[: len(track), self._column_count :])
        self.times = self.times[len(times) :]
        table = self._selector.select(times, tracks, self.is_ended)
        self._frame_count += len(table)
        is_still = self.is_ended and self._frame_count == 1  # A photo needs contours, but no weight.
        threshold = FAINT_THRESHOLD if is_still else MIN_CONFIDENCE
        threshold = threshold if self._has_confirmed_track else VISIBLE_THRESHOLD
        self._visible_count += int(np.count_nonzero(table[:, CONFIDENCE] > threshold))
        self._max_colour = table[:, COLOUR].max(initial=self._max_colour)
        return table

    def find_error(self, colour_recipe: str | None = None) -> InputError | None:
        """Return why the frames so far are unusable, if so. `colour_recipe` is one that needs colour."""
        if not has_enough_frames(self._visible_count, self._frame_count):
            return copy(self._failure) or InputError(NO_MOUTH)
        if colour_recipe and self._max_colour <= _MAX_GREY_DIFFERENCE:
            return InputError(f"the clip is grey, and the recipe {colour_recipe} needs colour")
        return None


def group_chunks(chunks: Iterable[Chunk], device: torch.device) -> Iterator[list[Chunk]]:
    """Group `chunks` into steps of bounded size, in which no clip occurs twice."""
    max_frames, max_pixels = _BATCHES_PER_STEP * BATCH_FRAMES[device.type], _STEP_PIXELS[device.type]
    step: dict[int, Chunk] = {}
    frame_count = pixel_count = 0
    for chunk in chunks:
        if chunk.clip in step or frame_count >= max_frames or pixel_count >= max_pixels:
            yield list(step.values())
            step, frame_count, pixel_count = {}, 0, 0
        step[chunk.clip] = chunk
        frame_count += len(chunk.times)
        pixel_count += chunk.frames.pixel_count if chunk.frames else 0
    if step:
        yield list(step.values())


class PipelineRun:
    """The recordings in progress, by index. `locate` and `measure` may run in different threads or processes.

    Args:
        names: of the sources, for errors.
    """

    def __init__(
        self, networks: Networks, measurer: Measurer, framing: Framing, face: FaceChoice, names: Sequence[str]
    ) -> None:
        self.networks = networks
        self.streams: defaultdict[int, StreamState] = defaultdict(partial(StreamState, measurer.column_count))
        self._trackers: defaultdict[int, MouthTracker] = defaultdict(partial(MouthTracker, framing, face))
        self._measurer = measurer
        self._names = names
        self.empty_table = np.zeros((0, measurer.column_count), np.float32)

    def locate(self, chunks: Sequence[Chunk]) -> list[Located]:
        """Find and crop the mouths in the next chunk of each of some recordings."""
        trackers = self._trackers
        coroutines = [
            trackers[chunk.clip].track(chunk.frames, chunk.times) for chunk in chunks if chunk.frames
        ]
        with limit_op_threads():
            runs = iter(run_coroutines(coroutines, self.networks))
        located = []
        for clip, frames, times, is_last, error in chunks:
            tracker = trackers[clip]
            chunk = Chunk(clip, None, times, is_last, error)
            located.append(
                Located(chunk, next(runs) if frames else [], tracker.has_confirmed_track, tracker.failure)
            )
            if is_last:
                del trackers[clip]
        return located

    def measure(self, located_chunks: Sequence[Located], min_frame_count: int = 1) -> list[Output]:
        """Return the final frames of the recordings that have ended or have `min_frame_count` waiting."""
        outputs = []
        for located in located_chunks:
            clip, error = located.chunk.clip, located.chunk.error
            if error:
                self.streams.pop(clip, None)
                outputs.append(Output(clip, None, True, error))
            else:
                self.streams[clip].append(located)
        due = {
            clip: stream
            for clip, stream in self.streams.items()
            if stream.is_ended or len(stream.times) >= min_frame_count
        }
        with limit_op_threads():
            tables = iter(
                self._measurer.measure(
                    [buffer for stream in due.values() for buffer in stream.buffers.values()]
                )
            )
        module = self._measurer.module
        colour_recipe = module.recipe if module.measure.needs_colour else None
        for clip, stream in due.items():
            table = stream.emit_final_frames([next(tables) for _ in stream.buffers])
            error = self.streams.pop(clip).find_error(colour_recipe) if stream.is_ended else None
            if error:
                error.path = self._names[clip]
            outputs.append(Output(clip, table, stream.is_ended, error))
        return outputs
