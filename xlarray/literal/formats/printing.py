"""A literal as XLA's text."""

import math
import re

import numpy as np

from xlarray.engine.views import View
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import Kind
from xlarray.literal.formats.element_text import write_elements
from xlarray.literal.stored import Stored, read_bits

_MOST_EMPTY_GROUPS = 1 << 24
_MOST_SHOWN = 10_000  # elements of an abbreviated array, whatever its rank


def to_string(
    stored: Stored, *, shape: bool, layout: bool, oneline: bool, abbreviate: bool = False
) -> str:
    def text(node: Stored) -> str:
        if node.shape.is_tuple:
            return "(\n" + ",\n".join(map(text, node.members)) + "\n)"
        if not node.shape.is_array:
            return "token"
        view = node.view
        heading = str(node.shape if layout else node.shape.without_layout())
        if node.shape.dynamic_axes:
            heading += f"({','.join(map(str, view.dimensions))})"
        values = _values(node, view, abbreviate)
        return f"{heading} {values}" if shape else values

    return re.sub("\n *", " ", text(stored)) if oneline else text(stored)


def _shown_indices(dimensions: tuple[int, ...], abbreviate: bool) -> list[list[range]]:
    """Choose the indices to print: for each axis, one run, or two of equal length."""
    options = np.get_printoptions()
    groups = math.prod(dimensions[: dimensions.index(0)] if 0 in dimensions else dimensions)
    if not abbreviate and 0 in dimensions and groups > _MOST_EMPTY_GROUPS:
        raise InvalidValueError(f"dimensions {dimensions} would print {groups:,} empty groups")
    if not abbreviate or groups <= options["threshold"]:
        return [[range(size)] for size in dimensions]
    edge, shown, total = max(options["edgeitems"], 1), [], 1
    for size in reversed(dimensions):
        runs = [range(edge), range(size - edge, size)] if size > 2 * edge else [range(size)]
        if total * sum(map(len, runs)) > max(_MOST_SHOWN, 2 * edge):
            runs = [range(1)]
        total *= max(sum(map(len, runs)), 1)
        shown.append(runs)
    return shown[::-1]


def _values(stored: Stored, view: View, abbreviate: bool) -> str:
    shown = _shown_indices(view.dimensions, abbreviate)
    sizes, strides = [], []
    for runs, stride in zip(shown, view.strides, strict=True):
        sizes += [len(runs), len(runs[0])]
        strides += [runs[-1].start * stride, stride]
    visible = view._replace(dimensions=tuple(sizes), strides=tuple(strides))
    items = write_elements(read_bits(visible, stored.buffer), view.format)
    if not shown and view.format.kind is Kind.BOOLEAN:
        return "true" if items == ["1"] else "false"

    # Groups are built from the rows outwards. `items` holds those of one level, in order.
    rank, counts = len(shown), [sum(map(len, runs)) for runs in shown]
    for axis in reversed(range(rank)):
        count, groups = counts[axis], []
        total = math.prod(counts[:axis])
        labels = [index for run in shown[axis - 1] for index in run] if total and axis else []
        for group in range(total):
            members = items[group * count : (group + 1) * count]
            if count < view.dimensions[axis]:
                members.insert(len(shown[axis][0]), "..." if axis == rank - 1 else "  ...")
            if rank == 1:
                groups.append(f"{{{', '.join(members)}}}")
            elif axis == rank - 1:
                space = " " if len(members) > 1 else ""
                groups.append(f"  {{{space}{', '.join(members)}{space}}}")
            else:
                opening = "{\n"
                if rank > 3 and axis:
                    label = f"/*i{axis - 1}={labels[group % len(labels)]}*/"
                    opening = "{ " + label + ("\n" if members else "")
                groups.append(opening + ",\n".join(members) + "\n}")
        items = groups
    return items[0]
