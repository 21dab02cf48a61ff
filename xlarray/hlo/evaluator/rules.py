"""Each opcode has one rule. A new opcode is a new row.

A rule reads an instruction's attributes, once, and gives the kernel that computes its value. The
module's shapes have been verified by then.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from xlarray.hlo import attributes
from xlarray.hlo.asynchronous import operands_path, result_path, synchronous
from xlarray.hlo.devices import DeviceCounts, device_counts
from xlarray.hlo.evaluator.machine import control
from xlarray.hlo.evaluator.machine.arrays import Array, converted, reshaped
from xlarray.hlo.evaluator.machine.bodies import Arrays, Body
from xlarray.hlo.evaluator.machine.program import (
    Consuming,
    Kernel,
    Passing,
    SlotProgram,
    Teamed,
    applied,
)
from xlarray.hlo.evaluator.machine.teams import Run, Team, Trade
from xlarray.hlo.evaluator.machine.values import Value, load, map_leaves, zeros
from xlarray.hlo.evaluator.operations import (
    collectives,
    elementwise,
    fourier,
    indexing,
    lanes,
    library_products,
    linear_algebra,
    movement,
    products,
    random_bits,
    scans,
    sorting,
)
from xlarray.hlo.evaluator.operations.elementwise import Function
from xlarray.hlo.evaluator.operations.reductions import reduce
from xlarray.hlo.evaluator.operations.windows import reduce_window, select_and_scatter
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.literal.literal import unwrap
from xlarray.shape.element_types import PrimitiveType


class Context(Protocol):
    module: Module

    def kernel(self, op: Instruction) -> Kernel:
        """Prepare the kernel of any instruction."""

    def program(self, computation: Computation) -> SlotProgram:
        """Prepare a computation that runs as its caller does, on values or on lanes."""

    def inner(self, computation: Computation) -> SlotProgram:
        """Prepare a computation that runs on one device's values, and that no observer sees."""

    def body(self, computation: Computation) -> Body:
        """Prepare a computation on scalars to run on whole arrays."""

    def plain_kernel(self, op: Instruction) -> Kernel:
        """Prepare an instruction's kernel for values, even if its computation runs on lanes."""

    def custom_call(self, op: Instruction) -> Kernel: ...


Prepare: TypeAlias = Callable[[Instruction, Context], Kernel]
Adapt: TypeAlias = Callable[[Instruction, Function], Kernel]


def _one_by_one(op: Instruction, context: Context) -> Kernel:
    return partial(lanes.one_by_one, context.plain_kernel(op), op.shape)


class KernelRule(NamedTuple):
    prepare: Prepare
    on_lanes: Prepare = _one_by_one
    """This takes the place of `prepare` inside a reducer, a comparator or the like."""


def _always(kernel: Kernel) -> Prepare:
    return lambda op, context: kernel


def _anywhere(prepare: Prepare) -> KernelRule:
    return KernelRule(prepare, prepare)


def _on_lanes(prepare: Callable[[Instruction, Context], Function], adapt: Adapt) -> KernelRule:
    return KernelRule(prepare, lambda op, context: adapt(op, prepare(op, context)))


def _shared(op: Instruction, function: Function) -> Kernel:
    """Adapt a kernel without operands, whose value is the same in every lane."""
    return lambda: map_leaves(lambda x: x[..., None], function())


def _spread(op: Instruction, function: Function) -> Kernel:
    """Adapt a kernel for which the lanes are just one more axis that it leaves alone."""
    return lambda *operands: function(*lanes.spread(*operands))


def _rearranging(op: Instruction, function: Function) -> Function:
    return lanes.rearranging(function, [operand.shape for operand in op.operands])


def _operand_type(op: Instruction) -> PrimitiveType:
    return op.operands[0].shape.element_type


def _results(op: Instruction, arrays: Arrays) -> Value:
    return tuple(arrays) if op.shape.is_tuple else arrays[0]


