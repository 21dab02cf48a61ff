"""Modules, computations and instructions. They are immutable, and compare by identity.

Everything is listed after what it refers to: operands before their users, and computations before
their callers. So one loop visits a module in order, and no pass has to recurse.

Attributes are kept as the text that was read, which is how unknown ones survive. The methods of
`Instruction` give the known ones as values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import TypeAlias, TypeVar, cast

from xlarray.errors import Error, InvalidValueError, MissingKeyError
from xlarray.hlo import attributes as readers
from xlarray.hlo.shape_text import read_entry_layout
from xlarray.literal.literal import Literal
from xlarray.shape.arguments import brief
from xlarray.shape.program_shape import ProgramShape
from xlarray.shape.scanner import Scanner
from xlarray.shape.shape import Shape

Value = TypeVar("Value")
Path: TypeAlias = tuple[int, ...]
"""The way to a member of nested tuples."""

LISTED_CALLEES = frozenset({"branch_computations", "called_computations"})
SINGLE_CALLEES = frozenset(
    {"body", "calls", "condition", "scatter", "select", "to_apply"}
    | {"false_computation", "true_computation"}
)


def _parse(text: str, reader: Callable[[Scanner], object]) -> object:
    scanner = Scanner(text)
    value = reader(scanner)
    scanner.finish()
    return value


# A module has the same few lists of axes many times over.
_RECURRING: frozenset[object] = frozenset({readers.integer, readers.integers})
_parse_again = lru_cache(maxsize=4096)(_parse)


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """`%name = shape opcode(operands), attributes`."""

    name: str
    shape: Shape
    opcode: str
    operands: tuple[Instruction, ...] = ()
    attributes: Mapping[str, str] = field(default_factory=dict)
    """Each attribute's text, as it was written."""
    callees: Mapping[str, tuple[Computation, ...]] = field(default_factory=dict)
    """The computations that attributes such as `to_apply` name."""
    payload: str = ""
    """What a parameter or a constant has between its parentheses."""
    buffers: frozenset[Path] = frozenset()
    """The arrays of `shape` that are mutable buffers, written `b(f32[2])`."""

    def _read(
        self, key: str, reader: Callable[[Scanner], Value], default: Value | None = None
    ) -> Value:
        """An attribute, as `reader` parses it. Without a default, it has to be there."""
        if key not in self.attributes:
            if default is None:
                raise self._error(f"the attribute {key} is missing")
            return default
        try:
            read = _parse_again if reader in _RECURRING else _parse
            return cast(Value, read(self.attributes[key], reader))
        except Error as error:
            raise self._error(f"in {key}, {error}") from None

    def integer(self, key: str, default: int | None = None) -> int:
        """`index=1`."""
        return self._read(key, readers.integer, default)

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """`dimensions={1,0}`."""
        return self._read(key, readers.integers, default)

    def flag(self, key: str, default: bool = False) -> bool:
        """`is_stable=true`."""
        return self._read(key, readers.flag, default)

    def string(self, key: str, default: str | None = None) -> str:
        """`direction=LT`, or `custom_call_target="TopK"` without its quotes and escapes."""
        return self._read(key, readers.string, default)

    def callee(self, key: str) -> Computation:
        """`to_apply=%add`."""
        if len(self.callees.get(key, ())) != 1:
            raise self._error(f"the attribute {key} must name one computation")
        return self.callees[key][0]

    @property
    def called(self) -> tuple[Computation, ...]:
        """Every computation that an attribute names."""
        return tuple(callee for group in self.callees.values() for callee in group)

    @property
    def branches(self) -> tuple[Computation, ...]:
        """A conditional's computations. Branch i takes operand i + 1; true comes before false."""
        if "branch_computations" in self.callees:
            return self.callees["branch_computations"]
        return self.callee("true_computation"), self.callee("false_computation")

    @property
    def window(self) -> tuple[readers.WindowAxis, ...]:
        return self._read("window", readers.window, ())

    @property
    def aliases(self) -> tuple[readers.Alias, ...]:
        """The parts of the result that are stored over operands."""
        return self._read("output_to_operand_aliasing", readers.aliases, ())

    @property
    def control_predecessors(self) -> tuple[str, ...]:
        """The names of the instructions that must run first, though they are not operands."""
        return self._read("control-predecessors", readers.names, ())

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """`op_name`, `source_line` and so on."""
        return self._read("metadata", readers.fields, {})

    @property
    def parameter_number(self) -> int:
        if self.opcode != "parameter":
            raise self._error("only a parameter has a number")
        return int(self.payload)

    @property
    def is_elided(self) -> bool:
        """Whether this is a constant whose values the dump left out, as `{...}`."""
        return "..." in self.payload

    @property
    def literal(self) -> Literal:
        """A constant's values, in the instruction's layout. Each use parses a new literal."""
        if self.opcode != "constant":
            raise self._error("only a constant has a literal")
        if self.is_elided:
            raise self._error("its values were left out when the module was printed")
        if self.shape.is_array and self.shape.rank and not self.payload.startswith("{"):
            raise self._error(f"one number stands in for the values of {self.shape}; broadcast it")
        try:
            return Literal.parse(self.payload, self.shape)
        except InvalidValueError as error:
            raise self._error(f"in its values, {error}") from None

    def _calling(self, callees: Mapping[str, tuple[Computation, ...]]) -> Instruction:
        """This instruction with other computations in those attributes."""
        texts = {key: callee_text(key, group) for key, group in callees.items()}
        return replace(
            self, attributes={**self.attributes, **texts}, callees={**self.callees, **callees}
        )

    def _error(self, message: str) -> InvalidValueError:
        """A refusal that names this instruction."""
        return InvalidValueError(f"%{self.name} ({self.opcode}): {message}")

    def __str__(self) -> str:
        from xlarray.hlo.printer import instruction_text

        return instruction_text(self)

    def __repr__(self) -> str:
        return f"<Instruction %{self.name} = {self.shape} {self.opcode}>"


