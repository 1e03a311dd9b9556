"""Appearance features: histograms of edge directions in a patch that follows the lips."""

import math

import torch
from torch import Tensor, nn

from lipspline.kernels import can_use_kernels, needs_gradient
from lipspline.kernels.checked import register_fast_path
from lipspline.vision.contours import View, sample_patches
from lipspline.vision.crops import Crops
from lipspline.vision.sampling import LUMA, to_float, to_grey
from lipspline.vision.timeline import Timeline, Window

VIEW = View(40, 48, 36)
ROWS, COLUMNS, DIRECTIONS = 6, 6, 6
_CONTRAST_WINDOW = Window(1.3)
# Added before the logarithm, so that noise in the shadows is not amplified. It is mostly proportional to
# the patch's mean, so that edges are invariant to the camera's exposure.
_LOG_OFFSET_FRACTION, _MIN_LOG_OFFSET = 0.16, 0.002
_GRADIENT_EPSILON = 1e-6  # added to a squared gradient, so that its root has a derivative
_FLOOR = 1e-3  # likewise for an edge's strength, and for the contrast that divides it


def _make_cell_weights(pixels: int, cells: int) -> Tensor:
    """`(cells, pixels)`: each pixel is shared between the two nearest cells."""
    position = (torch.arange(pixels) + 0.5) / pixels * cells - 0.5
    weights = (1 - (position - torch.arange(cells)[:, None]).abs()).relu()
    return weights / weights.sum(1, keepdim=True)


class EdgeHistograms(nn.Module):
    """Edge strength by cell and direction. The right half is mirrored onto the left: speech is symmetric."""

    feature_names = tuple(
        f"edge{direction + 1}.row{row + 1}.column{column + 1}"
        for direction in range(DIRECTIONS)
        for row in range(ROWS)
        for column in range(COLUMNS // 2)
    )

    rows: Tensor
    columns: Tensor
    directions: Tensor

    def __init__(self) -> None:
        super().__init__()
        angles = torch.arange(DIRECTIONS) * 2 * math.pi / DIRECTIONS  # from straight down
        # A gradient counts toward the two directions that it lies between.
        threshold = torch.full_like(angles, -math.cos(2 * math.pi / DIRECTIONS))
        self.register_buffer("directions", torch.stack([angles.sin(), angles.cos(), threshold], 1), False)
        self.register_buffer("rows", _make_cell_weights(VIEW.height - 2, ROWS), False)
        self.register_buffer("columns", _make_cell_weights(VIEW.width - 2, COLUMNS).T.contiguous(), False)

    def forward(self, crops: Crops, pose: Tensor, weights: Tensor, timeline: Timeline) -> Tensor:
        """Features `(B, T, 108)` of the patches at `pose` `(B, T, 4)`, over their running contrast."""
        rows = [crops.pixels, crops.to_crop_pose(pose.flatten(0, 1))]
        fused = can_use_kernels(pose) and not needs_gradient(*rows)
        tables = [self.directions, self.rows, self.columns]
        cells = (_fused_cells if fused else _compute_cells)(rows, tables)[0]
        cells = (cells + cells.flip(1, 3).roll(1, 1))[..., : COLUMNS // 2].reshape(*weights.shape, -1)
        contrast = timeline.mean(cells.mean(2, keepdim=True), weights, _CONTRAST_WINDOW)
        return (cells / (contrast + _FLOOR) + _FLOOR).sqrt()


def _compute_cells(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    """`(N, directions, rows, columns)`."""
    images, pose = rows
    directions, row_weights, column_weights = (table.to(pose) for table in shared)
    grey = to_grey(sample_patches(to_float(images), pose, VIEW))[:, 0].clamp_min(0)
    logs = (grey + (_LOG_OFFSET_FRACTION * grey.mean((1, 2), keepdim=True) + _MIN_LOG_OFFSET)).log()
    x, y = logs[:, 1:-1, 2:] - logs[:, 1:-1, :-2], logs[:, 2:, 1:-1] - logs[:, :-2, 1:-1]
    gradients = torch.stack([x, y, (x * x).addcmul_(y, y).add_(_GRADIENT_EPSILON).sqrt_()], 1).flatten(2)
    edges = (directions.expand(x.shape[0], -1, -1) @ gradients).relu_().unflatten(2, x.shape[1:])
    return [row_weights @ (edges @ column_weights)]


def _run_kernel(rows: list[Tensor], shared: list[Tensor]) -> list[Tensor]:
    from lipspline.kernels.patches import compute_edge_cells

    log_offset = _LOG_OFFSET_FRACTION, _MIN_LOG_OFFSET
    return [compute_edge_cells(rows[0], rows[1], shared, VIEW, log_offset, LUMA, _GRADIENT_EPSILON)]


_fused_cells = register_fast_path("edge_cells", _compute_cells, _run_kernel)
