"""New mouths from the few training faces: opened, rounded, recoloured and bearded.

The studio faces are closed or smiling, so speech shapes are made here by warping each image column and
filling the gap between the lips with another face's teeth, or with painted teeth and a tongue.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT
from lipspline.vision.contours import View, resample_lips

CANVAS = View(112, 136, 52)
COLUMNS = torch.arange(float(CANVAS.width))
ROWS = torch.arange(float(CANVAS.height))[:, None]
X = (COLUMNS - (CANVAS.width - 1) / 2) / (CANVAS.mouth_width / 2)  # ±1 at the corners
MIN_WIDTH_RATIO = 0.55  # of a mouth's width at rest, in the tightest "oo"


def sample_uniform(count: int, low: float, high: float, dims: int = 2) -> Tensor:
    """One draw an image, shaped to broadcast against `dims` further dimensions."""
    return torch.empty(count, *[1] * dims).uniform_(low, high)


def sample_bernoulli(count: int, probability: float | Tensor, dims: int = 2) -> Tensor:
    return (sample_uniform(count, 0, 1, dims) < probability).float()


def sample_noise(count: int, cells: tuple[int, int], size: tuple[int, int] = CANVAS[:2]) -> Tensor:
    """Smooth noise `(count, H, W)` interpolated from independent `cells`."""
    return F.interpolate(torch.randn(count, 1, *cells), size, mode="bilinear")[:, 0]


def _interpolate(x: Tensor, knot_x: Tensor, knot_y: Tensor) -> Tensor:
    right = torch.searchsorted(knot_x.contiguous(), x.contiguous()).clamp(1, knot_x.shape[-1] - 1)
    x0, x1, y0, y1 = (knots.gather(1, i) for knots in (knot_x, knot_y) for i in (right - 1, right))
    return torch.lerp(y0, y1, ((x - x0) / (x1 - x0).clamp_min(1e-3)).clamp(0, 1))


def compute_edges(shapes: Tensor) -> Tensor:
    """Rows `(N, 4, W)` of the four lip edges in each column, from the top down."""
    edges = []
    for ring, side in ((0, 1), (RING_POINT_COUNT, 1), (RING_POINT_COUNT, -1), (0, -1)):
        lip = shapes[:, ring + (side * torch.arange(RIGHT_CORNER_INDEX + 1)) % RING_POINT_COUNT]
        lip = torch.cat([shapes[:, :1], lip[:, 1:-1], shapes[:, RIGHT_CORNER_INDEX, None]], 1)
        edges.append(_interpolate(COLUMNS.expand(len(lip), -1), lip[..., 0].cummax(1).values, lip[..., 1]))
    return torch.stack(edges, 1).cummax(1).values


def compute_shapes(edges: Tensor, narrowing: Tensor) -> Tensor:
    """The inverse of `compute_edges`, `narrowing` `(N, 1, 1)` times as wide.

    The inner corners sit a little inside the outer ones.
    """
    rings = []
    for upper, lower, extent in ((0, 3, 1.0), (1, 2, 0.92)):
        x = (extent * torch.linspace(-1, 1, 21)).expand(len(edges), -1)
        top, bottom = (_interpolate(x, X.expand(len(x), -1), edges[:, i]) for i in (upper, lower))
        top[:, [0, -1]] = (top + bottom)[:, [0, -1]] / 2
        x = x * narrowing[:, 0] * CANVAS.mouth_width / 2 + (CANVAS.width - 1) / 2
        ring = torch.cat([torch.stack([x, top], -1), torch.stack([x, bottom], -1)[:, 1:-1].flip(1)], 1)
        rings.append(resample_lips(ring))
    return torch.cat(rings, 1)


def _fill_band(top: Tensor, bottom: Tensor, softness: Tensor | float = 1.0) -> Tensor:
    """Coverage `(N, H, W)` of the band between two edges `(N, 1, W)`."""
    return ((ROWS - top) / softness + 0.5).clamp(0, 1) - ((ROWS - bottom) / softness + 0.5).clamp(0, 1)


def _warp(images: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Move the four edges of each column from `source` to `target`; the jaw follows the lower lip."""
    rows = source[:, :1].expand(-1, CANVAS.height, -1)
    for i in range(3):
        top, height = target[:, i, None], (target[:, i + 1] - target[:, i])[:, None].clamp_min(1e-2)
        rows = rows + ((ROWS - top) / height).clamp(0, 1) * (source[:, i + 1] - source[:, i])[:, None]
    above, below = (target[:, :1] - ROWS).relu(), (ROWS - target[:, 3:]).relu()
    lift, drop = (target - source)[:, :1], (target - source)[:, 3:]
    jaw = F.avg_pool1d(drop, 41, 1, 20) * 1.2
    rows = rows - above + lift * (1 - (-above / 14).exp()) + below + (drop - jaw) * (1 - (-below / 12).exp())
    grid = torch.stack([(COLUMNS.expand_as(rows) + 0.5) / CANVAS.width, (rows + 0.5) / CANVAS.height], -1)
    return F.grid_sample(images, 2 * grid - 1, padding_mode="border", align_corners=False)


