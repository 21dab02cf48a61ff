"""Only this module prints on standard error. It strips passwords and queries from URLs."""

import contextlib
import sys

import click

from xlarray.shape.arguments import printable, url_without_secrets, without_secrets


def tell(text: str) -> None:
    """Print a note, a warning or a refusal."""
    show(f"xlarray: {text}")


def show(text: str) -> None:
    """Print lines as they are, but for secrets and for what a terminal might obey."""
    for argument in sys.argv[1:]:
        text = text.replace(argument, url_without_secrets(argument))
    lines = without_secrets(text).split("\n")
    with contextlib.suppress(OSError):  # there is nowhere left to report that
        click.echo("\n".join(map(printable, lines)), err=True)


def show_warning(message: Warning | str, *_: object, **__: object) -> None:
    """Stand in for `warnings.showwarning`, without breaking a progress bar."""
    with contextlib.ExitStack() as stack:
        if bars := getattr(sys.modules.get("tqdm"), "tqdm", None):  # importing it takes 50 ms
            stack.enter_context(bars.external_write_mode(file=sys.stderr, nolock=True))
        tell(f"warning: {printable(str(message))}")
