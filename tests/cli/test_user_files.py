"""Files as people have them, through the command line: odd ones read as clean ones, bad ones are named."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from lipspline import Extractor, FeatureSet
from lipspline.data.video import read_clip, write_video


@pytest.fixture(scope="module")
def valid_clip(rendered_corpus):
    return rendered_corpus / "s2/three/take02.mp4"


@pytest.fixture(scope="module")
def frames(valid_clip):
    return read_clip(valid_clip).frames.permute(0, 2, 3, 1).numpy()


@pytest.fixture
def tracked_counts(monkeypatch):
    """How many clips each call has tracked."""
    counts, stream = [], Extractor.stream
    monkeypatch.setattr(
        Extractor, "stream", lambda self, clips: counts.append(len(clips)) or stream(self, clips)
    )
    return counts


def test_every_clip_format_gives_the_same_word(cli, rendered_model, frames, encode):
    frame_indices = [frame for frame in range(30) if frame < 12 or frame % 2]
    large = F.interpolate(torch.tensor(frames[::3]).permute(0, 3, 1, 2), (2160, 2640)).permute(0, 2, 3, 1)
    clips = [
        *(encode(name, frames) for name in ("a.mov", "a.mkv", "UPPER.MP4", "[bold]ü 口 'x'.mp4")),
        encode("a.avi", frames, "mpeg4"),
        encode("a.mpg", frames, "mpeg2video"),
        encode("a.webm", frames, "libvpx"),
        encode("turned.mp4", np.rot90(frames, 1, (1, 2)), matrix=(0, 1, -1, 0)),
        encode("variable.mkv", frames[frame_indices], millis=[40 * frame for frame in frame_indices]),
        encode("ten-bit.mp4", frames, pix_fmt="yuv420p10le"),
        encode("large.mp4", large.numpy(), millis=range(0, 1200, 120), options={"preset": "ultrafast"}),
        *("a.npy", "a.gif", "frames"),
    ]
    np.save("a.npy", frames)
    images = [Image.fromarray(frame) for frame in frames]
    images[0].save("a.gif", save_all=True, append_images=images[1:], duration=40)
    Path("frames").mkdir()
    for number, image in enumerate(images):
        image.save(f"frames/{number}.png")
    Path("frames/.DS_Store").touch()
    read = cli("predict", rendered_model, *clips, "--always", "--json").json
    assert {result["clip"]: result["word"] for result in read} == dict.fromkeys(clips, "three")


@pytest.mark.parametrize("command", ["predict", "track"])
def test_bad_clips_are_reported_and_other_inputs_processed(command, cli, rendered_model, valid_clip):
    Path("empty.mp4").touch()
    Path("cut.mp4").write_bytes(valid_clip.read_bytes()[:3000])
    Path("notes.mov").write_text("not a video")
    write_video("wall.mp4", torch.full((8, 3, 90, 110), 140, dtype=torch.uint8))
    bad_names = ["empty.mp4", "cut.mp4", "wall.mp4", "notes.mov", "missing\n.mp4"]
    model = [rendered_model] if command == "predict" else []
    outcome = cli(command, *model, *bad_names[:2], valid_clip, *bad_names[2:], "--json", code=1)
    assert [result["clip"] for result in outcome.json] == [str(valid_clip)]
    assert [line.partition(": ")[0] for line in outcome.error_lines] == [
        name.replace("\n", r"\n") for name in bad_names
    ]
    assert "no mouth" in outcome.error_lines[2]


def test_wang_recipe_rejects_grey_clips(cli, frames):
    np.save("grey.npy", frames[..., 1])
    (line,) = cli("track", "grey.npy", "--recipe", "wang2008", code=1).error_lines
    assert line.startswith("grey.npy: ") and "grey" in line[10:]
    assert "30 of 30" in cli("track", "grey.npy").out


@pytest.fixture
def _empty_torch_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))


@pytest.mark.usefixtures("_empty_torch_cache")
def test_missing_detector_error_names_the_file_and_option(cli, valid_clip):
    Path("junk.pth").write_text("junk")
    for flags in ([], ["--detector", "junk.pth"]):
        (line,) = cli("track", valid_clip, "--framing", "face", *flags, code=1).error_lines
        assert "yunet_final.pth" in line and "--detector" in line


def test_train_and_predict_on_whole_faces(cli, real_data):
    weights = Path(torch.hub.get_dir(), "checkpoints", "yunet_final.pth")
    if not weights.exists():
        pytest.skip("TORCH_HOME does not hold the face detector's weights")
    words = {word: sorted((real_data / "grid-faces/s1" / word).iterdir()) for word in ("one", "six")}
    rows = [f"{clip},{word}" for word, clips in words.items() for clip in clips[:4]]
    Path("list.csv").write_text("\n".join(["path,word", *rows]))
    cli("train", "list.csv", "-o", "model", "--detector", weights)
    read = cli(
        "predict",
        "model",
        *(clips[4] for clips in words.values()),
        "--detector",
        weights,
        "--always",
        "--json",
    )
    assert [result["word"] for result in read.json] == list(words)


def test_damaged_model_files_are_reported(cli, rendered_model, valid_clip):
    data = rendered_model.read_bytes()
    Path("cut").write_bytes(data[: len(data) // 2])
    Path("flipped").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with safe_open(rendered_model, "pt") as file:
        header = json.loads(file.metadata()["lipspline"])
    save_file(load_file(rendered_model), "newer", {"lipspline": json.dumps(header | {"format": 99})})
    for name, cause in {
        "cut": "damaged",
        "flipped": "damaged",
        "newer": "upgrade",
        valid_clip: "not a file",
    }.items():
        (line,) = cli("predict", name, valid_clip, code=1).error_lines
        assert line.startswith(f"{name}: ") and cause in line


@pytest.mark.parametrize("command", ["train -o out", "extract -o out", "evaluate --splits 2"])
def test_bad_clips_stop_the_run_and_finished_clips_are_cached(command, cli, rendered_corpus, tracked_counts):
    shutil.copytree(rendered_corpus / "s1", "data")
    Path("data/one/take09.mp4").write_text("junk")
    Path("data/stray.mp4").write_text("junk")
    outcome = cli(*command.split(), "data", "--json", code=1)
    assert not outcome.out and not Path("out").exists() and "--skip-bad" in outcome.error_lines[-1]
    root = "data/" if command.startswith("evaluate") else ""  # its paths are relative to the corpus
    skipped = cli(*command.split(), "data", "--json", "--skip-bad").json["skipped"]
    assert [root + line for line in skipped] == outcome.error_lines[:-1]
    assert len(outcome.error_lines) == 3 and tracked_counts == [13, 1]
    assert not list(Path().rglob("*.cache/*.shard"))


def test_train_succeeds_with_unwritable_cache(cli, rendered_corpus):
    Path(".cache").touch()
    assert "Trained on 12 clips" in cli("train", rendered_corpus / "s1", "-o", "model").out


def test_words_are_printed_without_markup(cli, rendered_corpus):
    words = {"one": "[red]01", "two": "null", "three": "口 :smile:"}
    for word, name in words.items():
        shutil.copytree(rendered_corpus / "s1" / word, Path("data", name))
    cli("train", "data", "-o", "model")
    for out in (
        cli("predict", "model", "data/null/take01.mp4").out,
        cli("evaluate", "data", "--splits", 2).out,
    ):
        assert all(name in out for name in words.values())


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGKILL")
def test_killed_extract_resumes(cli, rendered_corpus, tracked_counts):
    script = """
