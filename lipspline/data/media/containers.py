"""Decode the video and audio of container files with PyAV."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from itertools import chain, dropwhile, groupby
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import torch
from av.container import InputContainer
from av.stream import Disposition
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.media.conversion import PictureFactory
from lipspline.data.media.damage import CorruptionDetector
from lipspline.data.media.frames import MAX_GAP_SECONDS, Frame, FrameClock, OpenClip
from lipspline.data.storage import limits
from lipspline.data.storage.paths import translate_os_errors
from lipspline.errors import InputError

# Self-contained formats only: a playlist, whatever its name, would open other files or URLs.
FORMATS = "mov,matroska,avi,mpeg,mpegts,mpegvideo,gif,asf,flv,ogg,wav,flac,mp3,aac"
MIN_THREADED_PIXELS = 640 * 480  # threads cost more than they save on smaller frames
_MAX_ESTIMATED_FPS = 60  # a variable rate may be declared as 1,000 frames/s
_INDEXED_FORMATS = ("mov", "matroska")
_SCANNED_FORMATS = ("mpeg", "mpegts", "avi", "asf", "flv")  # their clock may restart, so it is checked first
_MIN_SEEK_SECONDS, _MIN_SCAN_SECONDS = 1.0, 4.0
_MAX_SEEK_SECONDS = 1e6
_MAX_REORDER_SECONDS = 0.5  # by which the order of packets may differ from their timestamps'
_AUDIO_LEAD_SECONDS = 2.0  # a file may store audio this far ahead of its video
_AUDIO_JITTER_SECONDS = 0.02  # a smaller difference between timestamps and sample count is rounding


@contextmanager
def translate_ffmpeg_errors(path: Path, cause: str) -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise InputError(cause, path) from error


def _open_container(path: Path) -> InputContainer:
    options = {"format_whitelist": FORMATS, "protocol_whitelist": "file"}
    with translate_os_errors(path), translate_ffmpeg_errors(path, "not a video, or truncated or damaged"):
        limits.check_file(path)
        if path.suffix.lower() == ".mp4":
            # The header is complete. Decoding a frame to probe it takes a quarter of a small clip's time.
            with suppress(av.FFmpegError):
                header_only = options | {"format_whitelist": "mov", "codec_whitelist": "none"}
                return av.open(f"file:{path}", container_options=header_only)
        path.open("rb").close()  # reports a permission error as such
        return av.open(f"file:{path}", container_options=options)


def _get_default_stream(streams: Iterable[Any]) -> Any:
    """The stream that a player would choose: the first one marked as default, else the first, else None."""
    streams = (stream for stream in streams if not stream.disposition & Disposition.attached_pic)
    return max(streams, key=lambda stream: bool(stream.disposition & Disposition.default), default=None)


def _get_timestamp(container: InputContainer, frame: Any, stream: Any) -> float | None:
    """Seconds on the container's clock. AVI stores no presentation times."""
    ticks = frame.dts if container.format.name == "avi" else frame.pts
    time_base = stream.time_base
    return None if ticks is None else ticks * time_base.numerator / time_base.denominator


def _read_first_timestamp(path: Path, container: InputContainer) -> float | None:
    """That of the first decodable video frame, which is late in a broadcast cut between key frames."""
    stream = _get_default_stream(container.streams.video)
    if stream is None or stream.codec_context is None:
        return None
    if container.format.name not in _SCANNED_FORMATS:
        return None if stream.start_time is None else float(stream.start_time * stream.time_base)
    with _open_container(path) as reopened:
        for packet in reopened.demux(reopened.streams[stream.index]):
            with suppress(av.InvalidDataError):
                if frames := packet.decode():
                    return _get_timestamp(reopened, frames[0], stream)
    return None


@lru_cache(maxsize=64)
def _scan_clock(path: Path, stream_index: int, _file_version: tuple[int, ...]) -> float | None:
    """The first frame's timestamp, or None if the clock restarts, as in recordings joined end to end."""
    with _open_container(path) as container:
        stream, previous_dts = container.streams[stream_index], None
        for dts in (packet.dts for packet in container.demux(stream) if packet.dts is not None):
            if previous_dts is not None and (previous_dts - dts) * stream.time_base > _MAX_REORDER_SECONDS:
                return None
            previous_dts = dts
        return _read_first_timestamp(path, container)


