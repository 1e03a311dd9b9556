"""From located crops to features. The frames of many tracks share a batch, with no padding between them."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT
from lipspline.kernels.graphs import GraphedFunction, Input, get_padded_batch_size
from lipspline.pipeline.frames import CROP_SIZE
from lipspline.pipeline.inference import (
    BATCH_FRAMES,
    FACE_NUMBER,
    FRAME_TIME,
    MIN_GPU_BATCH_FRAMES,
    POSE,
    SEARCH_CONFIDENCE,
    VISIBLE_THRESHOLD,
    TrackResult,
    group_batches,
    place_crops,
)
from lipspline.vision.features import LipFeatures
from lipspline.vision.timeline import FILTER_STATE_SIZE, MAX_FRAMES_BACK, Timeline

# Blur takes the tracing network's confidence to 0 while its contours are still within 5% of the mouth's
# width. So a lit frame whose mouth the search network sees has at least this fraction of that confidence.
_LOCATED_FRACTION = 0.25
_MIN_BRIGHTNESS = 0.2
_TRACK_GAP_SECONDS = 10.0  # Between tracks on a batch's timeline: more than any running mean spans.

# The columns of a measurement table, which has a float32 row for each frame.
TIME, FACE, CONFIDENCE, COLOUR = range(4)
CONTOURS = slice(4, 4 + 4 * RING_POINT_COUNT)
FEATURES = slice(CONTOURS.stop, None)


@dataclass
class LookaheadBuffer:
    """One track's frames that are not final yet, and the filter state of the frames before them."""

    runs: list[TrackResult] = field(default_factory=list)
    frame_count: int = 0
    left_context: np.ndarray | None = None  # (n, 1 + FILTER_STATE_SIZE): each frame's time and state

    def append(self, run: TrackResult) -> None:
        self.runs.append(run)
        self.frame_count += len(run.placements)

    def release(self, times: np.ndarray, filter_state: np.ndarray) -> None:
        """Drop the first frames, which have these `times` and this `filter_state`."""
        context = np.column_stack([times, filter_state])
        if self.left_context is not None:
            context = np.concatenate([self.left_context, context])
        self.left_context = context[-MAX_FRAMES_BACK:]
        placements, crops = zip(*self.runs, strict=True)
        self.runs = [
            TrackResult(np.concatenate(placements)[len(times) :], torch.cat(crops)[len(times) :].clone())
        ]
        self.frame_count -= len(times)


def _measure_crops(
    module: LipFeatures,
    pixels: Tensor,
    placements: Tensor,
    times: Tensor,
    indices: Tensor,
    state: Tensor | None = None,
) -> Tensor:
    """Return each crop's row of the measurement table, followed by its filter state."""
    crops = place_crops(pixels, placements)
    search_confidence = placements[None, :, SEARCH_CONFIDENCE]
    valid_mask = torch.ones_like(search_confidence, dtype=torch.bool)
    timeline = Timeline(times[None], indices, None if state is None else state[None])
    is_visible = search_confidence > VISIBLE_THRESHOLD
    pose_weights = search_confidence.masked_fill(is_visible, 1)  # Less would let a moving mouth's patch lag.
    lips = module.measure_lips(crops, placements[None, :, POSE], pose_weights, valid_mask, timeline)
    samples = crops.subsample()
    is_lit = samples.amax((1, 2, 3)) > _MIN_BRIGHTNESS
    confidence = lips.confidence.maximum(_LOCATED_FRACTION * search_confidence * (is_visible & is_lit))[0]
    colour = 255 * samples.diff(dim=1).abs().mean((1, 2, 3))  # The mean difference between channels.
    scalars = torch.stack([placements[:, FRAME_TIME], placements[:, FACE_NUMBER], confidence, colour], 1)
    return torch.cat(
        [
            scalars,
            lips.outer[0].flatten(1),
            lips.inner[0].flatten(1),
            lips.features[0],
            timeline.get_filter_state()[0],
        ],
        1,
    )


class Measurer:
    """Runs `module`, which is on `device`, on the frames in look-ahead buffers."""

    def __init__(self, module: LipFeatures, device: torch.device) -> None:
        self.module = module
        self.device = device
        self.column_count = FEATURES.start + len(module.feature_names)
        self._function = GraphedFunction(
            "measuring the lips", partial(_measure_crops, module), device, module
        )

    def measure(self, buffers: list[LookaheadBuffer]) -> list[np.ndarray]:
        """Return `(n, column_count + FILTER_STATE_SIZE)` for each buffer: measurements, then filter state."""
        batches = list(
            group_batches(buffers, lambda buffer: buffer.frame_count, BATCH_FRAMES[self.device.type])
        )
        results = []
        for batch, table in zip(batches, self._function.fetch(map(self._make_inputs, batches)), strict=True):
            for buffer in batch:
                results.append(table[: buffer.frame_count])
                table = table[buffer.frame_count :]
        return results

    def _make_inputs(self, buffers: list[LookaheadBuffer]) -> list[Input]:
        """Lay the buffers out on one timeline, each after its left context. Padding is one more track."""
        tables, crops = map(list, zip(*(run for buffer in buffers for run in buffer.runs), strict=True))
        contexts = [buffer.left_context for buffer in buffers if buffer.left_context is not None]
        counts = np.array(
            [(0 if b.left_context is None else len(b.left_context), b.frame_count) for b in buffers]
        )
        context_count, frame_count = counts.sum(0).tolist()
        row_count = get_padded_batch_size(frame_count, self.device, MIN_GPU_BATCH_FRAMES)
        timeline_length = get_padded_batch_size(row_count + context_count, self.device)
        padding = row_count - frame_count
        if padding:
            crops.append(crops[0].new_empty(padding, 3, *CROP_SIZE))
            tables.append(tables[0][:1].repeat(padding, 0))
        placements = np.concatenate(tables)
        counts = np.vstack([counts, (timeline_length - row_count - context_count, padding)])

        is_measured = np.tile([False, True], len(counts)).repeat(counts.ravel())
        times = np.zeros(timeline_length)
        times[is_measured] = placements[:, FRAME_TIME]
        state = []
        if contexts:
            rows, context = np.flatnonzero(~is_measured)[:context_count], np.concatenate(contexts)
            times[rows] = context[:, 0]
            state = [np.zeros((timeline_length, FILTER_STATE_SIZE), np.float32)]
            state[0][rows] = context[:, 1:]
        times += np.arange(len(counts)).repeat(counts.sum(1)) * (times.max() + _TRACK_GAP_SECONDS)
        return [crops, *map(torch.from_numpy, (placements, times, np.flatnonzero(is_measured), *state))]
