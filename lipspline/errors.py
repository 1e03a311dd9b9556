"""Errors that the user can correct. The command line prints them without a traceback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path


class InputError(ValueError):
    """An input or a setting that cannot be used.

    Attributes:
        cause: one line that describes the fault.
        path: the file at fault, or the name of a clip or option. None if `cause` names it.
    """

    def __init__(self, cause: str, path: str | Path | None = None) -> None:
        super().__init__(cause)
        self.cause = cause
        self.path = path

    def __str__(self) -> str:
        return self.cause if self.path is None else f"{self.path}: {self.cause}"


class BadClipsError(InputError):
    """All unusable inputs of one run. `errors` has one `InputError` for each."""

    def __init__(self, errors: Sequence[InputError]) -> None:
        super().__init__("\n".join(map(str, errors)))
        self.errors = list(errors)
        self.args = (self.errors,)  # pickle calls the constructor with these


@contextmanager
def add_error_context(path: str | Path) -> Iterator[None]:
    """Attribute any `InputError` raised in this block to the file or option `path`."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), path) from error
