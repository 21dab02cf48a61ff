"""Find the module in a serialized message. protobuf is imported only when one is read."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.files import read_bytes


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
    """The parts are a proto's module as a message, and its literals as bytes."""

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
    "HloUnoptimizedSnapshot": _unoptimized,  # An HloProto parses as this too.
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
