"""The EM kernels against the torch reference: on CUDA if it is there, and else in Triton's interpreter."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from torch.testing import assert_close

from lipspline.words.papers.em import fit_splines
from lipspline.words.papers.spline import SplineClassifier
from lipspline.words.statistics import Statistics

triton = pytest.importorskip("triton")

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


@requires_kernels
@pytest.mark.parametrize(("order", "knots", "splits"), [(1, 0, 2), (4, 1, 8), (4, 5, 2)])
def test_fused_fit_scores_and_gradients_match_reference(order, knots, splits):
    from lipspline.kernels import em

    features = torch.randn(9, 12, 3, device=DEVICE).cumsum(1)
    labels, lengths, weights = (
        torch.arange(9) % 3,
        torch.tensor([12, 9, 1, 7, 12, 3, 10, 0, 11]),
        torch.rand(9, 12),
    )
    train = torch.rand(splits, 9) < 0.8
    train[0] = labels != 1

    def run(features):
        model = SplineClassifier(order, knots, rounds=3 if DEVICE == "cpu" else 30)
        model.fit(features.requires_grad_(), labels, lengths, weights=weights, train=train)
        gradient = torch.autograd.grad(model(features, lengths).logsumexp(-1).sum(), features)[0]
        with torch.no_grad():
            return [
                x.float() for x in (*model.model, model.feature_scores(features[:3], lengths[:3]), gradient)
            ]

    expected = run(features.double())
    with (
        patch.object(em, "run_em_iterations", wraps=em.run_em_iterations) as fit,
        patch.object(em, "score_curves", wraps=em.score_curves) as score,
    ):
        assert_close(run(features), expected, atol=2e-3, rtol=2e-3)
    assert fit.called
    assert score.called


@requires_kernels
def test_fused_backward_memory_is_constant_in_iterations():
    class Saved:
        live = peak_size = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Saved.live += tensor.numel()
            Saved.peak_size = max(Saved.peak_size, Saved.live)

        def __del__(self):
            Saved.live -= self.tensor.numel()

    def measure_peak(rounds):
        cross = torch.randn(1, 2, 1, 1, 2, device=DEVICE, requires_grad=True)
        gram, frames = torch.eye(2, device=DEVICE).expand(1, 2, 1, 2, 2), cross.new_full((1, 2, 1), 2)
        Saved.peak_size = 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            fit_splines(Statistics(gram, cross, cross.square().sum(-1), frames), rounds).mean.sum().backward()
        return Saved.peak_size

    assert 0 < measure_peak(6) == measure_peak(2)
