"""Finds where a transformer's tensors may be cut, from their names and its heads.

A segment of a tensor holds heads if the tensor is named like part of an attention layer and the
segment's size is what its heads imply. Heads set the granule where a rule gives none. Whatever the
rule, no head may be cut, and a rank must hold the KV heads that its query heads attend to.
"""

import collections
import glob
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from xlarray.checkpoint.models.conventions import Projection, module_of, projection_of
from xlarray.checkpoint.models.families import at_first_index, family_of, starred
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.models.rules import Ranges, Rule, axis_of
from xlarray.errors import RemediableError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief

_QUERY, _KV, _FUSED = Projection.QUERY, Projection.KV, Projection.QKV
_FUSED_PARTS = Projection.QKV, Projection.GATE_UP


class Heads(NamedTuple):
    """These heads make up one segment."""

    kind: Projection
    number: int
    width: int
    groups: int  # the layer's number of KV heads

    def granule(self, ways: int) -> int:
        """Return the granule, which keeps query heads with their KV head unless ranks share it."""
        is_grouped = self.kind == _QUERY and self.groups >= ways
        return self.width * (self.number // self.groups if is_grouped else 1)


def output_axis(model: Model, name: str) -> int:
    """Return the axis of a linear weight's outputs.

    Without a family, GPT-2's module names mark the transposed weights.
    """
    if name.endswith("bias"):
        return 0
    if family := family_of(model.config):
        tail = starred(at_first_index(module_of(name))[2])
        return 1 if family.roles.get(tail) == Role.TRANSPOSED else 0
    return 1 if re.search(r"(^|\.)c_(attn|proj)$", module_of(name)) else 0


def _kind(model: Model, name: str, axis: int) -> Projection | None:
    """Return the kind of heads that a tensor's name suggests along an axis."""
    projection, is_output = projection_of(name), axis == output_axis(model, name)
    if projection is Projection.ATTENTION_OUTPUT and not is_output:
        return _QUERY
    if projection is Projection.QKV_BY_HEAD and is_output:
        return _FUSED
    return projection if projection in (_QUERY, _KV, _FUSED) and is_output else None


def find_heads(
    model: Model, name: str, dimensions: tuple[int, ...], rule: Rule
) -> list[Heads | None]:
    """Return the heads of each of the rule's segments, or None for a segment without any."""
    axis = axis_of(rule, dimensions)
    kind, segments = _kind(model, name, axis), rule.segments or (dimensions[axis],)
    is_qkv = kind == _FUSED and len(segments) == 3
    if kind is None:
        return [None] * len(segments)
    if projection_of(name) is Projection.QKV_BY_HEAD and len(segments) == 1:
        # Each KV head lies behind the query heads that attend to it.
        groups = (
            Heads(_FUSED, heads.groups, heads.width * heads.number // heads.groups, heads.groups)
            for heads in _declared(model, name)
            if heads.kind == _FUSED
        )
        return [{one.number * one.width: one for one in groups}.get(segments[0])]
    kinds = [_QUERY, _KV, _KV] if is_qkv else [kind] * len(segments)
    known = {(heads.kind, heads.number * heads.width): heads for heads in _declared(model, name)}
    return [known.get(pair) for pair in zip(kinds, segments, strict=True)]


def sharing_rule(
    model: Model, name: str, shard: tuple[int, ...], axis: int, ways: int
) -> Rule | None:
    """Find the rule, for all layers, by which shards of this size hold copies of KV heads."""
    if projection_of(name) is Projection.QKV_BY_HEAD:
        return None
    kind = _kind(model, name, axis)
    layers = re.sub(r"\b[0-9]+\b", "*", glob.escape(name))
    for heads in reversed([heads for heads in _declared(model, name) if heads.kind == _QUERY]):
        queries, size = heads.number * heads.width, heads.groups * heads.width
        for held in heads.width, size:  # a rank has one KV head, or all of them
            if size // held >= ways or ways % (size // held):
                continue
            if kind == _KV and shard[axis] == held:
                return Rule(layers, axis, segments=[size], granule=held, replicate=[0])
            if kind == _FUSED and (shard[axis] - 2 * held) * ways == queries:
                segments, granule = (queries, size, size), (queries // ways, held, held)
                return Rule(layers, axis, segments=segments, granule=granule, replicate=[1, 2])
    return None


def granules(found: list[Heads | None], ways: int) -> list[int | None]:
    return [heads.granule(ways) if heads else None for heads in found]


def _declared(model: Model, key: str) -> Iterator[Heads]:
    """Yield the heads that a tensor may hold.

    The language model's come last, to win over another tower's of the same size.
    """
    for queries, groups, widths in model.attentions(key):
        counts = {_QUERY: queries, _KV: groups, _FUSED: queries + 2 * groups}
        for width in widths:
            yield from (Heads(kind, count, width, groups) for kind, count in counts.items())


def check_heads(cuts: Mapping[str, tuple[list[Heads | None], Ranges]]) -> None:
    """Refuse cuts that split a head, or part query heads from their KV head.

    `cuts` has each tensor's heads, and the ranges that its ranks hold.
    """
    layers: dict[str, dict[str, list[tuple[str, list[range]]]]] = {}
    for name, (found, ranks) in cuts.items():
        layer = layers.setdefault(module_of(name).rpartition(".")[0], collections.defaultdict(list))
        for heads, held in zip(found, zip(*ranks, strict=True), strict=True):
            if heads:
                layer[heads.kind].append((name, _groups_held(name, heads, held)))
    for layer in layers.values():
        for (name, needs), (other, has) in itertools.product(layer[_QUERY], layer[_KV]):
            for rank, (needed, present) in enumerate(zip(needs, has, strict=True)):
                if missing := [group for group in needed if group not in present]:
                    raise RemediableError(
                        f"rank {rank} would hold query heads of {brief(name)} without their KV "
                        f"head, number {missing[0]} of {brief(other)}",
                        "use a number of ways that divides the heads, or leave out the granule",
                    )


def _groups_held(name: str, heads: Heads, held: tuple[range, ...]) -> list[range]:
    """Return the KV heads that each rank's part of a segment is, or attends to."""
    start, step = held[0].start, heads.width * (heads.number // heads.groups)
    for part in held:
        if (part.stop - start) % heads.width:
            raise RemediableError(
                f"tensor {brief(name)}: a cut at {part.stop} falls inside an attention head of "
                f"{heads.width}",
                "the granule must be a multiple of that",
            )
    return [range((part.start - start) // step, -((start - part.stop) // step)) for part in held]


def _cuts_fused_parts(model: Model, name: str, rank: int, axis: int) -> bool:
    projection = projection_of(name)
    if projection is Projection.GATE_UP and rank == 3:
        return axis != 0  # experts are stacked, and models differ in which other axis is fused
    is_fused = projection in _FUSED_PARTS or module_of(name).rpartition(".")[2] == "in_proj"
    return is_fused and axis == output_axis(model, name)


def unsegmented(
    model: Model, rules: Mapping[str, Rule], tensors: Mapping[str, Node]
) -> dict[str, Rule]:
    """Find the tensors that are named like fused weights, and whose rules take them as one."""
    ranks = {name: len(tensors[name].dimensions) for name in rules}
    return {
        name: rule
        for name, rule in rules.items()
        if not rule.segments
        and _cuts_fused_parts(model, name, ranks[name], rule.axis % ranks[name])
    }


def fused_segments(model: Model, name: str, size: int) -> list[int] | None:
    """Return the sizes of a fused weight's parts, if they are known."""
    if projection_of(name) is Projection.GATE_UP:
        return [size // 2] * 2
    if projection_of(name) is not _FUSED:
        return None
    for heads in _declared(model, name):
        if heads.kind == _FUSED and heads.number * heads.width == size:
            shared = heads.groups * heads.width
            return [size - 2 * shared, shared, shared]
    return None