def _find_seek_origin(path: Path, container: InputContainer, stream: Any, start: float) -> float | None:
    """The first frame's timestamp, or None if seeking to `start` is unreliable or not worth its cost."""
    if start > _MIN_SEEK_SECONDS and container.format.name.startswith(_INDEXED_FORMATS):
        return _read_first_timestamp(path, container)
    if start > _MIN_SCAN_SECONDS and container.format.name in _SCANNED_FORMATS:
        stat = path.stat()
        return _scan_clock(path, stream.index, (stat.st_ino, stat.st_size, stat.st_mtime_ns))
    return None


def _seek(
    path: Path, container: InputContainer, streams: list[Any], origin: float, start: float
) -> Iterator[Any]:
    """Yield the packets of `streams` from a key frame of `streams[0]` before `start`.

    Formats without an index seek imprecisely, so the target moves back until a seek lands early enough.
    After a seek in an MPEG program stream, FFmpeg mistimes frames, so its packets are skipped undecoded.
    """
    stream, lead = streams[0], 0.0
    latest = origin + min(start, _MAX_SEEK_SECONDS) - _MAX_REORDER_SECONDS
    while latest - lead > origin and container.format.name != "mpeg":
        with suppress(av.PermissionError):  # FFmpeg's code for a failed seek
            container.seek(int((latest - lead) / stream.time_base), stream=stream)
        packets = dropwhile(
            lambda packet: packet.stream_index != stream.index or not packet.is_keyframe,
            container.demux(streams),
        )
        if (packet := next(packets, None)) and (packet.dts or packet.pts or 0) * stream.time_base <= latest:
            yield from chain([packet], packets)
            return
        lead = max(_MAX_REORDER_SECONDS, 2 * lead)
    with _open_container(path) as reopened:
        all_packets = reopened.demux([reopened.streams[stream.index] for stream in streams])
        packets_since_key_frame: list[Any] = []
        for packet in all_packets:
            is_video = packet.stream_index == stream.index and packet.dts is not None
            is_late = is_video and packet.dts * stream.time_base > latest
            if is_video and packet.is_keyframe and not is_late:
                packets_since_key_frame.clear()
            packets_since_key_frame.append(packet)
            if is_late:
                break
        yield from chain(packets_since_key_frame, all_packets)


def open_video(path: Path, start: float) -> OpenClip:
    """Open a video file. Its frames begin at `start` seconds or earlier."""
    container = _open_container(path)
    try:
        stream = _get_default_stream(container.streams.video)
        if stream is None:
            raise InputError("audio only, with no video" if container.streams.audio else "no video", path)
        if stream.codec_context is None:
            raise InputError("there is no decoder for its video", path)
        limits.check_pixels(path, stream.codec_context.width, stream.codec_context.height)
    except InputError:
        container.close()
        raise
    fps = float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS)
    seconds = (container.duration or 0) / av.time_base if stream.average_rate else 0
    frame_count = stream.frames or seconds * min(fps, _MAX_ESTIMATED_FPS)
    return OpenClip(_decode_video(path, container, stream, start, fps), frame_count, fps)


def _decode_video(
    path: Path, container: InputContainer, stream: Any, start: float, fps: float
) -> Generator[Frame, None, None]:
    with container, translate_ffmpeg_errors(path, "truncated or damaged: a frame cannot be decoded"):
        codec = stream.codec_context
        codec.thread_type = "AUTO"
        codec.thread_count = 0 if codec.width * codec.height > MIN_THREADED_PIXELS else 1  # 0: FFmpeg chooses
        codec.options = {"max_pixels": str(limits.MAX_PIXELS)}
        detector = CorruptionDetector(path, container, stream, start, fps)
        other_streams = [other for other in container.streams if other.index != stream.index]
        streams = [stream, *other_streams] if detector.needs_all_streams else [stream]
        origin = _find_seek_origin(path, container, stream, start)
        packets = (
            container.demux(streams) if origin is None else _seek(path, container, streams, origin, start)
        )
        clock, pictures = FrameClock(fps, origin), PictureFactory(path, stream)
        for packet in packets:
            detector.add_packet(packet)
            try:
                frames = stream.decode(packet) if packet.stream_index == stream.index else []
            except av.InvalidDataError:
                detector.add_bad_frame(was_decoded=False)
                continue
            for frame in frames:
                time = clock.advance(_get_timestamp(container, frame, stream))
                if frame.is_corrupt:
                    detector.add_bad_frame(was_decoded=True)
                detector.add_frame(time)
                if not frame.is_corrupt:
                    yield Frame(time, pictures.wrap_frame(frame))
        detector.finish()


def _decode_audio(packets: Iterable[Any], stream_index: int) -> Iterator[av.AudioFrame]:
    """Skips undecodable packets, such as a partial one after a seek. They leave a gap in the timestamps."""
    for packet in packets:
        with suppress(av.InvalidDataError):
            yield from packet.decode() if packet.stream.index == stream_index else ()


