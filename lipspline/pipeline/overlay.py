"""Draw lip contours and recognised words on frames: as a video, a still, or a contact sheet of mouths."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from functools import cache
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from lipspline.conventions import RING_POINT_COUNT
from lipspline.data.media import encoding
from lipspline.data.media.containers import has_audio, iter_audio_chunks
from lipspline.data.storage.outputs import OVERLAY_COMMENT, check_output, open_output
from lipspline.data.transcripts import Word
from lipspline.data.video import read_frames
from lipspline.errors import InputError
from lipspline.parallel.threads import prefetch_in_thread

RING_COLOURS = ((0, 255, 120), (255, 225, 0))  # outer, inner
SPAN_COLOUR = (70, 160, 255)
_MIN_VIDEO_SIDE = 400  # pixels; a video whose longer side is shorter is enlarged
_FONT_SIZE = 0.08  # as a fraction of the picture's shorter side
_CAPTION_HOLD_SECONDS = 0.3  # after a word's end
_TIMELINE_SECONDS = 4.0  # across the picture's width
_LINE_WIDTH, _MIN_LINE_PIXELS = 1 / 80, 2  # the first in mouth widths
_SUPERSAMPLING = 3  # of a tile, because Pillow does not anti-alias lines
_TILE_MOUTH_WIDTHS = 1.7
_NONCHARACTER = 0xFDD0

Edges = tuple[float, float, float, float]  # left, top, right, bottom, from the image's outer corner


@contextmanager
def _open_drawing(region: np.ndarray) -> Iterator[ImageDraw.ImageDraw]:
    """Draw in place on a slice of an image. Handing Pillow a whole frame costs more than encoding it."""
    picture = Image.fromarray(region)
    yield ImageDraw.Draw(picture)
    region[...] = np.asarray(picture)


def draw_contours(
    image: np.ndarray, contour: Tensor, size: tuple[int, int], box: Edges | None = None
) -> np.ndarray:
    """The `box` of a uint8 `image` `(H, W, 3)` at `size` (width, height), with `contour` `(14 or 28, 2)`."""
    if contour.shape not in ((RING_POINT_COUNT, 2), (2 * RING_POINT_COUNT, 2)):
        raise InputError(f"expected shape (14, 2) or (28, 2), received {tuple(contour.shape)}", "contour")
    height, width, _ = image.shape
    needs_resize = box or size != (width, height)
    image = np.array(
        Image.fromarray(image).resize(size, Image.Resampling.BICUBIC, box) if needs_resize else image
    )
    left, top, right, bottom = box or (0, 0, width, height)
    scale = np.array(size) / (right - left, bottom - top)
    points = ((contour.float().numpy(force=True) + 0.5 - (left, top)) * scale - 0.5).round()
    if np.isfinite(points).all():
        thickness = max(_MIN_LINE_PIXELS, round(float(np.ptp(points[:, 0])) * _LINE_WIDTH))
        corners = np.stack([points.min(0) - thickness, points.max(0) + thickness])
        (left, top), (right, bottom) = corners.clip(0, np.array(size) - 1).astype(int)
        rings = (points - (left, top)).reshape(-1, RING_POINT_COUNT, 2)
        with _open_drawing(image[top : bottom + 1, left : right + 1]) as drawing:
            for ring, colour in zip(rings, RING_COLOURS, strict=False):
                drawing.line([*map(tuple, ring), tuple(ring[0])], colour, thickness, joint="curve")
    return image


@cache
def _choose_font(text: str) -> tuple[str, str]:
    """The path of a font that covers `text`, and the text to draw: its code points if no font does."""
    from matplotlib import font_manager, ft2font, get_data_path  # slow to import

    def has_glyphs(font_path: str) -> bool:
        with suppress(OSError, RuntimeError):  # an unreadable font
            font = ft2font.FT2Font(font_path)
            is_placeholder = font.get_char_index(_NONCHARACTER)  # Last Resort has a box for every code point
            return (
                font.scalable and not is_placeholder and all(font.get_char_index(ord(char)) for char in text)
            )
        return False

    default_path = f"{get_data_path()}/fonts/ttf/DejaVuSans.ttf"
    if has_glyphs(default_path):
        return default_path, text
    if system_path := next(filter(has_glyphs, sorted(font_manager.findSystemFonts())), None):
        return system_path, text
    return default_path, "".join(char if char.isascii() else f"U+{ord(char):04X} " for char in text).strip()


_load_font = cache(ImageFont.truetype)


def _draw_word(drawing: ImageDraw.ImageDraw, x: float, y: float, word: str, suffix: str, size: int) -> None:
    """`x` is the centre of the text, and `y` its lower edge."""
    font_path, text = _choose_font(word)
    font = _load_font(font_path, size)
    drawing.text((x, y), text + suffix, "white", font, "md", stroke_width=1 + size // 12, stroke_fill="black")


def draw_caption(image: np.ndarray, words: Sequence[Word], time: float) -> None:
    """Draw the current one of the sorted `words` and its probability on `image`, above a scrolling timeline.

    On the timeline, each word is a bar as wide as its span and filled as high as its probability.
    """
    height, width, _ = image.shape
    size = max(2, round(min(height, width) * _FONT_SIZE))
    strip = image[-3 * size :]
    bottom, top = len(strip) - 1, len(strip) - size
    strip[top:] //= 3
    first = bisect_left(words, time - _TIMELINE_SECONDS / 2, key=lambda word: word.end)
    stop = bisect_right(words, time + _TIMELINE_SECONDS / 2, key=lambda word: word.start)
    started_words = [word for word in words[first:stop] if word.start <= time]
    with _open_drawing(strip) as drawing:
        for word in words[first:stop]:
            left, right = (width * (0.5 + (t - time) / _TIMELINE_SECONDS) for t in (word.start, word.end))
            drawing.rectangle((left, bottom - word.probability * (size - 1), right, bottom), SPAN_COLOUR)
            drawing.rectangle((left, top, right, bottom), outline="white")
            _draw_word(drawing, (left + right) / 2, bottom - size / 8, word.word, "", max(1, 3 * size // 5))
        drawing.line((width / 2, top - size / 5, width / 2, bottom), "red", _MIN_LINE_PIXELS)
        if started_words and time < (word := started_words[-1]).end + _CAPTION_HOLD_SECONDS:
            _draw_word(drawing, width / 2, top - size / 4, word.word, f" {word.probability:.0%}", size)


def write_overlay(
    clip: str | Path,
    contours: Tensor,
    out: str | Path,
    captions: Sequence[Word] = (),
    overwrite: bool = False,
) -> Path:
    """Write `clip`, with its audio and frame times, and with `contours` `(T, 14 or 28, 2)` and `captions`.

    Returns the path: `out` ending in .mp4, or in .png for a still. Any other suffix is kept before that.
    """
    stem = Path(out).with_suffix("") if Path(out).suffix.lower() in (".mp4", ".png") else out
    clip, out = Path(clip), Path(f"{stem}.{'png' if len(contours) == 1 else 'mp4'}")
    check_output(out, "overlay", [clip], overwrite)
    timed_images = _iter_overlay_frames(clip, contours, captions)
    if len(contours) == 1:
        ((_, image),) = timed_images
        save_picture(Image.fromarray(image), out, "overlay", overwrite)
        return out
    audio = iter_audio_chunks(clip, encoding.AUDIO_SAMPLE_RATE) if has_audio(clip) else None
    with (
        encoding.open_output_container(out, "overlay", OVERLAY_COMMENT, overwrite) as container,
        closing(prefetch_in_thread(timed_images)) as prefetched_images,
    ):
        encoding.encode_video(container, prefetched_images, None, audio, encoding.PREVIEW_PRESET)
    return out


def _iter_overlay_frames(
    clip: Path, contours: Tensor, captions: Sequence[Word]
) -> Iterator[tuple[float, np.ndarray]]:
    count = 0
    for count, (frame,) in enumerate(read_frames(clip, retained="nothing"), 1):
        if count <= len(contours):
            image = frame.pixels()
            height, width, _ = image.shape
            scale = -(-_MIN_VIDEO_SIDE // max(height, width))
            image = draw_contours(image, contours[count - 1], (scale * width, scale * height))
            if captions:
                draw_caption(image, captions, frame.time)
            yield frame.time, image
    if count != len(contours):
        raise InputError(f"it has {count} frames, but there are {len(contours)} contours", clip)


def select_spaced_frames(frame_count: int, max_count: int) -> list[int]:
    """Up to `max_count` evenly spaced frame indices."""
    count = min(max_count, frame_count)
    return [(2 * index + 1) * frame_count // (2 * count) for index in range(count)]


def make_contact_sheet(
    clips: Sequence[tuple[Tensor, Tensor]], columns: int = 8, tile: tuple[int, int] = (160, 120), gap: int = 2
) -> Image.Image:
    """A row of mouths for each clip's uint8 frames `(T, 3, H, W)` and contours `(T, 14 or 28, 2)`."""
    column_step, row_step = tile[0] + gap, tile[1] + gap
    sheet = Image.new("RGB", (columns * column_step - gap, len(clips) * row_step - gap), "white")
    for row, (frames, contours) in enumerate(clips):
        box = _compute_tile_box(contours, frames.shape[3], frames.shape[2], tile[0] / tile[1])
        for column, index in enumerate(select_spaced_frames(len(frames), columns)):
            image = frames[index].permute(1, 2, 0).numpy(force=True)
            image = draw_contours(
                image, contours[index], (_SUPERSAMPLING * tile[0], _SUPERSAMPLING * tile[1]), box
            )
            sheet.paste(Image.fromarray(image).reduce(_SUPERSAMPLING), (column * column_step, row * row_step))
    return sheet


def _compute_tile_box(contours: Tensor, width: int, height: int, aspect: float) -> Edges:
    """A box of this `aspect` ratio inside the image, around all the `contours`."""
    points = contours.flatten(0, 1).nan_to_num() + 0.5
    (left, top), (right, bottom) = points.amin(0).tolist(), points.amax(0).tolist()
    ideal_width = max(_TILE_MOUTH_WIDTHS * (right - left), 1.2 * aspect * (bottom - top), 32)
    box_width = min(ideal_width, width, aspect * height)
    box_height = min(box_width / aspect, height)
    x = min(max((left + right - box_width) / 2, 0), width - box_width)
    y = min(max((top + bottom - box_height) / 2, 0), height - box_height)
    return x, y, min(x + box_width, width), min(y + box_height, height)


def save_picture(
    picture: Image.Image, path: str | Path, kind: str = "picture", overwrite: bool = False
) -> None:
    """Write an image under the output policy, in the format that its suffix names."""
    if Image.registered_extensions().get(Path(path).suffix.lower()) not in Image.SAVE:
        raise InputError("expected an image suffix, such as .png or .jpg", path)
    with open_output(path, kind, overwrite) as temporary:
        picture.save(temporary)
