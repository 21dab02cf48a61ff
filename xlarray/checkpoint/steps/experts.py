"""transformers' two forms of a mixture of experts.

Stacked, a layer has `gate_up_proj` and `down_proj`, which are `stack(concatenate(gate, up))` and
`stack(down)`. Separate, each expert has linear modules of its own. Some families also have other
names for the block around them in each form. The parts of a quantised weight are treated alike.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.conventions import SEPARATE
from xlarray.checkpoint.models.families import shows_inputs_first
from xlarray.checkpoint.models.loading import has_separate_experts_only_in_servers
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.schemes.weights import Weight
from xlarray.checkpoint.steps.selection import renamed_to
from xlarray.checkpoint.steps.transposition import transposed
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import concatenated, reshaped, sliced, stacked
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box

FORMS = "stacked", "separate"
_MOST_EXPERTS = 1 << 16


class _Regrouped(NamedTuple):
    tensor: Node
    sources: Sequence[str]  # the keys that it is made of


def to_form(checkpoint: Checkpoint, form: str, for_quantizing: bool) -> Checkpoint:
    model = Model(checkpoint)
    stacked = [key for key, role in model.roles.items() if role is Role.EXPERTS]
    keys = [key for key in model.roles if SEPARATE.fullmatch(checkpoint.name_of(key))]
    if not (stacked or keys):
        raise InvalidValueError("this checkpoint has no experts")
    if model.doubt:
        raise InvalidValueError(f"{model.doubt}, and the forms of experts depend on it")
    if form == "stacked" and for_quantizing and model.family.experts.parts:
        raise InvalidValueError(
            "loaders take quantised experts only separate; leave out --experts stacked"
        )
    if (form == "stacked" and not keys) or (form == "separate" and not stacked):
        return checkpoint
    experts = model.family.experts
    is_for_loaders = experts.only_for is None or for_quantizing or checkpoint.quantization
    if not experts.parts or (form == "separate" and not is_for_loaders):
        raise InvalidValueError(f"transformers has only one form of the experts of {model.type}")
    if form == "separate":
        return separate(checkpoint, model, stacked)
    return stack(checkpoint, model, keys)


def separated_like(checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
    """Separate the experts that the other checkpoint has separate, as quantising may leave them."""
    if not any(map(SEPARATE.fullmatch, other.tensors)):
        return checkpoint
    model = Model(checkpoint)
    stacked = [k for k, role in model.roles.items() if role is Role.EXPERTS]
    keys = [key for key in stacked if key not in other.tensors]
    has_both_forms = model.family.experts.parts or has_separate_experts_only_in_servers(model)
    return separate(checkpoint, model, keys) if keys and has_both_forms else checkpoint


def stacked_again(checkpoint: Checkpoint) -> Checkpoint:
    """Stack the experts that only quantising made separate, unless some are left out."""
    if not (checkpoint.config and any(map(SEPARATE.fullmatch, checkpoint.tensors))):
        return checkpoint
    if not has_separate_experts_only_in_servers(model := Model(checkpoint)):
        return checkpoint
    gone = (key for key in checkpoint.sources if key not in checkpoint.tensors)
    parted = {match[1] for key in gone if (match := SEPARATE.fullmatch(key))}
    groups = model.separate_experts.values()
    keys = [key for own in groups for key in own if key.rsplit(".", 3)[0] not in parted]
    return stack(checkpoint, model, keys) if keys else checkpoint


def _block_names(model: Model, rename: Callable[[str], str]) -> Callable[[str], str]:
    """Return `rename`, or the identity unless transformers has both forms of these experts."""
    return rename if model.family.experts.parts else str


def _modules(model: Model) -> dict[str, Sequence[str]]:
    """Map the name of each stacked tensor to the modules of an expert that it joins."""
    *first, down = model.expert_parts
    return {"gate_up_proj" if len(first) == 2 else "up_proj": first, "down_proj": [down]}


def separate(checkpoint: Checkpoint, model: Model, keys: Collection[str]) -> Checkpoint:
    new, modules, rename = {}, _modules(model), _block_names(model, model.family.stored_name)
    for key in keys:
        tensor, (group, which) = checkpoint.tensors[key], model.stack_of(key) or ("", "")
        with naming_tensor(key):
            if which not in modules or not 0 < tensor.dimensions[0] <= _MOST_EXPERTS:
                raise InvalidValueError(f"it is not stacked as the experts of {model.type} are")
            if _has_inputs_first(model, key):
                tensor = transposed(key, tensor)
            group, count = rename(group), len(modules[which])
            for expert in range(tensor.dimensions[0]):
                for index, module in enumerate(modules[which]):
                    part = _share(tensor, expert, index, count)
                    new[f"{group}.{expert}.{module}.weight"] = _Regrouped(part, [key])
    return _replaced(checkpoint, new, rename, "separate into experts")


def _has_inputs_first(model: Model, key: str) -> bool:
    """Tell a stack's order of axes, and refuse a layer whose stacks fit neither order."""
    gate_up, down = model.gate_up_and_down(key)
    if gate_up and down and shows_inputs_first(gate_up, down) is None:
        raise InvalidValueError(
            f"its layer's gate_up_proj is {list(gate_up)} and its down_proj is {list(down)}, which "
            f"fit neither [E, 2I, H] and [E, H, I] nor [E, H, 2I] and [E, I, H]"
        )
    return model.family.experts.has_inputs_first(gate_up, down)


