"""Matching names against globs, without trying every glob on every name."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from glob import escape
from typing import TypeAlias

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.shape.arguments import brief

Globs: TypeAlias = str | Iterable[str]

_STARS = re.compile(r"\[!?+\]?+[^\]]*\]|(\*)")  # a star in brackets is only a character
_WILDCARDS = re.compile(r"[*?[]")
_FEW_GLOBS = 8  # for so many, trying every name is quicker than indexing them


def listed(globs: Globs) -> list[str]:
    given = list(globs) if isinstance(globs, Iterable) and not isinstance(globs, str) else [globs]
    for glob in given:
        if not isinstance(glob, str):
            raise InvalidTypeError(f"a glob must be text; got {brief(glob)}")
    return given


def matching(names: Collection[str], globs: Globs) -> dict[str, str]:
    """Return the first glob that each name matches, and refuse a glob that matches nothing."""
    globs, found = listed(globs), dict[str, str]()
    index = _WordIndex(names)
    for glob in dict.fromkeys(globs):
        if not _WILDCARDS.search(glob):
            matches = [glob] if glob in index.names else []
        else:
            candidates = index.candidates(glob) if len(globs) > _FEW_GLOBS else names
            matches = list(filter(re.compile(fnmatch.translate(glob)).match, candidates))
        if not matches:
            example = f", such as {brief(next(iter(names)))}" if names else ""
            raise InvalidValueError(
                f"no tensor matches {brief(glob)}; a glob must match a whole name{example}"
            )
        for name in matches:
            found.setdefault(name, glob)
    return found


def matches_any(names: Collection[str], glob: str) -> bool:
    if not _WILDCARDS.search(glob):
        return glob in names
    return any(map(re.compile(fnmatch.translate(glob)).match, names))


def on_either_side(
    globs: Globs, names: Collection[str], others: Mapping[str, Sequence[str]]
) -> list[str]:
    """Replace a glob that matches only `others` by the names for which those stand."""
    found = []
    for one in listed(globs):
        if others and not matches_any(names, one) and matches_any(others, one):
            found += [escape(name) for other in matching(others, one) for name in others[other]]
        else:
            found.append(one)
    return found


class _WordIndex:
    """The index finds names by their words, which are the parts between dots."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names

    @functools.cached_property
    def names(self) -> set[str]:
        return set(self._names)

    @functools.cached_property
    def _by_word(self) -> dict[str, list[str]]:
        by_word = defaultdict(list)
        for name in self._names:
            for word in set(name.split(".")):
                by_word[word].append(name)
        return by_word

    def candidates(self, glob: str) -> Collection[str]:
        """Return the names that have the rarest of the glob's literal words."""
        words = re.sub(r"\[.*\]", "*", glob, flags=re.DOTALL).split(".")
        lists = (self._by_word.get(word, []) for word in words if not _WILDCARDS.search(word))
        return min(lists, key=len, default=self._names)


def renamed(names: Collection[str], rename: Mapping[str, str] | None) -> dict[str, str]:
    """Return the new names. Each star in one stands for what the same star of its glob matched."""
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(isinstance(new, str) for new in rename.values()):
        raise InvalidTypeError(f"rename must map globs to new names; got {brief(rename)}")
    matches = matching(names, rename)
    patterns = {glob: _capturing(glob) for glob, new in rename.items() if "*" in new}
    for glob, pattern in patterns.items():
        if rename[glob].count("*") > pattern.groups:
            raise InvalidValueError(
                f"{brief(rename[glob])} has more stars than {brief(glob)} can fill"
            )
    result = {}
    for name, glob in matches.items():
        first, *rest = rename[glob].split("*")
        match = patterns[glob].fullmatch(name) if rest else None
        pairs = zip(match.groups() if match else (), rest, strict=False)
        result[name] = first + "".join(matched + fixed for matched, fixed in pairs)
    return result


def _capturing(glob: str) -> re.Pattern[str]:
    stars = [match.start() for match in _STARS.finditer(glob) if match[1]]
    bounds = zip([-1, *stars], [*stars, len(glob)], strict=True)
    # What `translate` returns ends in an anchor of two characters.
    first, *rest = (fnmatch.translate(glob[start + 1 : end])[:-2] for start, end in bounds)
    # Stars take as little as they can, so that all but the last need never give anything back.
    middle = "".join(f"(?>(.*?){fixed})" for fixed in rest[:-1])
    return re.compile(first + middle + "".join(f"(.*){fixed}" for fixed in rest[-1:]), re.DOTALL)
