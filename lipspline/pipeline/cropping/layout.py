"""Which clips are cropped, and the output paths of their crops, transcripts and manifests."""

import csv
import io
import os
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from lipspline.conventions import DEFAULT_FPS
from lipspline.data.corpora.entry import SPLIT_PARTS, Entry
from lipspline.data.corpus import find_clips, list_corpus
from lipspline.data.storage import limits
from lipspline.data.storage.paths import TABLE_SUFFIXES, find_corpus_root, make_absolute, translate_os_errors
from lipspline.data.storage.tables import escape_cell
from lipspline.data.video import open_clip
from lipspline.errors import BadClipsError, InputError

_MANIFEST_COLUMNS = ("path", "word", "text", "speaker", "start", "end", "split")


class Layout(NamedTuple):
    crops: dict[Entry, Path]  # The output path of each whole file, or of each cut of a very long file.
    labels: dict[Path, tuple[Path, list[Entry]]]  # By output path: the source, and a manifest's new rows.
    errors: list[InputError]


def make_layout(inputs: Sequence[Path], output: Path, fps: float) -> Layout:
    """Mirror the deepest directory that contains all clips of `inputs`. Files in `output` are not inputs."""
    clips: list[Entry] = []
    transcripts: list[Path] = []
    manifest_rows: dict[Path, tuple[Path, list[Entry]]] = {}
    errors: list[InputError] = []
    anchors = []  # Paths whose parent directories are mirrored.
    for path in inputs:
        if not path.exists():
            raise InputError("no such file or directory", path)
        if path.resolve() == output.resolve():
            raise InputError("it is one of the inputs; write to another directory", output)
        try:
            if path.is_dir():
                clip_paths, files = find_clips(path, errors, output)
                if not clip_paths:
                    raise InputError("no clips in it", path)
                clips += map(Entry, clip_paths)
                transcripts += _find_transcripts(clip_paths, files)
                anchors.append(make_absolute(path if clip_paths == [path] else path / "clip"))
            else:
                entries = list_corpus(path, errors)
                clips += entries
                anchors += [make_absolute(entry.path) for entry in entries]
                if path.suffix.lower() in TABLE_SUFFIXES:
                    manifest_rows.setdefault(output / f"{path.stem}.csv", (path, []))[1].extend(entries)
        except InputError as error:
            errors += error.errors if isinstance(error, BadClipsError) else [error]
    if not clips:
        raise BadClipsError(errors)
    root = find_corpus_root(anchors)

    def mirror(path: Path) -> Path:  # Inputs on several drives have no root, so each drive gets a directory.
        path = make_absolute(path)
        return output / (path.relative_to(root) if root else Path(path.drive.strip(":\\"), *path.parts[1:]))

    # A file over the frame limit cannot be cropped whole, so each of its cuts becomes a crop.
    long_paths = {
        path for path in {clip.path for clip in clips if clip.end} if _exceeds_frame_limit(path, fps)
    }
    sources = {
        clip: Entry(clip.path, start=clip.start, end=clip.end)
        if clip.path in long_paths
        else Entry(clip.path)
        for clip in clips
    }
    keys = {source: replace(source, path=mirror(source.path)) for source in sources.values()}
    unique_sources = {key: source for source, key in keys.items()}
    targets = _name_crops(unique_sources)

    def make_row(entry: Entry) -> Entry:
        row = replace(entry, path=targets[keys[sources[entry]]])
        return replace(row, start=None, end=None) if entry.path in long_paths else row

    manifests = {path: (source, list(map(make_row, rows))) for path, (source, rows) in manifest_rows.items()}
    crops = {source: targets[key] for key, source in unique_sources.items()}
    _check_collisions([*inputs, *(source.path for source in crops)], [*crops.values(), *manifests])
    return Layout(crops, {mirror(path): (path, []) for path in transcripts} | manifests, errors)


def _find_transcripts(clip_paths: Sequence[Path], files: Iterable[Path]) -> list[Path]:
    """NAME.txt beside its clip, GRID's NAME.align in any directory, and the split lists of LRS2."""
    text_paths = {path.with_name(f"{path.stem}.txt") for path in clip_paths}
    stems = {path.stem for path in clip_paths}

    def is_split_list(file: Path) -> bool:
        is_named_as_split = file.suffix == ".txt" and file.stem in SPLIT_PARTS
        return is_named_as_split and any([*file.parent.glob("main/"), *file.parent.glob("*/main/")])

    return [
        file
        for file in files
        if file in text_paths
        or (file.suffix.lower() == ".align" and file.stem in stems)
        or is_split_list(file)
    ]


def _exceeds_frame_limit(path: Path, fps: float) -> bool:
    """By the file's header, before or after resampling to `fps`."""
    with suppress(InputError), translate_os_errors(path):
        clip = open_clip(path, 0.0, DEFAULT_FPS)
        clip.frames.close()
        return clip.declared_frame_count * max(1, fps / clip.fps) > limits.MAX_FRAMES
    return False


def _name_crops(sources: dict[Entry, Entry]) -> dict[Entry, Path]:
    """take.mov gives take.mp4, or take.mov.mp4 if that name would be ambiguous. A cut adds its times.

    Args:
        sources: each source, keyed by a copy that has its mirrored path.
    """
    stems = {
        key.path: key.path if source.path.is_dir() else key.path.with_suffix("")
        for key, source in sources.items()
    }
    stem_counts = Counter(str(stem).casefold() for stem in stems.values())
    targets = {}
    for key in sources:
        stem = key.path if stem_counts[str(stems[key.path]).casefold()] > 1 else stems[key.path]
        targets[key] = Path(f"{stem}_{key.start or 0:.3f}-{key.end:.3f}.mp4" if key.end else f"{stem}.mp4")
    return targets


def _check_collisions(input_paths: Iterable[Path], output_paths: Iterable[Path]) -> None:
    causes = dict.fromkeys(
        map(os.path.realpath, input_paths), "it is one of the inputs; write to another directory"
    )
    for path in output_paths:
        if (real_path := os.path.realpath(path)) in causes:
            raise InputError(causes[real_path], path)
        causes[real_path] = "two clips would be saved under this name; rename one"


def format_manifest(path: Path, rows: Sequence[Entry], crop_paths: Collection[Path]) -> bytes:
    """The manifest at `path`, with the `rows` whose crop is among `crop_paths`."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(_MANIFEST_COLUMNS)
    for row in rows:
        if row.path in crop_paths:
            cells = (
                row.path.relative_to(path.parent).as_posix(),
                *(getattr(row, name) for name in _MANIFEST_COLUMNS[1:]),
            )
            writer.writerow([escape_cell(cell) if isinstance(cell, str) else cell for cell in cells])
    return text.getvalue().encode("utf-8-sig", "backslashreplace")  # Excel needs the byte-order mark.
