"""Clips with no word, sentences with transcripts, and the corpora that bring their own splits."""

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from lipspline.data.corpora.entry import NO_LABEL, require_labels
from lipspline.data.corpora.text import split_words
from lipspline.data.corpus import Entry, list_corpus, list_sentences
from lipspline.data.dataset import ClipDataset, clip_loader
from lipspline.data.exchange import export_features, open_features
from lipspline.data.features import FeatureSet
from lipspline.errors import BadClipsError, InputError


def write_files(root, files):
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "x")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text, encoding="utf-8")
    return root


def test_clips_need_no_labels(tmp_path):
    write_files(tmp_path, ["flat/10.mp4", "flat/2, again.mov", "flat/notes.txt", "flat/features.npz"])
    write_files(tmp_path, {"list.csv": "path\nflat/10.mp4\nflat/2, again.mov\n"})
    write_files(tmp_path, {"blank.csv": 'path,word\nflat/10.mp4,\n"flat/2, again.mov",\n'})
    expected = [Entry(tmp_path / "flat/2, again.mov"), Entry(tmp_path / "flat/10.mp4")]
    for name in ("flat", "list.csv", "blank.csv"):
        assert list_corpus(tmp_path / name) == expected
    assert list_corpus(tmp_path / "flat/10.mp4") == expected[1:]
    with pytest.raises(InputError, match="no transcripts"):
        list_sentences(tmp_path / "flat")


def test_a_directory_of_frames_is_one_clip(tmp_path):
    write_files(tmp_path, [f"{frame}.png" for frame in range(9)])
    assert list_corpus(tmp_path) == [Entry(tmp_path)]


