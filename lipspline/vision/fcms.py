"""Fuzzy c-means with an elliptical shape function (FCMS): how much each pixel belongs to the lips.

There are two clusters and the fuzziness is 2. With t a pixel's colour along the lip/skin discriminant (0 at
the skin's centroid, 1 at the lips') and ρ its squared radius in the lips' ellipse, the dissimilarities are

    lip: (1 - t)² + α₁ ρ⁵        skin: t² + α₂ ρ⁻³

and each iteration re-estimates the centroids, the discriminant and the ellipse. It reads a fixed number
of samples in a disc around the initial ellipse, so the skin is the skin next to the lips, and its cost does
not depend on the image's size. The final memberships are then computed for every pixel.

An ellipse `(..., 5)` is its centre x, y and two semi-axes in pixels, then the first axis's angle in radians.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lipspline.conventions import RIGHT_CORNER_INDEX
from lipspline.errors import InputError
from lipspline.kernels.solver import Solver, Tensors
from lipspline.precision import disable_autocast, promote_to_float32
from lipspline.vision.contours import compute_norm, compute_polygon_area
from lipspline.vision.pretrained import PretrainedModule
from lipspline.vision.sampling import make_constant_vector, sample_at

SAMPLE_COUNT = 512
DISC_RADIUS = 1.8  # radius of the sampled disc, in start ellipses
RING_START = 1.5  # squared radius beyond which samples give the skin's redness, for the teeth mask
LOG_OFFSET = 0.05  # added before the logarithm, so that black has no colour
TEETH_EDGE = 0.02  # how softly samples less red than the skin leave the lip centroid
RADIUS_FLOOR, RADIUS_CEILING = 0.02, 50.0  # keep the powers of ρ finite
_HALF_SEPARATION = 4.0  # the squared Mahalanobis gap between the centroids that counts as 0.5
_CPU_CHUNK_PIXELS = 2**17  # intermediates of this size stay in cache


class Settings(NamedTuple):
    """The positive numbers that `FCMS` can learn."""

    lip_shape_weight: float = 0.06  # α₁
    skin_shape_weight: float = 0.02  # α₂
    centre_prior: float = 0.4  # weight of the start ellipse's centre, relative to that of the memberships
    axes_prior: float = 4.0  # the same for its axes
    colour_noise: float = 0.025  # standard deviation of a log colour ratio within any cluster, at least
    min_gap: float = 0.1  # colour fades out as the squared Mahalanobis gap falls below this


class Segmentation(NamedTuple):
    membership: Tensor  # (..., H, W) in [0, 1]
    separation: Tensor  # (...) in [0, 1): how well colour tells lips from skin; 0 on grey


class FCMS(PretrainedModule):
    """Segments the lips in `rounds` iterations. Its `Settings` are learnable.

    >>> FCMS()(torch.rand(2, 30, 3, 90, 110)).membership.shape
    torch.Size([2, 30, 90, 110])
    """

    def __init__(self, rounds: int = 10) -> None:
        super().__init__()
        self.rounds = rounds
        self.log_settings = nn.Parameter(torch.tensor(Settings()).log())

    def forward(self, images: Tensor, ellipse: Tensor | None = None) -> Segmentation:
        """Segment RGB `images` `(..., 3, H, W)` in [0, 1], starting from `ellipse` `(..., 5)`.

        The default ellipse suits mouth crops: it is centred, and a little over half as wide as the image.
        """
        if images.ndim < 3 or images.shape[-3] != 3 or not images.is_floating_point():
            actual = f"{images.dtype} {tuple(images.shape)}"
            raise InputError(f"expected float images (..., 3, H, W), received {actual}")
        batch, (height, width) = images.shape[:-3], images.shape[-2:]
        images = promote_to_float32(images).reshape(-1, 3, height, width)
        if ellipse is None:
            centre = (width - 1) / 2, (height - 1) / 2
            ellipse = make_constant_vector(images, *centre, 0.28 * width, 0.13 * width, 0.0)
        elif ellipse.shape not in ((5,), (*batch, 5)):
            raise InputError(f"expected ellipses {(*batch, 5)}, received {tuple(ellipse.shape)}")
        ellipse = ellipse.to(images).reshape(-1, 5).expand(images.shape[0], 5)
        ellipse = torch.cat([ellipse[:, :2], ellipse[:, 2:4].clamp_min(0.5), ellipse[:, 4:]], 1)
        settings = self.log_settings.exp().to(images)
        with disable_autocast(images):
            state, membership = _SOLVER(self.rounds, images, ellipse, settings, _make_disc(images))
        separation = state[:, -1] / (state[:, -1] + _HALF_SEPARATION)
        return Segmentation(membership.reshape(*batch, height, width), separation.reshape(batch))


def fit_ellipse(outer: Tensor) -> Tensor:
    """The ellipse `(..., 5)` with the direction, the area and nearly the width of the ring `(..., 14, 2)`."""
    corner_vector = outer[..., RIGHT_CORNER_INDEX, :] - outer[..., 0, :]
    major = 0.46 * compute_norm(corner_vector)  # the corners lie outside the ellipse
    minor = (compute_polygon_area(outer) / (math.pi * major)).maximum(0.1 * major)
    angle = torch.atan2(corner_vector[..., 1], corner_vector[..., 0] + 1e-6)
    return torch.cat([outer.mean(-2), torch.stack([major, minor, angle], -1)], -1)


def compute_log_colour_ratios(images: Tensor) -> tuple[Tensor, Tensor]:
    """log R/G and log B/G, each `(N, ...)`, of `(N, 3, ...)`. Both are invariant to shading."""
    red, green, blue = (images.clamp_min(0) + LOG_OFFSET).unbind(1)
    return (red / green).log(), (blue / green).log()


def _make_disc(like: Tensor) -> Tensor:
    """x and y `(2, SAMPLES)` on a sunflower spiral, which covers the disc evenly."""
    index = torch.arange(SAMPLE_COUNT, device=like.device, dtype=like.dtype)
    radius = DISC_RADIUS * ((index + 0.5) / SAMPLE_COUNT).sqrt()
    angle = (index * 377 % 987) * (2 * math.pi / 987)  # the golden angle, exact in float32
    return radius * torch.stack([angle.cos(), angle.sin()])


# The solver works where the start ellipse is the unit circle. Its state (N, 9) is the ellipse's centre x, y
# and quadratic form xx, xy, yy; the weights of the two colour ratios in t, and its offset; the squared gap.


def _prepare(images: Tensor, ellipse: Tensor, settings: Tensor, disc: Tensor) -> tuple[Tensors, Tensors]:
    x, y = disc
    centre_x, centre_y, major, minor, angle = ellipse[..., None].unbind(1)
    cos, sin = angle.cos(), angle.sin()
    image_x = centre_x + major * cos * x - minor * sin * y
    image_y = centre_y + major * sin * x + minor * cos * y
    red, blue = compute_log_colour_ratios(sample_at(images, image_x, image_y))
    ring = (x * x + y * y > RING_START).to(x)
    skin_red = (red * ring).sum(-1, keepdim=True) / ring.sum()
    not_teeth = ((red - skin_red) / TEETH_EDGE + 2).sigmoid()
    first = make_constant_vector(images, 0, 0, 1, 0, 1, 0, 0, 0.5, 0).expand(images.shape[0], -1)
    return [first], [images, ellipse, settings, disc, red, blue, not_teeth]


def _compute_membership(
    state: Tensor, x: Tensor, y: Tensor, red: Tensor, blue: Tensor, settings: Tensor
) -> Tensor:
    """`state` is `(9, N, 1)`; the pixels' coordinates and colours broadcast to `(N, pixels)`."""
    centre_x, centre_y, xx, xy, yy, red_weight, blue_weight, offset, _ = state
    x, y = x - centre_x, y - centre_y
    radius = (x * (xx * x + xy * y) + yy * y * y).clamp_max(RADIUS_CEILING) + RADIUS_FLOOR
    t = (offset + red_weight * red + blue_weight * blue).clamp(0, 1)
    square = radius * radius
    cube = square * radius
    from_lip = (1 - t).square() + settings[0] * square * cube
    from_skin = t.square() + settings[1] / cube
    return from_skin / (from_lip + from_skin)


