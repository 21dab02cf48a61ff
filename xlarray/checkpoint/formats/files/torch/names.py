"""Finding the tensors in what `torch.save` was given, and naming each by its path there.

Dicts, lists and tuples are entered, and so are modules, whose tensors get the names of their
`state_dict`. Any other object is skipped, with a warning if there are tensors inside it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.formats.files.base import UNNAMED
from xlarray.checkpoint.formats.files.torch import pickles
from xlarray.checkpoint.formats.files.torch.pickles import Global, Object, Persistent
from xlarray.checkpoint.formats.files.torch.rebuilding import (
    Rebuilder,
    Storages,
    is_tensor,
    storage_of,
)
from xlarray.checkpoint.naming import naming_tensor, skipping
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, brief

# A branch that is shared is walked each time, so a small pickle can have very many paths.
_MOST_REPEATS = 1_000_000
_MOST_TRANSIENT_BUFFERS = 1024  # of one module
_MODULE_PARTS = "_parameters", "_buffers", "_modules"


def name_tensors(
    root: Any, pickle_bytes: int, storages: Storages
) -> tuple[dict[str, Tensor], tuple[str, ...]]:
    """The tensors, and warnings."""
    walk = _TreeWalk(Rebuilder(storages), most_values=pickle_bytes + _MOST_REPEATS)
    walk.visit(root, UNNAMED)
    warnings = []
    # Tensors that have a name already are no loss, wherever else they are referred to.
    seen = walk.named
    if lost := [name for name, value in walk.skipped if has_arrays(value, seen)]:
        reason = "arrays that are not plain torch tensors, or that lie inside other objects"
        warnings.append(skipping((name or "the top level" for name in dict.fromkeys(lost)), reason))
    if not walk.tensors:
        raise InvalidValueError("; ".join(["it holds no tensor that can be read", *warnings]))
    return walk.tensors, tuple(warnings)


class _TreeWalk:
    def __init__(self, rebuilder: Rebuilder, most_values: int) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.skipped: list[tuple[str, Any]] = []
        self.named: set[int] = set()  # the ids of those tensors, and of all that was entered
        self._rebuilder = rebuilder
        self._path: list[int] = []
        self._values_left, self._characters = most_values, 0

    def visit(self, value: Any, name: str) -> None:
        self._characters += len(name)
        if self._characters > MAX_HEADER_BYTES:
            raise InvalidValueError(f"the names have more than {MAX_HEADER_BYTES:,} characters")
        if is_tensor(value):
            self._take(value, name)
        elif id(value) in self._path:
            return
        elif (children := _children(value)) is None:
            self.skipped.append((name, value))
        else:
            self._enter(value, name, children)

    def _take(self, value: Object, name: str) -> None:
        with naming_tensor(name):
            tensor = self._rebuilder.tensor(value)
        attributes, self._rebuilder.attributes = self._rebuilder.attributes, []
        if tensor is None:
            self.skipped.append((name, value))
            return
        if self.tensors.setdefault(name, tensor) is not tensor:
            raise InvalidValueError(f"two tensors would both be named {brief(name)}")
        self.named.add(id(value))
        self.skipped += [(f"the attributes of {name}", held) for held in attributes]

    def _enter(self, value: Any, name: str, children: list[tuple[Any, Any]]) -> None:
        if len(self._path) == MAX_NESTING:
            raise InvalidValueError(f"values are nested more than {MAX_NESTING} deep")
        self._values_left -= len(children)
        if self._values_left < 0:
            raise InvalidValueError(f"the pickle repeats more than {_MOST_REPEATS:,} values")
        if isinstance(value, Object) and (value.entries or value.items):
            self.skipped.append((f"the attributes of {name}", value.state))
        self.named.add(id(value))
        self._path.append(id(value))
        for key, child in children:
            if not isinstance(child, Object | Persistent | tuple | list):
                continue
            if isinstance(key, str | float | None) or (isinstance(key, int) and abs(key) < 2**64):
                self.visit(child, f"{name}.{key}" if len(self._path) > 1 else str(key))
            else:
                self.skipped.append((name, child))
        self._path.pop()


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    """Keys and values, or None for an object that is not entered."""
    if isinstance(value, tuple | list):
        return list(enumerate(value))
    if not isinstance(value, Object):
        return None
    if value.maker is None or value.entries or value.items:
        return [*value.pairs(), *enumerate(value.items)]
    if value.kind == "OrderedDict":
        return _listed_pairs(value.arguments[0] if value.arguments else [])
    attributes = pickles.fields(value)
    if all(part in attributes for part in _MODULE_PARTS):
        return _module_state(attributes)
    # TorchScript keeps a module's tensors and submodules as plain attributes.
    if isinstance(value.maker, Global) and value.maker.module.startswith("__torch__"):
        return list(attributes.items())
    return None


def _listed_pairs(pairs: Any) -> list[tuple[Any, Any]] | None:
    """Python 2 gave an OrderedDict its entries as an argument."""
    if not isinstance(pairs, list):
        return None
    return [(p[0], p[1]) if isinstance(p, list) and len(p) == 2 else ((), p) for p in pairs]


def _module_state(attributes: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    transient = attributes.get("_non_persistent_buffers_set")
    if isinstance(transient, Object) and transient.arguments:  # a set, before protocol 4
        transient = transient.arguments[0]
    names = transient[:_MOST_TRANSIENT_BUFFERS] if isinstance(transient, list) else []
    left_out = {name for name in names if isinstance(name, str)}
    state = []
    for part in filter(_is_dict, map(attributes.get, _MODULE_PARTS)):
        for key, value in _children(part) or []:
            state.append((key, None if isinstance(key, str) and key in left_out else value))
    return state


def _is_dict(value: Any) -> bool:
    return isinstance(value, Object) and (value.maker is None or value.kind == "OrderedDict")


def has_arrays(value: Any, seen: set[int]) -> bool:
    """Apart from those whose `id` has been seen, as all of them are afterwards."""
    return sum(map(_is_array, pickles.reachable(value, seen))) > 0


def _is_array(value: Any) -> bool:
    is_numpy = isinstance(value, Object) and value.kind in ("_reconstruct", "_frombuffer")
    return is_numpy or is_tensor(value) or storage_of(value) is not None
