import pytest
import torch
from torch.testing import assert_close

from lipspline.words.endpoints import find_endpoints, normalise_time
from lipspline.words.sequences import make_sequences


def make_word(times):
    """(1, T, 2): at rest but for a movement from 0.5 s to 1.3 s."""
    phase = ((times - 0.5) / 0.8).clamp(0, 1) * torch.pi
    return torch.stack([phase.sin(), (2 * phase).sin()], -1)[None]


def get_endpoints(*args, **kwargs):
    return [x.item() for x in find_endpoints(make_sequences(*args, **kwargs))]


@pytest.mark.parametrize("rate", [24, 30, 60, None])
def test_finds_the_word_at_any_frame_rate(rate):
    times = torch.arange(2 * rate) / rate if rate else (0.01 + 0.04 * torch.rand(70)).cumsum(0)
    assert get_endpoints(make_word(times), times=times[None]) == pytest.approx([0.5, 1.3], abs=0.05)


def test_endpoints_are_invariant_to_units_and_to_noisy_or_constant_features():
    features = make_word(torch.arange(50) / 25)
    extra = torch.stack([1e3 * torch.randn(1, 50), torch.full((1, 50), 0.3)], -1)
    other = torch.cat([features * torch.tensor([1e-3, 50]) + 1, extra], -1)
    assert get_endpoints(other) == pytest.approx(get_endpoints(features), abs=0.041)


def test_clip_that_moves_throughout_is_not_trimmed():
    assert get_endpoints(torch.arange(6.0).view(1, 6, 1)) == pytest.approx([0, 0.2])


def test_still_single_frame_and_empty_clips():
    clips = normalise_time(make_sequences(torch.ones(3, 5, 2), torch.tensor([5, 1, 0])))
    assert_close(clips.times, torch.tensor([[0, 0.25, 0.5, 0.75, 1], [0.5, 0, 0, 0, 0], [0, 0, 0, 0, 0]]))
    assert clips.weights.sum(1).tolist() == [5, 1, 0]


def test_missing_frames_are_not_movement():
    features = make_word(torch.arange(50) / 25) + 5
    damaged = features.clone()
    damaged[0, [0, 4, 20, 45, 49]] = torch.nan
    assert get_endpoints(damaged) == get_endpoints(features)


def test_silence_is_trimmed_only_with_endpoints():
    clips = make_sequences(make_word(torch.arange(50) / 25))
    trimmed, untrimmed = normalise_time(clips), normalise_time(clips, endpoints=False)
    assert_close(untrimmed.times[0], torch.linspace(0, 1, 50))
    valid_times = trimmed.times[trimmed.weights > 0]
    assert 18 <= len(valid_times) <= 22
    assert_close(valid_times, torch.linspace(0, 1, len(valid_times)))
