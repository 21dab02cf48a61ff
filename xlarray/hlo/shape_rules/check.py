"""Shape rules are written with these comparisons, whose errors name the instruction."""

import functools
from collections.abc import Iterable, Sequence

from xlarray.hlo.devices import DeviceCounts
from xlarray.hlo.ir import Computation, Instruction
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

_ONE_DEVICE = DeviceCounts()
_scalar = functools.cache(Shape)


class Check:
    """A check compares one instruction's shapes. Layouts are not seen, and `?` matches any size."""

    def __init__(
        self, op: Instruction, *, is_lenient: bool = False, devices: DeviceCounts = _ONE_DEVICE
    ) -> None:
        """A lenient check admits the mixed float precisions that some back ends use."""
        self.op = op
        self.result = op.shape
        self.operands = [operand.shape for operand in op.operands]
        self.is_lenient, self.devices = is_lenient, devices

    def that(self, holds: object, rule: str) -> None:
        if not holds:
            raise self.op._error(rule)

    def arrays(self) -> list[Shape]:
        """Return the operands' shapes, which must all be arrays."""
        for operand in self.op.operands:
            if not operand.shape.is_array:
                raise self.op._error(f"%{operand.name} must be an array; got {operand.shape}")
        return self.operands

    def array_result(self) -> Shape:
        if not self.result.is_array:
            raise self.op._error(f"the result must be an array; got {self.result}")
        return self.result

    def results(self, count: int) -> Sequence[Shape]:
        """Return the `count` arrays of the result, which is a tuple or a single array."""
        found = self.result.elements if self.result.is_tuple else [self.result]
        if len(found) != count or not all(member.is_array for member in found):
            raise self.op._error(f"the result must have {count} arrays; got {self.result}")
        return found

    @property
    def has_sizes(self) -> bool:
        """Tell whether every size is known, so that arithmetic on dimensions is valid."""
        shapes = (self.result, *self.result.elements, *self.operands)
        return all(Shape.UNBOUNDED not in shape.dimensions for shape in shapes)

    def same(self, what: str, found: Shape, wanted: Shape) -> None:
        ignore = ["float_precision"] if self.is_lenient else []
        if found is not wanted and found != wanted and not compatible(found, wanted, ignore=ignore):
            raise self.op._error(
                f"{what} must be {wanted.without_layout()}; got {found.without_layout()}"
            )

    def array(
        self, what: str, found: Shape, element_type: PrimitiveType, sizes: Iterable[int]
    ) -> None:
        sizes, actual = tuple(sizes), found.element_type
        is_mixed = self.is_lenient and element_type.is_floating and actual.is_floating
        fits = found.dimensions == sizes or (
            found.rank == len(sizes)
            and all(
                a == b or Shape.UNBOUNDED in (a, b)
                for a, b in zip(found.dimensions, sizes, strict=True)
            )
        )
        if not (fits and (actual is element_type or is_mixed)):
            wanted = ",".join("?" if size == Shape.UNBOUNDED else str(size) for size in sizes)
            raise self.op._error(
                f"{what} must be {element_type}[{wanted}]; got {found.without_layout()}"
            )

    def gives(self, element_type: PrimitiveType, sizes: Iterable[int]) -> None:
        self.array("the result", self.result, element_type, sizes)

    def operand(self, number: int, element_type: PrimitiveType, sizes: Iterable[int]) -> None:
        self.array(f"%{self.op.operands[number].name}", self.operands[number], element_type, sizes)

    def axes(self, key: str, rank: int, count: int | None = None) -> tuple[int, ...]:
        """Read an attribute that lists distinct axes of an array. A missing one lists none."""
        axes = self.op.integers(key, ())
        self.distinct(key, axes, rank)
        if count is not None:
            self.count(key, axes, count)
        return axes

    def distinct(self, what: str, axes: Sequence[int], rank: int) -> None:
        if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
            raise self.op._error(
                f"{what} must name different axes of an array of rank {rank}; got {brief(axes)}"
            )

    def count(self, what: str, items: Sequence[object], count: int) -> None:
        if len(items) != count:
            entries = "1 entry" if count == 1 else f"{count} entries"
            raise self.op._error(f"{what} must have {entries}; got {len(items)}")

    def calls(self, callee: Computation, arguments: Sequence[Shape], result: Shape) -> None:
        self.count(f"the parameter list of %{callee.name}", callee.parameters, len(arguments))
        for number, (parameter, shape) in enumerate(zip(callee.parameters, arguments, strict=True)):
            self.same(f"parameter {number} of %{callee.name}", parameter.shape, shape)
        self.same(f"the root of %{callee.name}", callee.root.shape, result)

    def applies(
        self, key: str, arguments: Sequence[PrimitiveType], results: Sequence[PrimitiveType]
    ) -> None:
        """Check the signature of a scalar computation, which may wrap one result in a tuple."""
        callee, scalars = self.op.callee(key), [*map(_scalar, results)]
        is_tuple = len(results) != 1 or callee.root.shape.is_tuple
        result = Shape.from_elements(scalars) if is_tuple else scalars[0]
        self.calls(callee, [*map(_scalar, arguments)], result)