_first = _always(Passing(lambda value, *others: value))


# Elementwise.


def _elementwise(op: Instruction, context: Context) -> Kernel:
    if not elementwise.function_for(op.opcode, operand_type := _operand_type(op)):
        raise op._error(f"this is not defined on {operand_type}")
    return elementwise.elementwise(op.opcode, operand_type, op.shape.element_type)


def _compare(op: Instruction, context: Context) -> Kernel:
    is_total = op.string("type", "") == "TOTALORDER"
    return elementwise.comparison(_operand_type(op), op.string("direction"), is_total)


def _reduce_precision(op: Instruction, context: Context) -> Kernel:
    element_type = op.shape.element_type
    exponent, mantissa = op.integer("exponent_bits"), op.integer("mantissa_bits")
    if not element_type.is_floating or exponent < 1 or mantissa < 0:
        raise op._error(
            "this takes floats, 1 or more exponent bits and 0 or more mantissa bits; "
            f"got {element_type}, {exponent} and {mantissa}"
        )
    return elementwise.precision_reduction(element_type, exponent, mantissa)


def _select(op: Instruction, context: Context) -> Kernel:
    if not op.shape.is_array:
        raise op._error("a choice between tuples is not supported; use a conditional")
    return elementwise.select


def _convert(op: Instruction, context: Context) -> Kernel:
    return partial(converted, element_type=op.shape.element_type)


def _map(op: Instruction, context: Context) -> Kernel:
    body = context.body(op.callee("to_apply"))
    return lambda *operands: body.run(operands)[0]


# Data movement.


def _constant(op: Instruction, context: Context) -> Function:
    value = load(unwrap(op.literal))
    return lambda: value


def _iota(op: Instruction, context: Context) -> Function:
    shape = op.shape
    return partial(
        movement.iota, shape.element_type, shape.dimensions, op.integer("iota_dimension")
    )


def _bitcast(op: Instruction, context: Context) -> Kernel:
    return partial(movement.bitcast, source=op.operands[0].shape, target=op.shape)


def _bitcast_on_lanes(op: Instruction, context: Context) -> Kernel:
    source, target = op.operands[0].shape, op.shape
    if source.element_type.bits != target.element_type.bits:
        return _one_by_one(op, context)
    if not (source.rank or target.rank):
        return partial(movement.reinterpreted, element_type=target.element_type)
    if any(each.byte_size != each.without_layout().byte_size for each in (source, target)):
        return _one_by_one(op, context)
    source, target = (each.replace(element_type=PrimitiveType.S64) for each in (source, target))
    move = _rearranging(op, partial(movement.bitcast, source=source, target=target))
    return lambda x: movement.reinterpreted(move(x), op.shape.element_type)


def _bitcast_convert(op: Instruction, context: Context) -> Kernel:
    return partial(movement.bitcast_convert, element_type=op.shape.element_type)


def _bitcast_convert_on_lanes(op: Instruction, context: Context) -> Kernel:
    def run(x: Array) -> Array:
        # The last axis is the one that is split or joined.
        lanes_first = np.moveaxis(lanes.spread(x)[0], -1, 0)
        return np.moveaxis(movement.bitcast_convert(lanes_first, op.shape.element_type), 0, -1)

    return run


def _broadcast(op: Instruction, context: Context) -> Function:
    axes = op.integers("dimensions", ())
    return partial(movement.broadcast, dimensions=op.shape.dimensions, axes=axes)


def _reshape(op: Instruction, context: Context) -> Function:
    return partial(reshaped, dimensions=op.shape.dimensions)


def _transpose(op: Instruction, context: Context) -> Function:
    axes = op.integers("dimensions", ())
    return lambda x: x.transpose(axes)


def _reverse(op: Instruction, context: Context) -> Function:
    axes = op.integers("dimensions")
    return lambda x: np.flip(x, axes) if axes else x


