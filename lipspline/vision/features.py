"""From mouth crops to per-frame features, for any recipe: on whole clips, causally, or chunk by chunk."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import DEFAULT_FPS
from lipspline.errors import InputError
from lipspline.vision.crops import Crops
from lipspline.vision.measure.interface import FeatureModule, TracedFrames
from lipspline.vision.measure.luettin import LuettinFeatures
from lipspline.vision.measure.mouth import MouthFeatures
from lipspline.vision.measure.wang import WangFeatures
from lipspline.vision.pretrained import PretrainedModule
from lipspline.vision.sampling import make_valid_mask
from lipspline.vision.shapes import ShapeModels
from lipspline.vision.timeline import MAX_FRAMES_BACK, Timeline, Window
from lipspline.vision.tracker import SEARCH_STRIDE, LipTracker, make_working_crops

_FEATURE_MODULES: dict[str, Callable[[ShapeModels | None], FeatureModule]] = {
    "default": MouthFeatures,
    "wang2008": partial(WangFeatures, refine=True),
    "luettin1996": LuettinFeatures,
}
MIN_FRAME_WEIGHT = 1e-4  # of a valid frame: a network around this one should get gradients from any input
_MIN_BRIGHTNESS = 0.2  # a crop with a lower maximum has less confidence: its edges are largely noise


class Lips(NamedTuple):
    """All fields are 0 at the padding."""

    features: Tensor  # (B, T, F)
    outer: Tensor  # (B, T, 14, 2) pixels
    inner: Tensor  # (B, T, 14, 2)
    confidence: Tensor  # (B, T) the probability that the contours are on the lips

    def __getitem__(self, index: Any) -> Any:
        """Index each field, as in `lips[:2]`, `lips[mask]` or `lips[0, :10]`. A bare int selects a field.

        That exception is the tuple protocol, on which torch's utilities rely.
        """
        return [*self][index] if isinstance(index, int) else Lips(*[field[index] for field in self])

    def to(self, *arguments: Any, **options: Any) -> "Lips":
        """Apply `Tensor.to` to each field."""
        return Lips(*[field.to(*arguments, **options) for field in self])


torch.serialization.add_safe_globals([Lips])  # for `torch.load(weights_only=True)`


class LipFeatures(PretrainedModule):
    """Tracks the lips in mouth crops and measures them as `recipe` does.

    >>> lips = LipFeatures("wang2008")(torch.rand(2, 10, 3, 90, 110), torch.tensor([10, 7]))
    >>> lips.features.shape, lips.confidence.shape
    (torch.Size([2, 10, 7]), torch.Size([2, 10]))
    """

    def __init__(self, recipe: str = "default", shape_models: ShapeModels | None = None) -> None:
        super().__init__()
        if recipe not in _FEATURE_MODULES:
            raise InputError(f"unknown recipe {recipe!r}; choose from {', '.join(_FEATURE_MODULES)}")
        self.recipe = recipe
        self.tracker = LipTracker()
        self.measure = _FEATURE_MODULES[recipe](shape_models)
        self.feature_names: tuple[str, ...] = self.measure.feature_names

    def forward(self, video: Tensor, lengths: Tensor | None = None) -> Lips:
        """The arguments are those of `LipTracker`. Frames are taken to come at 25 a second."""
        valid_mask = make_valid_mask(video, lengths)
        crops = make_working_crops(video, valid_mask)
        timeline = Timeline.regular(crops.scale.view_as(valid_mask))
        return self.measure_lips(
            crops, *self.tracker.find_poses(crops, valid_mask, timeline), valid_mask, timeline
        )

    def measure_lips(
        self, crops: Crops, pose: Tensor, confidence: Tensor, valid_mask: Tensor, timeline: Timeline
    ) -> Lips:
        """Trace and measure located mouths; the arguments are those of `LipTracker.trace_contours`."""
        window = self.measure.pose_window
        contours = self.tracker.trace_contours(crops, pose, confidence, valid_mask, timeline, window)
        outer, inner, confidence = contours
        brightness = crops.subsample().amax((1, 2, 3)).view_as(confidence)
        confidence = confidence * (brightness / _MIN_BRIGHTNESS).clamp(0, 1).square()
        weights = confidence + MIN_FRAME_WEIGHT * valid_mask
        features, *rings = self.measure(TracedFrames(crops, outer, inner, weights, timeline))
        outer, inner = (ring.where(valid_mask[..., None, None], 0) for ring in rings)
        return Lips(features, outer, inner, confidence)


class TrackerState(NamedTuple):
    """Frames share one search in groups of `SEARCH_STRIDE`, so an incomplete group is tracked again."""

    video: Tensor  # (B, n, C, H, W) the frames of the incomplete group
    valid_mask: Tensor  # (B, n)
    filter_state: Tensor  # (B, up to FRAMES_BACK, FILTER_STATE_SIZE) of the frames before them


class _CausalTimeline(Timeline):
    def mean(self, values: Tensor, weights: Tensor, window: Window) -> Tensor:
        return super().mean(values, weights, Window(window.back))


def track_causally(module: LipFeatures, video: Tensor, valid_mask: Tensor) -> Lips:
    """Track whole clips `(B, T, C, H, W)`, whose padding is False in `valid_mask` `(B, T)`."""
    return _track(module, video, valid_mask, None)[0]


def track_chunk(
    module: LipFeatures, chunk: Tensor, valid_mask: Tensor, state: TrackerState | None
) -> tuple[Lips, TrackerState]:
    """Return `track_causally`'s result for these frames of longer clips, and the state for the next chunk."""
    video, filter_state = chunk, None
    if state is not None:
        expected, actual = _describe_video(state.video), _describe_video(chunk)
        if actual != expected:
            raise InputError(f"chunk: expected {expected} as before, received {actual}")
        video = torch.cat([state.video, chunk], 1)
        valid_mask = torch.cat([state.valid_mask, valid_mask], 1)
        filter_state = state.filter_state
    lips, timeline = _track(module, video, valid_mask, filter_state)

    complete_count = video.shape[1] // SEARCH_STRIDE * SEARCH_STRIDE
    new_state = timeline.get_filter_state()[:, :complete_count]
    filter_state = new_state if filter_state is None else torch.cat([filter_state, new_state], 1)
    # Copies, since the caller may reuse the chunk's buffer.
    video, valid_mask = video[:, complete_count:].clone(), valid_mask[:, complete_count:].clone()
    chunk_lips: Any = lips[:, -chunk.shape[1] :]  # mypy assumes that indexing a tuple selects a field
    return chunk_lips, TrackerState(video, valid_mask, filter_state[:, -MAX_FRAMES_BACK:])


def _describe_video(video: Tensor) -> str:
    return f"{len(video)} streams of {video.dtype} frames {tuple(video.shape[2:])}"


def _track(
    module: LipFeatures, video: Tensor, valid_mask: Tensor, filter_state: Tensor | None
) -> tuple[Lips, Timeline]:
    crops = make_working_crops(video, valid_mask)
    context_length = 0 if filter_state is None else filter_state.shape[1]
    frame_count = video.shape[1]
    frame_indices = torch.arange(context_length + frame_count, device=video.device)
    times = frame_indices[None].to(crops.scale) / DEFAULT_FPS
    left_context = None if filter_state is None else F.pad(filter_state, (0, 0, 0, frame_count))
    timeline = _CausalTimeline(times, frame_indices[context_length:], left_context)
    pose, confidence = module.tracker.find_poses(crops, valid_mask, timeline)
    return module.measure_lips(crops, pose, confidence, valid_mask, timeline), timeline
