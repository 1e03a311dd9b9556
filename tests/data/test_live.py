"""Live streams: clock discontinuities, stalls, and devices that are not ready."""

import io
import os
import threading
import time
from unittest.mock import MagicMock

import av
import numpy as np
import pytest

from lipspline.data.media import streams
from lipspline.data.media.frames import FrameClock
from lipspline.errors import InputError


@pytest.mark.parametrize(
    ("timestamps", "expected"),
    [
        ([7.0, 7.1, 7.2, 0.0, 0.1], [0, 0.1, 0.2, 0.3, 0.4]),  # a restart
        ([7.0, 7.1, 7.2, 6.9, 7.0], [0, 0.1, 0.2, 0.3, 0.4]),  # a step back
        ([7.0, 7.1, 67.1, 67.2, 0.0], [0, 0.1, 60.1, 60.2, 60.3]),  # a gap
        ([7.0, 7.1, 95443.7, 95443.8], [0, 0.1, 0.2, 0.3]),  # a 33-bit clock that wrapped backwards
        ([7.0, 7.1, 7.1, 7.2, 7.3], [0, 0.1, 0.15, 0.2, 0.3]),  # a repeated timestamp
        ([7.0, 7.1, None, 7.3], [0, 0.1, 0.2, 0.3]),
    ],
)
def test_frame_times_increase_across_discontinuities(timestamps, expected):
    clock = FrameClock(fps=1000)  # as a variable-rate stream declares
    assert list(map(clock.advance, timestamps)) == pytest.approx(expected)


def test_a_restarted_stream_keeps_its_frames_and_later_gaps(tmp_path, clean, encode):
    millis = [40 * index + 2000 * (index > 5) for index in range(12)]
    first = encode(tmp_path / "a.ts", clean, millis=[9000 + 40 * index for index in range(12)]).read_bytes()
    second = encode(tmp_path / "b.ts", clean, millis=millis).read_bytes()
    times = [frame.time for frame in streams.iter_pipe_frames(io.BytesIO(first + second))]
    assert times == pytest.approx([*np.arange(12) / 25, *(0.48 + np.array(millis) / 1000)], abs=1e-3)


@pytest.mark.parametrize("has_data", [False, True])
def test_stop_ends_a_stalled_stream(has_data, tmp_path, clean, encode):
    read_descriptor, write_descriptor = os.pipe()
    stop = threading.Event()
    with (
        os.fdopen(read_descriptor, "rb", buffering=0) as pipe,
        os.fdopen(write_descriptor, "wb", buffering=0) as writer,
    ):
        writer.write(encode(tmp_path / "a.ts", clean[:, :32, :32]).read_bytes() if has_data else b"")
        frames = streams.iter_pipe_frames(pipe, stop)
        if has_data:
            assert next(frames).time == 0
        threading.Timer(0.2, stop.set).start()
        assert len(list(frames)) < 12 and stop.is_set()


def test_a_camera_that_is_not_ready_is_not_polled_in_a_busy_loop(monkeypatch):
    container = MagicMock()
    container.__enter__.return_value = container
    container.decode.side_effect = av.error.BlockingIOError(11, "Resource temporarily unavailable")
    monkeypatch.setattr(av, "open", lambda *args, **options: container)
    monkeypatch.setattr(streams.sys, "platform", "darwin")
    stop, start_time = threading.Event(), time.monotonic()
    threading.Timer(0.2, stop.set).start()
    assert list(streams.iter_camera_frames(0, stop)) == []
    assert 0 < container.decode.call_count < 1000 * (time.monotonic() - start_time)


def test_a_pipe_of_other_data_is_refused():
    with pytest.raises(InputError, match="not a video stream"):
        list(streams.iter_pipe_frames(io.BytesIO(b"no video\n" * 100)))
