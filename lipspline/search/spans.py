"""The span scorer: kernel ridge regression from a window's curve to its word, or to no word."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.search.frames import Frames, Lattice, Spans, iter_curves, make_curve_matrix
from lipspline.words.basis import bspline_basis
from lipspline.words.chunks import concatenate_fields, index_fields, make_batch_slices
from lipspline.words.default.warped import WarpedSplineClassifier, level_curves
from lipspline.words.default.warps import CURVE_SIZE, ORDER, Curves

_DIRECTION_COUNT = 24  # Feature directions of the embedding.
_VISIBLE_FRACTION = 0.87  # of a window. Its end counts least, and a stream does not wait for it.
_RIDGE = 0.1
_JITTER, _MAX_COPY_COUNT = 0.06, 6  # The deviation of a copy's ends, as a fraction of its window.
_MISALIGNMENTS = ((0, 0.55), (0.45, 1), (-0.35, 0.65), (0.35, 1.35))  # Starts and ends, likewise.
# Fractions of the support vectors: positives, then random, nearest and highest-scoring negatives.
_POSITIVE_FRACTION, _RANDOM_FRACTION, _NEAREST_FRACTION, _MINED_FRACTION = 0.55, 0.25, 0.12, 0.08
_MIN_OUTPUT = 0.08  # A span with a lower regression output scores below no word.


class Points(NamedTuple):
    directions: Tensor  # (N, k × D) unit vectors
    log_duration: Tensor  # (N,)


class Embedding(NamedTuple):
    """The word model's whitened space, reduced to the directions in which its words move."""

    variance: Tensor  # (F,)
    time: Tensor  # (k, CURVE_SIZE)
    feature: Tensor  # (F, D)
    centre: Tensor  # (k, D)

    def embed(self, curves: Curves) -> Points:
        reduced = level_curves(curves.coefficients, self.variance) @ self.feature
        return Points(F.normalize((self.time @ reduced - self.centre).flatten(1), dim=1), curves.log_duration)


def _make_time_map(start: float, end: float, device: torch.device, limit: float = 1.0) -> Tensor:
    """The matrix from a curve to its part from `start` to `end`, constant outside 0 to `limit`."""
    sample_count = 3 * CURVE_SIZE
    times = start + (end - start) * (torch.arange(sample_count) + 0.5) / sample_count
    return make_curve_matrix(bspline_basis(times.clamp_max(limit), ORDER, CURVE_SIZE - ORDER)).to(device)


def get_time_whitening(classifier: WarpedSplineClassifier) -> Tensor:
    """The classifier's map `(k, CURVE_SIZE)` over time, for no warp."""
    return classifier.warps[0, classifier.warp_prior.argmax()]


def make_embedding(classifier: WarpedSplineClassifier) -> Embedding:
    rows = classifier.word_means[0].flatten(0, 1)
    scatter = rows.T @ rows
    variances, directions = torch.linalg.eigh((scatter / scatter.diagonal().mean().clamp_min(1e-12)).double())
    gains = (variances.clamp_min(0) / (variances + 1)).sqrt()
    projection = (directions * gains)[:, -_DIRECTION_COUNT:].to(rows)
    time = get_time_whitening(classifier) @ _make_time_map(0, 1, rows.device, _VISIBLE_FRACTION)
    return Embedding(
        classifier.variance[0], time, classifier.feature[0] @ projection, classifier.centre[0] @ projection
    )


def embed_windows(embedding: Embedding, frames: Frames, windows: Spans, lattice: Lattice) -> Points:
    """The points of one or more `windows`, in their order."""
    batches = [
        (indices, embedding.embed(curves)) for indices, curves in iter_curves(frames, windows, lattice)
    ]
    order = torch.cat([indices for indices, _ in batches]).argsort()
    return index_fields(concatenate_fields(points for _, points in batches), order)


def _compute_kernel(points: Points, supports: Points) -> Tensor:
    distances = (points.log_duration[:, None] - supports.log_duration).square_().add_(1)
    return torch.addmm(distances, points.directions, supports.directions.T, beta=-1).exp_()


