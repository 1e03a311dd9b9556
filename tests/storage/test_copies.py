"""One recording under several names."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from lipspline import Extractor
from lipspline.data.copies import filed_under_two_words
from lipspline.data.corpus import Entry, list_corpus
from lipspline.data.features import FeatureSet
from lipspline.data.video import read_clip


def add_copies(entries, directory, encode):
    """`entries`, then the first re-encoded, the second cut a frame late, and the third with a byte more."""
    frames = read_clip(entries[0].path).frames.permute(0, 2, 3, 1).numpy()
    (directory / "padded.mp4").write_bytes(entries[2].path.read_bytes() + b"\0")
    return [
        *entries,
        replace(entries[0], path=encode(directory / "again.avi", frames, "mpeg4")),
        replace(entries[1], start=0.03),
        replace(entries[2], path=directory / "padded.mp4", word="other"),
    ]


def test_copies_are_known_and_similar_takes_are_not(rendered_corpus, tmp_path, encode):
    entries = add_copies(list_corpus(rendered_corpus / "s1"), tmp_path, encode)
    Extractor(framing="crop").extract(entries).save(tmp_path / "features")
    features = FeatureSet.load(tmp_path / "features")
    assert len(set(features.digests)) == 15
    assert features.originals.tolist() == [*range(12), 0, 1, 2]
    assert features.select([13, 5, 1]).originals.tolist() == [0, 1, 0]
    (line,) = filed_under_two_words(features)
    assert line.startswith(f"{entries[2].name}: filed as 'one'") and f"'other' in {entries[14].name}" in line


@pytest.mark.parametrize("directory", ["grid-digits/s1/five", "avletters/Steve"])
def test_real_takes_match_only_their_copies(directory, real_data, tmp_path, encode):
    clips = sorted((real_data / directory).rglob("*.mp4"))[:50]
    entries = add_copies([Entry(clip, "w", "s") for clip in clips], tmp_path, encode)
    assert Extractor(framing="crop").extract(entries).originals.tolist() == [*range(50), 0, 1, 2]


def test_takes_with_unsteady_crops_are_not_copies():
    """Jitter from cropping each frame separately hides the small differences between takes."""
    rng = np.random.default_rng(0)
    angles = np.linspace(np.pi, 3 * np.pi, 14, endpoint=False)
    ring = 25 * np.column_stack([np.cos(angles), 0.4 * np.sin(angles)])
    offsets, shape_noise = rng.normal(0, 1, (200, 11, 1, 2)), rng.normal(0, 0.5, (200, 11, 28, 2))
    contours = np.concatenate([ring, 0.6 * ring]) + offsets + shape_noise
    features = FeatureSet.from_sequences(rng.random((200, 11, 3)), ["w"] * 200, contours=contours)
    assert features.originals.tolist() == list(range(200))


def test_without_contours_digests_and_cuts_decide():
    cuts = [(1.0, 1.5), (1.3, 1.8), (1.04, 1.54), (5.0, 5.5)]
    entries = [Entry(Path("long.mp4"), "w", "s", *cut) for cut in cuts]
    clips = np.random.default_rng(0).random((4, 12, 3))
    clips[3] = clips[1]
    assert FeatureSet.from_sequences(clips, entries=entries).originals.tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize("contours", [np.zeros((28, 2)), np.arange(56).reshape(28, 2) / 3])
def test_contours_that_never_move_match_nothing(contours):
    clips = np.random.default_rng(0).random((3, 12, 3))
    features = FeatureSet.from_sequences(clips, list("abc"), contours=np.tile(contours, (3, 12, 1, 1)))
    assert features.originals.tolist() == [0, 1, 2]


def test_extract_names_a_clip_filed_under_two_words(cli, rendered_corpus):
    shutil.copytree(rendered_corpus / "s1", "corpus")
    shutil.copy("corpus/one/take01.mp4", "corpus/two/again.mp4")
    (note,) = cli("extract", "corpus", "-o", "features", "--json").json["notes"]
    assert "filed as 'one', and the same recording as 'two'" in note
