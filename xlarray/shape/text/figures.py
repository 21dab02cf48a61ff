"""Sizes and tables as text, for every report."""

from collections.abc import Container, Iterable, Sequence
from typing import Literal

from xlarray.shape.arguments import counted, printable

_UNITS = {
    1000: ("B", "kB", "MB", "GB", "TB", "PB", "EB"),
    1024: ("B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"),
}


def size_text(count: int, base: Literal[1000, 1024] = 1024) -> str:
    """Write a size as in `1.50 MiB`. Memory is counted in powers of 1024, and files of 1000."""
    power = sum(abs(count) >= base**exponent for exponent in range(1, len(_UNITS[base])))
    return f"{count / base**power:,.2f} {_UNITS[base][power]}" if power else f"{count} B"


def byte_text(count: int, base: Literal[1000, 1024] = 1024) -> str:
    """Write a size with its exact count, as in `1.50 KiB (1,536 bytes)`."""
    exact = counted(count, "byte")
    return f"{size_text(count, base)} ({exact})" if count >= base else exact


def table_lines(rows: Iterable[Sequence[object]], right: Container[int] = ()) -> list[str]:
    """Align the columns of some rows. Those at the positions in `right` are figures."""
    from tabulate import tabulate  # it is slow to import, and JSON output does not need it

    if not (cells := [[printable(str(cell)) for cell in row] for row in rows]):
        return []
    sides = ["right" if column in right else "left" for column in range(len(cells[0]))]
    return tabulate(cells, tablefmt="plain", colalign=sides, disable_numparse=True).split("\n")
