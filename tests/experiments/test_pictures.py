from html.parser import HTMLParser

import numpy as np
import pytest
import torch
from PIL import Image

from lipspline.data.corpora.entry import Entry, compute_clip_digest
from lipspline.data.features import FeatureSet
from lipspline.data.video import read_clip, write_video
from lipspline.errors import InputError
from lipspline.experiments.evaluation import evaluate
from lipspline.experiments.mode_plot import plot_modes
from lipspline.experiments.report import compute_word_curves, write_report
from lipspline.pipeline.overlay import RING_COLOURS, draw_contours, make_contact_sheet, write_overlay
from lipspline.vision.shapes import ShapeModels

ANGLES = torch.arange(14) * torch.pi / 7
CIRCLE = -torch.stack([ANGLES.cos(), ANGLES.sin()], -1)
LIPS = torch.cat([CIRCLE * torch.tensor([20, 10]), CIRCLE * torch.tensor([14, 4])]) + torch.tensor([40, 30])
GREY = torch.full((12, 3, 61, 81), 90, dtype=torch.uint8)


def find_colour_centre(picture, colour):
    """Mean x, y of the pixels near `colour`."""
    return np.argwhere(np.abs(np.asarray(picture, int) - colour).sum(-1) < 120).mean(0)[::-1]


def test_contours_land_on_their_pixels_when_enlarged():
    picture = draw_contours(GREY[0].permute(1, 2, 0).numpy(), LIPS, (300, 200), box=(10, 10, 70, 50))
    for colour in RING_COLOURS:
        assert find_colour_centre(picture, colour) == pytest.approx((5 * 30 + 2, 5 * 20 + 2), abs=0.8)


def test_overlay_video_follows_the_contours(tmp_path):
    write_video(tmp_path / "clip.mp4", GREY[..., :60, :80], fps=30)
    contours = LIPS + torch.arange(12.0)[:, None, None]
    frames, times = read_clip(write_overlay(tmp_path / "clip.mp4", contours, tmp_path / "out" / "clip.mp4"))
    assert frames.shape == (12, 3, 300, 400) and times[-1] == pytest.approx(11 / 30, abs=1e-3)
    bright = (frames[11, 1] > 170).nonzero().float()
    assert bright.mean(0).tolist() == pytest.approx((5 * 41 + 2, 5 * 51 + 2), abs=2)
    for wrong in (contours[:5], contours.repeat(2, 1, 1)):
        with pytest.raises(InputError, match="12 frames"):
            write_overlay(tmp_path / "clip.mp4", wrong, tmp_path / "wrong.mp4")
    assert not (tmp_path / "wrong.mp4").exists()
    with pytest.raises(InputError, match="one of the inputs"):
        write_overlay(tmp_path / "clip.mp4", contours, tmp_path / "clip.mp4")


def test_overlay_of_a_still_is_a_picture(tmp_path):
    Image.new("L", (81, 61)).save(tmp_path / "still.jpg")
    path = write_overlay(tmp_path / "still.jpg", LIPS[None, :14], tmp_path / "still.mp4")
    assert path.name == "still.png" and Image.open(path).size == (405, 305)


def test_contact_sheet_centres_the_mouth_of_a_whole_face():
    face, contours = torch.zeros(3, 3, 288, 360, dtype=torch.uint8), (LIPS + 150).expand(3, -1, -1)
    sheet = make_contact_sheet(
        [(face, contours), (GREY, contours[:1].expand(12, -1, -1) * torch.nan)], columns=2
    )
    assert sheet.size == (322, 242)
    assert find_colour_centre(sheet.crop((0, 0, 160, 120)), RING_COLOURS[0]) == pytest.approx((80, 60), abs=4)


def test_mode_plot(tmp_path):
    models = ShapeModels.default()
    plot_modes(tmp_path / "modes.svg", models)
    rings = len(models.single_points.modes) + 2 * len(models.double_points.modes)
    assert (tmp_path / "modes.svg").read_text().count("stroke: #d9622b") == rings + 1  # and the legend


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data)


def make_report(features, directory):
    write_report(directory / "report.html", evaluate(features, "wang2008", splits=2), features)
    return Page(directory / "report.html")


def test_words_stay_text(make_corpus, tmp_path):
    words = ["<i>", "=1+1", "$x$", "你好", '"><u>', "&amp;"]
    page = make_report(
        make_corpus(words=words, names=("<s>", "b"), skipped=[InputError("empty", "<em>")]), tmp_path
    )
    assert {*words, "<s>", "<em>: empty"} <= set(page.texts)
    assert not {"i", "u", "s", "em", "script", "img"} & set(page.tags)
    assert page.tags.count("svg") == 6 * 2


def test_clips_are_shown_unless_gone_or_changed(make_corpus, tmp_path):
    corpus = make_corpus(speakers=1, words=2, takes=2, noise=0.01)
    entries = tuple(Entry(tmp_path / f"{i}.mp4", e.word, e.speaker) for i, e in enumerate(corpus.entries))
    for index, entry in enumerate(entries):
        write_video(entry.path, GREY[: corpus.lengths[index]] + 20 * index)
    sequences = [corpus.get_segment(index).features for index in range(len(corpus))]
    contours = [LIPS.expand(len(sequence), -1, -1) for sequence in sequences]
    digests = list(map(compute_clip_digest, entries))
    features = FeatureSet.from_sequences(sequences, entries=entries, digests=digests, contours=contours)
    entries[0].path.unlink()
    write_video(entries[1].path, GREY)
    page = make_report(features, tmp_path)
    assert str(tmp_path) not in (tmp_path / "report.html").read_text()
    assert page.tags.count("img") == 2 and all(link.startswith("data:") for link in page.links)
    assert sum("is missing, or has changed" in text for text in page.texts) == 2


def test_a_large_vocabulary_gets_a_picture_of_its_confusions(make_corpus, tmp_path):
    page = make_report(make_corpus(speakers=1, words=60, takes=2, names=("a",)), tmp_path)
    assert (page.tags.count("img"), page.tags.count("td")) == (1, 60)


def test_curves_are_stretched_to_one_length_without_failed_frames():
    ramp = torch.linspace(0, 1, 9)[:, None]
    holed = (ramp[::2] + 2).index_fill(0, torch.tensor([2]), torch.nan)
    mean, deviation = compute_word_curves(FeatureSet.from_sequences([ramp, holed], ["a", "a"]))
    assert mean[0, :, 0] == pytest.approx(np.linspace(1, 2, 25)) and deviation == pytest.approx(1)
