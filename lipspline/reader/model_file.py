"""Model files: the names of their tensors, and the migrations from formats 1 and 2."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from lipspline.data.features import FeatureSet
from lipspline.data.storage import files

KIND = "model"

# The prefix of each saved name, and its attribute in `LipFeatures`. The first match counts.
_VISION_PREFIXES = {
    "tracker/search/": "vision/tracker.search.",
    "tracker/trace/": "vision/tracker.trace.",
    "shape/single/points/": "vision/measure.single_contour.points.",
    "shape/single/profiles/": "vision/measure.single_contour.profiles.",
    "shape/double/points/": "vision/measure.double_contour.points.",
    "shape/double/profiles/": "vision/measure.double_contour.profiles.",
    "shape/measured/points/": "vision/measure.seven.region_fit.points.",
    "shape/measured/fit/": "vision/measure.seven.region_fit.",
    "shape/fitted/points/": "vision/measure.region_fit.points.",
    "shape/fitted/fit/": "vision/measure.region_fit.",
    "segmentation/": "vision/measure.fcms.",
}
_FORMAT_1_PREFIXES = {"vision.": "vision/", "words.": "words/"}


class ModelFile(NamedTuple):
    """The content of a model file of any format."""

    settings: dict[str, Any]
    vision_state: dict[str, Tensor]
    encoder_state: dict[str, Tensor]
    recognizer_state: dict[str, Tensor]
    training_sets: Sequence[FeatureSet]  # The training data, then that of each adaptation.

    def save(self, path: str | Path, overwrite: bool = False) -> None:
        tensors = self.recognizer_state | _rename(self.encoder_state, {"": "encoder/"})
        saved_prefixes = {attribute: prefix for prefix, attribute in _VISION_PREFIXES.items()}
        tensors |= _rename(_rename(self.vision_state, {"": "vision/"}), saved_prefixes)
        set_settings = []
        for index, features in enumerate(self.training_sets):
            feature_tensors, feature_settings = features.to_tensors()
            tensors |= _rename(feature_tensors, {"": f"memory/{index}/"})
            set_settings.append(feature_settings)
        files.save_tensors(path, KIND, tensors, self.settings | {"memory": set_settings}, overwrite)

    @classmethod
    def load(cls, path: str | Path) -> Self:
        arrays, settings, version = files.load_arrays(path, KIND)
        tensors = {name: torch.tensor(array) for name, array in arrays.items()}
        tensors = _rename(tensors, _FORMAT_1_PREFIXES if version == 1 else _VISION_PREFIXES)
        training_sets = []
        for index, set_settings in enumerate(settings.get("memory", [])):
            set_tensors = _pop_group(tensors, f"memory/{index}/")
            if version == 2:
                set_tensors, set_settings = _migrate_format_2(set_tensors, set_settings)
            training_sets.append(FeatureSet.from_tensors(set_tensors, set_settings, version))
        return cls(
            settings, _pop_group(tensors, "vision/"), _pop_group(tensors, "encoder/"), tensors, training_sets
        )


def _rename(tensors: Mapping[str, Tensor], prefixes: Mapping[str, str]) -> dict[str, Tensor]:
    renamed = {}
    for name, tensor in tensors.items():
        prefix = next(filter(name.startswith, prefixes), None)
        renamed[name if prefix is None else prefixes[prefix] + name.removeprefix(prefix)] = tensor
    return renamed


def _pop_group(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _migrate_format_2(
    tensors: dict[str, Tensor], settings: Mapping[str, Any]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Convert a model's training data to the layout of a features file of the same format."""
    labels = [
        [f"training file {number}", *fields, None, None, digest]
        for (number, *fields), digest in zip(settings["clips"], settings["digests"], strict=True)
    ]
    tensors = tensors | {"clips": torch.frombuffer(bytearray(json.dumps(labels).encode()), dtype=torch.uint8)}
    return tensors, {
        "feature_names": settings["columns"],
        "extraction": settings["extraction"],
        "skipped": [],
    }
