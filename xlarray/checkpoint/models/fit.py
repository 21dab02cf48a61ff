"""Compares the names and dimensions of a file's tensors with an architecture's parameters."""

from __future__ import annotations

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import CONFIG
from xlarray.checkpoint.models.architectures import (
    Architecture,
    Dimensions,
    possible_architectures,
    starts_of,
)
from xlarray.checkpoint.models.conventions import SEPARATE, is_classifier
from xlarray.checkpoint.models.conversions import Conversion, Conversions, Route, taken
from xlarray.checkpoint.models.families import Family, family_of
from xlarray.checkpoint.quantized import Quantized
from xlarray.errors import Error
from xlarray.graph.nodes import Node
from xlarray.naming import in_natural_order
from xlarray.shape.arguments import brief

# Published models lack these, which are not used to predict.
_OPTIONAL = re.compile(
    r"^(encoder\.)?pooler\.|(^|\.)(masked_spec_embed|num_batches_tracked|position_ids|inv_freq)$"
)
# A layer after the last one predicts further tokens. Servers use it, and transformers skips it.
_PREDICTING = re.compile(r"(.*\.[0-9]+)\.(eh_proj|enorm|hnorm)\.weight")


class Stored(NamedTuple):
    """A stored tensor is one in a file. Its dimensions are None if they cannot be read."""

    dimensions: tuple[int, ...] | None
    is_quantised: bool = False

    @classmethod
    def of(cls, tensor: Node) -> Stored:
        try:
            return cls(tensor.dimensions, isinstance(tensor, Quantized))
        except Error:  # a scheme that is not read can still be copied
            return cls(None)

    def __str__(self) -> str:
        return _shown(self.dimensions or ())


def _shown(dimensions: Dimensions) -> str:
    return f"[{','.join('?' if size is None else str(size) for size in dimensions)}]"


