"""Makes the table of architectures: each one's tensors, and how its files and config are read.

`xlarray/checkpoint/models/architectures.py` says what the table's fields mean.
"""

import collections
import copy
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import transformers
from transformers import PreTrainedConfig, configuration_utils
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from . import tracing
from .exploring import Exploration

_PLAIN_RENAMINGS = (
    loading.WeightRenaming,
    loading.PrefixChange,
    loading.GroupWeightRename,
    loading.WeightConverter,
)


def tasks_by_config() -> dict[type, dict[str, list[type]]]:
    """Return the classes of each config by their task, such as `AutoModelForCausalLM`."""
    found: dict[type, dict[str, list[type]]] = collections.defaultdict(dict)
    autos = [
        one for name, one in vars(modeling_auto).items() if re.match("Auto(Model|Backb)", name)
    ]
    for auto in sorted(autos, key=lambda one: (one.__name__ == "AutoBackbone", one.__name__)):
        for family, names in auto._model_mapping._model_mapping.items():
            try:
                own = [names] if isinstance(names, str) else names
                kinds = [getattr(transformers, name) for name in own]
                found[transformers.CONFIG_MAPPING[family]][auto.__name__] = kinds
            except (AttributeError, ImportError, KeyError):
                continue
    return found


def row_of(kind: type, config: PreTrainedConfig) -> dict[str, Any]:
    """Trace an architecture. The caller has instrumented transformers."""
    exploration = Exploration(kind, config)
    tree = exploration.tree() or "..."
    tree = tree if isinstance(tree, dict) else {"": tree}
    for path, models in exploration.models.items():
        node = tree
        for name in path:
            node = node.get(name) if isinstance(node, dict) else None
        if isinstance(node, dict):
            node["#traits"] = _traits(models, set() if path else exploration.f32)
    return {"config": type(config).__name__, "tensors": tree}


def _tied(models: list[Any]) -> dict[str, str]:
    """Return the patterns of tied weights.

    A model that ties layers as it makes them names the indices of the trace, which stand for any.
    """
    found = {}
    for model in models:
        for pair in (model._tied_weights_keys or {}).items():
            if "_tied_weights_keys" in vars(model):
                pair = [
                    re.sub(r"(?<=\.)(\(\?!.*?\)\\d\+|\d+)(?=\.)", "[0-9]+", one) for one in pair
                ]
            found[pair[0].removeprefix("^")] = pair[1].removeprefix("^")
    return found


def _traits(models: list[Any], f32: set[tracing.Path]) -> dict[str, Any]:
    model = models[0]

    def patterns(*names: str) -> list[str]:
        return sorted({str(one) for name in names for one in getattr(model, name, None) or ()})

    def globs(name: str) -> list[str]:
        return [glob.replace("*", ".*") for glob in patterns(name)]

    keys = type(model).__name__, model.config.model_type
    key = next((key for key in keys if key and get_checkpoint_conversion_mapping(key)), "")
    if any(
        type(one) not in _PLAIN_RENAMINGS for one in get_checkpoint_conversion_mapping(key) or ()
    ):
        raise NotImplementedError("its tensors are renamed by code of its own")
    tied, path = _tied(models), vars(model.config).get("_path", "")
    exact = {re.escape(".".join(own[-2:])).replace(r"\*", "[0-9]+") + "$" for own in f32}
    traits = {
        "prefix": model.base_model_prefix,
        "conversions": key,
        "tied": tied,
        "tied_if": tied and f"{path}tie_word_embeddings",
        "optional": patterns("_keys_to_ignore_on_load_missing", "_keys_to_ignore_on_save"),
        "ignored": patterns("_keys_to_ignore_on_load_unexpected"),
        "f32": globs("_keep_in_fp32_modules_strict") + sorted(rf"(^|\.){one}" for one in exact),
        "f32_beside_f16": globs("_keep_in_fp32_modules"),
    }
    return {name: value for name, value in traits.items() if value}


