"""Compares the traced table with real models, and gives up whatever it has wrong.

A trace cannot see everything, such as a size that one layer hands to the next. So each architecture
is also built for real, with several configs. A node that then differs becomes unknown.
"""

import ast
import json
import random
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from transformers import PreTrainedConfig

from xlarray.checkpoint.models.architectures import Architecture, starts_of

from .building import build

_FIXED = "_id", "_ids", "_idx", "_index", "is_encoder_decoder"


class Sample(NamedTuple):
    config: Mapping[str, Any]  # as it is saved
    tensors: Mapping[str, tuple[int, ...]]


def varied(
    fields: Any, generator: random.Random, flips: float, resizes: float, key: str = ""
) -> Any:
    """Copy a config's fields, with these shares of switches flipped and of sizes doubled."""
    if key.startswith(("_", "rope")) or key.endswith(_FIXED):
        return fields
    if isinstance(fields, dict):
        return {k: varied(one, generator, flips, resizes, str(k)) for k, one in fields.items()}
    if type(fields) is bool:
        return fields != (generator.random() < flips)
    is_size = type(fields) is int and not any(word in key for word in ("layers", "depth", "blocks"))
    return 2 * fields if is_size and generator.random() < resizes else fields


def samples(kind: type, config: PreTrainedConfig, count: int, seed: int = 0) -> Iterator[Sample]:
    """Yield a sample of the config itself, and samples of up to `count` variations of it."""
    generator, fields = random.Random(seed), config.to_dict()
    for attempt in range(3 * count + 1):
        try:
            if attempt:
                shares = [(0.5, 0.5), (0.4, 0.0), (0.0, 0.3), (0.15, 1.0)][attempt % 4]
                config = type(config).from_dict(varied(fields, generator, *shares))
            model = build(kind, config)
            saved = json.loads(model.config.to_json_string())
        except Exception:
            continue
        yield Sample(saved, {name: tuple(one.shape) for name, one in model.state_dict().items()})
        if attempt:
            count -= 1
        if count <= 0:
            return


def differences(name: str, sample: Sample) -> Iterator[tuple[str, tuple[int | None, ...] | None]]:
    """Yield the outermost nodes that are wrong. A tensor comes with the sizes that were right."""
    architecture = Architecture(name, sample.config, sample.tensors)
    real = {start for tensor in sample.tensors for start in starts_of(tensor)}
    known = {start for tensor in architecture.parameters for start in starts_of(tensor)}
    known |= {start for path in architecture.unknown for start in starts_of(path)}
    for tensor, wanted in architecture.parameters.items():
        found = sample.tensors.get(tensor)
        if found is None or len(found) != len(wanted):
            yield next((start for start in starts_of(tensor) if start not in real), tensor), None
        elif any(size not in (own, None) for own, size in zip(found, wanted, strict=True)):
            yield tensor, tuple(a if a == b else None for a, b in zip(wanted, found, strict=True))
    for tensor in sample.tensors.keys() - architecture.parameters.keys():
        if architecture.unknown.isdisjoint(starts_of(tensor)):
            yield next((start for start in starts_of(tensor) if start not in known), tensor), None


def give_up(tree: dict[str, Any], path: str, sizes: Any, within_mounts: bool) -> None:
    """Make a node unknown. That of another architecture is left to its own row, if possible."""
    node, words = tree, path.split(".")
    for at, word in enumerate(words):
        if "model(" in node.get("", ""):
            if within_mounts:
                _open(node)
            return
        word = "*" if "*" in node else word
        if at == len(words) - 1:
            break
        if not isinstance(node.get(word), dict):
            node[word] = {"": node.get(word, "...")}
        node = node[word]
    part = node.get(word)
    if word == "*":  # the list has another length
        _open(node)
    elif sizes is None or not isinstance(part, str) or "model(" in part:
        node[word] = "..."
    else:
        node[word] = _with_unknown(part, [size is None for size in sizes])


def _open(node: dict[str, Any]) -> None:
    traits = {name: part for name, part in node.items() if name == "#traits"}
    node.clear()
    node.update({"": "...", **traits})


def _with_unknown(formula: str, are_unknown: list[bool]) -> str:
    tree = ast.parse(formula)
    for sizes in (node.elts for node in ast.walk(tree) if isinstance(node, ast.List)):
        for axis, is_unknown in enumerate(are_unknown[: len(sizes)]):
            if is_unknown:
                sizes[axis] = ast.Name("unknown")
    return ast.unparse(tree)
