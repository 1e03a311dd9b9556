"""Read clips stored as arrays: NumPy's .npy and .npz, and the .mat files of AVLetters."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from lipspline.data.media.frames import Frame, OpenClip
from lipspline.data.media.levels import Levels, find_levels
from lipspline.data.storage import limits
from lipspline.errors import InputError

_CHANNEL_COUNTS = (1, 3, 4)
_MIN_SIDE = 8
_NUMPY_ERROR = "truncated, damaged, or not plain NumPy arrays (pickles are not read)"


@contextmanager
def _translate_parser_errors(path: Path, cause: str = _NUMPY_ERROR) -> Iterator[None]:
    try:
        yield
    except (InputError, PermissionError, FileNotFoundError):
        raise
    except Exception as error:  # NumPy and SciPy raise a dozen types on a damaged file
        raise InputError(cause, path) from error


def list_npz_arrays(path: Path) -> list[str]:
    """The names of the arrays in an .npz file, without reading them."""
    with _translate_parser_errors(path), zipfile.ZipFile(path) as archive:
        limits.check_memory(path, sum(member.file_size for member in archive.infolist()))
        return [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]


def read_npz(path: Path) -> dict[str, np.ndarray]:
    names = list_npz_arrays(path)
    with _translate_parser_errors(path), np.load(path, allow_pickle=False) as archive:
        return {name: np.asarray(archive[name]) for name in names}


def _read_mat(path: Path) -> np.ndarray:
    from scipy.io import loadmat, whosmat  # slow to import, and only AVLetters needs it

    cause = "damaged, or not an AVLetters file with the arrays vid and siz"
    with _translate_parser_errors(path, cause), path.open("rb") as file:
        limits.check_memory(path, sum(math.prod(shape) for _, shape, _ in whosmat(file)))
        arrays = loadmat(file, variable_names=("vid", "siz"))
        height, width = map(int, arrays["siz"].ravel()[:2])
        return arrays["vid"].reshape(height, width, -1, order="F").transpose(2, 0, 1)


def _read_array(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The frames in their stored layout, and their times if the file has them."""
    if path.suffix.lower() == ".mat":
        return _read_mat(path), None
    if path.suffix.lower() == ".npy":
        with _translate_parser_errors(path):
            return np.lib.format.open_memmap(path, mode="r"), None
    arrays = read_npz(path)
    video_names = [name for name, array in arrays.items() if array.ndim >= 3]
    if len(video_names) != 1 and "frames" not in video_names:
        raise InputError(f"expected one array of frames, or one named frames; found {list(arrays)}", path)
    video = arrays["frames" if "frames" in video_names else video_names[0]]
    if "times" not in arrays and "fps" not in arrays:
        return video, None
    with _translate_parser_errors(path), np.errstate(all="ignore"):
        times = (arrays["times"] if "times" in arrays else np.arange(len(video)) / arrays["fps"]).astype(
            float
        )
    if times.shape != (len(video),) or not (np.isfinite(times).all() and (np.diff(times) > 0).all()):
        raise InputError(f"expected a positive fps, or {len(video)} increasing times", path)
    return video, times - times[:1]


def to_channels_last(path: Path | str, array: np.ndarray) -> np.ndarray:
    """View frames as `(T, H, W, C)`. An axis of size 1, 3 or 4 is taken as the channels."""
    video = array
    if video.ndim == 3:
        video = video[None] if video.shape[-1] in _CHANNEL_COUNTS else video[..., None]
    elif video.ndim == 4 and video.shape[1] in _CHANNEL_COUNTS:
        video = video.transpose(0, 2, 3, 1)
    if video.ndim != 4 or video.shape[-1] not in _CHANNEL_COUNTS or min(video.shape[1:3]) < _MIN_SIDE:
        raise InputError(f"expected (T, H, W), (T, H, W, C) or (T, C, H, W), received {array.shape}", path)
    return video[..., :3]


def _to_rgb(image: np.ndarray, levels: Levels) -> np.ndarray:
    if image.dtype != np.uint8:
        image = levels.to_grey_levels(image).round().clip(0, 255).astype(np.uint8)
    return np.broadcast_to(image, (*image.shape[:2], 3))


def open_array(path: Path, fps: float) -> OpenClip:
    array, times = _read_array(path)
    video = to_channels_last(path, array)
    limits.check_pixels(path, video.shape[2], video.shape[1])
    limits.check_frames(path, len(video))
    levels = find_levels(path, video)
    times = np.arange(len(video)) / fps if times is None else times
    frames = (Frame(time, partial(_to_rgb, image, levels)) for time, image in zip(times, video, strict=False))
    return OpenClip(frames, len(video), fps)
