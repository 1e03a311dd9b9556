"""One covariance for all words, the product of one over time and one over features, as whitening maps."""

import torch
from torch import Tensor

_MIN_GAIN = 0.01  # of the directions in which no two words differ
_MIN_FLOOR = 1e-3  # keeps a scatter of few clips invertible


def _make_identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device)


def _compute_unit_scatter(rows: Tensor) -> Tensor:
    """`rows`ᵀ`rows` of `(S, M, D)`, scaled to a mean variance of 1; the identity if they are all zero."""
    scatter = rows.mT @ rows
    scatter = scatter + 1e-6 * _make_identity(scatter)
    return scatter / scatter.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]


def _fit_whitener(rows: Tensor, shrinkage: Tensor) -> Tensor:
    """L⁻¹ `(S, D, D)`, where LLᵀ is the scatter of `rows` moved toward the identity."""
    covariance = torch.lerp(_compute_unit_scatter(rows), _make_identity(rows), shrinkage[:, None, None])
    factor = torch.linalg.cholesky_ex(covariance).L
    return torch.linalg.solve_triangular(factor, _make_identity(factor), upper=False)


def fit_whitening(
    residuals: Tensor, time_shrinkage: Tensor, feature_shrinkage: Tensor
) -> tuple[Tensor, Tensor]:
    """`time` `(S, k, k)` and `feature` `(S, F, F)` such that `time @ x @ feature` whitens `(S, M, k, F)`."""
    time = _fit_whitener(residuals.mT.flatten(1, 2), time_shrinkage)
    return time, _fit_whitener((time[:, None] @ residuals).flatten(1, 2), feature_shrinkage).mT


def _fit_wiener_filter(rows: Tensor, floor: Tensor) -> Tensor:
    """The map `(S, D, D)` that scales a direction in which `rows` have variance v by v / (v + `floor`)."""
    scatter = _compute_unit_scatter(rows)
    identity = _make_identity(scatter)
    floor = floor[:, None, None]
    inverse = torch.cholesky_inverse(torch.linalg.cholesky_ex(scatter + floor * identity).L)
    return identity - floor * inverse


def fit_common_movement_filter(curves: Tensor, floor: Tensor) -> Tensor | None:
    """A map `(S, F, F)` that damps the directions in which `curves` `(S, M, k, F)` hardly move, or None.

    Few clips estimate those poorly, and whitening would amplify them most.
    """
    if not floor.any():
        return None
    is_active = (floor > 0)[:, None, None]
    floor = floor.clamp_min(_MIN_FLOOR)
    scale = 1 + floor[:, None, None]  # so that a direction of the mean variance keeps its length
    damping = scale * _fit_wiener_filter(curves.flatten(1, 2), floor)
    return damping.where(is_active, _make_identity(curves))


def fit_between_words_filter(means: Tensor, floor: Tensor) -> Tensor:
    """A map `(S, F, F)` that damps the directions in which the whitened word `means` `(S, M, F)` agree.

    A direction with b times the mean variance between words counts b / (b + floor) in a squared distance.
    """
    gain = _fit_wiener_filter(means, floor) + _MIN_GAIN * _make_identity(means)
    return torch.linalg.cholesky_ex((gain + gain.mT) / 2).L
