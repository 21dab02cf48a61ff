"""`parse` reads a module from text or from JAX, and `load` reads one from a path."""

import os
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.hlo.formats.dumps import Dump
from xlarray.hlo.formats.files import check_not_bytecode
from xlarray.hlo.formats.parser import parse_text
from xlarray.hlo.formats.profiles import is_profile
from xlarray.hlo.formats.reading import load_file, load_proto
from xlarray.hlo.ir import Module
from xlarray.naming import naming
from xlarray.paths import as_path
from xlarray.shape.arguments import brief

_DEVICE_COUNT = re.compile(r", (replica_count|num_partitions)=([0-9]+)")


def parse(text: Any) -> Module:
    """Read a module from HLO text, or from a `Lowered` or a `Compiled` of JAX.

    Args:
        text: HLO as XLA prints it or as people write it, where an array without braces is
            row-major. Or `jax.jit(f).lower(...)`, which is the program before XLA has optimized
            it, or that object's `.compile()`, which is the program as it runs.

    >>> hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }").entry.root
    <Instruction %y = f32[2]{0} negate>
    """
    if isinstance(text, str):
        return parse_text(text)
    if isinstance(text, bytes):
        check_not_bytecode(text)
    if hasattr(text, "compiler_ir"):
        return _from_jax(text.compiler_ir("hlo"))
    if not hasattr(text, "runtime_executable"):
        raise InvalidTypeError(
            f"expected HLO text, or JAX's Lowered or Compiled; got {brief(text)}. "
            f"To read a file, use load"
        )
    # The proto has every constant and the result's shardings, but only text counts the devices.
    module = _from_jax(text.runtime_executable().hlo_modules()[0])
    counts = _DEVICE_COUNT.findall(text.as_text().partition("\n")[0])
    return replace(module, attributes={**module.attributes, **dict(counts)})


def _from_jax(computation: Any) -> Module:
    return load_proto(computation.as_serialized_hlo_module_proto())


def load(path: str | os.PathLike[str], *, module: str | None = None) -> Module:
    """Read a module from a file, or from a folder that `--xla_dump_to` or `jax.profiler` filled.

    Args:
        path: HLO text; a proto, whose name ends in `.pb`; either of them with `.gz`; or a folder.
        module: which of a folder's modules to take, as a glob such as `"jit_step"` or `"*0012*"`.
            Of several, the one that needs most memory is taken.

    Errors begin with the file's name.

    >>> _ = Path("add.txt").write_text("HloModule add ENTRY main { x = f32[2] parameter(0) }")
    >>> hlo.load("add.txt").name
    'add'
    """
    found = locate(path, module)
    return found.largest().load() if isinstance(found, Dump) else load_file(found)


def locate(path: str | os.PathLike[str], glob: str | None) -> Dump | Path:
    """Return a `Dump` if the path holds several modules, and otherwise the path itself."""
    found = as_path(path)
    if not (glob is None or isinstance(glob, str)):
        raise InvalidTypeError(f"module must be a glob such as '*step*'; got {brief(glob)}")
    with naming(found):
        has_several = holds_modules(found)
        if glob is not None and not has_several and found.exists():
            raise InvalidValueError(
                f"{brief(glob)} chooses among a folder's modules; this is a file"
            )
    return Dump(found, glob) if has_several else found


def holds_modules(path: Path) -> bool:
    return path.is_dir() or is_profile(path)
