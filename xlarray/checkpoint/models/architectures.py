"""Lists the parameters that transformers makes of a config, by the table from `tools/families`.

An *architecture* is a class of model, such as `LlamaForCausalLM`. Its row is a tree. A tensor is a
formula, and a module is a dictionary of its parts with its own formula under "". A number stands
for that entry of `modules`. A formula gives one of these:

    [rows, columns]        a tensor of these dimensions
    module                 a plain module, which is also what one without a formula is
    each(count)            a list of modules, each of which is the part "*"
    model(name, config)    another architecture; the name may be that of a task, as `AutoModel` is
    None                   nothing
    ...                    anything: the table does not know

Two parts are no tensors. "#heads" has an attention's query heads, KV heads and their width.
"#traits" says how a model's files are loaded.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.checkpoint.models.formulas import UNKNOWN, Call, Settings, has_index

Dimensions = tuple[int | None, ...]  # with None for a size that the config does not tell

_DEEPEST = 40  # of a name, which bounds configs that nest without end
_INDEX = re.compile(r"0|[1-9][0-9]{0,8}")


class Traits(NamedTuple):
    """Traits say how the model at `path` is loaded. Patterns are regular expressions for loaded
    names.
    """

    path: str
    is_tied: bool
    prefix: str = ""  # of its base model, which a file may have or lack
    conversions: str = ""  # the key of those in the table
    tied: Mapping[str, str] = {}
    optional: Collection[str] = ()
    ignored: Collection[str] = ()
    f32: Sequence[str] = ()  # what is loaded in f32 whatever the model's type
    f32_beside_f16: Sequence[str] = ()


@functools.cache
def table() -> Mapping[str, Any]:
    found: Mapping[str, Any] = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    return found


def kind_of(config: Mapping[str, Any]) -> str:
    """Return the name of the config's class in transformers, or "" for an unknown family."""
    return str(table()["configs"]["types"].get(str(config.get("model_type")), ""))


def possible_architectures(config: Mapping[str, Any]) -> list[str]:
    """Return the architecture that a config names, or else all of its family, bare model first."""
    kind, named = kind_of(config), config.get("architectures")
    known = table()["tasks"].get(kind, {}).get("all", [])
    if kind and isinstance(named, list) and named:
        own = [name for name in map(str, named) if name in known or _is_of(name, kind)]
        known = (own or known)[:1]  # a class of someone's own has the bare model inside
    return [row for name in known if (row := row_name(name, kind))]


def _is_of(name: str, kind: str) -> bool:
    """Tell whether an architecture takes this class of config, or one within it."""
    nested = table()["configs"].get(kind, {}).get("nested", {}).values()
    return table()["architectures"].get(name, {}).get("config") in (kind, *nested)


def row_name(name: str, kind: str) -> str | None:
    """Find an architecture's row for a class of config. A family may borrow another's class."""
    return next(
        (own for own in (f"{name} of {kind}", name) if own in table()["architectures"]), None
    )


def architecture_for(config: Mapping[str, Any], task: str) -> str:
    """Return the architecture that a class such as `AutoModelForCausalLM` takes for a config."""
    name: str = table()["tasks"][kind_of(config)][task]
    return name


