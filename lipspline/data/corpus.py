"""List the clips of a corpus: directories, a manifest, a published corpus, or one video."""

import os
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from lipspline.data.corpora import published
from lipspline.data.corpora.entry import DEFAULT_SPEAKER, SPLIT_PARTS, Entry, is_overlay
from lipspline.data.corpora.manifest import read_manifest
from lipspline.data.storage import paths
from lipspline.data.storage.paths import Tree, is_image, list_directory, normalise_name, translate_os_errors
from lipspline.errors import BadClipsError, InputError

__all__ = ["Entry", "assign_speakers", "find_clips", "list_corpus", "list_sentences"]

_MAX_STRAY_IMAGES = 4
_MAX_DEPTH = 8  # MIRACL-VC1 keeps its frames five directories down
_LAYOUTS = {2: "word/clip", 3: "speaker/word/clip"}
# Among clips, these are listed as clips, so that they are either read or reported.
_OTHER_MEDIA_SUFFIXES = frozenset(
    {".h264", ".264", ".hevc", ".h265", ".m2v", ".vob", ".asf", ".qt", ".mjpeg", ".mjpg", ".3g2", ".f4v"}
    | {".ogv", ".mxf", ".dv", ".y4m", ".rm", ".rmvb", ".heic", ".heif", ".avif", ".part", ".crdownload"}
)
_AUDIO_SUFFIXES = frozenset({".wav", ".mp3", ".m4a", ".aac", ".flac", ".ogg", ".opus"})


def list_corpus(path: str | Path, errors: list[InputError] | None = None) -> list[Entry]:
    """List the clips of a directory or a manifest, in natural order of speaker, word, path and start.

    One video, a flat directory and a manifest without words give entries whose word is "".
    Clips that cannot be labelled (a bad row, a misfiled video) raise one `BadClipsError`. Given a list of
    `errors`, their errors are appended to it instead, and the other clips are returned.
    """
    return _list_entries(Path(path), errors, sentences=False)


def list_sentences(path: str | Path, errors: list[InputError] | None = None) -> list[Entry]:
    """List the sentences of GRID, LRS2, LRS3 or a manifest with a text column: a `text` each, and no word.

    A manifest row that cuts out a word is not a sentence. `errors` is as for `list_corpus`.
    """
    sentences = [
        replace(entry, word="")
        for entry in _list_entries(Path(path), errors, sentences=True)
        if entry.text and not (entry.word and (entry.start or entry.end))
    ]
    if not sentences:
        raise InputError(
            "no transcripts in it; expected GRID, LRS2, LRS3 or a manifest with a text column", path
        )
    return _sort_entries(sentences)


def assign_speakers(listings: Sequence[tuple[Path, Sequence[Entry]]]) -> list[list[Entry]]:
    """Label the entries of several inputs as if they had been listed from one parent directory.

    If two or more inputs are directories that name no speaker, such as corpus/s1 and corpus/s3, each one's
    name becomes its speaker, or its split if it is named like one.
    """
    components = {
        path: Path(os.path.abspath(path)).parts  # noqa: PTH100 (a link keeps its own name)
        for path, entries in listings
        if path.is_dir() and all(entry.speaker == DEFAULT_SPEAKER for entry in entries)
    }
    prefix = os.path.commonprefix([parts[:-1] for parts in components.values()])  # noqa: RUF071 (of tuples)
    names = {path: parts[len(prefix) :] for path, parts in components.items()}
    names = names if len(set(names.values())) > 1 else {}
    return [[_label_entry(entry, names.get(path, ())) for entry in entries] for path, entries in listings]


def _label_entry(entry: Entry, directory_names: Sequence[str]) -> Entry:
    """Take the entry's split and speaker from the names of the directories above its word."""
    splits = (name.casefold() for name in directory_names if name.casefold() in SPLIT_PARTS)
    speaker = "/".join(name for name in directory_names if name.casefold() not in SPLIT_PARTS)
    return replace(
        entry, speaker=normalise_name(speaker) or entry.speaker, split=entry.split or next(splits, None)
    )


def find_clips(directory: Path, errors: list[InputError], excluded: Path) -> tuple[list[Path], list[Path]]:
    """The clips under `directory` in any layout, and all its files, except under the `excluded` directory."""
    with translate_os_errors(directory):
        tree = _walk_directory(directory, (), excluded.resolve())
        return _find_clips(directory, tree, errors), [file for files in tree.values() for file in files]


def _list_entries(path: Path, errors: list[InputError] | None, sentences: bool) -> list[Entry]:
    new_errors: list[InputError] = []
    with translate_os_errors(path):
        if path.is_dir():
            tree = _walk_directory(path, ())
            entries = published.read_corpus(path, tree, new_errors, sentences)
            if not entries and not new_errors:
                entries = _read_directories(path, tree, new_errors)
        elif not path.exists():
            raise InputError("no such file or directory", path)
        elif path.suffix.lower() in paths.TABLE_SUFFIXES:
            entries = read_manifest(path, new_errors)
        elif _is_clip(path) or is_image(path):
            entries = [Entry(path)]
        else:
            raise InputError("not a corpus; give a clip, a directory, or a manifest as .csv or .tsv", path)
    if new_errors and (errors is None or not entries):
        raise BadClipsError(new_errors)
    if not entries:
        raise InputError("no clips in it; expected speaker/word/clip, word/clip or rows of a manifest", path)
    if errors is not None:
        errors += new_errors
    return _sort_entries(entries)


