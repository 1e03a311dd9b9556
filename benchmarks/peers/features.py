"""The peers' features for each frame: DCT coefficients, edge histograms or MediaPipe's lip points."""

import functools
import json
import math
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from corpora import CACHE, fingerprint, list_corpus_clips
from scipy.fft import dctn
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, grid_sample, normalize

from lipspline.data.corpora.entry import Entry
from lipspline.data.storage.outputs import atomic_write
from lipspline.data.video import read_clip

WHOLE_FACES = ("grid-faces", "news")  # MediaPipe finds their mouths
VARIABLE_SCALE = ("news",)  # each clip's window is scaled by its mouth; other corpora have one size
OFF_CENTRE = ("names",)  # centring gains the peers 30 points there, but harms them on other crops
PATCH = 48, 64
WINDOW = 1.8, 1.4  # mouth widths horizontally and vertically
DIAGONALS = 9  # of the DCT: 45 coefficients
DIRECTIONS, EDGE_CELLS = 8, (6, 8)
_WORKER = Path(__file__).with_name("mediapipe_worker.py")


def run_mediapipe(
    python: str, paths: Sequence[Path], predecode: bool = False, repeats: int = 1, decoder: str = "PyAV"
) -> dict[str, Any]:
    """The answer of `mediapipe_worker.py`, run by the interpreter `python`."""
    settings = {"predecode": predecode, "repeats": repeats, "decoder": decoder}
    request = json.dumps({"paths": list(map(str, paths)), **settings})
    worker = subprocess.run([python, _WORKER], input=request, capture_output=True, text=True)
    if worker.returncode:
        sys.exit(f"MediaPipe failed under {python}:\n{worker.stderr}")
    return json.loads(worker.stdout)


@functools.cache
def load_lip_points(corpus: str, python: str | None) -> list[np.ndarray] | None:
    """MediaPipe's `(T, 40, 2)` for each clip; None if they are not cached and there is no `python`."""
    clips = list_corpus_clips(corpus)
    file = CACHE / f"{corpus}-mediapipe-{fingerprint(_WORKER, clips.digests)}.json"
    if not file.exists():
        if python is None:
            return None
        with atomic_write(file) as path:
            path.write_text(json.dumps(run_mediapipe(python, [e.path for e in clips.entries])["points"]))
    tracks = [np.array(points) for points in json.loads(file.read_text())]
    tracks = [np.where(np.isnan(points), np.nanmean(points, 0), points) for points in tracks]
    return [points[_get_frame_slice(entry)] for points, entry in zip(tracks, clips.entries, strict=True)]


def _get_frame_slice(entry: Entry) -> slice:
    """Those of its file's frames that its cut holds."""
    if not (entry.start or entry.end):
        return slice(None)
    stop = len(read_clip(entry.path, end=entry.end).times)
    return slice(stop - len(read_clip(entry.path, entry.start, entry.end).times), stop)


def _sample_window(grey: Tensor, centre: Tensor, size: Tensor) -> Tensor:
    """A patch of each of the frames `(T, H, W)`, at a steady `centre` and of `size`, both x, y in pixels."""
    steps = torch.meshgrid(*(torch.linspace(-0.5, 0.5, count) for count in PATCH[::-1]), indexing="xy")
    grid = (centre + size * torch.stack(steps, -1)) / (torch.tensor(grey.shape[:0:-1]) - 1) * 2 - 1
    return grid_sample(grey[None], grid[None].float(), padding_mode="border", align_corners=True)[0]


def centre_mouth(grey: Tensor) -> Tensor:
    """The part of a crop around the dark line between the lips."""
    mean, (height, width) = grey.mean(0), grey.shape[1:]
    local_mean = avg_pool2d(
        mean[None], (height // 4 * 2 + 1, 1), 1, (height // 4, 0), count_include_pad=False
    )
    dark = (local_mean[0] - mean).clamp_min(0) ** 2
    centre = torch.stack(
        [dark.sum(0) @ torch.arange(width).float(), dark.sum(1) @ torch.arange(height).float()]
    )
    return _sample_window(grey, centre / dark.sum(), torch.tensor([0.7 * width, 0.8 * height]))


@functools.lru_cache(maxsize=1)
def _load_mouth_crops(corpus: str, python: str | None) -> list[Tensor]:
    entries = list_corpus_clips(corpus).entries
    clips = (read_clip(entry.path, entry.start, entry.end).frames.float().mean(1) for entry in entries)
    if corpus not in WHOLE_FACES:
        return list(map(centre_mouth, clips) if corpus in OFF_CENTRE else clips)
    tracks = [torch.from_numpy(points) for points in load_lip_points(corpus, python)]
    widths = np.array([np.ptp(points[..., 0].numpy(), axis=1).mean() for points in tracks])
    if corpus not in VARIABLE_SCALE:
        widths[:] = np.median(widths)
    sizes = torch.from_numpy(widths)[:, None] * torch.tensor(WINDOW)
    return [
        _sample_window(grey, points.mean((0, 1)), size)
        for grey, points, size in zip(clips, tracks, sizes, strict=True)
    ]


def compute_dct_coefficients(grey: Tensor) -> np.ndarray:
    rows, columns = np.nonzero(np.add.outer(range(DIAGONALS), range(DIAGONALS)) < DIAGONALS)
    return dctn(grey.numpy(), axes=(1, 2), norm="ortho")[:, rows, columns]


def compute_edge_histograms(grey: Tensor) -> np.ndarray:
    gradient_y, gradient_x = torch.gradient(grey, dim=(1, 2))
    directions = torch.arange(DIRECTIONS)[:, None, None] * 2 * math.pi / DIRECTIONS
    angle_distances = (
        (torch.atan2(gradient_y, gradient_x)[:, None] - directions + math.pi) % (2 * math.pi) - math.pi
    ).abs()
    votes = torch.hypot(gradient_y, gradient_x)[:, None] * (
        1 - angle_distances * DIRECTIONS / (2 * math.pi)
    ).clamp_min(0)
    return normalize(adaptive_avg_pool2d(votes, EDGE_CELLS).sqrt().flatten(1)).numpy()


def list_feature_kinds(corpus: str, python: str | None) -> tuple[str, ...]:
    """Those that `corpus` allows. Whole faces have none without MediaPipe."""
    if corpus not in WHOLE_FACES:
        return "DCT", "edges"
    return ("DCT", "edges", "MediaPipe") if load_lip_points(corpus, python) else ()


@functools.cache
def load_peer_features(corpus: str, kind: str, python: str | None = None) -> list[np.ndarray]:
    """`(T, F)` for each clip. Appearance is less its mean over the clip, and lip points less their centre."""
    if kind == "MediaPipe":
        return [(p - p.mean(1, keepdims=True)).reshape(len(p), -1) for p in load_lip_points(corpus, python)]
    describe = {"DCT": compute_dct_coefficients, "edges": compute_edge_histograms}[kind]
    return [values - values.mean(0) for values in map(describe, _load_mouth_crops(corpus, python))]
