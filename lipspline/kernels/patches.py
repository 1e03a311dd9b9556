"""From an image's own pixels to what is read of a patch in it, with no float copy of either in between."""

# mypy: allow-untyped-defs

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from lipspline.kernels.sampling import get_white_level, sample_bilinear

TILE = 256  # patch pixels that a program reads at a time
WARPS = 4
EDGE_WARPS = 4


@triton.jit
def _sample_colours(
    image, pose, pixel, height, width, green_step, white, VIEW: tl.constexpr, SHRINK: tl.constexpr
):
    """Red, green and blue from 0 to 1 at each `pixel` of a patch of (height, width, mouth width)."""
    right = (pixel % VIEW[1] - (VIEW[1] - 1) / 2) / VIEW[2]
    down = (pixel // VIEW[1] - (VIEW[0] - 1) / 2) / VIEW[2]
    cos, sin = tl.load(pose + 2), tl.load(pose + 3)
    x = (tl.load(pose) + cos * right - sin * down - (SHRINK - 1) / 2) / SHRINK
    y = (tl.load(pose + 1) + sin * right + cos * down - (SHRINK - 1) / 2) / SHRINK
    red = sample_bilinear(image, x, y, height, width, SHRINK) / white
    green = sample_bilinear(image + green_step, x, y, height, width, SHRINK) / white
    return red, green, sample_bilinear(image + 2 * green_step, x, y, height, width, SHRINK) / white


@triton.jit(do_not_specialize=["height", "width", "channels"])
def network_input_kernel(
    images, poses, planes, height, width, channels, white,
    VIEW: tl.constexpr, SHRINK: tl.constexpr, TILE: tl.constexpr,
    DARK: tl.constexpr, MIX: tl.constexpr, REDNESS: tl.constexpr, FLAT: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0).to(tl.int64)
    PIXELS: tl.constexpr = VIEW[0] * VIEW[1]
    image, green_step = images + frame * channels * height * width, (channels > 1) * height * width
    planes += frame * 2 * PIXELS
    pair = tl.arange(0, 2)[None, :]

    # Values wait in `planes` for their mean. Less that of the first tile, they lose little to float16.
    first_tile_mean = tl.zeros((2,), tl.float32)
    total = tl.zeros((TILE, 2), tl.float32)
    squares = tl.zeros((TILE, 2), tl.float32)
    for start in range(0, PIXELS, TILE):
        pixel = start + tl.arange(0, TILE)
        red, green, blue = _sample_colours(
            image, poses + 4 * frame, pixel, height, width, green_step, white, VIEW, SHRINK
        )
        red = tl.log(tl.maximum(red, 0.0) + DARK)
        green = tl.log(tl.maximum(green, 0.0) + DARK)
        blue = tl.log(tl.maximum(blue, 0.0) + DARK)
        values = tl.join(MIX[0] * red + MIX[1] * green + MIX[2] * blue, REDNESS * (red - green))
        if start == 0:
            first_tile_mean = tl.sum(values, 0) / TILE
        values -= first_tile_mean[None, :]
        total += values
        squares += values * values
        tl.store(planes + 2 * pixel[:, None] + pair, values)

    mean = tl.sum(total, 0) / PIXELS
    gain = tl.rsqrt(tl.sum(squares, 0) / PIXELS - mean * mean + FLAT)
    tl.debug_barrier()  # another thread may have stored what this one loads
    for start in range(0, PIXELS, TILE):
        offsets = 2 * (start + tl.arange(0, TILE))[:, None] + pair
        tl.store(planes + offsets, (tl.load(planes + offsets).to(tl.float32) - mean[None, :]) * gain[None, :])


def compute_network_input(
    images: Tensor, poses: Tensor, view: Sequence[float], shrink: int, *constants: object
) -> Tensor:
    """Standardised brightness and redness `(N, h, w, 2)` in float16. h × w is a multiple of `TILE`."""
    frames, channels, height, width = images.shape
    planes = poses.new_empty(frames, int(view[0]), int(view[1]), 2, dtype=torch.float16)
    network_input_kernel[(frames,)](
        *(images.contiguous(), poses.contiguous(), planes),
        *(height, width, channels, get_white_level(images), tuple(view), shrink, TILE, *constants),
        num_warps=WARPS,
        enable_fp_fusion=True,
    )
    return planes


@triton.jit(do_not_specialize=["height", "width", "channels"])
def edge_kernel(
    images, poses, directions, row_weights, column_weights, logs, cells, height, width, channels, white,
    VIEW: tl.constexpr, GRID: tl.constexpr, TILE: tl.constexpr,
    SHADOW: tl.constexpr, LUMA: tl.constexpr, EPSILON: tl.constexpr,
):  # fmt: skip
    """`GRID` is the directions, rows and columns of the cells, at most 8 each. A patch is at most 66 wide."""
    frame = tl.program_id(0).to(tl.int64)
    PIXELS: tl.constexpr = VIEW[0] * VIEW[1]
    image, green_step = images + frame * channels * height * width, (channels > 1) * height * width
    logs += frame * PIXELS
    total = tl.zeros((TILE,), tl.float32)
    for start in range(0, PIXELS, TILE):
        pixel = start + tl.arange(0, TILE)
        red, green, blue = _sample_colours(
            image, poses + 4 * frame, pixel, height, width, green_step, white, VIEW, 1
        )
        grey = tl.maximum(LUMA[0] * red + LUMA[1] * green + LUMA[2] * blue, 0.0)
        total += tl.where(pixel < PIXELS, grey, 0.0)
        tl.store(logs + pixel, grey, pixel < PIXELS)
    shadow = SHADOW[0] * tl.sum(total) / PIXELS + SHADOW[1]
    tl.debug_barrier()
    for start in range(0, PIXELS, TILE):
        pixel = start + tl.arange(0, TILE)
        tl.store(logs + pixel, tl.log(tl.load(logs + pixel, pixel < PIXELS, 1.0) + shadow), pixel < PIXELS)
    tl.debug_barrier()

    # Down the patch's rows, with its columns side by side: (column, direction, row of cells)
    column, direction = tl.arange(0, 64)[:, None, None], tl.arange(0, 8)[None, :, None]
    cell_row = tl.arange(0, 8)[None, None, :]
    in_bounds, is_direction, is_row = column < VIEW[1] - 2, direction < GRID[0], cell_row < GRID[1]
    toward_x = tl.load(directions + 3 * direction, is_direction, 0.0)
    toward_y = tl.load(directions + 3 * direction + 1, is_direction, 0.0)
    threshold = tl.load(directions + 3 * direction + 2, is_direction, 0.0)
    sums = tl.zeros((64, 8, 8), tl.float32)
    for row in range(VIEW[0] - 2):
        centre = logs + (row + 1) * VIEW[1] + column + 1
        x = tl.load(centre + 1, in_bounds, 0.0) - tl.load(centre - 1, in_bounds, 0.0)
        y = tl.load(centre + VIEW[1], in_bounds, 0.0) - tl.load(centre - VIEW[1], in_bounds, 0.0)
        edges = tl.maximum(toward_x * x + toward_y * y + threshold * tl.sqrt(x * x + y * y + EPSILON), 0.0)
        sums += edges * tl.load(row_weights + cell_row * (VIEW[0] - 2) + row, is_row, 0.0)

    cells += ((frame * GRID[0] + direction) * GRID[1] + cell_row) * GRID[2]
    for cell_column in range(GRID[2]):
        fractions = tl.load(column_weights + column * GRID[2] + cell_column, in_bounds, 0.0)
        tl.store(cells + cell_column, tl.sum(sums * fractions, 0, keep_dims=True), is_direction & is_row)


def compute_edge_cells(
    images: Tensor, poses: Tensor, tables: Sequence[Tensor], view: Sequence[float], *constants: object
) -> Tensor:
    """Edge strength `(N, directions, rows, columns)`. `tables` are the directions and the cells' weights."""
    (frames, channels, height, width), (directions, rows, columns) = images.shape, tables
    grid = len(directions), len(rows), columns.shape[1]
    logs, cells = poses.new_empty(frames, int(view[0]), int(view[1])), poses.new_empty(frames, *grid)
    edge_kernel[(frames,)](
        *(images.contiguous(), poses.contiguous(), *(table.float().contiguous() for table in tables)),
        *(logs, cells, height, width, channels, get_white_level(images), tuple(view), grid, TILE, *constants),
        num_warps=EDGE_WARPS,
        enable_fp_fusion=True,
    )
    return cells
