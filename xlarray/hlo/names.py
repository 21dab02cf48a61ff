"""Make unique names for new instructions and computations."""

import re
from collections import Counter
from collections.abc import Iterable

_SUFFIX = re.compile(r"\.[0-9]+$")


class Names:
    """This source gives names such as `copy.1` and `copy.2`, and skips those that are taken."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: Counter[str] = Counter()

    def unused(self, name: str) -> str:
        """Claim `name` if it is free, or else a numbered variant of it."""
        if name in self._taken:
            return self.fresh(name)
        self._taken.add(name)
        return name

    def fresh(self, like: str) -> str:
        stem = _SUFFIX.sub("", like)
        while True:
            self._counts[stem] += 1
            name = f"{stem}.{self._counts[stem]}"
            if name not in self._taken:
                self._taken.add(name)
                return name
