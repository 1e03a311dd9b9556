"""Features that a release saved can be trained on, though another tracker ships today."""

from pathlib import Path

import pytest

from lipspline import Extractor, FeatureSet, InputError, LipReader
from lipspline.data.storage import files
from lipspline.pipeline.extractor import SHAPE_KIND
from lipspline.vision.shapes import ShapeModels

RELEASED = Path(__file__).parents[1] / "released"
SAVED = sorted(RELEASED.glob("*/features.safetensors"))
DEFAULT = RELEASED / "0.1.0" / "features.safetensors"


@pytest.mark.parametrize("file", SAVED, ids=lambda file: file.parent.name)
def test_a_model_keeps_the_tracker_that_measured_its_features(file, tmp_path):
    features = FeatureSet.load(file)
    LipReader(features.settings["recipe"]).fit(file).save(tmp_path / "model")
    reader = LipReader.load(tmp_path / "model")
    assert reader.extractor.settings["weights"] == features.settings["weights"]
    assert reader.extractor.settings["tracker"] == ("0.2.0" if file.parent.name < "0.3" else "0.3.0")
    assert reader.predict(file.with_name("two.mp4"), refuse=False)[0].word == "two"


def test_the_commands_train_on_and_evaluate_earlier_features(cli):
    file = RELEASED / "0.2.0-wang2008" / "features.safetensors"
    assert cli("train", file, "-o", "model", "--json").json["clips"] == 6
    files.save_tensors("shape", SHAPE_KIND, ShapeModels.default().state_dict(), {})
    assert cli("train", file, "-o", "other", "--shape-model", "shape", "--json").json["clips"] == 6
    assert cli("evaluate", file, "--train-per-word", 2, "--splits", 2, "--json").json["accuracy"] > 0.5


def test_a_trained_model_keeps_its_tracker():
    clips = [DEFAULT.with_name("two.mp4"), RELEASED / "0.2.0-wang2008" / "two.mp4"]
    reader = LipReader().fit(clips, ["one", "two"])
    assert len(reader.predict(DEFAULT)) == len(FeatureSet.load(DEFAULT))
    assert reader.extractor.settings == Extractor().settings


def test_an_earlier_model_reads_todays_features():
    reader, clip = LipReader.load(DEFAULT.with_name("model.safetensors")), DEFAULT.with_name("two.mp4")
    assert reader.predict(Extractor().extract(clip))[0].word == "two"


def test_a_users_own_tracker_is_left_as_it_is():
    reader = LipReader()
    reader.extractor.module.tracker.trace.vote.bias.add_(1)
    before = reader.extractor.settings
    with pytest.raises(InputError, match="another shape model or tracker"):
        reader.fit(DEFAULT)
    assert reader.extractor.settings == before


def test_features_of_an_unknown_tracker_change_nothing():
    reader, features = LipReader(), FeatureSet.load(DEFAULT)
    features.settings["weights"] = "0" * 16
    with pytest.raises(InputError, match="another shape model or tracker"):
        reader.fit(features)
    assert reader.extractor.settings == Extractor().settings
