"""`quantize` and `dequantize`. docs/quantization.md gives the arithmetic."""

from collections.abc import Iterable
from typing import Any, SupportsIndex, TypeAlias

import numpy as np

from xlarray.engine.blocks import Source
from xlarray.engine.scaling import Dequantizer, Quantizer, covering, working_format
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.kernels.formats import FLOAT32
from xlarray.literal.literal import Literal, unwrap, wrap
from xlarray.literal.moves import move
from xlarray.literal.stored import Stored, check_array
from xlarray.shape.arguments import MAX_SIZE, brief, integers
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import ARRAY_TYPES, PrimitiveType, TypeLike, primitive_type
from xlarray.shape.shape import Shape

BlockLike: TypeAlias = Iterable[SupportsIndex | None] | None

CODE_TYPES = tuple(row for row in ARRAY_TYPES if row.is_signed and 1 < row.bits <= 8)
_F32 = PrimitiveType.F32


def quantize(
    array: Any,
    element_type: TypeLike,
    *,
    block: BlockLike = None,
    scale_type: TypeLike = "f32",
    scale_rounding: str | None = None,
) -> tuple[Literal, Literal]:
    """Codes of `element_type` and one scale for each block, whose products approximate the array.

    `block` gives a block's extents along the last axes, where None is a whole axis: `(128, 128)`,
    `(32,)`, or `(None,)` for rows. Without it there is one scale, a scalar.

    An f32 scale maps the block's largest magnitude to the type's largest value. An f8e8m0fnu scale
    follows the OCP MX rule, which may clip, unless `scale_rounding` is "ceil". A block that holds
    a NaN or an infinity gets a NaN scale and codes of zero.
    """
    source = unwrap_floats(array, "the array")
    code, kept = primitive_type(element_type), primitive_type(scale_type)
    _check_code(code)
    rounding = _rounding(code, kept, scale_rounding)
    extents = block_extents(block, source.sizes)
    counts = () if block is None else scale_dimensions(source.sizes, extents)

    codes, scales = (
        Stored.uninitialised(Shape(code, source.sizes)),
        Stored.zeros(Shape(_F32, counts)),
    )
    numbers = np.asarray(scales.buffer).view(np.float32)
    if source.view.count:
        form = working_format(source.view.format)
        Quantizer(form, code._format, extents, rounding).run(
            Source(source.view, source.buffer, form),
            codes.view,
            codes.buffer,
            numbers.reshape(scale_dimensions(source.sizes, extents)),
        )
    else:
        numbers[:] = 1
    return wrap(codes), wrap(scales if kept is _F32 else move(scales, element_type=kept))


def dequantize(
    values: Any, scales: Any, *, block: BlockLike = None, element_type: TypeLike = "f32"
) -> Literal:
    """Each code times the scale of its block, multiplied in f32 and then converted."""
    codes, factors = unwrap(values), unwrap_floats(scales, "the scales")
    check_array(codes.shape)
    _check_code(codes.shape.element_type)
    if not (wanted := primitive_type(element_type)).is_floating:
        raise InvalidTypeError(f"dequantised values need a floating type; got {wanted}")
    extents, spread = block_extents(block, codes.sizes), factors.view
    counts = scale_dimensions(codes.sizes, extents)
    if block is None:
        if spread.count != 1:
            raise InvalidValueError(
                f"without `block` there is one scale; got dimensions {spread.dimensions}"
            )
        spread = spread._replace(dimensions=counts, strides=(0,) * len(counts))
    elif spread.dimensions != counts:
        raise InvalidValueError(
            f"dimensions {codes.sizes} in blocks of {extents} need scales of dimensions {counts}; "
            f"got {spread.dimensions}"
        )

    result = Stored.uninitialised(Shape(wanted, codes.sizes))
    if result.view.count:
        Dequantizer(codes.view.format, extents).run(
            Source(codes.view, codes.buffer, codes.view.format),
            Source(spread, factors.buffer, FLOAT32),
            result.view,
            result.buffer,
        )
    return wrap(result)


def block_extents(block: BlockLike, dimensions: tuple[int, ...]) -> tuple[int, ...]:
    """A block's extent along every axis, from 1 up to the axis's size."""
    if block is None:
        block = (None,) * len(dimensions)
    if isinstance(block, tuple | list):
        block = [MAX_SIZE if extent is None else extent for extent in block]
    given = integers(block, "block")  # type: ignore[arg-type]
    if len(given) > len(dimensions):
        raise InvalidValueError(
            f"block has {len(given)} extents, but the rank is {len(dimensions)}"
        )
    if min(given, default=1) < 1:
        raise InvalidValueError(
            f"a block's extents are positive, or None for a whole axis; got {brief(min(given))}"
        )
    padded = (1,) * (len(dimensions) - len(given)) + given
    return tuple(max(min(pair), 1) for pair in zip(padded, dimensions, strict=True))


def scale_dimensions(dimensions: tuple[int, ...], extents: tuple[int, ...]) -> tuple[int, ...]:
    return covering(Box.whole(dimensions), extents).dimensions


def unwrap_floats(array: Any, name: str) -> Stored:
    stored = unwrap(array)
    if not stored.shape.element_type.is_floating:
        raise InvalidTypeError(f"{name} must have a floating type; got {stored.shape.element_type}")
    return stored


def _check_code(code: PrimitiveType) -> None:
    if code not in CODE_TYPES:
        names = " ".join(map(str, CODE_TYPES))
        raise InvalidTypeError(f"codes cannot be {code}; their types are {names}")


def _rounding(code: PrimitiveType, scale_type: PrimitiveType, rounding: object) -> str | None:
    if scale_type is PrimitiveType.F32:
        if rounding is not None:
            raise InvalidValueError("scale_rounding is for f8e8m0fnu scales, and these are f32")
        return None
    if scale_type is not PrimitiveType.F8E8M0FNU:
        raise InvalidTypeError(f"scales are f32 or f8e8m0fnu; got {scale_type}")
    if not code.is_floating:
        raise InvalidTypeError(f"f8e8m0fnu scales need floating codes; got {code}")
    if not isinstance(rounding, str | None) or rounding not in (None, "floor", "ceil"):
        raise InvalidValueError(f'scale_rounding is "floor" or "ceil"; got {brief(rounding)}')
    return rounding or "floor"
