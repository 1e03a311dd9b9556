"""The pipeline for frames that are pushed as they arrive, such as a camera's."""

import numpy as np
from torch import Tensor

from lipspline.data.media.frames import Frame
from lipspline.data.video import to_pixel_array
from lipspline.errors import InputError
from lipspline.pipeline.driver import Measured, PipelineRun
from lipspline.pipeline.frames import FrameBatch
from lipspline.pipeline.sources import CHUNK_FRAMES, Chunk, check_times

STEP_SECONDS = 0.09  # Between two runs of the networks. One frame costs them nearly as much as three.


class LipStream:
    """Measures one recording in pieces of any length, down to single frames, as if it were whole.

    A frame is returned less than `STEP_SECONDS` after it becomes final.
    """

    def __init__(self, run: PipelineRun, fps: float) -> None:
        self._run = run
        self._state = run.streams[0]
        self._fps = fps
        self._frame_count = 0
        self._first_time, self._last_time, self._next_step_time = 0.0, -np.inf, -np.inf
        self._size: tuple[int, int] | None = None
        self._frames: list = []  # Not located yet.
        self._times: list[float] = []

    def push(self, frames: np.ndarray | Tensor, times: np.ndarray | Tensor | float | None = None) -> Measured:
        """Take a uint8 RGB frame `(H, W, 3)`, or several, and return the frames that have become final.

        `times` are seconds on any clock. Those of the result count from the first frame.
        """
        pixels = to_pixel_array(frames[None] if frames.ndim in (2, 3) else frames)
        seconds = (self._frame_count + np.arange(len(pixels))) / self._fps if times is None else times
        return self._push_batch(FrameBatch(pixels), np.asarray(seconds, np.float64).reshape(-1))

    def push_decoded(self, frame: Frame) -> Measured:
        """As `push`, but only the pixels around the mouth are converted to RGB."""
        return self._push_batch(FrameBatch.from_decoded([frame]), np.array([frame.time]))

    def finish(self) -> Measured:
        """Return the frames that were still waiting."""
        return self._advance(is_last=True)

    @property
    def problem(self) -> str | None:
        """Why the frames so far are unusable, if they are."""
        error = self._state.find_error()
        return error.cause if error else None

    def _push_batch(self, batch: FrameBatch, seconds: np.ndarray) -> Measured:
        if self._state.is_ended:
            raise InputError("the stream is finished; start another")
        if batch.size != (self._size or batch.size):
            raise InputError(f"frames: expected the height and width {self._size}, received {batch.size}")
        check_times(seconds, len(batch), self._last_time)
        if not self._frame_count:
            self._first_time, self._size = seconds[0], batch.size
        self._frame_count += len(seconds)
        self._last_time = seconds[-1]
        self._times.extend(seconds - self._first_time)
        if seconds[-1] < self._next_step_time:
            is_array = isinstance(batch.frames, np.ndarray)  # A camera may overwrite its buffer.
            self._frames.extend(np.copy(batch.frames) if is_array else batch.frames)
            return Measured.from_table(self._run.empty_table)
        self._frames.extend(batch.frames)
        self._next_step_time = seconds[-1] + STEP_SECONDS
        return self._advance(is_last=False)

    def _advance(self, is_last: bool) -> Measured:
        frames, times = self._frames, np.array(self._times, np.float32)
        self._frames, self._times = [], []
        spans = [slice(first, first + CHUNK_FRAMES) for first in range(0, len(times), CHUNK_FRAMES)]
        chunks = [Chunk(0, FrameBatch(frames[span]), times[span]) for span in spans]
        if is_last:
            chunks.append(Chunk(0, None, times[:0], is_last=True))
        tables = [output.table for chunk in chunks for output in self._run.measure(self._run.locate([chunk]))]
        return Measured.from_table(np.concatenate(tables))
