"""Finds the pickle and the storages of a file.

Since torch 1.6 a file is a ZIP archive, with the pickle in `data.pkl` and each storage under
`data/`. Before, it was five pickles in a row: a magic number, a version, facts about the machine,
the object, and the keys of its storages. Those follow, each after its number of elements.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

from xlarray.checkpoint.formats.files import zips
from xlarray.checkpoint.formats.files.base import UNNAMED, Contents
from xlarray.checkpoint.formats.files.torch import METADATA, is_legacy, pickles
from xlarray.checkpoint.formats.files.torch.names import has_arrays, name_tensors
from xlarray.checkpoint.formats.files.torch.rebuilding import Storages, storage_of
from xlarray.checkpoint.storage.files import File, Slice
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_PICKLE = "data.pkl"
_COUNT_BYTES = 8


class _Saved(NamedTuple):
    root: Any
    pickle_bytes: int
    storages: Storages
    has_constants: bool = False


def holds_arrays(file: File) -> bool:
    """Tell whether a file is an archive of `torch.save` with any tensor or array in it."""
    with contextlib.suppress(InvalidValueError):
        return has_arrays(_open_archive(file).root, set())
    return False


def read(file: File) -> Contents:
    start = file.read_bytes(0, 32)
    if not (is_legacy(start) or start.startswith(zips.SIGNATURE)):
        raise InvalidValueError("this is neither safetensors nor a file that torch.save wrote")
    saved = _open_legacy(file) if is_legacy(start) else _open_archive(file)
    tensors, unread = name_tensors(saved.root, saved.pickle_bytes, saved.storages)
    if saved.has_constants:
        unread["constants"] = "its tensors are frozen into TorchScript's code"
    is_one_value = list(tensors) == [UNNAMED]
    return Contents(tensors, METADATA, is_one_value, unread=unread)


def _open_archive(file: File) -> _Saved:
    members = zips.read_members(file)
    # Everything lies in one folder, which has the name that the file first had.
    found = [name for name in members if name.partition("/")[2] == _PICKLE]
    if len(found) != 1:
        raise InvalidValueError(f"this is a ZIP archive without one {_PICKLE}, so not torch.save's")
    folder = found[0].removesuffix(_PICKLE)
    order = members.get(f"{folder}byteorder")
    prefix = f"{folder}data/"
    files = {name.removeprefix(prefix): m for name, m in members.items() if name.startswith(prefix)}
    is_big_endian = order is not None and order.read_bytes(0, 6) == b"big"
    pickle = members[found[0]]
    storages = Storages(files, is_big_endian, file.label)
    has_constants = any(name.startswith(f"{folder}constants/") for name in members)
    return _Saved(pickles.load(pickle), pickle.size, storages, has_constants)


def _open_legacy(file: File) -> _Saved:
    values, end = [], 0
    for _ in range(5):
        value, end = pickles.load_at(file, end)
        values.append(value)
    root, keys = values[3:]
    pickle_bytes = end
    if not isinstance(keys, list) or not all(isinstance(key, str) for key in keys):
        raise pickles.damaged("the keys of its storages are not a list of text")

    storages = filter(None, map(storage_of, pickles.reachable(root, set())))
    sizes = {storage.key: storage.byte_size for storage in storages}
    files: dict[str, File] = {}
    for key in keys:
        if (size := sizes.get(key)) is None:
            raise InvalidValueError(f"nothing tells the size of the storage {brief(key)}")
        files[key] = Slice(file, end + _COUNT_BYTES, size)
        end += _COUNT_BYTES + size
    if end < file.size:
        raise InvalidValueError(f"{file.size - end:,} bytes follow the last storage")
    return _Saved(root, pickle_bytes, Storages(files, False, file.label))
