"""CUDA graphs. Without a GPU, test_fake_cuda.py runs these on a fake device."""

import pytest
import torch
from torch.testing import assert_close

from lipspline.kernels.graphs import GraphedFunction

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
CUDA = torch.device("cuda", 0)


def test_graph_replays_on_new_values(caplog):
    eager_calls = []
    graphed = GraphedFunction("a sum", lambda x: eager_calls.append(1) or x.cumsum(0), CUDA)
    inputs = [torch.randn(size) for size in [8, 16] * 10]
    outputs = [graphed(values) for values in inputs]
    assert_close([output.cpu() for output in outputs], [values.cumsum(0) for values in inputs])
    assert len(eager_calls) < 10 and not caplog.messages


def test_failed_capture_leaves_gpu_and_later_captures_usable(caplog):
    graphed = GraphedFunction("a synchronisation", lambda x: x * x.sum().item(), CUDA)
    for value in range(1, 6):
        assert graphed(torch.full((2,), float(value))).tolist() == [2 * value**2] * 2
    assert torch.randn(3, device=CUDA).isfinite().all()
    torch.cuda.empty_cache()
    later = GraphedFunction("a negation", torch.neg, CUDA)
    assert [later(torch.tensor([float(value)])).item() for value in range(4)] == [0, -1, -2, -3]
    assert len(caplog.messages) == 1


def test_graph_follows_replaced_module_tensors(caplog):
    module = torch.nn.Module()
    module.register_buffer("scale", torch.ones(3, device=CUDA))
    graphed = GraphedFunction("a product", lambda x: x * module.scale, CUDA, module)
    for scale in (1.0, 2.0, 3.0):
        module.scale = torch.full((3,), scale, device=CUDA)
        for _ in range(4):
            assert graphed(torch.ones(3)).tolist() == [scale] * 3
    assert not caplog.messages


def test_graph_survives_freed_cublas_workspaces():
    matrix = torch.randn(1 << 16, 32, device=CUDA)
    graphed = GraphedFunction("a long dot product", lambda x: x @ matrix, CUDA)
    values = torch.randn(8, 1 << 16, device=CUDA)
    expected, *_ = (graphed(values) for _ in range(3))
    torch._C._cuda_clearCublasWorkspaces()  # as Lightning does at teardown
    torch.cuda.empty_cache()
    canaries = [torch.ones(1 << 23, device=CUDA) for _ in range(4)]
    assert_close(graphed(values), expected)
    assert all(canary.eq(1).all() for canary in canaries)
