"""Classifies the files of a model folder by their names."""

import glob
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from xlarray.checkpoint.formats.files import FORMATS
from xlarray.checkpoint.storage.files import EntryKind
from xlarray.naming import in_natural_order

DCP_SUFFIX, DCP_METADATA = ".distcp", re.compile(r"(?:__([0-9]{1,9}))?\.metadata")
_FOREIGN = DCP_SUFFIX, ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".pth.tar"
_WEIGHTS = (*_FOREIGN, *(suffix for file_format in FORMATS for suffix in file_format.suffixes))
# What the trainers of transformers and accelerate save beside a model.
_TRAINER_STATE = re.compile(
    r"(training_args|optimizer|scheduler|scaler|rng_state|random_states)(_\d+)?\.\w+"
)
# These files, of those trainers and of others, only serve to resume the training.
_RESUMING_FILE = re.compile(
    r"""
    (rank[0-9]+-of-[0-9]+-)? (optimizer | (lr_)?scheduler | scaler | rng_state | sampler
        | dl_state_dict) (_[0-9]+)? \.(pth? | bin | safetensors)
    | (random_states | custom_checkpoint) _[0-9]+ \.pkl
    | (optim | extra_state) _world_size_\w+ \.pt                # verl's
    | \w+_optim_states\.pt | latest | zero_to_fp32\.py           # DeepSpeed's
    """,
    re.VERBOSE,
)
_STEP_FOLDER = re.compile(r"global_step[0-9]+|(optimizer|pytorch_model_fsdp)_[0-9]+")

ADAPTER_CONFIG, ADAPTER_STEM = "adapter_config.json", "adapter_model"
ADAPTER_WEIGHTS = f"{ADAPTER_STEM}.safetensors", f"{ADAPTER_STEM}.bin"

# These surely hold the same weights, for another library or in another type.
_OTHER_FORMS = (
    "{stem}.safetensors",
    "{stem}.bin",
    "{stem}.[bf][fp][0-9]*",
    "pytorch_model.bin",
    "pytorch_model-*-of-*.bin",
    "pytorch_model.[bf][fp][0-9]*",
    "consolidated.*",
    "consolidated-*",
    "tf_model*",
    "flax_model*",
    "rust_model.ot",
    "*.gguf",
    "*.onnx",
)
# These most likely hold the same weights, or are left over from another division into files.
_STALE = (
    *_OTHER_FORMS,
    "{stem}.*.safetensors",
    "{stem}.*index*.json",
    "{stem}[-_][0-9]*.safetensors",
    "model.safetensors",
    "model.*.safetensors",
    "model.*index*.json",
    "model[-_][0-9]*.safetensors",
    "consolidated*",
    "original/consolidated*",
    "pytorch_model*",
    "diffusion_pytorch_model*",
    "onnx/*",
    "openvino/*",
    "rank-*.safetensors",
    "*_rank_[0-9]*.pt",
    "*.distcp",
)
# How results name their weights, which another size or number of ranks would name otherwise.
_WRITTEN = re.compile(
    r"(.+-[0-9]{5}-of-[0-9]{5}|model|diffusion_pytorch_model|adapter_model)\.safetensors"
    r"|.+\.safetensors\.index(\.\w+)?\.json"
)


def visible_files(entries: Mapping[str, EntryKind]) -> list[str]:
    names = (name for name, kind in entries.items() if kind in (EntryKind.FILE, EntryKind.OTHER))
    return sorted((name for name in names if not name.startswith(".")), key=in_natural_order)


def weight_files(paths: Iterable[str]) -> list[str]:
    """Keep the paths that may hold weights, in any format."""
    found = []
    for path in paths:
        name = path.rpartition("/")[2].lower()
        if name.endswith(_WEIGHTS) and not _TRAINER_STATE.fullmatch(name):
            found.append(path)
    return found


def is_for_resuming(name: str) -> bool:
    """Tell whether a file holds an optimiser's, a scheduler's or another such state."""
    return bool(_RESUMING_FILE.fullmatch(name))


def is_step_folder(name: str) -> bool:
    """Tell whether DeepSpeed or FSDP keeps its own form of a training step in this folder."""
    return bool(_STEP_FOLDER.fullmatch(name))


def further_weights(names: Iterable[str], stem: str) -> tuple[str, ...]:
    """Keep those files beside a checkpoint that may hold weights which it lacks."""
    return tuple(name for name in weight_files(names) if not _matches(name, _OTHER_FORMS, stem))


def is_stale(path: str, stem: str) -> bool:
    """Tell whether a file would contradict the weights of a result, if it were copied there."""
    return _matches(path, _STALE, stem)


def is_written_weights(name: str) -> bool:
    """Tell whether a file at the top of a folder is named as the weights of a result are."""
    return "/" not in name and bool(_WRITTEN.fullmatch(name))


def without_variants(names: list[str]) -> list[str]:
    """Drop each variant, such as model.fp16.safetensors, that has a plain twin, as loaders do."""
    present, kept = set(names), []
    for name in names:
        plain = re.sub(r"\.[a-zA-Z]\w*(\.\w+)$", r"\1", name)
        if plain == name or plain not in present:
            kept.append(name)
    return kept


def numbered_count(name: str) -> int | None:
    """Return the 4 of model-00001-of-00004.safetensors."""
    match = re.search(r"[0-9][-_]?of[-_]?([0-9]+)", name)
    return int(match[1]) if match else None


def _matches(path: str, patterns: Iterable[str], stem: str) -> bool:
    globs = (pattern.format(stem=glob.escape(stem)) for pattern in patterns)
    return any(fnmatchcase(path, one) and path.count("/") == one.count("/") for one in globs)


def is_dcp(entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether torch.distributed.checkpoint wrote the folder."""
    has_metadata, weights = any(map(DCP_METADATA.fullmatch, entries)), weight_files(entries)
    return any(name.endswith(DCP_SUFFIX) for name in weights) or (has_metadata and not weights)
