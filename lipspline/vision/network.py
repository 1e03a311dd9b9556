"""The small network that finds the 28 lip points in a patch. Its maps are `(N, h, w, channels)`."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.conventions import RING_POINT_COUNT
from lipspline.kernels import can_use_kernels, needs_gradient
from lipspline.kernels.checked import register_fast_path
from lipspline.precision import disable_autocast
from lipspline.vision.contours import View, map_to_image, sample_patches
from lipspline.vision.sampling import downsample_frames, downsample_pose

POINT_COUNT = 2 * RING_POINT_COUNT
STRIDE = 4  # patch pixels to a voting cell
LOG_OFFSET = 0.08  # added before the logarithm, so that noise in the shadows is not amplified
_BRIGHTNESS, _REDNESS = (0.3, 0.55, 0.15), 2.0  # weights of the logs of R, G and B, and of log R/G
_MIN_VARIANCE = 2e-3  # a variance below this is noise, and is not amplified


class PointPrediction(NamedTuple):
    points: Tensor  # (N, 28, 2) pixels
    log_odds: Tensor  # (N,) that the patch shows a mouth and the points are on its lips


def standardise_colour(patches: Tensor) -> Tensor:
    """`(N, 1 or 3, h, w)` in [0, 1] -> `(N, h, w, 2)`, standardised in each patch.

    Illumination is multiplicative, so subtracting the mean logarithm removes its colour and strength.
    """
    red, green, blue = patches.clamp_min(0).add_(LOG_OFFSET).log_().expand(-1, 3, -1, -1).unbind(1)
    brightness = (_BRIGHTNESS[0] * red).add_(green, alpha=_BRIGHTNESS[1]).add_(blue, alpha=_BRIGHTNESS[2])
    planes = torch.stack([brightness, (red - green).mul_(_REDNESS)], 1)
    return F.layer_norm(planes, planes.shape[2:], eps=_MIN_VARIANCE).permute(0, 2, 3, 1).contiguous()


class PointNetwork(nn.Module):
    """Every cell of the patch votes for every point, with a weight.

    Voting is translation-equivariant, so it needs fewer training faces than direct regression.
    """

    def __init__(self, view: View, channels: int) -> None:
        super().__init__()
        self.view = view
        half, wide = channels // 2, channels * 3 // 2
        self.stem = nn.Conv2d(2, half, 4, 2, 1)
        self.reduce = nn.Conv2d(half, channels, 3, 2, 1)
        self.detail = nn.Conv2d(channels, channels, 3, 1, 1)
        self.down = nn.Conv2d(channels, wide, 3, 2, 1)
        self.surround = nn.Conv2d(wide, wide, 3, 1, 1)
        self.squeeze = nn.Conv2d(wide, channels, 3, 2, 1)
        self.whole = nn.Linear(channels * -(-view.height // 16) * -(-view.width // 16), 2 * channels)
        self.spread = nn.Linear(2 * channels, wide)
        self.up = nn.Conv2d(wide, channels, 3, 1, 1)
        self.merge = nn.Conv2d(channels, channels, 3, 1, 1)
        self.vote = nn.Conv2d(channels, 3 * POINT_COUNT, 1)
        self.judge = nn.Linear(2 * channels, 1)

    def forward(self, patches: Tensor) -> PointPrediction:
        """The points in the pixels of `sample_patches` `(N, 1 or 3, h, w)`, which are in [0, 1]."""
        cells, log_odds = self._compute_cells(standardise_colour(patches), fused=False)
        points = _count_votes(cells, self.vote.weight, cast(Tensor, self.vote.bias), patches.dtype)
        return PointPrediction(points, log_odds.to(patches))

    def read(self, images: Tensor, pose: Tensor, factor: int = 1) -> PointPrediction:
        """The points near `pose` `(N, 4)` in uint8 or float `images` `(N, C, H, W)`, in their pixels.

        The patch is sampled from the images downsampled by `factor`, so that it does not alias.
        """
        fused = can_use_kernels(pose) and not needs_gradient(images, pose, *self.parameters())
        planes = (_fused_input if fused else _compute_input)([images, pose], [], *self.view, factor)[0]
        cells, log_odds = self._compute_cells(planes, fused)
        vote = _detach_if([self.vote.weight, cast(Tensor, self.vote.bias)], fused)
        points = (_fused_points if fused else _compute_points)([cells, pose], vote, *self.view)[0]
        return PointPrediction(points, log_odds.to(pose))

    def _compute_cells(self, planes: Tensor, fused: bool) -> tuple[Tensor, Tensor]:
        """The voting cells `(N, h / 4, w / 4, channels)` of standardised `planes`, and log-odds `(N,)`."""

        def apply(module: nn.Module, *maps: Tensor, relu: bool = True) -> Tensor:
            weight, bias = cast(Tensor, module.weight), cast(Tensor, module.bias)
            if isinstance(module, nn.Conv2d):
                stride, padding = module.stride[0], cast(int, module.padding[0])
            else:  # a linear layer is a convolution as large as its input
                weight, stride, padding = weight.view(len(weight), -1, *maps[0].shape[1:3]), 1, 0
            run = _fused_layer if fused else _apply_layer
            return run(list(maps), _detach_if([weight, bias], fused), stride, padding, relu)[0]

        fine = apply(self.detail, apply(self.reduce, apply(self.stem, planes)))
        coarse = apply(self.surround, apply(self.down, fine))
        embedding = apply(self.whole, apply(self.squeeze, coarse))
        coarse = apply(self.up, coarse, apply(self.spread, embedding, relu=False))
        return apply(self.merge, fine, coarse), apply(self.judge, embedding, relu=False).flatten()


def _detach_if(parameters: list[Tensor], fused: bool) -> list[Tensor]:
    return [parameter.detach() for parameter in parameters] if fused else parameters


def _compute_input(
    rows: list[Tensor], shared: list[Tensor], height: int, width: int, mouth: float, factor: int
) -> list[Tensor]:
    images, pose = rows
    images, pose = downsample_frames(images, factor), downsample_pose(pose, factor)
    return [standardise_colour(sample_patches(images, pose, View(height, width, mouth)))]


def _apply_layer(
    rows: list[Tensor], shared: list[Tensor], stride: int, padding: int, relu: bool
) -> list[Tensor]:
    """A convolution of the first of `rows`. A second, smaller one is enlarged and added to it first."""
    weight, bias = shared
    maps, *extras = (row.permute(0, 3, 1, 2) for row in rows)
    for extra in extras:
        maps = maps + (extra if extra.shape[2:] == (1, 1) else F.interpolate(extra, maps.shape[2:]))
    if weight.shape[2:] == maps.shape[2:] and not padding:
        result = F.linear(maps.flatten(1).to(weight.dtype), weight.flatten(1), bias)[:, None, None]
    else:
        result = F.conv2d(maps.to(weight.dtype), weight, bias, stride, padding).permute(0, 2, 3, 1)
    return [result.relu_() if relu else result]


def _count_votes(cells: Tensor, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> Tensor:
    """Points `(N, 28, 2)`. A vote is linear in its cell, so it is cheaper to average the cells first."""
    with disable_autocast(cells):  # half precision cannot hold a position
        rows, columns = (torch.arange(size, device=cells.device, dtype=dtype) for size in cells.shape[1:3])
        centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), -1).flatten(0, 1)
        cells = cells.flatten(1, 2).to(dtype)  # (N, cells, channels)
        slopes = weight.to(dtype).reshape(3, POINT_COUNT, -1)  # for the weight, x and y
        weights = (slopes[0].expand(cells.shape[0], -1, -1) @ cells.mT).softmax(2)  # (N, 28, cells)
        offsets = ((weights @ cells)[:, None] * slopes[1:]).sum(3) + bias.view(3, POINT_COUNT)[1:]
        return STRIDE * (weights @ centres + offsets.mT) + (STRIDE - 1) / 2


def _compute_points(
    rows: list[Tensor], shared: list[Tensor], height: int, width: int, mouth: float
) -> list[Tensor]:
    (cells, pose), (weight, bias) = rows, shared
    return [map_to_image(_count_votes(cells, weight, bias, pose.dtype), pose, View(height, width, mouth))]


def _run_input_kernel(rows: list[Tensor], shared: list[Tensor], *settings: int) -> list[Tensor]:
    from lipspline.kernels.patches import compute_network_input

    (images, pose), (*view, factor) = rows, settings
    constants = LOG_OFFSET, _BRIGHTNESS, _REDNESS, _MIN_VARIANCE
    return [compute_network_input(images, pose, view, factor, *constants)]


def _run_layer_kernel(rows: list[Tensor], shared: list[Tensor], *settings: Any) -> list[Tensor]:
    from lipspline.kernels.network import apply_layer

    extra = rows[1] if len(rows) > 1 else None
    return [apply_layer(rows[0], extra, shared[0], shared[1], *settings)]


def _run_points_kernel(rows: list[Tensor], shared: list[Tensor], *view: float) -> list[Tensor]:
    from lipspline.kernels.network import count_votes

    (cells, pose), (weight, bias) = rows, shared
    return [count_votes(cells, pose, weight, bias, view, STRIDE)]


_fused_input = register_fast_path("network_input", _compute_input, _run_input_kernel, torch.float16)
_fused_layer = register_fast_path("network_layer", _apply_layer, _run_layer_kernel, torch.float16)
_fused_points = register_fast_path("network_votes", _compute_points, _run_points_kernel)
