"""Write tables and sizes as text, and records as plain data."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

from xlarray.hlo.ir import Computation, Instruction
from xlarray.shape.layout import Layout
from xlarray.shape.shape import Shape
from xlarray.shape.text.figures import size_text, table_lines

Item = TypeVar("Item")

UNKNOWN = "(unknown)"
"""The source of an instruction that has no metadata."""


class Figure(NamedTuple):
    """A figure is a cell that is sorted by a number."""

    value: float
    text: str


Cell: TypeAlias = str | Figure | None


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: Sequence[tuple[Cell, ...]]

    def filled(self) -> "Table":
        """Return the table without its empty columns."""
        kept = [at for at in range(len(self.columns)) if any(row[at] for row in self.rows)]
        rows = [tuple(row[at] for at in kept) for row in self.rows]
        return Table(self.title, tuple(self.columns[at] for at in kept), rows)

    def is_numeric(self, column: int) -> bool:
        return any(isinstance(row[column], Figure) for row in self.rows)

    def to_string(self, limit: int | None) -> str:
        shown = self._replace(rows=self.rows[:limit]).filled()
        rows = [shown.columns, *(list(map(cell_text, row)) for row in shown.rows)]
        figures = set(filter(shown.is_numeric, range(len(shown.columns))))
        lines = [f"{self.title}:"]
        if shown.rows:
            lines += [f"  {line}" for line in table_lines(rows, figures)]
        if others := len(self.rows) - len(shown.rows):
            lines.append(f"  and {others:,} more")
        return "\n".join(lines)


def cell_text(cell: Cell) -> str:
    return cell.text if isinstance(cell, Figure) else cell or ""


def size(count: int) -> Figure:
    return Figure(count, size_text(count))


def number(count: int) -> Figure:
    return Figure(count, f"{count:,}")


def share(part: int, whole: int) -> Figure | None:
    if not part:
        return None
    return Figure(part / whole, f"{part / whole:.0%}" if 200 * part > whole else "<1%")


def grouped(items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


class Repeated(Protocol):
    """Copies and collectives both have this interface."""

    @property
    def byte_size(self) -> int: ...
    @property
    def runs(self) -> int: ...
    @property
    def in_branch(self) -> bool: ...
    @property
    def in_open_loop(self) -> bool: ...


def total_bytes(items: Iterable[Repeated]) -> int:
    return sum(item.byte_size * item.runs for item in items)


def runs_cell(item: Repeated) -> Figure:
    """Write a count of runs as `12`, `at most 12` or `12 a trip`."""
    text = f"at most {item.runs:,}" if item.in_branch else f"{item.runs:,}"
    return Figure(item.runs, f"{text} a trip" if item.in_open_loop else text)


def total_text(items: Sequence[Repeated], write: Callable[[int], str] = size_text) -> str:
    """Give their bytes over all runs, and say how far to trust that."""
    return hedged(write(total_bytes(items)), items)


def hedged(text: str, items: Sequence[Repeated]) -> str:
    """Add to a total what it assumes about the loops and branches around these instructions."""
    if any(item.in_branch for item in items):
        text = f"at most {text}"
    if any(item.runs != 1 for item in items):
        text += " over all runs"
    if any(item.in_open_loop for item in items):
        text += ", counting one trip of each loop of unknown length"
    return text


def plain(value: Any) -> Any:
    """Convert a value for JSON. Instructions and computations become names, and shapes text."""
    if isinstance(value, Instruction | Computation):
        return value.name
    if isinstance(value, Shape | Layout):
        return str(value)
    if hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, dict):
        return {key: plain(field) for key, field in value.items()}
    return list(map(plain, value)) if isinstance(value, tuple | list) else value
