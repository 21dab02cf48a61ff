"""The protos of an XLA dump: a module, with the arguments and the result of one of its runs."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo.formats.files import as_path, blaming, read_bytes
from xlarray.hlo.formats.proto_modules import read_module
from xlarray.hlo.ir import Module
from xlarray.literal.literal import Literal


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One run of a module. `evaluate(snapshot.module, *snapshot.arguments)` repeats it.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
    >>> snapshot = hlo.Snapshot(module, (xl.Literal.parse("f32[2] {1, 2}"),), None)
    >>> hlo.evaluate(snapshot.module, *snapshot.arguments)
    f32[2]{0} {-1, -2}
    """

    module: Module
    """The module that ran."""
    arguments: tuple[Literal, ...]
    """What it was given; empty if the file has only the module."""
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
    with blaming(file := as_path(path)):
        check_not_text_snapshot(file)
        return read_snapshot(read_proto(file))


def check_not_text_snapshot(path: Path) -> None:
    if path.name.removesuffix(".gz").endswith(".hlo_unoptimized_snapshot.txt"):
        raise InvalidValueError(
            "a snapshot in text cannot be read; dump it again without --xla_dump_hlo_as_text"
        )


def read_proto(path: Path) -> bytes:
    from xlarray.shape.proto import messages

    messages.check_size(path.stat().st_size)
    return read_bytes(path, messages.MAX_PROTO_BYTES)


class Parts(NamedTuple):
    """A proto's module as a message, and its literals as bytes."""

    module: Any
    arguments: Sequence[bytes]
    result: bytes


def _unoptimized(message: Any) -> tuple[Any, Sequence[bytes], bytes]:
    if len(message.partitions) > 1 and message.hlo_module.computations:
        raise InvalidValueError(f"this is a run on {len(message.partitions)} devices, not on one")
    arguments = [each for partition in message.partitions for each in partition.arguments]
    return message.hlo_module, arguments, b""


# A file does not say which message it holds, but only the right one finds computations in it.
_MESSAGES: dict[str, Callable[[Any], tuple[Any, Sequence[bytes], bytes]]] = {
    "HloSnapshot": lambda message: (message.hlo.hlo_module, message.arguments, message.result),
    "HloUnoptimizedSnapshot": _unoptimized,  # which an HloProto also reads as
    "HloModuleProto": lambda message: (message, (), b""),
}


def read_parts(data: bytes) -> Parts:
    from xlarray.shape.proto import messages

    for name, parts in _MESSAGES.items():
        try:
            message = messages.parse(name, data)
        except InvalidValueError:
            continue
        if (found := Parts(*parts(message))).module.computations:
            return found
    raise InvalidValueError(
        "this is not a whole HloSnapshot or HloProto; beside --xla_dump_to=FOLDER, XLA writes "
        "those under --xla_dump_hlo_snapshots and --xla_dump_hlo_as_proto"
    )


def read_snapshot(data: bytes) -> Snapshot:
    parts = read_parts(data)
    module = read_module(parts.module)
    given = tuple(_literal(each, f"argument {at}") for at, each in enumerate(parts.arguments))
    result = _literal(parts.result, "the result") if parts.result else None
    # Of a run that was donated an argument, XLA records the result as an empty tuple.
    return Snapshot(module, given, result if result is not None and result.leaves() else None)


def _literal(data: bytes, what: str) -> Literal:
    try:
        return Literal.from_proto(data)
    except Error as error:
        raise InvalidValueError(f"in {what}, {error}") from None
