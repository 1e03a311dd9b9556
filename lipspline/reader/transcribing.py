"""Decoding recordings of any length into timed words: from saved features, and chunk by chunk."""

from collections.abc import Sequence

import torch

from lipspline.data.features import FeatureSet
from lipspline.data.transcripts import Word
from lipspline.parallel.threads import limit_op_threads
from lipspline.reader.alignment import check_sentence_duration
from lipspline.reader.batching import read_batch
from lipspline.reader.predicting import LARGE_WORD_COUNT
from lipspline.search.decision import WordModel
from lipspline.search.decoding import (
    MAX_SENTENCE_SECONDS,
    Detection,
    Resampler,
    SentenceSearch,
    SentenceSpotter,
    WordSpotter,
    has_pause,
    is_plausible,
)
from lipspline.search.frames import count_frames, resample_clips
from lipspline.search.viterbi import Slots
from lipspline.words.chunks import index_fields
from lipspline.words.sequences import FeatureSequence

_TIME_DECIMALS = 3
_LARGE_FRAME_COUNT = 64  # A live stream's few frames are never worth all of torch's threads.


class Decoder:
    """A search with fixed settings, for any number of recordings.

    Args:
        patterns: the sentences of a grammar; None to spot any word anywhere.
        is_forced: whether the only pattern is a transcript, which is aligned even if it does not match.
        word_ids: the words to report.
        threshold: the minimum probability of a word, or the minimum mean of a sentence's.
    """

    def __init__(
        self,
        model: WordModel,
        words: tuple[str, ...],
        patterns: Sequence[Slots] | None,
        is_forced: bool,
        word_ids: Sequence[int],
        threshold: float | None,
    ) -> None:
        self.model, self.is_forced = model, is_forced
        self.frame_shift = model.lattice.frame_shift  # A model that cannot search raises here.
        self._words, self._word_ids, self._threshold = words, set(word_ids), threshold
        self._search = patterns and SentenceSearch(model, patterns)
        default_threshold = model.calibration.threshold
        self._sentence_threshold = 0.0 if is_forced else default_threshold if threshold is None else threshold

    def open_stream(self, name: str) -> "StreamingDecoder":
        """`name` identifies the recording in error messages."""
        if self._search:
            spotter = SentenceSpotter(self._search, self._sentence_threshold, should_split=not self.is_forced)
            return StreamingDecoder(self, spotter, name)
        return StreamingDecoder(self, WordSpotter(self.model, self._threshold), name)

    @torch.no_grad()
    def decode(self, features: FeatureSet) -> list[list[Word]]:
        """The words of each segment, in seconds from its first frame: the same as from `open_stream`."""
        results = self._decode_sentences(features, self._search) if self._search else {}
        for index in sorted(set(range(len(features))) - set(results)):
            stream = self.open_stream(features.entries[index].name)
            results[index] = stream.accept_features(features.get_segment(index), is_last=True)
        return [results[index] for index in range(len(features))]

    def make_words(
        self, detections: Sequence[Detection], last_time: float, first_time: float = 0.0
    ) -> list[Word]:
        """`detections` in seconds. They lie in order between `first_time` and the frame at `last_time`."""
        words = []
        for word_id, start, stop, probability, _ in detections:
            times = (
                max(start * self.frame_shift, first_time),
                min(stop * self.frame_shift, last_time + self.frame_shift),
            )
            start_time, end_time = (round(time, _TIME_DECIMALS) for time in times)
            if word_id in self._word_ids and end_time > start_time:
                words.append(Word(self._words[word_id], start_time, end_time, probability))
                first_time = end_time
        return words

    def _decode_sentences(self, features: FeatureSet, search: SentenceSearch) -> dict[int, list[Word]]:
        """Decode in batches those segments that a stream would not split."""
        results = {}
        for batch in features.iter_batch_indices():
            durations = features.durations[batch].tolist()
            if max(durations) >= MAX_SENTENCE_SECONDS:
                continue
            frames = resample_clips(
                read_batch(features, batch, self.model.classifier.has_word.device), self.frame_shift
            )
            positions = [
                position
                for position, duration in enumerate(durations)
                if self.is_forced
                or not has_pause(
                    self.model,
                    index_fields(
                        frames, slice(position, position + 1), slice(count_frames(duration, self.frame_shift))
                    ),
                )
            ]
            sentences = search.decode(index_fields(frames, positions)) if positions else []  # type: ignore[arg-type]
            for position, sentence in zip(positions, sentences, strict=True):
                accepted = sentence if is_plausible(sentence, self._sentence_threshold) else []
                results[int(batch[position])] = self.make_words(accepted, durations[position])
        return results


class StreamingDecoder:
    """Finds the words of one recording, whose features arrive in chunks of any length."""

    def __init__(self, decoder: Decoder, spotter: WordSpotter | SentenceSpotter, name: str) -> None:
        self._decoder, self._spotter, self._name = decoder, spotter, name
        self._resampler, self._last_time = Resampler(decoder.frame_shift), 0.0
        self._last_end = 0.0

    @torch.no_grad()
    def accept_features(self, chunk: FeatureSequence, is_last: bool = False) -> list[Word]:
        """The words that become final with `chunk`: features `(T, F)`, times and weights `(T,)`; T >= 0."""
        model = self._decoder.model
        chunk = FeatureSequence(*(field.to(model.classifier.has_word.device) for field in chunk))
        self._last_time = float(chunk.times[-1]) if len(chunk.times) else self._last_time
        if self._decoder.is_forced:
            check_sentence_duration(self._name, self._last_time)
        with limit_op_threads(
            unless=model.word_count >= LARGE_WORD_COUNT and len(chunk.times) >= _LARGE_FRAME_COUNT
        ):
            detections = [
                word for frames in self._resampler.push(chunk) for word in self._spotter.push(frames)
            ]
            detections += self._spotter.finish() if is_last else []
        words = self._decoder.make_words(detections, self._last_time, self._last_end)
        self._last_end = words[-1].end if words else self._last_end
        return words
