"""The first of two passes over a clip: where its mouth is, how large its face, and when its scene changes."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from lipspline.conventions import RIGHT_CORNER_INDEX, RING_POINT_COUNT
from lipspline.data.media.containers import MIN_THREADED_PIXELS
from lipspline.errors import InputError
from lipspline.pipeline.cropping.transforms import MouthPath, SimilarityTransform, warp_frames
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.frames import FrameBatch, Roi, detect_cuts
from lipspline.pipeline.inference import (
    SEARCH_CONFIDENCE,
    VISIBLE_THRESHOLD,
    Networks,
    Pose,
    Request,
    TrackResult,
)
from lipspline.pipeline.locate import EYE_HEIGHT
from lipspline.pipeline.sources import Chunk
from lipspline.vision.tracker import MIN_MOUTH_WIDTH

MEAN_MOUTH_WIDTH = 45.0
# The eyes, nose and mouth of the mean face that auto_avsr and AV-HuBERT warp to, from its centroid.
_MEAN_FACE = np.array([-27.1 - 26.1j, 27.2 - 26.8j, -0.2 + 15.5j, 0.1 + 37.4j])
_PATCH_SIZE, _PATCH_MOUTH_WIDTH = 64, 18  # Pixels. The detector's smallest input is enough for a known face.
_DETECTION_THRESHOLD = 0.8
_MAX_MOUTH_DISTANCE = 0.4  # Mouth widths between the detector's mouth and the tracker's.
_TRACK_INTERVAL_SECONDS = 0.09  # A crop's path is smoothed over more than this, so it needs no more frames.
_SIZE_INTERVAL_SECONDS = 0.6  # Between measurements of the face.
_MAX_CACHED_PIXELS = 128 << 20  # 400 MB. A longer clip is decoded again for its crops.
_CACHE_MARGIN = 1.7  # A crop may reach this much further than the mouth suggests: lips round, and heads tilt.


class Region(NamedTuple):
    """The pixels of `roi` in consecutive frames of the size `frame_size`."""

    frames: FrameBatch
    roi: Roi
    frame_size: tuple[int, int]

    @classmethod
    def from_chunk(cls, chunk: Chunk) -> Self:
        if chunk.frames is None:
            raise chunk.error or InputError("it has no frames")
        return cls(chunk.frames, Roi.whole_frame(chunk.frames.size, 1), chunk.frames.size)

    def covers(self, transforms: SimilarityTransform, size: int) -> bool:
        """Whether it has all that crops of this `size` would show of the whole frames."""
        axes = zip(transforms.compute_bounds(size), self.roi.box.index, self.frame_size, strict=True)
        return all(
            span.start <= max(low, 0) and min(high, side - 2 * self.roi.scale) <= span.stop
            for (low, high), span, side in axes
        )


class FaceQuery(NamedTuple):
    """A mouth in one frame, whose face's size is to be written to `widths[0]`."""

    frame: FrameBatch
    pose: Pose
    widths: np.ndarray


def measure_faces(queries: Sequence[FaceQuery], networks: Networks) -> None:
    """Write the pixel width of the average mouth in each face. Where there is no face, write nothing."""
    requests, pending = [], []
    for frame, (centre, corner_vector), widths in queries:
        eyes = centre - 1j * EYE_HEIGHT * corner_vector
        if (
            0 <= eyes.real < frame.size[1] and 0 <= eyes.imag < frame.size[0]
        ):  # It sees faces in mouth crops too.
            transform = SimilarityTransform(
                np.array([(centre + eyes) / 2]), np.array([corner_vector / _PATCH_MOUTH_WIDTH])
            )
            patch = FrameBatch(warp_frames(frame, transform, _PATCH_SIZE).numpy())
            requests.append(Request("detect", patch, slice(0, 1), Roi.whole_frame(patch.size, 1)))
            pending.append(
                (
                    transform.map_to_crop(np.array([[centre]]), _PATCH_SIZE).item(),
                    abs(transform.step[0]),
                    widths,
                )
            )
    for table, (mouth, step, widths) in zip(networks.run_requests(requests), pending, strict=True):
        if not isinstance(table, InputError) and table[0, 0, -1] > _DETECTION_THRESHOLD:
            landmarks = table[0, 0, :-1].view(np.complex64)
            points = np.append(landmarks[:3], landmarks[3:].mean())
            if abs(points[-1] - mouth) < _MAX_MOUTH_DISTANCE * _PATCH_MOUTH_WIDTH:
                scale = abs(points @ _MEAN_FACE.conj()) / (abs(_MEAN_FACE) ** 2).sum()  # Least squares.
                widths[0] = MEAN_MOUTH_WIDTH * scale * step


