"""Clips as spline curves over the spoken part of their time, and the warps of that time."""

from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS
from lipspline.solving import solve_definite
from lipspline.words.basis import bspline_basis
from lipspline.words.chunks import concatenate_fields, index_fields, make_batch_slices
from lipspline.words.sequences import FeatureSequence, compute_clip_means, get_time_span

ORDER = 4
CURVE_SIZE = 20  # coefficients of a clip's curve: enough that warping it is lossless
_PROBE_COUNT = 64  # times in a clip at which its speed is measured
_SPEED_WINDOW_SECONDS = 0.06
_SPEECH_THRESHOLD = 0.2  # squared speed, as a fraction of the clip's maximum, that counts as speech
_BURST_SECONDS = 0.25  # over which movement is summed to locate the word
# Between these lengths of a pause, the weight of the movement beyond it falls from 1 to 0.
_MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 0.3, 0.45
_FADE_SLOPE = 20  # a frame's weight fades out over 1 / this of the span, beyond each of its ends
_ROUGHNESS = 2e-3  # the penalty on differences between a curve's coefficients
_SHIFT, _BEND = 0.1, 0.1  # of a warp, in durations
_WARP_SAMPLES = 60


class Curves(NamedTuple):
    coefficients: Tensor  # (N, CURVE_SIZE, F), about the clip's mean
    log_duration: Tensor  # (N,) log seconds


def compute_frame_span(clips: FeatureSequence) -> tuple[Tensor, Tensor]:
    """Start and end `(N, 1)` with half a frame more at each, so that they agree between frame rates."""
    first, last = get_time_span(clips)
    steps = (clips.weights > 0).sum(1, keepdim=True) - 1
    half = ((last - first) / steps.clamp_min(1)).where(last > first, 1 / DEFAULT_FPS) / 2
    return first - half, last + half


def _make_window(distances: Tensor, weights: Tensor) -> Tensor:
    """`weights` × exp(-`distances`), summing to 1. Far frames are clamped above denormals, which are slow."""
    nearest = distances.where(weights > 0, 1e12).amin(-1, keepdim=True)
    window = (nearest - distances).clamp(-30, 0).exp() * weights
    return window / window.sum(-1, keepdim=True).clamp_min(1e-12)


def _find_main_burst(speed: Tensor, moving: Tensor, probes: Tensor) -> Tensor:
    """1 at the `probes` `(N, P)` that no pause divides from the clip's largest burst of movement, else 0."""
    near = (1 - ((probes[:, None] - probes[..., None]) / (2 * _BURST_SECONDS)).square()).relu()
    peak = (near * speed[:, None].sqrt()).sum(2).argmax(1, keepdim=True)
    silence = ((1 - moving.sqrt()) * (probes[:, 1:2] - probes[:, :1])).cumsum(1)
    pause = (silence - silence.gather(1, peak)).abs()
    return ((_MAX_PAUSE_SECONDS - pause) / (_MAX_PAUSE_SECONDS - _MIN_PAUSE_SECONDS)).clamp(0, 1)


def _compute_running_max(values: Tensor) -> Tensor:
    """`cummax` along `values` `(N, P)`, which are not negative. ONNX has no such op."""
    if torch.compiler.is_compiling():
        return values[:, None].expand(-1, values.shape[1], -1).tril().amax(2)
    return values.cummax(1).values


