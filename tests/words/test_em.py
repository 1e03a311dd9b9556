from itertools import product

import pytest
import torch
from torch.distributions import MultivariateNormal
from torch.testing import assert_close

from lipspline.words import chunks
from lipspline.words.basis import bspline_basis
from lipspline.words.papers.em import (
    Regularisers,
    SplineModel,
    adapt_means,
    compute_log_likelihoods,
    fit_splines,
)
from lipspline.words.sequences import make_sequences
from lipspline.words.statistics import Statistics, compute_curve_statistics

UNREGULARISED = Regularisers(prior=0, noise_floor=0)


def make_random_model(classes, features, size):
    root = torch.randn(1, classes, features, size, size).double() / size**0.5
    covariance = root @ root.mT + 0.3 * torch.eye(size)
    noise = 0.05 + 0.1 * torch.rand(1, features).double()
    return SplineModel(torch.randn(1, classes, features, size).double(), covariance, noise)


def sample_clips(model, count, min_length=1, max_length=12):
    """`count` clips of each class in turn, with cubic splines at random times."""
    _, classes, _, size = model.mean.shape
    times = torch.rand(classes * count, max_length).double()
    coefficients = MultivariateNormal(model.mean[0], model.covariance[0]).sample((count,))
    curves = bspline_basis(times, 4, size - 4) @ coefficients.transpose(0, 1).flatten(0, 1).mT
    lengths = torch.randint(min_length, max_length + 1, (len(times),))
    return make_sequences(curves + model.noise.sqrt() * torch.randn_like(curves), lengths, times)


def compute_statistics(clips, size):
    statistics, means = compute_curve_statistics(clips, 4, size - 4)
    return statistics.shift_and_scale(means, torch.ones_like(means))


def group_by_class(statistics, classes):
    return Statistics(*[x.unflatten(0, (1, classes, -1)) for x in statistics])


def score_curves(model, statistics):
    return compute_log_likelihoods(model, Statistics(*[x[None] for x in statistics]))


def make_dense_gaussian(model, clips, clip, word, feature):
    """One curve's values, basis and Gaussian."""
    valid_mask = clips.weights[clip] > 0
    basis = bspline_basis(clips.times[clip, valid_mask], 4, model.mean.shape[-1] - 4)
    covariance = basis @ model.covariance[0, word, feature] @ basis.T
    covariance = covariance + model.noise[0, feature] * torch.eye(len(basis)).double()
    return (
        clips.features[clip, valid_mask, feature],
        basis,
        MultivariateNormal(basis @ model.mean[0, word, feature], covariance),
    )


@pytest.mark.parametrize("size", [4, 9])
def test_likelihood_matches_dense_gaussian(size):
    model = make_random_model(2, 3, size)
    clips = sample_clips(model, 4)
    actual = score_curves(model, compute_statistics(clips, size))[0]
    for index in product(*map(range, actual.shape)):
        values, _, gaussian = make_dense_gaussian(model, clips, *index)
        assert_close(actual[index], gaussian.log_prob(values))


@pytest.mark.parametrize("regularisers", [UNREGULARISED, Regularisers(), Regularisers(0.01, noise_floor=0.5)])
@pytest.mark.parametrize(("size", "count"), [(5, 12), (9, 5), (5, 1)])
def test_objective_increases_in_every_iteration(regularisers, size, count):
    statistics = compute_statistics(sample_clips(make_random_model(3, 2, size), count), size)
    objectives = []
    for iteration_count in range(15):
        model = fit_splines(group_by_class(statistics, 3), iteration_count, regularisers)
        class_scores = (
            score_curves(model, statistics)[0].unflatten(0, (3, count)).diagonal(dim1=0, dim2=2)
        )  # (n, F, C)
        traces = model.covariance.inverse().diagonal(dim1=-2, dim2=-1).sum((0, 1, 3))
        objectives.append(class_scores.sum((0, 2)) - regularisers.prior / 2 * traces)
    assert (torch.stack(objectives).diff(dim=0) > 0).all()


def test_recovers_generating_parameters():
    model = make_random_model(2, 2, 5)
    actual = fit_splines(group_by_class(compute_statistics(sample_clips(model, 3000, 20, 30), 5), 2), 40)
    assert_close(actual.mean, model.mean, atol=0.1, rtol=0)
    assert_close(actual.covariance, model.covariance, atol=0.15, rtol=0.1)
    assert_close(actual.noise, model.noise, atol=0, rtol=0.02)


def test_converges_to_a_stationary_point_of_the_dense_likelihood():
    clips = sample_clips(make_random_model(1, 1, 5), 30, 30, 40)
    model = fit_splines(group_by_class(compute_statistics(clips, 5), 1), 200, UNREGULARISED)
    model = SplineModel(*[field.clone().requires_grad_() for field in model])
    curves = [make_dense_gaussian(model, clips, clip, 0, 0) for clip in range(30)]
    log_likelihood = sum(gaussian.log_prob(values) for values, _, gaussian in curves)
    assert all(gradient.abs().max() < 1e-4 for gradient in torch.autograd.grad(log_likelihood, model))


def test_fit_is_invariant_to_padding_and_batching(monkeypatch):
    statistics = compute_statistics(sample_clips(make_random_model(2, 2, 5), 4), 5)
    curves = group_by_class(statistics, 2)
    expected = fit_splines(curves)
    expected_scores = score_curves(expected, statistics)
    monkeypatch.setattr(chunks, "MAX_CPU_FLOATS", 1)
    padded = [torch.cat([x, torch.zeros_like(x)], 2).expand(3, *[-1] * (x.ndim - 1)) for x in curves]
    assert_close([x[2:] for x in fit_splines(Statistics(*padded))], list(expected))
    assert_close(score_curves(expected, statistics), expected_scores)


def test_adapted_mean_is_the_dense_posterior_mode():
    model = make_random_model(1, 1, 5)
    clips = sample_clips(make_random_model(1, 1, 5), 3)
    precision = 2 * model.covariance[0, 0, 0].inverse()
    target = precision @ model.mean[0, 0, 0]
    for clip in range(3):
        values, basis, gaussian = make_dense_gaussian(model, clips, clip, 0, 0)
        precision = precision + basis.T @ gaussian.precision_matrix @ basis
        target = target + basis.T @ gaussian.precision_matrix @ values
    actual = adapt_means(model, group_by_class(compute_statistics(clips, 5), 1), relevance=2)
    assert_close(actual[0, 0, 0], torch.linalg.solve(precision, target))


def test_float32_keeps_a_small_covariance_beside_a_large_mean():
    model = make_random_model(2, 2, 5)
    model = SplineModel(10 * model.mean, 1e-3 * model.covariance, model.noise / 10)
    curves = group_by_class(compute_statistics(sample_clips(model, 500, 20, 30), 5), 2)
    exact, actual = fit_splines(curves), fit_splines(Statistics(*[x.float() for x in curves]))
    assert_close(actual.covariance, exact.covariance, atol=2e-5, rtol=1e-2, check_dtype=False)
    assert_close(actual.noise, exact.noise, atol=0, rtol=1e-2, check_dtype=False)


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_fit_is_invariant_to_thread_count(threads, monkeypatch):
    curves = group_by_class(compute_statistics(sample_clips(make_random_model(13, 2, 4), 3), 4), 13)
    expected = fit_splines(curves, 3)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert_close(fit_splines(curves, 3), expected)
