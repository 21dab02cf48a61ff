"""A checkpoint: lazy tensors, and what is known about them. Steps make new ones from old."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from xlarray.checkpoint.quantized import listed_shape, planes_of
from xlarray.checkpoint.storage.files import File, Location
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.checkpoint.storage.permissions import PUBLIC, Permissions
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import check_unchanged
from xlarray.graph.nodes import Node
from xlarray.literal.stored import Stored
from xlarray.naming import in_natural_order, listing, naming
from xlarray.shape.arguments import brief
from xlarray.shape.block_types import BlockShape
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.shape import Shape

if TYPE_CHECKING:
    from xlarray.checkpoint.properties import Property

CONFIG = "config.json"
TREE = "xlarray.tree"  # the key in a file's metadata under which a saved tree has its record
STEM = "model"  # what the names of weights and their index usually start with

# By a side file's name or a key of the metadata: what it says of the scheme, or None to remove it.
Notes: TypeAlias = Mapping[str, Mapping[str, Any] | None]


class Index(NamedTuple):
    """Results keep these contents of a folder's index file."""

    name: str  # of a result's index
    fields: Mapping[str, Any]
    files: Mapping[str, str]  # the name of each tensor's file


@dataclass(frozen=True)
class Origin:
    """An origin holds the files that a checkpoint was opened from, and what their headers say."""

    location: Location
    tensors: Mapping[str, Node]  # as stored, in the order of their names
    metadata: Mapping[str, str]
    files: Mapping[str, File]  # by name: those that hold the tensors or their index
    is_folder: bool = False
    stem: str = STEM  # libraries look for a folder's weights by name, so results keep it
    index: Index | None = None
    ways: int | None = None  # the number of ranks
    may_lack_ranks: bool = False  # true if nothing records how many ranks there should be
    rules: Mapping[str, str] | None = None  # by which `split` cut each tensor
    components: tuple[str, ...] = ()  # subfolders with weights that belong to the model
    prefix: str = ""  # of a component: its subfolder and a slash, with which its keys start
    internals: frozenset[str] = frozenset()  # further entries of the folder that hold the weights
    value_name: str | None = None  # of the one value of a file that has no names
    literal: Stored | None = None  # that value, if it is more than its arrays
    unread: Mapping[str, str] = field(default_factory=dict)  # by name: why an array cannot be read
    warnings: tuple[str, ...] = ()
    properties: Mapping[str, Property] | None = None  # of a GGUF, which `metadata` has as text
    config_folder: Location | None = None  # from which the user supplies a config and a tokenizer

    @property
    def is_pipeline(self) -> bool:
        """Tell whether all its weights are those of components."""
        return bool(self.components) and not self.files

    @property
    def is_split(self) -> bool:
        """Tell whether it is a folder that `split` wrote."""
        return self.rules is not None

    @property
    def config(self) -> Mapping[str, Any]:
        """Return the config.json of the model's own or supplied folder, or an empty mapping."""
        return self.nearest_config if self.has_folder else {}

    @property
    def has_folder(self) -> bool:
        """Tell whether the files in `nearest_folder` are known to belong to this model."""
        return self.is_folder or self.config_folder is not None

    @functools.cached_property
    def nearest_config(self) -> Mapping[str, Any]:
        """Return `nearest_folder`'s config.json. Beside a lone file it may be another model's."""
        return read_optional(self.nearest_folder / CONFIG)

    @property
    def nearest_folder(self) -> Location:
        return self.config_folder or self.own_folder

    @property
    def own_folder(self) -> Location:
        return self.location if self.is_folder else self.location.parent

    @property
    def folder_permissions(self) -> Permissions:
        return self.location.permissions if self.is_folder else PUBLIC

    def refuse_pipeline(self, participle: str) -> None:
        if self.is_pipeline:
            with naming(self.location):
                raise InvalidValueError(
                    f"a pipeline is not {participle} as a whole; give the folder of a component, "
                    f"such as {brief(self.components[0])}"
                )

    def refuse_unread(self, wanted: Container[str], remedy: str = "--except leaves out") -> None:
        """Refuse if any of the wanted names is that of an array which cannot be read."""
        if names := [name for name in self.unread if name in wanted]:
            first = min(names, key=in_natural_order)
            reason = f"{brief(first)}: {self.unread[first]}" if names[1:] else self.unread[first]
            raise InvalidValueError(
                f"{listing(names)} cannot be read ({reason}); {remedy} what you do not need"
            )

    def check_unchanged(self) -> None:
        """Refuse if a file has changed since it was opened. Call this after reading values."""
        check_unchanged(self.files.values())


class Step(NamedTuple):
    """A step says in words what happens to one tensor of the source."""

    name: str
    shape: Shape | BlockShape
    action: str


class Plan(list[Step]):
    """A plan lists the steps of a command, one for each tensor of its source."""

    def __init__(
        self,
        steps: Iterable[Step],
        sizes: Mapping[Path, int] | None = None,
        rules: Iterable[object] = (),
    ) -> None:
        super().__init__(steps)
        self.sizes = dict(sizes or {})
        """This maps each file of weights to its bytes, for a GGUF or for several results."""
        self.byte_size = sum(self.sizes.values()) if self.sizes else None
        self.rules = list(rules)
        """These are the rules that a split or a merge used, if `auto` was given."""


class Output(NamedTuple):
    """An output is a tensor as a result stores it."""

    key: str
    name: str
    tensor: Node


def keys_by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, str]:
    """Map names in a result to keys, from (key, name) pairs. Refuse two keys with one name."""
    keys: dict[str, str] = {}
    for key, name in pairs:
        if keys.setdefault(name, key) != key:
            raise InvalidValueError(
                f"{brief(keys[name])} and {brief(key)} would both give a tensor {brief(name)}"
            )
    return keys


