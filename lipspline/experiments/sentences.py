"""Word error rate on a corpus of sentences."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch

from lipspline.conventions import format_count
from lipspline.data.corpora.entry import Entry
from lipspline.data.corpora.grammar import Pattern, read_grammar
from lipspline.data.features import FeatureSet
from lipspline.data.storage.paths import normalise_name
from lipspline.data.video import TIME_TOLERANCE_SECONDS
from lipspline.encoder import LipEncoder
from lipspline.errors import InputError
from lipspline.experiments.splits import make_splits
from lipspline.experiments.study import RecipeSpec, Study, describe_features
from lipspline.reader.data_source import Data, DataSource
from lipspline.reader.recognizer import Recognizer


class Reading(NamedTuple):
    clip: str
    said: str
    read: str


class SentenceEvaluation(NamedTuple):
    """The result of `evaluate_sentences`."""

    word_error_rate: float
    readings: tuple[Reading, ...]
    untrained: tuple[str, ...]  # words of the grammar that a split's training sentences lack
    details: dict[str, Any]  # the other JSON keys

    def to_json(self) -> dict[str, Any]:
        readings = [reading._asdict() for reading in self.readings]
        return {
            "word_error_rate": self.word_error_rate,
            "untrained": self.untrained,
            "readings": readings,
        } | self.details

    def summarise(self) -> list[str]:
        """Return the lines of the printed result."""
        recipe, protocol, split_count = (self.details[name] for name in ("recipe", "protocol", "splits"))
        lines = [
            f"Word error rate {self.word_error_rate:.1%}, in {format_count(len(self.readings), 'sentence')}",
            f"Recipe {recipe['name']}; {protocol}, {format_count(split_count, 'split')}",
            describe_features(self.details["features"]),
        ]
        if self.untrained:
            lines.append(f"Missing from the training sentences: {', '.join(self.untrained)}")
        return lines


def word_error_rate(readings: Sequence[Reading]) -> float:
    """Compute substitutions, deletions and insertions over the words said, ignoring case."""
    from torchmetrics.functional import text

    hypotheses = [reading.read.casefold() for reading in readings]
    return float(text.word_error_rate(hypotheses, [reading.said.casefold() for reading in readings]))


def evaluate_sentences(
    data: Data,
    timings: Sequence[Entry],
    grammar: str | Path | Sequence[Pattern] | None = None,
    recipe: RecipeSpec | None = None,
    protocol: str | None = None,
    train_sentences: int | None = None,
    train_fraction: float | None = None,
    splits: int | None = None,
    seed: int = 0,
    *,
    classifier: str | None = None,
    features: str | Sequence[str] | None = None,
    encoder: LipEncoder | str | Path | None = None,
    **options: Any,
) -> SentenceEvaluation:
    """Train on some sentences of `data`, and transcribe the others.

    `timings` are the segments of single words; those of the test sentences are not used. Without a `grammar`,
    any word may be spotted anywhere. `options` go to `Study`, or else to the classifier.
    """
    source = DataSource(data, job="evaluate", sentences=True).select(lambda e: bool(e.text and not e.word))
    study = Study("evaluate", source, **options)
    if names := options.keys() & {"report", "predictions", "train_per_word", "devices", "num_nodes"}:
        raise InputError("does not apply to sentences", min(names))
    study.config |= {"sentences": True, "grammar": grammar, "encoder": encoder}
    patterns = read_grammar(grammar) if isinstance(grammar, str | Path) else grammar
    (recipe,) = study.apply_options([study.resolve_recipe(recipe, classifier, features)])
    split_settings = protocol, train_sentences, train_fraction, splits, seed
    readings, untrained = [], set[str]()
    with source.add_error_context():
        if not source.entries:
            raise InputError("it has no sentence with a text")
        make_splits(source, *split_settings, sentences=True)  # before the sentences are tracked
        sentences = study.select_features(study.load_features([recipe])[recipe.vision], recipe)
        drawn = make_splits(sentences, *split_settings, sentences=True)
        for block, row in product(drawn.blocks, range(len(drawn))):
            training_set = _cut_timed_words(sentences.select(block.clips[block.train[row]]), timings)
            recognizer, _ = Recognizer.train(recipe, training_set, study.device, progress=study.progress)
            trained_patterns = patterns and _drop_untrained_words(recognizer, patterns, untrained)
            decoder = recognizer.make_decoder(trained_patterns)
            test_set = sentences.select(block.clips[block.test[row]])
            for entry, words in zip(test_set.entries, decoder.decode(test_set), strict=True):
                reference, hypothesis = normalise_name(entry.text or ""), " ".join(w.word for w in words)
                readings.append(Reading(study.relativize(entry).name, reference, hypothesis))
    settings = {"recipe": recipe.to_json(), **drawn.settings}
    settings["train_sentences"] = settings.pop("train_per_word")
    study.config |= settings | {"seed": seed}
    details = {**settings, "features": sentences.feature_names, **study.get_provenance()}
    result = SentenceEvaluation(word_error_rate(readings), tuple(readings), tuple(sorted(untrained)), details)
    study.finish([{"word_error_rate": result.word_error_rate}])
    return result


def _cut_timed_words(sentences: FeatureSet, timings: Sequence[Entry]) -> FeatureSet:
    """Return the words of `timings` that lie in `sentences`, and then the sentences that have none."""
    words_by_path = defaultdict(list)
    for word in timings:
        words_by_path[word.path].append(word)
    cuts = []
    for index, sentence in enumerate(sentences.entries):
        offset = (sentence.start or 0) + TIME_TOLERANCE_SECONDS
        for word in words_by_path[sentence.path]:
            start = word.start or 0
            if word.end and offset <= (start + word.end) / 2 < (sentence.end or torch.inf):
                cuts.append((index, start - offset, word.end - offset, word))
    untimed = sorted(set(range(len(sentences))) - {index for index, *_ in cuts})
    parts = [sentences.cut_segments(cuts)] if cuts else []
    return FeatureSet.join([*parts, sentences.select(untimed)] if untimed else parts)


def _drop_untrained_words(
    recognizer: Recognizer, grammar: Sequence[Pattern], untrained: set[str]
) -> list[Any]:
    """Remove the words that the model lacks from `grammar`, and add them to `untrained`."""
    missing = {word for pattern in grammar for slot in pattern for word in slot}
    for word in sorted(missing):
        with suppress(InputError):
            recognizer.get_word_ids([word])
            missing.remove(word)
    untrained |= missing
    patterns = [[[word for word in slot if word not in missing] for slot in pattern] for pattern in grammar]
    if not any(map(all, patterns)):
        raise InputError(f"the grammar's words were not trained: {', '.join(sorted(missing)[:10])}")
    return list(filter(all, patterns))
