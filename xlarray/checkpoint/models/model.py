"""The *model*: a checkpoint's tensors, with all that its config and the tables tell of them.

Two generated tables stand behind it. `families.py` says what each module is for, and
`architectures.py` which parameters the loader makes of the config. Each answer is worked out when
it is first needed.
"""

from __future__ import annotations

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint
from xlarray.checkpoint.models import conventions
from xlarray.checkpoint.models.architectures import Architecture, possible_architectures, starts_of
from xlarray.checkpoint.models.conventions import SEPARATE, STACKED
from xlarray.checkpoint.models.families import Family, at_first_index, family_of, is_within, table
from xlarray.checkpoint.models.fit import Fit, Stored, best_fit
from xlarray.checkpoint.models.heads import Attention, attentions_by_module, declared_attentions
from xlarray.checkpoint.models.roles import OF_LAYERS, Role, find_roles
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class Model:
    """A model is a view of a checkpoint.

    Its methods take and return keys, and go by the names that the tensors have in the result.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.config: Mapping[str, Any] = checkpoint.config or checkpoint.origin.nearest_config

    @property
    def family(self) -> Family:
        return self._recognised[0] or Family()

    @property
    def roles(self) -> Mapping[str, Role]:
        return self._recognised[1]

    @property
    def doubt(self) -> str | None:
        """Say why the roles come from names alone, if they do."""
        if self._recognised[0]:
            return None
        if family_of(self.config):
            return f"the tensors' names do not fit the family {self.type}"
        if "model_type" in self.config:
            return f"the family {self.type} is not known (as of transformers {table().version})"
        if conventions.names_family(self.config):
            return f"{CONFIG} has no model_type"
        return f"there is no {CONFIG} that names the model's family"

    @functools.cached_property
    def _recognised(self) -> tuple[Family | None, Mapping[str, Role]]:
        if family := family_of(self.config):
            roles = find_roles(self.checkpoint, family)
            if any(role in OF_LAYERS for role in roles.values()):
                return family, roles
        return None, find_roles(self.checkpoint, None)

    @functools.cached_property
    def keys(self) -> Mapping[str, str]:
        """Map each tensor's name to its key."""
        return {self.name_of(key): key for key in self.checkpoint.tensors}

    @functools.cached_property
    def stored(self) -> Mapping[str, Stored]:
        """Return the tensors as a loader finds them, by name."""
        return {name: Stored.of(self.checkpoint.tensors[key]) for name, key in self.keys.items()}

    @functools.cached_property
    def fit(self) -> Fit | None:
        """Match the tensors with the config's architecture, if the table has that."""
        return best_fit(self.config, self.stored) if "model_type" in self.config else None

    def key_of(self, parameter: str) -> str | None:
        """Find the one tensor that is loaded as this parameter, with its values as they are."""
        match self.fit.sources.get(parameter) if self.fit else None:
            case [name] if self.fit and self.fit.routes[name].conversion is None:
                return self.keys[name]
        return None

    @property
    def tied_keys(self) -> Iterator[list[str]]:
        """Yield each group of tensors of which the loaded model has only one."""
        for group in self.fit.ties if self.fit else ():
            if keys := [key for parameter in group if (key := self.key_of(parameter))]:
                yield keys

    def attentions(self, key: str) -> Sequence[Attention]:
        """Return the heads of a tensor's attention, or else all that the config declares."""
        route = self.fit.routes.get(self.name_of(key)) if self.fit else None
        modules = starts_of(route.parameters[0]) if route else ()
        own = [self._attentions[module] for module in modules if module in self._attentions]
        return own[-1:] or self._declared_attentions

    @functools.cached_property
    def _attentions(self) -> Mapping[str, Attention]:
        assert self.fit
        return attentions_by_module(self.fit.architecture, self._declared_attentions)

    @functools.cached_property
    def _declared_attentions(self) -> Sequence[Attention]:
        return list(declared_attentions(self.config))

    def kept_in_f32(self, model_type: PrimitiveType) -> set[str]:
        """Find the tensors that are loaded in f32 although the model has this narrower type."""
        names = possible_architectures(self.config) if "model_type" in self.config else ()
        is_f16 = model_type is PrimitiveType.F16
        patterns = {
            pattern
            for name in names
            for traits in Architecture(name, self.config).traits
            for pattern in (*traits.f32, *(traits.f32_beside_f16 if is_f16 else ()))
        }
        if not (patterns and self.fit):
            return set()
        is_kept = re.compile("|".join(patterns)).search
        loaded = {name: route.parameters[0] for name, route in self.fit.routes.items()}
        return {key for name, key in self.keys.items() if is_kept(loaded.get(name, name))}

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
        name = self.name_of(key)
        weight = f"{conventions.module_of(name)}.weight"
        return self.fit is not None and name in self.fit.unused and weight in self.fit.routes

    def is_of(self, families: str) -> bool:
        """Tell whether a pattern matches the start of the model's or its text's `model_type`."""
        configs = self.config, self.config.get("text_config")
        types = (str(one.get("model_type")) for one in configs if isinstance(one, Mapping))
        return any(re.match(families, name) for name in types)

    def name_of(self, key: str) -> str:
        return self.checkpoint.name_of(key)

    def dimensions(self, key: str) -> tuple[int, ...]:
        return self.checkpoint.tensors[key].dimensions

    def matrices_called(self, module: str) -> Mapping[str, str]:
        """Return the keys of the weights of all modules with this last name, by their parents."""
        return self._matrices.get(module, {})

    def matrices_matching(self, modules: str) -> Iterator[str]:
        """Yield the keys of the weights of the modules whose names end in a regular expression."""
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
        """Return the keys of separate experts' matrices, by the module that holds them."""
        found: dict[str, list[str]] = defaultdict(list)
        for key, role in self.roles.items():
            if role is Role.LINEAR and (match := SEPARATE.fullmatch(self.name_of(key))):
                found[match[1]].append(key)
        return found

    @functools.cached_property
    def stacked_experts(self) -> Mapping[str, Sequence[str]]:
        """Return the keys of the stacks, by the module that holds a layer's experts."""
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
        """Return the module of a tensor of stacked experts, and which of their matrices it is."""
        if match := STACKED.fullmatch(name := self.name_of(key)):
            return match[1], match[2]
        parent, _, own = conventions.module_of(name).rpartition(".")
        stack = conventions.OLDER_STACKS.get(own)
        return (f"{parent}.experts", stack) if stack else None

    def gate_up_and_down(self, key: str) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
        """Return the dimensions of both stacks of this stack's layer, or None for an absent one."""
        module, _ = self.stack_of(key) or ("", "")
        stacks = {
            self.stack_of(k): self.dimensions(k) for k in self.stacked_experts.get(module, ())
        }
        return stacks.get((module, "gate_up_proj")), stacks.get((module, "down_proj"))

    def loaded_names(self, module: str) -> set[str]:
        """Return the loaders' names for a module: vLLM uses a file's, and transformers its own."""
        names = {module, self.family.loaded_name(module)}
        if self._lacks_prefix and self.family.prefix and not self.doubt:
            names |= {f"{self.family.prefix}.{name}" for name in names}
        return names

    def loaded_towers(self) -> list[str]:
        """List the family's towers by their loaded names.

        Their modules may have other names in a file, or be tied.
        """
        prefixes = {"", f"{self.family.prefix}.".lstrip(".")}
        return [prefix + tower for tower in self.family.towers for prefix in prefixes]

    def unstored_modules(self) -> set[str]:
        """Return the loaded linear modules that are tied, or cut out of another's tensor."""
        found = {"lm_head", *(name for name in self.family.unstored if not name.startswith("*."))}
        tails = [name.removeprefix("*.") for name in self.family.unstored if name not in found]
        for key in self.roles if tails else ():
            for name in self.loaded_names(self.checkpoint.name_of(key)):
                stem, index, _ = at_first_index(name)
                found |= {f"{stem}.{index}.{tail}" for tail in tails if index}
        return found

    def of_vocabulary(self, is_named_so: Callable[[str], bool]) -> list[str]:
        """Return the keys of the embedding, or of the head and its bias."""
        names = {key: self.checkpoint.name_of(key) for key in self.checkpoint.tensors}
        outside = (key for key, name in names.items() if not at_first_index(name)[1])
        return [k for k in outside if is_named_so(names[k]) and self.roles.get(k) is not Role.TOWER]

    @functools.cached_property
    def _lacks_prefix(self) -> bool:
        names = map(self.family.loaded_name, self.keys)
        return not any(is_within(name, self.family.prefix) for name in names)
