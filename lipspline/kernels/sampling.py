"""Reading images between their pixels; `lipspline.vision.sampling` is the reference."""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

POINTS_PER_PROGRAM = 64


@triton.jit
def _load_block_mean(plane, column, row, width, SHRINK: tl.constexpr):
    total = tl.zeros_like(column).to(tl.float32)
    for dy in tl.static_range(SHRINK):
        for dx in tl.static_range(SHRINK):
            total += tl.load(plane + (row * SHRINK + dy) * width + column * SHRINK + dx).to(tl.float32)
    return total / (SHRINK * SHRINK)


@triton.jit
def sample_bilinear(plane, x, y, height, width, SHRINK: tl.constexpr = 1):
    """Values at pixels x, y of one plane shrunk by averaging; edges are repeated, and NaN reads the first."""
    last_column, last_row = width // SHRINK - 1, height // SHRINK - 1
    x = tl.minimum(tl.where(x > 0, x, 0.0), last_column.to(tl.float32))
    y = tl.minimum(tl.where(y > 0, y, 0.0), last_row.to(tl.float32))
    left, top = x.to(tl.int32), y.to(tl.int32)
    right, bottom = tl.minimum(left + 1, last_column), tl.minimum(top + 1, last_row)
    dx, dy = x - left, y - top
    upper = _load_block_mean(plane, left, top, width, SHRINK) * (1 - dx)
    upper += _load_block_mean(plane, right, top, width, SHRINK) * dx
    lower = _load_block_mean(plane, left, bottom, width, SHRINK) * (1 - dx)
    lower += _load_block_mean(plane, right, bottom, width, SHRINK) * dx
    return upper + dy * (lower - upper)


def get_white_level(images: Tensor) -> float:
    return 255.0 if images.dtype == torch.uint8 else 1.0


@triton.jit(do_not_specialize=["height", "width", "channels", "count"])
def points_kernel(images, xs, ys, values, height, width, channels, count, white, BLOCK: tl.constexpr):
    plane = tl.program_id(0).to(tl.int64)
    point = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    valid_mask, offset = point < count, plane // channels * count + point
    x, y = tl.load(xs + offset, valid_mask, 0.0), tl.load(ys + offset, valid_mask, 0.0)
    value = sample_bilinear(images + plane * height * width, x, y, height, width)
    tl.store(values + plane * count + point, value / white, valid_mask)


def sample_points(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Values `(N, C, ...)` from 0 to 1 of `images` `(N, C, H, W)` at pixels `x`, `y` `(N, ...)`."""
    (frames, channels, height, width), count = images.shape, x[0].numel()
    values = x.new_empty(frames, channels, *x.shape[1:])
    points_kernel[(frames * channels, triton.cdiv(count, POINTS_PER_PROGRAM))](
        *(images.contiguous(), x.contiguous(), y.contiguous(), values),
        *(height, width, channels, count, get_white_level(images), POINTS_PER_PROGRAM),
        num_warps=2,
        enable_fp_fusion=True,
    )
    return values
