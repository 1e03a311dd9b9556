"""Recordings, streams and a changing vocabulary, as users meet them."""

import csv
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock, patch

import av
import numpy as np
import pytest
import torch

from lipspline import Extractor, InputError, LipReader
from lipspline.data.corpus import list_corpus
from lipspline.data.storage import limits
from lipspline.data.transcripts import Transcript, Word, write_transcripts
from lipspline.data.video import read_clip, write_video

SPOKEN_WORDS = ["two", "one", "three", "two"]  # Those of `recording_path`.


def get_words(transcript):
    return [word["word"] for word in transcript["words"]]


def test_transcribe_has_no_frame_limit(cli, rendered_model, recording_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FRAMES", 50)
    (actual,) = cli("transcribe", rendered_model, recording_path, "--json").json
    assert (actual["clip"], get_words(actual)) == (str(recording_path), SPOKEN_WORDS)
    middles = [(word["start"] + word["end"]) / 2 for word in actual["words"]]
    assert middles == pytest.approx([0.6, 1.8, 3.0, 4.2], abs=0.2)


def test_predict_points_to_transcribe(cli, rendered_model, recording_path):
    assert "use transcribe" in cli("predict", rendered_model, recording_path).out


def test_transcribe_reports_missing_file_and_processes_other_inputs(cli, rendered_model, recording_path):
    outcome = cli(
        "transcribe", rendered_model, "gone.mp4", recording_path, "--json", "-o", "all.json", code=1
    )
    assert outcome.error_lines == ["gone.mp4: no such file"]
    assert outcome.json == json.loads(Path("all.json").read_text())
    assert get_words(outcome.json[0]) == SPOKEN_WORDS


def test_partial_result_does_not_replace_a_complete_one(cli, rendered_model, recording_path):
    cli("transcribe", rendered_model, recording_path, recording_path, "-o", "all.csv")
    content = Path("all.csv").read_bytes()
    outcome = cli("transcribe", rendered_model, recording_path, "typo.mp4", "-o", "all.csv", code=1)
    assert [line.partition(": ")[0] for line in outcome.error_lines] == ["typo.mp4", "all.csv"]
    assert Path("all.csv").read_bytes() == content


def test_transcript_manifest_can_be_added_to_the_model(cli, rendered_model, recording_path):
    cli("transcribe", rendered_model, recording_path, "-o", "out/words.csv", "--overlay", "out/talk.mp4")
    assert sorted(entry.word for entry in list_corpus("out/words.csv")) == sorted(SPOKEN_WORDS)
    assert cli("add", rendered_model, "out/words.csv", "-o", "more", "--json").json["clips"] == 4
    frames = read_clip("out/talk.mp4").frames
    white = (frames[:, :, -45:] > 235).all(1).sum((1, 2))
    assert len(frames) == 120
    assert white[15] > 100


def test_outputs_are_checked_before_the_work(cli, rendered_model, recording_path):
    for arguments, message in (
        ([recording_path, "-o", "words.doc"], "end the name with"),
        ([recording_path, recording_path, "-o", "words.srt"], "holds one recording"),
        (["-", "-o", "words.csv"], "record it first"),
        ([recording_path, "--text", "one seven"], "no word 'seven'"),
    ):
        assert message in cli("transcribe", rendered_model, *arguments, code=1).error_lines[0]
    cli("transcribe", rendered_model, code=2)


def test_grammar_file_may_be_utf16_with_crlf(cli, rendered_model, recording_path):
    Path("grammar.txt").write_text("One|Two one|three\r\n\r\none | two\tone three two|one \r\n", "utf-16")
    assert (
        get_words(
            cli("transcribe", rendered_model, recording_path, "--grammar", "grammar.txt", "--json").json[0]
        )
        == SPOKEN_WORDS
    )


def test_stream_matches_transcribe_with_low_latency(rendered_model, recording_path, device):
    reader, clip = LipReader.load(rendered_model, device), read_clip(recording_path)
    stream, actual, delays = reader.live(), [], []
    for frame, time in zip(clip.frames.permute(0, 2, 3, 1).numpy(), clip.times.tolist(), strict=True):
        words = stream.push(frame, 1e9 + time)
        actual, delays = actual + words, delays + [time - word.end for word in words]
    actual += stream.finish()
    (expected,) = reader.transcribe(recording_path)
    assert [(w.word, w.start, w.end) for w in actual] == [(w.word, w.start, w.end) for w in expected.words]
    assert len(delays) == 3
    assert max(delays) < 0.6  # From the end of the spoken part.


def test_pipe_gives_words_before_it_ends_and_sigterm_keeps_them(rendered_model, recording_path, tmp_path):
    command = [sys.executable, "-m", "lipspline", "transcribe", rendered_model, "-", "--json"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "-o", tmp_path / "words.srt"], **pipes) as child:
        child.stdin.write(recording_path.read_bytes())
        child.stdin.flush()  # The pipe stays open, so the stream stalls.
        lines = [child.stdout.readline()]
        child.send_signal(signal.SIGTERM)
        lines += child.stdout.readlines()
        assert (child.wait(), child.stderr.read()) == (0, b"")
    assert [json.loads(line)["word"] for line in lines[:1]] == SPOKEN_WORDS[:1]
    assert (tmp_path / "words.srt").read_text().count("-->") == len(lines)


