"""The record of a saved tree: all of it but the arrays' values.

docs/specifications/saved-trees.md defines it, and released files must stay readable. In memory a
saved value is a `Container`, a `SavedArray`, or a number, text or None as itself.
"""

from __future__ import annotations

import collections
import functools
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import optree

from xlarray.checkpoint.storage.json_files import json_object
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.pytrees import Keys, Structure, Tree, branches, dotted
from xlarray.shape.arguments import MAX_NESTING, brief

Saved: TypeAlias = Any

MISSING = object()
_VERSION = 1
_SEQUENCES: dict[str, type] = {"list": list, "tuple": tuple}
_MAPPINGS: dict[str, type] = {
    "dict": dict,
    "ordered_dict": collections.OrderedDict,
    "counter": collections.Counter,
}
_KINDS = {kind: name for name, kind in (_SEQUENCES | _MAPPINGS).items()}
_NAMED_TUPLE = "named_tuple"


class SavedArray(NamedTuple):
    name: str
    library: str
    generator: str | None = None  # of one of JAX's random keys


@dataclass(frozen=True)
class Container:
    kind: str
    children: Mapping[Any, Saved]  # a sequence's are by position
    class_name: str | None = None  # of a named tuple

    @functools.cached_property
    def by_text(self) -> dict[str, Saved]:
        return {str(key): child for key, child in self.children.items()}


def is_value(leaf: Any) -> bool:
    """Tell whether the record holds this leaf itself. NumPy's numbers are arrays."""
    is_python = leaf is None or isinstance(leaf, (str, int, float, complex))
    return is_python and not isinstance(leaf, np.number)


def describe(structure: Structure, leaves: Iterator[Saved]) -> Saved:
    """Give the record of a tree, from those of its leaves."""
    if (own := structure.type) is None:
        return next(leaves)
    children = {key: describe(child, leaves) for key, child in branches(structure)}
    if optree.is_namedtuple_class(own):
        return Container(_NAMED_TUPLE, children, f"{own.__module__}:{own.__name__}")
    if own in _KINDS:
        return Container(_KINDS[own], children)
    is_sequence = issubclass(own, list | tuple | collections.deque)
    if is_sequence and list(children) == list(range(len(children))):
        return Container("tuple" if issubclass(own, tuple) else "list", children)
    return Container("dict", children)


def find(saved: Saved, keys: Keys) -> Saved:
    """Give what was saved at a place, or `MISSING`."""
    for key in keys:
        if not isinstance(saved, Container):
            return MISSING
        saved = (
            saved.children[key] if key in saved.children else saved.by_text.get(str(key), MISSING)
        )
    return saved


def arrays_in(saved: Saved) -> Iterator[SavedArray]:
    if isinstance(saved, SavedArray):
        yield saved
    elif isinstance(saved, Container):
        for child in saved.children.values():
            yield from arrays_in(child)


def built(saved: Saved, array: Callable[[SavedArray], Any]) -> Any:
    """Make the tree that was saved."""
    if isinstance(saved, SavedArray):
        return array(saved)
    if not isinstance(saved, Container):
        return saved
    children = {key: built(child, array) for key, child in saved.children.items()}
    if saved.kind in _SEQUENCES:
        return _SEQUENCES[saved.kind](children.values())
    if saved.kind in _MAPPINGS:
        return _MAPPINGS[saved.kind](children)
    return tuple.__new__(_named_tuple(str(saved.class_name), tuple(children)), children.values())


def _named_tuple(class_name: str, fields: tuple[str, ...]) -> Any:
    """Find a class among the loaded modules. Nothing is imported, and nothing is called."""
    module, _, name = class_name.partition(":")
    found: Any = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    if optree.is_namedtuple_class(found) and found._fields == fields:
        return found
    return _look_alike(name, fields)


@functools.lru_cache(maxsize=256)
def _look_alike(name: str, fields: tuple[str, ...]) -> Any:
    try:
        return collections.namedtuple(name, fields, rename=True)
    except ValueError:
        raise _damaged(name) from None


def merged(texts: Iterable[str]) -> str:
    """Join the records of several ranks. A mapping may have other keys on each."""
    whole = functools.reduce(_merged, map(parse, texts))
    if len(names := [array.name for array in arrays_in(whole)]) > len(set(names)):
        raise differing(collections.Counter(names).most_common(1)[0][0])
    return to_text(whole)


