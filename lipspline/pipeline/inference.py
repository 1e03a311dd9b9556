"""The networks that locate mouths. The requests of many recordings share their batches."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import partial
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from lipspline.conventions import RING_POINT_COUNT
from lipspline.errors import InputError
from lipspline.kernels.graphs import GraphedFunction, allocate_staging_buffer, get_padded_batch_size
from lipspline.pipeline.detector import LazyDetector
from lipspline.pipeline.frames import CROP_SIZE, FrameBatch, Roi, resize_frames
from lipspline.vision.contours import View, compute_mouth_pose
from lipspline.vision.crops import Crops
from lipspline.vision.tracker import LipTracker, sanitise_pose

BATCH_FRAMES = {"cpu": 128, "cuda": 2048}  # More overflow a CPU's caches, and gain nothing on a GPU.
MIN_GPU_BATCH_FRAMES = 32
MAX_FACE_COUNT = 3
VISIBLE_THRESHOLD = 0.5  # A mouth counts as visible above this confidence.
_DETECTOR_BATCH_PIXELS = {"cpu": 1 << 19, "cuda": 1 << 22}
_MAX_DEVICE_SCALE = 3  # The host downsamples larger regions, which would take too much memory to upload.
_SEARCH_DOWNSAMPLING = 2  # A crop's mouth is about twice as wide as the search network expects.
_MAX_SHIFT, _MAX_LOG_SCALE, _MAX_TILT = 0.3, math.log(1.45), 0.3  # Mouth widths; a log ratio; radians.
_INTERIOR_VIEW = View(32, 32, 40)  # The lips without their corners.

# The columns of a placement table, which has a float32 row for each crop. All are in the frame's pixels.
POSE, ORIGIN, SCALE = slice(0, 4), slice(4, 6), slice(6, 7)
SEARCH_CONFIDENCE, HAS_DRIFTED, FRAME_TIME, FACE_NUMBER = range(7, 11)


class Pose(NamedTuple):
    """A mouth in the frame's pixels, as x + iy. The fields are scalars or arrays."""

    centre: Any
    corner_vector: Any  # From the left corner to the right.

    @classmethod
    def from_table(cls, table: np.ndarray) -> "Pose":
        return cls(*table[..., POSE].view(np.complex64).T)

    def has_drifted_from(self, other: "Pose") -> Any:
        """Whether this mouth is too far from `other` in position, size or tilt to be tracked from there."""
        change = np.log(self.corner_vector / other.corner_vector + 1e-9)
        is_shifted = abs(self.centre - other.centre) > _MAX_SHIFT * abs(other.corner_vector)
        return is_shifted | (abs(change.real) > _MAX_LOG_SCALE) | (abs(change.imag) > _MAX_TILT)


class Request(NamedTuple):
    """One region of consecutive frames, for a network.

    Attributes:
        task: "track" finds the mouth near `pose` in each frame, and returns a `TrackResult`.
            "verify" returns `(1, 7)`: the pose, the confidences of both lip networks, and the cornerness.
            "detect" returns `(1, MAX_FACE_COUNT, 11)`: five landmarks and a score for each face.
    """

    task: Literal["track", "verify", "detect"]
    frames: FrameBatch
    span: slice
    roi: Roi
    pose: Pose = Pose(0j, 1 + 0j)

    @property
    def frame_count(self) -> int:
        return self.span.stop - self.span.start


class TrackResult(NamedTuple):
    placements: np.ndarray  # (n, 11)
    crops: Tensor  # (n, 3, h, w) uint8, on the device


def group_batches[Item](
    items: Iterable[Item], get_size: Callable[[Item], float], max_size: float
) -> Iterator[list[Item]]:
    """Group consecutive `items` whose sizes sum to at most `max_size`. A larger item is a group by itself."""
    batch: list[Item] = []
    total = 0.0
    for item in items:
        size = get_size(item)
        if batch and total + size > max_size:
            yield batch
            batch, total = [], 0
        batch.append(item)
        total += size
    if batch:
        yield batch