class Fit:
    """A fit says how a file's tensors fill a model. Names are the file's, except those of missing
    tensors.
    """

    def __init__(self, name: str, config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> None:
        self._tensors, self._config = tensors, config
        conversions = Conversions(Architecture(name, config).traits, tensors)
        routes = {stored: conversions.routes(stored) for stored in tensors}
        names = {one for own in routes.values() for route in own for one in route.parameters}
        self.architecture = architecture = Architecture(name, config, names)

        self.routes: dict[str, Route] = {}  # of those that fill a parameter
        self.sources: dict[str, list[str]] = defaultdict(list)  # of each parameter that is filled
        self.unused: dict[str, list[Route]] = {}  # the loader skips these
        self._unknown: set[str] = set()  # the parameters that are filled where the table ends
        architecture.unknown.update(self._separated(routes))
        for stored, own in routes.items():
            if route := taken(own, architecture.parameters):
                self.routes[stored] = route
                for parameter in route.parameters:
                    self.sources[parameter].append(stored)
            elif unknown := [r.parameters[0] for r in own if self._is_unknown(r.parameters[0])]:
                self._unknown.update(unknown)
            else:
                self.unused[stored] = own

        filled = self.sources.keys() | self._unknown
        filled.update(*(group for group in self.ties if not filled.isdisjoint(group)))
        absent = architecture.parameters.keys() - filled
        self.missing = [
            name
            for name in architecture.parameters
            if name in absent and not self._is_optional(name)
        ]
        self.wrong: dict[str, Dimensions] = {}  # with the dimensions that each should have
        self._odd: dict[str, Dimensions] = {}  # the experts among those, unlike their neighbours
        self.verified: set[str] = set()  # those of which every size is as the config says
        for parameter, sources in self.sources.items():
            if self.routes[sources[0]].parameters[0] == parameter:
                self._compare(sources)
        self.surplus = list(self._surplus())
        # It maps a name to another for the same parameter. Which one a loader takes is chance.
        self.doubled = {
            names[1]: names[0]
            for names in self.sources.values()
            if len(names) > 1 and not any(self.routes[name].conversion for name in names)
        }

    @property
    def faults(self) -> set[str]:
        return {*self.missing, *self.wrong, *self.surplus, *self.doubled}

    def describe(self, faults: Set[str]) -> str:
        """Name the first of these faults."""
        subject = f"the {self.architecture.name} of {CONFIG}"
        missing, wrong, surplus = (
            [name for name in own if name in faults]
            for own in (self.missing, self.wrong, self.surplus)
        )
        others = " and others" if len(missing or wrong or surplus) > 1 else ""
        if missing:
            name = (family_of(self._config) or Family()).stored_name(missing[0])
            return f"{subject} needs the missing tensor {brief(name)}{others}"
        if not (wrong or surplus):
            name = min(self.doubled, key=in_natural_order)
            return f"{brief(self.doubled[name])} and {brief(name)} are one parameter of {subject}"
        name = min(wrong or surplus, key=in_natural_order)
        if not wrong:
            return f"{subject} has no place for {brief(name)}{others}"
        sizes = f"tensor {brief(name)} is {self._tensors[name]}"
        if self.routes[name].conversion and name not in self._odd:
            sizes += f", and is loaded into {brief(self.routes[name].parameters[0])}"
        return f"{sizes}, where {subject} needs {_shown(self.wrong[name])}"

    @functools.cached_property
    def ties(self) -> list[list[str]]:
        """Return each group of parameters that are one tensor in the loaded model."""
        groups: dict[str, set[str]] = {}
        parameters = self.architecture.parameters.keys() | self._unknown
        for model in (model for model in self.architecture.traits if model.is_tied):
            start = re.escape(f"{model.path}.".lstrip("."))
            for pair in model.tied.items():
                # A pattern may be that of a module, whose tensors are then tied one by one.
                pattern, by_rest = re.compile(f"{start}(?:{'|'.join(pair)})"), defaultdict(set)
                for match in filter(None, map(pattern.match, parameters)):
                    by_rest[match.string[match.end() :]].add(match.string)
                for names in by_rest.values():
                    group = names.union(*(groups.get(name, ()) for name in names))
                    groups |= dict.fromkeys(group, group)
        return [sorted(group) for name, group in groups.items() if name == min(group)]

    def _separated(self, routes: Mapping[str, list[Route]]) -> Iterator[str]:
        """Yield the stacks of experts that quantising took apart, for loaders that want them so."""
        for stored, own in routes.items():
            if self._tensors[stored].is_quantised and not taken(own, self.architecture.parameters):
                matches = (SEPARATE.fullmatch(route.parameters[0]) for route in own)
                yield from (match[1] for match in matches if match)

    def _is_optional(self, name: str) -> bool:
        return (
            bool(_OPTIONAL.search(name))
            or self._matches(name, "optional")
            or self._is_unknown(name)
        )

    def _is_unknown(self, name: str) -> bool:
        return not self.architecture.unknown.isdisjoint(starts_of(name))

    def _matches(self, name: str, trait: str) -> bool:
        patterns = (one for model in self.architecture.traits for one in getattr(model, trait))
        return any(re.search(pattern, name) for pattern in patterns)

    def _compare(self, names: list[str]) -> None:
        """Compare the tensors that fill one parameter, or the several that one is divided into."""
        route = self.routes[names[0]]
        if any(self._tensors[name].dimensions is None for name in names):
            return
        found = {name: self._tensors[name].dimensions or () for name in names}
        wanted = [self.architecture.parameters.get(name, ()) for name in route.parameters]
        if route.conversion:
            return self._compare_converted(route.conversion, found, route.conversion.whole(wanted))
        for name, sizes in found.items():
            # Some quantisers transpose the weight of a module that has its inputs first.
            either = [sizes, sizes[::-1]] if self._tensors[name].is_quantised else [sizes]
            self._judge([name], either, wanted[0])

    def _compare_converted(
        self, conversion: Conversion, found: Mapping[str, tuple[int, ...]], wanted: Dimensions
    ) -> None:
        groups: list[list[str]] = [[] for _ in conversion.sources]
        for name in found:
            groups[self.routes[name].source].append(name)
        count = wanted[0] if conversion.stacks and wanted else None
        if missing := conversion.missing(groups, count):
            self.missing += missing
            return
        for group in groups if conversion.stacks else ():
            for usual, _ in Counter(found[name] for name in group).most_common(1):
                self._odd |= {name: usual for name in group if found[name] != usual}
        if odd := {name: self._odd[name] for name in found if name in self._odd}:
            self.wrong |= odd
            return
        made = conversion.dimensions([[found[name] for name in own] for own in groups if own])
        if made is not None:
            self._judge(list(found), made, wanted)

    def _judge(self, names: list[str], found: list[Any], wanted: Dimensions) -> None:
        def agrees(sizes: Dimensions) -> bool:
            pairs = zip(sizes, wanted, strict=False)
            return len(sizes) == len(wanted) and all(need in (size, None) for size, need in pairs)

        if not any(map(agrees, found)):
            self.wrong[names[0]] = wanted
        elif None not in wanted:
            self.verified.update(names)

    def _surplus(self) -> Iterator[str]:
        """Yield the weights that the loader would skip, and so compute something else."""
        architecture, unused = self.architecture, self.unused
        predicting = {match[1] for name in unused if (match := _PREDICTING.fullmatch(name))}
        for name, routes in unused.items():
            rank = len(self._tensors[name].dimensions or ())
            is_mask = name.endswith("bias") and rank != 1  # as old releases stored with attention
            if not name.endswith((".weight", ".bias")) or is_mask:
                continue
            if self._matches(name, "ignored") or not predicting.isdisjoint(starts_of(name)):
                continue
            starts = {start for route in routes for start in starts_of(route.parameters[0])}
            is_in_layer = not starts.isdisjoint(architecture.counts)
            if (is_in_layer or is_classifier(name)) and starts.isdisjoint(architecture.varying):
                yield name


def best_fit(config: Mapping[str, Any], tensors: Mapping[str, Stored]) -> Fit | None:
    """Compare the tensors with the config's architecture, or return None if the table lacks it."""
    fits = [Fit(name, config, tensors) for name in possible_architectures(config)]
    # Only a model with a head has a prefix, so such a file is not of the bare model.
    prefixes = tuple(f"{one.prefix}." for fit in fits for one in fit.architecture.traits[:1])
    if len(fits) > 1 and any(name.startswith(prefixes) for name in tensors):
        del fits[0]
    return min(fits, key=lambda fit: (-len(fit.routes), bool(fit.faults)), default=None)
