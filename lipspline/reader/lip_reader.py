"""`LipReader`: from a few labelled clips to a model that finds and names those words in new video."""

import copy
import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lipspline.conventions import IGNORE_LABEL, Progress, format_count
from lipspline.data.corpora.entry import SPLIT_PARTS, Entry, require_labels, require_words
from lipspline.data.corpora.grammar import parse_grammar, read_grammar
from lipspline.data.corpora.text import split_words
from lipspline.data.features import FeatureSet
from lipspline.data.storage.paths import normalise_name
from lipspline.data.transcripts import Transcript
from lipspline.encoder import ENCODER_FEATURE_NAMES, LipEncoder, append_encoder_features, load_encoder
from lipspline.errors import InputError, add_error_context
from lipspline.pipeline.earlier_trackers import match_tracker
from lipspline.pipeline.extractor import Extractor
from lipspline.pipeline.locate import FaceChoice, Framing
from lipspline.reader.cross_validation import describe_clips, is_encoder_helpful
from lipspline.reader.data_source import DataSource
from lipspline.reader.inputs import (
    NO_VIDEO,
    Clips,
    attribute_error,
    collect_results,
    iter_feature_sets,
    list_clips,
    open_inputs,
    open_labelled_clips,
)
from lipspline.reader.model_file import ModelFile
from lipspline.reader.recognizer import Decoder, Prediction, Recognizer
from lipspline.reader.training_data import merge_training_data, remove_labels, remove_private_data
from lipspline.reader.transcription import WordStream, transcribe_inputs
from lipspline.recipes import Recipe, get_recipe, parse_feature_patterns
from lipspline.vision.shapes import ShapeModels
from lipspline.vision.tracker import LipTracker
from lipspline.words.classifier import WordClassifier

__all__ = ["LipReader", "Prediction"]

Grammar = str | Path | Sequence[str]  # A file, or its lines.
Labels = str | Iterable[str] | None
MAX_STORED_FRAME_COUNT = 400_000  # About 200 MB of the default features.


class TrainingSummary(NamedTuple):
    """What the latest `fit`, `add` or `adapt` used."""

    features: FeatureSet  # Its `skipped` has the errors of the bad clips.
    notes: list[str]  # One line for each decision that the user should know of.


