"""What each part of the default recipe contributes: accuracy with that part alone taken out.

LIPSPLINE_DATA=... python benchmarks/additions.py [--quick]
"""

import sys
from dataclasses import replace

import torch
from corpora import CASES, load_corpus_features, make_synthetic_features

from lipspline import FeatureSet, evaluate
from lipspline.conventions import WANG_FEATURES
from lipspline.recipes import get_recipe

SPLIT_COUNT = 20
OPTIONS = {
    "time warps": {"warp_levels": 1},
    "covariance between features and times": {"shrinkage": 1.0},
    "fading of directions that words share": {"doubt": None},
    "levelling of ranges": {"levelling": False},
    "duration": {"duration": 0.0},
    "a model for each speaker": {"style": 0.0},
    "cutting of long rests": {"margin": None},
}
COLUMNS = {"appearance": (*WANG_FEATURES, "outer.*", "inner.*"), "geometry": ("edge*",)}


def add_rests(features):
    """Up to 20 frames more of each clip's first and last, at random, with a little of their usual flicker."""
    values, lengths, generator = features.features, features.lengths, torch.Generator().manual_seed(0)
    before, after = torch.randint(21, (2, len(features)), generator=generator)
    frames = torch.arange(int((lengths + before + after).max()))
    source = (frames - before[:, None]).clamp_min(0).minimum(lengths[:, None] - 1)
    flicker = 0.4 * (values[:, 1] - values[:, 0]).std(0) * (source != frames - before[:, None])[..., None]
    values = values.take_along_dim(source[..., None], 1)
    values = values + flicker * torch.randn(values.shape, generator=generator)
    arrays = values, frames * features.times[:, 1:2], features.weights.gather(1, source)
    values, times, weights = (
        [clip[:n] for clip, n in zip(array, lengths + before + after, strict=True)] for array in arrays
    )
    labels = {name: getattr(features, name) for name in ("feature_names", "settings", "entries", "digests")}
    return FeatureSet.from_sequences(values, times=times, weights=weights, **labels)


def main(is_quick):
    cases = [
        case for case in CASES if case.protocol.get("train_per_word") != 10 and case.corpus != "grid-faces"
    ]
    variants = {"Default recipe": (get_recipe(), False)}
    variants |= {f"without {name}": (get_recipe(**options), False) for name, options in OPTIONS.items()}
    variants |= {f"without {name}": (replace(get_recipe(), columns=x), False) for name, x in COLUMNS.items()}
    variants["Long rests added"] = get_recipe(), True
    variants["the same, without cutting them"] = get_recipe(margin=None), True
    wang_recipe = replace(get_recipe(classifier="spline"), columns=WANG_FEATURES)
    variants["Wang's features and classifier"] = wang_recipe, False
    if is_quick:
        cases = [cases[0]._replace(corpus="synthetic")]
        variants = {name: variants[name] for name in list(variants)[-2:]}

    print("| Accuracy, % | " + " | ".join(f"`{case.corpus}`, {case.label}" for case in cases) + " |")
    print("|---" * (len(cases) + 1) + "|")
    for name, (recipe, has_rests) in variants.items():
        cells = []
        for case in cases:
            features = make_synthetic_features(1, 3, 6) if is_quick else load_corpus_features(case.corpus)
            features = add_rests(features) if has_rests else features
            result = evaluate(features, recipe, splits=1 if is_quick else SPLIT_COUNT, **case.protocol)
            cells.append(f"{100 * result.accuracy:.1f}")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main("--quick" in sys.argv)
