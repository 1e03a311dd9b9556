"""Per-frame arrays of many recordings, concatenated without padding. Large ones are mapped from disk."""

import mmap
from collections.abc import Mapping
from math import prod
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import IO

import numpy as np

from lipspline.data.storage.paths import translate_os_errors

MAX_IN_MEMORY_BYTES = 64 << 20


def map_file_bytes(file: IO[bytes]) -> np.ndarray:
    """All of an open file as uint8, which stays valid after the file is closed or replaced."""
    size = file.seek(0, 2)
    if size <= MAX_IN_MEMORY_BYTES:
        file.seek(0)
        return np.frombuffer(file.read(), np.uint8)
    return np.ndarray(size, np.uint8, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def read_rows(array: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """A copy of `array[rows]`. The pages of a mapped file are then released, which bounds resident memory."""
    values = array[rows].copy() if isinstance(rows, slice) else array[rows]
    buffer: object = array
    while isinstance(buffer, np.ndarray):
        buffer = buffer.base
    if isinstance(buffer, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        buffer.madvise(mmap.MADV_DONTNEED)
    return values


class FrameWriter:
    """Appends float32 arrays by name to an anonymous temporary file in `directory`."""

    def __init__(self, directory: Path | None = None) -> None:
        self._directory = directory or Path(gettempdir())
        self._file = SpooledTemporaryFile(MAX_IN_MEMORY_BYTES, dir=str(self._directory))  # noqa: SIM115 (see `finish`)
        self._row_shapes: dict[str, tuple[int, ...]] = {}
        self._row_count = 0

    def add(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Append `(T, ...)` arrays, of the same names and row shapes in each call. Returns the first row."""
        self._row_shapes = {name: array.shape[1:] for name, array in arrays.items()}
        rows = np.concatenate(
            [array.reshape(len(array), -1) for array in arrays.values()], 1, dtype=np.float32
        )
        with translate_os_errors(self._directory):
            self._file.write(np.ascontiguousarray(rows).data)
        self._row_count += len(rows)
        return self._row_count - len(rows)

    def finish(self) -> dict[str, np.ndarray]:
        with translate_os_errors(self._directory), self._file as file:
            rows = map_file_bytes(file).view(np.float32).reshape(self._row_count, -1)
        columns = np.split(rows, np.cumsum(list(map(prod, self._row_shapes.values())))[:-1], 1)
        shapes = self._row_shapes.items()
        return {name: array.reshape(-1, *shape) for (name, shape), array in zip(shapes, columns, strict=True)}
