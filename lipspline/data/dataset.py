"""A corpus as a torch `Dataset`, and its length-bucketed, padded batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler, Subset

from lipspline.data.corpora.entry import Entry, encode_words
from lipspline.data.corpus import list_corpus, list_sentences
from lipspline.data.storage.paths import encode_names
from lipspline.data.video import estimate_duration, read_audio, read_clip
from lipspline.errors import InputError
from lipspline.parallel.forks import get_worker_context

Cropper = Callable[[Entry], Sequence[Any]]  # its result begins with the frames and their times

_BUCKET_POOL_BATCHES = 32  # the clips of this many batches are sorted together
_LENGTH_JITTER = 0.1  # relative noise on the sort key, so that batches differ between epochs


class Sample(NamedTuple):
    frames: Tensor  # (T, 3, H, W) uint8, or the transform's output
    times: Tensor  # (T,) seconds
    label: int  # `NO_LABEL` for a clip with no word
    speaker: int
    audio: Tensor | None = None  # (L,) float32
    text: str | None = None


class Batch(dict[str, Any]):
    """A dict, as `model(**batch)` and transformers' `Trainer` need, whose items are also attributes.

    The last three keys are absent, and their attributes None, if the clips have no audio or no transcripts.
    """

    video: Tensor  # (B, T, C, H, W), zero-padded in time
    lengths: Tensor  # (B,)
    times: Tensor  # (B, T)
    labels: Tensor  # (B,)
    speakers: Tensor  # (B,)
    audio: Tensor | None  # (B, L), zero-padded
    audio_lengths: Tensor | None  # (B,)
    texts: tuple[str, ...] | None  # "" for a clip with no transcript

    def __getattr__(self, name: str) -> Any:
        if name not in Batch.__annotations__:
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def _replace(self, **changes: Any) -> "Batch":
        return Batch(self, **changes)


class ClipDataset(Dataset[Sample]):
    """Decodes the clips of a corpus, or of a list of entries, on demand.

    Labels index `words` and `speakers`. Split with `torch.utils.data.Subset`, so that all splits share them.

    Args:
        audio_rate: in Hz, to add the audio.
        transform: applied to the frames of a whole clip.
        sentences: list the clips with `list_sentences`, so that GRID's are not cut into words.
        crop: such as a `lipspline.MouthCropper`; reads each clip instead of `read_clip`.
    """

    def __init__(
        self,
        corpus: str | Path | Sequence[Entry],
        audio_rate: int | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        sentences: bool = False,
        crop: Cropper | None = None,
    ) -> None:
        list_entries = list_sentences if sentences else list_corpus
        self.entries = list_entries(corpus) if isinstance(corpus, str | Path) else list(corpus)
        self.audio_rate, self.transform, self.crop = audio_rate, transform, crop
        self.words, self.labels = encode_words(self.entries)
        self.speakers, self.speaker_ids = encode_names([entry.speaker for entry in self.entries])
        self.duration_cache: dict[Entry, float] = {}

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, index: int) -> Sample:
        entry = self.entries[index]
        frames, times, *_ = self.crop(entry) if self.crop else read_clip(entry.path, entry.start, entry.end)
        frames = frames if self.transform is None else self.transform(frames)
        audio = read_audio(entry.path, self.audio_rate, entry.start, entry.end) if self.audio_rate else None
        return Sample(frames, times, self.labels[index], self.speaker_ids[index], audio, entry.text)


def _get_duration(clips: Any, index: int) -> float:
    """The approximate seconds of a clip of a `ClipDataset`, or of a `Subset` of one, without decoding it."""
    if isinstance(clips, Subset):
        return _get_duration(clips.dataset, clips.indices[index])
    entry = clips.entries[index]
    if entry not in clips.duration_cache:
        clips.duration_cache[entry] = estimate_duration(entry.path, entry.start, entry.end)
    return clips.duration_cache[entry]


class LengthBucketSampler(BatchSampler):
    """Batches the indices of `sampler` by `get_length(index)`, using torch's global random generator.

    Lightning replaces `sampler` with its distributed sampler.
    """

    def __init__(
        self, sampler: Iterable[int], batch_size: int, drop_last: bool, *, get_length: Callable[[int], float]
    ) -> None:
        super().__init__(sampler, batch_size, drop_last)
        self.get_length = get_length

    def __iter__(self) -> Iterator[list[int]]:
        for pool in batched(self.sampler, _BUCKET_POOL_BATCHES * self.batch_size):
            indices = pool[: len(pool) - self.drop_last * (len(pool) % self.batch_size)]
            lengths = torch.tensor([float(self.get_length(index)) for index in indices])
            order = (lengths * (1 + _LENGTH_JITTER * torch.rand(len(indices)))).argsort(stable=True)
            batches = list(batched(order.tolist(), self.batch_size))
            for batch_index in torch.randperm(len(batches)).tolist():
                yield [indices[position] for position in batches[batch_index]]


def clip_loader(
    clips: ClipDataset | Subset[Sample], batch_size: int, shuffle: bool = True, **options: Any
) -> DataLoader[Sample]:
    """A loader of `Batch`es: shuffled and bucketed by length, or in order. `options` go to `DataLoader`.

    On Linux its workers are forked, so they need no picklable transform and no `__main__` guard.
    """
    if options.get("num_workers"):
        options.setdefault("multiprocessing_context", get_worker_context())
    if not shuffle:
        return DataLoader(clips, batch_size, collate_fn=collate, **options)
    drop_last, get_length = options.pop("drop_last", False), partial(_get_duration, clips)
    sampler = LengthBucketSampler(RandomSampler(clips), batch_size, drop_last, get_length=get_length)
    return DataLoader(clips, batch_sampler=sampler, collate_fn=collate, **options)


def _pad(sequences: list[Tensor]) -> tuple[Tensor, Tensor]:
    return pad_sequence(sequences, batch_first=True), torch.tensor([len(sequence) for sequence in sequences])


def collate(samples: Sequence[Sample]) -> Batch:
    """Pad clips in time. Their frames must be of one size."""
    if len(sizes := {tuple(sample.frames.shape[1:]) for sample in samples}) > 1:
        raise InputError(
            f"a batch needs frames of one size, received {sorted(sizes)}; resize in the transform"
        )
    batch = Batch()
    batch.video, batch.lengths = _pad([sample.frames for sample in samples])
    batch.times, _ = _pad([sample.times for sample in samples])
    batch.labels = torch.tensor([sample.label for sample in samples])
    batch.speakers = torch.tensor([sample.speaker for sample in samples])
    if waveforms := [sample.audio for sample in samples if sample.audio is not None]:
        batch.audio, batch.audio_lengths = _pad(waveforms)
    if any(sample.text for sample in samples):
        batch.texts = tuple(sample.text or "" for sample in samples)
    return batch
