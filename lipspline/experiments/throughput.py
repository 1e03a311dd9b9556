"""This machine's speed at each stage and end to end, on built-in clips or on a user's videos."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from lipspline.conventions import WANG_FEATURES, Progress
from lipspline.data.features import FeatureSet
from lipspline.data.render import write_corpus
from lipspline.data.video import read_chunks, read_clip
from lipspline.errors import InputError
from lipspline.experiments.evaluation import evaluate
from lipspline.experiments.portrait import write_portrait
from lipspline.experiments.splits import make_splits
from lipspline.experiments.timing import get_peak_resident_bytes, time_function
from lipspline.kernels import can_use_kernels
from lipspline.kernels.checked import TOLERANCE, check_results, compute_relative_error, reset_checks
from lipspline.pipeline.cropping.cropper import MouthCropper
from lipspline.pipeline.extractor import Extractor
from lipspline.reader.batching import Examples
from lipspline.reader.lip_reader import LipReader
from lipspline.recipes import RECIPES, get_recipe
from lipspline.vision.fcms import FCMS
from lipspline.vision.features import LipFeatures
from lipspline.vision.region_fit import ActiveShapeModel
from lipspline.words.endpoints import normalise_time
from lipspline.words.papers.em import fit_splines
from lipspline.words.sequences import make_sequences
from lipspline.words.statistics import Statistics, compute_curve_statistics
from lipspline.words.training import gather_members

EM_ITERATION_COUNT = 30
_CUDA_WARM_UP_COUNT = 2  # A graph is captured at the second call of each size.
_LIVE_BYTES = 384 << 20  # of the decoded frames that are pushed to the live stream


class Sizes(NamedTuple):
    words: int
    takes: int
    file_copies: int  # times that each file is decoded in one run
    batch: int  # clips of 30 frames
    splits: int
    em_splits: int
    repeats: int
    full_size_frames: int


SIZES = {"cpu": Sizes(5, 6, 1, 8, 100, 200, 3, 60), "cuda": Sizes(10, 20, 8, 256, 100, 800, 5, 300)}


class _Job(NamedTuple):
    name: str
    unit: str
    amount: int  # units in one run
    run: Callable[[], Any]
    has_kernel: bool = False  # then `run` returns a tuple of tensors


@torch.no_grad()
def run_benchmark(
    device: torch.device | str | None = None,
    progress: Progress = lambda done, total: None,
    videos: Sequence[Path] = (),
    detector: Path | None = None,
) -> dict[str, Any]:
    """Time every stage, and check each fast path that this device uses against its reference implementation.

    Returns the JSON result. With `videos`, only those are timed, with a model of the rendered words.
    """
    reset_checks()
    reader = LipReader(device=device, detector=detector)
    device, sizes = reader.device, SIZES[reader.device.type]
    stages, kernels, omitted = [], [], []
    with TemporaryDirectory() as directory:
        corpus = Path(directory, "corpus")
        jobs = _make_video_jobs("Your videos", reader, detector, videos) if videos else []
        write_corpus(corpus, 1, sizes.words, sizes.takes, device=device)
        features = reader.extractor.extract(corpus)
        reader.fit(features)
        if not videos:
            jobs += _make_vision_jobs(reader, features, sizes)
            jobs += _make_word_jobs(features, sizes, device)
            jobs += _make_file_jobs(reader, features, sizes)
            if isinstance(detector_error := reader.extractor.detector.load(), InputError):
                omitted.append(f"the 1080p face: {detector_error}")
            else:
                write_portrait(portrait := Path(directory, "portrait.mp4"), sizes.full_size_frames)
                jobs += _make_video_jobs("1080p face", reader, detector, [portrait])
        for job in jobs:
            stages.append(_time_job(job, device, sizes.repeats))
            if job.has_kernel and can_use_kernels(torch.empty(1, device=device)):
                kernels.append(_check_kernel(job, stages[-1]["seconds"], device))
            progress(len(stages), len(jobs))
    device_name = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    return {
        "machine": f"{device_name}, torch {torch.__version__}, threads: {torch.get_num_threads()}",
        "repeats": sizes.repeats,
        "stages": stages,
        "kernels": kernels,
        "fast_paths": [
            {"name": name, "error": min(error, 1.0), "failure": failure}
            for name, (error, failure) in check_results.items()
        ],
        "omitted": omitted,
    }


def _make_vision_jobs(reader: LipReader, features: FeatureSet, sizes: Sizes) -> list[_Job]:
    paths = [features.entries[clip % len(features)].path for clip in range(sizes.batch)]
    video = torch.stack([read_clip(path).frames for path in paths]).to(reader.device)
    images = video.flatten(0, 1) / 255
    fcms, fit = FCMS().to(reader.device), ActiveShapeModel().to(reader.device)
    frame_count = len(images)
    modules = {"Lip tracking": reader.extractor.module.tracker}
    for recipe in RECIPES:
        modules[f"Crops to features, {recipe}"] = LipFeatures(recipe).to(reader.device)  # type: ignore[assignment]
    return [
        _Job("Colour conversion + FCMS", "frames", frame_count, partial(fcms, images), True),
        _Job("Shape fit", "frames", frame_count, partial(fit, fcms(images).membership), True),
        *(
            _Job(name, "frames", frame_count, partial(module, video), name.endswith("default"))
            for name, module in modules.items()
        ),
    ]


def _make_word_jobs(features: FeatureSet, sizes: Sizes, device: torch.device) -> list[_Job]:
    wang_features = features.select_columns(WANG_FEATURES)
    words = len(features.words)
    spline, hmm = (get_recipe("wang2008", name).build().to(device) for name in ("spline", "hmm"))
    clips = Examples.of(wang_features, spline, device)
    values = wang_features.features.to(device)
    train = make_splits(features, splits=sizes.em_splits).blocks[0].train.to(device)
    members = gather_members(clips.labels, train, words)
    standardised = (values - values.mean((0, 1))) / values.std((0, 1)).clamp_min(1e-6)
    jobs = []
    for size in (5, 9):
        statistics, _ = compute_curve_statistics(normalise_time(make_sequences(standardised)), 4, size - 4)
        curves = Statistics(*map(members.gather, statistics))
        steps = curves.energy.numel() * EM_ITERATION_COUNT
        jobs.append(
            _Job(
                f"EM, k = {size}",
                "curve-steps",
                steps,
                partial(fit_splines, curves, EM_ITERATION_COUNT),
                True,
            )
        )
    train = train[: sizes.splits]
    clips.fit(spline, train)
    splits = partial(evaluate, features, splits=sizes.splits, device=device)
    return [
        *jobs,
        _Job("Spline scoring", "clips", len(train) * len(features), lambda: (spline(clips.summaries),), True),
        _Job(
            "HMM training",
            "models",
            len(train) * words,
            partial(Examples.of(wang_features, hmm, device).fit, hmm, train),
        ),
        _Job(f"Evaluating {len(features)} clips, from features", "splits", sizes.splits, splits),
    ]


def _make_file_jobs(reader: LipReader, features: FeatureSet, sizes: Sizes) -> list[_Job]:
    paths = [entry.path for entry in features.entries] * sizes.file_copies
    frame_count = int(features.lengths.sum()) * sizes.file_copies
    clip = read_clip(paths[0])

    def make_latency_job(recipe: str) -> _Job:
        measure = partial(Extractor(recipe, device=reader.device).measure, [clip])
        is_checked = recipe == "default"  # the papers' searches amplify rounding
        return _Job(f"One decoded clip to features, {recipe}", "clips", 1, lambda: measure()[0], is_checked)

    return [
        _Job("Decoding", "frames", frame_count, partial(_decode_files, paths)),
        _Job("Video files to features", "frames", frame_count, partial(reader.extractor.measure, paths)),
        _Job("Video files to words", "clips", len(paths), partial(reader.predict, paths)),
        *map(make_latency_job, RECIPES),
        _Job("One decoded clip to its word", "clips", 1, partial(reader.predict, clip)),
    ]


def _make_video_jobs(
    title: str, reader: LipReader, detector: Path | None, paths: Sequence[Path]
) -> list[_Job]:
    """The jobs on whole recordings. A bad one raises here, before anything is timed."""
    frame_count = sum(len(lips.times) for lips in reader.extractor.measure(paths))
    cropper = MouthCropper(detector=detector, device=reader.device)
    chunk = next(read_chunks(paths[0], chunk_bytes=_LIVE_BYTES))
    images = chunk.frames.permute(0, 2, 3, 1).contiguous().numpy()

    def crop_videos() -> None:
        for path in paths:
            cropper(path)

    def stream_frames() -> None:
        stream = reader.live()
        for image, time in zip(images, chunk.times.tolist(), strict=True):
            stream.push(image, time)
        stream.finish()

    return [
        _Job(f"{title}, decoding", "frames", frame_count, partial(_decode_files, paths)),
        _Job(f"{title} to features", "frames", frame_count, partial(reader.extractor.measure, paths)),
        _Job(f"{title} to mouth crops", "frames", frame_count, crop_videos),
        _Job(f"{title} to a transcript", "frames", frame_count, partial(reader.transcribe, paths)),
        _Job(f"{title}, live to words", "frames", len(images), stream_frames),
    ]


def _decode_files(paths: Sequence[Path]) -> None:
    for path in paths:
        for _ in read_chunks(path):
            pass


def _time_job(job: _Job, device: torch.device, repeats: int) -> dict[str, Any]:
    for _ in range(_CUDA_WARM_UP_COUNT if device.type == "cuda" else 0):
        job.run()
    seconds, spread, peak_bytes, _ = time_function(job.run, device, repeats)
    timing = {"seconds": seconds, "spread": spread, "peak_bytes": peak_bytes or get_peak_resident_bytes()}
    return {"name": job.name, "unit": job.unit, "rate": job.amount / seconds, **timing}


def _check_kernel(job: _Job, seconds: float, device: torch.device) -> dict[str, Any]:
    with patch.dict(os.environ, LIPSPLINE_KERNELS="0"):
        expected = job.run()
        speedup = time_function(job.run, device, repeats=3).median / seconds
    error = min(compute_relative_error(job.run(), expected), 1.0)
    return {"name": job.name, "error": error, "agrees": error <= TOLERANCE, "speedup": speedup}
