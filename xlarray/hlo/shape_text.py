"""Read and write shapes in HLO text, where a few recur often and some are marked as buffers."""

import functools
import re
from collections.abc import Set

from xlarray.errors import Error
from xlarray.shape.arguments import MAX_NESTING
from xlarray.shape.program_shape import ProgramShape
from xlarray.shape.shape import Shape, joined, read_shape
from xlarray.shape.text.scanner import Scanner

STARTS_SHAPE = re.compile(r"\(|b\(|[a-z][a-z0-9]*+\s*+\[")

# A computation's body may follow its result's shape, but never begins with a digit or a colon.
_LAYOUT = re.compile(r"\{\s*+[0-9:]")
_PLAIN_ARRAY = re.compile(r"\w++\[[^\]]{0,200}+\](?:\{[0-9:][^{}]{0,200}+\}|(?!\s*+[{/]))")
parse_array = functools.lru_cache(maxsize=4096)(Shape.parse)


class MemberCounts:
    """Tuple members are counted at every depth, and each distinct tuple is visited only once."""

    def __init__(self) -> None:
        # Comparing tuples would visit every member. Keeping the shape keeps its id unique.
        self._by_id: dict[int, tuple[Shape, int]] = {}
        self.distinct = 0
        """The members so far, with those of a tuple that recurs counted once."""

    def of(self, shape: Shape) -> int:
        if not shape.elements:
            return 0
        if id(shape) not in self._by_id:
            self._by_id[id(shape)] = shape, len(shape.elements) + sum(map(self.of, shape.elements))
            self.distinct += len(shape.elements)
        return self._by_id[id(shape)][1]


def read_hlo_shape(
    scanner: Scanner, buffers: set[tuple[int, ...]], path: tuple[int, ...] = ()
) -> Shape:
    """Read a shape. `b(f32[2])` reads as its array, whose path is added to `buffers`."""
    if found := _PLAIN_ARRAY.match(scanner.text, scanner.position):
        try:
            shape = parse_array(found.group())
        except Error:
            return read_shape(scanner)  # which fails again, and points into the whole text
        scanner.advance(found.end())
        return shape
    if scanner.accept("b("):
        buffers.add(path)
        shape = read_shape(scanner)
        scanner.expect(")")
        return shape
    if not scanner.sees("("):
        return read_shape(scanner, layout_start=_LAYOUT)
    if len(path) == MAX_NESTING:
        raise scanner.error(f"tuples may nest at most {MAX_NESTING} deep")
    scanner.expect("(")
    members: list[Shape] = []
    while not scanner.accept(")"):
        if members and not scanner.accept(","):
            raise scanner.error("expected ',' or ')'")
        members.append(read_hlo_shape(scanner, buffers, (*path, len(members))))
    return Shape.from_elements(members)


def read_entry_layout(scanner: Scanner) -> ProgramShape:
    """Read a layout such as `{(f32[2]{0}, s32[])->f32[2]{0}}`."""
    scanner.expect("{")
    scanner.expect("(")
    parameters = scanner.sequence(lambda: read_hlo_shape(scanner, set()), ")")
    scanner.expect(")")
    scanner.expect("->")
    result = read_hlo_shape(scanner, set())
    scanner.expect("}")
    return ProgramShape(parameters, result)


def shape_text(
    shape: Shape, buffers: Set[tuple[int, ...]] = frozenset(), *, layout: bool = True
) -> str:
    def text(node: Shape, path: tuple[int, ...]) -> str:
        if node.is_tuple:
            members = (text(member, (*path, at)) for at, member in enumerate(node.elements))
            return f"({joined(members)})"
        array = _array_text(node, layout)
        return f"b({array})" if path in buffers else array

    return text(shape, ())


@functools.lru_cache(maxsize=4096)
def _array_text(shape: Shape, layout: bool) -> str:
    return str(shape if layout else shape.without_layout())
