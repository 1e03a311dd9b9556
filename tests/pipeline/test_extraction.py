import shutil
from unittest.mock import Mock

import pytest
import torch
from torchvision.transforms.v2 import functional as transforms

from lipspline import Extractor, InputError
from lipspline.data.corpus import list_corpus
from lipspline.data.render import render_corpus
from lipspline.data.video import read_clip, write_video
from lipspline.errors import BadClipsError
from lipspline.pipeline import detector, sources
from lipspline.pipeline import extractor as extractor_module
from lipspline.vision.contours import compute_contour_error


@pytest.fixture
def extractor(monkeypatch):
    """One that has no face detector, so that nothing is downloaded."""

    def fail_to_load(path):
        raise detector.DetectorUnavailableError("there is no detector")

    monkeypatch.setattr(detector, "_load_detector", fail_to_load)
    return Extractor()


@pytest.fixture(scope="module")
def mouth():
    clips = render_corpus(speakers=1, words=1, takes=1)
    return clips.video[0], clips.contours[0, :, :14]


@pytest.fixture(scope="module")
def face(real_data):
    """Whole frames of a sentence, and their outer contours as tracked undisturbed."""
    frames = read_clip(real_data / "grid-sentences/lbax4n.mpg").frames[20:50]
    return frames, Extractor().measure([frames])[0].contours[:, :14]


def test_large_crops_need_no_detector(extractor, mouth):
    frames, outer = mouth
    (result,) = extractor.measure([transforms.resize(frames, [360, 440])])
    assert compute_contour_error(result.contours[:, :14], (outer + 0.5) * 4 - 0.5).mean() < 0.02


def test_a_long_recording_is_measured_whole_and_in_order(extractor, mouth):
    frames, outer = mouth
    (result,) = extractor.measure([frames.repeat(20, 1, 1, 1)])
    assert len(frames) * 20 > sources.CHUNK_FRAMES
    torch.testing.assert_close(result.times, torch.arange(600) / 25)
    assert compute_contour_error(result.contours[:, :14], outer.repeat(20, 1, 1)).max() < 0.04


def test_frames_without_the_mouth_get_no_weight(extractor, mouth):
    frames = mouth[0].index_fill(0, torch.arange(10, 14), 90)
    assert (extractor.measure([frames])[0].weights > 0).tolist() == [True] * 10 + [False] * 4 + [True] * 16


def test_a_result_does_not_depend_on_the_other_clips(extractor, mouth):
    frames = mouth[0]
    alone, together = (
        extractor.measure([frames[:9]]),
        extractor.measure([frames, frames[:9], frames[..., 5:]]),
    )
    torch.testing.assert_close(alone[0], together[1], atol=2e-3, rtol=0)


@pytest.mark.parametrize("locator_count", [0, 2], ids=["workers measure", "workers locate"])
def test_workers_give_what_one_process_does(extractor, rendered_corpus, tmp_path, monkeypatch, locator_count):
    paths = [*(entry.path for entry in list_corpus(rendered_corpus)[:5]), tmp_path / "missing.mp4"]
    clips = [*paths, read_clip(paths[0])]
    expected = dict(extractor.stream(clips))
    monkeypatch.setattr(extractor_module, "count_locating_workers", lambda *_: locator_count)
    monkeypatch.setattr(
        extractor_module, "count_measuring_workers", lambda _, device: 2 * (device.type == "cpu")
    )
    actual = dict(extractor.stream(clips))
    assert str(actual.pop(5)) == str(expected.pop(5)) == f"{paths[-1]}: no such file"
    torch.testing.assert_close(actual, expected, atol=0.05 if torch.cuda.is_available() else 2e-3, rtol=0)


def test_stages_in_threads_give_what_one_thread_does_and_restore_torchs_count(extractor, mouth):
    long, default_count, results = mouth[0].repeat(10, 1, 1, 1), torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(extractor.measure([long, mouth[0]]))
            assert torch.get_num_threads() == threads
    finally:
        torch.set_num_threads(default_count)
    torch.testing.assert_close(*results, atol=2e-3, rtol=0)


