"""The 14-point active shape model, fitted to a lip membership map.

The fit maximises the summed log-odds of the map inside the contour, less a Gaussian prior around the start.
By Green's theorem that sum is an integral along the contour, and so is its gradient:
every side is pushed outward by the log-odds under it. An iteration therefore reads 56 points.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lipspline.checks import check_shape
from lipspline.conventions import RING_POINT_COUNT
from lipspline.errors import InputError
from lipspline.kernels.solver import Solver, Tensors
from lipspline.precision import disable_autocast, promote_to_float32
from lipspline.vision.point_model import (
    MAX_MODE_DEVIATION,
    apply_pose,
    clamp_weights,
    displace_shape,
)
from lipspline.vision.pretrained import PretrainedModule
from lipspline.vision.sampling import sample_at
from lipspline.vision.shapes import ShapeModels

SIDE_SAMPLES = 4
ODDS_OFFSET = 0.2  # added to both odds, so that no pixel is certain
STEP_DECAY = 0.25  # the step of iteration r is divided by 1 + STEP_DECAY r, to converge on sharp edges


class Settings(NamedTuple):
    """The positive numbers that `ActiveShapeModel` can learn. Scores are in squared mouth widths."""

    step: float = 0.12  # of the first iteration
    start_precision: float = 0.05  # precision of the prior around a given start, per squared deviation
    moments_precision: float = 0.0005  # the same for a start from the map's moments


class ShapeFit(NamedTuple):
    points: Tensor  # (..., 14, 2) pixels
    weights: Tensor  # (..., K) shape weights, in standard deviations


def compute_log_odds(membership: Tensor) -> Tensor:
    membership = membership.clamp(0, 1)
    return ((membership + ODDS_OFFSET) / (1 + ODDS_OFFSET - membership)).log()


def _sample_sides(ring: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Evenly spread fractions `(S, 1)` of a side, and the x and y `(N, S, P)` there on rings `(N, P, 2)`."""
    along = (torch.arange(SIDE_SAMPLES, device=ring.device, dtype=ring.dtype)[:, None] + 0.5) / SIDE_SAMPLES
    x, y = ring.movedim(-1, 0).contiguous()[:, :, None]
    return along, x.lerp(x.roll(-1, -1), along), y.lerp(y.roll(-1, -1), along)


def compute_region_gradient(membership: Tensor, shape: Tensor, pose: Tensor) -> Tensor:
    """Gradient `(N, P, 2)` of the region score of `apply_pose(shape, pose)`, all in mouth widths."""
    along, x, y = _sample_sides(apply_pose(shape, pose))
    pressure = compute_log_odds(sample_at(membership[:, None], x, y)[:, 0])
    on_first, on_second = (pressure * (1 - along)).mean(1), (pressure * along).mean(1)
    side_x, side_y = (shape.roll(-1, 1) - shape).unbind(-1)
    forces = [normal * on_first + (normal * on_second).roll(1, 1) for normal in (side_y, -side_x)]
    return torch.stack(forces, -1)


def _prepare(membership: Tensor, start: Tensor, *fixed: Tensor) -> tuple[Tensors, Tensors]:
    return [start], [membership, start, *fixed]


def _advance(index: int, state: Tensors, *context: Tensor) -> Tensors:
    """A gradient step on the points, projected onto the model, and an exact step on the prior."""
    (parameters,), (membership, start, pose, confidence, mean, basis, (step, precision)) = state, context
    gradient = compute_region_gradient(membership, displace_shape(mean, basis, parameters), pose)
    rates = step / (1 + STEP_DECAY * index) / basis.square().sum((1, 2))
    ascent = confidence[:, None] * (gradient.flatten(1) @ basis.flatten(1).T)
    return [clamp_weights((parameters + rates * (ascent + precision * start)) / (1 + rates * precision))]


def _finish(state: Tensors, *context: Tensor) -> Tensors:
    (parameters,), (_, _, pose, _, mean, basis, _) = state, context
    return [parameters, apply_pose(displace_shape(mean, basis, parameters), pose)]


