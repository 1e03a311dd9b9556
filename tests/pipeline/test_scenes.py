"""Scenes that mislead a lip tracker: listeners, cuts, blur, scenery, tight crops and profiles."""

import runpy
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as transforms

from lipspline import Extractor, InputError
from lipspline.data.video import read_clip
from lipspline.pipeline.driver import Measured

scenes = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/scenes.py")))


@pytest.fixture(scope="module")
def extractor():
    return Extractor()


@pytest.fixture(scope="module")
def load_face(real_data, extractor):
    """Returns a sentence's frames, and their contours as tracked undisturbed."""

    @cache
    def load(name):
        frames = read_clip(real_data / f"grid-sentences/{name}.mpg").frames
        return frames, extractor.measure([frames])[0].contours

    return load


def measure_live(extractor, frames, piece_size):
    stream = extractor.live()
    return Measured.join([*map(stream.push, frames.split(piece_size)), stream.finish()])


def test_nodding_listener_is_not_taken_for_the_speaker(extractor, load_face):
    listener = scenes.shake(load_face("swiz3n")[0][:1].expand(75, -1, -1, -1), (0, 14), 1.5).frames
    frames, contours = load_face("bbaf2n")
    (lips,) = extractor.measure([torch.cat([frames, listener], -1)])
    assert scenes.compute_found_fraction(lips, contours) >= 0.9


def test_turns_of_a_conversation_are_followed_in_files_and_live(extractor, load_face):
    first, second = load_face("bbaf2n")[0][15:50], load_face("swiz3n")[0][15:50]
    left = torch.cat([first, first[-1:].expand_as(first)])
    scene = torch.cat([left, torch.cat([second[:1].expand_as(second), second])], -1)
    (lips,) = extractor.measure([scene])
    is_right = lips.contours[:, 0, 0] > 360
    assert lips.weights.all() and (is_right == (torch.arange(70) >= 35)).float().mean() >= 0.9
    assert measure_live(extractor, scene, 9).face.equal(lips.face)


def test_lips_are_found_across_cuts_to_a_wider_shot(extractor, load_face):
    frames, contours = load_face("bbaf2n")
    scene = scenes.cut_between_shots(frames, 0.6, (110, 30), 0.7)
    assert (
        scenes.compute_found_fraction(extractor.measure([scene.frames])[0], scene.map_points(contours))
        >= 0.95
    )


def test_lips_are_found_in_motion_blur_in_files_and_live(extractor, load_face):
    frames, contours = (tensor[20:60] for tensor in load_face("swiz3n"))
    scene = scenes.shake(frames, (0, 30), 3, shutter=0.5)
    (lips,) = extractor.measure([scene.frames])
    assert scenes.compute_found_fraction(lips, scene.map_points(contours)) >= 0.97
    assert_close(measure_live(extractor, scene.frames, 3).contours, lips.contours, atol=0.1, rtol=0)


def test_wide_shot_gives_the_speaker_or_an_error_and_never_scenery(extractor, load_face):
    frames, contours = (tensor[30:40] for tensor in load_face("bbaf2n"))
    scene = scenes.draw_stage(frames)
    (lips,) = extractor.measure([scene.frames])
    assert (lips.contours - scene.map_points(contours)).abs().max() < 5
    empty_stage = scenes.draw_stage(frames, scale=0.02).frames
    with pytest.raises(InputError, match="no mouth"):
        extractor.measure([empty_stage])
    assert not measure_live(extractor, empty_stage, 5).weights.any()


def test_tight_grey_crops_of_varying_size_are_tracked(extractor, load_face, tmp_path):
    frames, contours = (tensor[20:45] for tensor in load_face("bbaf2n"))
    for index, crop in enumerate(scenes.cut_tight_crops(frames, contours, margin=2, jitter=1)):
        Image.fromarray(crop[0].numpy()).save(tmp_path / f"{index}.png")
    (lips,) = extractor.measure([tmp_path])
    openings = [rings[:, 24, 1] - rings[:, 18, 1] for rings in (lips.contours, contours)]
    assert (lips.weights > 0).float().mean() > 0.9 and torch.stack(openings).corrcoef()[0, 1] > 0.7


def test_profile_is_refused_by_name_and_three_quarter_view_is_read(extractor, load_face):
    frames, contours = load_face("bbaf2n")
    oblique, profile = (scenes.turn_head(frames[30], contours[30], degrees)[None] for degrees in (40, 80))
    assert extractor.measure([oblique])[0].confidence.min() > 0.5
    with pytest.raises(InputError, match="turned too far"):
        extractor.measure([profile.expand(5, -1, -1, -1)])


def test_face_is_not_stretched_when_the_aspect_ratio_changes(extractor, load_face, encode, tmp_path):
    frames = load_face("bbaf2n")[0][30:31].expand(6, -1, -1, -1)
    halves = [frames, transforms.crop(frames, 0, 60, 288, 200)]
    paths = [encode(tmp_path / f"{n}.ts", half.permute(0, 2, 3, 1).numpy()) for n, half in enumerate(halves)]
    (tmp_path / "joined.ts").write_bytes(b"".join(path.read_bytes() for path in paths))
    contours = extractor.measure([tmp_path / "joined.ts"])[0].contours
    widths = (contours[:, 7, 0] - contours[:, 0, 0]).tolist()
    assert len(widths) == 12 and widths[-1] == pytest.approx(widths[0], rel=0.08)
