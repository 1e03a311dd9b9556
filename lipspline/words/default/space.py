"""The space in which the default model compares words. S splits, B clips, W warps and k coefficients."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.words.default.warps import CURVE_SIZE


def l2_normalize(curves: Tensor) -> Tensor:
    """Scale `curves` `(..., k, F)` to unit norm."""
    return curves * (curves.square().sum((-2, -1), keepdim=True) + 1e-12).rsqrt()


def apply_expected_warp(posterior: Tensor, warps: Tensor, curves: Tensor) -> Tensor:
    """`curves` `(S, B, CURVE_SIZE, F)` under their mean warps, `(S, B, k, F)`; `posterior` is `(S, B, W)`."""
    return (posterior @ warps.flatten(-2)).unflatten(-1, (-1, CURVE_SIZE)) @ curves


class Whitened(NamedTuple):
    curves: Tensor  # (S, B, CURVE_SIZE, F)
    radii: Tensor  # (S, B, W) the distance of each warp of each from the origin


class Space(NamedTuple):
    """A curve `z` under warp `w` lies at `warps[w] @ z @ feature - centre`."""

    warps: Tensor  # (S, W, k, CURVE_SIZE), with the whitening over time folded in
    feature: Tensor  # (S, F, F)
    centre: Tensor  # (S, k, F)

    def whiten(self, curves: Tensor) -> Whitened:
        curves = (curves.flatten(1, 2) @ self.feature).view_as(curves)
        square = (curves @ curves.mT).flatten(2) @ (self.warps.mT @ self.warps).flatten(2).mT
        shared = self._compute_dot_products(curves, self.centre[:, None])[:, :, 0]
        square = square - 2 * shared - self.centre.square().sum((1, 2))[:, None, None]
        return Whitened(curves, square.clamp_min(1e-6).sqrt())

    def compute_cosines(self, clips: Whitened, models: Tensor) -> Tensor:
        """Cosines `(S, B, M, W)` between each warp of each clip and each of `models` `(S, M, k, F)`."""
        return self._compute_dot_products(clips.curves, l2_normalize(models)) / clips.radii[:, :, None]

    def compute_paired_cosines(self, clips: Whitened, targets: Tensor) -> Tensor:
        """Cosines `(S, B, W)` between each clip's warps and its one model in `targets` `(S, B, k, F)`."""
        targets = l2_normalize(targets)
        dots = (targets @ clips.curves.mT).flatten(2) @ self.warps.flatten(2).mT
        return (dots - (targets * self.centre[:, None]).sum((2, 3))[..., None]) / clips.radii

    def compute_directions(self, clips: Whitened, posterior: Tensor) -> Tensor:
        """Unit vectors `(S, B, k, F)` toward the clips under their mean warps."""
        return l2_normalize(apply_expected_warp(posterior, self.warps, clips.curves) - self.centre[:, None])

    def _compute_dot_products(self, curves: Tensor, models: Tensor) -> Tensor:
        """A warp is linear, so the products are taken once and then mixed for each warp."""
        products = (curves.flatten(1, 2) @ models.flatten(1, 2).mT).unflatten(1, curves.shape[1:3])
        products = products.unflatten(3, models.shape[1:3]).permute(0, 1, 3, 4, 2)  # (S, B, M, k, CURVE_SIZE)
        dots = products.flatten(3).flatten(1, 2) @ self.warps.flatten(2).mT
        centred = (models * self.centre[:, None]).sum((2, 3))[:, None, :, None]
        return torch.sub(dots.unflatten(1, products.shape[1:3]), centred)
