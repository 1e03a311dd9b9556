from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lipspline.data.corpora.entry import Entry
from lipspline.errors import InputError
from lipspline.experiments.splits import PROTOCOLS, TooFewClipsError, make_splits


def make_listing(takes, digests=None):
    """`takes[speaker][word]` clips, each named after its take."""
    entries = [
        Entry(Path(str(take)), f"w{word}", f"s{speaker}")
        for speaker, counts in enumerate(takes)
        for word, count in enumerate(counts)
        for take in range(count)
    ]
    return SimpleNamespace(entries=entries, digests=digests or [str(i) for i in range(len(entries))])


def iter_train_test_pairs(corpus, splits):
    """The training and test entries of every model that is fitted."""
    for block in splits.blocks:
        for masks in zip(block.train, block.test, strict=True):
            yield [[corpus.entries[clip] for clip in block.clips[mask]] for mask in masks]


def count_clips(entries):
    return Counter((entry.speaker, entry.word) for entry in entries)


PAPER = make_listing([[20] * 10] * 8)


def test_speaker_dependent_as_in_the_paper():
    splits = make_splits(PAPER, train_per_word=5, splits=3)
    assert [len(block.clips) for block in splits.blocks] == [200] * 8
    for train, test in iter_train_test_pairs(PAPER, splits):
        assert len({entry.speaker for entry in train + test}) == 1
        assert (list(count_clips(train).values()), list(count_clips(test).values())) == ([5] * 10, [15] * 10)


def test_multi_speaker_as_in_the_paper():
    for side in next(iter_train_test_pairs(PAPER, make_splits(PAPER, "multi-speaker", splits=1))):
        assert list(Counter(entry.word for entry in side).values()) == [80] * 10


@pytest.mark.parametrize(("fraction", "takes", "fits"), [(None, 10, 16), (1, 20, 8)])
def test_speaker_independent_as_in_the_paper(fraction, takes, fits):
    pairs = list(
        iter_train_test_pairs(
            PAPER, make_splits(PAPER, "speaker-independent", train_fraction=fraction, splits=2)
        )
    )
    assert len(pairs) == fits
    for train, test in pairs:
        (left_out,) = {entry.speaker for entry in test}
        assert len(test) == 200 and left_out not in {entry.speaker for entry in train}
        assert list(count_clips(train).values()) == [takes] * 70


def test_leave_one_take_out_with_uneven_takes():
    corpus = make_listing([[3, 2], [1, 3]])
    for take, (train, test) in enumerate(
        iter_train_test_pairs(corpus, make_splits(corpus, "leave-one-take-out"))
    ):
        assert test == [entry for entry in corpus.entries if entry.path.name == str(take)]
        assert len(train) + len(test) == 9
    assert take == 2


@settings(deadline=None, derandomize=True, max_examples=30)
@given(
    st.lists(st.lists(st.integers(4, 7), min_size=2, max_size=2), min_size=2, max_size=3),
    st.sampled_from([name for name in PROTOCOLS if name != "given"]),
    st.randoms(),
)
def test_duplicate_clip_is_never_in_both_train_and_test(takes, protocol, random):
    corpus = make_listing(takes)
    for copy, original in zip(*[iter(random.sample(range(len(corpus.digests)), 4))] * 2, strict=True):
        corpus.digests[copy] = corpus.digests[original]
    for block in make_splits(corpus, protocol, splits=5).blocks:
        for masks in zip(block.train, block.test, strict=True):
            train, test = ({corpus.digests[clip] for clip in block.clips[mask]} for mask in masks)
            assert train and test and not train & test


@pytest.mark.parametrize("protocol", list(PROTOCOLS)[:3])
def test_split_depends_only_on_seed_and_index(protocol):
    def draw_masks(splits, seed):
        return make_splits(PAPER, protocol, splits=splits, seed=seed).blocks[-1].train

    assert torch.equal(draw_masks(3, 1), draw_masks(9, 1)[:3])
    assert not torch.equal(draw_masks(3, 1), draw_masks(3, 2))


def test_every_clip_is_as_likely_to_train():
    (block,) = make_splits(make_listing([[8, 8]]), train_per_word=2, splits=4000).blocks
    assert (block.train.double().mean(0) - 0.25).abs().max() < 0.025


@pytest.mark.parametrize(("takes", "expected"), [(2, 1), (3, 2), (20, 10), (50, 10)])
def test_default_training_size(takes, expected):
    assert make_splits(make_listing([[takes, 50]])).train_per_word == expected


@pytest.mark.parametrize(
    ("takes", "options", "message"),
    [
        (
            [[6, 5], [6, 6]],
            {"train_per_word": 5},
            "needs 6 clips a word here, but 'w1' of speaker 's0' has 5",
        ),
        ([[1] * 9], {}, "'w4' has 1 and 4 more"),
        ([[4]], {}, "2 words"),
        ([[4, 4], [4]], {}, "'s1' says one word"),
        ([[4, 4]], {"protocol": "speaker-independent"}, "2 speakers"),
        ([[4, 4, 4], [4, 4]], {"protocol": "speaker-independent"}, "'w2'"),
        ([[2, 1], [2, 1]], {"protocol": "leave-one-take-out"}, "'w1'"),
    ],
)
def test_too_few_clips(takes, options, message):
    with pytest.raises(TooFewClipsError, match=message) as caught:
        make_splits(make_listing(takes), **options)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"protocol": "other"},
        {"train_per_word": 0},
        {"train_fraction": 1},
        {"train_fraction": float("nan")},
        {"train_fraction": 0.5, "train_per_word": 2},
        {"protocol": "leave-one-take-out", "train_per_word": 2},
        {"splits": 0},
        {"splits": 10**9},
        {"seed": -1},
    ],
)
def test_bad_settings(options):
    with pytest.raises(InputError):
        make_splits(PAPER, **options)


def test_adaptation_rotates_the_takes_of_the_new_speaker():
    corpus = make_listing([[3, 3]] * 2)
    block = make_splits(corpus, "adaptation").blocks[1]
    assert block.train[:, :6].all()
    assert torch.equal(block.train[:, 6:], torch.eye(3).bool().repeat(1, 2))
    assert torch.equal(block.test, ~block.train)
