"""The training and test clips of each evaluation protocol. docs/evaluation.md defines the protocols."""

from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import SPLIT_PARTS, Entry, require_words
from lipspline.data.storage.paths import encode_names
from lipspline.errors import InputError

PROTOCOLS = {  # the size parameters that each one takes
    "speaker-dependent": ("train_per_word", "train_fraction"),
    "multi-speaker": ("train_per_word", "train_fraction"),
    "speaker-independent": ("train_per_word", "train_fraction"),
    "leave-one-take-out": (),
    "consecutive": ("train_per_word",),
    "given": (),
    "adaptation": ("train_per_word",),
}
SINGLE_SPEAKER_PROTOCOLS = ("speaker-dependent", "consecutive")  # no model is trained on two speakers
NEW_SPEAKER_PROTOCOLS = ("speaker-independent", "adaptation")
MAX_SPLITS = 10_000
_MAX_DEFAULT_TRAIN_PER_WORD = 10  # the larger of Wang's two settings
_DEFAULT_SENTENCE_FRACTION = 0.8
_MAX_LISTED_NAMES = 5


class TooFewClipsError(InputError):
    """The corpus is too small for the protocol."""


class LabelledClips(Protocol):
    """What splits are drawn from, such as a `FeatureSet`. Duplicate clips have equal digests."""

    @property
    def entries(self) -> Sequence[Entry]: ...

    @property
    def digests(self) -> Sequence[str]: ...


class Block(NamedTuple):
    """S splits over the same `n` clips, which can be fitted as one batch."""

    clips: Tensor  # (n,) ascending indices into the corpus
    train: Tensor  # (S, n) bool
    test: Tensor  # (S, n) bool


@dataclass(frozen=True, eq=False)
class Splits:
    """Split i consists of row i of every block. No clip is tested in two blocks."""

    protocol: str
    blocks: tuple[Block, ...]
    train_per_word: int | None = None
    train_fraction: float | None = None
    seed: int | None = None  # None if nothing is drawn at random

    def __len__(self) -> int:
        return len(self.blocks[0].train)

    @property
    def settings(self) -> dict[str, Any]:
        names = ("protocol", "train_per_word", "train_fraction", "seed")
        return {name: getattr(self, name) for name in names} | {"splits": len(self)}


def find_distinct_clips(corpus: LabelledClips) -> Tensor:
    """Return the indices of all clips but later duplicates, which take part in no split."""
    originals = getattr(corpus, "originals", None)  # a FeatureSet also detects re-encoded copies
    if originals is not None:
        return originals.unique()
    return torch.from_numpy(np.sort(np.unique(corpus.digests, return_index=True)[1]))


def has_given_split(entries: Sequence[Entry]) -> bool:
    """Whether the corpus marks some clips for training and others for validation or testing."""
    subsets = {SPLIT_PARTS.get(entry.split or "") for entry in entries}
    return "train" in subsets and not subsets.isdisjoint({"val", "test"})


def get_given_masks(entries: Sequence[Entry]) -> dict[str, np.ndarray]:
    """Return the corpus's own train, val and test masks `(n,)`. Without test clips, val is the test set."""
    if not any(entry.split for entry in entries):
        raise InputError(
            "the protocol given needs the corpus's own split: a manifest's column named split, "
            "or directories named train and test"
        )
    for entry in entries:
        if entry.split not in SPLIT_PARTS:
            cause = f"its split is {entry.split!r}" if entry.split else "it is in no split"
            raise InputError(f"{cause}; expected train, val or test", entry.name)
    subsets = np.array([SPLIT_PARTS[entry.split or ""] for entry in entries])
    if "test" not in subsets:
        subsets = np.where(subsets == "val", "test", subsets)
    for subset in ("train", "test"):
        if subset not in subsets:
            raise TooFewClipsError(f"the given split has no {subset} clips")
    return {subset: subsets == subset for subset in ("train", "val", "test")}


