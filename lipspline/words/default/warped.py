"""The default word model: spline curves with a shared covariance, latent time warps and a duration."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.checks import check_count, check_positive
from lipspline.errors import InputError
from lipspline.words.chunks import make_batch_slices
from lipspline.words.classifier import LOG_ZERO, Summaries, WordClassifier, gather_for_splits
from lipspline.words.default import em
from lipspline.words.default.space import Space, apply_expected_warp
from lipspline.words.default.warps import CURVE_SIZE, ORDER, Curves, fit_curves, make_warp_matrices
from lipspline.words.sequences import FeatureSequence
from lipspline.words.training import Members, Training

_GAIN_FLOOR = 0.3  # fraction of a feature's mean variance below which a clip's gain saturates
_DURATION_PRIOR, _DURATION_PRIOR_CLIPS = 0.1, 3  # deviation of log durations, and its weight in clips
_DURATION_FREEDOM = 4  # of Student's t, whose heavy tails tolerate a badly cut clip
_E_STEP_COUNT = 3  # E-steps in each iteration: they cost far less than a new covariance
_MAX_WARP_LEVELS = 9  # 729 warps
_MIN_VARIANCE = 1e-20  # of a feature that never moves
_CURVE_COPIES, _FEATURE_MAPS = 10, 8  # tensors of those sizes that a fit holds at once


def _make_uniform_prior(has_model: Tensor) -> Tensor:
    """Log probabilities that are uniform over each word's models, marked by `has_model` `(S, C, G)`."""
    return torch.where(has_model, -has_model.sum(2, keepdim=True).clamp_min(1).log(), LOG_ZERO)


def level_curves(curves: Tensor, variance: Tensor) -> Tensor:
    """Normalise each feature's range in `curves` `(..., CURVE_SIZE, F)`, and compress large movements.

    `variance` `(..., 1, F)` is each feature's mean variance within a training clip.
    """
    squares = curves.square()
    gain = (squares.mean(-2, keepdim=True) + _GAIN_FLOOR * variance).reciprocal()  # (..., 1, F), squared
    energy = squares @ gain.mT / gain.shape[-1]  # (..., CURVE_SIZE, 1)
    return curves * gain.sqrt() * (energy + _GAIN_FLOOR**2).rsqrt().sqrt()


