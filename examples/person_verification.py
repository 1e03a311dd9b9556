"""Verify who is speaking from their lips, and compare that with one still frame's pixels.

    python examples/person_verification.py CORPUS

CORPUS is a directory of speaker/word/clip mouth crops, such as AVLetters, or its features file. Each speaker
enrols with their first take of each word. Every other clip then claims to be each speaker in turn.

The still frame is the control: if it does about as well, the corpus measures appearance and the recording
conditions, and not how a person speaks.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline import Extractor, FeatureSet
from lipspline.data.video import read_chunks

STILL_FRAME_SIZE = (24, 32)


def compute_clip_means(features: FeatureSet) -> Tensor:
    """Return the weighted mean `(N, F)` of each clip's features."""
    weights = features.weights[..., None]
    return (features.features * weights).sum(1) / weights.sum(1)


def read_still_frames(features: FeatureSet) -> Tensor:
    """Return the grey pixels `(N, D)` of each clip's first frame."""
    frames = (next(read_chunks(entry.path, entry.start, entry.end)).frames[:1] for entry in features.entries)
    return torch.stack([F.adaptive_avg_pool2d(f.float().mean(1), STILL_FRAME_SIZE).flatten() for f in frames])


def score_claims(embeddings: Tensor, speaker_ids: Tensor, is_enrolled: Tensor) -> Tensor:
    """Return the cosine `(M, speakers)` between each test clip and each speaker's mean enrolment clip."""
    deviation, mean = torch.std_mean(embeddings[is_enrolled], 0)
    embeddings = F.normalize((embeddings - mean) / deviation.clamp_min(1e-6))
    templates = F.one_hot(speaker_ids[is_enrolled]).T.float() @ embeddings[is_enrolled]
    return embeddings[~is_enrolled] @ F.normalize(templates).T


def compute_equal_error_rate(scores: Tensor, is_genuine: Tensor) -> float:
    """Return the error rate at the threshold where false acceptances and false rejections are closest."""
    is_genuine = is_genuine.flatten()[scores.flatten().argsort()]
    false_rejections = is_genuine.cumsum(0) / is_genuine.sum()
    false_acceptances = 1 - (~is_genuine).cumsum(0) / (~is_genuine).sum()
    index = (false_rejections - false_acceptances).abs().argmin()
    return float(false_rejections[index] + false_acceptances[index]) / 2


def measure_error_rates(features: FeatureSet) -> dict[str, float]:
    first_takes: dict[tuple[str, str], int] = {}
    for index, entry in enumerate(features.entries):
        first_takes.setdefault((entry.speaker, entry.word), index)
    is_enrolled = torch.isin(torch.arange(len(features)), torch.tensor(list(first_takes.values())))
    is_genuine = F.one_hot(features.speaker_ids).bool()[~is_enrolled]
    embeddings = {
        "Lip features": compute_clip_means(features),
        "One still frame": read_still_frames(features),
    }
    return {
        name: compute_equal_error_rate(score_claims(values, features.speaker_ids, is_enrolled), is_genuine)
        for name, values in embeddings.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("corpus", type=Path)
    corpus = parser.parse_args().corpus
    features = FeatureSet.load(corpus) if corpus.is_file() else Extractor().extract(corpus)
    for name, error_rate in measure_error_rates(features).items():
        print(f"{name}: equal error rate {error_rate:.1%}")


if __name__ == "__main__":
    main()
