"""`crop_videos`: save each clip's mouth as NAME.mp4, NAME.wav and NAME.contours.npz.

The video and the audio are tagged with a hash of their source and settings, so a run resumes with no cache.
"""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from lipspline.conventions import Progress
from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.media.containers import has_audio, iter_audio_chunks, probe_media
from lipspline.data.media.encoding import AUDIO_SAMPLE_RATE, FAST_PRESET, open_wave_writer, write_video
from lipspline.data.storage.outputs import check_output, is_replaceable, open_output, write_output
from lipspline.data.storage.paths import CONTOURS_SUFFIX, translate_os_errors
from lipspline.errors import BadClipsError, InputError
from lipspline.parallel.launch import get_core_count, is_main_process
from lipspline.parallel.runner import Outcomes, iter_outcomes, map_inputs
from lipspline.pipeline.cropping.cropper import CropPlan, MouthCropper
from lipspline.pipeline.cropping.layout import Layout, format_manifest, make_layout

_MIN_CLIPS_PER_WORKER = 3


class Crop(NamedTuple):
    source: Path
    path: Path
    tracked: float | None  # The fraction of tracked frames; None if an earlier run made the crop.


class CropResult(NamedTuple):
    crops: list[Crop]
    errors: list[InputError]  # Of the clips, transcripts and manifests that were not written.

    def to_json(self) -> dict[str, Any]:
        crops = [{"clip": str(c.source), "crop": str(c.path), "tracked": c.tracked} for c in self.crops]
        return {"crops": crops, "skipped": list(map(str, self.errors))}


def crop_videos(
    inputs: str | Path | Sequence[str | Path],
    output: str | Path,
    cropper: MouthCropper | None = None,
    skip_bad: bool = False,
    devices: int = 1,
    num_nodes: int = 1,
    progress: Progress | None = None,
    overwrite: bool = False,
) -> CropResult:
    """Crop the clips of videos, directories and manifests into the directory `output`, in the same tree.

    Finished crops of an earlier run are kept. The errors of bad clips are raised together after all other
    clips are saved or, with `skip_bad`, listed in the result.
    """
    paths = [Path(inputs)] if isinstance(inputs, str | Path) else list(map(Path, inputs))
    output, cropper = Path(output), cropper or MouthCropper()
    if output.exists() and not output.is_dir():
        raise InputError("exists, and is not a directory", output)
    check_output(output / ".crop", "crop")
    layout = make_layout(paths, output, cropper.fps)
    jobs = [_CropJob(source, target, cropper, overwrite) for source, target in layout.crops.items()]
    for job in jobs:
        job.check_outputs()
    for path, kind, _ in _iter_changed_labels(layout, set(layout.crops.values())):
        check_output(path, kind, overwrite=overwrite)

    outcomes = map_inputs(
        _crop_clips,
        jobs,
        _MIN_CLIPS_PER_WORKER,
        _CropJob.resume,
        cropper.device,
        devices,
        num_nodes,
        progress,
    )
    crops = [outcome for outcome in outcomes if isinstance(outcome, Crop)]
    errors = layout.errors + [outcome for outcome in outcomes if isinstance(outcome, InputError)]
    if devices * num_nodes == 1 or is_main_process():
        for path, kind, content in _iter_changed_labels(layout, {crop.path for crop in crops}):
            is_partial = bool(errors) and path.is_file() and len(content) < path.stat().st_size
            try:
                write_output(path, kind, content, overwrite, is_partial)
            except InputError as error:
                errors.append(error)
    if errors and not skip_bad:
        raise BadClipsError(errors)
    return CropResult(crops, errors)


def _iter_changed_labels(layout: Layout, crop_paths: set[Path]) -> Iterator[tuple[Path, str, bytes]]:
    """The output path, kind and content of each transcript and manifest that is not up to date."""
    for target, (source, rows) in layout.labels.items():
        with translate_os_errors(source):
            content = format_manifest(target, rows, crop_paths) if rows else source.read_bytes()
        if not (target.is_file() and target.read_bytes() == content):
            yield target, f"copy of {source.resolve()}", content


