"""Encoding values as ggml's records, and decoding those. Importing this module loads LLVM."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.blocks import Source, read_box, row_major_order
from xlarray.engine.buffers import Buffer
from xlarray.engine.copies import Copy
from xlarray.engine.execution.driving import drive, most_threads
from xlarray.engine.grids import block_grid
from xlarray.engine.operations.scaling import working_format
from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.kernels.codecs import decoding, encoding
from xlarray.kernels.codecs.codec import Codec
from xlarray.kernels.codecs.lanes import LANES
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.formats import FLOAT32, FLOAT64, Format, float_bits
from xlarray.kernels.program import Program
from xlarray.shape.block_types import BlockType
from xlarray.shape.boxes import Box

_COPIED_ELEMENTS = 2 << 20  # of a view that is not dense, at a time
_SEARCH_BYTES = 16  # encoding a value takes about as long as moving so many
# The searches add up terms of importance times a value's square, in f32. Beyond this, or below its
# inverse, the sums would overflow or vanish, and leave zeros in place of the values.
_LARGEST_TERM = 2.0**100


ENCODED = tuple(name for name, codec in CODECS.items() if codec.plain)
# The gguf package decodes these, with NumPy.
_RARE = (
    "iq1_s",
    "iq1_m",
    "iq2_xxs",
    "iq2_xs",
    "iq2_s",
    "iq3_xxs",
    "iq3_s",
    "tq1_0",
    "tq2_0",
    "nvfp4",
)
DECODED = (*CODECS, *_RARE)
_RARE_ELEMENTS = 256 << 10  # at a time


class Fault(NamedTuple):
    at: tuple[int, ...]
    value: float
    importance: float | None = None  # the largest, if that is the cause

    def error(self, name: str) -> InvalidValueError:
        if not math.isfinite(self.value):
            reason = "it is not finite"
        elif self.importance is None:
            reason = "it is too large, and needs a floating type"
        else:
            reason = (
                f"the largest importance is {self.importance:g}, with which the search for a scale "
                f"fails; bring that near 1, or leave the importance out"
            )
        return InvalidValueError(
            f"{name} cannot hold the value {self.value:g} at {list(self.at)}: {reason}"
        )


@functools.cache
def block_type(name: str) -> BlockType:
    if codec := CODECS.get(name):
        return BlockType(name, codec.length, codec.size)
    import gguf

    return BlockType(name, *gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name.upper()]])


def encode(
    name: str, view: View, buffer: Buffer, importance: NDArray[np.float32] | None, target: Buffer
) -> Fault | None:
    """Fill the target, row-major, unless there is a value that the type cannot hold.

    The view is not empty, and its rows are whole records. `importance` is contiguous.
    """
    codec, source = CODECS[name], Source(view, buffer, working_format(view.format))
    importance = importance if codec.weighted else None
    heaviest = 1.0 if importance is None else float(importance.max())
    # Only importance tells one record of a row from another.
    columns = codec.length if importance is None else view.dimensions[-1]
    order, whole = row_major_order(len(view.dimensions)), Box.whole(view.dimensions)
    dense = View.dense(source.format, view.dimensions, order)
    budget = view.count if source.in_place(whole, order) else max(_COPIED_ELEMENTS, LANES * columns)
    grid = block_grid(dense, order, budget, (*(1,) * (len(order) - 1), columns))
    for box in map(grid.box, range(len(grid))):
        values, rows = read_box(source, box), box.size // columns
        program = encoding.EncodingProgram(
            worker=encoding.band_encoder().address,
            blocks=math.ceil(rows / LANES),
            rows=rows,
            records=columns // codec.length,
            length=codec.length,
            source_size=codec.length * source.format.size,
            target_size=codec.size,
            load=encoding.loader(source.format).address,
            encode=encoding.encoder(name, importance is not None).address,
            importance=0 if importance is None else importance.ctypes.data,
            weighs_by_row=codec.weighs_by_row and importance is not None,
            limit=float_bits(_limit(codec, heaviest)),
        )
        place = target.address + dense.sliced(box).offset // codec.length * codec.size
        most = most_threads(program.blocks, box.size * _SEARCH_BYTES)
        if drive(program, values.address, place, most, (values, target, importance)):
            fault = _find_fault(view, buffer, box)
            is_searchable = _limit(codec, heaviest) == _limit(codec, 1)
            return fault if is_searchable else fault._replace(importance=heaviest)
    return None


def _limit(codec: Codec, heaviest: float) -> float:
    """The largest magnitude that the recipes may be given, with importance up to `heaviest`.

    A value near the type's reach is judged by the scale that it gets. One far beyond that would
    overflow the search, which then gives a scale of zero.
    """
    if codec.d_format is None:
        return codec.reach
    if not 1 / _LARGEST_TERM <= heaviest <= _LARGEST_TERM:
        return 0
    return min(2 * codec.reach, math.sqrt(_LARGEST_TERM / heaviest))


def _find_fault(view: View, buffer: Buffer, box: Box) -> Fault:
    """The box's first element that is not finite, or else its largest."""
    order, found = row_major_order(len(box.start)), Fault(box.start, 0)
    grid = block_grid(View.dense(FLOAT64, box.dimensions, order), order, _COPIED_ELEMENTS)
    for part in (grid.box(index).moved_by(box.start) for index in range(len(grid))):
        values = np.asarray(read_box(Source(view, buffer, FLOAT64), part)).view(np.float64)
        at = int(np.nan_to_num(np.abs(values), nan=np.inf, posinf=np.inf).argmax())
        if not abs(values[at]) <= abs(found.value):
            index = np.add(np.unravel_index(at, part.dimensions), part.start)
            found = Fault(tuple(index.tolist()), float(values[at]))
        if not math.isfinite(found.value):
            break
    return found


def decode(
    name: str,
    records: Buffer,
    form: Format,
    target: Buffer,
    *,
    saturate: bool = False,
    streams: bool = False,
) -> None:
    """With `streams`, the result bypasses the cache, and must start on a line."""
    if name not in CODECS:
        return _decode_rare(block_type(name), records, form, saturate, target)
    worker = decoding.decoder(name, form, saturate, streams).address
    program = Program(worker=worker, blocks=records.size // CODECS[name].size)
    most = most_threads(program.blocks, records.size + target.size)
    drive(program, records.address, target.address, most, (records, target))


def _decode_rare(
    kind: BlockType, records: Buffer, form: Format, saturate: bool, target: Buffer
) -> None:
    import gguf

    rows, step = np.asarray(records).reshape(-1, kind.size), _RARE_ELEMENTS // kind.length
    for first in range(0, len(rows), step):
        with np.errstate(all="ignore"):
            found = gguf.dequantize(
                rows[first : first + step], gguf.GGMLQuantizationType[kind.name.upper()]
            )
        values = np.ascontiguousarray(found, np.float32)
        source = View(FLOAT32, (values.size,), (1,))
        place = source._replace(format=form, offset=first * kind.length)
        Copy(source, place, saturate).run(Buffer.borrow(values), target)
