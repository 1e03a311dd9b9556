"""The default recipe's kernels against their references: on CUDA, or else in Triton's interpreter."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from lipspline import LipFeatures, LipTracker
from lipspline.data.render import render_corpus
from lipspline.vision.crops import Crops
from lipspline.vision.measure.appearance import EdgeHistograms
from lipspline.vision.sampling import sample_at
from lipspline.vision.timeline import Timeline

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_kernels = pytest.mark.skipif(
    DEVICE == "cpu" and os.environ.get("TRITON_INTERPRET") != "1", reason="run by test_in_the_interpreter"
)


@pytest.mark.skipif(DEVICE == "cuda", reason="the same tests run on the GPU")
def test_in_the_interpreter():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__, "-k", "test_fused"]
    run = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "lipspline":
            self.names.add(func.__name__.split(".")[0])
        return func(*args, **kwargs or {})


@pytest.fixture
def compare(caplog):
    @torch.no_grad()
    def check(function, operators, atol):
        with OperatorRecorder() as recorder:
            actual = function()
        with patch.dict(os.environ, LIPSPLINE_KERNELS="0"), torch.backends.cudnn.flags(enabled=False):
            assert_close(actual, function(), atol=atol, rtol=0)
        assert recorder.names == operators
        assert not caplog.records  # or the reference ran instead of the kernel

    return check


@pytest.fixture(scope="module")
def frames():
    return render_corpus(speakers=2, words=1, takes=1, size=(91, 109)).video[:, 12].to(DEVICE)


POSES = torch.tensor([[54.0, 46, 58, 5], [80, 70, 50, -20]], device=DEVICE)  # the second leaves the image
NETWORK = {"network_input", "network_layer", "network_votes"}


@requires_kernels
@pytest.mark.parametrize(("name", "factor", "grey"), [("search", 2, False), ("trace", 1, True)])
def test_fused_networks(compare, frames, name, factor, grey):
    network = getattr(LipTracker().to(DEVICE), name)
    images = frames.float().mean(1, keepdim=True) / 255 if grey else frames
    compare(lambda: network.read(images, POSES, factor), NETWORK, atol=0.05)


@requires_kernels
@pytest.mark.parametrize("channels", [1, 3])
def test_fused_edges(compare, frames, channels):
    edges, weights = EdgeHistograms().to(DEVICE), torch.ones(1, 2, device=DEVICE)
    images = frames[:, :channels]
    compare(
        lambda: edges(Crops.whole(images), POSES[None], weights, Timeline.regular(weights)),
        {"edge_cells"},
        1e-3,
    )


@requires_kernels
def test_fused_points(compare, frames):
    x, y = 140 * torch.rand(2, 2, 7, 11, device=DEVICE) - 15
    compare(lambda: sample_at(frames, x, y), {"sample_at"}, atol=1e-4)


@requires_kernels
@torch.no_grad()
def test_fused_operators_survive_compiling_and_stay_out_of_exports(frames):
    module, video, graphs = LipFeatures().to(DEVICE), frames[None], []

    def record(graph, _):
        graphs.append(graph.code)
        return lambda *inputs: [None] * len(graph.graph.output_node().args[0])

    torch.compile(module, fullgraph=True, backend=record)(video)
    assert all(f"lipspline.{name}" in graphs[0] for name in (*NETWORK, "edge_cells", "sample_at"))
    assert "ops.lipspline" not in torch.export.export(module, (video,)).graph_module.code


@pytest.mark.skipif(DEVICE == "cpu", reason="there is no GPU")
@torch.no_grad()
def test_compiled_modules_give_the_same(frames):
    module, video = LipFeatures("wang2008").to(DEVICE), frames[None]
    assert_close(
        torch.compile(module, fullgraph=True, backend="aot_eager")(video), module(video), atol=0.02, rtol=0
    )
