"""`MouthCropper`: from a clip of a face to steady, upright squares around its mouth."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.storage import limits
from lipspline.errors import InputError
from lipspline.pipeline.cropping.tracking_pass import MEAN_MOUTH_WIDTH, Region, TrackingPass, measure_faces
from lipspline.pipeline.cropping.transforms import MouthPath, SimilarityTransform, fit_transforms, warp_frames
from lipspline.pipeline.driver import Measured, group_chunks
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.locate import NO_MOUTH, FaceChoice, Framing
from lipspline.pipeline.sources import (
    CHUNK_FRAMES,
    ClipLike,
    Source,
    decode_sources,
    get_source_names,
    to_source,
)

STANDARD_SIZE = 96
MIN_SIZE, MAX_SIZE = 16, 1024
MIN_FPS, MAX_FPS = 1, 240


class Cropped(NamedTuple):
    frames: Tensor  # (T, 3, size, size) uint8 RGB
    times: Tensor  # (T,) seconds
    maps: Tensor  # (T, 2, 3) from x, y, 1 in a crop to x, y in the input's frame
    contours: Tensor | None = None  # (T, 28, 2) in the crop's pixels; NaN where the mouth was lost
    confidence: Tensor | None = None  # (T,)


class CropPlan:
    """The crops of a tracked clip, which are cut on demand."""

    def __init__(
        self, source: Source, tracking: TrackingPass, size: int, fps: float, mouth_width: float
    ) -> None:
        self.source = source
        self.tracking = tracking
        self.size = size
        times = np.array(tracking.times)
        frame_period = np.median(np.diff(times)) if len(times) > 1 else 1 / fps
        count = max(1, round((times[-1] + frame_period) * fps))
        limits.check_frames(Path(get_source_names([source])[0]), count)
        self.times = np.arange(count) / fps
        self.frame_indices = np.searchsorted((times[1:] + times[:-1]) / 2, self.times)  # The nearest frames.
        path, scene_changes = MouthPath.join(tracking.paths), np.array(tracking.scene_changes)
        self.transforms = fit_transforms(path, scene_changes, times[self.frame_indices], mouth_width)

    @cached_property
    def is_cached(self) -> bool:
        """Whether the frame cache has all that the crops show, so that nothing is decoded again."""
        batches = self._iter_batches(self.tracking.regions or ())
        return bool(self.tracking.regions) and all(
            region.covers(batch, self.size) for region, _, batch in batches
        )

    def iter_crops(self) -> Iterator[Tensor]:
        """Yield the crops in order, in batches of uint8 `(n, 3, size, size)`."""
        regions = self.tracking.regions if self.is_cached else None
        decoded = map(Region.from_chunk, decode_sources({0: self.source}))
        for (frames, roi, _), indices, (centre, step) in self._iter_batches(regions or decoded):
            transforms = SimilarityTransform((centre - roi.origin) / roi.scale, step / roi.scale)
            yield warp_frames(frames.select(indices), transforms, self.size)

    def _iter_batches(
        self, regions: Iterable[Region]
    ) -> Iterator[tuple[Region, np.ndarray, SimilarityTransform]]:
        """Yield each batch of crops: their region, their frames' indices in it, and their transforms."""
        offset = 0
        for region in regions:
            start, stop = np.searchsorted(self.frame_indices, [offset, offset + len(region.frames)])
            for first in range(start, stop, CHUNK_FRAMES):
                span = slice(first, min(first + CHUNK_FRAMES, stop))
                yield region, self.frame_indices[span] - offset, self.transforms.select(span)
            offset += len(region.frames)

    def compute_metadata(self) -> dict[str, np.ndarray]:
        """Return the fields of `Cropped` other than the frames, as float32."""
        fields = {"times": self.times, "maps": self.transforms.to_matrices(self.size)}
        if self.tracking.lips:
            lips = Measured._make(field[self.frame_indices] for field in Measured.join(self.tracking.lips))
            points = self.transforms.map_to_crop(lips.contours.numpy() @ np.array([1, 1j]), self.size)
            fields["contours"] = np.stack([points.real, points.imag], -1)
            fields["contours"][lips.weights.numpy() == 0] = np.nan
            fields["confidence"] = lips.confidence.numpy()
        return {name: values.astype(np.float32) for name, values in fields.items()}


