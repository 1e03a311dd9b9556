"""The documented limits on input size. Each is checked before the work that it bounds."""

from pathlib import Path

from lipspline.errors import InputError

MAX_PIXELS = 64_000_000  # of one frame: 8K video has 33 million
MAX_FRAMES = 200_000  # of one clip: ten minutes at 240 frames/s are 144,000
MAX_FILE_BYTES = 64 << 30
MAX_MEMORY_BYTES = 4 << 30  # of one clip or feature array that is held whole
MAX_TEXT_BYTES = 1 << 30


def check_pixels(path: Path, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"frames of {width}x{height} are over the limit of {MAX_PIXELS:,} pixels", path)


def check_frames(path: Path, frame_count: float) -> None:
    if frame_count > MAX_FRAMES:
        raise InputError(f"over the limit of {MAX_FRAMES:,} frames; cut it with a start and an end", path)


def check_memory(path: Path, byte_count: float) -> None:
    if byte_count > MAX_MEMORY_BYTES:
        raise InputError(f"over the limit of {MAX_MEMORY_BYTES >> 30} GiB held in memory at once", path)


def check_file(path: Path, max_bytes: int = MAX_FILE_BYTES) -> None:
    """Refuse anything but a regular file that is neither empty nor too large."""
    if not path.is_file():
        cause = "a directory" if path.is_dir() else "a device or a pipe"
        raise InputError(f"{cause}, not a file" if path.exists() else "no such file", path)
    size = path.stat().st_size
    if size == 0:
        raise InputError("the file is empty", path)
    if size > max_bytes:
        raise InputError(f"{size:,} bytes are over the limit of {max_bytes:,}", path)
