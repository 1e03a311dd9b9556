"""Forced alignment for training: cutting recordings that only have a transcript into their words."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.text import WordSplitter
from lipspline.data.features import FeatureSet
from lipspline.errors import InputError
from lipspline.reader.batching import read_batch
from lipspline.reader.fitting import DRAFT_SUPPORT_COUNT, MakeClassifier, Trainer, make_training_set
from lipspline.reader.segments import estimate_frame_shift
from lipspline.search.decision import WordModel
from lipspline.search.decoding import MAX_SENTENCE_SECONDS
from lipspline.search.frames import Frames, Lattice, Spans, compute_movement, resample_clips, sum_over_spans
from lipspline.search.viterbi import find_best_paths, make_sentence_graph
from lipspline.words.training import gather_members

_ITERATION_COUNT, _FOLD_COUNT = 3, 3
_LONG_RATIO, _LONG_SECONDS = 1.4, 0.3  # A clip that exceeds its word's duration by both is aligned too.
_FULL_MOVEMENT_QUANTILE = 0.9
_MAX_LENGTH_RATIO = 2.5  # of a word at a flat start to the mean, and of the mean to any word
_TOO_SHORT_PENALTY = 1e3  # Otherwise a misaligned word can shrink to one frame over the iterations.
_DURATION_PENALTY = 0.15  # per squared log ratio, on the scale of the mean activity
_SPAN_SCORE_SCALE, _FRAME_SCORE_SCALE = 0.1, 5.0  # The activity's weight beside each scorer.

Cuts = dict[int, list[tuple[float, float]]]  # For a segment's index, the start and end of each of its words.


def check_sentence_duration(name: str, seconds: float) -> None:
    if seconds > MAX_SENTENCE_SECONDS:
        raise InputError(
            f"over the limit of {MAX_SENTENCE_SECONDS} s for one sentence; cut it into sentences", name
        )


def _compute_activity(frames: Frames, frame_shift: float) -> Tensor:
    """`(B, T)`: positive where a mouth moves more than on average in its recording, and within ±1."""
    mask = frames.visible_mask
    visible = frames.features.where(mask[..., None], torch.nan)
    deviation = (visible - visible.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    speed = compute_movement(frames.features / (deviation + 1e-9), frame_shift).sqrt().where(mask, torch.nan)
    speed = (speed / (speed.nanquantile(_FULL_MOVEMENT_QUANTILE, 1, keepdim=True) + 1e-9)).clamp_max(1)
    return (speed - speed.nanmean(1, keepdim=True)).nan_to_num()


def _score_spans(model: WordModel | None, mean_length: float, frames: Frames, spans: Spans) -> Tensor:
    """`(N, C + 1)`, with any other word last. The last column of `frames` is the activity."""
    stretch = ((spans.stop - spans.start) / mean_length).log().square()
    activity = sum_over_spans(frames.features[..., -1], spans) / mean_length
    is_too_short = spans.stop - spans.start < mean_length / _MAX_LENGTH_RATIO
    activity = activity - _TOO_SHORT_PENALTY * is_too_short
    other_word = (activity - _DURATION_PENALTY * stretch)[:, None]
    if model is None:
        return other_word
    scores = model.score_spans(frames._replace(features=frames.features[..., :-1].contiguous()), spans)
    if model.frame_scorer:
        return torch.cat(
            [scores + _FRAME_SCORE_SCALE * activity[:, None], _FRAME_SCORE_SCALE * other_word], 1
        )
    # Unlike the frame scorer, the span scorer has no duration prior, so durations would drift.
    return F.pad(scores, (0, 1)) + _SPAN_SCORE_SCALE * (activity - stretch)[:, None]


class _Aligner:
    """Finds the words `transcripts[index]` in the segments of `features` at those indices."""

    def __init__(self, features: FeatureSet, transcripts: dict[int, list[str]], device: torch.device) -> None:
        self._features, self._transcripts, self._device = features, transcripts, device

    def cut_segments(self, indices: Sequence[int], cuts: Cuts) -> FeatureSet:
        """The segments at `indices`, each as its words if it has `cuts`."""
        rows = []
        for index in indices:
            entry = self._features.entries[index]
            if index not in cuts:
                rows.append((index, 0.0, torch.inf, entry))
                continue
            offset = entry.start or 0
            for word, (start, end) in zip(self._transcripts[index], cuts[index], strict=True):
                word_entry = replace(
                    entry, word=word, text=None, start=offset + max(0, start), end=offset + end
                )
                rows.append((index, start, end, word_entry))
        return self._features.cut_segments(rows)

    def align(
        self, indices: Sequence[int], model: WordModel | None, words: Sequence[str], padding: float
    ) -> Cuts:
        """Cuts like the segments that `model` was trained on. Without a model, by movement alone."""
        segments, word_ids = self._features.select(indices), {word: index for index, word in enumerate(words)}
        frame_shift = model.lattice.frame_shift if model else estimate_frame_shift(segments)
        extension = max(0, model.lattice.margin - round(padding / frame_shift)) if model else 0
        cuts: Cuts = {}
        for batch in segments.iter_batch_indices():
            batch_indices = [indices[position] for position in batch.tolist()]
            transcripts = [self._transcripts[index] for index in batch_indices]
            frames = resample_clips(read_batch(segments, batch, self._device), frame_shift)
            activity = _compute_activity(frames, frame_shift)
            mean_length = max(1.0, float((activity > 0).sum()) / sum(map(len, transcripts)))
            lengths = tuple(range(1, round(_MAX_LENGTH_RATIO * mean_length) + 1))
            lattice = model.lattice if model else Lattice(frame_shift, 0, 1, lengths, ())
            graph = make_sentence_graph(
                [[[[word_ids.get(w, len(words))] for w in text]] for text in transcripts]
            )
            frames = frames._replace(features=torch.cat([frames.features, activity[..., None]], 2))
            _, _, spans = find_best_paths(partial(_score_spans, model, mean_length), lattice, graph, frames)
            for recording, start, stop in torch.stack(spans.extend(extension), 1).tolist():
                bounds = (start - 0.5) * frame_shift, (stop - 0.5) * frame_shift
                cuts.setdefault(batch_indices[recording], []).append(bounds)
        return cuts


def _find_long_clips(features: FeatureSet) -> list[int]:
    """The indices of whole-file clips that last far longer than most clips of their word."""
    durations, labels = features.durations, features.labels.clamp_min(0)
    is_clip = (features.labels >= 0) & (
        features.lengths == features.whole_recordings.lengths[features.recording_indices]
    )
    is_clip &= torch.tensor([entry.word != IGNORE_LABEL for entry in features.entries])
    members = gather_members(labels, is_clip[None], int(labels.max()) + 1)
    medians = durations[members.index].where(members.valid_mask, torch.nan)[0].nanmedian(1).values[labels]
    return (
        (is_clip & (durations > (_LONG_RATIO * medians).maximum(medians + _LONG_SECONDS)))
        .nonzero()[:, 0]
        .tolist()
    )


def _read_transcripts(features: FeatureSet) -> dict[int, list[str]]:
    """The words of each segment that has a text, unless it contains segments with their own word."""
    splitter, transcripts = WordSplitter([*features.words, IGNORE_LABEL]), {}
    word_starts = features.starts[features.labels >= 0].sort().values
    bounds = torch.stack([features.starts, features.starts + features.lengths], 1)
    is_untimed = (features.labels < 0) & (torch.searchsorted(word_starts, bounds).diff()[:, 0] == 0)
    for index in is_untimed.nonzero()[:, 0].tolist():
        entry = features.entries[index]
        check_sentence_duration(entry.name, float(features.durations[index]))
        if words := splitter.split(entry.text or ""):
            transcripts[index] = words
    return transcripts


def cut_into_words(
    features: FeatureSet, make_classifier: MakeClassifier, device: torch.device, seed: int
) -> FeatureSet:
    """`features` with each transcribed segment cut into its words, and each long clip cut to its word.

    A model would confirm its own errors, so each segment is aligned by one that has not seen it.
    """
    transcripts = _read_transcripts(features)
    iteration_count = _ITERATION_COUNT if transcripts else 1
    transcripts |= {index: [features.entries[index].word] for index in _find_long_clips(features)}
    timed = (features.labels >= 0).nonzero()[:, 0].tolist()
    if not (timed or transcripts):
        raise InputError("no transcript has a word", features.entries[0].name)
    if not transcripts:
        return features if len(timed) == len(features) else features.select(timed, as_background=True)
    aligner, indices = _Aligner(features, transcripts, device), list(transcripts)
    cuts: Cuts = {}
    for _ in range(iteration_count + (not timed)):
        fold_count = _FOLD_COUNT if cuts or iteration_count == 1 else 1
        for fold in filter(None, (indices[first::fold_count] for first in range(fold_count))):
            training_indices = sorted({*timed, *cuts} - {*fold})
            segments = aligner.cut_segments(training_indices, cuts) if training_indices else None
            if segments is None or segments.words == (IGNORE_LABEL,):
                cuts |= aligner.align(fold, None, (), 0.0)
                continue
            data = make_training_set(segments, make_classifier, device, should_refine=False)
            trainer = Trainer(data, make_classifier, device, seed)
            model = trainer.fit_model(trainer.fit_classifier(), DRAFT_SUPPORT_COUNT)
            cuts |= aligner.align(fold, model, data.windows.words, data.padding)
    for index in sorted(set(indices) - {*timed, *cuts}):
        cause = f"it is too short for the {len(transcripts[index])} words of its transcript"
        raise InputError(cause, features.entries[index].name)
    return aligner.cut_segments(sorted({*timed, *cuts}), cuts)
