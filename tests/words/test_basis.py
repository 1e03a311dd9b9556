import numpy as np
import pytest
import torch
from scipy.interpolate import BSpline
from torch.testing import assert_close

from lipspline.errors import InputError
from lipspline.words.basis import bspline_basis


@pytest.mark.parametrize("order", [1, 2, 3, 4, 6])
@pytest.mark.parametrize("knots", [0, 1, 2, 5])
def test_matches_scipy(order, knots):
    times = torch.cat([torch.rand(40), torch.tensor([0, 0.5, 1])]).double()
    grid = np.pad(np.linspace(0, 1, knots + 2), order - 1, mode="edge")
    expected = BSpline.design_matrix(times.numpy(), grid, order - 1).toarray()
    assert_close(bspline_basis(times, order, knots), torch.from_numpy(expected))


def test_takes_any_leading_dimensions_and_is_constant_outside_the_range(device):
    times = torch.randn(2, 3, 4, device=device)
    assert_close(bspline_basis(times), bspline_basis(times.flatten().clamp(0, 1)).view(2, 3, 4, 5))


def test_gradient():
    assert torch.autograd.gradcheck(bspline_basis, (torch.rand(6).double().requires_grad_(), 4, 2))


@pytest.mark.parametrize(("order", "knots", "name"), [(0, 1, "order"), (2.5, 1, "order"), (4, -1, "knots")])
def test_rejects_invalid_sizes(order, knots, name):
    with pytest.raises(InputError, match=name):
        bspline_basis(torch.rand(3), order, knots)
