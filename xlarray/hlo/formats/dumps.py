"""List the modules of a dump or a profile, and find the default one, which needs most memory.

A module needs what XLA's buffer assignment says, or without one our own estimate. An estimate takes
parsing, so it is made only for the modules that a quick upper bound does not rule out.
"""

import contextlib
import filecmp
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path

from xlarray.errors import InvalidValueError
from xlarray.hlo.analysis.analysis import Analysis
from xlarray.hlo.formats.dump_files import DumpFile, Stage, assigned_bytes, dump_file, files_under
from xlarray.hlo.formats.files import HOW_TO_GET_HLO, is_proto
from xlarray.hlo.formats.profiles import allocated_bytes, is_profile, latest_profiles, protos_in
from xlarray.hlo.formats.reading import least_bytes, load_file, load_proto, most_bytes
from xlarray.hlo.ir import Module
from xlarray.naming import naming
from xlarray.shape.arguments import brief, some


class Need(Enum):
    """A need is the kind of file that a caller prefers, if the module has one."""

    TEXT = auto()
    PROTO = auto()
    """A proto has every constant, and the shardings of the parameters and the result."""
    UNOPTIMIZED = auto()


@dataclass(eq=False)
class DumpedModule:
    """A dumped module has the files of one compilation."""

    label: str
    """The stem of its files, after the subfolders in which they lie."""
    files: list[DumpFile]
    _analysis: Analysis | None = field(default=None, init=False)

    @property
    def name(self) -> str:
        return self.files[0].name

    def has(self, stage: Stage) -> bool:
        return any(file.stage is stage for file in self.files)

    @property
    def snapshots(self) -> list[Path]:
        """Return the paths of its snapshots, in the order of their executions."""
        files = (file for file in self.files if file.stage is Stage.SNAPSHOT)
        return [file.path for file in sorted(files, key=lambda file: (file.time, file.step))]

    def path(self, need: Need = Need.TEXT) -> Path:
        def rank(file: DumpFile) -> tuple[bool, int, int, bool]:
            is_wanted = need is Need.UNOPTIMIZED and file.stage is Stage.UNOPTIMIZED
            # Snapshots of one name may be of several runs, and the largest is the largest module's.
            order = file.path.stat().st_size if file.stage is Stage.SNAPSHOT else file.step
            is_other_format = is_proto(file.path) != (need is Need.PROTO)
            return not is_wanted, file.stage.value, -order, is_other_format

        with naming(self.files[0].path):
            best = min(self.files, key=rank)
        if best.stage is Stage.OPTIONS:
            raise InvalidValueError(
                f"{self.label} was compiled, but not dumped; dump with --xla_dump_hlo_as_text"
            )
        return best.path

    def load(self, need: Need = Need.TEXT) -> Module:
        path = self.path(need)
        return self._analysis.module if self._analysis and path == self.path() else load_file(path)

    def analysis(self) -> Analysis:
        """Load and analyse the module, and keep the result until `forget`."""
        if self._analysis is None:
            module = self.load()
            with naming(self.path()):
                self._analysis = Analysis(module)
        return self._analysis

    def forget(self) -> None:
        self._analysis = None

    def recorded_bytes(self) -> int | None:
        """Read the total of XLA's buffer assignment, if that is there."""
        return assigned_bytes(self.path())

    def description(self, folder: Path, need: Need = Need.TEXT) -> str:
        """Say what is read, for a message."""
        return str(self.path(need).relative_to(folder))

    @cached_property
    def _assigned_bytes(self) -> int | None:
        """Return the total of XLA's buffer assignment, if it is plausible.

        An assignment that cannot even hold the arguments is cut short, or is another module's.
        """
        total = self.recorded_bytes()
        return total if total is not None and total >= least_bytes(self.path()) else None

    @cached_property
    def most_bytes(self) -> float:
        return most_bytes(self.path()) if self._assigned_bytes is None else self._assigned_bytes

    @cached_property
    def needed_bytes(self) -> int:
        if self._assigned_bytes is not None:
            return self._assigned_bytes
        analysis = self.analysis()
        with naming(self.path()):
            return analysis.liveness.device_bytes()

    def is_copy_of(self, other: "DumpedModule") -> bool:
        """Compare the files' contents, since each process of a job dumps the same modules."""
        with naming(self.path()):
            return filecmp.cmp(self.path(), other.path(), shallow=False)


