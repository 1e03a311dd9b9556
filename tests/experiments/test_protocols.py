"""The protocols that draw nothing at random: `given` and `consecutive`."""

import os
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from lipspline import FeatureSet, InputError, evaluate
from lipspline.data.corpora.entry import Entry
from lipspline.experiments.datamodule import ClipDataModule
from lipspline.experiments.splits import make_splits


def make_listing(entries):
    return SimpleNamespace(entries=entries, digests=[f"{n:04}" for n in range(len(entries))])


def make_entries(words="ab", count=6, speaker="s", splits=None):
    return [
        Entry(Path(f"{speaker}{word}{take}"), word, speaker, split=splits and splits[take])
        for word in words
        for take in range(count)
    ]


def make_features(entries):
    rng = np.random.default_rng(0)
    waves = [np.sin(np.linspace(0, 3, 20)[:, None] * [1, 2, 3] * (ord(e.word) - 96)) for e in entries]
    return FeatureSet.from_sequences([w + 0.05 * rng.normal(size=w.shape) for w in waves], entries=entries)


def test_windows_of_takes_cover_each_word_from_first_to_last():
    (block,) = make_splits(make_listing(make_entries(count=34)), "consecutive", 5).blocks
    for row, first in zip(block.train, (0, 5, 10, 15, 20, 25, 29), strict=True):
        assert row.nonzero()[:, 0].tolist() == [word + first + n for word in (0, 34) for n in range(5)]
    assert block.test.equal(~block.train)


def test_windows_keep_speakers_apart_and_allow_for_uneven_words():
    entries = make_entries("a", 4) + make_entries("b", 8) + make_entries("ab", 4, "t")
    first_block, second_block = make_splits(make_listing(entries), "consecutive", 2).blocks
    assert [row.nonzero()[:, 0].tolist() for row in first_block.train] == [[0, 1, 4, 5], [2, 3, 8, 9]]
    assert second_block.clips.tolist() == list(range(12, 20))
    assert evaluate(make_features(entries), protocol="consecutive", train_per_word=2).accuracy == 1


def test_the_given_split_is_tested_and_validation_clips_take_no_part():
    entries = make_entries(splits=["train", "trainval", "pretrain", "dev", "test", "test"])
    (block,) = make_splits(make_listing(entries), "given").blocks
    assert block.clips[block.train[0]].tolist() == [0, 1, 2, 6, 7, 8]
    assert block.clips[block.test[0]].tolist() == [4, 5, 10, 11]
    result = evaluate(make_features(entries), protocol="given")
    assert result.confusion.tolist() == [[2, 0], [0, 2]]
    data = ClipDataModule([replace(entry, word="", text="a b") for entry in entries], "given")
    assert (data.val_set.indices, data.test_set.indices) == ([3, 9], [4, 5, 10, 11])


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        (make_entries(), "column named split"),
        (make_entries(count=2, splits=["train", "fold1"]), "sa1: its split is 'fold1'"),
        (make_entries(count=2, splits=["train", None]), "sa1: it is in no split"),
        (make_entries(count=2, splits=["train", "train"]), "no test clips"),
        (
            make_entries("a", 1, splits=["train"]) + make_entries("b", 1, splits=["test"]),
            "no training clips of 'b'",
        ),
    ],
)
def test_a_given_split_that_cannot_be_used(entries, cause):
    with pytest.raises(InputError, match=cause):
        make_splits(make_listing(entries), "given")


def test_sentences_are_split_as_takes_of_one_word(tmp_path):
    for clip in range(10):
        np.save(tmp_path / f"{clip}.npy", np.full((4, 8, 8), clip, np.uint8))
    data = ClipDataModule(tmp_path, val_per_word=1)
    assert [len(part) for part in (data.train_set, data.val_set, data.test_set)] == [7, 1, 2]


def test_report_is_written_when_stdout_is_closed(tmp_path, monkeypatch):
    from lipspline.cli import main

    make_features(make_entries()).save(tmp_path / "f")
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, monkeypatch.context() as patch:  # noqa: PTH123
        patch.setattr(sys, "stdout", closed)
        patch.setattr(sys, "stderr", sys.stderr)  # typer wraps both when the pipe breaks
        with pytest.raises(SystemExit):
            main(["evaluate", str(tmp_path / "f"), "--splits", "2", "--report", str(tmp_path / "r.html")])
        with open(os.devnull, "w") as null:  # noqa: PTH123
            os.dup2(null.fileno(), writing)  # so that what is left in the buffer can be flushed
    assert "</html>" in (tmp_path / "r.html").read_text()
