"""Decode live video from a camera or a pipe."""

import sys
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from queue import Empty, Full, Queue
from typing import IO, Any

import av

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.media.containers import FORMATS, translate_ffmpeg_errors
from lipspline.data.media.conversion import PictureFactory
from lipspline.data.media.frames import Frame, FrameClock
from lipspline.data.storage import limits
from lipspline.errors import InputError

PIPE_NAME = "-"
_PIPE_OPTIONS = {
    "format_whitelist": f"{FORMATS},nut,yuv4mpegpipe",
    "protocol_whitelist": "none",  # read nothing but the pipe
    "analyzeduration": "100000",  # microseconds; the default delays the first frame by seconds
}
_CAMERA_OPTIONS = {"framerate": "30"}
_POLL_SECONDS = 0.1  # between checks of the stop event
_RETRY_SECONDS = 0.005  # after EAGAIN
_QUEUE_FRAMES = 4


def iter_pipe_frames(pipe: IO[bytes], stop: threading.Event | None = None) -> Generator[Frame, None, None]:
    """Yield the frames of an unbuffered `pipe` as they arrive, until it ends or `stop` is set."""
    with translate_ffmpeg_errors(Path(PIPE_NAME), "not a video stream; send Matroska, MPEG-TS, NUT or Y4M"):
        open_pipe = partial(av.open, pipe, "r", container_options=_PIPE_OPTIONS)
        yield from _decode_in_thread(Path(PIPE_NAME), open_pipe, stop or threading.Event())


def iter_camera_frames(index: int, stop: threading.Event | None = None) -> Generator[Frame, None, None]:
    """Yield the frames of the camera with this zero-based `index`, until `stop` is set."""
    name = Path(f"camera {index}")
    with translate_ffmpeg_errors(name, "it cannot be read; check that it is connected, free and permitted"):
        input_format, device = {"darwin": ("avfoundation", str(index))}.get(
            sys.platform, ("v4l2", f"/dev/video{index}")
        )
        if sys.platform == "win32":
            cameras = [each for each in av.enumerate_input_devices("dshow") if "video" in each.media_types]
            if index >= len(cameras):
                raise InputError(f"there are {len(cameras)} cameras, counted from 0", name)
            input_format, device = "dshow", f"video={cameras[index].name}"
        open_camera = partial(av.open, device, format=input_format, options=_CAMERA_OPTIONS)
        yield from _decode_in_thread(name, open_camera, stop or threading.Event())


def _decode_in_thread(
    name: Path, open_container: Callable[[], Any], stop: threading.Event
) -> Iterator[Frame]:
    """FFmpeg blocks while a stream is stalled, so it runs in a daemon thread that can be abandoned."""
    queue: Queue[Frame | Exception | None] = Queue(_QUEUE_FRAMES)
    closed = threading.Event()

    def put(item: Frame | Exception | None) -> None:
        while not closed.is_set():
            with suppress(Full):
                queue.put(item, timeout=_POLL_SECONDS)
                break

    def produce() -> None:
        try:
            with open_container() as container:
                for frame in _decode_stream(name, container, closed):
                    put(frame)
            put(None)
        except Exception as error:
            put(error)

    thread = threading.Thread(target=produce, daemon=True)
    thread.start()
    try:
        while not stop.is_set():
            with suppress(Empty):
                if (item := queue.get(timeout=_POLL_SECONDS)) is None:
                    return
                if isinstance(item, Exception):
                    raise item
                yield item
    finally:
        closed.set()
        thread.join(2 * _POLL_SECONDS)  # releases the camera, unless it is stalled


def _decode_stream(name: Path, container: Any, closed: threading.Event) -> Iterator[Frame]:
    if not container.streams.video:
        raise InputError("no video", name)
    stream = container.streams.video[0]
    stream.codec_context.thread_type = "SLICE"  # each frame thread would add a frame of latency
    stream.codec_context.options = {"max_pixels": str(limits.MAX_PIXELS)}
    clock = FrameClock(float(stream.average_rate or stream.guessed_rate or DEFAULT_FPS))
    pictures, frame = PictureFactory(name, stream), None
    while not closed.is_set():
        try:
            for frame in container.decode(stream):
                if closed.is_set():
                    return
                if not frame.is_corrupt:
                    yield Frame(clock.advance(frame.time), pictures.wrap_frame(frame))
            break
        except (av.error.BlockingIOError, av.InvalidDataError):  # no frame is ready, or this one is damaged
            closed.wait(_RETRY_SECONDS)
    if frame is None:
        raise InputError("there are no frames in it", name)
