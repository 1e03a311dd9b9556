"""Parse grammars: one sentence pattern a line, with slots separated by spaces and alternatives by |."""

import re
from collections.abc import Sequence
from pathlib import Path

from lipspline.data.storage.paths import normalise_name
from lipspline.data.storage.tables import read_text, remove_invisible_characters
from lipspline.errors import InputError

MAX_SLOTS = 20_000  # of all patterns together

Pattern = list[list[str]]  # the alternatives at each slot of a sentence


def parse_grammar(lines: Sequence[str], name: str = "grammar") -> list[Pattern]:
    """Empty lines, and comments that start with "# ", are skipped."""
    patterns, slot_count = [], 0
    for number, line in enumerate(lines, 1):
        line = normalise_name(remove_invisible_characters(line))
        if not line or line.split()[0] == "#":
            continue
        pattern = [slot.split("|") for slot in re.sub(r" ?[|｜] ?", "|", line).split()]
        if not all(map(all, pattern)):
            raise InputError(f"line {number}: a | needs a word on each side", name)
        patterns.append(pattern)
        slot_count += len(pattern)
        if slot_count > MAX_SLOTS:
            raise InputError(f"over the limit of {MAX_SLOTS:,} words in all its patterns", name)
    if not patterns:
        raise InputError("there is no pattern in it", name)
    return patterns


def read_grammar(path: str | Path) -> list[Pattern]:
    return parse_grammar(read_text(Path(path)).splitlines(), str(path))
