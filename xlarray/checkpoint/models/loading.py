"""Works out what the loaders of `loaders.py` make of a model that has quantised weights."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from xlarray.checkpoint.models.conventions import (
    EXPERT_PARTS,
    SEPARATE,
    Projection,
    block_of,
    projection_of,
)
from xlarray.checkpoint.models.loaders import LOADERS, Fusion, Loader, Plain, Refusal
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.naming import listing
from xlarray.shape.arguments import brief


class Form(NamedTuple):
    """A form says how the weights are quantised."""

    scheme: str
    block: tuple[int, int] | None


class Fused(NamedTuple):
    fusion: Fusion
    module: str  # the name of the whole
    keys: list[str]  # in the order of their rows


class Loading:
    """A loading is one loader's view of a model. Its methods take and return the keys of
    tensors.
    """

    def __init__(self, model: Model, loader: Loader) -> None:
        self.model, self.loader = model, loader

    def takes_separate_experts(self, method: str) -> bool:
        experts = self.model.family.experts
        if experts.parts:
            return self.loader.is_server or experts.only_for in (None, method)
        return self.model.is_of(self.loader.separable_families)

    def fused(self) -> Iterator[Fused]:
        for fusion in self.loader.fusions:
            if not self.model.is_of(fusion.families):
                continue
            by_parent: dict[str, list[str]] = defaultdict(list)
            for member in fusion.members:
                for parent, key in self.model.matrices_called(member).items():
                    by_parent[parent].append(key)
            for parent, keys in by_parent.items():
                if len(keys) > 1:
                    yield Fused(fusion, f"{parent}.{fusion.name}".lstrip("."), keys)

    def needed_plain(self, scheme: str) -> set[str]:
        """Find the linear weights that the loader needs plain, or fuses with one that must be."""
        roles = self.model.roles
        modules = [row.modules for row in self.loader.plain if self._holds(row, scheme)]
        found = set(self.model.matrices_matching("|".join(modules))) if modules else set()
        for group in self.fused():
            if any(key in found or roles[key] is not Role.LINEAR for key in group.keys):
                found.update(group.keys)
        return {key for key in found if roles[key] is Role.LINEAR}

    def faults(self, keys: Collection[str], form: Form) -> Iterator[str]:
        """Say why the loader would misread or refuse the model with these weights quantised."""
        if any(self._holds(row, form.scheme) for row in self.loader.refusals):
            yield f"{self.loader.title} cannot load the family {self.model.type} in {form.scheme}"
        yield from self._faults_of_experts(keys, form.scheme)
        for group in self.fused():
            if len({key in keys for key in group.keys}) > 1:
                yield (
                    f"{self.loader.title} fuses {listing(group.keys)}, so --keep must spare all "
                    f"of them or none"
                )
        if form.block:
            yield from self._faults_of_blocks(keys, form.scheme, form.block)

    def _holds(self, row: Plain | Refusal, scheme: str) -> bool:
        return self.model.is_of(row.families) and (row.schemes is None or scheme in row.schemes)

    def _joined_experts(self) -> Iterable[Sequence[str]]:
        """Return the separate experts of each layer, if the loader makes one tensor of them."""
        experts = self.model.family.experts
        is_joined = self.loader.is_server or (experts.parts and not experts.only_for)
        return self.model.separate_experts.values() if is_joined else ()

    def _faults_of_experts(self, keys: Collection[str], scheme: str) -> Iterator[str]:
        title = self.loader.title
        for experts in *self._joined_experts(), *self.model.stacked_experts.values():
            plain = [key for key in experts if key not in keys]
            if 0 < len(plain) < len(experts):
                yield (
                    f"{title} joins the experts of a layer, so --keep must spare all of them or "
                    f"none; it spares only {listing(plain)}"
                )
        for experts in self._joined_experts():
            is_plain = experts[0] not in keys
            if is_plain and scheme in self.loader.without_plain_experts:
                yield f"{title} refuses a model in {scheme} whose experts are kept"
            elif not is_plain and scheme in self.loader.without_experts:
                yield f"{title} misreads or refuses experts in {scheme}"

    def _faults_of_blocks(
        self, keys: Collection[str], scheme: str, block: tuple[int, int]
    ) -> Iterator[str]:
        (height, width), title = block, self.loader.title
        are_inferred = scheme in self.loader.without_partial_rows
        shares = self._shares_of_rows(keys) if height > 1 else {}
        for key in keys:
            rows, columns = self.model.dimensions(key)
            is_misread = are_inferred and rows > height and rows % height
            if columns % width or is_misread or any(n % height for n in shares.get(key, ())):
                yield (
                    f"{title} misreads or refuses partial blocks of {height}x{width}, as in "
                    f"{brief(key)} of {[rows, columns]}"
                )
        if block not in (blocks := self.loader.blocks.get(scheme, [block])):
            taken = ", ".join(f"{rows}x{columns}" for rows, columns in blocks)
            yield f"{title} takes {scheme} only in blocks of {taken}"

    def _shares_of_rows(self, keys: Collection[str]) -> dict[str, Sequence[int]]:
        """Return the row counts of the parts that the loader joins, which no block may straddle."""
        joined = [key for experts in self._joined_experts() for key in experts]
        for fusion, _, members in self.fused():
            joined += members[:-1] if fusion.takes_partial_end else members
        shares: dict[str, Sequence[int]] = {k: self.model.dimensions(k)[:1] for k in joined}
        if self.loader.is_server:
            shares |= _stored_fused(self.model, [key for key in keys if key not in shares])
        return shares


def _stored_fused(model: Model, keys: Iterable[str]) -> dict[str, Sequence[int]]:
    """Return the rows of each projection, for the weights that a file has fused already."""
    kinds = {key: projection_of(model.name_of(key)) for key in keys}
    queries = {
        block_of(model.name_of(key)): model.dimensions(key)[1]
        for key, kind in kinds.items()
        if kind is Projection.ATTENTION_OUTPUT
    }
    shares: dict[str, Sequence[int]] = {}
    for key, kind in kinds.items():
        rows, own = model.dimensions(key)[0], queries.get(block_of(model.name_of(key)))
        if kind is Projection.GATE_UP:
            shares[key] = [rows // 2]
        elif kind in (Projection.QKV, Projection.QKV_BY_HEAD) and own:
            shares[key] = [own, (rows - own) // 2]
    return shares


def _all_fused(model: Model) -> Iterator[Fused]:
    for loader in LOADERS.values():
        yield from Loading(model, loader).fused()


def served_together(model: Model, keys: Collection[str]) -> list[tuple[str, ...]]:
    """Group the keys, each with those that any loader fuses it with."""
    groups: dict[str, tuple[str, ...]] = {key: (key,) for key in keys}
    for fused in _all_fused(model):
        members = [member for key in fused.keys for member in groups.get(key, ())]
        groups |= dict.fromkeys(members, tuple(dict.fromkeys(members)))
    return [group for key, group in groups.items() if key == group[0]]


def has_separate_experts_only_in_servers(model: Model) -> bool:
    """Tell whether transformers needs its experts stacked again, once they are plain."""
    if model.family.experts.parts:
        return model.family.experts.only_for is not None
    return any(model.is_of(loader.separable_families) for loader in LOADERS.values())


def spared_names(model: Model, keys: Collection[str]) -> tuple[list[str], list[str]]:
    """List what is not quantised, by every loader's names: modules, and whole trees of them."""
    modules, subtrees = model.unstored_modules(), set[str]()
    quantized: set[str] = set()
    for key, role in model.roles.items():
        name = model.name_of(key)
        module, separate = name.rpartition(".")[0], SEPARATE.fullmatch(name)
        if key in keys:
            quantized |= model.loaded_names(module)
        elif role is Role.TOWER:
            modules.add(module)
        elif role is Role.EXPERTS or (separate and role is Role.LINEAR):
            experts = _names_of_experts(model, separate[1] if separate else module)
            subtrees |= experts
            # Servers ask about a layer's experts under these names, whatever form they have.
            modules |= {f"{own}.0.{part}" for own in experts for part in EXPERT_PARTS}
        else:
            modules |= _names_of_module(model, module)
    for _, whole, members in _all_fused(model):
        is_in_layer = all(model.roles[key] in (Role.LINEAR, Role.GATE) for key in members)
        is_expert = SEPARATE.fullmatch(model.name_of(members[0]))
        if is_in_layer and not is_expert and not any(key in keys for key in members):
            modules |= _names_of_module(model, whole)
        elif not is_expert and any(key in keys for key in members):
            quantized |= model.loaded_names(whole)

    # Loaders take an entry for the start or the end of a name too, and a tree's for its middle.
    parents = {module[: dot.start()] for module in quantized for dot in re.finditer(r"\.", module)}
    edges = {"", *parents, *(end for module in quantized for end in _ends(module))}
    middles = {end for parent in parents for end in _ends(parent)}
    subtrees = (subtrees - middles) | set(model.loaded_towers())
    return sorted(modules - subtrees - edges), sorted(subtrees - edges)


def _names_of_module(model: Model, module: str) -> set[str]:
    """Return a module's loaded names, with their ends for SGLang.

    SGLang has its own prefix for a language model that lies beside towers, but it matches the ends
    of names.
    """
    names = model.loaded_names(module)
    ends = (re.search(r"language_model\.(?:model\.)?(layers\.\d.*)", name) for name in names)
    return names | {end[1] for end in ends if end}


def _names_of_experts(model: Model, module: str) -> set[str]:
    names = _names_of_module(model, module)
    for loader in LOADERS.values():
        for families, own in loader.experts_modules.items():
            if model.is_of(families):
                names |= {re.sub(r"(?<=\d\.)experts$", own, name) for name in names}
    return names


def _ends(name: str) -> Iterator[str]:
    while name:
        yield name
        name = name.partition(".")[2]
