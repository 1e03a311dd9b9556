"""A spline model's sufficient statistics of a clip: sums over its frames, computed once for all splits.

With S the basis at the clip's times, W its frame weights and y one feature, they are SᵀWS, SᵀWy, yᵀWy and
the trace of W. Products are written as sums, which neither autocast nor TF32 rounds.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.solving import solve_definite
from lipspline.words.basis import bspline_basis
from lipspline.words.sequences import FeatureSequence, compute_clip_means


class Statistics(NamedTuple):
    """The leading dimensions are any, and broadcast."""

    gram: Tensor  # (..., k, k) SᵀWS, shared by the features
    cross: Tensor  # (..., F, k) SᵀWy
    energy: Tensor  # (..., F) yᵀWy
    frames: Tensor  # (...) the sum of the weights

    def shift_and_scale(self, offset: Tensor, scale: Tensor) -> "Statistics":
        """The statistics of (y + `offset`) / `scale`, each (..., F). Exact, as the basis sums to 1."""
        cross = torch.addcmul(self.cross, offset[..., None], self.gram.sum(-1)[..., None, :])
        energy = self.energy + offset * (2 * self.cross.sum(-1) + offset * self.frames[..., None])
        return Statistics(self.gram, cross / scale[..., None], energy / scale.square(), self.frames)


def compute_curve_statistics(clips: FeatureSequence, order: int, knots: int) -> tuple[Statistics, Tensor]:
    """Statistics (N, ...) of `clips`, whose times lie in [0, 1], about their means; and the means (N, F).

    Taking the means out first keeps float32 accurate for features that vary little about a large value.
    """
    means = compute_clip_means(clips)
    centred = clips.features - means[:, None]
    basis = bspline_basis(clips.times, order, knots)[:, :, None]  # (N, T, 1, k)
    weighted = basis * clips.weights[..., None, None]
    gram = (basis.mT * weighted).sum(1)
    cross = (centred[..., None] * weighted).sum(1)
    energy = (centred.square() * clips.weights[..., None]).sum(1)
    return Statistics(gram, cross, energy, clips.weights.sum(1)), means


def solve_least_squares(statistics: Statistics, smoothing: float) -> Tensor:
    """Spline coefficients (..., F, k) of least squared error + `smoothing` × their squared differences.

    The penalty makes them unique for clips with fewer frames than coefficients; an empty clip gives zeros.
    """
    gram = statistics.gram
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    step = identity.diff(dim=0)
    roughness = (step[:, :, None] * step[:, None]).sum(0)
    system = gram + smoothing * roughness + identity * (statistics.frames == 0)[..., None, None]
    return solve_definite(system, statistics.cross.mT).mT
