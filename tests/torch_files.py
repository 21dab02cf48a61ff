"""Files as `torch.save` writes them, made without torch, so that a test can also make bad ones."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

MAGIC = 0x1950A86A20F9469CFC6C
# The class of storage for each type that has one.
STORAGES = {
    "bool": "Bool",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "uint8": "Byte",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
    "complex64": "ComplexFloat",
    "complex128": "ComplexDouble",
}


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


def tensor(key, count, dimensions, strides, offset=0, dtype="float32", **flags):
    """`count` is the length of the storage: in elements, or in bytes for a newer type."""
    is_typed = dtype in STORAGES
    kind = f"torch.{STORAGES[dtype]}Storage" if is_typed else "torch.storage.UntypedStorage"
    storage = Raw(opcodes(("storage", name(kind), key, "cpu", count)) + pickle.BINPERSID)
    arguments = [storage, offset, dimensions, strides, False, {}]
    if not is_typed:
        arguments.append(name(f"torch.{dtype}"))
    if flags:
        arguments.append(flags)
    return call(f"torch._utils._rebuild_tensor_v{2 if is_typed else 3}", *arguments)


def dense(key, x, **flags):
    strides = tuple(stride // x.itemsize for stride in x.copy().strides)
    return tensor(key, x.size, x.shape, strides, dtype=x.dtype.name, **flags)


def instance(kind, **attributes):
    return call(f"torch.{kind}", state=attributes)


def wrapper(subclass, whole, state):
    """Make a tensor that has the type and the shape of `whole`, and its data in `state`."""
    subclass = name(f"torch.distributed.{subclass}")
    arguments = subclass, name(f"torch.{whole.dtype.name}"), whole.shape
    function = name("torch._utils._rebuild_wrapper_subclass")
    return call("torch._tensor._rebuild_from_type_v2", function, subclass, arguments, state)


def dtensor(whole, shard, **spec):
    state = None, {"_local_tensor": shard, "_spec": instance("DTensorSpec", **spec)}
    return wrapper("DTensor", whole, state)


def pickled(root):
    return b"\x80\x02" + opcodes(root) + b"."


def torch_bytes(root, storages, legacy=False, order="little", compression=zipfile.ZIP_STORED):
    """`storages` has an array for each key."""
    data = pickled(root)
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
