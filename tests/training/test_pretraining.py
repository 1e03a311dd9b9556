"""`lipspline pretrain`: bad audio, resuming, several devices and the output policy."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

from lipspline.encoder import LipEncoder
from lipspline.errors import BadClipsError, InputError
from lipspline.training.pretraining import pretrain_encoder


def test_command_corrects_or_names_each_bad_file(cli, videos):
    outcome = cli("pretrain", videos, "-o", "encoder.safetensors", "--steps", 50, "--skip-bad", "--json")
    summary = outcome.json
    assert summary["audio_delays"] == {str(videos / "bad/late.mp4"): pytest.approx(0.28, abs=0.041)}
    causes = {Path(line.split(": ")[0]).stem: line for line in summary["skipped"]}
    assert causes.keys() == {"mute", "silent", "music"}
    assert "no audio" in causes["mute"] and "is silent" in causes["silent"]
    assert "does not follow the lips" in causes["music"]
    assert summary["seconds"] == pytest.approx(8 * 5, abs=2.6)
    assert summary["match_accuracy"] == 1
    assert len(LipEncoder.load("encoder.safetensors").input_names) == 131
    assert (outcome.error_lines, [path.name for path in Path().iterdir()]) == ([], ["encoder.safetensors"])


@pytest.mark.parametrize(("name", "cause"), [("mute", "no audio"), ("silent", "is silent")])
def test_unusable_audio_is_an_error_without_skip_bad(videos, tmp_path, name, cause):
    with pytest.raises(BadClipsError, match=f"{name}.mp4.*{cause}"):
        pretrain_encoder([videos / "good/0.mp4", videos / f"bad/{name}.mp4"], tmp_path / "encoder")
    assert not (tmp_path / "encoder").exists()


def test_unrelated_audio_alone_is_refused(videos, tmp_path):
    with pytest.raises(InputError, match="does not follow the lips"):
        pretrain_encoder(videos / "bad/music.mp4", tmp_path / "encoder")


def test_manifest_test_split_is_not_read(videos, tmp_path):
    for name in ("mute", "silent"):
        shutil.copy(videos / f"bad/{name}.mp4", tmp_path)
    (tmp_path / "all.csv").write_text("path,word,split\nmute.mp4,a,test\nsilent.mp4,a,train\n")
    with pytest.raises(BadClipsError) as raised:
        pretrain_encoder(tmp_path / "all.csv", tmp_path / "encoder")
    assert [Path(error.path).stem for error in raised.value.errors] == ["silent"]


def test_existing_file_is_protected(videos, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="overwrite"):
        pretrain_encoder(videos / "good", tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_interrupted_run_resumes_to_same_encoder(videos, tmp_path):
    def interrupt(stage, done, total):
        if (stage, done) == ("Training", 52):
            raise KeyboardInterrupt

    random_state, reports = torch.get_rng_state(), []
    expected = pretrain_encoder(videos / "good", tmp_path / "whole", steps=55, device="cpu")
    assert torch.equal(torch.get_rng_state(), random_state)
    with pytest.raises(KeyboardInterrupt):
        pretrain_encoder(videos / "good", tmp_path / "resumed", steps=55, device="cpu", progress=interrupt)
    actual = pretrain_encoder(
        videos / "good",
        tmp_path / "resumed",
        steps=55,
        device="cpu",
        progress=lambda *args: reports.append(args),
    )
    assert [report[1] for report in reports if report[0] != "Tracking"] == [51, 52, 53, 54, 55]
    torch.testing.assert_close(actual.encoder.state_dict(), expected.encoder.state_dict())


def test_two_processes_train_one_encoder(videos, tmp_path, capfd, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    result = pretrain_encoder(videos / "good", tmp_path / "encoder", steps=50, device="cpu", devices=2)
    assert result.match_accuracy == 1
    assert LipEncoder.load(tmp_path / "encoder").compute_digest() == result.encoder.compute_digest()
    assert capfd.readouterr().err == ""


def test_speech_model_supplies_targets(videos, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "d_model": 16, "decoder_layers": 0}
    config = transformers.WhisperConfig(**sizes, encoder_ffn_dim=16, init_std=0.2)
    transformers.WhisperModel(config).save_pretrained(tmp_path / "whisper")
    transformers.WhisperFeatureExtractor().save_pretrained(tmp_path / "whisper")
    result = pretrain_encoder(
        videos / "good", tmp_path / "e", speech_model=str(tmp_path / "whisper"), steps=50
    )
    assert result.match_accuracy == 1
    with pytest.raises(InputError, match="not a Whisper model"):
        pretrain_encoder(videos / "good", tmp_path / "e", speech_model=str(tmp_path))
