import pytest
import torch

from lipspline import WarpedSplineClassifier
from lipspline.words.basis import bspline_basis
from lipspline.words.default.space import Space
from lipspline.words.default.warps import CURVE_SIZE, ORDER, find_spoken_span, fit_curves, make_warp_matrices
from lipspline.words.default.whitening import fit_between_words_filter, fit_whitening
from lipspline.words.sequences import make_sequences

WORDS, FEATURES = 6, 8


def make_clips(labels, frames=30, rate=25, max_shift=0.0, noise=0.3, words=None):
    """Clips of random smooth words, which start and end up to `max_shift` early or late."""
    if words is None:
        words = torch.randn(WORDS, 14, FEATURES, generator=torch.Generator().manual_seed(1))
    clock = (torch.arange(frames) + 0.5) / frames
    start, end = max_shift * (2 * torch.rand(2, len(labels), 1) - 1)
    curves = bspline_basis(clock + start * (1 - clock) + end * clock, 4, 10) @ words[labels]
    return curves + noise * torch.randn_like(curves), (torch.arange(frames) / rate).expand(len(labels), -1)


def compute_accuracy(model, clips, labels, **options):
    return (model(clips, **options).argmax(1) == labels).float().mean()


def test_cosines_equal_those_of_explicitly_warped_curves():
    warps, curves = torch.randn(2, 5, 6, CURVE_SIZE), torch.randn(2, 3, CURVE_SIZE, 4)
    space, models = Space(warps, torch.eye(4), torch.randn(2, 6, 4)), torch.randn(2, 3, 6, 4)
    points = torch.einsum("swkj,sbjf->sbwkf", warps, curves) - space.centre[:, None, None]
    clips = space.whiten(curves)
    torch.testing.assert_close(clips.radii, points.flatten(3).norm(dim=3))
    pairs = torch.cosine_similarity(points.flatten(3)[:, :, None], models.flatten(2)[:, None, :, None], dim=4)
    torch.testing.assert_close(space.compute_cosines(clips, models), pairs)
    paired = torch.cosine_similarity(points.flatten(3), models.flatten(2)[:, :, None], dim=3)
    torch.testing.assert_close(space.compute_paired_cosines(clips, models), paired)


def test_a_warp_matrix_resamples_the_curve():
    warps, prior = make_warp_matrices(14, 3)
    times = torch.linspace(0.2, 0.8, 20, dtype=torch.float64)
    dense = torch.linspace(0, 1, 200, dtype=torch.float64)
    curve = torch.linalg.lstsq(
        bspline_basis(dense, ORDER, CURVE_SIZE - ORDER), dense[:, None].square()
    ).solution
    later = bspline_basis(times, ORDER, 10) @ warps[25] @ curve  # start and end 0.1 later, no bend
    torch.testing.assert_close(later[:, 0], (times + 0.1).square(), atol=5e-3, rtol=0)
    assert prior.argmax() == 13
    assert prior.exp().sum() == pytest.approx(1)


def test_whitening_inverts_a_kronecker_covariance():
    time, feature = (torch.randn(size, size).tril() + 3 * torch.eye(size) for size in (4, 5))
    residuals = time @ torch.randn(1, 20000, 4, 5) @ feature
    left, right = fit_whitening(residuals, torch.zeros(1), torch.zeros(1))
    covariance = (left @ residuals @ right).flatten(2)[0].T.cov()
    torch.testing.assert_close(covariance / covariance.diag().mean(), torch.eye(20), atol=0.06, rtol=0)


def test_filter_gain_follows_between_word_variance():
    means = torch.randn(1, 6, 4, 5) * torch.arange(5.0)
    between, directions = torch.linalg.eigh(means[0].flatten(0, 1).T @ means[0].flatten(0, 1))
    between = between / between.mean()
    gains = (
        (directions.T @ fit_between_words_filter(means.flatten(1, 2), torch.tensor([2.0]))[0]).square().sum(1)
    )
    torch.testing.assert_close(gains, between / (between + 2) + 0.01, atol=1e-4, rtol=0)


def test_warps_reduce_errors_on_misaligned_clips():
    train, test = torch.arange(WORDS).repeat(4), torch.arange(WORDS).repeat(60)
    clips, others = (make_clips(labels, max_shift=0.13, noise=1.0)[0] for labels in (train, test))
    warped, rigid = (WarpedSplineClassifier(warp_levels=n).fit(clips, train) for n in (3, 1))
    assert 1 - compute_accuracy(warped, others, test) < (1 - compute_accuracy(rigid, others, test)) / 2


def test_duration_separates_words_of_one_shape():
    labels = torch.tensor([0, 1] * 4)
    clips, times = make_clips(torch.zeros_like(labels))
    times = times * (1 + 0.6 * labels[:, None])
    model = WarpedSplineClassifier().fit(clips[:4], labels[:4], times=times[:4])
    assert compute_accuracy(model, clips[4:], labels[4:], times=times[4:]) == 1


