"""A frame's measurements depend on the past and a quarter of a second, however the frames are grouped."""

import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as transforms

from lipspline import Extractor, InputError, LipFeatures
from lipspline.data.media.frames import Box
from lipspline.data.render import render_corpus
from lipspline.data.video import Clip, read_clip, read_frames
from lipspline.pipeline import sources
from lipspline.pipeline.driver import Measured
from lipspline.pipeline.frames import FrameBatch, Roi
from lipspline.vision.contours import compute_contour_error
from lipspline.vision.timeline import FILTER_STATE_SIZE, Timeline, Window

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture(scope="module")
def speech():
    """Two words in a row, which drift across the frame."""
    frames = render_corpus(speakers=1, words=2, takes=1).video.flatten(0, 1)[:48]
    return torch.stack([frame.roll(n // 2 - 12, -1) for n, frame in enumerate(frames)])


@pytest.fixture(scope="module")
def faces(real_data):
    return [
        read_clip(real_data / f"grid-sentences/{name}.mpg").frames[20:50] for name in ("lbax4n", "lwbsza")
    ]


def measure_live(extractor, frames, size):
    stream = extractor.live()
    return Measured.join([*(stream.push(piece) for piece in frames.split(size)), stream.finish()])


def assert_same(actual, expected):
    tolerance = 0.05 if torch.cuda.is_available() else 2e-3  # CUDA runs in float16
    assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize(("recipe", "size"), [("default", 1), ("default", 7), ("wang2008", 11)])
def test_pieces_give_what_the_whole_does(speech, recipe, size):
    extractor = Extractor(recipe, framing="crop")
    assert_same(measure_live(extractor, speech, size), extractor.measure([speech])[0])


def test_simplex_search_in_pieces_differs_only_by_rounding_noise(speech):
    extractor = Extractor("luettin1996", framing="crop")
    change = measure_live(extractor, speech[:24], 12).contours - extractor.measure([speech[:24]])[0].contours
    assert change.abs().mean() < 0.02


def test_a_long_recording_is_measured_as_if_whole(speech, monkeypatch):
    extractor, long = Extractor(framing="crop"), torch.cat([speech, speech.flip(0)] * 2)
    (whole,) = extractor.measure([long])
    monkeypatch.setattr(sources, "CHUNK_FRAMES", 45)
    pieces = list(extractor.pieces([long]))
    assert len(pieces) > 1
    assert_same(Measured.join([piece.lips for piece in pieces]), whole)


@pytest.mark.parametrize("fps", [10, 25, 60])
@pytest.mark.parametrize("recipe", ["default", "wang2008"])
def test_nothing_depends_on_more_than_a_quarter_of_a_second_ahead(speech, recipe, fps):
    times, other = torch.arange(len(speech)) / fps, torch.cat([speech[:30], speech[:18].flip(-1) // 2])
    one, two = Extractor(recipe, framing="crop").measure([Clip(speech, times), Clip(other, times)])
    is_final = times <= times[30] - 0.25
    assert_same([field[is_final] for field in one], [field[is_final] for field in two])


def test_the_module_looks_no_further_ahead(speech):
    whole, start = (LipFeatures()(video[None]).features[:, :14] for video in (speech, speech[:20]))
    assert_close(start, whole, atol=1e-3, rtol=0)


def test_a_frame_comes_back_a_quarter_of_a_second_later(speech):
    stream = Extractor(framing="crop").live()
    frames = speech.permute(0, 2, 3, 1).numpy()
    counts = [len(stream.push(frame, 1e9 + n / 30).times) for n, frame in enumerate(frames[:12])]
    assert counts == [0] * 9 + [2, 0, 0]  # the networks run at every third frame
    with pytest.raises(InputError, match="later than"):
        stream.push(frames[0], 5.0)
    with pytest.raises(InputError, match="height and width"):
        stream.push(frames[0, 1:], 2e9)
    assert len(stream.finish().times) == 10


def test_pushed_buffer_may_be_overwritten(speech):
    extractor, buffer = Extractor(framing="crop"), torch.empty_like(speech[0])
    stream = extractor.live()
    pieces = [stream.push(buffer.copy_(frame)) for frame in speech[:14]]
    assert_same(Measured.join([*pieces, stream.finish()]), extractor.measure([speech[:14]])[0])


def test_a_settling_exposure_is_no_movement_and_black_has_no_weight(speech):
    gains = torch.linspace(0.3, 1, 12)[:, None, None, None]
    rest, extractor = speech[:1].expand(12, -1, -1, -1), Extractor(framing="crop")
    word, steady, settling, fading = extractor.measure(
        [speech, rest, (gains * rest).round().byte(), ((gains - 0.3) * rest).round().byte()]
    )
    drift = (settling.features - steady.features) / word.features.std(0)
    assert drift[2:].square().mean().sqrt() < 0.15
    assert settling.confidence.min() > 0.5
    assert fading.weights[:2].tolist() == [0, 0] and fading.confidence[6:].min() > 0.5


def test_a_running_mean_is_its_formula_in_one_piece_or_two():
    times, values, weights = (
        (0.01 + 0.06 * torch.rand(1, 40)).cumsum(1),
        torch.randn(1, 40, 3),
        torch.rand(1, 40),
    )
    lags, window = times[0] - times.T, Window(0.4, 0.08)
    taps = (1 - torch.where(lags < 0, lags / 0.4, lags / 0.08).square()).relu() * weights
    expected = taps @ values / taps.sum(1, keepdim=True)
    whole = Timeline(times, torch.arange(40))
    assert_close(whole.mean(values, weights, window), expected, atol=1e-4, rtol=0)
    left_context = torch.cat(
        [whole.get_filter_state()[:, :25], torch.full((1, 15, FILTER_STATE_SIZE), torch.nan)], 1
    )
    rest = Timeline(times, torch.arange(25, 40), left_context).mean(values[:, 25:], weights[:, 25:], window)
    assert_close(rest, expected[:, 25:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("width", [20, 45, 80, 150])
@pytest.mark.parametrize("centre", [250 + 240j, 3 + 250j, 500 + 495j])
def test_roi_origin_and_scale_locate_its_pixels(width, centre):
    """On a ramp, each pixel's value is its coordinate."""
    rows, columns = np.mgrid[:500, :508]
    frames = FrameBatch(np.stack([columns // 2, rows // 2, rows // 2]).astype(np.uint8)[None])
    roi = Roi.around_mouth(centre, width, frames.size)
    (crop,) = torch.from_numpy(frames.read(slice(None), roi)).float()
    assert 28 <= width / roi.scale <= 60
    assert_close(2 * crop[0, 9] + 0.5, roi.origin.real + roi.scale * torch.arange(128), atol=1.6, rtol=0)
    assert_close(2 * crop[1, :, 9] + 0.5, roi.origin.imag + roi.scale * torch.arange(96), atol=1.6, rtol=0)


HLG = {"color_trc": 18, "color_primaries": 9, "colorspace": 9}


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"matrix": (0, 1, -1, 0)},
        {"matrix": (-1, 0, 0, -1), "pix_fmt": "yuv422p"},
        {"pix_fmt": "yuvj420p", "codec": "mjpeg"},
        {"pix_fmt": "rgb24", "codec": "png"},
        {"pix_fmt": "yuv420p10le", "tags": HLG, "matrix": (0, -1, 1, 0)},
    ],
    ids=["plain", "portrait", "upside-down", "full-range", "rgb", "hdr"],
)
def test_region_equals_the_slice_of_the_converted_frame(form, encode, tmp_path):
    smooth = torch.nn.functional.interpolate(torch.rand(1, 3, 5, 6), (240, 320), mode="bilinear")
    path = encode(tmp_path / "a.mov", (40 + 170 * smooth).byte().permute(0, 2, 3, 1).numpy(), **form)
    (((_, picture),),) = read_frames(path)
    box = Box(34, 60, 96, 128)
    whole = picture()[box.index].astype(float)
    assert abs(picture.read_region(box, (96, 128)) - whole).mean() < 1
    assert abs(picture.read_region(box, (48, 64)) - whole.reshape(48, 2, 64, 2, 3).mean((1, 3))).mean() < 2


def test_a_shaking_face_is_followed_alike_in_any_pieces(faces):
    extractor, frames = Extractor(), faces[0]
    shifts = [round(30 * math.sin(2 * math.pi * 2 * n / 25)) for n in range(30)]
    shaken = torch.stack([frame.roll(shift, -1) for frame, shift in zip(frames, shifts, strict=True)])
    shaken[[0, -1]] = 0
    plain, lips = extractor.measure([frames, shaken])
    assert (lips.weights > 0).tolist() == [False] + [True] * 28 + [False]
    expected = plain.contours + torch.tensor(shifts)[:, None, None] * torch.tensor([1, 0])
    assert compute_contour_error(lips.contours[1:-1, :14], expected[1:-1, :14]).max() < 0.02
    assert_same(measure_live(extractor, shaken, 1), lips)


@pytest.mark.parametrize("speaker", [0, 1])
def test_of_two_faces_the_speaker_is_followed_unless_a_position_is_named(faces, speaker):
    silent = faces[1 - speaker][:1] + 2 * torch.randn(30, 3, 288, 360)
    pair = [faces[speaker], silent.clamp(0, 255).byte()]
    scene = torch.cat(pair[::-1] if speaker else pair, -1)

    def get_sides(result):
        return set((result.contours[result.weights > 0, 0, 0] // 360).tolist())

    (lips,) = Extractor().measure([scene])
    assert get_sides(lips) == {speaker} and lips.weights.all()
    assert_same(measure_live(Extractor(), scene, 4), lips)
    assert [get_sides(Extractor(face=face).measure([scene])[0]) for face in ("left", "right")] == [{0}, {1}]


def test_full_size_video_is_tracked_where_the_small_one_is(faces, encode, tmp_path):
    large = transforms.resize(faces[0][:8], [1080, 1350]).permute(0, 2, 3, 1).numpy()
    path = encode(tmp_path / "large.mp4", large, options={"preset": "ultrafast", "crf": "18"})
    small, lips = Extractor().measure([faces[0][:8], path])
    assert (
        compute_contour_error((lips.contours[:, :14] + 0.5) / 3.75 - 0.5, small.contours[:, :14]).max()
        < 0.012
    )
