"""Reading a literal from XLA's text, in any of the forms that `printing` writes."""

import functools
import re

from xlarray.engine.buffers import Buffer
from xlarray.errors import Error
from xlarray.graph.nodes import Source
from xlarray.graph.storing import write
from xlarray.kernels.formats import Format, Kind
from xlarray.literal.formats.element_text import read_elements, token_pattern
from xlarray.literal.stored import Stored, check_sizes, storable
from xlarray.shape.arguments import MAX_NESTING, MAX_RANK
from xlarray.shape.element_types import PrimitiveType, format_of
from xlarray.shape.shape import Shape, read_shape
from xlarray.shape.text.scanner import Scanner

# In `s32[2] {1, 0}` the braces are values. A layout has options, or more braces or sizes follow.
_LAYOUT = re.compile(r"\{[\s0-9,]*+(?::|\}\s*+[{(])")


def parse(text: str, shape: Shape | None) -> Stored:
    scanner = Scanner(text)
    stored = _read_literal(scanner, 0) if shape is None else read_values(scanner, shape)
    scanner.finish()
    return stored


def _read_literal(scanner: Scanner, nesting: int) -> Stored:
    start = scanner.position
    if scanner.accept("token"):
        if scanner.accept("["):
            scanner.expect("]")
            scanner.accept("token")
        return Stored(Shape(PrimitiveType.TOKEN))
    if not scanner.sees("("):
        return read_values(scanner, read_shape(scanner, layout_start=_LAYOUT))
    if nesting == 0 and (shape := _leading_tuple_shape(scanner)):
        return read_values(scanner, shape)
    if nesting == MAX_NESTING:
        raise scanner.error(f"tuples may nest at most {MAX_NESTING} deep")
    scanner.expect("(")
    members = scanner.sequence(lambda: _read_literal(scanner, nesting + 1), ")")
    scanner.expect(")")
    with scanner.blaming(start):
        return Stored.of_members(members)


def _leading_tuple_shape(scanner: Scanner) -> Shape | None:
    """HLO writes a tuple's whole shape first: `(f32[2], s32[]) ({1, 2}, 3)`."""
    start = scanner.position
    try:
        shape = read_shape(scanner)
        if scanner.sees("("):
            return shape
    except Error:
        pass
    scanner.advance(start)
    return None


def read_values(scanner: Scanner, shape: Shape) -> Stored:
    """The values of a literal whose shape is known."""
    start = scanner.position
    if shape.is_tuple:
        scanner.expect("(")
        members: list[Stored] = []
        for member in shape.elements:
            if members:
                scanner.expect(",")
            members.append(read_values(scanner, member))
        scanner.expect(")")
        return Stored.of_members(members)
    with scanner.blaming(start):
        shape = storable(shape)
    if not shape.is_array:
        scanner.expect("token")
        return Stored(shape)

    reader = _ArrayReader(scanner, shape)
    reader.read_group(0)
    pairs = zip(reader.sizes, shape.dimensions, strict=True)
    sizes = tuple(bound if size is None else size for size, bound in pairs)
    with scanner.blaming(start):
        bits = read_elements(reader.tokens, shape.element_type)
    result = Stored.zeros(shape, sizes)
    write(Source.dense(shape.element_type, sizes, Buffer.borrow(bits)), result.node)
    return result


def skip_values(scanner: Scanner, shape: Shape) -> None:
    """Check the spelling and the number of a literal's values, without converting them."""
    if shape.is_tuple:
        scanner.expect("(")
        for position, member in enumerate(shape.elements):
            if position:
                scanner.expect(",")
            skip_values(scanner, member)
        scanner.expect(")")
    elif shape.is_array:
        _ArrayReader(scanner, shape).read_group(0)
    else:
        scanner.expect("token")


@functools.cache
def _run_pattern(form: Format) -> re.Pattern[str]:
    """Any number of plain elements, each with its comma."""
    element = token_pattern(form).pattern
    if form.kind is Kind.COMPLEX:
        element = rf"\(\s*+{element}\s*+,\s*+{element}\s*+\)"
    return re.compile(rf"(?:{element}\s*+,\s*+)*+")


class _ArrayReader:
    """Collects an array's tokens, and its live sizes where the text does not state them."""

    def __init__(self, scanner: Scanner, shape: Shape) -> None:
        self.scanner, self.shape, self.form = scanner, shape, format_of(shape.element_type)
        self.parts = self.form.size // self.form.part.size
        self.tokens: list[str] = []
        self.sizes = [
            None if a in shape.dynamic_axes else n for a, n in enumerate(shape.dimensions)
        ]
        start = scanner.position
        if shape.dynamic_axes and scanner.accept("("):
            sizes = tuple(scanner.sequence(lambda: scanner.natural("a size"), ")", MAX_RANK))
            scanner.expect(")")
            with scanner.blaming(start):
                check_sizes(shape, sizes)
            self.sizes = list(sizes)

    def read_group(self, axis: int) -> None:
        scanner, start, before = self.scanner, self.scanner.position, len(self.tokens)
        if axis == self.shape.rank:
            return self._read_element()
        scanner.expect("{")
        if scanner.sees("..."):
            raise scanner.error("the values were left out when this text was printed")
        if axis == self.shape.rank - 1:
            scanner.sequence(self._read_run, "}")
            count = (len(self.tokens) - before) // self.parts
        else:
            count = len(scanner.sequence(lambda: self.read_group(axis + 1), "}"))
        scanner.expect("}")

        expected = self.sizes[axis]
        if expected is None and count <= self.shape.dimensions[axis]:
            self.sizes[axis] = count
        elif count != expected:
            wanted = f"at most {self.shape.dimensions[axis]}" if expected is None else expected
            raise scanner.error(
                f"axis {axis} needs {wanted} entries; this group has {count}", start
            )

    def _read_run(self) -> None:
        """One element, after as many as a single match can take."""
        run = self.scanner.match(_run_pattern(self.form), "elements")
        self.tokens += token_pattern(self.form).findall(run)
        self._read_element()

    def _read_element(self) -> None:
        scanner, description = self.scanner, f"a value of type {self.shape.element_type}"
        for opener in ("(", ",") if self.parts == 2 else ("",):
            scanner.expect(opener)
            self.tokens.append(scanner.match(token_pattern(self.form), description))
        if self.parts == 2:
            scanner.expect(")")
