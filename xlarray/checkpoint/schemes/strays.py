"""Recognises the tensors of a scheme that are no part of a quantised weight."""

import re
from collections.abc import Container, Iterable

from xlarray.checkpoint.schemes.weights import WEIGHT
from xlarray.errors import InvalidValueError
from xlarray.naming import listing

# ComfyUI's mark of a file with scales, in which an fp8 weight without one has a scale of 1.
MARK = re.compile(r"(.*\.)?scaled_fp8")
# AWQ divides the result of an MLP's activation function by these.
DIVISORS = re.compile(r".*\.(act|act_fn|activation|activation_fn|gelu_impl)\.scales")
# These only tell how to round activations and the KV cache.
_OF_ACTIVATIONS = re.compile(
    r".*\.(([qkv]|kv)_(scale|zero_point)|input_(scale|zero_point|global_scale)|prob_output_scale"
    r"|\w+_quantizer\._amax)"
)
# These change what a model computes, wherever they lie.
_ANYWHERE = re.compile(
    r"""
    \. (weight_(scale(_inv|_2)?|global_scale|zero_point|g_idx|packed) | qzeros | g_idx | scales) $
    | pre_quant_scale | smooth(ing|quant)?_(scale|factor)s? $ | \.(input|weight|output)_quantizer\.
    """,
    re.VERBOSE,
)
# And these do, in the module of a quantised weight.
_IN_MODULE = re.compile(
    r"scale|smooth|shift|zero|quant|rotat|hadamard|transform|perm|_(in|out)put\."
)


def is_spent(name: str, is_declared: bool) -> bool:
    """Tell whether a tensor means nothing once the weights are plain."""
    if MARK.fullmatch(name):
        return True
    return is_declared and bool(_OF_ACTIVATIONS.fullmatch(name) or DIVISORS.fullmatch(name))


def refuse_unread(names: Iterable[str], weights: Container[str]) -> None:
    """Refuse plain tensors that belong to a scheme and change what the model computes.

    `names` are those of plain tensors, and `weights` the keys of the quantised ones.
    """
    if found := [name for name in names if _ANYWHERE.search(name) or _is_in_module(name, weights)]:
        raise InvalidValueError(
            f"the scheme's {listing(found)} cannot be folded into a weight, and a plain model "
            f"has no place for that; if the weights are right without, leave it out with --except"
        )


def _is_in_module(name: str, weights: Container[str]) -> bool:
    words = name.split(".")
    return any(
        ".".join([*words[:-depth], WEIGHT]) in weights
        and _IN_MODULE.search(".".join(words[-depth:]))
        for depth in (1, 2)
    )
