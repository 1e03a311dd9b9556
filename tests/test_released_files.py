"""Files saved by each release open, whole, and give what they gave then. Never rewrite `tests/released/`."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lipspline
from lipspline import FeatureSet, LipReader, VisualFrontend
from lipspline.data.storage import files

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(path.parent for path in RELEASED.glob("*/model.safetensors"))


@pytest.mark.parametrize("directory", RELEASES, ids=lambda directory: directory.name)
def test_released_model_gives_its_recorded_scores_and_word(directory):
    expected = json.loads((directory / "expected.json").read_text())
    reader, features = (
        LipReader.load(directory / "model.safetensors"),
        FeatureSet.load(directory / "features.safetensors"),
    )
    assert [[entry.speaker, entry.word] for entry in features.entries] == expected["labels"]
    assert features.contours.shape == (*features.features.shape[:2], 28, 2)
    torch.testing.assert_close(reader.scores(features), torch.tensor(expected["scores"]), atol=0.01, rtol=0)
    assert reader.predict(directory / "two.mp4")[0].word == "two"


@pytest.mark.parametrize("directory", RELEASES, ids=lambda directory: directory.name)
def test_released_files_round_trip_through_the_current_format(directory, tmp_path):
    reader, features = (
        LipReader.load(directory / "model.safetensors"),
        FeatureSet.load(directory / "features.safetensors"),
    )
    reader.save(tmp_path / "model")
    features.save(tmp_path / "features")
    again = FeatureSet.load(tmp_path / "features")
    assert (again.entries, again.digests, again.settings) == (
        features.entries,
        features.digests,
        features.settings,
    )
    torch.testing.assert_close(again.contours, features.contours, atol=0, rtol=0)
    assert [(p.word, p.probability) for p in LipReader.load(tmp_path / "model").predict(again)] == [
        (p.word, pytest.approx(p.probability, abs=1e-4)) for p in reader.predict(features)
    ]
    assert not [name for name in files.load_tensors(tmp_path / "model", "model")[0] if "/" not in name]


@pytest.mark.parametrize("release", ["0.3.0", "0.4.0"])
def test_model_keeps_its_training_data_from_format_2(release):
    directory = RELEASED / release
    reader, features = (
        LipReader.load(directory / "model.safetensors"),
        FeatureSet.load(directory / "features.safetensors"),
    )
    assert reader.training_sets[0].digests == features.digests
    assert reader.transcribe(directory / "two.mp4")[0].text == "two"
    assert reader.add(features).predict(directory / "two.mp4")[0].word == "two"


def test_modules_load_released_state_dicts():
    saved = load_file(RELEASED / "0.2.0-states.safetensors")
    for name in {key.split("/")[0] for key in saved} - {"input", "scores"}:
        module = getattr(lipspline, name)()
        module.load_state_dict(
            {key.split("/")[1]: x for key, x in saved.items() if key.startswith(f"{name}/")}
        )
        if name.endswith("Classifier"):
            torch.testing.assert_close(module(saved["input"]), saved[f"scores/{name}"], atol=1e-3, rtol=1e-4)
    for recipe, shapes in json.loads((RELEASED / "0.2.0-frontends.json").read_text()).items():
        VisualFrontend(8, recipe).load_state_dict(
            {name: torch.zeros(shape) for name, shape in shapes.items()}
        )
