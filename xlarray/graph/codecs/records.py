"""Encode values as ggml's records, and decode those. Importing this module loads LLVM."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer
from xlarray.engine.execution.schedules import SCRATCH, Place, Schedule
from xlarray.errors import InvalidValueError
from xlarray.graph.access import Access
from xlarray.graph.bands import pieces_of
from xlarray.graph.codecs.scaling import working_format
from xlarray.graph.fetching import Band
from xlarray.graph.lowering.blocks import IN_SCRATCH, Blocks, Located
from xlarray.graph.lowering.scratch import OutOfScratchError
from xlarray.graph.lowering.steps import Lowering, Region, lower
from xlarray.graph.nodes import Node, Source, Stage
from xlarray.graph.plans import Structure, planned, structure_of
from xlarray.graph.rewrites import converted, sliced
from xlarray.graph.storing import held
from xlarray.kernels.codecs import decoding, encoding
from xlarray.kernels.codecs.codec import Codec
from xlarray.kernels.codecs.lanes import LANES
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.formats import float_bits
from xlarray.kernels.program import LINE
from xlarray.shape.block_types import BlockType
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.storage.tiling import row_major_strides

_F32 = PrimitiveType.F32
_ENCODED_BLOCK_BYTES = 128 << 10  # encoding is slow, so small blocks share it out better
_SEARCH_BYTES = 16  # encoding a value takes about as long as moving so many
# The searches add up terms of importance times a value's square, in f32. Beyond this, or below its
# inverse, the sums would overflow or vanish, and leave zeros in place of the values.
_LARGEST_TERM = 2.0**100
_LARGEST_GRID_TERM = 2.0**52  # those searches fail once the square of such a sum does


ENCODED = tuple(name for name, codec in CODECS.items() if codec.plain or codec.weighted)
_RARE = "tq1_0", "tq2_0", "nvfp4"  # the gguf package decodes these, with NumPy
DECODED = (*CODECS, *_RARE)
_RARE_ELEMENTS = 256 << 10  # decoded at a time


class Fault(NamedTuple):
    at: tuple[int, ...]
    value: float
    importance: float | None = None  # the largest importance, if that caused the fault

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


def needs_importance(name: str) -> bool:
    return CODECS[name].plain is None


def encode(
    name: str,
    node: Node,
    importance: NDArray[np.float32] | None,
    target: Buffer,
    keeps_flaws: bool = False,
) -> Fault | None:
    """Fill the target with row-major records. Return a `Fault` if the type cannot hold a value.

    The node is ready and not empty, and its rows are whole records. `importance` is contiguous.
    With `keeps_flaws`, the bytes are ggml's even where those stand for other values.
    """
    codec = CODECS[name]
    if importance is None and needs_importance(name):
        raise InvalidValueError(f"{name} needs an importance for each column")
    importance = importance if codec.weighted else None
    heaviest = 1.0 if importance is None else float(importance.max())
    structure, buffers = structure_of([node])
    try:
        schedule = _encoding(
            structure, name, importance is not None, keeps_flaws and codec.has_flaw
        )
    except OutOfScratchError:  # not even one row fits
        return encode(name, held(converted(node, _F32)), importance, target, keeps_flaws)
    weights = target if importance is None else Buffer.borrow(importance)
    limit = Buffer(None, float_bits(_limit(codec, heaviest)), 0)  # passes a number as an address
    if not schedule.run(buffers, [target, weights, limit]):
        return None
    is_searchable = _limit(codec, heaviest) == _limit(codec, 1)
    return _find_fault(node)._replace(importance=None if is_searchable else heaviest)


@planned
def _encoding(structure: Structure, name: str, is_weighted: bool, keeps_flaws: bool) -> Schedule:
    (node,), codec = structure.nodes(), CODECS[name]
    form, strides = working_format(node.format), row_major_strides(node.dimensions)
    # Only importance tells one record of a row from another.
    columns = node.dimensions[-1] if is_weighted else codec.length

    def emit(lowering: Lowering, blocks: Blocks) -> None:
        job = encoding.Encoding(
            rows=blocks.size // columns,
            records=columns // codec.length,
            length=codec.length,
            source_size=codec.length * form.size,
            target_size=codec.size,
            load=encoding.loader(form).address,
            encode=encoding.encoder(name, is_weighted, keeps_flaws).address,
            weighs_by_row=codec.weighs_by_row and is_weighted,
        )
        values = lowering.dense(node, blocks, form).place
        records = Place.extra(0, blocks.offsets(strides) // codec.length * codec.size)
        given = SCRATCH, Place.extra(1), Place.extra(2)
        lowering.call(blocks.numbers, encoding.band_encoder().address, job, values, records, *given)

    # The kernel takes so many rows at once, and a transposition needs about as many.
    is_in_rows = not is_weighted and node.access.minor_to_major[0] == len(strides) - 1
    least = 0 if is_in_rows else LANES * node.dimensions[-1] * node.format.size
    granule = *[1] * (len(strides) - 1), columns
    region = Region([node], emit, granule, max(_ENCODED_BLOCK_BYTES, least), is_flat=True)
    return lower([region], node.size * _SEARCH_BYTES)


def _limit(codec: Codec, heaviest: float) -> float:
    """Return the largest magnitude that recipes can take, with importance up to `heaviest`.

    A value near the type's reach is judged by the scale that it gets. One far beyond that would
    overflow the search, which then gives a scale of zero.
    """
    if codec.d_format is None:
        return codec.reach
    largest = _LARGEST_GRID_TERM if codec.grid else _LARGEST_TERM
    if not 1 / largest <= heaviest <= largest:
        return 0
    return min(2 * codec.reach, math.sqrt(largest / heaviest))


def _find_fault(node: Node) -> Fault:
    """Find the first element that is not finite, or else the largest."""
    found = Fault((0,) * len(node.dimensions), 0)
    for box, values in pieces_of(node, PrimitiveType.F64):
        at = int(np.nan_to_num(np.abs(values), nan=np.inf, posinf=np.inf).argmax())
        if not abs(values.flat[at]) <= abs(found.value):
            index = np.add(np.unravel_index(at, box.dimensions), box.start)
            found = Fault(tuple(index.tolist()), float(values.flat[at]))
        if not math.isfinite(found.value):
            break
    return found


@dataclass(frozen=True)
class Records(Node):
    """Decode `stored`, whose rows are the bytes of ggml's records, to f32."""

    stored: Node
    kind: BlockType

    def __post_init__(self) -> None:
        *rows, size = self.stored.dimensions
        dimensions = *rows, size // self.kind.size * self.kind.length
        vars(self).update(element_type=_F32, dimensions=dimensions)

    @property
    def inputs(self) -> tuple[Node]:
        return (self.stored,)

    def find_access(self) -> Access:
        access = _decoded_access(self.stored, self.kind)
        return access if self.kind.name in CODECS else access.holding(self.format.size)

    def part(self, box: Box, band: Band) -> Node:
        (name, length, size), last = self.kind, len(self.dimensions) - 1
        first, limit = box.start[-1] // length, -(-box.limit[-1] // length)
        stored, whole = (
            box.with_axes(last, 1, Box.between((first * n,), (limit * n,))) for n in (size, length)
        )
        records = band.fetch(self.stored, stored)
        if name in CODECS:
            values: Node = _Decoding(_F32, whole.dimensions, (records,), self.kind)
        else:
            values = _decode_rare(self.kind, held(records), whole.dimensions)
        return sliced(values, box.relative_to(whole))


