"""The table of opcodes. A new opcode is a new row."""

import difflib
import functools
from collections.abc import Callable
from enum import Enum, auto
from fractions import Fraction
from typing import Any, NamedTuple

from xlarray.hlo import attributes as has
from xlarray.hlo.asynchronous import stage_of
from xlarray.hlo.attributes.attribute import Attribute, Attributes
from xlarray.hlo.shape_rules import basic as shapes
from xlarray.hlo.shape_rules import collectives
from xlarray.hlo.shape_rules import contractions as contraction
from xlarray.hlo.shape_rules.basic import PRED, ShapeRule, elementwise, unchecked
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class LayoutFamily(Enum):
    """A family says how an opcode relates the layouts of its operands and its result."""

    FREE = auto()
    """Any layouts will do."""
    SAME = auto()
    """The result and every operand of its rank share a layout."""
    PAIRED = auto()
    """Operand i and result i share a layout."""
    PASSING = auto()
    """The first operand, which may be a tuple, and the result share their layouts."""
    MOVING = auto()
    """Any layouts will do, and some of them move no bytes."""
    FORWARDING = auto()
    """No buffer is made or read."""
    ROW_MAJOR = auto()
    CALL = auto()
    WHILE = auto()
    CONDITIONAL = auto()
    INFEED = auto()
    OUTFEED = auto()
    CHANNEL = auto()
    CONTINUING = auto()
    """An update or a done takes its start's state as it is."""


class Opcode(NamedTuple):
    operands: range
    """The numbers of operands that it accepts."""
    shape_rule: ShapeRule
    family: LayoutFamily
    attributes: Attributes = ()
    """Its own attributes, without its callees and those that any instruction may have."""
    has_effect: bool = False
    """Whether it has to run even if nothing uses its result."""
    is_kernel: bool = False
    """Whether back ends commonly have a routine for it that dictates its layouts."""
    is_elementwise: bool = False
    sent_share: Callable[[int], Fraction] | None = None
    """Maps the size of a ring to what each device sends, as a multiple of the result's bytes."""

    @property
    def is_collective(self) -> bool:
        return self.sent_share is not None


def _count(least: int, most: int | None = None) -> range:
    return range(least, (least if most is None else most) + 1)


def _from(least: int) -> range:
    return range(least, 2**31)


def _each(names: str, row: Opcode) -> dict[str, Opcode]:
    return dict.fromkeys(names.split(), row)


def _elementwise(
    names: str, count: int, rule: ShapeRule, *attributes: Attribute[Any]
) -> dict[str, Opcode]:
    return _each(
        names, Opcode(_count(count), rule, LayoutFamily.SAME, attributes, is_elementwise=True)
    )


def _kernel(
    operands: range, rule: ShapeRule, family: LayoutFamily, *attributes: Attribute[Any]
) -> Opcode:
    return Opcode(operands, rule, family, attributes, is_kernel=True)


def _row_major(operands: range, rule: ShapeRule, *attributes: Attribute[Any]) -> Opcode:
    return Opcode(operands, rule, LayoutFamily.ROW_MAJOR, attributes)


def _effect(
    operands: range, rule: ShapeRule, family: LayoutFamily, *attributes: Attribute[Any]
) -> Opcode:
    return Opcode(operands, rule, family, attributes, has_effect=True)


def _collective(
    rule: ShapeRule, sent_share: Callable[[int], Fraction], *attributes: Attribute[Any]
) -> Opcode:
    row = _effect(_from(1), rule, LayoutFamily.ROW_MAJOR, *attributes)
    return row._replace(sent_share=sent_share)


def _all_but_its_own(devices: int) -> Fraction:
    return Fraction(devices - 1, devices)


def _whole(devices: int) -> Fraction:
    return Fraction(1 if devices > 1 else 0)


def _complex_of(element_type: PrimitiveType) -> PrimitiveType:
    return PrimitiveType.C128 if element_type is PrimitiveType.F64 else PrimitiveType.C64