def _narrow(images: Tensor, edges: Tensor, narrowing: Tensor) -> Tensor:
    """Draw the corners in until the mouth is `narrowing` times as wide; the nose and the cheeks stay."""
    top, bottom = edges[:, :1].amin(2, keepdim=True), edges[:, 3:].amax(2, keepdim=True)
    off_lips = (top - ROWS).relu() + (ROWS - bottom).relu()
    past_corner = (X.abs() - narrowing).relu()
    pull = (1 / narrowing - 1) * X.clamp(-narrowing, narrowing) / (1 + past_corner.square())
    columns = X + pull / (1 + (off_lips / 9).square())
    rows = (2 * ROWS + 1) / CANVAS.height - 1
    grid = torch.stack([columns * CANVAS.mouth_width / CANVAS.width, rows.expand_as(columns)], -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _sample_speech_edges(edges: Tensor, opened: Tensor, pucker: Tensor) -> Tensor:
    """Random lip thicknesses; where `opened`, a random gap too, from a narrow "oo" to a wide "ah".

    `pucker`, from 0 to 1, shapes the lips into a ring around a small hole.
    """
    n = len(edges)
    upper, gap, lower = edges.diff(dim=1).split(1, 1)
    extent = torch.lerp(0.95 - 0.55 * sample_uniform(n, 0, 1) ** 2.5, sample_uniform(n, 0.3, 0.7), pucker)
    arch = (1 - (X / extent).square()).relu() ** sample_uniform(n, 0.5, 1.1)
    added = opened * arch * extent * CANVAS.mouth_width * (0.02 + 0.5 * sample_uniform(n, 0, 1) ** 1.6)
    rounded = added.amax(2, keepdim=True) * (1 - X.square()).relu() ** sample_uniform(n, 0.6, 1)
    rounded = torch.lerp(added, rounded, sample_uniform(n, 0.5, 1).maximum(pucker))
    rise = sample_uniform(n, 0.1, 0.55)
    thinning = sample_bernoulli(n, 0.15) * sample_uniform(
        n, 0, 0.55
    )  # with age; the studio's people are young
    thickness = (sample_uniform(n, -0.3, 0.15) - thinning + pucker * sample_uniform(n, -0.35, 0.25)).exp()
    drawn_down = 1 - 0.6 * added.amax(2, keepdim=True) / CANVAS.mouth_width  # the jaw stretches the lip thin
    ring = (1 - X.square()).relu().sqrt()
    upper, lower = (torch.lerp(lip, lip.amax(2, keepdim=True) * ring, 0.7 * pucker) for lip in (upper, lower))
    top = edges[:, 1:2] - upper * thickness * sample_uniform(n, 0.75, 1.15) - rise * rounded
    bottom = (
        edges[:, 2:3] + lower * thickness * drawn_down * sample_uniform(n, 0.82, 1.15) + (1 - rise) * rounded
    )
    inner_top = edges[:, 1:2] - rise * added
    inner_bottom = inner_top + gap + added
    return torch.cat([top.minimum(inner_top), inner_top, inner_bottom, bottom.maximum(inner_bottom)], 1)


def _paint_cavity(edges: Tensor, skin: Tensor, lip: Tensor) -> Tensor:
    """Teeth and a tongue, lit like the `skin`. Either may rest on the lower `lip` and take its colour."""
    n = len(edges)
    top, bottom = (edges[:, i, None, CANVAS.width // 2, None] for i in (1, 2))
    gap, brightness = bottom - top, skin.mean(1, keepdim=True)
    light = (0.4 + 0.8 * brightness) * (skin / brightness) ** 0.4

    def sample_colour(*rgb: float) -> Tensor:
        return torch.tensor(rgb)[:, None, None] * (1 + 0.08 * torch.randn(n, 3, 1, 1)) * light

    def paint_teeth(
        cavity: Tensor, edge: Tensor, side: int, height: Tensor, visibility: Tensor, tone: Tensor
    ) -> Tensor:
        phase = X * sample_uniform(n, 9, 16) * (1 + 0.3 * X.abs()) + sample_uniform(n, -0.6, 0.6)
        cracks = (-sample_uniform(n, 4, 20) * phase.sin().square()).exp()
        tips = edge + side * (
            height - cracks * sample_uniform(n, 0, 1) + sample_uniform(n, -6, 3) * X.square()
        )
        cover = (side * (tips - ROWS) + 0.5).clamp(0, 1) * visibility
        shade = (1 - sample_uniform(n, 0.02, 0.45) * cracks) / (1 + sample_uniform(n, 0.3, 4) * X.square())
        return torch.lerp(cavity, tone * shade[:, None], cover[:, None])

    cavity = sample_colour(0.3, 0.14, 0.13) * sample_uniform(n, 0.1, 1.2, 3)
    raised = sample_bernoulli(n, 0.45)  # to the upper lip, as for "l", "t" and "th"
    tongue_top = top + gap * torch.lerp(sample_uniform(n, 0.2, 0.8), sample_uniform(n, 0.05, 0.35), raised)
    depth = ROWS - tongue_top - sample_uniform(n, 0, 8) * X.square()
    tongue = (depth / sample_uniform(n, 1.2, 5) + 0.5).clamp(0, 1) * sample_bernoulli(n, 0.45).maximum(raised)
    like_lip = torch.lerp(lip, skin, sample_uniform(n, -0.5, 0.7, 3).relu()) * (
        1 + 0.04 * torch.randn(n, 3, 1, 1)
    )
    flesh = torch.lerp(sample_colour(0.7, 0.36, 0.38), like_lip, sample_bernoulli(n, 0.8, 3))
    lit = torch.lerp(sample_uniform(n, 0.45, 1.05), sample_uniform(n, 0.75, 1.4), raised)
    flesh_shade = lit * (1 + 0.07 * sample_noise(n, (24, 20))) / (1 + sample_uniform(n, 0, 2) * X.square())
    cavity = torch.lerp(cavity, flesh * flesh_shade[:, None], tongue[:, None])

    enamel = sample_colour(1, 0.9, 0.78) * sample_uniform(n, 0.35, 1.05, 3)
    in_shade = torch.lerp(
        enamel, lip * sample_uniform(n, 0.8, 1.5, 3), sample_uniform(n, -0.4, 0.8, 3).relu()
    )
    height = (gap * sample_uniform(n, 0.15, 0.85)).clamp(1, 9)
    cavity = paint_teeth(cavity, bottom, -1, height, sample_bernoulli(n, 0.6 - 0.35 * raised), in_shade)
    cavity = paint_teeth(
        cavity, top, 1, sample_uniform(n, 1, 9), sample_bernoulli(n, 0.6 - 0.35 * raised), enamel
    )

    # Often only the shadows of the lips separate the cavity from the lips.
    under_upper = (1 - (ROWS - edges[:, 1:2]) / sample_uniform(n, 1.5, 5)).clamp(0, 1) * sample_uniform(
        n, -0.3, 0.8
    ).relu()
    behind_lower = (1 - (edges[:, 2:3] - ROWS) / sample_uniform(n, 1.5, 3.5)).clamp(0, 1) * sample_uniform(
        n, 0, 0.45
    )
    return cavity * ((1 - under_upper) * (1 - behind_lower))[:, None]


def _recolour_lips(images: Tensor, edges: Tensor) -> Tensor:
    """Lipstick on some, a shaded lip on others."""
    n = len(images)
    top, inner_top, inner_bottom, bottom = edges.split(1, 1)
    upper, lower = _fill_band(top, inner_top, 1.5)[:, None], _fill_band(inner_bottom, bottom, 1.5)[:, None]
    hue = torch.tensor([0.1, 1, 0.7])[:, None, None] + 0.15 * torch.randn(n, 3, 1, 1)
    tint = sample_bernoulli(n, 0.35, 3) * (
        hue * (0.15 - 0.9 * sample_uniform(n, 0, 1, 3) ** 2) + sample_uniform(n, -0.15, 0.12, 3)
    )
    shade = sample_bernoulli(n, 0.35, 3) * sample_uniform(n, -0.6, 0, 3)
    hollow = _fill_band(bottom + 1, bottom + sample_uniform(n, 4, 10), 4.0) * (1 - X.square()).relu()
    shadow = hollow[:, None] * sample_bernoulli(n, 0.35, 3) * sample_uniform(n, -0.8, 0, 3)
    lower_shade = sample_bernoulli(n, 0.2, 3) * sample_uniform(n, -0.35, 0, 3)
    return images * (upper * (tint + shade) + lower * (tint + lower_shade) + shadow).exp()


def _add_folds(images: Tensor, edges: Tensor) -> Tensor:
    """The dark lines and patches that resemble a mouth: folds beside it, and the shadow of the nose."""
    n = len(images)
    top, corner = edges[:, :1].amin(2, keepdim=True), edges[:, 1:2, :1]
    height = (ROWS - corner) / (CANVAS.mouth_width / 2)
    fold = (
        sample_uniform(n, 1.05, 1.4)
        - sample_uniform(n, 0.15, 0.5) * (height - sample_uniform(n, 0, 0.5)).square()
    )
    folds = (1 - (X.abs() - fold).abs() / sample_uniform(n, 0.06, 0.2)).relu() * (1.4 - height.abs()).relu()
    sideways = (X - sample_uniform(n, -0.5, 0.5)) / sample_uniform(n, 0.45, 0.9)
    downward = (ROWS - top + sample_uniform(n, 9, 17)) / sample_uniform(n, 4, 10)
    nose = ((1 - sideways.square() - downward.square()) * sample_uniform(n, 1, 4)).clamp(0, 1)
    shade = folds * sample_bernoulli(n, 0.25) * sample_uniform(n, 0.1, 0.4) + nose * sample_bernoulli(
        n, 0.25
    ) * sample_uniform(n, 0.2, 0.8)
    return images * (1 - shade.clamp_max(0.9))[:, None]


def _add_facial_hair(images: Tensor, edges: Tensor) -> Tensor:
    """Moustaches from a pencil line to one that hangs over the lip, with a beard, a goatee or neither."""
    n = len(images)
    top, inner_top, _, bottom = edges.split(1, 1)
    overhang = (inner_top - top) * sample_uniform(n, -1.3, 0.9).relu() + sample_uniform(n, -4, 1)
    base = (
        top + overhang + sample_uniform(n, 0, 25) * (X.abs() - 0.9).relu() + 0.7 * sample_noise(n, (14, 60))
    )
    height = sample_uniform(n, 4, 20) * (1 - (X / sample_uniform(n, 0.95, 1.6)).square()).relu() ** 0.5
    parting = 1 - (1 - X.abs() / 0.2).relu() * sample_uniform(n, -0.5, 0.8).relu()
    moustache = _fill_band(base - height, base, sample_uniform(n, 1.5, 5)) * parting
    outside = 1 - _fill_band(top - 2, bottom + sample_uniform(n, 1, 10), 3.0) * ((1.1 - X.abs()) * 8).clamp(
        0, 1
    )
    beard = outside * ((ROWS - top + 6 * X.abs() - 4) / 3).sigmoid()
    beard = beard * ((sample_uniform(n, 0.4, 2.6) - X.abs()) * 5).sigmoid() * sample_bernoulli(n, 0.55)
    strands = torch.lerp(
        sample_noise(n, (36, 110)), sample_noise(n, (14, 50)), sample_bernoulli(n, 0.5)
    ) * sample_uniform(n, 0.2, 1.2)
    density = (sample_uniform(n, 0.35, 1.2) + 0.2 * strands + 0.1 * sample_noise(n, (8, 10))).clamp(0, 1)
    cover = moustache.maximum(beard) * density * sample_bernoulli(n, 0.33)
    hair = (0.04 + 0.8 * sample_uniform(n, 0, 1, 3) ** 2.5) * (1 + 0.2 * strands[:, None])
    warmth = torch.tensor([0.3, 0, -0.3])[:, None, None] * sample_uniform(n, 0, 1, 3)
    return torch.lerp(images, hair * (1 + warmth), cover[:, None])


def synthesise(images: Tensor, shapes: Tensor, donors: Tensor, donor_shapes: Tensor) -> tuple[Tensor, Tensor]:
    """Variants of `(N, 3, H, W)` faces aligned to `CANVAS`, and their shapes. `donors` have open mouths."""
    n = len(images)
    source = compute_edges(shapes)
    gap = (source[:, 2] - source[:, 1]).amax(1)[:, None, None]
    closed = gap < 2
    opened = torch.where(closed, sample_bernoulli(n, 0.6), sample_bernoulli(n, 0.2))
    pucker = closed * sample_bernoulli(n, 0.25) * sample_uniform(n, 0.4, 1)
    target = _sample_speech_edges(source, opened, pucker)
    skin = images[..., 30:80, 30:106].mean((2, 3), keepdim=True)
    donor_skin = donors[..., 30:80, 30:106].mean((2, 3), keepdim=True)
    donor_cavity = _warp(donors, compute_edges(donor_shapes), target) * (skin / donor_skin) ** 0.7
    images = _recolour_lips(_warp(images, source, target), target)
    lower_lip = _fill_band(target[:, 2:3], target[:, 3:])[:, None]
    lip = (images * lower_lip).sum((2, 3), keepdim=True) / lower_lip.sum((2, 3), keepdim=True).clamp_min(1)
    cavity = torch.lerp(donor_cavity, _paint_cavity(target, skin, lip), sample_bernoulli(n, 0.8, 3))
    inside = _fill_band(target[:, 1:2], target[:, 2:3], sample_uniform(n, 1, 2.5)) * opened
    images = _add_facial_hair(_add_folds(torch.lerp(images, cavity, inside[:, None]), target), target)
    narrowing = 1 - (1 - MIN_WIDTH_RATIO) * pucker
    return _narrow(images, target, narrowing).clamp(0, 1), compute_shapes(target, narrowing)
