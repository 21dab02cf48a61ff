"""Modules, computations and instructions. They are immutable, and compare by identity.

Everything is listed after what it refers to: operands before their users, and computations before
their callers. So one loop visits a module in order, and no pass has to recurse.

Attributes from text are kept as they were written, which is how unknown ones survive, and are read
when they are asked for. Those from a proto are kept as values, and are written when asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar, cast

from xlarray.errors import Error, InvalidValueError, MissingKeyError
from xlarray.hlo import attributes as declared
from xlarray.hlo.attributes import readers
from xlarray.hlo.attributes.attribute import Attribute, Values
from xlarray.hlo.shape_text import read_entry_layout, shape_text
from xlarray.shape.arguments import brief
from xlarray.shape.program_shape import ProgramShape
from xlarray.shape.shape import Shape, joined
from xlarray.shape.text.scanner import Scanner

if TYPE_CHECKING:
    from xlarray.literal.literal import Literal  # This imports NumPy, which reports do not need.

Value = TypeVar("Value")
Path: TypeAlias = tuple[int, ...]
"""The indices that lead to a member of nested tuples."""

ASSIGNED_MARK = "// These layouts have been assigned."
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


# A module has the same few lists of axes and of devices, and the same metadata, many times over.
_RECURRING: frozenset[object] = frozenset(
    {readers.integer, readers.integers, readers.flag, readers.string, readers.fields}
    | {each.syntax.read for each in (declared.PAIRS, declared.REPLICA_GROUPS, declared.SHARDING)}
)
_parse_again = lru_cache(maxsize=4096)(_parse)


@dataclass(frozen=True, eq=False, repr=False)
class Instruction:
    """An instruction is one operation of a computation: `%name = shape opcode(operands),
    attributes`.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
    >>> print(module.entry.root)
    %y = f32[2]{0} negate(%x)
    """

    name: str
    """Its name, without the `%`."""
    shape: Shape
    """The shape of its result."""
    opcode: str
    """XLA's name of the operation, such as "get-tuple-element"."""
    operands: tuple[Instruction, ...] = ()
    """The instructions whose results it takes, in order."""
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
        """Parse an attribute with `reader`. A missing one is an error without a default."""
        if key not in self.attributes:
            if default is None:
                raise self._error(f"the attribute {key} is missing")
            return default
        if isinstance(self.attributes, Values):
            syntax, value = self.attributes.entries[key]
            if syntax.read is reader:
                return cast(Value, value)
        try:
            read = _parse_again if reader in _RECURRING else _parse
            return cast(Value, read(self.attributes[key], reader))
        except Error as error:
            raise self._error(f"in {key}, {error}") from None

    def _get(self, attribute: Attribute[Value], default: Value | None = None) -> Value:
        default = attribute.default if default is None else default
        return self._read(attribute.key, attribute.syntax.read, default)

    def integer(self, key: str, default: int | None = None) -> int:
        """Read the attribute `key` as an integer. Without a default, it must be there.

        >>> module = hlo.parse("ENTRY main { x = s32[4] iota(), iota_dimension=0 }")
        >>> module.entry.root.integer("iota_dimension")
        0
        """
        return self._read(key, readers.integer, default)

    def integers(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """Read the attribute `key` as integers. Without a default, it must be there.

        >>> module = hlo.parse('''ENTRY main { x = f32[2,3] parameter(0)
        ... y = f32[3,2] transpose(x), dimensions={1,0} }''')
        >>> module.entry.root.integers("dimensions")
        (1, 0)
        """
        return self._read(key, readers.integers, default)

    def flag(self, key: str, default: bool = False) -> bool:
        """Read the attribute `key` as true or false, or give `default` if it is not there.

        >>> module = hlo.parse('''ENTRY main { x = f32[2,2] parameter(0)
        ... y = f32[2,2] cholesky(x), lower=true }''')
        >>> module.entry.root.flag("lower")
        True
        """
        return self._read(key, readers.flag, default)

    def string(self, key: str, default: str | None = None) -> str:
        """Read the attribute `key` as text, unquoted. Without a default, it must be there.

        >>> module = hlo.parse('ENTRY main { x = f32[] custom-call(), custom_call_target="f" }')
        >>> module.entry.root.string("custom_call_target")
        'f'
        """
        return self._read(key, readers.string, default)

    def callee(self, key: str) -> Computation:
        """Return the one computation that the attribute `key` names.

        >>> module = hlo.parse('''one { x = f32[] constant(1) }
        ... ENTRY main { y = f32[] call(), to_apply=one }''')
        >>> module.entry.root.callee("to_apply").name
        'one'
        """
        if len(self.callees.get(key, ())) != 1:
            raise self._error(f"the attribute {key} must name one computation")
        return self.callees[key][0]

    @property
    def called(self) -> tuple[Computation, ...]:
        """Return every computation that an attribute names."""
        return sum(self.callees.values(), ())

    @property
    def branches(self) -> tuple[Computation, ...]:
        """Return a conditional's computations. Branch i takes operand i + 1; true comes before
        false.
        """
        if "branch_computations" in self.callees:
            return self.callees["branch_computations"]
        return self.callee("true_computation"), self.callee("false_computation")

    @property
    def window(self) -> tuple[readers.WindowAxis, ...]:
        """Return the `window` of a convolution or its like, with an entry for each of its axes."""
        return self._get(declared.WINDOW)

    @property
    def aliases(self) -> tuple[readers.Alias, ...]:
        """Return the parts of the result that are stored over operands."""
        return self._get(declared.OPERAND_ALIASES)

    @property
    def control_predecessors(self) -> tuple[str, ...]:
        """Return the names of the instructions that must run first, though they are not
        operands.
        """
        return self._read("control-predecessors", readers.names, ())

    @cached_property
    def metadata(self) -> Mapping[str, str]:
        """Return the fields of its `metadata` attribute, such as `op_name` and `source_line`."""
        return dict(self._get(declared.METADATA))

    @property
    def parameter_number(self) -> int:
        """Return a parameter's position among those of its computation."""
        if self.opcode != "parameter":
            raise self._error("only a parameter has a number")
        return int(self.payload)

    @property
    def is_elided(self) -> bool:
        """Tell whether this is a constant whose values the dump left out, as `{...}`."""
        return "..." in self.payload

    @property
    def literal(self) -> Literal:
        """Return a constant's values, in the instruction's layout. Each use parses a new
        literal.
        """
        from xlarray.literal.literal import Literal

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

    def _with(
        self,
        shape: Shape,
        operands: tuple[Instruction, ...],
        callees: Mapping[str, tuple[Computation, ...]],
    ) -> Instruction:
        """Copy it like `dataclasses.replace`, which is too slow for a whole large module."""
        new = object.__new__(type(self))
        vars(new).update(vars(self), shape=shape, operands=operands, callees=callees)
        return new

    def _error(self, message: str) -> InvalidValueError:
        """Make an error that names this instruction."""
        return InvalidValueError(f"%{self.name} ({self.opcode}): {message}")

    def __str__(self) -> str:
        inside = self.payload or joined(f"%{operand.name}" for operand in self.operands)
        shape = shape_text(self.shape, self.buffers)
        return f"%{self.name} = {shape} {self.opcode}({inside}){_attributes_text(self.attributes)}"

    def __repr__(self) -> str:
        return f"<Instruction %{self.name} = {self.shape} {self.opcode}>"


def _attributes_text(attributes: Mapping[str, str]) -> str:
    return "".join(f", {key}={value}" for key, value in attributes.items())


def _place(file: str, line: str | None) -> str:
    return f"{file}:{line}" if line else file


def _is_number(text: str | None) -> TypeGuard[str]:
    return text is not None and text.isdecimal() and len(text) < 20


@lru_cache(maxsize=4096)
def _table_row(text: str) -> Mapping[str, str]:
    scanner = Scanner(text)
    return readers.fields(scanner) if scanner.sees("{") else {"name": readers.string(scanner)}


def callee_text(key: str, group: tuple[Computation, ...]) -> str:
    names = ", ".join(f"%{callee.name}" for callee in group)
    return f"{{{names}}}" if key in LISTED_CALLEES else names


@dataclass(frozen=True, eq=False, repr=False)
class Computation:
    """A computation is a function: its instructions, each after its operands, and the one that it
    returns.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
    >>> module.entry
    <Computation %main of 2 instructions>
    """

    name: str
    """Its name, without the `%`."""
    instructions: tuple[Instruction, ...]
    """All of its instructions, each after its operands."""
    root: Instruction
    """The instruction whose result it returns."""
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The text of each attribute that follows its closing brace."""

    @cached_property
    def parameters(self) -> tuple[Instruction, ...]:
        """Return its parameter instructions, in the order of their numbers."""
        found = [op for op in self.instructions if op.opcode == "parameter"]
        return tuple(sorted(found, key=lambda op: int(op.payload)))

    @cached_property
    def users(self) -> Mapping[Instruction, tuple[Instruction, ...]]:
        """Map each instruction to those that have it as an operand, in order and once each."""
        users: dict[Instruction, dict[Instruction, None]] = {op: {} for op in self.instructions}
        for op in self.instructions:
            for operand in op.operands:
                users[operand][op] = None
        return {op: tuple(found) for op, found in users.items()}

    @property
    def program_shape(self) -> ProgramShape:
        """Return the names and shapes of its parameters, and the shape of its result."""
        names = [op.name for op in self.parameters]
        return ProgramShape([op.shape for op in self.parameters], self.root.shape, names)

    @cached_property
    def _callers(self) -> tuple[Instruction, ...]:
        """Return the instructions that call a computation."""
        return tuple([op for op in self.instructions if op.callees])

    @cached_property
    def _by_name(self) -> Mapping[str, Instruction]:
        return {op.name: op for op in self.instructions}

    def instruction(self, name: str) -> Instruction:
        """Find its instruction of this name, with or without the `%`, or raise a KeyError.

        >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
        >>> module.entry.instruction("y").opcode
        'negate'
        """
        if found := self._by_name.get(str(name).removeprefix("%")):
            return found
        raise MissingKeyError(f"%{self.name} has no instruction named {brief(name)}")

    def __str__(self) -> str:
        def bare_shape(op: Instruction) -> str:
            return shape_text(op.shape, op.buffers, layout=False)

        parameters = ", ".join(f"{op.name}: {bare_shape(op)}" for op in self.parameters)
        lines = [f"%{self.name} ({parameters}) -> {bare_shape(self.root)} {{"]
        lines += [f"  ROOT {op}" if op is self.root else f"  {op}" for op in self.instructions]
        return "\n".join([*lines, f"}}{_attributes_text(self.attributes)}"])

    def __repr__(self) -> str:
        return f"<Computation %{self.name} of {len(self.instructions)} instructions>"


@dataclass(frozen=True, eq=False, repr=False)
class Module:
    """A module is a program: its computations, each before its callers. `str()` is text that XLA
    reads.

    Make one with `parse` or `load`.

    >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
    >>> module.entry_layout.to_string(names=False)
    '(f32[2]{0})->f32[2]{0}'
    """

    name: str
    """The name after `HloModule`."""
    computations: tuple[Computation, ...]
    """All of its computations, each before its callers."""
    entry: Computation
    """The computation that runs when the module is called."""
    attributes: Mapping[str, str] = field(default_factory=dict)
    """The text of each attribute in its header, such as `entry_computation_layout`."""
    tables: Mapping[str, Mapping[int, str]] = field(default_factory=dict)
    """The rows of FileNames, FunctionNames, FileLocations and StackFrames, as text."""
    is_assigned: bool = False
    """Whether its layouts come from `assign_layouts`. In text, a comment says so."""

    @cached_property
    def entry_layout(self) -> ProgramShape:
        """Return what callers pass and get: the header's layouts, or else the entry
        computation's.
        """
        if text := self.attributes.get("entry_computation_layout"):
            return read_entry_layout(Scanner(text))
        return ProgramShape([op.shape for op in self.entry.parameters], self.entry.root.shape)

    @property
    def _is_scheduled(self) -> bool:
        """Tell whether the instructions are listed in the order in which they run."""
        return self.attributes.get("is_scheduled") == "true"

    @property
    def _donors(self) -> tuple[tuple[int, Path], ...]:
        """Return the donated parts of parameters that XLA has yet to find a result for."""
        return readers.donors(Scanner(self.attributes.get("buffer_donor", "{}")))

    @cached_property
    def aliases(self) -> tuple[readers.Alias, ...]:
        """Return the parts of the result that are stored over donated parameters."""
        try:
            return readers.aliases(Scanner(self.attributes.get("input_output_alias", "{}")))
        except Error as error:
            raise InvalidValueError(f"in input_output_alias, {error}") from None

    def instructions(self) -> Iterator[Instruction]:
        """Iterate over the instructions of every computation, in order.

        >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
        >>> [op.name for op in module.instructions()]
        ['x', 'y']
        """
        return chain.from_iterable(computation.instructions for computation in self.computations)

    def computation(self, name: str) -> Computation:
        """Find the computation of this name, with or without the `%`, or raise a KeyError.

        >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
        >>> module.computation("main") is module.entry
        True
        """
        for computation in self.computations:
            if computation.name == str(name).removeprefix("%"):
                return computation
        raise MissingKeyError(f"the module has no computation named {brief(name)}")

    def instruction(self, name: str) -> Instruction:
        """Find an instruction by name: in the entry computation, or else the first in any other.

        >>> module = hlo.parse("ENTRY main { x = f32[2] parameter(0)  y = f32[2] negate(x) }")
        >>> module.instruction("x")
        <Instruction %x = f32[2]{0} parameter>
        """
        for computation in self.entry, *self.computations:
            if found := computation._by_name.get(str(name).removeprefix("%")):
                return found
        raise MissingKeyError(f"the module has no instruction named {brief(name)}")

    def source_of(self, instruction: Instruction) -> str | None:
        """Return the file and line of an instruction, from its metadata or stack frame; or None.

        >>> module = hlo.parse('''ENTRY main { x = f32[] parameter(0),
        ... metadata={source_file="model.py" source_line=12} }''')
        >>> module.source_of(module.entry.root)
        'model.py:12'
        """
        metadata = instruction.metadata
        if file := metadata.get("source_file"):
            return _place(file, metadata.get("source_line"))
        frame = metadata.get("stack_frame_id")
        if frame not in self._sources:
            self._sources[frame] = next((line for line, _ in self._stack(frame)), None)
        return self._sources[frame]

    @cached_property
    def _sources(self) -> dict[str | None, str | None]:
        return {}

    def _stack(self, frame: str | None) -> Iterator[tuple[str, str]]:
        """Give the line and the function of a stack frame, and then those of its callers."""
        # XLA prints a parent's number one too high. The first frame shows whether this text does,
        # since its parent is always number 0.
        excess = int(self._row("StackFrames", "1").get("parent_frame_id") == "1")
        while row := self._row("StackFrames", frame):
            location = self._row("FileLocations", row.get("file_location_id"))
            if not (file := self._row("FileNames", location.get("file_name_id")).get("name")):
                return
            function = self._row("FunctionNames", location.get("function_name_id"))
            yield _place(file, location.get("line")), function.get("name", "")
            parent = row.get("parent_frame_id", "")
            frame = str(int(parent) - excess) if _is_number(parent) else None

    def _row(self, table: str, number: str | None) -> Mapping[str, str]:
        text = self.tables.get(table, {}).get(int(number)) if _is_number(number) else None
        return {} if text is None else _table_row(text)

    def __str__(self) -> str:
        parts = [f"HloModule {self.name}{_attributes_text(self.attributes)}"]
        if self.is_assigned:
            parts[0] += f"\n{ASSIGNED_MARK}"
        for title, rows in self.tables.items():
            parts.append("\n".join([title, *(f"{number} {row}" for number, row in rows.items())]))
        parts += [
            f"ENTRY {each}" if each is self.entry else str(each) for each in self.computations
        ]
        return "\n\n".join(parts) + "\n"

    def __repr__(self) -> str:
        size = sum(len(computation.instructions) for computation in self.computations)
        return f"<Module {self.name} of {size} instructions>"
