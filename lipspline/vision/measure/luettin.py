"""Lip tracking by intensity profiles, and its features: Luettin, Thacker and Beet (1996), sections 2, 3."""

from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from lipspline.conventions import RING_POINT_COUNT
from lipspline.errors import InputError
from lipspline.kernels import needs_gradient
from lipspline.precision import disable_autocast
from lipspline.solving import solve_definite
from lipspline.vision.contours import compute_mouth_pose, compute_norm, map_to_image, map_to_patch
from lipspline.vision.measure.interface import (
    PAPER_LOOK_AHEAD,
    PAPER_POSE_WINDOW,
    FeatureModule,
    TracedFrames,
)
from lipspline.vision.point_model import PointModel, apply_pose, clamp_weights, displace_shape
from lipspline.vision.sampling import make_constant_vector, to_grey
from lipspline.vision.shapes import PROFILE_VIEW, ProfileModel, ShapeModels, sample_profiles
from lipspline.vision.timeline import Window

Search = Literal["auto", "simplex", "gradient"]

# A short search is biased toward its initial simplex, so it restarts with the mirrored one.
_SIMPLEX_SIZES, _SIMPLEX_ITERATIONS = (0.3, -0.3), 20  # sizes are in standard deviations
_OFFSET_WINDOW = Window(0.22, PAPER_LOOK_AHEAD)
_GRADIENT_SIZE, _GRADIENT_STEPS = 0.2, 4
_PRIOR_WEIGHT = 0.03  # the mean squared residual that one squared deviation from the anchor costs


