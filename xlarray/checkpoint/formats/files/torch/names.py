"""Finds the tensors in what `torch.save` was given, and names each by its path there.

Dicts, lists and tuples are entered, and so are modules, whose tensors get the names of their
`state_dict`. Any other object is passed over, and is reported if there are arrays inside it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.formats.files.base import UNNAMED
from xlarray.checkpoint.formats.files.torch import pickles
from xlarray.checkpoint.formats.files.torch.ndarrays import NdarrayReader, is_ndarray
from xlarray.checkpoint.formats.files.torch.pickles import Global, Object, Persistent
from xlarray.checkpoint.formats.files.torch.rebuilding import (
    Rebuilder,
    Storages,
    is_tensor,
    storage_of,
)
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import listing, naming_tensor
from xlarray.shape.arguments import MAX_NESTING, brief

# A branch that is shared is walked each time, so a small pickle can have very many paths.
_MOST_REPEATS = 1_000_000
_MOST_TRANSIENT_BUFFERS = 1024  # of one module
_MODULE_PARTS = "_parameters", "_buffers", "_modules"
_ATTRIBUTES, _ODD_KEY = "__dict__", "__key__"  # in the names of what has none of its own
_NOT_PLAIN = "it is not a dense array of a type that XLA has, or lies outside a state_dict"
_HIDDEN = "its arrays lie where they have no names"


def name_tensors(
    root: Any, pickle_bytes: int, storages: Storages
) -> tuple[dict[str, Node], dict[str, str]]:
    """Return the tensors by name, and the reason why each other array cannot be read."""
    walk = _TreeWalk(storages, most_values=pickle_bytes + _MOST_REPEATS)
    walk.visit(root, UNNAMED)
    # Tensors that have a name already are no loss, wherever else they are referred to.
    seen, unread = set(walk.named), {}
    for name, value in walk.skipped:
        if _is_array(value) and id(value) not in walk.named:
            unread[name] = _NOT_PLAIN
        elif has_arrays(value, seen):
            unread[name] = _HIDDEN
    if not walk.tensors:
        names = listing(name or "the top level" for name in unread)
        others = f"; {names} cannot: {next(iter(unread.values()))}" if unread else ""
        raise InvalidValueError(f"it holds no tensor that can be read{others}")
    return walk.tensors, unread


class _TreeWalk:
    def __init__(self, storages: Storages, most_values: int) -> None:
        self.tensors: dict[str, Node] = {}
        self.skipped: list[tuple[str, Any]] = []
        self.named: set[int] = set()  # the ids of those tensors, and of all that was entered
        self._rebuilder, self._ndarrays = Rebuilder(storages), NdarrayReader(storages.label)
        self._path: list[int] = []
        self._values_left, self._characters = most_values, 0

    def visit(self, value: Any, name: str) -> None:
        self._characters += len(name)
        if self._characters > MAX_HEADER_BYTES:
            raise InvalidValueError(f"the names have more than {MAX_HEADER_BYTES:,} characters")
        if is_tensor(value) or is_ndarray(value):
            self._take(value, name)
        elif id(value) in self._path:
            return
        elif (children := _children(value)) is None:
            self.skipped.append((name, value))
        else:
            self._enter(value, name, children)

    def _take(self, value: Object, name: str) -> None:
        with naming_tensor(name):
            reader = self._rebuilder if is_tensor(value) else self._ndarrays
            tensor = reader.tensor(value)
        attributes, self._rebuilder.attributes = self._rebuilder.attributes, []
        if tensor is None:
            self.skipped.append((name, value))
            return
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise InvalidValueError(f"two tensors would both be named {brief(name)}")
        self.named.add(id(value))
        self.skipped += [(_within(name, _ATTRIBUTES), held) for held in attributes]

    def _enter(self, value: Any, name: str, children: list[tuple[Any, Any]]) -> None:
        if len(self._path) == MAX_NESTING:
            raise InvalidValueError(f"values are nested more than {MAX_NESTING} deep")
        attributes = pickles.fields(value) if isinstance(value, Object) and value.maker else {}
        self._values_left -= len(children) + len(attributes)
        if self._values_left < 0:
            raise InvalidValueError(f"the pickle repeats more than {_MOST_REPEATS:,} values")
        if isinstance(value, Object) and (value.entries or value.items):
            self.skipped.append((_within(name, _ATTRIBUTES), value.state))
        if _is_module(attributes):
            self._pass_over_attributes(attributes, name)
        self.named.add(id(value))
        self._path.append(id(value))
        for key, child in children:
            if isinstance(key, Object | tuple):
                self.skipped.append((_within(name, _ODD_KEY), key))
            if not isinstance(child, Object | Persistent | tuple | list):
                continue
            if isinstance(key, str | float | None) or (isinstance(key, int) and abs(key) < 2**64):
                self.visit(child, f"{name}.{key}" if len(self._path) > 1 else str(key))
            else:
                self.skipped.append((_within(name, _ODD_KEY), child))
        self._path.pop()

    def _pass_over_attributes(self, attributes: Mapping[str, Any], name: str) -> None:
        """Note attributes that may hold arrays outside the `state_dict`, bar transient buffers."""
        buffers = pickles.fields(attributes["_buffers"])
        self.named.update(id(buffers[key]) for key in _transient(attributes) if key in buffers)
        for key, held in attributes.items():
            if key not in _MODULE_PARTS and isinstance(held, Object | tuple | list):
                self.skipped.append((_within(name, key), held))


def _within(name: str, part: str) -> str:
    return f"{name}.{part}" if name else part


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """Return a container's keys and values, or None for an object that is not entered."""
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if not isinstance(value, Object):
        return None
    if value.maker is None or value.entries or value.items:
        return [*value.pairs(), *enumerate(value.items)]
    if value.kind == "OrderedDict":
        return _listed_pairs(value.arguments[0] if value.arguments else [])
    attributes = pickles.fields(value)
    if _is_module(attributes):
        return _module_state(attributes)
    # TorchScript keeps a module's tensors and submodules as plain attributes.
    if isinstance(value.maker, Global) and value.maker.module.startswith("__torch__"):
        return list(attributes.items())
    return None


