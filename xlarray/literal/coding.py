"""`encode` and `decode`: ggml's block types, as GGUF files hold them."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.codecs import records
from xlarray.graph.fetching import Band
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.literal import Literal, wrap
from xlarray.literal.moves import filled
from xlarray.literal.quantization import floats_of
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief
from xlarray.shape.block_types import BlockType
from xlarray.shape.element_types import PrimitiveType, TypeLike, primitive_type
from xlarray.shape.shape import Shape


def encode(array: Any, block_type: str, *, importance: Any = None) -> Literal:
    """Encode each row in one of ggml's block types, as `u8[..., bytes a row]`.

    Args:
        array: floats, in rows that are a whole number of blocks.
        block_type: one of ggml's names, such as "q4_k".
        importance: a weight for each column, by which its errors count. "iq1_s", "iq2_xxs" and
            "iq2_xs" need it.

    A NaN, an infinity or a value too large for the type is an error. The bytes are ggml's even for
    "iq3_s", in which an aligned run of 32 zeros spoils the rest of its block.

    >>> xl.encode(np.ones((2, 32), np.float32), "q8_0").dimensions
    (2, 34)
    """
    source, kind = floats_of(array, "the array"), _named(block_type, records.ENCODED, "encodes")
    result = Stored.uninitialised(
        Shape(PrimitiveType.U8, kind.stored_dimensions(source.dimensions))
    )
    weights = None if importance is None else _weights(importance, source.dimensions[-1])
    if source.size:
        with reading(source):
            fault = records.encode(
                kind.name, Band().fetch(source), weights, result.buffer, keeps_flaws=True
            )
        if fault:
            raise fault.error(kind.name)
    return wrap(result)


def decode(blocks: Any, block_type: str, *, element_type: TypeLike = "f32") -> Literal:
    """Decode rows of ggml's blocks to the values that ggml gives.

    Args:
        blocks: `u8[..., bytes a row]`, as from `encode`.
        block_type: one of ggml's names, such as "q4_k".
        element_type: the floating type to which the f32 values are converted.

    >>> xl.decode(np.zeros((2, 34), np.uint8), "q8_0").dimensions
    (2, 32)
    """
    source, kind = node_of(blocks), _named(block_type, records.DECODED, "decodes")
    if source.element_type is not PrimitiveType.U8:
        raise InvalidTypeError(f"blocks are u8; got {source.element_type}")
    if not (wanted := primitive_type(element_type)).is_floating:
        raise InvalidTypeError(f"decoded values need a floating type; got {wanted}")
    if not source.dimensions or source.dimensions[-1] % kind.size:
        raise InvalidValueError(
            f"{kind.name} has rows of a multiple of {kind.size} bytes; "
            f"got the dimensions {list(source.dimensions)}"
        )
    values = records.Records(source, kind)
    with reading(source):
        return wrap(filled(Shape(wanted, values.dimensions), Band().fetch(values)))


def _named(name: object, known: Collection[str], verb: str) -> BlockType:
    if not isinstance(name, str) or name.lower() not in known:
        raise InvalidValueError(
            f"xlarray {verb} the block types {' '.join(known)}; got {brief(name)}"
        )
    return records.block_type(name.lower())


def _weights(importance: Any, columns: int) -> NDArray[np.float32]:
    given = floats_of(importance, "importance")
    if given.dimensions != (columns,):
        raise InvalidValueError(
            f"importance has one weight for each of the {columns:,} columns; "
            f"got the dimensions {list(given.dimensions)}"
        )
    with reading(given):
        return checked_importance(Band().numbers(given, None, PrimitiveType.F32))


def checked_importance(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    if (is_bad := ~((weights >= 0) & (weights < np.inf))).any():
        at = int(is_bad.argmax())
        raise InvalidValueError(
            f"importance is finite and not negative; got {weights.flat[at]:g} at index {at}"
        )
    return weights
