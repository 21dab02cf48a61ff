"""`xlarray hlo memory`, `collectives` and `report`."""

import contextlib
import json
from collections.abc import Iterator

import click

from xlarray.checkpoint.naming import naming, naming_file
from xlarray.checkpoint.storage import as_path
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.cli import options
from xlarray.cli.hlo import sources
from xlarray.cli.messages import show
from xlarray.hlo.formats.dumps import Dump
from xlarray.hlo.report import traffic
from xlarray.hlo.report.breakdown import breakdowns
from xlarray.hlo.report.page import page
from xlarray.hlo.report.pairing import profile_of
from xlarray.hlo.report.profile import Profile
from xlarray.hlo.report.tables import plain, total_bytes
from xlarray.shape.arguments import printable


@contextlib.contextmanager
def _profiling(place: sources.Place) -> Iterator[Profile]:
    if isinstance(place, Dump):
        chosen = place.largest()
        sources.announce(place, chosen)
        profile = profile_of(chosen)  # with the analysis that choosing may have made
        with naming(chosen.path()):
            yield profile
        return
    source = sources.read(place)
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
    with _profiling(sources.find(file, glob)) as profile:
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
    with _profiling(sources.find(file, glob)) as profile:
        found = traffic.collectives_of(profile.analysis, profile.path)
    if as_json:
        totals = breakdowns(traffic.traffic_charges(found))
        fields = {
            "module": profile.module.name,
            "collective_bytes": total_bytes(found),
            "sent_bytes": traffic.sent_bytes(found),
            **{f"{way}s": totals.get(way, ()) for way in ("scope", "phase", "source", "caller")},
            "collectives": found,
        }
        click.echo(json.dumps(plain(fields), indent=2))
        return
    click.echo("\n".join(traffic.collectives_summary(found)))
    for table in (*traffic.traffic_breakdowns(found), traffic.collectives_table(found)):
        if table.rows:
            click.echo("\n" + table.to_string(top))


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    help="The page, or - for standard output.  [default: report.html; with --json, none]",
)
@options.overwrite
@sources.json_option
@sources.without_cycle_collection()
def report(file: str, glob: str | None, output: str | None, overwrite: bool, as_json: bool) -> None:
    """Write one HTML page on a module's memory, collectives and copies."""
    if as_json and output == "-":
        raise click.UsageError("the JSON goes to standard output, so the page needs a file")
    if output is None and not as_json:
        output = "report.html"
    place = sources.find(file, glob)
    target = None if output is None or output == "-" else as_path(output)
    if target:
        # Only this command should wait for the formats of checkpoints to be imported.
        from xlarray.checkpoint.output.replacement import check_other_file

        check_other_file(target, overwrite, sources.files_of(place))
    with _profiling(place) as profile:
        fields = profile.to_dict() if as_json else None
        text = page(profile).encode() if output is not None else b""
    if output == "-":
        click.echo(text, nl=False)
        return
    if target:
        with naming_file(target), replacing(target, overwrite) as written:
            written.write(text)
    if as_json:
        click.echo(json.dumps(fields, indent=2))
        return
    for finding in profile.findings:
        click.echo(f"- {finding.to_string()}")
    show(printable(f"Wrote {output}."))
