"""Turning quantised weights back into their values.

Every tensor of a scheme goes into a weight, means nothing without the scheme, or is refused.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from xlarray.checkpoint.arrays import is_all_zeros, swapped
from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.models.conventions import Projection, block_of, projection_of
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.quantized import Corrected, Quantized
from xlarray.checkpoint.schemes import SCHEMES, strays
from xlarray.checkpoint.schemes.compressed_tensors.reading import check_transforms
from xlarray.checkpoint.schemes.declarations import NO_NOTES, whole_section
from xlarray.checkpoint.schemes.recognition import is_fp8_matrix, missing_scales, quantized_weights
from xlarray.checkpoint.schemes.weights import (
    SECTION,
    Weight,
    fits_columns,
    part_name,
    with_scaled_columns,
)
from xlarray.checkpoint.steps.experts import stacked_again
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


def has_stale_section(checkpoint: Checkpoint) -> bool:
    """Tell whether its config names a scheme, though the source has no quantised weight."""
    return checkpoint.quantization is not None and not checkpoint.quantized_keys


def is_quantized(checkpoint: Checkpoint) -> bool:
    """Tell whether a checkpoint is quantised. Refuse if it is but cannot be dequantised."""
    if checkpoint.quantization is None and not quantized_weights(checkpoint):
        return False
    readable_weights(checkpoint)
    return True


def readable_weights(checkpoint: Checkpoint) -> dict[str, Quantized]:
    """Return all quantised weights, and refuse if any cannot be decoded."""
    weights = quantized_weights(checkpoint)
    is_marked = any(map(strays.MARK.fullmatch, checkpoint.origin.tensors))
    for key, tensor in checkpoint.tensors.items():
        with naming_tensor(key):
            if key in weights:
                weights[key].check_readable(key)
            elif is_fp8_matrix(tensor) and not (is_marked or key in checkpoint.quantized_keys):
                raise InvalidValueError(missing_scales(key, tensor))
    check_transforms(checkpoint.quantization)
    method = (checkpoint.quantization or {}).get("quant_method")
    if has_stale_section(checkpoint) and method is not None and str(method) not in SCHEMES:
        raise InvalidValueError(
            f"{SECTION} says {brief(method)}, which is not read, and may change what plain "
            f"weights compute; if it is stale, take it out of {CONFIG}"
        )
    return weights


def with_plain_values(checkpoint: Checkpoint) -> Checkpoint:
    """Give each weight the values of the plain model's, and drop the scheme's other tensors."""
    weights = readable_weights(checkpoint)
    section = whole_section(checkpoint.quantization, checkpoint.notes)
    values = _with_divided_columns(checkpoint) if section else {}
    dropped = {key for key in checkpoint.tensors if strays.is_spent(key, bool(section))}
    stored = {key: weight for key, weight in weights.items() if isinstance(weight, Weight)}
    if any(weight.TRANSPOSES_CONV1D or weight.ADDS_BIAS for weight in stored.values()):
        model = Model(checkpoint)
        for key, weight in stored.items():
            if weight.TRANSPOSES_CONV1D and model.roles.get(key) is Role.TRANSPOSED:
                values[key] = swapped(values.get(key, weight.values))
        dropped |= _added_biases(checkpoint, model, stored)
    tensors = {key: tensor for key, tensor in checkpoint.tensors.items() if key not in dropped}
    if section or stored:
        plain = tensors.keys() - weights.keys() - checkpoint.quantized_keys
        strays.refuse_unread(plain, stored)
    tensors |= {key: Corrected(tensors[key], own) for key, own in values.items()}
    names = {key: name for key, name in checkpoint.names.items() if key not in dropped}
    return replace(checkpoint, tensors=tensors, names=names)


def dequantize(checkpoint: Checkpoint) -> Checkpoint:
    """Decode all weights to f32. Unless cast, they are written in the config's type, or bf16."""
    checkpoint = with_plain_values(checkpoint)
    weights = quantized_weights(checkpoint)
    tensors = {key: weight.values for key, weight in weights.items()}
    others = [name for key in weights for name in checkpoint.sources_of(key)[1:]]
    if weights:
        others += filter(strays.DIVISORS.fullmatch, checkpoint.origin.tensors)
    actions = dict.fromkeys(others, "multiply into its weight")
    changed = checkpoint.changed(tensors, actions | dict.fromkeys(weights, "dequantise"))
    kind = model_type(checkpoint.config) or PrimitiveType.BF16
    plain = replace(
        changed,
        names={key: name for key, name in changed.names.items() if key in changed.tensors},
        types={**checkpoint.types, **dict.fromkeys(weights, kind)},
        quantization=None,
        notes=NO_NOTES,
        is_rearranged=True,
    )
    return stacked_again(plain) if weights else plain


def _with_divided_columns(checkpoint: Checkpoint) -> dict[str, Node]:
    """Fold the vectors by which AWQ divides activations into the matrices that follow.

    The vector is taken from the source, so a weight is right even if it is selected alone.
    """
    stored = checkpoint.origin.tensors
    names = list(filter(strays.DIVISORS.fullmatch, stored))
    if not names:
        return {}
    following: dict[str, list[str]] = defaultdict(list)
    for key in checkpoint.source_keys:
        if key.endswith(".weight") and projection_of(key) is Projection.DOWN:
            following[block_of(key)].append(key)
    values = {}
    for name in names:
        keys = following[name.rsplit(".", 2)[0]]
        matrices = {key: checkpoint.tensors[key] for key in keys if key in checkpoint.tensors}
        is_needed = name in checkpoint.tensors or matrices
        fits = len(keys) == 1 and all(fits_columns(one, stored[name]) for one in matrices.values())
        if is_needed and not fits:
            raise InvalidValueError(
                f"an activation is divided by {brief(name)}, and no one matrix beside it takes "
                f"that activation; if it is in another file, give the whole folder"
            )
        for key, matrix in matrices.items():
            matrix = matrix.values if isinstance(matrix, Quantized) else matrix
            values[key] = with_scaled_columns(matrix, "divide", stored[name])
    return values


def _added_biases(checkpoint: Checkpoint, model: Model, weights: Mapping[str, Weight]) -> set[str]:
    """Find the biases of zeros that a quantiser gave to modules which have none."""
    keys = (part_name(key, "bias") for key, weight in weights.items() if weight.ADDS_BIAS)
    return {
        key
        for key in keys
        if key in checkpoint.tensors
        and model.lacks_bias(key)
        and is_all_zeros(checkpoint.tensors[key])
    }
