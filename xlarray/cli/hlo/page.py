"""`xlarray hlo report` writes an HTML page."""

import json

import click

from xlarray.checkpoint.output.replacement import check_other_file
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.cli import options
from xlarray.cli.hlo import sources
from xlarray.cli.messages import show
from xlarray.hlo.report.page import page
from xlarray.naming import naming_file
from xlarray.paths import as_path
from xlarray.shape.arguments import printable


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
def report(file: str, glob: str | None, output: str | None, overwrite: bool, as_json: bool) -> None:
    """Write one HTML page on a module's memory, collectives and copies."""
    if as_json and output == "-":
        raise click.UsageError("the JSON goes to standard output, so the page needs a file")
    if output is None and not as_json:
        output = "report.html"
    place = sources.find(file, glob)
    target = None if output is None or output == "-" else as_path(output)
    if target:
        check_other_file(target, overwrite, sources.files_of(place))
    with sources.analysing(place) as profile:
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
