"""`Extractor`: the pipeline's public interface, and its distribution over threads and processes."""

import os
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS, Progress
from lipspline.data.corpora.entry import Entry, find_lost_words
from lipspline.data.corpus import list_corpus
from lipspline.data.features import FeatureSet, FeatureSetBuilder
from lipspline.data.storage import files
from lipspline.data.storage.cache import Cache
from lipspline.devices import choose_device
from lipspline.errors import BadClipsError, InputError
from lipspline.kernels.graphs import allocate_staging_buffer
from lipspline.parallel.forks import can_fork, iter_in_forked_workers
from lipspline.parallel.launch import get_core_count, get_local_process_count
from lipspline.parallel.threads import prefetch_in_thread
from lipspline.pipeline.detector import DetectorUnavailableError, LazyDetector
from lipspline.pipeline.driver import Located, Measured, Output, PipelineRun, group_chunks
from lipspline.pipeline.earlier_trackers import describe_module
from lipspline.pipeline.excerpts import add_segments
from lipspline.pipeline.frames import CROP_SIZE
from lipspline.pipeline.inference import BATCH_FRAMES, Networks, TrackResult, group_batches
from lipspline.pipeline.live import LipStream
from lipspline.pipeline.locate import FaceChoice, Framing
from lipspline.pipeline.measure import Measurer
from lipspline.pipeline.sources import ClipLike, Excerpt, Source, decode_sources, get_source_names, to_source
from lipspline.vision.features import LipFeatures
from lipspline.vision.shapes import ShapeModels

SHAPE_KIND = "shape model"
_FILES_PER_WORKER, _FILE_BYTES_PER_WORKER = 12, 2 << 20  # Less does not repay starting a worker.
_SHARED_BYTES_PER_WORKER = 256 << 20  # Of /dev/shm, for the crops that a worker sends.
_PREFETCH_STEPS = 32  # Of features that a worker may hold while the caller is busy: about 15 MB.
_MIN_PIECE_FRAMES = 128  # Of a long recording that are measured together; the last few are measured again.

type IndexedSources = Sequence[tuple[int, Source]]
type PackedStep = tuple[list[Located], Tensor]  # Chunks whose runs lack their crops, and those crops.


class Piece(NamedTuple):
    """The next frames of the clip at index `clip`. A `last` piece has the `problem` of an unusable clip."""

    clip: int
    lips: Measured | None
    last: bool
    problem: InputError | None


def load_shape_models(path: str | Path) -> ShapeModels:
    """Load the models from a file that `lipspline fit-shape` wrote."""
    return ShapeModels.from_state(files.load_tensors(path, SHAPE_KIND)[0])


