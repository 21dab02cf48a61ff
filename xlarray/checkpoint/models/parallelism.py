"""Derives the rules of tensor parallelism that a model's family implies.

A *block* is an attention, an MLP, or a layer's stacked experts. Its first matrices are cut along
their outputs and its last along its inputs, at the same places, so the ranks' results add up to the
whole's. That holds only if every tensor of the block is understood. So a block with anything else
in it is not cut at all. The last matrix's bias goes whole to every rank, and is to be added once.
"""

from __future__ import annotations

import glob
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.config import setting, towers
from xlarray.checkpoint.models.conventions import Projection, module_of, projection_of
from xlarray.checkpoint.models.families import at_first_index, starred
from xlarray.checkpoint.models.heads import Attention
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.models.rules import Rule
from xlarray.errors import InvalidValueError
from xlarray.naming import listing, warn

_OF_MLP = Projection.UP, Projection.GATE_UP, Projection.DOWN
_LAST = Projection.ATTENTION_OUTPUT, Projection.DOWN
# Within an attention: what comes before there are heads, or after, and what has a row for each.
_BEFORE_HEADS = re.compile(
    r"(^|\.)(w?q_a|w?kv_a|indexer|rotary_emb|output\.LayerNorm)|^(masked_)?bias$"
)
_BY_QUERY_HEAD = re.compile(r"(sinks|attention_sink_bias|(gate|g)_proj\.(weight|bias))$")


class Sizes(NamedTuple):
    """The sizes are what is known of the tensors, by key and axis."""

    whole: Callable[[str, int], int]  # the sum of the ranks' sizes, if they are already cut
    granule: Callable[[str, int], int]  # the least that keeps quantisation blocks whole
    are_cut: bool = False


class _Member(NamedTuple):
    key: str
    name: str  # within its block
    projection: Projection | None
    dimensions: tuple[int, ...]
    axis: int  # along which it would be cut

    @property
    def is_bias(self) -> bool:
        return self.name.endswith("bias")


