"""Audio-video synchronisation: each file's offset, and the chunks whose audio is not the speaker's.

Canonical correlation analysis (CCA) relates the lips to the log-mel bands of the same instant. EM alternates
between fitting it and inferring each file's lag. A chunk is scored by a CCA that was fitted without it.
"""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.data.features import FeatureSet
from lipspline.data.storage.paths import encode_names
from lipspline.errors import InputError
from lipspline.training.chunks import read_chunks

_LAGS = range(-10, 11)  # In frames: 0.3 s, and the lips' natural lead.
_COMPONENT_COUNT = 8
_RIDGE = 0.1
_ITERATION_COUNT = 6
_BATCH_SIZE = 512  # Chunks.
_MIN_Z_SCORE = 4  # Of the first held-out correlation. Below it, EM would only confirm its own guesses.
_MAX_CORRELATION = 0.6  # A speaker who is harder to read than the others must still match.
_CHUNK_MATCH_LOG_ODDS = 2.0  # The prior within a file that matches; the rest may be music or a voice-over.
_PRIOR_COUNT = 0.1  # Files added to each hypothesis.


class Alignment(NamedTuple):
    lags: Tensor  # (N,) int64 frames by which each chunk's audio is late; equal within a file.
    match_mask: Tensor  # (N,) bool: the audio is that of the lips.


class _Batch(NamedTuple):
    indices: Tensor  # (n,); the even and the odd chunks are the two folds.
    lips: Tensor  # (n, T, F), standardised.
    mels: Tensor  # (n, T, M), standardised.
    valid_mask: Tensor  # (n, T, 1) float


def align_chunks(chunks: FeatureSet) -> Alignment:
    """Infer the alignment of the N chunks of `make_chunks`."""
    file_indices = torch.tensor(encode_names([str(entry.text) for entry in chunks.entries])[1])
    sample = list(_iter_batches(chunks.select(range(0, len(chunks), math.ceil(len(chunks) / _BATCH_SIZE)))))
    candidates = [lag.expand(len(chunks), -1) for lag in torch.eye(len(_LAGS))]
    posterior = max(candidates, key=lambda candidate: float(_fit_cca(sample, candidate)[2].norm()))  # (N, L)
    # The last hypothesis is that the whole file is unrelated.
    prior = F.pad(torch.ones(len(_LAGS)) / len(_LAGS), (0, 1), value=1)
    for _ in range(_ITERATION_COUNT):
        log_odds = _score_lags(chunks, posterior) + _CHUNK_MATCH_LOG_ODDS
        chunk_scores = F.softplus(log_odds) - math.log1p(math.exp(_CHUNK_MATCH_LOG_ODDS))
        file_scores = torch.zeros(int(file_indices.max()) + 1, len(_LAGS))
        file_scores.index_add_(0, file_indices, chunk_scores)
        file_posterior = (F.pad(file_scores, (0, 1)) + prior.log()).softmax(1)
        prior = file_posterior.sum(0) + _PRIOR_COUNT
        posterior = file_posterior[file_indices, :-1] * log_odds.sigmoid()
    return Alignment(file_posterior[file_indices, :-1].argmax(1) + _LAGS.start, posterior.sum(1) > 0.5)


def _iter_batches(chunks: FeatureSet) -> Iterator[_Batch]:
    for indices in torch.arange(len(chunks)).split(_BATCH_SIZE):
        lips, weights, mels, _ = read_chunks(chunks, indices)
        valid_mask = (weights[..., None] > 0).float()
        mels = mels.unflatten(2, (2, -1)).mean(2)
        yield _Batch(indices, _standardise(lips, valid_mask), _standardise(mels, valid_mask), valid_mask)


def _standardise(values: Tensor, valid_mask: Tensor) -> Tensor:
    """`values` `(n, T, C)` with zero mean and unit variance over each chunk's valid frames."""
    counts = valid_mask.sum(1, keepdim=True).clamp_min(1)
    centred = (values - (values * valid_mask).sum(1, keepdim=True) / counts) * valid_mask
    return F.normalize(centred, dim=1, eps=1e-3) * counts.sqrt()


