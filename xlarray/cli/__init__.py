"""The `xlarray` command: arguments and printing, and no logic."""

import collections
import importlib
import signal
import sys
import warnings
from typing import Any, NoReturn

import click

from xlarray.errors import Error
from xlarray.shape.arguments import printable

_FAILURE = 2
_NAMES = "convert", "demo", "diff", "hlo", "inspect", "precompile", "shape", "split"


class _Commands(collections.UserDict[str, Any]):
    """Holds the names of modules, so that a command does not wait for the others' imports."""

    def __getitem__(self, name: str) -> Any:
        return getattr(importlib.import_module(f"{__name__}.{self.data[name]}"), name)


@click.group(
    commands=_Commands({name: name for name in _NAMES}, merge="split"),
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
