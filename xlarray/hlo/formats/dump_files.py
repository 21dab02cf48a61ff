"""Parse the names of the files that `--xla_dump_to` writes, and find those that belong together.

    module_0012.jit_step.before_optimizations.txt
    module_0012.jit_step.0003.simplification.after_cse.before_dce.txt
    module_0012.jit_step.cpu_after_optimizations.hlo.pb
    module_0012.jit_step.cpu_after_optimizations-buffer-assignment.txt
    module_0012.jit_step.snapshot.1160114222.pb

Flags put a timestamp before a name, and the file into subfolders. Every process numbers its modules
from 0, so a module is known by its folder, timestamp, number and name together.
"""

import glob
import os
import re
from collections.abc import Iterator
from enum import Enum, auto
from pathlib import Path
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.files import read_text
from xlarray.hlo.formats.profiles import is_profile
from xlarray.hlo.meshes import mesh_in
from xlarray.naming import naming
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.sharding.mesh import NamedMesh

MOST_FILES = 1_000_000


class Stage(Enum):
    """A stage says what a file holds. A module is read from the first of these that it has."""

    OPTIMIZED = auto()
    SNAPSHOT = auto()
    UNOPTIMIZED = auto()
    BETWEEN_PASSES = auto()
    OPTIONS = auto()
    """The file holds no module, but shows that one was compiled."""


_MODULE = r"\.(?:txt|hlo\.pb)"
_STEP = r"(?P<step>-?[0-9]{1,19})"
_ENDINGS = {
    rf"\.{_STEP}\.[^.]+\.after_[^.]*\.before_[^.]*{_MODULE}": Stage.BETWEEN_PASSES,
    rf"\.?(?P<backend>(?<=\.)(?:sm_[0-9]+\.)?[^.]*_)?after_optimizations{_MODULE}": (
        Stage.OPTIMIZED
    ),
    rf"\.?before_optimizations{_MODULE}": Stage.UNOPTIMIZED,
    rf"\.snapshot\.{_STEP}\.pb": Stage.SNAPSHOT,
    rf"\.execution_{_STEP}\.hlo_(?:unoptimized_)?snapshot\.(?:pb|txt)": Stage.SNAPSHOT,
    r"\.debug_options": Stage.OPTIONS,
}
_STAGES = {re.compile(rf"{ending}(?:\.gz)?$"): stage for ending, stage in _ENDINGS.items()}
_MAY_BE_STAGE = re.compile(r"(?:\.txt|\.pb|\.debug_options)(?:\.gz)?$")
# A TPU's compiler adds the number of its build to the name.
_STEM = re.compile(
    r"(?:(?P<time>[0-9]{1,19})\.(?=module_))?(?:module_(?:(?P<number>[0-9]{1,18})(?:\.|$))?)?"
    r"(?P<name>.*?)(?:\.cl_[0-9]+)?",
    re.DOTALL,
)
_OF_A_MODULE = re.compile(r"^(?:[0-9]+\.)?module_[0-9]+\.|-buffer-assignment\.txt")
_ALLOCATION = re.compile(r"^allocation \d+: (?:0x\w+, )?size (\d{1,19})(.*)", re.MULTILINE)
_TOTAL = re.compile(r"^Total bytes used: (\d{1,19})", re.MULTILINE)
_ON_THE_HOST = f", color {HOST_MEMORY},"


class DumpFile(NamedTuple):
    path: Path
    stem: str
    """The start that all files of its module have, such as `module_0012.jit_step`."""
    time: int
    number: int
    name: str
    stage: Stage
    backend: str
    step: int
    """The number of a pass, or of an execution."""


def dump_file(path: Path) -> DumpFile | None:
    """Parse a file's name, or return None if it belongs to no stage of a module."""
    if path.name.startswith(".") or not _MAY_BE_STAGE.search(path.name):
        return None
    for pattern, stage in _STAGES.items():
        if ending := pattern.search(path.name):
            stem, parts = path.name[: ending.start()], ending.groupdict()
            start = _STEM.fullmatch(stem)
            assert start is not None
            time, number = int(start["time"] or 0), int(start["number"] or -1)
            backend, step = parts.get("backend") or "", int(parts.get("step") or 0)
            return DumpFile(path, stem, time, number, start["name"], stage, backend, step)
    return None


def files_under(folder: Path) -> Iterator[Path]:
    """List a folder and its subfolders, each once even if links lead to it, without hidden ones."""
    pending, seen, count = [folder], set(), 0
    while pending:
        current = pending.pop()
        if (real := os.path.realpath(current)) in seen:
            continue
        seen.add(real)
        with naming(current), os.scandir(current) as listing:
            entries = sorted(listing, key=lambda entry: entry.name)
        if (count := count + len(entries)) > MOST_FILES:
            raise InvalidValueError(
                f"a dump may have at most {MOST_FILES:,} files; name a subfolder or a module's file"
            )
        for entry in entries:
            if not entry.is_dir():
                yield current / entry.name
            elif not entry.name.startswith("."):
                pending.append(current / entry.name)


def belongs_to_dump(path: Path) -> bool:
    """Tell whether XLA wrote a file, going by its name."""
    return bool(dump_file(path) or is_profile(path) or _OF_A_MODULE.search(path.name))


def side_files(path: Path) -> list[Path]:
    """List the files beside a module's that a command may read with it."""
    return list(filter(None, (unoptimized_text(path), _buffer_assignment(path))))


def unoptimized_text(path: Path) -> Path | None:
    """Find the same module from before optimizations, if it lies beside this file."""
    file = dump_file(path)
    return _beside(path, f"{file.stem}.before_optimizations.txt") if file else None


def optimized_text(path: Path) -> Path | None:
    """Find the same module from after optimizations, if it lies beside this file."""
    if not (file := dump_file(path)):
        return None
    pattern = f"{glob.escape(file.stem)}.*after_optimizations.txt*"
    return min(path.parent.glob(pattern), default=None)


def mesh_of(path: Path) -> NamedMesh | None:
    """Read the program's mesh from the unoptimized module, since XLA later drops its names."""
    if not (earlier := unoptimized_text(path)):
        return None
    with naming(earlier):
        return mesh_in(read_text(earlier))


def assigned_bytes(path: Path) -> int | None:
    """Read what XLA allocates on a device for a module, if its buffer assignment lies beside it."""
    if not (assignment := _buffer_assignment(path)):
        return None
    with naming(assignment):
        text = read_text(assignment)
        if total := _TOTAL.search(text):
            return int(total[1])
        allocations = _ALLOCATION.findall(text)
        if not (allocations or text.startswith("BufferAssignment:\n")):
            raise InvalidValueError("this buffer assignment lists no allocations; is it cut short?")
    return sum(int(size) for size, rest in allocations if _ON_THE_HOST not in rest)


def _buffer_assignment(path: Path) -> Path | None:
    stem = path.name.removesuffix(".gz").removesuffix(".txt").removesuffix(".hlo.pb")
    return _beside(path, f"{stem}-buffer-assignment.txt")


def _beside(path: Path, name: str) -> Path | None:
    """Find a sibling file or its .gz. A broken link counts as found, so that reading it fails."""
    return next(filter(os.path.lexists, (path.parent / name, path.parent / f"{name}.gz")), None)
