"""Scenes that are hard to track, composed from the frames `(T, 3, H, W)` of one frontal face.

Each function that moves the face also returns the map `points * scale + shift` from the plain frames' pixels.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from lipspline.pipeline.driver import Measured

FPS = 25
_MAX_ERROR = 0.15  # Mouth widths.
_EXPOSURE_SAMPLE_COUNT = 9


class Scene(NamedTuple):
    frames: Tensor  # (T, 3, H, W) uint8
    scale: Tensor  # (T,)
    shift: Tensor  # (T, 2) x, y

    def map_points(self, points: Tensor) -> Tensor:
        """`points` `(T, P, 2)` of the plain frames, in this scene."""
        return points * self.scale[:, None, None] + self.shift[:, None]


def compute_found_fraction(lips: Measured, expected: Tensor) -> float:
    """Return the fraction of frames that have weight and lie on the `expected` contours `(T, 28, 2)`."""
    errors = (lips.contours - expected).norm(dim=2).mean(1) / (expected[:, 7] - expected[:, 0]).norm(dim=1)
    return ((lips.weights > 0) & (errors < _MAX_ERROR)).float().mean().item()


def shake(frames: Tensor, amplitude: tuple[float, float], hertz: float, shutter: float = 0.0) -> Scene:
    """Move by a sine of `amplitude` (x, y) pixels, blurred over the fraction `shutter` of a frame period."""
    height, width = frames.shape[2:]
    exposure = torch.linspace(-shutter / 2, shutter / 2, _EXPOSURE_SAMPLE_COUNT if shutter else 1)
    phases = 2 * math.pi * hertz * (torch.arange(len(frames))[:, None] + exposure) / FPS
    shifts = (phases.sin()[..., None] * torch.tensor(amplitude)).round().long()
    margin = int(shifts.abs().max())
    moved = []
    for frame, frame_shifts in zip(frames, shifts, strict=True):
        padded = transforms.pad(frame, [margin], padding_mode="edge").short()
        views = [padded[:, margin - y :, margin - x :][:, :height, :width] for x, y in frame_shifts.tolist()]
        moved.append((sum(views) // len(views)).byte())
    return Scene(torch.stack(moved), torch.ones(len(frames)), shifts.float().mean(1))


def cut_between_shots(frames: Tensor, scale: float, corner: tuple[int, int], seconds: float) -> Scene:
    """Alternate every `seconds` between the full frame and a scaled copy with its top left at `corner`."""
    height, width = (round(side * scale) for side in frames.shape[2:])
    left, top = corner
    wide = frames[..., :1, :1].expand_as(frames).clone()
    wide[..., top : top + height, left : left + width] = transforms.resize(frames, [height, width])
    is_wide = torch.arange(len(frames)) / FPS // seconds % 2 == 1
    return Scene(
        wide.where(is_wide[:, None, None, None], frames),
        torch.where(is_wide, scale, 1.0),
        is_wide[:, None] * torch.tensor(corner).float(),
    )


def draw_stage(
    frames: Tensor, scale: float = 0.2, gain: float = 1.0, gap: int = 160, edge_row: int = 220
) -> Scene:
    """A wide shot of a small speaker above a red stage edge, between pillars `gap` pixels apart."""
    stage = torch.empty(360, 640, 3)
    stage[:] = torch.tensor([55, 12, 6])
    stage[edge_row:] = torch.tensor([75, 32, 18])
    stage[edge_row : edge_row + 14] = torch.tensor([85, 8, 6])
    stage[edge_row - 5 : edge_row] = torch.tensor([10, 3, 3])
    for left in (240 - gap // 2, 320 + gap // 2):
        stage[120:, left : left + 80] = torch.tensor([18, 18, 24])
    stage = transforms.gaussian_blur(gain * stage.permute(2, 0, 1), [13, 13], [2.0, 2.0]).clamp(0, 255).byte()
    speaker = frames[..., 40:, 80:250]
    height, width = (round(side * scale) for side in speaker.shape[2:])
    top = max(0, 120 - height)
    scene = stage.repeat(len(frames), 1, 1, 1)
    scene[..., top : top + height, 180 : 180 + width] = transforms.resize(speaker, [height, width])
    shift = torch.tensor([180 - 80 * scale, top - 40 * scale])
    return Scene(scene, torch.full((len(frames),), scale), shift.expand(len(frames), 2))


def cut_tight_crops(frames: Tensor, contours: Tensor, margin: float, jitter: float) -> list[Tensor]:
    """Grey crops `(1, h, w)` of the lips' bounding box in each frame, with a noisy `margin` in pixels."""
    noise = jitter * torch.randn(len(frames), 2, 2)
    lows = (contours.amin(1) - margin + noise[:, 0]).round().long().clamp_min(0).tolist()
    highs = (contours.amax(1) + margin + 1 + noise[:, 1]).round().long().tolist()
    grey = transforms.rgb_to_grayscale(frames)
    return [
        frame[:, top:bottom, left:right]
        for frame, (left, top), (right, bottom) in zip(grey, lows, highs, strict=True)
    ]


def turn_head(frame: Tensor, contour: Tensor, degrees: float) -> Tensor:
    """Project one `frame` `(3, H, W)` onto an ellipsoid with a nose, and turn it about the vertical."""
    mouth_x, mouth_y = contour.mean(0).tolist()
    unit = float(contour[7, 0] - contour[0, 0])  # The mouth's width.
    y, x = torch.broadcast_tensors(torch.arange(frame.shape[1])[:, None], torch.arange(-1.5, 1.5, 0.002))
    height = (y - mouth_y) / unit
    skull = 1 - (x / 1.45).square() - ((height + 1.2) / 2.6).square()
    nose = 0.5 * torch.exp(-(x / 0.25).square() - ((height + 0.65) / 0.45).square())
    depth = 1.6 * skull.clamp_min(0) ** 0.35 + nose
    y, x, depth = y[skull > 0], x[skull > 0], depth[skull > 0]
    colours = frame[:, y, (mouth_x + unit * x).long()].repeat(1, 2)
    colours[:, len(x) :] = (
        colours[:, :1000].float().mean(1, keepdim=True).byte() // 2
    )  # The back of the head.
    y, x, depth = y.repeat(2), x.repeat(2), torch.cat([depth, -depth])
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    order = (depth * cos - x * sin).argsort()  # The nearest point is painted last.
    turned = frame[:, :1, :1].expand_as(frame).clone().numpy()
    turned[:, y[order], (mouth_x + unit * (x * cos + depth * sin)).long()[order]] = colours[:, order].numpy()
    return torch.from_numpy(turned)