class SpanScorer(NamedTuple):
    embedding: Embedding
    supports: Points
    coefficients: Tensor  # (M, C + 1); the last column is for the examples to ignore.

    def regress(self, points: Points) -> Tensor:
        """`(N, C + 1)`: about 1 for a well-aligned example of the word, and 0 for anything else."""
        batches = make_batch_slices(len(points.directions), len(self.coefficients), self.coefficients)
        kernels = (_compute_kernel(index_fields(points, batch), self.supports) for batch in batches)
        return torch.cat([kernel @ self.coefficients for kernel in kernels])

    def score_spans(self, frames: Frames, spans: Spans, lattice: Lattice) -> Tensor:
        """`(N, C)`. The outputs are squared, so that one good span beats two poor ones."""
        outputs = self.coefficients.new_empty(len(spans.start), self.coefficients.shape[1])
        hidden_count = max(0, lattice.margin - lattice.look_ahead)
        for indices, curves in iter_curves(frames, spans.extend(lattice.margin), lattice, hidden_count):
            outputs[indices] = self.regress(self.embedding.embed(curves))
        return (outputs * outputs.abs())[:, :-1] - _MIN_OUTPUT**2


def _augment(
    embedding: Embedding, curves: Curves, copy_count: int, generator: torch.Generator
) -> tuple[Points, Points]:
    """Copies of `curves` with jittered ends, and misaligned copies as negatives."""
    device, coefficients = curves.coefficients.device, curves.coefficients
    jitters = (_JITTER * torch.randn(copy_count - 1, 2, generator=generator)).tolist()
    copies = [_make_time_map(start, 1 + end, device) @ coefficients for start, end in jitters]
    negatives = [_make_time_map(start, end, device) @ coefficients for start, end in _MISALIGNMENTS]

    def embed_all(groups: list[Tensor]) -> Points:
        return concatenate_fields(embedding.embed(Curves(group, curves.log_duration)) for group in groups)

    return embed_all([coefficients, *copies]), embed_all(negatives)


def fit_span_scorer(
    embedding: Embedding,
    curves: Curves,
    labels: Tensor,
    word_count: int,
    negatives: list[Points],
    support_count: int,
    generator: torch.Generator,
) -> SpanScorer:
    """Fit `curves` against `negatives` and augmented curves, with about `support_count` support vectors.

    The `labels` of the examples to ignore are `word_count`.
    """
    copy_count = min(_MAX_COPY_COUNT, max(1, int(_POSITIVE_FRACTION * support_count / len(labels))))
    positives, augmented = _augment(embedding, curves, copy_count, generator)
    pool = concatenate_fields([*negatives, augmented])
    targets = F.one_hot(labels, word_count + 1).to(curves.coefficients).repeat(copy_count, 1)
    is_chosen = torch.zeros_like(pool.log_duration, dtype=torch.bool)

    def choose_negatives(priorities: Tensor, fraction: float) -> None:
        count = min(len(priorities), int(fraction * support_count))
        is_chosen[priorities.where(~is_chosen, -torch.inf).topk(count).indices] = True

    def solve() -> SpanScorer:
        supports = concatenate_fields([positives, index_fields(pool, is_chosen)])
        kernel = _compute_kernel(supports, supports)
        kernel.diagonal().add_(_RIDGE)
        all_targets = F.pad(targets, (0, 0, 0, len(kernel) - len(targets)))
        return SpanScorer(
            embedding, supports, torch.cholesky_solve(all_targets, torch.linalg.cholesky(kernel))
        )

    word_means = F.normalize(targets.T @ positives.directions, dim=1)
    choose_negatives(torch.rand(len(is_chosen), generator=generator).to(labels.device), _RANDOM_FRACTION)
    choose_negatives((pool.directions @ word_means[:-1].T).amax(1), _NEAREST_FRACTION)
    if not is_chosen.all():
        choose_negatives(solve().regress(pool)[:, :-1].amax(1), _MINED_FRACTION)
    return solve()


def reconstruct_word_curves(classifier: WarpedSplineClassifier) -> Curves:
    """A curve near each word's mean, in place of the training clips of a model that does not keep them."""
    inverse_time = torch.linalg.pinv(get_time_whitening(classifier), rtol=0.02)
    inverse_feature = torch.linalg.pinv(classifier.feature[0])
    curves = inverse_time @ classifier.word_means[0] @ inverse_feature
    curves = curves / curves.square().mean((1, 2), keepdim=True).sqrt().clamp_min(1e-12)
    curves = curves + inverse_time @ classifier.centre[0] @ inverse_feature
    return Curves(curves * classifier.variance[0].sqrt(), classifier.log_duration[0])
