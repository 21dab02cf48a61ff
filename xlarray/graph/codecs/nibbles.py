"""Move MXFP4 between planes of codes and scales, and ggml's records. No bit is changed.

The codes are [..., groups, 16], the scales [..., groups], and the records [..., groups * 17].
"""

from __future__ import annotations

from dataclasses import dataclass

from xlarray.graph.access import Access
from xlarray.graph.fetching import Band
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import reshaped, sliced
from xlarray.graph.storing import held
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType

_BYTES, _RECORD, _U8 = 16, 17, PrimitiveType.U8


def as_records(codes: Node, scales: Node) -> Node:
    return _Records(codes, scales)


def as_planes(records: Node) -> tuple[Node, Node]:
    """Split records into their codes and their scales."""
    *rows, size = records.dimensions
    groups = *rows, size // _RECORD
    scales = sliced(reshaped(records, (*groups, _RECORD)), Box.whole((*groups, 1)))
    return _Codes(records), reshaped(scales, groups)


@dataclass(frozen=True)
class _Records(Node):
    codes: Node
    scales: Node

    def __post_init__(self) -> None:
        *rows, groups = self.scales.dimensions
        vars(self).update(element_type=_U8, dimensions=(*rows, groups * _RECORD))

    @property
    def inputs(self) -> tuple[Node, Node]:
        return self.codes, self.scales

    def find_access(self) -> Access:
        return _by_rows(self.codes, self.dimensions, len(self.dimensions) - 1)

    def part(self, box: Box, band: Band) -> Node:
        from xlarray.kernels.codecs.nibbles import record_maker

        count = len(self.dimensions) - 1
        codes, scales = (held(band.fetch(one, _rows_of(box, count, one))) for one in self.inputs)
        whole = _rows_of(box, count, self)
        records = Source.dense(_U8, whole.dimensions)
        addresses = (one.memory.address for one in (codes, scales, records))
        record_maker().call(*addresses, scales.size)
        return sliced(records, box.relative_to(whole))


@dataclass(frozen=True)
class _Codes(Node):
    records: Node

    def __post_init__(self) -> None:
        *rows, size = self.records.dimensions
        vars(self).update(element_type=_U8, dimensions=(*rows, size // _RECORD, _BYTES))

    @property
    def inputs(self) -> tuple[Node]:
        return (self.records,)

    def find_access(self) -> Access:
        return _by_rows(self.records, self.dimensions, len(self.dimensions) - 2)

    def part(self, box: Box, band: Band) -> Node:
        from xlarray.kernels.codecs.nibbles import code_taker

        count = len(self.dimensions) - 2
        records = held(band.fetch(self.records, _rows_of(box, count, self.records)))
        whole = _rows_of(box, count, self)
        codes = Source.dense(_U8, whole.dimensions)
        code_taker().call(records.memory.address, codes.memory.address, records.size // _RECORD)
        return sliced(codes, box.relative_to(whole))


def _rows_of(box: Box, count: int, node: Node) -> Box:
    """Return the box of `node` that has the first `count` axes of `box`, and the others whole."""
    rows = Box(box.start[:count], box.dimensions[:count])
    return Box.whole(node.dimensions).with_axes(0, count, rows)


def _by_rows(source: Node, dimensions: tuple[int, ...], count: int) -> Access:
    """Return an access that takes all axes after the first `count` whole, and holds two copies."""
    granule = *[1] * count, *(max(size, 1) for size in dimensions[count:])
    order = Access.row_major(len(dimensions)).minor_to_major
    return source.access._replace(minor_to_major=order, granule=granule).holding(2)
