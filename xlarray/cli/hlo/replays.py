"""Search or replay the snapshots of a dump folder for `xlarray hlo run`."""

from collections.abc import Iterator
from pathlib import Path

from xlarray import hlo
from xlarray.cli.hlo.execution import CAUSE, Execution, Outcome, Record, Request
from xlarray.cli.hlo.sources import ModuleSource
from xlarray.cli.messages import tell
from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.dump_files import Stage
from xlarray.hlo.formats.dumps import Dump, DumpedModule
from xlarray.hlo.formats.reading import load_file
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.arguments import counted, printable
from xlarray.shape.shape import Shape

_WHY_NONE = "XLA:CPU writes none for a run on several devices"


def search_snapshots(dump: Dump, request: Request) -> Outcome:
    """Search every execution of every module, since any of them may have made the NaN.

    One module hands its NaN to the next, so a cause is preferred to an argument that has one.
    """
    paths = list(dict.fromkeys(path for module in dump.modules for path in module.snapshots))
    best, refusals = Outcome(f"no snapshot's result has {request.wanted}", 0), []
    for path in paths:
        try:
            outcome = _execution(path, request).search()
        except InvalidValueError as error:
            refusals.append(error)
            continue
        if outcome.weight > best.weight:
            best = outcome._replace(text=f"{outcome.text}\n  in {path}")
        if best.weight == CAUSE:
            break
    if best.weight:
        return best
    if refusals:
        raise refusals[0]
    if unseen := [module for module in dump.modules if _is_unrecorded(module)]:
        raise InvalidValueError(
            f"{dump.folder}: its snapshots are clean, but there is none of {dump.listing(unseen)}; "
            f"{_WHY_NONE}. Choose a module with --module, and give its arguments as files"
        )
    tell(f"searched {counted(len(paths), 'snapshot')} of {printable(dump.listing(dump.modules))}")
    return best


def replays(dump: Dump, chosen: DumpedModule, request: Request) -> Iterator[Execution]:
    """Prepare each recorded execution of a module."""
    if not (paths := own_snapshots(chosen)):
        raise InvalidValueError(
            f"{dump.folder}: nothing can be compared, since no snapshot is of "
            f"{dump.listing([chosen])}; {_WHY_NONE}. Give its arguments as files, draw them with "
            f"--seed, or choose another module with --module"
        )
    if request.is_saved and len(paths) > 1:
        raise InvalidValueError(
            f"-o saves one result, but there are {len(paths):,} snapshots; name one, such as "
            f"{paths[-1]}"
        )
    for path in paths:
        if len(paths) > 1:
            tell(printable(f"replaying {path.name}"))
        yield _execution(path, request)


def own_snapshots(module: DumpedModule) -> list[Path]:
    """List a module's snapshots, without those of another program of its number and name."""
    if not module.snapshots:
        return []
    own = module.load()
    return [path for path in module.snapshots if _is_same_program(own, load_file(path))]


def module_of(dump: Dump, snapshot: hlo.Snapshot) -> DumpedModule:
    """Find the module that a snapshot is a run of."""
    if len(dump.modules) == 1:
        return dump.modules[0]
    name = snapshot.module.name
    named = [module for module in dump.modules if module.name == name]
    if not (same := [each for each in named if _is_same_program(each.load(), snapshot.module)]):
        raise InvalidValueError(
            f"{dump.folder}: no module here is the snapshot's {name}; choose one with --module"
        )
    return dump.largest(same)


def _execution(path: Path, request: Request) -> Execution:
    snapshot = hlo.load_snapshot(path)
    return Execution(ModuleSource(snapshot.module, path), Record(path, snapshot), request)


def _is_unrecorded(module: DumpedModule) -> bool:
    """Tell whether a module may have run without a snapshot. One that never compiled cannot."""
    if not module.snapshots:
        return module.has(Stage.OPTIMIZED) or module.has(Stage.OPTIONS)
    return not own_snapshots(module)


def _is_same_program(one: hlo.Module, other: hlo.Module) -> bool:
    """Compare only parameters and results, since the modules may be from different stages."""
    ours, theirs = (
        Shape.from_elements([*module.entry_layout.parameters, module.entry_layout.result])
        for module in (one, other)
    )
    return compatible(ours, theirs)
