"""Regularised discriminant analysis (Friedman 1989), Wang's second baseline."""

import math
from functools import partial
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.checks import check_count
from lipspline.errors import InputError
from lipspline.words.chunks import make_batch_slices
from lipspline.words.classifier import Summaries, WordClassifier, gather_for_splits
from lipspline.words.endpoints import normalise_time
from lipspline.words.sequences import FeatureSequence, interpolate_features
from lipspline.words.training import (
    Members,
    Training,
    compute_standardisation,
    count_correct,
    make_inner_folds,
)

# The strongest regularisation comes first, and wins ties.
POOLINGS = (1.0, 0.1, 0.01)
SHRINKAGES = (0.8, 0.5, 0.2, 0.05)
MAX_DIMENSION = 128  # a fit factorises 25 × C covariances, each at a cost cubic in the dimension
_FOLD_COUNT = 3
_MIN_VARIANCE = 1e-6  # of standardised features; applies when each word has a single clip


class Samples(NamedTuple):
    values: Tensor  # (N, samples, F)


class RDAClassifier(WordClassifier):
    """A Gaussian for each word over its features at evenly spaced times. Words are equally likely.

    `fit` is not differentiable; scores are.

    Args:
        samples: times between the end points; a clip becomes a vector of samples × F values. Longer vectors
            than `MAX_DIMENSION` are projected onto that many principal axes of the training clips.
        pooling: Friedman's λ, from each word's covariance (0, QDA) to the pooled one (1, LDA).
        shrinkage: his γ, from that covariance (0) to a multiple of the identity (1). Either, if None, is
            chosen by cross-validation over each split's training clips.
        endpoints: whether to trim the silence before and after the word.
    """

    trainable = ("mean", "whitening")

    centre: Tensor  # (S, F) of the training frames
    scale: Tensor  # (S, F)
    projection: Tensor | None  # (S, samples × F, D); None if D = samples × F
    chosen: Tensor  # (S, 2) pooling and shrinkage
    mean: Tensor  # (S, C, D)
    whitening: Tensor  # (S, C, D, D) its lower triangle is the inverse of the covariance's Cholesky factor

    def __init__(
        self,
        samples: int = 10,
        pooling: float | None = None,
        shrinkage: float | None = None,
        endpoints: bool = True,
    ) -> None:
        check_count("samples", samples)
        for name, value in (("pooling", pooling), ("shrinkage", shrinkage)):
            if value is not None and not 0 <= value <= 1:
                raise InputError(f"{name}: expected 0 to 1, got {value!r}")
        super().__init__(samples=samples, pooling=pooling, shrinkage=shrinkage, endpoints=endpoints)
        self.register_buffer("projection", None)

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        size = self.options["samples"] * features
        dimension = min(size, MAX_DIMENSION)
        covariances = classes * dimension * (5 * _FOLD_COUNT * dimension + 3 * train_clips)
        return 4 * (covariances + size * (2 * clips + 10 * train_clips + dimension))

    @torch.no_grad()
    def _fit(self, clips: Summaries, training: Training) -> None:
        samples, members = clips.model_input.values, training.members
        centre, scale = compute_standardisation(clips.moments, members)
        self._store(centre=centre, scale=scale)
        self.projection = None
        points = self._make_points(members.gather(samples))
        if points.shape[-1] > MAX_DIMENSION:
            self._store(projection=_find_principal_axes(points, members))
            points = self._make_points(members.gather(samples))

        chosen = self._choose_regularisation(samples, training)
        mean, scatter, count = _compute_moments(points, members)
        factor = _factorise_covariance(scatter, count, *chosen.T[..., None, None, None])
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        whitening = torch.linalg.solve_triangular(factor, identity, upper=False)
        self._store(chosen=chosen, mean=mean, whitening=whitening)

    def _score(self, samples: Samples, test: Tensor | None) -> Tensor:
        points = self._make_points(gather_for_splits(samples.values, test))
        whitening = self.whitening.to(points).tril()
        return _compute_log_densities(points, self.mean.to(points), whitening, is_inverse=True)

    def _summarise(self, clips: FeatureSequence) -> Samples:
        clips = normalise_time(clips, self.options["endpoints"])
        dtype, device = clips.times.dtype, clips.times.device
        times = torch.linspace(0, 1, self.options["samples"], dtype=dtype, device=device)
        return Samples(interpolate_features(clips, times.expand(clips.times.shape[0], -1)))

    def _make_points(self, samples: Tensor) -> Tensor:
        """Standardise and project `samples` (S or 1, ..., samples, F) to (S, ..., D)."""
        shape = (len(self.centre), *[1] * (samples.ndim - 2), -1)
        points = ((samples - self.centre.view(shape)) / self.scale.view(shape)).flatten(-2)
        if self.projection is None:
            return points
        return torch.einsum("s...i,sid->s...d", points, self.projection.to(points))

    def _choose_regularisation(self, samples: Tensor, training: Training) -> Tensor:
        """Return each split's pooling and shrinkage (S, 2) of the best cross-validated accuracy."""
        pooling, shrinkage = self.options["pooling"], self.options["shrinkage"]
        poolings = POOLINGS if pooling is None else [pooling]
        shrinkages = SHRINKAGES if shrinkage is None else [shrinkage]
        grid = list(product(poolings, shrinkages))
        if len(grid) == 1:
            return samples.new_tensor(grid).repeat(len(self.centre), 1)

        def gather_points(members: Members) -> Tensor:
            by_split = members.gather(samples).unflatten(0, (-1, _FOLD_COUNT))
            return self._make_points(by_split).flatten(0, 1)

        fit_members, validation_members = make_inner_folds(training, _FOLD_COUNT)
        mean, scatter, count = _compute_moments(gather_points(fit_members), fit_members)
        points = gather_points(validation_members).flatten(1, 2)
        pooled = (scatter.sum(1, keepdim=True), count.sum(1, keepdim=True))
        correct_counts = []
        for setting in grid:  # sequentially: each takes as much memory as the remainder of the fit
            factor = _factorise_covariance(*(pooled if setting[0] == 1 else (scatter, count)), *setting)
            scores = _compute_log_densities(points, mean, factor, is_inverse=False)[:, None]
            correct_counts.append(count_correct(scores, fit_members, validation_members, _FOLD_COUNT))
        return samples.new_tensor(grid)[torch.cat(correct_counts, 1).argmax(1)]


