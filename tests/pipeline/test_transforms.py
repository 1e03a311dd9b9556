"""The geometry of crops, against paths and pictures that are known exactly."""

import numpy as np
import pytest
import torch
from scipy.ndimage import map_coordinates

from lipspline.pipeline.cropping.transforms import (
    MouthPath,
    SimilarityTransform,
    fit_transforms,
    smooth_path,
    warp_frames,
)
from lipspline.pipeline.frames import FrameBatch

TIMES = np.arange(100) / 25
STILL = np.full(100, 200 + 100j)


def fit_path(centre=STILL, width=45.0, face=45.0, changes=(), visible=slice(None, None, 2)):
    changes = TIMES[list(changes)]
    scene = np.searchsorted(changes, TIMES, "right")
    mouths = MouthPath(TIMES, centre, width * np.ones(100, complex), scene, face * np.ones(100))
    return fit_transforms(mouths.select(visible), changes, TIMES, 45)


def test_smoothing_removes_noise_and_does_not_lag():
    line, noise = 3 + 50 * TIMES, np.random.default_rng(0).normal(size=100)
    assert abs(smooth_path(TIMES, line, TIMES, 0.07) - line).max() < 0.2
    assert np.diff(smooth_path(TIMES, line + noise, TIMES, 0.07), 2).std() < 0.1 * np.diff(noise, 2).std()


@pytest.mark.parametrize("face", [45.0, np.nan])
def test_the_scale_is_constant_as_the_lips_spread(face):
    step = fit_path(width=45 + 12 * np.sin(2 * np.pi * TIMES / 2), face=face).step
    assert abs(step) == pytest.approx(1, abs=0.01) and np.ptp(abs(step)) < 1e-6


def test_a_zoom_and_a_tilt_are_followed():
    width = 45 * np.exp((0.15 + 0.1j) * TIMES)
    assert abs(fit_path(width=width, face=abs(width)).step * 45 / width - 1).max() < 0.02


def test_lost_frames_are_bridged_and_an_outlier_is_ignored():
    path = STILL + 10 * TIMES
    slipped = np.where(np.arange(100) == 70, path + 200, path)
    transforms = fit_path(slipped, face=np.nan, visible=np.r_[5:30, 50:100])
    assert abs(transforms.centre - path)[5:].max() < 0.1 and abs(transforms.centre[0] - path[5]) < 0.1


def test_nothing_is_blended_across_a_cut():
    after = np.arange(100) >= 41
    size = np.where(after, 90.0, 45.0)
    transforms = fit_path(STILL + 15 * after, size, size, changes=[41], visible=np.r_[0:41, 46:100])
    assert np.allclose(transforms.centre, STILL + 15 * after) and np.allclose(transforms.step, size / 45)


def test_a_fast_pan_is_no_cut():
    path = STILL + 400 * np.maximum(TIMES - 3, 0)
    transforms = fit_path(path, face=np.nan, changes=range(76, 100), visible=slice(None))
    assert abs(transforms.centre - path)[85:].max() < 2  # of 16 pixels a frame


@pytest.mark.parametrize("step", [0.6, np.exp(0.4j), 3.3 * np.exp(-0.2j)])
def test_crops_show_what_their_maps_say(step):
    y, x = np.mgrid[:400, :500]
    picture = np.stack([128 + 100 * np.sin(x / 23), 128 + 100 * np.cos(y / 19), (x + y) / 4]).round()
    centres = np.array([250.3 + 200.6j, 253 + 197j, 20 + 390j, -300 - 300j])  # the last two leave the frame
    transforms = SimilarityTransform(centres, np.full(4, step, complex))
    crops = warp_frames(FrameBatch(np.stack([picture.astype(np.uint8)] * 4)), transforms, 96)
    grid = np.stack([*np.mgrid[:96, :96][::-1], np.ones((96, 96))])
    for crop, matrix in zip(crops, transforms.to_matrices(96), strict=True):
        coordinates = np.tensordot(matrix, grid, 1)[::-1]
        expected = np.stack(
            [map_coordinates(plane, coordinates, order=1, mode="nearest") for plane in picture]
        )
        assert (crop - torch.from_numpy(expected)).abs().mean() < (0.6 if abs(step) < 2 else 3)
    assert np.allclose(transforms.map_to_crop(centres[:, None], 96), 47.5 + 47.5j)
