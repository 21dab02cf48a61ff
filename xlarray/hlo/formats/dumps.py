"""The folder that `--xla_dump_to` fills. A module has several files there, such as

module_0012.jit_step.before_optimizations.txt
module_0012.jit_step.cpu_after_optimizations.txt
module_0012.jit_step.cpu_after_optimizations.hlo.pb
module_0012.jit_step.cpu_after_optimizations-buffer-assignment.txt
"""

import re
from enum import Enum, auto
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.files import blaming, read_text
from xlarray.hlo.meshes import mesh_in
from xlarray.shape.arguments import brief, some
from xlarray.shape.layout import HOST_MEMORY
from xlarray.shape.sharding.mesh import NamedMesh

_MODULE_FILE = re.compile(
    r"(?!\.)(?P<label>(?:module_(?P<number>[0-9]{1,18})\.)?(?P<name>.*?))\.?"
    r"(?P<stage>(?:cpu_|(?:sm_|gfx)[0-9a-z.]+_gpu_)?after|before)_optimizations"
    r"\.(?P<format>txt|hlo\.pb)(?:\.gz)?"
)
_ALLOCATION = re.compile(r"^allocation \d+: (?:0x\w+, )?size (\d{1,19})(.*)", re.MULTILINE)
_TOTAL = re.compile(r"^Total bytes used: (\d{1,19})", re.MULTILINE)
_ON_THE_HOST = f", color {HOST_MEMORY},"


class Need(Enum):
    """Which of a module's files is best for a job, if it is there."""

    TEXT = auto()
    PROTO = auto()
    """It has every constant, and the shardings of the parameters and the result."""
    UNOPTIMIZED = auto()


class ModuleFile(NamedTuple):
    path: Path
    label: str
    """`module_0012.jit_step`."""
    number: int
    name: str
    is_optimized: bool
    is_proto: bool

    def matches(self, glob: str) -> bool:
        return any(fnmatchcase(text, glob) for text in (self.name, self.label, self.path.name))


def _module_file(path: Path) -> ModuleFile | None:
    if not (found := _MODULE_FILE.fullmatch(path.name)):
        return None
    number = int(found["number"] or -1)
    is_optimized, is_proto = found["stage"] != "before", found["format"] != "txt"
    return ModuleFile(path, found["label"], number, found["name"], is_optimized, is_proto)


def module_files(folder: Path) -> list[ModuleFile]:
    return [file for path in sorted(folder.iterdir()) if (file := _module_file(path))]


def choose(files: list[ModuleFile], glob: str | None, need: Need) -> ModuleFile:
    """The last module that matches and was optimized, or else the last that matches."""
    if not files:
        raise InvalidValueError(
            "this folder has no *after_optimizations.txt, nor any other module; "
            "XLA writes them under XLA_FLAGS=--xla_dump_to=FOLDER"
        )
    matching = [file for file in files if glob is None or file.matches(glob)]
    if not matching:
        labels = list(dict.fromkeys(file.label for file in reversed(files)))
        raise InvalidValueError(
            f"no module matches {brief(glob)}; there are {some(labels, shown=8)}"
        )
    last = max((file.is_optimized, file.number) for file in matching)
    rivals = [file for file in matching if (file.is_optimized, file.number) == last]
    if len(labels := list(dict.fromkeys(file.label for file in rivals))) > 1:
        raise InvalidValueError(
            f"the last module could be {some(labels, ' or ')}, which are of different runs; "
            f"choose one, as with --module {labels[0]}"
        )
    if need is Need.UNOPTIMIZED:
        rivals = [f for f in matching if f.label == labels[0] and not f.is_optimized] or rivals
    return min(rivals, key=lambda file: file.is_proto != (need is Need.PROTO))


def unoptimized_text(path: Path) -> Path | None:
    """The same module from before optimizations, if it lies beside this file."""
    file = _module_file(path)
    return _beside(path, f"{file.label}.before_optimizations.txt") if file else None


def mesh_of(path: Path) -> NamedMesh | None:
    """XLA drops the names of a program's mesh, but its unoptimized module has them."""
    if not (earlier := unoptimized_text(path)):
        return None
    with blaming(earlier):
        return mesh_in(read_text(earlier))


def assigned_bytes(path: Path) -> int | None:
    """What XLA allocates on a device for this module, if its buffer assignment lies beside it."""
    stem = path.name.removesuffix(".gz").removesuffix(".txt").removesuffix(".hlo.pb")
    if not (assignment := _beside(path, f"{stem}-buffer-assignment.txt")):
        return None
    with blaming(assignment):
        text = read_text(assignment)
        if total := _TOTAL.search(text):
            return int(total[1])
        if not (allocations := _ALLOCATION.findall(text)):
            raise InvalidValueError("this buffer assignment lists no allocations; is it cut short?")
    return sum(int(size) for size, rest in allocations if _ON_THE_HOST not in rest)


def _beside(path: Path, name: str) -> Path | None:
    return next(filter(Path.is_file, (path.with_name(name), path.with_name(f"{name}.gz"))), None)
