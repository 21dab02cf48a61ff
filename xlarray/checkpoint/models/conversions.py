"""Follows how transformers turns a file's tensors into a model's parameters.

A *conversion* replaces the first match of one of its patterns in a name. Those without operations
only rename, and all of them apply in turn. Of the others one applies at most, and it joins or
divides tensors, as when it stacks experts.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

from xlarray.checkpoint.models.architectures import Dimensions, Traits, starts_of, table

_LONGEST_NAME = 512  # the patterns take more than linear time, and no model has such a name


class Conversion(NamedTuple):
    pattern: re.Pattern[str]  # with the group `g0` for the first source, and so on
    sources: Sequence[str]
    targets: Sequence[str]
    operations: Sequence[Sequence[Any]]
    is_group: bool  # of renamings, each to its own target, that apply only if the first one does
    scopes: tuple[str, ...]  # a name must start with one of these

    def apply(self, name: str) -> tuple[str, int] | None:
        """Return the new name, and which of the sources matched."""
        scope = next((scope for scope in self.scopes if name.startswith(scope)), None)
        if scope is None or not (match := self.pattern.search(rest := name[len(scope) :])):
            return None
        group = next(group for group, text in match.groupdict().items() if text is not None)
        source = int(group[1:])
        new = self.targets[source if self.is_group else 0]
        if r"\1" in new:
            new = new.replace(r"\1", match[self.pattern.groupindex[group] + 1])
        return scope + rest.replace(match[0], new, 1), source

    @property
    def stacks(self) -> bool:
        """Tell whether each source is a numbered list of tensors, as experts are."""
        return "stack" in self.operations[0]

    def whole(self, targets: Sequence[Dimensions]) -> Dimensions:
        """Return the dimensions of its result before that is divided among its targets."""
        first = targets[0]
        for operation, *axes in self.operations:
            if operation == "divide" and (axis := axes[0]) < len(first):
                sizes = [own[axis] if len(own) == len(first) else None for own in targets]
                total = None if None in sizes else sum(filter(None, sizes))
                return *first[:axis], total, *first[axis + 1 :]
        return first

    def missing(self, sources: Sequence[Sequence[str]], count: int | None) -> list[str]:
        """Name the tensors that are absent from `sources`, if a stack should have `count`."""
        operations = {operation for operation, *_ in self.operations}
        if operations.isdisjoint({"stack", "concatenate"}) or "other" in operations:
            return []
        globs = [re.sub(r"[\\^$]", "", source) for source in self.sources]
        glob, example = next((g, own[0]) for g, own in zip(globs, sources, strict=True) if own)
        if not (match := re.search(re.escape(glob).replace(r"\*", "[0-9]+"), example)):
            return []
        most = max(map(len, sources))  # one more shows a gap, whatever the config claims
        indices = range(most if count is None else min(count, most + 1))
        start, end = example[: match.start()], example[match.end() :]
        names = (start + one.replace("*", str(index)) + end for index in indices for one in globs)
        present = {name for own in sources for name in own}
        return [name for name in dict.fromkeys(names) if name not in present]

    def dimensions(self, sources: Sequence[Sequence[tuple[int, ...]]]) -> list[Dimensions] | None:
        """Return the dimensions that the result may have, or None if they are not known."""
        tensors, swapped = [list(one) for own in sources for one in own], []
        for operation, *axes in self.operations:
            if operation == "stack":
                tensors = [[len(own), *own[0]] for own in sources]
            elif any(len(one) <= max(axes, default=0) for one in tensors):
                return []
            elif operation == "concatenate":
                size = sum(one[axes[0]] for one in tensors)
                tensors = [[*one[: axes[0]], size, *one[axes[0] + 1 :]] for one in tensors]
                if tensors.count(tensors[0]) < len(tensors):
                    return []
            elif operation in ("transpose", "may transpose"):
                swapped = [tuple(tensors[0])] if operation == "may transpose" else []
                one = tensors[0]
                one[axes[0]], one[axes[1]] = one[axes[1]], one[axes[0]]
            elif operation not in ("divide", "reorder"):
                return None
        return [tuple(tensors[0]), *swapped]


class Route(NamedTuple):
    """A route says where a file's tensor goes."""

    parameters: list[str]
    conversion: Conversion | None = None
    source: int = 0  # which of the conversion's it is


class Conversions:
    def __init__(self, models: Sequence[Traits], names: Collection[str]) -> None:
        self._prefix = f"{models[0].prefix}." if models and models[0].prefix else ""
        found, by_path = [], {model.path: model.conversions for model in models}
        for model in models:
            *outer, _ = starts_of(model.path)
            if not model.path or model.conversions not in map(by_path.get, outer):
                found += self._of(model.conversions, model.path)
        found += self._of("legacy", "")
        self._renamings: list[Conversion] = []
        for one in (one for one in found if not one.operations):
            matches = (one.apply(self._renamed(name)) for name in names)
            if not one.is_group or any(match and match[1] == 0 for match in matches):
                self._renamings.append(one)
        self._converters = [one for one in found if one.operations]

    def _of(self, key: str, path: str) -> list[Conversion]:
        scope = f"{path}.".removeprefix(self._prefix).lstrip(".")
        scopes = (self._prefix + scope, scope) if path else ("",)
        rows = table()["conversions"].get(key, ())
        return [Conversion(re.compile(pattern), *rest, scopes) for pattern, *rest in rows]  # type: ignore[call-arg]

    def _renamed(self, name: str) -> str:
        if len(name) > _LONGEST_NAME:
            return name
        for renaming in self._renamings:
            if found := renaming.apply(name):
                name = found[0]
        return name

    def routes(self, name: str) -> list[Route]:
        """Return the routes that the loader tries for a name, in its order."""
        if len(name) > _LONGEST_NAME:
            return []
        route, renamed = None, self._renamed(name)
        for converter in self._converters:
            if found := converter.apply(renamed):
                first, *others = converter.targets
                names = [found[0], *(found[0].replace(first, other) for other in others)]
                route = Route(names, converter, found[1])
                break
        routes = []
        for names, conversion, source in route or Route([renamed]), Route([name]):
            if names[0].startswith(self._prefix):
                routes.append(
                    Route([own[len(self._prefix) :] for own in names], conversion, source)
                )
            routes.append(Route([self._prefix + own for own in names], conversion, source))
            routes.append(Route(names, conversion, source))
            if names == [name]:
                break
        return routes


def taken(routes: Sequence[Route], parameters: Container[str]) -> Route | None:
    return next((route for route in routes if route.parameters[0] in parameters), None)