def test_camera_gives_the_same_words_as_a_file(cli, rendered_model, recording_path, monkeypatch):
    def open_camera(device, format, options, open_file=av.open):
        return open_file(str(recording_path) if device.endswith("1") else "missing")

    monkeypatch.setattr(av, "open", open_camera)
    with patch("torch.set_num_threads"):
        assert [
            line.split()[-1] for line in cli("transcribe", rendered_model, "--camera", 1).out.splitlines()
        ] == SPOKEN_WORDS
        assert (
            "camera 2: it cannot be read"
            in cli("transcribe", rendered_model, "--camera", 2, code=1).error_lines[0]
        )


MARKUP_TRANSCRIPT = Transcript(
    "a.mp4", (Word('<b>"é" & -->', 0.5, 1.25, 0.9), Word("=1+1", 3661.0, 3662.0, 0.8)), 4000.0
)


@pytest.mark.parametrize("name", ["words.srt", "words.vtt"])
def test_ffmpeg_reads_the_subtitles_as_plain_text(tmp_path, name):
    write_transcripts(tmp_path / name, [MARKUP_TRANSCRIPT])
    with av.open(tmp_path / name) as container:
        cues = [(p.pts, p.duration, p.decode()[0].dialogue.decode()) for p in container.demux() if p.size]
    plain = [(start, length, text.replace("\u2060", "")) for start, length, text in cues]
    assert plain == [(500, 750, MARKUP_TRANSCRIPT.words[0].word), (3661000, 1000, "=1+1")]


def test_textgrid_covers_the_recording(tmp_path):
    from praatio import textgrid

    write_transcripts(tmp_path / "words.TextGrid", [MARKUP_TRANSCRIPT])
    tier = textgrid.openTextgrid(str(tmp_path / "words.TextGrid"), True).getTier("words")
    assert [interval.label for interval in tier.entries] == [
        "",
        MARKUP_TRANSCRIPT.words[0].word,
        "",
        "=1+1",
        "",
    ]
    assert (tier.entries[1].end, tier.entries[-1].end) == (1.25, 4000)


def test_manifest_escapes_formulas_and_round_trips(tmp_path):
    write_transcripts(tmp_path / "words.csv", [MARKUP_TRANSCRIPT])
    with (tmp_path / "words.csv").open(encoding="utf-8-sig") as file:
        assert [row["word"] for row in csv.DictReader(file)][1] == "'=1+1"
    assert {entry.word for entry in list_corpus(tmp_path / "words.csv")} == {
        w.word for w in MARKUP_TRANSCRIPT.words
    }


def test_add_and_remove_need_no_training_video(cli, rendered_corpus):
    cli("train", rendered_corpus / "s1", rendered_corpus / "s2", "-o", "model")
    assert cli("remove", "model", "three", "-o", "fewer", "--json").json["vocabulary"] == ["one", "two"]
    Path("new.csv").write_text(f"path,word\n{rendered_corpus / 's1/three/take01.mp4'},tres\n")
    assert cli("add", "fewer", "new.csv", "-o", "more", "--json").json["vocabulary"] == ["one", "tres", "two"]
    clip = rendered_corpus / "s1/three/take02.mp4"
    assert cli("predict", "more", clip, "--json").json[0]["word"] == "tres"
    assert cli("predict", "more", clip, "--words", "one,two", "--json").json[0]["word"] != "tres"
    assert str(rendered_corpus).encode() not in Path("more").read_bytes()


def test_format_1_model_transcribes_but_rejects_add(cli, rendered_corpus):
    released = Path(__file__).parents[1] / "released/0.1.0"
    assert get_words(
        cli("transcribe", released / "model.safetensors", released / "two.mp4", "--json").json[0]
    ) == ["two"]
    (error_line,) = cli(
        "add", released / "model.safetensors", rendered_corpus, "-o", "new", code=1
    ).error_lines
    assert "lacks its training clips' features" in error_line


