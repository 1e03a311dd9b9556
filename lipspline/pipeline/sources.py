"""The pipeline's inputs, which are files, cuts of files or frames in memory, and their decoding."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.corpora.entry import Entry
from lipspline.data.video import Clip, read_frames, to_pixel_array
from lipspline.errors import InputError
from lipspline.parallel.threads import prefetch_in_thread
from lipspline.pipeline.frames import FrameBatch

CHUNK_FRAMES = 256
CHUNK_PIXELS = 32 << 20  # 16 frames of 1080p.


class InMemory(NamedTuple):
    pixels: np.ndarray  # (T, 3, H, W) uint8
    times: np.ndarray  # (T,) float32 seconds from the first frame


class AnyLength(Entry):
    """A file whose features are not retained, so that the limit on a clip's frames does not apply."""


class Excerpt(Entry):
    """A cut whose end may lie past the last frame, and whose frames are timed from its `start`."""


Source = Entry | InMemory
type ClipLike = str | Path | Entry | Clip | InMemory | Tensor | np.ndarray


class Chunk(NamedTuple):
    """Consecutive frames of the source with index `clip`, or the `error` that ended it."""

    clip: int
    frames: FrameBatch | None
    times: np.ndarray  # (T,) float32 seconds
    is_last: bool = False
    error: InputError | None = None


def check_times(times: np.ndarray, frame_count: int, previous: float = -np.inf) -> None:
    """Require one finite time for each frame, in ascending order and after `previous`."""
    if times.shape != (frame_count,):
        raise InputError(f"times: expected shape ({frame_count},), received {times.shape}")
    if not (np.isfinite(times).all() and (np.diff(times, prepend=previous) > 0).all()):
        raise InputError("times: each frame needs a time, later than that of the frame before")


def to_source(clip: ClipLike, fps: float = DEFAULT_FPS) -> Source:
    """Convert a path to an `Entry`, and uint8 frames to a view of them. `fps` is for untimed frames."""
    if isinstance(clip, Entry | InMemory):
        return clip
    if isinstance(clip, str | os.PathLike):
        return Entry(Path(clip))
    frames, times = clip if isinstance(clip, Clip) else (clip, None)
    if not isinstance(frames, Tensor | np.ndarray):
        raise InputError(f"a clip is a path or an array of frames, not {type(frames).__name__}")
    pixels = to_pixel_array(frames)
    if times is None:
        return InMemory(pixels, (np.arange(len(pixels)) / fps).astype(np.float32))
    seconds = times.numpy(force=True) if isinstance(times, Tensor) else np.asarray(times)
    check_times(seconds, len(pixels))
    return InMemory(pixels, (seconds - seconds[0]).astype(np.float32))


def get_source_names(sources: Sequence[object]) -> list[str]:
    """Name each source for messages: by its file, or else by its position in the list."""
    return [source.name if isinstance(source, Entry) else f"clip {n}" for n, source in enumerate(sources, 1)]


def _split_array(clip: int, source: InMemory) -> Iterator[Chunk]:
    pixels, times = source
    for first in range(0, len(times), CHUNK_FRAMES):
        span = slice(first, first + CHUNK_FRAMES)
        yield Chunk(clip, FrameBatch(pixels[span]), times[span], span.stop >= len(times))


def _decode_file(clip: int, entry: Entry, fps: float) -> Iterator[Chunk]:
    is_excerpt = isinstance(entry, Excerpt)
    origin = entry.start or 0.0 if is_excerpt else None
    cut = Path(entry.path), entry.start, entry.end, fps, CHUNK_PIXELS, CHUNK_FRAMES
    chunk = None  # Yielded one step late, to mark the last.
    try:
        for frames in read_frames(
            *cut, "nothing" if isinstance(entry, AnyLength) else "features", is_excerpt
        ):
            if chunk:
                yield chunk
            origin = frames[0].time if origin is None else origin
            times = np.array([frame.time - origin for frame in frames], np.float32)
            chunk = Chunk(clip, FrameBatch.from_decoded(frames), times)
    except InputError as error:
        chunk = Chunk(clip, None, np.zeros(0, np.float32), error=error)
    if chunk:
        yield chunk._replace(is_last=True)


def decode_sources(sources: Mapping[int, Source], fps: float = DEFAULT_FPS) -> Iterator[Chunk]:
    """Iterate over the chunks of `sources`, which are keyed by index. A thread decodes files ahead."""
    chunks = chain.from_iterable(
        _split_array(clip, source) if isinstance(source, InMemory) else _decode_file(clip, source, fps)
        for clip, source in sources.items()
    )
    has_files = any(isinstance(source, Entry) for source in sources.values())
    return prefetch_in_thread(chunks) if has_files and torch.get_num_threads() > 1 else chunks
