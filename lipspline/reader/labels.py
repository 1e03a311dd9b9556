"""Labels as people type them: one word or speaker may have several spellings."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from lipspline.conventions import IGNORE_LABEL
from lipspline.data.corpora.entry import DEFAULT_SPEAKER, Entry
from lipspline.data.storage.paths import normalise_name
from lipspline.errors import InputError


def fold_spelling(name: str) -> str:
    return name.casefold().replace("_", " ")


def _choose_spellings(names: Iterable[str], known_names: Sequence[str]) -> dict[str, str]:
    """Map each name to a known name that differs only in case or `_`, or else to its commonest variant."""
    counts = Counter(names)
    spellings: dict[str, str] = {}
    for name in (*known_names, *(name for name, _ in counts.most_common())):
        spellings.setdefault(fold_spelling(name), name)
    return {name: name if name in known_names else spellings[fold_spelling(name)] for name in counts}


def unify_labels(
    entries: Sequence[Entry], known_words: Sequence[str] = (), known_speakers: Sequence[str] = ()
) -> tuple[tuple[Entry, ...], list[str]]:
    """Give each word and speaker one spelling. Unnamed speakers join the named one, if there is only one.

    Returns:
        The entries, and one line for each spelling that changed.
    """
    words = _choose_spellings((entry.word for entry in entries), (IGNORE_LABEL, *known_words))
    speakers = _choose_spellings((entry.speaker for entry in entries), known_speakers)
    notes = [f"Read {old!r} as {new!r}" for old, new in (*words.items(), *speakers.items()) if old != new]
    named_speakers = {*known_speakers, *speakers.values()} - {DEFAULT_SPEAKER}
    if len(named_speakers) == 1:
        speakers[DEFAULT_SPEAKER] = named_speakers.pop()
    return tuple(replace(e, word=words[e.word], speaker=speakers[e.speaker]) for e in entries), notes


def assign_labels(entries: Sequence[Entry], field: str, labels: str | Iterable[str] | None) -> list[Entry]:
    """Set the "word" or "speaker" of `entries`, from one label for each or one for all."""
    if labels is None:
        return list(entries)
    names = [labels] * len(entries) if isinstance(labels, str) else list(labels)
    if len(names) != len(entries):
        raise InputError(f"{field}s: expected one for each of {len(entries)} clips, received {len(names)}")
    changes: list[Any] = [{field: normalise_name(str(name))} for name in names]
    return [replace(entry, **change) for entry, change in zip(entries, changes, strict=True)]
