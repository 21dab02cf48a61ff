"""Small checkpoints, written and read by the safetensors package."""

import json
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from support import assert_same, dtype_of

_TYPES = {
    "BF16": "bf16",
    "F8_E4M3": "f8e4m3fn",
    "F8_E8M0": "f8e8m0fnu",
    "I64": "s64",
    "I8": "s8",
    "I32": "s32",
}


def write(path, tensors, metadata=None):
    Path(path).parent.mkdir(exist_ok=True)
    dense = {name: np.array(x, order="C") for name, x in tensors.items()}
    Path(path).write_bytes(safetensors.numpy.save(dense, metadata))


def write_model(folder, tensors, **config):
    write(Path(folder, "model.safetensors"), tensors, {"format": "pt"})
    Path(folder, "config.json").write_text(json.dumps(config))


def write_ranks(folder, ranks, name="part{}.safetensors", first=0):
    for number, tensors in enumerate(ranks, first):
        write(Path(folder, name.format(number)), tensors)


def read(path):
    return {
        name: np.frombuffer(
            found["data"], dtype_of(_TYPES.get(found["dtype"], found["dtype"].lower()))
        ).reshape(found["shape"])
        for name, found in safetensors.deserialize(Path(path).read_bytes())
    }


def read_ranks(folder):
    return [read(path) for path in sorted(Path(folder).glob("*.safetensors"))]


def read_config(folder):
    return json.loads(Path(folder, "config.json").read_text())


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def assert_holds(path, expected):
    found = read(path)
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert_same(found[name], x)


def numbered(rows, columns=2):
    """A matrix in which each row holds its number."""
    return np.arange(rows, dtype=np.float32)[:, None].repeat(columns, 1)


def rows_held(folder, name):
    return [rank[name][:, 0].astype(int).tolist() for rank in read_ranks(folder)]