def _unfold_lags(values: Tensor) -> Tensor:
    """A view `(n, L, C, T)` of `values` `(n, T, C)` advanced by each of `_LAGS`, zero-padded."""
    return F.pad(values, (0, 0, -_LAGS[0], _LAGS[-1])).unfold(1, values.shape[1], 1)


def _fit_cca(batches: Iterable[_Batch], posterior: Tensor) -> tuple[Tensor, ...]:
    """Each fold's lip weights `(2, F, K)`, audio weights `(2, M, K)` and correlations `(2, K)`.

    `posterior` `(N, L)` is the probability that each chunk matches at each lag.
    """
    scatter, frame_counts = torch.zeros(()), torch.ones(2)
    for indices, lips, mels, valid_mask in batches:
        weights = F.one_hot(indices % 2, 2).T * posterior[indices].sum(1)  # (2, n)
        lag_weights = F.normalize(posterior[indices], p=1, dim=1)
        frames = torch.cat([lips, torch.einsum("nl,nlmt->ntm", lag_weights, _unfold_lags(mels))], 2)
        scatter = scatter + (weights[..., None, None] * frames).flatten(1, 2).mT @ frames.flatten(0, 1)
        frame_counts += weights @ valid_mask.sum((1, 2))
    covariance, split = scatter / frame_counts[:, None, None], lips.shape[2]
    ridged = covariance + _RIDGE * torch.eye(covariance.shape[1])
    lip_whitener = torch.linalg.cholesky(ridged[:, :split, :split]).inverse()
    audio_whitener = torch.linalg.cholesky(ridged[:, split:, split:]).inverse()
    cross = lip_whitener @ covariance[:, :split, split:] @ audio_whitener.mT
    left, correlations, right = torch.linalg.svd(cross, full_matrices=False)
    components = (lip_whitener.mT @ left, audio_whitener.mT @ right.mT, correlations)
    return tuple(tensor[..., :_COMPONENT_COUNT] for tensor in components)


def _score_lags(chunks: FeatureSet, posterior: Tensor) -> Tensor:
    """Fit a CCA, and give the Gaussian log-likelihood ratio `(N, L)` of a match at each lag to no match."""
    lip_weights, audio_weights, _ = _fit_cca(_iter_batches(chunks), posterior)
    statistics = []
    for indices, lips, mels, valid_mask in _iter_batches(chunks):
        other_fold = 1 - indices % 2
        lip_components = _standardise(lips @ lip_weights[other_fold], valid_mask)
        audio_components = _standardise(mels @ audio_weights[other_fold], valid_mask)
        other_audio = audio_components.roll(2, 0)
        pairs = (lip_components, audio_components), (lip_components, other_audio), (valid_mask, valid_mask)
        statistics.append([torch.einsum("ntk,nlkt->nlk", x, _unfold_lags(y)) for x, y in pairs])
    products, null_products, overlaps = map(torch.cat, zip(*statistics, strict=True))  # (N, L, K or 1)
    # The held-out correlations, since those of the fit are far too high for a small corpus.
    frame_count = (posterior[..., None] * overlaps).sum() + 1
    rho = (posterior[..., None] * products).sum((0, 1)) / frame_count
    # Neighbouring frames are correlated. The variance for unrelated audio says how many count as one.
    frames_per_sample = (null_products.square().sum((0, 1)) / overlaps.sum()).clamp_min(1)
    if rho[0] * (frame_count / frames_per_sample[0]).sqrt() < _MIN_Z_SCORE:
        raise InputError("the audio does not follow the lips; give more video, with the speaker's own voice")
    rho = rho.clamp(0, _MAX_CORRELATION)
    residual = 1 - rho.square()
    log_ratios = (products - overlaps * rho) * rho / residual - overlaps * residual.log() / 2
    return (log_ratios / frames_per_sample).sum(2)
