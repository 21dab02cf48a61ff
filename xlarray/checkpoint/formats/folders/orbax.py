"""Opens Orbax folders, through tensorstore.

`_METADATA` lists the leaves of the saved tree. Each array is a zarr array, of version 2 or 3, under
its dotted name: in a folder of its own, or in an OCDBT database. A step that a CheckpointManager
saved has such a folder for each of its items, or within it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.folders.filenames import weight_files
from xlarray.checkpoint.storage.extras import import_extra
from xlarray.checkpoint.storage.files import (
    MAX_EXPANDED_BYTES,
    EntryKind,
    File,
    Location,
    check_size,
)
from xlarray.checkpoint.storage.json_files import read_json
from xlarray.engine.views import row_major_order
from xlarray.errors import Error, InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.naming import naming, naming_tensor
from xlarray.shape.arguments import brief, printable
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of, primitive_type

if TYPE_CHECKING:
    from xlarray.checkpoint.storage.remote import Url

_TREE, _STEP, _DATABASE = "_METADATA", "_CHECKPOINT_METADATA", "manifest.ocdbt"
_OF_A_TREE = _TREE, _DATABASE, "array_metadatas", "_sharding"
# tensorstore opens files by name, at any time. If these stay, the checkpoint is still the same one.
_WITNESSES = _TREE, _STEP, _DATABASE
_BOOKKEEPING = "checkpoint", "commit_success.txt"
_ARRAYS = "jax.Array", "np.ndarray", "scalar"
# Text, and leaves without a value. Any other kind of leaf has a handler of the user's.
_NOT_ARRAYS = "string", "placeholder", "None", "Dict", "List", "Tuple", "NamedTuple"
_HAS_ZEROS = "store_array_data_equal_to_fill_value"
_CONTEXT = {
    "cache_pool#index": {"total_bytes_limit": 32 << 20},
    # A URL is read through our relay, which has tried again already.
    "http_request_retries": {"max_retries": 1, "initial_delay": "1ms", "max_delay": "1ms"},
}


def recognises(entries: Mapping[str, EntryKind]) -> bool:
    return (
        _DATABASE in entries or _STEP in entries or (_TREE in entries and not weight_files(entries))
    )


def open_orbax(folder: Location, entries: Mapping[str, EntryKind]) -> Origin:
    """Open a folder. If a step has several items, each tensor's name starts with its item's."""
    trees = _find_trees(folder, entries)
    items = [path for path in trees if len(path) <= 1]
    tensors: dict[str, Node] = {}
    files: dict[str, File] = {}
    unread: dict[str, str] = {}
    for path, own in trees.items():
        location = functools.reduce(lambda above, name: above / name, path, folder)
        prefix = "" if items == [path] else "".join(f"{name}." for name in path)
        if _TREE not in own:
            with naming(location):
                raise InvalidValueError(
                    f"{_TREE} is missing, so the save did not finish or is from an early Orbax"
                )
        witnesses = {file: (location / file).open() for file in _WITNESSES if file in own}
        for file_name, file in witnesses.items():
            file.must_stay = True
            files["/".join([*path, file_name])] = file
        arrays, reasons = _open_tree(location, witnesses)
        tensors |= {prefix + key: array for key, array in arrays.items()}
        unread |= {prefix + key: reason for key, reason in reasons.items()}
    hidden = [name for name in entries if name.startswith("_")]
    return Origin(
        folder,
        dict(sorted(tensors.items())),
        {},
        files,
        is_folder=True,
        internals=frozenset([*_subfolders(entries), *_BOOKKEEPING, *hidden]),
        unread=unread,
    )


def _find_trees(
    folder: Location, entries: Mapping[str, EntryKind]
) -> dict[tuple[str, ...], Mapping[str, EntryKind]]:
    """List each tree, by its path. An item such as a random key has its tree one level down."""
    trees: dict[tuple[str, ...], Mapping[str, EntryKind]] = {}
    if _is_tree(entries):
        return {(): entries}
    for item in _subfolders(entries):
        if _is_tree(own := (folder / item).list()):
            trees[item,] = own
            continue
        for part in _subfolders(own):
            if _is_tree(inner := (folder / item / part).list()):
                trees[item, part] = inner
    return trees or {(): entries}


def _is_tree(entries: Mapping[str, EntryKind]) -> bool:
    return any(name in entries for name in _OF_A_TREE)


def _subfolders(entries: Mapping[str, EntryKind]) -> list[str]:
    return sorted(name for name, kind in entries.items() if kind is not EntryKind.FILE)


def _open_tree(
    folder: Location, witnesses: Mapping[str, File]
) -> tuple[dict[str, Node], dict[str, str]]:
    """Return the arrays, and the reason for each leaf whose values cannot be read."""
    metadata = read_json(witnesses[_TREE])
    arrays: dict[str, Node] = {}
    unread: dict[str, str] = {}
    with naming(folder):
        import_extra("tensorstore", "orbax", "reading an Orbax folder")
        store, opening = _Store(folder, metadata, witnesses), {}
        for name, leaf in dict(_leaves(metadata.get("tree_metadata"))).items():
            if leaf.get("skip_deserialize"):
                unread[name] = "an early Orbax packed it into the file 'checkpoint'"
                continue
            with naming_tensor(name), store.refusing():
                opening[name] = store.open(name), leaf.get("value_type")
        for name, (future, kind) in opening.items():
            with naming_tensor(name), store.refusing():
                if kind not in _ARRAYS and str(future.exception()).startswith("NOT_FOUND"):
                    unread[name] = f"the handler {brief(kind)} stored it in a form of its own"
                    continue
                array = future.result()
                try:
                    primitive_type(array.dtype.numpy_dtype)
                except Error:
                    unread[name] = f"XLA has no type for {array.dtype.name}"
                    continue
                arrays[name] = _OrbaxArray(store, name, array)
    return arrays, unread


def _leaves(tree: Any) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield the name and the description of each leaf that may be an array."""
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
                    yield name, value
            case _:
                raise InvalidValueError(f"{_TREE} is damaged at {brief(leaf)}")


