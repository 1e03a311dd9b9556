"""Whole-word hidden Markov models: Wang's baseline (2008, section IV A) and Luettin's classifier (1996)."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from lipspline.checks import check_count, check_positive
from lipspline.errors import InputError
from lipspline.words.classifier import Summaries, WordClassifier, gather_for_splits
from lipspline.words.papers.markov import (
    HmmObservations,
    MarkovModels,
    adapt_means,
    compute_path_scores,
    run_baum_welch,
)
from lipspline.words.sequences import FeatureSequence, close_gaps
from lipspline.words.training import (
    Members,
    Training,
    compute_clip_moments,
    compute_standardisation,
    count_correct,
    make_inner_folds,
)

_FOLD_COUNT = 2  # for `best_features`
_ADAPTATION_ITERATIONS = 5


class HMMClassifier(WordClassifier):
    """A left-to-right model for each word, trained by Baum-Welch and scored by Viterbi.

    It counts frames and not seconds, so `times` are not used. `fit` is not differentiable; scores are.

    Args:
        states, mixtures: of each model. With lists, every pairing is fitted in one batch: `size_scores` gives
            the scores of each, and `forward` their mean.
        deltas: whether to add each feature's change from the frame before.
        best_features: the number of features to keep (with their deltas): the most accurate alone, by
            cross-validation over each split's training speakers, or over its clips if it has one speaker.
        rounds: iterations of Baum-Welch.
        variance_floor: as a fraction of a feature's variance over the training frames.
        relevance: how many of a new speaker's frames each fitted mean counts for in `adapt`.
    """

    trainable = ("mean", "log_variance", "mixture_logits", "move_logits")

    centre: Tensor  # (S, features and then deltas)
    scale: Tensor
    columns: Tensor  # (S, D) those in use
    mean: Tensor  # this and the rest are the fields of `MarkovModels`, with (S, C, K) in place of (P, K)
    log_variance: Tensor
    mixture_logits: Tensor
    move_logits: Tensor
    states: Tensor

    def __init__(
        self,
        states: int | Sequence[int] = 6,
        mixtures: int | Sequence[int] = 2,
        deltas: bool = True,
        best_features: int | None = None,
        rounds: int = 20,
        variance_floor: float = 0.1,
        relevance: float = 3.0,
    ) -> None:
        sizes = list(product(_parse_counts("states", states), _parse_counts("mixtures", mixtures)))
        check_count("rounds", rounds, 0, torch.inf)
        check_positive("variance_floor", variance_floor)
        check_positive("relevance", relevance)
        if best_features is not None:
            check_count("best_features", best_features)
        states, mixtures = (x if isinstance(x, int) else list(x) for x in (states, mixtures))
        super().__init__(states=states, mixtures=mixtures, deltas=deltas, best_features=best_features)
        self.options.update(rounds=rounds, variance_floor=variance_floor, relevance=relevance)
        self.sizes = sizes  # the K pairs (states, mixtures)

    def size_scores(self, *arguments: Any, **options: Any) -> Tensor:
        """As `forward`, but the scores of each of `sizes`: (B, C, K) or (S, B, C, K)."""
        return self._apply_scorer(self._score_sizes, *arguments, **options)

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        copies = 4 * clips + (20 if self.options["best_features"] else 6) * train_clips
        scores = classes * (clips * len(self.sizes) + 2 * train_clips * features)
        return 4 * (copies * frames * features * (1 + self.options["deltas"]) + 2 * scores)

    @torch.no_grad()
    def _fit(self, summaries: Summaries, training: Training) -> None:
        split_count, class_count, _ = training.members.index.shape
        feature_count = summaries.moments.means.shape[1]
        clips = summaries.model_input
        centre, scale = compute_standardisation(compute_clip_moments(clips), training.members)
        self._store(centre=centre, scale=scale)
        columns = torch.arange(feature_count, device=centre.device).repeat(split_count, 1)
        if (selected_count := self.options["best_features"]) and selected_count < feature_count:
            correct_counts = self._count_correct_per_feature(clips, training)
            columns = correct_counts.argsort(dim=1, descending=True, stable=True)[:, :selected_count]
        if self.options["deltas"]:
            columns = torch.cat([columns, columns + feature_count], 1)
        self._store(columns=columns)
        models = self._train(self._gather_frames(clips, training.members), self.sizes)
        for name, field in models._asdict().items():
            self._store(**{name: field.unflatten(0, (split_count, class_count))})

    def _score_sizes(self, clips: FeatureSequence, test: Tensor | None) -> Tensor:
        values, _, weights = clips
        values, weights = gather_for_splits(values, test), gather_for_splits(weights, test)
        frames = HmmObservations(self._standardise(values), weights.expand(len(self.centre), -1, -1))
        return compute_path_scores(self._get_models(1), frames).unflatten(-1, self.states.shape[1:])

    def _score(self, clips: FeatureSequence, test: Tensor | None) -> Tensor:
        return self._score_sizes(clips, test).mean(-1)

    def _adapt(self, clips: FeatureSequence, training: Training) -> None:
        frames = self._gather_frames(clips, training.members)
        mean = adapt_means(self._get_models(0), frames, self.options["relevance"], _ADAPTATION_ITERATIONS)
        self._store(mean=mean.view_as(self.mean))

    def _get_models(self, merged: int) -> MarkovModels:
        """The stored models, with dimension `merged` of (S, C, K) and the one after it made one."""
        *fields, states = (getattr(self, name).flatten(merged, merged + 1) for name in MarkovModels._fields)
        promoted = [field.to(torch.promote_types(field.dtype, torch.float32)) for field in fields]
        return MarkovModels(*promoted, states)  # type: ignore[call-arg]

    def _train(self, frames: HmmObservations, sizes: list[tuple[int, int]]) -> MarkovModels:
        return run_baum_welch(frames, sizes, self.options["rounds"], self.options["variance_floor"])

    def _summarise(self, clips: FeatureSequence) -> FeatureSequence:
        features, times, weights = close_gaps(clips)
        if self.options["deltas"]:
            deltas = features.diff(dim=1, prepend=features[:, :1]) * (weights > 0)[..., None]
            features = torch.cat([features, deltas], -1)
        return FeatureSequence(features, times, weights)

    def _standardise(self, values: Tensor) -> Tensor:
        """The columns in use, (S, n, T, D), of `values` (S or 1, n, T, ·)."""
        values = (values - self.centre[:, None, None]) / self.scale[:, None, None]
        return values.gather(3, self.columns[:, None, None].expand(*values.shape[:3], -1))

    def _gather_frames(self, clips: FeatureSequence, members: Members) -> HmmObservations:
        """One set for each split and word."""
        weights = members.gather(clips.weights).flatten(0, 1)
        values = self._standardise(members.gather(clips.features).flatten(1, 2))
        return HmmObservations(values.view(*weights.shape, -1) * (weights > 0)[..., None], weights)

    def _count_correct_per_feature(self, clips: FeatureSequence, training: Training) -> Tensor:
        """Count the validation clips that each feature alone classifies correctly at `sizes[0]`, (S, F)."""
        fit_members, validation_members = make_inner_folds(training, _FOLD_COUNT, by_speaker=True)
        standardisation = compute_standardisation(compute_clip_moments(clips), fit_members)
        centre, scale = (x[:, None, None, None] for x in standardisation)
        fold_count, class_count, _ = fit_members.index.shape

        def split_by_feature(members: Members) -> HmmObservations:
            """(folds, F, C, n, T, ·): each feature, with its delta, is modelled separately."""
            weights = members.gather(clips.weights)
            values = (members.gather(clips.features) - centre) / scale * (weights > 0)[..., None]
            values = values.unflatten(-1, (1 + self.options["deltas"], -1)).movedim(-1, 1)
            return HmmObservations(values, weights[:, None].expand(values.shape[:-1]))

        frames = HmmObservations(*[x.flatten(0, 2) for x in split_by_feature(fit_members)])
        models = self._train(frames, self.sizes[:1])
        models = MarkovModels(*[x[:, 0].unflatten(0, (-1, class_count)) for x in models])
        frames = HmmObservations(
            *[x.flatten(2, 3).flatten(0, 1) for x in split_by_feature(validation_members)]
        )
        scores = compute_path_scores(models, frames)
        return count_correct(
            scores.unflatten(0, (fold_count, -1)), fit_members, validation_members, _FOLD_COUNT
        )


def _parse_counts(name: str, value: int | Sequence[int]) -> list[int]:
    counts = list(value) if isinstance(value, Sequence) else [value]
    if not counts:
        raise InputError(f"{name}: expected at least one value")
    for count in counts:
        check_count(name, count)
    return counts
