"""The commands that track lips and fit shape models."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lipspline import Extractor, FeatureSet, LipReader
from lipspline.data.exchange import open_features
from lipspline.data.render import render_corpus
from lipspline.data.video import read_clip
from lipspline.vision.contours import compute_contour_error


@pytest.fixture(scope="module")
def features(rendered_corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "features.safetensors"
    Extractor().extract(rendered_corpus).save(path)
    return path


@pytest.fixture
def clip(rendered_corpus):
    return rendered_corpus / "s1/two/take01.mp4"


@pytest.mark.parametrize("name", ["out.csv", "out.npz"])
def test_exported_features_train_and_predict(name, cli, features, clip):
    cli("extract", features, "-o", name)
    assert open_features(name).features.equal(FeatureSet.load(features).features)
    cli("train", name, "-o", "model", "--features", "II")
    assert len(LipReader.load("model").feature_names) == 5
    result = cli("predict", "model", name, clip, "--always", "--json", code=1)
    assert [row["word"] for row in result.json] == [entry.word for entry in open_features(name).entries]
    assert result.error_lines == [
        f"{clip}: this model was trained on features of your own, and reads no video"
    ]
    np.savez(
        "unlabelled.npz",
        features=FeatureSet.load(features).features[:1],
        feature_names=open_features(name).feature_names,
    )
    assert cli("predict", "model", "unlabelled.npz", "--always", "--json").json[0]["word"] == "one"


def test_extract_replaces_only_features(cli, features, rendered_model):
    Path("manifest.csv").write_text("path,word\n")
    shutil.copy(rendered_model, "model")
    for name in ("manifest.csv", "model"):
        content = Path(name).read_bytes()
        assert "--overwrite" in cli("extract", features, "-o", name, code=1).error_lines[0]
        assert Path(name).read_bytes() == content
        cli("extract", features, "-o", name, "--overwrite")
        cli("extract", features, "-o", name, "--landmarks")
        assert len(open_features(name).feature_names) == 56


def test_track_clips_and_stills(cli, rendered_corpus, clip):
    Image.fromarray(read_clip(clip).frames[12].permute(1, 2, 0).numpy()).save("still.png")
    inputs = [clip, rendered_corpus / "s1/one/take01.mp4", "still.png"]
    first, _, still = tracks = cli("track", *inputs, "--overlay", "drawn", "--json").json
    truth = render_corpus(1, 2, 1).contours[1, :, :14]
    assert compute_contour_error(torch.tensor(first["outer"]), truth).mean() < 0.03
    assert compute_contour_error(torch.tensor(still["outer"]), truth[12:13]) < 0.03
    assert np.shape(first["inner"]) == (30, 14, 2) and min(first["confidence"]) > 0.5
    assert [len(read_clip(track["overlay"]).frames) for track in tracks] == [30, 30, 1]
    assert len(list(Path("drawn").iterdir())) == 3
    cli("track", "still.png", "--overlay", "one")
    cli("track", "still.png", "--overlay", "one")
    Image.new("RGB", (8, 8)).save("one/still.overlay.png")
    assert "--overwrite" in cli("track", "still.png", "--overlay", "one", code=1).error_lines[0]
    cli("track", "still.png", "--overlay", "one", "--overwrite")
    assert "1 of 1 frame tracked" in cli("track", "still.png").out


def test_fit_shape_and_use_it(cli, rendered_corpus, features, clip):
    rendered = render_corpus(2, 2, 1, frames=5)
    Path("labelled").mkdir()
    mouth = [0, 1, 2, 3, 5, 6, 7, 8, 9, 11, 12, 13, 14, 16, 17, 19, 21, 23, 25, 26]
    for n, (image, points) in enumerate(
        zip(rendered.video.flatten(0, 1), rendered.contours.flatten(0, 1), strict=True)
    ):
        Image.fromarray(image.permute(1, 2, 0).numpy()).save(f"labelled/{n}.png")
        np.savetxt(f"labelled/{n}.pts", points[mouth] + 1)
    assert cli("fit-shape", "labelled", "-o", "shape", "--json").json["images"] == 20
    for input_path in ("labelled/0.png", "labelled/0.pts"):
        assert "one of the inputs" in cli("fit-shape", "labelled", "-o", input_path, code=1).error_lines[0]
    cli("plot-modes", "--shape-model", "shape", "-o", "modes.png")
    assert Image.open("modes.png").width > 600
    cli("train", rendered_corpus / "s1", "-o", "model", "--shape-model", "shape")
    assert LipReader.load("model").extractor.settings == Extractor(shape_models="shape").settings
    assert cli("predict", "model", clip, "--json").json[0]["word"] == "two"
    assert "another shape model" in cli("evaluate", features, "--shape-model", "shape", code=1).error_lines[0]
    np.savetxt("labelled/3.pts", points[mouth] + 1000)
    (line,) = cli("fit-shape", "labelled", "-o", "shape", code=1).error_lines
    assert line == f"{Path('labelled/3.png')}: its points lie outside the image"
