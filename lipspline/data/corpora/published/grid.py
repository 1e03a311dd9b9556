"""GRID: sentences of six words, each with an alignment file."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry
from lipspline.data.storage.paths import normalise_name
from lipspline.data.storage.tables import read_text
from lipspline.errors import InputError

_TICKS_PER_SECOND = 25_000
_MARGIN_TICKS = 2_000  # two frames on each side: the lips move before the audio starts
_PAUSES = ("sil", "sp")
_DIGITS = ("one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SLOT_CODES = (  # a file's name has a character for each word: bbaf2n is "bin blue at f two now"
    {word[0]: word for word in ("bin", "lay", "place", "set")},
    {word[0]: word for word in ("blue", "green", "red", "white")},
    {word[0]: word for word in ("at", "by", "in", "with")},
    {letter: letter for letter in "abcdefghijklmnopqrstuvxyz"},
    {"z": "zero"} | {str(number): word for number, word in enumerate(_DIGITS, 1)},
    {word[0]: word for word in ("again", "now", "please", "soon")},
)


def _find_speaker(root: Path, path: Path) -> str:
    """The nearest directory named like s1 or s1_processed, up to and including `root`."""
    for name in reversed((root.resolve().name, *path.parent.relative_to(root).parts)):
        if match := re.match(r"s\d+(?![a-z0-9])", name, re.IGNORECASE):
            return match[0].lower()
    return DEFAULT_SPEAKER


def _read_alignment(path: Path) -> list[tuple[str, float, float]]:
    """Each word with its start and end in seconds."""
    words = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        match = re.fullmatch(r"(\d{1,12})\s+(\d{1,12})\s+(\S+)", line.strip())
        if line.strip() and (not match or int(match[1]) > int(match[2])):
            raise InputError(f"line {number}: expected a start, an end and a word: 23750 29500 bin", path)
        if match and match[3].lower() not in _PAUSES:
            start, end = max(0, int(match[1]) - _MARGIN_TICKS), int(match[2]) + _MARGIN_TICKS
            words.append((normalise_name(match[3]), start / _TICKS_PER_SECOND, end / _TICKS_PER_SECOND))
    if not words:
        raise InputError("there are no words in it", path)
    return words


def _decode_file_name(video: Path) -> str | None:
    words = [codes.get(char, "") for char, codes in zip(video.stem.lower(), _SLOT_CODES, strict=False)]
    return " ".join(words) if len(video.stem) == len(_SLOT_CODES) and all(words) else None


def _match_speaker(speaker: str, video_stems: set[str], aligned_stems: dict[str, set[str]]) -> str | None:
    """The speaker directory of alignments that holds the sentences of `video_stems`, if exactly one does.

    On Zenodo, most of these directories carry another speaker's number. Two speakers share few sentences.
    """
    counts = {
        name: len(video_stems & stems) for name, stems in aligned_stems.items() if name != DEFAULT_SPEAKER
    }
    counts = {
        name: n for name, n in counts.items() if 2 * n >= min(len(video_stems), len(aligned_stems[name]))
    }
    best = [name for name, count in counts.items() if count == max(counts.values())]
    return speaker if speaker in best else best[0] if len(best) == 1 else None


def _pair_alignments(
    root: Path, videos: list[Path], alignments: list[Path]
) -> Iterator[tuple[Path, str, list[Path]]]:
    """Yield each video with its speaker and its candidate alignments. Speakers share some file names."""
    speakers = {file: _find_speaker(root, file) for file in videos + alignments}
    video_stems, aligned_stems, alignments_by_stem = defaultdict(set), defaultdict(set), defaultdict(list)
    for file in videos:
        video_stems[speakers[file]].add(file.stem)
    for file in alignments:
        aligned_stems[speakers[file]].add(file.stem)
        alignments_by_stem[file.stem].append(file)
    matches = {name: _match_speaker(name, stems, aligned_stems) for name, stems in video_stems.items()}
    for video in videos:
        speaker, same_stem = speakers[video], alignments_by_stem[video.stem]
        matched = [file for file in same_stem if speakers[file] == matches[speaker]]
        unassigned = [file for file in same_stem if speakers[file] == DEFAULT_SPEAKER]
        candidates = (
            (unassigned or matched or same_stem) if speaker == DEFAULT_SPEAKER else (matched or unassigned)
        )
        yield video, speaker, [file for file in candidates if file.is_relative_to(video.parent)] or candidates


def read_grid(
    root: Path, files: list[Path], videos: list[Path], errors: list[InputError], sentences: bool
) -> list[Entry]:
    """Each aligned word, or with `sentences` each video. Without an alignment, its name gives the text."""
    alignments = [file for file in files if file.suffix.lower() == ".align"]
    has_alignments = not {file.stem for file in alignments}.isdisjoint(video.stem for video in videos)
    if not has_alignments and not (sentences and all(map(_decode_file_name, videos))):
        return []
    entries = []
    for video, speaker, candidates in _pair_alignments(root, videos, alignments):
        try:
            if len(candidates) == 1 and sentences:
                text = " ".join(word for word, _, _ in _read_alignment(candidates[0]))
                entries.append(Entry(video, "", speaker, text=text))
            elif len(candidates) == 1:
                entries += [
                    Entry(video, word, speaker, start, end)
                    for word, start, end in _read_alignment(candidates[0])
                ]
            elif sentences and _decode_file_name(video):
                entries.append(Entry(video, "", speaker, text=_decode_file_name(video)))
            else:
                raise InputError(
                    f"expected one {video.stem}.align for its speaker, found {len(candidates)}", video
                )
        except InputError as error:
            errors.append(error)
    return entries
