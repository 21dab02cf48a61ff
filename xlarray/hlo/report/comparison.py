"""Compare the figures of two modules."""

from collections import Counter, defaultdict
from pathlib import PurePath
from typing import Any, NamedTuple

from xlarray.hlo.report.memory import by_line
from xlarray.hlo.report.profile import Profile
from xlarray.hlo.report.tables import UNKNOWN, Cell, Figure, Table
from xlarray.hlo.report.traffic import traffic_charges, unpartitioned
from xlarray.shape.arguments import printable
from xlarray.shape.text.figures import size_text

TITLES = {
    "peak_bytes": "peak memory",
    "assigned_bytes": "XLA allocates",
    "copied_bytes": "copies",
    "collective_bytes": "collectives' results",
    "sent_bytes": "sent by a device",
    "flops": "flops",
}
_CONSTANTS, _ELSEWHERE, _KERNELS = "constant_bytes", "other_spaces_peak_bytes", "uncounted_calls"
_FURTHER_TITLES = {
    _CONSTANTS: "constants",
    _ELSEWHERE: "peaks of other memory spaces",
    _KERNELS: "calls of unknown flops",
}


class Change(NamedTuple):
    """A change concerns one figure, at one line of source."""

    source: str
    figure: str
    before: int
    after: int


class ProfileComparison:
    def __init__(self, before: Profile, after: Profile) -> None:
        self.profiles = before, after
        old, new = before.totals, after.totals
        self.totals = {key: (old[key], new[key]) for key in TITLES if key in old and key in new}
        self.totals[_CONSTANTS] = before.constant_bytes, after.constant_bytes
        elsewhere = [sum(use.peak_bytes for use in p.memory.other_spaces) for p in self.profiles]
        if any(elsewhere):
            self.totals[_ELSEWHERE] = elsewhere[0], elsewhere[1]
        kernels = _uncounted_calls(before), _uncounted_calls(after)
        if any(kernels):
            self.totals[_KERNELS] = kernels
        changes = _changes(_by_source(before), _by_source(after))
        self.changes = [change for change in changes if change.figure in self.totals]
        self.changes.sort(key=lambda c: -abs(c.after - c.before) / max(self.totals[c.figure]))

    def fails(self, max_growth: float | None) -> bool:
        """Tell whether a figure has grown by more than this percentage, or else changed at all."""
        if max_growth is None:
            return any(before != after for before, after in self.totals.values())
        # Constants are judged as a part of memory, or one more scalar would double them.
        peak, constants = self.totals["peak_bytes"], self.totals[_CONSTANTS]
        judged = self.totals | {_CONSTANTS: (peak[0] + constants[0], peak[1] + constants[1])}
        return any(100 * (new - old) > max_growth * old for old, new in judged.values())

    @property
    def doubt(self) -> str | None:
        """Say why the figures cannot show that nothing has grown, if they cannot."""
        before, after = self.profiles
        if before.module._is_scheduled != after.module._is_scheduled:
            return (
                f"XLA has scheduled {after.module.name} only in "
                f"{'A' if before.module._is_scheduled else 'B'}, so the figures do not compare; "
                f"give two modules from after optimizations"
            )
        for profile in self.profiles:
            if profile.collectives is None:
                return unpartitioned(profile.path)
        if _rests_on_trips(after) and not _rests_on_trips(before):
            return (
                f"only B's {after.module.name} does its work in a loop of unknown length, of "
                f"which one trip is counted; give the loop a fixed length to compare them"
            )
        return None

    def to_dict(self) -> dict[str, Any]:
        return {
            "modules": [profile.module.name for profile in self.profiles],
            **self.totals,
            "lines": [change._asdict() for change in self.changes],
            "caveats": [profile.caveats for profile in self.profiles],
        }

    def to_string(self, limit: int | None) -> str:
        titles = TITLES | _FURTHER_TITLES
        rows = [(titles[key], *_cells(key, *pair)) for key, pair in self.totals.items()]
        sections = [Table("On one device", ("", "A", "B", "change"), rows).to_string(None)]
        if self.changes:
            lines = [
                (c.source, TITLES[c.figure], *_cells(c.figure, c.before, c.after))
                for c in self.changes
            ]
            table = Table(
                "The lines that changed most", ("source", "figure", "A", "B", "change"), lines
            )
            sections.append(table.to_string(limit))
        notes = [
            f"{side}: {printable(caveat)}"
            for side, profile in zip("AB", self.profiles, strict=True)
            for caveat in profile.caveats
        ]
        return "\n\n".join([*sections, "\n".join(notes)]).rstrip()


def _uncounted_calls(profile: Profile) -> int:
    runs = profile.analysis.calls.runs
    return sum(runs[each.computation].most for each in profile.products if each.flops is None)


def _rests_on_trips(profile: Profile) -> bool:
    runs = profile.analysis.calls.runs
    return any(runs[each.computation].in_open_loop for each in profile.products) or any(
        each.in_open_loop for each in profile.collectives or ()
    )


def figure_text(key: str, value: int) -> str:
    if key == _KERNELS:
        return f"{value:,}"
    if key != "flops":
        return size_text(value)
    power = min((len(str(value)) - 1) // 3, 6)
    return f"{value / 1000**power:,.2f} {' kMGTPE'[power]}" if power else str(value)


def _cells(key: str, before: int, after: int) -> tuple[Cell, ...]:
    if before == after:
        change = "same"
    elif not before:
        change = "new"
    else:
        percent = 100 * (after - before) / before
        change = f"{percent:+,.1f}%" if abs(percent) >= 0.1 else f"{percent:+.1g}%"
    sides = (Figure(value, figure_text(key, value)) for value in (before, after))
    return *sides, Figure(after - before, change)


def _by_source(profile: Profile) -> dict[str, Counter[str]]:
    found: dict[str, Counter[str]] = defaultdict(Counter)
    for line in by_line(profile.memory):
        found[line.source]["peak_bytes"] += line.byte_size
    for movement in profile.explanation.movements:
        found[movement.source or UNKNOWN]["copied_bytes"] += movement.byte_size * movement.runs
    for charge in traffic_charges(profile.collectives or ()):
        found[charge.source or UNKNOWN]["sent_bytes"] += charge.byte_size
    for op, computation, flops in profile.products:
        source = profile.analysis.provenances.of(op, computation).source
        found[source or UNKNOWN]["flops"] += flops or 0
    return dict(found)


def _changes(before: dict[str, Counter[str]], after: dict[str, Counter[str]]) -> list[Change]:
    """List the changes by line. One that only moved, and keeps all its figures, is left out."""
    pairs = [
        (source, figures) for source, figures in before.items() if after.get(source) != figures
    ]
    unmatched = {s: figures for s, figures in after.items() if before.get(s) != figures}
    moved: dict[object, list[str]] = defaultdict(list)
    for source, figures in unmatched.items():
        moved[_likeness(source, figures)].append(source)
    old: dict[str, Counter[str]] = {}
    for source, figures in pairs:
        if twins := moved[_likeness(source, figures)]:
            del unmatched[twins.pop()]
        else:
            old[source] = figures
    changes = (
        Change(source, key, old.get(source, Counter())[key], unmatched.get(source, Counter())[key])
        for source in {**old, **unmatched}
        for key in TITLES
    )
    return [change for change in changes if change.before != change.after]


def _likeness(source: str, figures: Counter[str]) -> object:
    file = source.rpartition(":")[0] or source
    return PurePath(file).name, tuple(figures[key] for key in TITLES)
