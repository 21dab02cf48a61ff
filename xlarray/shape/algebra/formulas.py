"""Arithmetic on an unknown position n, so that one calculation covers every element of an array.

A formula is a sum of terms with integer coefficients. A term is `n // d`, or `formula // d` where
that does not simplify. There are no remainders: `x % d` is `x - d * (x // d)`, so an axis that is
split and joined again cancels out by itself. Division uses three identities:

    (d * x + y) // d  ==  x + y // d
    x // (d * e)      ==  x // d // e
    x // d            ==  0,  if 0 <= x < d

Equal formulas are therefore equal functions. The converse holds while every term is an `n // d`,
because each of those first becomes non-zero at a different n.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

# A positive key d is `n // d`. A negative one is the number of a quotient that did not simplify.
Terms = dict[int, int]


@dataclass(slots=True)
class _Unknown:
    """Formulas in one n share this state. Numbering the quotients keeps nested ones small."""

    count: int
    quotients: dict[tuple[frozenset[tuple[int, int]], int], int] = field(default_factory=dict)

    def divide(self, terms: Terms, divisor: int) -> Terms:
        whole = {term: factor // divisor for term, factor in terms.items()}
        rest = {term: factor % divisor for term, factor in terms.items() if factor % divisor}
        return _sum(whole, self._divide_rest(rest, divisor))

    def _divide_rest(self, terms: Terms, divisor: int) -> Terms:
        if not terms:
            return {}
        if list(terms.values()) == [1] and (inner := min(terms)) > 0:
            return {inner * divisor: 1} if inner * divisor < self.count else {}
        shared = {math.gcd(factor, divisor) for factor in terms.values()} - {1}
        if shared:
            return self.divide(self.divide(terms, min(shared)), divisor // min(shared))
        key = frozenset(terms.items()), divisor
        number = self.quotients.setdefault(key, -1 - len(self.quotients))
        return {number: 1}


@dataclass(frozen=True, slots=True)
class Formula:
    """A formula is a function of n whose values lie from 0 to `largest`. Of constants, only 0 can
    be added.
    """

    terms: Terms
    largest: int = field(compare=False)
    unknown: _Unknown = field(compare=False)

    @classmethod
    def position(cls, count: int) -> Formula:
        """Return the formula for n itself, which runs from 0 to `count - 1`."""
        return cls({1: 1} if count > 1 else {}, count - 1, _Unknown(count))

    def __add__(self, other: Formula | int) -> Formula:
        if isinstance(other, int):
            assert other == 0
            return self
        return Formula(_sum(self.terms, other.terms), self.largest + other.largest, self.unknown)

    __radd__ = __add__

    def __mul__(self, scale: int) -> Formula:
        return Formula(_sum({}, self.terms, scale), self.largest * scale, self.unknown)

    def __divmod__(self, divisor: int) -> tuple[Formula, Formula]:
        quotient = self.unknown.divide(self.terms, divisor) if self.largest >= divisor else {}
        remainder = _sum(self.terms, quotient, -divisor)
        return (
            Formula(quotient, self.largest // divisor, self.unknown),
            Formula(remainder, min(self.largest, divisor - 1), self.unknown),
        )


def _sum(first: Terms, second: Terms, scale: int = 1) -> Terms:
    total = first | {term: first.get(term, 0) + scale * factor for term, factor in second.items()}
    return {term: factor for term, factor in total.items() if factor}
