"""`xlarray hlo run`."""

import os
import sys
import warnings
from fnmatch import fnmatchcase
from pathlib import Path

import click

from xlarray import hlo
from xlarray.checkpoint.commands.load import load
from xlarray.checkpoint.commands.save import save
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.proto import PROTO
from xlarray.checkpoint.naming import naming
from xlarray.cli.hlo import sources as modules
from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.debugging.agreement import Agreement, agreements, check_comparable
from xlarray.hlo.evaluator.debugging.arguments import Arguments
from xlarray.hlo.evaluator.debugging.non_finite import Search
from xlarray.hlo.evaluator.evaluation import Evaluation
from xlarray.hlo.evaluator.machine.program import Watch
from xlarray.hlo.evaluator.machine.teams import Team, on_device, sharing
from xlarray.hlo.evaluator.machine.values import Value, share, store
from xlarray.hlo.evaluator.partitioning import UNKNOWN_SHARDINGS, Partitioning, is_partitioned
from xlarray.hlo.evaluator.support import observable
from xlarray.hlo.formats.dumps import Need, unoptimized_text
from xlarray.hlo.formats.files import is_proto
from xlarray.literal.literal import Literal, wrap
from xlarray.shape.arguments import brief, numbers, printable, some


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
@click.option("--show", metavar="GLOB", multiple=True, help="Print these instructions' values.")
@click.option("--find-nan", is_flag=True, help="Name the instruction that made the result's NaN.")
@click.option("--find-non-finite", is_flag=True, help="The same for a NaN or an infinity.")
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
    show: tuple[str, ...],
    find_nan: bool,
    find_non_finite: bool,
    atol: float | None,
    rtol: float | None,
) -> None:
    """Evaluate a module, or replay a snapshot and compare with XLA's result.

    FILE is a module or a snapshot. An ARGUMENT is a .npy file or a LiteralProto (.pb), for the next
    parameter or the one called NAME; or safetensors, whose tensors go to the parameters of their
    names. With no arguments at all, they are drawn at random. A partitioned module takes and gives
    whole arrays, and runs on all its devices.

    Exits with 1 if the result differs from XLA's or a search finds something, and 2 on an error.
    """
    is_search = find_nan or find_non_finite
    if is_search and output:
        raise click.UsageError("a search stops where it finds something, so it takes no --output")
    path = modules.find(file, glob, Need.PROTO)
    recorded = hlo.load_snapshot(path) if path and is_proto(path) else None
    source = modules.ModuleSource(recorded.module, path) if recorded else modules.read(path)
    module = source.module
    with source.naming():
        watch = _printer(module, show) if show else None
        evaluation = Evaluation(module, watch=watch)
    if snapshot is not None:
        recorded = hlo.load_snapshot(snapshot)

    with source.naming():
        partitioning = _partitioning(
            evaluation, path, has_snapshot=bool(recorded and recorded.arguments)
        )
    arguments, partitioning = _given_arguments(evaluation, sources, partitioning)
    # XLA's result says nothing about a run with other arguments.
    expected = recorded.result if recorded and not sources else None
    if recorded and (recorded.arguments or snapshot is not None):
        with naming(snapshot or file):
            arguments.add_recorded(recorded.arguments)
            if expected is not None:
                check_comparable(module, expected)
        if expected is None:
            reason = "an argument was replaced" if sources else "the snapshot has no result"
            click.echo(f"xlarray: nothing is compared, since {reason}", err=True)
    if expected is None and (atol, rtol) != (None, None):
        raise click.UsageError("a tolerance needs a snapshot's result, and its own arguments")
    _draw_missing(arguments, seed, has_given=bool(sources))

    with source.naming():
        values: list[Value] = arguments.values()
        if partitioning:
            values = [partitioning.accept(*each) for each in enumerate(values)]
        count = partitioning.counts.total if partitioning else evaluation.needed_devices()
        if is_search:
            search = Search(module, None, watch, find_non_finite)
            sys.exit(_search(search, values, count, find_non_finite))
        value = evaluation.result(values, count)
    if partitioning:
        result = wrap(store(partitioning.joined(value), partitioning.whole_result()))
    else:
        result = wrap(store(on_device(value, 0), module.entry_layout.result))
    if output:
        _save(output, result)
    if expected is not None:
        verdicts = list(agreements(module, result, expected, atol, rtol))
        for verdict in verdicts:
            _print(_describe(verdict, module))
        sys.exit(1 if any(verdict.beyond for verdict in verdicts) else 0)
    if not (output or show):
        _print(repr(result))


