"""The default features: Wang's seven, the lips' outline and the edges of the aligned mouth."""

import torch
from torch import Tensor

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT, WANG_FEATURES
from lipspline.precision import disable_autocast
from lipspline.vision.contours import MOUTH_WIDTHS, compute_mouth_pose, compute_norm, map_to_patch
from lipspline.vision.measure.appearance import EdgeHistograms
from lipspline.vision.measure.interface import FeatureModule, TracedFrames
from lipspline.vision.measure.wang import WangFeatures
from lipspline.vision.shapes import ShapeModels
from lipspline.vision.timeline import MAX_LOOK_AHEAD, Timeline, Window
from lipspline.vision.tracker import sanitise_pose

_WIDTH_WINDOW, _TILT_WINDOW = Window(1.3, MAX_LOOK_AHEAD), Window(0.27, MAX_LOOK_AHEAD)
_JITTER_WINDOW = Window(0.09, 0.09)
_STILLNESS_THRESHOLD = 0.015  # mouth widths: the maximum apparent movement of resting lips
_OUTLINE_NAMES = ("corner.y", *(f"{lip}{n}.y" for lip in ("upper", "lower") for n in (1, 2, 3)), "corner.x")


def smooth_pose(outer: Tensor, weights: Tensor, timeline: Timeline) -> Tensor:
    """Poses `(B, T, 4)` that follow the mouth's centre and tilt but keep its running mean width.

    A patch then shows the lips spreading and rounding, which a width for each frame would remove.
    """
    pose = sanitise_pose(compute_mouth_pose(outer))
    width = timeline.mean(compute_norm(pose[..., 2:])[..., None], weights, _WIDTH_WINDOW)
    tilt = timeline.mean(pose[..., 2:], weights, _TILT_WINDOW)
    return sanitise_pose(torch.cat([pose[..., :2], tilt * width / compute_norm(tilt)[..., None]], -1))


def compute_outline_features(outer: Tensor, inner: Tensor, pose: Tensor) -> Tensor:
    """`(..., 16)` coordinates of each ring's left half, in mouth widths, averaged with its right half."""
    x, y = map_to_patch(torch.stack([outer, inner], -3), pose[..., None, :], MOUTH_WIDTHS).unbind(-1)
    y = (y + y.flip(-1).roll(RIGHT_CORNER_INDEX + 1, -1)) / 2
    corner = (x[..., :1] - x[..., RIGHT_CORNER_INDEX, None]) / 2
    return torch.cat([y[..., :4], y[..., RING_POINT_COUNT - 3 :].flip(-1), corner], -1).flatten(-2)


def is_still(contours: Tensor, weights: Tensor) -> Tensor:
    """Whether the lips `(B, T, 28, 2)` of each clip keep their shape, `(B,)`; the head may move."""
    outer, inner = contours.split(RING_POINT_COUNT, 2)
    timeline = Timeline.regular(weights)
    shape = compute_outline_features(outer, inner, smooth_pose(outer, weights, timeline))
    shape = timeline.mean(shape, weights, _JITTER_WINDOW)
    valid_mask = weights[..., None] > 0
    return (shape.where(valid_mask, -1).amax(1) - shape.where(valid_mask, 1).amin(1)).amax(
        1
    ) < _STILLNESS_THRESHOLD


class MouthFeatures(FeatureModule):
    """Geometry and appearance of tracked lips."""

    feature_names = (
        *WANG_FEATURES,
        *(f"{ring}.{name}" for ring in ("outer", "inner") for name in _OUTLINE_NAMES),
        *EdgeHistograms.feature_names,
    )

    def __init__(self, shape_models: ShapeModels | None = None) -> None:
        super().__init__()
        self.seven = WangFeatures(shape_models)
        self.edges = EdgeHistograms()

    def forward(self, traced: TracedFrames) -> tuple[Tensor, Tensor, Tensor]:
        crops, outer, inner, weights, timeline = traced
        with disable_autocast(outer):
            pose = smooth_pose(outer, weights, timeline)
            edges = self.edges(crops, pose, weights, timeline)
            outline = compute_outline_features(outer, inner, pose)
            features = torch.cat([self.seven(traced)[0], outline, edges], -1)
        return features.where(weights[..., None] > 0, 0), outer, inner
