"""Shardings to and from XLA's text. As in XLA, a sharding's attributes may come in any order."""

import re
from collections.abc import Iterable
from dataclasses import replace

from xlarray.shape.arguments import MAX_RANK, brief
from xlarray.shape.shape import joined
from xlarray.shape.sharding.forms import (
    GROUP_RELATIONS,
    SUBGROUP_KINDS,
    Form,
    Leaf,
    Members,
    ShardGroup,
    ShardingKind,
    tiled,
)
from xlarray.shape.sharding.grid import MAX_DEVICES, MAX_GRID_AXES, DeviceGrid, listed_grid
from xlarray.shape.sharding.mesh import (
    AxisRef,
    iota_text,
    mesh_leaf,
    read_axis_refs,
    read_iota,
    read_mesh,
    read_numbers,
)
from xlarray.shape.text.scanner import Scanner

_WORD = re.compile(r"[A-Za-z_]\w*")
_METADATA_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[^"{}\s/]++|/(?!\*)', re.DOTALL)

_ONE_DEVICE = "maximal_mesh", "single_device"  # an older and a newer name
_KINDS = {
    str(kind): kind for kind in ShardingKind if kind not in (ShardingKind.TUPLE, ShardingKind.TILED)
}
_SUBGROUPS = {str(kind): kind for kind in SUBGROUP_KINDS}
# A sharding has at most one attribute in each role.
_ROLES = {
    **dict.fromkeys([*_KINDS, "devices"], "kind"),
    **dict.fromkeys(["last_tile_dim_replicate", "last_tile_dims"], "subgroups"),
    **dict.fromkeys(GROUP_RELATIONS, "group"),
    "device": "device",
    "metadata": "metadata",
}


def form_text(form: Form) -> str:
    if isinstance(form, tuple):
        return f"{{{joined(map(form_text, form))}}}"
    words = [_grid_text(form.grid) if form.grid else str(form.kind)]
    if form.device is not None:
        words.append(f"device={form.device}")
    if form.subgroups == (ShardingKind.REPLICATED,):
        words.append("last_tile_dim_replicate")
    elif form.subgroups:
        words.append(f"last_tile_dims={{{', '.join(map(str, form.subgroups))}}}")
    if form.group:
        words.append(f"{form.group.relation} {form.group.number}")
    return f"{{{' '.join(words)}}}"


def _grid_text(grid: DeviceGrid) -> str:
    text = f"devices=[{_numbers_text(grid.dimensions)}]"
    if grid.listed:
        return text + _numbers_text(grid.listed)
    return f"{text}<={iota_text(grid)}"


def _numbers_text(numbers: Iterable[int]) -> str:
    return ",".join(map(str, numbers))


def read_form(scanner: Scanner) -> Form:
    start = scanner.position
    scanner.expect("{")
    if not scanner.sees("{") and not scanner.sees("}"):
        return _read_leaf(scanner, start)
    members = Members()

    def read_member() -> None:
        position = scanner.position
        scanner.expect("{")
        if scanner.sees("{") or scanner.sees("}"):
            raise scanner.error("a tuple of shardings is flat: it cannot hold a tuple", position)
        leaf = _read_leaf(scanner, position)
        with scanner.blaming(position):
            members.add(leaf, scanner.position - start)

    scanner.sequence(read_member, "}")
    scanner.expect("}")
    return tuple(members.leaves)


def _read_leaf(scanner: Scanner, start: int) -> Leaf:
    """Read on from the opening brace, which is at `start`."""
    if any(map(scanner.sees, ("mesh", *_ONE_DEVICE))):
        return _read_over_mesh(scanner, start)
    words: dict[str, str] = {}
    device = grid = group = None
    subgroups: list[ShardingKind] = []
    while not scanner.accept("}"):
        word = _read_attribute_name(scanner, words)
        if word in ("device", "devices", "last_tile_dims", "metadata"):
            scanner.expect("=")
        if word == "device":
            device = scanner.natural("a device's number")
        elif word == "devices":
            grid = _read_grid(scanner)
        elif word == "last_tile_dim_replicate":
            subgroups = [ShardingKind.REPLICATED]
        elif word == "last_tile_dims":
            scanner.expect("{")
            subgroups = scanner.sequence(lambda: _read_subgroup(scanner), "}", MAX_GRID_AXES)
            scanner.expect("}")
        elif word == "metadata":
            _skip_metadata(scanner)
        elif word in GROUP_RELATIONS:
            group = ShardGroup(word, scanner.natural("a shard group's number"))

    if "kind" not in words:
        raise scanner.error(f"a sharding needs one of {', '.join(_KINDS)} or devices=", start)
    if (words["kind"] == "maximal") != (device is not None):
        raise scanner.error("'maximal' and 'device=' go together, as in {maximal device=0}", start)
    if grid:
        with scanner.blaming(start):
            return replace(tiled(grid, subgroups), group=group)
    if "subgroups" in words:
        raise scanner.error(f"'{words['subgroups']}' needs 'devices='", start)
    return Leaf(_KINDS[words["kind"]], device, group=group)


def _read_over_mesh(scanner: Scanner, start: int) -> Leaf:
    """Read a sharding such as `mesh['x'=4,'y'=2], [{'x'}, {}], manual={'y'}}` into tiles."""
    if any(map(scanner.accept, _ONE_DEVICE)):
        for token in "[", "device_id", "=":
            scanner.expect(token)
        leaf = Leaf(ShardingKind.MAXIMAL, scanner.natural("a device's number"))
        scanner.expect("]")
        if scanner.accept(","):
            scanner.expect("metadata=")
            _skip_metadata(scanner)
        scanner.expect("}")
        return leaf

    mesh, dimensions = read_mesh(scanner), []
    axes: dict[str, list[AxisRef]] = {"manual": [], "unreduced": [], "replicated": []}
    while scanner.accept(","):
        if scanner.accept("["):
            dimensions = scanner.sequence(lambda: read_axis_refs(scanner, mesh), "]", MAX_RANK)
            scanner.expect("]")
        elif scanner.accept("metadata="):
            _skip_metadata(scanner)
        else:
            kind = str(_read_subgroup(scanner))
            if scanner.accept("="):
                axes[kind] = read_axis_refs(scanner, mesh)
            else:
                axes[kind] = [mesh.whole_axis(axis) for axis in range(len(mesh.names))]
    scanner.expect("}")
    with scanner.blaming(start):
        return mesh_leaf(mesh, dimensions, axes["manual"], axes["unreduced"])


def _read_attribute_name(scanner: Scanner, words: dict[str, str]) -> str:
    """Read an attribute's name, and record it in `words` under its role."""
    start = scanner.position
    word = scanner.match(_WORD, "a sharding's attribute or '}'")
    if word not in _ROLES:
        message = f"a sharding's attributes are {', '.join(_ROLES)}; got {brief(word)}"
        raise scanner.error(message, start)
    if earlier := words.get(_ROLES[word]):
        raise scanner.error(f"'{word}' cannot be in a sharding that has '{earlier}'", start)
    words[_ROLES[word]] = word
    return word


def _read_subgroup(scanner: Scanner) -> ShardingKind:
    start = scanner.position
    word = scanner.match(_WORD, "a kind of subgroup")
    if word not in _SUBGROUPS:
        message = f"a subgroup is manual, unreduced or replicated; got {brief(word)}"
        raise scanner.error(message, start)
    return _SUBGROUPS[word]


def _read_grid(scanner: Scanner) -> DeviceGrid:
    start = scanner.position
    dimensions = read_numbers(scanner, "[]", "a grid's size")
    if scanner.accept("<="):
        return read_iota(scanner, dimensions, start)
    devices = scanner.sequence(lambda: scanner.natural("a device's number"), "", MAX_DEVICES)
    with scanner.blaming(start):
        grid = listed_grid(dimensions, devices)
    if len(devices) == 1:
        message = f"a list needs two or more devices; write {{maximal device={devices[0]}}}"
        raise scanner.error(message, start)
    return grid


def _skip_metadata(scanner: Scanner) -> None:
    """Skip metadata, which says where a sharding came from and nothing about devices."""
    scanner.expect("{")
    depth = 1
    while depth:
        if scanner.accept("{"):
            depth += 1
        elif scanner.accept("}"):
            depth -= 1
        else:
            scanner.match(_METADATA_TOKEN, "the rest of the metadata")
