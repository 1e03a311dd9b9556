"""Forked workers on this machine, which start in milliseconds and inherit everything that is loaded."""

import gc
import multiprocessing
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.context import BaseContext
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

_MAX_REUSED_BLOCK_BYTES = 31 << 20  # glibc's limit is 32 MiB

if sys.platform == "linux":

    class _WorkerProcess(multiprocessing.context.ForkProcess):
        def start(self) -> None:
            # Python counts the idle pools of torch and FFmpeg as threads; a worker uses neither pool.
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", r".*use of fork\(\)", DeprecationWarning)
                super().start()

        def run(self) -> None:
            gc.freeze()  # the parent's garbage may hold CUDA tensors, and freeing one aborts a forked process
            keep_freed_memory()
            super().run()

    class _WorkerContext(multiprocessing.context.ForkContext):
        Process = _WorkerProcess


def get_worker_context() -> BaseContext | None:
    """Choose a DataLoader's `multiprocessing_context`: fork on Linux, and the platform's default elsewhere.

    Python 3.14's default, forkserver, imports torch in every worker and needs a dataset that pickles.
    """
    return _WorkerContext() if sys.platform == "linux" else None


def can_fork() -> bool:
    is_worker = get_worker_info() is not None or multiprocessing.current_process().daemon
    return sys.platform == "linux" and not is_worker


def keep_freed_memory() -> None:
    """Make this process reuse its tensors' pages: mapping new ones can take longer than computing on them.

    glibc keeps free blocks up to the size of the largest that it has seen freed (`M_MMAP_THRESHOLD` in
    mallopt(3)). Only our own processes call this, never a host program's.
    """
    torch.empty(_MAX_REUSED_BLOCK_BYTES, dtype=torch.uint8, device="cpu")


class _WorkerResults(IterableDataset):
    def __init__(self, function: Callable[[Any], Iterator[Any]], items: Sequence[Any]) -> None:
        self.function = function
        self.items = items

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        assert worker is not None
        return self.function(self.items[worker.id :: worker.num_workers])


def iter_in_forked_workers[Item, Result](
    function: Callable[[Sequence[Item]], Iterator[Result]],
    items: Sequence[Item],
    worker_count: int,
    prefetch_count: int = 2,
) -> Iterator[Result]:
    """Iterate over what `function(worker_items)` yields in each of `worker_count` single-threaded processes.

    Each worker's results keep their order, and at most `prefetch_count` of them wait for the caller.
    """
    loader = DataLoader(
        _WorkerResults(function, items),
        batch_size=None,
        num_workers=worker_count,
        prefetch_factor=prefetch_count,
        collate_fn=lambda result: result,
        multiprocessing_context=get_worker_context(),
        generator=torch.Generator(),  # otherwise the loader advances the caller's generator
        in_order=False,
    )
    return iter(loader)