class _Store:
    """A store opens the arrays of one tree. It can be pickled, for use in any process."""

    def __init__(
        self, folder: Location, metadata: Mapping[str, Any], witnesses: Mapping[str, File]
    ) -> None:
        self.folder, self.witnesses = folder, list(witnesses.values())
        # A path is made absolute at once. For a URL, each process has a relay of its own.
        self._local = None if folder.is_remote else folder.tensorstore_spec()
        self._driver = "zarr3" if metadata.get("use_zarr3") else "zarr"
        self._is_database = bool(metadata.get("use_ocdbt", _DATABASE in witnesses))
        # Orbax once left out chunks of zeros, and did not say so. A database still shows that a
        # file is lost, but a plain folder does not.
        self._is_in_doubt = _HAS_ZEROS not in metadata and not self._is_database
        self._fills = not (metadata.get(_HAS_ZEROS) or self._is_in_doubt)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_context"}

    def open(self, name: str) -> Any:
        """Start to open an array, and return its future."""
        import tensorstore

        files = self._local or self.folder.tensorstore_spec()
        if self._is_database:
            files = {"driver": "ocdbt", "base": files, "cache_pool": "cache_pool#index"}
        spec = {
            "driver": self._driver,
            "kvstore": files,
            "path": name,
            "fill_missing_data_reads": self._fills,
        }
        return tensorstore.open(spec, read=True, context=self._context)

    @contextlib.contextmanager
    def refusing(self) -> Iterator[None]:
        """Turn tensorstore's errors into ours, without their source lines and spec."""
        relay = cast("Url", self.folder).relay if self.folder.is_remote else None
        try:
            with relay.explaining() if relay else contextlib.nullcontext():
                yield
        except Error:
            raise
        except (ValueError, IndexError, MemoryError) as error:
            reason = printable(re.split(r" \[\w[\w ]*='", str(error))[0][:400])
            if self._is_in_doubt and reason.startswith("NOT_FOUND: chunk"):
                reason += (
                    f". Early Orbax left out chunks of zeros; if no file was lost, add "
                    f'"{_HAS_ZEROS}": false to {_TREE}'
                )
            raise InvalidValueError(f"tensorstore cannot read it: {reason}") from None

    @functools.cached_property
    def _context(self) -> Any:
        import tensorstore

        return tensorstore.Context(_CONTEXT)


class _OrbaxArray(Node):
    def __init__(self, store: _Store, name: str, array: Any) -> None:
        self.element_type = primitive_type(array.dtype.numpy_dtype)
        self.dimensions = tuple(array.shape)
        self._store, self._name, self._array = store, name, array
        size = format_of(self.element_type).size
        chunk = tuple(array.chunk_layout.read_chunk.shape or ())
        check_size(math.prod(chunk) * size, MAX_EXPANDED_BYTES, f"a chunk of {self.shape}")
        order, is_remote = row_major_order(len(chunk)), store.folder.is_remote
        self._stored = Access(order, chunk, size, is_remote, is_compressed=True)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_array": None}

    @property
    def files(self) -> list[File]:
        return self._store.witnesses

    def find_access(self) -> Access:
        return self._stored

    def part(self, box: Box, band: Band) -> Node:
        import tensorstore

        if self._stored.is_remote:
            for file in self.files:
                file.read(0, 0)  # which asks no server, but refuses if that tells no versions apart
        # Read into memory from our pool: fresh pages would cost as much as the decompression.
        block = Source.dense(self.element_type, box.dimensions)
        with naming(self._store.folder), naming_tensor(self._name), self._store.refusing():
            if self._array is None:
                self._array = self._store.open(self._name).result()
            tensorstore.array(block.numbers, copy=False).write(self._array[box.slices]).result()
        return block
