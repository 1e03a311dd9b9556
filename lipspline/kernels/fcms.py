"""Colour conversion and all iterations of FCMS in one kernel; `lipspline.vision.fcms` is its reference.

One program takes one image. It holds the samples in registers through all the iterations, and then reads each
pixel once and writes each membership once.
"""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from lipspline.kernels.sampling import sample_bilinear

_TILE = tl.constexpr(512)
NUM_WARPS = 2


@triton.jit
def _compute_log_colour_ratios(red, green, blue, DARK: tl.constexpr):
    per_green = 1 / (tl.maximum(green, 0.0) + DARK)
    redness = tl.log((tl.maximum(red, 0.0) + DARK) * per_green)
    return redness, tl.log((tl.maximum(blue, 0.0) + DARK) * per_green)


@triton.jit
def _compute_membership(x, y, xx, xy, yy, colour, lip_shape_weight, skin_shape_weight, floor, ceiling):
    radius = tl.minimum(x * (xx * x + xy * y) + yy * y * y, ceiling) + floor
    t = tl.minimum(tl.maximum(colour, 0.0), 1.0)
    square = radius * radius
    cube = square * radius
    # Both dissimilarities are multiplied by ρ³, which saves a division.
    from_lip = ((1 - t) * (1 - t) + lip_shape_weight * square * cube) * cube
    from_skin = t * t * cube + skin_shape_weight
    return from_skin / (from_lip + from_skin)


@triton.jit
def _compute_moments(weights, a, b):
    per_total = 1 / (tl.sum(weights) + 1e-6)
    mean_a, mean_b = tl.sum(weights * a) * per_total, tl.sum(weights * b) * per_total
    a, b = a - mean_a, b - mean_b
    aa, ab, bb = tl.sum(weights * a * a), tl.sum(weights * a * b), tl.sum(weights * b * b)
    return mean_a, mean_b, aa * per_total, ab * per_total, bb * per_total