def _partitioning(
    evaluation: Evaluation, path: Path | None, has_snapshot: bool
) -> Partitioning | None:
    """None if the module is run as on one device. A snapshot has the arrays of just one."""
    module = evaluation.module
    if not is_partitioned(module, evaluation.needs) or has_snapshot:
        return None
    found = Partitioning(module)
    is_unsure = any(split.is_stacked for splits in found.parameters for split in splits)
    if is_unsure and path and (earlier := unoptimized_text(path)):
        found = Partitioning(module, hlo.load(earlier))
    splits = [split for each in (*found.parameters, found.result) for split in each]
    if found.counts.replicas == 1 and any(split.is_stacked for split in splits):
        click.echo(f"xlarray: {UNKNOWN_SHARDINGS}", err=True)
    return found


def _search(search: Search, values: list[Value], device_count: int, infinities: bool) -> int:
    """Gives the exit status."""
    wanted = "a NaN or an infinity" if infinities else "a NaN"
    if found := search.run(values, device_count):
        _print(found)
    elif maker := search.first_maker:
        _print(f"the result is clean: %{maker.name} has {wanted}, but a select discards it")
    else:
        _print(f"no instruction makes {wanted}")
    return 1 if found else 0


def _print(text: object) -> None:
    click.echo("\n".join(map(printable, str(text).split("\n"))))


def _given_arguments(
    evaluation: Evaluation, sources: tuple[str, ...], partitioning: Partitioning | None
) -> tuple[Arguments, Partitioning | None]:
    """Without collectives, one device's arguments will do too. Then nothing is partitioned."""
    try:
        return _read_arguments(evaluation.module, sources, partitioning), partitioning
    except InvalidValueError as error:
        if not partitioning or evaluation.needs.other_devices:
            raise
        try:
            return _read_arguments(evaluation.module, sources, None), None
        except InvalidValueError:
            raise error from None


def _draw_missing(arguments: Arguments, seed: int | None, has_given: bool) -> None:
    if not (missing := arguments.missing()):
        return
    if seed is None and has_given:
        raise InvalidValueError(
            f"no argument is given for {some(missing, '; ')}; --seed draws the rest at random"
        )
    if seed is None:
        click.echo("xlarray: the arguments are random, as with --seed 0", err=True)
    arguments.add_random(seed or 0)


def _read_arguments(
    module: hlo.Module, sources: tuple[str, ...], partitioning: Partitioning | None
) -> Arguments:
    arguments = Arguments(module, partitioning.whole_parameters() if partitioning else None)
    unnamed = []
    for source in sources:
        name, equals, path = source.partition("=")
        if not equals or os.path.exists(source):
            name, path = "", source
        values = load(path)
        file_format = format_named(path)
        if not name and file_format and file_format.holds_one_value:
            unnamed += [(path, value) for value in values.values()]
            continue
        with naming(path):
            if unused := arguments.add_named(values, name or None):
                message = f"{path}: no parameter takes {some([*map(brief, unused)])}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
    for path, value in unnamed:
        with naming(path):
            arguments.add_next(value)
    return arguments


def _printer(module: hlo.Module, globs: tuple[str, ...]) -> Watch:
    shown: set[hlo.Instruction] = set()
    candidates = list(observable(module))
    for glob in globs:
        matches = [op for op in candidates if fnmatchcase(op.name, glob.removeprefix("%"))]
        if not matches:
            raise InvalidValueError(
                f"no instruction matches {brief(glob)}, outside reducers and comparators"
            )
        shown.update(matches)

    def watch(op: hlo.Instruction, operands: list[Value], value: Value, team: Team) -> None:
        groups = sharing(value, team.devices) if op in shown else []
        for devices in groups:
            literal = wrap(share(on_device(value, devices[0]), op.shape))
            noun = "device" if len(devices) == 1 else "devices"
            where = f" on {noun} {numbers(devices)}" if len(groups) > 1 or team.is_part else ""
            _print(f"%{op.name}{where} = {literal!r}")

    return watch


def _save(path: str, result: Literal) -> None:
    if format_named(path) is PROTO:
        save(path, result)
    else:
        save(path, {str(number): leaf for number, leaf in enumerate(result.leaves())})


def _describe(verdict: Agreement, module: hlo.Module) -> str:
    op, shape = verdict.instruction, verdict.shape
    text = f"result{''.join(f'[{at}]' for at in verdict.path)}, {shape}: "
    if verdict.values is None:
        return text + "equal to XLA's"
    error = f"the largest error is {verdict.largest_error:.3g}"
    if verdict.position:
        error += f" at {list(verdict.position)}"
    if not verdict.beyond:
        return text + f"close to XLA's; {error}"
    ours, theirs = verdict.values
    origin = filter(None, (f"%{op.name}", op.metadata.get("op_name"), module.source_of(op)))
    return (
        f"{text}{verdict.beyond:,} of {shape.element_count:,} values differ from XLA's\n"
        f"  {error}: ours is {ours!s} and XLA's is {theirs!s}\n"
        f"  from {', '.join(origin)}"
    )