def _slice(op: Instruction, context: Context) -> Function:
    key = [slice(*each) for each in op._get(attributes.SLICE)]
    return partial(movement.sliced, key=key)


def _dynamic_slice(op: Instruction, context: Context) -> Kernel:
    return lambda x, *indices: movement.dynamic_slice(x, indices, op.shape.dimensions)


def _dynamic_slice_on_lanes(op: Instruction, context: Context) -> Kernel:
    return partial(lanes.dynamic_slice, op.shape.dimensions)


def _concatenate(op: Instruction, context: Context) -> Function:
    (axis,) = op.integers("dimensions")
    return lambda *parts: movement.concatenate(parts, axis, op.shape.dimensions)


def _pad(op: Instruction, context: Context) -> Function:
    padding = op._get(attributes.PADDING)
    return partial(movement.pad, padding=padding)


def _dimension_size(op: Instruction, context: Context) -> Kernel:
    (axis,) = op.integers("dimensions")
    return lambda x: converted(np.array(x.shape[axis]), PrimitiveType.S32)


# Products, reductions and indexing.


def _dot(op: Instruction, context: Context, dot: Function = products.dot) -> Kernel:
    left, right = products.dot_side(op, "lhs"), products.dot_side(op, "rhs")
    return partial(dot, left=left, right=right, element_type=op.shape.element_type)


def _convolution(op: Instruction, context: Context) -> Kernel:
    groups = op.integer("feature_group_count", 1), op.integer("batch_group_count", 1)
    if min(groups) > 1:
        raise op._error("there can be feature groups or batch groups, but not both")
    axes, window = op._get(attributes.DIM_LABELS), op.window
    return lambda x, y: products.convolution(x, y, axes, window, *groups, op.shape.element_type)


def _reduce(op: Instruction, context: Context) -> Function:
    count, axes = len(op.operands) // 2, op.integers("dimensions", ())
    body = context.body(op.callee("to_apply"))
    return lambda *xs: _results(op, reduce(xs[:count], xs[count:], axes, body))


def _reduce_window(op: Instruction, context: Context) -> Function:
    count, window = len(op.operands) // 2, op.window
    combine = context.body(op.callee("to_apply")).combine
    return lambda *xs: _results(op, reduce_window(xs[:count], xs[count:], window, combine))


def _select_and_scatter(op: Instruction, context: Context) -> Kernel:
    keeps, body = (context.body(op.callee(key)) for key in ("select", "scatter"))
    return partial(select_and_scatter, window=op.window, keeps=keeps, body=body)


def _indexing(op: Instruction, keys: str) -> indexing.Indexing:
    window, collapsed, indexed, batching, paired = (op.integers(key, ()) for key in keys.split())
    vector_axis = op.integer("index_vector_dim")
    return indexing.Indexing(window, collapsed, indexed, batching, paired, vector_axis)


def _gather(op: Instruction, context: Context, gather: Function = indexing.gather) -> Kernel:
    numbers = _indexing(
        op,
        "offset_dims collapsed_slice_dims start_index_map "
        "operand_batching_dims start_indices_batching_dims",
    )
    sizes = op.integers("slice_sizes")
    if 0 in sizes and op.shape.element_count:
        raise op._error("its slices are empty, so they cannot fill the result")
    return partial(gather, numbers=numbers, sizes=sizes, dimensions=op.shape.dimensions)


def _scatter(op: Instruction, context: Context, scatter: Function = indexing.scatter) -> Kernel:
    numbers = _indexing(
        op,
        "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
        "input_batching_dims scatter_indices_batching_dims",
    )
    body = context.body(op.callee("to_apply"))
    return Consuming(lambda operands: _results(op, scatter(operands, numbers, body)))


def _sort(op: Instruction, context: Context) -> Function:
    (axis,), comparator = op.integers("dimensions"), context.body(op.callee("to_apply"))
    return lambda *operands: _results(op, sorting.sort(operands, axis, comparator))


