"""The output policy."""

import os
import shutil

import av
import numpy as np
import pytest
import torch

from lipspline import FeatureSet, InputError
from lipspline.data.storage.outputs import check_output, open_output, write_output
from lipspline.data.transcripts import Transcript, Word, write_transcripts


@pytest.fixture
def path(tmp_path):
    write_output(tmp_path / "words.csv", "transcript", "first")
    return tmp_path / "words.csv"


def edit_and_restore_times(path):
    status = path.stat()
    path.write_text("fixed")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_unmodified_output_of_the_same_kind_is_replaced(path):
    check_output(path, "transcript")
    write_output(path, "transcript", "second")
    assert path.read_text() == "second" and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "modify",
    [
        lambda path: path.write_text("fixed"),
        edit_and_restore_times,
        lambda path: path.chmod(0o444),
        lambda path: write_output(path, "features", "other", overwrite=True),
    ],
    ids=["edited", "edited with its old time", "read-only", "another kind"],
)
def test_other_files_need_overwrite(path, modify):
    modify(path)
    content = path.read_text()
    with pytest.raises(InputError, match=r"words\.csv: exists.*--overwrite"):
        check_output(path, "transcript")
    with pytest.raises(InputError, match="--overwrite"):
        write_output(path, "transcript", "second")
    write_output(path, "transcript", content)
    assert path.read_text() == content
    write_output(path, "transcript", "second", overwrite=True)
    assert path.read_text() == "second"


def test_edit_during_the_work_is_kept(path):
    with pytest.raises(InputError, match="modified"), open_output(path, "transcript") as temporary:
        temporary.write_text("second")
        path.write_text("fixed")
    assert path.read_text() == "fixed"


def test_partial_result_does_not_replace_a_complete_one(path):
    with pytest.raises(InputError, match="incomplete"):
        write_output(path, "transcript", "fir", is_partial=True)
    assert path.read_text() == "first"


def test_input_is_protected_even_with_overwrite(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    with pytest.raises(InputError, match="one of the inputs"):
        check_output(tmp_path / "link", "transcript", [None, "x" * 300, path], overwrite=True)


def test_copy_of_a_saved_file_is_recognised_by_its_header(tmp_path):
    FeatureSet.from_sequences(torch.randn(1, 3, 2), ["a"]).save(tmp_path / "features")
    copy = shutil.copy(tmp_path / "features", tmp_path / "copy")
    with pytest.raises(InputError, match="--overwrite"):
        check_output(copy, "model")
    FeatureSet.from_sequences(torch.randn(1, 3, 2), ["b"]).save(copy)
    assert FeatureSet.load(copy).words == ("b",)


def test_only_subtitles_and_textgrids_use_the_container_clock(tmp_path):
    with av.open(tmp_path / "late.mkv", "w") as container:
        video = container.add_stream("ffv1", 25, width=16, height=16)
        audio = container.add_stream("pcm_s16le", 8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 16000), np.int16), "s16", "mono")
        samples.sample_rate, samples.pts = 8000, 0
        container.mux(audio.encode(samples))
        for pts in range(25, 50):
            frame = av.VideoFrame(16, 16, "yuv420p")
            frame.pts = pts
            container.mux(video.encode(frame))
    transcript = Transcript(str(tmp_path / "late.mkv"), (Word("yes", 0.25, 0.5, 0.9),), 1.0)
    for name, expected in {
        "a.srt": "00:00:01,250 --> 00:00:01,500",
        "a.vtt": "00:00:01.250 --> 00:00:01.500",
        "a.TextGrid": "xmin = 1.25",
        "out/a.csv": "../late.mkv,yes,0.250,0.500",
    }.items():
        write_transcripts(tmp_path / name, [transcript])
        assert expected in (tmp_path / name).read_text("utf-8")
