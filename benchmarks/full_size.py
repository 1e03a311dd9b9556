"""Video as phones and webcams record it, made by enlarging GRID's faces and adding a sensor's noise."""

from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from corpora import CACHE, get_corpus_directory

NOISE = 1.5  # grey levels; without it, enlarged video would be unusually cheap to decode
NOISE_FRAMES = 7
FPS = 30
ENCODING = {
    "libx264": {"preset": "superfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
}
HLG = {"color_trc": 18, "color_primaries": 9, "colorspace": 9}


class Form(NamedTuple):
    width: int
    height: int
    frames: int
    bit_rate: float  # a second
    codec: str = "libx264"
    hdr: bool = False


FORMS = {
    "480p": Form(854, 480, 300, 1.5e6),
    "720p": Form(1280, 720, 300, 2.5e6),
    "1080p at 4 Mbit/s": Form(1920, 1080, 300, 4e6),  # a webcam, a video call or a download
    "1080p at 16 Mbit/s": Form(1920, 1080, 300, 16e6),  # a phone
    "4K at 45 Mbit/s": Form(3840, 2160, 120, 45e6),
    "1080p portrait, HEVC": Form(1080, 1920, 150, 8e6, "libx265"),
    "1080p HDR, HEVC": Form(1920, 1080, 150, 12e6, "libx265", hdr=True),
}


def pad_to_aspect_ratio(image: np.ndarray, form: Form) -> np.ndarray:
    """`image` with its edges repeated until it has the form's shape."""
    height, width, _ = image.shape
    rows = max(0, round(width * form.height / form.width) - height) // 2
    columns = max(0, round(height * form.width / form.height) - width) // 2
    return np.pad(image, ((rows, rows), (columns, columns), (0, 0)), "edge")


def recording(form: Form, sentence: str = "lbax4n") -> Path:
    """One of `grid-sentences`, forward and backward, over and over, at 30 frames/s."""
    path = CACHE / f"{sentence}-{'-'.join(map(str, form))}.mp4"
    if path.exists():
        return path
    with av.open(get_corpus_directory("grid-sentences") / f"{sentence}.mpg") as source:
        faces = [
            pad_to_aspect_ratio(frame.to_ndarray(format="rgb24"), form) for frame in source.decode(video=0)
        ]
    faces += faces[::-1]
    layout, dtype, level = ("yuv420p10le", np.uint16, 4) if form.hdr else ("yuv420p", np.uint8, 1)
    noise = np.random.default_rng(0).normal(0, level * NOISE, (NOISE_FRAMES, form.height, form.width))
    noise = noise.round().astype(np.int16).astype(dtype)  # video's range leaves room at both ends

    CACHE.mkdir(parents=True, exist_ok=True)
    with av.open(partial_path := path.with_suffix(".partial.mp4"), "w") as video:
        stream = video.add_stream(form.codec, FPS, ENCODING[form.codec])
        settings = {
            "width": form.width,
            "height": form.height,
            "pix_fmt": layout,
            "bit_rate": int(form.bit_rate),
        }
        for setting, value in (settings | (HLG if form.hdr else {"colorspace": 6})).items():
            setattr(stream.codec_context, setting, value)
        for number in range(form.frames):
            frame = av.VideoFrame.from_ndarray(faces[number % len(faces)], "rgb24")
            frame = frame.reformat(form.width, form.height, layout)
            luma = np.frombuffer(frame.planes[0], dtype).reshape(form.height, -1)
            luma[:, : form.width] += noise[number % NOISE_FRAMES]
            video.mux(stream.encode(frame))
        video.mux(stream.encode())
    return partial_path.rename(path)


def looped(path: Path, times: int) -> Path:
    """The video so many `times` over. Its packets are copied, so an hour takes seconds to make."""
    longer = path.with_stem(f"{path.stem}-x{times}")
    if longer.exists():
        return longer
    with av.open(partial_path := longer.with_suffix(".partial.mp4"), "w") as video:
        for repetition in range(times):
            with av.open(path) as source:
                original = source.streams.video[0]
                stream = video.streams.video[0] if repetition else video.add_stream_from_template(original)
                for packet in source.demux(original):
                    if packet.size:
                        packet.pts += repetition * original.duration
                        packet.dts += repetition * original.duration
                        packet.stream = stream
                        video.mux(packet)
    return partial_path.rename(longer)


def decode_alone(path: Path, threads: int = 0) -> int:
    """Count the frames, converting none of them."""
    with av.open(path) as video:
        context = video.streams.video[0].codec_context
        context.thread_type, context.thread_count = "AUTO", threads
        return sum(1 for _ in video.decode(video=0))
