"""Saved models and features: safetensors with a kind, a format version, settings and a checksum."""

import json
import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from lipspline.data.storage.frame_store import MAX_IN_MEMORY_BYTES, map_file_bytes, read_rows
from lipspline.data.storage.limits import check_file
from lipspline.data.storage.outputs import METADATA_KEY, open_output
from lipspline.data.storage.paths import translate_os_errors
from lipspline.errors import InputError

FORMAT_VERSION = 3
_LENGTH_BYTES = 8  # The size of the integer that gives the header's length.
_TYPE_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "float32": "F32",
    "float64": "F64",
}


class ChunkedArray(NamedTuple):
    """An array that is never in memory whole: each call of `read` yields its data in blocks."""

    dtype: np.dtype
    shape: tuple[int, ...]
    read: Callable[[], Iterable[np.ndarray]]

    @classmethod
    def from_array(cls, array: np.ndarray) -> "ChunkedArray":
        flat = array.reshape(-1)
        step = MAX_IN_MEMORY_BYTES // array.itemsize
        blocks = [slice(first, first + step) for first in range(0, max(1, len(flat)), step)]
        return cls(array.dtype, array.shape, lambda: (read_rows(flat, block) for block in blocks))


def _compute_checksum(version: int, kind: str, settings: Any, arrays: Mapping[str, ChunkedArray]) -> int:
    checksum = zlib.crc32(json.dumps([kind, settings] if version < 3 else [version, kind, settings]).encode())
    for name, (dtype, shape, read) in sorted(arrays.items()):
        checksum = zlib.crc32(f"{name} torch.{dtype.name} {list(shape)}".encode(), checksum)
        for block in read():
            checksum = zlib.crc32(np.ascontiguousarray(block).data, checksum)
    return checksum


def save_tensors(
    path: str | Path,
    kind: str,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    overwrite: bool = False,
) -> None:
    """Write tensors from any device and JSON settings, atomically. bfloat16 is widened to float32."""
    tensors = {name: x.float() if x.dtype == torch.bfloat16 else x for name, x in tensors.items()}
    save_chunked_arrays(
        path,
        kind,
        {name: ChunkedArray.from_array(x.numpy(force=True)) for name, x in tensors.items()},
        settings,
        overwrite,
    )


def save_chunked_arrays(
    path: str | Path,
    kind: str,
    arrays: Mapping[str, ChunkedArray],
    settings: Mapping[str, Any],
    overwrite: bool = False,
) -> None:
    """`save_tensors` in bounded memory, unlike the safetensors library: see benchmarks/storage.py."""
    settings = json.loads(json.dumps(dict(settings)))
    header = {
        "format": FORMAT_VERSION,
        "kind": kind,
        "settings": settings,
        "checksum": _compute_checksum(FORMAT_VERSION, kind, settings, arrays),
    }
    layout: dict[str, Any] = {"__metadata__": {METADATA_KEY: json.dumps(header)}}
    names = sorted(arrays, key=lambda name: (-arrays[name].dtype.itemsize, name))  # keeps each aligned
    end = 0
    for name in names:
        dtype, shape, _ = arrays[name]
        start = end
        end = end + math.prod(shape) * dtype.itemsize
        layout[name] = {"dtype": _TYPE_CODES[dtype.name], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(layout).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    with open_output(path, kind, overwrite) as temporary, temporary.open("wb") as file:
        file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)
        for name in names:
            file.writelines(np.ascontiguousarray(block).data for block in arrays[name].read())


@contextmanager
def _open_header(path: Path) -> Iterator[dict[str, Any]]:
    """Yield lipspline's metadata, once the library has validated the file's layout."""
    with translate_os_errors(path):
        check_file(path)
        path.open("rb").close()  # safetensors reports a forbidden file as missing
        try:
            with safe_open(path, "np") as file:
                header = json.loads((file.metadata() or {})[METADATA_KEY])
            if header["format"] > FORMAT_VERSION:
                raise InputError(
                    f"saved by a newer lipspline (format {header['format']}, and this one reads "
                    f"up to {FORMAT_VERSION}); upgrade lipspline",
                    path,
                )
            if header["format"] < 1:
                raise ValueError("formats count from 1")
            yield {key: header[key] for key in ("format", "kind", "settings", "checksum")}
        except InputError:
            raise
        except (SafetensorError, KeyError, TypeError, ValueError) as error:
            raise InputError("damaged, or not a file saved by lipspline", path) from error


def load_arrays(path: str | Path, kind: str) -> tuple[dict[str, np.ndarray], dict[str, Any], int]:
    """The read-only arrays, settings and format of a saved file of this kind. A large file is mapped."""
    with _open_header(Path(path)) as header, Path(path).open("rb") as file:
        content = map_file_bytes(file)
        start = _LENGTH_BYTES + int.from_bytes(content[:_LENGTH_BYTES].tobytes(), "little")
        layout = json.loads(content[_LENGTH_BYTES:start].tobytes())
        types = {code: name for name, code in _TYPE_CODES.items()}
        arrays = {
            name: content[start:][slice(*info["data_offsets"])]
            .view(types[info["dtype"]])
            .reshape(info["shape"])
            for name, info in layout.items()
            if name != "__metadata__"
        }
    blocks = {name: ChunkedArray.from_array(array) for name, array in arrays.items()}
    if header["checksum"] != _compute_checksum(header["format"], header["kind"], header["settings"], blocks):
        raise InputError("damaged: its contents do not match its checksum", path)
    if header["kind"] != kind:
        raise InputError(f"a {header['kind']} file, where a {kind} file is needed", path)
    return arrays, header["settings"], header["format"]


def load_tensors(path: str | Path, kind: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """The CPU tensors and the settings of a saved file, which must be of this kind."""
    arrays, settings, _ = load_arrays(path, kind)
    return {name: torch.tensor(array) for name, array in arrays.items()}, settings


def read_file_kind(path: str | Path) -> str | None:
    """The kind of a saved file, whatever its name; None for a directory or a file of another format."""
    path = Path(path)
    with translate_os_errors(path):
        if not path.is_file():
            return None
        with path.open("rb") as file:
            head = file.read(9)
    if head[4:] != b"\0\0\0\0{":  # safetensors starts with a 64-bit length, then JSON
        return None
    with _open_header(path) as header:
        return header["kind"]
