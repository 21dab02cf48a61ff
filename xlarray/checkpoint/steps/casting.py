"""Casting floating tensors to another type."""

import functools
from collections.abc import Collection
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.config import with_model_type
from xlarray.checkpoint.schemes.weights import Opaque
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


def cast(
    checkpoint: Checkpoint, wanted: PrimitiveType, saturate: bool, spared: Collection[str] = ()
) -> Checkpoint:
    """It only notes the type. `rounded` applies it, to what is not quantised by then."""
    types = {}
    for key, tensor in checkpoint.tensors.items():
        if key in spared:
            continue
        if isinstance(tensor, Quantized):
            advice = "--keep spares it" if isinstance(tensor, Opaque) else "add --dequantize"
            raise InvalidValueError(
                f"tensor {brief(key)} is quantised ({tensor.describe(key)}), and a plain cast "
                f"would ignore its scale; {advice}"
            )
        is_changed = key in checkpoint.types or tensor.element_type is not wanted or saturate
        if tensor.element_type.is_floating and is_changed:
            types[key] = wanted
    config = with_model_type(checkpoint.config, wanted)
    return replace(checkpoint, types={**checkpoint.types, **types}, new_config=config)


def rounded(
    checkpoint: Checkpoint, saturate: bool, keys: Collection[str] | None = None
) -> Checkpoint:
    """With these tensors, or all, in the types that the steps have left for them."""
    cast_once = functools.cache(Cast)  # so that tied weights stay tied
    due = {key: kind for key, kind in checkpoint.types.items() if keys is None or key in keys}
    tensors = {key: cast_once(checkpoint.tensors[key], kind, saturate) for key, kind in due.items()}
    changed = checkpoint.changed(tensors, {key: f"cast to {kind}" for key, kind in due.items()})
    return replace(changed, types={k: kind for k, kind in checkpoint.types.items() if k not in due})
