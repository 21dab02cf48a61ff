"""Casting floating tensors to another type."""

import functools
from collections.abc import Collection
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.config import with_model_type
from xlarray.checkpoint.schemes import scheme_of
from xlarray.checkpoint.schemes.base import SECTION
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


def cast(
    checkpoint: Checkpoint, wanted: PrimitiveType, saturate: bool, spared: Collection[str] = ()
) -> Checkpoint:
    cast_once = functools.cache(Cast)  # so that tied weights stay tied
    tensors = {}
    for key, tensor in checkpoint.tensors.items():
        if key not in spared:
            _check_plain(checkpoint, key, tensor)
            if tensor.element_type.is_floating and (tensor.element_type is not wanted or saturate):
                tensors[key] = cast_once(tensor, wanted, saturate)
    changed = checkpoint.changed(tensors, dict.fromkeys(tensors, f"cast to {wanted}"))
    return replace(changed, new_config=with_model_type(checkpoint.config, wanted))


def _check_plain(checkpoint: Checkpoint, key: str, tensor: Tensor) -> None:
    section = checkpoint.quantization
    if isinstance(tensor, Quantized):
        proof = tensor.describe(key)
    elif section is not None and scheme_of(section).is_codes(tensor):
        proof = f"{SECTION} says so"
    else:
        return
    raise InvalidValueError(
        f"tensor {brief(key)} is quantised ({proof}), and a plain cast would "
        f"ignore its scale; add --dequantize"
    )
