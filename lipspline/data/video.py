"""Read any clip (a video, a still, a directory of frames or an array) as upright RGB frames with times."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.corpora.entry import list_frame_files
from lipspline.data.media import arrays, containers, stills
from lipspline.data.media.containers import read_audio
from lipspline.data.media.conversion import VideoPicture
from lipspline.data.media.encoding import write_video
from lipspline.data.media.frames import Frame, OpenClip
from lipspline.data.storage import limits
from lipspline.data.storage.paths import ARRAY_SUFFIXES, is_image, translate_os_errors
from lipspline.errors import InputError

__all__ = ["Clip", "read_audio", "read_chunks", "read_clip", "write_video"]

CHUNK_BYTES = 32 << 20
TIME_TOLERANCE_SECONDS = 1e-3  # Matroska and people round times to milliseconds
_MAX_OVERRUN_SECONDS = 0.5  # of a cut's end past the last frame


class Clip(NamedTuple):
    frames: Tensor  # (T, 3, H, W) uint8 RGB
    times: Tensor  # (T,) float32 seconds from the clip's first frame


def to_pixel_array(frames: np.ndarray | Tensor) -> np.ndarray:
    """View uint8 frames `(T, H, W)`, `(T, H, W, C)` or `(T, C, H, W)` as RGB `(T, 3, H, W)`."""
    if str(frames.dtype).removeprefix("torch.") != "uint8" or 0 in frames.shape:
        received = f"{frames.dtype} {tuple(frames.shape)}"
        raise InputError(f"expected uint8 (T, H, W, 3) or (T, 3, H, W), received {received}", "frames")
    array = frames.numpy(force=True) if isinstance(frames, Tensor) else frames
    video = arrays.to_channels_last("frames", array)
    return np.broadcast_to(video, (*video.shape[:3], 3)).transpose(0, 3, 1, 2)


def open_clip(path: Path, start: float, fps: float) -> OpenClip:
    """Open any form of clip at `start` seconds or earlier. `fps` is the rate of one that declares none."""
    with translate_os_errors(path):
        if files := list_frame_files(path):
            return stills.open_images(files, fps)
        limits.check_file(path)
        if is_image(path):
            return stills.open_images([path], fps)
        if path.suffix.lower() in ARRAY_SUFFIXES:
            return arrays.open_array(path, fps)
        return containers.open_video(path, start)


def read_clip(
    path: str | Path, start: float | None = None, end: float | None = None, fps: float = DEFAULT_FPS
) -> Clip:
    """Read the frames from `start` up to but not including `end`, in seconds from the file's first frame.

    `fps` is the rate of a clip that declares none, such as a directory of frames.
    """
    chunks = list(_iter_clips(read_frames(Path(path), start, end, fps, CHUNK_BYTES // 3, retained="pixels")))
    return chunks[0] if len(chunks) == 1 else Clip(*map(torch.cat, zip(*chunks, strict=True)))


def read_chunks(
    path: str | Path,
    start: float | None = None,
    end: float | None = None,
    chunk_bytes: int = CHUNK_BYTES,
    fps: float = DEFAULT_FPS,
) -> Iterator[Clip]:
    """`read_clip` in consecutive chunks of at most `chunk_bytes` (or one frame), in bounded memory."""
    return _iter_clips(read_frames(Path(path), start, end, fps, chunk_bytes // 3))


def estimate_duration(path: str | Path, start: float | None = None, end: float | None = None) -> float:
    """A clip's approximate length in seconds, from its cut or its file's header; 0 if neither gives it."""
    if end is not None:
        return end - (start or 0)
    clip = open_clip(Path(path), 0.0, DEFAULT_FPS)
    clip.frames.close()
    return max(0.0, clip.declared_frame_count / clip.fps - (start or 0))


def _cut_frames(
    path: Path, frames: Iterator[Frame], start: float, end: float, allow_overrun: bool
) -> Iterator[Frame]:
    last_time, is_empty = None, True
    for frame in frames:
        last_time = frame.time
        if frame.time >= end - TIME_TOLERANCE_SECONDS:
            break
        if frame.time >= start - TIME_TOLERANCE_SECONDS:
            is_empty = False
            yield frame
    if last_time is None:
        raise InputError("there are no frames in it", path)
    overruns = not allow_overrun and last_time + _MAX_OVERRUN_SECONDS < end < math.inf
    if overruns or (is_empty and last_time < start):
        raise InputError(
            f"the cut runs past the last frame, at {last_time:g} s; start and end are seconds", path
        )
    if is_empty:
        raise InputError(f"no frame lies between {start:g} s and {end:g} s", path)


def read_frames(
    path: Path,
    start: float | None = None,
    end: float | None = None,
    fps: float = DEFAULT_FPS,
    max_pixels: int = 0,
    max_frames: int = limits.MAX_FRAMES,
    retained: Literal["nothing", "features", "pixels"] = "features",
    allow_overrun: bool = False,
) -> Iterator[list[Frame]]:
    """Yield a cut's frames in batches of at most `max_pixels` and `max_frames`, but at least one frame.

    Times count from the file's first frame. Video frames are not converted to RGB yet.
    `retained` is what the caller keeps of each frame, and selects the limit on their number.
    With `allow_overrun`, an `end` past the last frame is not an error.
    """
    start, end = start or 0.0, math.inf if end is None else end
    if not 0 <= start < end:
        raise InputError(f"cannot cut from {start:g} s to {end:g} s", path)
    clip = open_clip(path, start, fps)
    expected_count = min(clip.declared_frame_count - start * clip.fps, (end - start) * clip.fps)
    batch: list[Frame] = []
    with translate_os_errors(path), closing(clip.frames):
        for count, (time, picture) in enumerate(_cut_frames(path, clip.frames, start, end, allow_overrun), 1):
            if isinstance(picture, VideoPicture):
                pixel_count = math.prod(picture.size)
            else:  # decoded here, so that a bad image is reported by this generator
                image = picture()
                pixel_count, picture = image.size // 3, image.view
            if retained != "nothing":
                limits.check_frames(path, max(count, expected_count))
            if retained == "pixels":
                limits.check_memory(path, max(count, expected_count) * 3 * pixel_count)
            if batch and (len(batch) == max_frames or (len(batch) + 1) * pixel_count > max_pixels):
                yield batch
                batch = []
            batch.append(Frame(time, picture))
    yield batch


def stack_frames(frames: Sequence[Frame], planar: bool = False) -> np.ndarray:
    """uint8 `(T, 3, H, W)`, contiguous if `planar`. NumPy does the copy, so that no torch threads start."""
    images = [frame.pixels() for frame in frames]
    if not planar:
        return np.stack(images).transpose(0, 3, 1, 2)
    pixels = np.empty((len(images), 3, *images[0].shape[:2]), np.uint8)
    return np.stack([image.transpose(2, 0, 1) for image in images], out=pixels)


def _iter_clips(batches: Iterator[list[Frame]]) -> Iterator[Clip]:
    origin = None
    for frames in batches:
        origin = frames[0].time if origin is None else origin
        times = np.array([frame.time - origin for frame in frames], np.float32)
        yield Clip(torch.from_numpy(stack_frames(frames, planar=True)), torch.from_numpy(times))
