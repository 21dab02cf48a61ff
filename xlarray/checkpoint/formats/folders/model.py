"""Chooses which files of a model folder are its weights, as the folder's loader would."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

from xlarray.checkpoint.checkpoint import CONFIG, STEM, Origin
from xlarray.checkpoint.formats.files import check_whole, format_named, open_file, open_files
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.folders import distributed, ranks
from xlarray.checkpoint.formats.folders.components import PIPELINE, declaration, find_components
from xlarray.checkpoint.formats.folders.filenames import (
    ADAPTER_STEM,
    ADAPTER_WEIGHTS,
    is_for_resuming,
    numbered_count,
    visible_files,
    weight_files,
    without_variants,
)
from xlarray.checkpoint.formats.folders.index import (
    INDEX_NAME,
    open_indexed,
    read_index,
    result_stem,
)
from xlarray.checkpoint.storage.files import EntryKind, Location
from xlarray.errors import InvalidValueError
from xlarray.naming import listing, naming
from xlarray.shape.arguments import printable

WEIGHTS_KEY = "transformers_weights"  # of a config that names its weights

# In the order in which transformers, diffusers and PEFT look for them.
_FIRST_CHOICES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
# What we wrote goes before these, since they may have come along with it.
_SECOND_CHOICES = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
    *ADAPTER_WEIGHTS,
)
_DIFFUSERS_STEM = "diffusion_pytorch_model"
# With one of these, a folder is for Mistral's or AutoGPTQ's loader, which has other names.
_OTHER_LOADERS = "params.json", "quantize_config.json"


def has_usual_weights(entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether the folder has weights that a loader would read, whatever lies beside them."""
    return any(name in entries for name in _FIRST_CHOICES + _SECOND_CHOICES)


def is_adapter(origin: Origin) -> bool:
    """Tell whether these weights are named as peft names an adapter's."""
    return origin.stem == ADAPTER_STEM or origin.location.name in ADAPTER_WEIGHTS


def loaded_stem(origin: Origin, config: Mapping[str, Any], beside: Collection[str]) -> str:
    """Return the stem under which a result's loader looks for weights, given its other files."""
    if is_adapter(origin):
        return ADAPTER_STEM
    usual = _DIFFUSERS_STEM if "_diffusers_version" in config else STEM
    if origin.config_folder is not None:
        return usual
    is_found = origin.stem.partition(".")[0] in (STEM, _DIFFUSERS_STEM) or WEIGHTS_KEY in config
    has_loader = "model_type" in config or usual != STEM
    is_for_another = any(name in beside for name in _OTHER_LOADERS)
    return usual if has_loader and not (is_found or is_for_another) else origin.stem


def open_model(folder: Location, entries: Mapping[str, EntryKind]) -> Origin | list[Origin]:
    """Open the checkpoint, or each file if the folder does not say how they belong together."""
    components = find_components(folder, entries)
    if components and not _has_own_weights(entries):
        return Origin(folder, {}, {}, {}, is_folder=True, components=components)
    found = _open_weights(folder, entries)
    return found if isinstance(found, list) else replace(found, components=components)


def open_component(model: Origin, name: str) -> Origin:
    """Open a component. The keys of its tensors start with its name and a slash."""
    folder, prefix = model.location / name, f"{name}/"
    found = whole(_open_weights(folder, folder.list()), folder)
    tensors = {prefix + key: tensor for key, tensor in found.tensors.items()}
    unread = {prefix + name: reason for name, reason in found.unread.items()}
    return replace(found, tensors=tensors, unread=unread, prefix=prefix)


def whole(found: Origin | list[Origin], folder: Location) -> Origin:
    if isinstance(found, Origin):
        return found
    with naming(folder):
        raise InvalidValueError(
            f"{found[0].location.name} is one of several files, but the folder has no index and no "
            f"record of a split; give one of them. If they are another tool's ranks, "
            f"`merge --axis` joins them"
        )