class Architecture:
    """An architecture lists the parameters that it has under a config.

    `names` are those that a file may fill. They bound the work, since a list is followed only up to
    its first gap, and they settle the questions that the config leaves open.
    """

    def __init__(self, name: str, config: Mapping[str, Any], names: Collection[str] = ()) -> None:
        self.name, self.row = name.partition(" ")[0], name
        self.parameters: dict[str, Dimensions] = {}
        self.heads: dict[str, Dimensions] = {}  # by attention module
        self.counts: dict[str, int | None] = {}  # of each list of modules
        self.unknown: set[str] = set()  # the modules and tensors that may be anything
        self.varying: set[str] = set()  # those that are left out here, but not from every layer
        self.traits: list[Traits] = []
        self._parts: dict[str, set[str]] = {}  # of each module that `names` have
        for path in names:
            while path:
                path, _, word = path.rpartition(".")
                if path in self._parts:
                    self._parts[path].add(word)
                    break
                self._parts[path] = {word}
        self._guesses: dict[tuple[str, tuple[int, ...]], bool] = {}
        row = table()["architectures"][name]
        text = config.get("text_config")
        takes_text = isinstance(text, dict) and kind_of(text) == row["config"]
        if takes_text and kind_of(config) != row["config"]:
            config = config["text_config"]  # a language model was saved without its towers
        self._visit(row["tensors"], "", Settings(config, row["config"], table()["configs"]))

    def _visit(self, node: Any, path: str, settings: Settings) -> None:
        formula, parts = _opened(node)
        kinds = list(dict.fromkeys(kind for _, kind in self._possible(formula, settings)))
        if None in kinds:
            kinds.remove(None)
            if has_index(formula):
                self.varying.add(path)
            if not (kinds and self._is_there(path)):
                return
        if all(type(kind) is tuple for kind in kinds) and len(set(map(len, kinds))) == 1:
            sizes = tuple(
                own[0] if len(set(own)) == 1 else UNKNOWN for own in zip(*kinds, strict=True)
            )
            if path.endswith("#heads"):
                self.heads[path.rpartition(".")[0]] = sizes
            else:
                self.parameters[path] = sizes
        elif len(kinds) > 1 or not isinstance(kinds[0], Call) or path.count(".") > _DEEPEST:
            self.unknown.add(path)
        elif kinds[0].kind == "model":
            self._mount(path, *kinds[0].arguments)
        elif kinds[0].kind == "each":
            self._each(parts["*"], path, settings, kinds[0].arguments[0])
        else:
            self._module(parts, path, settings)

    def _module(self, parts: Mapping[str, Any], path: str, settings: Settings) -> None:
        if traits := parts.get("#traits"):
            fields = dict(table()["modules"][traits] if isinstance(traits, int) else traits)
            is_tied = bool(settings.get(fields.pop("tied_if", "None")))
            self.traits.append(Traits(path, is_tied, **fields))
        named = {_joined(path, name): part for name, part in parts.items() if name != "#traits"}
        for name, part in named.items():
            if self._is_there(name):
                self._settle(_opened(part)[0], settings)
        for name, part in named.items():
            self._visit(part, name, settings)

    def _each(self, node: Any, path: str, settings: Settings, count: Any) -> None:
        present = {int(word) for word in self._parts.get(path, ()) if _INDEX.fullmatch(word)}
        self.counts[path] = count = max(count, 0) if type(count) is int else UNKNOWN
        gap = min(set(range(len(present) + 1)) - present)
        end = max(present, default=-1) + 1 if count is UNKNOWN else count
        for index in sorted(index for index in {*present, gap} if index < end):
            inner = replace(settings, indices=(*settings.indices, index))
            self._visit(node, _joined(path, str(index)), inner)

    def _mount(self, path: str, name: str, settings: Any) -> None:
        if not isinstance(settings, Settings):
            settings = Settings({}, "", table()["configs"])
        name = table()["tasks"].get(settings.kind, {}).get(name, name)
        if own := row_name(name, settings.kind):
            row, inner = table()["architectures"][own], replace(settings, indices=())
            guesses, self._guesses = self._guesses, {}
            self._visit(row["tensors"], path, inner)
            self._guesses = guesses
        else:
            self.unknown.add(path)

    def _is_there(self, path: str) -> bool:
        parent, _, name = path.rpartition(".")
        return name in self._parts.get(parent, ())

    def _possible(self, formula: str, settings: Settings) -> list[tuple[dict[str, bool], Any]]:
        if len(found := settings.alternatives(formula)) == 1:
            return found
        return [
            (answers, kind)
            for answers, kind in found
            if all(self._guesses.get((q, settings.indices), a) == a for q, a in answers.items())
        ] or found

    def _settle(self, formula: str, settings: Settings) -> None:
        """Record the guesses that a present part implies, which hold for its neighbours too."""
        found = self._possible(formula, settings)
        needs = [set(answers.items()) for answers, kind in found if kind is not None]
        if len(found) > 1 and needs:
            for question, answer in set.intersection(*needs):
                self._guesses.setdefault((question, settings.indices), answer)


def _opened(node: Any) -> tuple[str, Mapping[str, Any]]:
    if isinstance(node, int):
        node = table()["modules"][node]
    if isinstance(node, str):
        return node, {}
    return node.get("", "module"), {name: part for name, part in node.items() if name}


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def starts_of(name: str) -> Iterator[str]:
    """Yield the modules that a name lies in, outermost first, and then the name."""
    words = name.split(".", _DEEPEST)
    return (".".join(words[:end]) for end in range(len(words) + 1))
