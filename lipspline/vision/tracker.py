"""The learned lip tracker: one network searches the crop for the mouth, another traces its lips."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors.torch import load_file
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT
from lipspline.vision.contours import View, compute_mouth_pose, compute_norm
from lipspline.vision.crops import Crops
from lipspline.vision.network import PointNetwork
from lipspline.vision.pretrained import PretrainedModule
from lipspline.vision.sampling import make_constant_vector, make_valid_mask
from lipspline.vision.timeline import Timeline, Window

NETWORKS = {"search": (View(32, 40, 20), 24), "trace": (View(48, 64, 40), 32)}  # patch and channels
POSE_WINDOW = Window(0.25)
_MAX_LAG = 0.15  # mouth widths between the smoothed centre and a confidently detected mouth
SEARCH_STRIDE = 3  # frames between those whose whole crop is searched
MIN_MOUTH_WIDTH = 2  # pixels: a lower bound that keeps patches finite


class Contours(NamedTuple):
    outer: Tensor  # (B, T, 14, 2) pixels
    inner: Tensor  # (B, T, 14, 2)
    confidence: Tensor  # (B, T) the probability that the contours are on the lips; 0 at padding


def get_weights_path(network: str) -> Path:
    return Path(__file__).parents[1] / "weights" / f"{network}.safetensors"


def _load_network(name: str) -> PointNetwork:
    with torch.random.fork_rng(devices=[]):  # loading must not advance the caller's generator
        network = PointNetwork(*NETWORKS[name])
    network.load_state_dict(load_file(get_weights_path(name)))
    return network


def compute_search_scale(height: int, width: int) -> float:
    """Return the crop pixels per input pixel of the search network, when its view covers the whole crop."""
    view = NETWORKS["search"][0]
    return max(width / view.width, height / view.height)


def get_full_view_pose(height: int, width: int) -> tuple[float, float, float, float]:
    """Return the pose at which the search network's view covers the whole crop."""
    mouth_width = compute_search_scale(height, width) * NETWORKS["search"][0].mouth_width
    return (width - 1) / 2, (height - 1) / 2, mouth_width, 0


def make_working_crops(video: Tensor, valid_mask: Tensor) -> Crops:
    """The B × T frames of `video` at no more than about 160 × 128 pixels. Padding holds no NaN."""
    if video.is_floating_point():
        video = video.where(valid_mask[..., None, None, None], 0)
    return Crops.whole(video.flatten(0, 1), max(1, int(compute_search_scale(*video.shape[-2:]) / 2)))


def sanitise_pose(pose: Tensor) -> Tensor:
    """Replace each `pose` `(..., 4)` narrower than `MIN_MOUTH_WIDTH` by a horizontal one of that width."""
    default = make_constant_vector(pose, MIN_MOUTH_WIDTH, 0)
    corner_vector = pose[..., 2:].where(compute_norm(pose[..., 2:])[..., None] > MIN_MOUTH_WIDTH, default)
    return torch.cat([pose[..., :2], corner_vector], -1)


def _smooth_pose(pose: Tensor, confidence: Tensor, timeline: Timeline, window: Window) -> Tensor:
    """Smooth `pose` `(B, T, 4)` over time. At full `confidence` the centre lags by at most `_MAX_LAG`."""
    centre, corner_vector = timeline.mean(pose, confidence, window).split(2, -1)
    lag = pose[..., :2] - centre
    excess = (1 - _MAX_LAG * compute_norm(corner_vector) / compute_norm(lag)).clamp_min(0)
    centre = torch.addcmul(centre, lag, (confidence * excess)[..., None])
    return sanitise_pose(torch.cat([centre, corner_vector], -1))


class LipTracker(PretrainedModule):
    """Outer and inner lip contours in mouth crops of any size, colour or grey.

    The mouth may lie anywhere in the crop and span from a quarter of its width to all of it.

    >>> LipTracker()(torch.rand(2, 10, 3, 90, 110), torch.tensor([10, 7])).outer.shape
    torch.Size([2, 10, 14, 2])
    """

    def __init__(self) -> None:
        super().__init__()
        self.search, self.trace = _load_network("search"), _load_network("trace")

    def forward(self, video: Tensor, lengths: Tensor | None = None) -> Contours:
        """Track the lips in `video` `(B, T, 1 or 3, H, W)`, which is uint8 or float in [0, 1].

        Args:
            lengths: `(B,)` valid frames of each clip.
        """
        valid_mask = make_valid_mask(video, lengths)
        crops = make_working_crops(video, valid_mask)
        timeline = Timeline.regular(crops.scale.view_as(valid_mask))
        return self.trace_contours(crops, *self.find_poses(crops, valid_mask, timeline), valid_mask, timeline)

    def find_poses(self, crops: Crops, valid_mask: Tensor, timeline: Timeline) -> tuple[Tensor, Tensor]:
        """Poses `(B, T, 4)` of the mouths in B × T whole `crops`, and their confidences, `(B, T)`.

        The whole crop of every third frame is searched, and then every frame around that result.
        """
        frame_indices = torch.arange(valid_mask.shape[1], device=valid_mask.device)
        size = crops.pixels.shape[2:]
        factor = max(1, int(compute_search_scale(*size)))
        # A slice's strides would tie a compiled graph to the length modulo the step.
        keyframe_indices = torch.arange(0, valid_mask.shape[1], SEARCH_STRIDE, device=valid_mask.device)
        clips = crops.pixels.unflatten(0, valid_mask.shape)
        keyframes = clips.index_select(1, keyframe_indices).flatten(0, 1)
        full_pose = make_constant_vector(crops.scale, *get_full_view_pose(*size)).expand(
            keyframes.shape[0], 4
        )
        coarse = self.refine_pose(keyframes, full_pose, factor)
        nearest = frame_indices // SEARCH_STRIDE
        pose, confidence = (field.unflatten(0, (valid_mask.shape[0], -1))[:, nearest] for field in coarse)
        smoothed = _smooth_pose(pose, confidence * valid_mask, timeline, POSE_WINDOW).flatten(0, 1)
        prediction = self.search.read(crops.pixels, smoothed, factor)
        pose = compute_mouth_pose(crops.to_frame_points(prediction.points[:, :RING_POINT_COUNT]))
        return pose.unflatten(0, valid_mask.shape), prediction.log_odds.sigmoid().view_as(valid_mask)

    def refine_pose(self, images: Tensor, pose: Tensor, factor: int) -> tuple[Tensor, Tensor]:
        """The poses `(N, 4)` of the mouths near `pose` in `images` `(N, C, H, W)`, and their confidences."""
        prediction = self.search.read(images, pose, factor)
        return compute_mouth_pose(prediction.points[:, :RING_POINT_COUNT]), prediction.log_odds.sigmoid()

    def trace_contours(
        self,
        crops: Crops,
        pose: Tensor,
        confidence: Tensor,
        valid_mask: Tensor,
        timeline: Timeline,
        window: Window = POSE_WINDOW,
    ) -> Contours:
        """Trace the lips near the poses `(B, T, 4)` that a search returned with `confidence` `(B, T)`."""
        smoothed = _smooth_pose(pose, confidence * valid_mask, timeline, window).flatten(0, 1)
        prediction = self.trace.read(crops.pixels, crops.to_crop_pose(smoothed))
        points = crops.to_frame_points(prediction.points).unflatten(0, valid_mask.shape)
        confidence = prediction.log_odds.sigmoid().view_as(valid_mask) * valid_mask
        return Contours(points[:, :, :RING_POINT_COUNT], points[:, :, RING_POINT_COUNT:], confidence)
