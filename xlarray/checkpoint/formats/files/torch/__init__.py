"""Reads `torch.save` files: a pickle that describes tensors, and the storages that they view."""

from xlarray.checkpoint.formats.files import zips
from xlarray.checkpoint.formats.files.base import Contents, FileFormat
from xlarray.checkpoint.storage.files import File

METADATA = {"format": "pt"}  # by which transformers knows whose conventions a safetensors file has

_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def is_legacy(start: bytes) -> bool:
    return start.startswith(b"\x80") and _MAGIC in start[:32]


def _recognises(start: bytes) -> bool:
    first = zips.first_name(start)
    return is_legacy(start) or (bool(first) and not first.endswith(b".npy"))


def _read(file: File) -> Contents:
    from xlarray.checkpoint.formats.files.torch import reading

    return reading.read(file)


TORCH = FileFormat((".pt", ".pth", ".bin", ".ckpt", ".pkl", ".pickle"), _recognises, _read)
