"""`quantize` and `dequantize`. docs/reference/quantization.md gives the arithmetic."""

import math
import numbers
from typing import Any, overload
from typing import Literal as Exactly

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.codecs.scaling import Quantizer
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import reshaped
from xlarray.kernels.scaling.codecs import Codes, ScaleRule
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.moves import filled
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import (
    ARRAY_TYPES,
    PrimitiveType,
    TypeLike,
    format_of,
    primitive_type,
)
from xlarray.shape.scale_blocks import BlockLike, block_extents, scale_dimensions
from xlarray.shape.shape import Shape

CODE_TYPES = tuple(
    element_type
    for element_type in ARRAY_TYPES
    if element_type.is_signed and 1 < element_type.bits <= 8
)
_UNSIGNED_CODE_TYPES = tuple(map(primitive_type, ("u2", "u4", "u8")))
_SCALE_TYPES = tuple(map(primitive_type, ("f32", "bf16", "f16", "f8e4m3fn", "f8e8m0fnu")))
_ROUNDINGS = "floor", "nearest", "ceil"
_F32 = PrimitiveType.F32


@overload
def quantize(
    array: Any,
    element_type: TypeLike,
    *,
    block: BlockLike = ...,
    scale_type: TypeLike = ...,
    scale_rounding: str | None = ...,
    zero_points: Exactly[False] = ...,
    full_range: bool = ...,
    global_scale: Any = ...,
) -> tuple[Literal, Literal]: ...
@overload
def quantize(
    array: Any,
    element_type: TypeLike,
    *,
    block: BlockLike = ...,
    scale_type: TypeLike = ...,
    zero_points: Exactly[True],
    global_scale: Any = ...,
) -> tuple[Literal, Literal, Literal]: ...
def quantize(
    array: Any,
    element_type: TypeLike,
    *,
    block: BlockLike = None,
    scale_type: TypeLike = "f32",
    scale_rounding: str | None = None,
    zero_points: bool = False,
    full_range: bool = False,
    global_scale: Any = None,
) -> tuple[Literal, ...]:
    """Quantise an array to codes and a scale for each block, whose products approximate it.

    Args:
        array: floats.
        element_type: the codes' type, such as "s8" or "f8e4m3fn".
        block: a block's extents along the last axes, where None is a whole axis: `(128, 128)`,
            `(32,)`, or `(None,)` for rows. Without it there is one scale, a scalar.
        scale_type: the type to which scales are rounded.
        scale_rounding: for f8e8m0fnu scales. They follow the OCP MX rule, which may clip, unless
            this is "ceil".
        zero_points: make integer codes span the block's range. A third result then has the code of
            zero for each block.
        full_range: for integers, map the largest magnitude to half a step beyond the largest code.
        global_scale: a number by which every scale is multiplied before it is rounded.

    A scale maps the block's largest magnitude to the type's largest value. A block that holds a NaN
    or an infinity gets a NaN scale and codes of zero. A finite one that is too large is an error.

    >>> xl.quantize([-254.0, 100.0], "s8")
    (s8[2]{0} {-127, 50}, f32[] 2)
    """
    source = floats_of(array, "the array")
    code, kept = primitive_type(element_type), primitive_type(scale_type)
    _check_code(code, CODE_TYPES)
    rule = ScaleRule(format_of(kept), _rounding(code, kept, scale_rounding), bool(full_range))
    if code.is_floating and (zero_points or full_range):
        raise InvalidTypeError(f"zero points and the full range need integer codes; got {code}")
    if rule.rounding and global_scale is not None:
        raise InvalidValueError("f8e8m0fnu scales have the range of f32, and take no global scale")
    extents, divisor = block_extents(block, source.dimensions), _divisor(global_scale)
    counts = () if block is None else scale_dimensions(source.dimensions, extents)

    codes = Stored.uninitialised(Shape(code, source.dimensions))
    if source.size:
        quantizer = Quantizer(
            Codes(format_of(code), has_zero_points=bool(zero_points)), extents, rule
        )
        with reading(source):
            source = Band().fetch(source)
            found = quantizer.run(source, codes.buffer, divisor)
        if math.isnan(found[0].max()):
            _refuse_overflow(source, extents, np.isnan(found[0]), code, kept)
    else:
        found = np.stack([np.ones(counts, np.float32), np.zeros(counts, np.float32)])
    types = (kept, code) if zero_points else (kept,)
    planes = (Source.of_numbers(plane.reshape(counts)) for plane in found[:, None])
    pairs = zip(types, planes, strict=False)
    return wrap(codes), *(wrap(filled(Shape(kind, counts), plane)) for kind, plane in pairs)


