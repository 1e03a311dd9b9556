"""Time a statement in this fresh process, and print the seconds as JSON. For `commands.py` and `modules.py`.

    python benchmarks/cold_and_warm.py SETUP STATEMENT

The cold time is that of the setup and the first run, with all that they import but torch. The warm time is
the median of the later runs.
"""

import json
import statistics
import sys
import time

import torch

import lipspline

MAX_RUN_COUNT, MIN_TOTAL_SECONDS = 15, 1.0  # of the warm runs


def time_statement(code: str, namespace: dict[str, object]) -> float:
    start = time.perf_counter()
    exec(code, namespace)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def main(setup: str, statement: str) -> None:
    namespace: dict[str, object] = {"lipspline": lipspline, "torch": torch}
    cold = time_statement(setup, namespace) + time_statement(statement, namespace)
    warm: list[float] = []
    while len(warm) < MAX_RUN_COUNT and sum(warm) < MIN_TOTAL_SECONDS:
        warm.append(time_statement(statement, namespace))
    print(json.dumps({"cold": cold, "warm": statistics.median(warm)}))


if __name__ == "__main__":
    main(*(["", "torch.ones(1)"] if sys.argv[1:] == ["--quick"] else sys.argv[1:]))
