"""The decision on a span or a clip: which word it is, and the probability that it is any word at all."""

import json
import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.errors import InputError
from lipspline.search.frames import Frames, Lattice, Spans, fit_window_curves
from lipspline.search.spans import SpanScorer
from lipspline.search.states import FrameScorer
from lipspline.search.viterbi import SpanScoreFunction
from lipspline.words.classifier import LOG_ZERO, Summaries, WordClassifier
from lipspline.words.default.warped import WarpedSplineClassifier
from lipspline.words.default.warps import Curves

# Written by scripts/fit_decision.py. A model keeps a copy, so later releases do not change its answers.
WEIGHTS_PATH = Path(__file__).with_name("weights.json")
MAX_REJECTED_FRACTION = 0.015  # of good clips, by the score threshold of the papers' classifiers
_MIN_HELD_OUT_COUNT = 8
_TAIL_DEVIATIONS = 2.5
_MAX_RIVAL_COUNT = 32
_MIN_OUTPUT = 0.05

Task = Literal["clip", "spotting", "sentence"]  # They differ in the prior odds of a word.


def load_weights() -> dict[str, float]:
    return json.loads(WEIGHTS_PATH.read_text())


class Calibration(NamedTuple):
    weights: dict[str, float]
    gain: float = 1.0  # The inverse temperature of the classifier's scores.
    threshold: float = 0.0  # The default minimum probability of a clip's word.
    floor: float = LOG_ZERO  # The minimum score of a clip's word, for the papers' classifiers.
    clips_per_word: float = 5.0
    has_background: bool = False  # Whether the span scorer has seen spans that are no word.

    @property
    def spotting_threshold(self) -> float:
        """The default minimum probability of a spotted word. Cut clips train less confident models."""
        return self.weights["spotting_threshold" if self.has_background else "clip_model_spotting_threshold"]


class Decision(NamedTuple):
    word_ids: Tensor  # (N,)
    log_posteriors: Tensor  # (N, C), given that the span is one of the words.
    evidence: dict[str, Tensor]  # Each `(N,)`, for or against `word_ids`.
    ignored_fraction: Tensor  # (N,) by which the span scorer's output for `_ignore` exceeds the word's.


class Detector(NamedTuple):
    """What the default word model needs to search recordings and to reject other speech."""

    lattice: Lattice
    span_scorer: SpanScorer
    frame_scorer: FrameScorer | None  # Only for running speech.
    fillers: Tensor  # (E, F) unit vectors: single coefficients of any speech, in the classifier's space.


