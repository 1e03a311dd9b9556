"""The audio stream of the digit recogniser: noise augmentation, and a small network."""

import math
from pathlib import Path

import torch
from torch import Tensor, nn

from lipspline import InputError, SplinePooling
from lipspline.data.dataset import Batch
from lipspline.data.video import read_audio

SAMPLE_RATE, WINDOW_SIZE, HOP_SIZE, MEL_COUNT = 16_000, 512, 160, 40
CLEAN = math.inf  # dB
TALKER_COUNT = 8  # Simultaneous talkers in the babble.


def load_babble_sources(directory: Path, excluded_stem: str) -> tuple[Tensor, Tensor]:
    """Speech for the training babble and for the test babble. No recording is in both."""
    paths = sorted(path for path in directory.iterdir() if path.stem != excluded_stem)
    if len(paths) < 2:
        raise InputError(f"{directory}: babble needs at least 2 recordings, found {len(paths)}")
    speech = [audio / audio.std() for audio in (read_audio(path, SAMPLE_RATE) for path in paths)]
    return torch.cat(speech[::2]), torch.cat(speech[1::2])


class Noise:
    """Adds white noise, or babble mixed from `speech`, at a signal-to-noise ratio in dB over each clip."""

    KINDS = ("white", "babble")

    def __init__(self, speech: Tensor) -> None:
        self.speech = speech

    def add(self, batch: Batch, kind: str, snr: float | Tensor) -> Batch:
        clip_count, sample_count = batch.audio.shape
        if kind == "white":
            noise = torch.randn_like(batch.audio)
        else:
            excerpts = self.speech.unfold(0, sample_count, 1)
            noise = excerpts[torch.randint(len(excerpts), (TALKER_COUNT, clip_count))].sum(0).to(batch.audio)
        noise = noise * (torch.arange(sample_count, device=noise.device) < batch.audio_lengths[:, None])
        gain = batch.audio.norm(dim=1) / noise.norm(dim=1) * 10 ** (-snr / 20)
        return batch._replace(audio=batch.audio + gain[:, None] * noise)

    def add_at_random_snr(self, batch: Batch) -> Batch:
        """One clip in ten stays clean; the others get from -12 to 25 dB, mostly in the lower half."""
        draws = torch.rand(2, len(batch.audio), device=batch.audio.device)
        snr = (-12 + 37 * draws[0] ** 1.5).where(draws[1] > 0.1, CLEAN)
        white, babble = (self.add(batch, kind, snr).audio for kind in self.KINDS)
        return batch._replace(audio=white.where(torch.rand_like(draws[0])[:, None] < 0.4, babble))


def make_mel_filters() -> Tensor:
    """Triangular filters `(MEL_COUNT, WINDOW_SIZE / 2 + 1)`, evenly spaced in mels."""
    mels = (torch.linspace(0, SAMPLE_RATE / 2, WINDOW_SIZE // 2 + 1) / 700).log1p()
    position = mels / mels[-1] * (MEL_COUNT + 1)
    return (1 - (position - torch.arange(1, MEL_COUNT + 1)[:, None]).abs()).relu()


def augment_spectra(mels: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Spectra `(B, MEL_COUNT, T)` trimmed, time-stretched and with one band masked; and their new lengths."""
    start, end, speed, band = torch.rand(4, len(mels), 1, device=mels.device)
    start, speed = 8 * start, 0.8 + 0.4 * speed
    frames = start + speed * torch.arange(mels.shape[2], device=mels.device)
    mels = mels.gather(2, frames.long().clamp_max(mels.shape[2] - 1)[:, None].expand_as(mels))
    band_mask = (torch.arange(MEL_COUNT, device=mels.device) - MEL_COUNT * band).abs() < 3
    return mels * ~band_mask[..., None], ((lengths[:, None] - start - 8 * end) / speed)[:, 0].long()


class AudioStream(nn.Module):
    """Log mel spectra, three convolutions in time, spline pooling and a linear classifier."""

    def __init__(self, word_count: int, width: int = 96) -> None:
        super().__init__()
        self.register_buffer("window", torch.hann_window(WINDOW_SIZE))
        self.register_buffer("filters", make_mel_filters())
        self.standardise = nn.BatchNorm1d(MEL_COUNT)
        layers: list[nn.Module] = []
        for input_size, stride in ((MEL_COUNT, 2), (width, 2), (width, 1)):
            layers += [
                nn.Conv1d(input_size, width, 5, stride, 2, bias=False),
                nn.BatchNorm1d(width),
                nn.ReLU(),
            ]
        self.convolutions, self.pool = nn.Sequential(*layers), SplinePooling(order=2, knots=1, smoothing=0.3)
        self.classify = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(3 * width, word_count))

    def forward(self, batch: Batch) -> Tensor:
        audio = batch.audio * (batch.audio_lengths.sqrt() / batch.audio.norm(dim=1))[:, None]
        spectra = torch.stft(audio, WINDOW_SIZE, HOP_SIZE, window=self.window, return_complex=True)
        mels = (self.filters @ (spectra.real.square() + spectra.imag.square()) + 0.1).log()
        mels, lengths = self.standardise(mels), batch.audio_lengths // HOP_SIZE
        if self.training:
            mels, lengths = augment_spectra(mels, lengths)
        return self.classify(self.pool(self.convolutions(mels).mT, lengths // 4 + 1))