class WarpedSplineClassifier(WordClassifier):
    """Wang's word model, regularised for a few clips of many features.

    As there, a word is a mean spline and a clip is that mean plus a Gaussian deviation. Here the deviation's
    covariance is shared by the words and spans the features, and a clip may be warped in time: its score is a
    sum over all warps. Only the whitened curve's direction counts, since the amplitude of speech varies.
    Given `speakers`, each of them gets a model of each word. `fit` is differentiable in its features.

    Args:
        knots: interior knots of the words' cubic splines.
        warp_levels: values each of a warp's start, end and bend; 1 switches warps off.
        rounds: iterations of EM over the warps.
        shrinkage: of the covariance toward the identity, at least; 1 is no whitening.
        doubt: how far directions in which the words agree are damped; None switches that off.
        style: how far a speaker's model moves from the word's toward that speaker's clips; 0 is one model.
        duration: the weight of the duration's log density.
        margin: seconds of silence kept before and after the movement; None keeps whole clips.
        levelling: whether to normalise each feature's range in each clip, and compress large movements.
        sharpness: the log score of a perfect match.
        relevance: how many of a new speaker's clips the fitted means count for in `adapt`.
        encoder_features: number of final columns that a learned encoder supplies. They make clips of one word
            more alike without adding samples of the covariance, so the choice of shrinkage ignores them.
    """

    trainable = ("models", "feature", "centre")

    variance: Tensor  # (S, F) within a training clip, on average
    warps: Tensor  # these three are a `Space`
    feature: Tensor
    centre: Tensor
    warp_prior: Tensor  # (W,) log probabilities
    word_means: Tensor  # (S, C, k, F) of the training clips' directions
    models: Tensor  # (S, C, G, k, F)
    model_prior: Tensor  # (S, C, G) log probabilities
    log_duration: Tensor  # (S, C)
    duration_variance: Tensor  # (S,)

    def __init__(
        self,
        knots: int = 12,
        warp_levels: int = 3,
        rounds: int = 2,
        shrinkage: float = 0.35,
        doubt: float | None = 3.0,
        style: float = 0.45,
        duration: float = 1.0,
        margin: float | None = 0.25,
        levelling: bool = True,
        sharpness: float = 35.0,
        relevance: float = 1.5,
        encoder_features: int = 0,
    ) -> None:
        options = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        check_count("knots", knots, 0, CURVE_SIZE - ORDER)
        check_count("warp_levels", warp_levels, 1, _MAX_WARP_LEVELS)
        check_count("rounds", rounds, 0, math.inf)
        check_count("encoder_features", encoder_features, 0, math.inf)
        for name in ("shrinkage", "sharpness", "relevance"):
            check_positive(name, options[name])
        for name in ("doubt", "margin"):
            if options[name] is not None:
                check_positive(name, options[name])
        for name in ("shrinkage", "style", "duration"):
            if not 0 <= options[name] <= 1:
                raise InputError(f"{name}: expected 0 to 1, got {options[name]!r}")
        super().__init__(**options)

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        curves = CURVE_SIZE * features * (_CURVE_COPIES * train_clips + clips)
        return torch.float32.itemsize * (curves + _FEATURE_MAPS * features**2)

    def _summarise(self, clips: FeatureSequence) -> Curves:
        return fit_curves(clips, self.options["margin"])

    def _fit(self, clips: Summaries, training: Training) -> None:
        options, members = self.options, training.members
        curves, log_duration = self._gather_curves(clips.model_input, members)
        words = members.valid_mask[..., None].to(curves)  # (S, C, n, 1)
        speaker_masks = words
        if training.speakers is not None and options["style"]:
            speaker_indices = training.speakers.unique(return_inverse=True)[1]
            speaker_masks = words * F.one_hot(speaker_indices)[members.index]
        groups = em.Groups(words, speaker_masks)
        count = words.sum((1, 2, 3))
        variance = curves.square().mean(2).sum(1) / count[:, None].clamp_min(1)
        self._store(variance=variance + _MIN_VARIANCE)
        curves = self._standardise(curves)
        measured = curves[..., : -options["encoder_features"] or None]
        settings = em.choose_regularisation(measured, groups, options["shrinkage"], options["doubt"])
        warps, prior = make_warp_matrices(ORDER + options["knots"], options["warp_levels"])
        warps, prior = warps.to(curves), prior.to(curves)

        is_identity = (prior == prior.max()).to(prior)
        posterior = (is_identity / is_identity.sum()).expand(*curves.shape[:2], -1)  # start unwarped
        for remaining in reversed(range(options["rounds"] + 1)):
            space = em.maximise_space(apply_expected_warp(posterior, warps, curves), warps, groups, settings)
            whitened = space.whiten(curves)
            directions = em.maximise_directions(space, whitened, posterior, words)
            for _ in range(_E_STEP_COUNT if remaining else 0):
                posterior = em.expect_warps(space, whitened, directions, words, prior, options["sharpness"])
                directions = em.maximise_directions(space, whitened, posterior, words)

        means = em.compute_group_means(words, directions)
        has_model = speaker_masks.amax(2) > 0
        models = torch.lerp(means, em.compute_group_means(speaker_masks, directions), options["style"])
        self._store(**space._asdict(), warp_prior=prior, word_means=means[:, :, 0])
        self._store(models=models, model_prior=_make_uniform_prior(has_model).to(means))
        self._fit_durations(log_duration, members.valid_mask, groups.degrees_of_freedom)

    def _fit_durations(self, log_duration: Tensor, valid_mask: Tensor, freedom: Tensor) -> None:
        """A mean for each word of `log_duration` `(S, C, n)`, and one variance for all."""
        mean = log_duration.sum(2) / valid_mask.sum(2).clamp_min(1)
        scatter = ((log_duration - mean[..., None]) * valid_mask).square().sum((1, 2))
        variance = (scatter + _DURATION_PRIOR_CLIPS * _DURATION_PRIOR**2) / (freedom + _DURATION_PRIOR_CLIPS)
        self._store(log_duration=mean, duration_variance=variance)

    def _gather_curves(self, clips: Curves, members: Members) -> tuple[Tensor, Tensor]:
        """Curves `(S, C × n, CURVE_SIZE, F)` and log durations `(S, C, n)` of the training clips."""
        coefficients, log_duration = map(members.gather, clips)
        return coefficients.flatten(1, 2), log_duration

    def _standardise(self, curves: Tensor) -> Tensor:
        """Standardised `(S, B, CURVE_SIZE, F)` of curves `(S or 1, B, CURVE_SIZE, F)`."""
        variance = self.variance[:, None, None]
        return level_curves(curves, variance) if self.options["levelling"] else curves * variance.rsqrt()

    def _get_space(self, clips: Curves) -> Space:
        return Space(*[field.to(clips.coefficients) for field in (self.warps, self.feature, self.centre)])

    def _score(self, clips: Curves, test: Tensor | None) -> Tensor:
        space = self._get_space(clips)
        models = self.models.to(clips.coefficients).flatten(1, 2)
        log_duration = gather_for_splits(clips.log_duration, test)
        scores = []
        floats_per_clip = CURVE_SIZE * math.prod(models.shape[:3])
        for batch in make_batch_slices(log_duration.shape[1], floats_per_clip, models):
            curves = clips.coefficients[None, batch] if test is None else clips.coefficients[test[:, batch]]
            by_model = self._score_models(space, curves, models).unflatten(2, self.models.shape[1:3])
            scores.append((by_model + self.model_prior[:, None]).logsumexp(-1))
        return torch.cat(scores, 1) + self.timing(log_duration)

    def _score_models(self, space: Space, curves: Tensor, models: Tensor) -> Tensor:
        """Log scores `(S, B, M)` of `curves` under `models` `(S, M, k, F)`, summed over the warps."""
        cosines = space.compute_cosines(space.whiten(self._standardise(curves)), models)
        return torch.add(self.warp_prior, cosines, alpha=self.options["sharpness"]).logsumexp(-1)

    def compute_unwarped_directions(self, clips: Curves) -> Tensor:
        """Unit vectors `(B, k, F)` toward the unwarped `clips`. For one split."""
        space = self._get_space(clips)
        unwarped = self.warp_prior.exp().expand(1, len(clips.coefficients), -1)
        return space.compute_directions(space.whiten(self._standardise(clips.coefficients[None])), unwarped)[
            0
        ]

    def compute_aligned_directions(self, clips: Curves, words: Tensor) -> Tensor:
        """Unit vectors `(B, k, F)` toward `clips`, each warped to its word in `words`. For one split."""
        targets = self.word_means[:, words]
        return self._align_directions(clips.coefficients[None], targets, self._get_space(clips))[0]

    def score_curves(self, clips: Curves) -> Tensor:
        """Log scores `(B, C)` of curves that the caller has cut. For one split."""
        return self._score(clips, None)[0].where(self.has_word.flatten(), LOG_ZERO)

    def timing(self, log_duration: Tensor) -> Tensor:
        """The log score `(S, B, C)` that each word gives to durations `(S or 1, B)`; 0 at best."""
        square_error = (log_duration[..., None] - self.log_duration[:, None]).square()
        spread = _DURATION_FREEDOM * self.duration_variance[:, None, None]
        return -self.options["duration"] * (_DURATION_FREEDOM + 1) / 2 * (square_error / spread).log1p()

    def _align_directions(self, curves: Tensor, targets: Tensor, space: Space) -> Tensor:
        """Align `curves` to their words' means `targets` `(S, B, k, F)`; return unit vectors."""
        whitened = space.whiten(self._standardise(curves))
        matches = self.options["sharpness"] * space.compute_paired_cosines(whitened, targets)
        posterior = (matches + self.warp_prior).softmax(-1)
        return space.compute_directions(whitened, posterior)

    def refit_means(self, batches: Iterable[tuple[Summaries, Tensor, Tensor]]) -> None:
        """Estimate one split's means again from any number of clips, labels and speakers, in constant memory.

        The covariance stays that of the fit, which must have included each speaker.
        """
        sums, counts = torch.zeros_like(self.models[0]), torch.zeros_like(self.model_prior[0])
        for clips, labels, speakers in batches:
            valid_mask = (clips.moments.frames[:, 0] > 0).to(sums)
            directions = self.compute_aligned_directions(clips.model_input, labels)
            cell = labels, speakers if counts.shape[1] > 1 else torch.zeros_like(speakers)
            sums.index_put_(cell, directions * valid_mask[:, None, None], accumulate=True)
            counts.index_put_(cell, valid_mask, accumulate=True)
        means = sums.sum(1, keepdim=True) / counts.sum(1).clamp_min(1)[:, None, None, None]
        models = torch.lerp(means, sums / counts.clamp_min(1)[..., None, None], self.options["style"])
        prior = _make_uniform_prior(counts[None] > 0)
        self._store(word_means=means[None, :, 0], models=models[None], model_prior=prior)

    def _adapt(self, clips: Curves, training: Training) -> None:
        space = self._get_space(clips)
        relevance = self.options["relevance"]
        curves, log_duration = self._gather_curves(clips, training.members)
        words = training.members.valid_mask[..., None].to(curves)
        means = self.word_means[:, :, None]
        directions = self._align_directions(curves, em.gather_group_means(words, means), space)
        count = words.sum(2)  # (S, C, 1)
        fraction = count / (count + relevance)
        models = torch.lerp(means, em.compute_group_means(words, directions), fraction[..., None, None])
        # A speaking rate affects all words, so one shift of the durations also serves those with no clips.
        excess = (log_duration.sum(2) - count[..., 0] * self.log_duration).sum(1)
        shift = excess / (count.sum((1, 2)) + relevance)
        self._store(word_means=models[:, :, 0], models=models, model_prior=torch.zeros_like(count))
        self._store(log_duration=self.log_duration + shift[:, None])
