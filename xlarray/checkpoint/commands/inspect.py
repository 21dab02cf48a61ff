"""`inspect`: list a checkpoint's tensors from its headers."""

from collections.abc import Mapping
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats import as_one, open_members
from xlarray.checkpoint.progress import Meter, Progress
from xlarray.checkpoint.quantized import listed_shape, stored_bytes
from xlarray.checkpoint.steps.globs import Globs, listed
from xlarray.graph.sinks.hashing import hash_nodes
from xlarray.naming import listing, naming, warn
from xlarray.paths import PathLike
from xlarray.shape.block_types import BlockShape
from xlarray.shape.shape import Shape


class Listed(NamedTuple):
    name: str
    shape: Shape | BlockShape
    byte_size: int  # of one copy, as stored
    hash: int | None


class Listing(NamedTuple):
    tensors: list[Listed]
    metadata: dict[str, str]
    files: list[str]
    ways: int | None  # the number of ranks


def inspect(
    source: PathLike,
    *,
    hashes: bool = False,
    only: Globs = (),
    exclude: Globs = (),
    progress: Progress | None = None,
) -> Listing:
    """List a checkpoint's tensors, metadata and files, from its headers.

    Args:
        source: a checkpoint in any format that xlarray reads, at a path or a URL.
        hashes: read the values too, to give each tensor its `Literal.hash()`.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        progress: called with the bytes done and their total, from any thread but one at a time.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> [(t.name, t.byte_size) for t in xl.checkpoint.inspect("a.safetensors").tensors]
    [('w', 32)]
    """
    origin = as_one(open_members(source))
    with naming(origin.location):
        kept = _chosen(origin, listed(only), listed(exclude))
        if hashes:  # which people compare to tell whether two checkpoints are the same
            origin.refuse_unread(kept)
    if unread := kept & origin.unread.keys():
        warn(f"{origin.location}: it also has {listing(unread)}, which cannot be read")
    tensors = {name: tensor for name, tensor in origin.tensors.items() if name in kept}
    meter = Meter(
        sum(-(-t.shape.element_count * t.stored_bits // 8) for t in tensors.values()), progress
    )
    found: Mapping[str, int] = {}
    if hashes:
        hashed = hash_nodes(
            [*tensors.values()], lambda t, box: meter.advance(box.size * t.stored_bits)
        )
        found = dict(zip(tensors, hashed, strict=True))
        origin.check_unchanged()
    rows = [
        Listed(name, listed_shape(t), stored_bytes(t), found.get(name))
        for name, t in tensors.items()
    ]
    return Listing(rows, dict(origin.metadata), list(origin.files), origin.ways)


def _chosen(origin: Origin, only: list[str], exclude: list[str]) -> set[str]:
    """Return the names that the globs select. A packed weight's name selects all its planes."""
    if not (only or exclude):
        return {*origin.tensors, *origin.unread}
    # The schemes take a tenth of the command's time to import.
    from xlarray.checkpoint.schemes.recognition import plane_keys
    from xlarray.checkpoint.steps.selection import Selection

    weights = plane_keys(origin)
    packed = {key: planes for key, planes in weights.items() if key not in origin.tensors}
    selection = Selection.of([*origin.tensors, *packed, *origin.unread], only, exclude)
    kept, unwanted = (
        {name for key in keys for name in packed.get(key, [key])}
        for keys in (selection.kept, selection.unwanted)
    )
    return kept - unwanted
