"""Peak memory of reading and rewriting a large features file, by lipspline and by the safetensors library.

Usage: python benchmarks/storage.py [--quick]. It needs 2 GB in the temporary directory, on Linux.
"""

import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import safetensors.torch
import torch

from lipspline import FeatureSet

CLIP_COUNT = 2 if "--quick" in sys.argv else 2000  # spawned processes inherit the arguments
FRAME_COUNT = 1000
FEATURE_COUNT = 131


def create_file(path: Path) -> None:
    clips = [torch.randn(FRAME_COUNT, FEATURE_COUNT)] * CLIP_COUNT
    digests = list(map(str, range(CLIP_COUNT)))
    FeatureSet.from_sequences(
        clips, ["word"] * CLIP_COUNT, digests=digests, settings={"recipe": "default"}
    ).save(path)


def copy_with_lipspline(path: Path) -> None:
    FeatureSet.load(path).save(path.with_name("copy"), overwrite=True)


def copy_with_library(path: Path) -> None:
    safetensors.torch.save_file(safetensors.torch.load_file(path), path.with_name("copy"))


def measure_peak_growth(function, path: Path) -> float:
    """The growth of this process's peak resident memory during `function(path)`, in MiB."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    function(path)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "features")
        for function in (create_file, copy_with_lipspline, copy_with_library):
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                growth = pool.submit(measure_peak_growth, function, path).result()
            print(f"{function.__name__}: {growth:,.0f} MiB for a file of {path.stat().st_size >> 20:,} MiB")