@dataclass(frozen=True)
class Checkpoint:
    """A tensor's *key* is its name in the source, which is what globs match.

    A quantised weight that has been recognised is one tensor, under the name of the plain weight.
    """

    origin: Origin
    tensors: Mapping[str, Node]
    names: Mapping[str, str] = field(default_factory=dict)  # in the result, if not the key
    actions: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # in words, by key
    # By key: the stored tensors that each is made of. One that is its own source needs no entry.
    sources: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # By key: the type in the result of what is computed in f32, and is not rounded until the end.
    types: Mapping[str, PrimitiveType] = field(default_factory=dict)
    new_config: Mapping[str, Any] | None = None
    new_files: Mapping[str, bytes] = field(default_factory=dict)  # of a folder, by their paths
    quantization: Mapping[str, Any] | None = None  # the config's quantisation section
    notes: Notes = field(default_factory=dict)
    quantized_keys: frozenset[str] = frozenset()  # the source's codes and scales
    adapters: tuple[Origin, ...] = ()  # those that were merged
    adapted: frozenset[str] = frozenset()  # the keys that they changed
    is_rearranged: bool = False  # then a record of how it was cut is no longer true
    has_all_tensors: bool = True

    @classmethod
    def of(cls, origin: Origin) -> Checkpoint:
        return cls(origin, origin.tensors)

    @property
    def config(self) -> Mapping[str, Any]:
        return self.origin.config if self.new_config is None else self.new_config

    @property
    def source_keys(self) -> list[str]:
        """List what globs can match: stored arrays, and the quantised weights made of them."""
        return list(dict.fromkeys([*self.origin.tensors, *self.sources, *self.origin.unread]))

    @property
    def other_names(self) -> Mapping[str, Sequence[str]]:
        """Map another container's tensor names to keys. Globs may use those names too."""
        return {}

    @property
    def has_gguf_names(self) -> bool:
        return self.origin.properties is not None

    def name_of(self, key: str) -> str:
        return self.names.get(key, key)

    def type_of(self, key: str) -> PrimitiveType:
        return self.types.get(key) or self.tensors[key].element_type

    def sources_of(self, key: str) -> tuple[str, ...]:
        return self.sources.get(key, (key,))

    def made_of(self, stored: Collection[str]) -> list[str]:
        """Return the keys of the tensors that are made of any of these stored tensors."""
        return [key for key in self.tensors if any(s in stored for s in self.sources_of(key))]

    def outputs(self, key: str) -> list[Output]:
        """List the tensors that a result stores for a key: one, or a quantised weight's planes."""
        tensor = self.tensors[key]
        planes, new_names = planes_of(tensor, key), planes_of(tensor, self.name_of(key))
        pairs = zip(planes.items(), new_names, strict=True)
        return [Output(own, self.names.get(own, name), plane) for (own, plane), name in pairs]

    def all_outputs(self) -> Iterator[Output]:
        for key in self.tensors:
            yield from self.outputs(key)

    def changed(self, tensors: Mapping[str, Node], actions: Mapping[str, str]) -> Checkpoint:
        """Return a copy with some tensors replaced, and with actions added to their history."""
        noted = {key: (*self.actions.get(key, ()), words) for key, words in actions.items()}
        return replace(self, tensors={**self.tensors, **tensors}, actions={**self.actions, **noted})

    def plan(self) -> list[Step]:
        """Return a step for each stored tensor. A weight's actions go to its first source."""
        names = {output.key: output.name for output in self.all_outputs()}
        words = {stored: list(self.actions.get(stored, ())) for stored in self.origin.tensors}
        for key in reversed(list(self.tensors)):
            if (first := self.sources_of(key)[0]) != key and first in self.tensors:
                words[first].append(f"copy to {self.name_of(key)}")
            elif first != key and key in self.actions:
                words[first] = list(self.actions[key])
            if key not in names and key in self.names and (self.actions.get(key) or key == first):
                words[first].append(f"rename to {self.names[key]}")
        steps = []
        for key, tensor in self.origin.tensors.items():
            if names.get(key, key) != key:
                words[key].append(f"rename to {names[key]}")
            otherwise = "copy" if key in names else "leave out"
            steps.append(Step(key, listed_shape(tensor), ", ".join(words[key]) or otherwise))
        return steps


@dataclass(frozen=True, kw_only=True)
class Translated(Checkpoint):
    """A translated model has a container's tensor names, and is in that container's order."""

    original: Checkpoint
    original_keys: Mapping[str, tuple[str, ...]]  # of the tensors that each is made of
    properties: Mapping[str, Property]  # which take the place of the config and the tokenizer
    overflowing: tuple[str, ...] = ()  # the ends of the names of matrices with inputs beyond f16
    other_files: tuple[File, ...] = ()  # those that are read besides the weights

    def sources_of(self, key: str) -> tuple[str, ...]:
        return tuple(s for part in self.original_keys[key] for s in self.original.sources_of(part))

    def plan(self) -> list[Step]:
        """Give the original's plan, with each tensor's new name and type."""
        original, words = self.original, dict[str, list[str]]()
        for name, tensor in self.tensors.items():
            kind, keys = listed_shape(tensor).element_type, self.original_keys[name]
            for key in keys:
                own = words.setdefault(key, [])
                if name != original.name_of(key):
                    own.append(f"stack in {name}" if len(keys) > 1 else f"write as {name}")
                if kind != listed_shape(original.tensors[key]).element_type:
                    verb = "cast" if isinstance(kind, PrimitiveType) else "quantise"
                    own.append(f"{verb} to {kind}")
        actions = {key: ", ".join(own) for key, own in words.items() if own}
        actions |= {key: "leave out" for key in original.tensors if key not in words}
        return original.changed({}, actions).plan()
