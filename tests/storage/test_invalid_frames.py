"""Failures of an external tracker that are not marked as NaN."""

import numpy as np
import pytest

from lipspline.data.exchange import open_features
from lipspline.data.features import FeatureSet

RING = np.linspace(0, 2 * np.pi, 20, endpoint=False)
PHASE = np.linspace(0, np.pi, 30)
NOISE = np.random.default_rng(0).normal(size=(30, 20, 2))
MOUTH = np.stack([np.tile(np.cos(RING), (30, 1)), np.outer(0.3 + 0.3 * np.sin(PHASE), np.sin(RING))], -1)
MOUTH += 0.01 * NOISE


def find_missing_frames(clip, **options):
    weights = FeatureSet.from_sequences([clip], ["w"], **options).weights[0]
    return np.flatnonzero(weights == 0).tolist()


@pytest.mark.parametrize(
    "clip", [MOUTH, 40 * MOUTH + 300, np.ptp(MOUTH, axis=1)], ids=["unit", "pixels", "sizes"]
)
@pytest.mark.parametrize("frames", [[0], [7, 29], list(range(5, 25))])
@pytest.mark.parametrize("fill_value", [0, -1])
def test_filled_frames_are_missing(clip, frames, fill_value):
    clip = clip.copy()
    clip[frames] = fill_value
    assert find_missing_frames(clip) == frames
    assert find_missing_frames(clip, settings={"recipe": "default"}) == []


def test_outlier_frames_and_points_are_missing(tmp_path):
    clips = np.stack([MOUTH, MOUTH, 10 * MOUTH + 300])
    clips[0, 4] *= 100
    clips[1, 10:15] *= 1e4
    clips[2, 9, 3] = 0
    np.savez(tmp_path / "features.npz", features=clips, words=["a", "b", "c"])
    weights = open_features(tmp_path / "features.npz").weights
    assert [np.flatnonzero(row == 0).tolist() for row in weights] == [[4], [10, 11, 12, 13, 14], [9]]


@pytest.mark.parametrize(
    "clip",
    [
        MOUTH,
        NOISE,
        MOUTH - MOUTH[0],
        NOISE - NOISE[0],
        np.diff(MOUTH.repeat(2, 0), axis=0),
        np.outer(np.sin(2 * PHASE).clip(0), [1, 3]),
        np.eye(9)[np.arange(30) // 4, 1:],
        np.pad(np.outer(np.sin(PHASE[3::6]), [1, 3]), ((50, 50), (0, 0))) + 1e-3 * NOISE.reshape(-1, 2)[:105],
    ],
    ids=["clean", "noise", "relative", "relative noise", "deltas", "closing", "one-hot", "brief word"],
)
def test_ordinary_features_keep_every_frame(clip):
    assert find_missing_frames(clip) == []


def test_a_run_of_frames_with_missed_points_is_missing():
    rng = np.random.default_rng(0)
    points = 200 + 40 * rng.random((20, 2)) + rng.normal(size=(30, 20, 2))
    points[5:15, :3] = 0
    points[:, 10] = 0  # never tracked, which costs no frame
    weights = FeatureSet.from_sequences([points], ["a"]).weights[0]
    assert (weights == 0).nonzero()[:, 0].tolist() == list(range(5, 15))
