"""Caches of values whose size grows with the job, such as the plans for many devices."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Generic, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")

_MOST_ENTRIES = 128


class SizedCache(Generic[Arguments, Value]):
    """Cache a function's newest results, up to a limit in bytes. Arguments must be positional.

    It keeps no running total and takes no lock, so that no interrupt or fork can leave it wrong.
    """

    def __init__(
        self, function: Callable[Arguments, Value], weigh: Callable[..., int], limit: int
    ) -> None:
        self._function, self._weigh, self._limit = function, weigh, limit
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self.cache_clear = self._entries.clear

    def __call__(self, *key: Arguments.args, **options: Arguments.kwargs) -> Value:
        assert not options, "they would not be part of the key"
        if entry := self._entries.get(key):
            return entry[0]
        value = self._function(*key, **options)
        if (size := self._weigh(value, *key)) <= self._limit:
            kept = list(self._entries.copy().items())
            total = size + sum(weight for _, (_, weight) in kept)
            while total > self._limit or len(kept) >= _MOST_ENTRIES:
                oldest, (_, weight) = kept.pop(0)
                self._entries.pop(oldest, None)
                total -= weight
            self._entries[key] = value, size
        return value


def sized_cache(
    weigh: Callable[..., int], limit: int
) -> Callable[[Callable[Arguments, Value]], SizedCache[Arguments, Value]]:
    """Decorate with a `SizedCache`. `weigh(result, *arguments)` estimates an entry's bytes."""
    return lambda function: SizedCache(function, weigh, limit)
