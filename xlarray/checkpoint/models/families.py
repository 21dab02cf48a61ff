"""The table of model families, by their `model_type` in config.json.

`tools/families` generates it from transformers. In its names, a star stands for an index.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple


class Experts(NamedTuple):
    """A family stores its experts in this way.

    A loaded model has `gate_up_proj` or `up_proj`, and `down_proj`, with the experts on the first
    axis.
    """

    # An expert's modules in a file, in that order. If it is empty, loaders take only stacks.
    parts: Sequence[str] = ()
    only_for: str | None = None  # the one `quant_method` with which loaders take them separate
    transposed: bool = False  # whether inputs come before outputs when they are stacked
    interleaved: bool = False  # whether gate and up take turns, rather than follow each other

    def has_inputs_first(self, gate_up: Sequence[int] | None, down: Sequence[int] | None) -> bool:
        """Tell whether a layer's stacks, of these dimensions, have inputs before outputs.

        Qwen3-VL's files have either order, so the family's counts only if the dimensions fit
        neither, or a stack is absent.
        """
        shown = shows_inputs_first(gate_up, down) if gate_up and down else None
        return self.transposed if shown is None else shown


def shows_inputs_first(gate_up: Sequence[int], down: Sequence[int]) -> bool | None:
    """Tell whether both stacks have inputs first. Return None if they fit neither order."""
    if (gate_up[1], gate_up[2]) == (2 * down[2], down[1]):
        return False
    if (gate_up[1], gate_up[2]) == (down[2], 2 * down[1]):
        return True
    return None


class Family(NamedTuple):
    prefix: str = "model"  # of the names in a model that has a head. A file may lack it.
    # The towers' names lack that prefix.
    towers: Sequence[str] = ()  # the modules beside the language model
    # Linear modules without a tensor of their own, but for `lm_head`. After "*.", in each layer.
    unstored: Sequence[str] = ()
    roles: Mapping[str, str] = {}  # by the name within a layer, where it is not the usual one
    # From the start of a name in a file to the loaded model's. After "*.", within a layer.
    renames: Mapping[str, str] = {}
    experts: Experts = Experts()

    def loaded_name(self, name: str) -> str:
        return _renamed(name, self.renames)

    def stored_name(self, name: str) -> str:
        return _renamed(name, {new: old for old, new in self.renames.items()})

    def without_prefix(self, name: str) -> str:
        return name.removeprefix(f"{self.prefix}.")


class FamilyTable(NamedTuple):
    version: str  # of transformers
    settings: Mapping[str, Sequence[str]]  # the other keys under which configs have each
    # Modules' own names that stand for a linear layer, or a narrow one, in most families.
    linear: frozenset[str]
    gates: frozenset[str]
    prefixes: Mapping[str, str]
    rows: Mapping[str, Mapping[str, Any]]


@functools.cache
def table() -> FamilyTable:
    fields = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    rows = {name: row for row in fields["families"] for name in row.pop("types")}
    names = frozenset(fields["linear"]), frozenset(fields["gates"])
    return FamilyTable(fields["transformers"], fields["settings"], *names, fields["prefixes"], rows)


def family_of(config: Mapping[str, Any]) -> Family | None:
    name = str(config.get("model_type"))
    if (row := table().rows.get(name)) is None:
        return None
    fields = {**row, "experts": Experts(**row.get("experts", {}))}
    return Family(table().prefixes.get(name, "model"), **fields)


def at_first_index(name: str) -> tuple[str, str, str]:
    """Split a name into its list of layers, the layer's index and the name within the layer.

    A name without an index gives `(name, "", "")`.
    """
    words = name.split(".")
    at = next((at for at, word in enumerate(words) if word.isdecimal()), len(words))
    return ".".join(words[:at]), "".join(words[at : at + 1]), ".".join(words[at + 1 :])


def starred(name: str) -> str:
    return ".".join("*" if word.isdecimal() else word for word in name.split("."))


def is_within(name: str, parent: str) -> bool:
    return name == parent or name.startswith(f"{parent}.")


def _renamed(name: str, renames: Mapping[str, str]) -> str:
    if not renames:
        return name
    stem, index, tail = at_first_index(name)
    tail = _replace_start(f"*.{tail}", renames).removeprefix("*.")
    return ".".join(filter(None, (_replace_start(stem, renames), index, tail)))


def _replace_start(name: str, renames: Mapping[str, str]) -> str:
    """Replace the longest start that `renames` has, unless the name has the new start already."""
    pattern, words = starred(name), name.split(".")
    old = max((old for old in renames if is_within(pattern, old)), key=len, default=None)
    if old is None or (len(renames[old]) > len(old) and is_within(pattern, renames[old])):
        return name
    indices = iter([own for own, word in zip(words, old.split("."), strict=False) if word == "*"])
    start = (next(indices, "0") if word == "*" else word for word in renames[old].split("."))
    return ".".join([*start, *words[old.count(".") + 1 :]])
