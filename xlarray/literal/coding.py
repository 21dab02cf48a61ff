"""`encode` and `decode`: ggml's block types, as GGUF files hold them."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source, read_box
from xlarray.engine.copies import is_large
from xlarray.engine.operations import coding
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.kernels.formats import FLOAT32
from xlarray.literal.literal import Literal, unwrap, wrap
from xlarray.literal.quantization import unwrap_floats
from xlarray.literal.stored import Stored
from xlarray.shape.arguments import brief
from xlarray.shape.block_types import BlockType
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, TypeLike, format_of, primitive_type
from xlarray.shape.shape import Shape


def encode(array: Any, block_type: str, *, importance: Any = None) -> Literal:
    """Encode each row in one of ggml's block types, as `u8[..., bytes a row]`.

    Args:
        array: floats, in rows that are a whole number of blocks.
        block_type: one of ggml's names, such as "q4_k".
        importance: a weight for each column, by which its errors count.

    A NaN, an infinity or a value too large for the type is an error.

    >>> xl.encode(np.ones((2, 32), np.float32), "q8_0").dimensions
    (2, 34)
    """
    source, kind = unwrap_floats(array, "the array"), _named(block_type, coding.ENCODED, "encodes")
    result = Stored.uninitialised(Shape(PrimitiveType.U8, kind.stored_dimensions(source.sizes)))
    weights = None if importance is None else _weights(importance, source.sizes[-1])
    if source.view.count and (
        fault := coding.encode(kind.name, source.view, source.buffer, weights, result.buffer)
    ):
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
    source, kind = unwrap(blocks), _named(block_type, coding.DECODED, "decodes")
    if source.shape.element_type is not PrimitiveType.U8:
        raise InvalidTypeError(f"blocks are u8; got {source.shape.element_type}")
    if not (wanted := primitive_type(element_type)).is_floating:
        raise InvalidTypeError(f"decoded values need a floating type; got {wanted}")
    if not source.sizes or source.sizes[-1] % kind.size:
        raise InvalidValueError(
            f"{kind.name} has rows of a multiple of {kind.size} bytes; "
            f"got the dimensions {list(source.sizes)}"
        )
    dimensions = *source.sizes[:-1], source.sizes[-1] // kind.size * kind.length
    result = Stored.uninitialised(Shape(wanted, dimensions))
    if source.view.count:
        records = read_box(
            Source(source.view, source.buffer, source.view.format), Box.whole(source.sizes)
        )
        streams = is_large(result.buffer.size)
        coding.decode(kind.name, records, format_of(wanted), result.buffer, streams=streams)
    return wrap(result)


def _named(name: object, known: Collection[str], verb: str) -> BlockType:
    if not isinstance(name, str) or name.lower() not in known:
        raise InvalidValueError(
            f"xlarray {verb} the block types {' '.join(known)}; got {brief(name)}"
        )
    return coding.block_type(name.lower())


def _weights(importance: Any, columns: int) -> NDArray[np.float32]:
    given = unwrap_floats(importance, "importance")
    if given.sizes != (columns,):
        raise InvalidValueError(
            f"importance has one weight for each of the {columns:,} columns; "
            f"got the dimensions {list(given.sizes)}"
        )
    found = read_box(Source(given.view, given.buffer, FLOAT32), Box.whole(given.sizes))
    return checked_importance(np.asarray(found).view(np.float32))


def checked_importance(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    if (is_bad := ~((weights >= 0) & (weights < np.inf))).any():
        at = int(is_bad.argmax())
        raise InvalidValueError(
            f"importance is finite and not negative; got {weights.flat[at]:g} at index {at}"
        )
    return weights
