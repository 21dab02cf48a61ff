"""The `xlarray` command: arguments and printing, and no logic."""

import signal
import sys
import warnings
from typing import NoReturn

import click

from xlarray.cli.lazy import LazyCommands
from xlarray.errors import Error
from xlarray.shape.arguments import printable

_FAILURE = 2
_NAMES = "convert", "demo", "diff", "hlo", "inspect", "precompile", "shape", "split"


@click.group(
    commands=LazyCommands(__name__, {name: name for name in _NAMES} | {"merge": "split"}),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="xlarray")
def xlarray() -> None:
    """Convert, split and compare checkpoints, and explain XLA's shapes and layouts."""


def _exit_on_signal(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    from tqdm import tqdm

    tqdm.write(printable(f"xlarray: warning: {message}"), file=sys.stderr)


def main() -> None:
    warnings.showwarning = _show_warning
    warnings.filterwarnings("always", category=RuntimeWarning, module="xlarray")
    # Leaving by an exception, rather than at once, removes a half-written file.
    for name in "SIGINT", "SIGTERM", "SIGHUP":
        number = getattr(signal, name, None)
        if number and signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _exit_on_signal)
    try:
        xlarray()
    except Error as error:
        click.echo("\n".join(map(printable, f"xlarray: {error}".split("\n"))), err=True)
        sys.exit(_FAILURE)