def test_a_manifest_mixes_words_and_sentences(tmp_path):
    rows = "a.mp4,go,go  home,0.5,1,Train\na.mp4,,go  home,,,Train\nb.mp4,,stay,1,2,test\n"
    path = write_files(tmp_path, {"m.csv": "path,word,Transcript,start,end,split\n" + rows}) / "m.csv"
    sentences = [
        Entry(tmp_path / "a.mp4", text="go home", split="train"),
        Entry(tmp_path / "b.mp4", start=1, end=2, text="stay", split="test"),
    ]
    assert list_sentences(path) == sentences
    assert list_corpus(path) == [
        *sentences,
        Entry(tmp_path / "a.mp4", "go", "speaker", 0.5, 1, "go home", "train"),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("path,text\na,one two\nb,\n", "line 3: the text is empty"),
        ("path,word,text\na,one,\nb,,two\nc,,\n", "line 4: the word and the text are both empty"),
        ("path,text\na,one two\na,three four\n", "lines 2 and 3 share a"),
    ],
)
def test_bad_sentences_name_the_cause(content, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        list_sentences(write_files(tmp_path, {"m.csv": content}) / "m.csv")


def test_grid_sentences_come_from_alignments_or_names(tmp_path):
    write_files(tmp_path, ["s1/bbaf2n.mpg", "s2/swizzp.mpg"])
    assert [e.text for e in list_sentences(tmp_path)] == [
        "bin blue at f two now",
        "set white in z zero please",
    ]
    write_files(
        tmp_path, {"align/s1/bbaf2n.align": "0 9 sil\n9 20 bin\n20 21 sp\n21 30 red\n", "s2/odd.mpg": "x"}
    )
    errors = []
    assert [(e.speaker, e.word, e.text, e.end) for e in list_sentences(tmp_path, errors)] == [
        ("s1", "", "bin red", None),
        ("s2", "", "set white in z zero please", None),
    ]
    assert len(errors) == 1 and "odd.align" in str(errors[0])


def test_grid_file_names_agree_with_the_alignments(real_data, tmp_path):
    aligned_entries = list_sentences(real_data / "grid-s1")
    write_files(tmp_path, [entry.path.name for entry in aligned_entries])
    assert len(aligned_entries) == 500 and [e.text for e in list_sentences(tmp_path)] == [
        e.text for e in aligned_entries
    ]


def test_lrs2_splits_are_lists_and_lrs3_splits_are_directories(tmp_path):
    timed = "Text:  {NS} IT'S  {LG} HERE\nConf:  4\n\nWORD START END ASDSCORE\nIT'S 0.1 0.3 5.0\n"
    clips = ["2/mvlrs_v1/main/55/00001", "2/mvlrs_v1/main/56/00002", "2/mvlrs_v1/pretrain/55/00001"]
    for clip in [*clips, "3/trainval/aBc/50001", "3/test/xYz/00001"]:
        write_files(tmp_path, {f"{clip}.mp4": "x", f"{clip}.txt": timed})
    write_files(tmp_path, {"2/train.txt": "55/00001\n", "2/test.txt": "56/00002 NF\r\n"})
    assert [(e.speaker, e.split) for e in list_sentences(tmp_path / "2")] == [
        ("55", "train"),
        ("55", "pretrain"),
        ("56", "test"),
    ]
    assert [(e.word, e.text, e.split) for e in list_corpus(tmp_path / "3")] == [
        ("", "IT'S HERE", "trainval"),
        ("", "IT'S HERE", "test"),
    ]
    write_files(tmp_path, ["3/test/xYz/00002.mp4"])
    with pytest.raises(BadClipsError, match=r"00002\.txt"):
        list_corpus(tmp_path / "3")


@pytest.mark.parametrize("given", ["", "lipread_mp4"])
def test_lrw_words_are_cut_from_the_middle(given, tmp_path):
    notes = "Disk reference: 1\nChannel: BBC\nProgram start: 2014\nClip start: 9.1\nDuration: 0.40 seconds\n"
    for clip in ("ABOUT/train/ABOUT_00001", "ABOUT/test/ABOUT_00001", "TEST/val/TEST_00002"):
        write_files(tmp_path, {f"lipread_mp4/{clip}.mp4": "x", f"lipread_mp4/{clip}.txt": notes})
    (tmp_path / "lipread_mp4/TEST/val/TEST_00002.txt").unlink()
    assert [(e.word, e.speaker, e.split, e.start, e.end) for e in list_corpus(tmp_path / given)] == [
        ("ABOUT", "speaker", "test", 0.3, 0.86),
        ("ABOUT", "speaker", "train", 0.3, 0.86),
        ("TEST", "speaker", "val", None, None),
    ]


def test_directories_named_for_splits(tmp_path):
    write_files(
        tmp_path, ["a/Train/yes/1.mp4", "a/test/yes/2.mp4", "b/anna/train/1.mp4", "b/anna/test/1.mp4"]
    )
    assert [(e.word, e.split) for e in list_corpus(tmp_path / "a")] == [("yes", "test"), ("yes", "train")]
    assert [(e.word, e.split) for e in list_corpus(tmp_path / "b")] == [("test", None), ("train", None)]


def test_ouluvs2_gives_phrases_from_the_front(tmp_path):
    for kind, utterances in {"digit": [1, 30], "phrase": [31, 33, 34, 60]}.items():
        names = [f"7/{view}/s7_v{view}_u{number}.mp4" for view in (1, 5) for number in utterances]
        write_files(tmp_path / f"cropped_mouth_mp4_{kind}", names)
    assert [(e.speaker, e.word, e.path.stem) for e in list_corpus(tmp_path)] == [
        ("s7", "excuse me", "s7_v1_u31"),
        ("s7", "excuse me", "s7_v1_u33"),
        ("s7", "goodbye", "s7_v1_u34"),
        ("s7", "you are welcome", "s7_v1_u60"),
    ]
    assert [e.word for e in list_corpus(tmp_path / "cropped_mouth_mp4_digit")] == ["", ""]


@pytest.mark.parametrize("name", ["f.safetensors", "f.csv", "f.npz"])
@pytest.mark.parametrize("word", ["", "go"])
def test_saved_features_keep_texts_and_splits(name, word, tmp_path):
    entries = [Entry("a", word, split="train"), Entry("b", text="=1 2, 3", split="test")]
    export_features(FeatureSet.from_sequences(np.random.rand(2, 5, 3), entries=entries), tmp_path / name)
    read = open_features(tmp_path / name)
    assert [(e.word, e.text, e.split) for e in read.entries] == [
        (word, None, "train"),
        ("", "=1 2, 3", "test"),
    ]
    assert read.labels.tolist() == [0 if word else NO_LABEL, NO_LABEL] and len(read.feature_names) == 3


def test_batches_are_bucketed_by_length(tmp_path):
    lengths = np.random.default_rng(0).integers(5, 100, 96)
    for clip, length in enumerate(lengths):
        np.save(tmp_path / f"{clip}.npy", np.zeros((length, 8, 8), np.uint8))
    rows = "".join(f"{clip}.npy,clip {clip}\n" for clip in range(96))
    dataset = ClipDataset(write_files(tmp_path, {"m.csv": "path,text\n" + rows}) / "m.csv")
    loader = clip_loader(Subset(dataset, range(6, 96)), 8)
    batches = list(loader)
    assert len(batches) == len(loader) and dataset.words == ()
    actual_lengths = {text: int(n) for b in batches for text, n in zip(b.texts, b.lengths, strict=True)}
    assert actual_lengths == {f"clip {clip}": lengths[clip] for clip in range(6, 96)}
    assert sum(b.times.numel() for b in batches) < 1.2 * lengths[6:].sum()  # 1.7 times, without buckets
    assert {b.texts for b in loader} != {b.texts for b in batches}
    assert torch.cat([b.lengths for b in clip_loader(dataset, 8, shuffle=False)]).tolist() == lengths.tolist()


def test_commands_measure_unlabelled_clips_and_refuse_to_train_on_them(cli, rendered_corpus):
    flat = rendered_corpus / "s1/one"
    assert cli("extract", flat, "-o", "f.csv", "--json").json["clips"] == 4
    assert cli("extract", flat / "take01.mp4", "-o", "one.safetensors", "--json").json["clips"] == 1
    for data in (flat, "f.csv", "one.safetensors"):
        for command in (("train", "-o", "m"), ("evaluate",), ("tables",)):
            (line,) = cli(*command, data, code=1).error_lines
            assert "no word is given for it" in line and "column named word" in line


def test_a_manifest_of_transcripts_alone_is_trainable(tmp_path):
    entries = list_corpus(write_files(tmp_path, {"m.csv": "path,text\na.mp4,one two\nb.mp4,two\n"}) / "m.csv")
    require_labels(entries)
    assert entries == [Entry(tmp_path / "a.mp4", text="one two"), Entry(tmp_path / "b.mp4", text="two")]


@pytest.mark.parametrize(
    ("text", "known_words", "expected"),
    [
        ("Bin blue, at F two now.", [], "bin|blue|at|f|two|now"),
        ("“Bin” blue,at f (two)… now!", ["F", "BIN"], "BIN|blue|at|F|two|now"),
        ("{LG} IT’S <i>here</i> [music] - {NS}", ["it's"], "it's|here"),
        ("Lights on, lights off.", ["lights on", "lights", "on"], "lights on|lights|off"),
        ("how are you", ["How are you?"], "How are you?"),
        ("Yes yes", ["yes", "Yes"], "Yes|yes"),
        ("c# c c++ _ignore 1,000 3.5.", ["c", "c#"], "c#|c|c++|_ignore|1,000|3.5"),
        ("请开灯关灯。谢谢 再见", ["开灯", "关灯"], "请|开灯|关灯|谢谢|再见"),
        ("مرحبا، عالم؟", [], "مرحبا|عالم"),
    ],
)
def test_split_words(text, known_words, expected):
    assert split_words(text, known_words) == expected.split("|")
