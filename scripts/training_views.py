"""Training patches as cameras would give them: any pose, framing, light, focus and noise."""

import math

import torch
from synthetic_mouths import CANVAS, sample_bernoulli, sample_noise, sample_uniform
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import RING_POINT_COUNT
from lipspline.vision.contours import View, compute_mouth_pose, map_to_image, map_to_patch

MIRROR = torch.cat(
    [
        ring + (RING_POINT_COUNT // 2 - torch.arange(RING_POINT_COUNT)) % RING_POINT_COUNT
        for ring in (0, RING_POINT_COUNT)
    ]
)
CANVAS_SIZE = torch.tensor([CANVAS.width, CANVAS.height])
BEND_SPREAD = torch.tensor([[0.16, 0.15], [0.1, 0.06], [0.04, 0.1], [0.15, 0.15]])  # x², xy, y², x³ -> x, y


def _bend(points: Tensor, weights: Tensor) -> Tensor:
    """Displacements that smile, frown and turn the head. Points are in mouth widths from the centre."""
    x, y = points.unbind(-1)
    fade = (-1.2 * (x * x + y * y)).exp()
    return (torch.stack([x * x, x * y, y * y, x * x * x], 1) * fade[:, None]).mT @ weights


def perturb_pose(pose: Tensor, shift: Tensor, log_scale: Tensor, angle: Tensor) -> Tensor:
    centre, corner_vector = torch.view_as_complex(pose.view(-1, 2, 2)).unbind(1)
    corner_vector = corner_vector * torch.polar(log_scale.exp(), angle)
    return torch.view_as_real(
        torch.stack([centre + corner_vector * torch.view_as_complex(shift), corner_vector], 1)
    ).flatten(1)


def sample_mouth_views(images: Tensor, shapes: Tensor, view: View, is_search: bool) -> tuple[Tensor, Tensor]:
    """Patches of faces aligned to `CANVAS` (at any resolution), and their points in patch pixels.

    If `is_search`, half of the mouths are anywhere in the patch and of any size.
    """
    n = len(images)
    mirrored = sample_bernoulli(n, 0.5) > 0
    turned = sample_bernoulli(n, 0.2) * sample_uniform(n, -1, 1)  # the head, toward a profile
    stretch = torch.cat([1 - 2 * mirrored, (sample_uniform(n, -0.15, 0.15) - turned.abs() / 5).exp()], -1)
    shear = 0.07 * torch.randn(n, 1, 1) * torch.tensor([1.0, 0])
    bends = torch.randn(n, 4, 2) * BEND_SPREAD
    bends[:, :1, :1] += 0.6 * turned
    bends[:, 2:3, :1] -= 0.3 * turned
    bent = (shapes - (CANVAS_SIZE - 1) / 2) / CANVAS.mouth_width / stretch
    bent = torch.where(mirrored, bent[:, MIRROR], bent)
    bent = bent - shear * bent.flip(-1)
    points = bent
    for _ in range(10):  # fixed-point inverse of the bend
        points = bent - _bend(points, bends)

    spread = sample_uniform(n, 0.5, 1.3, 0) * (2 if is_search else 1)
    shift, log_scale = 0.04 * spread[:, None] * torch.randn(n, 2), 0.09 * spread * torch.randn(n)
    angle = 0.055 * spread * torch.randn(n)
    if is_search:
        anywhere = sample_bernoulli(n, 0.55, 0) > 0
        log_scale = torch.where(anywhere, sample_uniform(n, math.log(0.53), math.log(2.1), 0), log_scale)
        max_shift = (1.05 - 0.5 / log_scale.exp()[:, None] * torch.tensor([1, 0.9])) * torch.tensor(
            [0.8, 0.75]
        )
        shift = torch.where(anywhere[:, None], max_shift * (torch.rand(n, 2) - torch.rand(n, 2)), shift)
        angle = torch.where(anywhere, 0.22 * torch.randn(n), angle)
    pose = perturb_pose(compute_mouth_pose(points[:, :RING_POINT_COUNT]), shift, log_scale, angle)

    pixels = torch.cartesian_prod(torch.arange(float(view.height)), torch.arange(float(view.width))).flip(-1)
    grid = map_to_image(pixels, pose, view)
    # Ready-made crops end near the lips, or in them; beyond that the sampler repeats their edge.
    low, high = (
        extreme[:, None] + side * (0.7 * torch.rand(n, 1, 2) - 0.04 + 9 * sample_bernoulli(n, 0.45))
        for extreme, side in ((points.amin(1), -1), (points.amax(1), 1))
    )
    grid = grid.clamp(low, high)
    cheek = points[..., :1].mul(turned.sign()).amax(1, keepdim=True) + sample_uniform(n, 0.02, 0.4)
    beyond = (
        grid[..., :1] * turned.sign() + sample_uniform(n, 0, 0.6) * (grid[..., 1:] + 0.3).square() - cheek
    ) * 40
    backdrop = (beyond.sigmoid() * (turned != 0)).view(n, 1, view.height, view.width)
    grid = grid + _bend(grid, bends)
    grid = (grid + shear * grid.flip(-1)) * (stretch * 2 * CANVAS.mouth_width / CANVAS_SIZE)
    grid = grid.view(n, view.height, view.width, 2)
    patches = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
    patches = torch.lerp(patches, sample_uniform(n, 0, 0.8, 3) + 0.2 * torch.rand(n, 3, 1, 1), backdrop)
    return patches, map_to_patch(points, pose, view)


def mirror(patches: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Patches `(N, C, h, w)` and their points `(M, 28, 2)`, with left and right exchanged."""
    x, y = points[:, MIRROR].unbind(-1)
    return patches.flip(-1), torch.stack([patches.shape[-1] - 1 - x, y], -1)


def blur(patches: Tensor) -> Tensor:
    padded = F.pad(patches, (1, 1, 1, 1), "replicate")
    rows = padded[..., :-2, :] + padded[..., 1:-1, :] + padded[..., 2:, :]
    return (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:]) / 9


def _obstruct(patches: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Fingers, microphones and the like: a shaded oval that mostly reaches in from the edge."""
    n = len(patches)
    angle, x, y = (
        sample_uniform(n, 0, math.pi),
        x - sample_uniform(n, -1.3, 1.3),
        y - sample_uniform(n, -1.3, 1.3),
    )
    along, normal = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    radius = (along / sample_uniform(n, 0.15, 0.9)).square() + (
        normal / sample_uniform(n, 0.08, 0.35)
    ).square()
    skin = patches.mean((2, 3), keepdim=True) * sample_uniform(n, 0.8, 1.5, 3)
    colour = torch.lerp(
        sample_uniform(n, 0, 0.8, 3) + 0.2 * torch.rand(n, 3, 1, 1), skin, sample_bernoulli(n, 0.5, 3)
    )
    shade = (1 - radius.clamp_max(1).square() * sample_uniform(n, 0, 0.7))[:, None]
    return torch.lerp(
        patches, colour * shade, (((1.2 - radius) * 4).clamp(0, 1) * sample_bernoulli(n, 0.2))[:, None]
    )


def degrade(patches: Tensor) -> Tensor:
    """Uneven and coloured light, cast shadows, occlusions, grey film, blur and noise."""
    n, _, height, width = patches.shape
    x, y = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)[:, None]
    harshness = sample_bernoulli(n, 0.25) * sample_uniform(
        n, 0.3, 1
    )  # one lamp, deep shadows, burnt highlights, rough skin
    side = 1.5 * torch.randn(n, 1, 1) * x + sample_uniform(n, -0.6, 0.6) + torch.randn(n, 1, 1) * y
    side = (side + 0.25 * sample_noise(n, (5, 5), (height, width))) * sample_uniform(n, 2, 20)
    light = sample_noise(n, (3, 4), (height, width)) * sample_uniform(n, 0, 0.3) * (1 + harshness)
    light = light + sample_noise(n, (9, 11), (height, width)) * sample_uniform(n, 0, 0.08) * (
        1 + 2 * harshness
    )
    light = (
        light
        + sample_noise(n, (height // 2, width // 2), (height, width)) * sample_uniform(n, 0, 0.15) * harshness
    )
    shadow = sample_bernoulli(n, 0.25) * sample_uniform(n, -0.9, 0.3) - 3 * harshness * sample_uniform(
        n, 0, 1
    ) * sample_bernoulli(n, 0.6)
    light = (
        light + side.sigmoid() * shadow + sample_uniform(n, -0.7, 0.3) + harshness * sample_uniform(n, 0, 0.8)
    )
    logs = _obstruct(patches, x, y).clamp_min(1e-3).log()
    contrast = (logs - logs.mean((2, 3), keepdim=True)) * (1.5 * harshness * sample_uniform(n, 0, 1))[:, None]
    patches = (logs * sample_uniform(n, -0.4, 0.55, 3).exp() + contrast + light[:, None]).exp().clamp_max(1.2)
    patches = patches * (0.15 * torch.randn(n, 3, 1, 1)).exp()
    mix = (torch.tensor([0.3, 0.55, 0.15]).log()[:, None, None] + 0.5 * torch.randn(n, 3, 1, 1)).softmax(1)
    grey = (patches * mix).sum(1, keepdim=True)
    soft = blur(patches)
    colour = torch.lerp(
        patches, soft, sample_bernoulli(n, 0.6, 3)
    )  # video keeps colour at half the resolution
    colour = colour - (colour * mix).sum(1, keepdim=True)
    soft = (soft * mix).sum(1, keepdim=True)
    grey = torch.lerp(
        torch.lerp(grey, soft, sample_uniform(n, -1.2, 1.2, 3).clamp_max(1)),
        blur(soft),
        sample_bernoulli(n, 0.1, 3),
    )
    tint = sample_noise(3 * n, (height // 5, width // 5), (height, width)).view_as(patches) * sample_uniform(
        n, 0, 0.012, 3
    )
    grain = torch.randn_like(grey) * 0.035 * sample_uniform(n, 0, 1, 3) ** 3
    return (
        grey + grain + (colour + tint) * sample_uniform(n, 0.4, 1.4, 3) * sample_bernoulli(n, 0.67, 3)
    ).clamp(0, 1)
