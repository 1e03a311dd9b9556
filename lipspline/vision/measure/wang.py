"""The seven lip features of Wang, Liew, Lau and Leung (2008), section II."""

import torch
from torch import Tensor

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT, WANG_FEATURES
from lipspline.precision import disable_autocast
from lipspline.vision.contours import (
    View,
    compute_mouth_pose,
    compute_norm,
    compute_polygon_area,
    map_to_image,
    map_to_patch,
)
from lipspline.vision.crops import Crops
from lipspline.vision.fcms import FCMS, LOG_OFFSET, fit_ellipse
from lipspline.vision.measure.interface import (
    PAPER_LOOK_AHEAD,
    PAPER_POSE_WINDOW,
    FeatureModule,
    TracedFrames,
)
from lipspline.vision.region_fit import ActiveShapeModel
from lipspline.vision.shapes import ShapeModels
from lipspline.vision.timeline import Window

_SEGMENTED_VIEW = View(56, 64, 36.0)
_CHANGE_WINDOW = Window(0.16, PAPER_LOOK_AHEAD)  # colour flickers more than the lips' outline does
_MIN_HEIGHT = 0.05  # height of a mouth, in its widths
_TEETH_ROWS = 6
_TEETH_THRESHOLD, _TEETH_SOFTNESS = -0.1, 0.15  # in log intensity; teeth lie in the lips' shade


def _split_lips(ring: Tensor) -> tuple[Tensor, Tensor]:
    """The upper and the lower lip `(..., 6, 2)`, both from left to right and without the corners."""
    return ring[..., 1:RIGHT_CORNER_INDEX, :], ring[..., RIGHT_CORNER_INDEX + 1 :, :].flip(-2)


def compute_lip_height(ring: Tensor, corner_vector: Tensor) -> Tensor:
    """Distance `(...)` between the middles of a ring's two lips, normal to `corner_vector` `(..., 2)`."""
    upper, lower = _split_lips(ring)
    x, y = (lower - upper)[..., 2:4, :].mean(-2).unbind(-1)
    return (corner_vector[..., 0] * y - corner_vector[..., 1] * x) / compute_norm(corner_vector)


def compute_teeth_area(crops: Crops, outer: Tensor, inner: Tensor) -> Tensor:
    """The fraction `(N,)` of the outer contour's area that teeth cover.

    A point inside the inner contour is tooth as far as its G²/R, which is high where it is bright and not
    red, reaches that of the lips in the same image. On grey that is its brightness. 6 × 6 points are read.
    """
    upper, lower = _split_lips(inner)
    rows = (torch.arange(_TEETH_ROWS, device=inner.device, dtype=inner.dtype) + 0.5) / _TEETH_ROWS
    inside = upper.flatten(1)[:, None].lerp(lower.flatten(1)[:, None], rows[:, None])  # (N, rows, 12)
    on_lips = torch.stack(_split_lips((outer + inner) / 2), 1).flatten(2)
    points = torch.cat([inside, on_lips], 1).flatten(1).unflatten(1, (-1, 2))
    levels = (crops.at(points)[:, :2].unflatten(2, (_TEETH_ROWS + 2, -1)).clamp_min(0) + LOG_OFFSET).log()
    whiteness = 2 * levels[:, -1] - levels[:, 0]  # (N, rows + 2, 6)
    above_lips = whiteness[:, :_TEETH_ROWS] - whiteness[:, _TEETH_ROWS:].mean((1, 2), keepdim=True)
    tooth = ((above_lips - _TEETH_THRESHOLD) / _TEETH_SOFTNESS).sigmoid().mean(1)
    gaps = compute_norm(lower - upper)
    fraction = (tooth * gaps).sum(1) / gaps.sum(1)
    return (fraction * compute_polygon_area(inner) / compute_polygon_area(outer).clamp_min(1)).clamp(0, 1)


class WangFeatures(FeatureModule):
    """Width and height are in pixels, and the shape weights in standard deviations.

    `teeth` is a fraction of the mouth's area, and `opening` the inner height over the outer.

    Args:
        refine: whether FCMS and the region fit move the outer contour first, as in the paper. Their
            change to it is smoothed over time. Grey video is never refined.
    """

    feature_names: tuple[str, ...] = WANG_FEATURES
    pose_window = PAPER_POSE_WINDOW

    def __init__(self, shape_models: ShapeModels | None = None, refine: bool = False) -> None:
        super().__init__()
        self.fcms = FCMS() if refine else None
        self.needs_colour = refine
        self.region_fit = ActiveShapeModel(shape_models)
        self.region_fit.log_settings.requires_grad_(refine)  # DDP requires a gradient for each parameter

    def forward(self, traced: TracedFrames) -> tuple[Tensor, Tensor, Tensor]:
        crops, outer, inner, weights, _ = traced
        model, valid_mask = self.region_fit.points, (weights > 0)[..., None]
        with disable_autocast(outer):
            rings = traced.concatenate_rings(model.mean.tile(2, 1)).flatten(0, 1)
            fitted, inside = rings.split(RING_POINT_COUNT, 1)
            fitted = self._refine(traced, fitted)

            corner_vector = fitted[:, RIGHT_CORNER_INDEX] - fitted[:, 0]
            width = compute_norm(corner_vector).clamp_min(1)
            height = compute_lip_height(fitted, corner_vector).maximum(_MIN_HEIGHT * width)
            shape = model.encode(fitted)[1][:, :3].unbind(1)
            opening = (compute_lip_height(inside, corner_vector) / height).clamp(0, 1)
            teeth = compute_teeth_area(crops, fitted, inside)
            features = torch.stack([width, height, *shape, teeth, opening], 1)
        features = features.unflatten(0, weights.shape).where(valid_mask, 0)
        return features, fitted.reshape(outer.shape).where(valid_mask[..., None], outer), inner

    def _refine(self, traced: TracedFrames, outer: Tensor) -> Tensor:
        """`outer` is `(B × T, 14, 2)`."""
        crops, _, _, weights, timeline = traced
        if self.fcms is None:
            return outer
        if crops.pixels.shape[1] == 1:  # the settings get a gradient of zero, since DDP requires one
            return outer + 0 * (self.fcms.log_settings.sum() + self.region_fit.log_settings.sum())
        pose = compute_mouth_pose(outer)
        start = map_to_patch(outer, pose, _SEGMENTED_VIEW)
        membership, separation = self.fcms(crops.sample_patches(pose, _SEGMENTED_VIEW), fit_ellipse(start))
        change = (self.region_fit(membership, start, separation).points - start).reshape(*weights.shape, -1)
        change = timeline.mean(change.where(weights[..., None] > 0, 0), weights.to(change), _CHANGE_WINDOW)
        return map_to_image(start + change.reshape(start.shape), pose, _SEGMENTED_VIEW)
