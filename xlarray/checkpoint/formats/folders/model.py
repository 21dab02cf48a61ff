"""Model folders: which of their files are the weights. We read what the folder's loader would."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import PurePath

from xlarray.checkpoint.checkpoint import CONFIG, Origin
from xlarray.checkpoint.formats.files import check_whole, format_named, open_file, open_files
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.folders import distributed, others, ranks
from xlarray.checkpoint.formats.folders.index import (
    INDEX_NAME,
    open_indexed,
    read_index,
    result_stem,
)
from xlarray.checkpoint.naming import in_natural_order, listing, naming
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, Kind, Location
from xlarray.checkpoint.storage.json_files import json_value, read_json
from xlarray.errors import Error, InvalidValueError
from xlarray.shape.arguments import printable

WEIGHTS_KEY = "transformers_weights"  # of a config that names its weights

# In the order in which transformers, diffusers and PEFT look for them.
_USUAL_SAFETENSORS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
)
_USUAL_PICKLES = (
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
_MODULES = "modules.json"  # of sentence-transformers
_DECLARATIONS = others.PIPELINE, _MODULES  # of components


def has_usual_weights(entries: Mapping[str, Kind]) -> bool:
    """Then a loader reads those, whatever a trainer has saved beside them."""
    return any(name in entries for name in _USUAL_SAFETENSORS + _USUAL_PICKLES)


def open_model(folder: Location, entries: Mapping[str, Kind]) -> Origin | list[Origin]:
    """The checkpoint or, if the folder does not say how its files belong together, those files."""
    components = _components(folder, entries)
    names = _visible_files(entries)
    if components and not _has_own_weights(entries, names):
        found = Origin(folder, {}, {}, {}, is_folder=True)
    elif isinstance(weights := _open_weights(folder, names, entries), list):
        return weights
    else:
        found = weights
    unread = others.further_weights([name for name in names if name not in found.files], found.stem)
    return replace(found, components=components, has_other_files=True, unread=unread)


def open_component(model: Origin, name: str) -> Origin:
    """The keys of its tensors start with its name and a slash."""
    folder, prefix = model.location / name, f"{name}/"
    entries = {file: kind for file, kind in folder.list().items() if file not in _DECLARATIONS}
    found = whole(open_model(folder, entries), folder)
    tensors = {prefix + key: tensor for key, tensor in found.tensors.items()}
    return replace(found, tensors=tensors, prefix=prefix)


def whole(found: Origin | list[Origin], folder: Location) -> Origin:
    if isinstance(found, Origin):
        return found
    with naming(folder):
        raise InvalidValueError(
            f"{found[0].location.name} is one of several files, but the folder has no index and no "
            f"record of a split; give one of them. If they are another tool's ranks, "
            f"`merge --axis` joins them"
        )


def numbered_count(name: str) -> int | None:
    """The 4 of model-00001-of-00004.safetensors."""
    match = re.search(r"[0-9][-_]?of[-_]?([0-9]+)", name)
    return int(match[1]) if match else None


def _has_own_weights(entries: Mapping[str, Kind], names: list[str]) -> bool:
    """A pipeline often comes with a copy of itself in one file, which diffusers does not read."""
    if others.PIPELINE in entries:
        return has_usual_weights(entries) or any(name.startswith("rank-") for name in names)
    return bool(others.weight_files(names))


def _visible_files(entries: Mapping[str, Kind]) -> list[str]:
    names = (name for name, kind in entries.items() if kind in (Kind.FILE, Kind.OTHER))
    return sorted((name for name in names if not name.startswith(".")), key=in_natural_order)


def _open_weights(
    folder: Location, names: list[str], entries: Mapping[str, Kind]
) -> Origin | list[Origin]:
    weights = others.weight_files(names)
    indices = [name for name in names if INDEX_NAME.fullmatch(name)]
    for name in (*_named_by_config(folder, names), *_USUAL_SAFETENSORS):
        if name in names and not _is_stale(folder, name, names):
            return _open_one(folder, name)

    own_indices = _without_variants([name for name in indices if ".safetensors." in name])
    if len(own_indices) == 1 and not _is_stale(folder, own_indices[0], names):
        return _open_one(folder, own_indices[0])
    safetensors = _without_variants([name for name in weights if format_named(name) is SAFETENSORS])
    files = list(open_files(folder, safetensors).values())
    if recorded := [file for file in files if ranks.RECORD in file.metadata]:
        return ranks.open_split(folder, recorded)

    for name in _USUAL_PICKLES:
        if name in names:
            return _open_one(folder, name)
    if not files and len(indices) == 1:
        return _open_one(folder, indices[0])
    if not files:
        pickles = distributed.model_ranks(_without_variants(weights))
        files = list(open_files(folder, [name for name in pickles if format_named(name)]).values())
    if not files:
        raise _no_weights(folder, entries)
    if found := distributed.open_ranks(folder, files):
        return found
    if len(files) > 1 or numbered_count(files[0].location.name) not in (None, 1):
        return files
    return _as_folder(folder, files[0])


def _open_one(folder: Location, name: str) -> Origin:
    if INDEX_NAME.fullmatch(name):
        return open_indexed(folder, name)
    return _as_folder(folder, open_file(folder / name))


def _as_folder(folder: Location, file: Origin) -> Origin:
    check_whole(file)
    name = file.location.name
    stem = PurePath(name).stem
    stem = stem if format_named(name) is SAFETENSORS else result_stem(stem)
    return replace(file, location=folder, is_folder=True, stem=stem, value_name=None, literal=None)


def _named_by_config(folder: Location, names: list[str]) -> list[str]:
    """It is read only if there is a choice. A damaged one is refused by those who need it."""
    if CONFIG in names and len(others.weight_files(names)) > 1:
        with contextlib.suppress(Error):
            if isinstance(name := read_json((folder / CONFIG).open()).get(WEIGHTS_KEY), str):
                return [name]
    return []


def _is_stale(folder: Location, index: str, names: Collection[str]) -> bool:
    """Whether it is an index whose shards have given way to one file."""
    parts = INDEX_NAME.fullmatch(index)
    if not parts or f"{parts['stem']}{parts['variant'] or ''}.{parts['format']}" not in names:
        return False
    return set(read_index(folder / index).files.values()).isdisjoint(names)


def _without_variants(names: list[str]) -> list[str]:
    """Loaders take model.fp16.safetensors only if they are asked to, or so we do if it is alone."""
    present = set(names)
    bases = (re.sub(r"\.[a-zA-Z]\w*(\.\w+)$", r"\1", name) for name in names)
    return [
        name for name, base in zip(names, bases, strict=True) if base == name or base not in present
    ]


def _components(folder: Location, entries: Mapping[str, Kind]) -> tuple[str, ...]:
    """The subfolders with weights that a diffusers or sentence-transformers model declares."""
    declared: list[object] = []
    if others.PIPELINE in entries:
        declared += read_json((folder / others.PIPELINE).open())
    if _MODULES in entries:
        with naming(folder / _MODULES):
            text = (folder / _MODULES).open().read_bytes(0, MAX_HEADER_BYTES)
            modules = json_value(text, "this")
        if isinstance(modules, list):
            declared += [module.get("path") for module in modules if isinstance(module, dict)]
    folders = [name for name, kind in entries.items() if kind in (Kind.FOLDER, Kind.LINKED_FOLDER)]
    return tuple(
        name
        for name in sorted(folders)
        if name in declared
        and any(map(format_named, others.weight_files(_visible_files((folder / name).list()))))
    )


def _no_weights(folder: Location, entries: Mapping[str, Kind]) -> InvalidValueError:
    reason = "this folder has no weights that xlarray reads"
    if unread := others.weight_files(_visible_files(entries)):
        reason += f", only {listing(unread)}"
    elif inside := [n for n, kind in entries.items() if kind is not Kind.FILE and n[0] != "."]:
        reason += f"; if they are in one of {listing(inside)}, give that"
    return InvalidValueError(f"{printable(str(folder))}: {reason}")
