"""Words in recordings: spotted as the frames arrive, or as the sentences of a grammar."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lipspline.search.decision import Task, WordModel
from lipspline.search.frames import (
    MAX_GAP_SECONDS,
    Frames,
    Spans,
    compute_movement,
    count_frames,
    get_movement_radius,
    resample_frames,
)
from lipspline.search.viterbi import (
    BLOCK_STEP_COUNT,
    Paths,
    Slots,
    Viterbi,
    find_best_paths,
    make_loop_graph,
    make_sentence_graph,
)
from lipspline.words.chunks import index_fields, make_batch_slices
from lipspline.words.normalising import normalise_word
from lipspline.words.sequences import FeatureSequence

MAX_SENTENCE_SECONDS = 120
_PAUSE_SECONDS = 1.0  # After it, a complete sentence is emitted.
_FINAL_PAUSE_SECONDS = 5.0  # After it, an incomplete one is dropped.
_PAUSE_MOVEMENT_FRACTION = 0.1  # of the utterance's maximum
_MIN_WORD_PRESENCE = 0.2  # A sentence with a less probable word is incomplete.
_UNGRAMMATICAL_LOG_PRIOR = -5.0  # of a word that the grammar does not allow in a slot
_MAX_BLOCK_FRAME_COUNT = 4096
_FRAME_WORD_BONUS = 4.0  # Lets weak spans of the frame scorer become candidates.
_OFFSET_PRIOR_FRAME_COUNT = 25


class Detection(NamedTuple):
    word_id: int
    start: int  # frames
    stop: int
    probability: float
    presence: float  # The probability of any word at all.


class Resampler:
    """Resamples a recording that arrives in chunks. The frames do not depend on the chunking."""

    def __init__(self, frame_shift: float) -> None:
        self._frame_shift, self._frame_count = frame_shift, 0
        self._last_visible: FeatureSequence | None = None

    def push(self, chunk: FeatureSequence) -> list[Frames]:
        """The frames that become final with `chunk` `(T, F)`, in blocks of bounded size."""
        visible = index_fields(chunk, chunk.weights > 0)
        if self._last_visible is not None:
            visible = FeatureSequence(*map(torch.cat, zip(self._last_visible, visible, strict=True)))
        if not (len(visible.times) and len(chunk.times)):
            return []
        self._last_visible = index_fields(visible, slice(-1, None))
        latest_time, visible_time = float(chunk.times[-1]), float(visible.times[-1])
        final_time = latest_time if latest_time - visible_time > MAX_GAP_SECONDS else visible_time
        first, stop = self._frame_count, max(self._frame_count, count_frames(final_time, self._frame_shift))
        self._frame_count = stop
        clips = index_fields(visible, None)
        return [
            resample_frames(clips, self._frame_shift, start, min(start + _MAX_BLOCK_FRAME_COUNT, stop))
            for start in range(first, stop, _MAX_BLOCK_FRAME_COUNT)
        ]


class _FrameBuffer:
    """The latest frames of one recording."""

    def __init__(self) -> None:
        self.frames = Frames(torch.zeros(1, 0, 0), torch.zeros(1, 0, dtype=torch.bool))
        self.start = self.stop = 0  # In frames of the recording.

    def append(self, frames: Frames) -> None:
        if self.stop > self.start:
            frames = Frames(*(torch.cat(pair, 1) for pair in zip(self.frames, frames, strict=True)))
        self.frames, self.stop = frames, self.start + frames.features.shape[1]

    def discard_before(self, frame: int) -> None:
        if frame > self.start:
            self.frames, self.start = self.frames.crop(frame - self.start), frame


def _make_detections(
    model: WordModel,
    task: Task,
    frames: Frames,
    spans: Spans,
    allowed_mask: Tensor | None = None,
    log_prior: Tensor | float = 0.0,
) -> list[Detection]:
    if not len(spans.start):
        return []
    decision = model.decide_spans(frames, spans, allowed_mask, log_prior)
    presence = model.compute_presence(decision, task)
    probabilities = presence * decision.log_posteriors.gather(1, decision.word_ids[:, None])[:, 0].exp()
    fields = decision.word_ids, spans.start, spans.stop, probabilities, presence
    return [Detection(*values) for values in zip(*(field.tolist() for field in fields), strict=True)]


def _shift_detections(words: Sequence[Detection], frame_count: int) -> list[Detection]:
    return [word._replace(start=word.start + frame_count, stop=word.stop + frame_count) for word in words]


class WordSpotter:
    """Spots any of the model's words in a recording of any length, in constant memory.

    A span is a candidate if it lies on the best path `Lattice.delay` steps after its end. That does not
    depend on how the frames are chunked.
    """

    def __init__(self, model: WordModel, threshold: float | None = None) -> None:
        self._model, self._lattice = model, model.lattice
        self._default_threshold = model.calibration.spotting_threshold
        self._threshold = self._default_threshold if threshold is None else threshold
        graph = make_loop_graph(range(model.word_count)).to(model.classifier.has_word.device)
        bonus = _FRAME_WORD_BONUS if model.frame_scorer else 0.0
        self._viterbi = Viterbi(lambda *span: model.score_spans(*span) + bonus, model.lattice, graph, 1)
        self._buffer, self._feature_sum, self._visible_count = _FrameBuffer(), 0.0, _OFFSET_PRIOR_FRAME_COUNT
        self._previous = Detection(0, 0, 0, 0.0, 0.0)

    def push(self, frames: Frames) -> list[Detection]:
        """The words that become final with `frames` `(1, T, F)`. Neighbours may overlap by up to half."""
        if scorer := self._model.frame_scorer:  # The mean so far stands in for that of the recording.
            mask = frames.visible_mask[..., None]
            sums = self._feature_sum + ((frames.features - scorer.centre).double() * mask).cumsum(1)
            counts = self._visible_count + mask.cumsum(1)
            self._feature_sum, self._visible_count = sums[:, -1:], counts[:, -1:]  # type: ignore[assignment]
            frames = scorer.remove_offset(frames, (sums / counts).float())
        self._buffer.append(frames)
        return self._advance((self._buffer.stop - self._lattice.look_ahead) // self._lattice.stride)

    def finish(self) -> list[Detection]:
        last_step = (self._buffer.stop + self._lattice.lengths[-1] // 2) // self._lattice.stride
        return self._advance(last_step + self._lattice.delay) if self._buffer.stop else []

    def _advance(self, last_step: int) -> list[Detection]:
        viterbi, lattice, buffer = self._viterbi, self._lattice, self._buffer
        steps = range(viterbi.step_count + 1, last_step + 1)
        if not steps:
            return []
        viterbi.advance(buffer.frames, len(steps), buffer.start)
        words = []
        for word in self._find_candidates(steps):
            if self._is_new(word):
                self._previous = word
                words.append(word)
        viterbi.forget(lattice.delay + 1)
        buffer.discard_before((last_step - lattice.delay) * lattice.stride - lattice.look_back)
        return words

    def _find_candidates(self, steps: range) -> list[Detection]:
        """The words that reach the threshold, and whose delay ends at one of `steps`."""
        delay, stride, buffer = self._lattice.delay, self._lattice.stride, self._buffer
        rows = [
            (0, start - buffer.start, stop - buffer.start)
            for step in steps
            for start, stop in self._viterbi.trace_back(0, 0, step, max(0, step - delay - 1))
            if stop == (step - delay) * stride
        ]
        spans = Spans(*buffer.frames.features.new_tensor(rows, dtype=torch.int64).reshape(-1, 3).T)
        words = _shift_detections(
            _make_detections(self._model, "spotting", buffer.frames, spans), buffer.start
        )
        return [word for word in words if word.probability >= self._threshold]

    def _is_new(self, word: Detection) -> bool:
        """Whether `word` is no repeat of the previous one, unless that was an improbable guess."""
        previous = self._previous
        overlap = previous.stop - max(word.start, previous.start)
        is_repeat = 2 * overlap > min(word.stop - word.start, previous.stop - previous.start)
        return not is_repeat or previous.probability < min(word.probability, self._default_threshold)


class SentenceSearch:
    """Finds the best sentence of `patterns` in whole recordings."""

    def __init__(self, model: WordModel, patterns: Sequence[Slots]) -> None:
        self.model, self._patterns = model, patterns
        self._graph = make_sentence_graph([patterns])
        # A word competes on equal terms with those that any pattern has at its position.
        self._log_priors = torch.full((max(map(len, patterns)), model.word_count), _UNGRAMMATICAL_LOG_PRIOR)
        pairs = [
            (position, word) for slots in patterns for position, slot in enumerate(slots) for word in slot
        ]
        self._log_priors[torch.tensor(pairs).unbind(1)] = 0

    def score_patterns(self, frames: Frames) -> Tensor:
        """The score `(B, K)` of each pattern's best path."""
        return self._find_paths(frames)[1].pattern_scores

    def decode(self, frames: Frames) -> list[list[Detection]]:
        """The words of each recording; none if it is too short for any pattern."""
        batch_size, frame_count = frames.visible_mask.shape
        column_count = max(self.model.word_count, self._graph.set_ids.shape[1])
        floats_per_recording = (
            min(frame_count, BLOCK_STEP_COUNT) * len(self.model.lattice.lengths) * column_count
        )
        batches = make_batch_slices(batch_size, floats_per_recording, frames.features)
        return [words for batch in batches for words in self._decode_batch(index_fields(frames, batch))]

    def _find_paths(self, frames: Frames) -> tuple[Frames, Paths]:
        if scorer := self.model.frame_scorer:
            mask = frames.visible_mask[..., None]
            sums = ((frames.features - scorer.centre) * mask).sum(1, keepdim=True)
            frames = scorer.remove_offset(frames, sums / mask.sum(1, keepdim=True).clamp_min(1))
        return frames, find_best_paths(self.model.score_spans, self.model.lattice, self._graph, frames)

    def _decode_batch(self, frames: Frames) -> list[list[Detection]]:
        frames, paths = self._find_paths(frames)
        sentences = [[] if index is None else self._patterns[index] for index in paths.pattern_indices]
        positions = [position for slots in sentences for position in range(len(slots))]
        allowed_mask = torch.zeros(len(positions), self.model.word_count, dtype=torch.bool)
        for row, slot in enumerate(slot for slots in sentences for slot in slots):
            allowed_mask[row, list(slot)] = True
        priors = (tensor.to(frames.features.device) for tensor in (allowed_mask, self._log_priors[positions]))
        words = iter(_make_detections(self.model, "sentence", frames, paths.spans, *priors))
        return [[next(words) for _ in slots] for slots in sentences]


