"""Finds what each matrix of a model is for, by its family or else by its name."""

from enum import StrEnum

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.families import Family, at_first_index, is_within, starred, table
from xlarray.naming import naming_tensor


class Role(StrEnum):
    LINEAR = "linear"  # a plain nn.Linear in a layer of the language model
    EXPERTS = "experts"  # stacked
    GATE = "gate"  # a router, or another narrow module
    TOWER = "tower"  # of vision or sound, or its projector
    TRANSPOSED = "transposed"  # stored with inputs first, as by GPT-2
    CUSTOM = "custom"  # of a class of the family's own, or rearranged on loading
    STRANGE = "strange"  # in a layer, but not known to its family
    OTHER = "other"  # such as an embedding, a head or a norm


OF_LAYERS = Role.LINEAR, Role.EXPERTS, Role.TRANSPOSED, Role.CUSTOM


def find_roles(checkpoint: Checkpoint, family: Family | None) -> dict[str, Role]:
    """Return the role of each tensor that has two axes or more, by key."""
    roles, named_towers = {}, []
    for key, tensor in checkpoint.tensors.items():
        with naming_tensor(key):
            rank = len(tensor.dimensions)  # which refuses a weight that makes no sense
        if rank >= 2:
            name = checkpoint.name_of(key)
            roles[key] = _role(name, rank, family or Family(), is_known=family is not None)
            if family is None and not conventions.may_be_linear(conventions.module_of(key)):
                roles[key] = Role.OTHER
            if conventions.is_in_tower(name):
                named_towers.append(key)
    # A model that is all of vision has no tower.
    with_towers = roles | dict.fromkeys(named_towers, Role.TOWER)
    has_more = any(role in (*OF_LAYERS, Role.STRANGE) for role in with_towers.values())
    return with_towers if has_more else roles


def _role(name: str, rank: int, family: Family, is_known: bool) -> Role:
    module, _, parameter = name.rpartition(".")
    tail, own = starred(at_first_index(module)[2]), module.rpartition(".")[2]
    if any(is_within(starred(family.without_prefix(name)), tower) for tower in family.towers):
        return Role.TOWER
    if rank == 3 and ".experts." in family.loaded_name(name):
        return Role.EXPERTS
    if rank != 2 or parameter != "weight" or (is_known and not tail):
        return Role.OTHER
    if conventions.is_gate(module):
        return Role.GATE
    if tail in family.roles:
        return Role(family.roles[tail])
    if own in conventions.CONV1D and Role.TRANSPOSED in family.roles.values():
        return Role.TRANSPOSED  # of a cross-attention, which the table's models lack
    if own in table().gates:
        return Role.GATE
    if is_known and own in table().linear:
        return Role.LINEAR
    if not conventions.may_be_linear(module):
        return Role.OTHER
    return Role.STRANGE if is_known else Role.LINEAR
