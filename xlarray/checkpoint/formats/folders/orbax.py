"""Orbax folders, through tensorstore.

`_METADATA` lists the leaves of the saved tree. Each array is a zarr array, of version 2 or 3, under
its dotted name: in a folder of its own, or in an OCDBT database. A step that a CheckpointManager
saved has such a folder for each of its items.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.folders.filenames import weight_files
from xlarray.checkpoint.naming import naming, naming_tensor, skipping, without_secrets
from xlarray.checkpoint.storage.extras import import_extra
from xlarray.checkpoint.storage.files import (
    MAX_EXPANDED_BYTES,
    EntryKind,
    File,
    Location,
    check_size,
)
from xlarray.checkpoint.storage.json_files import read_json
from xlarray.checkpoint.tensors.base import Access, Tensor, Window, allocate_block
from xlarray.engine.blocks import row_major_order
from xlarray.errors import Error, InvalidValueError
from xlarray.shape.arguments import brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of, primitive_type

_TREE, _STEP, _DATABASE = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"
_OF_A_TREE = _TREE, _DATABASE, "array_metadatas", "_sharding"
# tensorstore opens files by name, at any time. If these stay, the checkpoint is still the same one.
_WITNESSES = _TREE, _STEP, _DATABASE
_BOOKKEEPING = "checkpoint", "commit_success.txt"
_NOT_ARRAYS = "string", "None", "Dict", "List", "Tuple", "NamedTuple"
_INDEX_CACHE_BYTES = 32 << 20


def recognises(entries: Mapping[str, EntryKind]) -> bool:
    return (
        _DATABASE in entries or _STEP in entries or (_TREE in entries and not weight_files(entries))
    )


def open_orbax(folder: Location, entries: Mapping[str, EntryKind]) -> Origin:
    """If a step has several items, their names start those of their tensors."""
    subfolders = sorted(name for name, kind in entries.items() if kind is not EntryKind.FILE)
    items = {"": entries}
    if not any(name in entries for name in _OF_A_TREE):
        listed = {name: (folder / name).list() for name in subfolders}
        items = {name: own for name, own in listed.items() if any(n in own for n in _OF_A_TREE)}

    tensors: dict[str, Tensor] = {}
    files: dict[str, File] = {}
    skipped: list[str] = []
    for name, own in (items or {"": entries}).items():
        location, prefix = folder / name if name else folder, f"{name}." if len(items) > 1 else ""
        if _TREE not in own:
            with naming(location):
                raise InvalidValueError(
                    f"{_TREE} is missing, so the save did not finish or is from an early Orbax"
                )
        witnesses = {file: (location / file).open() for file in _WITNESSES if file in own}
        for file_name, file in witnesses.items():
            file.must_stay = True
            files[f"{name}/{file_name}".lstrip("/")] = file
        found = _open_tree(location, witnesses)
        tensors |= {prefix + key: tensor for key, tensor in found.items() if tensor}
        skipped += [prefix + key for key, tensor in found.items() if not tensor]
    return Origin(
        folder,
        dict(sorted(tensors.items())),
        {},
        files,
        is_folder=True,
        internals=frozenset([*subfolders, *_BOOKKEEPING, *(n for n in entries if n[0] == "_")]),
        warnings=(skipping(skipped, "Orbax did not store them as arrays"),) if skipped else (),
    )


def _open_tree(folder: Location, witnesses: Mapping[str, File]) -> dict[str, Tensor | None]:
    metadata = read_json(witnesses[_TREE])
    with naming(folder):
        tensorstore = import_extra("tensorstore", "orbax", "reading an Orbax folder")
    store = folder.tensorstore_spec()
    context = tensorstore.Context({"cache_pool#index": {"total_bytes_limit": _INDEX_CACHE_BYTES}})
    if metadata.get("use_ocdbt", _DATABASE in witnesses):
        store = {"driver": "ocdbt", "base": store, "cache_pool": "cache_pool#index"}
    spec = {
        "driver": "zarr3" if metadata.get("use_zarr3") else "zarr",
        "kvstore": store,
        # Orbax once left out chunks of zeros. Since it stopped, a missing chunk is a lost one.
        "fill_missing_data_reads": not metadata.get("store_array_data_equal_to_fill_value"),
    }

    with naming(folder):
        leaves = dict(_leaves(metadata.get("tree_metadata")))
        opening = {}
        for name in (name for name, is_stored in leaves.items() if is_stored):
            with naming_tensor(name), _refusing():
                opening[name] = tensorstore.open(spec | {"path": name}, read=True, context=context)
        arrays: dict[str, Tensor | None] = dict.fromkeys(leaves)
        for name, future in opening.items():
            with naming_tensor(name), _refusing():
                subject = f"{folder}: tensor {brief(name)}"
                arrays[name] = _OrbaxArray(future.result(), subject, list(witnesses.values()))
    return arrays


def _leaves(tree: Any) -> Iterator[tuple[str, bool]]:
    """The name of each array, and whether it is in the store."""
    if not isinstance(tree, dict):
        raise InvalidValueError(f"{_TREE} has no tree_metadata")
    for leaf in tree.values():
        match leaf:
            case {"key_metadata": [*keys], "value_metadata": dict(value)} if all(
                isinstance(key, dict) and isinstance(key.get("key"), str | int) for key in keys
            ):
                name = ".".join(str(key["key"]) for key in keys)
                if ".." in name.replace("\\", "/").split("/"):
                    raise InvalidValueError(f"{brief(name)} lies outside the folder")
                if value.get("value_type") not in _NOT_ARRAYS:
                    yield name, not value.get("skip_deserialize")
            case _:
                raise InvalidValueError(f"{_TREE} is damaged at {brief(leaf)}")


@contextlib.contextmanager
def _refusing() -> Iterator[None]:
    """tensorstore's messages end in its source lines and the whole spec, credentials included."""
    try:
        yield
    except Error:
        raise
    except (ValueError, IndexError, MemoryError) as error:
        reason = without_secrets(re.split(r" \[\w[\w ]*='", str(error))[0])
        raise InvalidValueError(f"tensorstore cannot read it: {printable(reason[:400])}") from None


class _OrbaxArray(Tensor):
    def __init__(self, store: Any, subject: str, witnesses: list[File]) -> None:
        self.element_type = primitive_type(store.dtype.numpy_dtype)
        self.dimensions = tuple(store.shape)
        self._store, self._subject, self._witnesses = store, subject, witnesses
        size = format_of(self.element_type).size
        chunk = tuple(store.chunk_layout.read_chunk.shape or ())
        check_size(math.prod(chunk) * size, MAX_EXPANDED_BYTES, f"a chunk of {self.shape}")
        order, is_remote = row_major_order(len(chunk)), witnesses[0].is_remote
        self._access = Access(order, chunk, size, is_remote, is_compressed=True)

    @property
    def files(self) -> list[File]:
        return self._witnesses

    @property
    def access(self) -> Access:
        return self._access

    def windows(self, box: Box) -> Iterator[Window]:
        import tensorstore

        # Into memory from our pool: fresh pages would cost as much as the decompression.
        block = allocate_block(box.size * self._access.element_bytes)
        values = np.asarray(block).view(self.element_type.dtype).reshape(box.dimensions)
        with naming(self._subject), _refusing():
            tensorstore.array(values, copy=False).write(self._store[box.slices]).result()
        yield Window.dense(box, self.element_type, block)
