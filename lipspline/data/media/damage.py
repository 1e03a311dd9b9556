"""Detect lost frames. FFmpeg skips what it cannot parse and reports an ordinary end of file.

A gap in the timestamps alone is a variable frame rate, and one bad frame alone is a missing frame. Missing
time next to corrupt data is a loss, which would leave part of a word.
"""

import math
from collections import deque
from pathlib import Path
from typing import Any

from av.container import InputContainer

from lipspline.errors import InputError

_MAX_BAD_FRAMES, _BAD_FRAME_WINDOW = 2, 25  # at most 2 bad frames among 25 consecutive ones
_MAX_DECODER_DELAY_FRAMES = 48  # from a packet to its frame, with frame threads
_MAX_SKIPPED_BYTES, _PACKET_HEADER_BYTES = 512, 32  # between two video packets
_INDEX_BYTES, _INDEX_BYTES_PER_PACKET = 4096, 64  # upper bounds on the index after the last packet
_FORMATS_WITH_DURATION = ("matroska", "avi", "flv", "asf")  # and, unlike MP4, with no table of all packets
_MATROSKA_SEGMENT_ID = b"\x18\x53\x80\x67"
_MAX_MATROSKA_ELEMENTS = 100_000
_TAIL_BYTES, _ZERO_TAIL_BYTES = 1 << 20, 4096  # the first exceeds a Video CD's padding


def _read_matroska_size(path: Path) -> int:
    """The size in bytes that the file's elements declare. FFmpeg only logs that a file is shorter.

    An element is an ID, a length and content. A browser's recording leaves the outer lengths unknown.
    """
    position = 0
    with path.open("rb") as file:
        for _ in range(_MAX_MATROSKA_ELEMENTS):
            file.seek(position)
            header = file.read(12)
            if not header or header[0] < 0x10:
                break
            element_id = header[: 9 - header[0].bit_length()]
            length_field = header[len(element_id) :].ljust(8, b"\x80")
            width = 9 - length_field[0].bit_length()
            unknown_length = (1 << 7 * width) - 1
            length = int.from_bytes(length_field[:width]) & unknown_length
            position += len(element_id) + width + (0 if length == unknown_length else length)
            if element_id == _MATROSKA_SEGMENT_ID and length != unknown_length:
                break
    return position


def _is_mpeg_truncated(tail: bytes) -> bool:
    """Whether the last pack of an MPEG program stream runs past the end. FFmpeg does not flag it."""
    if not any(tail[-_ZERO_TAIL_BYTES:]):  # a preallocated download, unless an end code precedes the zeros
        return b"\0\0\1\xb9" not in tail
    position = tail.rfind(b"\0\0\1\xba")
    if position < 0 or len(tail) - position < 14:
        return position >= 0
    position += 14 + (tail[position + 13] & 7) if tail[position + 4] & 0x40 else 12  # MPEG-2 or MPEG-1 header
    while tail[position : position + 3] == b"\0\0\1" and tail[position + 3 : position + 4] > b"\xba":
        position += 6 + int.from_bytes(tail[position + 4 : position + 6])
    return position > len(tail)


def _is_truncated(path: Path, container_format: str, stream: Any) -> bool:
    size = path.stat().st_size
    if container_format == "mov" and len(stream.index_entries):
        return stream.index_entries[-1].pos + stream.index_entries[-1].size > size
    if container_format in ("mpeg", "gif"):
        with path.open("rb") as file:
            file.seek(max(0, size - _TAIL_BYTES))
            tail = file.read()
        has_gif_trailer = tail.rstrip(b"\0\r\n").endswith(b"\0;")
        return _is_mpeg_truncated(tail) if container_format == "mpeg" else not has_gif_trailer
    return container_format == "matroska" and _read_matroska_size(path) > size


