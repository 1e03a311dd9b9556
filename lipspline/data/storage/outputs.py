"""The output policy: which existing files a result may replace, and the atomic write that replaces them.

Without `overwrite`, an output replaces only a writable, unmodified file that lipspline wrote as the same
`kind` of output. Models and features state their kind in their header. CSV and SubRip have no field for it,
so every other output is stamped: the sub-second part of its modification time is a checksum of its kind and
its content. Editing the file invalidates the stamp, and a file without a valid stamp is never replaced.
"""

import filecmp
import hashlib
import json
import os
import secrets
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from safetensors import SafetensorError, safe_open

from lipspline.data.storage.paths import is_image, translate_os_errors
from lipspline.errors import InputError

METADATA_KEY = "lipspline"  # A single key, because safetensors writes several in a random order.
OVERLAY_COMMENT = "lipspline overlay"  # The container's comment in an overlay. Corpora skip such files.
_NANOSECONDS_PER_SECOND = 10**9
_STAMP_RESOLUTION_NANOSECONDS = 100  # The resolution of NTFS timestamps.


def check_output(
    path: str | Path, kind: str, inputs: Iterable[str | Path | None] = (), overwrite: bool = False
) -> None:
    """Raise `InputError` unless an output of this `kind` may be written to `path`. Call it before the work.

    Args:
        kind: such as "model", "features", "transcript", "report" or "overlay".
        inputs: the job's input paths. These and their frame images are protected even with `overwrite`.
        overwrite: allow any other regular file to be replaced.
    """
    with translate_os_errors(Path(path)):
        target = Path(os.path.realpath(path))
        if target.exists():
            if not target.is_file():
                raise InputError("exists, and is not a regular file; give a file name", path)
            protected_paths = [target, target.parent] if is_image(target) else [target]
            existing_inputs = (Path(name) for name in set(inputs) if name and os.path.exists(name))  # noqa: PTH110
            if any(name.samefile(other) for name in existing_inputs for other in protected_paths):
                raise InputError("it is one of the inputs; write to another name", path)
            if not overwrite:
                _check_replaceable(Path(path), kind)
        TemporaryFile(dir=next(parent for parent in target.parents if parent.exists())).close()


@contextmanager
def open_output(
    path: str | Path, kind: str, overwrite: bool = False, is_partial: bool = False
) -> Iterator[Path]:
    """Yield a temporary path with the same suffix. It replaces `path` if the block succeeds.

    The policy is applied at that moment, to protect edits made during the work. Identical content passes.

    Args:
        is_partial: some inputs failed, so the result replaces no other content without `overwrite`.
    """
    with atomic_write(path) as temporary:
        yield temporary
        if not overwrite and Path(path).exists() and not filecmp.cmp(temporary, path, shallow=False):
            if is_partial:
                raise _make_conflict_error(path, "some inputs failed, so the new result is incomplete")
            _check_replaceable(Path(path), kind)
        if _read_header_kind(temporary) is None:
            previous_second = (int(time.time()) - 1) * _NANOSECONDS_PER_SECOND  # Never in the future.
            with suppress(OSError):  # Some network file systems do not let a client set times.
                os.utime(temporary, ns=(time.time_ns(), previous_second + _compute_stamp(temporary, kind)))


def write_output(
    path: str | Path, kind: str, content: str | bytes, overwrite: bool = False, is_partial: bool = False
) -> None:
    """Write `content` through `open_output`. Text is encoded as UTF-8."""
    with open_output(path, kind, overwrite, is_partial) as temporary:
        temporary.write_bytes(
            content.encode(errors="surrogateescape") if isinstance(content, str) else content
        )


@contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """`open_output` without the policy. A kill or an exception leaves an existing file unchanged."""
    with translate_os_errors(Path(path)):
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_file():
            raise InputError("exists, and is not a regular file; give a file name", path)
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary = target.with_name(f".partial-{secrets.token_hex(8)}{target.suffix}")
        try:
            temporary.touch()
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            if target.exists():
                temporary.chmod(stat.S_IMODE(target.stat().st_mode))
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)


def is_replaceable(path: Path, kind: str) -> bool:
    """Whether `path` is writable, and is an unmodified output of `kind` or empty, as from `mktemp`."""
    if not (path.is_file() and _is_writable(path)):
        return False
    status = path.stat()
    if status.st_size == 0 or _read_header_kind(path) == kind:
        return True
    return status.st_mtime_ns % _NANOSECONDS_PER_SECOND == _compute_stamp(path, kind)


def _is_writable(path: Path) -> bool:
    return bool(path.stat().st_mode & stat.S_IWUSR) and os.access(path, os.W_OK)  # Root passes `access`.


def _check_replaceable(path: Path, kind: str) -> None:
    if not is_replaceable(path, kind):
        reason = f"was modified or is not lipspline's output of this kind ({kind})"
        raise _make_conflict_error(path, reason if _is_writable(path) else "is read-only")


def _make_conflict_error(path: str | Path, reason: str) -> InputError:
    remedy = "write to another name, or replace it with --overwrite (in Python, overwrite=True)"
    return InputError(f"exists, and {reason}; {remedy}", path)


def _read_header_kind(path: Path) -> str | None:
    try:
        with safe_open(path, "np") as file:
            return json.loads(file.metadata()[METADATA_KEY])["kind"]
    except (SafetensorError, OSError, KeyError, TypeError, ValueError):
        return None


def _compute_stamp(path: Path, kind: str) -> int:
    """A checksum of `kind` and the file's content, as nanoseconds within one second."""
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(kind.encode())).digest()
    return int.from_bytes(digest) * _STAMP_RESOLUTION_NANOSECONDS % _NANOSECONDS_PER_SECOND