def _compute_moments(weights: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, ...]:
    """The weighted means of `a` and `b`, then their covariances aa, ab, bb; each `(N, 1)`."""
    weights = weights / (weights.sum(-1, keepdim=True) + 1e-6)
    mean_a, mean_b = (weights * a).sum(-1, keepdim=True), (weights * b).sum(-1, keepdim=True)
    a, b = a - mean_a, b - mean_b
    weighted_a = weights * a
    products = weighted_a * a, weighted_a * b, weights * b * b
    return mean_a, mean_b, *(product.sum(-1, keepdim=True) for product in products)


def _advance(_: int, states: Tensors, *context: Tensor) -> Tensors:
    (state,), (settings, disc, red, blue, not_teeth) = states, context[2:]
    x, y = disc
    centre_prior, axes_prior, noise, min_gap = settings[2:]
    membership = _compute_membership(state.T[..., None], x, y, red, blue, settings)

    lip_red, lip_blue, lip_rr, lip_rb, lip_bb = _compute_moments(membership.square() * not_teeth, red, blue)
    skin_red, skin_blue, skin_rr, skin_rb, skin_bb = _compute_moments((1 - membership).square(), red, blue)
    rr, rb, bb = (lip_rr + skin_rr) / 2 + noise**2, (lip_rb + skin_rb) / 2, (lip_bb + skin_bb) / 2 + noise**2
    gap_red, gap_blue = lip_red - skin_red, lip_blue - skin_blue
    determinant = rr * bb - rb * rb
    red_weight = (bb * gap_red - rb * gap_blue) / determinant
    blue_weight = (rr * gap_blue - rb * gap_red) / determinant
    gap = red_weight * gap_red + blue_weight * gap_blue
    red_weight, blue_weight = red_weight / (gap + min_gap), blue_weight / (gap + min_gap)
    offset = (1 - red_weight * (lip_red + skin_red) - blue_weight * (lip_blue + skin_blue)) / 2

    # A filled ellipse's variances are a quarter of its squared semi-axes.
    centre_x, centre_y, xx, xy, yy = _compute_moments(membership, x, y)
    centre_x, centre_y = centre_x / (1 + centre_prior), centre_y / (1 + centre_prior)
    xx, xy, yy = 4 * xx + axes_prior, 4 * xy, 4 * yy + axes_prior
    determinant = (xx * yy - xy * xy) / (1 + axes_prior)
    form = yy / determinant, -2 * xy / determinant, xx / determinant
    return [torch.cat([centre_x, centre_y, *form, red_weight, blue_weight, offset, gap], 1)]


