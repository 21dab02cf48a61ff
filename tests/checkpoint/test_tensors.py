"""Lazy tensors compose: any chain of them reads as the same chain of NumPy's operations."""

import os
import sys

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.arrays import swapped
from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.joined import Joined, RankPart
from xlarray.checkpoint.schemes.encoding import Encoding, ScalingEncoder
from xlarray.engine import budgets
from xlarray.graph.codecs.decoded import Decoded
from xlarray.graph.nodes import Source
from xlarray.graph.rewrites import reshaped
from xlarray.kernels.scaling.codecs import Codes, ScaleRule
from xlarray.literal.lazy import of_node
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import format_of
from xlarray.shape.sharding.overlaps import Piece

from model_files import numbered, write
from support import assert_same, run_python

FP8, F32 = xl.PrimitiveType.F8E4M3FN, xl.PrimitiveType.F32


def transposed(rng, tensor, x):
    return swapped(tensor), x.T


def cast(rng, tensor, x):
    wanted = xl.PrimitiveType(str(rng.choice(["bf16", "f16", "f32"])))
    return judged_cast(tensor, wanted, False), x.astype(np.float32).astype(wanted.dtype)


def requantized(rng, tensor, x):
    block = tuple(int(rng.integers(1, size + 1)) for size in x.shape)
    values = xl.dequantize(*xl.quantize(x, FP8, block=block), block=block)
    encoding = Encoding(Codes(format_of(FP8)), ScaleRule(), FP8, F32)
    codes, scales = ScalingEncoder(tensor, "w", encoding, block).planes()
    return Decoded(codes, encoding.codes, block, scales), np.asarray(values)


def refolded(rng, tensor, x):
    """Through another rank, to other dimensions."""
    rows = rng.choice([n for n in range(2, x.size // 2 + 1) if x.size % n == 0]).item()
    between = [(x.size,), (len(x), 1, x.shape[1]), (*x.shape, 1), (1, x.size)][rng.integers(4)]
    return reshaped(reshaped(tensor, between), (rows, x.size // rows)), x.reshape(rows, -1)


def rolled(rng, tensor, x):
    """With the rows from some cut on first, and one of them twice."""
    (rows, columns), cut = x.shape, int(rng.integers(1, len(x)))
    boxes = [(0, rows - cut, cut), (rows - cut, cut, 0), (0, 1, cut)]
    pieces = (Piece(Box((start, 0), (size, columns)), (own, 0)) for start, size, own in boxes)
    parts = tuple(RankPart(piece, tensor, "") for piece in pieces)
    return Joined(tensor.element_type, x.shape, parts), np.roll(x, -cut, 0)


@pytest.mark.usefixtures("either_size")
def test_any_chain_gives_any_box(rng, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 600)
    for _ in range(40):
        x = rng.standard_normal(rng.integers(2, 20, 2), np.float32)
        tensor = Source.of_numbers(x)
        for step in rng.choice([transposed, cast, requantized, rolled, refolded], 4):
            tensor, x = step(rng, tensor, x)
        start = tuple(rng.integers(x.shape).tolist())
        box = Box.between(start, tuple((rng.integers(start, x.shape) + 1).tolist()))
        assert_same(of_node(tensor)[box.slices], x[box.slices])
        assert_same(of_node(tensor)[::-1, start[1] :: 3], x[::-1, start[1] :: 3])
        assert_same(of_node(tensor)[rows := rng.integers(len(x), size=5)], x[rows])


@pytest.mark.usefixtures("in_empty_folder")
def test_a_file_that_is_overwritten_meanwhile_is_an_error():
    write("in", {"w": numbered(4)})

    def overwrite(done, total):
        with open("in", "r+b") as file:
            file.seek(-4, os.SEEK_END)
            file.write(b"late")
        os.utime("in", (0, 0))

    with pytest.raises(xl.Error, match="in: the file changed while it was being read"):
        checkpoint.convert("in", "out", progress=overwrite)
    assert os.listdir() == ["in"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.usefixtures("in_empty_folder")
def test_files_are_neither_kept_open_nor_kept_mapped():
    code = """
        import gc, os, resource
        from xlarray import checkpoint
        xl.save("in", {"w": np.arange(600.0).reshape(300, 2), "b": np.ones(3)})
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 40))
        checkpoint.split("in", "ranks", ways=300, rules="w=0")
        kept = [xl.load("in")["w"] for _ in range(100)]
        assert kept[0] == xl.load("ranks")["w"]
        del kept
        gc.collect()
        print(os.getcwd() in open("/proc/self/maps").read())
    """
    assert run_python(code) == "False"
