"""What a tensor is for. A file does not say what kind of module it belongs to, so its name must."""

import re

from xlarray.checkpoint.checkpoint import Checkpoint

_NOT_LINEAR = re.compile(
    r"""
    embed | norm | router                                     # anywhere
    | (^|\.) (wte | wpe | shared | (\w+_)?embs? | relative_attention_bias | ln(_\w+)?) $
    | (^|\.) ((\w+_)?head | output_layer | output_projection | classifier | score | cls) (\.|$)
    | ^ (\w+\.)? (output | proj_out) $                        # heads, outside any layer
    | (^|\.) (gate | gate\.wg | shared_expert_gate) $         # routers, unlike gate_proj
    """,
    re.VERBOSE | re.IGNORECASE,
)


def is_linear(checkpoint: Checkpoint, key: str) -> bool:
    """Whether it is the floating matrix of a linear module inside the model."""
    tensor, name = checkpoint.tensors[key], checkpoint.name_of(key)
    element_type = tensor.element_type
    is_matrix = element_type.is_floating and element_type.bits > 8 and len(tensor.dimensions) == 2
    is_named_so = not any(_NOT_LINEAR.search(one.removesuffix(".weight")) for one in (key, name))
    return is_matrix and is_named_so and name.rpartition(".")[2] == "weight"
