"""What the names and the config of a transformer say about where it may be cut.

A segment of a tensor holds heads if the tensor is named like part of an attention layer and the
segment's size is what the config implies. Heads set the granule where a rule gives none. Whatever
the rule, no head may be cut, and a rank must hold the KV heads that its query heads attend to.
"""

import collections
import glob
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.models.rules import Ranges, Rule, axis_of
from xlarray.checkpoint.naming import warn
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_QUERY, _KV, _FUSED = "query", "KV", "fused"
# The ends of modules' names, with what lies along which axis. GPT-2 stores matrices transposed.
_MODULES = [
    (re.compile(rf"(^|\.)({names})$"), kind, axis)
    for names, kind, axis in [
        ("q_proj|wq|query|q_b_proj|wq_b|kv_b_proj|wkv_b", _QUERY, 0),
        ("k_proj|v_proj|wk|wv|key|value", _KV, 0),
        (r"o_proj|wo|out_proj|attention\.output\.dense", _QUERY, 1),
        (r"attn\.c_proj", _QUERY, -2),
        ("qkv|qkv_proj|Wqkv|wqkv", _FUSED, 0),
        ("c_attn", _FUSED, -1),
    ]
]
# The axis along which several matrices are fused, one after another.
_FUSED_AXES = {"qkv": 0, "qkv_proj": 0, "Wqkv": 0, "in_proj": 0, "gate_up_proj": 0, "c_attn": -1}


class Heads(NamedTuple):
    """Those that make up one segment."""

    kind: str
    number: int
    width: int
    groups: int  # the layer's number of KV heads

    def granule(self, ways: int) -> int:
        """Query heads go with their KV head, unless that must serve several ranks."""
        is_grouped = self.kind == _QUERY and self.groups >= ways
        return self.width * (self.number // self.groups if is_grouped else 1)


def _module(name: str) -> str:
    return re.sub(r"[._](weight|bias)$", "", name)


def _kind(name: str, rank: int, axis: int) -> str:
    """Of the heads that a tensor's name suggests along an axis, or nothing."""
    for pattern, kind, along in _MODULES:
        if along in (axis, axis - rank) and pattern.search(_module(name)):
            return kind
    return ""


def find_heads(
    config: Mapping[str, Any], name: str, dimensions: tuple[int, ...], rule: Rule
) -> list[Heads | None]:
    """For each segment."""
    axis = axis_of(rule, dimensions)
    kind, segments = _kind(name, len(dimensions), axis), rule.segments or (dimensions[axis],)
    is_qkv = kind == _FUSED and len(segments) == 3
    kinds = [_QUERY, _KV, _KV] if is_qkv else [kind] * len(segments)
    known = {(h.kind, h.number * h.width): h for h in _declared(config)} if kind else {}
    return [known.get(pair) for pair in zip(kinds, segments, strict=True)]


def sharing_rule(
    config: Mapping[str, Any], name: str, shard: tuple[int, ...], axis: int, ways: int
) -> Rule | None:
    """The rule, for all layers, by which shards of these dimensions hold copies of KV heads."""
    kind = _kind(name, len(shard), axis)
    layers = re.sub(r"\b[0-9]+\b", "*", glob.escape(name))
    for heads in reversed([heads for heads in _declared(config) if heads.kind == _QUERY]):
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


def _declared(config: Mapping[str, Any]) -> Iterator[Heads]:
    """The language model's come last, to win over another tower's of the same size."""
    for tower in config.get("vision_config"), config, config.get("text_config"):
        if not isinstance(tower, dict) or not (
            queries := _number(tower, "num_attention_heads", "n_head")
        ):
            continue
        groups = _number(tower, "num_key_value_heads") or queries
        usual = _number(tower, "head_dim") or _number(tower, "hidden_size", "n_embd") // queries
        # Latent attention has heads of three widths.
        plain, rotary, value = (
            _number(tower, f"{n}_head_dim") for n in ("qk_nope", "qk_rope", "v")
        )
        for width in filter(None, [plain + rotary, plain + value, value, usual]):
            if queries % groups == 0:
                counts = {_QUERY: queries, _KV: groups, _FUSED: queries + 2 * groups}
                yield from (Heads(kind, count, width, groups) for kind, count in counts.items())


def _number(config: Mapping[str, Any], *keys: str) -> int:
    """Also 8.0 and "8": to overlook one would turn off the checks without a word."""
    found = (re.fullmatch(r"([1-9][0-9]{0,18})(\.0)?", str(config.get(key))) for key in keys)
    return next((int(match[1]) for match in found if match), 0)


def check_heads(cuts: Mapping[str, tuple[list[Heads | None], Ranges]]) -> None:
    """`cuts` has each tensor's heads, and the ranges that its ranks hold."""
    layers: dict[str, dict[str, list[tuple[str, list[range]]]]] = {}
    for name, (found, ranks) in cuts.items():
        layer = layers.setdefault(_module(name).rpartition(".")[0], collections.defaultdict(list))
        for heads, held in zip(found, zip(*ranks, strict=True), strict=True):
            if heads:
                layer[heads.kind].append((name, _groups_held(name, heads, held)))
    for layer in layers.values():
        for (name, needs), (other, has) in itertools.product(layer[_QUERY], layer[_KV]):
            for rank, (needed, present) in enumerate(zip(needs, has, strict=True)):
                if missing := [group for group in needed if group not in present]:
                    raise InvalidValueError(
                        f"rank {rank} would hold query heads of {brief(name)} without their KV "
                        f"head, number {missing[0]} of {brief(other)}; use a number of ways that "
                        f"divides the heads, or leave out the granule"
                    )


def _groups_held(name: str, heads: Heads, held: tuple[range, ...]) -> list[range]:
    """The KV heads that each rank's part of a segment is, or attends to."""
    start, step = held[0].start, heads.width * (heads.number // heads.groups)
    for part in held:
        if (part.stop - start) % heads.width:
            raise InvalidValueError(
                f"tensor {brief(name)}: a cut at {part.stop} falls inside an attention head of "
                f"{heads.width}; the granule must be a multiple of that"
            )
    return [range((part.start - start) // step, -((start - part.stop) // step)) for part in held]


def _cuts_fused_parts(name: str, rank: int, axis: int) -> bool:
    module = _module(name).rpartition(".")[2]
    if module == "gate_up_proj" and rank == 3:
        return axis != 0  # experts are stacked, and models differ in which other axis is fused
    return module in _FUSED_AXES and _FUSED_AXES[module] % rank == axis


def warn_if_fused(rules: Mapping[str, Rule], ranks: Mapping[str, int]) -> None:
    """`ranks` has each tensor's number of axes. One warning for each rule is enough."""
    suspects = {
        rule: name
        for name, rule in reversed(list(rules.items()))
        if not rule.segments and _cuts_fused_parts(name, ranks[name], rule.axis % ranks[name])
    }
    for rule, name in suspects.items():
        warn(
            f"{brief(name)} is named like a fused weight, but {brief(str(rule))} treats it as one "
            f"matrix; if each rank holds a share of each part, give their sizes as segments=A+B+C"
        )
