import shutil
import unicodedata

import numpy as np
import pytest
from PIL import Image

from lipspline.data.corpora.entry import compute_clip_digest
from lipspline.data.corpus import Entry, assign_speakers, list_corpus, list_sentences
from lipspline.data.video import read_clip
from lipspline.errors import BadClipsError, InputError


def make_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("x")
    return root


def list_labels(root, errors=None):
    return [(e.speaker, e.word, e.path.name) for e in list_corpus(root, errors)]


def test_speaker_directories_are_listed_in_natural_order(tmp_path):
    make_files(
        tmp_path, "s10/01/t1.mp4", "s2/NA/t10.MOV", "s2/NA/t2.avi", "s2/null/t/1.png", "s2/null/t/2.png"
    )
    make_files(
        tmp_path, ".DS_Store", "s2/NA/._t2.avi", "s2/Thumbs.db", "s2/NA/notes.txt", "__MACOSX/s2/NA/t.mp4"
    )
    make_files(tmp_path, "s2/NA/t2.jpg", "s2/NA/t2.wav", "s2/portrait.jpg", "cover.png", "features.npz")
    assert list_labels(tmp_path) == [
        ("s2", "NA", "t2.avi"),
        ("s2", "NA", "t10.MOV"),
        ("s2", "null", "t"),
        ("s10", "01", "t1.mp4"),
    ]


def test_word_directories_of_frames_are_not_speakers(tmp_path):
    make_files(tmp_path, "yes/a/1.png", "yes/a/2.png", "no/b/1.png", "no/c.npy")
    (tmp_path / "no/lost").mkdir()
    assert [clip[1:] for clip in list_labels(tmp_path)] == [
        ("no", "b"),
        ("no", "c.npy"),
        ("no", "lost"),
        ("yes", "a"),
    ]


def test_unicode_forms_of_a_word_agree(tmp_path):
    make_files(tmp_path, "a/café/1.mp4", unicodedata.normalize("NFD", "b/café/1.mp4"))
    assert {entry.word for entry in list_corpus(tmp_path)} == {"café"}


def test_every_media_file_is_listed_or_reported(tmp_path):
    make_files(tmp_path, "s/w/1.mp4", "s/w/2.h264", "s/w/3.wav", "s/misfiled.mp4", "s/w/old/4.mp4")
    make_files(tmp_path, "s/v/5.mp4", *(f"s/v/frame{index}.png" for index in range(9)))
    with pytest.raises(BadClipsError) as error_info:
        list_corpus(tmp_path)
    errors = []
    assert [name for *_, name in list_labels(tmp_path, errors)] == ["1.mp4", "2.h264", "3.wav"]
    assert list(map(str, errors)) == list(map(str, error_info.value.errors)) and len(errors) == 3


