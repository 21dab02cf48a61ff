"""Reading HLO text, as XLA has printed it over the years and as people write it.

    module       [HloModule name {, attribute}] {table} computation...
    computation  [ENTRY] name [signature] '{' instruction... '}' {, attribute}
    instruction  [ROOT] name = [shape] opcode(operands) {, attribute}
    operand      [shape] name | [shape] opcode(operands)

Line breaks mean nothing. The parser checks syntax and names; `verify` checks what they mean.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from xlarray.errors import Error, FileError, InvalidTypeError, InvalidValueError, MissingFileError
from xlarray.hlo import attributes as readers
from xlarray.hlo.inference import inferred_shape
from xlarray.hlo.ir import (
    LISTED_CALLEES,
    SINGLE_CALLEES,
    Computation,
    Instruction,
    Module,
    Path,
    callee_text,
)
from xlarray.hlo.names import Names
from xlarray.hlo.shape_text import STARTS_SHAPE, read_entry_layout, read_hlo_shape
from xlarray.literal.parsing import skip_values
from xlarray.shape.arguments import MAX_NESTING, brief, printable
from xlarray.shape.comparisons import compatible
from xlarray.shape.scanner import Scanner
from xlarray.shape.shape import Shape

_HEADER = re.compile(r"HloModule(?=\s)")
_MODULE_NAME = re.compile(r"[^\s,:]++")
_ENTRY = re.compile(r"ENTRY(?=[\s%])")
_ROOT = re.compile(r"ROOT(?=[\s%])(?!\s*+=)")
_TABLE = re.compile(r"(?:FileNames|FunctionNames|FileLocations|StackFrames)(?=\s)(?!\s*+[({])")
_ROW = re.compile("[0-9]")
_OPCODE = re.compile(r"(?!b\()[a-z][a-z0-9-]*+(?=\s*+\()")
_ELIDED = re.compile(r"\{\s*+\.\.\.\s*+\}")
_OLD_VALUE_SHAPE = re.compile(r"[(\s]*+[a-z][a-z0-9]*+\[")
_FUSED = re.compile(r"calls=%?+([\w.-]++)")
_MLIR = re.compile(
    r'#\w++\s*+=|module\s++(?:@|attributes\b)|func\.func\b|"builtin\.module"|ML\WR'
    r"|module\s*+\{\s*+(?:func|sdy)\.\w++\s++(?!=)"
)
_HOW_TO_GET_HLO = (
    "this is StableHLO or other MLIR, not HLO. In JAX, "
    'jax.jit(f).lower(*arguments).as_text("hlo") gives HLO, and so does .compile().as_text(); '
    "any XLA program writes it under XLA_FLAGS=--xla_dump_to=FOLDER"
)


def parse(text: str) -> Module:
    """Read a module from HLO text. An array without braces is row-major, as it is to XLA."""
    if not isinstance(text, str):
        raise InvalidTypeError(f"expected HLO text; got {brief(text)}. To read a file, use load")
    return _Parser(text.removeprefix("\ufeff").replace("\r\n", "\n")).module()


def load(path: str | os.PathLike[str]) -> Module:
    """Read a module from a file of HLO text. Errors begin with the file's name."""
    if not isinstance(path, str | os.PathLike):
        raise InvalidTypeError(f"expected a path; got {brief(path)}")
    try:
        with open(path, encoding="utf-8") as file:
            return parse(file.read())
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(error.errno, error.strerror, os.fspath(path)) from None
    except UnicodeDecodeError:
        reason = "this is not UTF-8 text; of the files in an XLA dump, the .txt ones are HLO text"
    except (Error, ValueError) as error:
        reason = str(error)
    raise InvalidValueError(f"{printable(os.fspath(path))}: {reason}")


class _Parser:
    def __init__(self, text: str) -> None:
        self.scanner = Scanner(text)
        self.computations: dict[str, Computation] = {}
        self.fused = set(_FUSED.findall(text))
        """Callees come before their callers, so this has to look ahead."""
        self.nesting = 0
        self.invented: Names | None = None

    def module(self) -> Module:
        scanner = self.scanner
        if scanner.position == len(scanner.text):
            raise InvalidValueError("there is no HLO to read: the text is empty")
        if self.sees(_MLIR):
            raise scanner.error(_HOW_TO_GET_HLO)
        name, attributes = None, {}
        if self.accept(_HEADER):
            name = scanner.match(_MODULE_NAME, "the module's name").removeprefix("%")
            scanner.accept(":")
            attributes = self.attributes()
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
        entry = entry or last
        computations = tuple(self.computations.values())
        return Module(name or f"module_{entry.name}", computations, entry, attributes, tables)

    def rows(self) -> dict[int, str]:
        scanner, rows = self.scanner, {}
        while self.sees(_ROW):
            number = scanner.natural("a row's number")
            start = scanner.position
            (readers.fields if scanner.sees("{") else readers.string)(scanner)
            scanner.advance(start)
            rows[number] = readers.verbatim(scanner)
        return rows

    def computation(self) -> Computation:
        scanner, start = self.scanner, self.scanner.position
        name = scanner.match(readers.NAME, "a computation").removeprefix("%")
        if name in self.computations:
            raise scanner.error(f"there is a computation named %{name} already", start)
        if scanner.accept("("):
            # The instructions say all of this again.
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
            is_root = self.accept(_ROOT)
            if is_root and root:
                raise scanner.error(f"%{root.name} is the root already", start)
            start = scanner.position
            name = scanner.match(readers.NAME, "an instruction" + " or '}'" * bool(scope))
            name = name.removeprefix("%")
            if name in scope:
                raise scanner.error(f"there is an instruction named %{name} already", start)
            scanner.expect("=")
            buffers: set[Path] = set()
            start = scanner.position
            shape = None if self.sees(_OPCODE) else read_hlo_shape(scanner, buffers)
            shape_text = scanner.text[start : scanner.position]
            last = self.operation(name, shape, buffers, scope)
            root = last if is_root else root
            if is_fused and shape and shape.is_array and shape.rank:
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

    def operation(
        self,
        name: str | None,
        shape: Shape | None,
        buffers: set[Path],
        scope: dict[str, Instruction],
    ) -> Instruction:
        """What follows an instruction's shape. One without a name is nested in an operand list."""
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
        name = name or self.invent(opcode)
        parts = opcode, tuple(operands), attributes, callees, payload, frozenset(buffers)
        if shape is None:
            with scanner.blaming(start):
                shape = inferred_shape(Instruction(name, Shape.from_elements(()), *parts))
        scope[name] = Instruction(name, shape, *parts)
        return scope[name]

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
        if shape and shape != found.shape and not compatible(shape, found.shape):
            raise scanner.error(f"%{found.name} is {found.shape}, not {shape}", start)
        return found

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
                scanner.expect("{")
                scanner.sequence(lambda: self.defined(scope), "}")
            scanner.advance(start)
            found[key] = readers.verbatim(scanner)
            # Two kinds of value have a space in them: `s32[] 1` and `mesh['x'=2] {'x'}`.
            if scanner.sees("{") or (key == "literal" and found[key][0] != "("):
                found[key] += " " + readers.verbatim(scanner)
        return found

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
            name = self.invent("computation")
            self.computations[name] = Computation(name, instructions, root)
        elif (name := readers.name(scanner)) not in self.computations:
            raise scanner.error(f"no computation named %{name} comes before this", start)
        return self.computations[name]

    def invent(self, stem: str) -> str:
        """A name for something written in place, unlike any word of the text."""
        if self.invented is None:
            self.invented = Names(readers.KEY.findall(self.scanner.text))
        return self.invented.fresh(stem)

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
