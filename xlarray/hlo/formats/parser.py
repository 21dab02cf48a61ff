"""Read HLO text, as XLA has printed it over the years and as people write it.

    module       [HloModule name {, attribute}] {table} computation...
    computation  [ENTRY] name [signature] '{' instruction... '}' {, attribute}
    instruction  [ROOT] name = [shape] opcode(operands) {, attribute}
    operand      [shape] name {# member} | [shape] opcode(operands)

Line breaks mean nothing. The parser checks syntax and names; `verify` checks what they mean.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

from xlarray.errors import InvalidValueError
from xlarray.hlo.attributes import readers
from xlarray.hlo.collector import without_cycle_collection
from xlarray.hlo.formats.files import HOW_TO_GET_HLO
from xlarray.hlo.formats.inference import MOST_INFERRED_MEMBERS, inferred_shape
from xlarray.hlo.formats.repeats import PRINTED_LINE, PRINTED_NAME, RepeatedLines
from xlarray.hlo.ir import (
    ASSIGNED_MARK,
    LISTED_CALLEES,
    SINGLE_CALLEES,
    Computation,
    Instruction,
    Module,
    Path,
    callee_text,
)
from xlarray.hlo.names import Names
from xlarray.hlo.shape_text import (
    STARTS_SHAPE,
    MemberCounts,
    read_entry_layout,
    read_hlo_shape,
)
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.arguments import MAX_NESTING, brief
from xlarray.shape.shape import Shape
from xlarray.shape.text.scanner import Scanner
from xlarray.shape.text.values import skip_values

_HEADER = re.compile(r"HloModule(?=\s)")
_MODULE_NAME = re.compile(r"[^\s,:]++")
_ENTRY = re.compile(r"ENTRY(?=[\s%])")
_ROOT = re.compile(r"ROOT(?=[\s%])(?!\s*+=)")
_TABLE = re.compile(r"(?:FileNames|FunctionNames|FileLocations|StackFrames)(?=\s)(?!\s*+[({])")
_ROW = re.compile("[0-9]")
_OPCODE = re.compile(r"(?!b\()[a-z][a-z0-9-]*+(?=\s*+\()")
_ELIDED = re.compile(r"\{\s*+\.\.\.\s*+\}")
_OLD_VALUE_SHAPE = re.compile(r"[(\s]*+[a-z][a-z0-9]*+\[")
# XLA prints nearly all signatures and attributes in just these ways.
_ARRAY = r"(?:pred|[a-z]{1,2}+[0-9]++)\[[0-9,]*+\]"
_PRINTED_SIGNATURE = re.compile(
    rf"\({PRINTED_NAME}: {_ARRAY}(?:, {PRINTED_NAME}: {_ARRAY})*+\) -> {_ARRAY}(?= \{{\n)"
)
_FLAT = r'[^{}()\[\]"/]++|"(?:[^"\\]++|\\.)*+"'
_PRINTED_ATTRIBUTE = re.compile(
    rf", ({PRINTED_NAME})="
    rf"([\w.\-]++|\{{(?:{_FLAT}|\{{(?:{_FLAT})*+\}})*+\}})(?=, [A-Za-z]|\n\s*+[%R}}])"
)
_READ_WITH_CARE = {"control-predecessors", "entry_computation_layout", "literal"}
_READ_WITH_CARE |= SINGLE_CALLEES | LISTED_CALLEES
_DEVICE_IDS = re.compile(r",\s*+device_ids\s*+=")
_MEMBER = re.compile(r"\w#[0-9]")
_FUSED = re.compile(r"calls=%?+([\w.-]++)")
_MLIR = re.compile(
    r'#\w++\s*+=|module\s++(?:@|attributes\b)|func\.func\b|"builtin\.module"|ML\WR'
    r"|module\s*+\{\s*+(?:func|sdy)\.\w++\s++(?!=)"
)
_CUT = "The text ends before its module does. Was it cut short?"


@without_cycle_collection()
def parse_text(text: str) -> Module:
    parser = _Parser(text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))
    try:
        return parser.module()
    except InvalidValueError as error:
        if parser.seems_cut():
            raise InvalidValueError(f"{error}\n{_CUT}") from None
        raise


class _Parser:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(text)
        self.computations: dict[str, Computation] = {}
        self.fused = set(_FUSED.findall(text))
        """The names of fused computations. They precede their callers, so this looks ahead."""
        self.nesting = 0
        self.invented: Names | None = None
        self.members, self.inferred_members = MemberCounts(), 0
        self.repeats = RepeatedLines(self.computations)

    def module(self) -> Module:
        scanner = self.scanner
        if scanner.position == len(scanner.text):
            raise InvalidValueError("there is no HLO to read: the text is empty")
        if self.sees(_MLIR):
            raise scanner.error(HOW_TO_GET_HLO)
        name, attributes = None, {}
        if self.accept(_HEADER):
            name = scanner.match(_MODULE_NAME, "the module's name").removeprefix("%")
            scanner.accept(":")
            attributes = self.attributes()
        is_assigned = ASSIGNED_MARK in scanner.text[: scanner.position].splitlines()
        tables = {}
        while title := self.accept(_TABLE):
            tables[title] = self.rows()

        entry = None
        while not self.computations or scanner.position < len(scanner.text):
            start = scanner.position
            if self.sees(_HEADER):
                raise scanner.error("a second module begins here; read one at a time")
            is_entry = self.accept(_ENTRY)
            if is_entry and entry:
                raise scanner.error(f"%{entry.name} is the entry computation already", start)
            last = self.computation()
            entry = last if is_entry else entry
        if not entry and not _may_be_entry(last, attributes, tables):
            raise InvalidValueError(f"no computation is marked ENTRY. {_CUT}")
        entry = entry or last
        computations = tuple(self.computations.values())
        return Module(
            name or f"module_{entry.name}", computations, entry, attributes, tables, is_assigned
        )

    def seems_cut(self) -> bool:
        """Tell whether reading failed in the last of several lines, which closes no computation."""
        earlier, _, last = self.scanner.text.rstrip().rpartition("\n")
        is_closed = last.lstrip().startswith("}") or last.count("}") > last.count("{")
        return bool(earlier) and self.scanner.position > len(earlier) and not is_closed

    def rows(self) -> dict[int, str]:
        scanner, rows = self.scanner, {}
        while self.sees(_ROW):
            number = scanner.natural("a row's number")
            start = scanner.position
            check_syntax = readers.fields if scanner.sees("{") else readers.string
            check_syntax(scanner)
            scanner.advance(start)
            rows[number] = readers.verbatim(scanner)
        return rows

    def computation(self) -> Computation:
        scanner, start = self.scanner, self.scanner.position
        name = scanner.match(readers.NAME, "a computation").removeprefix("%")
        if name in self.computations:
            raise scanner.error(f"there is a computation named %{name} already", start)
        # The instructions say all of the signature again.
        if not self.accept(_PRINTED_SIGNATURE) and scanner.accept("("):
            scanner.sequence(self.signature_entry, ")")
            scanner.expect(")")
            scanner.expect("->")
            read_hlo_shape(scanner, set())
        instructions, root = self.body(is_fused=name in self.fused)
        self.computations[name] = Computation(name, instructions, root, self.attributes())
        return self.computations[name]

    def signature_entry(self) -> None:
        readers.name(self.scanner)
        self.scanner.accept(":")
        read_hlo_shape(self.scanner, set())

    def body(self, *, is_fused: bool = False) -> tuple[tuple[Instruction, ...], Instruction]:
        scanner, opening = self.scanner, self.scanner.position
        scope: dict[str, Instruction] = {}
        has_braces: dict[Instruction, bool] = {}
        root = None
        scanner.expect("{")
        while not (scope and scanner.accept("}")):
            start = scanner.position
            line = PRINTED_LINE.match(scanner.text, start)
            if line and (op := self.repeats.read(line, scope)):
                last, is_root, shape_text = op, bool(line["root"]), line["shape"]
                scanner.position = line.end()
            else:
                is_root = bool(self.accept(_ROOT))
                last, shape_text = self.instruction(scope)
                if line and scanner.position == line.end():
                    self.repeats.note(line, last)
            if is_root and root:
                raise scanner.error(f"%{root.name} is the root already", start)
            root = last if is_root else root
            if is_fused and shape_text and last.shape.dimensions:
                has_braces[last] = "{" in shape_text
        numbers = sorted(op.parameter_number for op in scope.values() if op.opcode == "parameter")
        if numbers != list(range(len(numbers))):
            message = f"parameters must be numbered from 0, once each; got {brief(numbers)}"
            raise scanner.error(message, opening)
        root = root or last
        if not any(has_braces.values()) or all(has_braces.values()):
            return tuple(scope.values()), root
        # This is how XLA prints a fusion whose inner values have no layouts.
        new: dict[Instruction, Instruction] = {}
        for op in scope.values():
            has_layout = has_braces.get(op, True) or op is root or op.opcode == "parameter"
            shape = op.shape if has_layout else op.shape.without_layout()
            new[op] = replace(op, shape=shape, operands=tuple(new[each] for each in op.operands))
        return tuple(new.values()), new[root]

    def instruction(self, scope: dict[str, Instruction]) -> tuple[Instruction, str]:
        """Read an instruction. Also return its shape's text, which is empty if it is omitted."""
        scanner, start = self.scanner, self.scanner.position
        expected = "an instruction or '}'" if scope else "an instruction"
        name = scanner.match(readers.NAME, expected).removeprefix("%")
        if name in scope:
            raise scanner.error(f"there is an instruction named %{name} already", start)
        scanner.expect("=")
        buffers: set[Path] = set()
        start = scanner.position
        shape = None if self.sees(_OPCODE) else read_hlo_shape(scanner, buffers)
        shape_text = scanner.text[start : scanner.position]
        return self.operation(name, shape, buffers, scope), shape_text

    def operation(
        self,
        name: str | None,
        shape: Shape | None,
        buffers: set[Path],
        scope: dict[str, Instruction],
    ) -> Instruction:
        """Read what follows an instruction's shape. `name` is None inside an operand list."""
        scanner, operands, payload = self.scanner, [], ""
        start = scanner.position
        opcode = scanner.match(_OPCODE, "an opcode and '('")
        scanner.expect("(")
        if opcode == "parameter":
            payload = str(scanner.natural("a parameter's number"))
        elif opcode == "constant":
            if shape is None:
                raise scanner.error("a constant needs a shape", start)
            payload = self.values(shape)
        else:
            operands = scanner.sequence(lambda: self.operand(scope), ")")
        scanner.expect(")")
        callees: dict[str, tuple[Computation, ...]] = {}
        attributes = self.attributes(callees, scope, nested=name is None)
        name = name or self.names().fresh(opcode)
        parts = opcode, tuple(operands), attributes, callees, payload, frozenset(buffers)
        if shape is None:
            with scanner.blaming(start):
                shape = inferred_shape(Instruction(name, Shape.from_elements(()), *parts))
            self.count_inferred(shape, start)
        scope[name] = Instruction(name, shape, *parts)
        return scope[name]

    def count_inferred(self, shape: Shape, start: int) -> None:
        """Limit inferred tuple members, which may double with each line, as in `tuple(t, t)`."""
        self.inferred_members += self.members.of(shape)
        if self.inferred_members > MOST_INFERRED_MEMBERS:
            raise self.scanner.error(
                f"the tuple shapes that a module leaves out may have {MOST_INFERRED_MEMBERS:,} "
                f"members in all; write this shape, or nest fewer tuples",
                start,
            )

    def values(self, shape: Shape) -> str:
        scanner = self.scanner
        if self.sees(_OLD_VALUE_SHAPE):
            start = scanner.position
            readers.verbatim(scanner)  # until 2019 the shape was printed again here
            if scanner.sees(")"):
                scanner.advance(start)
        if self.accept(_ELIDED):
            return "{...}"
        start = scanner.position
        text = readers.verbatim(scanner)
        if "..." not in text:
            scanner.advance(start)
            # XLA lets one number stand in for an array's values. Only `literal` refuses that.
            is_stand_in = shape.is_array and not text.startswith(("{", "("))
            skip_values(scanner, Shape(shape.element_type) if is_stand_in else shape)
            text = scanner.text[start : scanner.position].rstrip() if shape.dynamic_axes else text
        return text

    def operand(self, scope: dict[str, Instruction]) -> Instruction:
        scanner, start, shape = self.scanner, self.scanner.position, None
        buffers: set[Path] = set()
        if self.sees(STARTS_SHAPE):
            shape = read_hlo_shape(scanner, buffers)
        if self.sees(_OPCODE):
            with self.nested():
                return self.operation(None, shape, buffers, scope)
        found = self.defined(scope)
        while scanner.accept("#"):
            found = self.member(found, scope)
        if shape and shape != found.shape and not compatible(shape, found.shape):
            raise scanner.error(f"%{found.name} is {found.shape}, not {shape}", start)
        return found

    def member(self, whole: Instruction, scope: dict[str, Instruction]) -> Instruction:
        """Return the `get-tuple-element` that `%whole#1` stands for, making it on first use."""
        start, index = self.scanner.position, self.scanner.natural("the number of a member")
        if index >= len(whole.shape.elements):
            raise self.scanner.error(f"%{whole.name} has no member {index}", start)
        if (key := f"{whole.name}#{index}") not in scope:
            name = self.names().unused(f"{whole.name}_{index}")
            buffers = frozenset(path[1:] for path in whole.buffers if path[:1] == (index,))
            shape, attributes = whole.shape.elements[index], {"index": str(index)}
            scope[key] = Instruction(
                name, shape, "get-tuple-element", (whole,), attributes, buffers=buffers
            )
        return scope[key]

    def defined(self, scope: dict[str, Instruction]) -> Instruction:
        start = self.scanner.position
        name = readers.name(self.scanner)
        if name not in scope:
            raise self.scanner.error(f"no instruction named %{name} comes before this", start)
        return scope[name]

    def attributes(
        self,
        callees: dict[str, tuple[Computation, ...]] | None = None,
        scope: dict[str, Instruction] | None = None,
        *,
        nested: bool = False,
    ) -> dict[str, str]:
        scanner, found = self.scanner, {}
        while scanner.sees(",") and not nested:
            printed = _PRINTED_ATTRIBUTE.match(scanner.text, scanner.position)
            if printed and printed[1] not in _READ_WITH_CARE and printed[1] not in found:
                found[printed[1]] = printed[2]
                scanner.advance(printed.end())
                continue
            scanner.expect(",")
            start = scanner.position
            key = scanner.match(readers.KEY, "an attribute")
            if key in found:
                raise scanner.error(f"the attribute {key} is given twice", start)
            scanner.expect("=")
            if callees is not None and (key in SINGLE_CALLEES or key in LISTED_CALLEES):
                callees[key] = self.callees(key)
                found[key] = callee_text(key, callees[key])
                continue
            start = scanner.position
            if key == "entry_computation_layout":
                read_entry_layout(scanner)
            elif key == "control-predecessors" and scope is not None:
                found[key] = self.predecessors(scope)
                continue
            scanner.advance(start)
            found[key] = readers.verbatim(scanner)
            if key == "replica_groups" and self.accept(_DEVICE_IDS):
                found[key] += ", device_ids=" + readers.verbatim(scanner)
            # Two kinds of value have a space in them: `s32[] 1` and `mesh['x'=2] {'x'}`.
            if scanner.sees("{") or (key == "literal" and found[key][0] != "("):
                found[key] += " " + readers.verbatim(scanner)
        return found

    def predecessors(self, scope: dict[str, Instruction]) -> str:
        """Read control predecessors, without any `get-tuple-element` that `%p#0` has replaced."""
        scanner = self.scanner

        def name() -> str | None:
            start, found = scanner.position, readers.name(scanner)
            if found.startswith("get-tuple-element") and found not in scope and self.is_compact:
                return None
            scanner.advance(start)
            return f"%{self.defined(scope).name}"

        scanner.expect("{")
        names = scanner.sequence(name, "}")
        scanner.expect("}")
        return f"{{{', '.join(filter(None, names))}}}"

    @cached_property
    def is_compact(self) -> bool:
        return _MEMBER.search(self.scanner.text) is not None

    def callees(self, key: str) -> tuple[Computation, ...]:
        if key in SINGLE_CALLEES:
            return (self.callee(),)
        self.scanner.expect("{")
        group = self.scanner.sequence(self.callee, "}")
        self.scanner.expect("}")
        return tuple(group)

    def callee(self) -> Computation:
        scanner, start = self.scanner, self.scanner.position
        if scanner.sees("{"):
            with self.nested():
                instructions, root = self.body()
            name = self.names().fresh("computation")
            self.computations[name] = Computation(name, instructions, root)
        elif (name := readers.name(scanner)) not in self.computations:
            raise scanner.error(f"no computation named %{name} comes before this", start)
        return self.computations[name]

    def names(self) -> Names:
        """Return the source of names for inline definitions, which avoids the text's words."""
        if self.invented is None:
            self.invented = Names(readers.KEY.findall(self.scanner.text))
        return self.invented

    @contextmanager
    def nested(self) -> Iterator[None]:
        if self.nesting == MAX_NESTING:
            raise self.scanner.error(f"instructions may nest at most {MAX_NESTING} deep")
        self.nesting += 1
        yield
        self.nesting -= 1

    def sees(self, pattern: re.Pattern[str]) -> bool:
        return pattern.match(self.scanner.text, self.scanner.position) is not None

    def accept(self, pattern: re.Pattern[str]) -> str:
        return self.scanner.match(pattern, "") if self.sees(pattern) else ""


def _may_be_entry(
    computation: Computation, header: dict[str, str], tables: dict[str, dict[int, str]]
) -> bool:
    """Tell whether the last computation can be the entry, though it is not marked ENTRY.

    People may leave ENTRY out. XLA does not, so a dump without it is cut short.
    """
    if "entry_computation_layout" not in header:
        return not tables
    layout = read_entry_layout(Scanner(header["entry_computation_layout"]))
    promised = Shape.from_elements([*layout.parameters, layout.result])
    found = Shape.from_elements(op.shape for op in (*computation.parameters, computation.root))
    return compatible(promised, found) and not tables