def _top_k(op: Instruction, context: Context) -> Kernel:
    if _operand_type(op).is_complex:
        raise op._error("complex numbers have no order")
    return partial(sorting.top_k, k=op.integer("k"), is_largest=op.flag("largest", True))


# Tuples and control flow.


def _member(op: Instruction, context: Context) -> Kernel:
    index = op.integer("index")
    return Passing(lambda value: value[index])


def _call(op: Instruction, context: Context) -> Kernel:
    callee = op.callee("calls" if op.opcode == "fusion" else "to_apply")
    return Teamed(context.program(callee).start)


def _loop(op: Instruction, context: Context, loop: Function) -> Function:
    condition, body = (context.program(op.callee(key)) for key in ("condition", "body"))
    return partial(loop, condition=condition, body=body)


def _while(op: Instruction, context: Context) -> Kernel:
    return Teamed(_loop(op, context, control.loop))


def _conditional(op: Instruction, context: Context) -> Kernel:
    return Teamed(partial(control.conditional, branches=[*map(context.program, op.branches)]))


def _conditional_on_lanes(op: Instruction, context: Context) -> Kernel:
    branches = [*map(context.program, op.branches)]
    return lambda *operands: lanes.conditional(operands, branches, op.shape)


def _custom_call_on_lanes(op: Instruction, context: Context) -> Kernel:
    kernel = context.plain_kernel(op)
    is_annotation = isinstance(kernel, Passing) and op.operands and op.shape.is_array
    return kernel if is_annotation else _one_by_one(op, context)


# Collectives, and asynchronous operations.


def _among_groups(trade: Callable[[Instruction, Context], Trade]) -> KernelRule:
    def prepare(op: Instruction, context: Context) -> Kernel:
        return collectives.among_groups(op, device_counts(context.module), trade(op, context))

    return KernelRule(prepare)


def _with_devices(kernel: Callable[[Instruction, DeviceCounts], Kernel]) -> KernelRule:
    return KernelRule(lambda op, context: kernel(op, device_counts(context.module)))


def _axis(op: Instruction) -> int:
    return op.integers("dimensions")[0]


def _all_reduce(op: Instruction, context: Context) -> Trade:
    return collectives.all_reduce(op, context.body(op.callee("to_apply")))


def _reduce_scatter(op: Instruction, context: Context) -> Trade:
    return collectives.reduce_scatter(op, context.body(op.callee("to_apply")), _axis(op))


def _all_to_all(op: Instruction, context: Context) -> Trade:
    return collectives.all_to_all(_axis(op) if "dimensions" in op.attributes else None)


def _start(op: Instruction, context: Context) -> Kernel:
    """Do all the work at the start. The rest of the state is bookkeeping, and is left as zeros."""
    work = context.kernel(synchronous(op))
    if not (kept := operands_path(op)):
        return work

    def run(operands: list[Value], team: Team) -> Run:
        state = list(zeros(op.shape))
        is_alone = len(operands) == 1 and op.shape.elements[kept[0]].is_array
        state[kept[0]] = operands[0] if is_alone else tuple(operands)
        state[result_path(op)[0]] = yield from applied(work, operands, team)
        return tuple(state)

    return Teamed(run)


def _done(op: Instruction, context: Context) -> Kernel:
    path = result_path(op)
    return Passing(lambda state: state[path[0]] if path else state)


