"""Files as `torch.save` writes them, made without torch, so that a test can also make bad ones."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAGIC = 0x1950A86A20F9469CFC6C


class Raw(NamedTuple):
    """Opcodes that leave one value on the stack."""

    opcodes: bytes


def name(text):
    module, _, own = text.rpartition(".")
    return Raw(f"c{module}\n{own}\n".encode())


def call(function, *arguments, state=None):
    built = b"" if state is None else opcodes(state) + pickle.BUILD
    return Raw(name(function).opcodes + opcodes(arguments) + pickle.REDUCE + built)


def opcodes(value):
    if isinstance(value, Raw):
        return value.opcodes
    if isinstance(value, dict):
        return b"}(" + b"".join(opcodes(k) + opcodes(v) for k, v in value.items()) + b"u"
    if isinstance(value, tuple | list):
        return b"(" + b"".join(map(opcodes, value)) + (b"t" if isinstance(value, tuple) else b"l")
    return pickle.dumps(value, 2)[2:-1]


def tensor(key, count, dimensions, strides, offset=0):
    storage = Raw(opcodes(("storage", name("torch.FloatStorage"), key, "cpu", count)) + b"Q")
    return call("torch._utils._rebuild_tensor_v2", storage, offset, dimensions, strides, False, {})


def dense(key, x):
    return tensor(key, x.size, x.shape, tuple(stride // 4 for stride in x.copy().strides))


def torch_bytes(root, storages, legacy=False, order="little", compression=zipfile.ZIP_STORED):
    """`storages` has an f32 array for each key."""
    data = b"\x80\x02" + opcodes(root) + b"."
    if legacy:
        before = b"".join(pickle.dumps(value, 2) for value in (MAGIC, 1001, {}))
        after = (np.int64(x.size).tobytes() + x.tobytes() for x in storages.values())
        return before + data + pickle.dumps(list(storages), 2) + b"".join(after)
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/byteorder", order)
        for key, x in storages.items():
            archive.writestr(f"archive/data/{key}", x.tobytes())
    return file.getvalue()


def save_torch(path, arrays, **options):
    storages = {str(number): x for number, x in enumerate(arrays.values())}
    root = {own: dense(key, x) for own, (key, x) in zip(arrays, storages.items(), strict=True)}
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(torch_bytes(root, storages, **options))
