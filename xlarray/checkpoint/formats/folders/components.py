"""Finds the subfolders with weights that a diffusers or sentence-transformers model declares."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.folders.filenames import visible_files, weight_files
from xlarray.checkpoint.storage.files import MAX_HEADER_BYTES, EntryKind, Location, check_fetched
from xlarray.checkpoint.storage.json_files import json_value, read_json
from xlarray.errors import InvalidValueError
from xlarray.naming import naming

PIPELINE = "model_index.json"  # of diffusers
_MODULES, _ROUTER = "modules.json", "router_config.json"  # of sentence-transformers


def find_components(folder: Location, entries: Mapping[str, EntryKind]) -> tuple[str, ...]:
    """Return the paths, within the folder, of the declared subfolders that hold weights."""
    declared = declared_folders(folder, entries)
    listings = []
    for name, inside in _subfolders(folder, entries, declared):
        listings.append((name, inside))
        for route, own in _subfolders(folder / name, inside, _routes(folder / name, inside)):
            listings.append((f"{name}/{route}", own))
    return tuple(path for path, inside in listings if _has_readable_weights(inside))


def _has_readable_weights(entries: Mapping[str, EntryKind]) -> bool:
    return any(map(format_named, weight_files(visible_files(entries))))


def declared_folders(folder: Location, entries: Mapping[str, EntryKind]) -> list[Any]:
    """List the names of the model's parts, with or without weights."""
    declared = [*_routes(folder, entries)]
    if PIPELINE in entries:
        declared += read_json((folder / PIPELINE).open())
    if isinstance(modules := declaration(folder, entries, _MODULES), list):
        declared += [module.get("path") for module in modules if isinstance(module, dict)]
    return declared


def _routes(folder: Location, entries: Mapping[str, EntryKind]) -> list[Any]:
    """List the modules inside a sentence-transformers router, if the folder is one."""
    match declaration(folder, entries, _ROUTER):
        case {"types": dict(types)}:
            return list(types)
    return []


def declaration(folder: Location, entries: Mapping[str, EntryKind], name: str) -> Any:
    """Read a JSON file, or return None if it is absent or invalid.

    Its name is common, so it may be some other program's file.
    """
    if entries.get(name) is not EntryKind.FILE:
        return None
    text = (folder / name).open().read_bytes(0, MAX_HEADER_BYTES)
    with naming(folder / name):
        check_fetched(text)
    with contextlib.suppress(InvalidValueError):
        return json_value(text, name)
    return None


def _subfolders(
    folder: Location, entries: Mapping[str, EntryKind], declared: list[Any]
) -> Iterator[tuple[str, Mapping[str, EntryKind]]]:
    for name in sorted({name for name in declared if isinstance(name, str)}):
        if entries.get(name) in (EntryKind.FOLDER, EntryKind.LINKED_FOLDER):
            yield name, (folder / name).list()
