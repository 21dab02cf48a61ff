"""A short fingerprint that tells checkpoints apart."""

import hashlib
from collections.abc import Mapping

from xlarray.checkpoint.arrays import first_elements
from xlarray.graph.bands import map_files
from xlarray.graph.nodes import Node

_SAMPLED_ELEMENTS = 4096
_SAMPLED_AT_ONCE = 256  # tensors


def fingerprint(tensors: Mapping[str, Node]) -> str:
    """Hash the name, the shape and the first elements of each tensor."""
    digest, names = hashlib.sha256(), sorted(tensors)
    is_remote = any(tensor.access.is_remote for tensor in tensors.values())
    for start in range(0, len(names), _SAMPLED_AT_ONCE):
        some = names[start : start + _SAMPLED_AT_ONCE]
        samples = map_files(
            lambda name: first_elements(tensors[name], _SAMPLED_ELEMENTS), some, is_remote
        )
        for name, sample in zip(some, samples, strict=True):
            digest.update(ascii((name, str(tensors[name].shape))).encode() + sample)
    return digest.hexdigest()[:16]
