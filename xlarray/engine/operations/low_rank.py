"""Adding a product of two thin matrices to a dense block. Importing this module loads LLVM."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.driving import drive, most_threads
from xlarray.kernels.formats import Format
from xlarray.kernels.low_rank import LANES, ROWS, LowRankProgram, updater
from xlarray.kernels.program import LINE


class LowRank(NamedTuple):
    """A block becomes `block * keep + (left @ right) * strength`. Those two are for each row."""

    left: NDArray[np.float32]
    right: NDArray[np.float32]
    keep: NDArray[np.float32] | float
    strength: NDArray[np.float32] | float

    def add_to(
        self, block: Buffer, source: Format, result: Buffer, target: Format, saturate: bool
    ) -> None:
        (rows, rank), columns = self.left.shape, self.right.shape[1]
        if columns < LANES:
            return self._add_padded(block, source, result, target, saturate)
        left = np.empty((rows, rank + 2), np.float32)
        left[:, :rank], left[:, rank], left[:, rank + 1] = self.left, self.keep, self.strength
        # Rows that are a power of two apart would compete for the same places in the cache.
        right = np.empty((rank, columns + LINE // left.itemsize), np.float32)
        right[:, :columns] = self.right
        program = LowRankProgram(
            worker=updater(source, target, saturate).address,
            blocks=-(-rows // ROWS),
            rows=rows,
            columns=columns,
            rank=rank,
            left=left.ctypes.data,
            right=right.ctypes.data,
            right_pitch=right.strides[0],
        )
        most = most_threads(program.blocks, block.size + result.size)
        drive(program, block.address, result.address, most, (block, result, left, right))

    def _add_padded(
        self, block: Buffer, source: Format, result: Buffer, target: Format, saturate: bool
    ) -> None:
        rows, missing = len(self.left), LANES - self.right.shape[1]
        wide = np.pad(np.asarray(block).reshape(rows, -1), [(0, 0), (0, missing * source.size)])
        found = np.empty((rows, LANES * target.size), np.uint8)
        padded = self._replace(right=np.pad(self.right, [(0, 0), (0, missing)]))
        padded.add_to(Buffer.borrow(wide), source, Buffer.borrow(found), target, saturate)
        np.asarray(result).reshape(rows, -1)[:] = found[:, : -missing * target.size]
