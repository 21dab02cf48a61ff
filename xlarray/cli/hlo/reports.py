"""`xlarray hlo memory` and `xlarray hlo collectives` print their reports."""

import json

import click

from xlarray.cli.hlo import sources
from xlarray.hlo.report import traffic
from xlarray.hlo.report.breakdown import breakdowns
from xlarray.hlo.report.tables import plain, total_bytes


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@sources.top_option
@sources.json_option
def memory(file: str, glob: str | None, top: int, as_json: bool) -> None:
    """Show the peak of a module's memory, and what is live then."""
    with sources.analysing(sources.find(file, glob)) as profile:
        use = profile.memory
    click.echo(json.dumps(use.to_dict(), indent=2) if as_json else use.to_string(top))


@click.command(epilog=sources.KINDS)
@click.argument("file")
@sources.module_option
@sources.top_option
@sources.json_option
def collectives(file: str, glob: str | None, top: int, as_json: bool) -> None:
    """List what a module sends between devices, costliest first."""
    with sources.analysing(sources.find(file, glob)) as profile:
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
