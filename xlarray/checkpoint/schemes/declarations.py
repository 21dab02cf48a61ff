"""Reads the places where a checkpoint declares its scheme, and keeps them true.

The *section* is in config.json or, for a file on its own, in its metadata. Some tools leave *notes*
besides or instead: a side file, or another entry of the metadata.
"""

from __future__ import annotations

import fnmatch
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint, Notes, Origin
from xlarray.checkpoint.patterns import Patterns
from xlarray.checkpoint.schemes import SCHEMES, fp8
from xlarray.checkpoint.schemes.weights import SECTION, Section
from xlarray.checkpoint.storage.json_files import json_bytes, json_object, read_optional
from xlarray.errors import InvalidValueError
from xlarray.naming import naming
from xlarray.shape.arguments import brief

_SECTIONS = SECTION, "compression_config"
_TOWER = "text_config"
_SIDE_FILES = {scheme.side_file: method for method, scheme in SCHEMES.items() if scheme.side_file}
_LAYERS = "_quantization_metadata"  # ComfyUI's entry of a file's metadata
# Every note is untrue once the weights are quantised anew. The recipe is llm-compressor's.
NO_NOTES: Notes = dict.fromkeys([*_SIDE_FILES, _LAYERS, "recipe.yaml"])

# The keys under which modules are named: those that are left alone, and those that are not.
_SPARED = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "llm_int8_skip_modules",
)
_DYNAMIC, _SIGNS = "dynamic", ("+:", "-:")  # GPTQ's, whose keys are expressions after a sign
_CHOSEN = "targets", "modules_to_convert", "layers", "quantized_layers", _DYNAMIC
_EXPRESSION = "re:"  # starts a regular expression, which must match the start of a name


class Declared(NamedTuple):
    """A result declares its scheme in its config, metadata and side files."""

    config: Mapping[str, Any]
    metadata: dict[str, str]
    files: Mapping[str, bytes | None]  # side files that change, or go


def read_declarations(origin: Origin, has_codes: bool) -> tuple[Section | None, Notes]:
    """Read the section and the notes.

    Files beside a checkpoint count only if it has codes, since otherwise they are stale.
    """
    # A supplied config describes other weights, so the source's own goes first.
    own = origin if origin.config_folder is None else replace(origin, config_folder=None)
    section = section_in(own.config)
    if section is None and SECTION in origin.metadata:
        section = json_object(origin.metadata[SECTION], SECTION)
    for place in own, origin:
        if has_codes and section is None:
            section = section_in(place.nearest_config)
    if section is not None and not isinstance(section, dict):
        raise InvalidValueError(f"{SECTION} must be a JSON object; got {brief(section)}")
    method = (section or {}).get("quant_method")
    names = [name for name, own in _SIDE_FILES.items() if has_codes and method in (None, own)]
    notes = {name: read_optional(origin.own_folder / name) for name in names}
    if has_codes and _LAYERS in origin.metadata:
        notes[_LAYERS] = json_object(origin.metadata[_LAYERS], _LAYERS)
    return section, {name: note for name, note in notes.items() if note}


def whole_section(section: Section | None, notes: Notes) -> Section | None:
    """Return the section, with what a side file of the same scheme adds."""
    for name, method in _SIDE_FILES.items():
        if (note := notes.get(name)) and (section or {}).get("quant_method") in (None, method):
            fields = note["quantization"] if isinstance(note.get("quantization"), dict) else note
            return {"quant_method": method, **fields, **(section or {})}
    return section


def declare(checkpoint: Checkpoint, in_config: bool) -> Declared:
    """Put the section into the config, or else into the metadata, and update the notes."""
    origin, config, notes = checkpoint.origin, checkpoint.config, checkpoint.notes
    with naming(origin.location):
        section = fp8.after_transposing(checkpoint.quantization, checkpoint.tensors.values())
    metadata = {key: text for key, text in origin.metadata.items() if key != SECTION}
    if in_config and section != section_in(config):
        config = _with_section(config, section)
    if not in_config and (section := whole_section(section, notes)) is not None:
        metadata[SECTION] = json.dumps(section, sort_keys=True)

    files: dict[str, bytes | None] = {}
    for name, note in notes.items():
        if name == _LAYERS and note is None:
            metadata.pop(name, None)
        elif name == _LAYERS and note != json.loads(metadata[name]):
            metadata[name] = json.dumps(note)
        elif name != _LAYERS and (checkpoint.is_rearranged or not origin.is_folder):
            files[name] = None if note is None else json_bytes(note)
    return Declared(config, metadata, files)


def section_in(config: Mapping[str, Any]) -> Any:
    """Find a config's section. A model with towers may keep it in its language model's config."""
    found = next((config[key] for key in _SECTIONS if config.get(key) is not None), None)
    if found is None and isinstance(tower := config.get(_TOWER), dict):
        return section_in({key: tower.get(key) for key in _SECTIONS})
    return found


