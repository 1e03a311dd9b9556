"""The search and the resampling, against brute force."""

from itertools import product

import numpy as np
import pytest
import torch

from lipspline.search import viterbi
from lipspline.search.decision import MAX_REJECTED_FRACTION, fit_floor, fit_gain
from lipspline.search.frames import Frames, Lattice, resample_clips
from lipspline.words.sequences import FeatureSequence

FRAME_COUNT, WORD_COUNT = 9, 3
LATTICE = Lattice(0.04, 0, 1, (1, 2), ())


def make_problem(seed, device, batch_size=2):
    """A table of scores by recording, start, length and word; frames that hold their index; and a scorer."""
    table = torch.randn(batch_size, FRAME_COUNT, 3, WORD_COUNT, generator=torch.Generator().manual_seed(seed))
    features = torch.arange(FRAME_COUNT).expand(batch_size, -1)[..., None].float().to(device)
    frames = Frames(features, torch.ones_like(features[..., 0], dtype=torch.bool))

    def score_spans(block, spans):
        starts = block.features[spans.recording, spans.start, 0].long()
        return table.to(device)[spans.recording, starts, spans.stop - spans.start]

    return table, frames, score_spans


def iter_segmentations(span_count, first_frame=0):
    if not span_count:
        yield ()
        return
    for start, length in product(range(first_frame, FRAME_COUNT), LATTICE.lengths):
        if start + length <= FRAME_COUNT:
            for rest in iter_segmentations(span_count - 1, start + length):
                yield ((start, start + length), *rest)


def find_best_by_enumeration(table, slots):
    best_words = [table[..., list(slot)].amax(-1).tolist() for slot in slots]
    return max(
        (
            sum(scores[start][stop - start] for scores, (start, stop) in zip(best_words, spans, strict=True)),
            spans,
        )
        for spans in iter_segmentations(len(slots))
    )


@pytest.mark.parametrize(("seed", "block_size"), [(0, 256), (1, 2), (2, 1)])
def test_best_sentence_equals_enumeration(seed, block_size, device, monkeypatch):
    monkeypatch.setattr(viterbi, "BLOCK_STEP_COUNT", block_size)
    table, frames, score_spans = make_problem(seed, device)
    grammars = [[[[0, 1], [1, 2]], [[2], [0], [0, 1]]], [[[1]], [[0], [2]]]]
    paths = viterbi.find_best_paths(score_spans, LATTICE, viterbi.make_sentence_graph(grammars), frames)
    rows = torch.stack(paths.spans, 1).tolist()
    for recording, patterns in enumerate(grammars):
        expected = [find_best_by_enumeration(table[recording], slots) for slots in patterns]
        assert paths.pattern_scores[recording].tolist() == pytest.approx(
            [score for score, _ in expected], abs=1e-5
        )
        assert tuple((start, stop) for index, start, stop in rows if index == recording) == max(expected)[1]


def test_loop_graph_takes_any_number_of_words(device):
    table, frames, score_spans = make_problem(3, device, batch_size=1)
    paths = viterbi.find_best_paths(score_spans, LATTICE, viterbi.make_loop_graph([0, 2]), frames)
    score, spans = max(
        find_best_by_enumeration(table[0], [[0, 2]] * count) for count in range(FRAME_COUNT + 1)
    )
    assert float(paths.pattern_scores) == pytest.approx(score, abs=1e-5)
    assert tuple(zip(paths.spans.start.tolist(), paths.spans.stop.tolist(), strict=True)) == spans


def test_pattern_with_too_many_slots_has_no_path():
    _, frames, score_spans = make_problem(0, "cpu")
    graph = viterbi.make_sentence_graph([[[[0]] * (FRAME_COUNT + 1)]])
    assert viterbi.find_best_paths(score_spans, LATTICE, graph, frames).pattern_indices == [None, None]


def test_resampling_interpolates_short_gaps_and_masks_long_ones():
    times = torch.tensor([0.0, 0.03, 0.1, 0.15, 0.2, 0.9, 1.0])
    values, weights = torch.randn(7, 1), torch.tensor([1, 1, 0, 1, 1, 1, 1.0])
    frames = resample_clips(FeatureSequence(values[None], times[None], weights[None]), 0.05)
    expected_mask = torch.tensor([time <= 4 or time >= 18 for time in range(21)])
    expected = np.interp(0.05 * np.arange(21), times[weights > 0], values[weights > 0, 0])
    assert frames.visible_mask[0].tolist() == expected_mask.tolist()
    np.testing.assert_allclose(frames.features[0, expected_mask, 0], expected[expected_mask], atol=1e-5)


@pytest.mark.parametrize("gain", [0.1, 1.0])
def test_gain_recovers_the_temperature_of_the_labels(gain):
    scores = 2 / gain * torch.randn(4000, 5)
    labels = torch.multinomial((gain * scores).softmax(1), 1)[:, 0]
    assert fit_gain(scores, labels) == pytest.approx(gain, rel=0.15)


@pytest.mark.parametrize("count", [20, 400])
def test_floor_rejects_few_new_clips(count):
    fractions = [(torch.randn(500) < fit_floor(torch.randn(count))).float().mean() for _ in range(100)]
    assert 0 < torch.stack(fractions).mean() < 1.3 * MAX_REJECTED_FRACTION