def make_splits(
    corpus: LabelledClips,
    protocol: str | None = "speaker-dependent",
    train_per_word: int | None = None,
    train_fraction: float | None = None,
    splits: int | None = None,
    seed: int = 0,
    sentences: bool = False,
) -> Splits:
    """Draw the splits. Split i depends only on the corpus, the protocol, the training size and `seed`.

    Args:
        protocol: None is "given" if the corpus has its own split and neither a size nor `splits` is set.
        train_per_word, train_fraction: the training size. The default is half the clips; for
            "speaker-dependent" and "consecutive", half those of the rarest word, up to 10.
        splits: 100 by default.
        sentences: treat all clips as takes of one word. The defaults are then 1 split and a fraction of 0.8.
    """
    if protocol is None:
        is_plain = train_per_word is None and train_fraction is None and splits is None
        protocol = "given" if is_plain and has_given_split(corpus.entries) else "speaker-dependent"
    splits = (1 if sentences else 100) if splits is None else splits
    _check_settings(protocol, train_per_word, train_fraction, splits, seed)
    clips = _DistinctClips(corpus, sentences)
    if protocol == "given":
        return Splits(protocol, (clips.split_as_given(),))
    if protocol == "leave-one-take-out":
        return Splits(protocol, (clips.leave_out(clips.take_indices, protocol, "in 2 takes of one speaker"),))
    if train_fraction == 1:
        return Splits(protocol, (clips.leave_speakers_out(),), train_fraction=1.0)

    groups = clips.labels if protocol == "multi-speaker" else clips.speaker_words
    sizes = np.bincount(groups)[groups]
    if train_per_word is None and train_fraction is None:
        if protocol == "adaptation":
            train_per_word = 1
        elif sentences and protocol != "consecutive":
            train_fraction = _DEFAULT_SENTENCE_FRACTION
        elif protocol in SINGLE_SPEAKER_PROTOCOLS:
            train_per_word = min(_MAX_DEFAULT_TRAIN_PER_WORD, (int(sizes.min()) + 1) // 2)
        else:
            train_fraction = 0.5
    min_test_count = 0 if protocol == "speaker-independent" else 1  # another speaker's clips are tested there
    clips.require_group_size(sizes, (train_per_word or 1) + min_test_count, protocol)
    train_counts = np.full_like(sizes, train_per_word or 0)
    if train_fraction:
        train_counts = np.clip(np.floor(sizes * train_fraction + 0.5), 1, sizes - min_test_count)

    if protocol == "consecutive":
        ranks = (clips.take_indices - _compute_window_starts(sizes, int(train_counts[0]), splits)) % sizes
    elif protocol == "adaptation":
        ranks = (clips.take_indices - np.arange(min(int(sizes.min()), splits))[:, None]) % sizes
    else:
        ranks = _rank_within_groups(groups, np.random.default_rng(seed).random((splits, len(groups))))
    blocks = clips.make_blocks(protocol, torch.from_numpy(ranks < train_counts))
    is_random = protocol not in ("consecutive", "adaptation")
    return Splits(protocol, tuple(blocks), train_per_word, train_fraction, seed if is_random else None)


def _check_settings(
    protocol: str, train_per_word: int | None, train_fraction: float | None, splits: int, seed: int
) -> None:
    if protocol not in PROTOCOLS:
        raise InputError(f"unknown protocol {protocol!r}; choose from {', '.join(PROTOCOLS)}")
    if train_per_word is not None and train_fraction is not None:
        raise InputError("give either train_per_word or train_fraction, not both")
    for name, value in (("train_per_word", train_per_word), ("train_fraction", train_fraction)):
        if value is not None and name not in PROTOCOLS[protocol]:
            raise InputError(f"the protocol {protocol} has no {name}")
    if train_per_word is not None and not (isinstance(train_per_word, Integral) and train_per_word >= 1):
        raise InputError(f"train_per_word must be a whole number of at least 1, got {train_per_word!r}")
    allows_all = (train_fraction, protocol) == (1, "speaker-independent")
    if train_fraction is not None and not (0 < train_fraction < 1 or allows_all):
        raise InputError(f"train_fraction must be in (0, 1), or 1 for speaker-independent: {train_fraction}")
    if not 1 <= splits <= MAX_SPLITS:
        raise InputError(f"splits must be from 1 to {MAX_SPLITS}, got {splits}")
    if seed < 0:
        raise InputError(f"seed must be 0 or more, got {seed}")


def _compute_window_starts(sizes: np.ndarray, width: int, max_splits: int) -> np.ndarray:
    """Return the first take `(S, n)` of adjacent windows of `width` takes, in groups of `sizes` `(n,)`."""
    window_count = -(-int(sizes.min()) // width)
    windows = np.linspace(0, window_count - 1, min(window_count, max_splits)).round().astype(int)
    return np.minimum(windows[:, None] * width * sizes // sizes.min(), sizes - width)


def _rank_within_groups(groups: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """Rank each clip `(..., n)` among the clips of its group, by `keys` in [0, 1)."""
    positions = np.argsort(groups + keys / 2, axis=-1).argsort(-1)
    return positions - np.searchsorted(np.sort(groups), groups)


def _format_list(names: Sequence[str]) -> str:
    hidden_count = len(names) - _MAX_LISTED_NAMES
    return ", ".join(names[:_MAX_LISTED_NAMES]) + (f" and {hidden_count} more" if hidden_count > 0 else "")


def _make_group_masks(groups: np.ndarray) -> Tensor:
    return torch.from_numpy(groups == np.unique(groups)[:, None])


class _DistinctClips:
    """The word and speaker of each distinct clip of a corpus, except the clips of `IGNORE_LABEL`."""

    def __init__(self, corpus: LabelledClips, sentences: bool) -> None:
        if not sentences:
            require_words(corpus.entries)
        distinct = find_distinct_clips(corpus)
        self.duplicate_count = len(corpus.entries) - len(distinct)
        self.indices = distinct[[corpus.entries[index].word != IGNORE_LABEL for index in distinct.tolist()]]
        self.entries = [corpus.entries[index] for index in self.indices.tolist()]
        self.words, labels = encode_names(["sentence" if sentences else entry.word for entry in self.entries])
        self.speakers, speaker_ids = encode_names([entry.speaker for entry in self.entries])
        self.labels, self.speaker_ids = np.array([labels, speaker_ids])
        self.speaker_words = self.speaker_ids * len(self.words) + self.labels
        self.take_indices = _rank_within_groups(self.speaker_words, np.arange(len(labels)) / len(labels))
        self.min_word_count = 1 if sentences else 2
        if len(self.words) < self.min_word_count:
            raise self._make_error("an evaluation needs clips of at least 2 words")

    def _make_error(self, cause: str, labels: Sequence[int] | np.ndarray = ()) -> TooFewClipsError:
        note = f" (not counting {self.duplicate_count} duplicate clips)" if self.duplicate_count else ""
        return TooFewClipsError(cause + _format_list([repr(self.words[label]) for label in labels]) + note)

    def require_group_size(self, sizes: np.ndarray, min_size: int, protocol: str) -> None:
        names_speaker = protocol != "multi-speaker" and len(self.speakers) > 1
        causes = {
            f"{self.words[label]!r}{f' of speaker {entry.speaker!r}' * names_speaker} has {size}": None
            for entry, label, size in zip(self.entries, self.labels, sizes, strict=True)
            if size < min_size
        }
        if causes:
            requirement = f"{protocol} needs {min_size} clips a word here"
            raise self._make_error(f"too few clips: {requirement}, but {_format_list(list(causes))}")

    def make_blocks(self, protocol: str, train: Tensor) -> list[Block]:
        """Arrange the clips that were drawn for training `(S, n)` in the blocks of `protocol`."""
        if protocol == "multi-speaker":
            return [Block(self.indices, train, ~train)]
        if protocol in NEW_SPEAKER_PROTOCOLS:
            masks = self.leave_speakers_out().test
            if protocol == "adaptation":
                return [Block(self.indices, train | ~mask, ~train & mask) for mask in masks]
            return [Block(self.indices, train & ~mask, mask.expand_as(train)) for mask in masks]
        masks = _make_group_masks(self.speaker_ids)
        for speaker, mask in zip(self.speakers, masks.numpy(), strict=True):
            if len(np.unique(self.labels[mask])) < self.min_word_count:
                raise self._make_error(f"speaker {speaker!r} says one word only; {protocol} needs 2")
        return [Block(self.indices[mask], train[:, mask], ~train[:, mask]) for mask in masks]

    def split_as_given(self) -> Block:
        masks = get_given_masks(self.entries)
        if len(untrained := np.setdiff1d(self.labels[masks["test"]], self.labels[masks["train"]])):
            raise self._make_error("the given split has no training clips of ", untrained)
        train, test = torch.from_numpy(masks["train"]), torch.from_numpy(masks["test"])
        return Block(self.indices[train | test], train[None, train | test], test[None, train | test])

    def leave_speakers_out(self) -> Block:
        return self.leave_out(self.speaker_ids, "leaving a speaker out", "from 2 speakers")

    def leave_out(self, folds: np.ndarray, purpose: str, requirement: str) -> Block:
        """Test each of the `folds` `(n,)` in turn. Every word must be in two of them."""
        fold_counts = np.bincount(np.unique(np.stack([self.labels, folds]), axis=1)[0])
        if len(rare := np.flatnonzero(fold_counts < 2)):
            raise self._make_error(f"{purpose} needs each word {requirement}; too few clips of ", rare)
        test = _make_group_masks(folds)
        return Block(self.indices, ~test, test)