def is_plausible(sentence: Sequence[Detection], threshold: float) -> bool:
    """Whether the mean probability of the words of `sentence` reaches `threshold`."""
    return sum(word.probability for word in sentence) >= threshold * len(sentence)


class PauseDetector:
    """Counts the consecutive frames in which a mouth moves far less than it did in the current utterance."""

    def __init__(self, model: WordModel) -> None:
        assert model.detector is not None
        self._lattice, self._scale = model.lattice, model.detector.span_scorer.embedding.variance.rsqrt()
        self._radius = get_movement_radius(model.lattice.frame_shift)
        self._context: Tensor | None = None  # The recording's first frame, and its latest ones.
        self._max_movement, self._still_count = 0.0, 0

    def push(self, frames: Frames) -> list[int]:
        """The count at each of `frames` `(1, T, F)`; it lags by the movement's radius."""
        if self._context is None:
            self._context = frames.features[:, :1].expand(-1, 2 * self._radius + 1, -1)
        values = torch.cat([self._context, frames.features], 1)
        self._context = torch.cat([values[:, :1], values[:, -2 * self._radius :]], 1)
        values = normalise_word(values, torch.ones_like(values[..., 0]), self._lattice.feature_names)
        movements = compute_movement(values * self._scale, self._lattice.frame_shift)
        counts = []
        for movement in (movements[0, self._radius + 1 : -self._radius] * frames.visible_mask[0]).tolist():
            self._max_movement = max(self._max_movement, movement)
            is_still = movement < _PAUSE_MOVEMENT_FRACTION * self._max_movement
            self._still_count = self._still_count + 1 if is_still else 0
            if self._still_count * self._lattice.frame_shift > _FINAL_PAUSE_SECONDS + _PAUSE_SECONDS:
                self._max_movement = 0.0
            counts.append(self._still_count)
        return counts