def _decoded_access(stored: Node, kind: BlockType) -> Access:
    access = stored.access
    granule = *access.granule[:-1], -(-access.granule[-1] // kind.size) * kind.length
    return access._replace(granule=granule, held_bytes=access.held_bytes * kind.size / kind.length)


@dataclass(frozen=True, eq=False)
class _Decoding(Stage):
    kind: BlockType

    def find_access(self) -> Access:
        return _decoded_access(self.operands[0], self.kind)

    def write(self, lowering: Lowering, blocks: Blocks, target: Located, saturate: bool) -> None:
        name, length, size = self.kind

        def emit(blocks: Blocks, target: Located, saturate: bool) -> None:
            starts, place = blocks.starts.copy(), target.place
            starts[:, -1] = starts[:, -1] // length * size
            stored = Blocks(blocks.numbers, starts, self.kind.stored_dimensions(blocks.dimensions))
            records = lowering.dense(self.operands[0], stored).place
            may_stream = lowering.streams and lowering.is_aligned and target.buffer != IN_SCRATCH
            streams = may_stream and not np.any(place.offset % LINE)
            decoder = decoding.decoder(name, target.view.format, saturate, streams)
            lowering.call(blocks.numbers, decoder.address, records, place, blocks.size // length)

        lowering.write_in_units(blocks, target, saturate, length, 0, emit)


def _decode_rare(kind: BlockType, records: Source, dimensions: tuple[int, ...]) -> Source:
    import gguf

    result, step = Source.dense(_F32, dimensions), _RARE_ELEMENTS // kind.length
    rows, values = records.numbers.reshape(-1, kind.size), result.numbers.reshape(-1, kind.length)
    with np.errstate(all="ignore"):
        for first in range(0, len(rows), step):
            some = slice(first, first + step)
            values[some] = gguf.dequantize(rows[some], gguf.GGMLQuantizationType[kind.name.upper()])
    return result