class MouthCropper:
    """Crops clips as auto_avsr and AV-HuBERT prepare theirs. Call it on a path, an `Entry` or uint8 frames.

    Args:
        size: the side of the crops, in pixels.
        fps: their rate. Each is cut from the input's nearest frame.
        mouth_width: in pixels, of the average mouth. By default it is 45 in 96.
        contours: also give the lips' contours, for which every frame is tracked.

    The other arguments are those of `Extractor`. In a `DataLoader`'s workers, the device is the CPU.
    """

    def __init__(
        self,
        size: int = STANDARD_SIZE,
        fps: float = DEFAULT_FPS,
        mouth_width: float | None = None,
        contours: bool = False,
        framing: Framing = "auto",
        detector: str | Path | None = None,
        device: torch.device | str | None = None,
        face: FaceChoice = "speaker",
    ) -> None:
        if not isinstance(size, int) or size % 2 or not MIN_SIZE <= size <= MAX_SIZE:
            raise InputError(f"size: expected an even number from {MIN_SIZE} to {MAX_SIZE}, got {size}")
        if not MIN_FPS <= fps <= MAX_FPS:
            raise InputError(f"fps: expected a number from {MIN_FPS} to {MAX_FPS}, got {fps:g}")
        mouth_width = MEAN_MOUTH_WIDTH * size / STANDARD_SIZE if mouth_width is None else mouth_width
        if not size / 16 <= mouth_width <= size:
            raise InputError(
                f"mouth width: expected from {size / 16:g} to {size} pixels, got {mouth_width:g}"
            )
        self.size = size
        self.fps = float(fps)
        self.mouth_width = float(mouth_width)
        self.contours = contours
        self.framing, self.detector, self.device, self.face = framing, detector, device, face
        # By device. None is ever removed: a forked worker aborts if it frees its parent's CUDA objects.
        self._extractors: dict[torch.device | str | None, Extractor] = {}
        self._get_extractor()  # Refuses bad settings at once.

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_extractors": {}}

    @property
    def settings(self) -> dict[str, Any]:
        """All that the crops depend on besides the clip."""
        return {name: getattr(self, name) for name in ("size", "fps", "mouth_width", "framing", "face")}

    def __call__(self, clip: ClipLike) -> Cropped:
        source = to_source(clip)
        ((_, plan),) = self.iter_plans([source])
        if isinstance(plan, InputError):
            raise plan
        limits.check_memory(Path(get_source_names([source])[0]), 3 * len(plan.times) * self.size**2)
        fields = {name: torch.from_numpy(values) for name, values in plan.compute_metadata().items()}
        return Cropped(torch.cat(list(plan.iter_crops())), **fields)

    def iter_plans(self, sources: Sequence[Source]) -> Iterator[tuple[int, CropPlan | InputError]]:
        """Yield each source's index with its plan or its error, in the order of completion."""
        extractor, names = self._get_extractor(), get_source_names(sources)
        run = extractor.start_run(names)
        passes: defaultdict[int, TrackingPass] = defaultdict(lambda: TrackingPass(self.contours))
        for chunks in group_chunks(decode_sources(dict(enumerate(sources))), extractor.device):
            located = run.locate([passes[chunk.clip].subsample(chunk) for chunk in chunks])
            for chunk, located_chunk in zip(chunks, located, strict=True):
                passes[chunk.clip].cache_frames(chunk, located_chunk.runs, self.size, self.mouth_width)
            outputs, queries = run.measure(located), []
            for clip, table, is_last, _error in outputs:
                queries += [] if table is None else passes[clip].add_lips(Measured.from_table(table), is_last)
            if self.framing != "crop":
                measure_faces(queries, run.networks)
            for clip, _table, _is_last, error in filter(lambda output: output.is_last, outputs):
                tracked = passes.pop(clip)
                try:
                    if error or not tracked.paths:
                        raise error or InputError(NO_MOUTH, names[clip])
                    yield clip, CropPlan(sources[clip], tracked, self.size, self.fps, self.mouth_width)
                except InputError as failure:
                    yield clip, failure

    def to(self, device: torch.device) -> "MouthCropper":
        """Return a cropper with these settings on `device`, which shares this one's loaded networks."""
        cropper = copy(self)
        cropper.device, cropper._extractors = device, self._extractors
        return cropper

    def _get_extractor(self) -> Extractor:
        device = (
            torch.device("cpu") if get_worker_info() else self.device
        )  # A fork cannot use its parent's GPU.
        if device not in self._extractors:
            extractor = Extractor("default", None, self.framing, self.detector, device, self.face)
            self._extractors[device] = self._extractors[extractor.device] = extractor
        return self._extractors[device]
