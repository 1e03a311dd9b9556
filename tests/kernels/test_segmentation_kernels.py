"""The FCMS and region-fit kernels against their torch references. As a script, it runs the CPU checks."""

import os
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch

from lipspline.kernels import can_use_kernels
from lipspline.vision.fcms import FCMS
from lipspline.vision.region_fit import ActiveShapeModel

triton = pytest.importorskip("triton")


def make_scene(device):
    """Noisy reddish blobs in a strided batch, whose size is no multiple of a tile; the last is black."""
    y, x = torch.meshgrid(torch.arange(29.0), torch.arange(37.0), indexing="ij")
    lips = (4 - 4 * ((x - 19) / 11).square() - 4 * ((y - 13) / 6).square()).sigmoid()
    images = torch.tensor([0.8, 0.6, 0.5]).lerp(torch.tensor([0.7, 0.35, 0.4]), lips[..., None])
    images = (images + 0.03 * torch.randn(3, 29, 37, 3)) * torch.tensor([1, 0.5, 0])[:, None, None, None]
    return images.to(device).permute(0, 3, 1, 2), (lips * (1 - 0.1 * torch.rand(3, 29, 37))).to(device)


def assert_matches_reference(module, *inputs):
    """Outputs, and the gradients to every input and parameter against unrolled autograd."""
    inputs = [value.detach().requires_grad_() for value in inputs]
    assert can_use_kernels(inputs[0])

    def run():
        outputs = module(*inputs)
        loss = sum(
            (output.flatten() * torch.arange(output.numel()).to(output).cos()).sum() for output in outputs
        )
        return *outputs, *torch.autograd.grad(loss, [*inputs, *module.parameters()])

    with patch.dict(os.environ, LIPSPLINE_KERNELS="0"):
        expected = run()
    for actual, reference in zip(run(), expected, strict=True):
        assert (actual - reference).norm() <= 1e-3 * reference.norm()


def check_fcms(device):
    images, _ = make_scene(device)
    ellipses = torch.tensor([[18, 14, 10, 7, 0.2], [30, 5, 14, 9, -0.4], [18, 14, 10, 5, 0]], device=device)
    assert_matches_reference(FCMS(rounds=4).to(device), images, ellipses)
    assert_matches_reference(FCMS(rounds=1).to(device), images[:1])


def check_region_fit(device):
    _, maps = make_scene(device)
    model = ActiveShapeModel(rounds=4).to(device)
    poses = torch.tensor([[18.0, 14, 20, 2], [27, 12, 26, -5], [19, 13, 22, 0]], device=device)
    start = model.points.decode(poses, 2 * torch.randn(3, 8, device=device))
    assert_matches_reference(model, maps, start, torch.tensor([1, 0.6, 0], device=device))
    assert_matches_reference(model, maps[:1])


def check_backward_memory_is_constant_in_iterations(device):
    class Saved:
        live = peak_size = 0

        def __init__(self, tensor):
            self.tensor = tensor.detach()
            Saved.live += tensor.nbytes
            Saved.peak_size = max(Saved.peak_size, Saved.live)

        def __del__(self):
            Saved.live -= self.tensor.nbytes

    def measure_peak(rounds):
        images, Saved.peak_size = make_scene(device)[0][:1].requires_grad_(), 0
        with torch.autograd.graph.saved_tensors_hooks(Saved, lambda saved: saved.tensor):
            membership = FCMS(rounds).to(device)(images).membership
            ActiveShapeModel(rounds=rounds).to(device)(membership).points.sum().backward()
        return Saved.peak_size

    assert 0 < measure_peak(5) == measure_peak(1)


CHECKS = [check_fcms, check_region_fit, check_backward_memory_is_constant_in_iterations]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
@pytest.mark.parametrize("check", CHECKS)
def test_on_cuda(check):
    check("cuda")


def test_in_the_interpreter():
    environment = os.environ | {"TRITON_INTERPRET": "1", "LIPSPLINE_KERNELS": "1"}
    subprocess.run([sys.executable, __file__], env=environment, check=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    for check in CHECKS:
        check("cpu")
