"""Add up bytes of memory or of traffic by scope, by phase, by caller and by line."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from xlarray.hlo.analysis.op_names import unnumbered
from xlarray.hlo.report.tables import UNKNOWN, Table, grouped, number, share, size

NO_SCOPE, NO_PHASE = "(no scope)", "(in neither pass)"
NO_SOURCES = (
    "This module has no source lines, so nothing can be traced to your program. JAX writes them "
    "by default; they were turned off, or stripped from the file."
)


class Charge(NamedTuple):
    """A charge has some bytes, and the part of the program that they are charged to."""

    byte_size: int
    source: str | None
    scope: str | None
    phase: str | None
    caller: str | None


class Total(NamedTuple):
    name: str
    byte_size: int
    array_count: int


def totals(charges: Iterable[Charge], name_of: Callable[[Charge], str]) -> list[Total]:
    """Add up the charges of each name, largest first."""
    found = (
        Total(name_of(group[0]), sum(each.byte_size for each in group), len(group))
        for group in grouped(charges, name_of)
    )
    return sorted(found, key=lambda total: -total.byte_size)


def scope_names(scopes: Iterable[str | None]) -> dict[str | None, str]:
    """Name each scope. Those that differ only in a layer's number share a name, with `*`."""
    return {
        scope: (unnumbered(scope) if len(group) > 1 else scope) or NO_SCOPE
        for group in grouped(set(scopes), unnumbered)
        for scope in group
    }


def breakdowns(charges: Sequence[Charge]) -> dict[str, list[Total]]:
    """Add the charges up in each of the ways that the module has the metadata for."""
    scopes = scope_names(each.scope for each in charges)
    ways: dict[str, Callable[[Charge], str]] = {
        "scope": lambda each: scopes[each.scope],
        "phase": lambda each: each.phase or NO_PHASE,
        "source": lambda each: each.source or UNKNOWN,
        "caller": lambda each: each.caller or each.source or UNKNOWN,
    }
    return {
        way: totals(charges, name_of)
        for way, name_of in ways.items()
        if any(_is_from_metadata(getattr(each, way)) for each in charges)
    }


def _is_from_metadata(name: str | None) -> bool:
    """Tell a real name from a placeholder, such as `(arguments)`, which is in parentheses."""
    return bool(name and not name.startswith("("))


def breakdown_tables(title: str, counted: str, charges: Sequence[Charge]) -> Iterator[Table]:
    whole = sum(each.byte_size for each in charges)
    for way, found in breakdowns(charges).items():
        yield Table(
            f"{title}, by {'source line' if way == 'source' else way}",
            ("bytes", "share", counted, way),
            [
                (size(count), share(count, whole), number(arrays), name)
                for name, count, arrays in found
            ],
        )
