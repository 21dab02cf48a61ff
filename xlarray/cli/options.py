"""The checkpoint commands share these options, a progress bar and tables."""

import contextlib
import shlex
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from xlarray.checkpoint.checkpoint import Plan
from xlarray.checkpoint.progress import Progress
from xlarray.cli import messages
from xlarray.engine.threads import set_num_threads
from xlarray.errors import InvalidValueError
from xlarray.naming import in_natural_order
from xlarray.shape.arguments import brief, printable
from xlarray.shape.text.figures import byte_text, size_text, table_lines

Command = TypeVar("Command", bound=Callable[..., Any])

_QUIET_SECONDS, _MOMENT_SECONDS = 0.1, 0.3


def pairs(usage: str) -> Callable[[object, object, tuple[str, ...]], dict[str, str]]:
    """Make the callback of an option that takes GLOB=VALUE."""

    def parse(context: object, option: object, texts: tuple[str, ...]) -> dict[str, str]:
        found: dict[str, str] = {}
        for text in texts:
            glob, equals, value = text.rpartition("=")
            if not equals or not value:
                raise InvalidValueError(f"{usage}; got {brief(text)}")
            found.setdefault(glob, value)
        return found

    return parse


def _set_threads(context: object, option: object, count: int | None) -> None:
    if count is not None:
        set_num_threads(count)


threads = click.option(
    "--threads",
    type=int,
    metavar="N",
    expose_value=False,
    callback=_set_threads,
    help="Use at most N threads.",
)


def choosing(command: Command) -> Command:
    only = click.option(
        "--only", metavar="GLOB", multiple=True, help="Take only the tensors that match."
    )
    exclude = click.option(
        "--except", "exclude", metavar="GLOB", multiple=True, help="Leave out those that match."
    )
    return only(exclude(command))


overwrite = click.option("--overwrite", is_flag=True, help="Replace the result if it exists.")


def writing(command: Command) -> Command:
    rename = click.option(
        "--rename",
        metavar="GLOB=NAME",
        multiple=True,
        callback=pairs("--rename takes GLOB=NAME, as in 'model.*=*'"),
        help="Rename tensors. Each * in NAME stands for what that * in GLOB matched.",
    )
    dry_run = click.option(
        "--dry-run", is_flag=True, help="Print what would happen to each tensor, and write nothing."
    )
    return choosing(rename(dry_run(overwrite(command))))


max_size = click.option(
    "--max-size",
    metavar="SIZE",
    help="Cut a folder or a GGUF into files of at most SIZE, e.g. 5GB.",
)
by_names = click.option(
    "--by-names", is_flag=True, help="Go by the tensors' names, for a model that is not known."
)
ways = click.option(
    "--ways", type=int, metavar="N", help="The number of ranks, if the files do not record it."
)
config = click.option(
    "--config", metavar="FOLDER", help="Take the config and the tokenizer from this model."
)


@contextlib.contextmanager
def progress_bar() -> Iterator[Progress]:
    """Show progress on a terminal only. A short command ends before tqdm is even imported."""
    start, bar = time.monotonic(), None

    def progress(done: int, total: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.total = total
            bar.update(done - bar.n)
        elif time.monotonic() - start >= _QUIET_SECONDS and sys.stderr.isatty():
            from tqdm import tqdm

            bar = tqdm(total=total, initial=done, unit="B", unit_scale=True, leave=False)

    try:
        yield progress
    finally:
        if bar is not None:
            bar.close()


def run_writing(function: Callable[..., Plan], **options: Any) -> None:
    start = time.monotonic()
    with progress_bar() as progress:
        steps = function(**options, progress=progress)
    if not options["dry_run"]:
        paths = list(steps.sizes) or [Path(options["target"])]
        _tell_of_result(paths, time.monotonic() - start)
    else:
        print_rows(steps)
        if steps.rules:
            click.echo("\nThe rules:")
            for rule in steps.rules:
                click.echo(printable(f"  --axis {shlex.quote(str(rule))}"))
        if steps.sizes:
            click.echo()
            for path, size in steps.sizes.items():
                subject = printable(str(path)) if len(steps.sizes) > 1 else "The file"
                click.echo(f"{subject} would take {byte_text(size, 1000)}.")


def _tell_of_result(targets: Sequence[Path], seconds: float) -> None:
    if seconds >= _MOMENT_SECONDS and sys.stderr.isatty():
        files = (file for one in targets for file in (one, *one.rglob("*")) if file.is_file())
        size = size_text(sum(file.stat().st_size for file in files), 1000)
        subject = targets[0] if len(targets) == 1 else f"{len(targets):,} files"
        messages.show(printable(f"Wrote {subject} ({size}) in {seconds:.1f} s."))


def print_rows(rows: Iterable[Sequence[object]], right: Sequence[int] = ()) -> None:
    """Print columns of plain text, in the natural order of the first."""
    ordered = sorted(rows, key=lambda row: in_natural_order(str(row[0])))
    click.echo("".join(f"{line}\n" for line in table_lines(ordered, right)), nl=False)
