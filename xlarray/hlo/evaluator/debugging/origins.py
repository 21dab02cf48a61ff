"""Track where each NaN or infinity in a running program comes from.

An array that holds some has a *shadow*: for each element, a key for the element at which it was
first made, or `CLEAN`. Keys grow with time, so the least is the earliest. The shadow of a result
follows from those of its operands in one of three ways:

- an instruction that only moves elements, or selects them, is run on the shadows;
- an elementwise one gives each bad element the least key among its operands there;
- any other is run again for each origin in turn, with the bad elements of all others made harmless.

Programs hold infinities on purpose, as masks and as the initial value of a maximum. So an infinity
has an origin only where it is made from finite operands, and a constant only as a last resort.
"""

import functools
import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, converted, other_axes, type_of, widened
from xlarray.hlo.ir import Instruction

CLEAN = np.iinfo(np.int64).max
Rerun: TypeAlias = Callable[[list[Array]], list[Array]]
Feeding: TypeAlias = Callable[[list[Array]], Any]
"""A feeding maps the inputs' keys to the least key that goes into each element of an output."""


class NonFiniteOrigin(NamedTuple):
    """An origin describes the bad elements that one run of an instruction has made in one array."""

    first_key: int
    """The key of the array's first element. The others follow in row-major order."""
    details: Any


class Shadow(NamedTuple):
    keys: Array
    origins: list[NonFiniteOrigin]
    """The origins of its keys, in order. Each is forgotten with the last shadow that has it."""

    def origin_of(self, key: int) -> NonFiniteOrigin:
        return self.origins[bisect_right(self.origins, key, key=lambda o: o.first_key) - 1]


class Shadows:
    def __init__(self, infinities: bool) -> None:
        self._infinities = infinities
        self._of: dict[int, tuple[weakref.ref[Array], Shadow]] = {}
        self._next_key = 0

    def of(self, x: Array) -> Shadow | None:
        found = self._of.get(id(x))
        return found[1] if found and found[0]() is x else None

    def keys(self, x: Array) -> Array:
        shadow = self.of(x)
        return shadow.keys if shadow else np.broadcast_to(np.int64(CLEAN), x.shape)

    def is_bad(self, x: Array) -> Any:
        if not _is_inexact(x):
            return np.False_
        return ~np.isfinite(widened(x)) if self._infinities else np.isnan(widened(x))

    def made(self, x: Array, inputs: Sequence[Array], is_elementwise: bool) -> Any:
        """Mask where a result is bad, except for infinities that may have come from its inputs."""
        if not (is_bad := self.is_bad(x)).any():
            return np.False_
        is_nan = np.isnan(widened(x))
        may_be_new: Any = np.True_
        for is_finite in (np.isfinite(widened(each)) for each in inputs if _is_inexact(each)):
            may_be_new = may_be_new & (is_finite if is_elementwise else is_finite.all())
        return is_nan | (is_bad & may_be_new)

    def cast(self, x: Array, keys: Any, inputs: Sequence[Array], is_new: Any, details: Any) -> None:
        """Give a result these keys of its inputs, and new ones where it has none and `is_new`."""
        found = (shadow.origins for shadow in map(self.of, inputs) if shadow)
        origins = sorted({o.first_key: o for each in found for o in each}.values(), key=_first_key)
        keys = np.broadcast_to(keys, x.shape)
        if (is_new := is_new & (keys == CLEAN)).any():
            origins.append(NonFiniteOrigin(self._next_key, details))
            keys = np.where(is_new, self._next_key + np.arange(x.size).reshape(x.shape), keys)
            self._next_key += x.size
        if not (present := keys[keys != CLEAN]).size:
            return
        if len(origins) > 1:
            places = np.searchsorted([*map(_first_key, origins)], present, side="right") - 1
            origins = [origins[at] for at in np.flatnonzero(np.bincount(places))]
        self._of = {key: entry for key, entry in self._of.items() if entry[0]() is not None}
        self._of[id(x)] = weakref.ref(x), Shadow(keys, origins)

    def harmless(self, inputs: Sequence[Array], kept: range = range(0)) -> list[Array]:
        """Return the inputs with 1 in place of each element whose key is not among `kept`."""
        found = []
        for x in inputs:
            if (shadow := self.of(x)) and _is_inexact(x):
                stays = (shadow.keys == CLEAN) | (
                    (shadow.keys >= kept.start) & (shadow.keys < kept.stop)
                )
                x = np.where(stays, x, converted(np.array(True), type_of(x)))
            found.append(x)
        return found

    def by_rerunning(
        self,
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        rerun: Rerun,
        feeding: Feeding,
    ) -> list[Array]:
        """Key each bad output element with the earliest origin that alone would make it bad."""
        shadows = [shadow for shadow in map(self.of, inputs) if shadow]
        starts = sorted({origin.first_key for shadow in shadows for origin in shadow.origins})
        unexplained = [np.broadcast_to(self.is_bad(x), x.shape) for x in outputs]
        keys = [np.full(x.shape, CLEAN) for x in outputs]
        # What is bad without any of them is the instruction's own doing.
        trials = [range(0), *map(range, starts, [*starts[1:], CLEAN])]
        for kept in trials:
            if not any(each.any() for each in unexplained):
                break
            key = self._least_from(kept.start, inputs, feeding) if kept else CLEAN
            is_last = kept is trials[-1]
            again = outputs if is_last else rerun(self.harmless(inputs, kept))
            for at, x in enumerate(again):
                is_explained = unexplained[at] & self.is_bad(x)
                if kept:
                    keys[at] = np.where(is_explained, key, keys[at])
                    unexplained[at] = unexplained[at] & ~is_explained
                else:  # an infinity that was there on purpose may have become a NaN since
                    unexplained[at] = unexplained[at] & ~(is_explained & _agree(x, outputs[at]))
        return keys

    def _least_from(self, start: int, inputs: Sequence[Array], feeding: Feeding) -> Any:
        return feeding([np.where(keys >= start, keys, CLEAN) for keys in map(self.keys, inputs)])


def least_of_all(keys: list[Array]) -> Any:
    return min(each.min(initial=CLEAN) for each in keys)


def feeding_of(op: Instruction) -> Feeding:
    """Say which inputs feed each output element: exactly for reduce and dot, and else all."""

    def reduced(keys: list[Array]) -> Any:
        axes = op.integers("dimensions")
        return functools.reduce(
            np.minimum, (each.min(axes, initial=CLEAN) if each.ndim else each for each in keys)
        )

    def contracted(keys: list[Array]) -> Any:
        sides = []
        for side, each in zip(("lhs", "rhs"), keys, strict=True):
            batch = op.integers(f"{side}_batch_dims", ())
            terms = op.integers(f"{side}_contracting_dims", ())
            free = other_axes(each.ndim, (*batch, *terms))
            least = each.min(terms, initial=CLEAN, keepdims=True).transpose(*batch, *free, *terms)
            counts = (math.prod(each.shape[axis] for axis in axes) for axes in (batch, free))
            sides.append(least.reshape(*counts))
        return np.minimum(sides[0][:, :, None], sides[1][:, None]).reshape(op.shape.dimensions)

    return {"reduce": reduced, "dot": contracted}.get(op.opcode, least_of_all)


def _first_key(origin: NonFiniteOrigin) -> int:
    return origin.first_key


def _agree(one: Array, other: Array) -> Any:
    return np.isnan(widened(one)) == np.isnan(widened(other)) if _is_inexact(one) else np.True_


def _is_inexact(x: Array) -> bool:
    return type_of(x).is_floating or type_of(x).is_complex