def _run_kernel(iteration_count: int, *inputs: Tensor) -> Tensors:
    from lipspline.kernels.shape_fit import fit_shapes

    return fit_shapes(iteration_count, inputs, (MAX_MODE_DEVIATION, SIDE_SAMPLES, ODDS_OFFSET, STEP_DECAY))


_SOLVER = Solver(
    "region_fit", _prepare, _advance, _finish, lambda outputs, *_: outputs[:1], _run_kernel, batched=4
)


def estimate_shape_from_moments(membership: Tensor, mean: Tensor) -> Tensor:
    """The `mean` shape `(14, 2)` stretched to the centre and the spread of maps `(N, H, W)`: `(N, 14, 2)`."""
    coordinates = []
    for mass, coordinate in zip((membership.sum(1), membership.sum(2)), mean.unbind(-1), strict=True):
        mass = mass.clamp_min(0) + 1e-6
        mass = mass / mass.sum(1, keepdim=True)
        pixels = torch.arange(mass.shape[1], device=mass.device, dtype=mass.dtype)
        centre = (mass * pixels).sum(1, keepdim=True)
        variance = (mass * (pixels - centre).square()).sum(1, keepdim=True) + 1 / 12
        # An ellipse's outline has twice the variance of its area.
        coordinates.append(centre + coordinate * (2 * variance / coordinate.square().mean()).sqrt())
    return torch.stack(coordinates, -1)


class ActiveShapeModel(PretrainedModule):
    """Fits the 14-point model in `rounds` iterations. The model and the `Settings` are learnable.

    >>> ActiveShapeModel()(torch.rand(2, 30, 90, 110)).points.shape
    torch.Size([2, 30, 14, 2])
    """

    def __init__(self, shape_models: ShapeModels | None = None, rounds: int = 12) -> None:
        super().__init__()
        self.points = (shape_models or ShapeModels.default()).single_points
        self.rounds = rounds
        self.log_settings = nn.Parameter(torch.tensor(Settings()).log())

    def forward(
        self, membership: Tensor, start: Tensor | None = None, confidence: Tensor | None = None
    ) -> ShapeFit:
        """Fit a contour to each lip `membership` map `(..., H, W)` in [0, 1].

        Args:
            start: `(..., 14, 2)` pixels, the contours that initialise the fit and centre its prior. By
                default they come from the maps' moments, with a weak prior.
            confidence: `(...)` in [0, 1], the weight of each map against its start, such as the separation
                that `FCMS` reports; 1 by default. At 0 `start` is returned unchanged.
        """
        if membership.ndim < 2:
            raise InputError(f"expected membership maps (..., H, W), received {tuple(membership.shape)}")
        batch = tuple(membership.shape[:-2])
        check_shape("start", start, (*batch, RING_POINT_COUNT, 2))
        check_shape("confidence", confidence, batch)
        maps = promote_to_float32(membership).reshape(-1, *membership.shape[-2:])
        step, start_precision, moments_precision = self.log_settings.exp().to(maps)
        with disable_autocast(maps):
            mean, basis = self.points.mean.to(maps), self.points.compute_basis().to(maps)
            settings = torch.stack([step, moments_precision if start is None else start_precision])
            start = estimate_shape_from_moments(maps, mean) if start is None else start.to(maps)
            start = start.reshape(-1, RING_POINT_COUNT, 2)
            confidence = maps.new_ones(maps.shape[0]) if confidence is None else confidence.to(maps).flatten()

            pose, initial = self.points.encode_parameters(start)
            final, points = _SOLVER(self.rounds, maps, initial, pose, confidence, mean, basis, settings)
            residual = start - apply_pose(displace_shape(mean, basis, initial), pose)
            points = points + (1 - confidence[:, None, None]) * residual
        weights = final[:, 4:].reshape(*batch, len(self.points.modes))
        return ShapeFit(points.reshape(*batch, RING_POINT_COUNT, 2), weights)
