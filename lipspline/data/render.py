"""A synthetic corpus of talking mouths with known contours, for the demo, the tests and the benchmarks."""

import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lipspline.conventions import DEFAULT_FPS, RING_POINT_COUNT, Progress
from lipspline.data.corpora.synthetic.articulation import SpeakingStyle, articulate_word, get_word_name
from lipspline.data.corpora.synthetic.drawing import Face, compute_lip_contours, draw_frames, sample_face
from lipspline.errors import InputError

_NOISE_STD = 0.008  # sensor noise, as a fraction of white
_GOLDEN_RATIO_STEP = 0.618034  # steps of this size spread any number of speakers over the skin tones


class RenderedClip(NamedTuple):
    video: Tensor  # (T, 3, H, W) uint8
    contours: Tensor  # (T, 28, 2) pixels: the outer ring, then the inner
    word: str
    speaker: str
    take: int  # from 1


class RenderedCorpus(NamedTuple):
    video: Tensor  # (N, T, 3, H, W) uint8
    contours: Tensor  # (N, T, 28, 2)
    words: tuple[str, ...]  # of each clip
    speakers: tuple[str, ...]  # of each clip


def _sample_placement(face: Face, frames: int, size: tuple[int, int], rng: np.random.Generator) -> np.ndarray:
    """`(frames, 4)` for `draw_frames`: each take is framed a little differently, and the head drifts."""
    height, width = size
    scale = face.size * min(width, 1.25 * height)
    phase = np.linspace(0, 1, frames)[:, None] * rng.uniform(2, 6, 4) + rng.uniform(0, 2 * np.pi, 4)
    offset = np.array([0.08, 0.06, 0.03, 0.03]) * (rng.normal(size=4).clip(-2, 2) + 0.3 * np.sin(phase))
    return np.array([(width - 1) / 2, 0.47 * height, scale, 0]) + offset * [scale, scale, scale, 1]


def _sample_lighting(width: int, rng: np.random.Generator) -> np.ndarray:
    """Gains `(3, 1, width)`: brightness, a colour cast, and light from one side."""
    side = 1 + rng.normal(0, 0.05) * np.linspace(-1, 1, width)
    return rng.uniform(0.86, 1.05) * rng.normal(1, 0.015, (3, 1, 1)) * side


def _sample_speaker(seed: int, index: int) -> tuple[Face, SpeakingStyle]:
    rng = np.random.default_rng([seed, index + 1])
    return sample_face(rng, (0.15 + _GOLDEN_RATIO_STEP * (index + seed)) % 1), SpeakingStyle.sample(rng)


def render_recording(
    words: Sequence[str], frames: int = 30, size: tuple[int, int] = (90, 110), seed: int = 0
) -> Tensor:
    """uint8 `(T, 3, H, W)`: the first speaker says `words` in one take, with `frames` for each."""
    face, style = _sample_speaker(seed, 0)
    rng = np.random.default_rng([seed, 0, len(words)])
    poses = np.concatenate([articulate_word(word, style, frames, rng) for word in words])
    pose, placement, lighting = (
        torch.tensor(array, dtype=torch.float32)
        for array in (
            poses,
            _sample_placement(face, len(poses), size, rng),
            255 * _sample_lighting(size[1], rng),
        )
    )
    video = draw_frames(face, pose, placement, size) * lighting
    noise = torch.from_numpy(255 * _NOISE_STD * rng.standard_normal(video.shape, np.float32))
    return (video + noise).round().clamp(0, 255).to(torch.uint8)


def render_clips(
    speakers: int,
    words: int,
    takes: int,
    frames: int = 30,
    size: tuple[int, int] = (90, 110),
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> Iterator[RenderedClip]:
    """Yield the corpus one clip at a time, by speaker, word and take. `size` is height, width.

    A clip depends only on the seed and its own speaker, word and take, so a larger corpus contains a smaller.
    Devices agree to within a grey level.
    """
    if min(speakers, words, takes, frames, *size) < 1 or seed < 0:
        raise InputError("a rendered corpus needs counts and sizes of at least 1, and a seed of at least 0")
    to_tensor = partial(torch.tensor, dtype=torch.float32, device=device)
    # Fresh noise would cost as much as drawing the mouth, so each clip takes a slice of one pool.
    shape = (frames, 3, *size)
    value_count = int(np.prod(shape))
    noise_pool = to_tensor(
        255 * _NOISE_STD * np.random.default_rng([seed]).standard_normal(2 * value_count, np.float32) + 0.5
    )
    for speaker in range(speakers):
        face, style = _sample_speaker(seed, speaker)
        face = face._replace(skin=face.skin.to(device), palette=face.palette.to(device))
        for word, take in itertools.product(range(words), range(1, takes + 1)):
            rng = np.random.default_rng([seed, speaker + 1, word, take])
            pose = to_tensor(articulate_word(get_word_name(word), style, frames, rng))
            placement, lighting = (
                to_tensor(_sample_placement(face, frames, size, rng)),
                to_tensor(255 * _sample_lighting(size[1], rng)),
            )
            noise = noise_pool.narrow(0, int(rng.integers(value_count)), value_count).view(shape)
            video = draw_frames(face, pose, placement, size).mul_(lighting).add_(noise).clamp_(0, 255).byte()
            contours = compute_lip_contours(face, pose, placement)
            yield RenderedClip(video, contours, get_word_name(word), f"s{speaker + 1}", take)


def render_corpus(
    speakers: int,
    words: int,
    takes: int,
    frames: int = 30,
    size: tuple[int, int] = (90, 110),
    seed: int = 0,
    device: torch.device | str = "cpu",
) -> RenderedCorpus:
    """All of `render_clips` at once. The paper's 8 x 10 x 20 clips take 1.4 GB."""
    count = speakers * words * takes
    video = torch.empty(count, frames, 3, *size, dtype=torch.uint8, device=device)
    contours = torch.empty(count, frames, 2 * RING_POINT_COUNT, 2, dtype=torch.float32, device=device)
    labels = []
    for index, clip in enumerate(render_clips(speakers, words, takes, frames, size, seed, device)):
        video[index], contours[index] = clip.video, clip.contours
        labels.append((clip.word, clip.speaker))
    return RenderedCorpus(video, contours, *zip(*labels, strict=True))


def write_corpus(
    directory: str | Path,
    speakers: int,
    words: int,
    takes: int,
    frames: int = 30,
    size: tuple[int, int] = (90, 110),
    seed: int = 0,
    device: torch.device | str = "cpu",
    fps: float = DEFAULT_FPS,
    progress: Progress | None = None,
    overwrite: bool = False,
) -> dict[Path, Tensor]:
    """Write `directory/speaker/word/takeNN.mp4`; return each file's contours `(T, 28, 2)` on the CPU."""
    from lipspline.data.media.encoding import write_video  # rendering alone does not need PyAV

    contours = {}
    for clip in render_clips(speakers, words, takes, frames, size, seed, device):
        path = Path(directory, clip.speaker, clip.word, f"take{clip.take:02}.mp4")
        write_video(path, clip.video, fps, overwrite=overwrite)
        contours[path] = clip.contours.cpu()
        if progress:
            progress(len(contours), speakers * words * takes)
    return contours
