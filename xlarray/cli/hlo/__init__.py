"""`xlarray hlo` groups the commands that work on HLO."""

import click

from xlarray.cli.lazy import LazyCommands

_MODULES = {
    **dict.fromkeys(("collectives", "memory"), "reports"),
    **dict.fromkeys(("explain", "layout"), "layouts"),
    "diff": "comparing",
    "report": "page",
    "run": "running",
}


@click.group(commands=LazyCommands(__name__, _MODULES))
def hlo() -> None:
    """Work with HLO programs from XLA's dumps."""
