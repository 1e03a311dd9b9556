from functools import partial

import pytest
import torch
from scipy import stats

from lipspline.experiments.scoring import (
    adjust_p_values,
    compare_paired,
    score_over_clips,
    score_over_speakers,
)


@pytest.mark.parametrize("correct_count", [0, 31, 40])
@pytest.mark.parametrize("split_count", [1, 100])
def test_interval_over_clips_is_wilsons_for_the_distinct_clips(correct_count, split_count):
    is_correct = (torch.arange(40) < correct_count).expand(split_count, -1)
    expected = stats.binomtest(correct_count, 40).proportion_ci(method="wilson")
    assert score_over_clips(is_correct, torch.ones_like(is_correct))[1:] == pytest.approx(expected, abs=1e-9)


def test_interval_over_speakers_is_students():
    accuracies = torch.tensor([0.3, 0.5, 0.6, 0.8, 0.55], dtype=torch.float64)
    is_correct = (torch.arange(100) < (100 * accuracies[:, None]).round()).view(1, -1)
    score = score_over_speakers(is_correct, torch.ones_like(is_correct), torch.arange(500) // 100)
    assert score[1:] == pytest.approx(stats.ttest_1samp(accuracies, 0).confidence_interval())


@pytest.mark.parametrize("by_speaker", [False, True])
def test_paired_test_of_one_split_is_students(by_speaker):
    differences = torch.randint(-1, 2, (1, 60))
    samples = differences.double().view(6, 10).mean(1) if by_speaker else differences[0].double()
    expected = stats.ttest_1samp(samples, 0)
    speaker_ids = torch.arange(60) // 10 if by_speaker else None
    actual = compare_paired(differences, torch.ones(1, 60, dtype=torch.bool), speaker_ids)
    assert actual == pytest.approx((float(samples.mean()), *expected.confidence_interval(), expected.pvalue))


def test_identical_methods_have_p_value_one():
    assert compare_paired(torch.zeros(5, 20), torch.rand(5, 20) < 0.5) == (0, 0, 0, 1)


def test_holm_correction():
    assert adjust_p_values([0.04, 0.01, 0.03, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.6])
    assert adjust_p_values([]) == []


def simulate_rejection_rate(draw_train_masks, by_word=False, noise_ratio=1.0, corpus_count=400):
    """Two nearest-mean classifiers read independent views of the clips. Masks are (splits, words, takes)."""
    rejection_count = 0
    for _ in range(corpus_count):
        train = draw_train_masks()
        _, word_count, take_count = train.shape
        labels = torch.arange(word_count).repeat_interleave(take_count)
        noise = torch.randn(2, len(labels), word_count) * (0.5 * torch.randn(2, len(labels), 1)).exp()
        points = 2.5 * torch.eye(word_count)[labels] + noise * torch.tensor([1, noise_ratio]).view(2, 1, 1)
        means = torch.einsum(
            "swt,mwtd->mswd", train / train[0, 0].sum(), points.unflatten(1, train.shape[1:])
        )
        is_correct, is_tested = torch.cdist(points[:, None], means).argmin(-1) == labels, ~train.flatten(1)
        differences = (is_correct[0].int() - is_correct[1].int()) * is_tested
        rejection_count += compare_paired(differences, is_tested, labels if by_word else None).p_value < 0.05
    return rejection_count / corpus_count


def draw_random_splits(train_per_word):
    return torch.rand(30, 5, 20).argsort(-1) < train_per_word


@pytest.mark.parametrize("train_per_word", [1, 5, 10])
def test_false_positive_rate_on_random_splits_is_about_five_percent(train_per_word):
    assert 0.015 <= simulate_rejection_rate(partial(draw_random_splits, train_per_word)) <= 0.085


def test_false_positive_rate_on_folds_is_about_five_percent():
    train = ~torch.eye(3, dtype=torch.bool)[:, None].expand(3, 20, 3)
    assert 0.015 <= simulate_rejection_rate(lambda: train, by_word=True) <= 0.085


def test_unequal_methods_are_called_different():
    assert simulate_rejection_rate(partial(draw_random_splits, 5), noise_ratio=1.6, corpus_count=100) > 0.7
