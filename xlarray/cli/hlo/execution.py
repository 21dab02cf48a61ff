"""Prepare, run and judge one execution of a module for `xlarray hlo run`."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import click

from xlarray import hlo
from xlarray.cli.hlo.arguments import ArgumentFile, read_arguments
from xlarray.cli.hlo.sources import ModuleSource
from xlarray.cli.messages import tell
from xlarray.errors import InvalidValueError
from xlarray.hlo.evaluator.debugging.agreement import Agreement, agreements, check_comparable
from xlarray.hlo.evaluator.debugging.arguments import Arguments
from xlarray.hlo.evaluator.debugging.non_finite import Search, has_non_finite
from xlarray.hlo.evaluator.evaluation import Evaluation
from xlarray.hlo.evaluator.machine.program import Watch
from xlarray.hlo.evaluator.machine.teams import Team, on_device, sharing
from xlarray.hlo.evaluator.machine.values import Value, share, store
from xlarray.hlo.evaluator.partitioning import UNKNOWN_SHARDINGS, Partitioning, is_partitioned
from xlarray.hlo.evaluator.support import observable
from xlarray.hlo.formats.dump_files import unoptimized_text
from xlarray.literal.literal import Literal, wrap
from xlarray.naming import naming
from xlarray.shape.arguments import brief, numbers, printable, some


@dataclass(frozen=True)
class Request:
    """A request says what the command was asked to do with each execution."""

    files: Sequence[ArgumentFile]
    seed: int | None
    show: Sequence[str]
    is_search: bool
    infinities: bool
    is_saved: bool
    atol: float | None
    rtol: float | None

    @property
    def wanted(self) -> str:
        return "a NaN or an infinity" if self.infinities else "a NaN"


class Record(NamedTuple):
    """A record describes one of XLA's executions."""

    path: Path
    snapshot: hlo.Snapshot


class Outcome(NamedTuple):
    """An outcome is the result of a search for a NaN."""

    text: str
    weight: int
    """It is 0 if nothing was found, and `CAUSE` if no other execution could tell more."""


_ASIDE, _SYMPTOM, CAUSE = 1, 2, 3


class Execution:
    """An execution is a module with all its arguments. Whatever can be refused is refused before it
    runs.
    """

    def __init__(self, source: ModuleSource, record: Record | None, request: Request) -> None:
        self._source, self._request, module = source, request, source.module
        with source.naming():
            self._watch = _printer(module, request.show) if request.show else None
            self._evaluation = Evaluation(module, watch=self._watch)
            # A snapshot has the arrays of just one device.
            partitioning = None if record else _partitioning(self._evaluation, source.path)
        arguments, self._partitioning = _given(self._evaluation, request.files, partitioning)
        # XLA's result says nothing about a run with other arguments.
        self._expected = record.snapshot.result if record and not request.files else None
        if record:
            with naming(record.path):
                arguments.add_recorded(record.snapshot.arguments)
                if self._expected is not None:
                    check_comparable(module, self._expected)
                elif not request.is_search:
                    _check_is_no_comparison(request)
        if self._expected is None and (request.atol, request.rtol) != (None, None):
            raise click.UsageError("a tolerance needs a snapshot's result, and its own arguments")
        _draw_missing(arguments, request)

        with source.naming():
            self._values: list[Value] = arguments.values()
            if self._partitioning:
                accept = self._partitioning.accept
                self._values = [accept(number, value) for number, value in enumerate(self._values)]
                self._count = self._partitioning.counts.total
            else:
                self._count = self._evaluation.needed_devices()

    @property
    def is_compared(self) -> bool:
        return self._expected is not None

    def result(self) -> Literal:
        with self._source.naming():
            value = self._evaluation.result(self._values, self._count)
        if self._partitioning:
            return wrap(store(self._partitioning.joined(value), self._partitioning.whole_result()))
        return wrap(store(on_device(value, 0), self._source.module.entry_layout.result))

    def compare(self, result: Literal) -> bool:
        """Print how each array agrees with XLA's, and tell whether all of them do."""
        assert self._expected is not None
        module, request = self._source.module, self._request
        verdicts = list(agreements(module, result, self._expected, request.atol, request.rtol))
        for verdict in verdicts:
            print_text(_describe(verdict, module))
        return not any(verdict.beyond for verdict in verdicts)

    def search(self) -> Outcome:
        infinities, wanted = self._request.infinities, self._request.wanted
        with self._source.naming():
            search = Search(self._source.module, None, self._watch, infinities)
            found = search.run(self._values, self._count)
        if found and found.in_result:
            is_made_here = found.instruction.opcode not in ("parameter", "constant")
            return Outcome(str(found), CAUSE if is_made_here else _SYMPTOM)
        if self._expected is not None and has_non_finite(self._expected, infinities):
            text = (
                f"XLA's result has {wanted}, but ours has none: the back end rounds or computes "
                f"otherwise. Run the snapshot without a search to see where they differ"
            )
            return Outcome(f"{text}\n{found}" if found else text, _SYMPTOM)
        if found:
            return Outcome(str(found), _ASIDE)
        if maker := search.first_maker:
            text = f"the result is clean: %{maker.name} has {wanted}, but a select discards it"
            return Outcome(text, 0)
        return Outcome(f"no instruction makes {wanted}", 0)


