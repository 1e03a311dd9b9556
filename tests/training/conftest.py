"""Rendered videos whose audio follows the lips."""

import numpy as np
import pytest

from lipspline.data.media.encoding import AUDIO_SAMPLE_RATE, write_video
from lipspline.data.render import render_corpus

FPS = 25


def synthesise_audio(contours, delay_seconds=0.0):
    """One tone that follows the mouth's height, and one that follows its width."""
    sizes = (contours.amax(1) - contours.amin(1)).numpy().T
    times = np.arange(len(contours) * AUDIO_SAMPLE_RATE // FPS) / AUDIO_SAMPLE_RATE
    audio = np.zeros_like(times)
    for size, frequency in zip(sizes, (2000, 400), strict=True):
        level = np.interp(
            times - delay_seconds, np.arange(len(size)) / FPS, (size - size.mean()) / size.std()
        )
        audio += 0.02 * np.exp(level.clip(-2, 2)) * np.sin(2 * np.pi * frequency * times)
    return audio.astype(np.float32)


@pytest.fixture(scope="session")
def videos(tmp_path_factory):
    """A directory with `good/` videos of 5 s, and `bad/` ones that are named after their fault."""
    root = tmp_path_factory.mktemp("videos")
    corpus = render_corpus(1, 11, 5, 25, (64, 80))
    order = np.random.default_rng(0).permutation(55).reshape(11, 5)
    frames, contours = ([clips[row].flatten(0, 1) for row in order] for clips in corpus[:2])
    audio_tracks = {f"good/{index}": synthesise_audio(contours[index]) for index in range(7)} | {
        "bad/late": synthesise_audio(contours[7], delay_seconds=0.28),
        "bad/music": synthesise_audio(contours[0].roll(12, 0).flip(0)),
        "bad/silent": 0 * synthesise_audio(contours[9]),
        "bad/mute": None,
    }
    for video, (name, audio) in zip(frames, audio_tracks.items(), strict=True):
        write_video(root / f"{name}.mp4", video, FPS, None if audio is None else [audio])
    return root
