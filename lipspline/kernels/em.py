"""One iteration of the spline EM, and the likelihood, with each matrix in the registers of one lane.

A lane owns one model (split, class, feature) and visits its curves in turn. Matrices are the bordered ones of
the reference, held as tuples of the rows of their lower triangles. An iteration is one launch, since σ²
needs a sum over classes in between. Models are stored in a packed (entries, lanes) array, with their term of
that sum as the last entry.
"""

# Triton takes no type annotations on its values, and builds tuples by concatenation.
# mypy: allow-untyped-defs, disable-error-code="assignment, misc"
# ruff: noqa: RUF005

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

LANES = 64
WARPS = LANES // 32
_CLIPS_PER_PROGRAM = 16


def run_em_iterations(iteration_count: int, *inputs: Tensor) -> tuple[Tensor, ...]:
    """`lipspline.words.papers.em.fit_splines` without gradients: mean, covariance and noise."""
    cross, gram, energy, frames, settings = (x.float().contiguous() for x in inputs)
    splits, classes, count, features, size = cross.shape
    row, column = torch.tril_indices(size + 1, size + 1, device=cross.device)
    state = (row == column).float()[:, None, None, None].repeat(1, splits, classes, features)
    total_frames = frames.sum((1, 2))[:, None].clamp_min(1e-12)
    residual = total_frames.repeat(1, features)  # σ² = 1
    lanes, corners = splits * classes * features, state[-1]
    for _ in range(iteration_count):
        em_iteration_kernel[(triton.cdiv(lanes, LANES),)](
            *(state, state, residual, total_frames, gram, cross, energy, frames, settings),
            *(lanes, classes, features, count),
            K=size,
            LANES=LANES,
            num_warps=WARPS,
            enable_fp_fusion=True,
        )
        torch.sum(corners, 1, out=residual)
    bordered = state.new_empty(splits, classes, features, size + 1, size + 1)
    bordered[..., row, column] = bordered[..., column, row] = state.movedim(0, -1)
    mean, covariance = bordered[..., -1, :-1].clone(), bordered[..., :-1, :-1].clone()
    return mean, covariance, (residual / total_frames).maximum(settings[1])


def score_curves(model: Sequence[Tensor], curves: Sequence[Tensor]) -> Tensor:
    """`lipspline.words.papers.em.compute_log_likelihoods` without gradients."""
    mean, covariance, noise = (x.float().contiguous() for x in model)
    gram, cross, energy, frames = (x.float().contiguous() for x in curves)
    splits, classes, features, size = mean.shape
    row, column = torch.tril_indices(size + 1, size, device=mean.device)
    state = torch.cat([covariance, mean[..., None, :]], -2)[..., row, column].movedim(-1, 0).contiguous()
    lanes, clips = splits * classes * features, gram.shape[1]
    scores = mean.new_empty(splits, clips, classes, features)
    score_kernel[(triton.cdiv(lanes, LANES), min(triton.cdiv(clips, _CLIPS_PER_PROGRAM), 65535))](
        *(state, noise, gram, cross, energy, frames, scores),
        *(lanes, classes, features, clips),
        K=size,
        LANES=LANES,
        num_warps=WARPS,
        enable_fp_fusion=True,
    )
    return scores


@triton.jit
def _sweep(m, K: tl.constexpr):
    """Sweep the first K pivots; also returns the log of their product.

    Each pass takes the first pivot and moves its row and column to index K - 1. So the loop need not be
    unrolled, which would make the build slow, and after K passes the order is restored.
    """
    log_det = tl.zeros_like(m[0][0])
    for _ in range(K):
        log_det += tl.log(m[0][0])
        inverse = 1 / m[0][0]
        ratios = ()
        for i in tl.static_range(1, K):
            ratios = ratios + (m[i][0] * inverse,)
        last = m[K][0] * inverse
        rows = ()
        border = ()
        for i in tl.static_range(1, K):
            row = ()
            for j in tl.static_range(1, i + 1):
                row = row + (m[i][j] - m[i][0] * ratios[j - 1],)
            rows = rows + (row,)
            border = border + (m[K][i] - m[i][0] * last,)
        m = rows + (ratios + (-inverse,), border + (last, m[K][K] - m[K][0] * last))
    return m, log_det


@triton.jit
def _load_model(state, lanes, K: tl.constexpr):
    """Minus the model's part of the quadratic form, -μ and log det Γ."""
    m = ()
    for i in tl.static_range(K):
        row = ()
        for _ in tl.static_range(i + 1):
            row = row + (tl.load(state),)
            state += lanes
        m = m + (row,)
    minus_mean = ()
    for _ in tl.static_range(K):
        minus_mean = minus_mean + (-tl.load(state),)
        state += lanes
    minus_prior, log_det = _sweep(m + (minus_mean + (tl.zeros_like(m[0][0]),),), K)
    return minus_prior, minus_mean, log_det