def _has_own_weights(entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether the folder has weights besides those of its components.

    A pipeline often comes with a copy of itself in one file, which diffusers does not read.
    """
    if PIPELINE in entries:
        return has_usual_weights(entries) or any(name.startswith("rank-") for name in entries)
    return bool(weight_files(visible_files(entries)))


def _open_weights(folder: Location, entries: Mapping[str, EntryKind]) -> Origin | list[Origin]:
    names = visible_files(entries)
    indices = {name: parts for name in names if (parts := INDEX_NAME.fullmatch(name))}
    plain_indices = [
        name
        for name, parts in indices.items()
        if parts["format"] == "safetensors" and not parts["variant"]
    ]
    choices = [*_named_by_config(folder, entries), *_FIRST_CHOICES]
    if len(plain_indices) == 1:
        choices += plain_indices
    if name := _first_of(choices, folder, names):
        return open_one(folder, name)

    # A folder of GGUFs mostly has one model in many types, so none is taken for the folder's.
    readable = [name for name in weight_files(names) if format_named(name) not in (None, GGUF)]
    weights = without_variants([name for name in readable if not is_for_resuming(name)] or readable)
    safetensors = [name for name in weights if format_named(name) is SAFETENSORS]
    files = list(open_files(folder, safetensors).values())
    if recorded := [file for file in files if ranks.RECORD in file.metadata]:
        return ranks.open_split(folder, recorded)
    if name := _first_of(_SECOND_CHOICES, folder, names):
        return open_one(folder, name)

    # No loader would find anything here, so we take what there is, if that is one checkpoint.
    usable = [name for name in indices if not _lists_nothing(folder, name, names)]
    if len(usable) == 1 and (not files or indices[usable[0]]["format"] == "safetensors"):
        return open_one(folder, usable[0])
    files = files or list(open_files(folder, distributed.model_ranks(weights)).values())
    if not files:
        raise _no_weights(folder, entries)
    if found := distributed.open_ranks(folder, files):
        return found
    if len(files) > 1 or numbered_count(files[0].location.name) not in (None, 1):
        return files
    return _as_folder(folder, files[0])


def _first_of(choices: Iterable[str], folder: Location, names: Collection[str]) -> str | None:
    """Return the first choice that is present.

    An index is skipped if one file has replaced its shards.
    """
    for name in (name for name in choices if name in names):
        parts = INDEX_NAME.fullmatch(name)
        has_one_file = parts and f"{parts['stem']}.{parts['format']}" in names
        if not (has_one_file and _lists_nothing(folder, name, names)):
            return name
    return None


def _lists_nothing(folder: Location, index: str, names: Collection[str]) -> bool:
    return set(read_index(folder / index).files.values()).isdisjoint(names)


def open_one(folder: Location, name: str) -> Origin:
    """Open the folder as the weights that this file holds or lists."""
    if INDEX_NAME.fullmatch(name):
        return open_indexed(folder, name)
    return _as_folder(folder, open_file(folder / name))


def _as_folder(folder: Location, file: Origin) -> Origin:
    check_whole(file)
    name = file.location.name
    stem = PurePath(name).stem
    stem = stem if format_named(name) is SAFETENSORS else result_stem(stem)
    return replace(file, location=folder, is_folder=True, stem=stem, value_name=None, literal=None)


def _named_by_config(folder: Location, entries: Mapping[str, EntryKind]) -> list[str]:
    """Return the weights file that the config names, if there is a choice of files.

    A damaged config is ignored here, and refused by whatever needs it.
    """
    if len(weight_files(visible_files(entries))) > 1:
        config = declaration(folder, entries, CONFIG)
        if isinstance(config, dict) and isinstance(name := config.get(WEIGHTS_KEY), str):
            return [name]
    return []


def _no_weights(folder: Location, entries: Mapping[str, EntryKind]) -> InvalidValueError:
    reason = "this folder has no weights that xlarray reads"
    unread = weight_files(visible_files(entries))
    if own := [name for name in unread if format_named(name) is GGUF]:
        reason = f"a GGUF is opened by its own path; give one of {listing(own)}"
    elif unread:
        reason += f", only {listing(unread)}"
    elif inside := [n for n, kind in entries.items() if kind is not EntryKind.FILE and n[0] != "."]:
        reason += f"; if they are in one of {listing(inside)}, give that"
    return InvalidValueError(f"{printable(str(folder))}: {reason}")
