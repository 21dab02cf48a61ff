"""Trees as JAX and torch have them: nested containers, with arrays and other values as leaves.

optree does the walking. It knows Python's containers by their exact types, so we tell it about
their subclasses, and about the nodes that are registered with JAX, when we first meet one.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, MAX_RANK

Keys: TypeAlias = tuple[Any, ...]  # from the root to a leaf
Structure: TypeAlias = optree.PyTreeSpec

_NAMESPACE = "xlarray"
_NUMBERS = int, float, complex, np.generic, range
SEQUENCES = list, tuple, collections.deque, collections.UserList

# By default optree sorts a dict's keys. Ours keep their order for as long as this stack lives.
_settings = contextlib.ExitStack()
_settings.enter_context(optree.dict_insertion_ordered(True, namespace=_NAMESPACE))
_registering = threading.RLock()


class Tree(NamedTuple):
    leaves: dict[Keys, Any]
    structure: Structure

    @classmethod
    def of(cls, tree: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Tree:
        """Flatten a tree. None counts as a leaf."""
        met: set[type] = set()

        def stops_at(node: Any) -> bool:
            if type(node) not in met:
                met.add(type(node))
                _register(type(node))
            return is_leaf(node)

        try:
            leaves, structure = optree.tree_flatten(
                tree, stops_at, none_is_leaf=True, namespace=_NAMESPACE
            )
        except RecursionError:
            raise _too_deep() from None
        return cls(dict(zip(_paths(structure, ()), leaves, strict=True)), structure)

    def holding(self, leaves: Iterable[Any]) -> Any:
        """Make a tree of the same containers, with these leaves."""
        return self.structure.unflatten(leaves)


def branches(structure: Structure) -> Iterator[tuple[Any, Structure]]:
    """Give a container's keys and what they hold. A named tuple's keys are its fields."""
    is_named = optree.is_namedtuple_class(structure.type)
    keys = structure.type._fields if is_named else structure.entries()  # type: ignore[union-attr]
    return zip(keys, structure.children(), strict=True)


def dotted(keys: Keys) -> str:
    return ".".join(map(str, keys))


def is_numbers(x: Any) -> bool:
    """Tell whether `x` is a number or nested lists of numbers, and so can stand for one array."""
    if not isinstance(x, SEQUENCES):
        return isinstance(x, _NUMBERS)
    rows: Iterable[Any] = [x]
    for _ in range(MAX_RANK):
        kinds = set(map(type, itertools.chain.from_iterable(rows)))
        if not all(issubclass(kind, _NUMBERS + SEQUENCES) for kind in kinds):
            return False
        if not any(issubclass(kind, SEQUENCES) for kind in kinds):
            break
        rows = {id(one): one for row in rows for one in row if isinstance(one, SEQUENCES)}.values()
    return True


def _paths(structure: Structure, above: Keys) -> Iterator[Keys]:
    if structure.is_leaf():
        yield above
    elif len(above) == MAX_NESTING:
        raise _too_deep()
    else:
        for key, child in branches(structure):
            yield from _paths(child, (*above, key))


def _too_deep() -> InvalidValueError:
    return InvalidValueError(f"a tree nests at most {MAX_NESTING} containers, and not itself")


def _register(kind: type) -> None:
    with _registering:
        is_known = optree.register_pytree_node.get(kind, namespace=_NAMESPACE) is not None
        if not is_known and (functions := _node_functions(kind)):
            optree.register_pytree_node(kind, *functions, namespace=_NAMESPACE)


def _node_functions(kind: type) -> tuple[Callable[..., Any], Callable[..., Any]] | None:
    """Return the functions that flatten and rebuild a container, or None for a leaf type."""
    if (jax := sys.modules.get("jax")) and jax.tree_util.is_tree_node(kind):
        return _flatten_with_jax, lambda structure, children: structure.unflatten(children)
    if issubclass(kind, Mapping):
        plain = kind if kind is collections.Counter else dict
        return (
            lambda node: (node.values(), tuple(node), tuple(node)),
            lambda keys, children: plain(dict(zip(keys, children, strict=True))),
        )
    if issubclass(kind, SEQUENCES):
        sequence = tuple if issubclass(kind, tuple) else list
        return lambda node: (node, None), lambda _, children: sequence(children)
    return None


def _flatten_with_jax(node: Any) -> tuple[list[Any], Any, list[Any]]:
    trees = sys.modules["jax"].tree_util
    pairs, structure = trees.tree_flatten_with_path(node, is_leaf=lambda one: one is not node)
    keys = [
        path[0].key if isinstance(path[0], trees.DictKey) else trees.keystr(path, simple=True)
        for path, _ in pairs
    ]
    return [child for _, child in pairs], structure, keys
