"""Convert decoded frames to upright RGB. Of a large frame, only the requested region is converted."""

import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, cast

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter

from lipspline.data.media.frames import Box, make_sampling_grid
from lipspline.data.storage import limits
from lipspline.errors import InputError

_HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ, and the HLG that phones record
_HDR_TILE = (32, 128)  # rows and columns; tone mapping takes 2 s to set up for each size, so it uses one
_TO_SDR: dict[str, Any] = {"dst_color_trc": ColorTrc.BT709, "dst_color_primaries": ColorPrimaries.BT709}
_UNTAGGED, _BT709 = 2, 1  # FFmpeg's codes for colour matrices
_HD_LONG_SIDE, _SD_SHORT_SIDE = 1280, 576  # pixels


class _ReformatterCache(threading.local):
    """One reformatter for each conversion: setting one up costs as much as decoding a small clip."""

    def __init__(self) -> None:
        self.get: Callable[..., VideoReformatter] = lru_cache(32)(lambda *key: VideoReformatter())


_reformatters = _ReformatterCache()
_tone_mappers: defaultdict[tuple[int, int], VideoReformatter] = defaultdict(VideoReformatter)
_tone_mapper_lock = threading.Lock()


def _reformat(frame: av.VideoFrame, height: int, width: int, pixel_format: str) -> av.VideoFrame:
    reformatter = _reformatters.get(frame.height, frame.width, height, width, pixel_format)
    return reformatter.reformat(frame, width, height, pixel_format, threads=1)  # threads hang after a fork


def _view_planes(frame: av.VideoFrame, dtype: np.dtype) -> list[np.ndarray]:
    return [
        np.ndarray((plane.height, plane.width), dtype, plane, strides=(plane.line_size, dtype.itemsize))
        for plane in cast(Any, frame.planes)  # PyAV's stubs omit that a plane is a buffer
    ]


def _allocate_like(frame: av.VideoFrame, height: int, width: int) -> av.VideoFrame:
    empty = av.VideoFrame(width, height, frame.format.name)
    empty.colorspace, empty.color_range = frame.colorspace, frame.color_range
    return empty


