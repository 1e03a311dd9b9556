from typing import NamedTuple

import pytest
import torch
from matplotlib.path import Path as Polygon
from torch import Tensor
from torch.nn import functional as F

from lipspline.vision.shapes import ShapeModels

SKIN, LIPS, INSIDE = (0.80, 0.60, 0.50), (0.70, 0.36, 0.38), (0.15, 0.06, 0.06)


class Mouths(NamedTuple):
    images: Tensor  # (N, 3, 72, 88)
    shapes: Tensor  # (N, 28, 2)
    masks: Tensor  # (N, 72, 88), the fraction of each pixel inside the outer contour


def rasterise_ring(ring, height=72, width=88):
    """Rasterised by matplotlib at twice the size, independently of the package's geometry."""
    y, x = torch.meshgrid(torch.arange(2 * height), torch.arange(2 * width), indexing="ij")
    inside = Polygon(ring.numpy()).contains_points((torch.stack([x, y], -1).view(-1, 2) / 2 - 0.25).numpy())
    return F.avg_pool2d(torch.from_numpy(inside).float().view(1, 2 * height, 2 * width), 2)[0]


@pytest.fixture(scope="session")
def paint_mouths():
    """Paints mouths of the given shapes, or `count` mouths that the shipped model allows."""
    model = ShapeModels.default().double_points.requires_grad_(False)

    def paint(count=None, shapes=None, inside=INSIDE):
        if shapes is None:
            pose = torch.tensor([44.0, 36, 48, 0]) + 2 * torch.randn(count, 4)
            shapes = model.decode(pose, 0.5 * torch.randn(count, len(model.modes)))
        outer, inner = (
            torch.stack([rasterise_ring(ring) for ring in rings]) for rings in shapes.split(14, 1)
        )
        skin, lips, inside = torch.tensor([SKIN, LIPS, inside])[..., None, None]
        images = skin.lerp(lips, outer[:, None]).lerp(inside, inner[:, None])
        return Mouths(images + 0.005 * torch.randn_like(images), shapes, outer)

    return paint
