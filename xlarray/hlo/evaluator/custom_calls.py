"""Run the user's custom calls, and those that JAX and XLA's own passes leave in a module."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from xlarray.errors import InvalidTypeError
from xlarray.hlo.analysis.trees import arrays
from xlarray.hlo.evaluator.machine.arrays import Array, copied
from xlarray.hlo.evaluator.machine.program import Kernel, Passing
from xlarray.hlo.evaluator.machine.values import Value, accept, map_leaves, zeros
from xlarray.hlo.evaluator.operations import (
    arithmetic,
    library_products,
    linear_algebra,
    random_bits,
    shard_maps,
    sorting,
)
from xlarray.hlo.evaluator.operations.blockwise import computed
from xlarray.hlo.evaluator.rules import Context, Prepare
from xlarray.hlo.ir import Instruction
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.arguments import brief, check_callable
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

CustomCalls: TypeAlias = Mapping[str, Callable[..., Any]]


def target_of(op: Instruction) -> str:
    return op.string("custom_call_target")


def check_custom_calls(functions: object) -> None:
    if not isinstance(functions, Mapping):
        raise InvalidTypeError(f"custom_calls maps targets to functions; got {brief(functions)}")
    for target, function in functions.items():
        check_callable(function, f"the custom call {brief(target)}")


def call_user(op: Instruction, function: Callable[..., Any], *operands: Value) -> Value:
    result = function(op, *map_leaves(_read_only, operands))
    if result is None and op.shape.is_tuple and not op.shape.elements:
        return ()
    what = f"the result of the custom call {brief(target_of(op))} in %{op.name}"
    # The function may keep the array that it returns, and write to it the next time.
    return map_leaves(copied, accept(result, op.shape, what))


def _read_only(x: Array) -> Array:
    view = x.view()
    view.flags.writeable = False
    return view


def _annotation(op: Instruction, context: Context) -> Kernel:
    check = Check(op)
    check.count("the list of operands", op.operands, 1)
    check.same("the result", op.shape, op.operands[0].shape)
    return Passing(lambda value: value)


def _top_k(op: Instruction, context: Context) -> Kernel:
    check = Check(op)
    check.count("the list of operands", op.operands, 1)
    (operand,), (values, indices) = check.arrays(), check.results(2)
    element_type, k = operand.element_type, values.dimensions[-1] if values.rank else 0
    fits = op.shape.is_tuple and operand.rank and k <= operand.dimensions[-1]
    check.that(fits and not element_type.is_complex, f"the last axis of {operand} has no top {k}")
    check.array("the values", values, element_type, (*operand.dimensions[:-1], k))
    check.array("the indices", indices, PrimitiveType.S32, values.dimensions)
    if not op.called:
        return partial(sorting.top_k, k=k, is_largest=True)
    comparator = op.called[0]
    parameters = [Shape(element_type)] * 2
    if len(comparator.parameters) > 2:
        parameters += [Shape(PrimitiveType.S32)] * 2
    check.calls(comparator, parameters, Shape(PrimitiveType.PRED))
    return partial(sorting.top_k_by, k=k, comparator=context.body(comparator))


def _threefry(op: Instruction, context: Context) -> Kernel:
    check = Check(op)
    check.count("the list of operands", op.operands, 4)
    for array in *check.arrays(), *check.results(2):
        check.array("each array", array, PrimitiveType.U32, check.operands[0].dimensions)
    return lambda *words: random_bits.threefry(words[:2], words[2:])


def _special_function(
    op: Instruction, context: Context, function: Callable[[Array], Any]
) -> Kernel:
    _annotation(op, context)  # This checks that the result is like the one operand
    Check(op).that(op.shape.element_type.is_floating, "it takes floats")
    return lambda x: computed(function, [x], [PrimitiveType.F64], op.shape.element_type)


def _nothing(op: Instruction, context: Context) -> Kernel:
    return Passing(lambda *operands: zeros(op.shape))


def _lapack(op: Instruction, context: Context) -> Kernel:
    return linear_algebra.lapack(op, linear_algebra.LAPACK[target_of(op)])


_BUILT_IN: dict[str, Prepare] = {
    "AllocateBuffer": _nothing,
    "TopK": _top_k,
    "cpu_digamma_ffi": partial(_special_function, function=arithmetic.digamma),
    "cpu_lgamma_ffi": partial(_special_function, function=arithmetic.log_gamma),
    "cu_threefry2x32_ffi": _threefry,
    **dict.fromkeys(linear_algebra.LAPACK, _lapack),
    **dict.fromkeys(
        ("__cublas$gemm", "__cublas$lt$matmul"), lambda op, context: library_products.gemm(op)
    ),
    **dict.fromkeys(
        (*shard_maps.ENTERING, *shard_maps.LEAVING),
        lambda op, context: shard_maps.edge(op, context.module),
    ),
    # These say where or how a value is kept, and pass it on.
    "LayoutConstraint": _annotation,
    "MoveToDevice": _annotation,
    "MoveToHost": _annotation,
    "Sharding": _annotation,
    "annotate_device_placement": _annotation,
    "xla.sdy.FuncResultSharding": _annotation,
    "xla.sdy.PropagationBarrier": _annotation,
    "xla.sdy.ShardingGroup": _nothing,
}


def is_debug_callback(op: Instruction) -> bool:
    """Tell whether this is a Python callback that returns nothing, such as `jax.debug.print`."""
    target = target_of(op)
    return (
        target.startswith("xla_") and target.endswith("pu_callback") and not any(arrays(op.shape))
    )


def built_in(op: Instruction) -> Prepare | None:
    return _nothing if is_debug_callback(op) else _BUILT_IN.get(target_of(op))
