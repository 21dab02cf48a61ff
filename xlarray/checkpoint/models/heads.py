"""Finds the heads of a model's attentions, by its architecture or by its config's usual keys."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from xlarray.checkpoint.models.architectures import Architecture, Dimensions
from xlarray.checkpoint.models.config import setting, towers
from xlarray.checkpoint.models.conventions import Projection, projection_of


class Attention(NamedTuple):
    heads: int
    kv_heads: int
    widths: tuple[int, ...]  # of a head, the usual one last. Latent attention has several.


def declared_attentions(config: Mapping[str, Any]) -> Iterator[Attention]:
    """Yield the heads that each tower's config declares, the language model's last."""
    for tower in towers(config):
        if heads := setting(tower, "num_attention_heads"):
            kv_heads = setting(tower, "num_key_value_heads") or heads
            kv_heads = 1 if tower.get("multi_query") and "n_inner" in tower else kv_heads
            usual = setting(tower, "head_dim") or setting(tower, "hidden_size") // heads
            plain, rotary, value = (
                setting(tower, f"{name}_head_dim") for name in ("qk_nope", "qk_rope", "v")
            )
            widths = tuple(filter(None, [plain + rotary, plain + value, value, usual]))
            # Gemma 4's global layers have wider heads, and may have fewer KV heads.
            if global_width := setting(tower, "global_head_dim"):
                own = setting(tower, "num_global_key_value_heads")
                global_kv_heads = own if own and tower.get("attention_k_eq_v", True) else kv_heads
                if heads % global_kv_heads == 0:
                    yield Attention(heads, global_kv_heads, (global_width,))
            if heads % kv_heads == 0:
                yield Attention(heads, kv_heads, widths)


def attentions_by_module(
    architecture: Architecture, declared: Sequence[Attention]
) -> dict[str, Attention]:
    """Find each attention's heads.

    Most modules do not record their number, which is then inferred from their matrices.
    """
    matrices: dict[str, dict[Projection | None, list[Dimensions]]] = defaultdict(dict)
    for name, dimensions in architecture.parameters.items():
        module = name.rsplit(".", 2)[0]
        if module in architecture.heads and len(dimensions) == 2:
            matrices[module].setdefault(projection_of(name), []).append(dimensions)
    found = {}
    for module, (heads, kv_heads, width) in architecture.heads.items():
        rows = {kind: [own[0] or 0 for own in sizes] for kind, sizes in matrices[module].items()}
        _, outputs = matrices[module].get(Projection.ATTENTION_OUTPUT, [(0, 0)])[0]
        kv_rows = rows.get(Projection.KV, [0])
        keys, values = kv_rows[0], kv_rows[-1]
        fused = (rows.get(Projection.QKV) or rows.get(Projection.QKV_BY_HEAD) or [0])[0]
        if not width:
            continue
        kv_heads = kv_heads or keys // width
        value_width = (kv_heads and values // kv_heads) or width
        heads = heads or (outputs or 0) // value_width
        kv_heads = kv_heads or max(fused // width - heads, 0) // 2 or heads
        if heads and heads % kv_heads == 0:
            others = (own for one in declared if one.heads == heads for own in one.widths)
            found[module] = Attention(heads, kv_heads, (*others, value_width, width))
    return found
