"""The papers' normalisations over a whole word, which per-frame features cannot apply."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lipspline.conventions import WANG_FEATURES

_SIZE_NAMES = WANG_FEATURES[:2]
_CENTRED_PREFIXES = ("single.", "double.")  # Luettin's two models


def are_recipe_features(names: Sequence[str]) -> bool:
    """Whether `names` identify features without extraction settings as an export of a recipe's."""
    is_luettin = all(name.startswith(_CENTRED_PREFIXES) for name in names)
    return is_luettin or tuple(names[: len(WANG_FEATURES)]) == WANG_FEATURES


def normalise_word(features: Tensor, weights: Tensor, names: Sequence[str]) -> Tensor:
    """Normalise a recipe's `features` `(N, T, F)` for the word models. Idempotent.

    Wang's width and height are divided by those of the first frame with half the clip's maximum weight.
    Luettin's features lose the clip's mean, which mostly identifies the speaker.
    """
    if names and all(name.startswith(_CENTRED_PREFIXES) for name in names):
        fractions = weights[..., None] / weights.sum(1)[:, None, None].clamp_min(1e-6)
        return (features - (features * fractions).sum(1, keepdim=True)).where(fractions > 0, 0)
    count = max([index + 1 for index, name in enumerate(names) if name in _SIZE_NAMES], default=0)
    if not count:
        return features
    sizes = features[..., :count]
    valid_mask = weights >= weights.amax(1, keepdim=True) / 2
    first = sizes.where((valid_mask & (valid_mask.cumsum(1) == 1))[..., None], 0).sum(1, keepdim=True)
    positive = (sizes.amin(1, keepdim=True) >= 0) & (first > 0)  # an export may have been standardised
    relative = sizes / first.where(positive, 1)
    columns = [(relative if names[i] in _SIZE_NAMES else sizes)[..., i, None] for i in range(count)]
    return torch.cat([*columns, features[..., count:]], -1)
