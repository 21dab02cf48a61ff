"""The table of file formats. A file is read by its content, and written by its name."""

import re
from collections.abc import Mapping, Sequence, Sized
from pathlib import PurePath

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.files.base import FileFormat, FileLayout
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.files.numpy import NPY, NPZ
from xlarray.checkpoint.formats.files.proto import PROTO
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.files.torch import TORCH
from xlarray.checkpoint.joined import Joined
from xlarray.checkpoint.storage.files import File, Location, check_fetched
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import map_files
from xlarray.naming import naming, naming_tensor
from xlarray.shape.block_types import BlockShape
from xlarray.shape.shape import Shape

FORMATS = SAFETENSORS, NPY, PROTO, NPZ, TORCH, GGUF

_START_BYTES = 512
_BY_SUFFIX = {suffix: file_format for file_format in FORMATS for suffix in file_format.suffixes}

# What people have in place of a checkpoint, by its first bytes.
_OTHER_CONTENTS = {
    rb"PK\x03\x04": "the start of a ZIP archive, and no more",
    rb"\x80[\x02-\x05]": "a pickle, but not one that torch.save wrote",
    rb"\s*[{\[]\s*\"": "JSON, which holds no tensors; give the model's folder",
    rb"\s*<(?i:!doctype|html)": (
        "a web page; give the address of the file itself, or hf://owner/model for Hugging Face"
    ),
}


def format_named(name: str) -> FileFormat | None:
    return _BY_SUFFIX.get(PurePath(name).suffix.lower())


def open_file(location: Location) -> Origin:
    """Open one file.

    A torch file may hold only one rank's shards, so its tensors may have holes.
    """
    file, stem = location.open(), PurePath(location.name).stem
    with naming(location):
        file_format = format_of_file(file, location.name)
        contents = file_format.read(file)
        if file_format.join:
            contents = file_format.join(location, contents)
    prefix = stem if contents.is_one_value else ""
    return Origin(
        location,
        {prefix + name: contents.tensors[name] for name in sorted(contents.tensors)},
        contents.metadata,
        contents.files or {location.name: file},
        value_name=stem if contents.is_one_value else None,
        literal=contents.literal,
        unread=contents.unread,
        properties=contents.properties,
    )


def open_files(folder: Location, names: Sequence[str]) -> dict[str, Origin]:
    opened = map_files(lambda name: open_file(folder / name), names, folder.is_remote)
    return dict(zip(names, opened, strict=True))


def check_whole(file: Origin) -> None:
    """Refuse one rank's file on its own."""
    for name, tensor in file.tensors.items():
        if isinstance(tensor, Joined) and (hole := tensor.find_hole()) is not None:
            with naming(file.location), naming_tensor(name):
                raise InvalidValueError(
                    f"this is one rank's shard, without {hole}; give the folder with all ranks"
                )


def format_of_file(file: File, name: str) -> FileFormat:
    """Identify a file by its content, or else by its name, whose reader then reports the fault."""
    check_fetched(start := file.read_bytes(0, _START_BYTES))
    claimed = format_named(name) or SAFETENSORS
    for file_format in claimed, *FORMATS:
        if file_format.recognises(start):
            return file_format
    if claimed is not PROTO:  # which may start with anything
        for pattern, description in _OTHER_CONTENTS.items():
            if re.match(pattern, start.removeprefix(b"\xef\xbb\xbf")):
                raise InvalidValueError(f"this is {description}")
    return claimed


def lay_out(
    name: str,
    shapes: Mapping[str, Shape | BlockShape],
    metadata: object,
    file_format: FileFormat = SAFETENSORS,
) -> FileLayout:
    """Plan a file, or refuse what its format cannot hold."""
    if file_format.lay_out is None:
        *others, last = (file_format.suffixes[0] for file_format in FORMATS if file_format.lay_out)
        raise InvalidValueError(
            f"a safetensors file cannot be named {PurePath(name).suffix}, and xlarray writes "
            f"no pickles or archives; it writes {', '.join(others)} and {last}"
        )
    for key, shape in shapes.items():
        if isinstance(shape, BlockShape) and not file_format.holds_blocks:
            with naming_tensor(key):
                raise InvalidValueError(
                    f"it is {shape.element_type}, which only a GGUF holds; "
                    f"`convert --dequantize` gives its values"
                )
    if file_format.holds_one_value:
        check_one_value(shapes, file_format)
    return file_format.lay_out(shapes, metadata)


def check_one_value(values: Sized, file_format: FileFormat) -> None:
    if len(values) != 1:
        raise InvalidValueError(
            f"a {file_format.suffixes[0]} file holds one tensor; got {len(values)}"
        )
