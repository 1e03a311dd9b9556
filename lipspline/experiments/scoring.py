"""Accuracy with its confidence intervals, paired tests between methods, and calibration error."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from scipy.special import ndtri, stdtr, stdtrit
from torch import Tensor

UPPER_QUANTILE = 0.975  # of a two-sided 95% interval
CALIBRATION_BIN_COUNT = 15


class Score(NamedTuple):
    """An accuracy and its 95% interval, from 0 to 1."""

    accuracy: float
    low: float
    high: float


class Difference(NamedTuple):
    """A method's accuracy minus the baseline's, with its 95% interval and two-sided p-value."""

    mean: float
    low: float
    high: float
    p_value: float


def sum_by_group(groups: Tensor, values: Tensor) -> Tensor:
    """Sum `values` `(..., M)` by their `groups` `(M,)` to `(..., G)` in float64."""
    sums = torch.zeros(*values.shape[:-1], int(groups.max()) + 1, dtype=torch.float64)
    return sums.index_add_(-1, groups, values.double())


def score_over_clips(is_correct: Tensor, is_tested: Tensor) -> Score:
    """Compute the accuracy of S splits of N clips from two masks `(S, N)`, with Wilson's interval.

    Splits reuse the same clips, so the sample size is the number of distinct test clips.
    """
    accuracy = int(is_correct.sum()) / int(is_tested.sum())
    weight = float(ndtri(UPPER_QUANTILE)) ** 2 / int(is_tested.any(0).sum())
    centre = (accuracy + weight / 2) / (1 + weight)
    radius = math.sqrt(weight * (accuracy * (1 - accuracy) + weight / 4)) / (1 + weight)
    return Score(accuracy, max(0.0, min(centre - radius, accuracy)), min(1.0, max(centre + radius, accuracy)))


def score_over_speakers(is_correct: Tensor, is_tested: Tensor, speaker_ids: Tensor) -> Score:
    """Widen the interval of `score_over_clips` to Student's interval over two or more speakers."""
    accuracy, low, high = score_over_clips(is_correct, is_tested)
    variance, degrees = _estimate_cluster_variance(is_correct.double(), is_tested, speaker_ids)
    radius = float(stdtrit(degrees, UPPER_QUANTILE)) * math.sqrt(variance)
    return Score(accuracy, max(0.0, min(low, accuracy - radius)), min(1.0, max(high, accuracy + radius)))


def compare_paired(differences: Tensor, is_tested: Tensor, cluster_ids: Tensor | None = None) -> Difference:
    """Test whether two methods have the same expected accuracy, from their results on the same splits.

    Splits overlap, so the variance is estimated from what is independent: the clips, as test clips and as
    training clips. With `cluster_ids` `(N,)`, such as speakers, it is estimated from those clusters instead.

    Args:
        differences: `(S, N)` 1 where only the method is correct, -1 where only the baseline is, else 0.
        is_tested: `(S, N)` bool. Without `cluster_ids`, each split trains on its other clips.
    """
    differences = differences.double()
    mean = float(differences.sum() / is_tested.sum())
    clusters = torch.arange(is_tested.shape[1]) if cluster_ids is None else cluster_ids
    variance, degrees = _estimate_cluster_variance(differences, is_tested, clusters)
    if cluster_ids is None and (training_variance := _estimate_training_variance(differences, is_tested)):
        squared_error = variance**2 / degrees + training_variance**2 / (len(differences) - 1)
        variance += training_variance
        degrees = variance**2 / squared_error  # Welch-Satterthwaite
    if variance == 0:
        return Difference(mean, mean, mean, float(mean == 0))
    radius = float(stdtrit(degrees, UPPER_QUANTILE)) * math.sqrt(variance)
    p_value = 2 * float(stdtr(degrees, -abs(mean) / math.sqrt(variance)))
    return Difference(mean, max(-1.0, mean - radius), min(1.0, mean + radius), p_value)


def _estimate_cluster_variance(values: Tensor, is_tested: Tensor, clusters: Tensor) -> tuple[float, float]:
    """Estimate the variance of the mean of the tested `values` `(S, N)`, and its degrees of freedom."""
    totals, test_counts = sum_by_group(clusters, torch.stack([values.sum(0), is_tested.sum(0)]))
    influences = (totals - totals.sum() * test_counts / test_counts.sum()) / test_counts.sum()
    degrees = max(1, int((test_counts > 0).sum()) - 1)
    return float(influences.square().sum()) * (degrees + 1) / degrees, degrees


def _estimate_training_variance(values: Tensor, is_tested: Tensor) -> float:
    """Estimate what the training clips add to the variance of the mean of `values` `(S, N)`."""
    if len(values) < 2:
        return 0.0
    clip_counts, split_counts = is_tested.sum(0), is_tested.sum(1).clamp_min(1)
    residuals = (values - values.sum(0) / clip_counts.clamp_min(1)) * is_tested
    split_effects = residuals.sum(1) / split_counts
    sampling_noise = (residuals.square().sum(1) / split_counts.square()).mean()
    split_variance = (split_effects.var() - sampling_noise).clamp_min(0)

    # A clip that is often misread also tends to harm the models that train on it.
    clip_effects = (values.sum(0) - clip_counts * values.sum() / is_tested.sum()) / is_tested.sum()
    covariance = torch.stack([(~is_tested).double() @ clip_effects, split_effects]).cov()[0, 1].clamp_min(0)

    overlap = (~is_tested).sum() / is_tested.sum()  # Nadeau and Bengio's ratio of set sizes, inverted
    return float(split_variance * (1 / len(values) + overlap) + 2 * covariance * (1 + overlap))


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Apply Holm's correction for multiple comparisons."""
    ascending, order = torch.tensor(p_values, dtype=torch.float64).sort()
    adjusted = (ascending * torch.arange(len(order), 0, -1)).cummax(0).values.clamp_max(1)
    return adjusted[order.argsort()].tolist()


def compute_calibration_error(probability: Tensor, is_correct: Tensor) -> float:
    """Compute the expected calibration error of answers with `probability` `(M,)`, in bins of equal width."""
    if len(probability) == 0:
        return 0.0
    bins = (probability * CALIBRATION_BIN_COUNT).long().clamp_max(CALIBRATION_BIN_COUNT - 1)
    return float(sum_by_group(bins, probability.double() - is_correct.double()).abs().sum() / len(bins))
