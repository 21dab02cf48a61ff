"""Defines the rules of tensor parallelism, which say what indices of an axis each rank holds."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError, RemediableError
from xlarray.shape.arguments import MAX_RANK, brief, integer, integers

Ranges: TypeAlias = list[list[range]]  # for each rank, in the order in which it holds them

_NUMBERS = r"\d{1,19}(?:\+\d{1,19})*"
_TEXT = re.compile(
    rf"(.*?)=(-?\d{{1,19}})((?:,(?:(?:segments|granule|replicate)={_NUMBERS}|replicate))*)",
    re.ASCII | re.DOTALL,
)


@dataclass(frozen=True, init=False)
class Rule:
    """Cut the tensors that match a glob along an axis.

    Args:
        glob: matches whole names of tensors.
        axis: the one to cut.
        segments: the sizes of the axis's fused parts, such as Q, K and V. Each is cut on its own,
            and a rank holds its share of each in turn.
        granule: shares are multiples of this. It is one number, or one for each segment.
        replicate: the positions of segments that ranks may share.

    If such a segment has fewer granules than there are ranks, each granule goes to several
    neighbouring ranks; without a granule, every rank gets all of it.

    >>> print(xl.checkpoint.Rule("*.qkv", 0, segments=(8, 2, 2)))
    *.qkv=0,segments=8+2+2
    """

    glob: str
    """The pattern of the tensors' names."""
    axis: int
    """The axis that is cut."""
    segments: tuple[int, ...]
    """The sizes of the axis's fused parts; empty if it is one part."""
    granule: tuple[int, ...]
    """What shares are multiples of: no number, one, or one for each segment."""
    replicate: tuple[int, ...]
    """The positions of the segments that ranks may share."""

    def __init__(
        self,
        glob: str,
        axis: int,
        *,
        segments: Iterable[int] = (),
        granule: int | Iterable[int] = (),
        replicate: Iterable[int] = (),
    ) -> None:
        if not isinstance(glob, str):
            raise InvalidTypeError(f"a glob must be text; got {brief(glob)}")
        granules = granule if isinstance(granule, Iterable) else [granule]
        vars(self).update(
            glob=glob,
            axis=integer(axis, "an axis", -MAX_RANK),
            segments=tuple(integer(n, "a segment", 1) for n in integers(segments, "segments")),
            granule=tuple(integer(n, "a granule", 1) for n in integers(granules, "a granule")),
            replicate=tuple(sorted(set(integers(replicate, "replicate")))),
        )
        count = len(self.segments) or 1
        if len(self.granule) not in (0, 1, count):
            raise InvalidValueError(
                f"give one granule, or one for each segment; got {brief(str(self))}"
            )
        if not all(0 <= position < count for position in self.replicate):
            raise InvalidValueError(
                f"replicate lists positions of segments, from 0 to {count - 1}; "
                f"got {brief(str(self))}"
            )

    @classmethod
    def parse(cls, text: str) -> Rule:
        """Read `GLOB=AXIS`, with options as in `*.qkv=0,segments=8+2+2,granule=2,replicate=1+2`.

        >>> xl.checkpoint.Rule.parse("*.qkv=0,segments=8+2+2").segments
        (8, 2, 2)
        """
        if not isinstance(text, str):
            raise InvalidTypeError(f"expected a rule or its text; got {brief(text)}")
        match = _TEXT.fullmatch(re.sub(r", +(?=[a-z]+(=[0-9+]+)?(,|$))", ",", text))
        if not match or re.search(r"=-?\d+,", match[1]):
            raise InvalidValueError(
                f"a rule is GLOB=AXIS, with options as in "
                f"'*.qkv=0,segments=8+2+2,granule=2,replicate=1+2'; got {brief(text)}"
            )
        options: dict[str, list[int]] = {}
        for name, _, numbers in (option.partition("=") for option in match[3].split(",")[1:]):
            if name in options:
                raise InvalidValueError(f"{brief(text)} gives {name} twice")
            options[name] = [int(number) for number in numbers.split("+") if number]
        if options.get("replicate") == []:
            options["replicate"] = list(range(len(options.get("segments", [0]))))
        return cls(match[1], int(match[2]), **options)

    def __str__(self) -> str:
        options = {"segments": self.segments, "granule": self.granule, "replicate": self.replicate}
        words = [f"{name}={'+'.join(map(str, given))}" for name, given in options.items() if given]
        return ",".join([f"{self.glob}={self.axis}", *words])


Rules: TypeAlias = Rule | str | Iterable[Rule | str] | Mapping[str, int]


def as_rules(rules: Any) -> list[Rule]:
    if isinstance(rules, Mapping):
        return [Rule(glob, axis) for glob, axis in rules.items()]
    given = rules if isinstance(rules, Iterable) and not isinstance(rules, str) else [rules]
    return [rule if isinstance(rule, Rule) else Rule.parse(rule) for rule in given]


def axis_of(rule: Rule, dimensions: tuple[int, ...]) -> int:
    if not -len(dimensions) <= rule.axis < len(dimensions):
        raise InvalidValueError(
            f"its dimensions are {list(dimensions)}, so it has no axis {rule.axis}"
        )
    return rule.axis % len(dimensions)


def ranges_of(rule: Rule, size: int, ways: int, granules: Sequence[int | None]) -> Ranges:
    """Return the ranges that each rank holds.

    `granules` has each segment's default, for a rule that gives none.
    """
    segments = rule.segments or (size,)
    if sum(segments) != size:
        raise RemediableError(
            f"the segments add up to {sum(segments)}, but axis {rule.axis} has size {size}"
        )
    ranks: Ranges = [[] for _ in range(ways)]
    for position, end in enumerate(itertools.accumulate(segments)):
        length, replicates = segments[position], position in rule.replicate
        granule = granules[position] or (max(length, 1) if replicates else 1)
        if rule.granule:
            granule = rule.granule[position % len(rule.granule)]
        count = -(-length // granule)
        share, copies = -(-count // ways) * granule, 1
        if replicates and 0 < count < ways and ways % count == 0:
            copies = ways // count
        for rank, held in enumerate(ranks):
            start = end - length + rank // copies * share
            held.append(range(start, min(start + share, end)))
            if not held[-1]:
                raise _empty_rank(rule, position, length, granule, rank, ways)
    return ranks


def _empty_rank(
    rule: Rule, position: int, length: int, granule: int, rank: int, ways: int
) -> InvalidValueError:
    subject = f"segment {position}" if rule.segments else f"axis {rule.axis}"
    option = f"replicate={position}" if rule.segments else "replicate"
    remedy = f"add {option} to the rule"
    if (
        position in rule.replicate
        or length > granule * ways
        or ways % max(-(-length // granule), 1)
    ):
        remedy = f"replicate it whole, with a granule of {length}"
    granules = f" in granules of {granule}" if granule > 1 else ""
    return RemediableError(
        f"{subject} has size {length}{granules}, so {ways} ways would leave rank {rank} empty",
        f"use fewer ways, or {remedy}",
    )
