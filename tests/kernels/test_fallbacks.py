"""A fast path that cannot be built, or that disagrees with its reference, falls back with one log line."""

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from lipspline.kernels.checked import register_fast_path

CHANNEL_SCALES = torch.tensor([300.0, 300.0, 0.1])  # as a contour's pixels beside an edge feature


def double_values(batched: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    return [2 * batched[0]]


def raise_compiler_error(batched, shared):
    raise RuntimeError("Traceback\nFailed to find C compiler")


def fail_at_full_size(batched, shared):
    if len(batched[0]) > 16:
        raise RuntimeError("CUDA error: invalid configuration argument")
    return double_values(batched, shared)


@pytest.mark.parametrize(
    ("name", "fast", "cause"),
    [
        ("unbuilt", raise_compiler_error, "C compiler"),
        ("wrong", lambda batched, _: [2.1 * batched[0]], "differs"),
        ("undefined", lambda batched, _: [torch.nan * batched[0]], "differs"),
        ("zero_channel", lambda batched, _: [batched[0] * torch.tensor([2, 2, 0])], "differs"),
        ("full_size", fail_at_full_size, "invalid configuration"),
    ],
)
def test_faulty_fast_path_falls_back_to_reference(name, fast, cause, caplog):
    operator = register_fast_path(f"test_{name}", double_values, fast)
    values = torch.randn(40, 3) * CHANNEL_SCALES
    for _ in range(3):
        assert_close(operator([values], []), [2 * values])
    (message,) = caplog.messages
    assert cause in message and "\n" not in message


def test_correct_fast_path_is_checked_once(caplog):
    batch_sizes = []

    def run_reference(batched: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
        batch_sizes.append(len(batched[0]))
        return double_values(batched, shared)

    operator = register_fast_path("test_correct", run_reference, double_values)
    for row_count in (400, 7):
        assert_close(operator([torch.ones(row_count, 3)], []), [torch.full((row_count, 3), 2.0)])
    assert (batch_sizes, caplog.messages) == ([16], [])
