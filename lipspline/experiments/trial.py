"""One word model on one set of splits, and the few of its splits that go through `train` and `predict`."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product
from typing import Any

import torch
from torch import Tensor

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import SPLIT_PARTS
from lipspline.data.features import FeatureSet
from lipspline.experiments.splits import Block, Splits
from lipspline.reader.recognizer import Prediction, Recognizer
from lipspline.recipes import Recipe
from lipspline.words.classifier import Summaries, WordClassifier

UNTESTED = -1  # in place of a predicted label
_MAX_SAMPLED_MODELS = 3
_MAX_SAMPLED_TRAINING_CLIPS = 600  # in all sampled models together; the first model may exceed it
_MAX_SAMPLED_TEST_CLIPS = 500  # for each model, except under the protocol "given"


def score_words(model: WordClassifier, clips: Summaries, test: Tensor) -> Tensor:
    return model(clips, test=test)[None]


@dataclass(frozen=True, eq=False)
class Trial:
    """`score` computes V variants of scores `(V, S, M, C)` from each fit to `features`."""

    features: FeatureSet
    recipe: Recipe
    splits: Splits
    score: Callable[[WordClassifier, Summaries, Tensor], Tensor] = score_words
    _answers: dict[bool, list[tuple[int, Prediction]]] = field(default_factory=dict, init=False)

    @cached_property
    def key(self) -> str:
        """Equal for trials of one study that give the same result."""
        settings = [self.recipe.to_json(), self.features.feature_names, self.splits.settings]
        return json.dumps([*settings, self.score.__name__], sort_keys=True)

    def sample_answers(self, device: torch.device, adapt: bool = True) -> list[tuple[int, Prediction]]:
        """Train and predict as `LipReader` does. That is not batched, so only a few splits are used.

        Returns:
            The index of each test clip, with its answer. The result is cached.
        """
        if adapt not in self._answers:
            models = list(product(self.splits.blocks, range(len(self.splits))))
            affordable_count = _MAX_SAMPLED_TRAINING_CLIPS // int(self.splits.blocks[0].train[0].sum())
            model_count = max(1, min(len(models), _MAX_SAMPLED_MODELS, affordable_count))
            indices = torch.linspace(0, len(models) - 1, model_count).round().long().tolist()
            sampled = [models[index] for index in indices]
            answers = (self._train_and_predict(block, row, device, adapt) for block, row in sampled)
            self._answers[adapt] = list(chain.from_iterable(answers))
        return self._answers[adapt]

    def predict_given_split(self, device: torch.device) -> Tensor:
        """Return the labels `(1, 1, N)` that `predict --always` gives. One model needs no batching."""
        predicted = torch.full((1, 1, len(self.features)), UNTESTED, dtype=torch.int32)
        for index, answer in self.sample_answers(device):
            predicted[0, 0, index] = self.features.words.index(answer.word or answer.runners_up[0][0])
        return predicted

    def _train_and_predict(self, block: Block, row: int, device: torch.device, adapt: bool) -> Iterable[Any]:
        features, protocol = self.features, self.splits.protocol
        train, test = block.clips[block.train[row]], block.clips[block.test[row]]
        if protocol != "given":
            test = test[:: 1 + len(test) // _MAX_SAMPLED_TEST_CLIPS]
        is_adaptation = features.speaker_ids[train] == features.speaker_ids[test[0]]
        is_adaptation &= protocol == "adaptation"
        subsets = [SPLIT_PARTS.get(entry.split or "", "train") for entry in features.entries]
        is_ignored = torch.tensor([entry.word == IGNORE_LABEL for entry in features.entries])
        is_ignored &= torch.tensor([subset == "train" for subset in subsets])
        # `select` also excludes the frames of all other segments from the recordings that it keeps.
        training_set = features.select(is_ignored.index_fill(0, train[~is_adaptation], True))
        recognizer, _ = Recognizer.train(self.recipe, training_set, device)
        if adapt and is_adaptation.any():
            recognizer = recognizer.adapt(features.select(train[is_adaptation]))
        return zip(test.tolist(), recognizer.predict(features.select(test)), strict=True)
