from itertools import product

import numpy as np
import pytest
import torch
from hmmlearn.hmm import GMMHMM, GaussianHMM
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal
from torch.testing import assert_close

from lipspline.words.papers import markov
from lipspline.words.papers.hmm import HMMClassifier
from lipspline.words.papers.markov import HmmObservations, MarkovModels, compute_path_scores, run_baum_welch


def make_random_model(states, mixtures, size=2):
    shapes = [(mixtures, states, size), (mixtures, states, size), (mixtures, states), (states,)]
    return MarkovModels(
        *[torch.randn(1, 1, *shape).double() / 2 for shape in shapes], torch.tensor([[states]])
    )


def make_observations(values, lengths):
    return HmmObservations(values[None], (torch.arange(values.shape[1]) < lengths[:, None]).to(values)[None])


def make_transition_matrix(model):
    move = model.move_logits[0, 0, :-1].sigmoid()
    return torch.diag(move, 1) + torch.diag(torch.cat([1 - move, move.new_ones(1)]))


def make_hmmlearn_model(base, model):
    """hmmlearn's version of `model`. It lets paths end anywhere, so the last frame rules the others out."""

    class Peer(base):
        def _compute_log_likelihood(self, rows):
            logs = super()._compute_log_likelihood(rows)
            logs[-1, :-1] = -np.inf
            return logs

    peer = Peer(int(model.states), covariance_type="diag", init_params="", n_iter=1)
    peer.startprob_, peer.transmat_ = np.eye(int(model.states))[0], make_transition_matrix(model).numpy()
    return peer


@pytest.mark.parametrize("length", [1, 2, 4, 7])
def test_scores_match_path_enumeration(length):
    model, values = make_random_model(4, 2), torch.randn(1, 8, 2).double()
    normals = Normal(model.mean[0, 0].transpose(0, 1), (model.log_variance[0, 0] / 2).exp().transpose(0, 1))
    mixture = MixtureSameFamily(Categorical(logits=model.mixture_logits[0, 0].T), Independent(normals, 1))
    emissions, moves = mixture.log_prob(values[0, :, None]), make_transition_matrix(model).log()
    paths = [torch.tensor([0, *steps]).cumsum(0) for steps in product((0, 1), repeat=length - 1)]
    paths = [path for path in paths if path[-1] == min(length, 4) - 1]
    logs = torch.stack(
        [emissions[range(length), path].sum() + moves[path[:-1], path[1:]].sum() for path in paths]
    )
    frames = make_observations(values, torch.tensor([length]))
    assert_close(compute_path_scores(model, frames).squeeze(), logs.max())
    assert_close(compute_path_scores(model, frames, viterbi=False).squeeze(), logs.logsumexp(0))


def test_scores_match_hmmlearn():
    model, values = make_random_model(6, 3), torch.randn(1, 30, 2).double()
    peer = make_hmmlearn_model(GMMHMM, model)
    peer.n_mix, peer.weights_ = 3, model.mixture_logits[0, 0].softmax(0).T.numpy()
    peer.means_, peer.covars_ = (
        x[0, 0].transpose(0, 1).numpy() for x in (model.mean, model.log_variance.exp())
    )
    frames = make_observations(values, torch.tensor([30]))
    assert compute_path_scores(model, frames, viterbi=False).item() == pytest.approx(
        peer.score(values[0].numpy())
    )
    assert compute_path_scores(model, frames).item() == pytest.approx(peer.decode(values[0].numpy())[0])


def test_one_iteration_matches_hmmlearn(make_corpus, monkeypatch):
    monkeypatch.setattr(markov, "_PSEUDO_COUNT", 1e-12)
    features, _, lengths = make_corpus(words=1, noise=1, dtype=torch.float64)
    frames = make_observations(features, lengths)
    before, after = (run_baum_welch(frames, [(4, 1)], iteration_count, 1e-6) for iteration_count in (0, 1))
    peer = make_hmmlearn_model(GaussianHMM, before)
    peer.means_, peer.covars_ = before.mean[0, 0, 0].numpy(), before.log_variance[0, 0, 0].exp().numpy()
    peer.covars_prior = 0
    peer.fit(features[frames.weights[0] > 0].numpy(), lengths.tolist())
    np.testing.assert_allclose(after.mean[0, 0, 0], peer.means_, atol=1e-6)
    np.testing.assert_allclose(torch.diag_embed(after.log_variance[0, 0, 0].exp()), peer.covars_, atol=1e-6)
    np.testing.assert_allclose(make_transition_matrix(after), peer.transmat_, atol=1e-6)


def test_training_never_lowers_the_likelihood(make_corpus, monkeypatch):
    monkeypatch.setattr(markov, "_PSEUDO_COUNT", 1e-12)
    features, _, lengths = make_corpus(noise=1, dtype=torch.float64)
    lengths[:3] = torch.tensor([1, 2, 4])
    frames = make_observations(features, lengths)
    models = [run_baum_welch(frames, [(3, 3), (6, 2)], iteration_count, 0.05) for iteration_count in range(8)]
    totals = torch.stack([compute_path_scores(model, frames, viterbi=False).sum(1) for model in models])
    assert (totals.diff(dim=0) > 0).all()


def test_size_sweep_equals_individual_fits(make_corpus):
    features, labels, lengths = make_corpus(takes=5, frames=10, dtype=torch.float64)
    sweep = HMMClassifier([5, 6, 7, 8], [1, 2, 3, 4], rounds=3).fit(features, labels, lengths)
    individual_scores = [
        HMMClassifier(*size, rounds=3).fit(features, labels, lengths)(features, lengths)
        for size in sweep.sizes
    ]
    assert len(individual_scores) == 16
    assert_close(sweep.size_scores(features, lengths), torch.stack(individual_scores, -1))


def test_deltas_are_first_differences(make_corpus):
    features, labels, lengths = make_corpus(dtype=torch.float64)
    both = torch.cat([features, features - features[:, [0, *range(13)]]], -1)
    expected = HMMClassifier(deltas=False).fit(both, labels, lengths)(both, lengths)
    assert_close(HMMClassifier().fit(features, labels, lengths)(features, lengths), expected)


@pytest.mark.parametrize("speakers", [None, torch.arange(48) // 6])
def test_best_features_selects_discriminative_features(make_corpus, speakers):
    useful, labels, lengths = make_corpus(takes=16)
    features = torch.randn(48, 14, 6)
    features[:24, :, [1, 4]], features[24:, :, [0, 3]] = useful[:24], useful[24:]
    train = torch.stack([torch.arange(48) < 24, torch.arange(48) >= 24])
    model = HMMClassifier(mixtures=1, best_features=2).fit(
        features, labels, lengths, train=train, speakers=speakers
    )
    assert model.columns.sort().values.tolist() == [[1, 4, 7, 10], [0, 3, 6, 9]]
