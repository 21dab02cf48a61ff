"""Reads a pickle as data, without running any of its code.

A pickle is a program for a stack machine, which imports names and calls them. This machine runs the
same program, but only writes down what it was asked to do: a name becomes a `Global`, and a call an
`Object`. Readers then look in that tree for what they know.

Nothing in it is hashed, compared or printed either, since a pickle can make any of those take for
ever. So a dictionary is a list of pairs. The tree may have cycles, and may share its branches.
"""

from __future__ import annotations

import io
import pickletools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from xlarray.checkpoint.storage.files import File, check_size
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_RANK, MAX_SIZE

MAX_PICKLE_BYTES = 256 << 20
_MAX_COMPRESSED_PICKLE_BYTES = 2 << 20  # torch compresses only TorchScript, whose pickle is small
_FIRST_READ_BYTES = 64 << 10


class Global:
    """A global is the name of a class or a function, which is never imported."""

    __slots__ = ("module", "name")

    def __init__(self, module: str, name: str) -> None:
        self.module, self.name = module, name


class Persistent:
    """A persistent id is a reference to something outside the pickle."""

    __slots__ = ("key",)

    def __init__(self, key: Any) -> None:
        self.key = key


class Object:
    """An object is the result of calling `maker`, with whatever was then put into it. A dict has no
    maker.
    """

    __slots__ = ("_named", "arguments", "entries", "items", "maker", "state")

    def __init__(self, maker: Any = None, arguments: tuple[Any, ...] = ()) -> None:
        self.maker, self.arguments = maker, arguments
        self.state: Any = None
        self.items: list[Any] | tuple[()] = ()  # most objects have none, and need no list
        self.entries: list[Any] | tuple[()] = ()  # keys and values in turn
        self._named: dict[str, Any] | None = None

    @property
    def kind(self) -> str:
        """Return the maker's name without its module, since libraries move their classes."""
        return self.maker.name if isinstance(self.maker, Global) else ""

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.entries[::2], self.entries[1::2], strict=True)

    def named(self) -> dict[str, Any]:
        """Return the entries whose keys are text. They are cached, as objects may share them."""
        if self._named is None:
            self._named = {key: value for key, value in self.pairs() if isinstance(key, str)}
        return self._named


def fields(value: Any) -> Mapping[str, Any]:
    """Return the attributes of an object, or the entries of a dict."""
    if isinstance(value, Object) and value.maker is not None and not value.entries:
        value = value.state
    if isinstance(value, tuple):  # an object with slots has a pair of dicts as its state
        return ChainMap(*(one.named() for one in value[:2] if isinstance(one, Object)))
    return value.named() if isinstance(value, Object) else {}


def reachable(root: Any, seen: set[int]) -> Iterator[Any]:
    """Yield each container or reference under `root` whose `id` is not in `seen`, and add it."""
    pending = [root]
    while pending:
        value = pending.pop()
        if isinstance(value, Object | Persistent | tuple | list) and id(value) not in seen:
            seen.add(id(value))
            yield value
            if isinstance(value, Object):
                pending += [value.maker, value.arguments, value.state, value.items, value.entries]
            elif not isinstance(value, Persistent):
                pending += value


def sizes(value: Any) -> tuple[int, ...]:
    """Read a number for each axis, from a tuple, a list or a torch.Size."""
    if isinstance(value, Object) and value.kind == "Size" and len(value.arguments) == 1:
        (value,) = value.arguments
    if not isinstance(value, tuple | list) or len(value) > MAX_RANK:
        raise damaged(f"expected at most {MAX_RANK} sizes")
    return tuple(map(size, value))


def size(value: Any) -> int:
    if type(value) is not int or not 0 <= value <= MAX_SIZE:
        raise damaged("a size, a stride or an offset is not an integer from 0 to 2**63 - 1")
    return value


def damaged(fault: str) -> InvalidValueError:
    return InvalidValueError(f"the pickle is damaged: {fault}")


def load(file: File) -> Any:
    """Read a file that holds one pickle."""
    limit = _MAX_COMPRESSED_PICKLE_BYTES if file.is_compressed else MAX_PICKLE_BYTES
    check_size(file.size, limit, "the pickle")
    return _run(io.BytesIO(file.read_bytes(0, file.size)))


def load_at(file: File, start: int) -> tuple[Any, int]:
    """Read the pickle at `start`, and return it with the position of its end.

    Only running it tells its length. So we try on a little of the file, and then on more.
    """
    data = file.read_bytes(start, start + _FIRST_READ_BYTES)
    while True:
        stream = io.BytesIO(data)
        try:
            return _run(stream), start + stream.tell()
        except InvalidValueError:
            if stream.tell() < len(data) or start + len(data) >= file.size:
                raise
        if len(data) == MAX_PICKLE_BYTES:
            raise InvalidValueError(f"the pickle is longer than the limit, {len(data):,} bytes")
        data += file.read_bytes(start + len(data), start + min(4 * len(data), MAX_PICKLE_BYTES))


def _run(stream: io.BytesIO) -> Any:
    machine = _Machine()
    try:
        while (code := stream.read(1)) != _STOP:
            read_argument, act = _OPCODES[code]
            act(machine, read_argument(stream) if read_argument else None)
        return machine.stack.pop()
    # The warning, about an escape in old text, is raised only if the user asks for that.
    except (ValueError, LookupError, DeprecationWarning):
        raise damaged(f"it is cut short or makes no sense at byte {stream.tell():,}") from None


