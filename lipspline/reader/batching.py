"""A feature set as the word models take it: in batches of similar length, to limit padding."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from lipspline.data.features import FeatureSet
from lipspline.words.chunks import concatenate_fields, index_fields
from lipspline.words.classifier import Summaries, WordClassifier
from lipspline.words.normalising import are_recipe_features, normalise_word
from lipspline.words.sequences import FeatureSequence, make_sequences


class FeatureBatch(NamedTuple):
    clips: Tensor  # (n,) indices into the feature set
    sequences: FeatureSequence


def has_recipe_features(features: FeatureSet) -> bool:
    """False for a user's own features, which are not normalised as a word."""
    return bool(features.settings) or are_recipe_features(features.stored_names)


def read_batch(features: FeatureSet, indices: Tensor, device: torch.device) -> FeatureSequence:
    """The segments at `indices` on `device`, zero-padded and not normalised."""
    return FeatureSequence(*(field.to(device) for field in features.get_batch(indices)))


def get_normalised_names(features: FeatureSet) -> tuple[str, ...]:
    """The `names` for `normalise_word`: none for a user's own features."""
    return features.feature_names if has_recipe_features(features) else ()


def normalise_clips(clips: FeatureSequence, names: tuple[str, ...]) -> FeatureSequence:
    return make_sequences(normalise_word(clips.features, clips.weights, names), None, *clips[1:])


def iter_batches(features: FeatureSet, device: torch.device) -> Iterator[FeatureBatch]:
    """Yield every segment once, normalised as a word."""
    names = get_normalised_names(features)
    for indices in features.iter_batch_indices():
        yield FeatureBatch(indices, normalise_clips(read_batch(features, indices, device), names))


def subsample_per_label(labels: Tensor, max_clips_per_label: int) -> Tensor:
    """Ascending indices of at most `max_clips_per_label` evenly spaced clips of each label."""
    sorted_labels, order = labels.sort(stable=True)
    counts = torch.bincount(labels)
    ranks = torch.arange(len(labels), device=labels.device) - (counts.cumsum(0) - counts)[sorted_labels]
    return order[ranks * max_clips_per_label % counts[sorted_labels] < max_clips_per_label].sort().values


def summarise_batches(model: WordClassifier, batches: Iterable[FeatureBatch]) -> Summaries:
    """The summary of each clip for `model`, in the order of the feature set."""
    indices, summaries = zip(*((indices, model.summarise(clips)) for indices, clips in batches), strict=True)
    return index_fields(concatenate_fields(summaries), torch.cat(indices).argsort())


class Examples(NamedTuple):
    """Labelled clips on a device, as one kind of classifier takes them."""

    summaries: Summaries
    labels: Tensor
    speakers: Tensor

    @classmethod
    def of(cls, features: FeatureSet, model: WordClassifier, device: torch.device) -> Self:
        summaries = summarise_batches(model, iter_batches(features, device))
        return cls(summaries, features.labels.to(device), features.speaker_ids.to(device))

    def fit(self, model: WordClassifier, train: Tensor | None = None) -> WordClassifier:
        return model.fit(self.summaries, self.labels, train=train, speakers=self.speakers)

    def subset(self, index: Tensor) -> Self:
        return index_fields(self, index.to(self.labels.device))
