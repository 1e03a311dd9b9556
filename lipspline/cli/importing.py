"""Quick start and exit of a command's process. A host program's interpreter is never treated this way."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import import_module

_is_own_process = False


def import_and_freeze(name: str) -> None:
    """Import a large module in a third less time, and hide its millions of objects from the collector."""
    if name in sys.modules or not _is_own_process:
        import_module(name)
        return
    gc.disable()
    try:
        import_module(name)
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def skip_interpreter_teardown() -> Iterator[None]:
    """End the process, with this block's exit status, as soon as the other exit handlers have run.

    Freeing the libraries' objects takes up to 2 s, and Triton reports those that are frozen as leaks.
    """
    global _is_own_process
    _is_own_process = True
    status = 1

    def exit_process() -> None:
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):  # a closed pipe has been reported already
                stream.flush()
        os._exit(status)

    atexit.register(exit_process)  # handlers run in reverse order
    try:
        yield
    except SystemExit as error:
        status = error.code if isinstance(error.code, int) else int(error.code is not None)
        raise
