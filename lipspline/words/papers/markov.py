"""Left-to-right hidden Markov models with diagonal Gaussian mixtures, in log space.

P sets of n clips are each seen by K models of up to J states and M mixture components. A path starts in the
first state and stays or moves on by one at each frame. It ends in the last state; in a clip with fewer frames
than states, in the furthest one that it can reach. Trellises are (T, J, P, K, n), batch last.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from lipspline.words.chunks import concatenate_fields, index_fields, make_batch_slices
from lipspline.words.classifier import LOG_ZERO

_PSEUDO_COUNT = 1e-2  # frames, or moves: defines the parameters of unvisited states


class HmmObservations(NamedTuple):
    """Standardised clips with no gaps: frames of weight 0 come last. A clip of only those is padding."""

    values: Tensor  # (P, n, T, D)
    weights: Tensor  # (P, n, T), the power of each frame's emission probability


class MarkovModels(NamedTuple):
    mean: Tensor  # (P, K, M, J, D)
    log_variance: Tensor  # (P, K, M, J, D)
    mixture_logits: Tensor  # (P, K, M, J), `LOG_ZERO` for components that a model does not have
    move_logits: Tensor  # (P, K, J) log-odds of moving on; unused in a model's last state
    states: Tensor  # (P, K) int64


def run_baum_welch(
    frames: HmmObservations, sizes: list[tuple[int, int]], iteration_count: int, variance_floor: float
) -> MarkovModels:
    """Fit one model of each of the K `sizes` (states, mixtures) to each set of clips.

    It starts from clips cut evenly into states, with each state's components spread about its mean.
    """
    states, mixtures = torch.tensor(sizes, device=frames.values.device).unbind(1)
    max_states, max_mixtures = map(max, zip(*sizes, strict=True))
    component = torch.arange(max_mixtures, device=states.device)
    unused = component[:, None] >= mixtures[:, None, None]  # (K, M, 1)

    def fit(frames: HmmObservations) -> MarkovModels:
        powers = _compute_powers(frames)
        lengths = (frames.weights > 0).sum(-1)
        trellis = _segment_uniformly(lengths, states, max_states, frames.weights.shape[-1]).to(powers)
        single = _maximise(trellis.permute(2, 3, 1, 0, 4)[:, :, None], powers, frames, states, variance_floor)
        models = _spread_components(single, unused)
        for _ in range(iteration_count):
            models = _maximise(_expect(models, powers, frames), powers, frames, states, variance_floor)
            models = models._replace(mixture_logits=models.mixture_logits.masked_fill(unused, LOG_ZERO))
        return models

    float_count = math.prod(frames.weights.shape[1:]) * len(sizes) * max_states * max_mixtures
    slices = make_batch_slices(len(frames.values), float_count, frames.values)
    return concatenate_fields(fit(index_fields(frames, batch)) for batch in slices)


def compute_path_scores(models: MarkovModels, frames: HmmObservations, viterbi: bool = True) -> Tensor:
    """Log probability of each clip with its best path, or else any path, (P, n, K); 0 for an empty clip."""

    def score(models: MarkovModels, frames: HmmObservations) -> Tensor:
        emissions = _score_emissions(_score_components(models, _compute_powers(frames), frames), frames)[0]
        lengths = (frames.weights > 0).sum(-1)
        alphas = _run_forward(emissions, *_score_transitions(models), viterbi)
        return _gather_final(alphas, models.states, lengths).mT.where(lengths[..., None] > 0, 0)

    set_count, clip_count, length = frames.weights.shape
    float_count = length * math.prod(models.mixture_logits.shape[1:])
    rows = []
    for batch in make_batch_slices(set_count, clip_count * float_count, frames.values):
        batch_models = index_fields(models, batch)
        columns = make_batch_slices(clip_count, len(batch_models.states) * float_count, frames.values)
        scores = [score(batch_models, index_fields(frames, batch, column)) for column in columns]
        rows.append(torch.cat(scores, 1))
    return torch.cat(rows)


def adapt_means(
    models: MarkovModels, frames: HmmObservations, relevance: float, iteration_count: int
) -> Tensor:
    """The MAP means, where the current ones count for `relevance` frames each (Gauvain and Lee 1994)."""
    powers = _compute_powers(frames)
    prior = relevance * models.mean
    for _ in range(iteration_count):
        count, total, _ = _compute_moments(_expect(models, powers, frames), powers, frames)
        models = models._replace(mean=(prior + total) / (relevance + count))
    return models.mean


def _compute_powers(frames: HmmObservations) -> Tensor:
    """[1, x, x²], (P, T × n, 1 + 2D): log densities are linear in them, and the M-step needs their sums."""
    values = frames.values.transpose(1, 2)
    return torch.cat([torch.ones_like(values[..., :1]), values, values.square()], -1).flatten(1, 2)


def _score_components(models: MarkovModels, powers: Tensor, frames: HmmObservations) -> Tensor:
    """Log of each component's weight times its density, (P, K, M, J, T, n)."""
    precision = (-models.log_variance).exp()
    constant = (models.mean.square() * precision + models.log_variance + math.log(2 * math.pi)).sum(-1)
    constant = models.mixture_logits.log_softmax(2) - constant / 2
    coefficients = torch.cat([constant[..., None], models.mean * precision, -precision / 2], -1)
    return (coefficients.flatten(1, 3) @ powers.mT).view(*constant.shape, *frames.weights.mT.shape[1:])


