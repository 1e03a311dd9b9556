"""Infer which values of an array mean black and white. Frames are often saved normalised for a network."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from lipspline.errors import InputError

_MAX_OVERSHOOT = 0.1  # of resampling, as a fraction of the range from black to white
_SAMPLE_PIXELS = 4096
_MIN_DISTINCT_VALUES = 16  # fewer could all map to integers by chance
_INTEGER_TOLERANCE = 0.1  # grey levels; twice the rounding error of float16
_MAX_STANDARDISED_VALUE = 12  # no standardised pixel is larger, and no picture of 0 to 255 is so dark


class Levels(NamedTuple):
    """The stored values of black and of white: one number, or one for each of R, G and B."""

    black: float | np.ndarray
    white: float | np.ndarray

    def to_grey_levels(self, values: np.ndarray) -> np.ndarray:
        """From 0 to 255, not rounded."""
        return (values.astype(np.float32) - self.black) * (255 / (self.white - self.black))

    def contains(self, low: float, high: float) -> bool:
        black, white = np.min(self.black), np.max(self.white)
        margin = _MAX_OVERSHOOT * (white - black)
        return bool(black - margin <= low and high <= white + margin)


_UINT8, _UNIT, _SIGNED = Levels(0, 255), Levels(0, 1), Levels(-1, 1)
_UINT16 = tuple(Levels(0, 2**bits - 1) for bits in (8, 10, 12, 14, 16))  # cameras use only some of the bits
_MEANS_AND_DEVIATIONS = (  # coarser steps first, because a finer scale may map the same values to integers
    (0.421, 0.165),  # LRW
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),  # ImageNet
    ((0.43216, 0.394666, 0.37645), (0.22803, 0.22145, 0.216989)),  # Kinetics
    (0.45, 0.225),  # Kinetics, in PyTorchVideo
    ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),  # CLIP
    (0.5, 0.5),
    (0.0, 1.0),
    (0.5, 1.0),
)
_NORMALISATIONS = [
    Levels(-np.array(mean) / std, (1 - np.array(mean)) / std) for mean, std in _MEANS_AND_DEVIATIONS
]


def find_levels(path: Path, video: np.ndarray) -> Levels:
    """The levels of frames `(T, H, W, C)` of any numeric dtype."""
    if video.dtype == np.uint8 or video.size == 0:
        return _UINT8
    if video.dtype.kind not in "uif":
        raise InputError(f"expected pixels that are numbers, received {video.dtype}", path)
    low, high = float(video.min()), float(video.max())
    candidates = list(_UINT16) if video.dtype == np.uint16 else [_UINT8]
    if video.dtype.kind == "f":
        candidates = _list_float_levels(video, low, high) if np.isfinite([low, high]).all() else []
    if levels := next((levels for levels in candidates if levels.contains(low, high)), None):
        return levels
    cause = f"expected pixels from 0 to 1, -1 to 1 or 0 to 255, received {low:g} to {high:g}"
    raise InputError(f"{cause}; save the frames before they are normalised", path)


def _list_float_levels(video: np.ndarray, low: float, high: float) -> list[Levels]:
    """Candidates, the most probable first."""
    pixels = video[len(video) // 2].reshape(-1, video.shape[-1])
    pixels = pixels[:: max(1, len(pixels) // _SAMPLE_PIXELS)]
    # Undoing the true normalisation gives integers, unless the frames were resampled afterwards.
    normalisations = _NORMALISATIONS if len(np.unique(pixels)) >= _MIN_DISTINCT_VALUES else []
    candidates = [levels for levels in normalisations if _are_integers(levels.to_grey_levels(pixels))]
    candidates += [_UNIT, _SIGNED]
    if high > _MAX_STANDARDISED_VALUE or _are_integers(pixels):
        candidates.append(_UINT8)
    # A wrong guess changes only the contrast of grey frames, but the hue of coloured ones.
    if max(-low, high) <= _MAX_STANDARDISED_VALUE and low < high and (pixels == pixels[:, :1]).all():
        candidates += [_NORMALISATIONS[0], Levels(low, high)]
    return candidates


def _are_integers(values: np.ndarray) -> bool:
    return bool(np.abs(values - values.round()).max() < _INTEGER_TOLERANCE)
