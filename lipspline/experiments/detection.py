"""A trained model's precision, recall and false alarms, on clips or on labelled recordings."""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lipspline.data.corpora.entry import Entry, compute_clip_digest, require_words
from lipspline.data.transcripts import Word
from lipspline.errors import InputError
from lipspline.experiments.report import write_model_report
from lipspline.experiments.scoring import compute_calibration_error
from lipspline.experiments.splits import get_given_masks, has_given_split
from lipspline.experiments.study import Study, describe_features
from lipspline.reader.data_source import Data, DataSource
from lipspline.reader.labels import unify_labels
from lipspline.reader.lip_reader import LipReader

MATCH_TOLERANCE_SECONDS = 0.1
CURVE_THRESHOLDS = tuple(step / 50 for step in range(1, 50))


class DetectionScore(NamedTuple):
    precision: float  # 1 if there is no detection
    recall: float
    f1: float
    false_alarms_per_hour: float


def match_detections(detections: Sequence[Word], references: Sequence[Entry]) -> list[bool]:
    """Return for each detection in one recording whether it is a hit.

    A hit has the word of a reference, and its midpoint is within `MATCH_TOLERANCE_SECONDS` of that
    reference's segment. A reference is matched at most once, to its most probable detection.
    """
    unmatched = list(references)
    is_hit = [False] * len(detections)
    for index, detection in sorted(enumerate(detections), key=lambda pair: -pair[1].probability):
        midpoint = (detection.start + detection.end) / 2
        for reference in unmatched:
            distance = max((reference.start or 0) - midpoint, midpoint - (reference.end or midpoint))
            if reference.word == detection.word and distance <= MATCH_TOLERANCE_SECONDS:
                unmatched.remove(reference)
                is_hit[index] = True
                break
    return is_hit


def score_detections(is_hit: Sequence[bool], reference_count: int, seconds: float) -> DetectionScore:
    """Score the detections in `seconds` of video that has `reference_count` words of the vocabulary."""
    hit_count = sum(is_hit)
    return DetectionScore(
        precision=hit_count / len(is_hit) if is_hit else 1.0,
        recall=hit_count / max(reference_count, 1),
        f1=2 * hit_count / max(len(is_hit) + reference_count, 1),
        false_alarms_per_hour=3600 * (len(is_hit) - hit_count) / seconds,
    )


class ModelEvaluation(NamedTuple):
    """The result of `evaluate_model`."""

    score: DetectionScore
    curve: dict[float, DetectionScore]  # by threshold
    details: dict[str, Any]  # the other JSON keys

    def to_json(self) -> dict[str, Any]:
        curve = [{"threshold": threshold, **score._asdict()} for threshold, score in self.curve.items()]
        return {**self.score._asdict(), "curve": curve, **self.details}

    def summarise(self) -> list[str]:
        """Return the lines that head the printed result and the report."""
        lines = [
            "F1 {f1:.3f}, precision {precision:.3f}, recall {recall:.3f}, "
            "{false_alarms_per_hour:,.1f} false alarms an hour",
            "{hits:,} of {references:,} labelled words found, and {false_alarms:,} false alarms, "
            "in {seconds:,.0f} s of {inputs}; calibration error {calibration_error:.3f}",
        ]
        if self.details["training_clips"]:
            lines.append(
                "{training_clips:,} labelled clips were in the model's training set, which inflates this"
            )
        return [
            *(line.format(**self.to_json()) for line in lines),
            describe_features(self.details["features"]),
        ]


def evaluate_model(
    data: Data | DataSource,
    model: str | Path | LipReader,
    *,
    threshold: float | None = None,
    report: str | Path | None = None,
    **options: Any,
) -> ModelEvaluation:
    """Score a trained model on `data`, or on its test set if it has one.

    The recordings of a manifest with times go through `transcribe` whole; clips go through `predict`.
    `options` go to `Study`.
    """
    study = Study("evaluate", data, **options)
    study.refuse_options("a trained model")
    if study.config["shape_model"] or study.devices * study.num_nodes > 1:
        raise InputError("shape_model, devices and num_nodes do not apply to a trained model")
    study.config |= {"model": model, "threshold": threshold}
    study.check_outputs(report=report)
    video_options = {name: study.config[name] for name in ("framing", "detector", "face")}
    reader = model if isinstance(model, LipReader) else LipReader.load(model, study.device, **video_options)
    source = study.source
    if has_given_split(source.entries):
        test_entries = set(compress(source.entries, get_given_masks(source.entries)["test"]))
        source = source.select(test_entries.__contains__)
    require_words(source.entries)
    has_recordings = source.saved is None and any(entry.end for entry in source.entries)
    references = defaultdict(list)  # A recording is read whole, so all its rows count.
    respelled_entries, _ = unify_labels(study.source.entries, reader.words)
    for entry, respelled in zip(study.source.entries, respelled_entries, strict=True):
        references[Entry(entry.path) if has_recordings else entry].append(respelled)
    if has_recordings:
        source = DataSource(list(dict.fromkeys(Entry(entry.path) for entry in source.entries)))
    (features,) = study.extract(source, [lambda device: reader.extractor])

    def detect(threshold: float | None) -> tuple[Tensor, Tensor]:
        """Return the probability of each detection, and whether it is a hit."""
        if has_recordings:
            pairs = zip(reader.transcribe(features, threshold=threshold), features.entries, strict=True)
            words = [(transcript.words, references[entry]) for transcript, entry in pairs]
            hits = [is_hit for pair in words for is_hit in match_detections(*pair)]
            return torch.tensor([word.probability for each, _ in words for word in each]), torch.tensor(hits)
        labels = (references[entry][0].word for entry in features.entries)
        answers = zip(reader.predict(features, threshold=threshold), labels, strict=True)
        rows = [(answer.probability, answer.word == label) for answer, label in answers if answer.word]
        probabilities, hits = torch.tensor(rows).reshape(-1, 2).T
        return probabilities, hits

    labelled = [row for entry in dict.fromkeys(features.entries) for row in references[entry]]
    reference_count = sum(entry.word in reader.words for entry in labelled)
    if not reference_count:
        raise InputError(f"no clip has a word of the model, such as {reader.words[0]!r}", labelled[0].name)
    seconds = float((features.durations * features.lengths / (features.lengths - 1).clamp_min(1)).sum())
    score = partial(score_detections, reference_count=reference_count, seconds=seconds)
    probabilities, is_hit = detect(CURVE_THRESHOLDS[0])
    curve = {value: score(is_hit[probabilities >= value].tolist()) for value in CURVE_THRESHOLDS}
    probabilities, is_hit = detect(threshold)
    digests = map(compute_clip_digest, labelled) if has_recordings else features.digests
    training_digests = {digest for clips in reader.training_sets for digest in clips.digests}
    details = {
        "inputs": "recordings" if has_recordings else "clips",
        "seconds": seconds,
        "references": reference_count,
        "hits": int(is_hit.sum()),
        "false_alarms": len(is_hit) - int(is_hit.sum()),
        "calibration_error": round(compute_calibration_error(probabilities, is_hit), 4),
        "training_clips": len(training_digests.intersection(digests)),
        "words": reader.words,
        "features": reader.feature_names,
    }
    result = ModelEvaluation(score(is_hit.tolist()), curve, details | study.get_provenance())
    if study.is_main_process:
        if report:
            write_model_report(report, result, study.overwrite)
        study.finish([result.score._asdict()])
    return result