def _resample_audio(frames: Iterable[av.AudioFrame], rate: int) -> Iterator[tuple[float | None, np.ndarray]]:
    """Yield timestamps and mono samples. A broadcast may change its sample rate or channel layout midway."""
    for _, run in groupby(frames, lambda frame: (frame.format.name, frame.layout.name, frame.sample_rate)):
        resampler = av.AudioResampler("fltp", rate=rate)
        for frame in chain(run, [None]):
            yield from ((output.time, output.to_ndarray().mean(0)) for output in resampler.resample(frame))


def _align_audio(
    path: Path, chunks: Iterable[tuple[float | None, np.ndarray]], origin: float | None, rate: int
) -> Iterator[np.ndarray]:
    """Place `chunks` at their timestamps, from `origin`: gaps become silence and overlaps are dropped."""
    output_count, previous_end = 0, None
    position = 0  # of the next chunk's first sample, in the output
    for timestamp, samples in chunks:
        if timestamp is not None:
            gap = 0.0 if previous_end is None else timestamp - previous_end
            is_reset = not -_MAX_REORDER_SECONDS <= gap <= MAX_GAP_SECONDS
            origin = timestamp - position / rate if origin is None or is_reset else origin
            if previous_end is None or abs(timestamp - origin - position / rate) > _AUDIO_JITTER_SECONDS:
                position = round((timestamp - origin) * rate)
            previous_end = timestamp + len(samples) / rate
        if position > output_count:
            limits.check_memory(path, 4 * (position - output_count))
            yield np.zeros(position - output_count, np.float32)
        yield samples[max(0, output_count - position) :]
        position += len(samples)
        output_count = max(output_count, position)


def iter_audio_chunks(path: Path, rate: int, start: float = 0.0) -> Generator[np.ndarray, None, None]:
    """Yield mono float32 samples at `rate` Hz, from `start` seconds after the first video frame."""
    with (
        _open_container(path) as container,
        translate_ffmpeg_errors(path, "truncated or damaged: its audio cannot be decoded"),
    ):
        audio, video = map(_get_default_stream, (container.streams.audio, container.streams.video))
        if audio is None or audio.codec_context is None:
            raise InputError("it has no audio", path)
        seek_start, skip_count = start - _AUDIO_LEAD_SECONDS, round(start * rate)
        origin = None if video is None else _find_seek_origin(path, container, video, seek_start)
        if origin is None:
            packets, origin = container.demux(audio), _read_first_timestamp(path, container)
        else:
            packets = _seek(path, container, [video, audio], origin, seek_start)
            origin, skip_count = origin + skip_count / rate, 0
        timed_chunks = _resample_audio(_decode_audio(packets, audio.index), rate)
        for samples in _align_audio(path, timed_chunks, origin, rate):
            if len(samples) > skip_count:
                yield samples[skip_count:]
            skip_count = max(0, skip_count - len(samples))


def read_audio(
    path: str | Path, rate: int = 16000, start: float | None = None, end: float | None = None
) -> Tensor:
    """Read the mono float32 samples `(L,)` of a video or audio file, with full scale at 1.

    `start` and `end` are in seconds from the first video frame, as in `read_clip`.
    """
    max_count = None if end is None else max(0, round(end * rate) - round((start or 0) * rate))
    chunks, sample_count = [np.zeros(0, np.float32)], 0
    with closing(iter_audio_chunks(Path(path), rate, start or 0)) as decoded_chunks:
        for chunk in decoded_chunks:
            chunks.append(chunk)
            sample_count += len(chunk)
            limits.check_memory(Path(path), 4 * sample_count)
            if max_count is not None and sample_count >= max_count:
                break
    return torch.from_numpy(np.concatenate(chunks)[:max_count])


class MediaInfo(NamedTuple):
    comment: str
    has_audio: bool


def probe_media(path: Path) -> MediaInfo:
    with _open_container(path) as container:
        return MediaInfo(container.metadata.get("comment", ""), bool(container.streams.audio))


def has_audio(path: Path) -> bool:
    """Whether `path` is a container with an audio stream, whatever its suffix. False for any other clip."""
    with suppress(InputError):
        return probe_media(path).has_audio
    return False


def read_video_offset(path: Path) -> float:
    """Seconds from the start of playback to the first video frame. 0 for a clip that is not a container."""
    with suppress(InputError, av.FFmpegError), _open_container(path) as container:
        first_timestamp = _read_first_timestamp(path, container) or 0.0
        return max(0.0, first_timestamp - max(0, container.start_time or 0) / av.time_base)
    return 0.0
