"""The interface of the recipes' feature modules."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lipspline.vision.crops import Crops
from lipspline.vision.timeline import Timeline, Window
from lipspline.vision.tracker import POSE_WINDOW

# The papers smooth their searches both ways in time, so the look-ahead is shared between two steps.
PAPER_POSE_WINDOW, PAPER_LOOK_AHEAD = Window(0.14, 0.12), 0.13


class TracedFrames(NamedTuple):
    """B × T frames in which the tracker has found the lips."""

    crops: Crops
    outer: Tensor  # (B, T, 14, 2) pixels
    inner: Tensor
    weights: Tensor  # (B, T); frames of weight 0 get features of 0, and keep their contours
    timeline: Timeline

    def concatenate_rings(self, default: Tensor) -> Tensor:
        """Both rings `(B, T, 28, 2)`, with the shape `default` `(28, 2)` in frames of weight 0."""
        rings = torch.cat([self.outer, self.inner], -2)
        return torch.where((self.weights > 0)[..., None, None], rings, default.detach()).to(self.crops.scale)


class FeatureModule(nn.Module):
    """From `TracedFrames` to features `(B, T, F)` and the outer and inner contours that those measure.

    A frame may depend on others only through the timeline's running means.
    """

    feature_names: tuple[str, ...]
    needs_colour = False
    pose_window = POSE_WINDOW  # over which the tracker smooths its pose
