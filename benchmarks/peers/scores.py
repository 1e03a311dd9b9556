"""Each peer's accuracy on our splits, cached until the clips, the code or a library changes."""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from corpora import CACHE, fingerprint, list_corpus_clips
from torch import Tensor

from lipspline.data.storage.outputs import atomic_write
from lipspline.experiments.splits import Splits
from peers.features import load_peer_features
from peers.models import MODELS, project_on_principal_components

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_LIBRARIES = [version(name) for name in ("aeon", "hmmlearn", "scikit-learn")]


def _measure_accuracy(
    corpus: str, kind: str, model: str, python: str | None, train: Tensor, test: Tensor
) -> float:
    clips = load_peer_features(corpus, kind, python)
    words = np.array([entry.word for entry in list_corpus_clips(corpus).entries])
    train_clips, test_clips = ([clips[index] for index in indices] for indices in (train, test))
    if kind == "edges":
        train_clips, test_clips = project_on_principal_components(train_clips, test_clips)
    return float(np.mean(MODELS[model](train_clips, words[train], test_clips) == words[test]))


def measure_peer_accuracies(
    corpus: str, kind: str, model: str, splits: Splits, python: str | None
) -> list[float]:
    """From 0 to 1 for each split, of the features `kind` read by `model`. `python` has MediaPipe."""
    key = fingerprint(*_SOURCES, _LIBRARIES, list_corpus_clips(corpus).digests)
    file = CACHE / f"{corpus}-{kind}-{model}-{key}.json"
    cached_accuracies = json.loads(file.read_text()) if file.exists() else {}
    (block,) = splits.blocks
    accuracies = []
    for train, test in zip(block.train, block.test, strict=True):
        train, test = block.clips[train], block.clips[test]
        if (split := fingerprint(train.tolist(), test.tolist())) not in cached_accuracies:
            cached_accuracies[split] = _measure_accuracy(corpus, kind, model, python, train, test)
            with atomic_write(file) as path:
                path.write_text(json.dumps(cached_accuracies))
        accuracies.append(cached_accuracies[split])
    return accuracies