def _share(tensor: Node, expert: int, index: int, count: int) -> Node:
    """Return one of `count` equal shares of an expert's rows."""
    if isinstance(tensor, Weight):
        _check_rows(tensor, tensor.dimensions[1] // count if count > 1 else 0)
        return _part_by_part([tensor], lambda parts: _share(parts[0], expert, index, count))
    _, rows, columns = tensor.dimensions
    if rows % count:
        raise InvalidValueError(f"it is {tensor.shape}, so gate and up cannot have half each")
    share = sliced(tensor, Box((expert, index * rows // count, 0), (1, rows // count, columns)))
    return reshaped(share, share.dimensions[1:])


def stack(checkpoint: Checkpoint, model: Model, keys: Collection[str]) -> Checkpoint:
    groups: dict[str, dict[tuple[int, str], str]] = defaultdict(dict)
    for key in keys:
        match = SEPARATE.fullmatch(checkpoint.name_of(key))
        if match and match[3] in model.expert_parts:
            groups[match[1]][int(match[2]), match[3]] = key
    new, rename = {}, _block_names(model, model.family.loaded_name)
    for group, found in groups.items():
        count = max(expert for expert, _ in found) + 1
        for stack, modules in _modules(model).items():
            wanted = ((expert, module) for expert in range(count) for module in modules)
            if missing := next((pair for pair in wanted if pair not in found), None):
                name = f"{group}.{missing[0]}.{missing[1]}.weight"
                raise InvalidValueError(f"experts cannot be stacked without {brief(name)}")
            sources = [found[expert, module] for expert in range(count) for module in modules]
            with naming_tensor(sources[0]):
                tensor = _stacked([checkpoint.tensors[key] for key in sources], len(modules))
                if model.family.experts.transposed:
                    tensor = transposed(sources[0], tensor)
            new[f"{rename(group)}.{stack}"] = _Regrouped(tensor, sources)
    return _replaced(checkpoint, new, rename, "stack with the other experts")


def _stacked(tensors: Sequence[Node], count: int) -> Node:
    """Stack experts, each of which is the concatenation of `count` tensors in a row."""
    forms = {(type(one), *one.parts) if isinstance(one, Weight) else () for one in tensors}
    if len(forms) > 1 or len({one.shape for one in tensors}) > 1:
        raise InvalidValueError("the experts that it is stacked with have other types or shapes")
    if weights := [one for one in tensors if isinstance(one, Weight)]:
        _check_rows(weights[0], weights[0].dimensions[0] if count > 1 else 0)
        return _part_by_part(weights, lambda parts: _stacked(parts, count))
    experts = (concatenated(tensors[at : at + count], 0) for at in range(0, len(tensors), count))
    return stacked(list(experts))


def _check_rows(weight: Weight, edge: int) -> None:
    """Refuse unless each part has separate rows for gate and for up, which meet at `edge`."""
    rank, structure = len(weight.dimensions), weight.structure
    for part in weight.parts.keys() - {structure.sizes}:
        rows = structure.axes.get(part, (None,) * rank)[-2]
        is_matrix = len(weight.parts[part].dimensions) == rank
        if not (is_matrix and rows and rows.number == rank - 2 and edge % rows.extent == 0):
            raise InvalidValueError(
                f"its {part} has no rows of its own for each matrix of each expert, so it has no "
                f"other form; add --dequantize"
            )


def _part_by_part(weights: Sequence[Weight], change: Callable[[list[Node]], Node]) -> Weight:
    first, sizes = weights[0], weights[0].structure.sizes
    parts = {p: change([one.parts[p] for one in weights]) for p in first.parts if p != sizes}
    if sizes:
        dimensions = *next(iter(parts.values())).dimensions[:-1], first.dimensions[-1]
        parts[sizes] = Source.of_numbers(
            np.array(dimensions, first.parts[sizes].element_type.dtype)
        )
    return replace(first, parts=parts)


def _replaced(
    checkpoint: Checkpoint, new: Mapping[str, _Regrouped], rename: Callable[[str], str], action: str
) -> Checkpoint:
    """Put new tensors, named by their keys, in place of their sources. Rename their block too."""
    old = {key for one in new.values() for key in one.sources}
    blocks = {checkpoint.name_of(key).rpartition(".experts.")[0] for key in old}
    names = {}
    for key in checkpoint.tensors.keys() - old:
        name = checkpoint.name_of(key)
        words = name.split(".")
        if any(".".join(words[:at]) in blocks for at in range(len(words))):
            names[key] = rename(name)
    if taken := next((key for key in new if key in checkpoint.tensors), None):
        raise InvalidValueError(f"{brief(taken)} is there already, beside its other form")

    sources, types, actions = dict(checkpoint.sources), {}, dict(checkpoint.actions)
    for key, (_, made_of) in new.items():
        sources[key] = tuple(name for own in made_of for name in checkpoint.sources_of(own))
        actions[key] = *checkpoint.actions.get(made_of[0], ()), action
        actions |= dict.fromkeys(sources[key][1:], (action,))
        if noted := [checkpoint.types[own] for own in made_of if own in checkpoint.types]:
            types[key] = noted[0]
    checkpoint = renamed_to(
        checkpoint, {k: n for k, n in names.items() if n != checkpoint.name_of(k)}
    )
    return replace(
        checkpoint,
        tensors={key: one for key, one in checkpoint.tensors.items() if key not in old}
        | {key: one.tensor for key, one in new.items()},
        types={key: kind for key, kind in checkpoint.types.items() if key not in old} | types,
        sources=sources,
        actions=actions,
        is_rearranged=True,
    )