class Parallelism:
    def __init__(self, checkpoint: Checkpoint, ways: int, sizes: Sizes) -> None:
        self._checkpoint, self._ways, self._sizes = checkpoint, ways, sizes
        self._model = model = Model(checkpoint)
        if model.doubt:
            takes_config = not model.config and checkpoint.origin.properties is None
            raise InvalidValueError(
                f"{model.doubt}, so --auto cannot tell how to cut it; give rules with --axis"
                f"{', or the config with --config' if takes_config else ''}"
            )

    def blocks(self, ruled: Iterable[str] = ()) -> list[dict[str, Rule]]:
        """Return each block's rules by key.

        It warns of a block that has none, unless one of its keys is in `ruled`.
        """
        found, whole, ruled = [self._vocabulary()], set(), set(ruled)
        for block, members in self._members().items():
            is_mlp = all(member.projection in (None, *_OF_MLP) for member in members)
            if rules := (self._mlp if is_mlp else self._attention)(members):
                found.append(rules)
            elif not any(member.key in ruled for member in members):
                whole.add(starred(block))
        if whole:
            warn(
                f"every rank has all of {listing(whole)}, since it is not known how those are cut; "
                f"--axis can say"
            )
        return found

    def _vocabulary(self) -> dict[str, Rule]:
        model = self._model
        size = 0
        for tower in towers(model.config):  # the language model's comes last
            size = setting(tower, "vocab_size") or size
        rules = {}
        for is_named_so in conventions.is_embedding, conventions.is_head:
            for key in model.of_vocabulary(is_named_so):
                dimensions = self._checkpoint.tensors[key].dimensions
                is_whole = self._sizes.are_cut and dimensions[:1] >= (size,)
                if dimensions and self._sizes.whole(key, 0) >= size > 0 and not is_whole:
                    rules[key] = 0
        step = math.lcm(*(self._sizes.granule(key, 0) for key in rules))
        return {key: _rule(key, 0, granule=[step]) for key in rules}

    def _members(self) -> dict[str, list[_Member]]:
        checkpoint, roles = self._checkpoint, self._model.roles
        spared = {
            module_of(checkpoint.name_of(key))
            for key, role in roles.items()
            if role in (Role.TOWER, Role.GATE)
        }
        blocks, with_matrices = defaultdict(list), set()
        for key, tensor in checkpoint.tensors.items():
            name, role = checkpoint.name_of(key), roles.get(key)
            if not at_first_index(name)[1] or role is Role.TOWER:
                continue
            module, block = module_of(name), conventions.block_of(name)
            projection = None if module in spared else projection_of(name)
            if conventions.is_attention(block) and (
                projection is Projection.UP or _BEFORE_HEADS.search(name)
            ):
                projection = None  # such as a gate of the heads' outputs
            is_input = (projection in _LAST) != (role is Role.TRANSPOSED)
            axis = len(tensor.dimensions) - 1 if is_input or name.endswith("bias") else 0
            member = _Member(
                key, name.removeprefix(f"{block}."), projection, tensor.dimensions, axis
            )
            blocks[block].append(member)
            if role in (Role.LINEAR, Role.TRANSPOSED, Role.CUSTOM, Role.EXPERTS, Role.STRANGE):
                with_matrices.add(block)
        return {block: members for block, members in blocks.items() if block in with_matrices}

    def _size(self, member: _Member) -> int:
        return self._sizes.whole(member.key, member.axis) if member.dimensions else 0

    def _mlp(self, members: list[_Member]) -> dict[str, Rule] | None:
        own = [m for m in members if m.projection and not (m.is_bias and m.projection in _LAST)]
        if any(len(member.dimensions) == 3 for member in own):
            own = self._of_stacked(own)
        last = [member for member in own if member.projection is Projection.DOWN]
        if len(last) != 1 or len(own) < 2:
            return None
        inner, is_interleaved = self._size(last[0]), self._model.family.experts.interleaved
        counts = [2 if member.projection is Projection.GATE_UP else 1 for member in own]
        if [self._size(member) for member in own] != [count * inner for count in counts]:
            return None
        # Another tensor of the inner size, such as a norm, needs all that the matrices compute.
        sizes = {size for member in members if not member.projection for size in member.dimensions}
        if inner in sizes:
            return None

        step = math.lcm(*(self._sizes.granule(member.key, member.axis) for member in own))
        rules = {}
        for member, count in zip(own, counts, strict=True):
            if count == 2 and is_interleaved:  # one segment says that this is meant
                rules[member.key] = _rule(member.key, member.axis, [2 * inner], [2 * step])
            else:
                segments = [inner] * 2 if count == 2 else []
                rules[member.key] = _rule(member.key, member.axis, segments, [step])
        return rules

    def _of_stacked(self, members: list[_Member]) -> list[_Member]:
        """Set the axis along which each stack of experts is cut."""
        matrices = {m.projection: m.dimensions for m in members if len(m.dimensions) == 3}
        is_transposed = self._model.family.experts.has_inputs_first(
            matrices.get(Projection.GATE_UP), matrices.get(Projection.DOWN)
        )
        found = []
        for member in members:
            is_input = (member.projection in _LAST) != is_transposed
            found.append(member if member.is_bias else member._replace(axis=2 if is_input else 1))
        return found

    def _attention(self, members: list[_Member]) -> dict[str, Rule] | None:
        last = [m for m in members if m.projection is Projection.ATTENTION_OUTPUT and not m.is_bias]
        if len(last) != 1 or not (attentions := self._model.attentions(last[0].key)):
            return None
        heads = attentions[-1].heads
        width, remainder = divmod(self._size(last[0]), heads)
        fitting = [one for one in attentions if one.heads == heads and width in one.widths]
        if remainder or not fitting:
            return None
        _, kv_heads, widths = fitting[-1]
        if not any(member.projection in (Projection.KV, Projection.QKV) for member in members):
            kv_heads = heads  # latent attention, or one tensor head by head

        layout: dict[_Member, list[tuple[int, int]]] = {}
        for member in members:
            segments = self._segments(member, Attention(heads, kv_heads, widths), width)
            if segments is None:
                return None
            if segments:
                layout[member] = segments
        if len(layout) < 2:
            return None
        return self._by_heads(layout, heads, kv_heads)

    def _segments(
        self, member: _Member, attention: Attention, width: int
    ) -> list[tuple[int, int]] | None:
        """Return the number of heads and the size of each segment of a tensor.

        The list is empty if the tensor is not cut, and None means that it is not understood.
        """
        heads, kv_heads, widths = attention
        projection, size = member.projection, self._size(member)
        # Ranks that share KV heads have stored them several times.
        copies = max(self._ways // kv_heads, 1) if self._sizes.are_cut else 1
        is_plain = self._model.roles.get(member.key) is not Role.CUSTOM
        if projection is Projection.ATTENTION_OUTPUT:
            return [] if member.is_bias else [(heads, size)]
        if projection is Projection.QUERY or _BY_QUERY_HEAD.fullmatch(member.name):
            return None if size % heads else [(heads, size)]
        if projection is Projection.KV:
            fits = size / copies / kv_heads in widths
            return [(kv_heads, size // copies)] if fits else None
        if projection is Projection.QKV_BY_HEAD and is_plain:
            return [(heads, size)] if size == 3 * heads * width else None
        if projection is Projection.QKV and is_plain:
            fits = size == (heads + 2 * kv_heads * copies) * width
            segments = [(count, count * width) for count in (heads, kv_heads, kv_heads)]
            return segments if fits and conventions.has_qkv_in_turn(self._model.config) else None
        is_of_one_head = "norm" in member.name and member.dimensions in [(n,) for n in widths]
        return [] if is_of_one_head or _BEFORE_HEADS.search(member.name) else None

    def _by_heads(
        self, layout: Mapping[_Member, list[tuple[int, int]]], heads: int, kv_heads: int
    ) -> dict[str, Rule]:
        """Make rules whose granule is some query heads, with their KV heads unless those are
        shared.
        """
        is_shared, group = kv_heads < self._ways, heads // kv_heads
        queries = 1 if is_shared else group
        for member, segments in layout.items():
            least = self._sizes.granule(member.key, member.axis)
            for count, size in segments:
                if count == heads or not is_shared:
                    needed = least // math.gcd(least, size // count)
                    queries = math.lcm(queries, needed * heads // count)

        rules = {}
        for member, segments in layout.items():
            shared = [at for at, (count, _) in enumerate(segments) if is_shared and count < heads]
            granule = [
                size // count if at in shared else size * queries // heads
                for at, (count, size) in enumerate(segments)
            ]
            is_told = shared or member.projection is Projection.QKV
            sizes = [size for _, size in segments] if is_told else []
            rules[member.key] = _rule(member.key, member.axis, sizes, granule, shared)
        return rules


def _rule(
    key: str,
    axis: int,
    segments: Iterable[int] = (),
    granule: Iterable[int] = (),
    replicate: Iterable[int] = (),
) -> Rule:
    sizes = list(granule)
    needed = sizes if replicate or max(sizes, default=1) > 1 else ()
    return Rule(glob.escape(key), axis, segments=segments, granule=needed, replicate=replicate)


def summarised(rules: Mapping[str, Rule], keys: Iterable[str]) -> list[Rule]:
    """Merge rules by putting a star for each index, wherever all layers have the same rule."""
    alike: dict[str, dict[str, str]] = defaultdict(dict)
    for key in keys:
        text = str(rules[key]).removeprefix(rules[key].glob) if key in rules else ""
        alike[starred(glob.escape(key))][glob.escape(key)] = text
    found = []
    for pattern, texts in alike.items():
        if len(set(texts.values())) == 1:
            texts = {pattern: texts.popitem()[1]}
        found += [Rule.parse(name + text) for name, text in texts.items() if text]
    return found
