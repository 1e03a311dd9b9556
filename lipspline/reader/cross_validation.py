"""Cross-validation on the training clips: whether an encoder helps, and which labels are doubtful."""

from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.features import FeatureSet
from lipspline.reader.batching import Examples
from lipspline.recipes import Recipe

_FOLD_COUNT = 5
_MAX_CLIP_COUNT = 4000
_DOUBTFUL_ODDS = 3  # Of another word against the label.
_INVERSE_TEMPERATURES = torch.logspace(-3, 1, 25).tolist()


class HeldOutScores(NamedTuple):
    indices: list[int]  # Of the M segments that were scored.
    words: tuple[str, ...]
    log_probabilities: Tensor  # (M, words), at the temperature that minimises `loss`.
    loss: float  # The cross-entropy of the labels.


@torch.no_grad()
def cross_validate(recipe: Recipe, features: FeatureSet, device: torch.device) -> HeldOutScores | None:
    """Score word clips with classifiers that were fitted without them. None without two repeated words."""
    clip_counts = Counter(entry.word for entry in features.entries if entry.word not in ("", IGNORE_LABEL))
    words = {word for word, count in clip_counts.most_common(_MAX_CLIP_COUNT // _FOLD_COUNT) if count > 1}
    if len(words) < 2:
        return None
    ranks, seen_counts = {}, Counter[str]()
    for index, entry in enumerate(features.entries):
        if entry.word in words and seen_counts[entry.word] < _MAX_CLIP_COUNT // len(words):
            ranks[index] = seen_counts[entry.word]
            seen_counts[entry.word] += 1
    features = features.select(list(ranks))
    folds = torch.tensor(list(ranks.values()), device=device) % _FOLD_COUNT

    classifier = recipe.build(features.feature_names).to(device)
    examples = Examples.of(features, classifier, device)
    train_mask = folds != torch.arange(int(folds.max()) + 1, device=device)[:, None]  # (S, M)
    scores = examples.fit(classifier, train_mask)(examples.summaries)  # (S, M, words)
    scores = scores[folds, torch.arange(len(folds), device=device)].double()
    loss, scale = min((float(F.cross_entropy(x * scores, examples.labels)), x) for x in _INVERSE_TEMPERATURES)
    return HeldOutScores(list(ranks), features.words, (scale * scores).log_softmax(1).cpu(), loss)


def is_encoder_helpful(recipe: Recipe, plain: FeatureSet, encoded: FeatureSet, device: torch.device) -> bool:
    """Whether the columns that `encoded` adds to `plain` lower the held-out loss. True if it is unknown."""
    before, after = (cross_validate(recipe, features, device) for features in (plain, encoded))
    return not (before and after) or after.loss < before.loss


def describe_clips(recipe: Recipe, features: FeatureSet, device: torch.device) -> list[dict[str, Any]]:
    """For each segment: its name and labels, and the held-out `probability` of its word, or None.

    `resembles` is a word that is much more probable than the label, which makes the clip doubtful.
    """
    clips = [
        {"number": number, "clip": e.name, "label": e.word or e.text, "speaker": e.speaker}
        | dict.fromkeys(("probability", "resembles"))
        for number, e in enumerate(features.entries, 1)
    ]
    if result := cross_validate(recipe, features, device):
        for index, probabilities in zip(result.indices, result.log_probabilities.exp(), strict=True):
            probability = float(probabilities[result.words.index(features.entries[index].word)])
            clips[index]["probability"] = probability
            if probabilities.max() > _DOUBTFUL_ODDS * probability:
                clips[index]["resembles"] = result.words[probabilities.argmax()]
    return clips
