"""The real corpora in `LIPSPLINE_DATA` with their features, protocols and targets; and synthetic features."""

import functools
import hashlib
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import lipspline
from lipspline import Extractor, FeatureSet
from lipspline.conventions import WANG_FEATURES
from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.corpus import list_corpus

FRAMES = 30  # of a clip of the paper's size
CACHE = Path(__file__).parents[1] / "build" / "benchmarks"
_PACKAGE = Path(lipspline.__file__).parent
_EXTRACTION_CODE = [  # read now, as the package is imported: an edit during a run is not in its results
    file.read_bytes()
    for pattern in ("data/**/*.py", "vision/**/*.py", "kernels/*.py", "pipeline/*.py")
    for file in sorted(_PACKAGE.glob(pattern))
]


class Case(NamedTuple):
    """`evaluate(load_corpus_features(case.corpus), **case.protocol)` measures it. Accuracies are in %."""

    corpus: str
    label: str
    protocol: dict[str, Any]  # arguments of `evaluate` and `make_splits`
    target: float  # of the default recipe
    reference_peer: float  # the best peer's accuracy when the target was set


CASES = (
    Case("names", "5 clips a word", {"train_per_word": 5}, 94, 85.4),
    Case("names", "10 clips a word", {"train_per_word": 10}, 97.5, 93.8),
    Case("grid-digits", "5 clips a word", {"train_per_word": 5}, 88, 73.5),
    Case("grid-digits", "10 clips a word", {"train_per_word": 10}, 94, 84.7),
    Case("grid-faces", "5 clips a word", {"train_per_word": 5}, 91, 81.9),
    Case("grid-faces", "10 clips a word", {"train_per_word": 10}, 95, 89.9),
    Case("avletters", "leave one take out", {"protocol": "leave-one-take-out"}, 72, 61.3),
    Case(
        "avletters",
        "leave one speaker out",
        {"protocol": "speaker-independent", "train_fraction": 1},
        50,
        33.3,
    ),
    Case("news", "5 clips a word", {"train_per_word": 5}, 62, 42.1),
    Case("news", "10 clips a word", {"train_per_word": 10}, 72, 49.9),
)
CORPORA = tuple(dict.fromkeys(case.corpus for case in CASES))


def get_corpus_directory(name: str) -> Path:
    if "LIPSPLINE_DATA" not in os.environ:
        sys.exit(f"set LIPSPLINE_DATA to the directory that holds the corpus {name}")
    return Path(os.environ["LIPSPLINE_DATA"]) / name


class Listing(NamedTuple):
    """Enough of a corpus to draw splits from."""

    entries: list[Entry]
    digests: list[str]


@functools.cache
def list_corpus_clips(name: str) -> Listing:
    manifest = get_corpus_directory(name) / "words.csv"
    entries = list_corpus(manifest if manifest.exists() else get_corpus_directory(name))
    return Listing(entries, [compute_clip_digest(entry) for entry in entries])


def fingerprint(*inputs: object) -> str:
    """A short hash of plain values, and of the contents of those `inputs` that are paths."""
    values = [item.read_bytes() if isinstance(item, Path) else item for item in inputs]
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]


@functools.cache
def load_corpus_features(name: str, recipe: str = "default") -> FeatureSet:
    """The features of every clip, extracted again only when the clip, the weights or the code change.

    A clip with no detected mouth is listed in `skipped`, but remains as one frame of weight 0. The splits
    then equal the peers', and the clip counts as an error.
    """
    extractor, (entries, digests) = Extractor(recipe), list_corpus_clips(name)
    CACHE.mkdir(parents=True, exist_ok=True)
    cache = CACHE / f"{name}-{recipe}-{extractor.device.type}-{fingerprint(_EXTRACTION_CODE)}"
    features = extractor.extract(entries, skip_bad=True, cache=cache)
    if not features.skipped:
        return features
    print(f"{name}, {recipe}: {len(features.skipped)} errors, such as {features.skipped[0]}", file=sys.stderr)
    segments = {entry: features.get_segment(index) for index, entry in enumerate(features.entries)}
    empty_segment = [0 * field[:1] for field in features.get_segment(0)]
    values, times, weights = zip(*(segments.get(entry, empty_segment) for entry in entries), strict=True)
    details = {name: getattr(features, name) for name in ("feature_names", "settings", "skipped")}
    return FeatureSet.from_sequences(
        values, None, None, times, weights, entries=entries, digests=digests, **details
    )


def parse_take_numbers(features: FeatureSet) -> torch.Tensor:
    """`(N,)` the NN of each clip `takeNN`."""
    return torch.tensor([int(entry.path.stem.removeprefix("take")) for entry in features.entries])


def read_recording_rows() -> dict[int, list[Entry]]:
    """The labelled spans of each take of `names-recordings`, in order."""
    rows: dict[int, list[Entry]] = {}
    for row in sorted(
        list_corpus(get_corpus_directory("names-recordings") / "words.csv"), key=lambda row: row.start
    ):
        rows.setdefault(int(row.path.stem.removeprefix("take")), []).append(row)
    return dict(sorted(rows.items()))


def make_synthetic_features(
    speakers: int, words: int, takes: int, names: Sequence[str] = WANG_FEATURES
) -> FeatureSet:
    """Each word is a smooth curve with an offset for each speaker, at a varying speed between two pauses."""
    torch.manual_seed(0)
    size = (4, len(names))
    shapes = torch.randn(words, 1, *size) + 0.7 * torch.randn(speakers, words, 1, *size)
    shapes = (shapes + 0.7 * torch.randn(speakers, words, takes, *size)).flatten(0, 2)
    lead_in, lead_out = 0.05 + 0.2 * torch.rand(2, len(shapes), 1)
    time = ((torch.linspace(0, 1, FRAMES) - lead_in) / (1 - lead_in - lead_out)).clamp(0, 1)
    curves = (math.pi * time[..., None] * torch.arange(1, 5)).sin() @ shapes
    return FeatureSet.from_sequences(
        list(curves + 0.2 * torch.randn_like(curves)),
        words=[str(clip // takes % words) for clip in range(len(curves))],
        speakers=[str(clip // takes // words) for clip in range(len(curves))],
        feature_names=names,
    )
