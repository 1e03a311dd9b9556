"""Read text files, and CSV and TSV tables as spreadsheets save them."""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lipspline.data.storage.limits import MAX_TEXT_BYTES, check_file
from lipspline.data.storage.paths import normalise_name, translate_os_errors
from lipspline.errors import InputError

_MAX_HEADER_LINE = 20
_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[-+−.,\s]*\d[-+.,\s\deE]*")
_MISSING_VALUES = frozenset({"", "na", "n/a", "#n/a", "nan", "null", "none"})
_INVISIBLE = re.compile("[\0\x1a\u200b\u2060\ufeff]")
_SPEAKER_COLUMN = re.compile(r"(speaker|subject|participant|person|talker|subj|spk)[ _.-]?(id|name|no|nr)?")


def escape_cell(text: str) -> str:
    """Escape `text` so that no spreadsheet runs it as a formula. `Table.get_cell` undoes this."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unescape_cell(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def remove_invisible_characters(text: str) -> str:
    """Remove the padding, end-of-file marks and zero-width spaces that editors and `cat` leave in text."""
    return _INVISIBLE.sub("", text)


def read_text(path: Path, size: int = -1) -> str:
    """Read up to `size` characters of UTF-8, or of the UTF-16 that Excel calls Unicode Text."""
    with translate_os_errors(path):
        check_file(path, MAX_TEXT_BYTES)
        with path.open("rb") as file:
            encoding = "utf-16" if file.read(2) in (b"\xff\xfe", b"\xfe\xff") else "utf-8"
        try:
            with path.open(encoding=encoding) as text_file:
                return remove_invisible_characters(text_file.read(size))
        except UnicodeError as error:
            raise InputError("not UTF-8 text; save it as UTF-8 (in Excel: CSV UTF-8)", path) from error


@dataclass
class Table:
    """A table of clips or frames. Iterating yields the cells of each row and updates `line`."""

    path: Path
    names: list[str]  # as written, with "" for an unnamed column
    delimiter: str
    lines: list[str]
    header_line: int
    line: int = 0

    def __post_init__(self) -> None:
        self.columns = {name.casefold(): index for index, name in enumerate(self.names) if name}
        for index, name in enumerate(self.names):
            if name and self.columns[name.casefold()] != index:
                raise InputError(f"two columns are named {name!r}", self.path)

    def __iter__(self) -> Iterator[list[str]]:
        width = len(self.names)
        index = self.header_line
        while index < len(self.lines):
            self.line = index + 1
            row, line_count = self._parse_record(index)
            index += line_count
            cells = [cell.strip() for cell in row]
            if any(cells[width:]):
                raise self.make_error(f"{len(row)} cells under {width} column names; quote cells with commas")
            if any(cells) and cells != self.names:
                yield cells + [""] * (width - len(cells))

    def _parse_record(self, index: int) -> tuple[list[str], int]:
        """The cells of the record that starts at `lines[index]`, and the number of lines that it spans.

        An opening quote is literal if it is never closed, or if the lines up to the next quote are rows too.
        """
        line = self.lines[index].rstrip("\n")
        if '"' not in line:
            return line.split(self.delimiter), 1
        try:
            *cells, last_cell = next(
                csv.reader([line + "\n"], delimiter=self.delimiter, skipinitialspace=True)
            )
        except csv.Error as error:
            raise self.make_error(f"not a table: {error}") from error
        if not last_cell.endswith("\n"):
            return [*cells, last_cell], 1
        literal_row = cells + f'"{last_cell}'.split(self.delimiter)
        following_lines = (self.lines[number] for number in range(index, len(self.lines)))
        reader = csv.reader(following_lines, delimiter=self.delimiter, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            row = next(reader)
            continuation = self.lines[index + 1 : index + reader.line_num]
            max_cell_count = 1 + max(text.count(self.delimiter) for text in continuation)
            if min(len(literal_row), max_cell_count) < len(row):
                return row, reader.line_num
        return literal_row, 1

    def make_error(self, cause: str) -> InputError:
        return InputError(f"line {self.line}: {cause}", self.path)

    def find_speaker_column(self) -> str | None:
        """The non-empty column that names the speaker: speaker, else subject, participant, person, ..."""
        names = sorted(filter(_SPEAKER_COLUMN.fullmatch, self.columns), key=lambda n: "speaker" not in n)
        return next((name for name in names if self.has_values(name)), None)

    def has_values(self, column: str) -> bool:
        return any(self.get_cell(row, column) for row in self)

    def has_numbers(self, column: str, *other_formats: re.Pattern[str]) -> bool:
        """False for an empty column, or one of remarks."""
        index = self.columns[column.casefold()]
        return any(pattern.fullmatch(row[index]) for row in self for pattern in (_NUMBER, *other_formats))

    def get_cell(self, row: Sequence[str], column: str | None) -> str:
        """The cell's text, or "" if there is no such column."""
        cell = row[self.columns[column]] if column in self.columns else ""
        if "\n" in cell or (cell.startswith('"') and cell.count('"') == 1):
            raise self.make_error(f"the {column} has an unmatched quote or a line break: {cell[:40]!r}")
        return _unescape_cell(cell)

    def get_name(self, row: Sequence[str], column: str) -> str:
        """A required word or name, normalised."""
        if name := normalise_name(self.get_cell(row, column)):
            return name
        raise self.make_error(f"the {column} is empty")

    def parse_number(self, cell: str, column: str) -> float:
        """NaN for an empty cell. A decimal comma is accepted where it cannot be a thousands separator."""
        try:
            return float(cell)
        except ValueError:
            text = unicodedata.normalize("NFKC", cell).strip().replace("−", "-")
        if text.casefold() in _MISSING_VALUES:
            return math.nan
        if self.delimiter != ";" and re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
            raise self.make_error(f"{column} {text!r} is ambiguous; use a decimal point and no separator")
        try:
            return float(text.replace(",", "."))
        except ValueError:
            raise self.make_error(f"{column} {text[:40]!r} is not a number") from None


def _is_header(names: list[str], delimiter: str) -> bool:
    if names == ["path"]:
        return delimiter == "\t"  # in a plain list of files, a comma is part of a name
    if "clip" in names and sum(map(bool, names)) > 1:
        return True
    return len(names) > 1 and ("word" in names or "path" in names)


def read_table(path: Path, header_only: bool = False) -> Table:
    """Read a table whose header is the first line with a word, path or clip column. Titles are skipped."""
    lines = io.StringIO(read_text(path, 1 << 20 if header_only else -1)).readlines()
    for number, line in enumerate(lines[:_MAX_HEADER_LINE], 1):
        for delimiter in ",;\t|":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                names = [_unescape_cell(cell.strip()) for cell in cells]
                if _is_header([name.casefold() for name in names], delimiter):
                    return Table(path, names, delimiter, lines, number)
    raise InputError("no header row with a column named path (a manifest starts with: path,word)", path)
