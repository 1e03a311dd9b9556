"""AVLetters, MIRACL-VC1, OuluVS2 and Tulips1: isolated words, labelled by their file names."""

import re
from pathlib import Path

from lipspline.data.corpora.entry import Entry
from lipspline.data.storage.paths import Tree, is_clip_file, normalise_name
from lipspline.errors import InputError

_MIRACL_LABELS = {
    "words": "begin,choose,connection,navigation,next,previous,start,stop,hello,web",
    "phrases": "stop navigation,excuse me,I am sorry,thank you,good bye,I love this game,nice to meet you,"
    "you are welcome,how are you,have a good time",
}
_TULIPS_WORDS = ("one", "two", "three", "four")
_OULU_PHRASES = (
    *("excuse me", "goodbye", "hello", "how are you", "nice to meet you"),
    *("see you", "I am sorry", "thank you", "have a good time", "you are welcome"),
)
_OULU_FIRST_PHRASE, _OULU_TAKE_COUNT = 31, 3


def read_isolated_words(
    tree: Tree, files: list[Path], videos: list[Path], errors: list[InputError]
) -> list[Entry]:
    """Two versions of a corpus, such as raw and cropped, are refused: a take would be in both splits."""
    entries = _read_avletters(files, errors) or _read_miracl(tree, errors) or _read_oulu(videos, errors)
    entries = entries or _read_tulips(files)
    first_paths: dict[tuple[str, str, str], Path] = {}
    for entry in entries:
        first_path = first_paths.setdefault((entry.speaker, entry.word, entry.path.name), entry.path)
        if first_path != entry.path:
            raise InputError(f"the same take as {first_path}; give one copy of the corpus", entry.path)
    return entries


def _read_avletters(files: list[Path], errors: list[InputError]) -> list[Entry]:
    """Lips/A1_Anya-lips.mat is Anya's first A."""
    matches = {file: re.fullmatch(r"([A-Z])\d_(.+)-lips\.mat", file.name, re.IGNORECASE) for file in files}
    entries = [Entry(file, m[1].upper(), normalise_name(m[2])) for file, m in matches.items() if m]
    if len({entry.path.parent for entry in entries}) != 1:
        return []  # there are none, or the user has sorted them into directories that name the words
    cause = "not named as AVLetters files are, like A1_Anya-lips.mat"
    errors += [InputError(cause, file) for file in files if is_clip_file(file) and not matches[file]]
    return entries


def _read_miracl(tree: Tree, errors: list[InputError]) -> list[Entry]:
    """F01/words/03/07/color_001.jpg is a frame of F01's seventh take of the third word."""
    entries, misfiled = [], []
    for directory, files in tree.items():
        if match := re.search(r"([^/]+)/(words|phrases)/(0[1-9]|10)/\d+$", directory.absolute().as_posix()):
            word = _MIRACL_LABELS[match[2]].split(",")[int(match[3]) - 1]
            entries.append(Entry(directory, word, normalise_name(match[1])))
        elif any(file.name.startswith("color_") for file in files):
            misfiled.append(InputError("not filed as MIRACL-VC1 takes are, like F01/words/03/07", directory))
    errors += misfiled if entries else []
    return entries


def _read_oulu(videos: list[Path], errors: list[InputError]) -> list[Entry]:
    """s12_v1_u34.mp4 is utterance 34 of speaker 12, from view 1 of 5.

    All views show the same takes, so only the most frontal is listed. Digit strings are listed, with no word,
    only if there are no phrases.
    """
    matches = {
        file: m for file in videos if (m := re.fullmatch(r"(s\d+)_v([1-5])_u(\d+)", file.stem.lower()))
    }
    cause = "not named as OuluVS2 files are, like s1_v1_u31.mp4"
    errors += [InputError(cause, file) for file in videos if matches and file not in matches]
    frontal_view = min((match[2] for match in matches.values()), default=None)
    entries = []
    for file, match in matches.items():
        index = (int(match[3]) - _OULU_FIRST_PHRASE) // _OULU_TAKE_COUNT
        if match[2] == frontal_view:
            entries.append(
                Entry(file, _OULU_PHRASES[index] if 0 <= index < len(_OULU_PHRASES) else "", match[1])
            )
    return [entry for entry in entries if entry.word] or entries


def _read_tulips(files: list[Path]) -> list[Entry]:
    """Anthony21.00003 is the third frame of Anthony's first "two". The clip is named Anthony21."""
    matches = {
        file.with_suffix(""): m
        for file in files
        if (m := re.fullmatch(r"([A-Za-z]+)([1-4])[12]\.\d{5}", file.name))
    }
    return [Entry(clip, _TULIPS_WORDS[int(match[2]) - 1], match[1]) for clip, match in matches.items()]