@triton.jit(do_not_specialize=["height", "width", "iteration_count"])
def fcms_kernel(
    images, ellipses, settings, disc, states, memberships, height, width, iteration_count,
    SAMPLES: tl.constexpr, DARK: tl.constexpr, TEETH_EDGE: tl.constexpr, RING_START: tl.constexpr,
    FLOOR: tl.constexpr, CEILING: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0).to(tl.int64)
    pixels = height * width
    image, ellipse = images + frame * 3 * pixels, ellipses + frame * 5
    start_x, start_y = tl.load(ellipse), tl.load(ellipse + 1)
    major, minor, angle = tl.load(ellipse + 2), tl.load(ellipse + 3), tl.load(ellipse + 4)
    cos, sin = tl.cos(angle), tl.sin(angle)
    lip_shape, skin_shape = tl.load(settings), tl.load(settings + 1)
    centre_prior, axes_prior = tl.load(settings + 2), tl.load(settings + 3)
    noise, min_gap = tl.load(settings + 4), tl.load(settings + 5)

    x, y = tl.load(disc + tl.arange(0, SAMPLES)), tl.load(disc + SAMPLES + tl.arange(0, SAMPLES))
    at_x, at_y = start_x + major * cos * x - minor * sin * y, start_y + major * sin * x + minor * cos * y
    red, blue = _compute_log_colour_ratios(
        sample_bilinear(image, at_x, at_y, height, width),
        sample_bilinear(image + pixels, at_x, at_y, height, width),
        sample_bilinear(image + 2 * pixels, at_x, at_y, height, width),
        DARK,
    )
    ring = (x * x + y * y > RING_START).to(tl.float32)
    not_teeth = tl.sigmoid((red - tl.sum(red * ring) / tl.sum(ring)) / TEETH_EDGE + 2)

    zero = tl.zeros((), tl.float32)
    centre_x, centre_y, xx, xy, yy = zero, zero, zero + 1, zero, zero + 1
    red_weight, blue_weight, offset, gap = zero, zero, zero + 0.5, zero
    iteration = 0
    while (
        iteration < iteration_count
    ):  # not `range`, whose bounds Triton 3.6's interpreter cannot read under recent NumPy
        iteration += 1
        colour = offset + red_weight * red + blue_weight * blue
        lip = _compute_membership(
            x - centre_x, y - centre_y, xx, xy, yy, colour, lip_shape, skin_shape, FLOOR, CEILING
        )

        lip_red, lip_blue, lip_rr, lip_rb, lip_bb = _compute_moments(lip * lip * not_teeth, red, blue)
        skin_red, skin_blue, skin_rr, skin_rb, skin_bb = _compute_moments((1 - lip) * (1 - lip), red, blue)
        rr, bb = (lip_rr + skin_rr) / 2 + noise * noise, (lip_bb + skin_bb) / 2 + noise * noise
        rb = (lip_rb + skin_rb) / 2
        gap_red, gap_blue = lip_red - skin_red, lip_blue - skin_blue
        determinant = rr * bb - rb * rb
        red_weight = (bb * gap_red - rb * gap_blue) / determinant
        blue_weight = (rr * gap_blue - rb * gap_red) / determinant
        gap = red_weight * gap_red + blue_weight * gap_blue
        red_weight, blue_weight = red_weight / (gap + min_gap), blue_weight / (gap + min_gap)
        offset = (1 - red_weight * (lip_red + skin_red) - blue_weight * (lip_blue + skin_blue)) / 2

        centre_x, centre_y, xx, xy, yy = _compute_moments(lip, x, y)
        centre_x, centre_y = centre_x / (1 + centre_prior), centre_y / (1 + centre_prior)
        xx, xy, yy = 4 * xx + axes_prior, 4 * xy, 4 * yy + axes_prior
        determinant = (xx * yy - xy * xy) / (1 + axes_prior)
        xx, xy, yy = yy / determinant, -2 * xy / determinant, xx / determinant

    state = (centre_x, centre_y, xx, xy, yy, red_weight, blue_weight, offset, gap)
    for entry in tl.static_range(9):
        tl.store(states + frame * 9 + entry, state[entry])

    tile = 0
    while tile < pixels:
        index = tile + tl.arange(0, _TILE)
        tile += _TILE
        in_bounds = index < pixels
        pixel_red, pixel_blue = _compute_log_colour_ratios(
            tl.load(image + index, in_bounds, 0.0),
            tl.load(image + pixels + index, in_bounds, 0.0),
            tl.load(image + 2 * pixels + index, in_bounds, 0.0),
            DARK,
        )
        row = index // width
        right, down = index - row * width - start_x, row - start_y
        membership = _compute_membership(
            cos / major * right + sin / major * down - centre_x,
            cos / minor * down - sin / minor * right - centre_y,
            xx,
            xy,
            yy,
            offset + red_weight * pixel_red + blue_weight * pixel_blue,
            lip_shape,
            skin_shape,
            FLOOR,
            CEILING,
        )
        tl.store(memberships + frame * pixels + index, membership, in_bounds)


def segment_images(
    iteration_count: int,
    images: Tensor,
    ellipses: Tensor,
    settings: Tensor,
    disc: Tensor,
    constants: Sequence[float],
) -> tuple[Tensor, Tensor]:
    """The states `(N, 9)` after `iteration_count`, and the memberships `(N, H, W)`, of float32 images."""
    frames, _, height, width = images.shape
    states, memberships = images.new_empty(frames, 9), images.new_empty(frames, height, width)
    inputs = [value.contiguous() for value in (images, ellipses, settings, disc)]
    fcms_kernel[(frames,)](
        *inputs,
        states,
        memberships,
        height,
        width,
        iteration_count,
        disc.shape[1],
        *constants,
        num_warps=NUM_WARPS,
        enable_fp_fusion=True,
    )
    return states, memberships
