"""Draw a mouth whose contours are known exactly.

Face coordinates are in half widths of the resting mouth, from its centre, with y down. A tilt of the head is
drawn as a shear, so that each lip's edge stays a function of the column and costs nothing per pixel.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.vision.contours import resample_lips

_SKIN_SIDE, _SKIN_EXTENT = 192, 3.0  # the skin texture: pixels, and face coordinates from centre to edge
_SKIN_TONES = np.array([[0.90, 0.71, 0.62], [0.78, 0.57, 0.44], [0.47, 0.31, 0.23]])
_LIP_TONES = np.array([[0.78, 0.44, 0.44], [0.68, 0.38, 0.36], [0.45, 0.23, 0.22]])
_CAVITY, _TEETH = (0.13, 0.04, 0.05), (0.88, 0.84, 0.74)
_TONGUE, _GLEAM = (0.70, 0.33, 0.35), (1.0, 0.95, 0.95)


class Face(NamedTuple):
    skin: Tensor  # (3, side, side): everything but the mouth
    palette: Tensor  # (3, 5): lips, cavity, teeth, tongue, gleam
    size: float  # the resting mouth's half width, as a fraction of the frame's width
    upper: float  # thickness of each lip
    lower: float
    bow: float  # depth of the cupid's bow
    smile: float  # how far the corners rise


class LipEdges(NamedTuple):
    """The four edges `(T, 1, X)` from top to bottom, at X positions unit_x the mouth."""

    outer_top: Tensor
    inner_top: Tensor
    inner_bottom: Tensor
    outer_bottom: Tensor


def _gauss(x: Tensor, centre: float | Tensor, width: float) -> Tensor:
    """An unnormalised Gaussian. It is clamped, because the exponential is slow where it underflows."""
    return ((x - centre) / width).square_().clamp_(max=20).neg_().exp_()


def _sample_texture(rng: np.random.Generator, side: int) -> Tensor:
    coarse = torch.from_numpy(rng.standard_normal((1, 1, side, side), dtype=np.float32))
    return F.interpolate(coarse, size=_SKIN_SIDE, mode="bicubic")[0, 0]


def _paint_skin(colour: Tensor, rng: np.random.Generator) -> Tensor:
    line = torch.linspace(-_SKIN_EXTENT, _SKIN_EXTENT, _SKIN_SIDE, dtype=torch.float32)
    x, y = line.abs()[None], line[:, None]
    nose, wing = rng.uniform(-1.05, -0.9), rng.uniform(0.62, 0.75)
    below_nose = y - nose + 0.3 * (x / wing).square()
    on_nose = ((x / wing).square() + ((y - nose + 0.36).clamp(min=-0.25) / 0.38).square()).sqrt()
    nostrils = _gauss(x, 0.5 * wing, 0.17) * _gauss(y + 0.25 * x, nose - 0.02, 0.085)
    fold = x - wing - 0.75 * (y - nose + 0.3).clamp(min=0).sqrt() * 0.72
    shade = (
        1
        - 0.055 * x.square().clamp(max=6)  # the cheeks turn away
        - 0.20 * _gauss(below_nose, 0.02, 0.15) * _gauss(x, 0, wing)
        - 0.16 * _gauss(on_nose, 1, 0.14) * _gauss(y, nose - 0.2, 0.4)
        + 0.10 * _gauss(x, 0, 0.3) * _gauss(y, nose - 0.48, 0.25)
        + (0.05 * _gauss(x, 0.22, 0.1) - 0.07 * _gauss(x, 0, 0.11)) * _gauss(y, -0.5, 0.28)  # the philtrum
        + rng.uniform(0.04, 0.12)
        * (_gauss(fold, 0.25, 0.2) / 2 - _gauss(fold, 0, 0.11))
        * _gauss(y, -0.6, 0.7)
        + 0.07 * _gauss(x, 0, 0.6) * _gauss(y, 1.3, 0.3)  # the chin, then the shadow below it
        - 0.35 * torch.sigmoid((y - 1.95 + 0.25 * x.square()) * 9)
        + 0.012 * (_sample_texture(rng, 14) + _sample_texture(rng, 48) + 1.3 * _sample_texture(rng, 150))
    ) * (1 - 0.78 * nostrils.mul(1.3).clamp(max=1))
    beard = _gauss(y - 0.2 * x.square(), -0.55, 0.25) * _gauss(x, 0, 1.2) + _gauss(
        y + 0.2 * x.square(), 1.4, 0.6
    )
    stubble = max(0.0, rng.uniform(-0.2, 0.22)) * beard * (1 + 0.4 * _sample_texture(rng, _SKIN_SIDE))
    flush = (
        0.012 * _sample_texture(rng, 10) + 0.04 * _gauss(x, 1.9, 0.7) * _gauss(y, -1.2, 0.8) + 0.3 * nostrils
    )
    return (
        colour[:, None, None]
        * shade
        * torch.stack([1 - 1.15 * stubble, 1 - stubble - flush, 1 - 0.9 * stubble - flush])
    )


def sample_face(rng: np.random.Generator, darkness: float) -> Face:
    """A face on the CPU. `darkness` of the skin is from 0 to 1."""
    skin, lips = (
        np.array([np.interp(darkness, [0, 0.5, 1], channel) for channel in tones.T]) * rng.normal(1, 0.02, 3)
        for tones in (_SKIN_TONES, _LIP_TONES)
    )
    palette = torch.tensor(np.array([lips, _CAVITY, _TEETH, _TONGUE, _GLEAM]).T, dtype=torch.float32)
    fullness = rng.uniform(0.85, 1.2)
    return Face(
        _paint_skin(torch.tensor(skin, dtype=torch.float32), rng),
        palette,
        size=rng.uniform(0.25, 0.29),
        upper=fullness * rng.uniform(0.25, 0.31),
        lower=fullness * rng.uniform(0.36, 0.43),
        bow=rng.uniform(0.1, 0.24),
        smile=rng.uniform(-0.03, 0.07),
    )


def _compute_half_widths(pose: Tensor) -> tuple[Tensor, Tensor]:
    """Of the outer and the inner contour, `(T, 1, 1)` each."""
    opening, spread, pucker = pose[:, :3, None, None].unbind(1)
    outer = 1 + 0.1 * spread - 0.1 * pucker - 0.06 * opening
    return outer, outer * (0.9 - 0.32 * pucker)


def _compute_lip_edges(face: Face, pose: Tensor, x: Tensor) -> LipEdges:
    opening, spread, pucker, _, _, _, pressed = pose[:, :, None, None].unbind(1)
    outer, inner = _compute_half_widths(pose)
    u = (x / outer).clamp(-1, 1)
    arch = 1 - u.square()
    seam = 0.22 * opening - (face.smile + 0.04 * spread) * u.square() + 0.025 * _gauss(u, 0, 0.22)
    seam = seam - 0.02 * arch
    gap = opening * (1 - (x / inner).square()).clamp(min=0).pow(0.7)
    swell = 1 + 0.22 * pucker - 0.1 * spread - 0.3 * pressed - 0.12 * opening
    upper = face.upper * swell * (0.6 * arch + 0.5 * arch.square()) * (1 - face.bow * _gauss(u, 0, 0.15))
    lower = face.lower * swell * arch.pow(0.72)
    parted = opening * arch.pow(0.7)
    return LipEdges(
        seam - 0.36 * parted - upper, seam - 0.36 * gap, seam + 0.64 * gap, seam + 0.64 * parted + lower
    )


def compute_lip_contours(face: Face, pose: Tensor, placement: Tensor) -> Tensor:
    """Outer and inner rings `(T, 28, 2)` in pixels. The arguments are those of `draw_frames`."""
    centre_x, centre_y, scale, tilt = placement[:, :, None].unbind(1)
    unit_x = -torch.linspace(0, torch.pi, 25, device=pose.device, dtype=pose.dtype).cos()
    rings = []
    for half_width, top, bottom in zip(_compute_half_widths(pose), (0, 1), (3, 2), strict=True):
        x = half_width * unit_x
        edges = _compute_lip_edges(face, pose, x)
        y = torch.cat([edges[top], edges[bottom].flip(-1)[..., 1:-1]], -1)[:, 0]
        x = torch.cat([x, x.flip(-1)[..., 1:-1]], -1)[:, 0]
        rings.append(
            resample_lips(torch.stack([centre_x + scale * x, centre_y + scale * (y + tilt * x)], -1))
        )
    return torch.cat(rings, 1)


def _compute_coverage(y: Tensor, top: Tensor, bottom: Tensor, sharpness: Tensor) -> Tensor:
    """The fraction of each blurred pixel that lies between two edges."""
    return ((y - top) * sharpness).clamp_(-0.5, 0.5) - ((y - bottom) * sharpness).clamp_(-0.5, 0.5)


def _draw_skin(face: Face, pose: Tensor, x: Tensor, y: Tensor, lips: LipEdges) -> Tensor:
    """`(T, 3, H, W)`: the skin follows the jaw and the corners, and the lips shade it."""
    opening, _, pucker = pose[:, :3, None, None].unbind(1)
    outer, _ = _compute_half_widths(pose)
    jaw = (y * 1.2).clamp_(0, 1) * (0.8 * opening * _gauss(x, 0, 2.0))
    stretch = _gauss(y, 0, 0.7) * (x * (1 / outer - 1) * _gauss(x, 0, 2.0))
    grid = torch.stack([x + stretch, y - jaw], -1).div_(_SKIN_EXTENT)
    skin = F.grid_sample(
        face.skin.expand(len(y), -1, -1, -1), grid, padding_mode="border", align_corners=True
    )
    shade = 1 - _gauss(y, lips.outer_bottom + 0.13, 0.17) * ((0.24 + 0.1 * pucker) * _gauss(x, 0, 0.7))
    shade -= _gauss(y, lips.inner_top, 0.13) * (0.22 * _gauss(x.abs(), outer, 0.14))
    shade += _gauss(y, lips.outer_top - 0.05, 0.07) * (0.06 * _gauss(x, 0, 0.7))
    return skin.mul_(shade[:, None])


def _draw_interior(
    pose: Tensor, x: Tensor, y: Tensor, lips: LipEdges, sharpness: Tensor
) -> tuple[Tensor, Tensor]:
    """The brightness `(T, H, W)` of the teeth and of the tongue, as if no lips hid them."""
    opening, _, _, upper_teeth, lower_teeth, tongue, _ = pose[:, :, None, None].unbind(1)
    depth = _gauss(x, 0, 0.72)
    gaps = (torch.pi * (x.abs() / 0.27).pow(1.25)).cos().pow(16)  # the teeth narrow as the jaw curves away
    upper_edge = -0.14 * opening + upper_teeth * 0.2 - 0.02 - 0.03 * gaps - 0.06 * x.square()
    lower_edge = 0.86 * opening - lower_teeth * 0.15 + 0.03 - 0.16 * x.square()
    upper = ((upper_edge - y) * sharpness).add_(0.5).clamp_(0, 1)
    lower = ((y - torch.maximum(lower_edge, upper_edge + 0.03)) * sharpness).add_(0.5).clamp_(0, 1)
    under_lip = ((y - lips.inner_top) * 6).add_(0.55).clamp_(0.4, 1)
    lower_gaps = (torch.pi * x / 0.19).cos().pow(8)
    teeth = upper * (depth * (1 - 0.3 * gaps)) + lower * (0.72 * depth.square() * (1 - 0.25 * lower_gaps))
    tip = opening * (0.5 - 0.55 * tongue) + 0.5 * x.square()
    body = ((y - tip) * 7).clamp_(0, 1) * ((0.4 + 0.6 * tongue) * depth)
    return teeth.mul_(under_lip), body.mul_(1 - upper - lower)


def draw_frames(face: Face, pose: Tensor, placement: Tensor, size: tuple[int, int]) -> Tensor:
    """Frames `(T, 3, H, W)` in about [0, 1].

    `pose` `(T, 7)` comes from `articulate_word`; `placement` `(T, 4)` is the mouth's centre x, y and its
    resting half width in pixels, and the slope of the head's tilt.
    """
    centre_x, centre_y, scale, tilt = placement[:, :, None, None].unbind(1)
    rows, columns = (torch.arange(side, device=pose.device, dtype=pose.dtype) for side in size)
    x = (columns - centre_x) / scale  # (T, 1, W)
    y = (rows[:, None] - centre_y) / scale - tilt * x  # (T, H, W)
    lips = _compute_lip_edges(face, pose, x)
    image = _draw_skin(face, pose, x, y, lips)

    sharpness = scale.clamp(max=60) / 1.4
    mouth = _compute_coverage(y, lips.outer_top, lips.outer_bottom, 0.7 * sharpness)
    inside = torch.minimum(_compute_coverage(y, lips.inner_top, lips.inner_bottom, sharpness), mouth)
    outer, _ = _compute_half_widths(pose)
    u = x / outer
    # Each runs from 0 at the lip's inner edge to 1 at its outer edge. Light comes from above.
    up = ((lips.inner_top - y) / (lips.inner_top - lips.outer_top + 0.02)).clamp_(0, 1)
    down = ((y - lips.inner_bottom) / (lips.outer_bottom - lips.inner_bottom + 0.02)).clamp_(0, 1)
    creases = (47 * u + 3 * (11 * u + 40 * face.bow).sin()).sin()
    bulge = down * (1 - down)
    shade = 0.72 + 0.26 * up + 0.14 * down + bulge * (1.0 + 0.1 * creases)
    shade *= (1 - 0.22 * u.square()) * (1 + 0.015 * creases)
    seam = torch.maximum(_gauss(y, lips.inner_top, 0.04), 0.5 * _gauss(y, lips.inner_bottom, 0.04))
    lip = mouth - inside
    gleam = _gauss(down, 0.42, 0.2) * (_gauss(u, -0.1, 0.4) * (0.13 + 0.05 * creases))
    teeth, tongue = _draw_interior(pose, x, y, lips, sharpness)
    layers = (
        lip * shade * (1 - 0.5 * seam),
        inside * (1 - teeth - tongue),
        inside * teeth,
        inside * tongue,
        lip * gleam,
    )
    image *= (1 - mouth)[:, None]
    for layer, colour in zip(layers, face.palette.T, strict=True):
        image.addcmul_(layer[:, None], colour[:, None, None])
    return image
