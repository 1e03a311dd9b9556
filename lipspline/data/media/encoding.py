"""Encode video and audio files with PyAV. `kind` and `overwrite` are those of `open_output`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import torch
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.media.containers import MIN_THREADED_PIXELS, translate_ffmpeg_errors
from lipspline.data.storage.outputs import open_output
from lipspline.errors import InputError

AUDIO_SAMPLE_RATE = 16000
DEFAULT_PRESET = {"crf": "16", "preset": "veryfast"}  # options of libx264
FAST_PRESET = {"crf": "18", "preset": "superfast"}  # the same quality in half the time, and a little larger
PREVIEW_PRESET = {"crf": "21", "preset": "ultrafast"}  # for viewing only; a sixth of the time
_AAC_OPTIONS = {"b": "64k", "aac_coder": "fast"}  # with the defaults, FFmpeg 9.1 hangs on a pure tone
_VARIABLE_RATE_TIME_BASE = Fraction(1, 90_000)
_BT601 = 6  # FFmpeg's code for the colour matrix that its RGB conversion uses


@contextmanager
def open_output_container(
    path: str | Path, kind: str, comment: str, overwrite: bool
) -> Iterator[OutputContainer]:
    cause = "cannot be written; check the disk space, and that its suffix is .mp4 (.wav for audio)"
    with (
        open_output(path, kind, overwrite) as temporary,
        translate_ffmpeg_errors(Path(path), cause),
        av.open(f"file:{temporary}", "w") as container,
    ):
        if comment:
            container.metadata["comment"] = comment
        yield container


class _AudioWriter:
    """Encodes mono samples at `AUDIO_SAMPLE_RATE`."""

    def __init__(self, container: OutputContainer, codec: str, options: dict[str, str]) -> None:
        self._container, self._sample_count = container, 0
        stream = container.add_stream(codec, AUDIO_SAMPLE_RATE, dict(options), layout="mono")
        assert isinstance(stream, av.AudioStream)
        self._stream = stream

    def write(self, samples: np.ndarray) -> np.ndarray:
        if len(samples):
            frame = av.AudioFrame.from_ndarray(
                np.ascontiguousarray(samples[None], np.float32), "fltp", "mono"
            )
            frame.sample_rate, frame.pts = AUDIO_SAMPLE_RATE, self._sample_count
            self._container.mux(self._stream.encode(frame))
            self._sample_count += len(samples)
        return samples

    def write_until(self, chunks: Iterator[np.ndarray], seconds: float) -> None:
        while (
            self._sample_count < seconds * AUDIO_SAMPLE_RATE and (samples := next(chunks, None)) is not None
        ):
            self.write(samples)

    def flush(self) -> None:
        self._container.mux(self._stream.encode(None))


@contextmanager
def open_wave_writer(
    path: str | Path, comment: str = "", kind: str = "audio", overwrite: bool = False
) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
    """Yield a function that appends mono samples at `AUDIO_SAMPLE_RATE` to a WAV file and returns them."""
    with open_output_container(path, kind, comment, overwrite) as container:
        writer = _AudioWriter(container, "pcm_s16le", {})
        yield writer.write
        writer.flush()


def encode_video(
    container: OutputContainer,
    timed_images: Iterable[tuple[float, np.ndarray]],
    fps: float | None,
    audio: Iterable[np.ndarray] | None,
    options: Mapping[str, str],
) -> None:
    """Encode uint8 RGB images `(H, W, 3)` at their times in seconds. With no `fps`, the rate may vary."""
    rate = Fraction(fps or DEFAULT_FPS).limit_denominator(1001)
    stream, reformatter = container.add_stream("libx264", rate, dict(options)), VideoReformatter()
    codec, time_base = stream.codec_context, 1 / rate if fps else _VARIABLE_RATE_TIME_BASE
    codec.colorspace, codec.time_base = _BT601, time_base
    audio_writer = None if audio is None else _AudioWriter(container, "aac", _AAC_OPTIONS)
    audio_chunks, pts = iter(audio or ()), -1
    for time, image in timed_images:
        height, width, _ = image.shape
        if height % 2 or width % 2:  # 4:2:0 chroma needs even sides
            image = np.pad(image, ((0, height % 2), (0, width % 2), (0, 0)), "edge")
        if pts < 0:
            codec.height, codec.width, _ = image.shape
            codec.thread_count = 0 if height * width > MIN_THREADED_PIXELS else 1
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), "rgb24")
        frame = reformatter.reformat(frame, format="yuv420p", threads=1)
        pts = max(pts + 1, round(time / time_base))
        frame.pts, frame.time_base = pts, time_base
        container.mux(stream.encode(frame))
        if audio_writer:
            audio_writer.write_until(audio_chunks, time)
    if pts < 0:
        raise InputError("there are no frames to write")
    container.mux(stream.encode())
    if audio_writer:
        audio_writer.write_until(audio_chunks, math.inf)
        audio_writer.flush()


def write_video(
    path: str | Path,
    frames: Tensor | Iterable[Tensor],
    fps: float = DEFAULT_FPS,
    audio: Iterable[np.ndarray] | None = None,
    comment: str = "",
    options: Mapping[str, str] = DEFAULT_PRESET,
    kind: str = "video",
    overwrite: bool = False,
) -> None:
    """Write uint8 RGB `(T, 3, H, W)`, or consecutive such chunks, as H.264 that browsers play.

    An odd side gains a repeated row or column. `audio` yields mono samples at `AUDIO_SAMPLE_RATE`.
    """
    chunks = [frames] if isinstance(frames, Tensor) else frames
    images = (image for chunk in chunks for image in _to_images(path, chunk))
    rate = Fraction(fps).limit_denominator(1001)
    timed_images = ((float(index / rate), image) for index, image in enumerate(images))
    with open_output_container(path, kind, comment, overwrite) as container:
        encode_video(container, timed_images, fps, audio, options)


def _to_images(path: str | Path, chunk: Tensor) -> np.ndarray:
    """`(T, 3, H, W)` as contiguous `(T, H, W, 3)`."""
    if chunk.dtype != torch.uint8 or chunk.ndim != 4 or chunk.shape[1] != 3:
        raise InputError(f"expected uint8 (T, 3, H, W), received {chunk.dtype} {tuple(chunk.shape)}", path)
    images = chunk.permute(0, 2, 3, 1).numpy(force=True)
    # NumPy interleaves planes far faster than it copies across them.
    return images if images.flags.c_contiguous else np.stack(list(np.moveaxis(images, -1, 0)), -1)
