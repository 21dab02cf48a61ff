"""Small calls as callers write them, from their own arrays, beside their own library.

Each function gives our call and the library's. It uses only public names, for the gate's base.
"""

import importlib.util
import itertools

import ml_dtypes
import numpy as np

import xlarray as xl

BF16 = np.dtype(ml_dtypes.bfloat16)
REPEATS = 200


def matrix(rows=8):
    return np.random.default_rng(0).standard_normal((rows, 8), np.float32)


def copy_arrays():
    x, out = matrix(), np.empty((8, 8), BF16)
    return lambda: xl.copyto(out, x), lambda: np.copyto(out, x, casting="unsafe")


def convert_literal():
    literal = xl.asliteral(x := matrix())
    return lambda: literal.convert("bf16"), lambda: x.astype(BF16)


def transpose_literal():
    literal = xl.asliteral(x := matrix())
    return lambda: literal.transpose((1, 0)), lambda: x.T.copy()


def moving_slice():
    literal, starts = xl.asliteral(x := matrix(5000)), itertools.cycle(range(4990))
    return (
        lambda: literal[(start := next(starts)) : start + 8],
        lambda: x[(start := next(starts)) : start + 8].copy(),
    )


def array_in_and_out():
    x = matrix()
    return lambda: np.asarray(xl.asliteral(x).convert("bf16")), lambda: x.astype(BF16)


def hash_literal():
    import xxhash

    return xl.asliteral(x := matrix()).hash, lambda: xxhash.xxh3_64_intdigest(x)


def copy_tensors():
    import torch

    x, out = torch.from_numpy(matrix()), torch.empty(8, 8, dtype=torch.bfloat16)
    return lambda: xl.copyto(out, x), lambda: out.copy_(x)


def tensor_in_and_out():
    import torch

    x = torch.from_numpy(matrix())
    return lambda: torch.from_dlpack(xl.asliteral(x).convert("bf16")), x.bfloat16


_ALL = {
    "copyto between ndarrays": (copy_arrays, "numpy"),
    "convert a Literal": (convert_literal, "numpy"),
    "transpose a Literal": (transpose_literal, "numpy"),
    "a slice with a new start": (moving_slice, "numpy"),
    "ndarray in, cast, ndarray out": (array_in_and_out, "numpy"),
    "hash a Literal": (hash_literal, "xxhash"),
    "copyto between tensors": (copy_tensors, "torch"),
    "tensor in, cast, tensor out": (tensor_in_and_out, "torch"),
}
CALLS = {name: make for name, (make, library) in _ALL.items() if importlib.util.find_spec(library)}


def contenders(name):
    """Each makes its call `REPEATS` times, since reading the clock takes a fifth of one."""

    def repeated(call):
        def run():
            for _ in range(REPEATS):
                call()

        return run

    return dict(zip(("ours", "library"), map(repeated, CALLS[name]()), strict=True))
