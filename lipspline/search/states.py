"""The frame scorer, for running speech: kernel ridge regression from a frame to the states of the words.

Unlike the span scorer, it sees the mouth's shape and not only its movement, and each frame counts once.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.search.frames import Frames, Lattice, Spans, iter_windows
from lipspline.words.chunks import make_batch_slices

_STATE_COUNT = 4  # of each word, evenly spaced over its span
_STATE_WIDTH = 0.6  # The deviation of a frame's soft target, in states.
_NEIGHBOUR_OFFSET = 2  # frames; at most `Lattice.look_ahead`
_MAX_COMPONENT_COUNT, _DIRECTION_COUNT = 160, 60
_MIN_SHRINKAGE, _SHRINKAGE_PER_DIMENSION = 0.2, 0.8  # The second is divided by the frame count.
_DIRECTION_DAMPING = 0.7  # A direction with a between-state variance b has the weight b / (b + this).
_MAX_STATE_WEIGHT = 30  # frames
_MAX_FRAME_COUNT = 16_000
_RIDGE = 0.1
_MIN_POSTERIOR, _PRIOR_POWER = 0.01, 0.35
_LOG_DURATION_DEVIATION = 0.25
_USUAL_OFFSET = 0.4  # The mean square of a standardised recording mean, at most, within one session.


class FrameScorer(NamedTuple):
    centre: Tensor  # (F,)
    deviation: Tensor  # (F,)
    components: Tensor  # (F, P)
    directions: Tensor  # (3 P, D)
    supports: Tensor  # (M, D)
    coefficients: Tensor  # (M, states): those of each word, then one for the background.
    prior: Tensor  # (states,)
    log_length: Tensor  # (C,) the mean log frame count of each word

    def remove_offset(self, frames: Frames, offsets: Tensor) -> Frames:
        """Subtract `offsets` `(B, T or 1, F)` of the mean from `centre`, as far as they are unusual.

        Other light, another pose or another speaker moves all frames alike.
        """
        sizes = (offsets / self.deviation).square().mean(2, keepdim=True)
        return frames._replace(features=frames.features - (1 - _USUAL_OFFSET / sizes).relu() * offsets)

    def score_spans(self, frames: Frames, spans: Spans, lattice: Lattice) -> Tensor:
        """`(N, C)` log likelihood ratios of each word against the background."""
        points = _stack_neighbours((frames.features - self.centre) @ self.components) @ self.directions
        posteriors = _compute_kernel(points, self.supports) @ self.coefficients + self.prior
        likelihoods = (posteriors.relu() + _MIN_POSTERIOR).log() - _PRIOR_POWER * (self.prior + 1e-4).log()
        ratios = (likelihoods[..., :-1] - likelihoods[..., -1:]) * frames.visible_mask[..., None]
        scores = ratios.new_empty(len(spans.start), len(self.log_length))
        for indices, windows in iter_windows(F.pad(ratios, (0, 0, 0, 1)), spans):
            length = windows.shape[1]
            distances = _get_state_distances(
                torch.arange(length, device=ratios.device), length, is_clamped=True
            )
            weights = (1 - distances.abs()).relu().flatten()  # (length × states)
            timing = ((math.log(length) - self.log_length) / _LOG_DURATION_DEVIATION).square() / 2
            scores[indices] = weights @ windows.view(len(windows), len(weights), -1) - timing
        return scores


def _get_state_distances(offsets: Tensor, lengths: Tensor | int, is_clamped: bool = False) -> Tensor:
    """`(N, states)` from each state of a word to the frames at `offsets` `(N,)` in spans of `lengths`."""
    positions = (offsets + 0.5) / lengths * _STATE_COUNT - 0.5
    positions = positions.clamp(0, _STATE_COUNT - 1) if is_clamped else positions
    return positions[:, None] - torch.arange(_STATE_COUNT, device=offsets.device)


def _stack_neighbours(values: Tensor) -> Tensor:
    padded = F.pad(values.mT, (_NEIGHBOUR_OFFSET, _NEIGHBOUR_OFFSET), "replicate").mT
    return torch.cat([padded[:, : -2 * _NEIGHBOUR_OFFSET], values, padded[:, 2 * _NEIGHBOUR_OFFSET :]], 2)


def _compute_kernel(points: Tensor, supports: Tensor) -> Tensor:
    exponents = 2 * points @ supports.T - points.square().sum(-1, keepdim=True) - supports.square().sum(1)
    return exponents.clamp_(-30, 0).exp_()


def _fit_directions(values: Tensor, targets: Tensor) -> Tensor:
    """Linear discriminants `(3 P, D)` of `values` `(T, 3 P)` with soft `targets` `(T, states)`."""
    counts = targets.sum(0) + 1e-3
    means = targets.T @ values / counts[:, None]
    within = ((values.T @ values - (means.T * counts) @ means) / len(values)).double()
    shrinkage = min(1, _MIN_SHRINKAGE + _SHRINKAGE_PER_DIMENSION * len(within) / len(values))
    identity = torch.eye(len(within), dtype=within.dtype, device=within.device)
    within = torch.lerp(within, (within.diagonal().mean() + 1e-4) * identity, shrinkage)
    whitening = torch.linalg.inv(torch.linalg.cholesky(within)).T
    weights, means = counts.clamp_max(_MAX_STATE_WEIGHT), means.double() @ whitening
    variances, directions = torch.linalg.eigh((means.T * weights) @ means / weights.sum())
    gains = (variances.clamp_min(0) / (variances + _DIRECTION_DAMPING)).sqrt()
    return (whitening @ (directions * gains)[:, -_DIRECTION_COUNT:]).to(values)


def _make_targets(
    frames: Frames, spans: Spans, labels: Tensor, word_count: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Indices `(n,)` of shuffled training frames, mostly words first, and their states `(n, states)`."""
    lengths = spans.stop - spans.start
    owners = torch.repeat_interleave(lengths)
    offsets = torch.arange(len(owners), device=owners.device) - (lengths.cumsum(0) - lengths)[owners]
    span_indices = torch.full_like(frames.visible_mask[0], -1, dtype=torch.int64)
    span_indices[spans.start[owners] + offsets] = owners
    priorities = torch.rand(len(span_indices), generator=generator).to(owners.device) + 0.7 * (
        span_indices < 0
    )
    order = priorities.argsort()
    indices = order[frames.visible_mask[0, order]][:_MAX_FRAME_COUNT]
    owners = span_indices[indices]
    distances = _get_state_distances(indices - spans.start[owners], lengths[owners])
    states = (-(distances / _STATE_WIDTH).square() / 2).softmax(1) * (owners >= 0)[:, None]
    targets = (states[:, :, None] * F.one_hot(labels[owners], word_count)[:, None]).flatten(1)
    return indices, torch.cat([targets, (owners < 0)[:, None]], 1)