class _CropJob(NamedTuple):
    source: Entry
    target: Path
    cropper: MouthCropper
    overwrite: bool

    @property
    def kind(self) -> str:
        """It names the source, so that a crop never replaces that of another clip with the same name."""
        return f"crop of {self.source.path.resolve()}"

    @property
    def audio_path(self) -> Path:
        return self.target.with_suffix(".wav")

    @property
    def contours_path(self) -> Path:
        return self.target.with_suffix(CONTOURS_SUFFIX)

    def compute_tag(self) -> str:
        identity = json.dumps([compute_clip_digest(self.source), self.cropper.settings], sort_keys=True)
        return f"lipspline crop {hashlib.sha256(identity.encode()).hexdigest()[:32]}"

    def resume(self) -> Crop | None:
        """The result, if an earlier run saved all of it."""
        if not self.target.is_file():
            return None
        with suppress(InputError):
            tag, video = self.compute_tag(), probe_media(self.target)
            is_audio_done = not video.has_audio or probe_media(self.audio_path).comment == tag
            are_contours_done = not self.cropper.contours or is_replaceable(self.contours_path, self.kind)
            if video.comment == tag and is_audio_done and are_contours_done:
                return Crop(self.source.path, self.target, None)
        return None

    def check_outputs(self) -> None:
        paths = [self.target, self.audio_path, *([self.contours_path] if self.cropper.contours else [])]
        for path in paths:
            is_conflict = path.exists() and not is_replaceable(path, self.kind)
            if is_conflict and (path != self.audio_path or has_audio(self.source.path)) and not self.resume():
                check_output(path, self.kind, overwrite=self.overwrite)

    def save(self, plan: CropPlan) -> Crop | InputError:
        try:
            with translate_os_errors(self.target):
                self._write_files(plan)
        except InputError as error:
            return error
        return Crop(self.source.path, self.target, plan.tracking.tracked_fraction)

    def _write_files(self, plan: CropPlan) -> None:
        tag, fps = self.compute_tag(), self.cropper.fps
        policy: dict[str, Any] = {"kind": self.kind, "overwrite": self.overwrite}
        for path in (self.audio_path, self.contours_path):  # Those of an earlier crop would not match.
            if is_replaceable(path, self.kind):
                path.unlink()
        with ExitStack() as stack:
            audio = None
            if has_audio(self.source.path):
                write_samples = stack.enter_context(open_wave_writer(self.audio_path, tag, **policy))
                chunks = iter_audio_chunks(self.source.path, AUDIO_SAMPLE_RATE, self.source.start or 0)
                audio = map(
                    write_samples, _pad_or_trim(chunks, round(len(plan.times) / fps * AUDIO_SAMPLE_RATE))
                )
            write_video(self.target, plan.iter_crops(), fps, audio, tag, FAST_PRESET, **policy)
        if self.cropper.contours:
            arrays: dict[str, Any] = plan.compute_metadata()
            with open_output(self.contours_path, **policy) as temporary:
                np.savez(temporary, **arrays)


def _pad_or_trim(chunks: Iterator[np.ndarray], sample_count: int) -> Iterator[np.ndarray]:
    for chunk in chunks:
        yield chunk[:sample_count]
        sample_count -= len(chunk)
        if sample_count <= 0:
            return
    for first in range(0, sample_count, AUDIO_SAMPLE_RATE):
        yield np.zeros(min(AUDIO_SAMPLE_RATE, sample_count - first), np.float32)


def _crop_clips(jobs: Sequence[_CropJob], device: torch.device) -> Outcomes[Crop]:
    if device.type != "cpu" and min(len(jobs) // _MIN_CLIPS_PER_WORKER, get_core_count()) > 1:
        cpu = torch.device("cpu")  # Decoding and encoding dominate, so a process for each core is faster.
        yield from iter_outcomes(partial(_crop_clips, device=cpu), jobs, cpu, _MIN_CLIPS_PER_WORKER)
        return
    for index, plan in jobs[0].cropper.to(device).iter_plans([job.source for job in jobs]):
        yield index, plan if isinstance(plan, InputError) else jobs[index].save(plan)
