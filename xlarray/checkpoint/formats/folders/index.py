"""Reads and writes the index that says which of several files holds each weight."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from xlarray.checkpoint.checkpoint import STEM, Index, Origin
from xlarray.checkpoint.formats.files import check_whole, open_files
from xlarray.checkpoint.formats.files.safetensors import SUFFIX
from xlarray.checkpoint.storage.files import File, Location, is_plain_name
from xlarray.checkpoint.storage.json_files import json_bytes, read_json
from xlarray.errors import InvalidValueError
from xlarray.naming import naming
from xlarray.shape.arguments import brief

# A variant, such as fp16, stands in another place than in the names of weights.
INDEX_NAME = re.compile(
    r"(?P<stem>.+)\.(?P<format>safetensors|bin)\.index(?P<variant>\.\w+)?\.json"
)


def index_name(stem: str) -> str:
    if variant := re.fullmatch(r"(model|diffusion_pytorch_model)(\.\w+)", stem):
        return f"{variant[1]}{SUFFIX}.index{variant[2]}.json"
    return f"{stem}{SUFFIX}.index.json"


def shard_name(stem: str, number: int, count: int) -> str:
    return f"{stem}-{number + 1:05}-of-{count:05}{SUFFIX}"


def result_stem(stem: str) -> str:
    """Replace the stem `pytorch_model`, since transformers looks for safetensors under `model`."""
    return re.sub(r"^pytorch_model(?=\.|$)", STEM, stem)


class IndexFile(NamedTuple):
    file: File
    fields: Mapping[str, Any]
    files: Mapping[str, str]  # for each tensor; they lie in the index's own folder


def read_index(location: Location) -> IndexFile:
    fields = read_json(file := location.open())
    with naming(location):
        return IndexFile(file, fields, _checked_map(fields.get("weight_map")))


def open_indexed(folder: Location, name: str) -> Origin:
    index, fields, listed = read_index(folder / name)
    shards = open_files(folder, sorted(set(listed.values())))
    for shard in shards.values():
        check_whole(shard)
    with naming(folder / name):
        for tensor, file in listed.items():
            if tensor not in shards[file].tensors and tensor not in shards[file].unread:
                raise InvalidValueError(f"tensor {brief(tensor)} should be in {file}, but is not")
        # A tensor that the index forgot is still loaded with the rest of its file.
        homes = {name: file for name, file in listed.items() if name in shards[file].tensors}
        for file, shard in shards.items():
            for tensor in shard.tensors.keys() - listed.keys():
                if homes.setdefault(tensor, file) != file:
                    raise InvalidValueError(
                        f"tensor {brief(tensor)} is in both {homes[tensor]} and {file}"
                    )

    parts = INDEX_NAME.fullmatch(name)
    assert parts
    stem = result_stem(parts["stem"]) if parts["format"] == "bin" else parts["stem"]
    variant = parts["variant"] or ""
    return Origin(
        folder,
        {tensor: shards[homes[tensor]].tensors[tensor] for tensor in sorted(homes)},
        common_metadata(shards.values()),
        {name: index} | {file: shard.files[file] for file, shard in shards.items()},
        is_folder=True,
        stem=stem + variant,
        index=Index(f"{stem}{SUFFIX}.index{variant}.json", fields, homes),
        unread=all_unread(shards.values()),
    )


def _checked_map(files: Any) -> dict[str, str]:
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise InvalidValueError(f"weight_map must map tensors to files; got {brief(files)}")
    for file in set(files.values()):
        if not is_plain_name(file):
            raise InvalidValueError(
                f"an index may name only files in its own folder, and none outside it; "
                f"got {brief(file)}"
            )
    return files


def common_metadata(files: Iterable[Origin]) -> dict[str, str]:
    """Merge the files' metadata. Each key gets its value in the first file that has it."""
    pairs = [pair for file in files for pair in file.metadata.items()]
    return dict(sorted(dict(reversed(pairs)).items()))


def all_unread(files: Iterable[Origin]) -> dict[str, str]:
    return {name: reason for file in files for name, reason in file.unread.items()}


def index_bytes(
    old: Index | None, files: Mapping[str, str], total_bytes: int, has_all_tensors: bool
) -> bytes:
    """Serialise a new index, with whatever else the source's said that is still true."""
    fields = dict(old.fields) if old else {}
    metadata = fields["metadata"] if isinstance(fields.get("metadata"), dict) else {}
    metadata = metadata | {"total_size": total_bytes}
    if not has_all_tensors:
        metadata.pop("total_parameters", None)
    fields |= {"metadata": metadata, "weight_map": dict(sorted(files.items()))}
    return json_bytes(dict(sorted(fields.items())))
