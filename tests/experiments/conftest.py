import math

import pytest
import torch

from lipspline.conventions import WANG_FEATURES
from lipspline.data.features import FeatureSet


@pytest.fixture(scope="session")
def make_corpus():
    """Features in which each word is a curve, each speaker bends it, and each take adds noise."""

    def make(speakers=3, words=3, takes=4, noise=1.5, names=WANG_FEATURES, **details):
        generator = torch.Generator().manual_seed(0)
        words = [f"w{word}" for word in range(words)] if isinstance(words, int) else words
        shapes = 0.4 * torch.randn(len(words), 3, len(names), generator=generator)
        sequences, labels = [], []
        for speaker in range(speakers):
            accent = 0.4 * torch.randn(shapes.shape, generator=generator)
            for word, shape in zip(words, shapes + accent, strict=True):
                for take in range(takes):
                    phases = math.pi * torch.linspace(0, 1, 9 + take % 4)[:, None] * torch.arange(1, 4)
                    curve = phases.sin() @ shape
                    sequences.append(curve + noise * torch.randn(curve.shape, generator=generator))
                    labels.append((word, f"s{speaker}"))
        return FeatureSet.from_sequences(
            sequences, *zip(*labels, strict=True), feature_names=names, **details
        )

    return make


@pytest.fixture(scope="session")
def corpus(make_corpus):
    return make_corpus()
