"""The LightningModule that fits and tests batches of splits, each batch as large as memory allows."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lipspline.data.storage.cache import Cache
from lipspline.errors import InputError
from lipspline.experiments.splits import SINGLE_SPEAKER_PROTOCOLS, Block
from lipspline.experiments.trial import UNTESTED, Trial
from lipspline.parallel.runner import iter_outcomes
from lipspline.parallel.shard import DeviceError, Shard
from lipspline.parallel.trainer import open_trainer
from lipspline.reader.batching import Examples
from lipspline.words.training import gather_members

CPU_BATCH_BYTES = 96 << 20  # Larger batches exceed the caches and are slower.
_MASK_BYTES = 40  # for each split and each clip of its batch
_CUDA_MEMORY_FRACTION = 0.6  # of the free memory; the remainder allows for fragmentation
_MIN_TRIALS_PER_WORKER = 4


def get_memory_budget(device: torch.device) -> int:
    """Return the bytes that one batch of splits may use."""
    if device.type != "cuda":
        return CPU_BATCH_BYTES
    cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return int(_CUDA_MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes))


class SplitRunner(LightningModule):
    """Runs one shard of a trial's splits. A batch is a list of (block, row) pairs, each with its own model.

    `predicted` `(V, S, N)` is each variant's label for each split and clip, or `UNTESTED`.
    """

    def __init__(self, trial: Trial, shard: Shard) -> None:
        super().__init__()
        self.trial, self.shard = trial, shard
        self.predicted = torch.full((1, len(trial.splits), len(trial.features)), UNTESTED, dtype=torch.int32)
        self.examples = Examples.of(trial.features, trial.recipe.build(), shard.device)
        if trial.splits.protocol in SINGLE_SPEAKER_PROTOCOLS:  # No split needs a model for each speaker.
            self.examples = self.examples._replace(speakers=torch.zeros_like(self.examples.speakers))
        self.batches = self._plan_batches()

    def _plan_batches(self) -> list[list[tuple[Block, int]]]:
        blocks, rows = self.trial.splits.blocks, range(len(self.trial.splits))
        if self.trial.splits.protocol == "adaptation":  # The rows of a block share one fit.
            return [[(block, row) for row in rows] for block in blocks[self.shard.get_slice(len(blocks))]]
        models = list(product(blocks, rows))
        models = models[self.shard.get_slice(len(models))]
        batch_size = max(1, get_memory_budget(self.shard.device) // max(map(self._estimate_bytes, blocks)))
        batch_count = -(-len(models) // batch_size)
        edges = [len(models) * index // max(batch_count, 1) for index in range(batch_count + 1)]
        return [models[edges[index] : edges[index + 1]] for index in range(batch_count)]

    def _estimate_bytes(self, block: Block) -> int:
        features = self.trial.features
        test_count, train_count = int(block.test.sum(1).max()), int(block.train.sum(1).max())
        sizes = int(features.lengths[block.clips].max()), len(features.feature_names), len(features.words)
        model_bytes = self.trial.recipe.build().estimate_split_bytes(test_count, *sizes, train_count)
        return model_bytes + _MASK_BYTES * len(features)

    def test_dataloader(self) -> range:
        return range(len(self.batches))

    def test_step(self, index: int, batch_idx: int) -> None:
        self._run_batch(self.batches[index])
        self.shard.progress(index + 1, len(self.batches))

    def _run_batch(self, batch: list[tuple[Block, int]]) -> None:
        try:
            return self._predict_batch(batch)
        except (
            torch.OutOfMemoryError
        ) as error:  # `estimate_split_bytes` is an estimate, and the GPU may be shared.
            if len(batch) == 1:
                raise DeviceError(f"{self.shard.device}: too little memory is free for one split") from error
        self._run_batch(batch[: len(batch) // 2])  # outside the handler, whose traceback holds tensors
        return self._run_batch(batch[len(batch) // 2 :])

    def _predict_batch(self, batch: list[tuple[Block, int]]) -> None:
        masks = torch.zeros(2, len(batch), len(self.trial.features), dtype=torch.bool)
        for index, (block, row) in enumerate(batch):
            masks[:, index, block.clips] = torch.stack([block.train[row], block.test[row]])
        train_clips, test_clips = (mask.any(0).nonzero()[:, 0] for mask in masks)
        train, test = masks[0][:, train_clips], masks[1][:, test_clips]
        padded = gather_members(torch.zeros_like(test_clips), test, 1)
        test_indices, valid_mask = (field[:, 0] for field in padded)  # (S, M) each
        scores = self._compute_scores(train_clips, train, test_clips, test_indices.to(self.shard.device))
        if scores.isnan().any():
            raise FloatingPointError("the classifier's scores contain NaN")
        if len(self.predicted) < len(scores):
            self.predicted = self.predicted.repeat(len(scores), 1, 1)
        rows = torch.tensor([row for _, row in batch])[:, None].expand_as(valid_mask)
        labels = scores.argmax(-1).int().cpu()
        self.predicted[:, rows[valid_mask], test_clips[test_indices[valid_mask]]] = labels[:, valid_mask]

    def _compute_scores(
        self, train_clips: Tensor, train: Tensor, test_clips: Tensor, indices: Tensor
    ) -> Tensor:
        """Fit to `train` `(S, n)` of `train_clips`, and score `indices` `(S, M)` of `test_clips`."""
        features, device = self.trial.features, self.shard.device
        model = self.trial.recipe.build(features.feature_names).to(device)
        test_summaries = self.examples.subset(test_clips).summaries
        if self.trial.splits.protocol != "adaptation":
            self.examples.subset(train_clips).fit(model, train.to(device))
            return self.trial.score(model, test_summaries, indices)
        is_new_speaker = features.speaker_ids[train_clips] == features.speaker_ids[test_clips[0]]
        self.examples.subset(train_clips[~is_new_speaker]).fit(model)
        adaptation_sets = (self.examples.subset(train_clips[mask & is_new_speaker]) for mask in train)
        adapted = [deepcopy(model).adapt(*examples[:2])(test_summaries) for examples in adaptation_sets]
        adapted_scores = torch.stack(adapted).take_along_dim(indices[..., None], 1)
        return torch.stack([adapted_scores, model(test_summaries)[indices]])


def run_trials(
    trials: Sequence[Trial], cache_path: Path | None, digest: str, shard: Shard
) -> dict[str, Tensor]:
    """Return `SplitRunner.predicted` by trial key. A rerun with the same data `digest` resumes."""
    silent_shard = replace(shard, progress=lambda done, total: None)
    run = partial(_iter_predictions, shard if len(trials) == 1 else silent_shard)
    with Cache(cache_path, {"rank": shard.rank, "size": shard.size, "data": digest}) as cache:
        results = {key: tensors["predicted"] for key, tensors in cache.iter_items()}
        pending = [trial for trial in trials if trial.key not in results]
        outcomes = iter_outcomes(run, pending, shard.device, _MIN_TRIALS_PER_WORKER)
        for done_count, (index, predicted) in enumerate(outcomes, 1):
            if not isinstance(predicted, Tensor):
                raise predicted
            results[pending[index].key] = predicted
            cache.add(pending[index].key, {"predicted": predicted})
            if len(trials) > 1:
                shard.progress(done_count, len(pending))
    return results


def _iter_predictions(shard: Shard, trials: Sequence[Trial]) -> Iterator[tuple[int, Tensor | InputError]]:
    for index, trial in enumerate(trials):
        try:
            runner = SplitRunner(trial, shard)
            options = {"barebones": True, "inference_mode": False}
            with open_trainer(shard.device, **options) as trainer, torch.random.fork_rng(devices=[]):
                trainer.test(runner, verbose=False)
            yield index, runner.predicted
        except InputError as error:  # A forked worker would raise it with its traceback as the message.
            yield index, error
