"""Time Wang's Tables I to V from features.

    python benchmarks/tables.py [--full | --quick]

The features are synthetic curves of the paper's size: 8 speakers × 10 words × 20 takes × 30 frames × 7.
Only the times are meaningful. Each cell is measured once, and the rows are cumulative. On a CPU the default
is a few splits, from which the time for 100 is projected; that overstates it.
"""

import argparse
import os
import time

from corpora import make_synthetic_features
from reporting import DEVICE, ON_GPU, print_table

from lipspline import FeatureSet
from lipspline.experiments.comparison import measure_tables
from lipspline.experiments.study import Study
from lipspline.experiments.tables import Plan
from lipspline.parallel.forks import keep_freed_memory

SPLIT_COUNT, REDUCED_SPLIT_COUNT = 100, 4
ROWS = (  # the cumulative work, the tables that it adds, and its target
    ("Tables I-III, spline cells", "I(a) II(a) III(a)", "2 cores: 120 s"),
    ("Tables I-V, spline cells", "IV(a) IV(b) V(a) V(b)", "H100: 2 s"),
    ("Tables I-V, all cells", "I(b) II(b) III(b) IV(c) V(c)", "2 cores: 600 s; H100: 10 s"),
)


def time_tables(features: FeatureSet, names: list[str], split_count: int) -> tuple[float, float]:
    """Return the elapsed seconds, and the CPU seconds of this process and its workers."""
    start, cpu_start = time.perf_counter(), sum(os.times()[:4])
    tables = [
        table for table in Plan("wang2008", features, split_count, 0, False).tables if table.name in names
    ]
    measure_tables(Study("tables", features, device=DEVICE), tables)
    return time.perf_counter() - start, sum(os.times()[:4]) - cpu_start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="all 100 splits, on a CPU too")
    parser.add_argument("--quick", action="store_true", help="a tiny corpus, to check that the script runs")
    options = parser.parse_args()
    keep_freed_memory()  # as the command does
    features = make_synthetic_features(*((1, 2, 6) if options.quick else (8, 10, 20)))
    split_count = 1 if options.quick else SPLIT_COUNT if options.full or ON_GPU else REDUCED_SPLIT_COUNT
    time_tables(features, ["III(b)"], 1)  # imports Lightning
    rows, totals = [], [0.0, 0.0]
    for title, names, target in ROWS:
        if ON_GPU:
            time_tables(features, names.split(), 1)  # compiles the kernels
        seconds = time_tables(features, names.split(), split_count)
        totals = [
            total + each * SPLIT_COUNT / split_count for total, each in zip(totals, seconds, strict=True)
        ]
        rows.append([title, *(f"{total:.1f} s" for total in totals), target])
    projection = f", projected from {split_count}" if split_count < SPLIT_COUNT else ""
    print_table(
        f"{SPLIT_COUNT} splits{projection}, on {DEVICE}", ("Work", "Time", "CPU time", "Target"), rows
    )


if __name__ == "__main__":
    main()