def place_crops(pixels: Tensor, placements: Tensor) -> Crops:
    return Crops.from_pixels(pixels, placements[:, ORIGIN], placements[:, SCALE])


def _track(tracker: LipTracker, pixels: Tensor, placements: Tensor) -> Tensor:
    # Not `place_crops`: the network's input is downsampled faster from uint8.
    crops = Crops(pixels, placements[:, ORIGIN], placements[:, SCALE])
    pose, confidence = tracker.refine_pose(
        pixels, crops.to_crop_pose(placements[:, POSE]), _SEARCH_DOWNSAMPLING
    )
    pose = torch.cat([crops.to_frame_points(pose[:, None, :2])[:, 0], pose[:, 2:] * crops.scale], 1)
    return torch.cat([sanitise_pose(pose), confidence[:, None]], 1)


def _verify(tracker: LipTracker, pixels: Tensor, placements: Tensor) -> Tensor:
    crops = place_crops(pixels, placements)
    pose = crops.to_crop_pose(placements[:, POSE])
    for _ in range(2):
        pose, search_confidence = tracker.refine_pose(crops.pixels, pose, _SEARCH_DOWNSAMPLING)
        pose = sanitise_pose(pose)
    points, log_odds = tracker.trace.read(crops.pixels, pose)
    pose = sanitise_pose(compute_mouth_pose(crops.to_frame_points(points[:, :RING_POINT_COUNT])))
    cornerness = _compute_cornerness(crops.sample_patches(pose, _INTERIOR_VIEW))
    return torch.cat([pose, torch.stack([search_confidence, log_odds.sigmoid(), cornerness], 1)], 1)


def _compute_cornerness(patches: Tensor) -> Tensor:
    """`(N,)` det / trace² of the structure tensor: 0 where all edges are parallel, and at most 0.25."""
    smoothed = F.avg_pool2d(patches, 4, 2)
    x, y = smoothed.diff(dim=3)[:, :, 1:], smoothed.diff(dim=2)[..., 1:]
    xx, yy, xy = (product.sum((1, 2, 3)) for product in (x * x, y * y, x * y))
    return (xx * yy - xy.square()) / (xx + yy + 1e-6).square()


def _detect(detector: nn.Module, pixels: Tensor, placements: Tensor) -> Tensor:
    landmarks, scores = detector(pixels, MAX_FACE_COUNT)
    landmarks = Crops(pixels, placements[:, ORIGIN], placements[:, SCALE]).to_frame_points(
        landmarks.flatten(1, 2)
    )
    return torch.cat([landmarks.view(*scores.shape, -1), scores[..., None]], -1)


