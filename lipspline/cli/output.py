"""Results on stdout; progress and errors on stderr. Users' text is printed as text, never as markup."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import typer

from lipspline.conventions import Progress
from lipspline.errors import InputError

_REDRAW_SECONDS = 0.1


def _escape_control_characters(line: str) -> str:
    """A file's name can hold a line break or a terminal's escape code."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda match: repr(match[0])[1:-1], line)


def print_lines(*lines: str) -> None:
    for line in lines:
        # Flushed, so that a closed pipe or a full disk raises inside the command.
        print(_escape_control_characters(line), flush=True)


def print_warnings(*messages: str | InputError) -> None:
    for message in messages:
        print(_escape_control_characters(str(message)), file=sys.stderr)


def print_json(value: Any) -> None:
    print(json.dumps(value, allow_nan=False), flush=True)


def print_table(rows: Sequence[Sequence[str]], left: int = 1) -> None:
    """Aligned columns: the first `left` of them to the left, and the others to the right."""
    from rich.cells import cell_len

    rows = [[_escape_control_characters(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        padding = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [
            cell + padding[index] if index < left else padding[index] + cell for index, cell in enumerate(row)
        ]
        print_lines("  ".join(cells).rstrip())


def print_skipped(lines: Sequence[str | InputError]) -> None:
    print_lines(*(f"Left out {line}" for line in lines))


def exit_on_errors(errors: Sequence[str | InputError]) -> None:
    if errors:
        print_warnings(*errors)
        raise typer.Exit(1)


@contextmanager
def show_progress(title: str, is_shown: bool = True) -> Iterator[Progress]:
    """A bar on stderr, if that is a terminal, for the length of the block."""
    if not (is_shown and sys.stderr.isatty()):
        yield lambda done, total: None
        return
    from rich import progress
    from rich.console import Console

    columns = title, progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    # Relast_redraw_time by its caller and not by a thread, since decoding forks.
    with progress.Progress(
        *columns, console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=None)
        last_redraw_time = 0.0

        def update(done: int, total: int) -> None:
            nonlocal last_redraw_time
            if bar.tasks[0].total != total:  # A new phase has its own time estimate.
                bar.reset(task, total=total)
            bar.update(task, completed=done)
            if time.monotonic() - last_redraw_time > _REDRAW_SECONDS:
                bar.refresh()
                last_redraw_time = time.monotonic()

        yield update
