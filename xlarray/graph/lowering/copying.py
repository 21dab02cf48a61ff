"""The steps that copy blocks from where they lie to where they are wanted, converting them."""

from __future__ import annotations

import math

import numpy as np

from xlarray.engine.copies import unpacking_order, unpacks_first
from xlarray.engine.execution.executor import Executable, executable
from xlarray.engine.execution.schedules import SCRATCH, Place
from xlarray.engine.planning.loops import Loop, iterations, simplify
from xlarray.engine.planning.pieces import CopyPiece, pieces, stored_offsets
from xlarray.engine.planning.plans import Packing, Traffic
from xlarray.engine.planning.routes import route
from xlarray.engine.views import View
from xlarray.graph.lowering.blocks import IN_SCRATCH, Blocks, Located, alike
from xlarray.graph.lowering.scratch import ScratchWriter
from xlarray.graph.maps import IndexMap
from xlarray.graph.nodes import gathering_order
from xlarray.kernels.computing.addresses import Listing, Slices, cell_mover, lister, slice_copier
from xlarray.kernels.machine import VECTOR_BYTES
from xlarray.kernels.primitives.records import WORD, WordTable
from xlarray.shape.sharding.overlaps import Indices
from xlarray.shape.storage.tiling import row_major_strides

_SHORTEST_SLICE_BYTES = 256  # a shorter slice is not worth a call of a copy kernel
_PREFETCHED_BYTES = 2048


