"""Published corpora, as they are distributed."""

from pathlib import Path

from lipspline.data.corpora.entry import Entry
from lipspline.data.corpora.published import grid, isolated, oxford
from lipspline.data.storage.paths import VIDEO_SUFFIXES, Tree
from lipspline.errors import InputError


def read_corpus(root: Path, tree: Tree, errors: list[InputError], sentences: bool) -> list[Entry]:
    """The clips under `root`, or none if it is no published corpus. With `sentences`, GRID's stay whole."""
    files = [file for directory_files in tree.values() for file in directory_files]
    videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
    return (
        grid.read_grid(root, files, videos, errors, sentences)
        or oxford.read_lrw(set(files), videos, errors)
        or oxford.read_lrs(set(files), videos, errors)
        or isolated.read_isolated_words(tree, files, videos, errors)
    )
