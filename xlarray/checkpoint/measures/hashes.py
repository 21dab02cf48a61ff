"""The hashes of tensors, and a short mark that tells checkpoints apart."""

import functools
import hashlib
from collections.abc import Mapping

from xlarray.checkpoint.jobs import Job, map_files, run_jobs
from xlarray.checkpoint.progress import Meter
from xlarray.checkpoint.tensors.base import Tensor, dense_view, first_elements
from xlarray.engine.operations.hashing import finish, leaf_extents, sum_of_leaves
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of

_SAMPLED_ELEMENTS = 4096
_SAMPLED_AT_ONCE = 256  # tensors


def hash_tensors(tensors: Mapping[str, Tensor], meter: Meter) -> dict[str, int]:
    """What `Literal.hash()` gives for each."""
    sums: dict[str, list[int]] = {name: [] for name in tensors}

    def visit(name: str, box: Box) -> None:
        tensor = tensors[name]
        view = dense_view(tensor.element_type, box.dimensions)
        sums[name].append(sum_of_leaves(view, tensor.read(box), box.start, tensor.dimensions))
        meter.advance(box.size * tensor.stored_bits)

    run_jobs(Job([t], functools.partial(visit, name), _leaf(t)) for name, t in tensors.items())
    return {
        name: finish(sum(sums[name]), str(tensor.element_type), tensor.dimensions)
        for name, tensor in tensors.items()
    }


def _leaf(tensor: Tensor) -> tuple[int, ...] | None:
    if not tensor.dimensions or not all(tensor.dimensions):
        return None
    return leaf_extents(tensor.dimensions, format_of(tensor.element_type).size)[1]


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """From the names, the shapes and the first elements of each tensor."""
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