def _listed_pairs(pairs: Any) -> list[tuple[Any, Any]] | None:
    """Read the entries that Python 2 passed to an OrderedDict as its argument."""
    if not isinstance(pairs, list):
        return None
    return [(p[0], p[1]) if isinstance(p, list) and len(p) == 2 else ((), p) for p in pairs]


def _is_module(attributes: Mapping[str, Any]) -> bool:
    return all(part in attributes for part in _MODULE_PARTS)


def _transient(attributes: Mapping[str, Any]) -> set[str]:
    """Return the names of the buffers that a module leaves out of its `state_dict`."""
    transient = attributes.get("_non_persistent_buffers_set")
    if isinstance(transient, Object) and transient.arguments:  # a set, before protocol 4
        transient = transient.arguments[0]
    names = transient[:_MOST_TRANSIENT_BUFFERS] if isinstance(transient, list) else []
    return {name for name in names if isinstance(name, str)}


def _module_state(attributes: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    left_out, state = _transient(attributes), []
    for part in filter(_is_dict, map(attributes.get, _MODULE_PARTS)):
        for key, value in _children(part) or []:
            state.append((key, None if isinstance(key, str) and key in left_out else value))
    return state


def _is_dict(value: Any) -> bool:
    return isinstance(value, Object) and (value.maker is None or value.kind == "OrderedDict")


def has_arrays(value: Any, seen: set[int]) -> bool:
    """Tell whether a value holds an array whose `id` is not in `seen`, and add all it holds."""
    arrays = [one for one in pickles.reachable(value, seen) if _is_array(one)]
    return bool(arrays)


def _is_array(value: Any) -> bool:
    return is_ndarray(value) or is_tensor(value) or storage_of(value) is not None
