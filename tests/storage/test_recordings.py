"""Recordings and their segments. Each frame's feature is its frame number in its source file."""

from pathlib import Path

import pytest
import torch

from lipspline.data.corpus import Entry
from lipspline.data.features import FeatureSet, FeatureSetBuilder
from lipspline.words.sequences import FeatureSequence


def build_features(*excerpts):
    """Each excerpt is (source, first frame, stop frame, {label: (first frame, stop frame)})."""
    builder = FeatureSetBuilder(["frame"], {"recipe": "default"})
    for source, first, stop, segments in excerpts:
        frames = torch.arange(first, stop).float()
        sequence = FeatureSequence(frames[:, None], (frames - first) / 25, torch.ones_like(frames))
        recording = builder.add_recording(sequence, None, source, first / 25)
        for label, (start, end) in segments.items():
            entry = Entry(Path(source), text=label) if " " in label else Entry(Path(source), label)
            builder.add_segment(recording, entry, f"{source} {label}", slice(start - first, end - first))
    return builder.build()


@pytest.fixture
def features():
    return build_features(
        ("a", 100, 140, {"yes no": (100, 140), "yes": (105, 112), "no": (110, 120)}),
        ("a", 90000, 90010, {}),
        ("b", 0, 30, {"stop": (10, 15)}),
    )


def get_excluded_frames(features, index=0):
    recording = features.get_recording(index)
    assert recording.sequence.weights.equal((~recording.excluded_mask).float())
    assert not recording.sequence.features[recording.excluded_mask].any()
    return features.whole_recordings.get_segment(index).features[recording.excluded_mask, 0].tolist()


def test_segments_index_their_recordings(features):
    assert features.recording_indices.tolist() == [0, 0, 0, 2]
    assert features.frame_offsets.tolist() == [0, 5, 10, 10]
    assert features.get_recording(0).segment_frames.tolist() == [[0, 40], [5, 12], [10, 20]]
    assert features.get_recording(1).segment_indices.tolist() == []
    values, times, _ = features.get_segment(3)
    assert values[:, 0].tolist() == [10, 11, 12, 13, 14]
    assert times.tolist() == pytest.approx([0, 0.04, 0.08, 0.12, 0.16])
    assert features.durations.tolist() == pytest.approx([1.56, 0.24, 0.36, 0.16])
    assert get_excluded_frames(features) == []


def test_deselected_segments_are_excluded_and_not_background(features):
    assert get_excluded_frames(features.select([0, 1])) == list(range(112, 120))
    assert get_excluded_frames(features.select([0, 1], as_background=True)) == []
    assert get_excluded_frames(features.select([1])) == [*range(100, 105), *range(112, 140)]


def test_background_stays_only_with_a_segment_of_its_file(features):
    assert [recording.source for recording in features.select([1]).recordings] == ["a", "a"]
    assert [recording.source for recording in features.select([3]).recordings] == ["b"]


@pytest.mark.parametrize("indices", [[3, 0, 1], [3], [1]])
def test_copies_of_a_selection_keep_its_context(features, indices, tmp_path):
    selection = features.select(indices)
    selection.save(tmp_path / "features")
    doubled = (
        2 * selection.whole_recordings.get_segment(i).features for i in range(len(selection.recordings))
    )
    appended = selection.append_columns(["doubled"], doubled)
    assert appended.features[..., 1].equal(2 * selection.features[..., 0])
    for copy in (FeatureSet.load(tmp_path / "features"), appended.select_columns(["frame"])):
        assert copy.entries == selection.entries and copy.features.equal(selection.features)
        assert [info[1:] for info in copy.recordings] == [info[1:] for info in selection.recordings]
        for index in range(len(selection.recordings)):
            torch.testing.assert_close(copy.get_recording(index), selection.get_recording(index))


def test_tensors_for_a_model_hold_no_excluded_frames(features):
    selection = features.select([0, 1])
    tensors, settings = selection.to_tensors()
    assert set(range(100, 140)) - set(tensors["features"].flatten().tolist()) == set(range(112, 120))
    torch.testing.assert_close(
        FeatureSet.from_tensors(tensors, settings).get_recording(0), selection.get_recording(0)
    )


def test_joined_selections_share_their_recordings(features):
    joined = FeatureSet.join([features.select([3, 2]), features.select([0, 1])])
    assert len(joined.recordings) == 3 and joined.features.equal(features.features[[3, 2, 0, 1]])
    assert get_excluded_frames(joined) == []


def test_label_of_another_excerpt_of_the_same_file_is_not_background():
    first = build_features(("a", 90000, 90040, {"yes": (90005, 90010)}))
    second = build_features(("a", 90008, 90050, {"no": (90030, 90033)}))
    joined = FeatureSet.join([first, second])
    assert get_excluded_frames(joined, 0) == [90030, 90031, 90032]
    assert get_excluded_frames(joined, 1) == [90008, 90009]


def test_rest_of_a_cut_sentence_is_background():
    sentence = build_features(("a", 0, 40, {"yes no": (10, 40)}))
    words = sentence.cut_segments([(0, 0.19, 0.39, Entry(Path("a"), "yes"))])
    assert words.features.flatten().tolist() == [15, 16, 17, 18, 19]
    assert get_excluded_frames(words) == []


@pytest.mark.parametrize("release", ["0.1.0", "0.3.0"])
def test_each_clip_of_an_older_format_becomes_a_recording(release):
    features = FeatureSet.load(Path(__file__).parents[1] / "released" / release / "features.safetensors")
    assert features.recording_indices.tolist() == list(range(len(features)))
    assert features.whole_recordings.features.equal(features.features)
    assert not features.get_recording(0).excluded_mask.any()
