"""Makes the table of families: what each module is, and under which name a file holds it.

Each family's models are built on torch's meta device, which allocates nothing. Their modules show
what each tensor is. Their conversion mappings show under which name a file holds it.

The table stays small because it records exceptions. A matrix inside a layer is a linear weight if
its module's own name is in the list `linear`, and a family's row has only what differs from that.
`xlarray/checkpoint/models/families.py` says what the fields of a row mean.
"""

import collections
import json
import re
import sys
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from . import building

_TASKS = (
    "MULTIMODAL_LM IMAGE_TEXT_TO_TEXT SPEECH_SEQ_2_SEQ SEQ_TO_SEQ_CAUSAL_LM MASKED_LM CAUSAL_LM"
)
_SETTINGS = "hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim"
_EXPERT_PARTS = ["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"], ["up_proj", "down_proj"]
_NARROW = 128


class Matrix(NamedTuple):
    """A module with a matrix. Indices in its names are stars."""

    stored: str  # its name in a file
    loaded: str
    role: str


class Survey(NamedTuple):
    matrices: list[Matrix]
    vectors: list[Matrix]  # the other tensors, by their module or their own name
    row: dict[str, Any]
    aliases: dict[str, str]


def starred(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def divided(name: str) -> tuple[str, str]:
    """Split a name into the list of layers and the name within a layer, which may be empty."""
    stem, _, tail = name.partition(".*.")
    return stem, tail


def leaf(name: str) -> str:
    return name.rpartition(".")[2]


def classes_by_family() -> dict[str, list[str]]:
    """List each family's classes with a language model's head, or else its bare model."""
    found = collections.defaultdict(list)
    for task in _TASKS.split():
        for family, name in getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES").items():
            found[family].append(name)
    for family, name in modeling_auto.MODEL_MAPPING_NAMES.items():
        found.setdefault(family, [name if isinstance(name, str) else name[0]])
    return {family: list(dict.fromkeys(names)) for family, names in sorted(found.items())}


def build(family: str, class_name: str) -> Any:
    return building.build(getattr(transformers, class_name), transformers.CONFIG_MAPPING[family]())


def find_towers(model: Any) -> list[str]:
    """Find the largest modules that lie beside the language model."""
    text = model.config.get_text_config()
    inner = [
        name
        for name, module in model.named_modules()
        if isinstance(module, transformers.PreTrainedModel)
        and type(module.config) is type(text) is not type(model.config)
    ]
    towers: list[str] = []
    for name, module in model.named_modules():
        is_apart = not any(is_within(name, own) or is_within(own, name) for own in inner)
        has_linear = any(isinstance(part, torch.nn.Linear) for part in module.modules())
        is_new = not any(is_within(name, tower) for tower in towers)
        if inner and is_apart and has_linear and is_new and leaf(name) != "lm_head":
            towers.append(name)
    return towers


def is_within(name: str, parent: str) -> bool:
    return not parent or f"{name}.".startswith(f"{parent}.")


def role_of(model: Any, name: str, is_rearranged: bool) -> str:
    module = model.get_submodule(name)
    if isinstance(module, Conv1D):
        return "transposed"
    if not isinstance(module, torch.nn.Linear):
        return "other"
    if type(module) is not torch.nn.Linear or is_rearranged:
        return "custom"
    short, long = sorted(module.weight.shape)
    is_narrow = short < _NARROW and (16 * short <= long or 4 * long < _NARROW)
    always_f32 = model._keep_in_fp32_modules_strict or ()
    is_precise = any(f".{part}." in f".{name}.weight." for part in always_f32)
    return "gate" if is_narrow or is_precise else "linear"


class Loader:
    """Tells which parameter a file's tensor becomes."""

    def __init__(self, model: Any) -> None:
        self.model, self.parameters = model, model.state_dict()
        mapping = get_model_conversion_mapping(model)
        self._renamings = [one for one in mapping if isinstance(one, loading.WeightRenaming)]
        self._converters = [one for one in mapping if isinstance(one, loading.WeightConverter)]

    def stored_names(self) -> list[str]:
        """List the tensors' names in a file, each for the first layer that has it."""
        first = {starred(name): name for name in reversed(self.parameters)}
        values = {name: self.parameters[name].data for name in first.values()}
        stored = loading.revert_weight_conversion(self.model, values)
        return list({starred(name): name for name in reversed(stored)}.values())

    def target(self, stored: str) -> tuple[str | None, bool]:
        """Return the parameter that a tensor fills, and whether its values are rearranged."""
        name, converter = loading.rename_source_key(
            stored, self._renamings, self._converters, self.model.base_model_prefix, self.parameters
        )
        return name if name in self.parameters else None, converter is not None


def describe_experts(loader: Loader, stored: str, loaded: str) -> dict[str, Any]:
    """Describe a family's experts. `stored` is a file's name for part of the stack `loaded`."""
    module = loader.model.get_submodule(loaded.rpartition(".")[0])
    found: dict[str, Any] = {}
    patch = MODULES_TO_PATCH_FOR_QUANTIZATION.get(type(module).__name__)
    group = re.sub(r"(\.experts)\..*", r"\1", stored)
    for parts in _EXPERT_PARTS:
        targets = [loader.target(f"{group}.0.{part}.weight") for part in parts]
        if all(name and is_stacked for name, is_stacked in targets):
            found.setdefault("parts", parts)
    if patch and "compressed-tensors" in patch["quantization_methods"]:
        found |= {"parts": _EXPERT_PARTS[0], "only_for": "compressed-tensors", "transposed": True}
    if getattr(module, "is_transposed", False):
        found["transposed"] = True
    if not getattr(module, "is_concatenated", True):
        found["interleaved"] = True
    return found


def survey(model: Any) -> Survey:
    loader, towers, matrices, vectors = Loader(model), find_towers(model), [], []
    row: dict[str, Any] = {"towers": set(map(starred, towers))}
    for stored in loader.stored_names():
        loaded, is_rearranged = loader.target(stored)
        if loaded is None:
            continue
        module, parameter = loaded.rpartition(".")[::2]
        old, new = starred(stored.rpartition(".")[0]), starred(module)
        if tower := next((name for name in towers if is_within(loaded, name)), None):
            row["towers"].add(stored_tower(old, new, tower))
        elif loader.parameters[loaded].ndim == 3 and module.endswith(".experts"):
            row["experts"] = describe_experts(loader, stored, loaded)
            matrices.append(Matrix(re.sub(r"(\.experts)\..*", r"\1", old), new, "experts"))
        elif parameter == "weight" and loader.parameters[loaded].ndim == 2:
            matrices.append(Matrix(old, new, role_of(model, module, is_rearranged)))
        elif parameter in ("weight", "bias"):
            vectors.append(Matrix(old, new, "other"))
        else:
            vectors.append(Matrix(starred(stored), starred(loaded), "other"))
    row["unstored"] = unstored_modules(
        model, {m.loaded for m in matrices if m.role != "custom"}, towers
    )
    names = model.config.get_text_config().attribute_map
    return Survey(matrices, vectors, row, {names[key]: key for key in _SETTINGS if key in names})


def unstored_modules(model: Any, stored: set[str], towers: list[str]) -> set[str]:
    """Find the linear modules that are tied, or cut out of a file's tensor on loading."""
    found = set()
    for name, module in model.named_modules():
        if type(module) is torch.nn.Linear and not any(is_within(name, one) for one in towers):
            if tail := divided(starred(name))[1]:
                if starred(name) not in stored and "*" not in tail:
                    found.add(f"*.{tail}")
            elif f"{name}.weight" in model.all_tied_weights_keys or starred(name) not in stored:
                found.add(name)
    return found - {"lm_head"}


def stored_tower(stored: str, loaded: str, tower: str) -> str:
    """Return the start of a file's name that stands for this tower."""
    words, own = stored.split("."), leaf(tower)
    if own in words:
        return ".".join(words[: words.index(own) + 1])
    depth = len(words) - (loaded.count(".") - tower.count("."))
    return divided(".".join(words[: max(depth, 2 if words[0] == "model" else 1)]))[0]


def shortest_renames(pairs: set[tuple[str, str]], is_reversible: bool = False) -> dict[str, str]:
    """Find starts of names and their replacements, so that the longest start decides rightly."""
    renames: dict[str, str] = {}
    for old, new in sorted(pair for pair in pairs if pair[0] != pair[1]):
        while "." in old and "." in new and leaf(old) == leaf(new):
            start, other = old.rpartition(".")[0], new.rpartition(".")[0]
            forwards = (b == other + a[len(start) :] for a, b in pairs if is_within(a, start))
            backwards = (a == start + b[len(other) :] for a, b in pairs if is_within(b, other))
            if not all(forwards) or (is_reversible and not all(backwards)):
                break
            old, new = start, other
        renames[old] = new
    return renames


def family_row(surveys: list[Survey], prefix: str, usual: dict[str, str]) -> dict[str, Any]:
    """Make a family's row. `usual` has each module's role in most families, by its own name."""
    matrices = {matrix for one in surveys for matrix in one.matrices}
    roles = {}
    for stored, loaded, role in sorted(matrices):
        for tail in filter(None, (divided(stored)[1], divided(loaded)[1])):
            # What is narrow in most families, servers build unquantised in the others too.
            expected = usual.get(leaf(tail), "other")
            if role not in ("experts", expected) and expected != "gate":
                roles[tail] = role
    # Loaded names matter for linear modules, and for all that stands beside experts.
    blocks = [m.loaded.removesuffix(".experts") for m in matrices if m.role == "experts"]
    everything = matrices.union(*(one.vectors for one in surveys))
    wanted = (
        m for m in everything if m.role != "other" or any(is_within(m.loaded, b) for b in blocks)
    )
    named = [(divided(matrix.stored), divided(matrix.loaded)) for matrix in wanted]
    renames = shortest_renames({(old[0], new[0]) for old, new in named})
    tails = shortest_renames(
        {(old[1], new[1]) for old, new in named if old[1] and new[1]}, bool(blocks)
    )
    towers = {name for one in surveys for name in one.row["towers"]}
    towers = {name for name in towers if not any(is_within(m.stored, name) for m in matrices)}
    towers = {name.removeprefix(f"{prefix}.") for name in towers}
    row = {
        "towers": sorted(n for n in towers if not any(is_within(n, t) for t in towers - {n})),
        "unstored": sorted(set().union(*(one.row["unstored"] for one in surveys))),
        "roles": roles,
        "renames": renames | {f"*.{old}": f"*.{new}" for old, new in tails.items()},
        "experts": next((one.row["experts"] for one in surveys if "experts" in one.row), None),
    }
    return {key: value for key, value in row.items() if value}


def make_table(families: dict[str, list[str]]) -> dict[str, Any]:
    surveys, prefixes = collections.defaultdict(list), {}
    for family, names in families.items():
        for name in names:
            try:
                model = build(family, name)
                found = survey(model)
            except Exception as error:
                print(f"left out {name}: {error!r:.100}", file=sys.stderr)
                continue
            surveys[family].append(found)
            prefixes.setdefault(family, model.base_model_prefix)

    votes = collections.defaultdict(collections.Counter)
    for own in surveys.values():
        for name, role in {(leaf(divided(m.stored)[1]), m.role) for s in own for m in s.matrices}:
            votes[name][role] += 1
    usual = {name: max(sorted(roles), key=roles.get) for name, roles in votes.items()}
    usual = {n: role for n, role in usual.items() if role in ("linear", "gate") and n.strip("*")}

    rows = collections.defaultdict(list)
    for family, own in surveys.items():
        rows[json.dumps(family_row(own, prefixes[family], usual))].append(family)
    aliases = {pair for own in surveys.values() for one in own for pair in one.aliases.items()}
    return {
        "transformers": transformers.__version__,
        "settings": {key: sorted({a for a, k in aliases if k == key} - {key}) for key in _SETTINGS},
        "linear": sorted(name for name, role in usual.items() if role == "linear"),
        "gates": sorted(name for name, role in usual.items() if role == "gate"),
        "prefixes": {family: prefix for family, prefix in prefixes.items() if prefix != "model"},
        "families": [{"types": types, **json.loads(row)} for row, types in rows.items()],
    }


def table_lines(table: dict[str, Any]) -> Iterator[str]:
    """Yield the table as JSON, with each field on lines of its own."""

    def field(key: str, value: Any, indent: str) -> str:
        text = json.dumps({key: value})[1:-1].replace('": ', '":\0')
        options = {"break_long_words": False, "break_on_hyphens": False}
        lines = textwrap.wrap(text, 100, initial_indent=indent, **options)
        return f"\n{indent}  ".join(lines).replace("\0", " ")

    yield "{"
    yield from (field(key, table[key], "") + "," for key in table if key != "families")
    yield '"families": ['
    rows = (",\n".join(field(*pair, " ") for pair in row.items()) for row in table["families"])
    yield ",\n".join("{" + row[1:] + "}" for row in rows)
    yield "]}"
