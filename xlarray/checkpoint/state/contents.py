"""What a save writes: a tree as named arrays and a record, and a copy of those that may change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import TREE
from xlarray.checkpoint.formats.files.safetensors import checked_metadata
from xlarray.checkpoint.formats.folders.ranks import Cut
from xlarray.checkpoint.state import records
from xlarray.checkpoint.state.leaves import DTensor, OnDevices, leaf_of, needs_record
from xlarray.engine.buffers import ALIGNMENT, allocate
from xlarray.errors import Error, InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node, Source
from xlarray.graph.sinks.batches import store_all
from xlarray.literal.literal import asliteral
from xlarray.naming import naming_tensor
from xlarray.pytrees import Keys, Tree, dotted, is_numbers
from xlarray.runtime.array import Array
from xlarray.shape.arguments import brief


class Contents(NamedTuple):
    nodes: Mapping[str, Node]  # the values that this process has
    metadata: Any  # with the record, if there is one
    cuts: Mapping[str, Cut]  # of the DTensors
    arrays: Mapping[str, Array]  # those that are on devices

    @classmethod
    def of(cls, tree: Tree, metadata: object, has_record: bool) -> Contents:
        if () in tree.leaves:
            raise InvalidTypeError(
                f"expected a mapping of names to tensors, or a tree; got {brief(tree.leaves[()])}"
            )
        nodes, cuts, arrays, saved, places = {}, {}, {}, [], dict[str, Keys]()
        for keys, x in tree.leaves.items():
            name = dotted(keys)
            if places.setdefault(name, keys) is not keys:
                first, second = (_subscripts(one) for one in (places[name], keys))
                raise InvalidValueError(f"{first} and {second} would both be named {brief(name)}")
            if has_record and records.is_value(x):
                saved.append(x)
                continue
            with naming_tensor(name):
                leaf = leaf_of(x)
                nodes[name] = leaf.node
                saved.append(leaf.saved_as(name))
                if isinstance(leaf, DTensor):
                    cuts[name] = Cut(leaf.dimensions, leaf.pieces)
                elif isinstance(leaf, OnDevices):
                    arrays[name] = leaf.array
        if has_record:
            record = records.to_text(records.describe(tree.structure, iter(saved)))
            metadata = checked_metadata(metadata) | {TREE: record}
        return cls(nodes, metadata, cuts, arrays)

    @property
    def byte_size(self) -> int:
        return sum(node.size * node.format.size for node in self.nodes.values())

    def copied(self) -> Contents:
        """Copy the current values into one buffer. Arrays never change, so they need no copy."""
        nodes = {name: node for name, node in self.nodes.items() if name not in self.arrays}
        spans, end = {}, 0
        for name, node in nodes.items():
            size = node.size * node.format.size
            spans[name], end = (end, size), end + size + -size % ALIGNMENT
        buffer = allocate(end)
        copies = {
            name: Source.dense(node.element_type, node.dimensions, buffer.part(*spans[name]))
            for name, node in nodes.items()
        }
        with reading(*nodes.values()):
            store_all(zip(nodes.values(), copies.values(), strict=True))
        return self._replace(nodes={**self.nodes, **copies})


def as_flat(x: Any) -> Tree | None:
    """Return the tree of a flat mapping of names to arrays, which needs no record, or None.

    In such a mapping, a number or a list of numbers counts as an array.
    """
    if not (isinstance(x, Mapping) and all(isinstance(key, str) for key in x)):
        return None
    try:
        arrays = {name: asliteral(one) if is_numbers(one) else one for name, one in x.items()}
    except Error:  # no array holds them
        return None
    tree = Tree.of(arrays)
    is_flat = len(tree.leaves) == len(arrays) and all(len(keys) == 1 for keys in tree.leaves)
    return tree if is_flat and not any(map(needs_record, arrays.values())) else None


def _subscripts(keys: Keys) -> str:
    return "".join(f"[{brief(key)}]" for key in keys)