class Extractor:
    """Finds, tracks and measures the lips in whole faces or mouth crops of any size.

    Args:
        recipe: whose features to measure.
        shape_models: or the file that `lipspline fit-shape` wrote; the shipped ones by default.
        framing: "crop" or "face" says what the frames show; "auto" detects it for each clip.
        detector: a file with the face detector's weights, in place of the download.
        face: which of several to follow: the "speaker", or the "largest", "left", "right" or "centre" one.
    """

    def __init__(
        self,
        recipe: str = "default",
        shape_models: ShapeModels | str | Path | None = None,
        framing: Framing = "auto",
        detector: str | Path | None = None,
        device: torch.device | str | None = None,
        face: FaceChoice = "speaker",
    ) -> None:
        if face not in get_args(FaceChoice):
            raise InputError(f"face: expected one of {', '.join(get_args(FaceChoice))}, got {face!r}")
        if framing not in get_args(Framing):
            raise InputError(f"framing: expected auto, crop or face, got {framing!r}")
        if isinstance(shape_models, str | Path):
            shape_models = load_shape_models(shape_models)
        self.framing = framing
        self.face = face
        self.device = choose_device(device)
        self.module = LipFeatures(recipe, shape_models).requires_grad_(False).to(self.device)
        self.fps = DEFAULT_FPS  # Of clips that declare no rate.
        self.detector = LazyDetector(detector)
        self._networks = Networks(self.module.tracker, self.detector, self.device)
        self._measurer = Measurer(self.module, self.device)

    @property
    def settings(self) -> dict[str, Any]:
        """What features must agree in to be used together."""
        return describe_module(self.module)

    def start_run(self, names: Sequence[str], networks: Networks | None = None) -> PipelineRun:
        """Create the driver for sources with these `names`."""
        return PipelineRun(networks or self._networks, self._measurer, self.framing, self.face, names)

    def pieces(self, clips: Sequence[ClipLike]) -> Iterator[Piece]:
        """Yield the clips' frames as they become final, in bounded memory. A clip's pieces are in order."""
        sources = [to_source(clip, self.fps) for clip in clips]
        for clip, table, is_last, error in chain.from_iterable(self._run_sources(sources)):
            yield Piece(clip, None if table is None else Measured.from_table(table), is_last, error)

    def _run_sources(self, sources: Sequence[Source]) -> Iterator[list[Output]]:
        names = get_source_names(sources)
        run = self.start_run(names)
        entries = {clip: source for clip, source in enumerate(sources) if isinstance(source, Entry)}
        locator_count = count_locating_workers(list(entries.values()), self.device)
        worker_count = count_measuring_workers(len(entries), self.device)
        if not (locator_count or worker_count):
            yield from self._measure_sources(run, list(enumerate(sources)))
            return
        yield from self._measure_sources(run, [pair for pair in enumerate(sources) if pair[0] not in entries])

        worker_run = self.start_run(names, self._prepare_worker_networks(next(iter(entries.values()))))
        if not locator_count:
            work = partial(self._measure_sources, worker_run)
            yield from iter_in_forked_workers(work, list(entries.items()), worker_count, _PREFETCH_STEPS)
            return
        steps = iter_in_forked_workers(
            lambda items: map(_pack_crops, self._locate_sources(worker_run, items)),
            list(entries.items()),
            locator_count,
        )
        batches = group_batches(steps, lambda step: len(step[1]) + 1, BATCH_FRAMES[self.device.type])
        for chunks, crops in prefetch_in_thread(map(partial(_stage_steps, self.device), batches)):
            located = _unpack_crops(chunks, crops.to(self.device, non_blocking=True))
            yield run.measure(located, _MIN_PIECE_FRAMES)

    def _prepare_worker_networks(self, first: Entry) -> Networks:
        """Return networks on the CPU for workers to inherit, with the face detector if `first` needs it."""
        networks = self._networks
        if self.device.type != "cpu":
            networks = Networks(deepcopy(self.module.tracker).cpu(), self.detector, torch.device("cpu"))
        if self.framing != "crop" and not self.detector.is_loaded:
            first_frames = Excerpt(first.path, start=first.start, end=(first.start or 0) + 0.1)
            list(self._locate_sources(self.start_run([], networks), [(0, first_frames)]))
        return networks

    def _locate_sources(self, run: PipelineRun, sources: IndexedSources) -> Iterator[list[Located]]:
        return map(run.locate, group_chunks(decode_sources(dict(sources), self.fps), run.networks.device))

    def _measure_sources(self, run: PipelineRun, sources: IndexedSources) -> Iterator[list[Output]]:
        steps = self._locate_sources(run, sources)
        if self.device.type == "cpu" and torch.get_num_threads() > 1:
            steps = prefetch_in_thread(steps)
        return (run.measure(step, _MIN_PIECE_FRAMES) for step in steps)

    def stream(self, clips: Sequence[ClipLike]) -> Iterator[tuple[int, Measured | InputError]]:
        """Yield each clip's index with its result or its error, in the order of completion."""
        pieces: defaultdict[int, list[Measured]] = defaultdict(list)
        for clip, lips, is_last, error in self.pieces(clips):
            pieces[clip] += [lips] if lips else []
            if is_last:
                clip_pieces = pieces.pop(clip)
                yield clip, error or Measured.join(clip_pieces)

    def live(self, fps: float | None = None) -> LipStream:
        """Start a stream that takes frames as they arrive. `fps` is the rate of frames that have no time."""
        return LipStream(self.start_run(["stream"]), fps or self.fps)

    def measure(self, clips: Sequence[ClipLike], progress: Progress | None = None) -> list[Measured]:
        """Return the features, contours and confidence of each clip. The bad clips are raised together."""
        outcomes: dict[int, Any] = {}
        for index, outcome in self.stream(clips):
            outcomes[index] = outcome
            if progress:
                progress(len(outcomes), len(clips))
        results = [outcomes[index] for index in range(len(clips))]
        if errors := [result for result in results if isinstance(result, InputError)]:
            raise BadClipsError(errors)
        return results

    def extract(
        self,
        corpus: str | Path | Sequence[Entry],
        skip_bad: bool = False,
        cache: str | Path | None = None,
        progress: Progress | None = None,
    ) -> FeatureSet:
        """Measure a corpus, given as a directory, a manifest or its entries.

        A cut is stored as a segment of its recording, with 10 s of context and a sample of the rest.

        Args:
            skip_bad: leave bad clips out and list them in the result's `skipped`, instead of raising them.
                A word that loses all its clips is listed too. A missing face detector is still raised.
            cache: keep finished clips in the directory `CACHE.cache`, and take them from there if it has any.
        """
        errors: list[InputError] = []
        entries = list_corpus(corpus, errors) if isinstance(corpus, str | Path) else corpus
        settings = self.settings
        # Frames spill beside the cache, because the temporary directory is often in memory.
        directory = Path(cache).parent if cache and os.access(Path(cache).parent, os.W_OK) else None
        builder = FeatureSetBuilder(self.module.feature_names, settings, directory)
        with Cache(cache, {**settings, "framing": self.framing, "face": self.face, "fps": self.fps}) as store:
            failures = add_segments(builder, entries, self.stream, store, progress)
        errors += [failures[entry] for entry in dict.fromkeys(entries) if entry in failures]
        usable = [entry for entry in entries if entry not in failures]
        blocked = [error for error in errors if isinstance(error, DetectorUnavailableError)]
        if skip_bad and blocked:
            others = f" ({len(blocked) - 1} more clips need it too)" if len(blocked) > 1 else ""
            raise InputError(f"{blocked[0]}{others}. If all clips are mouth crops, give --framing crop")
        if skip_bad and usable:
            errors += find_lost_words((entry.word for entry in entries), usable)
        if not usable or (errors and not skip_bad):
            raise BadClipsError(errors or [InputError("there are no clips")])
        return builder.build(errors)

    def feature_set(
        self,
        results: Sequence[Measured],
        entries: Sequence[Entry],
        digests: Sequence[str] | None = None,
        settings: dict[str, Any] | None = None,
    ) -> FeatureSet:
        """Label the `results` of `measure` with `entries`. `settings` default to this extractor's."""
        return FeatureSet.from_sequences(
            [result.features for result in results],
            times=[result.times for result in results],
            weights=[result.weights for result in results],
            contours=[result.contours for result in results],
            feature_names=self.module.feature_names,
            entries=entries,
            digests=digests,
            settings=self.settings if settings is None else settings,
        )


