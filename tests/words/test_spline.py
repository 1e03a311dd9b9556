import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.testing import assert_close

from lipspline.errors import InputError
from lipspline.words.papers.multi_spline import MultiSplineClassifier, compute_dunn_index, find_groups
from lipspline.words.papers.spline import SplineClassifier


def test_gradient_through_em(make_corpus):
    features, labels, lengths = make_corpus(words=2, takes=2, frames=6, dtype=torch.float64)

    def episode(support):
        return SplineClassifier(rounds=4).fit(support, labels, lengths)(features, lengths)

    assert torch.autograd.gradcheck(episode, features.clone().requires_grad_(), fast_mode=True)


def test_an_encoder_learns_from_episodes(make_corpus):
    features, labels, lengths = make_corpus(takes=12, features=1)
    features = torch.cat([features, 2 * torch.randn(36, 1, 2) + torch.randn(36, 14, 2)], -1)
    encoder = torch.nn.Linear(3, 1)
    torch.nn.init.constant_(encoder.weight, 0.5)
    optimiser = torch.optim.Adam(encoder.parameters(), 0.05)
    for _ in range(20):
        encoded = encoder(features)
        head = SplineClassifier(rounds=3, endpoints=False).fit(encoded[:12], labels[:12], lengths[:12])
        optimiser.zero_grad()
        cross_entropy(head(encoded[12:], lengths[12:]), labels[12:]).backward()
        optimiser.step()
    assert encoder.weight[0, 0] > 2 * encoder.weight[0, 1:].abs().max()


def test_features_are_independent_and_weighted(make_corpus):
    features, labels, lengths = make_corpus(features=3)
    model = SplineClassifier(endpoints=False, feature_weights=[1, 0, 3]).fit(features, labels, lengths)
    feature_scores = model.feature_scores(features, lengths)
    assert_close(model(features, lengths), feature_scores[..., 0] + 3 * feature_scores[..., 2])
    subset = SplineClassifier(endpoints=False).fit(features[..., :2], labels, lengths)
    assert_close(subset(features[..., :2], lengths), feature_scores[..., :2].mean(-1), atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, float("nan")]])
def test_rejects_invalid_feature_weights(make_corpus, weights):
    with pytest.raises(InputError, match="feature_weights"):
        SplineClassifier(feature_weights=weights).fit(*make_corpus())


def test_frame_position_comes_from_its_timestamp(make_corpus):
    features, labels, lengths = make_corpus()
    model = SplineClassifier(endpoints=False).fit(features, labels, lengths)
    frame_indices = torch.tensor([0, 1, 2, 6, 8])
    weights = torch.zeros(24, 14).index_fill(1, frame_indices, 1)
    assert_close(
        model(features[:, frame_indices], times=3 + frame_indices.expand(24, -1) / 60),
        model(features, weights=weights),
        atol=1e-3,
        rtol=1e-4,
    )


def test_dunn_index():
    points = torch.tensor([[0.0, 1, 5, 7, 100]])
    distances = (points[..., None] - points).abs()
    assert compute_dunn_index(distances, points < 50, torch.tensor([[0, 0, 1, 1, 0]])).item() == 4 / 2


@pytest.mark.parametrize("styles", [2, 3])
def test_recovers_generating_groups(styles):
    expected = torch.arange(6 * styles) % styles
    points = 10 * torch.eye(8)[expected] + torch.randn(20, len(expected), 8) / 2
    groups = find_groups(points, torch.ones(20, len(expected), dtype=torch.bool), 8)
    assert (groups[..., None] == groups[:, None]).eq(expected[:, None] == expected).all()


def test_no_group_has_under_three_clips():
    points = torch.tensor([[0.0, 0.1, 0.2, 0.3, 9, 9.1, 9.2]] * 2)[..., None]
    groups = find_groups(points, torch.arange(7) < torch.tensor([[7], [6]]), 8)
    assert groups[0].bincount().sort().values.tolist() == [3, 4]
    assert not groups[1].any()


def test_model_per_style_beats_single_model(make_corpus):
    features, styles, lengths = make_corpus(words=9, takes=16, features=3, noise=0.03)
    labels = styles % 3  # a word's three styles are evenly round the circle, so all words have one mean
    train = (torch.arange(len(labels)) < 72)[None]
    multi = MultiSplineClassifier().fit(features, labels, lengths, train=train)
    single = SplineClassifier(knots=3).fit(features, labels, lengths, train=train)
    assert multi.group_word.tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2]]
    accuracies = [
        (model(features, lengths)[0].argmax(-1) == labels)[72:].float().mean() for model in (multi, single)
    ]
    assert accuracies[0] == 1
    assert accuracies[1] < 0.7
