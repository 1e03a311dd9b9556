from typing import NamedTuple

import pytest
import torch


class Corpus(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    lengths: torch.Tensor


@pytest.fixture
def make_corpus():
    """Ragged clips of words that are sine waves of their own phases. Clip i says word i % words."""

    def make(words=3, takes=8, frames=14, features=2, noise=0.2, dtype=torch.float32):
        labels = torch.arange(words * takes) % words
        lengths = torch.randint(frames * 2 // 3, frames + 1, labels.shape)
        time = torch.arange(frames) / (lengths[:, None] - 1)
        phase = 2 * torch.pi * labels[:, None, None] / words + torch.arange(features)
        curves = (5 * time[..., None] + phase).sin() + noise * torch.randn(len(labels), 1, features)
        curves = curves + noise / 2 * torch.randn_like(curves)
        return Corpus((curves * (time <= 1)[..., None]).to(dtype), labels, lengths)

    return make
