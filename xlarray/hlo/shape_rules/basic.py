"""Shape rules for elementwise operations, data movement, tuples and control flow."""

import math
from collections.abc import Callable
from typing import TypeAlias

from xlarray.hlo import attributes
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

ShapeRule: TypeAlias = Callable[[Check], None]

PRED = PrimitiveType.PRED
_KINDS: dict[str, Callable[[PrimitiveType], bool]] = {
    "any": lambda element_type: True,
    "floating": lambda element_type: element_type.is_floating,
    "floating or complex": lambda element_type: element_type.is_floating or element_type.is_complex,
    "integer": lambda element_type: element_type.is_integer,
    "integer or pred": lambda element_type: element_type.is_integer or element_type is PRED,
}
_DIRECTIONS = "EQ", "NE", "LT", "LE", "GT", "GE"
_COMPARISONS = "FLOAT", "TOTALORDER", "SIGNED", "UNSIGNED"


def unchecked(check: Check) -> None:
    """Accept any shapes."""


def elementwise(
    kind: str = "any",
    gives: Callable[[PrimitiveType], PrimitiveType] = lambda element_type: element_type,
) -> ShapeRule:
    def rule(check: Check) -> None:
        first = check.arrays()[0]
        element_type = first.element_type
        if not _KINDS[kind](element_type):
            raise check.op._error(f"the element type must be {kind}; got {element_type}")
        for number in range(1, len(check.operands)):
            check.operand(number, element_type, first.dimensions)
        check.gives(gives(element_type), first.dimensions)

    return rule


predicate = elementwise(gives=lambda element_type: PRED)


def compare(check: Check) -> None:
    direction = check.op.string("direction")
    check.that(direction in _DIRECTIONS, f"direction must be one of {', '.join(_DIRECTIONS)}")
    kind = check.op.string("type", "FLOAT")
    check.that(kind in _COMPARISONS, f"type must be one of {', '.join(_COMPARISONS)}")
    predicate(check)


def convert(check: Check) -> None:
    for operand in check.arrays():
        check.gives(check.array_result().element_type, operand.dimensions)


