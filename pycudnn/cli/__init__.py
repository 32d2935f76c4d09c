"""This package is the `pycudnn` command."""

import io
import os
import sys
import warnings
from typing import Annotated, Any, NoReturn

import typer

import pycudnn
from pycudnn._display.text import say
from pycudnn.cli import _check_strides, _diff, _doctor, _problems, _search, _store
from pycudnn.errors import ArgumentError, ArgumentTypeError, Error

__all__ = ["main"]

_stores = typer.Typer(no_args_is_help=True)
_stores.command("list", epilog=f"Example: {_store.LIST_EXAMPLE}")(_store.list_entries)
_stores.command(epilog=f"Example: {_store.CHECK_EXAMPLE}")(_store.check)
_stores.command(epilog=f"Example: {_store.PRUNE_EXAMPLE}")(_store.prune)

_app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
_app.command(epilog=f"Example: {_search.EXAMPLE}")(_search.search)
_app.command(epilog=f"Example: {_problems.EXAMPLE}")(_problems.problems)
_app.command(epilog=f"Example: {_diff.EXAMPLE}")(_diff.diff)
_app.command(epilog=f"Example: {_doctor.EXAMPLE}")(_doctor.doctor)
_app.command(epilog=f"Example: {_check_strides.EXAMPLE}")(_check_strides.check_strides)
_app.add_typer(
    _stores, name="store", help="Look after a folder of search results.", epilog=f"Example: {_store.LIST_EXAMPLE}"
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"pycudnn {pycudnn.__version__}")
        raise typer.Exit


@_app.callback()
def _commands(
    version: Annotated[
        bool, typer.Option("--version", "-V", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """See which convolution algorithm ran, which is faster, and which is wrong."""


def main() -> None:
    """Runs the command. It exits with 2 for a bad argument, and with 1 for any other failure."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A label that the terminal's encoding lacks must not end a run at its very end.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            try:
                _app(prog_name="pycudnn")
            finally:
                if sys.stdout is not None:
                    sys.stdout.flush()
        except Error as error:
            _fail(str(error), 2 if isinstance(error, ArgumentError | ArgumentTypeError) else 1)
        except OSError as error:
            # Python would flush again at exit, and fail again.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
            _fail(f"{error.filename or 'the output was not written'}: {error.strerror}", 1)


def _fail(message: str, status: int) -> NoReturn:
    for line in f"pycudnn: error: {message}".split("\n"):
        say(line, stderr=True)
    sys.exit(status)


def _show_warning(message: Warning | str, *_where: Any, **_how: Any) -> None:
    say(f"pycudnn: warning: {message}", stderr=True)
