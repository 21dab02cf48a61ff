"""ProgramShape: the shapes that a computation takes and gives, and their text."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.shape import (
    BRACE,
    Shape,
    ShapeLike,
    as_shape,
    joined,
    read_shape,
    shape_fields,
    shape_from_message,
)
from xlarray.shape.text.scanner import Scanner

_NO_NAME = "(unknown)"
_LABEL = re.compile(r"(?:\(unknown\)|%?[\w.\-]++)(?=\s*+:)")


@dataclass(frozen=True, slots=True, init=False, repr=False)
class ProgramShape:
    """A program shape has the shapes that a computation takes and returns.

    Args:
        parameters: a Shape, or its text, for each.
        result: a Shape or its text.
        parameter_names: one for each parameter, if they have names.

    >>> print(xl.ProgramShape(["f32[2]"], "s8[]", ["x"]))
    (x: f32[2]{0}) -> s8[]
    """

    parameters: tuple[Shape, ...]
    """The parameters' shapes, in order."""
    result: Shape
    """The result's shape."""
    parameter_names: tuple[str, ...]
    """One for each parameter; empty for one that has no name."""

    def __init__(
        self,
        parameters: Iterable[ShapeLike],
        result: ShapeLike,
        parameter_names: Iterable[str] | None = None,
    ) -> None:
        if isinstance(parameters, str) or not isinstance(parameters, Iterable):
            raise InvalidTypeError(f"parameters are a sequence of shapes; got {brief(parameters)}")
        shapes = tuple(map(as_shape, parameters))
        names = ("",) * len(shapes) if parameter_names is None else _checked_names(parameter_names)
        if len(names) != len(shapes):
            raise InvalidValueError(f"{len(shapes)} parameters cannot have {len(names)} names")
        object.__setattr__(self, "parameters", shapes)
        object.__setattr__(self, "result", as_shape(result))
        object.__setattr__(self, "parameter_names", names)

    @classmethod
    def parse(cls, text: str) -> ProgramShape:
        """Read XLA's text, with or without names. An array without braces is row-major.

        >>> xl.ProgramShape.parse("(x: f32[2], y: s32[]) -> s8[]").parameter_names
        ('x', 'y')
        """
        scanner = Scanner(text)
        program = read_program_shape(scanner)
        scanner.finish()
        return program

    @classmethod
    def from_proto(cls, data: bytes) -> ProgramShape:
        """Read a serialized ProgramShapeProto.

        >>> print(xl.ProgramShape.from_proto(xl.ProgramShape(["f32[]"], "s8[]").to_proto()))
        (f32[])->s8[]
        """
        from xlarray.shape.proto import messages

        return program_shape_from_message(messages.parse("ProgramShapeProto", data))

    def to_proto(self) -> bytes:
        """Serialize to a ProgramShapeProto, as XLA writes it.

        >>> program = xl.ProgramShape(["f32[]"], "s8[]")
        >>> xl.ProgramShape.from_proto(program.to_proto()) == program
        True
        """
        from xlarray.shape.proto import messages

        return messages.serialize("ProgramShapeProto", _fields(self))

    def to_string(self, *, names: bool = True, layout: bool = True) -> str:
        """Write XLA's text.

        Args:
            names: True writes a computation's heading, and False an `entry_computation_layout`.
            layout: whether shapes show their layouts.

        >>> xl.ProgramShape(["f32[2]"], "s8[]", ["x"]).to_string(layout=False)
        '(x: f32[2]) -> s8[]'
        """
        *parameters, result = (
            shape if layout else shape.without_layout() for shape in (*self.parameters, self.result)
        )
        if not names:
            return f"({joined(parameters)})->{result}"
        named = zip(self.parameter_names, parameters, strict=True)
        return f"({', '.join(f'{name or _NO_NAME}: {shape}' for name, shape in named)}) -> {result}"

    def __str__(self) -> str:
        return self.to_string(names=any(self.parameter_names))

    def __repr__(self) -> str:
        names = f", {list(self.parameter_names)}" if any(self.parameter_names) else ""
        return f"ProgramShape({list(self.parameters)}, {self.result!r}{names})"


def _checked_names(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise InvalidTypeError(f"parameter_names is a sequence of strings; got {brief(names)}")
    checked = tuple(names)
    for name in checked:
        if not isinstance(name, str):
            raise InvalidTypeError(f"a parameter's name is a string; got {brief(name)}")
        if not name.isprintable():
            raise InvalidValueError(f"a parameter's name must be printable; got {brief(name)}")
    return checked


def read_program_shape(scanner: Scanner, layout_start: re.Pattern[str] = BRACE) -> ProgramShape:
    """Read a program shape. `layout_start` tells the result's layout from other braces."""

    def parameter() -> tuple[str, Shape]:
        name = ""
        if _LABEL.match(scanner.text, scanner.position):
            name = scanner.match(_LABEL, "a name").removeprefix("%").removeprefix(_NO_NAME)
            scanner.expect(":")
        return name, read_shape(scanner)

    scanner.expect("(")
    parameters = scanner.sequence(parameter, ")")
    scanner.expect(")")
    scanner.expect("->")
    result = read_shape(scanner, layout_start=layout_start)
    return ProgramShape([shape for _, shape in parameters], result, [n for n, _ in parameters])


def _fields(program: ProgramShape) -> dict[str, Any]:
    return {
        "parameters": list(map(shape_fields, program.parameters)),
        "result": shape_fields(program.result),
        "parameter_names": program.parameter_names,
    }


def program_shape_from_message(message: Any) -> ProgramShape:
    if not message.HasField("result"):
        raise InvalidValueError("a program shape needs a result, and this message has none")
    parameters = map(shape_from_message, message.parameters)
    return ProgramShape(
        parameters, shape_from_message(message.result), message.parameter_names or None
    )
