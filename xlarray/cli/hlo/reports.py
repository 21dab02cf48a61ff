"""`xlarray hlo memory`, `collectives`, `diff` and `report`."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from xlarray.checkpoint.naming import naming_file
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.cli.hlo import sources
from xlarray.hlo.report import traffic
from xlarray.hlo.report.comparison import ProfileComparison
from xlarray.hlo.report.page import page
from xlarray.hlo.report.profile import Profile
from xlarray.hlo.report.tables import plain, total_bytes
from xlarray.shape.arguments import printable


@contextlib.contextmanager
def _profiling(file: str, glob: str | None) -> Iterator[Profile]:
    source = sources.read(sources.find(file, glob))
    with source.naming():
        yield Profile(source.module, source.path)


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@sources.top_option
@sources.json_option
@sources.without_cycle_collection()
def memory(file: str, glob: str | None, top: int, as_json: bool) -> None:
    """Show the peak of a module's memory, and what is live then."""
    with _profiling(file, glob) as profile:
        use = profile.memory
    click.echo(json.dumps(use.to_dict(), indent=2) if as_json else use.to_string(top))


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@sources.top_option
@sources.json_option
@sources.without_cycle_collection()
def collectives(file: str, glob: str | None, top: int, as_json: bool) -> None:
    """List what a module sends between devices, costliest first."""
    with _profiling(file, glob) as profile:
        found = profile.collectives
    if as_json:
        fields = {"module": profile.module.name, "collective_bytes": total_bytes(found)}
        click.echo(json.dumps(fields | {"collectives": plain(found)}, indent=2))
        return
    click.echo("\n".join(traffic.collectives_summary(found)))
    if found:
        click.echo("\n" + traffic.collectives_table(found).to_string(top))


@click.command(epilog=sources.KINDS)
@click.argument("a")
@click.argument("b")
@sources.module_option
@click.option(
    "--max-growth",
    type=float,
    metavar="PERCENT",
    callback=sources.not_negative,
    help="Exit with 1 only if a figure of B is higher than A's by more than this.",
)
@sources.top_option
@sources.json_option
@sources.without_cycle_collection()
def diff(
    a: str, b: str, glob: str | None, max_growth: float | None, top: int, as_json: bool
) -> None:
    """Compare two modules' peak memory, copies, collectives and flops.

    Exits with 0 if those four are the same, 1 if not, and 2 on an error.
    """
    profiles, has_folder = [], Path(a).is_dir() or Path(b).is_dir()
    for file in a, b:
        with _profiling(file, None if has_folder and not Path(file).is_dir() else glob) as profile:
            profile.totals  # noqa: B018 (an error must name this file)
        profiles.append(profile)
    comparison = ProfileComparison(*profiles)
    click.echo(json.dumps(comparison.to_dict(), indent=2) if as_json else comparison.to_string(top))
    fails = comparison.differs if max_growth is None else comparison.grows_beyond(max_growth)
    sys.exit(1 if fails else 0)


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="The page, or - for standard output.  [default: report.html; with --json, none]",
)
@sources.json_option
@sources.without_cycle_collection()
def report(file: str, glob: str | None, output: str | None, as_json: bool) -> None:
    """Write one HTML page on a module's memory, collectives and copies."""
    if as_json and output == "-":
        raise click.UsageError("the JSON goes to standard output, so the page needs a file")
    if output is None and not as_json:
        output = "report.html"
    with _profiling(file, glob) as profile:
        fields = profile.to_dict() if as_json else None
        text = page(profile).encode() if output is not None else b""
    if output == "-":
        click.echo(text, nl=False)
        return
    if output is not None:
        if profile.path and Path(output).resolve() == profile.path.resolve():
            raise click.UsageError("the page would replace the module that it is about")
        with naming_file(output), replacing(Path(output)) as written:
            written.write(text)
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    for finding in profile.findings:
        click.echo(printable(f"- {finding.text} {finding.advice}".rstrip()))
    click.echo(printable(f"Wrote {output}."), err=True)
