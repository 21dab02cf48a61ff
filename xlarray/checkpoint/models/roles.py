"""What each matrix of a model is for. Its family tells, or else only its name does."""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from typing import Any

from xlarray.checkpoint.arrays import read_numbers
from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.families import (
    Family,
    at_first_index,
    family_of,
    is_within,
    starred,
    table,
)
from xlarray.checkpoint.models.llama_cpp.families import FAMILIES
from xlarray.checkpoint.naming import naming_tensor, warn
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

# With the layer's experts, and which of their matrices it is.
STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|up_proj|down_proj)")
SEPARATE = re.compile(r"(.*\.experts)\.([0-9]{1,9})\.(\w+)\.weight")


class Role(StrEnum):
    LINEAR = "linear"  # a plain nn.Linear in a layer of the language model
    EXPERTS = "experts"  # stacked
    GATE = "gate"  # a router, or another narrow module
    TOWER = "tower"  # of vision or sound, or its projector
    TRANSPOSED = "transposed"  # stored with inputs first, as by GPT-2
    CUSTOM = "custom"  # of a class of the family's own, or rearranged on loading
    STRANGE = "strange"  # in a layer, but not known to its family
    OTHER = "other"  # such as an embedding, a head or a norm


_OF_LAYERS = Role.LINEAR, Role.EXPERTS, Role.TRANSPOSED, Role.CUSTOM


def is_idle_bias(name: str, tensor: Node) -> bool:
    """Tell whether it is a bias of zeros, which takes reading it."""
    is_bias = name.endswith(".bias") and len(tensor.dimensions) == 1 and tensor.size > 0
    return is_bias and not read_numbers(tensor, PrimitiveType.F32).any()


