"""Decode images and directories of frames."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from lipspline.data.media.frames import Frame, OpenClip
from lipspline.data.storage import limits
from lipspline.data.storage.paths import translate_os_errors
from lipspline.errors import InputError

_FORMATS = ("PNG", "JPEG", "PPM", "BMP", "TIFF", "WEBP")  # Pillow runs external programs for some others
_TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)  # of EXIF
_MAX_WIDTH_RATIO = 3  # an image that differs by more is a thumbnail or a stray file
_MAX_RESIZED_ASPECT_RATIO = 1.1  # between the aspect ratios of two frames


@contextmanager
def _open_image(path: Path) -> Iterator[Image.Image]:
    with translate_os_errors(path):
        limits.check_file(path)
        file = path.open("rb")
    try:
        with file, Image.open(file, formats=_FORMATS) as image:
            limits.check_pixels(path, *image.size)
            yield image
    except InputError:
        raise
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise InputError(f"over the limit of {limits.MAX_PIXELS:,} pixels", path) from error
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError("not an image, or truncated or damaged", path) from error


def read_image(path: Path) -> np.ndarray:
    """Read uint8 RGB `(H, W, 3)`, rotated by its EXIF tag. Alpha is dropped."""
    with _open_image(path) as image:
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            return np.repeat((np.asarray(image) >> 8).astype(np.uint8)[..., None], 3, -1)
        return np.asarray(image.convert("RGBA" if image.has_transparency_data else "RGB"))[..., :3]


def _read_size(path: Path) -> tuple[int, int]:
    """The upright width and height, from the header alone: a PNG's own `getexif` would decode it."""
    with _open_image(path) as image:
        is_transposed = Image.Image.getexif(image).get(ExifTags.Base.Orientation) in _TRANSPOSED_ORIENTATIONS
        return image.size[::-1] if is_transposed else image.size


def open_images(paths: Sequence[Path], fps: float) -> OpenClip:
    """Open frames that may differ in size, having been cropped one by one.

    Frames of one aspect ratio (faces) are resized to the first. Otherwise (tight lip crops, whose height
    follows the mouth's opening) each is centred, unscaled, on a common canvas, with its edges repeated.
    """

    @cache
    def choose_canvas() -> tuple[tuple[int, int], bool]:
        widths, heights = np.array(list(map(_read_size, paths))).T
        if widths.max() > _MAX_WIDTH_RATIO * widths.min():
            narrowest, widest = (
                f"{paths[i].name} is {widths[i]}" for i in (widths.argmin(), widths.argmax())
            )
            raise InputError(
                f"{narrowest} and {widest} pixels wide; expected frames of one clip", paths[0].parent
            )
        aspects = widths / heights
        should_resize = aspects.max() <= _MAX_RESIZED_ASPECT_RATIO * aspects.min()
        return (widths[0], heights[0]) if should_resize else (widths.max(), heights.max()), should_resize

    def read_frame(path: Path) -> np.ndarray:
        (width, height), should_resize = choose_canvas()
        image = read_image(path)
        if image.shape[:2] == (height, width):
            return image
        if should_resize:
            return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))
        margins = np.subtract((height, width, 3), image.shape)
        return np.pad(image, [(margin // 2, margin - margin // 2) for margin in margins], "edge")

    frames = (Frame(index / fps, partial(read_frame, path)) for index, path in enumerate(paths))
    return OpenClip(frames, len(paths), fps)