def fit_frame_scorer(
    frames: Frames,
    spans: Spans,
    labels: Tensor,
    word_count: int,
    support_count: int,
    generator: torch.Generator,
) -> FrameScorer:
    """Fit the `spans` of `labels` in the one recording of `frames`; its other frames are background."""
    indices, targets = _make_targets(frames, spans, labels, word_count, generator)
    sample = frames.features[0, indices]
    centre, deviation = sample.mean(0), sample.std(0, correction=0) + 1e-6
    sample = (sample - centre) / deviation
    components = torch.linalg.eigh((sample.T @ sample).double())[1][:, -_MAX_COMPONENT_COUNT:]
    components = components.to(sample) / deviation[:, None]
    offsets = indices.new_tensor([-_NEIGHBOUR_OFFSET, 0, _NEIGHBOUR_OFFSET])
    neighbours = (indices[:, None] + offsets).clamp(0, frames.features.shape[1] - 1)
    values = ((frames.features[0, neighbours] - centre) @ components).flatten(1)
    directions = _fit_directions(values, targets)
    directions = directions / (2 * (values @ directions).var(0, correction=0).sum() + 1e-12).sqrt()

    points, prior = values @ directions, targets.mean(0)
    supports = points[:support_count]
    normal = _RIDGE * _compute_kernel(supports, supports).double()
    normal.diagonal().add_(1e-3)
    moments = normal.new_zeros(len(supports), targets.shape[1])
    for batch in make_batch_slices(len(points), len(supports), points):
        kernel = _compute_kernel(points[batch], supports).double()
        normal.addmm_(kernel.T, kernel)
        moments.addmm_(kernel.T, (targets[batch] - prior).double())
    coefficients = torch.cholesky_solve(moments, torch.linalg.cholesky(normal)).to(points)

    log_lengths = (spans.stop - spans.start).log()
    log_length = (
        log_lengths.mean()
        .repeat(word_count)
        .scatter_reduce(0, labels, log_lengths, "mean", include_self=False)
    )
    return FrameScorer(centre, deviation, components, directions, supports, coefficients, prior, log_length)