class Model:
    """A checkpoint's tensors under the names of its result, and its family."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.config: Mapping[str, Any] = checkpoint.config or checkpoint.origin.nearest_config
        self._checkpoint, known = checkpoint, family_of(self.config)
        self.family = known or Family()
        self.doubt: str | None = None  # why names had to tell
        self.roles = self._find_roles(is_known=True) if known else {}
        if not any(role in _OF_LAYERS for role in self.roles.values()):
            self.family, self.doubt = Family(), self._reason_to_guess(known)
            self.roles = self._find_roles(is_known=False)
        self._lacks_prefix = not any(
            is_within(self.family.loaded_name(checkpoint.name_of(key)), self.family.prefix)
            for key in checkpoint.tensors
        )

    @property
    def type(self) -> str:
        return brief(self.config.get("model_type"))

    @property
    def is_of_diffusers(self) -> bool:
        return conventions.is_of_diffusers(self.config)

    @property
    def is_described(self) -> bool:
        """Tell whether a config names a family, by which a loader could build the model."""
        return conventions.names_family(self.config)

    def lacks_bias(self, key: str) -> bool:
        """Tell whether the module of this bias is known to have none."""
        family = FAMILIES.get(str(self.config.get("model_type")))
        module = conventions.module_of(self.name_of(key)).rpartition(".")[2]
        return family is not None and not family.has_bias(module, self.config)

    def is_of(self, families: str) -> bool:
        """Tell whether a regular expression matches the start of its or its text's `model_type`."""
        configs = self.config, self.config.get("text_config")
        types = (str(one.get("model_type")) for one in configs if isinstance(one, Mapping))
        return any(re.match(families, name) for name in types)

    def name_of(self, key: str) -> str:
        return self._checkpoint.name_of(key)

    def dimensions(self, key: str) -> tuple[int, ...]:
        return self._checkpoint.tensors[key].dimensions

    def matrices_called(self, module: str) -> Mapping[str, str]:
        """Give the keys of the weights of all modules with this last name, by their parents."""
        return self._matrices.get(module, {})

    def matrices_matching(self, modules: str) -> Iterator[str]:
        """Give the keys of the weights of the modules whose names end in a regular expression."""
        pattern = re.compile(rf"\.({modules})\.weight$")
        return (key for key in self.roles if pattern.search(self.name_of(key)))

    @functools.cached_property
    def _matrices(self) -> Mapping[str, Mapping[str, str]]:
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for key in self.roles:
            if (name := self.name_of(key)).endswith(".weight") and len(self.dimensions(key)) == 2:
                parent, _, own = name.removesuffix(".weight").rpartition(".")
                found[own][parent] = key
        return found

    @functools.cached_property
    def separate_experts(self) -> Mapping[str, Sequence[str]]:
        """Give the keys of their matrices, by the module that holds a layer's experts."""
        found: dict[str, list[str]] = defaultdict(list)
        for key, role in self.roles.items():
            if role is Role.LINEAR and (match := SEPARATE.fullmatch(self.name_of(key))):
                found[match[1]].append(key)
        return found

    @functools.cached_property
    def stacked_experts(self) -> Mapping[str, Sequence[str]]:
        """Give the keys of the stacks, by the module that holds a layer's experts."""
        found: dict[str, list[str]] = defaultdict(list)
        for key, role in self.roles.items():
            if role is Role.EXPERTS:
                stack = self.stack_of(key)
                found[stack[0] if stack else self.name_of(key)].append(key)
        return found

    @property
    def expert_parts(self) -> Sequence[str]:
        return self.family.experts.parts or conventions.EXPERT_PARTS

    def stack_of(self, key: str) -> tuple[str, str] | None:
        """Give the module of a tensor of stacked experts, and which of their matrices it is."""
        if match := STACKED.fullmatch(name := self.name_of(key)):
            return match[1], match[2]
        parent, _, own = conventions.module_of(name).rpartition(".")
        stack = conventions.OLDER_STACKS.get(own)
        return (f"{parent}.experts", stack) if stack else None

    def has_experts_inputs_first(self, key: str) -> bool:
        """Tell it of stacked experts by their dimensions, since Qwen3-VL's files have either."""
        module, _ = self.stack_of(key) or ("", "")
        stacks = {
            self.stack_of(k): self.dimensions(k) for k in self.stacked_experts.get(module, ())
        }
        both, down = stacks.get((module, "gate_up_proj")), stacks.get((module, "down_proj"))
        if not (both and down):
            return self.family.experts.transposed
        return both[1:] == (down[2], 2 * down[1])

    def loaded_names(self, module: str) -> set[str]:
        """Under which loaders know it. vLLM goes by a file's names, transformers by its own."""
        names = {module, self.family.loaded_name(module)}
        if self._lacks_prefix and self.family.prefix and not self.doubt:
            names |= {f"{self.family.prefix}.{name}" for name in names}
        return names

    def loaded_towers(self) -> list[str]:
        """Those of the family. Their modules may have other names in a file, or be tied."""
        prefixes = {"", f"{self.family.prefix}.".lstrip(".")}
        return [prefix + tower for tower in self.family.towers for prefix in prefixes]

    def unstored_modules(self) -> set[str]:
        """The linear modules of the loaded model that are tied, or cut out of another's tensor."""
        found = {"lm_head", *(name for name in self.family.unstored if not name.startswith("*."))}
        tails = [name.removeprefix("*.") for name in self.family.unstored if name not in found]
        for key in self.roles if tails else ():
            for name in self.loaded_names(self._checkpoint.name_of(key)):
                stem, index, _ = at_first_index(name)
                found |= {f"{stem}.{index}.{tail}" for tail in tails if index}
        return found

    def of_vocabulary(self, is_named_so: Callable[[str], bool]) -> list[str]:
        """The keys of the embedding, or of the head and its bias."""
        names = {key: self._checkpoint.name_of(key) for key in self._checkpoint.tensors}
        outside = (key for key, name in names.items() if not at_first_index(name)[1])
        return [k for k in outside if is_named_so(names[k]) and self.roles.get(k) is not Role.TOWER]

    def warn_of_misfits(self) -> None:
        """For a config that was not saved with these tensors."""
        if self.doubt and family_of(self.config):
            warn(f"{self.doubt}; --rename can change them")
        elif not self.doubt and (keys := self._misfits()):
            family, example = self.family, self._checkpoint.name_of(keys[0])
            start = f"{family.prefix}.{family.layers[0]}.0".lstrip(".")
            warn(
                f"{len(keys):,} names do not fit the family {self.type}, such as {brief(example)}, "
                f"where its first layer is {brief(start)}; --only and --rename can mend that"
            )

    def _misfits(self) -> list[str]:
        """The keys of the matrices in layers that the family does not have."""
        found = []
        for key, role in self.roles.items():
            stem, index, _ = at_first_index(self._checkpoint.name_of(key))
            is_elsewhere = index and self.family.without_prefix(stem) not in self.family.layers
            if role is Role.STRANGE or (is_elsewhere and role is not Role.TOWER):
                found.append(key)
        return found

    def _reason_to_guess(self, family: Family | None) -> str:
        if family:
            return f"the tensors' names do not fit the family {self.type}"
        if "model_type" in self.config:
            return f"the family {self.type} is not known (as of transformers {table().version})"
        if conventions.names_family(self.config):
            return f"{CONFIG} has no model_type"
        return f"there is no {CONFIG} that names the model's family"

    def _find_roles(self, is_known: bool) -> dict[str, Role]:
        """For the tensors that have two axes or more."""
        roles, named_towers = {}, []
        for key, tensor in self._checkpoint.tensors.items():
            with naming_tensor(key):
                rank = len(tensor.dimensions)  # which refuses a weight that makes no sense
            if rank >= 2:
                name = self._checkpoint.name_of(key)
                roles[key] = self._role(name, rank, is_known)
                if not is_known and not conventions.may_be_linear(conventions.module_of(key)):
                    roles[key] = Role.OTHER
                if conventions.is_in_tower(name):
                    named_towers.append(key)
        # A model that is all of vision has no tower.
        with_towers = roles | dict.fromkeys(named_towers, Role.TOWER)
        has_more = any(role in (*_OF_LAYERS, Role.STRANGE) for role in with_towers.values())
        return with_towers if has_more else roles

    def _role(self, name: str, rank: int, is_known: bool) -> Role:
        family, (module, _, parameter) = self.family, name.rpartition(".")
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
