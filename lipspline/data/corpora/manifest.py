"""Read a CSV or TSV manifest: path, and optionally word, text, speaker, start, end and split."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from dataclasses import replace
from pathlib import Path

from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry, find_lost_words
from lipspline.data.corpora.text import WordSplitter
from lipspline.data.storage.paths import normalise_name
from lipspline.data.storage.tables import Table, read_table
from lipspline.errors import InputError

_CLOCK_TIME = re.compile(r"(?:(\d+):)?(\d+):(\d\d(?:[.,]\d+)?)")
_TIME_ROLES = {
    **dict.fromkeys(("start", "begin", "onset", "tmin", "from"), "start"),
    **dict.fromkeys(("end", "stop", "finish", "tmax", "to"), "end"),
    **dict.fromkeys(("duration", "dur"), "duration"),
    "offset": "offset",  # the end beside an onset, and the start beside a duration
}
# Matched against a name's letters and digits, so that "Begin Time (s)", start_ms and tStop all match.
_TIME_COLUMN = re.compile(
    rf"(?:t|time|word|clip|segment)?(?P<role>{'|'.join(_TIME_ROLES)})(?:time(?:stamp)?)?(?:in)?"
    r"(?:(?P<milli>ms|msecs?|millis|milliseconds)|s|secs?|seconds|(?:hh)?(?:mm)?ss(?:ms|msec)?)?"
)
_STANDARD_COLUMNS = ("path", "word", "text", "start", "end", "split")
_COLUMN_ALIASES = {
    **dict.fromkeys(("transcript", "transcription", "sentence", "subtitle", "caption"), "text"),
    **dict.fromkeys(("subset", "partition"), "split"),
}
_TIME_COLUMN_PAIRS = (("xmin", "xmax"), ("in", "out"), ("t0", "t1"))  # a start and an end, only together
_UNIT = "(?:frame|sample|index|idx)s?"
# Ignoring a column like these would silently give whole recordings, or one speaker.
_NEAR_MISSES = {
    "start": rf"start(?:[^a-z]|time|id)|(?:start|begin|onset|first).?{_UNIT}|{_UNIT}.?(?:start|begin)",
    "end": rf"end(?:[^a-z]|time|id)|(?:end|stop|last).?{_UNIT}|{_UNIT}.?(?:end|stop)",
    "speaker": r"speaker(?:[^a-z]|id)",
}
_LENGTH_COLUMN = re.compile(r"len(?:gth)?(?![a-z])|dur(?:ation)?(?![a-z])|offset$|(?:n|num)?_?frames$")
_TIME_DECIMALS = 9  # start + duration is rounded, so that 0.1 + 0.2 equals 0.3
_MIN_COVERING_RATIO = 2  # a cut this many times as long as another that it contains is a mistake

Columns = dict[str, str]  # the column's name for each role
Rows = dict[int, Entry]  # by line number


def _match_time_column(name: str) -> re.Match[str] | None:
    return _TIME_COLUMN.fullmatch("".join(filter(str.isalnum, name)))


def _find_columns(table: Table) -> Columns:
    columns = {name: name for name in table.columns if name in _STANDARD_COLUMNS}
    for name in table.columns:
        if name in _COLUMN_ALIASES:
            columns.setdefault(_COLUMN_ALIASES[name], name)
        elif (match := _match_time_column(name)) and (
            name not in ("from", "to") or table.has_numbers(name, _CLOCK_TIME)
        ):
            columns.setdefault(_TIME_ROLES[match["role"]], name)
    for pair in _TIME_COLUMN_PAIRS:
        has_times = all(name in table.columns and table.has_numbers(name, _CLOCK_TIME) for name in pair)
        if has_times and not {"start", "end"} & set(columns) and "ymin" not in table.columns:  # not a box
            columns["start"], columns["end"] = pair
    if offset := columns.pop("offset", None):
        if "onset" in columns.get("start", ""):
            columns.setdefault("end", offset)
        elif "duration" in columns:
            columns.setdefault("start", offset)
    if "start" not in columns:
        columns.pop("duration", None)  # it describes the whole file
    if speaker := table.find_speaker_column():
        columns["speaker"] = speaker
    _check_ignored_columns(table, columns)
    label_roles = ("word", "text", "split")
    return {role: name for role, name in columns.items() if role not in label_roles or table.has_values(name)}


def _check_ignored_columns(table: Table, columns: Columns) -> None:
    roles = set(columns) | ({"end"} if "duration" in columns else set())
    for name in (name for name in table.columns if name not in columns.values()):
        matches = [
            role for role, regex in _NEAR_MISSES.items() if role not in roles and re.match(regex, name)
        ]
        if "start" in roles and "end" not in roles and _LENGTH_COLUMN.match(name):
            matches.append("duration or end")
        if matches and table.has_values(name):
            unit = "" if matches[0] == "speaker" else " and give seconds"
            raise InputError(f"the column {name!r} would be ignored; name it {matches[0]}{unit}", table.path)


def _parse_seconds(table: Table, row: list[str], column: str | None) -> float | None:
    if column is None:
        return None
    cell = table.get_cell(row, column)
    if clock := _CLOCK_TIME.fullmatch(cell):
        hours, minutes, seconds = (float(field.replace(",", ".")) for field in clock.groups("0"))
        return 3600 * hours + 60 * minutes + seconds
    value = table.parse_number(cell, column)
    if value < 0 or math.isinf(value):
        raise table.make_error(f"{column} {cell!r} is not a time in seconds")
    match = _match_time_column(column)
    return None if math.isnan(value) else value / (1000 if match and match["milli"] else 1)


def _resolve_path(directory: Path, cell: str) -> Path:
    """The file as written, or as Windows or macOS spells it. A missing file is reported when it is read."""
    slashed = cell.replace("\\", "/")
    spellings = (cell, slashed, *(unicodedata.normalize(form, slashed) for form in ("NFC", "NFD")))
    candidates = [directory / name for name in dict.fromkeys(spellings)]
    return next(filter(Path.exists, candidates), directory / slashed) if candidates[1:] else candidates[0]


def _parse_row(table: Table, columns: Columns, row: list[str]) -> Entry:
    table.get_name(row, "path")
    start, end = (_parse_seconds(table, row, columns.get(role)) for role in ("start", "end"))
    if end is None and (duration := _parse_seconds(table, row, columns.get("duration"))) is not None:
        end = round((start or 0) + duration, _TIME_DECIMALS)
    if end is not None and end <= (start or 0):
        raise table.make_error(f"the end, {end:g} s, is not after the start")
    speaker = table.get_name(row, columns["speaker"]) if "speaker" in columns else DEFAULT_SPEAKER
    word, text, split = (
        normalise_name(table.get_cell(row, columns.get(role))) for role in ("word", "text", "split")
    )
    names = [columns[role] for role in ("word", "text") if role in columns]
    if names and not word and not text:
        raise table.make_error(f"the {' and the '.join(names)} {'are both' if names[1:] else 'is'} empty")
    path = _resolve_path(table.path.parent, table.get_cell(row, "path"))
    split = unicodedata.normalize("NFKC", split).casefold().rstrip(".")
    return Entry(path, word, speaker, start, end, text or None, split or None)


def _check_shared_files(table: Table, columns: Columns, rows: Rows, cells: dict[int, list[str]]) -> None:
    """Rows that share a file mean different cuts of it, so the columns that are read must tell them apart."""
    ignored_indices = [index for name, index in table.columns.items() if name not in columns.values()]
    has_start, has_end = "start" in columns, "end" in columns or "duration" in columns
    first_lines: dict[object, int] = {}
    for line, entry in rows.items():
        cut = (entry.start or 0, entry.end) if has_start and has_end else None
        first_line = first_lines.setdefault((entry.path, cut), line)
        first = rows[first_line]
        names = [
            table.names[index] for index in ignored_indices if cells[line][index] != cells[first_line][index]
        ]
        texts_differ = entry.text and first.text and entry.text != first.text
        if names or texts_differ or (has_start != has_end and entry.word != first.word):
            ignored = f"; these columns are not read: {', '.join(names)}" if names else ""
            raise InputError(
                f"lines {first_line} and {line} share {entry.path.name}, with no start and "
                f"end to tell them apart{ignored}. Give columns named start and end, in seconds",
                table.path,
            )


def _normalise_labels(rows: Rows) -> Rows:
    """Read labels that were pasted from subtitles: "now." is the label "now", and a sentence is a `text`.

    A label of several words is a phrase. It is a sentence only if no other row has it, and it is punctuated
    or includes two labels of other rows.
    """
    counts = Counter(entry.word for entry in rows.values())
    splitter = WordSplitter(label for label, count in counts.items() if count > 1 or " " not in label)
    normalised = dict(rows)
    for line, entry in rows.items():
        words = splitter.split(entry.word) if counts[entry.word] == 1 and " " in entry.word else []
        is_punctuated = re.search(r", |[,.…]$", entry.word)
        if len(words) > 1 and not entry.text and (is_punctuated or sum(word in counts for word in words) > 1):
            normalised[line] = replace(entry, word="", text=entry.word)
        elif is_punctuated and (word := entry.word.rstrip(",.…")) and word in counts:
            normalised[line] = replace(entry, word=word)
    return normalised


def _find_covering_rows(rows: Rows) -> dict[int, int]:
    """The line of each word whose cut contains another, much shorter word, with that word's line.

    The cause is a blank or mistyped time. A phrase may contain its own words.
    """
    cuts = defaultdict(list)
    for line, entry in rows.items():
        if entry.word:
            cuts[entry.path].append((entry.start or 0, -(entry.end or math.inf), line))
    covered_lines = {}
    for file_cuts in cuts.values():
        inner_end, inner_length, inner_line = math.inf, math.inf, 0  # the later cut that ends first
        for start, negated_end, line in sorted(file_cuts, reverse=True):
            end = -negated_end
            if inner_end <= end and end - start > _MIN_COVERING_RATIO * inner_length:
                words = rows[line].word.split()
                if len(words) == 1 or rows[inner_line].word not in words:
                    covered_lines[line] = inner_line
            if end < inner_end:
                inner_end, inner_length, inner_line = end, end - start, line
    return covered_lines


def read_manifest(path: Path, errors: list[InputError]) -> list[Entry]:
    """Relative paths start from the manifest's directory. Each bad row appends to `errors`."""
    table = read_table(path)
    if "path" not in table.columns:
        raise InputError(f"a manifest needs a column named path; it has {', '.join(table.names[:8])}", path)
    columns = _find_columns(table)
    rows, cells, rejected_words = {}, {}, []
    for row in table:
        try:
            rows[table.line], cells[table.line] = _parse_row(table, columns, row), row
        except InputError as error:
            errors.append(error)
            rejected_words += [normalise_name(row[table.columns["word"]])] if "word" in columns else []
    _check_shared_files(table, columns, rows, cells)
    rows = _normalise_labels(rows)
    covered_lines = _find_covering_rows(rows)
    for line, covered_line in sorted(covered_lines.items()):
        covered = f"{rows[covered_line].word!r} of line {covered_line}"
        cause = f"line {line}: {rows[line].name} covers {covered}; correct its start and end"
        errors.append(InputError(cause, path))
        rejected_words.append(rows[line].word)
    entries = [entry for line, entry in rows.items() if line not in covered_lines]
    errors += find_lost_words(rejected_words, entries) if entries else []
    return entries