import os, signal
from lipspline.cli import main
from lipspline.data.storage.cache import Cache

def add(cache, *clip, add=Cache.add):
    add(cache, *clip)
    cache.flush()
    if len(list(cache.iter_items())) == 5:
        os.kill(os.getpid(), signal.SIGKILL)

Cache.add = add
main()
"""
    arguments = "extract", rendered_corpus / "s1", "-o", "out", "--framing", "crop", "--overwrite"
    Path("out").write_text("earlier")
    assert subprocess.run([sys.executable, "-c", script, *arguments]).returncode == -signal.SIGKILL
    assert Path("out").read_text() == "earlier"
    cli(*arguments)
    assert tracked_counts == [7] and list(Path().iterdir()) == [Path("out")]
    expected = Extractor(framing="crop").extract(rendered_corpus / "s1")
    assert torch.allclose(FeatureSet.load("out").features, expected.features, atol=1e-3)


@pytest.mark.usefixtures("_empty_torch_cache")
def test_skip_bad_does_not_hide_a_missing_detector(cli, rendered_corpus):
    shutil.copytree(rendered_corpus / "s1", "data")
    write_video("data/one/far.mp4", torch.linspace(0, 255, 360).byte().expand(8, 3, 288, 360))
    (line,) = cli("train", "data", "-o", "model", "--skip-bad", code=1).error_lines
    assert "far.mp4" in line and "--detector" in line and not Path("model").exists()
    assert "far.mp4" in cli("train", "data", "-o", "model", "--skip-bad", "--framing", "crop").out


def test_lost_words_are_listed_and_speaker_spellings_unified(cli, rendered_corpus):
    rows = [
        f"{clip},{clip.parent.name},{name}"
        for directory, name in (("s1", "anna"), ("s2", "ANNA"))
        for clip in (rendered_corpus / directory).glob("*/take01.mp4")
    ]
    Path("list.csv").write_text("\n".join(["path,word,speaker", *rows, "gone.mp4,four,anna"]))
    outcome = cli("train", "list.csv", "-o", "out", "--skip-bad", "--json")
    assert (outcome.json["speakers"], outcome.json["notes"]) == (["anna"], ["Read 'ANNA' as 'anna'"])
    missing_file, lost_word = outcome.json["skipped"]
    assert missing_file.startswith("gone.mp4: ") and "the word 'four'" in lost_word
    assert not outcome.error_lines
