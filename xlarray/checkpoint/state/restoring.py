"""Restoring a tree: its leaves are matched with a checkpoint, checked, and only then filled."""

from __future__ import annotations

import bisect
import collections
import contextlib
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from xlarray.checkpoint.casts import checked_cast
from xlarray.checkpoint.checkpoint import TREE, Origin
from xlarray.checkpoint.state import records
from xlarray.checkpoint.state.leaves import (
    NUMPY,
    PYTHON,
    TORCH,
    Fill,
    Leaf,
    New,
    OnDevices,
    box_of,
    leaf_of,
)
from xlarray.checkpoint.state.records import MISSING, Container, Saved, SavedArray, is_value
from xlarray.engine import budgets
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.bands import reading
from xlarray.graph.nodes import Node, Source
from xlarray.graph.sinks.batches import store_all
from xlarray.graph.sinks.comparing import equal
from xlarray.graph.sinks.targets import assign, check_target
from xlarray.literal.interop.adoption import node_of
from xlarray.literal.moves import check_convertible
from xlarray.naming import listing, naming, naming_tensor
from xlarray.pytrees import SEQUENCES, Keys, Tree, dotted, is_numbers
from xlarray.runtime.execution.futures import when_all
from xlarray.shape.arguments import brief, printable

_MAPPINGS = dict, collections.OrderedDict, collections.defaultdict, collections.Counter


def restored(origin: Origin, like: Any) -> Any:
    tree = Tree.of(like, _has_no_arrays)
    with naming(origin.location):
        match = _Match(origin)
        match.check_lengths(tree.leaves)
        saved = [match.add(keys, leaf) for keys, leaf in tree.leaves.items()]
        match.find_tensors()
    arrays = match.fill()
    with naming(origin.location):
        values = [records.built(one, lambda array: arrays[array.name]) for one in saved]
    return tree.holding(map(_in_its_container, tree.leaves.values(), values))


def _has_no_arrays(x: Any) -> bool:
    """Tell whether this is a plain container of values, whose saved size may differ.

    A list of losses is one, and so is the empty mapping that a new optimiser has for its state.
    """
    is_sequence = isinstance(x, SEQUENCES) and not hasattr(x, "_fields")
    if not (is_sequence or type(x) in _MAPPINGS):
        return False
    members = x if is_sequence else x.values()
    return all(
        is_value(one) or _has_no_arrays(one) or (is_sequence and isinstance(one, np.generic))
        for one in members
    )


def _in_its_container(like: Any, value: Any) -> Any:
    """Give a deque its limit again, and a defaultdict its default, which no record holds."""
    if isinstance(like, dict) and isinstance(value, dict):
        for key in like.keys() & value.keys():
            value[key] = _in_its_container(like[key], value[key])
    if type(like) is collections.deque and isinstance(value, list):
        return collections.deque(value, like.maxlen)
    if type(like) is collections.defaultdict and isinstance(value, dict):
        return collections.defaultdict(like.default_factory, value)
    return value


