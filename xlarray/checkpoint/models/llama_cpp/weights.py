"""From transformers' tensors to llama.cpp's. Each must be there, as the config has it."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import gguf

from xlarray.checkpoint.arrays import interleaved, is_all_zeros
from xlarray.checkpoint.models.architectures import architecture_for
from xlarray.checkpoint.models.fit import Fit, Stored
from xlarray.checkpoint.models.llama_cpp import unsupported
from xlarray.checkpoint.models.llama_cpp.settings import Settings
from xlarray.checkpoint.naming import in_natural_order, listing
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import sliced, stacked
from xlarray.literal.interop.adoption import node_of
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROTATED = re.compile(r"\.attn_([qk])\.\w+$")
# For each of transformers' stacks of experts, the names of its equal shares.
STACKS = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
_STACK = re.compile(r".*\.([0-9]+)\.mlp\.experts\.(\w+)")
_RECOMPUTED = ".rotary_emb.inv_freq"


class GgufWeight(NamedTuple):
    tensor: Node
    sources: tuple[str, ...]  # the names of those that it is made of


def name_map(architecture: str, layers: int) -> gguf.TensorNameMap:
    known = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    return gguf.get_tensor_name_map(known, layers)


def stack_name(layer: str, share: str) -> str:
    return f"blk.{layer}.ffn_{share}_exps.weight"


def translate(settings: Settings, tensors: Mapping[str, Node]) -> dict[str, GgufWeight]:
    """Give the weights by their names in GGUF."""
    names = name_map(settings.family.architecture, settings.layers)
    weights: dict[str, GgufWeight] = {}
    for parameter, sources in _fit(settings, tensors).sources.items():
        if stack := _STACK.fullmatch(parameter):
            shares = [stack_name(stack[1], share) for share in STACKS[stack[2]]]
            weights.update(zip(shares, _experts(tensors, sources, len(shares)), strict=True))
            continue
        name = names.get_name(parameter, try_suffixes=(".weight", ".bias"))
        is_bias, tensor = parameter.endswith(".bias"), tensors[sources[0]]
        if name is None or sources[1:] or (is_bias and not settings.family.takes_biases):
            raise unsupported(f"llama.cpp has no place in this family for {brief(sources[-1])}")
        if settings.family.interleaves_rotation and ROTATED.search(name):
            tensor = interleaved(tensor, settings.head_width)
        weights[name] = GgufWeight(tensor, (sources[0],))
    # Of two tied tensors a file may have either, and without a head llama.cpp uses the embedding.
    if EMBEDDING not in weights:
        weights[EMBEDDING] = weights.pop(HEAD)
    if HEAD in weights and weights[HEAD].tensor == weights[EMBEDDING].tensor:
        del weights[HEAD]
    if (divisors := settings.frequency_divisors()) is not None:
        weights["rope_freqs.weight"] = GgufWeight(node_of(divisors), ())
    return weights


def _fit(settings: Settings, tensors: Mapping[str, Node]) -> Fit:
    """Compare the tensors with the sizes that the GGUF will declare."""
    sizes = {"head_dim": settings.head_width, "num_key_value_heads": settings.value_heads}
    config, stored = {**settings.config, **sizes}, {n: Stored.of(t) for n, t in tensors.items()}
    fit = Fit(architecture_for(config, "AutoModelForCausalLM"), config, stored)
    if faults := fit.faults - set(fit.surplus):
        raise InvalidValueError(fit.describe(faults))
    for name in (name for name in fit.routes if not tensors[name].element_type.is_floating):
        raise InvalidValueError(f"tensor {brief(name)} is {tensors[name].shape}, and not of floats")
    unused = [name for name in fit.unused if not name.endswith(_RECOMPUTED)]
    # AutoGPTQ gives a bias of zeros to each module that has none.
    if unused := [n for n in unused if not (n.endswith(".bias") and is_all_zeros(tensors[n]))]:
        raise unsupported(f"llama.cpp has no place in this family for {listing(unused)}")
    return fit


def _experts(tensors: Mapping[str, Node], sources: list[str], shares: int) -> Iterator[GgufWeight]:
    """transformers saves them one by one, or stacked, with gate and up in one tensor."""
    first = tensors[sources[0]]
    for share in range(shares):
        if len(first.dimensions) == 3:
            count, rows, columns = first.dimensions
            box = Box((0, share * rows // shares, 0), (count, rows // shares, columns))
            yield GgufWeight(sliced(first, box), (sources[0],))
            continue
        # Each expert's gate comes before its up in this order too.
        names = tuple(sorted(sources, key=in_natural_order)[share::shares])
        if len({tensors[name].element_type for name in names}) > 1:
            raise InvalidValueError(f"the experts {brief(names[0])} and on have different types")
        yield GgufWeight(stacked([tensors[name] for name in names]), names)