@triton.jit
def _compute_posterior(minus_prior, precision, gram, cross, energy, K: tl.constexpr):
    """Add one curve's part of the quadratic form, from the three pointers, and sweep."""
    m = ()
    border = ()
    for i in tl.static_range(K):
        row = ()
        for j in tl.static_range(i + 1):
            row = row + (tl.load(gram + (i * K + j)) * precision - minus_prior[i][j],)
        m = m + (row,)
        border = border + (tl.load(cross + i) * precision - minus_prior[K][i],)
    return _sweep(m + (border + (tl.load(energy) * precision - minus_prior[K][K],),), K)


@triton.jit(do_not_specialize=range(13))
def em_iteration_kernel(
    state, new_state, residual, total_frames, gram, cross, energy, frames, settings,
    lanes, classes, features, count,
    K: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    lane = tl.minimum(index, lanes - 1)  # spare lanes repeat the last one's work and store nothing
    word, feature = lane // features, lane % features
    split = word // classes
    prior, noise_floor = tl.load(settings), tl.load(settings + 1)
    noise = tl.load(residual + split * features + feature) / tl.load(total_frames + split)
    noise = tl.maximum(noise, noise_floor)
    minus_prior, minus_mean, _prior_log_det = _load_model(state + lane, lanes, K)

    zero = tl.zeros_like(noise)
    scatter = ()  # the sums over curves of E (β - μ)(β - μ)ᵀ
    offset_sum = ()  # and of β - μ
    for _ in tl.static_range(K):
        offset_sum = offset_sum + (zero,)
        scatter = scatter + (offset_sum,)
    distance = zero
    curves = zero
    member = 0
    while member < count:  # not `range`, whose bounds Triton 3.6's interpreter cannot read under recent NumPy
        clip = word * count + member
        curve = clip * features + feature
        present = (tl.load(frames + clip) > 0).to(tl.float32)
        m, _log_det = _compute_posterior(
            minus_prior, 1 / noise, gram + clip * (K * K), cross + curve * K, energy + curve, K
        )
        offset = ()
        new_offset_sum = ()
        new_scatter = ()
        for i in tl.static_range(K):
            offset = offset + ((m[K][i] + minus_mean[i]) * present,)
            new_offset_sum = new_offset_sum + (offset_sum[i] + offset[i],)
            row = ()
            for j in tl.static_range(i + 1):
                row = row + (scatter[i][j] + offset[i] * offset[j] - m[i][j] * present,)
            new_scatter = new_scatter + (row,)
        offset_sum = new_offset_sum
        scatter = new_scatter
        distance += (m[K][K] + K) * present
        curves += present
        member += 1

    inverse_count = 1 / tl.maximum(curves, 1.0)
    valid_mask = index < lanes
    state = new_state + lane  # the same array; as one argument, the loads' addresses would fill registers
    for i in tl.static_range(K):
        for j in tl.static_range(i):
            distance += 2 * minus_prior[i][j] * scatter[i][j]
            tl.store(
                state,
                (scatter[i][j] - offset_sum[i] * offset_sum[j] * inverse_count) * inverse_count,
                valid_mask,
            )
            state += lanes
        distance += minus_prior[i][i] * scatter[i][i]
        tl.store(
            state,
            (scatter[i][i] - offset_sum[i] * offset_sum[i] * inverse_count + prior) * inverse_count,
            valid_mask,
        )
        state += lanes
    for i in tl.static_range(K):
        tl.store(state, offset_sum[i] * inverse_count - minus_mean[i], valid_mask)
        state += lanes
    tl.store(state, distance * noise, valid_mask)


@triton.jit(do_not_specialize=range(11))
def score_kernel(
    state, noises, gram, cross, energy, frames, scores,
    lanes, classes, features, clips,
    K: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    lane = tl.minimum(index, lanes - 1)
    models = classes * features
    split, feature = lane // models, lane % features
    noise = tl.load(noises + split * features + feature)
    minus_prior, _, prior_log_det = _load_model(state + lane, lanes, K)
    log_noise = tl.log(6.283185307179586 * noise)
    clip = tl.program_id(1).to(tl.int64)
    while clip < clips:
        test = split * clips + clip
        curve = test * features + feature
        m, log_det = _compute_posterior(
            minus_prior, 1 / noise, gram + test * (K * K), cross + curve * K, energy + curve, K
        )
        total = m[K][K] + log_det + prior_log_det + tl.load(frames + test) * log_noise
        tl.store(scores + test * models + lane % models, -0.5 * total, index < lanes)
        clip += tl.num_programs(1)
