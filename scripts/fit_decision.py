"""Fit the weights and thresholds of the decision (docs/search.md) to the development tasks of real corpora.

    LIPSPLINE_DATA=... python scripts/fit_decision.py [--samples FILE]

It writes lipspline/search/weights.json, from all corpora, and benchmarks/decision_weights.json, which holds a
fit without each corpus for that corpus's benchmarks. `--samples` caches the evidence, which takes minutes.
"""

import argparse
import json
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))

import decision_tasks as tasks

from lipspline import FeatureSet
from lipspline.data.corpora.entry import Entry
from lipspline.data.transcripts import Word
from lipspline.experiments.detection import match_detections
from lipspline.reader.batching import iter_batches, summarise_batches
from lipspline.reader.recognizer import Recognizer
from lipspline.reader.segments import move_segments
from lipspline.search.decision import WEIGHTS_PATH, Decision, load_weights
from lipspline.search.decoding import SentenceSearch, WordSpotter
from lipspline.search.frames import Spans, resample_clips
from lipspline.words.chunks import index_fields

CORPORA = ("names", "grid", "news")
UNKNOWN_FRACTION = 1 / 3  # of the clips that `predict` is assumed to get
REJECTED_FRACTION = 0.03  # of good clips, by the median model at the default threshold
F1_TOLERANCE = 0.01  # These recordings are full of other words. Most have fewer, so recall comes first.
RIDGE = 3e-5


class Samples(NamedTuple):
    """The N answers of one model in one task."""

    corpus: str
    task: str
    evidence: dict[str, Tensor]
    posterior: Tensor  # (N,) of the chosen word among the words
    is_correct: Tensor
    weight: Tensor  # (N,); it sums to 1 for clips, and is 1 / the reference count for detections.
    is_known: Tensor  # (N,) whether a word of the vocabulary was said.


def get_posterior(decision: Decision) -> Tensor:
    return decision.log_posteriors.amax(1).exp() * (1 - decision.ignored_fraction)


def sample_clips(corpus: str, recognizer: Recognizer, clips: FeatureSet, padding: float = 0.0) -> Samples:
    batches = iter_batches(move_segments(clips, -padding, padding), recognizer.device)
    decision = recognizer.model.decide_clips(summarise_batches(recognizer.classifier, batches))
    word_ids = {word: index for index, word in enumerate(recognizer.words)}
    labels = torch.tensor([word_ids.get(entry.word, -1) for entry in clips.entries])
    is_known = labels >= 0
    weight = torch.where(
        is_known, (1 - UNKNOWN_FRACTION) / is_known.sum(), UNKNOWN_FRACTION / (~is_known).sum()
    )
    return Samples(
        corpus,
        "clip",
        decision.evidence,
        get_posterior(decision),
        decision.word_ids == labels,
        weight,
        is_known,
    )


def sample_words(
    corpus: str, recognizer: Recognizer, test: tasks.Recordings, slots: Sequence[Sequence[str]] | None = None
) -> Samples:
    """The words that are spotted at any probability, or those of the best sentence of `slots`."""
    model, shift, task = (
        recognizer.model,
        recognizer.model.lattice.frame_shift,
        "sentence" if slots else "spotting",
    )
    frames = resample_clips(test.features.get_batch(), shift)
    if slots:
        transcripts = SentenceSearch(model, [[recognizer.get_word_ids(slot) for slot in slots]]).decode(
            frames
        )
    else:
        spotters = [WordSpotter(model, threshold=0) for _ in test.references]
        transcripts = [
            x.push(index_fields(frames, slice(i, i + 1))) + x.finish() for i, x in enumerate(spotters)
        ]
    rows = torch.tensor([(index, *word) for index, words in enumerate(transcripts) for word in words])
    recordings, word_ids, starts, stops = rows[:, :4].long().T
    allowed_mask = F.one_hot(word_ids, model.word_count).bool()
    evidence = model.decide_spans(frames, Spans(recordings, starts, stops), allowed_mask).evidence
    is_correct = []
    for detections, references in zip(transcripts, test.references, strict=True):
        words = [
            Word(recognizer.words[x.word_id], shift * x.start, shift * x.stop, x.probability)
            for x in detections
        ]
        is_correct += match_detections(words, references)
    reference_count = sum(row.word in recognizer.words for rows in test.references for row in rows)
    weight, hits = (
        torch.full((len(rows),), 1 / (len(rows) if slots else reference_count)),
        torch.tensor(is_correct),
    )
    return Samples(corpus, task, evidence, rows[:, 4] / rows[:, 5].clamp_min(1e-30), hits, weight, hits)


def iter_clip_model_samples() -> Iterator[Samples]:
    for clips, task in tasks.iter_clip_tasks("development", 12):
        yield sample_words("names", tasks.train_recognizer(clips), task.test)


