"""Reading one file: safetensors unless its name says .npy or .pb, a LiteralProto."""

import mmap
import os
from pathlib import Path
from typing import NamedTuple

import numpy as np

from xlarray.checkpoint import npy
from xlarray.checkpoint.header import could_start_header, read_header
from xlarray.checkpoint.paths import check_regular, naming
from xlarray.engine.buffers import Buffer
from xlarray.errors import InvalidValueError
from xlarray.literal.literal import Literal, unwrap
from xlarray.literal.stored import Stored

SAFETENSORS, NPY, PROTO = ".safetensors", ".npy", ".pb"
PICKLES = ".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth"
NEVER_WRITTEN = *PICKLES, ".npz", ".gguf"
NEVER_UNPICKLED = (
    "xlarray never unpickles, since that can run any code; "
    "get the model's safetensors files, or save it as such where you trust it"
)

# What people have in place of a safetensors file, by its first bytes.
_IMPOSTORS = {
    b"PK\x03\x04": f"a ZIP archive, such as the pickle that torch.save writes; {NEVER_UNPICKLED}",
    **{bytes([0x80, protocol]): f"a pickle; {NEVER_UNPICKLED}" for protocol in range(2, 6)},
    npy.MAGIC: "a .npy file, whose name must end in .npy",
    b"GGUF": "a GGUF file",
}


class Contents(NamedTuple):
    """The one value of a .npy or .pb file has the file's name, without the suffix."""

    values: dict[str, Stored]
    metadata: dict[str, str]


def holds_one_value(path: Path) -> bool:
    return path.suffix.lower() in (NPY, PROTO)


def check_fetched(start: bytes) -> None:
    if start.removeprefix(b"\xef\xbb\xbf").startswith(b"version "):
        raise InvalidValueError(
            "this is a Git LFS pointer; fetch the file that it stands for with `git lfs pull`"
        )


def read_file(path: Path) -> Contents:
    with naming(path):
        check_regular(path.stat())
        with path.open("rb") as file:
            size, suffix = os.fstat(file.fileno()).st_size, path.suffix.lower()
            check_fetched(start := file.read(16))
            file.seek(0)
            mapped = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b""
            memory = np.frombuffer(mapped, np.uint8)
            if suffix == NPY:
                return Contents({path.stem: unwrap(npy.read_array(file, memory))}, {})
            if suffix == PROTO:
                literal = Literal.from_proto(memory.data)  # type: ignore[arg-type]
                return Contents({path.stem: literal._stored.read_only()}, {})
            if not could_start_header(start):
                _refuse_impostor(start, suffix)
            entries, metadata = read_header(file, size)
    buffer = Buffer.borrow(memory)
    values = {
        name: Stored(shape, buffer.part(offset, shape.byte_size))
        for name, (shape, offset) in entries.items()
    }
    return Contents(values, metadata)


def _refuse_impostor(start: bytes, suffix: str) -> None:
    if suffix == ".npz":
        raise InvalidValueError("this is a ZIP archive of .npy files; unzip it to read them")
    if suffix == ".json":
        raise InvalidValueError("this is JSON, which holds no tensors; give the model's folder")
    for magic, description in _IMPOSTORS.items():
        if start.startswith(magic):
            raise InvalidValueError(f"this is not a safetensors file but {description}")
    if suffix in PICKLES:
        raise InvalidValueError(
            f"this is not a safetensors file, and a {suffix} file is usually a pickle; "
            + NEVER_UNPICKLED
        )
