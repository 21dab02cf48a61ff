"""A file that lands in a model's folder must fit what the config and the index there describe."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint, Origin
from xlarray.checkpoint.formats.files import open_file
from xlarray.checkpoint.formats.folders import model
from xlarray.checkpoint.formats.folders.components import declaration
from xlarray.checkpoint.formats.folders.distributed import OFFSETS
from xlarray.checkpoint.formats.folders.filenames import visible_files, weight_files
from xlarray.checkpoint.formats.folders.index import INDEX_NAME
from xlarray.checkpoint.formats.folders.ranks import RECORD
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.models.conventions import is_head
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.schemes.declarations import section_in
from xlarray.checkpoint.schemes.recognition import is_fp8_matrix, is_wide_float
from xlarray.checkpoint.storage.local import LocalPath, local_paths
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief

CONFIGS = CONFIG, "adapter_config.json"
_MODEL_KEYS = "model_type", "architectures", "_class_name"  # one of which a model's config has
# The names under which loaders look for weights. They take a variant only on request.
_LOADED = re.compile(
    r"(model|diffusion_pytorch_model|adapter_model|consolidated)(?P<variant>\.\w+)?\.safetensors"
)
_NUMBER = re.compile(r"[0-9]+(?=[-_]?of[-_]?[0-9])")  # the 1 of model-1-of-4
_SIDE_SUFFIXES = ".json", ".jinja", ".model"


def check_no_part(target: LocalPath) -> None:
    """Refuse to replace any of the files that make up a model."""
    if target.path.is_file():
        place = _Place(target)
        if place.is_one_of_several or place.is_loaded:
            raise _one_of_several()


def check_model_stays_true(target: LocalPath, result: Checkpoint, draft: Draft) -> None:
    """Refuse weights that a folder's loader would read, unless they are what it expects."""
    place = _Place(target)
    # A rank may be cast on its own, which keeps its record of how it was cut.
    stays_rank = place.is_rank and _is_made_of(result, place.old) and not result.is_rearranged
    if place.is_one_of_several and not stays_rank:
        raise _one_of_several()
    if not place.is_loaded:
        return
    if change := _untrue_after(place, result, draft):
        raise InvalidValueError(
            f"the {place.described_by} beside this would be untrue, since {change}; give a new "
            f"folder as the result, and the model's folder as the source or as --config"
        )