def _merged(ours: Saved, theirs: Saved, keys: Keys = ()) -> Saved:
    if isinstance(ours, Container) and isinstance(theirs, Container) and ours.kind == theirs.kind:
        if ours.kind in _MAPPINGS or ours.children.keys() == theirs.children.keys():
            children = dict(ours.children)
            for key, child in theirs.children.items():
                children[key] = _merged(children.get(key, child), child, (*keys, key))
            return replace(ours, children=children)
    elif _to_json(ours) == _to_json(theirs):
        return ours
    raise differing(dotted(keys))


def differing(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"{brief(name)} is not the same on all ranks; make it so, or give each rank's a key of its "
        f'own, as in {{"random": {{rank: state}}}}'
    )


def to_text(saved: Saved) -> str:
    fields = {"version": _VERSION, "tree": _to_json(saved)}
    try:
        return json.dumps(fields, separators=(",", ":"))
    except ValueError as error:  # Python limits the digits of an integer
        raise InvalidValueError(f"the tree cannot be written as JSON: {error}") from None


def _to_json(saved: Saved) -> Any:
    if isinstance(saved, SavedArray):
        generator = {"generator": saved.generator} if saved.generator else {}
        return {"array": saved.name, "library": saved.library, **generator}
    if isinstance(saved, Container):
        if saved.kind in _SEQUENCES:
            return {saved.kind: list(map(_to_json, saved.children.values()))}
        pairs = [[_key_to_json(key), _to_json(child)] for key, child in saved.children.items()]
        return {saved.kind: pairs, **({"class": saved.class_name} if saved.class_name else {})}
    if isinstance(saved, complex):
        return {"complex": [_to_json(saved.real), _to_json(saved.imag)]}
    if isinstance(saved, float) and not math.isfinite(saved):
        return {"float": repr(saved)}
    return saved


def _key_to_json(key: Any) -> Any:
    if type(key) is str:
        return key
    tree = Tree.of(key)
    leaves = [one.item() if isinstance(one, np.generic) else one for one in tree.leaves.values()]
    if not all(map(is_value, leaves)):
        raise InvalidTypeError(
            f"a key is text, a number, None or a tuple of those; got {brief(key)}"
        )
    return _to_json(describe(tree.structure, iter(leaves)))


def parse(text: str) -> Saved:
    fields = json_object(text, "the record of the tree")
    if (version := fields.get("version")) != _VERSION:
        raise InvalidValueError(
            f"the record of the tree has version {brief(version)}, "
            f"and this release reads version {_VERSION}"
        )
    return _from_json(fields.get("tree", []), 0)


def _from_json(fields: Any, depth: int) -> Saved:
    if not isinstance(fields, dict | list):
        return fields
    match fields:
        case {"array": str(name), "library": str(library), "generator": str(generator)}:
            return SavedArray(name, library, generator)
        case {"array": str(name), "library": str(library)}:
            return SavedArray(name, library)
        case {"float": "inf" | "-inf" | "nan" as text}:
            return float(text)
        case {"complex": [real, imaginary]} if depth < 2 * MAX_NESTING:
            parts = [_from_json(part, depth + 1) for part in (real, imaginary)]
            if all(isinstance(part, float) for part in parts):
                return complex(*parts)
        case dict() if depth < 2 * MAX_NESTING:  # a key may nest as deeply as the tree
            for kind in *_SEQUENCES, *_MAPPINGS, _NAMED_TUPLE:
                if isinstance(fields.get(kind), list):
                    return _container(kind, fields, depth + 1)
    raise _damaged(fields)


def _container(kind: str, fields: dict[str, Any], depth: int) -> Container:
    if kind in _SEQUENCES:
        return Container(kind, dict(enumerate(_from_json(one, depth) for one in fields[kind])))
    children = {}
    for pair in fields[kind]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise _damaged(pair)
        try:
            key = built(_from_json(pair[0], depth), lambda _: [])
            children[key] = _from_json(pair[1], depth)
        except TypeError:  # the key is not hashable
            raise _damaged(pair[0]) from None
    if len(children) < len(fields[kind]):
        raise _damaged(fields)
    return Container(kind, children, str(fields.get("class")) if kind == _NAMED_TUPLE else None)


def _damaged(fields: Any) -> InvalidValueError:
    return InvalidValueError(f"the record of the tree is damaged at {brief(fields)}")
