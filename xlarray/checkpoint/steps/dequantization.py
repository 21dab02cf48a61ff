"""Turning quantised weights back into their values."""

import re
from dataclasses import replace

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.naming import naming_tensor
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.schemes.declarations import NO_NOTES
from xlarray.checkpoint.schemes.recognition import is_fp8_matrix, missing_scales, quantized_weights
from xlarray.errors import InvalidValueError
from xlarray.shape.element_types import PrimitiveType

# ComfyUI's mark of a file with scales, in which an fp8 weight without one has a scale of 1.
_MARK = re.compile(r"(.*\.)?scaled_fp8")
_CACHE_SCALES = re.compile(r".*\.([qkv]|kv)_(scale|zero_point)")


def readable_weights(checkpoint: Checkpoint) -> dict[str, Quantized]:
    """All quantised weights, or a refusal if the values of any cannot be had."""
    weights = quantized_weights(checkpoint)
    is_marked = any(map(_MARK.fullmatch, checkpoint.origin.tensors))
    for key, tensor in checkpoint.tensors.items():
        with naming_tensor(key):
            if key in weights:
                weights[key].check_readable(key)
            elif is_fp8_matrix(tensor) and not (is_marked or key in checkpoint.quantized_keys):
                raise InvalidValueError(missing_scales(key, tensor))
    return weights


def leftovers(checkpoint: Checkpoint) -> list[str]:
    """The tensors beside the weights that mean nothing without the scheme."""
    has_cache_scales = checkpoint.quantization is not None or bool(checkpoint.notes)
    return [
        key
        for key in checkpoint.tensors
        if _MARK.fullmatch(key) or (has_cache_scales and _CACHE_SCALES.fullmatch(key))
    ]


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """Exactly. In the result they have the config's type, or else bf16, unless they are cast."""
    weights, dropped = readable_weights(checkpoint), set(leftovers(checkpoint))
    tensors = {key: weight.values for key, weight in weights.items()}
    others = [name for key in weights for name in checkpoint.sources_of(key)[1:]]
    actions = dict.fromkeys(others, "multiply into its weight") | dict.fromkeys(
        weights, "dequantise"
    )
    changed = checkpoint.changed(tensors, actions)
    return replace(
        changed,
        tensors={key: tensor for key, tensor in changed.tensors.items() if key not in dropped},
        names={key: name for key, name in changed.names.items() if key in changed.tensors},
        types=dict.fromkeys(weights, model_type(checkpoint.config) or PrimitiveType.BF16),
        quantization=None,
        notes=NO_NOTES,
        is_rearranged=True,
    )
