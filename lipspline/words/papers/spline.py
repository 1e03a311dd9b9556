"""Wang's speaker-dependent classifier (2008, section III B): one spline model for each word and feature."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lipspline.checks import check_count, check_positive
from lipspline.errors import InputError
from lipspline.words.classifier import Summaries, WordClassifier, gather_for_splits
from lipspline.words.endpoints import normalise_time
from lipspline.words.papers.em import (
    REGULARISERS,
    Regularisers,
    SplineModel,
    adapt_means,
    compute_log_likelihoods,
    fit_splines,
)
from lipspline.words.sequences import FeatureSequence
from lipspline.words.statistics import Statistics, compute_curve_statistics
from lipspline.words.training import Members, Moments, Training, compute_standardisation


class CurveSums(NamedTuple):
    statistics: Statistics  # (N, ...) about each clip's `means`
    means: Tensor  # (N, F)


class SplineClassifier(WordClassifier):
    """Scores a clip by the weighted sum of its features' log-likelihoods, after standardising them.

    `fit` is differentiable with respect to its features, through EM, so an encoder can be trained on few-shot
    episodes. After `make_trainable()` the means, covariances and noise are parameters.

    Args:
        order: of the B-splines, Wang's p.
        knots: interior knots, Wang's q.
        feature_weights: one for each feature; 1 / F each by default, as in the paper.
        endpoints: whether to trim the silence before and after the word.
        rounds: iterations of EM.
        prior: keeps Γ away from singular: it is added to the diagonal of each word's scatter.
        relevance: how many of a new speaker's clips the fitted means count for in `adapt`.

    >>> time = torch.linspace(0, 1, 20)[:, None]
    >>> clips, labels = torch.stack([time, 1 - time]), torch.tensor([0, 1])
    >>> SplineClassifier().fit(clips, labels)(clips**2).argmax(-1).tolist()
    [0, 1]
    """

    trainable = ("mean", "log_cholesky", "log_noise")

    centre: Tensor  # (S, F) of the training frames
    scale: Tensor  # (S, F)
    mean: Tensor  # (S, C, F, k) μ of the standardised features
    log_cholesky: Tensor  # (S, C, F, k, k) Γ's Cholesky factor, with logs on the diagonal
    log_noise: Tensor  # (S, F) log σ²
    importance: Tensor  # (F,) the feature weights

    def __init__(
        self,
        order: int = 4,
        knots: int = 1,
        feature_weights: Sequence[float] | None = None,
        endpoints: bool = True,
        rounds: int = 30,
        prior: float = REGULARISERS.prior,
        relevance: float = 1.0,
    ) -> None:
        check_count("order", order)
        check_count("knots", knots, 0)
        check_count("rounds", rounds, 1, math.inf)
        check_positive("prior", prior)
        check_positive("relevance", relevance)
        if feature_weights is not None:
            feature_weights = [float(weight) for weight in feature_weights]
            if not all(0 <= weight < math.inf for weight in feature_weights) or not any(feature_weights):
                expected = "none negative and some positive"
                raise InputError(f"feature_weights: expected {expected}, got {feature_weights}")
        super().__init__(order=order, knots=knots, feature_weights=feature_weights, endpoints=endpoints)
        self.options.update(rounds=rounds, prior=prior, relevance=relevance)

    def feature_scores(self, *arguments: Any, **options: Any) -> Tensor:
        """As `forward`, but each feature's unweighted log-likelihood: (B, C, F) or (S, B, C, F).

        Features are modelled independently, so summing some of these scores that subset without a new fit.
        Only the end points still come from all the features.
        """
        return self._apply_scorer(self._score_features, *arguments, **options)

    @property
    def model(self) -> SplineModel:
        """μ, Γ and σ² of the standardised features."""
        packed = self.log_cholesky.to(torch.promote_types(self.log_cholesky.dtype, torch.float32))
        factor = packed.tril(-1) + torch.diag_embed(packed.diagonal(dim1=-2, dim2=-1).exp())
        covariance = (factor[..., None, :] * factor[..., None, :, :]).sum(-1)  # TF32 would round a matmul
        return SplineModel(self.mean.to(packed), covariance, self.log_noise.to(packed).exp())

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        size = self.options["order"] + self.options["knots"] + 1
        curves = 3 * size * (clips + train_clips) * (features + size)
        return 4 * (curves + classes * features * (3 * clips + 2 * size**3))

    def _summarise(self, clips: FeatureSequence) -> CurveSums:
        clips = normalise_time(clips, self.options["endpoints"])
        return CurveSums(*compute_curve_statistics(clips, self.options["order"], self.options["knots"]))

    def _fit(self, clips: Summaries, training: Training) -> None:
        self._fit_scaling(clips.moments, training.members)
        self._fit_models(clips.model_input, training.members)

    def _fit_scaling(self, moments: Moments, members: Members) -> None:
        features = moments.means.shape[1]
        importance = self.options["feature_weights"] or [1 / features] * features
        if len(importance) != features:
            raise InputError(f"feature_weights: expected {features}, one a feature, got {len(importance)}")
        centre, scale = compute_standardisation(moments, members)
        self._store(centre=centre, scale=scale, importance=centre.new_tensor(importance))

    def _fit_models(self, sums: CurveSums, members: Members) -> None:
        curves = self._gather_curves(sums, members)
        model = fit_splines(curves, self.options["rounds"], Regularisers(self.options["prior"]))
        factor = torch.linalg.cholesky_ex(model.covariance).L
        log_cholesky = factor.tril(-1) + torch.diag_embed(factor.diagonal(dim1=-2, dim2=-1).log())
        self._store(mean=model.mean, log_cholesky=log_cholesky, log_noise=model.noise.log())

    def _gather_curves(self, sums: CurveSums, members: Members) -> Statistics:
        curves = Statistics(*map(members.gather, sums.statistics))
        offset = members.gather(sums.means) - self.centre[:, None, None]
        return curves.shift_and_scale(offset, self.scale[:, None, None])

    def _score_features(self, sums: CurveSums, test: Tensor | None) -> Tensor:
        statistics, means = sums
        curves = Statistics(*[gather_for_splits(x, test) for x in statistics])
        offset = gather_for_splits(means, test) - self.centre[:, None]
        return compute_log_likelihoods(self.model, curves.shift_and_scale(offset, self.scale[:, None]))

    def _score(self, sums: CurveSums, test: Tensor | None) -> Tensor:
        return (self._score_features(sums, test) * self.importance).sum(-1)

    def _adapt(self, sums: CurveSums, training: Training) -> None:
        curves = self._gather_curves(sums, training.members)
        self._store(mean=adapt_means(self.model, curves, self.options["relevance"]))
