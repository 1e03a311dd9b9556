import csv
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from lipspline.data.corpus import Entry
from lipspline.data.exchange import as_landmarks, export_features, is_feature_file, open_features
from lipspline.data.features import FeatureSet
from lipspline.errors import InputError

WORDS = ["01", "NA", "=1+1", "'=quoted", 'a, "b"; 是', "-x"]


@pytest.fixture
def features():
    lengths = [3, 5, 4, 2, 6, 3]
    return FeatureSet.from_sequences(
        [torch.randn(length, 2) for length in lengths],
        times=[torch.rand(length).add(0.01).cumsum(0) for length in lengths],
        weights=[torch.rand(length) for length in lengths],
        entries=[Entry(Path("@a.mp4"), word, f"s{10 - i % 2}", 0.5, None) for i, word in enumerate(WORDS)],
        feature_names=["+width", "height"],
        contours=[torch.rand(length, 28, 2) for length in lengths],
        settings={"recipe": "default"},
        skipped=[InputError("empty", "b.mp4")],
    )


def assert_same(actual, expected):
    for name in ("features", "lengths", "times", "weights", "labels", "speaker_ids"):
        assert getattr(actual, name).equal(getattr(expected, name)), name
    for name in ("words", "speakers", "feature_names", "digests"):
        assert getattr(actual, name) == getattr(expected, name)


def test_from_sequences_pads_and_marks_missing_frames():
    clip = np.array([[1, 2], [np.nan, 3], [4, 5]])
    features = FeatureSet.from_sequences([clip, clip[:1], clip], ["w10", "w2", "w10"])
    assert features.features[0].tolist() == [[1, 2], [0, 0], [4, 5]]
    assert features.weights.tolist() == [[1, 0, 1], [1, 0, 0], [1, 0, 1]]
    assert features.words == ("w2", "w10") and features.labels.tolist() == [1, 0, 1]
    assert features.digests[0] == features.digests[2] != features.digests[1]
    with pytest.raises(InputError, match="clip2: expected 2 features a frame, received 1"):
        FeatureSet.from_sequences([clip, clip[:, :1]], ["a", "b"])


def test_select_and_columns(features):
    selection = features.select(features.speaker_ids == 0).select_columns(["height"])
    assert selection.speakers == ("s9",) and [entry.word for entry in selection.entries] == WORDS[1::2]
    assert selection.features.equal(features.features[1::2, : selection.lengths.max(), 1:])
    assert features.select([4, 0]).contours.equal(features.contours[[4, 0], : features.lengths[[4, 0]].max()])
    with pytest.raises(InputError, match="no feature named 'teeth'"):
        features.select_columns(["teeth"])


def test_saved_file_keeps_everything(features, tmp_path):
    features.save(tmp_path / "f")
    read = FeatureSet.load(tmp_path / "f")
    assert_same(read, features)
    assert (read.entries, read.settings) == (features.entries, features.settings)
    assert [(error.path, error.cause) for error in read.skipped] == [("b.mp4", "empty")]
    assert read.contours.equal(features.contours)


@pytest.mark.parametrize("name", ["f.csv", "f.TSV", "f.npz", "f.safetensors"])
def test_exports_read_back_exactly(name, features, tmp_path):
    for exported in (features, as_landmarks(features)):
        export_features(exported, tmp_path / name)
        assert is_feature_file(tmp_path / name)
        assert_same(open_features(tmp_path / name), exported)


def test_no_cell_is_a_formula(features, tmp_path):
    export_features(features, tmp_path / "f.csv")
    header, *rows = csv.reader((tmp_path / "f.csv").read_text("utf-8-sig").splitlines())
    assert not [cell for cell in header + [c for row in rows for c in row[:4]] if cell[0] in "=+-@"]


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.text("'\"=+-@,;|a0é", min_size=1, max_size=5))
def test_any_word_survives_csv(tmp_path_factory, word):
    assume(word[0] != '"' or word.count('"') > 1)  # An unmatched opening quote is reported as a typing error.
    path = tmp_path_factory.getbasetemp() / "word.csv"
    export_features(FeatureSet.from_sequences([torch.ones(1, 1)], [word]), path)
    assert open_features(path).words == (word,)


def test_external_table_with_shuffled_rows_and_gaps(tmp_path):
    (tmp_path / "f.csv").write_text(
        ";clip;word;frame;x;y;note\n0;1;a;3;1,5;NaN;blink\n1;1;b;0;7;8\n2;1;a;0;1;2\n3;1;a;1;3;4\n"
    )
    read = open_features(tmp_path / "f.csv")
    assert read.feature_names == ("x", "y") and read.lengths.tolist() == [3, 1] and read.settings == {}
    assert read.features[0].tolist() == [[1, 2], [3, 4], [0, 0]] and read.weights[0].tolist() == [1, 1, 0]
    assert read.times[0].tolist() == pytest.approx([0, 0.04, 0.12])