class LipReader:
    """Reads words from video, or from a user's own features.

    Args:
        recipe: "default", "wang2008", "luettin1996", or a `Recipe`.
        classifier: another word model than the recipe's; `options` go to the word model.
        features: the columns to read: Wang's set "I", "II" or "III", or names in which `*` is any text.
        encoder: a `LipEncoder`, or its file. Training leaves it out if it does not help.
        tracker: a tuned `LipTracker`, whose weights are copied.
        seed: of the random choices in training.

    The other arguments are those of `Extractor`.
    """

    def __init__(
        self,
        recipe: str | Recipe = "default",
        classifier: str | None = None,
        *,
        features: str | Sequence[str] | None = None,
        encoder: LipEncoder | str | Path | None = None,
        tracker: LipTracker | None = None,
        shape_models: ShapeModels | str | Path | None = None,
        framing: Framing = "auto",
        detector: str | Path | None = None,
        device: torch.device | str | None = None,
        face: FaceChoice = "speaker",
        seed: int = 0,
        **options: Any,
    ) -> None:
        if isinstance(recipe, Recipe) and (classifier or options):
            raise InputError("give the classifier and its options to get_recipe, or name the recipe here")
        self.recipe = get_recipe(recipe, classifier, **options) if isinstance(recipe, str) else recipe
        self.recipe.build()  # Checks the options.
        if patterns := parse_feature_patterns(features):
            self.recipe = replace(self.recipe, columns=patterns)
        self._has_explicit_columns = bool(features)
        self.extractor = Extractor(self.recipe.vision, shape_models, framing, detector, device, face)
        self.device = self.extractor.device
        if isinstance(tracker, LipTracker):
            self.extractor.module.tracker.load_state_dict(tracker.state_dict())
        elif tracker is not None:
            raise InputError(f"tracker: expected a LipTracker, received {type(tracker).__name__}")
        self.encoder = copy.deepcopy(load_encoder(encoder))
        if self.encoder:
            self.encoder.to(self.device).requires_grad_(False)
        if self.encoder and self.encoder.input_names != self.extractor.module.feature_names:
            raise InputError(f"encoder: it needs the default recipe, not {self.recipe.name}")
        self.seed = seed
        self.reads_video = True  # False after a fit to a user's own features.
        self.summary: TrainingSummary | None = None
        self.training_sets: Sequence[FeatureSet] = ()  # The training data, then that of each adaptation.
        self._recognizer: Recognizer | None = None

    @property
    def recognizer(self) -> Recognizer:
        if self._recognizer is None:
            raise InputError("the reader is not trained; call fit, or use LipReader.load")
        return self._recognizer

    @property
    def words(self) -> tuple[str, ...]:
        return self._recognizer.words if self._recognizer else ()

    @property
    def classifier(self) -> WordClassifier:
        return self.recognizer.classifier

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The features that the classifier reads."""
        return self.recognizer.feature_names

    @property
    def active_encoder(self) -> LipEncoder | None:
        """The encoder, unless training left it out."""
        return self.encoder if ENCODER_FEATURE_NAMES[0] in self.feature_names else None

    @property
    def column_indices(self) -> list[int]:
        """The index of each of `feature_names` among the extractor's features, followed by the encoder's."""
        return [
            *map((*self.extractor.module.feature_names, *ENCODER_FEATURE_NAMES).index, self.feature_names)
        ]

    def fit(
        self,
        data: Clips | DataSource,
        words: Labels = None,
        speakers: Labels = None,
        progress: Progress | None = None,
        skip_bad: bool = False,
    ) -> Self:
        """Train on corpora (directories, manifests or entries), on features, or on clips and their `words`.

        Clips of the word "_ignore" show what is no word. Clips of a test or validation split are left out.
        `words` and `speakers` have one label for each clip, or one for all, and replace those of `data`.
        """
        source = self._open_source(data, words).relabel(words, speakers)
        if source.saved and "encoder" in source.saved.settings and not self.encoder:
            raise InputError("it was extracted with an encoder; give the same --encoder", *source.paths[:1])
        if self._has_explicit_columns:
            source.select_columns(self.recipe)
        features, notes = self._load_features(source, skip_bad, progress)
        column_names = self.recipe.select(features).feature_names
        with source.add_error_context():
            notes += self._train([remove_private_data(features)], column_names, progress)
        # Frames without times are most likely from the camera that made the training clips.
        if (has_duration := features.durations > 0).any():
            self.extractor.fps = float(((features.lengths - 1) / features.durations)[has_duration].median())
        self.reads_video = bool(features.settings)
        self.summary = TrainingSummary(features, notes)
        return self

    def add(
        self,
        data: Clips | DataSource,
        words: Labels = None,
        speakers: Labels = None,
        progress: Progress | None = None,
        skip_bad: bool = False,
    ) -> Self:
        """Learn new words, or more clips of known ones. A new label replaces an earlier one of its span."""
        earlier, *adaptation_sets = self.require_training_sets()
        source = self._open_source(data, words).relabel(words, speakers, self.words, earlier.speakers)
        features, notes = self._load_features(source, skip_bad, progress)
        with source.add_error_context():
            merged, replaced_count = merge_training_data(earlier, remove_private_data(features, earlier))
            if replaced_count:
                notes.append(f"Replaced {format_count(replaced_count, 'earlier label')} of the same spans")
            notes += self._train([merged, *adaptation_sets], self.feature_names, progress)
        self.summary = TrainingSummary(features, notes)
        return self

    def remove(
        self,
        words: str | Iterable[str] = (),
        clips: Iterable[str | Path | int] = (),
        progress: Progress | None = None,
    ) -> Self:
        """Forget `words`, and `clips`: files, or their numbers or names in `describe()`."""
        features, *adaptation_sets = self.require_training_sets()
        words = _list_words(words)
        names = [word for word in words if word.casefold() != IGNORE_LABEL]
        removed_words = {self.words[index] for index in self.recognizer.get_word_ids(names)}
        if len(names) < len(words):
            removed_words.add(IGNORE_LABEL)
        features = remove_labels(features, removed_words, list_clips(clips))  # type: ignore[arg-type]
        self._train([features, *adaptation_sets], self.feature_names, progress)
        return self

    def adapt(
        self,
        data: Clips | DataSource,
        words: Labels = None,
        progress: Progress | None = None,
        skip_bad: bool = False,
    ) -> Self:
        """Move the model toward one new speaker, from a clip or two of some or all of its words."""
        source = self._open_source(data, words).relabel(words, None, self.recognizer.words)
        require_words(source.entries)
        features, notes = self._load_features(source, skip_bad, progress)
        indices = [index for index, entry in enumerate(features.entries) if entry.word != IGNORE_LABEL]
        features = features.select(indices) if indices else features
        if self.active_encoder:  # The stored sets lack its columns.
            self.recognizer.training_sets = tuple(map(self._select_model_columns, self.training_sets))
        with source.add_error_context():
            self._recognizer = self.recognizer.adapt(self.prepare_features(features))
        if self.training_sets:
            self.training_sets = [*self.training_sets, remove_private_data(features)]
        self.summary = TrainingSummary(features, notes)
        return self

    def scores(self, features: FeatureSet) -> Tensor:
        """The classifier's log scores `(N, words)`, on the CPU. Each clip is taken for its word."""
        return self.recognizer.score(self.prepare_features(features))

    def predict(
        self,
        clips: Clips,
        refuse: bool = True,
        progress: Progress | None = None,
        words: Labels = None,
        threshold: float | None = None,
        errors: list[InputError] | None = None,
    ) -> list[Prediction]:
        """A prediction for one clip, for each of several, or for each clip of a feature set or file.

        Args:
            clips: paths, uint8 frames `(T, C, H, W)` or `(T, H, W, 3)`, or results of `Extractor.measure`.
            refuse: False always gives the best word.
            words: choose among these only.
            threshold: the lowest probability at which a word is given; by default the model's own.
            errors: a list that receives the errors of bad inputs, which are otherwise raised together.
        """
        options = refuse, self._check_search_options(words, threshold), threshold
        results = self._map_clips(
            lambda batch: self.recognizer.predict(batch, *options), clips, progress, errors
        )
        return [replace(prediction, clip=name) for name, prediction in results]

    def score_sentences(self, clips: Clips, sentences: Sequence[str]) -> Tensor:
        """Log probabilities `(N, K)` that each of `clips` shows each of K `sentences`, given one."""
        candidates = [self._check_words(split_words(text, self.words), repr(text)) for text in sentences]
        results = self._map_clips(lambda batch: self.recognizer.score_sentences(batch, candidates), clips)
        return torch.stack([log_probabilities for _, log_probabilities in results])

    def transcribe(
        self,
        recordings: Clips,
        grammar: Grammar | None = None,
        text: str | None = None,
        progress: Progress | None = None,
        words: Labels = None,
        threshold: float | None = None,
        output: str | Path | None = None,
        overlay: str | Path | None = None,
        overwrite: bool = False,
        errors: list[InputError] | None = None,
    ) -> list[Transcript]:
        """The words, with their times, in recordings of any length.

        Args:
            grammar: a file or its lines. Each recording holds its sentences.
            text: what is said. Only the times are found.
            output: a file for `write_transcripts`.
            overlay: a `.mp4` file, or a directory, for the videos with contours and captions.

        The other arguments are those of `predict`.
        """
        decoder = self.make_decoder(grammar, text, words, threshold)
        inputs = open_inputs(recordings, self.extractor, self.reads_video)
        return transcribe_inputs(self, decoder, inputs, output, overlay, overwrite, errors, progress)

    def live(
        self,
        fps: float | None = None,
        grammar: Grammar | None = None,
        words: Labels = None,
        threshold: float | None = None,
        text: str | None = None,
    ) -> WordStream:
        """A stream that takes frames as they come. `fps` is the rate of those that come with no time."""
        return WordStream(self, self.make_decoder(grammar, text, words, threshold), fps)

    def make_decoder(
        self,
        grammar: Grammar | None = None,
        text: str | None = None,
        words: Labels = None,
        threshold: float | None = None,
    ) -> Decoder:
        """The search that `transcribe` and `live` run, with its arguments checked."""
        if sum(argument is not None for argument in (grammar, text, words)) > 1:
            raise InputError("give only one of a grammar, a text and words")
        patterns = text_words = None
        if grammar is not None:
            is_file = isinstance(grammar, str | Path)
            patterns = read_grammar(grammar) if isinstance(grammar, str | Path) else parse_grammar(grammar)
            grammar_words = [word for pattern in patterns for slot in pattern for word in slot]
            self._check_words(grammar_words, str(grammar) if is_file else "grammar")
        if text is not None:
            text_words = self._check_words(split_words(text, self.words), "text")
        word_list = self._check_search_options(words, threshold)
        return self.recognizer.make_decoder(patterns, text_words, word_list, threshold)

    def describe(self) -> dict[str, Any]:
        """The model's settings, its words with their clip counts, and `describe_clips`, as JSON."""
        clips, clip_counts = [], Counter[str]()
        for features in self.training_sets[:1]:
            clips = describe_clips(self.recipe, self._select_model_columns(features), self.device)
            clip_counts.update(entry.word for entry in features.entries)
        return {
            "recipe": self.recipe.name,
            "classifier": self.recipe.classifier,
            "encoder": self.active_encoder is not None,
            "fps": self.extractor.fps,
            "words": {word: clip_counts[word] for word in dict.fromkeys([*self.words, *clip_counts]) if word},
            "clips": clips,
        }

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        """Write one safetensors file. It holds the tracker too, so a later one cannot change its answers."""
        recognizer_state, settings = self.recognizer.get_state()
        settings |= {
            "recipe": replace(self.recipe, options=self.classifier.options).to_json(),
            "reads_video": self.reads_video,
            "fps": self.extractor.fps,
            "seed": self.seed,
        }
        vision_state = self.extractor.module.state_dict()
        encoder_state = self.encoder.state_dict() if self.encoder else {}
        content = ModelFile(settings, vision_state, encoder_state, recognizer_state, self.training_sets)
        content.save(path, overwrite)

    @classmethod
    def load(
        cls,
        path: str | Path,
        device: torch.device | str | None = None,
        framing: Framing = "auto",
        detector: str | Path | None = None,
        face: FaceChoice = "speaker",
    ) -> Self:
        settings, vision_state, encoder_state, state, training_sets = ModelFile.load(path)
        recipe = Recipe.from_json(settings["recipe"])
        reader = cls(recipe, framing=framing, detector=detector, device=device, face=face)
        reader.extractor.module.load_state_dict(vision_state)
        reader.extractor.fps = settings["fps"]
        if encoder_state:
            reader.encoder = LipEncoder(reader.extractor.module.feature_names).requires_grad_(False)
            reader.encoder.to(reader.device).load_state_dict(encoder_state)
        reader.seed, reader.reads_video = settings.get("seed", 0), settings["reads_video"]
        reader.training_sets = training_sets
        reader._recognizer = Recognizer.from_state(recipe, state, settings, reader.device, training_sets)
        return reader

    def require_training_sets(self) -> Sequence[FeatureSet]:
        """The features that `add` and `remove` train on again."""
        if self.recognizer and not self.training_sets:
            raise InputError(
                "this model lacks its training clips' features, which adding and removing need: it has "
                f"format 1, or was trained on over {MAX_STORED_FRAME_COUNT:,} frames. Train it again"
            )
        return self.training_sets

    def prepare_features(self, features: FeatureSet) -> FeatureSet:
        """`features` as `recognizer` takes them. Raises if they are of another kind than the model's."""
        count = len(features.feature_names)
        expected_count = len(self.training_sets[0].feature_names) if self.training_sets else count
        if features.feature_names[-1] == f"f{count}" and count != expected_count:  # Unnamed columns.
            raise InputError(f"expected {expected_count} features a frame, as in training; received {count}")
        return self._select_model_columns(self._check_features(features))

    def _map_clips[T](
        self,
        function: Callable[[FeatureSet], Iterable[T]],
        clips: Clips,
        progress: Progress | None = None,
        errors: list[InputError] | None = None,
    ) -> list[tuple[str, T]]:
        """The name and result of each clip, in order. `function` gives one result for each segment."""
        inputs = open_inputs(clips, self.extractor, self.reads_video)
        outcomes: dict[int, list[tuple[str, T]] | InputError] = {}
        for indices, features in iter_feature_sets(self.extractor, inputs, progress):
            name, content = inputs[indices[0]]
            if isinstance(features, InputError):
                outcomes[indices[0]] = features
            elif features is content:  # A features file, whose segments have their own names.
                try:
                    results = zip(features.entries, function(self.prepare_features(features)), strict=True)
                    outcomes[indices[0]] = [(entry.name, result) for entry, result in results]
                except InputError as error:
                    outcomes[indices[0]] = attribute_error(error, name)
            else:
                for index, result in zip(
                    indices, function(self._select_model_columns(features)), strict=True
                ):
                    outcomes[index] = [(inputs[index].name, result)]
        return collect_results(outcomes, errors)

    def _select_model_columns(self, features: FeatureSet) -> FeatureSet:
        if encoder := self.active_encoder:
            features = append_encoder_features(features, encoder)
        return features.select_columns(self.feature_names)

    def _check_features(self, features: FeatureSet) -> FeatureSet:
        """Drop an encoder's columns, and refuse features of another recipe, shape model or tracker.

        An untrained reader adopts the tracker of the release that measured them. A trained one keeps its
        own: the released trackers agree closely enough to read each other's features.
        """
        settings = {name: value for name, value in features.settings.items() if name != "encoder"}
        if settings and self.reads_video:
            self.recipe.check_extraction(features)
            if not match_tracker(self.extractor, settings, adopt=not self.words):
                raise InputError(
                    "the features were extracted with another shape model or tracker than this model's; "
                    "name the same --shape-model, or extract them again"
                )
        if settings == features.settings:
            return features
        features = features.select_columns(_drop_encoder_names(features.feature_names))
        return replace(features, settings=settings)

    def _check_words(self, words: list[str], parameter: str) -> list[str]:
        recognizer = self.recognizer
        with add_error_context(parameter):
            if not words:
                raise InputError("expected at least 1 word")
            recognizer.get_word_ids(words)
        return words

    def _check_search_options(self, words: Labels, threshold: float | None) -> list[str] | None:
        """Raise for an untrained reader or a bad argument, and return `words` as a list."""
        if self.recognizer and threshold is not None and not 0 <= threshold <= 1:
            raise InputError(f"threshold: expected a probability from 0 to 1, received {threshold}")
        return None if words is None else self._check_words(_list_words(words), "words")

    def _open_source(self, data: Clips | DataSource, words: Labels) -> DataSource:
        if isinstance(data, DataSource):
            return data
        if words is not None:
            return open_labelled_clips(data, self.extractor, self.reads_video)
        items = list_clips(data)
        if not all(isinstance(item, str | os.PathLike | Entry | FeatureSet) for item in items):
            raise InputError("words: each clip needs one")
        return DataSource(items)

    def _load_features(
        self, source: DataSource, skip_bad: bool, progress: Progress | None
    ) -> TrainingSummary:
        """The clips of `source` that may be trained on."""
        entries = list(filter(_is_for_training, source.entries))
        held_out = f"{format_count(len(source.entries) - len(entries), 'clip')} marked as test or validation"
        with source.add_error_context():
            if not entries:
                raise InputError(f"there are no clips to train on, and {held_out}")
            require_labels(entries)
            if source.pending_entries and not self.reads_video:
                raise InputError(NO_VIDEO)
            source.saved = source.saved and self._check_features(source.saved)
            source.check_recipe(self.recipe, self.extractor)
        # Held-out rows of a training recording are tracked too, so that their frames can be excluded.
        paths = {entry.path for entry in entries}
        selection = source.select(lambda entry: entry.path in paths)
        features = selection.load_features(
            lambda device: self.extractor, skip_bad, self.device, progress=progress
        )
        features = features.select([i for i, entry in enumerate(features.entries) if _is_for_training(entry)])
        notes = [f"Left out {held_out}"] if len(entries) < len(source.entries) else []
        return TrainingSummary(features, source.notes + notes)

    def _train(
        self, training_sets: Sequence[FeatureSet], column_names: Sequence[str], progress: Progress | None
    ) -> list[str]:
        """Train on the first set and adapt to the others. Returns notes for the summary."""
        features, *adaptation_sets = training_sets
        column_names = _drop_encoder_names(column_names)
        selected, notes = features.select_columns(column_names), []
        if self.encoder:
            encoded = append_encoder_features(features, self.encoder)
            encoded = encoded.select_columns([*column_names, *ENCODER_FEATURE_NAMES])
            if is_encoder_helpful(self.recipe, selected, encoded, self.device):
                selected = encoded
            else:
                notes.append("Left out the encoder: in cross-validation it did not help these words")
        self._recognizer, _ = Recognizer.train(self.recipe, selected, self.device, self.seed, progress)
        retained_sets = [features]
        for clips in adaptation_sets:
            if indices := [index for index, entry in enumerate(clips.entries) if entry.word in self.words]:
                retained_sets.append(clips.select(indices))
                self._recognizer = self._recognizer.adapt(self._select_model_columns(retained_sets[-1]))
        is_small = sum(recording.frame_count for recording in features.recordings) <= MAX_STORED_FRAME_COUNT
        self.training_sets = retained_sets if is_small else ()
        return notes


def _is_for_training(entry: Entry) -> bool:
    return SPLIT_PARTS.get(entry.split or "", "train") == "train"


def _drop_encoder_names(feature_names: Sequence[str]) -> list[str]:
    return [name for name in feature_names if name not in ENCODER_FEATURE_NAMES]


def _list_words(words: str | Iterable[str]) -> list[str]:
    return [normalise_name(str(word)) for word in ([words] if isinstance(words, str) else words)]