STAGES = {"start": KernelRule(_start), "update": _anywhere(_first), "done": _anywhere(_done)}
RULES: dict[str, KernelRule] = {
    **dict.fromkeys(elementwise.FUNCTIONS, _anywhere(_elementwise)),
    "clamp": _anywhere(lambda op, context: elementwise.clamping(op.shape.element_type)),
    "compare": _anywhere(_compare),
    "convert": _anywhere(_convert),
    "map": _anywhere(_map),
    "reduce-precision": _anywhere(_reduce_precision),
    "select": _anywhere(_select),
    # Data movement. A value has no layout, so a copy has nothing to do.
    "bitcast": KernelRule(_bitcast, _bitcast_on_lanes),
    "bitcast-convert": KernelRule(_bitcast_convert, _bitcast_convert_on_lanes),
    "broadcast": _on_lanes(_broadcast, _rearranging),
    "concatenate": _on_lanes(_concatenate, _rearranging),
    "constant": _on_lanes(_constant, _shared),
    "copy": _anywhere(_first),
    "dynamic-slice": KernelRule(_dynamic_slice, _dynamic_slice_on_lanes),
    "dynamic-update-slice": KernelRule(
        _always(Consuming(movement.dynamic_update_slice)), _always(lanes.dynamic_update_slice)
    ),
    "get-dimension-size": _anywhere(_dimension_size),
    "iota": _on_lanes(_iota, _shared),
    "pad": _on_lanes(_pad, _rearranging),
    "parameter": _anywhere(_first),
    "reshape": _on_lanes(_reshape, _rearranging),
    "reverse": _on_lanes(_reverse, _rearranging),
    "slice": _on_lanes(_slice, _rearranging),
    "transpose": _on_lanes(_transpose, _rearranging),
    # Products, reductions and indexing.
    "cholesky": KernelRule(lambda op, context: linear_algebra.cholesky(op)),
    "convolution": KernelRule(_convolution),
    "dot": KernelRule(_dot, partial(_dot, dot=lanes.dot)),
    "fft": KernelRule(lambda op, context: fourier.transform(op)),
    "gather": KernelRule(_gather, partial(_gather, gather=lanes.gather)),
    "ragged-dot": KernelRule(lambda op, context: library_products.ragged_dot(op)),
    "reduce": _on_lanes(_reduce, _spread),
    "reduce-window": _on_lanes(_reduce_window, _spread),
    "rng-bit-generator": KernelRule(lambda op, context: random_bits.bit_generator(op)),
    "scan": KernelRule(lambda op, context: scans.scan(op, context.inner(op.callee("to_apply")))),
    "scatter": KernelRule(_scatter, partial(_scatter, scatter=lanes.scatter)),
    "select-and-scatter": KernelRule(_select_and_scatter),
    "sort": _on_lanes(_sort, _spread),
    "topk": KernelRule(_top_k),
    "triangular-solve": KernelRule(lambda op, context: linear_algebra.triangular_solve(op)),
    # Collectives.
    "all-gather": _among_groups(lambda op, context: collectives.all_gather(_axis(op))),
    "all-reduce": _among_groups(_all_reduce),
    "all-to-all": _among_groups(_all_to_all),
    "collective-broadcast": _with_devices(collectives.collective_broadcast),
    "collective-permute": _with_devices(collectives.collective_permute),
    "partition-id": _with_devices(collectives.device_id),
    "ragged-all-to-all": _among_groups(lambda op, context: collectives.ragged_all_to_all(op)),
    "reduce-scatter": _among_groups(_reduce_scatter),
    "replica-id": _with_devices(collectives.device_id),
    # Tuples and control flow.
    "add-dependency": _anywhere(_first),
    "after-all": _anywhere(_always(Passing(lambda *tokens: None))),
    "call": _anywhere(_call),
    "conditional": KernelRule(_conditional, _conditional_on_lanes),
    "custom-call": KernelRule(lambda op, context: context.custom_call(op), _custom_call_on_lanes),
    "domain": _anywhere(_first),
    "fusion": _anywhere(_call),
    "get-tuple-element": _anywhere(_member),
    "opt-barrier": _anywhere(_first),
    "tuple": _anywhere(_always(Passing(lambda *members: members))),
    "while": KernelRule(_while, partial(_loop, loop=lanes.loop)),
}