class SentenceSpotter:
    """Decodes a recording of any length into sentences of a grammar, each at the pause that follows it."""

    def __init__(self, search: SentenceSearch, threshold: float, should_split: bool) -> None:
        self._search, self._threshold, self._should_split = search, threshold, should_split
        self._pause_detector, self._buffer = PauseDetector(search.model), _FrameBuffer()
        seconds = _PAUSE_SECONDS, _FINAL_PAUSE_SECONDS, MAX_SENTENCE_SECONDS
        self._pause_length, self._final_pause_length, self._max_length = (
            round(value / search.model.lattice.frame_shift) for value in seconds
        )
        self._has_moved = True  # Since the last sentence.

    def push(self, frames: Frames) -> list[Detection]:
        """The words of the sentences that end within `frames` `(1, T, F)`."""
        first_stop = self._buffer.stop + 1
        self._buffer.append(frames)
        if not self._should_split:
            return []
        words = []
        for stop, still_count in enumerate(self._pause_detector.push(frames), first_stop):
            self._has_moved |= still_count == 0
            is_final = (
                still_count == self._final_pause_length or stop - self._buffer.start >= self._max_length
            )
            if is_final or still_count == self._pause_length:
                words += self._decode_until(stop, is_final)
        return words

    def finish(self) -> list[Detection]:
        return self._decode_until(self._buffer.stop, is_final=True)

    def _decode_until(self, stop: int, is_final: bool) -> list[Detection]:
        start, sentence = self._buffer.start, []
        if self._has_moved and stop > start:
            (sentence,) = self._search.decode(self._buffer.frames.crop(0, stop - start))
        is_accepted = bool(sentence) and is_plausible(sentence, self._threshold)
        if not (is_final or (is_accepted and min(word.presence for word in sentence) >= _MIN_WORD_PRESENCE)):
            return []
        self._buffer.discard_before(stop)
        self._has_moved = False
        return _shift_detections(sentence, start) if is_accepted else []


def has_pause(model: WordModel, frames: Frames) -> bool:
    """Whether a `SentenceSpotter` may split the one recording of `frames`."""
    return max(PauseDetector(model).push(frames)) >= round(_PAUSE_SECONDS / model.lattice.frame_shift)
