"""One clip of a corpus with its labels, and the digest that identifies its content."""

import functools
import glob
import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lipspline.data.storage.limits import check_file
from lipspline.data.storage.outputs import OVERLAY_COMMENT
from lipspline.data.storage.paths import encode_names, is_image, list_directory, translate_os_errors
from lipspline.errors import InputError

DEFAULT_SPEAKER = "speaker"
NO_LABEL = -100  # of a clip with no word; torch's losses ignore it
SPLIT_PARTS = {
    **dict.fromkeys(("train", "training", "trainval", "pretrain"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MIN_CACHED_DIGEST_BYTES = 1 << 20
_MP4_TAG_BYTES = 256  # FFmpeg writes an MP4's tags last


@dataclass(frozen=True)
class Entry:
    """A clip and its labels. `start` and `end` cut it from a longer recording, in seconds."""

    path: Path
    word: str = ""  # empty for a sentence, and for an unlabelled clip
    speaker: str = DEFAULT_SPEAKER
    start: float | None = None
    end: float | None = None
    text: str | None = None  # a sentence's transcript
    split: str | None = None  # as the corpus names it, in lower case; `SPLIT_PARTS` has the usual names

    @property
    def name(self) -> str:
        """The clip's name in messages."""
        if self.start is None and self.end is None:
            return str(self.path)
        end = "the end" if self.end is None else f"{self.end:g} s"
        return f"{self.path} [{self.start or 0:g} s to {end}]"


def encode_words(entries: Sequence[Entry]) -> tuple[tuple[str, ...], list[int]]:
    """The distinct words in natural order, and each clip's index among them or `NO_LABEL`."""
    words, labels = encode_names([entry.word for entry in entries if entry.word])
    label_iterator = iter(labels)
    return words, [next(label_iterator) if entry.word else NO_LABEL for entry in entries]


def require_words(entries: Sequence[Entry]) -> None:
    """Raise `InputError` unless every clip has a word."""
    if unlabelled := [entry for entry in entries if not entry.word]:
        cause = "a sentence, with no single word" if unlabelled[0].text else "no word is given for it"
        others = f" (and {len(unlabelled) - 1} more like it)" if len(unlabelled) > 1 else ""
        remedy = "file clips as speaker/word/clip or word/clip, or give a manifest with a column named word"
        raise InputError(f"{cause}{others}; {remedy}", unlabelled[0].name)


def require_labels(entries: Sequence[Entry]) -> None:
    """Raise `InputError` unless every clip has a word or a transcript."""
    require_words([entry for entry in entries if not entry.text])


def find_lost_words(words: Iterable[str], usable_entries: Iterable[Entry]) -> list[InputError]:
    """An error for each of `words` that none of `usable_entries` has."""
    usable_words = {"", *(entry.word for entry in usable_entries)}
    lost_words = (word for word in dict.fromkeys(words) if word not in usable_words)
    return [InputError(f"the word {word!r}: none of its clips can be used") for word in lost_words]


def find_similar_speakers(entries: Iterable[Entry]) -> list[str]:
    """A warning for each set of speakers whose names differ only in case."""
    spellings = defaultdict(list)
    for speaker in dict.fromkeys(entry.speaker for entry in entries):
        spellings[speaker.casefold()].append(speaker)
    return [
        f"{' and '.join(map(repr, names))} count as different speakers; spell one person's name one way"
        for names in spellings.values()
        if len(names) > 1
    ]


def is_overlay(path: Path) -> bool:
    """Whether lipspline drew this file, by its default name or its tag. Opening a container is 20x slower."""
    if path.stem.endswith(".overlay"):
        return True
    if path.suffix.lower() == ".mp4" and path.is_file():
        with suppress(OSError), path.open("rb") as file:
            file.seek(-_MP4_TAG_BYTES, 2)
            return OVERLAY_COMMENT.encode() in file.read()
    return False


def list_frame_files(path: Path) -> list[Path] | None:
    """The ordered frames of a clip stored as images; None if `path` is not such a clip.

    Such a `path` is a directory, or the stem of a Tulips1 clip: Anthony11 for Anthony11.00001 and on.
    MIRACL-VC1's depth maps are skipped.
    """
    if path.is_dir():
        images = [file for file in list_directory(path) if is_image(file) and not is_overlay(file)]
        if not images:
            raise InputError("a directory with no frames (png, jpg, pgm or bmp) in it", path)
        return [file for file in images if not file.name.lower().startswith("depth_")] or images
    if path.exists():
        return None
    return sorted(path.parent.glob(glob.escape(path.name) + "." + "[0-9]" * 5)) or None


@functools.lru_cache(maxsize=256)
def _hash_file(path: Path, _file_version: tuple[int, ...]) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def compute_clip_digest(entry: Entry) -> str:
    """A hash of the clip's bytes and its cut. It ignores names, so a clip filed twice has one digest."""
    path = Path(entry.path)
    digest = hashlib.sha256(repr((float(entry.start or 0), entry.end and float(entry.end))).encode())
    with translate_os_errors(path):
        for file in list_frame_files(path) or [path]:
            check_file(file)
            stat = file.stat()
            # Only large files are cached: a manifest may cut hundreds of words from one recording.
            hash_file = _hash_file if stat.st_size >= _MIN_CACHED_DIGEST_BYTES else _hash_file.__wrapped__
            digest.update(hash_file(file, (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)))
    return digest.hexdigest()[:32]