def _find_principal_axes(points: Tensor, members: Members) -> Tensor:
    """Return the leading axes (S, size, MAX_DIMENSION) of `points` (S, C, n, size); zero past their rank."""
    rows = (points * members.valid_mask[..., None]).flatten(1, 2)
    vectors, singular_values, _ = torch.linalg.svd(rows.mT, full_matrices=False)
    axes = vectors * (singular_values > 1e-4 * singular_values[:, :1])[:, None]
    return F.pad(axes, (0, MAX_DIMENSION))[..., :MAX_DIMENSION]


def _compute_moments(points: Tensor, members: Members) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean (S, C, D), scatter (S, C, D, D) and count (S, C, 1, 1) of `points` (S, C, n, D)."""
    valid_mask = members.valid_mask[..., None].to(points)
    count = valid_mask.sum(2, keepdim=True)
    mean = (points * valid_mask).sum(2, keepdim=True) / count.clamp_min(1)
    offsets = (points - mean) * valid_mask
    return mean[:, :, 0], offsets.mT @ offsets, count


def _factorise_covariance(
    scatter: Tensor, count: Tensor, pooling: Tensor | float, shrinkage: Tensor | float
) -> Tensor:
    """Return the Cholesky factors (S, C, D, D) of the regularised covariances."""
    scatter, count = (x.lerp(x.sum(1, keepdim=True), pooling) for x in (scatter, count))
    variance = scatter.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] / count.clamp_min(1e-12)
    covariance = scatter * ((1 - shrinkage) / count.clamp_min(1e-12))
    # The second term keeps a singular covariance positive definite despite rounding.
    rounding = 100 * scatter.shape[-1] ** 0.5 * torch.finfo(scatter.dtype).eps
    ridge = (variance * (shrinkage + rounding)).clamp_min(_MIN_VARIANCE)
    covariance.diagonal(dim1=-2, dim2=-1).add_(ridge[..., 0])
    return torch.linalg.cholesky_ex(covariance).L


def _compute_log_densities(points: Tensor, mean: Tensor, factor: Tensor, is_inverse: bool) -> Tensor:
    """Return (S, B, C) for `points` (S, B, D), from a Cholesky `factor` (S, C or 1, D, D) or its inverse."""
    log_det = factor.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1, keepdim=True)
    constant = (log_det if is_inverse else -log_det) - mean.shape[-1] / 2 * math.log(2 * math.pi)
    whiten = torch.matmul if is_inverse else partial(torch.linalg.solve_triangular, upper=False)
    split_count, class_count, size = mean.shape
    if factor.shape[1] < class_count:  # one covariance for all words, so each point is whitened once
        points, mean = (whiten(factor[:, 0], vectors.mT).mT for vectors in (points, mean))
        distances = torch.cdist(points, mean, compute_mode="donot_use_mm_for_euclid_dist")
        return constant.mT - distances.square() / 2

    def score_block(splits: slice, words: slice) -> Tensor:
        offsets = points[splits, None] - mean[splits, words, None]
        whitened = whiten(factor[splits, words], offsets.mT)  # (S, C, D, B)
        return constant[splits, words] - whitened.square().sum(-2) / 2

    float_count = points.shape[1] * size  # of one word in one split
    word_slices = make_batch_slices(class_count, float_count, points)
    blocks = [
        torch.cat([score_block(splits, words) for words in word_slices], 1)
        for splits in make_batch_slices(split_count, class_count * float_count, points)
    ]
    return torch.cat(blocks).mT
