"""The steps of the default model's EM over time warps. docs/method.md gives their equations.

The training clips of S splits are grouped by word, as B = C × n curves with zeros for padding.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.words.default.space import Space, Whitened, l2_normalize
from lipspline.words.default.whitening import (
    fit_between_words_filter,
    fit_common_movement_filter,
    fit_whitening,
)

_CENTRING = 0.4  # fraction of the mean of all words that is subtracted before cosines are computed
_SPEAKER_OFFSET_FRACTION = 0.9  # of a speaker's offset from a word's mean, excluded from the covariance
_CURVE_FRACTION = 0.02  # of the whole curves, added to the residuals: with one clip a word those are zero
_SELF_WEIGHT = 1e-3  # of a clip, left in its word's sum, so that a single clip has an alignment target
_LOW_SNR, _HIGH_SNR = 2.0, 4.5  # of N ρ², between which the shrinkage weight falls from 1 to 0
_NOISY_SHRINKAGE, _NOISY_DOUBT_FACTOR, _NOISY_FLOOR = 0.68, 1.7, 5.0  # at shrinkage weight 1
_FEW_CLIPS_SHRINKAGE, _HALF_DECAY_CLIPS = 0.6, 30  # at 0 degrees of freedom; halved at that many
_NOISY_TIME_SHRINKAGE = 0.8
_TAPER_BEFORE, _TAPER_AFTER = 0.75, 0.35  # powers of a Hann window, on each side of the whitening over time
_TIME_SHRINKAGE_RATIO = 0.75  # to the feature shrinkage, since a clip gives F samples over time


class Groups(NamedTuple):
    """1 where a clip belongs to a group."""

    words: Tensor  # (S, C, n, 1)
    speakers: Tensor  # (S, C, n, G), a group for each speaker of each word

    @property
    def degrees_of_freedom(self) -> Tensor:
        """`(S,)` the number of clips minus the number of words."""
        return self.words.sum((1, 2, 3)) - self.words.amax(2).sum((1, 2))


class Regularisation(NamedTuple):
    """Each is `(S,)`."""

    time_shrinkage: Tensor
    feature_shrinkage: Tensor
    between_words_floor: Tensor | None  # of `fit_between_words_filter`
    movement_floor: Tensor  # of `fit_common_movement_filter`


def compute_group_means(groups: Tensor, values: Tensor) -> Tensor:
    """Means `(S, C, G, k, F)` of `values` `(S, B, k, F)` in the `groups` `(S, C, n, G)` of each word."""
    fractions = groups / groups.sum(2, keepdim=True).clamp_min(1)
    return (fractions.mT @ values.flatten(2).unflatten(1, groups.shape[1:3])).unflatten(-1, values.shape[2:])


def gather_group_means(groups: Tensor, means: Tensor) -> Tensor:
    """The mean of each clip's group, `(S, B, k, F)`; zero at the padding."""
    return (groups @ means.flatten(3)).flatten(1, 2).unflatten(-1, means.shape[3:])


def estimate_shrinkage_weight(curves: Tensor, words: Tensor) -> Tensor:
    """Return `(S,)` from 0 to 1, which is high if the clips determine a covariance poorly.

    ρ is the mean cosine between two clips of one word, less that between clips of different words. The
    directions in which words differ exceed the noise as N ρ² grows, for N clips.
    """
    counts = words.sum((2, 3))
    valid_mask = words.flatten(1)[..., None, None]
    total = counts.sum(1).clamp_min(1)
    directions = l2_normalize(curves - (curves.sum(1) / total[:, None, None])[:, None]) * valid_mask
    sums = directions.flatten(2).unflatten(1, words.shape[1:3]).sum(2)  # (S, C, CURVE_SIZE × F)
    within = sums.square().sum((1, 2))  # the cosines of all pairs of one word, each clip with itself too
    between = sums.sum(1).square().sum(1) - within
    same_pairs = (counts * (counts - 1)).sum(1)
    different_pairs = total.square() - counts.square().sum(1)
    same, different = (within - total) / same_pairs.clamp_min(1), between / different_pairs.clamp_min(1)
    snr = total * (same - different).clamp_min(0).square()
    return ((_HIGH_SNR - snr) / (_HIGH_SNR - _LOW_SNR)).clamp(0, 1)