class _Place:
    """A place holds what a folder's config, indices and weights say about one file name in it.

    A damaged file says nothing, and may be replaced.
    """

    def __init__(self, target: LocalPath) -> None:
        self._folder, self._name = folder, name = target.parent, target.name
        # Nothing loads a model from a folder that cannot be listed.
        self._entries = entries = folder.list() if os.access(folder.path, os.R_OK) else {}
        self.old: Origin | None = None  # the weights that loaders now read in its place
        if exists := target.path.is_file():
            with contextlib.suppress(InvalidValueError, InvalidTypeError):
                self.old = open_file(target)
        self.is_rank = bool(self.old and self.old.metadata.keys() & {RECORD, OFFSETS})

        indices = {one: self._json(one) for one in entries if INDEX_NAME.fullmatch(one)}
        self.described_by = next((one for one in (*CONFIGS, *indices) if one in entries), None)
        self.indexed: set[str] = set()  # the tensors that an index expects in it
        has_other_files = False
        for index in indices.values():
            if isinstance(files := index.get("weight_map"), dict) and name in files.values():
                self.indexed |= {tensor for tensor, file in files.items() if file == name}
                has_other_files |= len(self.indexed) < len(files)
        is_side_file = self.described_by is not None and name.endswith(_SIDE_SUFFIXES)
        self.is_one_of_several = exists and (
            self.is_rank or has_other_files or is_side_file or self._has_numbered_siblings()
        )

        usual = _LOADED.fullmatch(name)
        self.is_variant = bool(usual and usual["variant"])
        may_be_loaded = usual or self.old or self.indexed
        self.config = self._json(CONFIG) if may_be_loaded else {}
        if usual and not self.is_variant:
            self.old = self.old or self._hidden_weights(target.path.stem)
        self.is_loaded = self.described_by is not None and bool(
            self.indexed or (usual and (self.old or not self.is_variant)) or self._is_the_weights()
        )

    def _json(self, name: str) -> Mapping[str, Any]:
        with contextlib.suppress(InvalidValueError):
            if isinstance(fields := declaration(self._folder, self._entries, name), dict):
                return fields
        return {}

    def _has_numbered_siblings(self) -> bool:
        series = _NUMBER.sub("", self._name)
        return any(_NUMBER.sub("", one) == series for one in self._entries if one != self._name)

    def _is_the_weights(self) -> bool:
        """Tell whether a file of an unusual name holds the weights that the config describes."""
        if self.old is None or self.old.properties is not None:
            return False
        is_only_one = weight_files(visible_files(self._entries)) == [self._name]
        is_of_a_model = any(key in self.config for key in _MODEL_KEYS)
        is_named = self.config.get(model.WEIGHTS_KEY) == self._name
        return self.is_rank or is_named or (is_only_one and is_of_a_model)

    def _hidden_weights(self, stem: str) -> Origin | None:
        """Find the weights in whose place a loader would read a new file."""
        if model.has_usual_weights(self._entries):
            with contextlib.suppress(InvalidValueError):
                found = model.open_model(self._folder, self._entries)
                if isinstance(found, Origin) and found.stem == stem:
                    return found
        return None


def _one_of_several() -> InvalidValueError:
    return InvalidValueError(
        "this is one of a model's several files, which must fit each other; give the result "
        "another name, or convert the whole folder to a new one"
    )


def _is_made_of(result: Checkpoint, old: Origin | None) -> bool:
    return bool(old and local_paths(old.files.values()) & local_paths(result.origin.files.values()))


def _untrue_after(place: _Place, result: Checkpoint, draft: Draft) -> str | None:
    """Say how the result differs from the weights that the folder describes, if it does."""
    old, new, config = place.old, draft.tensors, place.config
    if expected := set(old.tensors) if old else place.indexed:
        spare = filter(is_head, expected) if config.get("tie_word_embeddings") else ()
        if gained := new.keys() - expected:
            return f"the model would gain {brief(min(gained))}"
        if lost := expected.difference(new, spare):
            return f"the model would lose {brief(min(lost))}"
    if old and (changed := [name for name in new if not _is_alike(old.tensors[name], new[name])]):
        return f"{brief(changed[0])} would become {new[changed[0]].shape}"
    if result.is_rearranged and _is_made_of(result, old):
        return "its weights would be rearranged"
    return None if place.is_variant or not config else _contradiction(place, result, draft)


def _is_alike(old: Node, new: Node) -> bool:
    """Tell whether a loader takes one tensor for the other. It casts among the wide floats."""
    are_floats = is_wide_float(old) and is_wide_float(new)
    return old.dimensions == new.dimensions and (are_floats or old.element_type is new.element_type)


def _contradiction(place: _Place, result: Checkpoint, draft: Draft) -> str | None:
    """Say how the result differs from the scheme or the type that the config declares."""
    section, declared = section_in(place.config), model_type(place.config)
    if result.quantization is not None and result.quantization != section:
        return "it does not declare the result's scheme"
    if place.old:
        before, after = (
            {tensor.element_type for tensor in one.tensors.values()} for one in (place.old, draft)
        )
        return f"no weight would be {declared} any more" if declared in before - after else None
    # One shard of a quantised model may well have no quantised weight.
    if section is not None and result.quantization is None and not place.indexed:
        return "it declares a scheme, and the result is not quantised"
    if section is None and declared and any(map(is_fp8_matrix, draft.tensors.values())):
        return f"the weights would not be {declared}"
    return None