def print_text(text: object) -> None:
    click.echo("\n".join(map(printable, str(text).split("\n"))))


def _check_is_no_comparison(request: Request) -> None:
    """Refuse a replay with nothing to compare or output, since status 0 would read as agreement."""
    reason = (
        "an argument was replaced"
        if request.files
        else "the snapshot has no result, as when an argument was donated"
    )
    if not (request.is_saved or request.show):
        raise InvalidValueError(
            f"nothing can be compared, since {reason}; to run it all the same, "
            f"save the result with -o or print values with --show"
        )
    tell(f"nothing is compared, since {reason}")


def _partitioning(evaluation: Evaluation, path: Path | None) -> Partitioning | None:
    """Return how the module's arrays are split, or None if it is run as on one device."""
    module = evaluation.module
    if not is_partitioned(module, evaluation.needs):
        return None
    found = Partitioning(module)
    is_unsure = any(split.is_stacked for splits in found.parameters for split in splits)
    if is_unsure and path and (earlier := unoptimized_text(path)):
        found = Partitioning(module, hlo.load(earlier))
    splits = [split for each in (*found.parameters, found.result) for split in each]
    if found.counts.replicas == 1 and any(split.is_stacked for split in splits):
        tell(UNKNOWN_SHARDINGS)
    return found


def _given(
    evaluation: Evaluation, files: Sequence[ArgumentFile], partitioning: Partitioning | None
) -> tuple[Arguments, Partitioning | None]:
    """Read whole arguments or, if the module has no collectives, those of one device."""
    try:
        return read_arguments(evaluation.module, files, partitioning), partitioning
    except InvalidValueError as error:
        if not partitioning or evaluation.needs.other_devices:
            raise
        try:
            return read_arguments(evaluation.module, files, None), None
        except InvalidValueError:
            raise error from None


def _draw_missing(arguments: Arguments, request: Request) -> None:
    if not (missing := arguments.missing()):
        return
    if request.seed is None:
        if request.files:
            raise InvalidValueError(
                f"no argument is given for {some(missing, '; ')}; --seed draws the rest at random"
            )
        if request.is_search:
            raise InvalidValueError(
                "a search needs the arguments of the run in question: dump it with "
                "--xla_dump_hlo_snapshots and name the folder or a snapshot, or give them as "
                "files; --seed searches a run on random ones"
            )
        tell("the arguments are random, as with --seed 0")
    arguments.add_random(request.seed or 0)


def _printer(module: hlo.Module, globs: Sequence[str]) -> Watch:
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
            print_text(f"%{op.name}{where} = {literal!r}")

    return watch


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
