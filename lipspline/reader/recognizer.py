"""The interface between `LipReader` and the decision layer: features in, words out."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS, Progress
from lipspline.data.corpora.grammar import Pattern
from lipspline.data.features import FeatureSet
from lipspline.errors import InputError
from lipspline.reader.alignment import check_sentence_duration, cut_into_words
from lipspline.reader.batching import (
    get_normalised_names,
    iter_batches,
    normalise_clips,
    read_batch,
    summarise_batches,
)
from lipspline.reader.fitting import SUPPORT_COUNT, Trainer, fit_detector_to_means, make_training_set
from lipspline.reader.labels import fold_spelling
from lipspline.reader.predicting import Prediction, Predictor
from lipspline.reader.segments import move_segments
from lipspline.reader.transcribing import Decoder, StreamingDecoder
from lipspline.recipes import Recipe
from lipspline.search.decision import Calibration, Detector, WordModel, fit_floor, load_weights
from lipspline.search.decoding import SentenceSearch
from lipspline.search.frames import Lattice, resample_clips
from lipspline.search.spans import Embedding, Points, SpanScorer
from lipspline.search.states import FrameScorer
from lipspline.search.viterbi import Slots
from lipspline.words.classifier import LOG_ZERO, WordClassifier
from lipspline.words.default.warped import WarpedSplineClassifier
from lipspline.words.normalising import are_recipe_features
from lipspline.words.sequences import FeatureSequence

__all__ = ["Decoder", "Prediction", "Recognizer", "StreamingDecoder"]

_TRAINING_STAGE_COUNT = 4
_SPAN_SCORE_GAIN = 20.0  # From the span scorer's path scores to log probabilities.


class Recognizer:
    """A trained word model and its decision rule. All features must have the columns `feature_names`.

    Args:
        normalised_names: `feature_names` if they are a recipe's, and empty for a user's own features.
        padding: seconds of context that are added at each end of a segment of a longer recording.
        training_sets: the segments of `train`, then those of each `adapt`; empty if they are not kept.
    """

    def __init__(
        self,
        model: WordModel,
        words: tuple[str, ...],
        feature_names: tuple[str, ...],
        normalised_names: tuple[str, ...],
        padding: float = 0.0,
        training_sets: Sequence[FeatureSet] = (),
    ) -> None:
        self.model, self.words, self.feature_names = model, words, feature_names
        self._normalised_names, self.padding, self.training_sets = normalised_names, padding, training_sets
        self._predictor = Predictor(model, words, normalised_names)

    @property
    def classifier(self) -> WordClassifier:
        return self.model.classifier

    @property
    def device(self) -> torch.device:
        return self.classifier.has_word.device

    @classmethod
    @torch.no_grad()
    def train(
        cls,
        recipe: Recipe,
        features: FeatureSet,
        device: torch.device,
        seed: int = 0,
        progress: Progress | None = None,
        classifier: WordClassifier | None = None,
    ) -> tuple[Self, FeatureSet]:
        """Train on segments that each have a word (which may be `_ignore`) or a text.

        Args:
            classifier: a classifier that is fitted to these words already, to use in place of a new one.

        Returns:
            The recognizer, and the segments as words, with the transcribed ones cut by alignment.
        """
        report = progress or (lambda done_count, total_count: None)
        make_classifier = partial(recipe.build, features.feature_names)
        is_default = isinstance(make_classifier(), WarpedSplineClassifier)
        segments = cut_into_words(
            features, make_classifier if is_default else WarpedSplineClassifier, device, seed
        )
        report(1, _TRAINING_STAGE_COUNT)
        data = make_training_set(segments, make_classifier, device)
        trainer = Trainer(data, make_classifier, device, seed)
        report(2, _TRAINING_STAGE_COUNT)
        model = trainer.fit_model(classifier or trainer.fit_classifier(), SUPPORT_COUNT)
        report(3, _TRAINING_STAGE_COUNT)
        model = trainer.calibrate(model)
        report(4, _TRAINING_STAGE_COUNT)
        names = features.feature_names, get_normalised_names(features)
        return cls(model, data.windows.words, *names, data.padding, [segments]), segments

    @torch.no_grad()
    def adapt(self, features: FeatureSet) -> Self:
        """A recognizer for the one speaker of `features`. This one must not be used afterwards."""
        if len(features.speakers) > 1:
            raise InputError(
                f"adapting takes the clips of one speaker, not of {', '.join(features.speakers)}"
            )
        for entry in features.entries:
            if entry.word not in self.words:
                raise InputError(f"the model has no word {entry.word!r}", entry.name)
        labels = torch.tensor(
            [self.words.index(entry.word) for entry in features.entries], device=self.device
        )
        clips = summarise_batches(self.classifier, iter_batches(self._pad(features), self.device))
        calibration = self.model.calibration
        if calibration.floor > LOG_ZERO:  # The new speaker will match at least as well as before.
            calibration = calibration._replace(
                floor=min(calibration.floor, fit_floor(self.classifier(clips).amax(1)))
            )
        self.classifier.adapt(clips, labels)
        training_sets = [*self.training_sets, features] if self.training_sets else []
        model = _refit_detector(
            replace(self.model, calibration=calibration), self._normalised_names, training_sets
        )
        return type(self)(
            model, self.words, self.feature_names, self._normalised_names, self.padding, training_sets
        )

    def get_word_ids(self, words: Sequence[str]) -> list[int]:
        """Indices into `self.words`. Where it is unambiguous, case is ignored and _ is a space."""
        exact_ids, folded_ids = {word: index for index, word in enumerate(self.words)}, defaultdict(list)
        for word, index in exact_ids.items():
            folded_ids[fold_spelling(word)].append(index)
        matches = [
            [exact_ids[word]] if word in exact_ids else folded_ids[fold_spelling(word)] for word in words
        ]
        if unknown_words := dict.fromkeys(
            word for word, ids in zip(words, matches, strict=True) if len(ids) != 1
        ):
            raise InputError(f"the model has no word {', '.join(map(repr, unknown_words))}")
        return [ids[0] for ids in matches]

    @torch.no_grad()
    def score(self, features: FeatureSet) -> Tensor:
        """The classifier's log scores `(N, words)` of whole segments, on the CPU."""
        return self.classifier(
            summarise_batches(self.classifier, iter_batches(self._pad(features), self.device))
        ).cpu()

    def predict_log_proba(self, features: FeatureSet) -> Tensor:
        """Log probabilities `(N, words)` on the CPU, given that each segment shows one of the words."""
        return self._predictor.compute_log_posteriors(self._pad(features))

    def predict(
        self,
        features: FeatureSet,
        refuse: bool = True,
        words: Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> list[Prediction]:
        """One word for each segment, from `words`. With `refuse`, None below the probability `threshold`."""
        return self._predictor.predict(self._pad(features), refuse, self._select_word_ids(words), threshold)

    def compute_probabilities(self, clips: FeatureSequence) -> Tensor:
        """Probabilities `(N, words)` of whole padded clips, in tensor ops that ONNX can export."""
        summaries = self.classifier.summarise(normalise_clips(clips, self._normalised_names))
        return self.model.compute_probabilities(self.model.decide_clips(summaries), "clip")

    def make_decoder(
        self,
        grammar: Sequence[Pattern] | None = None,
        text: Sequence[str] | None = None,
        words: Sequence[str] | None = None,
        threshold: float | None = None,
    ) -> Decoder:
        """A search for sentences of `grammar`, for the words of `text` in order, or for any of `words`."""
        patterns = grammar if text is None else [[[word] for word in text]]
        slots = None if patterns is None else self._encode_patterns(patterns)
        return Decoder(
            self.model, self.words, slots, text is not None, self._select_word_ids(words), threshold
        )

    @torch.no_grad()
    def score_sentences(self, features: FeatureSet, candidates: Sequence[Sequence[str]]) -> Tensor:
        """Log probabilities `(N, K)` on the CPU that each segment shows each of K `candidates`, given one.

        A candidate that a segment is too short for gets -inf; if all are, they are equally probable.
        """
        model, patterns = self.model, [[[word] for word in words] for words in candidates]
        search, scores = (
            SentenceSearch(model, self._encode_patterns(patterns)),
            torch.empty(len(features), len(patterns)),
        )
        longest = int(features.durations.argmax())
        check_sentence_duration(features.entries[longest].name, float(features.durations[longest]))
        for batch in features.iter_batch_indices():
            frames = resample_clips(read_batch(features, batch, self.device), model.lattice.frame_shift)
            scores[batch] = search.score_patterns(frames).float().cpu()
        gain = (
            model.calibration.weights["frame_scale"]
            if model.detector and model.detector.frame_scorer
            else _SPAN_SCORE_GAIN
        )
        return (gain * scores.where(scores.isfinite().any(1, keepdim=True), 0)).log_softmax(1)

    def get_state(self) -> tuple[dict[str, Tensor], dict[str, Any]]:
        """Tensors named `GROUP/NAME`, and JSON settings, for a model file."""
        groups: dict[str, Mapping[str, Tensor]] = {"words": self.classifier.state_dict()}
        search: dict[str, Any] = {"normalised_names": self._normalised_names, "padding": self.padding}
        if detector := self.model.detector:
            embedding, supports, coefficients = detector.span_scorer
            groups["embedding"] = embedding._asdict()
            groups["spans"] = supports._asdict() | {"coefficients": coefficients, "fillers": detector.fillers}
            groups["states"] = detector.frame_scorer._asdict() if detector.frame_scorer else {}
            search["lattice"] = detector.lattice[:-1]
        tensors = {
            f"{group}/{name}": x.contiguous().clone()
            for group, members in groups.items()
            for name, x in members.items()
        }
        settings = {"words": self.words, "feature_names": self.feature_names, "search": search}
        return tensors, settings | {"calibration": self.model.calibration._asdict()}

    @classmethod
    @torch.no_grad()
    def from_state(
        cls,
        recipe: Recipe,
        tensors: Mapping[str, Tensor],
        settings: Mapping[str, Any],
        device: torch.device,
        training_sets: Sequence[FeatureSet] = (),
    ) -> Self:
        """The inverse of `get_state`. For a model of format 1 or 2, the detector is fitted here."""
        groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.items():
            group, _, name = key.partition("/")
            groups[group][name] = tensor.to(device)
        classifier = recipe.build().to(device)
        classifier.load_state_dict(groups["words"])
        words, feature_names = tuple(settings["words"]), tuple(settings["feature_names"])
        if not all(set(feature_names) <= set(features.feature_names) for features in training_sets):
            training_sets = ()
        training_sets = [features.select_columns(feature_names) for features in training_sets]
        if "search" not in settings:
            names = feature_names if settings["reads_video"] or are_recipe_features(feature_names) else ()
            model = _refit_detector(
                _migrate_calibration(classifier, settings["calibration"]), names, training_sets
            )
            return cls(model, words, feature_names, names, 0.0, training_sets)
        search, detector = settings["search"], None
        names = tuple(search["normalised_names"])
        if spans := groups["spans"]:
            frame_shift, margin, stride, lengths = search["lattice"]
            supports = Points(spans["directions"], spans["log_duration"])
            span_scorer = SpanScorer(Embedding(**groups["embedding"]), supports, spans["coefficients"])
            frame_scorer = FrameScorer(**groups["states"]) if groups["states"] else None
            lattice = Lattice(frame_shift, margin, stride, tuple(lengths), names)
            detector = Detector(lattice, span_scorer, frame_scorer, spans["fillers"])
        model = WordModel(classifier, Calibration(**settings["calibration"]), detector)
        return cls(model, words, feature_names, names, search["padding"], training_sets)

    def _pad(self, features: FeatureSet) -> FeatureSet:
        return move_segments(features, -self.padding, self.padding) if self.padding else features

    def _select_word_ids(self, words: Sequence[str] | None) -> list[int]:
        return list(range(len(self.words))) if words is None else sorted(set(self.get_word_ids(words)))

    def _encode_patterns(self, patterns: Sequence[Pattern]) -> list[Slots]:
        word_ids = iter(
            self.get_word_ids([word for pattern in patterns for slot in pattern for word in slot])
        )
        return [[[next(word_ids) for _ in slot] for slot in pattern] for pattern in patterns]


def _migrate_calibration(classifier: WordClassifier, saved: Mapping[str, float]) -> WordModel:
    """Formats 1 and 2 hold a gain, and a floor that only the papers' classifiers still use."""
    weights = load_weights()
    if isinstance(classifier, WarpedSplineClassifier):
        return WordModel(classifier, Calibration(weights, saved["gain"], weights["clip_threshold"]))
    return WordModel(classifier, Calibration(weights, saved["gain"], floor=saved["floor"]))


def _refit_detector(
    model: WordModel, names: tuple[str, ...], training_sets: Sequence[FeatureSet]
) -> WordModel:
    """`model` with a detector for its classifier, which was adapted or saved without one."""
    classifier, device = model.classifier, model.classifier.has_word.device
    if not isinstance(classifier, WarpedSplineClassifier):
        return model
    if not training_sets:
        frame_shift = model.detector.lattice.frame_shift if model.detector else 1 / DEFAULT_FPS
        calibration = model.calibration._replace(has_background=False)
        return WordModel(classifier, calibration, fit_detector_to_means(classifier, frame_shift, names))
    make_classifier = partial(WarpedSplineClassifier, **classifier.options)
    segments = cut_into_words(FeatureSet.join(training_sets), make_classifier, device, seed=0)
    trainer = Trainer(make_training_set(segments, make_classifier, device), make_classifier, device)
    fitted = trainer.fit_model(classifier, SUPPORT_COUNT)
    gain, threshold = model.calibration.gain, model.calibration.threshold
    return replace(fitted, calibration=fitted.calibration._replace(gain=gain, threshold=threshold))