def choose_regularisation(
    curves: Tensor, groups: Groups, shrinkage: float, doubt: float | None
) -> Regularisation:
    """Interpolate from the options' values, at a high signal-to-noise ratio, to stronger ones."""
    base = (_FEW_CLIPS_SHRINKAGE / (1 + groups.degrees_of_freedom / _HALF_DECAY_CLIPS)).clamp_min(shrinkage)
    weight = estimate_shrinkage_weight(curves, groups.words)
    time_base = base if shrinkage == 1 else _TIME_SHRINKAGE_RATIO * base
    time_weight = weight * (groups.degrees_of_freedom > 0)  # one clip a word always gives ρ = 0
    return Regularisation(
        time_shrinkage=time_base.lerp(time_base.clamp_min(_NOISY_TIME_SHRINKAGE), time_weight),
        feature_shrinkage=base.lerp(base.clamp_min(_NOISY_SHRINKAGE), weight),
        between_words_floor=None if doubt is None else doubt * (1 + (_NOISY_DOUBT_FACTOR - 1) * weight),
        movement_floor=_NOISY_FLOOR * weight.square(),
    )


def make_taper(curves: Tensor, power: float) -> Tensor:
    """Weights `(k, 1)` for the coefficients of `curves` `(..., k, F)` that fall toward both ends.

    A clip's ends show silence or the neighbouring words, which vary more than a few clips reveal.
    """
    size = curves.shape[-2]
    positions = torch.arange(1, size + 1, dtype=curves.dtype, device=curves.device) / (size + 1)
    return (torch.pi * positions[:, None]).sin().pow(2 * power)


def maximise_space(aligned: Tensor, warps: Tensor, groups: Groups, settings: Regularisation) -> Space:
    """The M-step for the covariance, from the clips' `aligned` curves `(S, B, k, F)`."""
    words, speakers = groups
    common = fit_common_movement_filter(aligned, settings.movement_floor)
    means = compute_group_means(words, aligned)
    residuals = aligned - gather_group_means(words, means)
    if speakers.shape[-1] > 1:
        offsets = gather_group_means(speakers, compute_group_means(speakers, residuals))
        residuals = residuals - _SPEAKER_OFFSET_FRACTION * offsets
    residuals = torch.add(residuals, aligned, alpha=_CURVE_FRACTION)
    if common is not None:
        residuals = (residuals.flatten(1, 2) @ common).view_as(residuals)
    before, after = make_taper(residuals, _TAPER_BEFORE), make_taper(residuals, _TAPER_AFTER)
    time, feature = fit_whitening(before * residuals, settings.time_shrinkage, settings.feature_shrinkage)
    time = after * time * before.T
    feature = feature if common is None else common @ feature

    has_word = words.amax(2)[..., None]
    means = time[:, None] @ means[:, :, 0]
    centre = means.sum(1) / has_word.sum(1).clamp_min(1)
    if settings.between_words_floor is not None:
        between = ((means - centre[:, None]) * has_word).flatten(1, 2) @ feature
        feature = feature @ fit_between_words_filter(between, settings.between_words_floor)
    return Space(time[:, None] @ warps, feature, _CENTRING * centre @ feature)


def maximise_directions(space: Space, clips: Whitened, posterior: Tensor, words: Tensor) -> Tensor:
    """The M-step for the words: each clip's direction `(S, B, k, F)`, of which a word is the mean."""
    return space.compute_directions(clips, posterior) * words.flatten(1)[..., None, None]


def expect_warps(
    space: Space, clips: Whitened, directions: Tensor, words: Tensor, prior: Tensor, sharpness: float
) -> Tensor:
    """The E-step: the posterior `(S, B, W)` of each clip's warp.

    A clip is aligned to the other clips of its word, since it would match itself best unwarped.
    """
    by_word = directions.unflatten(1, words.shape[1:3])
    others = torch.sub(by_word.sum(2, keepdim=True), by_word, alpha=1 - _SELF_WEIGHT).flatten(1, 2)
    return (sharpness * space.compute_paired_cosines(clips, others) + prior).softmax(-1)
