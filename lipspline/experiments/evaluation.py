"""Word accuracy of one method over the splits of a protocol."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lipspline.conventions import IGNORE_LABEL, format_count
from lipspline.encoder import LipEncoder
from lipspline.errors import InputError
from lipspline.experiments.detection import evaluate_model
from lipspline.experiments.report import write_report
from lipspline.experiments.scoring import compute_calibration_error, score_over_clips, score_over_speakers
from lipspline.experiments.sentences import evaluate_sentences
from lipspline.experiments.splits import NEW_SPEAKER_PROTOCOLS, has_given_split, make_splits
from lipspline.experiments.study import RecipeSpec, Study, describe_features
from lipspline.experiments.trial import UNTESTED, Trial
from lipspline.reader.data_source import Data, DataSource


class Refusals(NamedTuple):
    """The answers of `predict`, with rejections counted."""

    refused: float  # the fraction of the tests with no word
    right: float  # the fraction with the correct word
    tests: int


class Evaluation:
    """The result of `evaluate`. Its attributes are the keys of `to_json`; accuracies are from 0 to 1."""

    def __init__(self, study: Study, trial: Trial, predicted: Tensor, is_adapted: bool = True) -> None:
        """`predicted` `(S, N)` is the label of each clip in each split, or `UNTESTED`."""
        self._study, self._trial, self._is_adapted = study, trial, is_adapted
        features = trial.features
        self.settings = {"recipe": trial.recipe.to_json(), **trial.splits.settings}
        self.features, self.skipped = features.feature_names, study.skipped
        self.clips = tuple(study.relativize(entry).name for entry in features.entries)
        self.duplicates = study.list_duplicates(features)
        self.unadapted: Evaluation | None = None

        is_correct, is_tested = predicted == features.labels, predicted != UNTESTED
        split_accuracies = is_correct.sum(1).double() / is_tested.sum(1)
        self.split_accuracies = tuple(split_accuracies.tolist())
        self.spread = float(split_accuracies.std()) if len(predicted) > 1 else 0.0
        speaker_scores = {
            speaker: score_over_clips(is_correct[:, mask], is_tested[:, mask])
            for index, speaker in enumerate(features.speakers)
            if is_tested[:, mask := features.speaker_ids == index].any()
        }
        self.per_speaker = {speaker: score.accuracy for speaker, score in speaker_scores.items()}
        self.per_speaker_interval = {speaker: score[1:] for speaker, score in speaker_scores.items()}
        score = score_over_clips(is_correct, is_tested)
        self.accuracy, self.clip_interval, self.speaker_interval = score.accuracy, score[1:], None
        self.interval = self.clip_interval
        if len(speaker_scores) > 1:
            self.speaker_interval = score_over_speakers(is_correct, is_tested, features.speaker_ids)[1:]
            if trial.splits.protocol in NEW_SPEAKER_PROTOCOLS:
                self.interval = self.speaker_interval

        is_word = torch.tensor([word != IGNORE_LABEL for word in features.words])
        self.words = tuple(word for word in features.words if word != IGNORE_LABEL)
        counts = torch.zeros(len(features), len(is_word), dtype=torch.int64)  # of each clip as each word
        counts.scatter_add_(1, predicted.T.long().clamp_min(0), is_tested.T.long())
        confusion = counts.new_zeros(len(is_word), len(is_word)).index_add_(0, features.labels, counts)
        self.confusion = confusion[is_word][:, is_word]
        word_accuracies = (self.confusion.diagonal() / self.confusion.sum(1).double()).tolist()
        self.per_word = {word: a for word, a in zip(self.words, word_accuracies, strict=True) if a >= 0}
        errors = counts.scatter_(1, features.labels[:, None], 0)[:, is_word]
        self.misread_rate = errors.sum(1).double() / is_tested.sum(0).clamp_min(1)
        self.mistaken_for = errors.argmax(1)

    @cached_property
    def _answers(self) -> tuple[Tensor, ...]:
        """For each sampled test of `predict`: whether it is answered, is correct, and its probability."""
        answers = self._trial.sample_answers(self._study.device, self._is_adapted)
        entries = self._trial.features.entries
        rows = [(p.word is not None, p.word == entries[index].word, p.probability) for index, p in answers]
        return tuple(map(torch.tensor, zip(*rows, strict=True)))

    @property
    def refusals(self) -> Refusals:
        """Measured on first use, as is `calibration_error`."""
        is_answered, is_correct, _ = self._answers
        return Refusals(
            float((~is_answered).double().mean()), float(is_correct.double().mean()), len(is_correct)
        )

    @property
    def calibration_error(self) -> float:
        is_answered, is_correct, probability = self._answers
        return round(compute_calibration_error(probability[is_answered], is_correct[is_answered]), 4)

    def to_json(self) -> dict[str, Any]:
        names = ["accuracy", "interval", "clip_interval", "speaker_interval", "spread", "calibration_error"]
        names += ["features", "words", "per_speaker", "per_speaker_interval", "per_word", "split_accuracies"]
        rates, mistakes = self.misread_rate.tolist(), self.mistaken_for.tolist()
        return {
            **{name: getattr(self, name) for name in [*names, "duplicates"]},
            "predict": self.refusals._asdict(),
            "confusion": self.confusion.tolist(),
            "misread": [
                {"clip": self.clips[index], "rate": rates[index], "read_as": self.words[mistakes[index]]}
                for index in self.rank_misread_clips()
            ],
            **self.settings,
            **self._study.get_provenance(),
            **({"unadapted": self.unadapted.to_json()} if self.unadapted else {}),
        }

    @property
    def confusion_rates(self) -> Tensor:
        return self.confusion / self.confusion.sum(1, keepdim=True).clamp_min(1)

    def rank_misread_clips(self) -> list[int]:
        """Return the indices of the clips that were misread at least once, by descending error rate."""
        order = self.misread_rate.argsort(descending=True, stable=True)
        return order[self.misread_rate[order] > 0].tolist()

    def rank_confusions(self, max_count: int) -> list[tuple[str, str, float]]:
        """Return the most frequent errors: the word, the prediction, and the fraction of the word's tests."""
        rates, cells = self.confusion_rates.fill_diagonal_(0).flatten().sort(descending=True, stable=True)
        pairs = zip(rates[rates > 0][:max_count].tolist(), cells.tolist(), strict=False)
        return [
            (self.words[cell // len(self.words)], self.words[cell % len(self.words)], r) for r, cell in pairs
        ]

    def describe_splits(self) -> str:
        splits, phrases = self._trial.splits, [self._trial.splits.protocol]
        if splits.train_per_word:
            phrases.append(f"{format_count(splits.train_per_word, 'training clip')} a word")
        if splits.train_fraction:
            phrases.append(f"{splits.train_fraction:.0%} of each word's clips in training")
        phrases.append(format_count(len(splits), "fold" if splits.seed is None else "random split"))
        if splits.protocol != "given" and has_given_split(self._trial.features.entries):
            phrases.append("not the corpus's own split")
        return ", ".join(phrases)

    def summarise(self) -> list[str]:
        """Return the lines that head the printed result and the report."""
        intervals = {"clips": self.clip_interval, "speakers": self.speaker_interval}
        refused, right, test_count = self.refusals
        recipe = self._trial.recipe
        return [
            f"Accuracy {self.accuracy:.1%} (s.d. between splits {100 * self.spread:.1f} points)",
            *(f"95% interval over {unit}: {b[0]:.1%} to {b[1]:.1%}" for unit, b in intervals.items() if b),
            *([f"Without adaptation {self.unadapted.accuracy:.1%}"] if self.unadapted else []),
            f"predict reads {right:.1%} correctly and rejects {refused:.1%}, with a calibration error of "
            f"{self.calibration_error:.3f} ({format_count(test_count, 'test')})",
            f"Recipe {recipe.name}, {recipe.classifier} classifier; {self.describe_splits()}",
            describe_features(self.features),
        ]


def evaluate(data: Data, *arguments: Any, **options: Any) -> Any:
    """Do what `lipspline evaluate` does, with the same parameters. `data` is a path or a `FeatureSet`.

    Returns:
        The result of `evaluate_model` if there is a `model`; that of `evaluate_sentences` if `sentences`,
        `grammar` or `train_sentences` is set, or the data has sentences; else that of `evaluate_words`.
    """
    source = DataSource(data, job="evaluate")
    if model := options.pop("model", None):
        return evaluate_model(source, model, *arguments, **options)
    grammar = options.pop("grammar", None)
    has_sentences = options.pop("sentences", False) or any(e.text and not e.word for e in source.entries)
    if has_sentences or grammar or options.get("train_sentences"):
        timings = [entry for entry in source.entries if entry.word]
        return evaluate_sentences(data, timings, grammar, *arguments, **options)
    if "threshold" in options:
        raise InputError("applies only to the evaluation of a model", "threshold")
    return evaluate_words(source, *arguments, **options)


def evaluate_words(
    data: Data | DataSource,
    recipe: RecipeSpec | None = None,
    protocol: str | None = None,
    train_per_word: int | None = None,
    train_fraction: float | None = None,
    splits: int | None = None,
    seed: int = 0,
    *,
    classifier: str | None = None,
    features: str | Sequence[str] | None = None,
    encoder: LipEncoder | str | Path | None = None,
    report: str | Path | None = None,
    predictions: str | Path | None = None,
    **options: Any,
) -> Evaluation:
    """Fit a word model in each split of `data`, a path or a `FeatureSet`, and test it on the other clips.

    `options` go to `Study`, or else to the classifier.
    """
    study = Study("evaluate", data, **options)
    study.config["encoder"] = encoder
    study.check_outputs(report=report, predictions=predictions)
    (recipe,) = study.apply_options([study.resolve_recipe(recipe, classifier, features)])
    split_settings = protocol, train_per_word, train_fraction, splits, seed
    with study.source.add_error_context():
        make_splits(study.source, *split_settings)  # Too small a corpus is refused before it is tracked.
        (all_features,) = study.load_features([recipe]).values()
        selected = study.select_features(all_features, recipe)
        trial = Trial(selected, recipe, make_splits(selected, *split_settings))
        predicted = study.run_trials([trial])
    study.config |= {"recipe": recipe, **trial.splits.settings, "seed": seed}

    result = Evaluation(study, trial, predicted[trial.key][0])
    if trial.splits.protocol == "adaptation":
        result.unadapted = Evaluation(study, trial, predicted[trial.key][1], is_adapted=False)
    if study.is_main_process:
        if predictions:
            method = trial.splits.train_per_word, recipe.name + "+encoder" * bool(encoder), recipe.classifier
            study.write_predictions(predictions, {method: trial}, predicted)
        if report:
            write_report(report, result, selected, study.overwrite)
        totals = {"accuracy": result.accuracy, "spread": result.spread}
        study.finish([*({"split_accuracy": accuracy} for accuracy in result.split_accuracies), totals])
    return result
