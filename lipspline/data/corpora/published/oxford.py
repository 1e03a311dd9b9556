"""LRW, LRS2 and LRS3: television and talks, with a text file beside each video."""

import re
from contextlib import suppress
from pathlib import Path

from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry
from lipspline.data.storage.paths import normalise_name
from lipspline.data.storage.tables import read_text
from lipspline.errors import InputError

_SPLITS = ("train", "val", "test")  # LRW's directories, and LRS2's list files
_LRW_SECONDS = 1.16  # the word is in the middle of each clip
_LRW_MARGIN_SECONDS = 0.08  # on each side: the lips move before the audio starts
_LRW_DURATION = re.compile(r"^\s*Duration:\s*(\d*\.?\d+)(?!\S)", re.MULTILINE)
_LRS_TEXT = re.compile(r"\s*Text:(.*)")
_LRS_SPLIT_DIRECTORIES = ("pretrain", "trainval", "test")


def _parse_lrw_word(video: Path) -> str | None:
    """ABOUT, for ABOUT/train/ABOUT_00001.mp4."""
    directory = video.absolute().parent
    word = directory.parent.name
    return word if directory.name in _SPLITS and video.stem.rpartition("_")[0] == word else None


def _read_lrw_cut(path: Path) -> tuple[float | None, float | None]:
    match = _LRW_DURATION.search(read_text(path))
    if not match:
        raise InputError("expected a line like: Duration: 0.35 seconds", path)
    start = round((_LRW_SECONDS - float(match[1])) / 2 - _LRW_MARGIN_SECONDS, 6)
    return (start, round(_LRW_SECONDS - start, 6)) if start > 0 else (None, None)


def read_lrw(files: set[Path], videos: list[Path], errors: list[InputError]) -> list[Entry]:
    """Each word, cut to its stated duration. A video with no text file stays whole."""
    words = {video: _parse_lrw_word(video) for video in videos}
    entries = []
    for video, word in words.items() if any(words.values()) else ():
        sidecar, split = video.with_suffix(".txt"), video.absolute().parent.name
        try:
            if not word:
                raise InputError("not filed as LRW clips are, like ABOUT/train/ABOUT_00001.mp4", video)
            start, end = _read_lrw_cut(sidecar) if sidecar in files else (None, None)
            entries.append(Entry(video, normalise_name(word), DEFAULT_SPEAKER, start, end, split=split))
        except InputError as error:
            errors.append(error)
    return entries


def _is_lrs_transcript(path: Path) -> bool:
    with suppress(InputError):
        return _LRS_TEXT.match(read_text(path, 100)) is not None
    return False


def _read_lrs2_splits(main_directory: Path) -> dict[str, str]:
    """The split of each ID/NNNNN, from the list files beside `main_directory` or one level higher."""
    splits: dict[str, str] = {}
    for split in _SPLITS:
        candidates = (directory / f"{split}.txt" for directory in main_directory.parents[:2])
        if path := next(filter(Path.is_file, candidates), None):
            splits |= {row[0]: split for row in map(str.split, read_text(path).splitlines()) if row}
    return splits


def read_lrs(files: set[Path], videos: list[Path], errors: list[InputError]) -> list[Entry]:
    """Each sentence. Its directory, which names a programme or a talk, is taken as the speaker."""
    sidecars = (video.with_suffix(".txt") for video in videos if re.fullmatch(r"\d{5}", video.stem))
    if not any(sidecar in files and _is_lrs_transcript(sidecar) for sidecar in sidecars):
        return []
    subsets = {video.absolute().parent.parent for video in videos}
    listed_splits = {subset: _read_lrs2_splits(subset) if subset.name == "main" else {} for subset in subsets}
    entries = []
    for video in videos:
        talk, sidecar = video.absolute().parent, video.with_suffix(".txt")
        split = listed_splits[talk.parent].get(f"{talk.name}/{video.stem}")
        split = talk.parent.name if talk.parent.name in _LRS_SPLIT_DIRECTORIES else split
        try:
            if sidecar not in files:
                raise InputError(f"expected its transcript beside it, as {sidecar.name}", video)
            match = _LRS_TEXT.match(read_text(sidecar))
            text = normalise_name(re.sub(r"\{\w+\}", " ", match[1])) if match else ""  # {LG} is laughter
            if not text:
                raise InputError("expected a first line like: Text: THE WORDS SPOKEN", sidecar)
            entries.append(Entry(video, "", normalise_name(talk.name), text=text, split=split))
        except InputError as error:
            errors.append(error)
    return entries