def find_spoken_span(clips: FeatureSequence, margin: float) -> tuple[Tensor, Tensor]:
    """Start and end `(N, 1)` of each clip, less any silence beyond `margin` seconds from the movement.

    Trimming closer, as Wang's end points do, loses the small first and last movements of a word.
    """
    start, end = compute_frame_span(clips)
    centred = (clips.features - compute_clip_means(clips)[:, None]) * (clips.weights > 0)[..., None]
    energy = (centred.square() * clips.weights[..., None]).sum(1, keepdim=True)
    rounding = 1e-10 * clips.features.square().sum(1, keepdim=True) + 1e-20
    probes = torch.lerp(
        start, end, torch.linspace(0, 1, _PROBE_COUNT, dtype=start.dtype, device=start.device)
    )
    lag = (clips.times[:, None] - probes[..., None]) / _SPEED_WINDOW_SECONDS  # (N, probes, T)
    after, before = (_make_window((lag - side).square() / 2, clips.weights[:, None]) for side in (1, -1))
    speed = ((after - before) @ (centred * (energy + rounding).rsqrt())).square().sum(-1) + 1e-12
    moving = (speed / (_SPEECH_THRESHOLD * speed.amax(1, keepdim=True))).clamp_max(1).square()
    moving = moving * _find_main_burst(speed, moving, probes)
    lead, trail = (1 - _compute_running_max(side).mean(1, keepdim=True) for side in (moving, moving.flip(1)))
    return start + (lead * (end - start) - margin).relu(), end - (trail * (end - start) - margin).relu()


def make_smoother(basis: Tensor, weights: Tensor, smoothing: float) -> Tensor:
    """The matrix `(..., k, T)` from values to their penalised least-squares spline; `weights` sum to 1."""
    identity = torch.eye(basis.shape[-1], dtype=basis.dtype, device=basis.device)
    step = identity.diff(dim=0)
    weighted = (basis * weights[..., None]).mT
    return solve_definite(weighted @ basis + smoothing * step.T @ step + 1e-6 * identity, weighted)


def fit_curves(clips: FeatureSequence, margin: float | None) -> Curves:
    """Fit each clip's curve over `find_spoken_span`, or over all of it if `margin` is None."""
    clip_count, frame_count, feature_count = clips.features.shape
    batches = make_batch_slices(clip_count, max(frame_count, _PROBE_COUNT) * feature_count, clips.features)
    return concatenate_fields(_fit_curves(index_fields(clips, batch), margin) for batch in batches)


def _fit_curves(clips: FeatureSequence, margin: float | None) -> Curves:
    start, end = compute_frame_span(clips) if margin is None else find_spoken_span(clips, margin)
    return fit_span_curves(clips, start, end)


def fit_span_curves(clips: FeatureSequence, start: Tensor, end: Tensor) -> Curves:
    """Each clip's curve from `start` to `end`, `(N, 1)` seconds. It is constant outside the frames."""
    times = (clips.times - start) / (end - start)
    weights = clips.weights * (1 + _FADE_SLOPE * times.minimum(1 - times)).clamp(0, 1)
    weights = weights / weights.sum(1, keepdim=True).clamp_min(1e-12)
    centred = clips.features - compute_clip_means(FeatureSequence(clips.features, times, weights))[:, None]
    basis = bspline_basis(times, ORDER, CURVE_SIZE - ORDER)
    return Curves(make_smoother(basis, weights, _ROUGHNESS) @ centred, (end - start)[:, 0].log())


def make_warp_matrices(size: int, levels: int) -> tuple[Tensor, Tensor]:
    """Matrices `(W, size, CURVE_SIZE)` from a curve to its W = levels³ warps, and their log priors `(W,)`.

    A warp moves the start, moves the end and bends the middle. It is linear in the coefficients, so the
    warped curves never need to be formed.
    """
    steps = (2 * torch.arange(levels, dtype=torch.float64) - levels + 1) / max(levels - 1, 1)
    grid = torch.cartesian_prod(steps, steps, steps)
    start, end, bend = grid.T[..., None]
    times = (torch.arange(_WARP_SAMPLES, dtype=torch.float64) + 0.5) / _WARP_SAMPLES
    warped = times + _SHIFT * (start * (1 - times) + end * times) + _BEND * bend * 4 * times * (1 - times)
    weights = torch.ones_like(times) / len(times)
    refit = make_smoother(bspline_basis(times, ORDER, size - ORDER), weights, _ROUGHNESS)
    log_prior = (-grid.square().sum(1) / 2).log_softmax(0)
    return refit @ bspline_basis(warped, ORDER, CURVE_SIZE - ORDER), log_prior