def _score_emissions(components: Tensor, frames: HmmObservations) -> tuple[Tensor, Tensor]:
    """The trellis of weighted log emission probabilities, and the component posteriors (P, K, M, J, T, n)."""
    maximum = components.detach().amax(2, keepdim=True)
    ratios = _exp_clamped(components - maximum)
    total = ratios.sum(2, keepdim=True)
    emissions = (maximum + total.log())[:, :, 0] * frames.weights.mT[:, None, None]
    return emissions.permute(3, 2, 0, 1, 4).contiguous(), ratios / total


def _exp_clamped(logs: Tensor) -> Tensor:
    """exp, clamped above the subnormal numbers (even after a product of two), on which CPUs are very slow."""
    return logs.clamp_min(-36).exp()


def _log_add(a: Tensor, b: Tensor) -> Tensor:
    return torch.maximum(a, b) + (1 + _exp_clamped(-(a - b).abs())).log()


def _score_transitions(models: MarkovModels) -> tuple[Tensor, Tensor]:
    """Log probabilities of staying and of moving on, each (J, P, K, 1)."""
    logits = models.move_logits.movedim(-1, 0)
    last = torch.arange(len(logits), device=logits.device)[:, None, None] >= models.states - 1
    stay, move = logsigmoid(-logits).masked_fill(last, 0), logsigmoid(logits).masked_fill(last, LOG_ZERO)
    return stay.contiguous()[..., None], move.contiguous()[..., None]


def _run_forward(emissions: Tensor, stay: Tensor, move: Tensor, viterbi: bool) -> Tensor:
    combine = torch.maximum if viterbi else _log_add
    stay, move = (x.expand_as(emissions[0]).contiguous() for x in (stay, move))
    alphas = [pad(emissions[0, :1], (0, 0) * 3 + (0, len(stay) - 1), value=LOG_ZERO)]
    for emission in emissions[1:].unbind():
        # Nothing moves on from the last state, so the roll brings only `LOG_ZERO` round to the first.
        alphas.append(emission + combine(alphas[-1] + stay, (alphas[-1] + move).roll(1, 0)))
    return torch.stack(alphas)


def _get_final_state(states: Tensor, lengths: Tensor) -> Tensor:
    """(P, K, n), and -1 for an empty clip."""
    return torch.minimum(states[..., None], lengths[:, None]) - 1


def _gather_final(trellis: Tensor, states: Tensor, lengths: Tensor) -> Tensor:
    cell = (lengths[:, None] - 1) * trellis.shape[1] + _get_final_state(states, lengths)
    return trellis.flatten(0, 1).gather(0, cell.clamp_min(0)[None])[0]