def _refuse_overflow(
    source: Node,
    extents: tuple[int, ...],
    is_spoilt: NDArray[np.bool_],
    code: PrimitiveType,
    scale_type: PrimitiveType,
) -> None:
    """Refuse a block of finite values whose scale came out as NaN, since it overflowed."""
    is_finite = np.isfinite(Band().numbers(source))
    for axis, (size, extent) in enumerate(zip(source.dimensions, extents, strict=True)):
        is_finite = np.logical_and.reduceat(is_finite, np.arange(0, size, extent), axis)
    if len(overflowed := np.argwhere(is_finite & is_spoilt)):
        corner = [int(index) * extent for index, extent in zip(overflowed[0], extents, strict=True)]
        is_narrow = scale_type in (PrimitiveType.F16, PrimitiveType.F8E4M3FN)
        advice = 'give scale_type="f32", or ' if is_narrow else ""
        raise InvalidValueError(
            f"the block at {corner} is too large for {code} codes with {scale_type} scales; "
            f"{advice}scale the values down"
        )


def dequantize(
    values: Any,
    scales: Any,
    *,
    block: BlockLike = None,
    element_type: TypeLike = "f32",
    zero_points: Any = None,
    global_scale: Any = None,
) -> Literal:
    """Compute `(code - zero point) * (scale / global_scale)` for each code, in f32.

    Args:
        values: the codes.
        scales: one for each block.
        block: the blocks' extents, as for `quantize`.
        element_type: the floating type to which the result is converted.
        zero_points: the code of zero for each block, if it is not 0.
        global_scale: the one that `quantize` was given.

    >>> xl.dequantize(np.int8([-127, 50]), np.float32(2))
    f32[2]{0} {-254, 100}
    """
    codes, factors = node_of(values), floats_of(scales, "the scales")
    has_zero_points = zero_points is not None
    known = CODE_TYPES + _UNSIGNED_CODE_TYPES if has_zero_points else CODE_TYPES
    _check_code(codes.element_type, known)
    if not (wanted := primitive_type(element_type)).is_floating:
        raise InvalidTypeError(f"dequantised values need a floating type; got {wanted}")
    extents, divisor = block_extents(block, codes.dimensions), _divisor(global_scale)
    given = None if block is None else extents
    factors, zeros = _for_each_block(factors, "scale", codes.dimensions, given), None
    if has_zero_points:
        zeros = node_of(zero_points)
        if not (zeros.element_type.is_integer or zeros.element_type.is_floating):
            raise InvalidTypeError(f"zero points are numbers; got {zeros.element_type}")
        zeros = _for_each_block(zeros, "zero point", codes.dimensions, given)
    overall = None if divisor == 1 else Source.of_numbers(np.array(divisor, np.float32))
    decoded = Decoded(codes, Codes(codes.format), extents, factors, zeros, divisor=overall)
    with reading(*decoded.inputs):
        return wrap(filled(Shape(wanted, codes.dimensions), Band().fetch(decoded)))


def _for_each_block(
    given: Node, noun: str, sizes: tuple[int, ...], extents: tuple[int, ...] | None
) -> Node:
    counts = scale_dimensions(sizes, block_extents(extents, sizes))
    if extents is None:
        if given.size != 1:
            raise InvalidValueError(
                f"without `block` there is one {noun}; got dimensions {given.dimensions}"
            )
        return reshaped(given, (1,) * len(counts))
    if given.dimensions != counts:
        raise InvalidValueError(
            f"dimensions {sizes} in blocks of {extents} need {noun}s of dimensions {counts}; "
            f"got {given.dimensions}"
        )
    return given


def _divisor(global_scale: Any) -> float:
    if global_scale is None:
        return 1
    given = float(global_scale) if isinstance(global_scale, numbers.Real) else global_scale
    found = Band().numbers(floats_of(given, "the global scale"), None, _F32)
    if found.size != 1 or not 0 < found.item() < math.inf:
        raise InvalidValueError(
            f"the global scale is one positive number that f32 holds; got {brief(global_scale)}"
        )
    return float(found.item())


def floats_of(array: Any, name: str) -> Node:
    node = node_of(array)
    if not node.element_type.is_floating:
        raise InvalidTypeError(f"{name} must have a floating type; got {node.element_type}")
    return node


def _check_code(code: PrimitiveType, known: tuple[PrimitiveType, ...]) -> None:
    if code not in known:
        names = " ".join(map(str, known))
        raise InvalidTypeError(f"codes cannot be {code}; their types are {names}")


def _rounding(code: PrimitiveType, scale_type: PrimitiveType, rounding: object) -> str | None:
    if scale_type not in _SCALE_TYPES:
        raise InvalidTypeError(f"scales are {' '.join(map(str, _SCALE_TYPES))}; got {scale_type}")
    if scale_type is not PrimitiveType.F8E8M0FNU:
        if rounding is not None:
            raise InvalidValueError(
                f"scale_rounding is for f8e8m0fnu scales, and these are {scale_type}"
            )
        return None
    if not code.is_floating:
        raise InvalidTypeError(f"f8e8m0fnu scales need floating codes; got {code}")
    if not isinstance(rounding, str | None) or rounding not in (None, *_ROUNDINGS):
        raise InvalidValueError(
            f'scale_rounding is "floor", "nearest" or "ceil"; got {brief(rounding)}'
        )
    return rounding or "floor"
