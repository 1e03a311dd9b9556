"""Naming the one word of each clip, or saying why there is none."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.data.features import FeatureSet
from lipspline.kernels.graphs import GraphedFunction, get_padded_batch_size
from lipspline.parallel.threads import limit_op_threads
from lipspline.reader.batching import normalise_clips, read_batch
from lipspline.search.decision import Decision, WordModel
from lipspline.search.decoding import WordSpotter
from lipspline.search.frames import Frames, resample_clips
from lipspline.search.viterbi import find_best_paths, make_sentence_graph
from lipspline.vision.measure.mouth import is_still
from lipspline.words.chunks import index_fields
from lipspline.words.sequences import FeatureSequence

RUNNER_UP_COUNT = 3
STILL, UNKNOWN, SEVERAL = "still mouth", "unknown word", "several words; use transcribe"
LARGE_WORD_COUNT = 128  # From here, scoring one clip is worth all of torch's threads.
_LARGE_CLIP_COUNT = 64
_MAX_DURATION_RATIO = 1.3  # A clip that differs more from its word's duration is searched.
_SEVERAL_DURATION_RATIO = 2.2  # A clip that is this much longer than its word may have a second one.
_PRESENCE, _IS_STILL, _LOG_POSTERIORS = 0, 1, slice(2, None)  # The columns of a clip's row.


@dataclass(frozen=True)
class Prediction:
    clip: str
    word: str | None  # None for "no match"
    probability: float  # That the clip shows `word`, and no other word or none; 0 for "no match".
    runners_up: tuple[tuple[str, float], ...]  # The next words and their probabilities; if rejected, all.
    reason: str | None = None  # For "no match": `STILL`, `UNKNOWN` or `SEVERAL`.

    def to_json(self) -> dict[str, Any]:
        runners_up = [{"word": word, "probability": probability} for word, probability in self.runners_up]
        return {**vars(self), "runners_up": runners_up}


def _make_rows(decision: Decision, presence: Tensor) -> Tensor:
    return torch.cat([presence[:, None], torch.zeros_like(presence[:, None]), decision.log_posteriors], 1)


def _get_best_probabilities(rows: Tensor) -> Tensor:
    return rows[:, _PRESENCE] * rows[:, _LOG_POSTERIORS].amax(1).exp()


def _decide_whole_clips(
    model: WordModel, names: tuple[str, ...], allowed_mask: Tensor, *fields: Tensor
) -> Tensor:
    """The row of each padded clip. `fields` are those of a `FeatureSequence`, and optionally contours."""
    clips = FeatureSequence(*fields[:3])
    decision = model.decide_clips(model.classifier.summarise(normalise_clips(clips, names)), allowed_mask)
    presence = model.compute_presence(decision, "clip")
    if model.detector is None:  # The papers' classifiers reject by a threshold on the score.
        presence = (decision.evidence["score"] >= model.calibration.floor).to(presence)
    rows = _make_rows(decision, presence)
    for contours in fields[3:]:
        rows[:, _IS_STILL] = is_still(contours, clips.weights)
    return rows


def _pad_for_graph(values: Tensor, device: torch.device) -> Tensor:
    """`(n, T, ...)` with zeros added, so that a few CUDA graphs serve all batches."""
    clip_count, frame_count = (get_padded_batch_size(size, device) - size for size in values.shape[:2])
    padding = [0, 0] * (values.ndim - 2) + [0, frame_count, 0, clip_count]
    return F.pad(values, padding) if any(padding) else values


class Predictor:
    """Takes each clip for its word first, and searches those with an unusual duration or a poor match."""

    def __init__(self, model: WordModel, words: tuple[str, ...], normalised_names: tuple[str, ...]) -> None:
        self._model, self._words, self._device = model, words, model.classifier.has_word.device
        self._decide = partial(_decide_whole_clips, model, normalised_names)
        self._graphed = GraphedFunction("naming words", self._decide, self._device, model.classifier)

    @torch.no_grad()
    def _compute_rows(self, features: FeatureSet, word_ids: list[int]) -> tuple[Tensor, set[int]]:
        """Each clip's row `(N, 2 + C)` on the CPU, and the indices of the clips with several words."""
        allowed_mask = torch.zeros(len(self._words), dtype=torch.bool).index_fill(
            0, torch.tensor(word_ids), True
        )
        is_large = len(self._words) >= LARGE_WORD_COUNT or len(features) >= _LARGE_CLIP_COUNT
        with limit_op_threads(unless=is_large):
            rows = self._decide_whole(features, allowed_mask)
            return rows, self._search(features, rows, allowed_mask) if self._model.detector else set()

    def compute_log_posteriors(self, features: FeatureSet) -> Tensor:
        rows, _ = self._compute_rows(features, list(range(len(self._words))))
        return rows[:, _LOG_POSTERIORS].double().log_softmax(1)

    def predict(
        self, features: FeatureSet, refuse: bool, word_ids: list[int], threshold: float | None
    ) -> list[Prediction]:
        rows, several_indices = self._compute_rows(features, word_ids)
        threshold = self._model.calibration.threshold if threshold is None else threshold
        log_posteriors, ranking = (
            rows[:, _LOG_POSTERIORS].double().topk(min(1 + RUNNER_UP_COUNT, len(word_ids)))
        )
        presence = rows[:, _PRESENCE, None]
        probabilities = log_posteriors.exp() * (presence if self._model.detector else 1)
        is_unknown = (presence[:, 0] == 0) | (probabilities[:, 0] < threshold)
        columns = (
            features.entries,
            *(x.tolist() for x in (ranking, probabilities, rows[:, _IS_STILL], is_unknown)),
        )
        predictions = []
        for index, (entry, top_ids, top_probabilities, still, unknown) in enumerate(
            zip(*columns, strict=True)
        ):
            best = tuple(zip((self._words[word_id] for word_id in top_ids), top_probabilities, strict=True))
            causes = {STILL: still, SEVERAL: index in several_indices, UNKNOWN: unknown}
            reason = next((cause for cause, applies in causes.items() if applies), None)
            if reason and refuse:
                predictions.append(Prediction(entry.name, None, 0.0, best, reason))
            else:
                predictions.append(Prediction(entry.name, *best[0], best[1:]))
        return predictions

    def _decide_whole(self, features: FeatureSet, allowed_mask: Tensor) -> Tensor:
        fields = [*FeatureSequence._fields, *["contours"] * features.has_contours]
        batches = list(features.iter_batch_indices())
        calls = (
            [
                allowed_mask,
                *(_pad_for_graph(features.read_padded(name, batch), self._device) for name in fields),
            ]
            for batch in batches
        )
        if self._model.detector:
            tables = self._graphed.fetch(calls)
        else:  # The papers' classifiers synchronise with the host, which a CUDA graph cannot.
            tables = [self._decide(*(x.to(self._device) for x in call)).numpy(force=True) for call in calls]
        rows = np.concatenate([table[: len(batch)] for table, batch in zip(tables, batches, strict=True)])
        return torch.from_numpy(rows)[torch.cat(batches).argsort()]

    def _search(self, features: FeatureSet, rows: Tensor, allowed_mask: Tensor) -> set[int]:
        """Update `rows` where a span of the clip matches better than the whole clip."""
        model, lattice = self._model, self._model.lattice
        word_durations = model.classifier.log_duration[0].exp().cpu()  # type: ignore[index]
        ratios = (features.durations + lattice.frame_shift) / word_durations[
            rows[:, _LOG_POSTERIORS].argmax(1)
        ]
        is_unusual = ratios.maximum(ratios.reciprocal()) > _MAX_DURATION_RATIO
        is_poor = _get_best_probabilities(rows) < model.calibration.threshold
        indices = ((is_unusual | is_poor) & (rows[:, _IS_STILL] == 0)).nonzero()[:, 0]
        if not len(indices):
            return set()
        graph = make_sentence_graph([[[allowed_mask.nonzero()[:, 0].tolist()]]])
        clips, several_indices = features.select(indices), set()
        for batch in clips.iter_batch_indices():
            frames = resample_clips(
                read_batch(clips, batch, self._device), lattice.frame_shift, lattice.margin
            )
            for position in (ratios[indices[batch]] > _SEVERAL_DURATION_RATIO).nonzero()[:, 0].tolist():
                if self._count_words(index_fields(frames, slice(position, position + 1))) > 1:
                    several_indices.add(int(indices[batch[position]]))
            _, _, spans = find_best_paths(model.score_spans, lattice, graph, frames)
            if len(spans.start):
                targets = indices[batch[spans.recording.cpu()]]
                decision = model.decide_spans(
                    frames, spans, allowed_mask.to(self._device), allowed_mask.log().to(self._device)
                )
                # One of many spans matches by chance, so a clip of the usual duration needs more evidence.
                as_clip, as_spotted = (
                    model.compute_presence(decision, task) for task in ("clip", "spotting")
                )
                span_rows = _make_rows(
                    decision, as_clip.where(is_unusual[targets].to(self._device), as_spotted)
                ).cpu()
                is_better = _get_best_probabilities(span_rows) > _get_best_probabilities(rows[targets])
                rows[targets[is_better]] = span_rows[is_better]
        return several_indices

    def _count_words(self, frames: Frames) -> int:
        spotter = WordSpotter(self._model)
        return len(spotter.push(frames) + spotter.finish())
