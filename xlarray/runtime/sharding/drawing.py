"""A sharding as a grid: the array is cut wherever a box ends, and each cell lists its devices."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise, product
from typing import SupportsIndex

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief, from_start, integers, numbers
from xlarray.shape.boxes import Box

_MOST_CELLS = 16  # along one axis
_GOLDEN_ANGLE = 137.5  # keeps neighbouring hues apart


@dataclass(frozen=True, repr=False)
class Drawing:
    """A drawing is a grid that prints as text, and shows as a coloured table in a notebook."""

    _title: str
    _columns: list[str]
    _rows: list[tuple[str, list[list[int]]]]

    def __repr__(self) -> str:
        from tabulate import tabulate

        rows = [[label, *(numbers(cell) or "-" for cell in cells)] for label, cells in self._rows]
        headings = [self._title, *self._columns]
        return tabulate(rows, headings, "simple_grid", stralign="center", disable_numparse=True)

    def _repr_html_(self) -> str:
        def cell(devices: list[int]) -> str:
            colour = f"hsl({devices[0] * _GOLDEN_ANGLE % 360}, 60%, 85%)" if devices else "white"
            style = f"background:{colour};color:black;text-align:center;padding:1em"
            return f'<td style="{style}">{numbers(devices) or "-"}</td>'

        lines = ["".join(f"<th>{label}</th>" for label in [self._title, *self._columns])]
        lines += [f"<th>{label}</th>{''.join(map(cell, cells))}" for label, cells in self._rows]
        return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def draw(
    held: Mapping[int, Box], dimensions: tuple[int, ...], axes: Iterable[SupportsIndex] | None
) -> Drawing:
    """Draw the boxes in `held`, whose keys are device ids."""
    boxes = held.values()
    edges = [
        sorted({0, size, *(end for box in boxes for end in (box.start[axis], box.limit[axis]))})
        for axis, size in enumerate(dimensions)
    ]
    if axes is None:
        cut_axes_first = sorted(range(len(edges)), key=lambda axis: len(edges[axis]) <= 2)
        shown = sorted(cut_axes_first[:2])
    else:
        shown = list(from_start(integers(axes, "axes"), len(dimensions)))
        if len(shown) > 2 or len(set(shown) & set(range(len(edges)))) < len(shown):
            raise InvalidValueError(
                f"a drawing shows up to two distinct axes of {list(dimensions)}; got {brief(shown)}"
            )
    labels = [[f"{a}:{b}" for a, b in pairwise(edges[axis])] for axis in shown]
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, box in held.items():
        if not box.size:
            continue
        spans = []
        for axis in shown:
            first = bisect_left(edges[axis], box.start[axis])
            end = bisect_left(edges[axis], box.limit[axis])
            spans.append(range(first, min(end, _MOST_CELLS)))
        for cell in product(*spans):
            holders.setdefault((0,) * (2 - len(cell)) + cell, []).append(device)

    rows = labels[0] if len(labels) == 2 else [""]
    columns = labels[-1] if labels else [""]
    title = " x ".join(f"axis {axis}" for axis in shown)
    if max(len(rows), len(columns)) > _MOST_CELLS:
        title += f"\n(part of {len(rows)} x {len(columns)})"
    rows, columns = rows[:_MOST_CELLS], columns[:_MOST_CELLS]
    body = [
        (label, [sorted(holders.get((row, column), [])) for column in range(len(columns))])
        for row, label in enumerate(rows)
    ]
    return Drawing(title, columns, body)
