"""Wang's spline model (2008, section III A): y = S(μ + γ) + ε, with γ ~ N(0, Γ) and ε ~ N(0, σ²I).

For a curve with coefficients β = μ + γ, minus twice the log joint density is a quadratic form in (β, -1):

    [ Γ⁻¹      Γ⁻¹μ   ]   [ SᵀS  Sᵀy ]
    [ μᵀΓ⁻¹   μᵀΓ⁻¹μ  ] + [ yᵀS  yᵀy ] / σ²

The first matrix, with 1 added to its corner, is the inverse of Z = E (β, -1)(β, -1)ᵀ under the model. And the
inverse of the sum, with its last pivot set to 1, is that moment under the curve's posterior. So an EM
iteration inverts Z, adds each curve, inverts again, and takes the mean.

Eliminating β from the sum leaves the curve's Mahalanobis distance as the last pivot, and the other pivots
give the determinant: together, the likelihood.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.kernels import can_use_kernels, needs_gradient
from lipspline.kernels.checked import register_fast_path
from lipspline.kernels.solver import Solver, Tensors
from lipspline.precision import disable_autocast
from lipspline.words.chunks import concatenate_fields, index_fields, make_batch_slices
from lipspline.words.papers.triangles import (
    compute_outer_product,
    count_working_floats,
    eliminate_,
    get_column_views,
    get_entry_multiplicity,
    get_matrix_size,
    invert_,
    pack_bordered,
    pack_symmetric,
    unpack_symmetric,
)
from lipspline.words.statistics import Statistics, solve_least_squares


class SplineModel(NamedTuple):
    """S splits, C classes, F features and k coefficients."""

    mean: Tensor  # (S, C, F, k) μ
    covariance: Tensor  # (S, C, F, k, k) Γ
    noise: Tensor  # (S, F) σ², shared by the classes


class Regularisers(NamedTuple):
    """In units of the variance of a standardised feature."""

    prior: float = 0.3  # added to the diagonal of each class's scatter: a log prior of -prior / 2 × tr Γ⁻¹
    noise_floor: float = 1e-3  # the minimum σ²


REGULARISERS = Regularisers()
_MIN_FILL = 0.6  # On a CPU, classes of uneven sizes are regrouped if less of their padded tensor is curves.
_CHUNK_SIZE = 4  # curves
MAX_KERNEL_BASIS_SIZE = 12  # coefficients; the kernels take 18 s to build at 14, and over 50 s at 24


def fit_splines(
    curves: Statistics, iteration_count: int = 30, regularisers: Regularisers = REGULARISERS
) -> SplineModel:
    """Run EM from μ = 0, Γ = I, σ² = 1 on standardised `curves` (S, C, n, ...); all-zero ones are padding.

    No iteration lowers the log-likelihood plus the log prior. Gradients with respect to `curves` are those of
    the unrolled iterations, on the fused path too.
    """
    size = curves.cross.shape[-1]
    settings = torch.stack([curves.cross.new_full((), value) for value in regularisers])
    with disable_autocast(curves.cross):
        if size <= MAX_KERNEL_BASIS_SIZE and can_use_kernels(curves.cross):
            gram, cross, energy, frames = curves
            return SplineModel(*_SOLVER(iteration_count, cross, gram, energy, frames, settings))
        float_count = count_working_floats(size + 1) * math.prod(curves.energy.shape[1:])
        slices = make_batch_slices(len(curves.energy), float_count, curves.cross)
        return concatenate_fields(
            SplineModel(*_SOLVER.run_unrolled(iteration_count, cross, gram, energy, frames, settings))
            for gram, cross, energy, frames in (index_fields(curves, batch) for batch in slices)
        )


def adapt_means(model: SplineModel, curves: Statistics, relevance: float) -> Tensor:
    """The MAP μ, (S, C, F, k), from `curves` (S, C, n, ...) under the prior N(μ, Γ / relevance)."""
    mean, covariance = model.mean[:, :, None, ..., None], model.covariance[:, :, None]  # (S, C, 1, F, k, ·)
    gram = curves.gram[:, :, :, None]
    identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)
    system = covariance @ gram + model.noise[:, None, None, :, None, None] * identity
    # A curve moves the posterior of β away from a mean m by `pull` - `gain` (m - μ).
    gain = torch.linalg.solve(system, covariance @ gram).sum(2)
    pull = torch.linalg.solve(system, covariance @ (curves.cross[..., None] - gram @ mean)).sum(2)
    return model.mean + torch.linalg.solve(gain + relevance * identity, pull)[..., 0]


# The solver's state is each model's Z, packed as (S, ·, C × F), and σ² (S, F). β is measured from an origin
# (S, C, F, k) near each word's mean, or Z would lose a small Γ beside a large μμᵀ.


def _prepare(
    cross: Tensor, gram: Tensor, energy: Tensor, frames: Tensor, settings: Tensor
) -> tuple[Tensors, Tensors]:
    totals = Statistics(*[x.detach().sum(2) for x in (gram, cross, energy, frames)])
    origin = solve_least_squares(totals, smoothing=0.01)
    total_frames = frames.sum((1, 2))[:, None].clamp_min(1e-12)
    count = (frames > 0).sum(2).repeat_interleave(origin.shape[2], 1).to(cross)

    centre, chunk_models = origin[:, None], []
    if cross.is_cpu and not torch.compiler.is_compiling() and (frames > 0).sum() < _MIN_FILL * frames.numel():
        (gram, cross, energy, frames), classes = _drop_padding(Statistics(gram, cross, energy, frames))
        centre = origin.take_along_dim(classes[..., None, None], 1)[:, None]
        chunk_models = [(classes[..., None] * origin.shape[2] + torch.arange(origin.shape[2])).flatten(1)]
    gram, cross, energy, frames = (x.transpose(1, 2) for x in (gram[:, :, :, None], cross, energy, frames))
    # Each curve's term of the quadratic form, times σ², packed as (S, ·, n, C, F)
    shifted = cross - (gram * centre[..., None, :]).sum(-1)
    form = pack_bordered(gram, shifted, energy - (centre * (cross + shifted)).sum(-1))
    valid_mask = (frames > 0)[..., None].expand_as(energy).to(form.dtype).contiguous()  # 0 for padding

    identity = torch.eye(origin.shape[-1], dtype=form.dtype, device=form.device)
    first = _resume([torch.zeros_like(origin), identity, torch.ones_like(origin[:, 0, :, 0])], origin)
    multiplicity = get_entry_multiplicity(first[0])
    context = [origin, form.flatten(3), valid_mask.flatten(2), count, total_frames, multiplicity, settings]
    return first, [*context, *chunk_models]


def _drop_padding(curves: Statistics) -> tuple[Statistics, Tensor]:
    """Cut each class into chunks (S, K, `_CHUNK_SIZE`, ...), without most empty ones; and their classes."""
    padding = [0, -curves.frames.shape[2] % _CHUNK_SIZE]
    padded = (F.pad(x, [0, 0] * (x.ndim - 3) + padding) for x in curves)
    chunks = Statistics(*[x.unflatten(2, (-1, _CHUNK_SIZE)) for x in padded])
    is_used = (chunks.frames > 0).any(3).flatten(1)
    order = is_used.argsort(dim=1, descending=True, stable=True)[:, : int(is_used.sum(1).max())]
    rows = torch.arange(len(order))[:, None]
    return Statistics(*[x.flatten(1, 2)[rows, order] for x in chunks]), order // chunks.frames.shape[2]


def _resume(model: Tensors, origin: Tensor, *_: Tensor) -> Tensors:
    mean, covariance, noise = model
    offset = mean - origin
    moment = pack_bordered(
        covariance + compute_outer_product(offset), -offset, torch.ones_like(offset[..., 0])
    )
    return [moment.flatten(2), noise]


def _advance(_: int, state: Tensors, *context: Tensor) -> Tensors:
    moment, noise = state
    origin, form, valid_mask, count, frames, multiplicity, (ridge, noise_floor), *chunk_models = context
    prior = chunk_prior = invert_(moment.clone())[0]
    if chunk_models:
        index = chunk_models[0][:, None].expand(-1, prior.shape[1], -1)
        chunk_prior = prior.gather(2, index)
    precision = noise.reciprocal().tile(form.shape[-1] // noise.shape[1])[:, None, None]
    moments, last_pivot = invert_(torch.addcmul(chunk_prior[:, :, None], form, precision), valid_mask, True)
    sums, pivot_sums = moments.sum(2), last_pivot.sum(1)
    if chunk_models:
        sums = torch.zeros_like(prior).scatter_add(2, index, sums)
        pivot_sums = torch.zeros_like(count).scatter_add(1, chunk_models[0], pivot_sums)
    # A curve's form times its moment has the trace k + `last_pivot`, less the prior's term.
    trace = (get_matrix_size(sums) - 1) * count + pivot_sums
    residual = trace - (prior * sums * multiplicity).sum(1)  # Σ E |y - Sβ|² / σ²
    moment = (sums + ridge * (2 - multiplicity)) / count.clamp_min(1)[:, None]
    moment[:, -1] = 1
    return [moment, (noise * residual.unflatten(1, origin.shape[1:3]).sum(1) / frames).maximum(noise_floor)]


def _finish(state: Tensors, origin: Tensor, *_: Tensor) -> Tensors:
    moment = unpack_symmetric(state[0]).unflatten(1, origin.shape[1:3])
    offset = -moment[..., -1, :-1]
    return [origin + offset, moment[..., :-1, :-1] - compute_outer_product(offset), state[1]]


def _run_kernel(iteration_count: int, *inputs: Tensor) -> Tensors:
    from lipspline.kernels.em import run_em_iterations

    return run_em_iterations(iteration_count, *inputs)


_SOLVER = Solver("spline_em", _prepare, _advance, _finish, _resume, _run_kernel, batched=4)


def compute_log_likelihoods(model: SplineModel, curves: Statistics) -> Tensor:
    """log N(y; Sμ, σ²I + SΓSᵀ) for `curves` (S, B, ...) under every class, (S, B, C, F).

    The splits may share `gram` and `frames`, as (1, B, ...).
    """
    curves = Statistics(*[x.expand(len(model.mean), *x.shape[1:]) for x in curves])
    rows = [*model, *curves]
    is_small = model.mean.shape[-1] <= MAX_KERNEL_BASIS_SIZE
    fused = is_small and can_use_kernels(curves.cross) and not needs_gradient(*rows)
    return (_fused_scores if fused else _score_in_batches)(rows, [])[0]


def _score_in_batches(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    model = SplineModel(*rows[:3])
    curves = Statistics(*rows[3:])
    split_count, class_count, feature_count, size = model.mean.shape
    float_count = curves.gram.shape[1] * count_working_floats(size + 1) * class_count * feature_count
    slices = make_batch_slices(split_count, float_count, model.mean)
    return [
        torch.cat([_score_batch(index_fields(model, batch), index_fields(curves, batch)) for batch in slices])
    ]


def _run_score_kernel(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    from lipspline.kernels.em import score_curves

    return [score_curves(rows[:3], rows[3:])]


_fused_scores = register_fast_path("spline_scores", _score_in_batches, _run_score_kernel)


def _compute_log_det(scales: list[Tensor]) -> Tensor | int:
    """Return the log determinant of the leading block for which `eliminate_` returned `scales`."""
    return -2 * sum(scale.log() for scale in scales)


def _score_batch(model: SplineModel, curves: Statistics) -> Tensor:
    covariance = pack_symmetric(model.covariance)
    factor, scales = eliminate_(column.clone() for column in get_column_views(covariance))
    prior_log_det = (_compute_log_det(scales) + factor[-1][0].log())[..., None]  # (S, C, F, 1)
    inverse = unpack_symmetric(invert_(covariance)[0])
    information = (inverse * model.mean[..., None, :]).sum(-1)
    prior = get_column_views(
        pack_bordered(inverse, information, (information * model.mean).sum(-1))[..., None]
    )
    noise = model.noise[:, None, :, None]  # (S, 1, F, 1)
    scores = []
    float_count = count_working_floats(len(prior)) * prior_log_det.numel()
    for batch in make_batch_slices(curves.gram.shape[1], float_count, noise):
        gram, cross, energy, frames = index_fields(curves, slice(None), batch)
        data = pack_bordered(gram[:, None], cross.transpose(1, 2), energy.mT)[:, :, None] / noise[:, None]
        factor, scales = eliminate_(map(torch.add, prior, get_column_views(data)))  # each (·, S, C, F, B)
        constant = prior_log_det + frames[:, None, None] * (2 * math.pi * noise).log()
        scores.append(-0.5 * (constant + _compute_log_det(scales) + factor[-1][0]).permute(0, 3, 1, 2))
    return torch.cat(scores, 1)
