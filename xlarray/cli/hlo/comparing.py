"""`xlarray hlo diff` compares two modules or two dumps."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from xlarray.cli.hlo import sources
from xlarray.cli.messages import tell
from xlarray.errors import InvalidValueError
from xlarray.hlo.formats.dumps import Dump
from xlarray.hlo.formats.loading import holds_modules
from xlarray.hlo.report.comparison import ProfileComparison
from xlarray.hlo.report.pairing import counterpart, pair_dumps, profile_of
from xlarray.hlo.report.profile import Profile
from xlarray.naming import naming
from xlarray.shape.arguments import printable


@click.command(epilog=sources.KINDS)
@click.argument("a")
@click.argument("b")
@sources.module_option
@click.option(
    "--max-growth",
    type=float,
    metavar="PERCENT",
    callback=sources.not_negative,
    help="Exit with 1 only if a figure of B is higher than A's by more than this.",
)
@sources.top_option
@sources.json_option
def diff(
    a: str, b: str, glob: str | None, max_growth: float | None, top: int, as_json: bool
) -> None:
    """Compare two modules' peak memory, constants, copies, collectives and flops.

    XLA's own totals of memory are compared too, if both sides have them.

    Of two folders, the programs of the same name are compared, but for small helpers.

    Exits with 0 if the figures are the same, 1 if not, and 2 on an error or if it cannot tell.
    """
    has_folder = holds_modules(Path(a)) or holds_modules(Path(b))
    before, after = (
        sources.find(file, None if has_folder and not holds_modules(Path(file)) else glob)
        for file in (a, b)
    )
    doubts: list[str] = []
    shown: list[ProfileComparison] = []
    for comparison in _comparisons(before, after, doubts):
        if not shown or comparison.fails(max_growth):
            shown.append(comparison)
        if max_growth is not None and comparison.doubt:
            doubts.append(comparison.doubt)
    fails = any(comparison.fails(max_growth) for comparison in shown)
    if doubts and not fails:
        raise InvalidValueError(printable(doubts[0]))
    for doubt in doubts:
        tell(printable(doubt))
    _print(shown, top, as_json)
    sys.exit(1 if fails else 0)


def _comparisons(
    before: sources.Place, after: sources.Place, doubts: list[str]
) -> Iterator[ProfileComparison]:
    """Compare the main program and then any others, and add to the doubts about their pairing."""
    if isinstance(before, Dump) and isinstance(after, Dump):
        _check_apart(before.folder, after.folder)
        pairing = pair_dumps(before, after)
        doubts += pairing.doubts
        for dump, chosen in zip((before, after), pairing.pairs[0], strict=True):
            sources.announce(dump, chosen)
        for old, new in pairing.pairs:
            yield ProfileComparison(_measured(profile_of(old)), _measured(profile_of(new)))
        return

    def chosen_of(dump: Dump, other: Profile) -> Profile:
        chosen, found = counterpart(dump, other, is_before=dump is before)
        doubts.extend(found)
        sources.announce(dump, chosen)
        return _measured(profile_of(chosen))

    if isinstance(before, Dump):
        lone = _lone(after)
        yield ProfileComparison(chosen_of(before, lone), lone)
    else:
        lone = _lone(before)
        other = chosen_of(after, lone) if isinstance(after, Dump) else _lone(after)
        yield ProfileComparison(lone, other)


def _check_apart(one: Path, other: Path) -> None:
    for outer, inner in (one, other), (other, one):
        if outer.resolve() in inner.resolve().parents:
            raise InvalidValueError(
                f"{inner} lies inside {outer}, so its modules would be compared with themselves; "
                f"dump each run into a folder of its own"
            )


def _lone(place: sources.Place) -> Profile:
    with sources.analysing(place) as profile:
        profile.totals  # noqa: B018  (An error here names the file.)
    return profile


def _measured(profile: Profile) -> Profile:
    """Compute the figures here, where an error can name the file."""
    with naming(profile.path or "standard input"):
        profile.totals  # noqa: B018
    return profile


def _print(comparisons: list[ProfileComparison], top: int, as_json: bool) -> None:
    main, *others = comparisons
    if as_json:
        fields = main.to_dict() | {"other_modules": [each.to_dict() for each in others]}
        click.echo(json.dumps(fields, indent=2))
        return
    click.echo(main.to_string(top))
    for other in others:
        heading = printable(f"{other.profiles[1].module.name} has changed:")
        click.echo(f"\n{heading}\n\n{other.to_string(top)}")
