"""`restore` and `load_sharded`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import as_one, open_members
from xlarray.checkpoint.state import background
from xlarray.checkpoint.state.restoring import restored
from xlarray.checkpoint.steps.globs import matching
from xlarray.checkpoint.storage import locate
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.errors import Error
from xlarray.naming import naming, naming_file
from xlarray.paths import PathLike
from xlarray.runtime.array import Array
from xlarray.runtime.client import Device
from xlarray.runtime.sharding.shardings import Sharding, as_sharding

_REOPENINGS = 8


def restore(path: PathLike, like: Any = None) -> Any:
    """Read a tree that was saved, or fill one from any checkpoint.

    Args:
        path: a checkpoint in any format that xlarray reads, at a path or a URL.
        like: a tree that says what to read, by the dotted names of its leaves. NumPy's and torch's
            arrays are filled in place, and each rank fills only its own part of a DTensor. JAX's
            arrays and Arrays are made anew on their shardings. All keep their types. Any other leaf
            is replaced by what was saved there.

    A missing tensor, or one with other dimensions, is an error before anything changes.

    >>> xl.save("a.safetensors", {"layer": {"w": np.ones(2)}, "step": 9})
    >>> xl.restore("a.safetensors")
    {'layer': {'w': array([1., 1.])}, 'step': 9}
    >>> xl.restore("a.safetensors", {"layer": {"w": np.zeros(2, np.float16)}})
    {'layer': {'w': array([1., 1.], dtype=float16)}}
    """
    return restored(_opened(path), like)


def load_sharded(
    path: PathLike, shardings: Sharding | Device | Mapping[str, Sharding | Device]
) -> dict[str, Array]:
    """Read a checkpoint straight onto devices, and return Arrays by name once they are read.

    Args:
        path: a checkpoint in any format that xlarray reads, at a path or a URL. Every device must
            see the files there.
        shardings: one for all tensors, or a mapping of names and globs to them. A tensor that none
            matches is not loaded.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> sharding = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2,1]<=[2]}")
    >>> xl.checkpoint.load_sharded("a.safetensors", sharding)["w"].dimensions
    (4, 2)
    """
    origin = _opened(path)
    with naming(origin.location):
        chosen = _choose(dict.fromkeys([*origin.tensors, *origin.unread]), shardings)
        origin.refuse_unread(chosen, "a mapping of globs to shardings can leave out")
    return dict(restored(origin, chosen)) if chosen else {}


def _opened(path: PathLike) -> Origin:
    if not isinstance(location := locate(path), LocalPath):
        return as_one(open_members(path))
    background.wait_for(location.path)
    for _ in range(_REOPENINGS if location.is_folder() else 0):
        # Another process may replace the folder between two of its files.
        with naming_file(location):
            changed_at = location.path.stat().st_ctime_ns
            try:
                return as_one(open_members(path))
            except Error:
                if location.path.stat().st_ctime_ns == changed_at:
                    raise
    return as_one(open_members(path))


def _choose(
    tensors: Collection[str], shardings: Sharding | Device | Mapping[str, Sharding | Device]
) -> dict[str, Sharding]:
    """Give each tensor its sharding. An exact name wins over the first glob that matches."""
    if not isinstance(shardings, Mapping):
        return dict.fromkeys(tensors, as_sharding(shardings))
    keys = matching(tensors, [key for key in shardings if key not in tensors])
    keys |= {key: key for key in shardings if key in tensors}
    return {name: as_sharding(shardings[keys[name]]) for name in tensors if name in keys}
