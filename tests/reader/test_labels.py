"""Labels from the user's files to the model: splits, speakers, spellings, corrections and removal."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from lipspline import Extractor, FeatureSet, InputError, LipReader
from lipspline.data.corpus import list_corpus

FREQUENCIES = {"slow": 3, "medium": 7, "fast": 12}


def make_features(words, seed=0, feature_count=3, names=None):
    rng = np.random.default_rng(seed)
    phases = [FREQUENCIES[word] * np.linspace(0, 1, 20)[:, None] + np.arange(feature_count) for word in words]
    sequences = [np.sin(phase) + 0.05 * rng.normal(size=phase.shape) for phase in phases]
    return FeatureSet.from_sequences(sequences, words, names=names)


def get_clip_counts(reader):
    return reader.describe()["words"]


def write_manifest(path, header, rows):
    Path(path).write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))
    return path


@pytest.fixture(scope="module")
def features():
    return make_features(["slow", "medium", "fast"] * 4)


def test_train_leaves_out_test_rows(cli, rendered_corpus):
    entries = list_corpus(rendered_corpus / "s1")
    rows = [(e.path, e.word, "test" if e.path.stem == "take04" else "train") for e in entries]
    manifest = write_manifest("all.csv", "path,word,split", [*rows, ("missing.mp4", "four", "test")])
    assert "Left out 4 clips marked as test" in cli("train", manifest, "-o", "model").out
    clip_names = [clip["clip"] for clip in cli("info", "model", "--json").json["clips"]]
    assert len(clip_names) == 9 and not any("take04" in name for name in clip_names)


def test_fit_refuses_data_with_only_test_rows(features):
    entries = tuple(replace(entry, split="test") for entry in features.entries)
    with pytest.raises(InputError, match="12 clips marked as test"):
        LipReader().fit(replace(features, entries=entries))


def test_directories_are_speakers_in_train_and_add(cli, rendered_corpus):
    together = cli("train", rendered_corpus / "s1", rendered_corpus / "s3", "-o", "together", "--json").json
    assert together["speakers"] == ["s1", "s3"]
    reader = LipReader().fit(rendered_corpus / "s1").add(rendered_corpus / "s3")
    clips = reader.describe()["clips"]
    assert [clip["speaker"] for clip in clips] == ["s1"] * 12 + ["s3"] * 12
    assert len({clip["clip"] for clip in clips}) == 24
    unseen = Extractor().extract(rendered_corpus / "s2")
    torch.testing.assert_close(
        reader.scores(unseen), LipReader.load("together").scores(unseen), atol=0.05, rtol=0.01
    )


def test_words_and_speakers_replace_the_labels_of_the_data(features, rendered_corpus):
    reader = LipReader().fit(features, ["a", "b", "c"] * 4, ["anna"] * 6 + ["ben"] * 6)
    assert [prediction.word for prediction in reader.predict(features, refuse=False)] == ["a", "b", "c"] * 4
    assert reader.summary.features.speakers == ("anna", "ben")
    assert LipReader().fit(rendered_corpus / "s1", speakers="anna").summary.features.speakers == ("anna",)
    with pytest.raises(InputError, match="speakers: expected one for each of 12 clips, received 2"):
        LipReader().fit(rendered_corpus / "s1", speakers=["anna", "ben"])


def test_spelling_variants_are_one_word(features):
    reader = LipReader().fit(features, ["w01", "lights on", "_ignore"] * 3 + ["W01", "Lights_on", "_Ignore"])
    assert reader.words == ("lights on", "w01")
    assert "Read 'W01' as 'w01'" in reader.summary.notes
    reader.add(make_features(["slow", "fast"], seed=1), ["W01", "_IGNORE"])
    assert get_clip_counts(reader) == {"lights on": 4, "w01": 5, "_ignore": 5}


def test_adding_the_same_clips_twice_changes_nothing(features):
    new_clips = make_features(["slow", "fast"], seed=1)
    reader = LipReader().fit(features).add(new_clips)
    expected_scores = reader.scores(features)
    assert get_clip_counts(reader.add(new_clips)) == {"fast": 5, "medium": 4, "slow": 5}
    torch.testing.assert_close(reader.scores(features), expected_scores)


def test_correction_replaces_the_label_of_its_span(cli, rendered_model, recording_path):
    rows = [(recording_path, "two", 0.1, 1.1), (recording_path, "wrong", 1.3, 2.3)]
    cli("add", rendered_model, write_manifest("first.csv", "path,word,start,end", rows), "-o", "first")
    shutil.copy(recording_path, "renamed.mkv")
    correction = write_manifest("second.csv", "path,word,start,end", [("renamed.mkv", "one", 1.2, 2.25)])
    assert "Replaced 1 earlier label" in cli("add", "first", correction, "-o", "second").out
    assert cli("info", "second", "--json").json["words"] == {"one": 13, "three": 12, "two": 13}


def test_remove_takes_clips_by_file_name_or_number(cli, rendered_corpus, rendered_model):
    copied_clip = shutil.copy(rendered_corpus / "s2/two/take03.mp4", "copy.mp4")
    options = "--clip", copied_clip, "--clip", "s3/one/take01.mp4", "--clip", 1
    assert "Kept 33 clips" in cli("remove", rendered_model, *options, "-o", "fewer").out
    before, after = (
        {c["clip"] for c in cli("info", m, "--json").json["clips"]} for m in (rendered_model, "fewer")
    )
    assert before - after == {"s2/two/take03.mp4", "s3/one/take01.mp4", "s1/one/take01.mp4"}
    assert "no clip '99'" in cli("remove", "fewer", "--clip", 99, "-o", "none", code=1).error_lines[0]


def test_remove_refuses_unknown_words_and_an_empty_vocabulary(features):
    reader = LipReader().fit(features)
    for words, message in ((["slowest"], "no word 'slowest'"), (FREQUENCIES, "no word would be left")):
        with pytest.raises(InputError, match=message):
            reader.remove(words)
    assert reader.remove("Slow").words == ("fast", "medium")


def test_model_holds_no_absolute_path_and_no_skipped_clip(cli, rendered_corpus, tmp_path):
    shutil.copytree(rendered_corpus / "s1", "data")
    Path("data/one/secret.mp4").write_text("junk")
    cli("train", tmp_path / "data", "-o", "model", "--skip-bad")
    content = Path("model").read_bytes()
    assert tmp_path.name.encode() not in content and b"secret" not in content


def test_unnamed_features_must_match_the_training_count(features):
    with pytest.raises(InputError, match="expected 3 features a frame, as in training; received 5"):
        LipReader().fit(features).predict(make_features(["slow"], feature_count=5))


def test_features_option_selects_columns_of_external_features(cli, features):
    features.save("features")
    cli("train", "features", "--features", "f1,f3", "-o", "model")
    reader = LipReader.load("model").add(make_features(["slow"], seed=1))
    assert reader.feature_names == ("f1", "f3")
    assert reader.predict(features, refuse=False)[0].word == "slow"


def test_info_lists_a_mislabelled_clip_as_doubtful(cli):
    words = ["slow", "medium", "fast"] * 5
    LipReader().fit(make_features(words), [*words[:-1], "slow"]).save("model")
    doubtful = [clip for clip in cli("info", "model", "--json").json["clips"] if clip["resembles"]]
    assert [(clip["number"], clip["label"], clip["resembles"]) for clip in doubtful] == [(15, "slow", "fast")]
    assert cli("info", "model").out.splitlines()[-1].split() == ["15", "clip15", "speaker", "slow", "fast"]