UNKNOWN = _effect(
    _from(0), unchecked, LayoutFamily.ROW_MAJOR, has.OPTIONAL_DIMENSIONS, *has.COLLECTIVE
)
"""This row stands in for any opcode that is not in the table."""

OPCODES: dict[str, Opcode] = {
    **_elementwise("negate sign", 1, elementwise()),
    **_elementwise("reduce-precision", 1, elementwise(), *has.REDUCE_PRECISION),
    **_elementwise(
        "abs imag real", 1, elementwise(gives=lambda element_type: element_type.real_type)
    ),
    **_elementwise(
        "acos acosh asin asinh atanh cbrt cosh cosine exp2 exponential exponential-minus-one log "
        "log2 log-plus-one logistic rsqrt sine sinh sqrt tan tanh",
        1,
        elementwise("floating or complex"),
    ),
    **_elementwise(
        "ceil erf floor round-nearest-afz round-nearest-even", 1, elementwise("floating")
    ),
    **_elementwise("is-finite", 1, elementwise("floating", lambda element_type: PRED)),
    **_elementwise("count-leading-zeros popcnt", 1, elementwise("integer")),
    **_elementwise("not", 1, elementwise("integer or pred")),
    **_elementwise(
        "add divide maximum minimum multiply power remainder subtract", 2, elementwise()
    ),
    **_elementwise("atan2", 2, elementwise("floating or complex")),
    **_elementwise("complex", 2, elementwise("floating", _complex_of)),
    **_elementwise("and or xor", 2, elementwise("integer or pred")),
    **_elementwise(
        "mulhi shift-left shift-right-arithmetic shift-right-logical", 2, elementwise("integer")
    ),
    **_elementwise("compare", 2, shapes.compare, *has.COMPARE),
    **_elementwise("convert", 1, shapes.convert),
    **_elementwise("stochastic-convert", 2, shapes.convert),
    **_elementwise("bitcast-convert", 1, shapes.bitcast_convert),
    **_elementwise("fma", 3, elementwise()),
    **_elementwise("select", 3, shapes.select),
    **_elementwise("clamp", 3, shapes.clamp),
    "map": Opcode(_from(1), shapes.map_, LayoutFamily.SAME, (has.DIMENSIONS,), is_elementwise=True),
    # Data movement.
    "concatenate": Opcode(_from(1), shapes.concatenate, LayoutFamily.SAME, (has.DIMENSIONS,)),
    "dynamic-slice": Opcode(
        _from(1), shapes.dynamic_slice, LayoutFamily.SAME, (has.DYNAMIC_SLICE_SIZES,)
    ),
    "dynamic-update-slice": Opcode(_from(2), shapes.dynamic_update_slice, LayoutFamily.SAME),
    "pad": Opcode(_count(2), shapes.pad, LayoutFamily.SAME, (has.PADDING,)),
    "reverse": Opcode(_count(1), shapes.reverse, LayoutFamily.SAME, (has.DIMENSIONS,)),
    "slice": Opcode(_count(1), shapes.slice_, LayoutFamily.SAME, (has.SLICE,)),
    "copy": Opcode(_count(1), shapes.unchanged, LayoutFamily.MOVING),
    "reshape": Opcode(_count(1), shapes.reshape, LayoutFamily.MOVING, (has.INFERRED_DIMENSION,)),
    "transpose": Opcode(_count(1), shapes.transpose, LayoutFamily.MOVING, (has.DIMENSIONS,)),
    "bitcast": Opcode(_count(1), shapes.bitcast, LayoutFamily.MOVING),
    "broadcast": Opcode(_count(1), shapes.broadcast, LayoutFamily.FREE, (has.DIMENSIONS,)),
    "constant": Opcode(_count(0), unchecked, LayoutFamily.FREE),
    "iota": Opcode(_count(0), shapes.iota, LayoutFamily.FREE, (has.IOTA_DIMENSION,)),
    "parameter": Opcode(_count(0), unchecked, LayoutFamily.FREE, (has.REPLICATION,)),
    "dynamic-reshape": _row_major(_from(1), shapes.reshape),
    "get-dimension-size": _row_major(_count(1), shapes.get_dimension_size, has.DIMENSIONS),
    "set-dimension-size": _row_major(_count(2), shapes.set_dimension_size, has.DIMENSIONS),
    # Products, reductions and indexing.
    "reduce": Opcode(_from(2), contraction.reduce, LayoutFamily.FREE, (has.DIMENSIONS,)),
    "dot": _kernel(_count(2), contraction.dot, LayoutFamily.FREE, *has.DOT),
    "convolution": _kernel(_count(2), contraction.convolution, LayoutFamily.FREE, *has.CONVOLUTION),
    "gather": _kernel(_count(2), contraction.gather, LayoutFamily.FREE, *has.GATHER),
    "topk": _kernel(_count(1), contraction.top_k, LayoutFamily.FREE, *has.TOP_K),
    "scatter": _kernel(_from(3), contraction.scatter, LayoutFamily.PAIRED, *has.SCATTER),
    "sort": _kernel(_from(1), contraction.sort, LayoutFamily.SAME, *has.SORT),
    "reduce-window": _kernel(_from(2), contraction.reduce_window, LayoutFamily.SAME, has.WINDOW),
    "select-and-scatter": _kernel(
        _count(3), contraction.select_and_scatter, LayoutFamily.SAME, has.WINDOW
    ),
    "cholesky": _row_major(_count(1), shapes.unchanged, *has.CHOLESKY),
    "custom-call": _row_major(_from(0), shapes.custom_call, *has.CUSTOM_CALL),
    "fft": _row_major(_from(1), unchecked, *has.FFT),
    "ragged-dot": _row_major(_from(2), unchecked, *has.RAGGED_DOT),
    "scaled-dot": _row_major(_from(2), unchecked, *has.DOT),
    "scan": _row_major(_from(1), unchecked, *has.SCAN),
    "triangular-solve": _row_major(_from(1), unchecked, *has.TRIANGULAR_SOLVE),
    **_each(
        "batch-norm-grad batch-norm-inference batch-norm-training",
        _row_major(_from(1), unchecked, *has.BATCH_NORM),
    ),
    # Random numbers.
    "rng": _effect(_from(0), unchecked, LayoutFamily.ROW_MAJOR, has.DISTRIBUTION),
    "rng-bit-generator": _row_major(_from(1), unchecked, has.RNG_ALGORITHM),
    "rng-get-and-update-state": _effect(_from(0), unchecked, LayoutFamily.ROW_MAJOR, has.DELTA),
    # Tuples and control flow.
    "tuple": Opcode(_from(0), shapes.tuple_, LayoutFamily.FORWARDING),
    "get-tuple-element": Opcode(
        _count(1), shapes.get_tuple_element, LayoutFamily.FORWARDING, (has.INDEX,)
    ),
    "domain": Opcode(_count(1), shapes.unchanged, LayoutFamily.PASSING, (has.DOMAIN,)),
    "opt-barrier": Opcode(_count(1), shapes.unchanged, LayoutFamily.PASSING),
    "add-dependency": Opcode(_count(2), shapes.unchanged, LayoutFamily.PASSING),
    "after-all": Opcode(_from(0), shapes.token, LayoutFamily.FREE),
    "call": Opcode(_from(0), shapes.call, LayoutFamily.CALL, has.CALL),
    "fusion": Opcode(_from(0), shapes.call, LayoutFamily.CALL, has.FUSION),
    "while": Opcode(_count(1), shapes.while_, LayoutFamily.WHILE),
    "conditional": Opcode(_from(2), shapes.conditional, LayoutFamily.CONDITIONAL),
    # Communication. Older dumps have no tokens.
    "infeed": _effect(_count(0, 1), unchecked, LayoutFamily.INFEED, has.INFEED_CONFIG),
    "outfeed": _effect(_count(1, 2), shapes.outfeed, LayoutFamily.OUTFEED, *has.OUTFEED),
    "send": _effect(_count(1, 2), shapes.start_transfer, LayoutFamily.CHANNEL, *has.TRANSFER),
    "send-done": _effect(_count(1), unchecked, LayoutFamily.CHANNEL, *has.TRANSFER),
    "recv": _effect(_count(0, 1), shapes.recv, LayoutFamily.CHANNEL, *has.TRANSFER),
    "recv-done": _effect(_count(1), shapes.recv_done, LayoutFamily.CHANNEL, *has.TRANSFER),
    "all-gather": _collective(
        collectives.all_gather, _all_but_its_own, *has.COLLECTIVE, has.DIMENSIONS
    ),
    "all-reduce": _collective(
        collectives.all_reduce, lambda devices: 2 * _all_but_its_own(devices), *has.COLLECTIVE
    ),
    "all-to-all": _collective(
        collectives.all_to_all, _all_but_its_own, *has.COLLECTIVE, has.OPTIONAL_DIMENSIONS
    ),
    "collective-broadcast": _collective(
        collectives.collective_broadcast, _whole, *has.COLLECTIVE, *has.DYNAMIC_ROOT
    ),
    "collective-permute": _collective(collectives.collective_permute, _whole, *has.PERMUTE),
    "ragged-all-to-all": _collective(
        collectives.ragged_all_to_all, _all_but_its_own, *has.COLLECTIVE
    )._replace(operands=_count(6)),
    "reduce-scatter": _collective(
        collectives.reduce_scatter,
        lambda devices: Fraction(devices - 1),
        *has.COLLECTIVE,
        has.DIMENSIONS,
    ),
    **_each("partition-id replica-id", Opcode(_count(0), collectives.device_id, LayoutFamily.FREE)),
    # Asynchronous operations. `opcode_row` derives the stages of any other opcode.
    "async-start": _effect(_from(0), collectives.state, LayoutFamily.ROW_MAJOR, *has.ASYNC),
    "async-update": _effect(
        _from(1), collectives.state, LayoutFamily.CONTINUING, has.OPERAND_ALIASES
    ),
    "async-done": _effect(_count(1), collectives.state, LayoutFamily.CONTINUING),
    "copy-start": _effect(_count(1), shapes.copy_start, LayoutFamily.ROW_MAJOR, has.PREFETCH_INDEX),
    "copy-done": _effect(_count(1), shapes.copy_done, LayoutFamily.CONTINUING),
    # Opcodes that XLA has retired.
    **_elementwise("tuple-select", 3, shapes.select),
    **_elementwise(
        "equal-to greater-than greater-than-or-equal-to less-than less-than-or-equal-to "
        "not-equal-to",
        2,
        shapes.predicate,
    ),
    **_each("cross-replica-sum generate-token trace", UNKNOWN),
}

KERNELS = frozenset(name for name, row in OPCODES.items() if row.is_kernel)


@functools.lru_cache(maxsize=1024)
def opcode_row(name: str) -> Opcode:
    if row := OPCODES.get(name):
        return row
    if not is_known(name):
        return UNKNOWN
    stem, _, stage = name.rpartition("-")
    row = OPCODES[f"async-{stage}"]
    return row._replace(attributes=OPCODES[stem].attributes) if stage == "start" else row


def is_known(name: str) -> bool:
    """Tell whether an opcode has a row, or is an asynchronous stage of one, as `name-start` is."""
    return name in OPCODES or bool(stage_of(name) and name.rpartition("-")[0] in OPCODES)


def unknown_opcode(name: str) -> str:
    close = difflib.get_close_matches(name[:100], OPCODES, 1)
    hint = f"; is it {close[0]}?" if close else ""
    return f"no opcode is named {brief(name)}{hint}"
