"""`xlarray hlo run` evaluates a module or replays a snapshot."""

import sys
from pathlib import Path

import click

from xlarray import hlo
from xlarray.checkpoint.commands.save import save
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.proto import PROTO
from xlarray.checkpoint.output.replacement import check_other_file
from xlarray.cli import options
from xlarray.cli.hlo import replays
from xlarray.cli.hlo import sources as modules
from xlarray.cli.hlo.arguments import open_argument
from xlarray.cli.hlo.execution import Execution, Outcome, Record, Request, print_text
from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.dump_files import Stage, dump_file
from xlarray.hlo.formats.dumps import Dump, Need
from xlarray.hlo.formats.files import is_proto
from xlarray.literal.literal import Literal
from xlarray.paths import as_path


@click.command(epilog=modules.KINDS)
@click.argument("file")
@click.argument("sources", metavar="[[NAME=]ARGUMENT]...", nargs=-1)
@click.option("--snapshot", metavar="FILE", help="Take the arguments and XLA's result from it.")
@click.option(
    "--seed",
    type=click.IntRange(0),
    metavar="N",
    help="Draw the arguments that are not given at random.",
)
@click.option("-o", "--output", metavar="FILE", help="Save the result: .npy, .pb or safetensors.")
@options.overwrite
@click.option("--show", metavar="GLOB", multiple=True, help="Print these instructions' values.")
@click.option("--find-nan", is_flag=True, help="Name the instruction that made the result's NaN.")
@click.option("--find-non-finite", is_flag=True, help="Like --find-nan, but for infinities too.")
@click.option(
    "--atol",
    type=float,
    metavar="X",
    callback=modules.not_negative,
    help="Allow floats an error of X.",
)
@click.option(
    "--rtol",
    type=float,
    metavar="X",
    callback=modules.not_negative,
    help="Allow X times the magnitude of XLA's value besides.",
)
@modules.module_option
def run(
    file: str,
    sources: tuple[str, ...],
    glob: str | None,
    snapshot: str | None,
    seed: int | None,
    output: str | None,
    overwrite: bool,
    show: tuple[str, ...],
    find_nan: bool,
    find_non_finite: bool,
    atol: float | None,
    rtol: float | None,
) -> None:
    """Evaluate a module, or replay a snapshot and compare with XLA's result.

    FILE is a module, a snapshot or a dump folder. Of a folder with snapshots, those of its module
    are replayed, and a search goes through those of every module.

    An ARGUMENT is a .npy file or a LiteralProto (.pb), for the next parameter or the one called
    NAME; or safetensors, whose tensors go to the parameters of their names. With no arguments at
    all, they are drawn at random. A partitioned module takes and gives whole arrays, and runs on
    all its devices.

    Exits with 1 if the result differs from XLA's or a search finds something, and 2 on an error or
    if there is nothing to compare or to search.
    """
    is_search = find_nan or find_non_finite
    if is_search and output is not None:
        raise click.UsageError("a search stops where it finds something, so it takes no --output")
    if is_search and (atol, rtol) != (None, None):
        raise click.UsageError("a search compares nothing, so it takes no tolerance")
    place, files = modules.find(file, glob), [open_argument(source) for source in sources]
    target = None if output is None else as_path(output)
    if target:
        read = [*modules.files_of(place), *(path for each in files for path in each.local_files())]
        check_other_file(target, overwrite, [*read, Path(snapshot)] if snapshot else read)
    request = Request(files, seed, show, is_search, find_non_finite, bool(target), atol, rtol)
    record = None if snapshot is None else Record(Path(snapshot), hlo.load_snapshot(snapshot))

    if isinstance(place, Dump) and record is None and _uses_snapshots(place, request):
        if is_search:
            sys.exit(_conclude(replays.search_snapshots(place, request)))
        chosen = place.largest()
        modules.announce(place, chosen)
        executions = replays.replays(place, chosen, request)
        agreed = [_finish(execution, request, target) for execution in executions]
        sys.exit(0 if all(agreed) else 1)
    execution = _execution(place, record, request)
    if is_search:
        _check_is_meant(place, record, request)
        sys.exit(_conclude(execution.search()))
    sys.exit(0 if _finish(execution, request, target) else 1)


def _uses_snapshots(dump: Dump, request: Request) -> bool:
    """Tell whether to use a dump's snapshots.

    Argument files take their place, and so does a seed if the largest module has no snapshot.
    """
    if request.files or not any(module.snapshots for module in dump.modules):
        return False
    return request.seed is None or bool(dump.largest().snapshots)


def _check_is_meant(place: modules.Place, record: Record | None, request: Request) -> None:
    """Refuse to search one of several modules by default: a clean one says nothing of the rest."""
    is_chosen = record or request.files or request.seed is not None
    if isinstance(place, Dump) and len(place.modules) > 1 and not is_chosen:
        raise InvalidValueError(
            f"{place.folder}: there is no snapshot to search; dump the run with "
            f"--xla_dump_hlo_snapshots, or choose one module with --module"
        )


def _execution(place: modules.Place, record: Record | None, request: Request) -> Execution:
    if isinstance(place, Dump) and record:
        chosen = replays.module_of(place, record.snapshot)
        return Execution(modules.read_chosen(place, chosen, Need.PROTO), record, request)
    if record or not (isinstance(place, Path) and is_proto(place)):
        return Execution(modules.read(place, Need.PROTO), record, request)
    snapshot, file = hlo.load_snapshot(place), dump_file(place)
    is_named_so = file is not None and file.stage is Stage.SNAPSHOT
    if snapshot.arguments or snapshot.result is not None or is_named_so:
        record = Record(place, snapshot)
    return Execution(modules.ModuleSource(snapshot.module, place), record, request)


def _conclude(outcome: Outcome) -> int:
    """Print the end of a search, and give the exit status."""
    print_text(outcome.text)
    return 1 if outcome.weight else 0


def _finish(execution: Execution, request: Request, target: Path | None) -> bool:
    """Compute the result, and save, compare or print it. Return False if it differs from XLA's."""
    result = execution.result()
    if target:
        _save(target, result)
    if execution.is_compared:
        return execution.compare(result)
    if not (target or request.show):
        print_text(repr(result))
    return True


def _save(path: Path, result: Literal) -> None:
    if format_named(path.name) is PROTO:
        save(path, result)
    else:
        save(path, {str(number): leaf for number, leaf in enumerate(result.leaves())})