def conversions_of(key: str) -> list[Any]:
    return [
        [
            one.compiled_sources.pattern,
            one.source_patterns,
            one.target_patterns,
            [_operation(operation) for operation in getattr(one, "operations", ())],
            isinstance(one, loading.GroupWeightRename),
        ]
        for one in get_checkpoint_conversion_mapping(key)
    ]


def _operation(operation: Any) -> list[Any]:
    if getattr(operation, "num_shards_attribute", None) or getattr(operation, "dim", 0) < 0:
        return ["other"]
    match operation:
        case loading.MergeModulelist(dim=0):
            return ["stack"]
        case loading.Concatenate():
            return ["concatenate", operation.dim]
        case loading.Chunk() | loading.Split():
            return ["divide", operation.dim]
        case loading.Transpose():
            verb = "may transpose" if operation.check_dims else "transpose"
            return [verb, operation.dim0, operation.dim1]
        case loading.Interleave() | loading.PermuteForRope():
            return ["reorder"]
    return ["other"]


def assemble(rows: Mapping[str, Any], configs: Mapping[str, Any]) -> dict[str, Any]:
    tasks = {}
    for config, own in tasks_by_config().items():
        named = {task: [kind.__name__ for kind in kinds] for task, kinds in own.items()}
        every = list(dict.fromkeys(name for names in named.values() for name in names))
        tasks[config.__name__] = {"all": every} | {task: own[0] for task, own in named.items()}
    text = json.dumps(rows)
    used = {"all", *re.findall(r"model\('(Auto\w+)'", text)}
    types = dict(CONFIG_MAPPING_NAMES)
    keys = sorted({"legacy", *re.findall(r'"conversions": "([^"]+)"', text)})
    return {
        "configs": {
            "types": types,
            "former": configuration_utils._LEGACY_LAYER_TYPE_REMAP,
            **dict(sorted(configs.items())),
        },
        "tasks": {
            config: {task: names for task, names in own.items() if task in used}
            for config, own in sorted(tasks.items())
        },
        "conversions": {key: conversions_of(key) for key in keys},
        "architectures": dict(sorted(rows.items())),
        "modules": [],
    }


def shared(table: dict[str, Any]) -> dict[str, Any]:
    """Store once, in `modules`, each node that occurs several times."""
    counts: collections.Counter[str] = collections.Counter()

    def count(node: Any) -> None:
        text = json.dumps(node)
        counts[text] += 1
        if counts[text] == 1 and isinstance(node, dict):
            for name, part in node.items():
                if name == "#traits":
                    counts[json.dumps(part)] += 1
                else:
                    count(part)

    numbers: dict[str, int] = {}
    modules: list[Any] = []

    def stored(node: Any, name: str = "tensors") -> Any:
        text = json.dumps(node)
        if text not in numbers:
            if isinstance(node, dict) and name != "#traits":
                node = {own: stored(part, own) if own else part for own, part in node.items()}
            if counts[text] == 1 or len(text) < 24:
                return node
            numbers[text] = len(modules)
            modules.append(node)
        return numbers[text]

    rows = copy.deepcopy(table["architectures"])
    for row in rows.values():
        count(row["tensors"])
    for row in rows.values():
        row["tensors"] = stored(row["tensors"])
    return table | {"architectures": rows, "modules": modules}


def table_lines(table: Mapping[str, Any]) -> Iterator[str]:
    """Yield JSON with a line for each row."""

    def text(value: Any) -> str:
        return json.dumps(value, separators=(",", ":"))

    def section(rows: Any) -> str:
        if isinstance(rows, list):
            return "[\n" + ",\n".join(map(text, rows)) + "]"
        return "{\n" + ",\n".join(f"{text(k)}:{text(row)}" for k, row in rows.items()) + "}"

    yield "{" + ",\n".join(f"{text(name)}:{section(rows)}" for name, rows in table.items()) + "}"