class ProfileSearch(nn.Module):
    """Moves one point model to where its profile model explains the image best.

    A search varies the offsets of the parameters of `PointModel.moves` from those of an anchor, the learned
    tracker's contour. Its cost is the profiles' mean squared residual plus a Gaussian prior on the offsets.
    """

    def __init__(self, points: PointModel, profiles: ProfileModel) -> None:
        super().__init__()
        self.points, self.profiles = points, profiles

    def list_feature_names(self, prefix: str) -> list[str]:
        modes = [f"mode{index + 1}" for index in range(len(self.points.modes))]
        profiles = [f"profile{index + 1}" for index in range(len(self.profiles.modes))]
        return [f"{prefix}.{name}" for name in (*modes, "scale", *profiles)]

    def forward(
        self, patches: Tensor, anchors: Tensor, simplex: bool, smooth: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """The contours `(N, P, 2)` found in patches `(N, 1, h, w)`, and their profile weights.

        All frames are searched at once. `smooth` then filters the simplex's noise from their offsets.
        """
        basis = self.points.compute_basis().to(anchors)
        pose, anchor = self.points.encode_parameters(anchors)
        residuals = partial(self._compute_residuals, basis, patches, pose, anchor)
        offsets = torch.zeros_like(anchor)
        if simplex:
            with torch.no_grad():
                for size in _SIMPLEX_SIZES:
                    offsets = minimise_nelder_mead(
                        lambda trials: residuals(trials).square().sum(-1), offsets, size, _SIMPLEX_ITERATIONS
                    )
                offsets = smooth(offsets)
        else:
            offsets = minimise_gauss_newton(residuals, offsets, _GRADIENT_SIZE, _GRADIENT_STEPS)
        contours = self._make_contours(basis, pose, anchor + offsets)
        return contours, self.profiles.decompose(sample_profiles(patches, contours))[0]

    def _make_contours(self, basis: Tensor, pose: Tensor, parameters: Tensor) -> Tensor:
        return apply_pose(displace_shape(self.points.mean.to(basis), basis, clamp_weights(parameters)), pose)

    def _compute_residuals(
        self, basis: Tensor, patches: Tensor, pose: Tensor, anchor: Tensor, offsets: Tensor
    ) -> Tensor:
        """`(N, M, R)`, whose squares sum to the cost of M candidate `offsets` `(N, M, D)` in each frame."""
        contours = self._make_contours(basis, pose[:, None], anchor[:, None] + offsets)
        unexplained = self.profiles.decompose(sample_profiles(patches, contours))[1]
        return torch.cat([unexplained * unexplained.shape[-1] ** -0.5, offsets * _PRIOR_WEIGHT**0.5], -1)


class LuettinFeatures(FeatureModule):
    """Tracks the single and the double contour model through grey or RGB clips, and measures both.

    Each model gives its shape weights, the logarithm of its scale, and its profile weights. Weights are in
    standard deviations.

    Args:
        search: "simplex" is the paper's, and passes no gradient through the search. "gradient" lowers the
            same cost differentiably. "auto" takes it when an input needs a gradient or the module is being
            compiled, and the simplex otherwise.
    """

    pose_window = PAPER_POSE_WINDOW

    def __init__(self, shape_models: ShapeModels | None = None, search: Search = "auto") -> None:
        super().__init__()
        if search not in ("auto", "simplex", "gradient"):
            raise InputError(f"search: expected auto, simplex or gradient, received {search!r}")
        models = shape_models or ShapeModels.default()
        self.single_contour = ProfileSearch(models.single_points, models.single_profiles)
        self.double_contour = ProfileSearch(models.double_points, models.double_profiles)
        self.search = search
        self.feature_names = (
            *self.single_contour.list_feature_names("single"),
            *self.double_contour.list_feature_names("double"),
        )

    def forward(self, traced: TracedFrames) -> tuple[Tensor, Tensor, Tensor]:
        """The contours that it gives are the double model's."""
        crops, outer, inner, weights, timeline = traced
        differentiable = needs_gradient(crops.pixels, outer, inner) or torch.compiler.is_compiling()
        simplex = self.search == "simplex" or (self.search == "auto" and not differentiable)

        def smooth(offsets: Tensor) -> Tensor:
            return timeline.mean(offsets.unflatten(0, weights.shape), weights, _OFFSET_WINDOW).flatten(0, 1)

        with disable_autocast(outer):
            shapes = traced.concatenate_rings(self.double_contour.points.mean).flatten(0, 1)
            pose = compute_mouth_pose(shapes[:, :RING_POINT_COUNT])
            patches = to_grey(crops.sample_patches(pose, PROFILE_VIEW))
            anchors = map_to_patch(shapes, pose, PROFILE_VIEW)
            columns = []
            for model in (self.single_contour, self.double_contour):
                model_anchors = anchors[:, : len(model.points.mean)]
                contours, profile_weights = model(patches, model_anchors, simplex, smooth)
                contours = map_to_image(contours, pose, PROFILE_VIEW)
                fitted_pose, shape_weights = model.points.encode(contours)
                scale = compute_norm(fitted_pose[..., None, 2:]).clamp_min(1).log()
                columns += [clamp_weights(shape_weights), scale, profile_weights]
        valid_mask = (weights > 0)[..., None]
        features = torch.cat(columns, -1).unflatten(0, weights.shape).where(valid_mask, 0)
        contours = contours.unflatten(0, weights.shape)
        contours = contours.where(valid_mask[..., None], torch.cat([outer, inner], -2))
        return features, contours[:, :, :RING_POINT_COUNT], contours[:, :, RING_POINT_COUNT:]


def minimise_nelder_mead(
    cost: Callable[[Tensor], Tensor], start: Tensor, size: Tensor | float, iterations: int
) -> Tensor:
    """Nelder and Mead's search from each row of `start` `(N, D)`; returns the best vertices `(N, D)`.

    `cost` maps candidates `(N, M, D)` to `(N, M)`. The first simplex reaches `size` along each axis. Where
    the textbook shrinks the whole simplex, which would cost every row D evaluations, this one keeps the
    contracted vertex. On a strictly convex cost the two take the same steps.
    """
    dimensions = start.shape[1]
    vertices = _make_simplex(start, size)
    costs = cost(vertices)
    # Reflection, expansion, outside contraction and inside contraction
    coefficients = make_constant_vector(start, 1, 2, 0.5, -0.5)[:, None]
    for _ in range(iterations):
        ranked, order = costs.sort(dim=1, stable=True)
        best, second_worst, worst = ranked[:, :1], ranked[:, -2:-1], ranked[:, -1:]
        worst_index = order[:, -1:, None].expand(-1, 1, dimensions)
        worst_vertex = vertices.gather(1, worst_index)
        centroid = (vertices.sum(1, keepdim=True) - worst_vertex) / dimensions

        # All four candidates are tried at once, as a second call costs more than three spare evaluations.
        candidates = torch.addcmul(centroid, coefficients, centroid - worst_vertex)
        candidate_costs = cost(candidates)
        reflected = candidate_costs[:, :1]
        other = 3 - (reflected < worst).long() - (reflected < best).long()
        beats_other = reflected <= candidate_costs.gather(1, other)
        keep = (reflected < second_worst) & ((reflected >= best) | beats_other)
        chosen = other.masked_fill(keep, 0)
        vertices = vertices.scatter(1, worst_index, candidates.take_along_dim(chosen[..., None], 1))
        costs = costs.scatter(1, order[:, -1:], candidate_costs.gather(1, chosen))
    return vertices.gather(1, costs.argmin(1)[:, None, None].expand(-1, 1, dimensions))[:, 0]


def minimise_gauss_newton(
    residuals: Callable[[Tensor], Tensor], start: Tensor, size: float, steps: int
) -> Tensor:
    """Lower the summed squares of `residuals`, `(N, M, D)` to `(N, M, R)`, from each row of `start` `(N, D)`.

    The Jacobian is a difference over `size`, so that differentiating the result needs first derivatives
    only. It must have full rank, as it does when the residuals include a prior.
    """
    for step in range(steps):
        signed = size if step % 2 else -size  # alternating sides cancels the bias of one-sided differences
        values = residuals(_make_simplex(start, signed))
        jacobian = (values[:, 1:] - values[:, :1]) / signed  # (N, D, R)
        change = solve_definite(jacobian @ jacobian.mT, jacobian @ values[:, :1].mT)
        start = start - change[..., 0]
    return start


def _make_simplex(start: Tensor, size: Tensor | float) -> Tensor:
    """`(N, 1 + D, D)`: each row of `start`, then that row moved by `size` along each axis."""
    axes = torch.eye(start.shape[1], device=start.device, dtype=start.dtype)
    return torch.cat([start[:, None], start[:, None] + size * axes], 1)