class _Machine:
    """The machine runs a pickle's opcodes. A step that makes no sense raises ValueError or
    LookupError.
    """

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self._below: list[list[Any]] = []  # the stacks under each mark
        self._memo: dict[int, Any] = {}

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def take(self, count: int) -> list[Any]:
        if len(values := self.stack[-count:]) < count:
            raise IndexError
        del self.stack[-count:]
        return values

    def mark(self, _: None) -> None:
        self._below.append(self.stack)
        self.stack = []

    def marked(self) -> list[Any]:
        """Pop everything since the last mark."""
        values, self.stack = self.stack, self._below.pop()
        return values

    def remember(self, index: int | None) -> None:
        if index is not None and not 0 <= index <= MAX_PICKLE_BYTES:
            raise ValueError
        self._memo[len(self._memo) if index is None else index] = self.stack[-1]

    def recall(self, index: int) -> None:
        self.stack.append(self._memo[index])

    def name(self, module: Any, name: Any) -> None:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise ValueError
        self.stack.append(Global(module, name))

    def call(self, maker: Any, arguments: Any, keywords: Any = None) -> None:
        if not isinstance(arguments, tuple):
            raise ValueError
        self.stack.append(Object(maker, arguments if keywords is None else (arguments, keywords)))

    def instance(self, values: list[Any]) -> None:
        self.call(values[0], tuple(values[1:]))

    def append(self, values: list[Any]) -> None:
        target = self.stack[-1]
        if not isinstance(target, list):
            owner = self._object()
            target = owner.items = owner.items or []
        target += values

    def assign(self, values: list[Any]) -> None:
        if len(values) % 2:
            raise ValueError
        entries = self._object().entries = self._object().entries or []
        entries += values

    def dictionary(self, values: list[Any]) -> None:
        self.stack.append(Object())
        self.assign(values)

    def build(self, _: None) -> None:
        state = self.stack.pop()
        self._object().state = state

    def _object(self) -> Object:
        if not isinstance(target := self.stack[-1], Object):
            raise ValueError
        return target


_VALUES = """INT BININT BININT1 BININT2 LONG LONG1 LONG4 FLOAT BINFLOAT STRING BINSTRING
    SHORT_BINSTRING BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8 UNICODE SHORT_BINUNICODE
    BINUNICODE BINUNICODE8 NONE"""

# Each takes the machine and the opcode's argument. Those that are missing refer to buffers or to
# a registry in the process that wrote the pickle.
_ACTIONS: dict[str, Callable[[_Machine, Any], object]] = {
    **dict.fromkeys(_VALUES.split(), _Machine.push),
    **dict.fromkeys(["PUT", "BINPUT", "LONG_BINPUT", "MEMOIZE"], _Machine.remember),
    **dict.fromkeys(["GET", "BINGET", "LONG_BINGET"], _Machine.recall),
    **dict.fromkeys(["PROTO", "FRAME"], lambda m, _: None),
    **dict.fromkeys(["EMPTY_LIST", "EMPTY_SET"], lambda m, _: m.push([])),
    **dict.fromkeys(["LIST", "FROZENSET"], lambda m, _: m.push(m.marked())),
    **dict.fromkeys(["APPENDS", "ADDITEMS"], lambda m, _: m.append(m.marked())),
    **dict.fromkeys(["REDUCE", "NEWOBJ"], lambda m, _: m.call(*m.take(2))),
    "NEWTRUE": lambda m, _: m.push(True),
    "NEWFALSE": lambda m, _: m.push(False),
    "MARK": _Machine.mark,
    "POP": lambda m, _: m.stack.pop() if m.stack else m.marked(),
    "POP_MARK": lambda m, _: m.marked(),
    "DUP": lambda m, _: m.push(m.stack[-1]),
    "EMPTY_TUPLE": lambda m, _: m.push(()),
    "TUPLE1": lambda m, _: m.push(tuple(m.take(1))),
    "TUPLE2": lambda m, _: m.push(tuple(m.take(2))),
    "TUPLE3": lambda m, _: m.push(tuple(m.take(3))),
    "TUPLE": lambda m, _: m.push(tuple(m.marked())),
    "APPEND": lambda m, _: m.append(m.take(1)),
    "EMPTY_DICT": lambda m, _: m.push(Object()),
    "DICT": lambda m, _: m.dictionary(m.marked()),
    "SETITEM": lambda m, _: m.assign(m.take(2)),
    "SETITEMS": lambda m, _: m.assign(m.marked()),
    "GLOBAL": lambda m, text: m.name(*text.partition(" ")[::2]),
    "STACK_GLOBAL": lambda m, _: m.name(*m.take(2)),
    "NEWOBJ_EX": lambda m, _: m.call(*m.take(3)),
    "BUILD": _Machine.build,
    "INST": lambda m, text: m.call(Global(*text.partition(" ")[::2]), tuple(m.marked())),
    "OBJ": lambda m, _: m.instance(m.marked()),
    "BINPERSID": lambda m, _: m.push(Persistent(m.stack.pop())),
}
_OPCODES = {
    opcode.code.encode("latin-1"): (opcode.arg and opcode.arg.reader, _ACTIONS[opcode.name])
    for opcode in pickletools.opcodes
    if opcode.name in _ACTIONS
}
_STOP = b"."
