"""Shape rules for collectives, and for the stages of asynchronous operations."""

from collections.abc import Callable

from xlarray.hlo.asynchronous import operands_path, result_shape, stage_of
from xlarray.hlo.devices import device_groups
from xlarray.hlo.shape_rules.basic import ShapeRule
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape


def _when_strict(rule: ShapeRule) -> ShapeRule:
    """Skip a rule in lenient checks: a pass that does not run a collective need not refuse it."""
    return lambda check: None if check.is_lenient else rule(check)


def _group_size(check: Check, may_differ: bool = False) -> int | None:
    """Check the groups and return their size, or None if the module counts only one device."""
    groups = device_groups(check.op, check.devices)
    members = [device for group in groups for device in group]
    check.that(len(set(members)) == len(members), "a device may be in only one group, and once")
    sizes = set(map(len, groups))
    check.that(may_differ or len(sizes) == 1, "its groups must have one size")
    return None if check.devices.total == 1 else max(sizes)


def _resized(check: Check, scale: Callable[[int, int], int]) -> None:
    """Check that each result is its operand with one axis scaled by the size of a group."""
    operands, count = check.arrays(), _group_size(check)
    for operand, result in zip(operands, check.results(len(operands)), strict=True):
        (axis,) = check.axes("dimensions", operand.rank, 1)
        sizes = list(operand.dimensions)
        sizes[axis] = scale(sizes[axis], count) if count and check.has_sizes else Shape.UNBOUNDED
        check.array("the result", result, operand.element_type, sizes)


def _share(check: Check, size: int, count: int) -> int:
    check.that(size % count == 0, f"an axis of {size} cannot be split among {count} devices")
    return size // count


def _reduces(check: Check) -> None:
    """Check the reducer alone, since XLA lets one reducer serve operands of several types."""
    callee = check.op.callee("to_apply")
    element_type = callee.root.shape.element_type
    check.that(callee.root.shape.is_array, f"the root of %{callee.name} must be a scalar")
    check.applies("to_apply", [element_type, element_type], [element_type])


def _unchanged(check: Check) -> None:
    operands = check.arrays()
    for result, operand in zip(check.results(len(operands)), operands, strict=True):
        check.same("the result", result, operand)


def all_reduce(check: Check) -> None:
    _unchanged(check)
    if not check.is_lenient:
        _group_size(check, may_differ=True)
        _reduces(check)


@_when_strict
def all_gather(check: Check) -> None:
    _resized(check, lambda size, count: size * count)


@_when_strict
def reduce_scatter(check: Check) -> None:
    _resized(check, lambda size, count: _share(check, size, count))
    _reduces(check)


@_when_strict
def all_to_all(check: Check) -> None:
    """An all-to-all splits one array along an axis, or has an operand for each group member."""
    _unchanged(check)
    count, first = _group_size(check), check.operands[0]
    if "dimensions" in check.op.attributes:
        check.count("the list of operands", check.operands, 1)
        (axis,) = check.axes("dimensions", first.rank, 1)
        _share(check, first.dimensions[axis], count if count and check.has_sizes else 1)
        return
    check.count("the list of operands", check.operands, count or len(check.operands))
    for number in range(len(check.operands)):
        check.operand(number, first.element_type, first.dimensions)


@_when_strict
def ragged_all_to_all(check: Check) -> None:
    check.count("the list of operands", check.operands, 6)
    data, output, *lists = check.arrays()
    check.that(data.rank and output.rank, "its data and its output must have rows")
    check.operand(0, output.element_type, (Shape.UNBOUNDED, *output.dimensions[1:]))
    check.same("the result", check.result, output)
    count, first = _group_size(check) or 1, lists[0]
    is_list = first.rank == 1 and first.element_type.is_integer and first.dimensions[0] % count == 0
    check.that(is_list, "its offsets and sizes must be lists with as many entries for each device")
    for number in range(3, 6):
        check.operand(number, first.element_type, first.dimensions)


@_when_strict
def collective_broadcast(check: Check) -> None:
    _group_size(check, may_differ=True)
    if not check.op.flag("has_dynamic_root"):
        _unchanged(check)


@_when_strict
def collective_permute(check: Check) -> None:
    pairs = device_groups(check.op, check.devices)
    if "slice_sizes" in check.op.attributes:  # it writes parts of its second operand
        return
    _unchanged(check)
    check.that(len({target for _, target in pairs}) == len(pairs), "a device may receive only once")


@_when_strict
def device_id(check: Check) -> None:
    check.gives(PrimitiveType.U32, ())


@_when_strict
def state(check: Check) -> None:
    """Check a start or a done against its state. The wrapped operation has a rule of its own."""
    op = check.op
    if stage_of(op.opcode) == "done":
        check.same("the result", op.shape, result_shape(op, check.operands[0]))
    elif stage_of(op.opcode) == "start" and (path := operands_path(op)):
        result_shape(op, op.shape)
        kept = op.shape.elements[path[0]]
        if "slice_sizes" not in op.attributes:
            is_alone = len(check.operands) == 1 and not kept.is_tuple
            given = check.operands[0] if is_alone else Shape.from_elements(check.operands)
            check.same("the state's operands", kept, given)
