import errno
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch

from lipspline.data.storage import files
from lipspline.data.storage.cache import Cache
from lipspline.errors import InputError


def test_round_trip(tmp_path):
    base = torch.randn(4, 6, requires_grad=True)
    tensors = {
        "a": base,
        "view": base.T,
        "half": base.half(),
        "one": torch.tensor(3),
        "none": torch.zeros(0, 2),
        "mask": base > 0,
    }
    settings = {"words": ["01", "是"], "rate": 0.1, "nested": {"b": None, "a": 1}}
    files.save_tensors(tmp_path / "m", "model", tensors, settings)
    loaded, loaded_settings = files.load_tensors(tmp_path / "m", "model")
    torch.testing.assert_close(loaded, tensors, atol=0, rtol=0)
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "m"), tensors, atol=0, rtol=0)
    assert loaded_settings == settings and files.read_file_kind(tmp_path / "m") == "model"
    (tmp_path / "plain").write_text("path,word\n")
    assert (tmp_path / "m").stat().st_mode == (tmp_path / "plain").stat().st_mode
    assert files.read_file_kind(tmp_path) is None and files.read_file_kind(tmp_path / "plain") is None


def test_format_1_stays_readable(tmp_path):
    header = b'{"__metadata__":{"lipspline":"{\\"format\\": 1, \\"kind\\": \\"model\\", '
    header += b'\\"settings\\": {\\"k\\": 5}, \\"checksum\\": 1150964160}"},'
    header += b'"x":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}}'
    (tmp_path / "m").write_bytes(len(header).to_bytes(8, "little") + header + b"\x07\x09")
    tensors, settings = files.load_tensors(tmp_path / "m", "model")
    assert tensors["x"].tolist() == [7, 9] and settings == {"k": 5}


def test_any_damaged_byte_is_noticed(tmp_path):
    files.save_tensors(tmp_path / "m", "model", {"x": torch.arange(4.0)}, {"order": 4})
    content = (tmp_path / "m").read_bytes()
    for index in range(len(content)):
        for damaged in (
            content[:index],
            content[:index] + bytes([content[index] ^ 1]) + content[index + 1 :],
        ):
            (tmp_path / "bad").write_bytes(damaged)
            with pytest.raises(InputError, match=r"^\S*bad: [^\n]*$"):
                files.load_tensors(tmp_path / "bad", "model")


def test_wrong_kind_newer_and_foreign(tmp_path, monkeypatch):
    files.save_tensors(tmp_path / "features", "features", {}, {})
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "foreign")
    with monkeypatch.context() as patch:
        patch.setattr(files, "FORMAT_VERSION", files.FORMAT_VERSION + 1)
        files.save_tensors(tmp_path / "newer", "model", {}, {})
    for name, cause in {
        "features": "a features file",
        "foreign": "not a file saved by",
        "newer": "upgrade",
        "gone": "no such",
    }.items():
        with pytest.raises(InputError, match=cause):
            files.load_tensors(tmp_path / name, "model")


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail_with_full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m").write_text("old")
    monkeypatch.setattr(os, "fsync", fail_with_full_disk)
    with pytest.raises(InputError, match="m: No space left"):
        files.save_tensors(tmp_path / "m", "model", {}, {}, overwrite=True)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_killed_run_damages_nothing_and_resumes(tmp_path):
    """Also checks what the light modules import, as starting Python is the slow part."""
    script = """
import os, sys, torch
from lipspline.data import corpus
from lipspline.data import exchange
from lipspline.data import features
from lipspline.data.storage import outputs
from lipspline.data.corpora import landmarks
from lipspline.data import render
from lipspline.data.storage import cache
assert not {"av", "scipy", "lightning", "matplotlib"} & set(sys.modules)
store = cache.Cache("out", {"a": 1}, flush_interval=0)
store.add("first", {"x": torch.ones(2)})
os.fsync = lambda _: os._exit(9)
with outputs.open_output("out", "text", overwrite=True) as temporary:
    temporary.write_text("new")
    store.add("second", {"x": torch.ones(2)})
"""
    (tmp_path / "out").write_text("old")
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    assert (tmp_path / "out").read_text() == "old"
    cache = Cache(tmp_path / "out", {"a": 1})
    assert [(key, tensors["x"].tolist()) for key, tensors in cache.iter_items()] == [("first", [1, 1])]
    cache.remove()
    assert not cache.directory.exists()


def test_cache_is_shared_but_never_stale(tmp_path):
    output = tmp_path / "out"
    with Cache(output, {"a": 1, "b": 2}) as one, Cache(output, {"b": 2, "a": 1}) as other:
        one.add("x", {"features": torch.ones(3)})
        other.add("y", {"features": torch.zeros(2)})
    assert {key: tensors["features"].tolist() for key, tensors in one.iter_items()} == {
        "x": [1, 1, 1],
        "y": [0, 0],
    }
    assert not list(Cache(output, {"a": 1, "b": 3}).iter_items())
    shard = next(one.directory.iterdir())
    assert (shard.stat().st_mode & 0o777, one.directory.stat().st_mode & 0o777) == (0o600, 0o700)
    shard.write_bytes(shard.read_bytes()[:-1])
    assert len(list(one.iter_items())) == 1
    (one.directory / "mine.txt").write_text("keep")
    one.remove()
    assert [path.name for path in one.directory.iterdir()] == ["mine.txt"]