def count_measuring_workers(file_count: int, device: torch.device) -> int:
    """Return the number of processes for all stages on a CPU, where they are 1.5 times as fast as threads."""
    count = min(file_count // _FILES_PER_WORKER, torch.get_num_threads())
    return min(count, get_core_count()) if device.type == "cpu" and count > 1 and can_fork() else 0


def count_locating_workers(entries: Sequence[Entry], device: torch.device) -> int:
    """Return the number of processes that decode files and locate their mouths for an accelerator."""
    if device.type == "cpu" or not entries or not can_fork():
        return 0
    byte_count = 0
    for entry in entries[: get_core_count()]:
        with suppress(OSError):
            byte_count += Path(entry.path).stat().st_size
    useful_count = max(len(entries) // _FILES_PER_WORKER, byte_count // _FILE_BYTES_PER_WORKER)
    shared_bytes = shutil.disk_usage("/dev/shm").free // get_local_process_count()  # Containers have little.
    return min(useful_count, len(entries), get_core_count() - 1, shared_bytes // _SHARED_BYTES_PER_WORKER)


def _pack_crops(step: list[Located]) -> PackedStep:
    """Join the crops of `step`, because each tensor that leaves a process costs a shared memory segment."""
    crops = [run.crops for chunk in step for run in chunk.runs]
    stripped = [chunk._replace(runs=[run._replace(crops=None) for run in chunk.runs]) for chunk in step]  # type: ignore[arg-type]
    return stripped, torch.cat([torch.empty(0, 3, *CROP_SIZE, dtype=torch.uint8), *crops])


def _stage_steps(device: torch.device, steps: list[PackedStep]) -> PackedStep:
    """Join `steps`, with their crops in one buffer that is ready for upload."""
    chunks, crops = zip(*steps, strict=True)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():  # A new thread has device 0.
        staged = allocate_staging_buffer((sum(map(len, crops)), 3, *CROP_SIZE), torch.uint8, device)
    return list(chain(*chunks)), torch.cat(crops, out=staged)


def _unpack_crops(chunks: list[Located], crops: Tensor) -> list[Located]:
    views = iter(crops.split([len(run.placements) for chunk in chunks for run in chunk.runs] or [0]))
    return [
        chunk._replace(runs=[TrackResult(run.placements, next(views)) for run in chunk.runs])
        for chunk in chunks
    ]
