"""The runner's workers, resuming and progress, and the Trainer's isolation from the host program."""

import os
import sys
import threading
import warnings

import pytest
import torch

from lipspline import InputError
from lipspline.parallel import runner
from lipspline.parallel.trainer import HostedCUDAAccelerator, isolate_lightning


def square_in_reverse(numbers, device):
    for index, number in reversed(list(enumerate(numbers))):
        yield index, InputError("unlucky", str(number)) if number == 13 else (number**2, os.getpid())


def resume_multiples_of_five(number):
    if number == 7:
        raise InputError("unreadable", "7")
    return (number**2, None) if number % 5 == 0 else None


@pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")
@pytest.mark.parametrize("core_count", [1, 2])
def test_map_inputs_keeps_order_resumes_and_isolates_errors(core_count, monkeypatch):
    monkeypatch.setattr(runner, "get_core_count", lambda: core_count)
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    steps = []
    stop = threading.Event()
    threading.Thread(target=stop.wait, daemon=True).start()  # Python warns of a fork beside any thread
    with warnings.catch_warnings(record=True, action="always") as caught:
        outcomes = runner.map_inputs(
            square_in_reverse,
            range(20),
            2,
            resume_multiples_of_five,
            "cpu",
            progress=lambda *s: steps.append(s),
        )
    stop.set()
    assert [str(outcomes[index]) for index in (7, 13)] == ["7: unreadable", "13: unlucky"]
    results = {index: outcome for index, outcome in enumerate(outcomes) if index not in (7, 13)}
    assert all(square == index**2 for index, (square, _) in results.items())
    assert [index for index, (_, process) in results.items() if process is None] == [0, 5, 10, 15]
    assert len({process for _, process in results.values() if process}) == core_count
    assert steps == [(done, 20) for done in range(1, 21)] and not caught


def test_accelerator_does_not_read_the_legacy_matmul_precision(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "set_device", selected.append)
    monkeypatch.setattr(
        torch, "get_float32_matmul_precision", lambda: pytest.fail("raises after fp32_precision")
    )
    HostedCUDAAccelerator().setup_device(torch.device("cuda", 1))
    assert selected == [torch.device("cuda", 1)]


def test_isolate_lightning_restores_environment_and_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = dict(os.environ), torch.get_num_threads()
    with isolate_lightning():
        os.environ["OMP_NUM_THREADS"] = "3"
        torch.set_num_threads(3)
    assert (dict(os.environ), torch.get_num_threads()) == before
