"""The scripts that rebuild the shipped networks still run, here on rendered mouths."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lipspline.data.render import render_corpus
from lipspline.vision.tracker import LipTracker


@pytest.fixture
def training(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "scripts")
    module = import_module("train_tracker")
    monkeypatch.setattr(module, "POOL_SIZE", 4 * module.POSITIVE_COUNT)
    return module


@pytest.fixture
def faces(training):
    clips = render_corpus(speakers=1, words=1, takes=1)
    names, held_out = ["grid-sentences/rendered"] * 30, torch.zeros(30, dtype=torch.bool)
    return training.Faces(clips.video[0], clips.contours[0], names, held_out)


def test_training_patches_match_their_labels(training, faces):
    trace = LipTracker().trace
    patches, targets = next(training.iter_batches(faces, trace.view, is_search=False))
    _, distance = training.compute_point_loss(trace(patches[: len(targets)]).points, targets)
    assert distance.median() < 0.04


def test_mirrored_patches_match_their_labels(training, faces):
    trace = LipTracker().trace
    patches, targets = training.mirror(*next(training.iter_batches(faces, trace.view, is_search=False)))
    _, distance = training.compute_point_loss(trace(patches[: len(targets)]).points, targets)
    assert distance.median() < 0.04


def test_training_starts_from_the_initial_weights(training, faces, monkeypatch, tmp_path):
    both = training.Faces(
        *(torch.cat([field] * 2) for field in faces[:2]), faces.names * 2, torch.arange(60) < 30
    )
    monkeypatch.setattr(training, "load_faces", lambda *paths: both)
    monkeypatch.setattr(torch, "set_flush_denormal", lambda on: None)
    arguments = ["data", "labelled", "search", "--steps", "2", "--output", str(tmp_path / "weights")]
    monkeypatch.setattr("sys.argv", ["train_tracker.py", *arguments])
    training.main()
    trained, start = (
        load_file(tmp_path / "weights"),
        load_file(training.INITIAL_WEIGHTS_DIRECTORY / "search.safetensors"),
    )
    assert 0 < max((trained[name] - start[name]).abs().max() for name in start) < 0.01
