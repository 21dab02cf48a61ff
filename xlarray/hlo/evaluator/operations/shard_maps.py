"""Run the edges of a `shard_map` in a module that has yet to be partitioned.

Outside it every device has whole arrays, which are one shared value. On the way in each takes its
tile, and on the way out the devices that hold an array's tiles join them. Shardy and GSPMD write
both as custom calls:

    xla.sdy.GlobalToLocalShape, xla.sdy.LocalToGlobalShape    with shardings over a named mesh
    SPMDFullToShardShape, SPMDShardToFullShape                with those of operand and result
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from xlarray.errors import Error
from xlarray.hlo import attributes
from xlarray.hlo.attributes.groups import Groups
from xlarray.hlo.devices import device_counts
from xlarray.hlo.evaluator.machine.arrays import Array, assign, empty, part_of, type_of
from xlarray.hlo.evaluator.machine.program import Teamed
from xlarray.hlo.evaluator.machine.teams import GroupExchange, Run, Team, Trade
from xlarray.hlo.evaluator.machine.values import Value
from xlarray.hlo.ir import Instruction, Module
from xlarray.hlo.meshes import read_shardy_shardings
from xlarray.shape.sharding.forms import Leaf
from xlarray.shape.sharding.grid import DeviceGrid

ENTERING = "xla.sdy.GlobalToLocalShape", "SPMDFullToShardShape"
LEAVING = "xla.sdy.LocalToGlobalShape", "SPMDShardToFullShape"
_QUOTED = re.compile(r'"([^"]*)"')
_UNREDUCED = re.compile(r"unreduced=\w*\{([^}]*)")


class _Tiling(NamedTuple):
    pieces: tuple[int, ...]
    """The number of tiles along each axis."""
    groups: Groups
    """Each group has one device for each tile, in row-major order."""


def edge(op: Instruction, module: Module) -> Teamed:
    is_entering = op.string("custom_call_target") in ENTERING
    operands = [operand.shape for operand in op.operands]
    results = list(op.shape.elements) if op.shape.is_tuple else [op.shape]
    tilings = _tilings(op, module, is_entering)
    if not len(operands) == len(results) == len(tilings):
        raise op._error("it needs a sharding and a result for each operand")
    exchanges: list[GroupExchange | None] = []
    for operand, result, tiling in zip(operands, results, tilings, strict=True):
        whole, tile = (operand, result) if is_entering else (result, operand)
        pieces = tiling.pieces or (1,) * tile.rank
        sizes = tuple(size * count for size, count in zip(tile.dimensions, pieces, strict=False))
        fits = len(pieces) == tile.rank and sizes == whole.dimensions
        if not fits or tile.element_type is not whole.element_type:
            raise op._error(f"{list(pieces)} tiles of {tile} do not make {whole}")
        if math.prod(pieces) == 1:
            exchanges.append(None)
            continue
        if sorted(sum(tiling.groups, ())) != list(range(device_counts(module).total)):
            raise op._error("its sharding is not for the module's devices")
        trade = _trade(tile.dimensions, pieces, is_entering)
        exchanges.append(GroupExchange(op, tiling.groups, lambda number, trade=trade: trade))  # type: ignore[misc]

    def run(values: list[Value], team: Team) -> Run:
        for at, exchange in enumerate(exchanges):
            if exchange:
                values[at] = yield from team.meetings.meet(exchange, values[at], team.devices)
        return tuple(values) if op.shape.is_tuple else values[0]

    return Teamed(run)


def _trade(sizes: tuple[int, ...], pieces: tuple[int, ...], is_entering: bool) -> Trade:
    keys = [
        [slice(at * size, (at + 1) * size) for at, size in zip(index, sizes, strict=True)]
        for index in np.ndindex(pieces)
    ]

    def cut(wholes: Sequence[Array]) -> list[Value]:
        return [part_of(whole, key) for whole, key in zip(wholes, keys, strict=True)]

    def join(tiles: Sequence[Array]) -> list[Value]:
        whole = empty(type_of(tiles[0]), np.multiply(sizes, pieces).tolist())
        for tile, key in zip(tiles, keys, strict=True):
            assign(part_of(whole, key), tile)
        return [whole] * len(tiles)

    return cut if is_entering else join


def _tilings(op: Instruction, module: Module, is_entering: bool) -> list[_Tiling]:
    if op.string("custom_call_target").startswith("SPMD"):
        if len(op.operands) != 1:
            raise op._error("it takes one operand")
        annotated = op.operands[0] if is_entering else op
        leaf = annotated._get(attributes.SHARDING)._form
        if not isinstance(leaf, Leaf):
            raise op._error("it needs the sharding of one array")
        return [_tiling(leaf.grid, leaf.pieces) if leaf.grid else _Tiling((), ())]

    frontend = op._get(attributes.FRONTEND)
    manual = _QUOTED.findall(frontend.get("xla.sdy.manual_axes", ""))
    text = frontend.get("xla.sdy.in_shardings" if is_entering else "xla.sdy.out_shardings", "")
    if any(name in manual for axes in _UNREDUCED.findall(text) for name in _QUOTED.findall(axes)):
        raise op._error("it has unreduced axes, so only the compiled module can be run")
    try:
        grids = [
            mesh.arranged(
                [[r for r in axes if mesh.names[r.axis] in manual] for axes in dimensions]
            )
            for mesh, dimensions in read_shardy_shardings(text, module)
        ]
    except Error as error:
        raise op._error(f"in its shardings, {error}") from None
    return [_tiling(grid, grid.dimensions[:-1]) for grid in grids]


def _tiling(grid: DeviceGrid, pieces: tuple[int, ...]) -> _Tiling:
    columns = grid.devices().reshape(math.prod(pieces), -1).T
    return _Tiling(pieces, tuple(map(tuple, columns.tolist())))
