"""The point-distribution model: a mean shape, its principal modes, and a pose that places them."""

import torch
from torch import Tensor, nn

from lipspline.conventions import RIGHT_CORNER_INDEX
from lipspline.vision.contours import MOUTH_WIDTHS, compute_norm, map_to_image, map_to_patch

MAX_MODE_DEVIATION = 3.0  # standard deviations that a shape or profile weight may reach
POSE_DEVIATION = (
    0.15  # of a search's translation, scale and rotation; in mouth widths, as the norm over all points
)


def apply_pose(shapes: Tensor, pose: Tensor) -> Tensor:
    """Shapes `(..., P, 2)` in mouth widths to pixels at poses `(..., 4)`."""
    return map_to_image(shapes, pose, MOUTH_WIDTHS)


def clamp_weights(weights: Tensor) -> Tensor:
    return weights.clamp(-MAX_MODE_DEVIATION, MAX_MODE_DEVIATION)


def align_shapes(points: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
    """Procrustes alignment of `(..., P, 2)` to the centred `mean` `(P, 2)`: poses and aligned shapes.

    Each shape lands in the mean's tangent space, so its residual is orthogonal to every change of pose.
    """
    centre = points.mean(-2)
    (x, y), (mean_x, mean_y) = (points - centre[..., None, :]).unbind(-1), mean.unbind(-1)
    corner_vector = torch.stack([(mean_x * x + mean_y * y).sum(-1), (mean_x * y - mean_y * x).sum(-1)], -1)
    pose = torch.cat([centre, corner_vector / mean.square().sum()], -1)
    return pose, map_to_patch(points, pose, MOUTH_WIDTHS)


def compute_pose_directions(mean: Tensor) -> Tensor:
    """Orthonormal displacements `(4, P, 2)` of the centred `mean`: right, down, scale, rotation."""
    x, y = mean.unbind(-1)
    one, zero = torch.ones_like(x), torch.zeros_like(x)
    directions = torch.stack([torch.stack(xy, -1) for xy in ((one, zero), (zero, one), (x, y), (-y, x))])
    return directions / compute_norm(directions.flatten(1))[:, None, None]


def compute_procrustes_mean(points: Tensor, weights: Tensor) -> Tensor:
    """Mean `(P, 2)` of shapes `(N, P, 2)` whose `weights` `(N,)` sum to 1: centred, horizontal, width 1."""
    mean = points[0]
    for _ in range(8):
        corners = torch.cat([mean.mean(0), mean[RIGHT_CORNER_INDEX] - mean[0]])
        horizontal = map_to_patch(mean, corners, MOUTH_WIDTHS)
        mean = (weights[:, None, None] * align_shapes(points, horizontal)[1]).sum(0)
    return horizontal


class PrincipalModes(nn.Module):
    """A `mean` `(...)`, orthonormal `modes` `(K, ...)` and the standard `deviations` `(K,)` along them."""

    deviations: Tensor

    def __init__(self, mean: Tensor, modes: Tensor, deviations: Tensor) -> None:
        super().__init__()
        self.mean = nn.Parameter(mean.clone())
        self.modes = nn.Parameter(modes.clone())
        self.register_buffer("deviations", deviations.clone())

    def project(self, values: Tensor) -> Tensor:
        """Weights `(..., K)` of `values`, in standard deviations and not clamped."""
        offsets = (values - self.mean.to(values)).flatten(-self.mean.ndim)
        return offsets @ (self.modes.flatten(1) / self.deviations[:, None]).to(values).T

    def reconstruct(self, weights: Tensor) -> Tensor:
        """The values that `weights` `(..., K)` encode."""
        offsets = weights @ (self.modes.flatten(1) * self.deviations[:, None]).to(weights)
        return self.mean.to(weights) + offsets.unflatten(-1, self.mean.shape)

    def compute_covariance(self) -> Tensor:
        """The covariance of the flattened values that the modes keep."""
        scaled = self.modes.flatten(1) * self.deviations[:, None]
        return scaled.T @ scaled


class PointModel(PrincipalModes):
    """Lip shapes `(P, 2)` in mouth widths. P is 14 for the outer contour and 28 with the inner one."""

    def encode(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Poses `(..., 4)` and shape weights `(..., K)`, not clamped, of pixels `(..., P, 2)`."""
        pose, aligned = align_shapes(points, self.mean.to(points))
        return pose, self.project(aligned)

    def decode(self, pose: Tensor, weights: Tensor) -> Tensor:
        """Pixels `(..., P, 2)` of poses `(..., 4)` and shape weights `(..., K)`."""
        return apply_pose(self.reconstruct(weights), pose)

    def compute_basis(self) -> Tensor:
        """What one deviation of each search parameter adds to the mean, `(4 + K, P, 2)`.

        Four changes of pose come before the modes. All are orthogonal, and a shape is linear in them.
        """
        pose = POSE_DEVIATION * compute_pose_directions(self.mean)
        return torch.cat([pose, self.modes * self.deviations[:, None, None]])

    def encode_parameters(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Poses `(..., 4)` and parameters `(..., 4 + K)` of the allowed shapes nearest to `points`."""
        pose, weights = self.encode(points)
        return pose, torch.cat([torch.zeros_like(pose), clamp_weights(weights)], -1)

    def make_mode_shapes(self, deviations: float = 2.0) -> Tensor:
        """For a plot, `(K, 3, P, 2)`: each mode at minus, zero and plus `deviations`. y points down."""
        steps = deviations * torch.eye(len(self.modes)).to(self.mean)
        return self.reconstruct(torch.stack([-steps, 0 * steps, steps], 1)).detach()


def displace_shape(mean: Tensor, basis: Tensor, parameters: Tensor) -> Tensor:
    """The shapes `(..., P, 2)`, in mouth widths, of search `parameters` `(..., 4 + K)`."""
    return mean + (parameters @ basis.flatten(1)).unflatten(-1, mean.shape)
