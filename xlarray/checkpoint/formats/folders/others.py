"""A model folder's other files: which come along to a result, and which would be stale there."""

from __future__ import annotations

import contextlib
import glob
import re
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from xlarray.checkpoint.checkpoint import CONFIG, Origin
from xlarray.checkpoint.formats.files import format_named, open_file
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.storage.files import Kind, Location
from xlarray.checkpoint.storage.json_files import read_json
from xlarray.errors import Error, InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, printable

PIPELINE = "model_index.json"  # of diffusers

_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|npz|distcp|gguf|onnx(_data)?|h5|msgpack|ot)")
# What transformers' Trainer saves beside a model.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
# The same weights for another library or in another type.
_OTHER_FORMS = (
    "{stem}.safetensors",
    "{stem}.bin",
    "{stem}.*.safetensors",
    "model.safetensors",
    "model.*.safetensors",
    "consolidated*",
    "original/consolidated*",
    "pytorch_model*",
    "tf_model*",
    "flax_model*",
    "rust_model.ot",
    "diffusion_pytorch_model*",
    "*.gguf",
    "*.onnx",
    "onnx/*",
    "openvino/*",
)
# What is left of another division into files, or of a write that was killed.
_LEFTOVERS = (
    "{stem}.*index*.json",
    "{stem}[-_][0-9]*.safetensors",
    "model.*index*.json",
    "model[-_][0-9]*.safetensors",
    "rank-*.safetensors",
    "*_rank_[0-9]*.pt",
    "*.distcp",
    ".xlarray-*.partial",
)
# A conversion changes no other keys of a config.
_CONVERTED_KEYS = "dtype", "torch_dtype", "quantization_config"


def weight_files(names: Iterable[str]) -> list[str]:
    """Those whose names suggest weights, in any format."""
    pairs = ((name, name.rpartition("/")[2].lower()) for name in names)
    return [n for n, own in pairs if _WEIGHTS.fullmatch(own) and not _TRAINER_STATE.fullmatch(own)]


def further_weights(names: Iterable[str], stem: str) -> tuple[str, ...]:
    """Of the files beside a checkpoint, those that may hold weights which it lacks."""
    return tuple(name for name in weight_files(names) if not _matches(name, _OTHER_FORMS, stem))


class OtherFiles:
    """By their paths within the folder. Its components have their own, and hidden folders none."""

    def __init__(self, origin: Origin) -> None:
        self.copied: dict[str, Location] = {}
        self.left_out: list[str] = []  # those that hold weights
        self._origin = origin
        self._modules = {_module(key.removeprefix(origin.prefix)) for key in origin.tensors}
        if origin.has_other_files:
            self._walk(origin.location, origin.location.list(), "")

    def _walk(self, folder: Location, entries: Mapping[str, Kind], prefix: str) -> None:
        if prefix.count("/") > MAX_NESTING:
            raise InvalidValueError(f"{printable(str(folder))}: folders are nested too deep")
        for name, kind in sorted(entries.items()):
            path, location = prefix + name, folder / name
            if path in self._origin.files or path in self._origin.components:
                continue
            if kind is Kind.FILE:
                is_stale = _matches(path, _OTHER_FORMS + _LEFTOVERS, self._origin.stem)
                if is_stale or (not prefix and self._has_these_weights(location)):
                    self.left_out += weight_files([path])
                else:
                    self.copied[path] = location
            elif name.startswith("."):
                continue
            elif kind is Kind.LINKED_FOLDER:
                self.left_out.append(f"{path}/")
            elif kind is Kind.FOLDER:
                if self._has_this_model(location, inside := location.list()):
                    self.left_out.append(f"{path}/")
                else:
                    self._walk(location, inside, f"{path}/")

    def _has_this_model(self, folder: Location, entries: Mapping[str, Kind]) -> bool:
        """Whether a subfolder is an earlier result, or another step of the same training."""
        weights = weight_files(entries)
        if PIPELINE in entries and self._has_same(folder, PIPELINE):
            return True
        if weights and CONFIG in entries and self._has_same(folder, CONFIG):
            return True
        return any(self._has_these_weights(folder / name) for name in weights)

    def _has_same(self, folder: Location, name: str) -> bool:
        with contextlib.suppress(Error):
            ours, theirs = (read_json((f / name).open()) for f in (self._origin.location, folder))
            return bool(_unconverted(ours) == _unconverted(theirs))
        return False

    def _has_these_weights(self, file: Location) -> bool:
        """Whether most of a file's modules are the checkpoint's."""
        if format_named(file.name) is SAFETENSORS:
            with contextlib.suppress(Error):
                modules = set(map(_module, open_file(file).tensors))
                return 2 * len(modules & self._modules) > len(modules)
        return False


def _matches(path: str, patterns: Iterable[str], stem: str) -> bool:
    globs = (pattern.format(stem=glob.escape(stem)) for pattern in patterns)
    return any(fnmatchcase(path, one) and path.count("/") == one.count("/") for one in globs)


def _module(name: str) -> str:
    return name.rpartition(".")[0] or name


def _unconverted(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without what a conversion changes, at the top or in a tower's config."""

    def own(fields: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if key not in _CONVERTED_KEYS}

    return {key: own(v) if isinstance(v, dict) else v for key, v in own(config).items()}
