"""Tables of accuracies, and their text, CSV, LaTeX and JSON forms."""

import csv
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lipspline.data.storage.outputs import write_output
from lipspline.data.storage.tables import escape_cell
from lipspline.experiments.scoring import Difference

_DIFFERENCE_COLUMNS = ("difference", "difference_low", "difference_high", "p_value")
_LATEX_COMMANDS = {"\\": "textbackslash", "~": "~", "^": "^", "<": "textless", ">": "textgreater"}


class CellResult(NamedTuple):
    accuracy: float
    low: float
    high: float
    difference: Difference | None = None  # from the cell's baseline


class Table[Content](NamedTuple):
    """Each row has a label under each of `headings`, then a cell under each of `columns`."""

    name: str
    caption: str
    headings: tuple[str, ...]
    columns: tuple[str, ...]
    rows: dict[tuple[Any, ...], tuple[Content, ...]]


@dataclass(frozen=True)
class Tables:
    """The result of `compare` and `make_tables`."""

    name: str  # "comparison", or the paper's
    tables: tuple[Table[CellResult], ...]
    omitted: tuple[str, ...]  # a line for each table or row that the corpus cannot fill
    notes: tuple[str, ...]  # printed below the tables
    details: dict[str, Any]  # the other JSON keys

    def __getitem__(self, name: str) -> Table[CellResult]:
        return {table.name: table for table in self.tables}[name]

    def to_json(self) -> dict[str, Any]:
        def describe(row: dict[str, Any], column: str, cell: CellResult) -> dict[str, Any]:
            difference = {"difference": cell.difference._asdict()} if cell.difference else {}
            return {"row": row, "column": column, "accuracy": cell[0], "interval": [*cell[1:3]], **difference}

        tables = [
            {
                "name": table.name,
                "caption": table.caption,
                "cells": [describe(*c) for c in _iter_cells(table)],
            }
            for table in self.tables
        ]
        return {"tables": tables, "omitted": list(self.omitted), **self.details}

    def to_text(self) -> str:
        paragraphs = []
        for table in self.tables:
            grid = format_grid(table)
            widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
            alignments = ("<" * len(table.headings)).ljust(len(widths), ">")
            lines = ("  ".join(map("{:{}{}}".format, row, alignments, widths)).rstrip() for row in grid)
            paragraphs.append("\n".join([f"Table {table.name}. {table.caption}", *lines]))
        return "\n\n".join([*paragraphs, "\n".join([*self.notes, *self.omitted])]) + "\n"

    def to_csv(self) -> str:
        """One row for each cell, with accuracies from 0 to 1."""
        is_comparison = self.name == "comparison"
        label_columns = self.tables[0].headings if is_comparison else ("table", "row", "column")
        rows = [[*label_columns, "accuracy", "low", "high", *_DIFFERENCE_COLUMNS * is_comparison]]
        for table in self.tables:
            for row, column, cell in _iter_cells(table):
                row_label = "; ".join(f"{heading}={label}" for heading, label in row.items())
                labels = map(
                    _format_label, row.values() if is_comparison else (table.name, row_label, column)
                )
                difference = [f"{value:.4g}" for value in cell.difference or ()] or [""] * 4 * is_comparison
                rows.append([*map(escape_cell, labels), *(f"{value:.4f}" for value in cell[:3]), *difference])
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
        return text.getvalue()

    def to_latex(self) -> str:
        """Table environments that need no package."""
        lines = [f"% {' '.join(note.split())}" for note in (*self.notes, *self.omitted)]
        for table in self.tables:
            grid = format_grid(table, "${}_{{{}}}^{{{}}}$", _escape_latex)
            header, *rows = (" & ".join(row) + r" \\" for row in grid)
            lines += [
                r"\begin{table}[htbp]\centering",
                rf"\caption{{{_escape_latex(f'({table.name}) {table.caption} {self.notes[0]}')}}}",
                r"\renewcommand{\arraystretch}{1.3}",
                rf"\begin{{tabular}}{{{('l' * len(table.headings)).ljust(len(grid[0]), 'r')}}}\hline",
                header + r" \hline",
                *rows,
                r"\hline\end{tabular}",
                "\\end{table}\n",
            ]
        return "\n".join(lines)

    def save(self, directory: str | Path, overwrite: bool = False) -> list[Path]:
        """Write NAME.txt, NAME.csv, NAME.tex and NAME.json in `directory`, and return their paths."""
        paths = list_table_paths(directory, self.name)
        texts = self.to_text(), self.to_csv(), self.to_latex(), json.dumps(self.to_json()) + "\n"
        for path, text in zip(paths, texts, strict=True):
            write_output(path, "table", text, overwrite)
        return paths


def list_table_paths(directory: str | Path | None, name: str) -> list[Path]:
    return [Path(directory, f"{name}.{suffix}") for suffix in ("txt", "csv", "tex", "json") if directory]


def format_grid(
    table: Table[CellResult], template: str = "{} ({}, {})", escape: Callable[[str], str] = str
) -> list[list[str]]:
    """Return the header and the rows as text. `template` formats a percentage and its interval's bounds."""
    has_differences = any(cells[0].difference for cells in table.rows.values())
    grid = [[*map(escape, (*table.headings, *table.columns, *("difference", "p") * has_differences))]]
    for labels, cells in table.rows.items():
        row = [escape(_format_label(label)) for label in labels]
        for accuracy, low, high, _ in cells:
            row.append(template.format(f"{100 * accuracy:.1f}", math.floor(100 * low), math.ceil(100 * high)))
        if difference := cells[0].difference:
            row.append(template.format(*(f"{100 * value:+.1f}" for value in difference[:3])))
            row.append(escape("<0.001" if difference.p_value < 0.001 else f"{difference.p_value:.3f}"))
        elif has_differences:
            row += ["baseline", ""]
        grid.append(row)
    return grid


def _iter_cells(table: Table[CellResult]) -> Iterator[tuple[dict[str, Any], str, CellResult]]:
    for labels, cells in table.rows.items():
        for column, cell in zip(table.columns, cells, strict=True):
            yield dict(zip(table.headings, labels, strict=True)), column, cell


def _format_label(label: Any) -> str:
    return "" if label is None else str(label)


def _escape_latex(text: str) -> str:
    def escape(match: re.Match[str]) -> str:
        return rf"\{_LATEX_COMMANDS[match[0]]}{{}}" if match[0] in _LATEX_COMMANDS else "\\" + match[0]

    return re.sub(r"[\\~^<>&%$#_{}]", escape, text)
