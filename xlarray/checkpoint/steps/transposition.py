"""Transposing matrices."""

from collections.abc import Mapping
from dataclasses import replace

from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.quantized import Quantized, listed_shape, planes_of
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief


def transpose(checkpoint: Checkpoint, matches: Mapping[str, str]) -> Checkpoint:
    """Transpose the keys in `matches`, which maps each to the glob that chose it."""
    if not matches:
        return checkpoint
    tensors: dict[str, Node] = {}
    actions: dict[str, str] = {}
    for key, tensor in checkpoint.tensors.items():
        planes = planes_of(tensor, key)
        if key not in matches:
            if parted := next((plane for plane in planes if plane in matches), None):
                raise InvalidValueError(f"{brief(parted)} is transposed only with its weight")
            continue
        with naming_tensor(key):
            rank = len(tensor.dimensions)
        if rank != 2:
            raise InvalidValueError(
                f"{brief(matches[key])} matches {brief(key)}, which is {listed_shape(tensor)}; "
                f"only matrices can be transposed"
            )
        with naming_tensor(key):
            tensors[key] = transposed(key, tensor)
        actions |= dict.fromkeys([key, *planes], "transpose")
    is_rearranged = checkpoint.is_rearranged or bool(tensors)
    return replace(checkpoint.changed(tensors, actions), is_rearranged=is_rearranged)


def transposed(key: str, tensor: Node) -> Node:
    return tensor.transposed(key) if isinstance(tensor, Quantized) else swapped(tensor)
