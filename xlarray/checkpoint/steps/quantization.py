"""Quantising a checkpoint's linear weights, and undoing that."""

from collections.abc import Collection
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.models.roles import is_linear
from xlarray.checkpoint.naming import naming_tensor
from xlarray.checkpoint.schemes import quantized_weights, scheme_of
from xlarray.checkpoint.schemes.base import Options, Scheme
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.element_types import PrimitiveType


def quantizable(checkpoint: Checkpoint, kept: Collection[str]) -> dict[str, None]:
    """The keys, in order, of the linear weights that are not to be kept as they are."""
    if checkpoint.quantized_keys or checkpoint.quantization is not None:
        raise InvalidValueError("this checkpoint is quantised already; dequantise it first")
    keys = [key for key in checkpoint.tensors if key not in kept and is_linear(checkpoint, key)]
    if not keys:
        raise InvalidValueError(
            "there is nothing to quantise: no floating matrix named *.weight that is not "
            "an embedding, a router or the output head"
        )
    return dict.fromkeys(keys)


def quantize(
    checkpoint: Checkpoint, scheme: Scheme, keys: Collection[str], options: Options
) -> Checkpoint:
    return replace(scheme.quantize(checkpoint, keys, options), is_rearranged=True)


def readable_weights(checkpoint: Checkpoint) -> dict[str, Quantized]:
    """All quantised weights, or a refusal if the values of any cannot be had."""
    scheme_of(checkpoint.quantization).check_readable(checkpoint)
    weights = quantized_weights(checkpoint)
    for key, weight in weights.items():
        with naming_tensor(key):
            weight.check_readable(key)
    return weights


def dequantize(checkpoint: Checkpoint, wanted: PrimitiveType | None, saturate: bool) -> Checkpoint:
    """Without a type, the result has the config's, or else bf16."""
    weights = readable_weights(checkpoint)
    wanted = wanted or model_type(checkpoint.config) or PrimitiveType.BF16
    if not wanted.is_floating:
        raise InvalidValueError(f"dequantised values need a floating type; got {wanted}")
    tensors = {key: Cast(weight, wanted, saturate) for key, weight in weights.items()}
    changed = checkpoint.changed(tensors, dict.fromkeys(weights, f"dequantise to {wanted}"))
    scales = [plane for key, one in weights.items() for plane in one.planes(key) if plane != key]
    actions = {**changed.actions, **dict.fromkeys(scales, ("multiply into its weight",))}
    return replace(changed, actions=actions, quantization=None, is_rearranged=True)
