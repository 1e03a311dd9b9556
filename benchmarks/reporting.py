"""What the benchmarks share: the device, and tables that read well in a terminal and paste into Markdown."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from unittest.mock import patch

import torch

from lipspline.experiments.timing import Timing, time_function

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
ON_GPU = DEVICE.type == "cuda"

Rows = Iterator[list[str]]


def machine() -> str:
    return torch.cuda.get_device_name() if ON_GPU else f"CPU, {torch.get_num_threads()} threads"


def measure_definition(work: Callable[[], object], repeats: int = 5) -> Timing:
    """`time_function` with the Triton kernels off."""
    with patch.dict(os.environ, LIPSPLINE_KERNELS="0"):
        return time_function(work, DEVICE, repeats)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    print(f"\n{title}\n")
    for line in lines:
        print("|", " | ".join(map(str.ljust, line, widths)), "|", flush=True)


def timing_row(work: str, median: str, timing: Timing, result: str = "", target: str = "") -> list[str]:
    """A row for `print_timings`. `median` is the time or the rate, with its unit."""
    memory = "" if timing.peak_bytes is None else f"{timing.peak_bytes / 2**20:,.0f} MiB"
    spread = f"{timing.spread:.0%}" if timing.spread else "one run"
    return [work, median, spread, memory, result, target]


def rate_row(work: str, frames: int, timing: Timing, result: str = "", target: str = "") -> list[str]:
    return timing_row(work, f"{frames / timing.median:,.0f} frames/s", timing, result, target)


def print_timings(rows: Iterable[Sequence[str]]) -> None:
    print_table(machine(), ("Work", "Median", "Spread", "Peak memory", "Result", "Target"), rows)
