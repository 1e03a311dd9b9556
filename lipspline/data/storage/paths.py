"""File names: their kinds and order, and the relative paths that outputs may hold."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from lipspline.errors import InputError

Tree = dict[Path, list[Path]]  # the files of each directory

VIDEO_SUFFIXES = frozenset(
    {".mp4", ".m4v", ".mov", ".3gp", ".avi", ".mpg", ".mpeg", ".ts", ".mts", ".m2ts"}
    | {".mkv", ".webm", ".gif", ".wmv", ".flv"}
)
IMAGES = frozenset({".png", ".jpg", ".jpeg", ".pgm", ".ppm", ".bmp", ".tif", ".tiff", ".webp"})
ARRAY_SUFFIXES = frozenset({".npy", ".npz", ".mat"})
TABLE_SUFFIXES = frozenset({".csv", ".tsv", ".txt"})
CONTOURS_SUFFIX = ".contours.npz"  # beside a crop, and no clip itself
_PARENT_DIRECTORIES = re.compile(r"(?<![\w./\\])(?:[A-Za-z]:|\.\.)?[/\\](?:[^/\\:\n]+[/\\])+")
_SYSTEM_FILES = frozenset({"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "icon\r"})


def is_image(path: Path) -> bool:
    # Tulips1 numbers its PGM frames in the extension: Anthony11.00001.
    return path.suffix.lower() in IMAGES or re.fullmatch(r"\.\d{5}", path.suffix) is not None


def is_clip_file(path: Path) -> bool:
    is_array = path.suffix.lower() in ARRAY_SUFFIXES and not path.name.endswith(CONTOURS_SUFFIX)
    return is_array or path.suffix.lower() in VIDEO_SUFFIXES


def normalise_name(text: str) -> str:
    """One spelling of a word or speaker: macOS stores é as two characters, and spreadsheets keep spaces."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def make_natural_sort_key(text: str) -> tuple[list[str | int], str]:
    """Sorts 2.png before 10.png."""
    tokens = re.split(r"(\d{1,100})", unicodedata.normalize("NFC", text).casefold())
    return [int(token) if index % 2 else token for index, token in enumerate(tokens)], text


def encode_names(names: Sequence[str]) -> tuple[tuple[str, ...], list[int]]:
    """The distinct names in natural order, and the index among them of each name given."""
    distinct = tuple(sorted(set(names), key=make_natural_sort_key))
    position = {name: index for index, name in enumerate(distinct)}
    return distinct, [position[name] for name in names]


@contextmanager
def translate_os_errors(path: Path) -> Iterator[None]:
    """Raise any `OSError` in this block as an `InputError` about `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{error.strerror or error}", path) from error


def list_directory(directory: Path) -> list[Path]:
    """The contents of `directory` in natural order, without hidden and system files."""
    with translate_os_errors(directory):
        paths = [p for p in directory.iterdir() if p.name[0] != "." and p.name.lower() not in _SYSTEM_FILES]
    return sorted(paths, key=lambda path: make_natural_sort_key(path.name))


def make_absolute(path: str | Path) -> Path:
    """Normalise `path` without resolving symbolic links, which keep their own names."""
    return Path(os.path.abspath(path))  # noqa: PTH100


def _is_local_path(path: Path) -> bool:
    """False for a name such as clip1, and for a path that is already relative to its corpus."""
    return path.is_absolute() or ".." in path.parts or os.path.lexists(path)


def find_corpus_root(paths: Iterable[str | Path]) -> Path | None:
    """The deepest directory that contains all `paths`; None if there are none, or they are on two drives."""
    parents = {path.parent for path in map(Path, set(paths)) if _is_local_path(path)}
    try:
        return Path(os.path.commonpath(list(map(make_absolute, parents))))
    except ValueError:
        return None


def relativize_path(path: str | Path, root: Path | None) -> Path:
    """`path` for a file that users share: relative to `root`, or only its name if it is outside `root`."""
    if not _is_local_path(Path(path)):
        return Path(path)
    absolute_path = make_absolute(path)
    return (
        absolute_path.relative_to(root)
        if root and root in absolute_path.parents
        else Path(absolute_path.name)
    )


def relativize_errors(errors: Iterable[InputError], root: Path | None) -> tuple[InputError, ...]:
    """`errors` with `relativize_path` applied to their paths, and no absolute path in their causes."""
    relative_errors = []
    for error in errors:
        cause = error.cause.replace(f"{root}{os.sep}", "") if root and root.name else error.cause
        path = error.path and relativize_path(error.path, root).as_posix()
        relative_errors.append(InputError(_PARENT_DIRECTORIES.sub("", cause), path))
    return tuple(relative_errors)


def find_corpus_route(root: Path | None, output_path: str | Path) -> Path | None:
    """The relative path from the directory of `output_path` to `root`, if a shared file may hold it.

    It may if it names no directory above `root`, or if both lie under the working directory.
    """
    if root is None:
        return None
    route = Path(format_manifest_path(root, output_path))
    is_in_project = Path.cwd().name and all(
        make_absolute(path).is_relative_to(Path.cwd()) for path in (root, output_path)
    )
    return route if is_in_project or sum(name != ".." for name in route.parts) <= 1 else None


def format_manifest_path(path: str | Path, table_path: str | Path) -> str:
    """`path` as a cell of the table at `table_path`: relative to its directory, or absolute across drives."""
    resolved_path = Path(path).parent.resolve() / Path(path).name
    try:
        return resolved_path.relative_to(Path(table_path).parent.resolve(), walk_up=True).as_posix()
    except ValueError:
        return resolved_path.as_posix()