def test_bad_clips_are_listed_together_and_finished_work_is_cached(extractor, rendered_corpus, tmp_path):
    corpus = shutil.copytree(rendered_corpus / "s1", tmp_path / "corpus")
    (corpus / "one/empty.mp4").touch()
    write_video(corpus / "two/wall.mp4", torch.full((9, 3, 90, 110), 120, dtype=torch.uint8), 25)
    with pytest.raises(BadClipsError, match=r"empty.mp4: the file is empty\n.*wall.mp4: no mouth"):
        extractor.extract(corpus, cache=tmp_path / "out")
    extractor.stream = Mock(wraps=extractor.stream)
    features = extractor.extract(corpus, True, tmp_path / "out")
    assert (len(features), len(features.skipped)) == (12, 2)
    assert [entry.path.name for entry in extractor.stream.call_args.args[0]] == ["wall.mp4"]


def test_grey_is_refused_only_where_colour_is_needed(extractor, mouth):
    grey = transforms.rgb_to_grayscale(mouth[0])
    assert extractor.measure([grey])[0].confidence.min() > 0.9
    with pytest.raises(InputError, match="clip 1: the clip is grey"):
        Extractor("wang2008").measure([grey])


def test_every_sentence_is_tracked_steadily(real_data):
    for result in Extractor().measure(sorted((real_data / "grid-sentences").glob("*.mpg"))):
        outer = result.contours[:, :14]
        width = (outer[:, 7] - outer[:, 0]).norm(dim=1).median()
        assert 30 < width < 55
        assert result.confidence.min() > 0.5
        assert outer.mean(1).diff(n=2, dim=0).norm(dim=1).mean() < 0.02 * width


def test_a_face_that_moves_and_is_lost_is_followed(face):
    frames, outer = face
    shifts = torch.arange(30) * 3 - 45
    moved = torch.stack([frame.roll(int(shift), -1) for frame, shift in zip(frames, shifts, strict=True)])
    moved[12:18] = 0
    (result,) = Extractor().measure([moved])
    visible_mask = result.weights > 0
    assert visible_mask.tolist() == [True] * 12 + [False] * 6 + [True] * 12
    expected = outer + shifts[:, None, None] * torch.tensor([1, 0])
    assert compute_contour_error(result.contours[:, :14], expected)[visible_mask].mean() < 0.012


def test_a_tilting_face_is_followed(face):
    frames, outer = face
    angles, centre = torch.linspace(-30, 30, 30), torch.tensor([179.5, 143.5])
    tilted = [
        transforms.rotate(f, float(a), transforms.InterpolationMode.BILINEAR)
        for f, a in zip(frames, angles, strict=True)
    ]
    turn = torch.polar(torch.ones(30), -angles.deg2rad())[:, None]
    expected = torch.view_as_real(torch.view_as_complex(outer - centre) * turn) + centre
    assert (
        compute_contour_error(Extractor().measure([torch.stack(tilted)])[0].contours[:, :14], expected).mean()
        < 0.012
    )


def test_the_nearest_of_two_faces_is_followed(face, real_data):
    frames, outer = face
    other = transforms.resize(read_clip(real_data / "grid-sentences/lwbsza.mpg").frames[:30], [160, 200])
    scene = torch.cat([frames, transforms.pad(other, [0, 0, 0, 128])], -1)
    scene[:3, ..., :360] = 0  # at first only the one behind is seen
    (result,) = Extractor().measure([scene])
    assert compute_contour_error(result.contours[3:, :14], outer[3:]).mean() < 0.012


def test_the_blurred_frames_of_a_small_face_all_count(real_data):
    paths = sorted((real_data / "grid-faces/s1/seven").iterdir())
    small = [transforms.resize(read_clip(path).frames, [144, 180]) for path in paths]
    assert all(result.weights.all() for result in Extractor().measure(small))


def test_framing_can_be_forced(face):
    frames, outer = face
    assert (
        compute_contour_error(Extractor(framing="face").measure([frames])[0].contours[:, :14], outer).max()
        < 0.01
    )
    with pytest.raises(InputError, match="no mouth"):
        Extractor(framing="face").measure([torch.zeros_like(frames)])