def test_links_are_followed_once(tmp_path):
    make_files(tmp_path, "elsewhere/w/1.mp4", "corpus/a/w/1.mp4")
    (tmp_path / "corpus/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "corpus/a/loop").symlink_to(tmp_path / "corpus")
    assert list_labels(tmp_path / "corpus") == [("a", "w", "1.mp4"), ("b", "w", "1.mp4")]


def test_invalid_corpus_paths_name_the_cause(tmp_path):
    make_files(tmp_path, "deep/a/b/c/1.mp4", "notes/read.me")
    for name, cause in {
        "deep": "expected speaker",
        "notes": "no clips",
        "gone": "no such",
        "notes/read.me": "not a corpus",
    }.items():
        with pytest.raises(InputError, match=cause):
            list_corpus(tmp_path / name)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("path,word,speaker,start,end\nv/a.mp4,01,Zoë,0.5,1.25\nv/b.mp4,NA,null,,\n", "utf-8"),
        (
            "Path;Word;Speaker;Start;End\r\nv\\a.mp4;01;Zoë;0,5;1,25\r\n;;;;\r\nv\\b.mp4;NA;null;;\r\n",
            "utf-8-sig",
        ),
        (
            "word\tpath\tspeaker\tstart\tend\tnote\n"
            "01\tv/a.mp4\tZoë\t0:00.5\t0:00:01.25\tok\nNA\tv/b.mp4\tnull\n",
            "utf-16",
        ),
        (
            "My clips,,\r\rpath, word, speaker, start, end,\r"
            '"v/a.mp4", "01", Zoë , "0,5", 1.25,\rv/b.mp4,NA,null,,,',
            "utf-8",
        ),
    ],
)
def test_manifests_as_spreadsheets_save_them(text, encoding, tmp_path):
    (tmp_path / "m.csv").write_bytes(text.encode(encoding))
    assert list_corpus(tmp_path / "m.csv") == [
        Entry(tmp_path / "v/b.mp4", "NA", "null"),
        Entry(tmp_path / "v/a.mp4", "01", "Zoë", 0.5, 1.25),
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"path,word\na.mp4,\nb.mp4,x\n,y\n", r"line 2: the word is empty\n.*line 4: the path is empty"),
        (b"path,word,end\na.mp4,x,soon\n", "line 2: end 'soon' is not a number"),
        (b'path,word,end\na.mp4,x,"1,250"\n', "ambiguous"),
        (b"path,word,start,end\na.mp4,x,2,1\n", "not after the start"),
        (b"path,word,speaker\na.mp4,x,s\nb.mp4,x,\n", "line 3: the speaker is empty"),
        (b"path,word\na.mp4,x,y\n", "3 cells"),
        (b'path,word\na.mp4,"x\nb.mp4,y\n', "quote"),
        (b"path,word,Word\na,b,c\n", "two columns"),
        (b"path,word,start (frame)\na,b,40\n", "name it start"),
        (b"path,word,start,stop_frame\na,b,1,40\n", "name it end"),
        (b"path,word,start,length\na,b,1,40\n", "name it duration"),
        (b"path,word,t1,t2\na,x,0,1\na,x,1,2\n", "lines 2 and 3 share a.*not read: t1, t2"),
        (b"path,word,start,t2\na,x,0,1\na,x,1,2\n", "not read: t2"),
        (b"path,word,start\na,x,0\na,y,1\n", "no start and end"),
        (b"file,word\na,b\n", "column named path"),
        (b"a.mp4,x\n", "no header"),
        (b"path,word\n", "no clips"),
        (b"path,word\na.mp4,caf\xe9\n", "UTF-8"),
    ],
)
def test_bad_manifests_name_the_cause(content, cause, tmp_path):
    (tmp_path / "m.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        list_corpus(tmp_path / "m.csv")


def test_grid_matches_alignments_by_speaker(tmp_path):
    make_files(tmp_path, "s1/bbaf2n.mpg", "s2/video/mpg_6000/bbaf2n.mpg", "s2/video/mpg_6000/lost.mpg")
    for speaker, start in (("s1", 27000), ("s2", 52000)):
        path = (
            make_files(tmp_path, f"alignments/{speaker}/bbaf2n.align") / f"alignments/{speaker}/bbaf2n.align"
        )
        path.write_text(f"0 {start} sil\n{start} 73000 bin\n73000 73500 sp\n")
    errors = []
    assert [(e.speaker, e.word, e.start, e.end) for e in list_corpus(tmp_path, errors)] == [
        ("s1", "bin", 1, 3),
        ("s2", "bin", 2, 3),
    ]
    assert len(errors) == 1 and "lost.align" in str(errors[0])


def test_original_grid_and_avletters_files(real_data):
    errors = []
    words = {entry.word: entry for entry in list_corpus(real_data / "grid-sentences", errors)}
    assert set(words) == {"bin", "blue", "at", "f", "two", "now"} and len(errors) == 9
    two = words["two"]
    assert read_clip(two.path, two.start, two.end).frames.equal(read_clip(two.path).frames[39:50])
    assert [clip[:2] for clip in list_labels(real_data / "avletters-mat")] == [("Anya", "A")] * 3


def test_avletters(tmp_path):
    make_files(tmp_path, "Lips/A1_Anya-lips.mat", "Lips/Z3_Bill-lips.mat", "Audio/mfcc/A1_Anya.mfcc")
    assert [clip[:2] for clip in list_labels(tmp_path)] == [("Anya", "A"), ("Bill", "Z")]


def test_miracl_skips_depth_maps(tmp_path):
    for take in ("dataset/F01/words/03/07", "dataset/M02/phrases/04/01"):
        make_files(tmp_path, f"{take}/depth_001.png")
        for frame in (1, 2):
            Image.new("RGB", (16, 12)).save(tmp_path / take / f"color_00{frame}.jpg")
    assert list_labels(tmp_path) == [("F01", "connection", "07"), ("M02", "thank you", "01")]
    assert len(read_clip(list_corpus(tmp_path)[0].path).frames) == 2
    shutil.copytree(tmp_path / "dataset", tmp_path / "cropped")
    with pytest.raises(InputError, match="one copy"):
        list_corpus(tmp_path)


def test_tulips_frames_share_a_directory(tmp_path):
    for level, name in enumerate(["Anthony11.00001", "Anthony11.00002", "Anthony12.00001", "Ben41.00001"]):
        Image.fromarray(np.full((75, 100), level, np.uint8)).save(tmp_path / name, "PPM")
    entries = list_corpus(tmp_path)
    assert [(e.speaker, e.word) for e in entries] == [("Anthony", "one"), ("Anthony", "one"), ("Ben", "four")]
    assert read_clip(entries[0].path).frames[:, 0, 0, 0].tolist() == [0, 1]
    assert len(set(map(compute_clip_digest, entries))) == 3


@pytest.mark.parametrize(
    ("names", "first", "second"),
    [
        ("start,stop", "0.1,0.3", "1,2"),
        ("Begin,End", "0.1,0.3", "1,2"),
        ("start,duration", "0.1,0.2", "1,1"),
        ("offset,duration", "0.1,0.2", "1,1"),
        ("xmin,xmax", "0.1,0.3", "1,2"),
        ("In,Out", "0.1,0.3", "1,2"),
        ("onset,offset", "0.1,0.3", "1,2"),
        ("from,to", "0:00.1,0:00.3", "0:01,0:02"),
        ("Begin Time (s),endTime", "0.1,0.3", "1,2"),
        ("start_ms,Stop (ms)", "100,300", "1000,2000"),
        ("start,end,duration", "0.1,0.3,60", "1,2,60"),
    ],
)
def test_time_column_aliases(names, first, second, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,word,{names}\na.mp4,x,{first}\na.mp4,y,{second}\n")
    assert [(e.start, e.end) for e in list_corpus(tmp_path / "m.csv")] == [(0.1, 0.3), (1, 2)]


def test_columns_that_describe_a_file_do_not_cut_it(tmp_path):
    (tmp_path / "m.csv").write_text(
        "path,word,duration,from,speaker_id\na.mp4,x,1.2,BBC,s\nb.mp4,y,1.3,ITV,t\n"
    )
    assert [(e.speaker, e.start, e.end) for e in list_corpus(tmp_path / "m.csv")] == [
        ("s", None, None),
        ("t", None, None),
    ]


def test_a_word_with_only_bad_rows_is_named(tmp_path):
    (tmp_path / "m.csv").write_text("path,word,end\na.mp4,x,1\nb.mp4,y,soon\n")
    errors = []
    assert len(list_corpus(tmp_path / "m.csv", errors)) == 1 and "the word 'y'" in errors[-1].cause


@pytest.mark.parametrize("speaker", ["", "anna/"])
def test_a_word_with_no_clips_is_reported(speaker, tmp_path):
    make_files(tmp_path, f"{speaker}yes/1.mp4", f"{speaker}no/.DS_Store", f"{speaker}notes/plan.txt")
    with pytest.raises(BadClipsError) as error_info:
        list_corpus(tmp_path)
    assert [str(error) for error in error_info.value.errors] == [
        f"{tmp_path / speaker / 'no'}: a word's directory with no clips in it"
    ]


def test_grid_pairs_speaker_directories_by_their_sentences(tmp_path):
    alignment_speakers = {5: 6, 6: 5, 7: 7, 10: 13, 13: None}
    for speaker, directory in alignment_speakers.items():
        for sentence in ("shared", *(f"{letter}{speaker}" for letter in "abc")):
            make_files(tmp_path, f"s{speaker}/{sentence}.mpg")
            if directory:
                name = f"alignments/s{directory}/{sentence}.align"
                (make_files(tmp_path, name) / name).write_text(f"5000 9000 by{speaker}\n")
    errors = []
    entries = list_corpus(tmp_path, errors)
    assert [(e.speaker, e.word) for e in entries] == [
        (f"s{n}", f"by{n}") for n in (5, 6, 7, 10) for _ in range(4)
    ]
    assert len(errors) == 4 and all(str(tmp_path / "s13") in str(error) for error in errors)


@pytest.mark.parametrize("column", ["subject", "Participant", "person", "subject_id", "Speaker Name"])
def test_speaker_column_aliases(column, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,word,{column}\na.mp4,x,1\nb.mp4,x,2\n")
    assert [entry.speaker for entry in list_corpus(tmp_path / "m.csv")] == ["1", "2"]


@pytest.mark.parametrize(
    ("inputs", "expected"),
    [
        (["c/s1", "c/s3"], [("s1", None), ("s3", None)]),
        (["anna/clips", "ben/clips"], [("anna/clips", None), ("ben/clips", None)]),
        (["c/train", "c/test"], [("speaker", "train"), ("speaker", "test")]),
        (["c/s1", "c/s1"], [("speaker", None)] * 2),
    ],
)
def test_separate_directories_keep_their_speakers_and_splits(inputs, expected, tmp_path):
    make_files(tmp_path, *(f"{name}/yes/1.mp4" for name in inputs))
    listings = assign_speakers([(tmp_path / name, list_corpus(tmp_path / name)) for name in inputs])
    assert [(entry.speaker, entry.split) for (entry,) in listings] == expected


@pytest.mark.parametrize("layout", ["{path},{word},{note}", "{note},{path},{word}", "{path};{note};{word}"])
@pytest.mark.parametrize(
    "notes",
    [
        ['"bit fast', "", "", ""],
        ["dark", '"', '"', '"'],  # ditto marks
        ['"bit fast', "ok", '"fine"', '5" away'],
        ['"two\nlines"', "", '"a, b; c\n\nd"', ""],  # valid cells
    ],
)
def test_stray_quotes_in_an_ignored_column_drop_no_rows(layout, notes, tmp_path):
    rows = [("path", "word", "note"), *((f"{i}.mp4", f"w{i}", note) for i, note in enumerate(notes))]
    lines = [layout.format(path=path, word=word, note=note) for path, word, note in rows]
    (tmp_path / "m.csv").write_text("\n".join(lines))
    assert list_corpus(tmp_path / "m.csv") == [Entry(tmp_path / f"{i}.mp4", f"w{i}") for i in range(4)]


@pytest.mark.parametrize("cut", ["1.1,14.85", "1.1,", ",1.485", ","])
def test_a_cut_that_covers_other_words_is_reported(cut, tmp_path):
    (tmp_path / "m.csv").write_text(f"path,word,start,end\na,x,0.1,0.5\na,x,{cut}\na,y,2,2.4\nb,y,,\n")
    errors = []
    assert [entry.end for entry in list_corpus(tmp_path / "m.csv", errors)] == [0.5, 2.4, None]
    (error,) = errors
    assert error.cause.startswith("line 3:") and "covers" in error.cause


def test_overlapping_cuts_and_the_words_of_a_phrase_are_accepted(tmp_path):
    rows = "a,x,0,0.6\na,y,0.4,1\na,y,0.45,0.95\na,lights on,2,3\na,on,2.7,3\nb,lights on,,\n"
    (tmp_path / "m.csv").write_text("path,word,start,end\n" + rows)
    assert len(list_corpus(tmp_path / "m.csv")) == 6


def test_subtitles_in_the_word_column_are_sentences_and_phrases_are_not(tmp_path):
    sentences = ["Bin blue, at F two now.", "bin it now"]
    labels = ["bin", "now", "now.", "turn it on", "Thank you.", "Thank you.", *sentences]
    rows = "".join(f'{index}.mp4,"{label}"\n' for index, label in enumerate(labels))
    (tmp_path / "m.csv").write_text("path,word\n" + rows)
    words = [entry.word for entry in list_corpus(tmp_path / "m.csv") if entry.word]
    assert words == ["bin", "now", "now", "Thank you.", "Thank you.", "turn it on"]
    assert [entry.text for entry in list_sentences(tmp_path / "m.csv")] == sentences


def test_extensionless_videos_are_clips(tmp_path, clean, encode):
    make_files(tmp_path, "yes/README")
    encode(tmp_path / "a.mkv", clean).rename(tmp_path / "yes/take1")
    assert list_labels(tmp_path) == [("speaker", "yes", "take1")]
