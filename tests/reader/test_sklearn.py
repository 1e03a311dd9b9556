"""`LipClassifier` under scikit-learn's own tools."""

import pickle
import shutil
import subprocess
import sys
from collections import OrderedDict

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, LeaveOneGroupOut, cross_val_score
from sklearn.utils import get_tags

from lipspline import Extractor, InputError, LipReader
from lipspline.data.corpus import list_corpus
from lipspline.data.video import read_clip
from lipspline.pipeline import feature_cache
from lipspline.sklearn import LipClassifier


@pytest.fixture(scope="module")
def clips(rendered_corpus):
    entries = list_corpus(rendered_corpus / "s1")
    return [entry.path for entry in entries], np.array([entry.word for entry in entries])


@pytest.fixture
def tracked_counts(monkeypatch):
    """How many clips each call has tracked, from an empty memory."""
    counts, measure = [], Extractor.measure
    monkeypatch.setattr(feature_cache, "_cache", OrderedDict())
    monkeypatch.setattr(Extractor, "measure", lambda self, x: counts.append(len(x)) or measure(self, x))
    return counts


@pytest.fixture(scope="module")
def waves():
    """Ragged sequences, whose labels sort one way as numbers and another as text."""
    labels, rng = np.tile([10, -3, 2], 6), np.random.default_rng(0)
    times = [np.linspace(0, 1, rng.integers(15, 25))[:, None] for _ in labels]
    phases = [label * time + np.arange(3) for label, time in zip(labels, times, strict=True)]
    return [np.sin(phase) + 0.05 * rng.normal(size=phase.shape) for phase in phases], labels


def test_grid_search_tracks_each_clip_once(clips, tracked_counts):
    grid = {"classifier": ["spline"], "knots": np.array([0, 2])}
    search = GridSearchCV(LipClassifier(), grid, cv=2, error_score="raise").fit(*clips)
    assert search.best_score_ > 0.8
    assert search.best_estimator_.reader_.classifier.options["knots"] == search.best_params_["knots"]
    assert sum(tracked_counts) == len(clips[0])


def test_probabilities_match_the_reader_after_pickling(clips, rendered_corpus):
    others = sorted(rendered_corpus.glob("s2/*/take01.mp4"))
    model = pickle.loads(pickle.dumps(LipClassifier().fit(*clips)))
    predictions = LipReader().fit(*clips).predict(others, refuse=False)
    assert model.predict(others).tolist() == [prediction.word for prediction in predictions]
    for row, prediction in zip(model.predict_proba(others), predictions, strict=True):
        expected = dict([(prediction.word, prediction.probability), *prediction.runners_up])
        row = row * sum(expected.values())  # the reader leaves some probability to none of the words
        assert dict(zip(model.classes_, row, strict=True)) == pytest.approx(expected, abs=1e-3)
    frames = torch.stack([read_clip(path)[0] for path in others])
    assert model.predict(frames).tolist() == model.predict(np.array(others, str)).tolist()


def test_cache_detects_changed_files_and_is_bounded(clips, tracked_counts, tmp_path, monkeypatch):
    (paths, words), file = clips, tmp_path / "clip.mp4"
    model = LipClassifier().fit(paths[1:-1], words[1:-1])
    for index in (0, -1):
        shutil.copy(paths[index], file)
        assert model.predict([file]) == words[index]
    monkeypatch.setattr(feature_cache, "MAX_FRAME_COUNT", 0)
    assert model.predict([file]) == model.predict([file]) == words[-1]
    assert tracked_counts == [len(paths) - 2, 1, 1, 1]


def test_sequences_keep_their_labels_types_and_order(waves):
    assert cross_val_score(LipClassifier(), *waves, cv=2, scoring="neg_log_loss").min() > -0.3
    model = LipClassifier().fit(*waves)
    assert model.classes_.tolist() == [-3, 2, 10]
    assert model.predict(np.stack([waves[0][0]] * 2)).tolist() == [10, 10]


def test_cross_validation_by_speaker_on_saved_features(rendered_corpus):
    features = Extractor().extract(list_corpus(rendered_corpus)[::2])
    samples = [features.select([index]) for index in range(len(features))]
    speakers = features.speaker_ids.numpy()
    options = {"groups": speakers, "cv": LeaveOneGroupOut(), "params": {"speakers": speakers}}
    assert cross_val_score(LipClassifier(), samples, features.labels.numpy(), **options).mean() > 0.7


def test_clone_keeps_the_options_and_drops_the_fit(waves):
    model = LipClassifier(classifier="hmm", states=3).fit(*waves)
    copy = clone(model).set_params(states=2, framing="crop")
    assert (model.get_params()["states"], copy.get_params()["states"], copy.framing) == (3, 2, "crop")
    assert "states=2" in repr(copy)
    with pytest.raises(NotFittedError):
        copy.predict(waves[0])


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda x, y: LipClassifier(knot=1).fit(x, y), "knot: not an option"),
        (lambda x, y: LipClassifier().fit(x, y[1:]), "for each of 18 clips"),
        (lambda x, y: LipClassifier().fit(["a.mp4", *x[1:]], y), "clips and sequences"),
        (lambda x, y: LipClassifier().fit(x[:3], ["a", "A ", "b"]), "differ only"),
        (lambda x, y: LipClassifier().fit(np.zeros((18, 5)), y), r"shape \(frames, features\)"),
        (lambda x, y: LipClassifier().fit(x, y).predict(["a.mp4"]), "reads no video"),
        (lambda x, y: LipClassifier().fit(x, y).predict("a.mp4"), "expected a list"),
    ],
)
def test_invalid_arguments_raise_input_error(waves, invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call(*waves)


def test_package_imports_without_scikit_learn():
    program = "import sys; sys.modules['sklearn'] = None; from lipspline import LipReader; LipReader()"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_ignore_label_is_the_answer_for_no_match(waves):
    sequences, labels = waves
    names = np.array([{10: "fast", -3: "slow", 2: "_ignore"}[label] for label in labels])
    model = LipClassifier().fit(sequences[:12], names[:12])
    assert model.classes_.tolist() == ["_ignore", "fast", "slow"]
    assert model.predict(sequences[12:]).tolist() == names[12:].tolist()
    assert model.predict_proba(sequences[12:]).sum(1) == pytest.approx(1)


def test_fps_sets_the_times_of_arrays_and_feature_count_is_checked(waves):
    model = LipClassifier(fps=60).fit(*waves)
    assert (model.reader_.extractor.fps, model.n_features_in_) == (pytest.approx(60), 3)
    assert get_tags(model).input_tags.three_d_array
    with pytest.raises(InputError, match="expected 3 features a frame"):
        model.predict([np.tile(waves[0][0], 2)])
