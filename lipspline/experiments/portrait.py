"""A full-size video of a face, made from a photograph, for timing without a recording."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional as F

from lipspline.data.video import read_clip, write_video

SIZE, FPS = (1080, 1920), 30
_AMPLITUDE, _PERIOD_SECONDS = 40, 3  # of the horizontal motion, in pixels
_NOISE, _NOISE_FRAMES = 2, 5  # grey levels; without any, the video would be unusually cheap to decode


def write_portrait(path: Path, frame_count: int) -> None:
    """Write matplotlib's sample photo of Grace Hopper in motion. Still lips take as long to track."""
    from matplotlib.cbook import get_sample_data

    photo = read_clip(get_sample_data("grace_hopper.jpg", asfileobj=False)).frames
    photo = F.interpolate(
        photo.float(), (SIZE[0], SIZE[0] * photo.shape[3] // photo.shape[2]), mode="bilinear"
    )
    margin = SIZE[1] - photo.shape[3]
    scene = F.pad(photo, [margin // 2, margin - margin // 2, 0, 0], "replicate")
    noise = _NOISE * torch.randn(_NOISE_FRAMES, 1, 1, *SIZE, generator=torch.Generator().manual_seed(0))
    scenes = [(scene + each).clamp(0, 255).byte() for each in noise]

    def iter_frames() -> Iterator[Tensor]:
        for frame in range(frame_count):
            shift = round(_AMPLITUDE * math.sin(2 * math.pi * frame / (FPS * _PERIOD_SECONDS)))
            yield scenes[frame % _NOISE_FRAMES].roll(shift, -1)

    write_video(path, iter_frames(), FPS)
