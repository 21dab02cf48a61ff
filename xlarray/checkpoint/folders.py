"""Hugging Face model folders: the index of their weights, config.json and the other files."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from fnmatch import fnmatchcase
from pathlib import Path, PureWindowsPath
from typing import Any

from xlarray.checkpoint.formats import check_fetched
from xlarray.checkpoint.header import MAX_HEADER_BYTES, json_object
from xlarray.checkpoint.paths import check_regular, naming
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief, integer

WEIGHTS, INDEX, CONFIG = "model.safetensors", "model.safetensors.index.json", "config.json"
STEM = "model"  # what the names of weights and their index usually start with
TYPE_KEYS = "dtype", "torch_dtype"  # of a config

# The same weights in other forms, which would be stale beside the new ones.
_WEIGHT_COPIES = (
    "model.safetensors",
    "model.*.safetensors",
    "model[-_][0-9]*.safetensors",
    "model.*index*.json",
    "rank-*.safetensors",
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
_SIZE = re.compile(
    r"\s*(\d{1,19}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE
)


def read_json(path: Path) -> dict[str, Any]:
    with naming(path):
        check_regular(status := path.stat())
        if status.st_size > MAX_HEADER_BYTES:
            raise InvalidValueError(f"this is larger than the limit, {MAX_HEADER_BYTES:,} bytes")
        check_fetched(text := path.read_bytes())
        return json_object(text, "this")


def json_bytes(fields: Mapping[str, Any]) -> bytes:
    return json.dumps(fields, indent=2).encode() + b"\n"


def is_plain_name(name: str) -> bool:
    # Windows has the most ways to name another place: drives, and both slashes.
    return name not in ("", "..") and PureWindowsPath(name).name == name and name.isprintable()


def read_index(path: Path) -> dict[str, str]:
    """Each tensor's file, which lies in the index's own folder."""
    files = read_json(path).get("weight_map")
    with naming(path):
        if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
            raise InvalidValueError(f"weight_map must map tensors to files; got {brief(files)}")
        for file in set(files.values()):
            if not is_plain_name(file):
                raise InvalidValueError(
                    f"an index may name only files in its own folder, and none outside it; "
                    f"got {brief(file)}"
                )
    return files


def index_bytes(files: Mapping[str, str], total_bytes: int) -> bytes:
    fields = {"metadata": {"total_size": total_bytes}, "weight_map": dict(sorted(files.items()))}
    return json_bytes(fields)


def shard_name(stem: str, index: int, count: int) -> str:
    return f"{stem}-{index + 1:05}-of-{count:05}.safetensors"


def with_model_type(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Loaders cast weights to the type that the config names, so it must follow a cast."""
    towers = {
        key: with_model_type(value, name)
        for key, value in config.items()
        if key in ("text_config", "vision_config", "audio_config") and isinstance(value, dict)
    }
    return {**config, **towers, **{key: name for key in TYPE_KEYS if config.get(key)}}


def numbered_count(name: str) -> int | None:
    """The 4 of model-00001-of-00004.safetensors."""
    match = re.search(r"[0-9][-_]?of[-_]?([0-9]+)", name)
    return int(match[1]) if match else None


def in_natural_order(name: str) -> list[str | tuple[int, str]]:
    """A key that sorts layer 2 before layer 10."""
    words = re.split(r"([0-9]+)", name)
    numbers = [word.lstrip("0") for word in words]
    return [(len(numbers[at]), numbers[at]) if at % 2 else word for at, word in enumerate(words)]


def other_files(folder: Path, own: set[Path], stem: str) -> Iterator[Path]:
    """What comes along with the weights, relative to the folder. Hidden folders do not."""
    own = own | {folder / f"{stem}.safetensors", folder / f"{stem}.bin"}

    def fail(error: OSError) -> None:
        with naming(error.filename):
            raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names)):
            name = path.relative_to(folder)
            is_copy = any(
                fnmatchcase(name.as_posix(), glob) and len(name.parts) == glob.count("/") + 1
                for glob in _WEIGHT_COPIES
            )
            if path not in own and not is_copy and path.is_file():
                yield name


def as_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 5GB or 512MiB."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise InvalidValueError(f"a size looks like 5GB, 512MiB or 1000000; got {brief(size)}")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    return integer(size, "a file's largest size", 1)
