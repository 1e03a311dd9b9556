"""The layers of the tracker's networks in half precision, each with its bias and ReLU in one pass.

With a dozen to four dozen channels, a layer's time goes to moving its activations. A library's convolution,
bias and ReLU move them three times, and round differently at each batch size.
"""

# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

DEPTH = 32  # products summed in one step
VOTE_CELLS = 16  # cells counted in one step
WARPS = 4


@triton.jit(do_not_specialize=["count"])
def layer_kernel(
    inputs, extras, weights, biases, outputs, count,
    IN: tl.constexpr, OUT: tl.constexpr, TAPS: tl.constexpr, EXTRA: tl.constexpr,
    STRIDE: tl.constexpr, PADDING: tl.constexpr, RELU: tl.constexpr,
    PIXELS: tl.constexpr, SLOTS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    """`IN` and `OUT` are heights, widths and channels; `TAPS` and `EXTRA` are heights and widths."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)[:, None]
    frame, position = pixel // (OUT[0] * OUT[1]), (pixel % (OUT[0] * OUT[1])).to(tl.int32)
    top, left = position // OUT[1] * STRIDE - PADDING, position % OUT[1] * STRIDE - PADDING
    channel = tl.arange(0, SLOTS)[None, :]
    TERMS: tl.constexpr = TAPS[0] * TAPS[1] * IN[2]
    inputs += frame * (IN[0] * IN[1] * IN[2])
    extras += frame * (EXTRA[0] * EXTRA[1] * IN[2])

    total = tl.zeros((PIXELS, SLOTS), tl.float32)
    for step in range((TERMS + DEPTH - 1) // DEPTH):
        term = step * DEPTH + tl.arange(0, DEPTH)
        tap, source = term // IN[2], term % IN[2]
        y, x = top + (tap // TAPS[1])[None, :], left + (tap % TAPS[1])[None, :]
        in_bounds = (
            (pixel < count) & (term < TERMS)[None, :] & (y >= 0) & (y < IN[0]) & (x >= 0) & (x < IN[1])
        )
        values = tl.load(inputs + (y * IN[1] + x) * IN[2] + source[None, :], in_bounds, 0.0)
        if EXTRA[0] > 0:
            cell = y // (IN[0] // EXTRA[0]) * EXTRA[1] + x // (IN[1] // EXTRA[1])
            values += tl.load(extras + cell * IN[2] + source[None, :], in_bounds, 0.0)
        offsets = channel * TERMS + (source * (TAPS[0] * TAPS[1]) + tap)[:, None]
        slopes = tl.load(weights + offsets, (term < TERMS)[:, None] & (channel < OUT[2]), 0.0)
        total = tl.dot(values, slopes.to(tl.float16), total)

    total += tl.load(biases + channel, channel < OUT[2], 0.0).to(tl.float32)
    if RELU:
        total = tl.maximum(total, 0.0)
    tl.store(outputs + pixel * OUT[2] + channel, total, (pixel < count) & (channel < OUT[2]))


def apply_layer(
    inputs: Tensor,
    extras: Tensor | None,
    weights: Tensor,
    biases: Tensor,
    stride: int,
    padding: int,
    relu: bool,
) -> Tensor:
    """A convolution of float16 `inputs` `(N, H, W, C)` plus `extras`, which are enlarged to their size."""
    frames, *size = inputs.shape
    height, width = ((size[axis] + 2 * padding - weights.shape[2 + axis]) // stride + 1 for axis in (0, 1))
    outputs, count = inputs.new_empty(frames, height, width, len(weights)), frames * height * width
    slots = max(16, triton.next_power_of_2(len(weights)))
    pixels = 128 if has_tensor_cores(inputs.device) else max(16, 1024 // slots)
    layer_kernel[(triton.cdiv(count, pixels),)](
        *(tensor.contiguous() for tensor in (inputs, inputs if extras is None else extras, weights, biases)),
        *(outputs, count, tuple(size), tuple(outputs.shape[1:]), tuple(weights.shape[2:])),
        *(
            (0, 0) if extras is None else tuple(extras.shape[1:3]),
            stride,
            padding,
            relu,
            pixels,
            slots,
            DEPTH,
        ),
        num_warps=WARPS,
        enable_fp_fusion=True,
    )
    return outputs


def has_tensor_cores(device: torch.device) -> bool:
    """Before sm_80 Triton multiplies without them, and only a small tile fits the registers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


@triton.jit
def vote_kernel(
    cells, poses, weights, biases, points,
    GRID: tl.constexpr, POINTS: tl.constexpr, VIEW: tl.constexpr, STRIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`GRID` is the cells' rows, columns and channels. There are at most 32 points and 32 channels."""
    frame = tl.program_id(0).to(tl.int64)
    CELLS: tl.constexpr = GRID[0] * GRID[1]
    point, channel = tl.arange(0, 32), tl.arange(0, 32)
    weight_mask = (point < POINTS)[:, None] & (channel < GRID[2])[None, :]
    weights += point[:, None] * GRID[2] + channel[None, :]
    slopes = tl.load(weights, weight_mask, 0.0).to(tl.float16)

    # A softmax over the cells, a block at a time, with weighted sums of the cells and their coordinates
    top, total = tl.full((32,), -1e30, tl.float32), tl.zeros((32,), tl.float32)
    x, y, mean_cell = tl.zeros((32,), tl.float32), tl.zeros((32,), tl.float32), tl.zeros((32, 32), tl.float32)
    for start in range(0, CELLS, BLOCK):
        cell = start + tl.arange(0, BLOCK)
        cell_mask = (cell < CELLS)[:, None] & (channel < GRID[2])[None, :]
        values = tl.load(cells + (frame * CELLS + cell[:, None]) * GRID[2] + channel[None, :], cell_mask, 0.0)
        logits = tl.where((cell < CELLS)[None, :], tl.dot(slopes, tl.trans(values)), -1e30)
        new_top = tl.maximum(top, tl.max(logits, 1))
        fractions, rescale = tl.exp(logits - new_top[:, None]).to(tl.float16), tl.exp(top - new_top)
        mean_cell = tl.dot(fractions, values, mean_cell * rescale[:, None])
        exact = fractions.to(tl.float32)
        total = total * rescale + tl.sum(exact, 1)
        x = x * rescale + tl.sum(exact * (cell % GRID[1])[None, :], 1)
        y = y * rescale + tl.sum(exact * (cell // GRID[1])[None, :], 1)
        top = new_top

    x += tl.sum(mean_cell * tl.load(weights + POINTS * GRID[2], weight_mask, 0.0), 1)
    y += tl.sum(mean_cell * tl.load(weights + 2 * POINTS * GRID[2], weight_mask, 0.0), 1)
    x = x / total + tl.load(biases + POINTS + point, point < POINTS, 0.0)
    y = y / total + tl.load(biases + 2 * POINTS + point, point < POINTS, 0.0)
    right = (STRIDE * x + (STRIDE - VIEW[1]) / 2) / VIEW[2]
    down = (STRIDE * y + (STRIDE - VIEW[0]) / 2) / VIEW[2]
    pose, points = poses + 4 * frame, points + 2 * (frame * POINTS + point)
    cos, sin = tl.load(pose + 2), tl.load(pose + 3)
    tl.store(points, tl.load(pose) + cos * right - sin * down, point < POINTS)
    tl.store(points + 1, tl.load(pose + 1) + sin * right + cos * down, point < POINTS)


def count_votes(
    cells: Tensor, poses: Tensor, weights: Tensor, biases: Tensor, view: tuple[float, ...], stride: int
) -> Tensor:
    """Points `(N, P, 2)` in the image, from the float16 `cells` `(N, h, w, C)` of its patches at `poses`."""
    points = poses.new_empty(len(cells), len(biases) // 3, 2)
    vote_kernel[(len(cells),)](
        *(tensor.contiguous() for tensor in (cells, poses, weights, biases)),
        *(points, tuple(cells.shape[1:]), points.shape[1], view, stride, VOTE_CELLS),
        num_warps=WARPS,
        enable_fp_fusion=True,
    )
    return points