def _with_section(config: Mapping[str, Any], section: Section | None) -> dict[str, Any]:
    config = {key: value for key, value in config.items() if key not in _SECTIONS}
    if isinstance(tower := config.get(_TOWER), dict):
        config[_TOWER] = {key: value for key, value in tower.items() if key not in _SECTIONS}
    return config if section is None else config | {SECTION: section}


def with_new_names(
    checkpoint: Checkpoint, names: Mapping[str, str], plain: Collection[str], gone: Collection[str]
) -> Checkpoint:
    """Update a checkpoint's declarations to follow a change of names.

    `names` has the old and new name of every tensor, `plain` the new ones of the matrices that are
    not quantised, and `gone` the old ones of those that are left out.
    """
    if checkpoint.quantization is None and not any(checkpoint.notes.values()):
        return checkpoint
    renamer = _Renamer(names, plain, gone)
    with naming(SECTION):
        section = renamer.rewritten(checkpoint.quantization)
        notes = {name: renamer.rewritten(note) for name, note in checkpoint.notes.items()}
    return replace(checkpoint, quantization=section, notes=notes)


def _module(name: str) -> str:
    return name.rpartition(".")[0]


class _Renamer:
    def __init__(self, names: Mapping[str, str], plain: Collection[str], gone: Collection[str]):
        self._modules = {_module(old): _module(new) for old, new in names.items()}
        # An entry may name a parent, which has a new name if all of its modules agree on one.
        self._places: dict[str, set[str]] = defaultdict(set)
        for old, new in names.items():
            old, new = _module(old), _module(new)
            while old:
                self._places[old].add(new)
                is_alike = old.rpartition(".")[2] == new.rpartition(".")[2]
                old, new = _module(old), _module(new) if is_alike else ""
        moved = {new for old, new in names.items() if _module(old) != _module(new)}
        self._has_moved, self._gone = bool(moved), set(map(_module, gone)) - self._places.keys()
        self._plain = sorted({_module(name) for name in moved.intersection(plain)} - {""})

    def rewritten(self, fields: Any, depth: int = 3) -> Any:
        if not isinstance(fields, dict) or not depth:
            return fields
        changed = {key: self.rewritten(value, depth - 1) for key, value in fields.items()}
        for key, value in fields.items():
            if key in _SPARED and isinstance(value, list):
                changed[key] = self._spared(value)
            elif key in _CHOSEN and isinstance(value, list):
                changed[key] = [new for entry in value for new in self._chosen(key, entry)]
            elif key in _CHOSEN and isinstance(value, dict):
                kept = {old: own for old, own in value.items() if old not in self._gone}
                changed[key] = {new: kept[old] for old in kept for new in self._chosen(key, old)}
        return changed

    def _new_name(self, entry: object) -> str | None:
        places = self._places.get(str(entry), ())
        if len(places) != 1:
            return None
        return next(iter(places)) or None

    def _spared(self, entries: list[Any]) -> list[Any]:
        """Rename a list of spared modules, and spell out a pattern that would now match others."""
        listed: list[Any] = []
        for entry in entries:
            before, after = self._matches("", entry)
            listed += [self._new_name(entry) or entry] if after <= before else sorted(before)
        vague = {str(entry) for entry in entries if not self._new_name(entry)}
        if vague - self._gone - {"lm_head"}:  # which has no tensor if it is tied
            known = set(map(str, listed))
            listed += [module for module in self._plain if module not in known]
        return listed

    def _chosen(self, key: str, entry: Any) -> list[Any]:
        """Spell out what a pattern stood for, unless it still stands for just that."""
        before, after = self._matches(key, entry)
        if before == after:
            return [self._new_name(entry) or entry]
        if key != _DYNAMIC:
            return sorted(before)
        sign = entry[:2] if entry.startswith(_SIGNS) else ""
        return [f"{sign}{re.escape(module)}$" for module in sorted(before)]

    def _matches(self, key: str, entry: Any) -> tuple[set[str], set[str]]:
        """Return the new names of the modules that a pattern matched, and those it matches now."""
        if not (self._has_moved and isinstance(entry, str)):
            return set(), set()
        matches: Callable[[str], object]
        if key == _DYNAMIC or entry.startswith(_EXPRESSION):
            expression = entry[2:] if entry.startswith(_SIGNS) else entry.removeprefix(_EXPRESSION)
            matches = Patterns([f"^(?:{expression}).*"]).first_match
        elif "*" in entry:
            matches = re.compile(fnmatch.translate(entry)).match
        else:
            return set(), set()
        before = {new for old, new in self._modules.items() if matches(old)}
        return before, set(filter(matches, self._modules.values()))
