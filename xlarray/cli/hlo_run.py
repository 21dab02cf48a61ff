"""`xlarray hlo run`."""

import math
import os
import sys
import warnings
from fnmatch import fnmatchcase

import click

from xlarray import hlo
from xlarray.checkpoint.commands.load import load
from xlarray.checkpoint.commands.save import save
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.proto import PROTO
from xlarray.checkpoint.naming import naming
from xlarray.cli.hlo_layout import file_name, read_module
from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.agreement import Agreement, agreements, check_comparable
from xlarray.hlo.evaluator.arguments import Arguments
from xlarray.hlo.evaluator.evaluation import Observer, observable, prepare
from xlarray.literal.literal import Literal
from xlarray.shape.arguments import brief, printable, some


def _tolerance(context: object, option: object, value: float | None) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise click.BadParameter(f"it must be a finite number, not negative; got {value}")
    return value


@click.command()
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
@click.option("--find-nan", is_flag=True, help="Name the first instruction that makes a NaN.")
@click.option("--find-non-finite", is_flag=True, help="The same for a NaN or an infinity.")
@click.option(
    "--atol", type=float, metavar="X", callback=_tolerance, help="Allow floats an error of X."
)
@click.option(
    "--rtol",
    type=float,
    metavar="X",
    callback=_tolerance,
    help="Allow X times the magnitude of XLA's value besides.",
)
def run(
    file: str,
    sources: tuple[str, ...],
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

    FILE is HLO text, - for standard input, or a .pb file of an XLA dump. An ARGUMENT is a .npy file
    or a LiteralProto (.pb), for the next parameter or the one called NAME; or safetensors, whose
    tensors go to the parameters of their names. With no arguments at all, they are drawn at random.

    Exits with 1 if the result differs from XLA's or a search finds something, and 2 on an error.
    """
    is_search = find_nan or find_non_finite
    if is_search and output:
        raise click.UsageError("a search stops where it finds something, so it takes no --output")
    recorded = hlo.load_snapshot(file) if format_named(file) is PROTO else None
    module = recorded.module if recorded else read_module(file)
    with naming(file_name(file)):
        prepare(module, None)
        observe = _printer(module, show) if show else None
    if snapshot is not None:
        recorded = hlo.load_snapshot(snapshot)

    arguments = _read_arguments(module, sources)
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
    if missing := arguments.missing():
        if seed is None and sources:
            raise InvalidValueError(
                f"no argument is given for {some(missing, '; ')}; --seed draws the rest at random"
            )
        if seed is None:
            click.echo("xlarray: the arguments are random, as with --seed 0", err=True)
        arguments.add_random(seed or 0)

    with naming(file_name(file)):
        if is_search:
            found = hlo.find_non_finite(
                module, *arguments.values(), observe=observe, infinities=find_non_finite
            )
            _print(found or f"no instruction makes a NaN{' or an infinity' * find_non_finite}")
            sys.exit(1 if found else 0)
        result = hlo.evaluate(module, *arguments.values(), observe=observe)
    if output:
        _save(output, result)
    if expected is not None:
        verdicts = list(agreements(module, result, expected, atol, rtol))
        for verdict in verdicts:
            _print(_describe(verdict, module))
        sys.exit(1 if any(verdict.beyond for verdict in verdicts) else 0)
    if not (output or show):
        _print(repr(result))


def _print(text: object) -> None:
    click.echo("\n".join(map(printable, str(text).split("\n"))))


def _read_arguments(module: hlo.Module, sources: tuple[str, ...]) -> Arguments:
    arguments, unnamed = Arguments(module), []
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


def _printer(module: hlo.Module, globs: tuple[str, ...]) -> Observer:
    shown: set[hlo.Instruction] = set()
    candidates = list(observable(module))
    for glob in globs:
        matches = [op for op in candidates if fnmatchcase(op.name, glob.removeprefix("%"))]
        if not matches:
            raise InvalidValueError(
                f"no instruction matches {brief(glob)}, outside reducers and comparators"
            )
        shown.update(matches)

    def observe(op: hlo.Instruction, value: Literal) -> None:
        if op in shown:
            _print(f"%{op.name} = {value!r}")

    return observe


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
    error += f" at {list(verdict.position)}" * bool(verdict.position)
    if not verdict.beyond:
        return text + f"close to XLA's; {error}"
    ours, theirs = verdict.values
    origin = filter(None, (f"%{op.name}", op.metadata.get("op_name"), module.source_of(op)))
    return (
        f"{text}{verdict.beyond:,} of {shape.element_count:,} values differ from XLA's\n"
        f"  {error}: ours is {ours!s} and XLA's is {theirs!s}\n"
        f"  from {', '.join(origin)}"
    )
