"""Convert the arrays and settings of an older features file to the current format."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np


def encode_json(value: Any) -> np.ndarray:
    """JSON as uint8. The labels of a large corpus would exceed the size limit of a safetensors header."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)


def migrate_features(
    arrays: dict[str, np.ndarray], settings: Mapping[str, Any], version: int
) -> tuple[dict[str, np.ndarray], Mapping[str, Any]]:
    lengths = arrays["lengths"]
    if version < 2:  # Format 1 pads every clip to the longest, and has the labels among the settings.
        valid_mask = np.arange(arrays["times"].shape[1]) < lengths[:, None]
        labels = [
            [*entry, digest] for entry, digest in zip(settings["entries"], settings["digests"], strict=True)
        ]
        arrays = {name: array if name == "lengths" else array[valid_mask] for name, array in arrays.items()}
        arrays["clips"] = encode_json(labels)
    if version < 3:  # Format 2 holds only labelled frames, so each clip becomes a recording.
        starts = lengths.cumsum() - lengths
        digests = [label[-1] for label in json.loads(arrays["clips"].tobytes())]
        recordings = encode_json(list(zip(starts.tolist(), lengths.tolist(), digests, strict=True)))
        arrays = arrays | {
            "starts": starts,
            "recordings": recordings,
            "deselected": np.zeros((0, 2), np.int64),
        }
        settings = {**settings, "skipped": [[None, message] for message in settings["skipped"]]}
    return arrays, settings
