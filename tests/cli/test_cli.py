"""Each command on the rendered corpus, against the Python API where that gives the same."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import lipspline
from lipspline import Extractor, FeatureSet, LipReader
from lipspline.data.video import read_clip


@pytest.fixture(scope="module")
def features(rendered_corpus, tmp_path_factory):
    path = tmp_path_factory.mktemp("features") / "features.safetensors"
    Extractor().extract(rendered_corpus).save(path)
    return path


@pytest.fixture
def clip(rendered_corpus):
    return rendered_corpus / "s1/two/take01.mp4"


def get_loaded_modules(*arguments):
    script = (
        "import atexit, sys; from lipspline.cli import main;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); main()"
    )
    outcome = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True
    )
    return outcome.stdout, set(outcome.stderr.split())


@pytest.mark.parametrize("arguments", [["--help"], ["--version"], ["evaluate", "--help"]])
def test_help_does_not_import_torch(arguments):
    out, modules = get_loaded_modules(*arguments)
    assert "Usage: lipspline" in out or out == f"lipspline {lipspline.__version__}\n"
    assert not modules & {"torch", "numpy", "av"}


def test_predict_does_not_import_unused_libraries(rendered_model, clip):
    out, modules = get_loaded_modules("predict", rendered_model, clip, "--framing", "crop", "--device", "cpu")
    assert out.split()[1] == "two"
    assert not modules & {"lightning", "matplotlib", "scipy", "kornia", "torchvision", "torch._dynamo"}


def test_closed_stdout_pipe_gives_no_traceback():
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    outcome = subprocess.run(
        [sys.executable, "-m", "lipspline", "--help"], stdout=write_descriptor, stderr=subprocess.PIPE
    )
    os.close(write_descriptor)
    assert outcome.returncode == 1 and not outcome.stderr


def test_interrupts_and_system_errors_set_exit_status(cli, monkeypatch):
    for error, code, lines in [
        (KeyboardInterrupt(), 130, []),
        (OSError(5, "Input/output error", "disk"), 1, ["disk: Input/output error"]),
    ]:
        monkeypatch.setattr(LipReader, "load", Mock(side_effect=error))
        assert cli("predict", "model", "clip", code=code).error_lines == lines
    monkeypatch.setattr(LipReader, "load", Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")))
    assert "out of memory" in cli("predict", "model", "clip", code=1).error_lines[0]


def test_progress_bar_goes_to_stderr_of_a_terminal(cli, rendered_model, clip, monkeypatch):
    monkeypatch.setattr(type(sys.stderr), "isatty", lambda self: True)
    monkeypatch.setenv("TERM", "xterm")
    outcome = cli("predict", rendered_model, clip, "--json")
    assert len(outcome.json) == 1 and "Reading" in "".join(outcome.error_lines)


def test_train_and_predict_a_new_speaker(cli, rendered_corpus):
    trained = cli("train", rendered_corpus / "s1", "-o", "deep/er/model", "--json").json
    assert (trained["clips"], trained["words"], trained["skipped"]) == (12, ["one", "three", "two"], [])
    clips = sorted(rendered_corpus.glob("s2/*/take01.mp4"))
    read = cli("predict", "deep/er/model", *clips, "--always", "--json").json
    assert [(prediction["clip"], prediction["word"]) for prediction in read] == [
        (str(c), c.parent.name) for c in clips
    ]
    assert all(
        1 / 3 < prediction["probability"] <= 1 and len(prediction["runners_up"]) == 2 for prediction in read
    )
    assert not list(Path(".cache/lipspline").iterdir())


def test_predict_rejects_still_mouth_unless_always_is_set(cli, rendered_model, clip):
    np.save("rest.npy", read_clip(clip).frames[:1].expand(20, -1, -1, -1))
    assert "no match: still mouth" in cli("predict", rendered_model, "rest.npy").out
    assert cli("predict", rendered_model, "./rest.npy", "--json").json[0].items() >= {
        ("clip", "./rest.npy"),
        ("word", None),
    }
    assert cli("predict", rendered_model, "rest.npy", "--always", "--json").json[0]["word"]


def test_no_command_overwrites_its_input(cli, rendered_corpus, rendered_model, features):
    shutil.copytree(rendered_corpus / "s1", "s1")
    model, saved = shutil.copy(rendered_model, "model"), shutil.copy(features, "saved")
    Path("link").symlink_to(saved)
    clip = "s1/one/take01.mp4"
    for arguments in [
        ("train", saved, "-o", "link"),
        ("extract", "s1", "-o", clip),
        ("adapt", model, "s1", "-o", "./model"),
        ("evaluate", saved, "--report", saved),
        ("track", clip, shutil.copy(clip, "take01.overlay.mp4"), "--overlay", "."),
    ]:
        assert "one of the inputs" in cli(*arguments, code=1).error_lines[0]
    assert cli("train", "s1", "-o", "model/inside", code=1).error_lines == ["model/inside: Not a directory"]


def test_features_file_sets_the_default_recipe(cli, rendered_corpus, clip):
    cli("extract", rendered_corpus / "s1", "-o", "wang", "--recipe", "wang2008")
    assert cli("evaluate", "wang", "--splits", 2, "--json").json["recipe"]["name"] == "wang2008"
    cli("train", "wang", "-o", "model")
    assert cli("predict", "model", clip, "--json").json[0]["word"] == "two"
    (line,) = cli("train", "wang", "-o", "model", "--recipe", "default", code=1).error_lines
    assert line.startswith("wang: ") and "wang2008" in line


def test_adapt_command_matches_the_method(cli, rendered_corpus, rendered_model, features):
    assert cli("adapt", rendered_model, rendered_corpus / "s3", "-o", "new", "--json").json["clips"] == 12
    clips, reader = FeatureSet.load(features), LipReader.load(rendered_model)
    before, after = reader.scores(clips), reader.adapt(rendered_corpus / "s3").scores(clips)
    assert torch.allclose(LipReader.load("new").scores(clips), after, atol=1e-3) and not before.allclose(
        after
    )


def test_shard_of_only_bad_clips_is_skipped(cli, rendered_corpus):
    shutil.copytree(rendered_corpus / "s1/one", "data/good")
    Path("data/bad").mkdir()
    for take in range(4):
        Path(f"data/bad/{take}.mp4").touch()
    for name, devices in (("one", 1), ("two", 2)):
        flags = "--skip-bad --framing crop --device cpu --json"
        *clips, word = cli("extract", "data", "-o", name, "--devices", devices, *flags.split()).json[
            "skipped"
        ]
        assert len(clips) == 4 and word.startswith("the word 'bad'")
    one, two = FeatureSet.load("one"), FeatureSet.load("two")
    assert one.entries == two.entries
    assert list(map(str, one.skipped)) == list(map(str, two.skipped))
    assert torch.allclose(one.features, two.features, atol=1e-4)
