"""One job in every peer, by each of its ways. A peer that is not installed is left out.

A call's name is its peer's, followed by the way if that is not the plain one.
"""

import contextlib
import os
import shutil

import numpy as np

DEVICES = 8


def import_jax():
    import jax

    jax.config.update("jax_num_cpu_devices", DEVICES)
    jax.config.update("jax_enable_x64", True)
    return jax


def tensor_of(x):
    """Share the memory of an array that is dense in row-major or column-major order."""
    import torch

    if not x.flags.c_contiguous:
        return tensor_of(x.T).T
    return torch.from_numpy(x.view(np.uint8)).view(getattr(torch, x.dtype.name))


def cast(x, dtype):
    """Give a new, row-major array of this type, in any library."""
    if isinstance(x, np.ndarray):
        return x.astype(dtype, order="C")
    if hasattr(x, "astype"):
        return x.astype(dtype).copy()
    import torch

    return x.to(
        getattr(torch, np.dtype(dtype).name), memory_format=torch.contiguous_format, copy=True
    )


def widened(x):
    return x.float() if hasattr(x, "float") else x.astype(np.float32)


def formula(function, *arrays):
    """Give calls of `function(library, *arrays)`. Each library has the arrays in its own memory."""
    calls = {"NumPy": lambda: function(np, *arrays)}
    with contextlib.suppress(ImportError):
        import torch

        tensors = list(map(tensor_of, arrays))
        torch.compiler.reset()
        compiled = torch.compile(lambda *given: function(torch, *given), dynamic=False)
        calls["torch"] = lambda: function(torch, *tensors)
        if shutil.which(os.environ.get("CXX", "g++")):
            calls["torch compile"] = lambda: compiled(*tensors)
    with contextlib.suppress(ImportError):
        jax = import_jax()
        # JAX keeps its arrays row-major, so one that is not is transposed within the call.
        turned = [not x.flags.c_contiguous for x in arrays]
        held = [
            jax.numpy.array(x.T if turns else x) for x, turns in zip(arrays, turned, strict=True)
        ]

        def in_jax(*given):
            pairs = zip(given, turned, strict=True)
            return function(jax.numpy, *(x.T if turns else x for x, turns in pairs))

        jitted = jax.jit(in_jax)
        calls["JAX"] = lambda: jax.block_until_ready(jitted(*held))
    return calls


def movement(view, x, dtype):
    """Give calls that copy `view(x, library)` row-major, in this type."""
    calls = formula(lambda library, given: cast(view(given, library), dtype), x)
    if "JAX" in calls and not view(x, np).flags.c_contiguous:
        jax = import_jax()
        convert = jax.jit(lambda given: given.astype(dtype)) if dtype != x.dtype else lambda y: y
        # This is XLA's own transposer, which is often faster than what it compiles.
        calls["JAX device_put"] = lambda: convert(jax.device_put(view(x, np))).block_until_ready()
    return calls
