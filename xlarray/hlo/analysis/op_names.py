"""Read the scope and the phase that JAX writes into an instruction's `op_name`.

    jit(step)/transpose(jvp(layer_0))/jvp(layer_0)/checkpoint/rematted_computation/mlp/dot_general

The last part is the primitive. A transformation wraps the part that follows it. What is left, once
JAX's own parts are dropped, comes from `jax.named_scope`.
"""

import functools
import re
from typing import Literal, TypeAlias

Phase: TypeAlias = Literal["forward", "backward", "rematerialised"]

REMATERIALISED = "rematted_computation"

# Slashes may also stand in an argument's keys, and in the parameters that older JAX lists.
_PARAMETERS = re.compile(r"\['.*|\[[^\]=]{0,40}+=.*\]$", re.DOTALL)
_CALL = re.compile(r"\b(?:p?jit|pmap)\([^()]*+\)")
_TRANSFORMATION = re.compile(r"\b(?:jvp|transpose|vmap|remat)\(((?:[^()]|\([^()]*+\))*+)\)")
_MOST_TRANSFORMATIONS = 16
_CONTROL_FLOW = re.compile(r"(?<![^/])(?:while(?:/body|/cond)?|cond/branch_\w++)(?![^/])")
_OWN_PARTS = re.compile(
    rf"|checkpoint|remat2?|{REMATERIALISED}|(?:closed|core)_call|custom_(?:jvp|vjp|lin)\w*"
    r"|shard_map|shmap_body|scan|cond|.*->.*"  # the last is an einsum
)
_NUMBER = re.compile(r"[0-9]+(?![^/])")


def phase_of(op_name: str) -> Phase | None:
    """Tell which pass of a gradient an instruction belongs to, if it belongs to one."""
    if REMATERIALISED in op_name:
        return "rematerialised"
    if "jvp(" not in op_name:
        return None
    return "backward" if "transpose(" in op_name else "forward"


@functools.lru_cache(maxsize=4096)
def scope_of(op_name: str) -> str | None:
    """Give the named scopes around an instruction, outermost first, as in `layer_0/mlp`."""
    first = _PARAMETERS.sub("", op_name).partition(";")[0]  # XLA joins those that it merges
    around = _CALL.sub("", first.rpartition("/")[0])
    for _ in range(min(around.count("("), _MOST_TRANSFORMATIONS)):
        around = _TRANSFORMATION.sub(r"\1", around)
    parts = _CONTROL_FLOW.sub("", around).split("/")
    parts = [part for part in parts if not _OWN_PARTS.fullmatch(part)]
    return "/".join(_without_repeat(parts) if first.count("jvp(") > 1 else parts) or None


def _without_repeat(parts: list[str]) -> list[str]:
    """Drop a repeated prefix: a checkpoint's backward pass lists the scopes around it twice."""
    for count in range(min(len(parts) // 2, 32), 0, -1):
        if parts[:count] == parts[count : 2 * count]:
            return parts[count:]
    return parts


@functools.lru_cache(maxsize=4096)
def unnumbered(scope: str | None) -> str | None:
    """Give the same name to a scope in every layer: `layer_3/mlp` becomes `layer_*/mlp`."""
    return scope and _NUMBER.sub("*", scope)
