"""Which tracker measured saved features. A model that is trained on them needs that tracker to read video."""

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from lipspline.vision.features import LipFeatures
from lipspline.vision.tracker import NETWORKS, get_weights_path

if TYPE_CHECKING:
    from lipspline.pipeline.extractor import Extractor

_RELEASE_DIRECTORIES = {"0.3.0": ".", "0.2.0": "0.2.0"}  # 0.1.0 had the tracker of 0.2.0.
CUSTOM_TRACKER = "custom"


@cache
def _load_release(release: str) -> dict[str, Tensor]:
    """Return the entries of `LipFeatures.state_dict()` that hold the tracker of `release`."""
    directory = get_weights_path("trace").parent / _RELEASE_DIRECTORIES[release]
    return {
        f"tracker.{network}.{name}": tensor.float()
        for network in NETWORKS
        for name, tensor in load_file(directory / f"{network}.safetensors").items()
    }


def _compute_digest(state: Mapping[str, Tensor]) -> str:
    tensors = [tensor.cpu().flatten().view(torch.uint8) for _, tensor in sorted(state.items())]
    return hashlib.sha256(torch.cat(tensors).numpy().data).hexdigest()[:16]


def describe_module(module: LipFeatures) -> dict[str, Any]:
    """Return the recipe, a digest of all weights, and the first release that shipped the tracker."""
    state = {name: tensor.cpu() for name, tensor in module.state_dict().items()}
    releases = (
        release
        for release in _RELEASE_DIRECTORIES
        if all(torch.equal(state[name], tensor) for name, tensor in _load_release(release).items())
    )
    return {
        "recipe": module.recipe,
        "weights": _compute_digest(state),
        "tracker": next(releases, CUSTOM_TRACKER),
    }


def migrate_settings(settings: Mapping[str, Any], module: LipFeatures) -> dict[str, Any]:
    """Add "tracker" to the settings of formats 1 and 2, given a `module` with their shape models."""
    if "tracker" in settings:
        return dict(settings)
    state = module.state_dict()
    releases = {_compute_digest(state | _load_release(release)): release for release in _RELEASE_DIRECTORIES}
    return {**settings, "tracker": releases.get(settings.get("weights", ""), CUSTOM_TRACKER)}


def match_tracker(extractor: "Extractor", settings: Mapping[str, Any], adopt: bool = True) -> bool:
    """Return whether `extractor` measures as `settings` say, once it has their released tracker.

    With `adopt`, it then loads that tracker. A custom tracker is never replaced, and matches only itself.
    """
    module, actual = extractor.module, extractor.settings
    if actual["recipe"] != settings.get("recipe") or actual["weights"] == settings.get("weights"):
        return actual["recipe"] == settings.get("recipe")
    release = migrate_settings(settings, module)["tracker"]
    if actual["tracker"] == CUSTOM_TRACKER or release not in _RELEASE_DIRECTORIES:
        return False
    state = module.state_dict() | _load_release(release)
    is_match = _compute_digest(state) == settings["weights"]
    if is_match and adopt:
        module.load_state_dict(state)
    return is_match