def _sort_entries(entries: list[Entry]) -> list[Entry]:
    make_key = cache(paths.make_natural_sort_key)
    return sorted(
        entries, key=lambda e: (*map(make_key, (e.speaker, e.word, e.path.as_posix())), e.start or 0)
    )


def _walk_directory(directory: Path, ancestors: tuple[Path, ...], excluded: Path | None = None) -> Tree:
    """The files of each directory, except overlays. Symbolic links are followed."""
    resolved = directory.resolve()
    if resolved in ancestors or resolved == excluded:
        return {}
    if len(ancestors) > _MAX_DEPTH:
        raise InputError(f"over the limit of {_MAX_DEPTH} directory levels in a corpus", directory)
    tree: Tree = {directory: []}
    for child in list_directory(directory):
        if child.is_dir():
            tree |= _walk_directory(child, (*ancestors, resolved), excluded)
        elif not is_overlay(child):
            tree[directory].append(child)
    return tree


def _is_clip(file: Path) -> bool:
    if file.suffix:
        return paths.is_clip_file(file) or file.suffix.lower() in _OTHER_MEDIA_SUFFIXES
    from lipspline.data.media.containers import probe_media  # listing a corpus rarely needs PyAV

    with suppress(InputError):
        return bool(probe_media(file))
    return False


def _find_clips(root: Path, tree: Tree, errors: list[InputError]) -> list[Path]:
    """Clip files, and the directories that hold frames and no clips.

    A still is never a word, so word/clip/frames cannot be mistaken for speaker/word/clip.
    """
    clips = [
        file for file in tree[root] if _is_clip(file) and file.suffix.lower() not in paths.ARRAY_SUFFIXES
    ]
    frame_directories = []
    for directory in list(tree)[1:]:
        clip_files = list(filter(_is_clip, tree[directory]))
        stems = tuple(file.stem for file in clip_files)
        other_files = [file for file in tree[directory] if not file.name.startswith(stems)]  # no sidecars
        image_count = sum(map(is_image, other_files))
        if clip_files and image_count > _MAX_STRAY_IMAGES:
            cause = f"holds both {image_count} images and {clip_files[0].name}; keep frames and clips apart"
            errors.append(InputError(cause, directory))
        elif clip_files:
            clips += clip_files + [file for file in other_files if file.suffix.lower() in _AUDIO_SUFFIXES]
        elif image_count:
            frame_directories.append(directory)
    ancestors = {parent for path in clips + frame_directories for parent in path.parents}
    clips += [directory for directory in frame_directories if directory not in ancestors]
    # Beside directories of frames, an empty directory is a clip that lost its frames.
    word_directories = {directory.parent for directory in frame_directories} - {root}
    clips += [path for path in tree if path.parent in word_directories and not list_directory(path)]
    # With nothing else, the arrays at the top are clips and not features, or the images there are frames.
    holds_frames = sum(map(is_image, tree[root])) > _MAX_STRAY_IMAGES
    return clips or list(filter(paths.is_clip_file, tree[root])) or ([root] if holds_frames else [])


def _read_directories(root: Path, tree: Tree, errors: list[InputError]) -> list[Entry]:
    components = {clip: clip.relative_to(root).parts for clip in _find_clips(root, tree, errors)}
    depth_counts = Counter(map(len, components.values()))
    if max(depth_counts, default=0) <= 1:
        return [Entry(clip) for clip in components]
    depth = max(_LAYOUTS, key=lambda layout: depth_counts[layout])
    if not depth_counts[depth]:
        example = "/".join(next(iter(components.values())))
        remedy = "if a manifest lists the clips, give that file"
        raise InputError(f"expected speaker/word/clip or word/clip in it, found {example}; {remedy}", root)
    cause = f"at the wrong depth: the other clips are filed as {_LAYOUTS[depth]}"
    errors += [InputError(cause, clip) for clip, names in components.items() if len(names) != depth]
    filed = {clip: names for clip, names in components.items() if len(names) == depth}

    occupied = {path for clip in components for path in (clip, *clip.parents)}
    words = {names[-2] for names in filed.values()}
    for directory, files in tree.items():
        is_at_word_depth = (
            len(directory.parts) - len(root.parts) == depth - 1 and directory.parent in occupied
        )
        has_no_clips = directory not in occupied and not any(map(_is_clip, files))
        if is_at_word_depth and has_no_clips and (directory.name in words or not list_directory(directory)):
            errors.append(InputError("a word's directory with no clips in it", directory))

    if all(len(names) == 3 and names[0].casefold() in SPLIT_PARTS for names in filed.values()):
        return [
            Entry(clip, normalise_name(word), split=split.casefold())
            for clip, (split, word, _) in filed.items()
        ]
    return [
        Entry(clip, normalise_name(names[-2]), normalise_name(names[0]) if depth == 3 else DEFAULT_SPEAKER)
        for clip, names in filed.items()
    ]
