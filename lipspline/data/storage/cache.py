"""A disk cache of a job's finished results, from which a killed run resumes."""

import hashlib
import json
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from torch import Tensor

from lipspline import __version__
from lipspline.data.storage import files
from lipspline.errors import InputError

_KIND = "cache"


class Cache:
    """Tensors by key, in the private directory `OUTPUT.cache`. As a context manager, it flushes on exit.

    Shards are immutable and written atomically under unique names, so processes need no lock. A shard is
    read only with the `settings` and the package version that wrote it, so `settings` must hold everything
    that the tensors depend on besides their key. With no `output`, nothing is stored.
    """

    def __init__(
        self, output: str | Path | None, settings: Mapping[str, Any], flush_interval: float = 2.0
    ) -> None:
        self.directory = None if output is None else Path(f"{Path(output)}.cache")
        self._flush_interval = flush_interval  # Seconds.
        self._prefix = hashlib.sha256(
            json.dumps([__version__, settings], sort_keys=True).encode()
        ).hexdigest()[:24]
        self._unsaved_tensors: dict[str, Tensor] = {}
        self._flush_time = time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()

    def iter_items(self) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """The saved keys and tensors, read one shard at a time. Damaged shards are ignored."""
        for shard in sorted(self.directory.glob(f"{self._prefix}-*.shard")) if self.directory else []:
            items: dict[str, dict[str, Tensor]] = {}
            with suppress(InputError):
                for path, tensor in files.load_tensors(shard, _KIND)[0].items():
                    key, name = path.rsplit("/", 1)
                    items.setdefault(key, {})[name] = tensor
            yield from items.items()

    def add(self, key: str, tensors: Mapping[str, Tensor]) -> None:
        if self.directory:
            self._unsaved_tensors |= {f"{key}/{name}": tensor for name, tensor in tensors.items()}
        if time.monotonic() - self._flush_time >= self._flush_interval:
            self.flush()

    def flush(self) -> None:
        """Write the unsaved tensors as a shard. An unwritable cache does not stop the job."""
        if self.directory and self._unsaved_tensors:
            shard = self.directory / f"{self._prefix}-{secrets.token_hex(8)}.shard"
            with suppress(InputError, OSError):
                self.directory.mkdir(0o700, parents=True, exist_ok=True)
                shard.touch(0o600)  # An atomic write keeps the mode of the file that it replaces.
                files.save_tensors(shard, _KIND, self._unsaved_tensors, {})
        self._unsaved_tensors = {}
        self._flush_time = time.monotonic()

    def remove(self) -> None:
        """Delete all shards, incomplete ones included, once the job's output is saved. Other files stay."""
        self._unsaved_tensors = {}
        if self.directory:
            with suppress(OSError):
                for shard in self.directory.glob("*.shard"):
                    shard.unlink(missing_ok=True)
                self.directory.rmdir()
