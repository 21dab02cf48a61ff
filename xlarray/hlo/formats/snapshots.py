"""Read a snapshot, which is a module with the arguments and the result of one of its runs."""

import os
from dataclasses import dataclass

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo.formats.proto_modules import read_module
from xlarray.hlo.formats.protos import check_not_text_snapshot, read_parts, read_proto
from xlarray.hlo.ir import Module
from xlarray.literal.literal import Literal
from xlarray.naming import naming
from xlarray.paths import as_path


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A snapshot records one run of a module. `evaluate(snapshot.module, *snapshot.arguments)`
    repeats it.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
    >>> snapshot = hlo.Snapshot(module, (xl.Literal.parse("f32[2] {1, 2}"),), None)
    >>> hlo.evaluate(snapshot.module, *snapshot.arguments)
    f32[2]{0} {-1, -2}
    """

    module: Module
    """The module that ran."""
    arguments: tuple[Literal, ...]
    """The arguments of the run. It is empty if the file has only the module."""
    result: Literal | None
    """What XLA computed, if the file has it."""

    def __repr__(self) -> str:
        shapes = ", ".join(str(each.shape.without_layout()) for each in self.arguments)
        result = "no result" if self.result is None else self.result.shape.without_layout()
        return f"<Snapshot of {self.module.name}: ({shapes}) -> {result}>"


def load_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    """Read a file that XLA wrote under `--xla_dump_hlo_snapshots`. Errors begin with its name.

    One from `--xla_dump_hlo_unoptimized_snapshots` has no result. One from
    `--xla_dump_hlo_as_proto`, or a bare HloModuleProto, has no arguments either.

    >>> import jax
    >>> lowered = jax.jit(lambda x: -x).lower(np.float32(1)).compiler_ir("hlo")
    >>> _ = Path("module.pb").write_bytes(lowered.as_serialized_hlo_module_proto())
    >>> hlo.load_snapshot("module.pb").module.entry.root.opcode
    'negate'
    """
    with naming(file := as_path(path)):
        check_not_text_snapshot(file)
        return read_snapshot(read_proto(file))


def read_snapshot(data: bytes) -> Snapshot:
    parts = read_parts(data)
    module = read_module(parts.module)
    given = tuple(_literal(each, f"argument {at}") for at, each in enumerate(parts.arguments))
    result = _literal(parts.result, "the result") if parts.result else None
    # If an argument was donated, XLA records the result as an empty tuple.
    return Snapshot(module, given, result if result is not None and result.leaves() else None)


def _literal(data: bytes, what: str) -> Literal:
    try:
        return Literal.from_proto(data)
    except Error as error:
        raise InvalidValueError(f"in {what}, {error}") from None
