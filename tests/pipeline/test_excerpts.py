"""A cut is a segment of a stored recording, with bounded context."""

from itertools import pairwise

import numpy as np
import pytest

from lipspline import Extractor
from lipspline.data.corpora.entry import Entry
from lipspline.data.render import render_corpus
from lipspline.data.video import read_clip, write_video
from lipspline.pipeline import excerpts


@pytest.fixture(scope="module")
def recording(tmp_path_factory):
    """8 s at 25 frames/s, black from 6 s."""
    frames = render_corpus(speakers=1, words=1, takes=1, frames=25).video[0].repeat(8, 1, 1, 1)
    frames[150:] = 0
    path = tmp_path_factory.mktemp("excerpts") / "recording.mp4"
    write_video(path, frames, 25)
    return path


@pytest.mark.parametrize(("count", "max_seconds"), [(10, 250), (2000, 3700)])
def test_excerpts_of_an_hour_are_disjoint_and_bounded(tmp_path, monkeypatch, count, max_seconds):
    monkeypatch.setattr(excerpts, "estimate_duration", lambda path: 3600)
    starts = np.random.default_rng(0).uniform(0, 3599, count).tolist()
    cuts = [Entry(tmp_path, "word", start=start, end=start + 0.5) for start in starts]
    plan = excerpts.plan_excerpts(cuts)
    spans = sorted((excerpt.start or 0, excerpt.end) for excerpt in plan)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(spans))
    assert sum(end - start for start, end in spans) <= max_seconds
    assert max(end - start for start, end in spans) < 150
    assert sorted(cut.start for members in plan.values() for cut in members) == sorted(starts)
    assert all((span.start or 0) <= cut.start < cut.end <= span.end for span in plan for cut in plan[span])
    assert count > 10 or sum(not members for members in plan.values()) == 10


def test_segments_have_the_frames_of_their_cuts(recording, monkeypatch):
    monkeypatch.setattr(excerpts, "CONTEXT_SECONDS", 1.5)
    monkeypatch.setattr(excerpts, "SAMPLE_SECONDS", 0.5)
    cuts = [Entry(recording, "a", start=start, end=end) for start, end in [(3.61, 4.0), (2.2, 2.9)]]
    extractor = Extractor(framing="crop")
    features, (whole,) = extractor.extract(cuts), extractor.measure([recording])
    assert features.entries == tuple(cuts)
    assert features.lengths.tolist() == [len(read_clip(recording, cut.start, cut.end).times) for cut in cuts]
    assert features.recordings[0][1::2] == (120, pytest.approx(0.72))
    assert features.frame_offsets.tolist() == [91 - 18, 55 - 18]
    assert (features.contours[0, :9] - whole.contours[91:100]).abs().mean() < 0.1


def test_bad_segments_are_named_and_spoil_no_others(recording):
    spans = [(1, 2), (6.5, 7), (7.9, 12), (3, 2), (0.01, 0.02)]
    cuts = [Entry(recording, "a", start=start, end=end) for start, end in spans]
    features = Extractor(framing="crop").extract(cuts, skip_bad=True)
    assert features.entries == (cuts[0],) and features.recordings[0].frame_count == 200
    causes = ["[6.5 s to 7 s]: no mouth", "past the last frame", "cannot cut", "no frame lies"]
    assert all(cause in str(error) for cause, error in zip(causes, features.skipped, strict=True))