class _Match:
    """A match pairs each array that is to be restored with its tensor in the checkpoint."""

    def __init__(self, origin: Origin) -> None:
        self._origin, self._leaves = origin, dict[str, Leaf]()
        self._tensors: dict[str, Node] = {}
        self._numbers: dict[str, Node] = {}  # that the record holds, for leaves that are arrays
        self._missing: list[str] = []
        self._names = names = dict.fromkeys([*origin.tensors, *origin.unread])
        self._library = TORCH if origin.metadata.get("format") == "pt" else NUMPY
        self._has_record = TREE in origin.metadata
        if self._has_record:
            self._record = records.parse(origin.metadata[TREE])
            listed = {array.name for array in records.arrays_in(self._record)}
            self._unlisted = sorted(names.keys() - listed)
        else:
            arrays = {name: SavedArray(name, self._library) for name in names}
            self._record, self._unlisted = Container("dict", arrays), sorted(names)

    def check_lengths(self, leaves: Collection[Keys]) -> None:
        """Refuse a list of arrays that is shorter than the saved one. Only a mapping may omit."""
        places = {keys[:depth] for keys in leaves for depth in range(len(keys) + 1)}
        for keys in sorted((one for one in places if one and type(one[-1]) is int), key=dotted):
            saved, following = records.find(self._record, keys[:-1]), keys[-1] + 1
            is_sequence = isinstance(saved, Container) and saved.kind in ("list", "tuple")
            if (
                is_sequence
                and following in saved.children
                and (*keys[:-1], following) not in places
            ):
                raise InvalidValueError(
                    f"{brief(dotted(keys[:-1]))} has {len(saved.children):,} members, but `like` "
                    f"has {following:,}; an empty list there takes them all"
                )

    def add(self, keys: Keys, like: Any) -> Saved:
        """Give what a leaf of `like` becomes."""
        name, saved = dotted(keys), records.find(self._record, keys)
        if not (is_value(like) or _has_no_arrays(like)):
            return self._add_array(keys, like, saved)
        if isinstance(like, dict) and like:
            # Its keys choose among saved arrays. If only values were saved there, it gets them all.
            if not keys or saved is MISSING or any(records.arrays_in(saved)):
                return Container("dict", {k: self.add((*keys, k), one) for k, one in like.items()})
        elif keys and name in self._names and is_numbers(like):
            return self._want(name, New(SavedArray(name, PYTHON), like if is_value(like) else None))
        elif keys and name in self._names and saved is MISSING:
            saved = SavedArray(name, self._library)
        elif keys or self._has_record:
            self._check_listed(keys)
        # Other formats have no None, which a tree of JAX's may have in place of a bias.
        if saved is MISSING and (self._has_record or like not in (None, ())):
            self._missing.append(name)
        for array in records.arrays_in(saved):
            self._want(array.name, New(array))
        return like if saved is MISSING else saved

    def _add_array(self, keys: Keys, like: Any, saved: Saved) -> SavedArray:
        if not keys:
            raise InvalidTypeError(f"like is a tree, such as a dict of arrays; got {brief(like)}")
        name = dotted(keys)
        with naming_tensor(name):
            leaf = leaf_of(like)
            if isinstance(saved, SavedArray):
                leaf.check_kind(saved)
            elif name not in self._names and is_value(saved) and is_numbers(saved):
                # A count of steps may be a Python number in one tree, and an array in another.
                self._numbers[name] = node_of(saved)
        return self._want(name, leaf)

    def _want(self, name: str, leaf: Leaf) -> SavedArray:
        if self._leaves.setdefault(name, leaf) is not leaf:
            raise InvalidValueError(f"two leaves have the name {brief(name)}")
        return SavedArray(name, "")

    def _check_listed(self, keys: Keys) -> None:
        """Refuse to give a part of the tree without tensors that belong to it by their names."""
        prefix = dotted((*keys, ""))
        at = bisect.bisect_left(self._unlisted, prefix)
        if at < len(self._unlisted) and self._unlisted[at].startswith(prefix):
            raise InvalidValueError(
                f"it has {brief(self._unlisted[at])}, but no record of that tensor's place in a "
                f"tree; give `like` an array for each such tensor, or use xl.load"
            )

    def find_tensors(self) -> None:
        """Find each leaf's tensor, and refuse every mismatch that the headers show."""
        self._origin.refuse_unread(self._leaves, "`like` can leave out")
        ties: dict[Hashable, list[str]] = collections.defaultdict(list)
        for name, leaf in self._leaves.items():
            with naming_tensor(name):
                if leaf.is_in_place:
                    check_target(leaf.node)
                ties[leaf.identity].append(name)
        tensors = self._values(list(ties.values())) | self._numbers
        for names in ties.values():
            if not (present := [name for name in names if name in tensors]):
                self._missing.append(names[0])
                continue
            first, *others = present
            with naming_tensor(first):
                self._tensors[first] = self._fitted(first, tensors[first])
            for other in others:
                _check_tied(self._leaves[first], first, other, tensors)
        if self._missing:
            unused = [name for name in tensors if name not in self._leaves]
            hint = f"; it has {listing(unused)}" if unused else ""
            raise InvalidValueError(f"it lacks {listing(self._missing)}{hint}")

    def _values(self, ties: Sequence[Sequence[str]]) -> dict[str, Node]:
        """Give the tensors. A quantised weight has its values, unless all its planes are wanted."""
        stored = dict(self._origin.tensors)

        def may_be_codes(name: str) -> bool:
            kind, wanted = stored[name].element_type, self._leaves[name].element_type
            is_matrix = len(stored[name].dimensions) > 1
            return wanted is not None and is_matrix and (kind.is_integer or kind.bits <= 8)

        present = [[name for name in names if name in stored] for names in ties]
        if all(names and not may_be_codes(names[0]) for names in present):
            return stored
        from xlarray.checkpoint.schemes.recognition import quantized_weights, recognise
        from xlarray.checkpoint.steps.dequantization import dequantize

        checkpoint = recognise(self._origin)
        planes = [set(checkpoint.sources_of(key)) for key in quantized_weights(checkpoint)]
        if all(own <= self._leaves.keys() for own in planes):
            return stored
        kept = {name: stored[name] for own in planes if own <= self._leaves.keys() for name in own}
        return stored | dict(dequantize(checkpoint).tensors) | kept

    def _fitted(self, name: str, tensor: Node) -> Node:
        dimensions, wanted = self._leaves[name].dimensions, self._leaves[name].element_type
        if dimensions not in (None, tensor.dimensions):
            raise InvalidValueError(
                f"it is {tensor.shape}, but `like` has dimensions {list(dimensions or ())}"
            )
        if wanted is None or wanted is tensor.element_type:
            return tensor
        check_convertible(tensor.element_type, wanted)
        if tensor.element_type.is_floating and not (wanted.is_floating or wanted.is_complex):
            raise InvalidTypeError(f"it is {tensor.shape}, whose fractions {wanted} would lose")
        subject = printable(f"{self._origin.location}: tensor {brief(name)}")
        return checked_cast(tensor, wanted, subject)

    def fill(self) -> dict[str, Any]:
        """Restore all arrays. New ones come first, so a failure there leaves the caller's alone."""
        leaves, arrays = self._leaves, dict[str, Any]()
        in_place = [name for name in self._tensors if leaves[name].is_in_place]
        new = [name for name in self._tensors if not leaves[name].is_in_place]
        with contextlib.ExitStack() as on_failure:
            with reading(*self._tensors.values()):
                started = []
                for names in self._in_groups(new):
                    _store(self._fills(names))
                    for name in names:
                        with naming_tensor(name):
                            arrays[name] = leaves[name].result()
                        if isinstance(leaves[name], OnDevices):
                            started.append(arrays[name].ready)
                            on_failure.callback(arrays[name].delete)
                when_all(started).result()
                _store(self._fills(in_place))
            on_failure.pop_all()
        return arrays | {name: leaf.result() for name, leaf in leaves.items() if leaf.is_in_place}

    def _fills(self, names: Sequence[str]) -> list[Fill]:
        fills: list[Fill] = []
        for name in names:
            with naming_tensor(name):
                fills += self._leaves[name].fills(self._tensors[name])
        return fills

    def _in_groups(self, names: Sequence[str]) -> Iterator[list[str]]:
        """Yield names in groups of about a band's size, as a library may copy each new array."""
        group, size = list[str](), 0
        for name in names:
            group.append(name)
            size += self._tensors[name].size * self._tensors[name].format.size
            if size >= budgets.BAND_BYTES or isinstance(self._leaves[name], OnDevices):
                yield group
                group, size = [], 0
        yield group


def _check_tied(leaf: Leaf, first: str, other: str, tensors: Mapping[str, Node]) -> None:
    ours, theirs = tensors[first], tensors[other]
    boxes = [piece.box for piece in leaf.pieces if ours != theirs]
    with reading(ours, theirs):
        pairs = ((box_of(ours, box), box_of(theirs, box)) for box in boxes)
        if boxes and not (ours.shape == theirs.shape and all(equal(*pair) for pair in pairs)):
            raise InvalidValueError(
                f"{brief(first)} and {brief(other)} differ, but are one array in `like`; give "
                f"each its own, or leave one out"
            )


def _store(fills: Sequence[Fill]) -> None:
    plain = []
    for node, target in fills:
        if isinstance(target, Source):
            target.buffer.announce_write()
            plain.append((node, target))
        else:
            assign(target, node)
    store_all(plain)
