"""The host's time per frame, which bounds what a GPU can do. It needs Linux, and no GPU.

    LIPSPLINE_DATA=... python benchmarks/host.py [--quick]

The pipeline runs on the CPU with batches of 1,024 frames and one worker for files. The figure is the main
thread's CPU time, less the tensor operations that a GPU would run, with their launches, and less the start
of the worker. A worker's results are received and staged by a second thread, which does not count.
"""

import argparse
import ctypes
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from unittest.mock import patch

import torch
from corpora import get_corpus_directory
from full_size import FORMS, recording
from reporting import print_table

from lipspline import Extractor, LipReader
from lipspline.data.render import write_corpus
from lipspline.data.video import read_clip
from lipspline.kernels.graphs import GraphedFunction
from lipspline.pipeline import extractor, inference

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # Parameters of mallopt(3).


_EXCLUDED_CALLS = [
    (GraphedFunction, "_run"),
    (inference, "fill_crops"),
    (extractor, "iter_in_forked_workers"),
]


def time_host[Result](work: Callable[[], Result]) -> tuple[float, Result]:
    """Return the main thread's CPU seconds in `work` outside `_EXCLUDED_CALLS`, and the result."""
    excluded_seconds = 0.0

    def exclude(function):
        def run_excluded(*arguments):
            nonlocal excluded_seconds
            start = time.thread_time()
            result = function(*arguments)
            excluded_seconds += time.thread_time() - start
            return result

        return run_excluded

    with ExitStack() as patches:
        for owner, name in _EXCLUDED_CALLS:
            patches.enter_context(patch.object(owner, name, exclude(getattr(owner, name))))
        start = time.thread_time()
        result = work()
        return time.thread_time() - start - excluded_seconds, result


def make_row(name: str, seconds: float, target: float) -> list[str]:
    return [
        name,
        f"{1e6 * seconds:,.1f} µs",
        f"{1e6 * target:,.0f} µs, {'met' if seconds <= target else 'MISSED'}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a few clips, to check that it runs")
    is_quick = parser.parse_args().quick
    clip_count = 2 if is_quick else 340
    libc = ctypes.CDLL(None)  # Reuse freed buffers, as CUDA's allocator for pinned memory does.
    libc.mallopt(_M_MMAP_MAX, 0)
    libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    torch.set_num_threads(1)
    inference.BATCH_FRAMES["cpu"] = 1024

    crops = sorted(get_corpus_directory("names").rglob("*.mp4"))[:clip_count]
    words = sorted(get_corpus_directory("grid-faces").rglob("*.mp4"))[:clip_count]
    cases = {
        "160×80 crops in memory": ([read_clip(path).frames for path in crops[:100]], 2e-6),
        "Files of 160×80 crops": (crops, 15e-6),
        "Files of 360×288 faces, 11 frames each": (3 * words, 40e-6),
    }
    if not is_quick:
        sentences = sorted(get_corpus_directory("grid-sentences").glob("*.mpg"))
        cases["Files of 360×288 faces, 75 frames each"] = 8 * sentences, 40e-6
        cases["A 1080p file"] = [recording(FORMS["1080p at 4 Mbit/s"])], 200e-6
    measure, rows = Extractor(device="cpu").measure, []
    measure([*words[:1], *cases["160×80 crops in memory"][0]])  # Warm up.
    with patch.object(extractor, "count_locating_workers", lambda entries, _: min(1, len(entries))):
        for name, (clips, target) in cases.items():
            seconds, results = time_host(partial(measure, clips))
            rows.append(make_row(name, seconds / sum(len(lips.times) for lips in results), target))
    with TemporaryDirectory() as directory:
        path, *_ = write_corpus(directory, speakers=1, words=2 if is_quick else 10, takes=2)
        reader, clips = LipReader(device="cpu").fit(directory), [read_clip(path).frames]
    for name, function in {"measure": measure, "predict": reader.predict}.items():
        seconds = statistics.median(time_host(partial(function, clips))[0] for _ in range(9))
        rows.append(make_row(f"`{name}` of one 30-frame clip, in all", seconds, 1e-3))
    print_table("Main thread, per frame", ("Input", "Host time", "Target"), rows)


if __name__ == "__main__":
    main()