class CorruptionDetector:
    """Observes one decoding pass, and raises `InputError` at a loss after `start` seconds."""

    def __init__(self, path: Path, container: InputContainer, stream: Any, start: float, fps: float) -> None:
        self._path, self._stream, self._start = path, stream, start
        self._format = container.format.name.split(",")[0]
        self.needs_all_streams = self._format in _FORMATS_WITH_DURATION
        # ASF pads its blocks, and WebM stores an alpha channel outside its packets.
        self._is_contiguous = self._format != "asf" and "alpha_mode" not in map(str.lower, stream.metadata)
        self._declared_seconds = (container.duration or 0) / 1e6
        self._period = self._nominal_period = 1 / fps
        self._time = self._packet_end_seconds = 0.0
        self._frame_count = self._packet_count = self._undecodable_count = 0
        self._bad_frames: deque[int] = deque(maxlen=_MAX_BAD_FRAMES + 1)
        self._last_damage_frame = -math.inf
        self._next_position: int | None = None  # where the next video packet is expected
        self._is_last_packet_partial = False
        if _is_truncated(path, self._format, stream):
            raise self._make_error("the file stops before its end")

    def add_packet(self, packet: Any) -> None:
        if not packet.size:
            return
        is_video = packet.stream_index == self._stream.index
        if is_video:
            self._is_last_packet_partial = packet.is_corrupt
            skipped_bytes = (packet.pos or 0) - self._next_position if self._next_position else 0
            if packet.is_corrupt or (self._is_contiguous and skipped_bytes > _MAX_SKIPPED_BYTES):
                self._last_damage_frame = self._frame_count
            self._next_position = packet.pos if self.needs_all_streams else None
        if self._next_position is not None:
            self._next_position += packet.size + _PACKET_HEADER_BYTES
        timestamp = packet.dts if self._format == "avi" or packet.pts is None else packet.pts
        if self.needs_all_streams and timestamp is not None and (is_video or self._format != "avi"):
            seconds = float((packet.duration or 0) * packet.time_base) or is_video * self._nominal_period
            self._packet_end_seconds = max(self._packet_end_seconds, timestamp * packet.time_base + seconds)
        self._packet_count += 1

    def add_bad_frame(self, was_decoded: bool) -> None:
        self._undecodable_count += not was_decoded
        self._last_damage_frame = self._frame_count
        self._bad_frames.append(self._frame_count)
        are_frequent = self._frame_count - self._bad_frames[0] < _BAD_FRAME_WINDOW
        if len(self._bad_frames) > _MAX_BAD_FRAMES and are_frequent and self._time >= self._start:
            raise self._make_error("several frames cannot be decoded")

    def add_frame(self, time: float) -> None:
        """`time` is in seconds from the file's first frame."""
        previous_time, self._time = self._time if self._frame_count else time, time
        is_near_damage = self._frame_count - self._last_damage_frame <= _MAX_DECODER_DELAY_FRAMES
        missing_count = round((time - previous_time) / self._period) - 1
        if is_near_damage and missing_count > self._undecodable_count and time > self._start:
            raise self._make_error(f"the frames from {previous_time:.2f} s to {time:.2f} s are lost")
        if not is_near_damage:
            self._period, self._undecodable_count = max(self._nominal_period, time - previous_time), 0
        self._frame_count += 1

    def finish(self) -> None:
        """Check the end of the file, after its last packet."""
        if self._bad_frames and self._frame_count <= len(self._bad_frames):
            raise self._make_error("no frame can be decoded")
        ends_in_damage = self._frame_count - self._last_damage_frame <= _MAX_BAD_FRAMES + 1
        declared_seconds = self._declared_seconds
        if self._format == "avi" and self._stream.frames:  # an exact count, so any shortfall is a loss
            declared_seconds, ends_in_damage = float(self._stream.frames * self._stream.time_base), True
        if self.needs_all_streams and declared_seconds:
            unread_bytes = self._path.stat().st_size - (self._next_position or math.inf)
            has_unread_data = unread_bytes > _INDEX_BYTES + _INDEX_BYTES_PER_PACKET * self._packet_count
            is_short = declared_seconds - self._packet_end_seconds > self._nominal_period / 2
            if is_short and (ends_in_damage or has_unread_data):
                raise self._make_error(f"it stops at {self._time:.2f} s of {declared_seconds:.2f} s")
        # Intact MP4 and MPEG files, such as GRID's, may end in a frame that the decoder flags.
        elif self._is_last_packet_partial or (ends_in_damage and self._format not in ("mov", "mpeg")):
            raise self._make_error("the file stops before its end")

    def _make_error(self, cause: str) -> InputError:
        return InputError(f"truncated or damaged: {cause}", self._path)
