"""The output of every decoder: timed frames whose pixels are converted on demand."""

from collections.abc import Callable, Generator
from typing import NamedTuple

import numpy as np

SAMPLING_GRID_SHAPE = (12, 16)  # rows and columns of the pixels that shot-change detection compares
_MAX_TIMESTAMP_JITTER_SECONDS = 0.1  # a timestamp further back than this means that the clock was reset
MAX_GAP_SECONDS = 3600.0  # so does a longer jump forward, as when an MPEG-TS clock wraps around
_MAX_FRAME_PERIOD_SECONDS = 0.25  # a longer interval is a gap, and says nothing about the frame rate


class Box(NamedTuple):
    """A rectangle of an upright frame, in pixels."""

    top: int
    left: int
    height: int
    width: int

    @property
    def index(self) -> tuple[slice, slice]:  # type: ignore[override]
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)


def make_sampling_grid(height: int, width: int) -> tuple[slice, slice]:
    """Evenly spaced rows and columns of an image, about `SAMPLING_GRID_SHAPE` of them."""
    row_step, column_step = max(1, height // SAMPLING_GRID_SHAPE[0]), max(1, width // SAMPLING_GRID_SHAPE[1])
    return slice(row_step // 2, None, row_step), slice(column_step // 2, None, column_step)


class Frame(NamedTuple):
    time: float  # seconds from the file's first frame
    pixels: Callable[[], np.ndarray]  # (H, W, 3) uint8 RGB, upright, with square pixels


class OpenClip(NamedTuple):
    frames: Generator[Frame, None, None]
    declared_frame_count: float  # from the file's header; 0 if it gives none
    fps: float


class FrameClock:
    """Converts timestamps, in seconds, to strictly increasing times from `origin` (default: the first).

    Gaps are preserved. After a clock reset, time continues one frame period after the previous frame.
    """

    def __init__(self, fps: float, origin: float | None = None) -> None:
        self._period, self._origin = 1 / fps, origin
        self._time, self._timestamp = -self._period, origin

    def advance(self, timestamp: float | None) -> float:
        time = self._time + self._period
        if timestamp is not None:
            interval = 0.0 if self._timestamp is None else timestamp - self._timestamp
            is_reset = self._time >= 0 and not -_MAX_TIMESTAMP_JITTER_SECONDS <= interval <= MAX_GAP_SECONDS
            if self._origin is None or is_reset:
                self._origin = timestamp - time
            elif 0 < interval <= _MAX_FRAME_PERIOD_SECONDS:
                self._period = interval
            time, self._timestamp = timestamp - self._origin, timestamp
        # Half a period for a repeated timestamp, so that later frames return to their own timestamps.
        self._time = time if time > self._time else self._time + self._period / 2
        return self._time
