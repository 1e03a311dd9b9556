"""One split of a corpus as a LightningDataModule, for training a network on the clips themselves."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.dataset import ClipDataset, Cropper, Sample, clip_loader
from lipspline.errors import InputError
from lipspline.experiments.splits import MAX_SPLITS, Splits, get_given_masks, make_splits


class ClipDataModule(LightningDataModule):
    """Batches (`lipspline.data.dataset.Batch`) of the clips that `evaluate` trains and tests on in one split.

    Training batches are bucketed by length. Clips with no words, such as sentences, count as one word.

    Args:
        corpus: a directory, a manifest or a list of entries.
        protocol, train_per_word, train_fraction, seed: as for `evaluate`. Under `speaker-dependent`, all the
            speakers' clips come together.
        split: which split, from 0. Under `speaker-independent`, each speaker is left out in turn.
        val_per_word: training clips of each word that are held out for validation, unless the split that is
            `given` has its own.
        audio_rate: in Hz, to add the audio.
        transform: applied to each clip's uint8 frames `(T, 3, H, W)`.
        train_transform: replaces `transform` for the training clips.
        sentences, crop: as for `ClipDataset`.
    """

    def __init__(
        self,
        corpus: str | Path | Sequence[Entry],
        protocol: str = "speaker-dependent",
        train_per_word: int | None = None,
        train_fraction: float | None = None,
        split: int = 0,
        seed: int = 0,
        val_per_word: int = 0,
        batch_size: int = 32,
        num_workers: int = 0,
        audio_rate: int | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        train_transform: Callable[[Tensor], Tensor] | None = None,
        sentences: bool = False,
        crop: Cropper | None = None,
    ) -> None:
        super().__init__()
        if split < 0 or val_per_word < 0:
            raise InputError(f"split and val_per_word must be 0 or more, got {split} and {val_per_word}")
        self.batch_size, self.num_workers = batch_size, num_workers
        dataset = ClipDataset(corpus, audio_rate, transform, sentences, crop)
        self.entries, self.words, self.speakers = dataset.entries, dataset.words, dataset.speakers

        if protocol == "given":
            if split or train_per_word or train_fraction:
                raise InputError("the protocol given has one split, the corpus's, and no size to set")
            train, val, test = (mask.nonzero()[0].tolist() for mask in get_given_masks(self.entries).values())
        else:
            # With fewer splits, "consecutive" would space its windows further apart.
            count = MAX_SPLITS if protocol == "consecutive" else split + 1
            splits = make_splits(self, protocol, train_per_word, train_fraction, count, seed, not self.words)
            train, test = _select_split(splits, split)
            val = []
        if not val:
            train, val = _hold_out(torch.tensor(train), torch.tensor(dataset.labels), val_per_word, seed)

        augmented = ClipDataset(self.entries, audio_rate, train_transform or transform, crop=crop)
        self.train_set = Subset(augmented, train)
        self.val_set, self.test_set = Subset(dataset, val), Subset(dataset, test)

    @cached_property
    def digests(self) -> list[str]:
        return [compute_clip_digest(entry) for entry in self.entries]

    def train_dataloader(self) -> DataLoader[Sample]:
        return self._make_loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> list[DataLoader[Sample]]:
        return [self._make_loader(self.val_set)] if len(self.val_set) else []

    def test_dataloader(self) -> DataLoader[Sample]:
        return self._make_loader(self.test_set)

    def predict_dataloader(self) -> DataLoader[Sample]:
        return self.test_dataloader()

    def _make_loader(self, clips: Subset[Sample], shuffle: bool = False) -> DataLoader[Sample]:
        options = {"num_workers": self.num_workers, "persistent_workers": self.num_workers > 0}
        return clip_loader(clips, self.batch_size, shuffle, pin_memory=torch.cuda.is_available(), **options)


def _select_split(splits: Splits, split: int) -> tuple[list[int], list[int]]:
    """The indices of the training clips and of the test clips."""
    blocks, row = splits.blocks, split
    if splits.protocol == "speaker-independent":
        row, speaker = divmod(split, len(blocks))
        blocks = (blocks[speaker],)
    if row >= len(splits):
        raise InputError(f"{splits.protocol} has {len(splits)} folds here, so there is no {split}", "split")
    train = torch.cat([block.clips[block.train[row]] for block in blocks])
    test = torch.cat([block.clips[block.test[row]] for block in blocks])
    return train.tolist(), test.tolist()


def _hold_out(indices: Tensor, labels: Tensor, count: int, seed: int) -> tuple[list[int], list[int]]:
    """Split `indices` into training clips and `count` random validation clips of each word."""
    indices = indices[torch.randperm(len(indices), generator=torch.Generator().manual_seed(seed))]
    groups = [indices[labels[indices] == label].tolist() for label in labels[indices].unique()]
    if (min_size := min(map(len, groups))) <= count:
        raise InputError(f"a word has {min_size} training clips, too few to hold out {count}", "val_per_word")
    return sorted(i for group in groups for i in group[count:]), sorted(
        i for group in groups for i in group[:count]
    )
