"""Each split's training clips, grouped by word. Every fit reads its clips through these indices."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.words.sequences import FeatureSequence, compute_clip_means


class Members(NamedTuple):
    """The clips of each split and word, padded to the largest word; valid members come first."""

    index: Tensor  # type: ignore[assignment]  # (S, C, n) int64, into the N clips
    valid_mask: Tensor  # (S, C, n) bool

    def gather(self, values: Tensor) -> Tensor:
        """Per-clip `values` (N, ...) as (S, C, n, ...), zero at the padding."""
        valid_mask = self.valid_mask.reshape(*self.valid_mask.shape, *[1] * (values.ndim - 1))
        return values[self.index].masked_fill(~valid_mask, 0)


class Training(NamedTuple):
    """The labels and the splits of a fit's N clips."""

    labels: Tensor  # (N,) int64
    train: Tensor  # (S, N) bool
    members: Members  # `train`, by word
    speakers: Tensor | None  # (N,) int64


def gather_members(labels: Tensor, train: Tensor, class_count: int) -> Members:
    """Group the clips that `train` (S, N) marks by their `labels`, (N,) or (S, N), keeping their order."""
    keys = torch.where(train, labels, class_count)  # unmarked clips sort last
    counts = keys.new_zeros(len(train), class_count + 1).scatter_add_(1, keys, torch.ones_like(keys))[:, :-1]
    rank = torch.arange(max(int(counts.max()), 1), device=train.device)
    valid_mask = rank < counts[..., None]
    positions = ((counts.cumsum(1) - counts)[..., None] + rank) * valid_mask
    index = keys.argsort(dim=1, stable=True).gather(1, positions.flatten(1))
    return Members(index.view_as(valid_mask), valid_mask)


class Moments(NamedTuple):
    """Weighted sums over each clip's frames."""

    means: Tensor  # (N, F)
    squares: Tensor  # (N, F) about those means
    frames: Tensor  # (N, 1) the sum of the weights


def compute_clip_moments(clips: FeatureSequence) -> Moments:
    means = compute_clip_means(clips)
    squares = ((clips.features - means[:, None]).square() * clips.weights[..., None]).sum(1)
    return Moments(means, squares, clips.weights.sum(1, keepdim=True))


def compute_standardisation(moments: Moments, members: Members) -> tuple[Tensor, Tensor]:
    """Mean and standard deviation of each feature over each split's training frames, each (S, F).

    A feature that is constant to within rounding gets the deviation 1.
    """
    means, squares, frames = (members.gather(x).flatten(1, 2) for x in moments)
    total = frames.sum(1).clamp_min(1e-12)
    centre = (means * frames).sum(1) / total
    variance = (squares + frames * (means - centre[:, None]).square()).sum(1) / total
    return centre, variance.where(variance > 1e-11 * centre.square() + 1e-30, 1).sqrt()


def make_inner_folds(
    training: Training, fold_count: int, by_speaker: bool = False
) -> tuple[Members, Members]:
    """Cross-validation inside each split: the members to fit and to validate, (S * folds, C, n).

    Each word's clips are assigned to the folds round-robin. With `by_speaker`, whole speakers are assigned
    instead in the splits that train on several.
    """
    labels, train, members, speakers = training
    rank = torch.arange(members.index.shape[2], device=train.device) * members.valid_mask
    fold_rank = torch.zeros_like(train, dtype=torch.int64)
    fold_rank.scatter_add_(1, members.index.flatten(1), rank.flatten(1))
    if by_speaker and speakers is not None:
        speaker_ids, speaker = speakers.unique(return_inverse=True)
        speaker = speaker.expand_as(train)
        has_speaker = (
            fold_rank.new_zeros(len(train), len(speaker_ids)).scatter_add_(1, speaker, train.long()) > 0
        )
        speaker_rank = has_speaker.cumsum(1).gather(1, speaker)
        fold_rank = torch.where(has_speaker.sum(1, keepdim=True) > 1, speaker_rank, fold_rank)
    validation_mask = (
        fold_rank[:, None] % fold_count == torch.arange(fold_count, device=train.device)[:, None]
    )
    class_count = members.index.shape[1]
    return (
        gather_members(labels, (train[:, None] & ~validation_mask).flatten(0, 1), class_count),
        gather_members(labels, (train[:, None] & validation_mask).flatten(0, 1), class_count),
    )


def count_correct(
    scores: Tensor, fit_members: Members, validation_members: Members, fold_count: int
) -> Tensor:
    """Count the validation clips of each split that each of V candidates classifies correctly, (S, V).

    `scores` are (S * folds, V, C * n, C), for the members of `make_inner_folds`.
    """
    predicted = scores.where(fit_members.valid_mask.any(-1)[:, None, None], -torch.inf).argmax(-1)
    word = torch.arange(scores.shape[-1], device=scores.device)[:, None]
    valid_mask = validation_members.valid_mask
    is_correct = (predicted.unflatten(-1, valid_mask.shape[1:]) == word) & valid_mask[:, None]
    return is_correct.sum((2, 3)).unflatten(0, (-1, fold_count)).sum(1)