@dataclass(eq=False)
class ProfiledModule(DumpedModule):
    """A profiled module's one file is a profile, which holds others too."""

    proto: bytes
    has_run: bool

    def load(self, need: Need = Need.TEXT) -> Module:
        with naming(self.path()):
            return self._analysis.module if self._analysis else load_proto(self.proto)

    def recorded_bytes(self) -> int | None:
        with naming(self.path()):
            return allocated_bytes(self.proto)

    def description(self, folder: Path, need: Need = Need.TEXT) -> str:
        idle = "" if self.has_run else ", in which it did not run"
        return f"{self.name} from {super().description(folder)}{idle}"

    @cached_property
    def most_bytes(self) -> float:
        return math.inf if self._assigned_bytes is None else self._assigned_bytes

    def is_copy_of(self, other: DumpedModule) -> bool:
        return isinstance(other, ProfiledModule) and self.proto == other.proto


class Dump:
    """A dump lists the modules of a folder or of a profile's file, or those of them that match a
    glob.
    """

    def __init__(self, path: Path, glob: str | None = None) -> None:
        self.folder = folder = path if path.is_dir() else path.parent
        self.files = list(files_under(path)) if path.is_dir() else [path]
        found = _modules(folder, list(filter(None, map(dump_file, self.files))))
        for profile in latest_profiles(self.files):
            found += _profiled(profile)
        if not found:
            raise InvalidValueError(f"{path}: {_why_empty(self.files)}")
        self._name_counts = Counter(module.name for module in found)
        chosen = _without_twins(found if glob is None else _matching(folder, found, glob))
        # A profile also has whatever was compiled before it began, such as an initialisation.
        relevant = [each for each in chosen if not isinstance(each, ProfiledModule) or each.has_run]
        self.modules = relevant or chosen
        """The modules are in the order in which they were compiled."""
        if not self.modules:
            names = self.listing(reversed(found), shown=8)
            raise InvalidValueError(f"{folder}: no module matches {brief(glob)}; there are {names}")

    def listing(self, modules: Iterable[DumpedModule], shown: int = 3) -> str:
        """Name modules for a message, in words that choose them when given as the glob."""
        names = []
        for module in modules:
            is_unique = module.name and self._name_counts[module.name] == 1
            names.append(module.name if is_unique else module.label)
        return some(list(dict.fromkeys(names)), shown=shown)

    def largest(self, among: Sequence[DumpedModule] | None = None) -> DumpedModule:
        """Find the module that needs most memory. Of equals, it is the last optimized one."""
        best, *others = self.by_bound(self.modules if among is None else among)
        with self.measuring():
            previous = best
            for module in others:
                if module.most_bytes <= best.needed_bytes:
                    break
                if not module.is_copy_of(previous) and module.needed_bytes > best.needed_bytes:
                    best.forget()
                    best = module
                else:
                    module.forget()
                previous = module
        return best

    def by_size(self) -> list[DumpedModule]:
        """Sort the modules for a message, by the size of their files, which is known at once."""
        with naming(self.folder):
            return sorted(self.modules, key=lambda module: -module.files[0].path.lstat().st_size)

    def by_bound(self, modules: Sequence[DumpedModule]) -> list[DumpedModule]:
        """Sort modules by the most that they may need, largest first."""
        if len(modules) == 1:
            return list(modules)
        with self.measuring():
            return sorted(modules, key=lambda m: (m.most_bytes, m.has(Stage.OPTIMIZED)))[::-1]

    @contextlib.contextmanager
    def measuring(self) -> Iterator[None]:
        try:
            yield
        except InvalidValueError as error:
            raise InvalidValueError(
                f"{error}\nSo it is unknown which module of {self.folder} needs most memory. "
                f"Choose one, as with --module, of {self.listing(reversed(self.modules), shown=8)}"
            ) from None