def iter_samples() -> Iterator[Samples]:
    yield from iter_clip_model_samples()
    name_tasks = [
        *tasks.iter_name_tasks("development", 8),
        *tasks.iter_name_tasks("development", 6, (1, 2, 1)),
    ]
    name_tasks += tasks.iter_name_tasks("development", 2, (6,), take_count=2)
    news = [tasks.load_recordings("news", indices) for indices in (range(220), range(220, 400))]
    news_words = sorted({rows[0].word for rows in news[0].references})
    news_tasks = [tasks.Task("news", "", news_words[first::2], *news) for first in range(1)]
    for number, task in enumerate(
        [*name_tasks, *tasks.iter_grid_tasks("development", 4, test_count=60), *news_tasks]
    ):
        segments = task.training.label(task.words)
        recognizers = [tasks.train_recognizer(segments)]
        if task.corpus == "names" and number % 3 != 2:
            recognizers.append(tasks.train_recognizer(tasks.cut_clips(segments, recognizers[0].padding)))
        for recognizer in recognizers:
            yield sample_words(task.corpus, recognizer, task.test)
            yield sample_clips(task.corpus, recognizer, task.test.label(), recognizers[0].padding)
            if task.corpus != "grid" and number % 2 == 0:
                yield sample_words(
                    task.corpus, recognizer, tasks.select_clips(task.test, task.words), [task.words]
                )
    training, test = tasks.load_grid("development", 100, 100)
    recognizer = tasks.train_recognizer(training.label())
    for step in (1, 2):  # With the second grammar, half of the words that are said are not allowed.
        yield sample_words(
            "grid",
            recognizer,
            test,
            [[w for w in s if w in recognizer.words][::step] for s in tasks.GRID_SLOTS],
        )
    silence = training.features.cut_segments(
        [(index, 0, 0.44, Entry(Path(), "silence")) for index in range(20)]
    )
    for corpus, name in (("names", "names"), ("grid", "grid-digits")):
        splits = tasks.iter_clip_splits(name, "development", 12, (1, 2, 4, 5, 8), (5, 1, 5, 3, 10, 2))
        for number, (training_clips, clips) in enumerate(splits):
            if number % 4 == 0:
                training_clips, clips = tasks.add_ignored_clips(training_clips, clips, 3 + number)
            clips = FeatureSet.join([clips, silence]) if corpus == "grid" else clips
            yield sample_clips(corpus, tasks.train_recognizer(training_clips), clips)


def compute_probabilities(samples: Samples, weights: dict[str, float]) -> Tensor:
    terms = [weights[name] * values for name, values in samples.evidence.items() if name in weights]
    return (weights[f"{samples.task}_bias"] + sum(terms)).sigmoid() * samples.posterior


def fit_spotting_threshold(all_samples: Sequence[Samples], weights: dict[str, float]) -> float:
    """The lowest threshold whose mean F1 is within `F1_TOLERANCE` of the best."""
    thresholds, scores = torch.arange(1, 20) / 20, []
    for samples in all_samples:
        accepted = (compute_probabilities(samples, weights) >= thresholds[:, None]) * samples.weight
        scores.append(2 * (accepted * samples.is_correct).sum(1) / (accepted.sum(1) + 1))
    mean_scores = torch.stack(scores).mean(0)
    return float(thresholds[mean_scores >= mean_scores.max() - F1_TOLERANCE].min())


def fit_weights(all_samples: Sequence[Samples]) -> dict[str, float]:
    """Maximise the likelihood of the answers' being right, and choose the thresholds."""
    columns = [x.evidence | {f"{x.task}_bias": torch.ones_like(x.weight)} for x in all_samples]
    names = sorted({name for values in columns for name in values})
    rows = [[values.get(name, 0 * values["match"]) for name in names] for values in columns]
    inputs = torch.cat([torch.stack(row, 1) for row in rows]).double()
    # A corpus with many models counts for more, by the square root of their number.
    counts = Counter((x.corpus, x.task) for x in all_samples)
    sample_weights = torch.cat([x.weight / counts[x.corpus, x.task] ** 0.5 for x in all_samples]).double()
    posteriors = torch.cat([x.posterior for x in all_samples])
    targets = torch.cat([x.is_correct for x in all_samples]).double()
    values = torch.zeros(len(names), dtype=torch.float64, requires_grad=True)
    optimizer = torch.optim.LBFGS(
        [values], max_iter=300, tolerance_change=1e-12, line_search_fn="strong_wolfe"
    )

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        probabilities = ((inputs @ values).sigmoid() * posteriors).clamp(1e-6, 1 - 1e-6)
        loss = (
            F.binary_cross_entropy(probabilities, targets, sample_weights, reduction="sum")
            / sample_weights.sum()
        )
        loss = loss + RIDGE * values.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    weights = dict(zip(names, values.tolist(), strict=True))
    spotting = [x for x in all_samples if x.task == "spotting"]
    of_recordings = [x for x in spotting if x.evidence["background_bias"].any()]
    of_clips = [x for x in spotting if not x.evidence["background_bias"].any()]
    weights["spotting_threshold"] = fit_spotting_threshold(of_recordings, weights)
    weights["clip_model_spotting_threshold"] = fit_spotting_threshold(of_clips or spotting, weights)
    known_probabilities = [
        compute_probabilities(x, weights)[x.is_known] for x in all_samples if x.task == "clip"
    ]
    quantiles = torch.stack(
        [probabilities.quantile(REJECTED_FRACTION) for probabilities in known_probabilities]
    )
    weights["clip_threshold"] = float(quantiles.median())
    return load_weights() | {name: round(value, 3) for name, value in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--samples", type=Path, help="read the evidence from this file, or else write it there"
    )
    path = parser.parse_args().samples
    if path and path.exists():
        samples = [Samples(*fields) for fields in torch.load(path)]
    else:
        with torch.no_grad():
            samples = list(iter_samples())
        if path:
            torch.save([tuple(fields) for fields in samples], path)
    held_out = {corpus: fit_weights([x for x in samples if x.corpus != corpus]) for corpus in CORPORA}
    tasks.HELD_OUT_WEIGHTS_PATH.write_text(json.dumps(held_out, indent=1) + "\n")
    WEIGHTS_PATH.write_text(json.dumps(fit_weights(samples), indent=1) + "\n")


if __name__ == "__main__":
    main()
