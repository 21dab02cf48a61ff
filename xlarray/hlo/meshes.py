"""Read the named meshes of a JAX program, which Shardy keeps in the module's frontend attributes.

frontend_attributes={xla.sdy.meshes={mesh = #sdy.mesh<["x"=4, "y"=2]>}}
"""

import re
from math import prod

from xlarray.hlo.ir import Module
from xlarray.shape.arguments import MAX_RANK
from xlarray.shape.sharding.grid import MAX_DEVICES
from xlarray.shape.sharding.mesh import (
    AxisRef,
    NamedMesh,
    named_mesh,
    read_axis_refs,
    read_mesh,
    read_mesh_axes,
)
from xlarray.shape.text.scanner import Scanner

_DEFINITION = re.compile(r"([\w.$-]{1,200}+) = #sdy\.mesh<")
_WRITTEN = re.compile(r"\bmesh\['[^\]\n]*+\](?:, device_ids=\((?:[^()\n]|\([0-9,]*+\))*+\))?")
_REFERENCE = re.compile(r"@[\w.$-]+")
_PRIORITY = re.compile("p[0-9]+")
_REST = re.compile(r"\][^>]*>")  # its replicated and unreduced axes
_MADE_UP = re.compile(r"axis_[0-9]\w*")


def read_meshes(header: str) -> dict[str, NamedMesh]:
    """Read the meshes in a module's header, by name. Older dumps have them inside a string."""
    scanner, meshes = Scanner(header.replace('\\"', '"')), {}
    for found in _DEFINITION.finditer(scanner.text):
        scanner.advance(found.end())
        meshes[found[1]] = _read_definition(scanner)
    return meshes


def _read_definition(scanner: Scanner) -> NamedMesh:
    axes, devices = read_mesh_axes(scanner), []
    if scanner.accept(", device_ids=["):
        devices = scanner.sequence(lambda: scanner.natural("a device"), "]", MAX_DEVICES)
        scanner.expect("]")
    scanner.expect(">")
    return named_mesh(axes, devices)


def read_shardy_shardings(text: str, module: Module) -> list[tuple[NamedMesh, list[list[AxisRef]]]]:
    """Read each mesh and the axes of each dimension from a Shardy attribute.

    The text has the form `#sdy.sharding_per_value<[<@mesh, [{"x"}, {}]>]>`.
    """
    scanner, meshes = Scanner(text), meshes_of(module)

    def axes(mesh: NamedMesh) -> list[AxisRef]:
        found = read_axis_refs(scanner, mesh)
        if scanner.sees("p"):
            scanner.match(_PRIORITY, "a priority")
        return found

    def sharding() -> tuple[NamedMesh, list[list[AxisRef]]]:
        scanner.expect("<")
        if scanner.accept("mesh<"):
            mesh = _read_definition(scanner)
        elif (name := scanner.match(_REFERENCE, "the name of a mesh")[1:]) in meshes:
            mesh = meshes[name]
        else:
            raise scanner.error(f"the module has no mesh named {name}")
        scanner.expect(",")
        scanner.expect("[")
        dimensions = scanner.sequence(lambda: axes(mesh), "]", MAX_RANK)
        scanner.match(_REST, "the end of the sharding")
        return mesh, dimensions

    scanner.expect("#sdy.sharding_per_value<[")
    return scanner.sequence(sharding, "]")


def meshes_of(module: Module) -> dict[str, NamedMesh]:
    return read_meshes(module.attributes.get("frontend_attributes", ""))


def mesh_in(text: str) -> NamedMesh | None:
    """Return the user's mesh in HLO text, if exactly one such mesh has several devices."""
    written = [read_mesh(Scanner(each)) for each in set(_WRITTEN.findall(text))]
    meshes = [*read_meshes(text.partition("\n")[0]).values(), *written]
    found = {mesh for mesh in meshes if prod(mesh.grid.dimensions) > 1 and not is_made_up(mesh)}
    return found.pop() if len(found) == 1 else None


def program_mesh(module: Module) -> NamedMesh | None:
    """Return the mesh that the program was written for, if the module still shows it."""
    keys = "sharding", "replica_groups"
    texts = {
        op.attributes[key] for op in module.instructions() for key in keys if key in op.attributes
    }
    return mesh_in("\n".join([module.attributes.get("frontend_attributes", ""), *texts]))


def is_made_up(mesh: NamedMesh) -> bool:
    """Tell whether the partitioner invented a mesh, whose axis names mean nothing to a user."""
    return any(map(_MADE_UP.fullmatch, mesh.names))
