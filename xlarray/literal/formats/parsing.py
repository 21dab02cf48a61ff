"""Reading a literal from XLA's text, in any of the forms that `printing` writes."""

import re

from xlarray.engine.buffers import Buffer
from xlarray.errors import Error
from xlarray.graph.nodes import Source
from xlarray.graph.storing import write
from xlarray.literal.formats.element_text import read_elements
from xlarray.literal.stored import Stored, storable
from xlarray.shape.arguments import MAX_NESTING
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape, read_shape
from xlarray.shape.text.scanner import Scanner
from xlarray.shape.text.values import ArrayReader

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
    """Read the values of a literal whose shape is known."""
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

    reader = ArrayReader(scanner, shape)
    reader.read_group(0)
    pairs = zip(reader.sizes, shape.dimensions, strict=True)
    sizes = tuple(bound if size is None else size for size, bound in pairs)
    with scanner.blaming(start):
        bits = read_elements(reader.tokens, shape.element_type)
    result = Stored.zeros(shape, sizes)
    write(Source.dense(shape.element_type, sizes, Buffer.borrow(bits)), result.node)
    return result
