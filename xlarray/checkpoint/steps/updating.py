"""The arithmetic of an adapter, as lazy arrays in f32: low-rank updates and tokens' new rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from xlarray.checkpoint.arrays import read_numbers, swapped
from xlarray.checkpoint.models.stacks import Stack
from xlarray.graph.bands import Survey
from xlarray.graph.codecs.products import Numbers, Updated
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import concatenated, converted, reshaped, sliced, stacked
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType


class Scaling(NamedTuple):
    scale: float  # from the adapter's settings
    strength: float  # from the user
    subject: str  # in messages

    def added(self, weight: Node, left: Node, right: Node) -> Node:
        """Give `weight + left @ right`, with the product scaled."""
        factors = functools.partial(_same_factors, self.scale * self.strength)
        return Updated(weight, left, right, factors, self.subject)


def updated_weight(
    weight: Node, a: Node, b: Node, lengths: Node | None, is_transposed: bool, scaling: Scaling
) -> Node:
    """Add the update `b @ a` to a weight. `b` has a row for each output; DoRA has `lengths`."""
    a = reshaped(a, (a.dimensions[0], math.prod(a.dimensions[1:])))
    flat = weight if is_transposed else reshaped(weight, (b.dimensions[0], a.dimensions[1]))
    merged: Node
    if lengths:
        flat = swapped(flat) if is_transposed else flat
        direction = scaling._replace(strength=1).added(flat, b, a)
        merged = Updated(flat, b, a, _Dora(direction, lengths, scaling), scaling.subject)
        merged = swapped(merged) if is_transposed else merged
    elif is_transposed:
        merged = scaling.added(flat, swapped(a), swapped(b))
    else:
        merged = scaling.added(flat, b, a)
    return reshaped(merged, weight.dimensions)


def updated_bias(bias: Node, change: Node, scaling: Scaling) -> Node:
    row, one = (1, bias.size), Source.of_numbers(np.ones((1, 1), np.float32))
    return reshaped(scaling.added(reshaped(bias, row), one, reshaped(change, row)), bias.dimensions)


def updated_experts(
    tensors: Mapping[str, Node],
    stack: Stack,
    a: Node,
    b: Node,
    takes_inputs: bool,
    scaling: Scaling,
) -> dict[str, Node]:
    """Give the stack's tensors by key. `takes_inputs` tells that `a` is as wide as the inputs.

    The rows of `a` come expert by expert, but the experts take turns in the columns of `b`.
    """
    rank, share = a.dimensions[0] // stack.experts, stack.outputs // len(stack.keys)
    a = reshaped(a, (stack.experts, rank, a.dimensions[1]))
    b = reshaped(b, (b.dimensions[0], rank, stack.experts))
    pairs = [(_at(b, 2, expert), _at(a, 0, expert)) for expert in range(stack.experts)]
    if not takes_inputs:
        pairs = [(swapped(right), swapped(left)) for left, right in pairs]

    def updated(weight: Node, expert: int, part: int) -> Node:
        left, right = pairs[expert]
        left = sliced(left, Box((part * share, 0), (share, rank)))
        return updated_weight(weight, right, left, None, stack.has_inputs_first, scaling)

    result = {}
    for part, keys in enumerate(stack.keys):
        if len((whole := tensors[keys[0]]).dimensions) == 3:
            experts = [updated(_at(whole, 0, at), at, part) for at in range(stack.experts)]
            result[keys[0]] = stacked(experts)
        else:
            result |= {key: updated(tensors[key], at, part) for at, key in enumerate(keys)}
    return result


def _at(tensor: Node, axis: int, index: int) -> Node:
    """Take one index of an axis, and drop the axis."""
    before, after = tensor.dimensions[:axis], tensor.dimensions[axis + 1 :]
    start = (0,) * len(before) + (index,) + (0,) * len(after)
    return reshaped(sliced(tensor, Box(start, (*before, 1, *after))), before + after)


def with_rows(table: Node, indices: Sequence[int], rows: Node) -> Node:
    """Put `rows` at these indices. Those past the table's end must follow it without a gap."""
    count, width = table.dimensions
    parts: list[tuple[Node, int, int]] = []  # each has its first row and the one after its last
    done = 0
    for index, row in sorted((index, row) for row, index in enumerate(indices)):
        if index > done:
            parts.append((table, done, index))
        extends_last = parts and parts[-1][0] is rows and parts[-1][2] == row
        start = parts.pop()[1] if extends_last else row
        parts.append((rows, start, row + 1))
        done = index + 1
    if done < count:
        parts.append((table, done, count))
    pieces = (sliced(one, Box((start, 0), (stop - start, width))) for one, start, stop in parts)
    return concatenated([converted(piece, PrimitiveType.F32) for piece in pieces], 0)


def _same_factors(strength: float, rows: slice) -> tuple[Numbers, Numbers]:
    return 1, strength


class _Dora:
    """Compute the factors that scale each row of `direction` to its length, by the strength."""

    def __init__(self, direction: Node, lengths: Node, scaling: Scaling) -> None:
        self._lengths, self._scale, self._strength = lengths, scaling.scale, scaling.strength
        whole_rows = 1, max(direction.dimensions[1], 1)
        self._squares = Survey([direction], self._measure, whole_rows)
        self._ratios: NDArray[np.float64] | None = None

    def __call__(self, rows: slice) -> tuple[Numbers, Numbers]:
        if self._ratios is None:
            norms = np.sqrt(np.concatenate(self._squares.results()))
            lengths = read_numbers(self._lengths, PrimitiveType.F64)
            self._ratios = lengths / np.where(norms == 0, 1, norms)
        ratios, strength = self._ratios[rows], self._strength
        keep = 1 + strength * (ratios - 1)
        return keep.astype(np.float32), (strength * ratios * self._scale).astype(np.float32)

    def _measure(self, position: int, box: Box, rows: Node) -> NDArray[np.float64]:
        from xlarray.graph.sinks.distances import measure_stretches

        return measure_stretches(rows, rows, by_rows=True).squares