@dataclass(frozen=True, eq=False)
class WordModel:
    classifier: WordClassifier
    calibration: Calibration
    detector: Detector | None = None  # The papers' classifiers have none.

    @property
    def word_count(self) -> int:
        return self.classifier.has_word.numel()

    @property
    def lattice(self) -> Lattice:
        return self._require_detector()[1].lattice

    @property
    def frame_scorer(self) -> FrameScorer | None:
        return self.detector and self.detector.frame_scorer

    @property
    def score_spans(self) -> SpanScoreFunction:
        """The scorer of the lattice: by frames for running speech, and by spans for isolated words."""
        detector = self._require_detector()[1]
        return partial((detector.frame_scorer or detector.span_scorer).score_spans, lattice=detector.lattice)

    def decide_clips(self, clips: Summaries, allowed_mask: Tensor | None = None) -> Decision:
        """Decide whole `clips`, among the words of `allowed_mask` `(C,)`."""
        scores = self.classifier(clips)
        logits = self.calibration.gain * scores
        logits = logits if allowed_mask is None else logits.where(allowed_mask, LOG_ZERO)
        word_ids = logits.argmax(1)
        return Decision(
            word_ids, logits.log_softmax(1), *self._compute_evidence(clips.model_input, scores, word_ids)
        )

    def decide_spans(
        self,
        frames: Frames,
        spans: Spans,
        allowed_mask: Tensor | None = None,
        log_prior: Tensor | float = 0.0,
    ) -> Decision:
        """Decide N > 0 `spans`, among the words of `allowed_mask`, `(C,)` or `(N, C)` like `log_prior`."""
        classifier, detector = self._require_detector()
        curves = fit_window_curves(frames, spans.extend(detector.lattice.margin), detector.lattice)
        scores = classifier.score_curves(curves)
        logits, weights = self.calibration.gain * scores, self.calibration.weights
        if detector.frame_scorer:
            frame_scores = self.score_spans(frames, spans)
            logits = weights["classifier_scale"] * logits + weights["frame_scale"] * frame_scores
        logits = logits + log_prior
        word_ids = (logits if allowed_mask is None else logits.where(allowed_mask, -torch.inf)).argmax(1)
        evidence, ignored_fraction = self._compute_evidence(curves, scores, word_ids)
        if detector.frame_scorer:
            evidence["frame_score"] = _select(frame_scores, word_ids) / (spans.stop - spans.start).sqrt()
        return Decision(word_ids, logits.log_softmax(1), evidence, ignored_fraction)

    def compute_presence(self, decision: Decision, task: Task) -> Tensor:
        """The probability `(N,)` that each span shows one of the words, by logistic regression."""
        if self.detector is None:
            return torch.ones_like(decision.evidence["score"])
        weights = self.calibration.weights
        terms = torch.stack([weights[name] * value for name, value in decision.evidence.items()])
        return (weights[f"{task}_bias"] + terms.sum(0)).sigmoid() * (1 - decision.ignored_fraction)

    def compute_probabilities(self, decision: Decision, task: Task) -> Tensor:
        """`(N, C)`. What a row lacks of 1 is the probability of none of the words."""
        return self.compute_presence(decision, task)[:, None] * decision.log_posteriors.exp()

    def _compute_evidence(
        self, curves: Curves, scores: Tensor, word_ids: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        if self.detector is None:
            return {"score": _select(scores, word_ids)}, torch.zeros_like(scores[:, 0])
        classifier, detector = self._require_detector()
        scorer, calibration = detector.span_scorer, self.calibration
        outputs = scorer.regress(scorer.embedding.embed(curves))
        output = _select(outputs, word_ids)
        # Every match weakens in other light, and so does that of a filler model, which fits any speech.
        filler_cosines = (classifier.compute_aligned_directions(curves, word_ids) @ detector.fillers.T).amax(
            2
        )
        filler_match = filler_cosines.relu().square().sum(1).clamp_min(1e-12).sqrt()
        match = _select(scores, word_ids) / classifier.options["sharpness"]
        terms = {
            "match": match,
            "filler_match": filler_match,
            "regression": output,
            "bias": torch.ones_like(match),
        }
        # The weight of each term depends linearly on what the model was trained on.
        factors = {
            "": 1.0,
            "background_": float(calibration.has_background),
            "inverse_word_count_": 1 / self.word_count,
            "inverse_clip_count_": 1 / calibration.clips_per_word,
        }
        evidence = {
            prefix + name: factor * term for prefix, factor in factors.items() for name, term in terms.items()
        }
        del evidence["bias"]  # Each task has its own.
        ignored = outputs[:, -1].relu()
        return evidence, (ignored - output.relu()).relu() / (ignored + _MIN_OUTPUT)

    def _require_detector(self) -> tuple[WarpedSplineClassifier, Detector]:
        if self.detector is None or not isinstance(self.classifier, WarpedSplineClassifier):
            raise InputError(
                "only the default word model can search a recording; train with --classifier warped"
            )
        return self.classifier, self.detector


def _select(values: Tensor, word_ids: Tensor) -> Tensor:
    return values.gather(1, word_ids[:, None])[:, 0]


def make_fillers(classifier: WarpedSplineClassifier, curves: Curves, max_count: int = 100) -> Tensor:
    """The coefficients of up to `max_count` of `curves` and of as many word means, as unit vectors."""
    step = math.ceil(len(curves.log_duration) / max_count)
    examples = classifier.compute_unwarped_directions(Curves(*(field[::step] for field in curves)))
    return F.normalize(torch.cat([examples, classifier.word_means[0, :max_count]]).flatten(0, 1), dim=1)


def fit_gain(scores: Tensor, labels: Tensor) -> float:
    """The gain under which held-out `scores` `(M, C)` best predict `labels` `(M,)`, with a log-normal prior.

    As in Platt scaling, one more error than was seen is spread over the clips: a few clips that are all
    classified correctly are no reason to be certain.
    """
    log_gains = torch.linspace(-6, 2, 161, device=scores.device)
    rivals = scores.scatter(1, labels[:, None], LOG_ZERO).amax(1)
    target_scores = torch.lerp(_select(scores, labels), rivals, 1 / (len(scores) + 2))
    top_scores = scores.topk(min(scores.shape[1], _MAX_RIVAL_COUNT)).values
    gains = log_gains.exp()[:, None]
    losses = ((gains[..., None] * top_scores).logsumexp(2) - gains * target_scores).sum(1)
    return float(log_gains[(losses + log_gains.square() / 2).argmin()].exp())


def fit_floor(scores: Tensor) -> float:
    """A value that at most `MAX_REJECTED_FRACTION` of good clips fall below, from held-out `scores` `(M,)`.

    A new clip lies below the r-th lowest of M with probability r / (M + 1), whatever the distribution. Where
    the clips are too few for that, a Gaussian tail is assumed.
    """
    if len(scores) < _MIN_HELD_OUT_COUNT:
        return LOG_ZERO
    if rank := int(MAX_REJECTED_FRACTION * (len(scores) + 1)):
        return float(scores.kthvalue(rank).values)
    tail = scores.mean() - _TAIL_DEVIATIONS * scores.std() * math.sqrt(1 + 1 / len(scores))
    return float(scores.min().minimum(tail))