def test_transcribe_rejects_the_papers_classifiers(rendered_corpus, recording_path):
    with pytest.raises(InputError, match="only the default word model"):
        LipReader(classifier="spline").fit(rendered_corpus / "s1").transcribe(recording_path)


def test_predict_accepts_any_collection_of_clips(rendered_model, rendered_corpus):
    reader = LipReader.load(rendered_model)
    paths = [rendered_corpus / f"s1/{word}/take01.mp4" for word in ("one", "two")]
    arrays = np.stack([read_clip(path).frames.permute(0, 2, 3, 1).numpy() for path in paths])
    measured = Extractor().measure(paths)
    mixed = [measured[0], paths[1]]
    for clips in (np.array(paths), np.array(list(map(str, paths))), iter(paths), arrays, measured, mixed):
        assert [prediction.word for prediction in reader.predict(clips)] == ["one", "two"]
    assert [reader.predict(clip)[0].word for clip in (arrays[0], measured[1])] == ["one", "two"]
    assert LipReader().fit(iter(measured), np.array(["a", "b"])).words == ("a", "b")
    for invalid_clip in (3, None, {"a": 1}):
        with pytest.raises(InputError, match="a clip is a path or an array"):
            reader.predict(invalid_clip)


def test_evaluate_reports_refusals_and_sets_ignored_clips_aside(cli, rendered_corpus):
    rows = [
        f"{e.path},{'_ignore' if e.word == 'three' else e.word}" for e in list_corpus(rendered_corpus / "s1")
    ]
    Path("clips.csv").write_text("\n".join(["path,word", *rows[:5], *rows[8:]]))
    result = cli("evaluate", "clips.csv", "--splits", 2, "--json", "--report", "report.html").json
    assert result["words"] == ["one", "two"]
    assert result["predict"] == {"refused": 0, "right": 1, "tests": 8}


def test_overlay_option_does_not_replace_a_recording(cli, rendered_model, recording_path):
    frames = read_clip(recording_path).frames[:30]
    write_video("first.mp4", frames)
    shutil.copy("first.mp4", "recording.mp4")
    content = Path("recording.mp4").read_bytes()
    for others in (["first.mp4"], ["first.mp4", recording_path]):  # As a shell expands --overlay *.mp4.
        (line,) = cli("transcribe", rendered_model, "--overlay", "recording.mp4", *others, code=1).error_lines
        assert line.startswith("recording.mp4: ") and "--overwrite" in line
    assert Path("recording.mp4").read_bytes() == content


def test_corrected_manifest_is_replaced_only_with_overwrite(cli, rendered_model, recording_path):
    arguments = "transcribe", rendered_model, recording_path, "-o", "words.csv"
    cli(*arguments)
    corrected = Path("words.csv").read_bytes().replace(b"three", b"four")
    Path("words.csv").write_bytes(corrected)
    assert "--overwrite" in cli(*arguments, code=1).error_lines[0]
    assert Path("words.csv").read_bytes() == corrected
    cli(*arguments, "--overwrite")
    assert b"three" in Path("words.csv").read_bytes()


def test_failed_overlay_keeps_the_transcript(cli, rendered_model, recording_path, monkeypatch):
    error = InputError("No space left on device", "overlay.mp4")
    monkeypatch.setattr("lipspline.reader.transcription.write_overlay", Mock(side_effect=error))
    options = "-o", "words.srt", "--overlay", "overlay.mp4", "--json"
    outcome = cli("transcribe", rendered_model, recording_path, *options, code=1)
    assert outcome.error_lines == [str(error)] and get_words(outcome.json[0]) == SPOKEN_WORDS
    assert Path("words.srt").read_text().count("-->") == 4


def test_transcript_reports_intervals_without_a_mouth(cli, rendered_model, recording_path):
    frames = read_clip(recording_path).frames
    black = torch.zeros_like(frames[:50])
    write_video("dark.mkv", torch.cat([frames[:60], black, frames[60:], black]))
    (transcript,) = cli("transcribe", rendered_model, "dark.mkv", "--json").json
    assert np.array(transcript["gaps"]) == pytest.approx(np.array([[2.4, 4.4], [6.8, 8.8]]), abs=0.3)
    assert cli("transcribe", rendered_model, "dark.mkv").out.count("(no mouth)") == 2


def test_text_may_have_punctuation_and_known_phrases(rendered_corpus, recording_path):
    entries = list_corpus(rendered_corpus / "s1")
    reader = LipReader().fit(entries, [entry.word.replace("one", "lights on") for entry in entries])
    (transcript,) = reader.transcribe(recording_path, text="Two, lights on; three two.")
    assert [word.word for word in transcript.words] == ["two", "lights on", "three", "two"]