@pytest.mark.parametrize("column", ["label", "take", "Subject"])
def test_numeric_label_column_is_not_a_feature(column, tmp_path):
    rows = [f"c{clip},w{clip % 2},{clip % 2},{clip * frame},7" for clip in range(4) for frame in range(3)]
    (tmp_path / "f.csv").write_text("\n".join([f"clip,word,{column},x,constant", *rows]))
    features = open_features(tmp_path / "f.csv")
    assert features.feature_names == ("x", "constant")
    assert features.speakers == (("0", "1") if column == "Subject" else ("speaker",))


def test_label_column_gives_the_words_if_there_is_no_word_column(tmp_path):
    (tmp_path / "f.csv").write_text("clip,label,x\na,1,0.1\na,1,0.2\nb,2,0.3\nb,2,0.5\n")
    assert open_features(tmp_path / "f.csv").words == ("1", "2")


@pytest.mark.parametrize("name", ["f.csv", "f.npz", "f.safetensors"])
@pytest.mark.parametrize("directory", ["private/out", "elsewhere"])
def test_saved_paths_name_no_directory_above_the_corpus(name, directory, tmp_path):
    clips = [tmp_path / "private/corpus" / word / "take.mp4" for word in ("no", "yes")]
    error = InputError(f"line 2: {tmp_path}/private/other/x.mp4: empty", tmp_path / "private/corpus/m.csv")
    features = FeatureSet.from_sequences(
        torch.randn(2, 3, 2), entries=[Entry(clip, "w") for clip in clips], skipped=[error]
    )
    path = tmp_path / directory / name
    export_features(features, path)
    assert b"private" not in path.read_bytes().replace(b"\0", b"")
    loaded = open_features(path)
    if directory == "elsewhere":
        assert [entry.path.as_posix() for entry in loaded.entries] == ["no/take.mp4", "yes/take.mp4"]
    else:
        assert [(path.parent / entry.path).resolve() for entry in loaded.entries] == clips
    if name == "f.safetensors":
        assert list(map(str, loaded.skipped)) == ["m.csv: line 2: x.mp4: empty"]


def test_external_landmarks_padded_with_nan(tmp_path):
    points = np.random.default_rng(0).random((2, 5, 20, 2))
    points[0, 3:] = points[1, 2] = np.nan
    np.savez(tmp_path / "f.npz", features=points, words=["01", "1"])
    read = open_features(tmp_path / "f.npz")
    assert read.features.shape == (2, 5, 40) and read.lengths.tolist() == [3, 5] and read.weights[1, 2] == 0
    assert read.words == ("01", "1")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("clip,word,x\na,w,1\na,w,big\n", "line 3: x 'big' is not a number"),
        ("clip,word,time,x\na,w,0,1\na,w,0,2\n", "a: each frame needs a time"),
        ("clip,word,time,x\na,w,0,1\na,w,,2\n", "line 3: the time is missing"),
        ("clip,word,weight,x\na,w,7,1\n", "between 0 and 1"),
        ("clip,word\na.mp4,w\n", "in a manifest"),
    ],
)
def test_bad_tables(text, cause, tmp_path):
    (tmp_path / "f.csv").write_text(text)
    with pytest.raises(InputError, match=rf"f\.csv: .*{cause}"):
        open_features(tmp_path / "f.csv")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"words": ["a"]}, "one for each of 2 clips"),
        ({"words": np.array(["a", "b"], object)}, "pickles"),
        ({"lengths": [3, 9]}, "from 1 to 4"),
        ({"features": np.zeros((2, 4, 3))}, "add lengths"),
        ({"features": np.ones((2, 4))}, "received float64"),
        ({"times": np.ones(4)}, "times"),
    ],
)
def test_bad_arrays(change, cause, tmp_path):
    np.savez(tmp_path / "f.npz", **{"features": np.ones((2, 4, 3)), "words": ["a", "b"]} | change)
    with pytest.raises(InputError, match=rf"f\.npz: .*{cause}"):
        open_features(tmp_path / "f.npz")


def test_corpora_are_not_features(features, tmp_path):
    (tmp_path / "m.csv").write_text("clip,path,word,age\n1,a.mp4,w,30\n")
    np.savez(tmp_path / "clip.npz", frames=np.zeros((2, 8, 8)))
    assert not any(is_feature_file(tmp_path / name) for name in ("", "m.csv", "clip.npz", "gone"))
    with pytest.raises(InputError, match="no contours"):
        as_landmarks(features.drop_contours())