class Networks:
    """Runs requests on `device`, where `tracker` is."""

    def __init__(self, tracker: LipTracker, detector: LazyDetector, device: torch.device) -> None:
        self.tracker = tracker
        self.detector = detector
        self.device = device
        self._functions = {
            "track": GraphedFunction("the search for the mouth", partial(_track, tracker), device, tracker),
            "verify": GraphedFunction(
                "the first search for the mouth", partial(_verify, tracker), device, tracker
            ),
        }

    def run_requests(self, requests: Sequence[Request]) -> list[Any]:
        """Return each request's result. That of "detect" is an `InputError` if there is no detector."""
        groups = defaultdict(list)
        for index, request in enumerate(requests):
            groups[request.task, request.roi.size if request.task == "detect" else CROP_SIZE].append(index)
        results: dict[int, Any] = {}
        for (task, size), indices in groups.items():
            if task not in self._functions:
                if isinstance(detector := self.detector.load(), InputError):
                    results |= dict.fromkeys(indices, detector)
                    continue
                detector = detector if self.device.type == "cpu" else deepcopy(detector).to(self.device)
                self._functions[task] = GraphedFunction(
                    "the face detector", partial(_detect, detector), self.device, detector
                )
            results.update(
                zip(indices, self._run_group([requests[index] for index in indices], size), strict=True)
            )
        return [results[index] for index in range(len(requests))]

    def _run_group(self, requests: list[Request], size: tuple[int, int]) -> Iterator[Any]:
        task = requests[0].task
        max_frames = BATCH_FRAMES[self.device.type]
        if task == "detect":  # A power of two needs no padding.
            max_frames = 1 << max(
                0, (_DETECTOR_BATCH_PIXELS[self.device.type] // math.prod(size)).bit_length() - 1
            )
        batches = list(group_batches(requests, lambda request: request.frame_count, max_frames))
        min_rows = MIN_GPU_BATCH_FRAMES if task == "track" else 1
        staged = [self._cut_crops(batch, size, min_rows) for batch in batches]
        tables = self._functions[task].fetch((crops, torch.from_numpy(table)) for table, crops in staged)
        for batch, (placements, pixels), table in zip(batches, staged, tables, strict=True):
            if task == "track":
                has_drifted = Pose.from_table(table).has_drifted_from(Pose.from_table(placements))
                placements[:, HAS_DRIFTED] = has_drifted & (table[:, -1] > VISIBLE_THRESHOLD)
                placements[:, POSE] = table[:, POSE]
                placements[:, SEARCH_CONFIDENCE] = table[:, -1]
            rows = slice(0, 0)
            for request in batch:
                rows = slice(rows.stop, rows.stop + request.frame_count)
                yield TrackResult(placements[rows], pixels[rows]) if task == "track" else table[rows]

    def _cut_crops(self, requests: list[Request], size: tuple[int, int], min_rows: int) -> TrackResult:
        """Return the requests' placements and crops `(N, 3, *size)` on the device. N includes padding."""
        counts = [request.frame_count for request in requests]
        row_count = get_padded_batch_size(sum(counts), self.device, min_rows)
        crops = remaining = torch.empty((row_count, 3, *size), dtype=torch.uint8, device=self.device)
        for (staged_size, roi_size, is_interleaved), group in groupby(requests, _get_staging_layout):
            members = list(group)
            count = sum(request.frame_count for request in members)
            shape = (count, *staged_size, 3) if is_interleaved else (count, 3, *staged_size)
            staged = allocate_staging_buffer(shape, torch.uint8, self.device)
            staged = staged.permute(0, 3, 1, 2) if is_interleaved else staged
            rows, array = slice(0, 0), staged.numpy()
            for request in members:
                rows = slice(rows.stop, rows.stop + request.frame_count)
                request.frames.cut(request.span, request.roi.box, array[rows])
            fill_crops(remaining[:count], staged, roi_size)
            remaining = remaining[count:]
        if len(remaining):
            remaining.zero_()
            counts[-1] += len(remaining)
        columns = np.array([(*pose, roi.origin, roi.scale, 0, 0) for *_, roi, pose in requests], np.complex64)
        return TrackResult(columns.view(np.float32).repeat(counts, 0), crops)


def _get_staging_layout(request: Request) -> tuple[tuple[int, int], tuple[int, int], bool]:
    """Return the size at which the host copies a region, its final size, and whether channels come last."""
    frames, roi = request.frames.frames, request.roi
    if isinstance(frames, list):
        return roi.size, roi.size, True
    return roi.box[2:] if roi.scale <= _MAX_DEVICE_SCALE else roi.size, roi.size, frames.strides[1] == 1


def fill_crops(crops: Tensor, regions: Tensor, size: tuple[int, int]) -> None:
    """Upload `regions` and resize them to `size`, at the top left of `crops`. Their edges fill the rest."""
    height, width = size
    crops[:, :, :height, :width] = resize_frames(regions.to(crops.device, non_blocking=True), size)
    if width < crops.shape[3]:
        crops[:, :, :height, width:] = crops[:, :, :height, width - 1 : width].clone()
    if height < crops.shape[2]:
        crops[:, :, height:] = crops[:, :, height - 1 : height].clone()