def bitcast_convert(check: Check) -> None:
    (operand,), result = check.arrays(), check.array_result()
    old, new = (8 if a.element_type is PRED else a.element_type.bits for a in (operand, result))
    check.that(max(old, new) % min(old, new) == 0, f"{old} bits cannot be regrouped as {new}")
    if old == new:
        check.gives(result.element_type, operand.dimensions)
    elif old > new:
        check.gives(result.element_type, (*operand.dimensions, old // new))
    else:
        check.operand(0, operand.element_type, (*result.dimensions, new // old))


def bitcast(check: Check) -> None:
    (operand,), result = check.arrays(), check.array_result()
    if check.has_sizes and operand.byte_size != result.byte_size:
        # Some back ends add tiles or packing after they have made their bitcasts.
        old, new = (a.element_count * a.element_type.bits for a in (operand, result))
        check.that(old == new, f"{operand} and {result} must have the same size")


def select(check: Check) -> None:
    if not check.result.is_tuple:  # older dumps choose between whole tuples
        check.arrays()
    for number in 1, 2:
        check.same(f"%{check.op.operands[number].name}", check.operands[number], check.result)
    check.operand(0, PRED, check.result.dimensions if check.operands[0].rank else ())


def clamp(check: Check) -> None:
    low, operand, high = check.arrays()
    for number, bound in (0, low), (2, high):
        check.operand(number, operand.element_type, operand.dimensions if bound.rank else ())
    check.gives(operand.element_type, operand.dimensions)


def map_(check: Check) -> None:
    convert(check)
    types = [operand.element_type for operand in check.operands]
    check.applies("to_apply", types, [check.result.element_type])


def unchanged(check: Check) -> None:
    check.same("the result", check.result, check.operands[0])


def broadcast(check: Check) -> None:
    (operand,), result = check.arrays(), check.array_result()
    axes = check.axes("dimensions", result.rank, operand.rank)
    check.operand(0, result.element_type, (result.dimensions[axis] for axis in axes))


def iota(check: Check) -> None:
    axis, rank = check.op.integer("iota_dimension"), check.array_result().rank
    check.distinct("iota_dimension", [axis], max(rank, 1))


def reshape(check: Check) -> None:
    operand, result = check.arrays()[0], check.array_result()
    check.gives(operand.element_type, result.dimensions)
    if check.has_sizes and math.prod(operand.dimensions) != math.prod(result.dimensions):
        raise check.op._error(f"{operand} and {result} must have as many elements")


def transpose(check: Check) -> None:
    (operand,) = check.arrays()
    axes = check.axes("dimensions", operand.rank, operand.rank)
    check.gives(operand.element_type, (operand.dimensions[axis] for axis in axes))


def reverse(check: Check) -> None:
    # `check.axes` would accept a missing attribute, and the result's shape would not reveal that.
    check.distinct("dimensions", check.op.integers("dimensions"), check.arrays()[0].rank)
    unchanged(check)


def slice_(check: Check) -> None:
    (operand,) = check.arrays()
    ranges = check.op._get(attributes.SLICE)
    check.count("slice", ranges, operand.rank)
    for (start, limit, stride), size in zip(ranges, operand.dimensions, strict=True):
        is_inside = 0 <= start <= limit and (limit <= size or size == Shape.UNBOUNDED)
        check.that(is_inside and stride > 0, f"[{start}:{limit}:{stride}] is no slice of {size}")
    sizes = ((limit - start + stride - 1) // stride for start, limit, stride in ranges)
    check.gives(operand.element_type, sizes)


def _moving_box(check: Check, sizes: tuple[int, ...], first_index: int) -> None:
    operand, starts = check.operands[0], check.operands[first_index:]
    check.count("the slice", sizes, operand.rank)
    if check.has_sizes:
        fits = all(0 <= a <= b for a, b in zip(sizes, operand.dimensions, strict=True))
        check.that(fits, f"a slice of {list(sizes)} does not fit in {operand}")
    ranks = [start.rank for start in starts]
    is_old_vector = ranks == [1] and starts[0].dimensions == (operand.rank,)
    check.that(
        (is_old_vector or ranks == [0] * operand.rank)
        and all(start.element_type.is_integer for start in starts),
        f"each of {operand.rank} axes needs an integer scalar to start at",
    )


def dynamic_slice(check: Check) -> None:
    operand, sizes = check.arrays()[0], check.op.integers("dynamic_slice_sizes")
    _moving_box(check, sizes, 1)
    check.gives(operand.element_type, sizes)


def dynamic_update_slice(check: Check) -> None:
    operand, update, *_ = check.arrays()
    check.operand(1, operand.element_type, update.dimensions)
    _moving_box(check, update.dimensions, 2)
    unchanged(check)


def concatenate(check: Check) -> None:
    operands, result = check.arrays(), check.array_result()
    (axis,) = check.axes("dimensions", result.rank, 1)
    before, after = result.dimensions[:axis], result.dimensions[axis + 1 :]
    for number, operand in enumerate(operands):
        own = operand.dimensions[axis] if axis < operand.rank else Shape.UNBOUNDED
        check.operand(number, result.element_type, (*before, own, *after))
    if check.has_sizes:
        total = sum(operand.dimensions[axis] for operand in operands)
        check.gives(result.element_type, (*before, total, *after))


def pad(check: Check) -> None:
    operand, _ = check.arrays()
    check.operand(1, operand.element_type, ())
    paddings = check.op._get(attributes.PADDING)
    check.count("padding", paddings, operand.rank)
    check.that(all(axis.interior >= 0 for axis in paddings), "interior padding cannot be negative")
    sizes = (
        size if size == Shape.UNBOUNDED else low + size + max(size - 1, 0) * interior + high
        for size, (low, high, interior) in zip(operand.dimensions, paddings, strict=True)
    )
    check.gives(operand.element_type, sizes)


def get_dimension_size(check: Check) -> None:
    check.axes("dimensions", check.arrays()[0].rank, 1)
    check.gives(PrimitiveType.S32, ())


def set_dimension_size(check: Check) -> None:
    check.axes("dimensions", check.arrays()[0].rank, 1)
    check.operand(1, PrimitiveType.S32, ())
    unchanged(check)


def tuple_(check: Check) -> None:
    check.same("the result", check.result, Shape.from_elements(check.operands))


def get_tuple_element(check: Check) -> None:
    (operand,), index = check.operands, check.op.integer("index")
    if not 0 <= index < len(operand.elements):
        raise check.op._error(f"{operand} has no member {index}")
    check.same("the result", check.result, operand.elements[index])


def call(check: Check) -> None:
    key = "calls" if check.op.opcode == "fusion" else "to_apply"
    check.calls(check.op.callee(key), check.operands, check.result)


def while_(check: Check) -> None:
    unchanged(check)
    check.calls(check.op.callee("body"), check.operands, check.result)
    check.calls(check.op.callee("condition"), check.operands, Shape(PRED))


def conditional(check: Check) -> None:
    (choice, *arguments), branches = check.operands, check.op.branches
    is_binary = choice.element_type is PRED and len(branches) == 2
    check.operand(0, PRED if is_binary else PrimitiveType.S32, ())
    check.count("the list of branches", branches, len(arguments))
    for branch, argument in zip(branches, arguments, strict=True):
        check.calls(branch, [argument], check.result)


def token(check: Check) -> None:
    check.same("the result", check.result, Shape(PrimitiveType.TOKEN))


def _carried(check: Check, shape: Shape) -> Shape:
    """Return the shape of the data in a transfer's state."""
    check.that(shape.elements, "a transfer's state must be a tuple that begins with its data")
    return shape.elements[0]


def start_transfer(check: Check) -> None:
    check.same("the data", _carried(check, check.result), check.operands[0])


def copy_start(check: Check) -> None:
    members = check.result.elements
    check.that(len(members) > 1, f"the state must begin with the data twice; got {check.result}")
    for member in members[:2]:
        check.same("the data", member, check.operands[0])


def recv(check: Check) -> None:
    _carried(check, check.result)


def recv_done(check: Check) -> None:
    data = _carried(check, check.operands[0])
    # Before there were tokens, the result was the data alone.
    if check.result.without_layout() != data.without_layout():
        check.same("the data", _carried(check, check.result), data)


def copy_done(check: Check) -> None:
    check.same("the result", check.result, _carried(check, check.operands[0]))


def outfeed(check: Check) -> None:
    data = check.operands[0]
    check.same("outfeed_shape", check.op._get(attributes.OUTFEED_SHAPE, data), data)


def custom_call(check: Check) -> None:
    key = "operand_layout_constraints"
    if key in check.op.attributes:
        shapes = check.op._get(attributes.LAYOUT_CONSTRAINTS)
        check.count(key, shapes, len(check.operands))
        for shape, operand in zip(shapes, check.op.operands, strict=True):
            check.same(f"the constraint on %{operand.name}", shape, operand.shape)
