import av
import numpy as np
import pytest
import torch
from matplotlib import font_manager, get_data_path

from lipspline.data.corpus import list_corpus
from lipspline.data.transcripts import Word
from lipspline.data.video import read_audio, read_clip, write_video
from lipspline.errors import InputError
from lipspline.pipeline.overlay import SPAN_COLOUR, draw_caption, write_overlay

CONTOURS = torch.full((12, 28, 2), torch.nan)
BLACK_FRAMES = torch.zeros(12, 3, 32, 32, dtype=torch.uint8)


def draw_word(word, time=1.0):
    image = np.zeros((400, 400, 3), np.uint8)
    draw_caption(image, [word], time)
    return image


@pytest.mark.parametrize("probability", [0.4, 0.9])
def test_the_timeline_shows_span_and_probability(probability):
    rows, columns = (draw_word(Word("i", 1.5, 2.5, probability)) == SPAN_COLOUR).all(-1).nonzero()
    assert (columns.min(), columns.max()) == pytest.approx((250, 350), abs=2)  # 100 pixels a second
    assert np.ptp(rows) == pytest.approx(32 * probability, abs=3)


def test_chinese_words_are_not_drawn_as_identical_boxes():
    assert (draw_word(Word("开灯", 0.5, 1.5, 1)) != draw_word(Word("关灯", 0.5, 1.5, 1))).any()


def test_an_installed_font_is_used_for_glyphs_that_the_default_lacks(monkeypatch):
    monkeypatch.setattr(font_manager, "findSystemFonts", list)
    code_points = draw_word(Word("𝒜", 0.5, 1.5, 1))
    monkeypatch.setattr(
        font_manager, "findSystemFonts", lambda: font_manager.list_fonts(get_data_path(), ["ttf"])
    )
    glyph = draw_word(Word("𝒞", 0.5, 1.5, 1))  # in matplotlib's STIX fonts
    assert 0 < glyph[:360].any(-1).sum() < 0.7 * code_points[:360].any(-1).sum()


def test_overlay_keeps_variable_frame_times(tmp_path, clean, encode):
    millis = [0, 200, 400, 600, 800, 1000, 1200, 1400, 1417, 1450, 1467, 1500]
    path = write_overlay(encode(tmp_path / "a.mkv", clean, millis=millis), CONTOURS, tmp_path / "out.mp4")
    assert (1000 * read_clip(path).times).tolist() == pytest.approx(millis, abs=0.1)
    with av.open(path) as container:
        assert container.duration / av.time_base == pytest.approx(1.54, abs=0.05)


def test_overlay_keeps_the_audio(tmp_path):
    clock = np.arange(7680) / 16000
    beep = (0.5 * np.sin(2 * np.pi * 1000 * clock) * (clock >= 0.2)).astype(np.float32)
    write_video(tmp_path / "a.mp4", BLACK_FRAMES, audio=[beep])
    samples = read_audio(write_overlay(tmp_path / "a.mp4", CONTOURS, tmp_path / "out.mp4"))
    assert int((samples > 0.2).int().argmax()) / 16000 == pytest.approx(0.2, abs=0.005)


def test_overlays_in_a_corpus_are_neither_clips_nor_words(tmp_path):
    write_video(clip := tmp_path / "yes/1.mp4", BLACK_FRAMES)
    write_video(tmp_path / "yes/untagged.overlay.mp4", BLACK_FRAMES)
    for name in ("yes/1.overlay.mp4", "yes/checked.mp4", "overlays/1.mp4", "top.mp4"):
        write_overlay(clip, CONTOURS, tmp_path / name)
    assert [entry.path for entry in list_corpus(tmp_path)] == [clip]


def test_overlay_replaces_an_overlay_but_not_a_recording(tmp_path, clean, encode):
    first, second = (encode(tmp_path / name, clean) for name in ("1.mp4", "2.mp4"))
    write_overlay(first, CONTOURS, tmp_path / "out.mp4")
    write_overlay(first, CONTOURS.nan_to_num(9), tmp_path / "out.mp4")
    with pytest.raises(InputError, match="overwrite"):
        write_overlay(first, CONTOURS, second)
    assert second.read_bytes() == first.read_bytes()