def test_each_speaker_gets_a_model_of_each_word():
    """One speaker says each word as the opposite of the other, so their mean says nothing."""
    said, speakers = torch.tensor([0, 1, 2, 3] * 12), torch.tensor([0, 0, 1, 1] * 12)
    one, other = torch.randn(2, 14, FEATURES)
    words = torch.stack([one, other, -one, -other])
    clips, labels = make_clips(said, words=words)[0], said % 2
    several = WarpedSplineClassifier(warp_levels=1).fit(clips[:16], labels[:16], speakers=speakers[:16])
    single = WarpedSplineClassifier(style=0, warp_levels=1).fit(
        clips[:16], labels[:16], speakers=speakers[:16]
    )
    assert compute_accuracy(several, clips[16:], labels[16:]) == 1
    assert compute_accuracy(single, clips[16:], labels[16:]) < 0.8


def test_one_clip_a_word_is_enough():
    labels = torch.arange(WORDS)
    model = WarpedSplineClassifier().fit(make_clips(labels)[0], labels)
    assert compute_accuracy(model, make_clips(labels.repeat(10), max_shift=0.05)[0], labels.repeat(10)) > 0.95


def test_scores_agree_between_frame_rates():
    labels = torch.arange(WORDS)
    model = WarpedSplineClassifier().fit(make_clips(labels.repeat(3))[0], labels.repeat(3))
    (slow, slow_times), (fast, fast_times) = (make_clips(labels, n, n / 1.2, noise=0) for n in (30, 72))
    torch.testing.assert_close(
        model(slow, times=slow_times), model(fast, times=fast_times), atol=0.05 * 35, rtol=0
    )


def test_features_may_have_any_unit_and_origin():
    labels = torch.arange(WORDS).repeat(3)
    clips, scale = make_clips(labels)[0].double(), torch.logspace(-3, 3, FEATURES)
    plain, scaled = (WarpedSplineClassifier().fit(x, labels)(x) for x in (clips, (clips + 7) * scale))
    torch.testing.assert_close(plain, scaled, atol=1e-3, rtol=0)


def test_long_silence_is_trimmed_to_the_margin():
    word = make_clips(torch.arange(WORDS), noise=0)[0]
    clips = torch.cat([word[:, :1].expand(-1, 50, -1), word, word[:, -1:].expand(-1, 25, -1)], 1)
    start, end = find_spoken_span(make_sequences(clips + 0.05 * torch.randn_like(clips)), margin=0.25)
    assert (start - (2 - 0.25)).abs().max() < 0.15
    assert (end - (3.2 + 0.25)).abs().max() < 0.15


def test_frames_of_zero_weight_do_not_affect_the_curve():
    clips, weights = make_clips(torch.arange(WORDS))[0], torch.ones(WORDS, 30)
    weights[:, 10:13] = 0
    corrupted = clips.index_fill(1, torch.arange(10, 13), 1e3)
    clean, dirty = (fit_curves(make_sequences(x, weights=weights), 0.25) for x in (clips, corrupted))
    torch.testing.assert_close(clean, dirty)


def test_adapting_moves_the_words_to_a_new_speaker():
    labels, (words, accent) = torch.arange(WORDS), torch.randn(2, WORDS, 14, FEATURES)
    model = WarpedSplineClassifier().fit(make_clips(labels.repeat(4), words=words)[0], labels.repeat(4))
    test = labels.repeat(20)
    clips = make_clips(test, words=0.2 * words + accent)[0]
    before = compute_accuracy(model, clips, test)
    model.adapt(make_clips(labels, words=0.2 * words + accent)[0], labels)
    assert before < 0.9 < compute_accuracy(model, clips, test)


def test_encoder_columns_do_not_weaken_the_regularisation(monkeypatch):
    labels = torch.arange(WORDS).repeat(4)
    noisy, clear = make_clips(labels, noise=10)[0], make_clips(labels, noise=0.01)[0]
    shrinkages = []

    def record_shrinkage(residuals, time_shrinkage, feature_shrinkage):
        shrinkages.append(float(feature_shrinkage))
        return fit_whitening(residuals, time_shrinkage, feature_shrinkage)

    monkeypatch.setattr("lipspline.words.default.em.fit_whitening", record_shrinkage)
    combined = torch.cat([noisy, clear], -1)
    for features, encoder_count in ((noisy, 0), (combined, FEATURES), (combined, 0)):
        WarpedSplineClassifier(rounds=0, encoder_features=encoder_count).fit(features, labels)
    assert shrinkages[0] == shrinkages[1] > shrinkages[2]
