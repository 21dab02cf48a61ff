"""The syntax of an array's values. It needs no NumPy, so that a dump is read without loading it."""

import functools
import re

from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import Format, Kind
from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.element_types import format_of
from xlarray.shape.shape import Shape
from xlarray.shape.text.scanner import Scanner

_END = r"(?![\w.])"
_FLOAT = re.compile(
    r"[-+]?(?:(?:[0-9]++\.?+[0-9]*+|\.[0-9]++)(?:[eE][-+]?[0-9]++)?+|inf"
    r"|nan(?:\(0x[0-9a-fA-F]{1,16}\))?+)" + _END
)
_INTEGER = re.compile(r"[-+]?[0-9]{1,40}+" + _END)
_BOOLEAN = re.compile(r"(?:true|false|0|1)" + _END)


def token_pattern(form: Format) -> re.Pattern[str]:
    """Return the pattern of one number: a real element, or a part of a complex one."""
    return {Kind.FLOAT: _FLOAT, Kind.BOOLEAN: _BOOLEAN}.get(form.part.kind, _INTEGER)


def check_sizes(shape: Shape, sizes: tuple[int, ...]) -> None:
    """Refuse live sizes that the shape does not allow."""
    if len(sizes) != shape.rank or not all(
        0 <= size <= bound if axis in shape.dynamic_axes else size == bound
        for axis, (size, bound) in enumerate(zip(sizes, shape.dimensions, strict=True))
    ):
        raise InvalidValueError(f"sizes {brief(sizes)} do not fit {shape.without_layout()}")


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
        ArrayReader(scanner, shape).read_group(0)
    else:
        scanner.expect("token")


@functools.cache
def _run_pattern(form: Format) -> re.Pattern[str]:
    """Return a pattern for any number of elements, each followed by a comma."""
    element = token_pattern(form).pattern
    if form.kind is Kind.COMPLEX:
        element = rf"\(\s*+{element}\s*+,\s*+{element}\s*+\)"
    return re.compile(rf"(?:{element}\s*+,\s*+)*+")


class ArrayReader:
    """The reader collects an array's tokens, and its live sizes where the text does not
    state them.
    """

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
        """Read as many elements as a single match can take, and then one more."""
        run = self.scanner.match(_run_pattern(self.form), "elements")
        self.tokens += token_pattern(self.form).findall(run)
        self._read_element()

    def _read_element(self) -> None:
        scanner, description = self.scanner, f"a value of type {self.shape.element_type}"
        pattern = token_pattern(self.form)
        if self.parts == 1:
            self.tokens.append(scanner.match(pattern, description))
            return
        for opener in "(", ",":
            scanner.expect(opener)
            self.tokens.append(scanner.match(pattern, description))
        scanner.expect(")")
