"""HloSharding: how XLA divides an array among numbered devices."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product
from math import prod

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.forms import Form, Leaf, ShardingKind
from xlarray.shape.sharding.mesh import mesh_leaf, named_mesh
from xlarray.shape.sharding.op_sharding import form_fields, read_message
from xlarray.shape.sharding.syntax import form_text, read_form
from xlarray.shape.text.scanner import Scanner


@dataclass(frozen=True, slots=True, init=False, repr=False)
class HloSharding:
    """An `HloSharding` says how XLA divides an array among numbered devices. Make one with `parse`
    or `from_proto`.

    It is kept in XLA's normal form, and two are equal exactly when their texts are. So the list
    `{devices=[2]0,1}` does not equal the iota `{devices=[2]<=[2]}`, though they place data alike.
    `shard_as` and `shard_like` are part of the value. Metadata is read and dropped, and a sharding
    over a named mesh becomes the tiles that it stands for.

    >>> xl.HloSharding.parse("{devices=[4,2]<=[2,4]T(1,0)}")
    HloSharding.parse('{devices=[4,2]<=[2,4]T(1,0)}')
    """

    _form: Form

    def __init__(self, *arguments: object, **options: object) -> None:
        raise InvalidTypeError("make an HloSharding with HloSharding.parse or .from_proto")

    @classmethod
    def parse(cls, text: str) -> HloSharding:
        """Read XLA's text of a sharding, or of a tuple of them.

        >>> xl.HloSharding.parse("{{replicated}, {maximal device=1}}").elements[1]
        HloSharding.parse('{maximal device=1}')
        """
        scanner = Scanner(text)
        sharding = read_sharding(scanner)
        scanner.finish()
        return sharding

    @classmethod
    def from_proto(cls, data: bytes) -> HloSharding:
        """Read a serialized OpSharding.

        >>> xl.HloSharding.from_proto(xl.HloSharding.parse("{replicated}").to_proto())
        HloSharding.parse('{replicated}')
        """
        from xlarray.shape.proto import messages

        return _from_form(read_message(messages.parse("OpSharding", data)))

    def to_proto(self) -> bytes:
        """Serialize to an OpSharding, as XLA writes it.

        >>> sharding = xl.HloSharding.parse("{devices=[2]<=[2]}")
        >>> xl.HloSharding.from_proto(sharding.to_proto()) == sharding
        True
        """
        from xlarray.shape.proto import messages

        return messages.serialize("OpSharding", form_fields(self._form))

    @property
    def is_tuple(self) -> bool:
        """Tell whether it is the sharding of a tuple, whose members are `elements`."""
        return isinstance(self._form, tuple)

    @property
    def elements(self) -> tuple[HloSharding, ...]:
        """Return a tuple's members: one for each array of a tuple shape, depth first, never
        nested.
        """
        return tuple(map(_from_form, self._form)) if isinstance(self._form, tuple) else ()

    def __str__(self) -> str:
        return form_text(self._form)

    def __repr__(self) -> str:
        return f"HloSharding.parse('{self}')"


def _from_form(form: Form) -> HloSharding:
    sharding = object.__new__(HloSharding)
    object.__setattr__(sharding, "_form", form)
    return sharding


def read_sharding(scanner: Scanner) -> HloSharding:
    return _from_form(read_form(scanner))


def mesh_sharding(mesh_sizes: tuple[int, ...], axes: tuple[tuple[int, ...], ...]) -> HloSharding:
    """Split dimension i over the mesh axes `axes[i]`, major first. Devices count row-major."""
    mesh = named_mesh([("", size) for size in mesh_sizes])
    return _from_form(mesh_leaf(mesh, [[*map(mesh.whole_axis, group)] for group in axes]))


def maximal_device(sharding: HloSharding) -> int | None:
    """Return the device that holds the whole array, if the sharding is maximal."""
    return sharding._form.device if isinstance(sharding._form, Leaf) else None


def device_tiles(
    sharding: HloSharding, device_count: int, rank: int
) -> tuple[tuple[int, ...], list[tuple[int, ...]]] | None:
    """Return the number of pieces along each dimension, and the index of each device's piece.

    Return None if the sharding does not say what a device holds: it is manual, unknown or
    unreduced, in whole or in a subgroup. A maximal sharding has one piece; `maximal_device` says
    who holds it.
    """
    leaf = sharding._form
    if isinstance(leaf, tuple):
        raise InvalidValueError(
            f"an array needs one sharding, not the tuple {brief(str(sharding))}; "
            f"pick one of its elements"
        )
    if leaf.kind in (ShardingKind.REPLICATED, ShardingKind.MAXIMAL):
        return (1,) * rank, [(0,) * rank] * device_count
    if leaf.grid is None:
        return None
    if len(leaf.pieces) != rank:
        raise InvalidValueError(
            f"the sharding {brief(str(sharding))} is for arrays of rank {len(leaf.pieces)}; "
            f"got rank {rank}"
        )
    check_device_count(sharding, device_count)
    if leaf.subgroups not in ((), (ShardingKind.REPLICATED,)):
        return None
    indices = list(product(*map(range, leaf.pieces)))
    places = leaf.grid.devices().argsort() // (device_count // len(indices))
    return leaf.pieces, [indices[place] for place in places.tolist()]


def check_device_count(sharding: HloSharding, count: int) -> None:
    assert isinstance(sharding._form, Leaf)
    grid = sharding._form.grid
    if grid and prod(grid.dimensions) != count:
        raise InvalidValueError(
            f"the sharding {brief(str(sharding))} is for {prod(grid.dimensions)} devices; "
            f"got {count}"
        )
    # A grid's devices are distinct and not negative, so the highest one tells.
    highest = max(grid.listed, default=0) if grid else sharding._form.device or 0
    if highest >= count:
        raise InvalidValueError(
            f"the sharding {brief(str(sharding))} names device {highest}, "
            f"but {count} devices are numbered 0 to {count - 1}"
        )


def named_device_count(sharding: HloSharding) -> int:
    """Count the fewest devices that a sharding can be for. A replicated one needs only one."""
    counts = [1]
    for leaf in sharding._form if isinstance(sharding._form, tuple) else [sharding._form]:
        counts.append(prod(leaf.grid.dimensions) if leaf.grid else (leaf.device or 0) + 1)
    return max(counts)


def tile_boxes(
    sharding: HloSharding, device_count: int, dimensions: tuple[int, ...]
) -> tuple[Box, ...] | None:
    """Return each device's box of an array, or None if the sharding does not say."""
    if (tiles := device_tiles(sharding, device_count, len(dimensions))) is None:
        return None
    pieces, indices = tiles
    # XLA's rule: pieces of ceil(n / k), until the elements run out.
    lengths = [-(-size // count) for size, count in zip(dimensions, pieces, strict=True)]

    def corner(index: tuple[int, ...], end: int) -> tuple[int, ...]:
        axes = zip(index, lengths, dimensions, strict=True)
        return tuple(min((place + end) * length, size) for place, length, size in axes)

    return tuple(Box.between(corner(index, 0), corner(index, 1)) for index in indices)
