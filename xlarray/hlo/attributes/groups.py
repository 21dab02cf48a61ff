"""Read and write `replica_groups`, which has three spellings.

{{0,2},{1,3}}             listed
[2,2]<=[2,2]T(1,0)        an iota, with one row for each group
mesh['x'=2,'y'=2] {'x'}   the members of a group differ only along these axes of a mesh
"""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

from xlarray.hlo.attributes import readers, writers
from xlarray.shape.sharding import mesh as meshes
from xlarray.shape.sharding.grid import DeviceGrid, iota_grid
from xlarray.shape.sharding.mesh import AxisRef, NamedMesh
from xlarray.shape.text.scanner import Scanner

Groups: TypeAlias = tuple[tuple[int, ...], ...]


@dataclass(frozen=True)
class ReplicaGroups:
    """Replica groups are groups of devices. With neither a list nor a grid, as in `{}`, all form
    one group.
    """

    listed: Groups = ()
    grid: DeviceGrid | None = None
    """The grid has one row for each group."""
    mesh: NamedMesh | None = None
    axes: tuple[AxisRef, ...] = ()

    @property
    def members(self) -> Groups:
        return _rows(self.grid) if self.grid else self.listed

    def __str__(self) -> str:
        if self.mesh:
            return f"{self.mesh} {writers.listed(map(self.mesh.axis_text, self.axes))}"
        if self.grid:
            count, size = self.grid.dimensions
            return f"[{count},{size}]<={meshes.iota_text(self.grid)}"
        return writers.integer_lists(self.listed)


@functools.lru_cache(maxsize=64)
def _rows(grid: DeviceGrid) -> Groups:
    return tuple(map(tuple, grid.devices().reshape(grid.dimensions).tolist()))


def _along(mesh: NamedMesh, axes: list[AxisRef]) -> ReplicaGroups:
    return ReplicaGroups((), mesh.arranged([axes]).transpose([1, 0]), mesh, tuple(axes))


def read(scanner: Scanner) -> ReplicaGroups:
    start = scanner.position
    if scanner.sees("{"):
        return ReplicaGroups(tuple(filter(None, readers.integer_lists(scanner))))
    if scanner.sees("["):
        dimensions = meshes.read_numbers(scanner, "[]", "a number of groups or members")
        if len(dimensions) != 2:
            raise scanner.error("expected the number of groups and their size", start)
        scanner.expect("<=")
        return ReplicaGroups(grid=meshes.read_iota(scanner, dimensions, start))
    mesh = meshes.read_mesh(scanner)
    axes = meshes.read_axis_refs(scanner, mesh)
    with scanner.blaming(start):
        return _along(mesh, axes)


def from_proto(op: Any) -> ReplicaGroups:
    if op.HasField("iota_groups"):
        iota = op.iota_groups
        return ReplicaGroups(grid=iota_grid([iota.count, iota.size], iota.sizes, iota.order))
    if op.HasField("mesh_groups"):
        mesh = meshes.mesh_from_proto(op.mesh_groups.mesh)
        return _along(mesh, meshes.axis_refs_from_proto(op.mesh_groups.axes, mesh))
    listed = op.listed_groups.replica_groups or op.replica_groups
    return ReplicaGroups(tuple(tuple(each.replica_ids) for each in listed if each.replica_ids))
