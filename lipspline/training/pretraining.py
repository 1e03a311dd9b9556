"""`lipspline pretrain`: from unlabelled video with audio to an encoder file, resumably."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import DDPStrategy

from lipspline.checks import check_count
from lipspline.data.corpora.entry import SPLIT_PARTS
from lipspline.data.corpus import Entry, find_clips, list_corpus
from lipspline.data.features import FeatureSet
from lipspline.data.media.containers import has_audio
from lipspline.data.storage.outputs import check_output
from lipspline.devices import choose_device
from lipspline.encoder import FRAME_SHIFT_SECONDS, KIND, LipEncoder
from lipspline.errors import BadClipsError, InputError
from lipspline.parallel.distributed import run_distributed
from lipspline.parallel.launch import detect_launch, is_main_process
from lipspline.parallel.shard import Shard
from lipspline.parallel.trainer import open_trainer
from lipspline.pipeline.extractor import Extractor
from lipspline.reader.data_source import DataSource
from lipspline.training.alignment import Alignment, align_chunks
from lipspline.training.chunks import SpeechModel, make_chunks
from lipspline.training.contrastive import STEPS_PER_EPOCH, ContrastiveModule

_FRAMES_PER_STEP = 30  # Of video, by default: about 20 passes over it.
_MIN_STEP_COUNT, _MAX_STEP_COUNT = 800, 50_000
_HELD_OUT_FRACTION, _MAX_HELD_OUT_COUNT = 0.05, 100
_MIN_CHUNK_COUNT = 8
_MIN_REPORTED_LAG = 4  # Frames. Smaller lags are corrected too, but ordinary recordings have them.


class PretrainingResult(NamedTuple):
    encoder: LipEncoder
    seconds: float  # Of video that was used.
    match_accuracy: float  # The fraction of held-out 1 s windows that match their own audio best,
    candidate_count: int  # among this many.
    audio_delays: dict[str, float]  # Seconds by which a file's audio was late, if clearly out of sync.
    skipped: list[InputError]  # Bad files, and audio that does not follow the lips.


def pretrain_encoder(
    videos: str | Path | Sequence[str | Path],
    output: str | Path,
    *,
    speech_model: str | None = None,
    steps: int | None = None,
    seed: int = 0,
    skip_bad: bool = False,
    overwrite: bool = False,
    make_extractor: Callable[..., Extractor] = Extractor,
    device: torch.device | str | None = None,
    devices: int = 1,
    num_nodes: int = 1,
    progress: Callable[[str, int, int], None] = lambda stage, done, total: None,
) -> PretrainingResult:
    """Train an encoder on `videos` and save it. Finished work stays in `OUTPUT.cache` until then.

    Args:
        videos: video files, directories and manifests.
        speech_model: a Whisper model, such as "openai/whisper-tiny", whose states replace log-mel targets.
        steps: of the optimiser; by default proportional to the duration of the video.
        skip_bad: leave out files with no audio, silent audio or no lips, instead of raising them.
        make_extractor: builds the `Extractor` for a `device=`.
        progress: takes the stage's name, and its finished and total counts.
    """
    check_count("steps", _MIN_STEP_COUNT if steps is None else steps, STEPS_PER_EPOCH, math.inf)
    if num_nodes > 1 and not detect_launch():
        raise InputError("num_nodes: pretraining on several nodes needs torchrun or srun")
    paths = [Path(path) for path in ([videos] if isinstance(videos, str | Path) else videos)]
    output, process_count = Path(output), devices * num_nodes
    source, errors = _list_videos(paths, output)
    check_output(output, KIND, [*paths, *source.input_paths], overwrite)
    if not source.entries or (errors and not skip_bad):
        raise BadClipsError(errors or [InputError("there are no videos")])
    target_model = SpeechModel(speech_model).to(choose_device(device)) if speech_model else None
    report = {stage: partial(progress, stage) for stage in ("Tracking", "Reading audio", "Training")}
    features = source.load_features(make_extractor, skip_bad, device, devices, num_nodes, report["Tracking"])

    data_key = features.entries, features.digests, features.settings, speech_model
    chunks_path = _make_cache_path(output, data_key)
    if not chunks_path.exists():
        chunks_path.parent.mkdir(0o700, parents=True, exist_ok=True)
        make_chunks(features, target_model, chunks_path.parent, report["Reading audio"]).save(chunks_path)
    chunks = FeatureSet.load(chunks_path)
    errors += [*features.skipped, *(InputError(*error) for error in chunks.settings["errors"])]
    if errors and not skip_bad:
        raise BadClipsError(errors)
    alignment = align_chunks(chunks)
    frame_count = int(chunks.lengths[alignment.match_mask].sum())
    if alignment.match_mask.sum() < _MIN_CHUNK_COUNT:
        seconds = frame_count * FRAME_SHIFT_SECONDS
        raise InputError(
            f"only {seconds:.0f} s of video have audio that follows the lips; give several minutes"
        )

    default_steps = max(frame_count // (_FRAMES_PER_STEP * process_count), _MIN_STEP_COUNT)
    steps = steps or min(default_steps, _MAX_STEP_COUNT)
    checkpoint_path = _make_cache_path(output, (data_key, steps, seed, process_count))
    with TemporaryDirectory() as directory:
        fit = partial(_fit_shard, chunks_path, alignment, steps, seed, checkpoint_path, Path(directory))
        results = run_distributed(fit, device, devices, num_nodes, report["Training"])
    encoder, match_accuracy, candidate_count = results[0]
    if process_count == 1 or is_main_process():
        encoder.save(output, overwrite)
        source.remove_cache()
    delays, mismatches = _describe_alignment(chunks, alignment)
    seconds = frame_count * FRAME_SHIFT_SECONDS
    return PretrainingResult(encoder, seconds, match_accuracy, candidate_count, delays, errors + mismatches)


def _list_videos(paths: Sequence[Path], output: Path) -> tuple[DataSource, list[InputError]]:
    """The videos that have audio, and the others' errors. A manifest's test split is never used."""
    entries: list[Entry] = []
    errors: list[InputError] = []
    for path in paths:
        if path.is_dir():
            entries += map(Entry, find_clips(path, errors, Path(f"{output}.cache"))[0])
        else:
            rows = list_corpus(path, errors)
            test_paths = {row.path for row in rows if SPLIT_PARTS.get(row.split or "") == "test"}
            # A word's cut is too short to learn from, so its whole file is used.
            entries += [Entry(row.path) if row.word else row for row in rows if row.path not in test_paths]
    audio_flags = {entry: has_audio(entry.path) for entry in entries}
    errors += [InputError("no audio can be read from it", e.name) for e in audio_flags if not audio_flags[e]]
    return DataSource([entry for entry in audio_flags if audio_flags[entry]], cache=output), errors


def _make_cache_path(output: Path, key: Any) -> Path:
    return Path(f"{output}.cache", f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.shard")


def _describe_alignment(
    chunks: FeatureSet, alignment: Alignment
) -> tuple[dict[str, float], list[InputError]]:
    delays = {}
    frame_counts, unmatched_counts = Counter[str](), Counter[str]()
    names = (str(entry.text) for entry in chunks.entries)
    columns = (tensor.tolist() for tensor in (chunks.lengths, *alignment))
    for name, length, lag, is_match in zip(names, *columns, strict=True):
        frame_counts[name] += length
        unmatched_counts[name] += 0 if is_match else length
        if is_match and abs(lag) >= _MIN_REPORTED_LAG:
            delays[name] = round(lag * FRAME_SHIFT_SECONDS, 2)
    cause = "in {:.1f} s of {:.1f} s the audio does not follow the lips (music, or another voice?)"
    return delays, [
        InputError(cause.format(count * FRAME_SHIFT_SECONDS, frame_counts[name] * FRAME_SHIFT_SECONDS), name)
        for name, count in (+unmatched_counts).items()
    ]


class _ShardEnvironment(LightningEnvironment):
    """Presents each process of `run_distributed` to Lightning as a running node with one device."""

    creates_processes_externally = True

    def __init__(self, rank: int) -> None:
        super().__init__()
        self._rank = rank

    def local_rank(self) -> int:
        return 0

    def node_rank(self) -> int:
        return self._rank


def _fit_shard(
    chunks_path: Path,
    alignment: Alignment,
    steps: int,
    seed: int,
    checkpoint_path: Path,
    rendezvous_directory: Path,
    shard: Shard,
) -> tuple[LipEncoder, float, int]:
    """Train on this rank. Returns the encoder, its match accuracy and the number of candidates."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        indices = alignment.match_mask.nonzero()[:, 0]
        indices = indices[torch.randperm(len(indices))]
        held_out_count = min(max(round(_HELD_OUT_FRACTION * len(indices)), 2), _MAX_HELD_OUT_COUNT)
        held_out_indices, train_indices = indices.tensor_split([held_out_count])
        module = ContrastiveModule(FeatureSet.load(chunks_path), alignment.lags, train_indices, steps, seed)

    def save_checkpoint(trainer: Trainer, _: Any) -> None:
        trainer.save_checkpoint(partial_path := checkpoint_path.with_suffix(".partial.shard"))
        if trainer.is_global_zero:
            partial_path.replace(checkpoint_path)

    callback = LambdaCallback(
        on_train_batch_end=lambda trainer, *_: shard.progress(trainer.global_step, steps),
        on_train_epoch_end=save_checkpoint,
    )
    options: dict[str, Any] = {"max_steps": steps, "callbacks": [callback], "use_distributed_sampler": False}
    if shard.device.type == "cuda":
        options["precision"] = "bf16-mixed" if torch.cuda.is_bf16_supported(False) else "16-mixed"
    if shard.size > 1:
        options.update(strategy=DDPStrategy(), plugins=[_ShardEnvironment(shard.rank)], num_nodes=shard.size)
    with ExitStack() as stack:
        if shard.size > 1 and not dist.is_initialized():  # Only a launcher's processes have a group already.
            store = (rendezvous_directory / "store").as_uri()
            dist.init_process_group("gloo", store, rank=shard.rank, world_size=shard.size)
            stack.callback(dist.destroy_process_group)
        trainer = stack.enter_context(open_trainer(shard.device, barebones=True, **options))
        trainer.fit(module, ckpt_path=checkpoint_path if checkpoint_path.exists() else None)
    encoder = module.encoder.eval().requires_grad_(False)
    return encoder, module.compute_match_accuracy(held_out_indices), held_out_count