class CopyWriter(ScratchWriter):
    def __init__(self, streams: bool) -> None:
        """With `streams`, what goes to a buffer bypasses the cache."""
        super().__init__()
        self.streams = streams

    def copy(
        self, blocks: Blocks, source: Located, target: Located, saturate: bool = False
    ) -> None:
        if source.terms or target.terms:
            self._copy_listed(blocks, source, target, saturate)
        elif (source.view.tiling and target.view.tiling) or unpacks_first(source.view, target.view):
            with self.scope():
                order = unpacking_order(source.view)
                slot = self.slot(blocks, source.view.format, minor_to_major=order)
                self._copy_strided(blocks, source, slot, False)
                self._copy_strided(blocks, slot, target, saturate)
        else:
            self._copy_strided(blocks, source, target, saturate)

    def list_addresses(self, blocks: Blocks, located: Located, axes: int, addresses: Place) -> None:
        """List the address of a block's first element for each index of its leading axes."""
        scale = located.view.packed_bits or located.view.format.size
        # The first call starts the list from the strides, and each further one adds a table.
        for table, stride in (located, None), *located.terms:
            sizes = table.view.dimensions[:axes]
            step = table.view.packed_bits or table.view.format.size
            nest = simplify(map(Loop, sizes, table.view.strides, row_major_strides(sizes)))
            listing = Listing(
                loops=WordTable(
                    word for loop in nest for word in (loop.length, loop.source * step, 0)
                ),
                rows=iterations(nest[1:]),
                stride=(stride or 0) * scale,
            )
            kernel = lister(stride is not None).address
            self.call(blocks.numbers, kernel, listing, addresses, table.place)

    def _executable(
        self, piece: CopyPiece, source: Located, target: Located, saturate: bool
    ) -> Executable:
        traffic = Traffic.CACHED if source.buffer == IN_SCRATCH else Traffic.FETCHING
        if self.streams and target.buffer != IN_SCRATCH:
            traffic = Traffic.STREAMING
        packing = Packing(source.view.packed_bits, target.view.packed_bits)
        formats = source.view.format, target.view.format
        return executable(piece.loops, *formats, saturate, packing, traffic)

    def _copy_strided(
        self, blocks: Blocks, source: Located, target: Located, saturate: bool
    ) -> None:
        """Copy without tables of indices.

        Blocks that start at the same place within their tiles are cut into the same pieces.
        """
        source_starts = source.offsets + source.view.offset
        target_starts = target.offsets + target.view.offset
        source_stored, source_phases = stored_offsets(source_starts, source.view.tiling)
        target_stored, target_phases = stored_offsets(target_starts, target.view.tiling)
        phases = np.array([*source_phases, *target_phases], np.int64)
        for rows, _ in alike(phases.reshape(-1, len(blocks.numbers)).T):
            # The group's first block is cut into pieces. The others lie a fixed distance from it.
            first_source = source.view._replace(offset=int(source_starts[rows][0]))
            first_target = target.view._replace(offset=int(target_starts[rows][0]))
            source_shifts = source_stored[rows] - source_stored[rows][0]
            target_shifts = target_stored[rows] - target_stored[rows][0]
            for piece in pieces(first_source, first_target):
                origin = _at(source, source_shifts + piece.source_offset).place
                destination = _at(target, target_shifts + piece.target_offset).place
                program = self._executable(piece, source, target, saturate).program
                self.run_whole(blocks.numbers[rows], program, origin, destination)

    def _copy_listed(
        self, blocks: Blocks, source: Located, target: Located, saturate: bool
    ) -> None:
        """Gather or scatter, in the order in which the listed side lies in memory."""
        listed = source if source.terms else target
        order = gathering_order(listed.view, ((table.view, step) for table, step in listed.terms))
        mapping = IndexMap.transposing(listed.view.dimensions, order[::-1])
        source, target, listed = (side.viewed(mapping) for side in (source, target, listed))
        blocks = blocks._replace(dimensions=mapping.dimensions)
        other = target if source.terms else source
        inner = math.prod(blocks.dimensions[listed.listed_axes :]) * listed.view.format.size
        is_long = inner >= _SHORTEST_SLICE_BYTES or listed.view.packed_bits > 0
        is_plain = other.view.is_plain and not other.terms
        if is_long and is_plain and _fastest_axis(other.view) >= listed.listed_axes:
            self._copy_slices(blocks, source, target, listed.listed_axes, saturate)
        elif (
            other.is_dense()
            and not other.terms
            and not route(source.view.format, target.view.format, saturate)
        ):
            self._move_listed(blocks, listed, other, is_long, scatters=not source.terms)
        else:
            with self.scope():
                slot = self.slot(blocks, listed.view.format)
                if source.terms:
                    self._move_listed(blocks, listed, slot, is_long, scatters=False)
                    self.copy(blocks, slot, target, saturate)
                else:
                    self.copy(blocks, source, slot, saturate)
                    self._move_listed(blocks, listed, slot, is_long, scatters=True)

    def _move_listed(
        self, blocks: Blocks, listed: Located, dense: Located, is_long: bool, scatters: bool
    ) -> None:
        """Copy to or from a dense block of the same format."""
        if is_long:
            sides = (dense, listed) if scatters else (listed, dense)
            self._copy_slices(blocks, *sides, listed.listed_axes, False)
            return
        sizes = blocks.dimensions
        axes = next(axis for axis in range(len(sizes) + 1) if listed.is_dense(axis))
        count, size = math.prod(sizes[:axes]), math.prod(sizes[axes:]) * dense.view.format.size
        mover = cell_mover(min(1 << (size.bit_length() - 1), VECTOR_BYTES), scatters)
        with self.scope():
            cells = self.room(count * WORD)
            self.list_addresses(blocks, listed, axes, cells)
            self.call(blocks.numbers, mover.address, cells, dense.place, count, size)

    def _copy_slices(
        self, blocks: Blocks, source: Located, target: Located, axes: int, saturate: bool
    ) -> None:
        """Run one copy for each index of the leading axes."""
        sides, count = (source, target), math.prod(blocks.dimensions[:axes])
        inner = [_trailing(side.view, axes) for side in sides]
        (piece,) = pieces(*inner)
        size = inner[0].count * inner[0].format.size
        slices = Slices(
            copy=self._executable(piece, source, target, saturate).program,
            count=count,
            ahead=-(-_PREFETCHED_BYTES // size),
            prefetched_bytes=min(size, _PREFETCHED_BYTES) * bool(source.terms),
        )
        with self.scope():
            lists = [self.room(count * WORD) for _ in sides]
            for side, offset, own in zip(sides, piece[:2], lists, strict=True):
                self.list_addresses(blocks, side._replace(offsets=side.offsets + offset), axes, own)
            self.call(blocks.numbers, slice_copier().address, slices, *lists, SCRATCH)


def _at(side: Located, offsets: Indices) -> Located:
    return Located(side.view._replace(offset=0), side.buffer, offsets)


def _trailing(view: View, axes: int) -> View:
    return view._replace(dimensions=view.dimensions[axes:], strides=view.strides[axes:], offset=0)


def _fastest_axis(view: View) -> int:
    """Return the fastest axis along which the address changes, or the rank if there is none."""
    moving = (
        axis for axis in view.minor_to_major if view.dimensions[axis] > 1 and view.strides[axis]
    )
    return next(moving, len(view.dimensions))