def _tone_map(frame: av.VideoFrame, height: int, width: int) -> np.ndarray:
    """HDR to RGB. It is slow, so resizing comes first, and pointwise, so any tiling gives the same result."""
    resized, dtype = _reformat(frame, height, width, "yuv444p10le"), np.dtype(np.uint16)
    tile_count = -(-height * width // (_HDR_TILE[0] * _HDR_TILE[1]))
    tiled = np.stack(
        [np.resize(plane, (tile_count, *_HDR_TILE)) for plane in _view_planes(resized, dtype)], 1
    )
    tile, curve = _allocate_like(resized, *_HDR_TILE), (frame.color_trc, frame.color_primaries)
    tile.color_trc, tile.color_primaries = curve
    rgb_tiles = []
    for planes in tiled:
        for target, plane in zip(_view_planes(tile, dtype), planes, strict=True):
            target[...] = plane
        with _tone_mapper_lock:
            rgb_tiles.append(
                _tone_mappers[curve].reformat(tile, format="rgb24", threads=1, **_TO_SDR).to_ndarray()
            )
    return np.concatenate(rgb_tiles).reshape(-1, 3)[: height * width].reshape(height, width, 3)


class Converter:
    """Converts frames of the geometry and format of `frame` as players display them.

    With a `size` (height, width) of another aspect ratio, the picture is letterboxed into it.
    """

    def __init__(
        self, path: Path, frame: av.VideoFrame, pixel_aspect: float, size: tuple[int, int] | None
    ) -> None:
        self.path = path
        height, width = round(frame.height / min(pixel_aspect, 1)), round(frame.width * max(pixel_aspect, 1))
        limits.check_pixels(path, width, height)
        matrix = frame.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = (
            (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        )
        self.transposed = abs(b) > abs(a)
        self.row_step, self.column_step = (
            -1 if x < 0 else 1 for x in ((b, c) if self.transposed else (d, a))
        )
        display_size = (width, height) if self.transposed else (height, width)
        self.size = size or display_size
        scale = min(self.size[0] / display_size[0], self.size[1] / display_size[1])
        self.fitted_size = max(1, round(scale * display_size[0])), max(1, round(scale * display_size[1]))

        layout = frame.format
        self.bits = layout.components[0].bits
        self.dtype = np.dtype(np.uint8 if self.bits <= 8 else np.uint16)
        self._chroma_steps = 4 // layout.chroma_height(4), 4 // layout.chroma_width(4)
        is_planar_yuv = layout.name.startswith("yuv") and layout.is_planar and not layout.is_big_endian
        # Whether a region of the picture is a slice of each plane.
        self.is_sliceable = is_planar_yuv and pixel_aspect == 1 and display_size == self.size

    def slice_frame(self, frame: av.VideoFrame, box: Box) -> av.VideoFrame:
        """Copy the upright `box` of a sliceable frame, in its stored orientation and format."""
        top = box.top if self.row_step > 0 else self.size[0] - box.top - box.height
        left = box.left if self.column_step > 0 else self.size[1] - box.left - box.width
        top, left, *size = (left, top, box.width, box.height) if self.transposed else (top, left, *box[2:])
        region = _allocate_like(frame, *size)
        region.color_trc, region.color_primaries = frame.color_trc, frame.color_primaries
        planes = zip(_view_planes(frame, self.dtype), _view_planes(region, self.dtype), strict=True)
        for index, (source, target) in enumerate(planes):
            rows, columns = self._chroma_steps if index in (1, 2) else (1, 1)
            target[...] = source[Box(top // rows, left // columns, *target.shape).index]
        return region

    def to_rgb(self, frame: av.VideoFrame, size: tuple[int, int]) -> np.ndarray:
        """`frame` as upright uint8 `(*size, 3)`."""
        height, width = size[::-1] if self.transposed else size
        try:
            if frame.color_trc in _HDR_CURVES:
                return self.orient(_tone_map(frame, height, width))
            return self.orient(_reformat(frame, height, width, "rgb24").to_ndarray())
        except av.FFmpegError as error:
            raise InputError("its pixel format cannot be converted to RGB", self.path) from error

    def orient(self, image: np.ndarray) -> np.ndarray:
        return (image.swapaxes(0, 1) if self.transposed else image)[:: self.row_step, :: self.column_step]


@dataclass(slots=True)
class VideoPicture:
    """A decoded frame. Calling it converts all of its pixels."""

    converter: Converter
    frame: av.VideoFrame

    @property
    def size(self) -> tuple[int, int]:
        return self.converter.size

    def __call__(self) -> np.ndarray:
        image = self.converter.to_rgb(self.frame, self.converter.fitted_size)
        if image.shape[:2] == self.size:
            return image
        margins = np.subtract((*self.size, 3), image.shape)
        return np.pad(image, [(margin // 2, margin - margin // 2) for margin in margins])

    def read_region(self, box: Box, size: tuple[int, int]) -> np.ndarray:
        """The `box` of the picture, resized to uint8 `(*size, 3)`."""
        if box[2:] == self.size == self.converter.fitted_size:
            return self.converter.to_rgb(self.frame, size)
        if self.converter.is_sliceable:
            return self.converter.to_rgb(self.converter.slice_frame(self.frame, box), size)
        region = av.VideoFrame.from_ndarray(np.ascontiguousarray(self()[box.index]), "rgb24")
        return _reformat(region, *size, "rgb24").to_ndarray()

    def sample_brightness(self) -> np.ndarray:
        """The brightness at `make_sampling_grid`, from 0 to 255."""
        converter, grid = self.converter, make_sampling_grid(*self.size)
        if not converter.is_sliceable:
            return self()[..., 1][grid]
        return converter.orient(_view_planes(self.frame, converter.dtype)[0])[grid] >> (converter.bits - 8)


class PictureFactory:
    """Wraps the frames of one stream, whose geometry may change, as pictures of the first frame's size."""

    def __init__(self, path: Path, stream: Any) -> None:
        self._path, self._stream = path, stream
        self._converter: Converter | None = None
        self._geometry: tuple[Any, ...] = ()

    def wrap_frame(self, frame: av.VideoFrame) -> VideoPicture:
        short_side, long_side = sorted((frame.height, frame.width))
        is_hd = long_side >= _HD_LONG_SIDE or short_side > _SD_SHORT_SIDE
        if is_hd and frame.colorspace == _UNTAGGED and not frame.format.is_rgb:
            frame.colorspace = _BT709  # as players assume; FFmpeg would assume BT.601
        codec_aspect = self._stream.codec_context.sample_aspect_ratio
        geometry = frame.height, frame.width, frame.format.name, codec_aspect
        if self._converter is None:
            pixel_aspect = self._stream.sample_aspect_ratio or codec_aspect  # the container's overrides
            self._converter = Converter(self._path, frame, float(pixel_aspect or 1), None)
        elif geometry != self._geometry:
            self._converter = Converter(self._path, frame, float(codec_aspect or 1), self._converter.size)
        self._geometry = geometry
        return VideoPicture(self._converter, frame)
