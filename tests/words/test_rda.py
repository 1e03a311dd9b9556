import numpy as np
import pytest
import torch
from sklearn.covariance import EmpiricalCovariance, ShrunkCovariance
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis, QuadraticDiscriminantAnalysis

from lipspline.words.papers.rda import RDAClassifier


@pytest.mark.parametrize(
    ("pooling", "shrinkage", "peer"),
    [
        (1, 0, LinearDiscriminantAnalysis(solver="lsqr")),
        (0, 0, QuadraticDiscriminantAnalysis(solver="eigen", covariance_estimator=EmpiricalCovariance())),
        (1, 0.3, LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3)),
        (
            0,
            1,
            QuadraticDiscriminantAnalysis(solver="eigen", covariance_estimator=ShrunkCovariance(shrinkage=1)),
        ),
    ],
)
def test_corners_match_scikit_learn(pooling, shrinkage, peer):
    labels = torch.arange(90) % 3
    features = torch.randn(90, 4, 2).double() * (1 + labels[:, None, None] / 2) + torch.randn(3, 4, 2)[labels]
    features = features / features.std((0, 1))
    model = RDAClassifier(4, pooling, shrinkage, endpoints=False).fit(features, labels)
    rows = features.flatten(1).numpy()
    np.testing.assert_allclose(
        model(features).softmax(-1), peer.fit(rows, labels).predict_proba(rows), atol=2e-5
    )


def test_each_split_chooses_the_regularisers_that_its_data_need():
    labels = torch.arange(400) % 2
    sign = (2 * labels - 1)[:, None, None]
    noise = torch.randn(400, 6, 1)
    # First the words differ only in covariance, then along a direction that strong shared noise hides.
    by_covariance = noise / 2 + torch.randn(400, 1, 1) * sign ** torch.arange(6)[:, None]
    by_mean = noise / 10 + 3 * torch.randn(400, 1, 1) + 0.3 * sign * (torch.arange(6) < 3)[:, None]
    first = torch.arange(400) < 200
    features = torch.where(first[:, None, None], by_covariance, by_mean)
    model = RDAClassifier(6, endpoints=False).fit(features, labels, train=torch.stack([first, ~first]))
    assert model.chosen[0, 0] < 1
    assert model.chosen[1, 0] == 1
    assert model.chosen[1, 1] < 0.8


def test_projection_of_many_features_uses_only_each_splits_training_clips(make_corpus):
    features, labels, lengths = make_corpus(features=131, noise=1, dtype=torch.float64)
    train = torch.stack([torch.arange(24) < 9, torch.arange(24) >= 9])
    model = RDAClassifier().fit(features, labels, lengths, train=train)
    assert model.whitening.shape[-1] == 128
    for scores, mask in zip(model(features, lengths), train, strict=True):
        single = RDAClassifier()
        single.load_state_dict(RDAClassifier().fit(features[mask], labels[mask], lengths[mask]).state_dict())
        torch.testing.assert_close(scores, single(features, lengths))
        assert scores.argmax(1).tolist() == labels.tolist()
