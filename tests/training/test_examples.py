"""The examples, at their `--quick` sizes."""

import runpy
import sys
from importlib import import_module
from itertools import product
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from lipspline.data.dataset import Sample, collate
from lipspline.parallel.trainer import isolate_lightning

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(autouse=True)
def _examples_on_path(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run_example(monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), "--quick"])
        with isolate_lightning():
            runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.parametrize("kind", ["white", "babble"])
def test_digit_noise_has_requested_snr(kind):
    video = torch.zeros(8, 3, 8, 8)
    batch = collate([Sample(video, torch.zeros(8), 0, 0, torch.randn(size)) for size in (900, 500)])
    noise = import_module("digit_audio").Noise(torch.randn(4000)).add(batch, kind, -10).audio - batch.audio
    assert_close(noise.square().sum(1), 10 * batch.audio.square().sum(1))
    assert not noise[1, 500:].any()


def test_digit_example_reads_lips_better_than_chance(run_example, real_data):
    lines = run_example("audio_visual_digits.py", real_data / "grid-digits", real_data / "grid-sentences")
    accuracies = [float(value) for line in lines if "video only" in line for value in line.split()[3:]]
    assert len(accuracies) == 14 and min(accuracies) >= 50
    assert Path("audio_visual_digits.png").is_file()


def test_whisper_babble_has_requested_snr():
    pytest.importorskip("transformers")
    add_babble = import_module("whisper_lips").add_babble
    audio = torch.randn(8, 900) * torch.rand(8, 1)
    assert_close((add_babble(audio, -10) - audio).square().sum(1), 10 * audio.square().sum(1))
    assert torch.equal(add_babble(audio, torch.inf), audio)


@pytest.fixture
def whisper_example():
    transformers = pytest.importorskip("transformers")
    example = import_module("whisper_lips")
    try:
        transformers.WhisperConfig.from_pretrained(example.MODEL_NAME)
    except OSError:
        pytest.skip(f"{example.MODEL_NAME} cannot be downloaded")
    return example


def test_whisper_beam_scores_equal_teacher_forcing(whisper_example):
    slots = [["bin", "set"], ["blue", "green", "red"], ["now", "soon"]]
    whisper, states = whisper_example.FrozenWhisper(slots), torch.randn(10, 384)
    texts = [" ".join(words) for words in product(*slots)]
    expected = {text: -3 * float(whisper.compute_loss(states[None], [text])) for text in texts}
    hypotheses, scores = whisper.search(states, beam_size=12)
    assert dict(zip(hypotheses, scores.tolist(), strict=True)) == pytest.approx(expected, abs=1e-3)


def test_whisper_example_prints_four_systems(whisper_example, run_example, real_data):
    _, *rows = run_example("whisper_lips.py", real_data / "grid-s1")
    error_rates = torch.tensor([[float(cell) for cell in row.split()[-3:]] for row in rows])
    assert error_rates.shape == (4, 3)
    assert error_rates[0, 0] < error_rates[0, 2]
