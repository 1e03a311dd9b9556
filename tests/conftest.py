import json
import os
import sys
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import av
import numpy as np
import pytest
import torch


@pytest.fixture(scope="session")
def real_data():
    directory = os.environ.get("LIPSPLINE_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("LIPSPLINE_DATA does not name the directory of real corpora")
    return Path(directory)


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="session", autouse=True)
def _disable_downloads():
    with patch("lipspline.pipeline.detector.WEIGHTS_URLS", ()):
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def rendered_corpus(tmp_path_factory):
    """`speaker/word/takeNN.mp4` for s1 to s3, the words one to three, and 4 takes. Copy it to change it."""
    from lipspline.data.render import write_corpus

    directory = tmp_path_factory.mktemp("rendered") / "corpus"
    write_corpus(directory, speakers=3, words=3, takes=4)
    return directory


@pytest.fixture(scope="session")
def rendered_model(rendered_corpus):
    """The file of a default model of all of `rendered_corpus`."""
    from lipspline import LipReader

    path = rendered_corpus.with_name("model.safetensors")
    LipReader().fit(rendered_corpus).save(path)
    return path


class Outcome(NamedTuple):
    out: str
    error_lines: list[str]  # the lines on stderr

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(tmp_path, monkeypatch, capfd):
    """Runs a command in this process, in an empty directory, with its own cache."""
    from lipspline.cli import main

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")

    def run(*arguments, code=0):
        capfd.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        out, err = capfd.readouterr()
        assert exit_info.value.code == code, err
        return Outcome(out, err.splitlines())

    return run


@pytest.fixture
def quick_studies(monkeypatch):
    """The demo and the benchmark at a fraction of their size."""
    from lipspline.experiments import demo, throughput

    for name, value in {"SPEAKERS": 2, "WORDS": 2, "TAKES": 3}.items():
        monkeypatch.setattr(demo, name, value)
    monkeypatch.setitem(throughput.SIZES, "cpu", throughput.Sizes(2, 2, 1, 1, 2, 2, 1, 3))


@pytest.fixture(scope="session")
def encode():
    def write(
        path,
        frames,
        codec="libx264",
        pix_fmt="yuv420p",
        *,
        millis=None,
        tags=None,
        matrix=None,
        options=None,
        muxer=None,
    ):
        with av.open(f"file:{path}", "w", options=muxer or {}) as container:
            stream = container.add_stream(codec, 25, options or {})
            context = stream.codec_context
            context.height, context.width = frames.shape[1:3]
            context.pix_fmt, context.bit_rate, context.thread_count = pix_fmt, 2_000_000, 1
            if millis is not None:
                stream.codec_context.time_base = Fraction(1, 1000)
            for name, value in (tags or {}).items():
                setattr(stream.codec_context, name, value)
            if matrix is not None:
                a, b, c, d = (value << 16 for value in matrix)
                stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 1 << 30])
            for index, image in enumerate(frames):
                layout = "rgb48le" if image.dtype == np.uint16 else "rgb24"
                frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(image), layout)
                if tags and {"colorspace", "color_range"} & set(tags):
                    matrix_name = {1: "itu709", 9: "bt2020"}.get(tags.get("colorspace"))
                    frame = frame.reformat(
                        format=pix_fmt, dst_colorspace=matrix_name, dst_color_range=tags.get("color_range")
                    )
                frame.pts, frame.time_base = (
                    40 * index if millis is None else millis[index],
                    Fraction(1, 1000),
                )
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
        return path

    return write