def _why_empty(files: list[Path]) -> str:
    if any(map(is_profile, files)):
        return (
            "this profile holds no module; run the jitted function inside jax.profiler.trace, "
            "or dump it under XLA_FLAGS=--xla_dump_to=FOLDER"
        )
    if any(path.suffix in (".mlir", ".mlirbc") for path in files):
        return HOW_TO_GET_HLO
    return (
        "this folder has no *after_optimizations.txt, no *.xplane.pb, nor any other module; "
        "XLA writes them under XLA_FLAGS=--xla_dump_to=FOLDER"
    )


def _profiled(profile: Path) -> Iterator[DumpedModule]:
    """Name a profile's modules as a dump would, so that the same globs choose them."""
    for name, number, data, has_run in sorted(protos_in(profile)):
        stem = f"module_{number:04}.{name}"
        file = DumpFile(profile, stem, 0, number, name, Stage.OPTIMIZED, "", 0)
        yield ProfiledModule(stem, [file], data, has_run)


def _modules(folder: Path, files: list[DumpFile]) -> list[DumpedModule]:
    by_stem: dict[tuple[Path, str], list[DumpFile]] = defaultdict(list)
    loose = []
    for file in files:
        if file.stage in (Stage.SNAPSHOT, Stage.OPTIONS):
            loose.append(file)
        else:
            by_stem[file.path.parent, file.stem].append(file)

    def module_of(own: list[DumpFile]) -> DumpedModule:
        place = own[0].path.parent.relative_to(folder)
        return DumpedModule((place / (own[0].stem or own[0].path.name)).as_posix(), own)

    modules = []
    for group in by_stem.values():
        # Runs on two back ends leave two optimized modules with one stem.
        for backend in sorted({f.backend for f in group if f.stage is Stage.OPTIMIZED} or {""}):
            own = [f for f in group if f.stage is not Stage.OPTIMIZED or f.backend == backend]
            modules.append(module_of(own))

    # A snapshot's name may lack its module's timestamp or number, so it goes to all that it fits.
    fitting: dict[tuple[Path, int, str], list[DumpedModule]] = defaultdict(list)
    for module in modules:
        first = module.files[0]
        for number in {first.number, -1}:
            fitting[first.path.parent, number, first.name].append(module)
    for file in loose:
        if file.stage is Stage.OPTIONS and by_stem:  # then its module was left out on purpose
            continue
        owners = fitting[file.path.parent, file.number, file.name]
        for module in owners:
            module.files.append(file)
        if not owners:
            owners.append(module_of([file]))
            modules += owners
    return sorted(modules, key=lambda m: (m.files[0].time, m.files[0].number, m.label))


def _without_twins(modules: list[DumpedModule]) -> list[DumpedModule]:
    """Drop an unoptimized module if its optimized form seems to be here under another number.

    Any other that was never optimized stays, since it may have failed for want of memory.
    """
    orphans = {
        (module.files[0].path.parent, module.name)
        for module in modules
        if module.has(Stage.OPTIMIZED) and not module.has(Stage.UNOPTIMIZED)
    }
    return [
        module
        for module in modules
        if module.has(Stage.OPTIMIZED)
        or module.has(Stage.SNAPSHOT)
        or (module.files[0].path.parent, module.name) not in orphans
    ]


def _matching(folder: Path, modules: list[DumpedModule], glob: str) -> list[DumpedModule]:
    """Return the modules that match a glob by name, or else by path, or else by a file's name.

    Short names are tried first, or `*0012*` would match timestamps and the numbers of passes.
    """
    spellings: list[Callable[[DumpFile], Iterable[str]]] = [
        lambda file: (file.name, file.stem.removeprefix(f"{file.time}.")),
        lambda file: (file.stem, (file.path.parent.relative_to(folder) / file.stem).as_posix()),
    ]
    for spelled in spellings:
        found = [m for m in modules if any(fnmatchcase(s, glob) for s in spelled(m.files[0]))]
        if found:
            return found

    def matches(file: DumpFile) -> bool:
        texts = file.path.name, file.path.relative_to(folder).as_posix()
        return any(fnmatchcase(text, glob) for text in texts)

    narrowed = (replace(module, files=list(filter(matches, module.files))) for module in modules)
    return [module for module in narrowed if module.files]
