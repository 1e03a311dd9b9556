"""The words detected in recordings, and their file formats: subtitles, TextGrids, manifests and JSON."""

import csv
import html
import io
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from lipspline.data.storage.outputs import write_output
from lipspline.data.storage.paths import format_manifest_path
from lipspline.data.storage.tables import escape_cell
from lipspline.errors import InputError

MANIFEST_SUFFIXES = (".csv", ".tsv")
_WORD_JOINER = "\u2060"  # Invisible. SubRip has no escapes, and this stops "<b>" from parsing as a tag.


@dataclass(frozen=True)
class Word:
    word: str
    start: float  # Seconds from the recording's first frame.
    end: float
    probability: float


@dataclass(frozen=True)
class Transcript:
    clip: str
    words: tuple[Word, ...]  # In order, and not overlapping.
    duration: float  # Of the recording, in seconds.
    gaps: tuple[tuple[float, float], ...] = ()  # The start and end of each interval with no mouth.

    @property
    def text(self) -> str:
        return " ".join(word.word for word in self.words)

    def to_json(self) -> dict[str, Any]:
        return {"clip": self.clip, "words": list(map(asdict, self.words)), "gaps": list(map(list, self.gaps))}


def _shift_to_container_clock(transcript: Transcript) -> Transcript:
    """Players count from the container's start, and the video can begin after the audio."""
    from lipspline.data.media.containers import read_video_offset  # PyAV is slow to import.

    offset = read_video_offset(Path(transcript.clip)) if Path(transcript.clip).is_file() else 0
    words = tuple(
        replace(word, start=word.start + offset, end=word.end + offset) for word in transcript.words
    )
    return replace(transcript, words=words, duration=transcript.duration + offset)


def _format_timestamp(seconds: float, separator: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}".replace(".", separator)


def _format_cue(number: int, word: Word, separator: str, text: str) -> str:
    start, end = (_format_timestamp(seconds, separator) for seconds in (word.start, word.end))
    return f"{number}\n{start} --> {end}\n{text}\n\n"


def _format_subrip(transcript: Transcript) -> str:
    cues = []
    for number, word in enumerate(transcript.words, 1):
        text = word.word
        for markup in ("<", "{", "--"):
            text = text.replace(markup, markup + _WORD_JOINER)
        cues.append(_format_cue(number, word, ",", text))
    return "".join(cues)


def _format_webvtt(transcript: Transcript) -> str:
    words = enumerate(transcript.words, 1)
    cues = (_format_cue(number, word, ".", html.escape(word.word, quote=False)) for number, word in words)
    return "WEBVTT\n\n" + "".join(cues)


def _format_textgrid(transcript: Transcript) -> str:
    """Praat's long format. Its intervals must cover the whole recording, so pauses are empty intervals."""
    intervals, previous_end = [], 0.0
    for word in transcript.words:
        intervals += [(previous_end, word.start, ""), (word.start, word.end, word.word.replace('"', '""'))]
        previous_end = word.end
    duration = max(previous_end, transcript.duration)
    intervals.append((previous_end, duration, ""))
    intervals = [(start, end, text) for start, end, text in intervals if end > start]
    lines = ['File type = "ooTextFile"', 'Object class = "TextGrid"', ""]
    lines += ["xmin = 0", f"xmax = {duration}", "tiers? <exists>", "size = 1", "item []:", "    item [1]:"]
    tier = ['class = "IntervalTier"', 'name = "words"', "xmin = 0", f"xmax = {duration}"]
    tier.append(f"intervals: size = {len(intervals)}")
    for number, (start, end, text) in enumerate(intervals, 1):
        tier += [f"intervals [{number}]:", f"    xmin = {start}", f"    xmax = {end}", f'    text = "{text}"']
    return "\n".join([*lines, *(" " * 8 + line for line in tier), ""])


def _format_manifest(transcripts: Sequence[Transcript], path: Path) -> str:
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", lineterminator="\n")
    writer.writerow(["path", "word", "start", "end", "probability"])
    for transcript in transcripts:
        clip = format_manifest_path(transcript.clip, path)
        for word in transcript.words:
            numbers = (f"{number:.3f}" for number in (word.start, word.end, word.probability))
            writer.writerow([escape_cell(clip), escape_cell(word.word), *numbers])
    return "\ufeff" + text.getvalue()  # Without the byte-order mark, Excel does not read UTF-8.


_SINGLE_RECORDING_FORMATS = {".srt": _format_subrip, ".vtt": _format_webvtt, ".textgrid": _format_textgrid}


def check_transcript_name(path: Path, recording_count: int) -> None:
    """Raise unless the suffix of `path` names a format that can hold `recording_count` recordings."""
    suffix = path.suffix.lower()
    if suffix not in (*_SINGLE_RECORDING_FORMATS, *MANIFEST_SUFFIXES, ".json"):
        raise InputError("end the name with .srt, .vtt, .TextGrid, .csv, .tsv or .json", path)
    if suffix in _SINGLE_RECORDING_FORMATS and recording_count != 1:
        raise InputError(
            f"this format holds one recording, not {recording_count}; .csv holds any number", path
        )


def write_transcripts(
    path: str | Path, transcripts: Sequence[Transcript], overwrite: bool = False, is_partial: bool = False
) -> None:
    """Write the format that the suffix of `path` names. The last two arguments are those of `open_output`.

    Subtitles and TextGrids count from the container's start; manifests and JSON from the first video frame.
    """
    path = Path(path)
    check_transcript_name(path, len(transcripts))
    if format_transcript := _SINGLE_RECORDING_FORMATS.get(path.suffix.lower()):
        text = format_transcript(_shift_to_container_clock(transcripts[0]))
    elif path.suffix.lower() in MANIFEST_SUFFIXES:
        text = _format_manifest(transcripts, path)
    else:
        text = json.dumps([transcript.to_json() for transcript in transcripts]) + "\n"
    write_output(path, "transcript", text, overwrite, is_partial)