class TrackingPass:
    """The state of one clip. Apart from a bounded frame cache, it grows by a few numbers a frame."""

    def __init__(self, with_contours: bool) -> None:
        self.regions: list[Region] | None = []  # Of all frames, unless those are too many.
        self.times: list[float] = []
        self.scene_changes: list[float] = []
        self.lips: list[Measured] = []  # Only `with_contours`, which tracks every frame.
        self.paths: list[MouthPath] = []
        self._with_contours = with_contours
        self._waiting: deque[tuple[FrameBatch, int]] = deque()  # Frames that are not final yet.
        self._last_samples: np.ndarray | None = None
        self._stride = int(with_contours)
        self._cached_pixel_count = self._tracked_count = 0
        self._sized_time = -np.inf

    @property
    def tracked_fraction(self) -> float:
        """The fraction of the tracked frames in which the mouth was found."""
        return sum(len(path.times) for path in self.paths) / self._tracked_count

    def subsample(self, chunk: Chunk) -> Chunk:
        """Record the next frames, and return those to track."""
        if chunk.frames is None:
            return chunk
        samples = chunk.frames.sample_pixels()
        is_changed = detect_cuts(samples, self._last_samples)
        self._last_samples = samples
        self.scene_changes += chunk.times[is_changed].tolist()
        if not self._stride and len(chunk.times) > 1:
            self._stride = max(1, round(_TRACK_INTERVAL_SECONDS / float(np.median(np.diff(chunk.times)))))
        is_regular = (len(self.times) + np.arange(len(samples))) % (self._stride or 1) == 0
        indices = np.flatnonzero(
            is_regular | is_changed | np.append(is_changed[1:], True)
        )  # Both sides of a cut.
        self.times += chunk.times.tolist()
        frames = chunk.frames.select(indices)
        self._waiting += [(frames, index) for index in range(len(indices))]
        return chunk._replace(frames=frames, times=chunk.times[indices])

    def cache_frames(self, chunk: Chunk, runs: Sequence[TrackResult], size: int, mouth_width: float) -> None:
        """Cache the frames, to spare a second decoding. Of large ones, keep the region around `runs`."""
        if self.regions is None or chunk.frames is None:
            return
        region = Region.from_chunk(chunk)
        visible = [
            row for run in runs for row in run.placements if row[SEARCH_CONFIDENCE] > VISIBLE_THRESHOLD
        ]
        if visible and chunk.frames.size[0] * chunk.frames.size[1] > MIN_THREADED_PIXELS:
            centre, corner_vector = Pose.from_table(np.array(visible))
            transforms = SimilarityTransform(centre, abs(corner_vector) / mouth_width)
            roi = transforms.compute_roi(round(_CACHE_MARGIN * size), region.frame_size)
            region = Region(FrameBatch(chunk.frames.read(slice(None), roi)), roi, region.frame_size)
        self._cached_pixel_count += region.frames.pixel_count
        self.regions = [*self.regions, region] if self._cached_pixel_count <= _MAX_CACHED_PIXELS else None

    def add_lips(self, lips: Measured, is_last: bool) -> list[FaceQuery]:
        """Record the measurements of tracked frames, and return the faces to measure."""
        frames = [self._waiting.popleft() for _ in range(len(lips.times))]
        self._tracked_count += len(frames)
        if self._with_contours:
            self.lips.append(lips._replace(features=lips.features[:, :0].clone()))
        points = lips.contours.numpy().view(np.complex64)[..., 0].astype(complex)
        corner_vector = points[:, RIGHT_CORNER_INDEX] - points[:, 0]
        indices = np.flatnonzero((lips.weights.numpy() > 0) & (abs(corner_vector) > MIN_MOUTH_WIDTH))
        if not len(indices):
            return []
        times = lips.times.numpy()[indices].astype(np.float64)
        scene = np.searchsorted(self.scene_changes, times, "right")
        centre = points[indices, RING_POINT_COUNT:].mean(1)
        path = MouthPath(times, centre, corner_vector[indices], scene, np.full(len(indices), np.nan))
        self.paths.append(path)

        is_due = np.append(True, MouthPath.join(self.paths[-2:]).find_cuts())[
            -len(indices) :
        ]  # A shot's first.
        is_due[-1] |= is_last
        queries = []
        for row, index in enumerate(indices):
            if is_due[row] or times[row] >= self._sized_time + _SIZE_INTERVAL_SECONDS:
                self._sized_time = times[row]
                batch, offset = frames[index]
                frame = FrameBatch(batch.frames[offset : offset + 1])
                queries.append(
                    FaceQuery(frame, Pose(centre[row], corner_vector[index]), path.typical_width[row:])
                )
        return queries
