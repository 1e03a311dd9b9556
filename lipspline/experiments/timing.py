"""Timing with warm-up and synchronisation, for `lipspline benchmark` and the benchmark scripts."""

import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

RESIDENT_UNIT = 1 if sys.platform == "darwin" else 1024  # bytes, of `ru_maxrss`


class Timing(NamedTuple):
    median: float  # seconds
    spread: float  # slowest minus fastest run, as a fraction of the median
    peak_bytes: int | None  # CUDA memory; None on the CPU
    cpu_seconds: float = 0.0  # a run's mean, over all threads and the worker processes that have ended


def get_peak_resident_bytes() -> int | None:
    """Return the peak resident memory of this process; None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * RESIDENT_UNIT


def _read_cpu_seconds() -> float:
    children = os.times()
    return time.process_time() + children.children_user + children.children_system


def time_function(work: Callable[[], object], device: torch.device | str = "cpu", repeats: int = 5) -> Timing:
    """Time `repeats` calls of `work` after one that is not counted."""
    is_cuda = torch.device(device).type == "cuda"

    def time_one_call() -> float:
        start = time.perf_counter()
        work()
        if is_cuda:
            torch.cuda.synchronize(device)
        return time.perf_counter() - start

    time_one_call()
    if is_cuda:
        torch.cuda.reset_peak_memory_stats(device)
    cpu_start = _read_cpu_seconds()
    seconds = [time_one_call() for _ in range(repeats)]
    cpu_seconds = (_read_cpu_seconds() - cpu_start) / repeats
    median = statistics.median(seconds)
    peak = torch.cuda.max_memory_allocated(device) if is_cuda else None
    return Timing(median, (max(seconds) - min(seconds)) / median, peak, cpu_seconds)
