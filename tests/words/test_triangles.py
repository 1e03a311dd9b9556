import pytest
import torch
from torch.testing import assert_close

from lipspline.words.papers.triangles import (
    eliminate_,
    get_column_views,
    invert_,
    pack_bordered,
    pack_symmetric,
    unpack_symmetric,
)


def make_positive_definite(size, *batch):
    root = torch.randn(*batch, size, size + 2).double()
    return root @ root.mT


@pytest.mark.parametrize("size", [1, 2, 6, 13])
def test_packing_and_the_factor_agree_with_lapack(size):
    matrices = make_positive_definite(size, 2, 3, 4)
    packed = pack_symmetric(matrices)
    assert_close(unpack_symmetric(packed), matrices)
    assert_close(
        pack_bordered(matrices[..., :-1, :-1], matrices[..., -1, :-1], matrices[..., -1, -1]), packed
    )
    eliminate_(get_column_views(packed))
    expected = torch.linalg.cholesky(matrices)
    expected[..., -1, -1] **= 2
    assert_close(unpack_symmetric(packed).tril(), expected)


@pytest.mark.parametrize("size", [2, 7])
def test_inverse_and_second_moment(size):
    matrices, valid_mask = make_positive_definite(size, 2, 5), torch.rand(2, 5).round().double()
    inverse, pivot = invert_(pack_symmetric(matrices))
    assert_close(unpack_symmetric(inverse), matrices.inverse())
    assert_close(pivot, 1 / matrices.inverse()[..., -1, -1])

    covariance = matrices[..., :-1, :-1].inverse()
    mean = torch.cat([covariance @ matrices[..., :-1, -1:], -torch.ones(2, 5, 1, 1)], -2)
    expected = torch.nn.functional.pad(covariance, (0, 1, 0, 1)) + mean @ mean.mT
    matrices[..., -1, -1] -= 100  # no longer positive definite, which unit_pivot allows
    moment, shifted_pivot = invert_(pack_symmetric(matrices), valid_mask, True)
    assert_close(unpack_symmetric(moment), expected * valid_mask[..., None, None])
    assert_close(shifted_pivot, (pivot - 100) * valid_mask)


@pytest.mark.parametrize("unit_pivot", [False, True])
def test_first_and_second_derivatives(unit_pivot):
    packed, valid_mask = (
        pack_symmetric(make_positive_definite(3, 1, 3)).requires_grad_(),
        torch.tensor([[1.0, 0, 1]]).double(),
    )
    assert torch.autograd.gradcheck(lambda x: invert_(x, valid_mask, unit_pivot), packed)
    assert torch.autograd.gradgradcheck(lambda x: invert_(x, valid_mask, unit_pivot), packed)