def _finish(states: Tensors, images: Tensor, ellipse: Tensor, settings: Tensor, *_: Tensor) -> Tensors:
    return [states[0], _segment_pixels(states[0], images, ellipse, settings)]


def _segment_pixels(state: Tensor, images: Tensor, ellipse: Tensor, settings: Tensor) -> Tensor:
    height, width = images.shape[-2:]
    chunk = max(1, _CPU_CHUNK_PIXELS // (height * width))
    if images.is_cpu and not torch.compiler.is_compiling() and len(images) > chunk:
        chunks = zip(state.split(chunk), images.split(chunk), ellipse.split(chunk), strict=True)
        return torch.cat([_segment_pixels(*batch, settings) for batch in chunks])
    centre_x, centre_y, major, minor, angle = ellipse[..., None, None].unbind(1)
    cos, sin = angle.cos(), angle.sin()
    right = torch.arange(width, device=images.device, dtype=images.dtype) - centre_x
    down = torch.arange(height, device=images.device, dtype=images.dtype)[:, None] - centre_y
    x, y = cos / major * right + sin / major * down, cos / minor * down - sin / minor * right
    return _compute_membership(state.T[..., None, None], x, y, *compute_log_colour_ratios(images), settings)


def _run_kernel(iteration_count: int, *inputs: Tensor) -> Tensors:
    from lipspline.kernels.fcms import segment_images

    images, ellipses, settings, disc = inputs
    constants = LOG_OFFSET, TEETH_EDGE, RING_START, RADIUS_FLOOR, RADIUS_CEILING
    return segment_images(iteration_count, images, ellipses, settings, disc, constants)


_SOLVER = Solver("fcms", _prepare, _advance, _finish, lambda outputs, *_: outputs[:1], _run_kernel, batched=2)