def callee_text(key: str, group: tuple[Computation, ...]) -> str:
    names = ", ".join(f"%{callee.name}" for callee in group)
    return f"{{{names}}}" if key in LISTED_CALLEES else names


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    """A function: its instructions, each after its operands, and the one that it returns."""

    name: str
    instructions: tuple[Instruction, ...]
    root: Instruction
    attributes: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> tuple[Instruction, ...]:
        """In the order of their numbers."""
        found = (op for op in self.instructions if op.opcode == "parameter")
        return tuple(sorted(found, key=lambda op: op.parameter_number))

    @cached_property
    def users(self) -> Mapping[Instruction, tuple[Instruction, ...]]:
        """For each instruction, those that have it as an operand, in order and once each."""
        users: dict[Instruction, dict[Instruction, None]] = {op: {} for op in self.instructions}
        for op in self.instructions:
            for operand in op.operands:
                users[operand][op] = None
        return {op: tuple(found) for op, found in users.items()}

    @property
    def program_shape(self) -> ProgramShape:
        names = [op.name for op in self.parameters]
        return ProgramShape([op.shape for op in self.parameters], self.root.shape, names)

    @cached_property
    def _by_name(self) -> Mapping[str, Instruction]:
        return {op.name: op for op in self.instructions}

    def instruction(self, name: str) -> Instruction:
        if found := self._by_name.get(str(name).removeprefix("%")):
            return found
        raise MissingKeyError(f"%{self.name} has no instruction named {brief(name)}")

    def __str__(self) -> str:
        from xlarray.hlo.printer import computation_text

        return computation_text(self)

    def __repr__(self) -> str:
        return f"<Computation %{self.name} of {len(self.instructions)} instructions>"


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """A program: its computations, each before its callers. `str()` is text that XLA reads."""

    name: str
    computations: tuple[Computation, ...]
    entry: Computation
    attributes: Mapping[str, str] = field(default_factory=dict)
    tables: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """The rows of FileNames, FunctionNames, FileLocations and StackFrames, as text."""
    is_assigned: bool = False
    """Whether its layouts come from `assign_layouts`. Text cannot say so."""

    @cached_property
    def entry_layout(self) -> ProgramShape:
        """What callers pass and get: the header's layouts, or else the entry computation's."""
        if text := self.attributes.get("entry_computation_layout"):
            return read_entry_layout(Scanner(text))
        return ProgramShape([op.shape for op in self.entry.parameters], self.entry.root.shape)

    @property
    def aliases(self) -> tuple[readers.Alias, ...]:
        """The parts of the result that are stored over donated parameters."""
        try:
            return readers.aliases(Scanner(self.attributes.get("input_output_alias", "{}")))
        except Error as error:
            raise InvalidValueError(f"in input_output_alias, {error}") from None

    def instructions(self) -> Iterator[Instruction]:
        """Those of every computation."""
        return (op for computation in self.computations for op in computation.instructions)

    def computation(self, name: str) -> Computation:
        for computation in self.computations:
            if computation.name == str(name).removeprefix("%"):
                return computation
        raise MissingKeyError(f"the module has no computation named {brief(name)}")

    def instruction(self, name: str) -> Instruction:
        """The one of that name in the entry computation, or else the first in any other."""
        for computation in self.entry, *self.computations:
            if found := computation._by_name.get(str(name).removeprefix("%")):
                return found
        raise MissingKeyError(f"the module has no instruction named {brief(name)}")

    def source_of(self, instruction: Instruction) -> str | None:
        """`model.py:12`, from the instruction's metadata or the stack frame that it names."""
        metadata = instruction.metadata
        file, line = metadata.get("source_file"), metadata.get("source_line")
        if not file:
            frame = self._row("StackFrames", metadata.get("stack_frame_id"))
            location = self._row("FileLocations", frame.get("file_location_id"))
            file = self._row("FileNames", location.get("file_name_id")).get("name")
            line = location.get("line")
        return f"{file}:{line}" if file and line else file or None

    def _row(self, table: str, number: str | None) -> Mapping[str, str]:
        is_number = number and number.isdecimal() and len(number) < 20
        text = self.tables.get(table, {}).get(int(number)) if number and is_number else None
        if text is None:
            return {}
        scanner = Scanner(text)
        return readers.fields(scanner) if scanner.sees("{") else {"name": readers.string(scanner)}

    def __str__(self) -> str:
        from xlarray.hlo.printer import module_text

        return module_text(self)

    def __repr__(self) -> str:
        size = sum(len(computation.instructions) for computation in self.computations)
        return f"<Module {self.name} of {size} instructions>"
