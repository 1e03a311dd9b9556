"""The command line. It parses and prints; each command imports what it needs, so that --help is quick."""

import io
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated

import typer

from lipspline import __version__
from lipspline.cli import models, pretraining, reading, studies, tracking
from lipspline.cli.importing import skip_interpreter_teardown
from lipspline.cli.options import expand_option_groups
from lipspline.cli.output import print_warnings
from lipspline.errors import BadClipsError, InputError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    rich_markup_mode=None,  # plain help is twice as quick
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
_COMMANDS = (  # in the order of --help
    studies.demo,
    models.train,
    reading.predict,
    reading.transcribe,
    models.add,
    models.remove,
    models.adapt,
    pretraining.pretrain,
    models.info,
    studies.evaluate,
    studies.compare,
    studies.tables,
    tracking.track,
    tracking.crop,
    tracking.extract,
    tracking.fit_shape,
    tracking.plot_modes,
    models.export,
    studies.benchmark,
)
for command in _COMMANDS:
    app.command()(expand_option_groups(command))


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"lipspline {__version__}")
        raise typer.Exit


@app.callback()
def _show_overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Lipreading from a few examples a word. Start with: lipspline demo"""


def main(arguments: Sequence[str] | None = None) -> None:
    """Run one command and exit with status 0, 1 for bad input, 2 for bad usage or 130 for Ctrl-C.

    `arguments` default to those of the process.
    """
    with skip_interpreter_teardown() if arguments is None else nullcontext():
        _run_command(arguments)


def _run_command(arguments: Sequence[str] | None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a word may be in a script that the terminal lacks
    try:
        app(arguments, prog_name="lipspline")
    except BadClipsError as error:
        print_warnings(*error.errors)
    except InputError as error:
        print_warnings(error)
    except OSError as error:
        print_warnings(f"{error.filename or 'lipspline'}: {error.strerror or error}")
    except (MemoryError, RuntimeError) as error:
        is_about_memory = any(phrase in str(error) for phrase in ("out of memory", "allocate"))
        if isinstance(error, RuntimeError) and not is_about_memory:
            raise
        print_warnings("lipspline: out of memory; free some, or give a smaller model or fewer clips")
    sys.exit(1)
