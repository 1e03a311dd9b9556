"""Wang's adaptive multi-model classifier (2008, section III C): a spline model for each speaking style."""

from typing import Any

import torch
from torch import Tensor

from lipspline.checks import check_count
from lipspline.words.classifier import LOG_ZERO, Summaries
from lipspline.words.papers.spline import CurveSums, SplineClassifier
from lipspline.words.statistics import solve_least_squares
from lipspline.words.training import Members, Training, gather_members

SMOOTHING = 0.01  # just enough to define the least-squares coefficients of very short clips
MIN_GROUP_SIZE = 3  # clips
LLOYD_ITERATIONS = 10


class MultiSplineClassifier(SplineClassifier):
    """Groups each word's clips by their spline coefficients, fits a model a group, and takes the best score.

    Takes the options of `SplineClassifier`, and `max_groups` a word. The second dimension of `model` runs
    over all the groups of a split, G; `group_word` (S, G) gives their words, and -1 for padding.
    `feature_scores` are those of each word's best model. `adapt` moves all the models of a word.
    """

    group_word: Tensor

    def __init__(self, order: int = 4, knots: int = 3, max_groups: int = 8, **options: Any) -> None:
        check_count("max_groups", max_groups)
        super().__init__(order, knots, **options)
        self.options["max_groups"] = max_groups

    def estimate_split_bytes(
        self, clips: int, frames: int, features: int, classes: int, train_clips: int
    ) -> int:
        groups = min(self.options["max_groups"], train_clips // (3 * classes) + 1)
        models = super().estimate_split_bytes(clips, frames, features, classes * groups, train_clips * groups)
        return models + 16 * train_clips**2 // classes

    def _fit(self, clips: Summaries, training: Training) -> None:
        members = training.members
        split_count, class_count, _ = members.index.shape
        self._fit_scaling(clips.moments, members)
        statistics, means = clips.model_input
        coefficients = members.gather(solve_least_squares(statistics, SMOOTHING) + means[..., None])
        points = (coefficients - self.centre[:, None, None, :, None]) / self.scale[:, None, None, :, None]
        points, valid_mask = points.flatten(3).flatten(0, 1), members.valid_mask.flatten(0, 1)
        groups = find_groups(points, valid_mask, self.options["max_groups"]).view_as(members.index)

        # Number each split's groups consecutively across its words, and use those IDs as labels.
        counts = ((groups + 1) * members.valid_mask).amax(-1)  # (S, C)
        ends = counts.cumsum(1)
        group_ids = (groups + (ends - counts)[..., None]).flatten(1)
        group_count = int(ends.max())
        group_members = gather_members(group_ids, members.valid_mask.flatten(1), group_count)
        index = members.index.flatten(1).gather(1, group_members.index.flatten(1))
        all_ids = torch.arange(group_count, device=ends.device).repeat(split_count, 1)
        words = torch.searchsorted(ends, all_ids, right=True)
        self._store(group_word=words.where(words < class_count, -1))
        self._fit_models(
            clips.model_input, Members(index.view_as(group_members.index), group_members.valid_mask)
        )

    def _score_features(self, sums: CurveSums, test: Tensor | None) -> Tensor:
        scores = super()._score_features(sums, test)  # (S, B, G, F)
        totals = (scores.detach() * self.importance).sum(-1)
        groups = totals.shape[-1]
        word = self.group_word[:, None].expand_as(totals) + 1  # the padding goes to column 0
        columns = (*totals.shape[:2], self.has_word.shape[-1] + 1)
        best = totals.new_full(columns, LOG_ZERO).scatter_reduce(2, word, totals, "amax")
        candidates = torch.arange(groups, device=word.device) * (totals == best.gather(2, word))
        winner = word.new_zeros(columns).scatter_reduce(2, word, candidates, "amax")[..., 1:]
        return scores.gather(2, winner[..., None].expand(-1, -1, -1, scores.shape[-1]))

    def _adapt(self, sums: CurveSums, training: Training) -> None:
        word = self.group_word.clamp_min(0)[..., None]
        members = Members(*[field.take_along_dim(word, 1) for field in training.members])
        super()._adapt(sums, training._replace(members=members))


@torch.no_grad()
def find_groups(points: Tensor, valid_mask: Tensor, max_groups: int) -> Tensor:
    """Group P sets of `points` (P, n, D) by deterministic k-means; return indices (P, n) from 0.

    Groups are added while Dunn's index rises and none has under `MIN_GROUP_SIZE` points. The index of a
    single group counts as 0.
    """
    groups = torch.zeros_like(valid_mask, dtype=torch.int64)
    best_index = points.new_zeros(len(points))
    active = torch.arange(len(points), device=points.device)
    points = points - points[:, :1]  # distances come from inner products, which are accurate near the origin
    distances = torch.cdist(points, points, compute_mode="use_mm_for_euclid_dist")
    for count in range(2, max_groups + 1):
        members = valid_mask[active]
        trial = _add_group(points[active], members, groups[active], count)
        index = compute_dunn_index(distances[active], members, trial)
        smallest = _make_membership(trial, members, count).sum(-1).amin(-1)
        improved = ((index > best_index[active]) & (smallest >= MIN_GROUP_SIZE)).nonzero()[:, 0]
        active = active[improved]
        if len(active) == 0:
            break
        groups[active], best_index[active] = trial[improved], index[improved]
    return groups


def compute_dunn_index(distances: Tensor, valid_mask: Tensor, groups: Tensor) -> Tensor:
    """The minimum of the `distances` (P, n, n) between groups over the maximum within one, (P,)."""
    pair = valid_mask[:, :, None] & valid_mask[:, None]
    same_group = groups[:, :, None] == groups[:, None]
    gap = distances.where(pair & ~same_group, torch.inf).amin((1, 2))
    return gap / distances.where(pair & same_group, 0).amax((1, 2)).clamp_min(1e-12)


def _make_membership(groups: Tensor, valid_mask: Tensor, count: int) -> Tensor:
    """(P, count, n), of the type of `valid_mask`."""
    membership = valid_mask.new_zeros(len(groups), count, groups.shape[1])
    return membership.scatter_(1, groups[:, None], valid_mask[:, None])


def _compute_centres(points: Tensor, membership: Tensor) -> Tensor:
    return membership @ points / membership.sum(-1, keepdim=True).clamp_min(1)


def _add_group(points: Tensor, valid_mask: Tensor, groups: Tensor, count: int) -> Tensor:
    """k-means with `count` groups, initialised by splitting the widest group along its principal axis."""
    weights = valid_mask.to(points)
    membership = _make_membership(groups, weights, count - 1)
    offsets = points - _compute_centres(points, membership).take_along_dim(groups[..., None], 1)
    spread = offsets.square().sum(-1)
    scatter, widest = (membership * spread[:, None]).sum(-1).max(1, keepdim=True)
    split_mask = valid_mask & (groups == widest)
    # With a total scatter of 1, the power iteration neither overflows nor vanishes.
    offsets = offsets * (split_mask * scatter.clamp_min(1e-12).rsqrt())[..., None]
    axis = offsets.take_along_dim((spread * split_mask).argmax(1)[:, None, None], 1)  # (P, 1, D)
    for _ in range(LLOYD_ITERATIONS):
        axis = axis @ offsets.mT @ offsets
    groups = groups.masked_fill((axis @ offsets.mT)[:, 0] > 0, count - 1)
    for _ in range(LLOYD_ITERATIONS):
        centres = _compute_centres(points, _make_membership(groups, weights, count))
        groups = torch.baddbmm(centres.square().sum(-1)[:, None], points, centres.mT, alpha=-2).argmin(-1)
    return groups