def _expect(models: MarkovModels, powers: Tensor, frames: HmmObservations) -> Tensor:
    """The posterior probability of each state and component at each frame, (P, K, M, J, T, n)."""
    emissions, occupancy = _score_emissions(_score_components(models, powers, frames), frames)
    lengths = (frames.weights > 0).sum(-1)
    stay, move = (x.expand_as(emissions[0]).contiguous() for x in _score_transitions(models))
    alphas = _run_forward(emissions, stay, move, viterbi=False)

    # Smooth backwards. Given the next state, its two predecessors divide its probability by their alphas.
    stayed = ((alphas + stay) - (alphas + move).roll(1, 1)).clamp(-30, 30).sigmoid()
    time = torch.arange(len(alphas), device=alphas.device)[:, None, None, None, None]
    state = torch.arange(len(stay), device=alphas.device)[:, None, None, None]
    posterior = ((time == lengths[:, None] - 1) & (state == _get_final_state(models.states, lengths))).to(
        alphas
    )
    for t in reversed(range(len(alphas) - 1)):
        self_loop = posterior[t + 1] * stayed[t]
        posterior[t] += torch.threshold(self_loop + (posterior[t + 1] - self_loop).roll(-1, 0), 1e-15, 0)
    return occupancy * posterior.permute(2, 3, 1, 0, 4).contiguous()[:, :, None]


def _compute_moments(occupancy: Tensor, powers: Tensor, frames: HmmObservations) -> tuple[Tensor, ...]:
    """Each component's weighted sums of 1, x and x², (P, K, M, J, 1 or D)."""
    sums = occupancy.flatten(4).flatten(1, 3) @ (powers * frames.weights.mT.flatten(1)[..., None])
    size = frames.values.shape[-1]
    return tuple(sums.unflatten(1, occupancy.shape[1:4]).split([1, size, size], -1))


def _maximise(
    occupancy: Tensor, powers: Tensor, frames: HmmObservations, states: Tensor, floor: float
) -> MarkovModels:
    count, total, squares = _compute_moments(occupancy, powers, frames)
    count = count + _PSEUDO_COUNT  # of the standard normal
    mean = total / count
    variance = ((squares + _PSEUDO_COUNT) / count - mean.square()).clamp_min(floor)

    # A path moves on exactly once from each state before its final one, so the moves need no posteriors.
    final = _get_final_state(states, (frames.weights > 0).sum(-1))[:, :, None]  # (P, K, 1, n)
    state = torch.arange(occupancy.shape[3], device=occupancy.device)[:, None]
    moves = (final > state).to(occupancy).sum(-1)
    stays = (occupancy.sum((4, 5)).sum(2) - (final >= state).sum(-1)).clamp_min(0)
    move_logits = ((moves + _PSEUDO_COUNT) / (stays + _PSEUDO_COUNT)).log()
    return MarkovModels(mean, variance.log(), count[..., 0].log(), move_logits, states.expand(len(mean), -1))


def _segment_uniformly(lengths: Tensor, states: Tensor, max_states: int, frames: int) -> Tensor:
    """The trellis of paths that spend equal times in their states, as bool."""
    time = torch.arange(frames, device=lengths.device)[:, None, None, None, None]
    state = torch.arange(max_states, device=lengths.device)[:, None, None, None]
    visited = _get_final_state(states, lengths) + 1
    lengths = lengths[:, None]
    return (time < lengths) & (state == time * visited // lengths.clamp_min(1))


def _spread_components(single: MarkovModels, unused: Tensor) -> MarkovModels:
    """Copy each Gaussian into equal components that lie evenly within half a deviation of its mean."""
    mixtures = (~unused).sum(1, keepdim=True)  # (K, 1, 1)
    component = torch.arange(unused.shape[1], device=unused.device)[:, None]
    offset = (component + 0.5).to(single.mean) / mixtures - 0.5
    mean = single.mean + offset[..., None] * (single.log_variance / 2).exp()
    logits = torch.zeros_like(mean[..., 0]).masked_fill(unused, LOG_ZERO)
    return single._replace(mean=mean, log_variance=single.log_variance.expand_as(mean), mixture_logits=logits)
