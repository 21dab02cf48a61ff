"""A mesh with named axes, as XLA writes it in shardings and in replica groups.

    mesh['x'=4,'y'=2], device_ids=([2,4]T(1,0))

Both uses pick some axes, or parts of them, and arrange the devices by those.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.sharding.forms import Leaf, ShardingKind, tiled
from xlarray.shape.sharding.grid import (
    MAX_DEVICES,
    MAX_GRID_AXES,
    DeviceGrid,
    iota_grid,
    listed_grid,
)
from xlarray.shape.text.scanner import Scanner

_NAME = re.compile(r"""'[^']*+'|"[^"]*+"|\w++""")
_DEVICE_IDS = re.compile(r",\s*+device_ids\s*+=")


class AxisRef(NamedTuple):
    """A reference names an axis, or the part `'x':(pre_size)size` of it, which has `pre_size`
    places before it.
    """

    axis: int
    pre_size: int
    size: int


@dataclass(frozen=True, slots=True)
class NamedMesh:
    names: tuple[str, ...]
    grid: DeviceGrid
    """A mesh without names has a grid with one axis of size 1."""

    def whole_axis(self, axis: int) -> AxisRef:
        return AxisRef(axis, 1, self.grid.dimensions[axis])

    def arranged(self, groups: Sequence[Sequence[AxisRef]]) -> DeviceGrid:
        """Arrange the devices with one axis for each group of mesh axes, and one for the rest."""
        chosen = [ref for group in groups for ref in group if ref.size > 1]
        parts = [part for axis in range(len(self.names)) for part in self._parts(axis, chosen)]
        order = [*map(parts.index, chosen), *(at for at, p in enumerate(parts) if p not in chosen)]
        sizes = [prod(ref.size for ref in group) for group in groups]
        rest = prod(self.grid.dimensions) // prod(sizes)
        turned = self.grid.reshape(part.size for part in parts).transpose(order)
        return turned.reshape([*sizes, rest])

    def _parts(self, axis: int, chosen: Iterable[AxisRef]) -> list[AxisRef]:
        """Cut an axis into its chosen parts and the gaps between them."""
        end = AxisRef(axis, self.grid.dimensions[axis], 1)
        parts, reached = [], 1
        for ref in [*sorted(ref for ref in chosen if ref.axis == axis), end]:
            if ref.pre_size % reached:
                raise InvalidValueError(
                    f"the mesh axis {brief(self.names[axis])} is used twice, "
                    f"or in parts that do not divide it"
                )
            parts += [AxisRef(axis, reached, ref.pre_size // reached), ref]
            reached = ref.pre_size * ref.size
        return [part for part in parts if part.size > 1]

    def axis_text(self, ref: AxisRef, quote: str = "'") -> str:
        name = f"{quote}{self.names[ref.axis]}{quote}"
        return name if ref == self.whole_axis(ref.axis) else f"{name}:({ref.pre_size}){ref.size}"

    def __str__(self) -> str:
        axes = zip(self.names, self.grid.dimensions, strict=False)
        text = "mesh[" + ",".join(f"'{name}'={size}" for name, size in axes) + "]"
        if self.grid.listed:
            return f"{text}, device_ids=({','.join(map(str, self.grid.listed))})"
        return text if len(self.grid.digits) < 2 else f"{text}, device_ids=({iota_text(self.grid)})"


def named_mesh(axes: Sequence[tuple[str, int]], devices: Sequence[int] = ()) -> NamedMesh:
    sizes = [size for _, size in axes] or [1]
    grid = listed_grid(sizes, devices) if devices else iota_grid(sizes, [prod(sizes)], [0])
    return NamedMesh(tuple(name for name, _ in axes), grid)


def mesh_leaf(
    mesh: NamedMesh,
    dimensions: Sequence[Sequence[AxisRef]],
    manual: Sequence[AxisRef] = (),
    unreduced: Sequence[AxisRef] = (),
) -> Leaf:
    """Make the sharding that splits dimension i over the axes `dimensions[i]`, major first."""
    grid = mesh.arranged([*dimensions, manual, unreduced])
    if prod(grid.dimensions) == 1:
        return Leaf(ShardingKind.REPLICATED)
    return tiled(grid, [ShardingKind.MANUAL, ShardingKind.UNREDUCED, ShardingKind.REPLICATED])


def iota_text(grid: DeviceGrid) -> str:
    """Write an iota, as in `[2,4]T(1,0)`."""
    sizes, order = (",".join(map(str, numbers)) for numbers in grid.iota())
    return f"[{sizes}]T({order})" if "," in order else f"[{sizes}]"


def read_numbers(scanner: Scanner, brackets: str, description: str) -> list[int]:
    scanner.expect(brackets[0])
    found = scanner.sequence(lambda: scanner.natural(description), "", MAX_GRID_AXES)
    scanner.expect(brackets[1])
    return found


def read_iota(scanner: Scanner, dimensions: Sequence[int], start: int) -> DeviceGrid:
    """Read an iota such as `[2,4]T(1,0)`. If it does not fill the grid, blame `start`."""
    sizes, order = read_numbers(scanner, "[]", "an iota's size"), [0]
    if len(sizes) > 1:
        scanner.expect("T")
        order = read_numbers(scanner, "()", "an axis")
    with scanner.blaming(start):
        return iota_grid(dimensions, sizes, order)


def read_mesh_axes(scanner: Scanner) -> list[tuple[str, int]]:
    """Read a mesh's axes, such as `['x'=4,'y'=2]`."""

    def axis() -> tuple[str, int]:
        name = _read_name(scanner)
        scanner.expect("=")
        return name, scanner.natural("the size of a mesh axis")

    scanner.expect("[")
    axes = scanner.sequence(axis, "]", MAX_GRID_AXES)
    scanner.expect("]")
    return axes


def read_mesh(scanner: Scanner) -> NamedMesh:
    start = scanner.position
    scanner.expect("mesh")
    axes, devices = read_mesh_axes(scanner), []
    if found := _DEVICE_IDS.match(scanner.text, scanner.position):
        scanner.advance(found.end())
        scanner.expect("(")
        if scanner.sees("["):
            grid = read_iota(scanner, [size for _, size in axes], start)
            scanner.expect(")")
            return NamedMesh(tuple(name for name, _ in axes), grid)
        devices = scanner.sequence(lambda: scanner.natural("a device's number"), "", MAX_DEVICES)
        scanner.expect(")")
    with scanner.blaming(start):
        return named_mesh(axes, devices)


def read_axis_refs(scanner: Scanner, mesh: NamedMesh) -> list[AxisRef]:
    """Read axes such as `{'x', 'y':(2)2}`. A `?`, which lets XLA add more later, is dropped."""

    def ref() -> AxisRef | None:
        if scanner.accept("?"):
            return None
        start, name = scanner.position, _read_name(scanner)
        if name not in mesh.names:
            raise scanner.error(f"the mesh has no axis {brief(name)}", start)
        axis = mesh.names.index(name)
        if not scanner.accept(":"):
            return mesh.whole_axis(axis)
        scanner.expect("(")
        pre_size = scanner.natural("the size before a part of an axis")
        scanner.expect(")")
        size = scanner.natural("the size of a part of an axis")
        with scanner.blaming(start):
            return _part(mesh, axis, pre_size, size)

    scanner.expect("{")
    refs = scanner.sequence(ref, "}", MAX_GRID_AXES)
    scanner.expect("}")
    return [each for each in refs if each]


def mesh_from_proto(message: Any) -> NamedMesh:
    """Read a parsed MeshProto."""
    axes, iota = [(axis.name, axis.size) for axis in message.axes], message.iota_transform
    mesh = named_mesh(axes, message.device_ids)
    if iota.sizes:
        return NamedMesh(mesh.names, iota_grid(mesh.grid.dimensions, iota.sizes, iota.order))
    return mesh


def axis_refs_from_proto(messages: Iterable[Any], mesh: NamedMesh) -> list[AxisRef]:
    """Read parsed AxisRefProtos."""
    refs = []
    for each in messages:
        if not 0 <= each.axis < len(mesh.names):
            raise InvalidValueError(f"a mesh of {len(mesh.names)} axes has no axis {each.axis}")
        if each.HasField("part"):
            refs.append(_part(mesh, each.axis, each.part.pre_size, each.part.size))
        else:
            refs.append(mesh.whole_axis(each.axis))
    return refs


def _part(mesh: NamedMesh, axis: int, pre_size: int, size: int) -> AxisRef:
    whole = mesh.grid.dimensions[axis]
    if min(pre_size, size) < 1 or whole % (pre_size * size):
        raise InvalidValueError(f"({pre_size}){size} is no part of a mesh axis of size {whole}")
    return AxisRef(axis, pre_size, size)


def _read_name(scanner: Scanner) -> str:
    name = scanner.match(_NAME, "the name of a mesh axis")
    return name[1:-1] if name[0] in "'\"" else name
