"""Ten whole jobs for the lazy array, each from a caller's arrays into memory that exists.

A chain's steps are written once, in the words of a `Dialect`, so every library does the same work.
Importing this module needs neither a peer nor `xl.lazy`, which the gate's base may lack.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

import xlarray as xl

from .peers import tensor_of

PEERS = "NumPy", "torch", "torch.compile", "jax.jit"
BF16, FP8 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
PAGE = 16, 8, 128  # tokens, heads, and the size of a head
BORDERS = (1, 2), (3, 5)


class Dialect(NamedTuple):
    """The steps that libraries spell differently. The defaults are NumPy's."""

    widen: Callable = operator.methodcaller("astype", np.float32)
    permute: Callable = lambda x, axes: x.transpose(axes)
    mirror: Callable = lambda images: images[:, :, ::-1]
    pad: Callable = lambda x: np.pad(x, BORDERS)


class Trial(NamedTuple):
    """One job on its inputs."""

    ours: Callable  # it gives the arrays that it has made or written
    moved_bytes: int  # read plus written
    peers: dict[str, Callable]  # each imports its library, and gives a call like `ours`


def noise(dtype, *dimensions, seed=0):
    random = np.random.default_rng(seed)
    values = random.integers(256, size=65_537) if dtype is np.uint8 else random.normal(size=65_537)
    return np.resize(values.astype(dtype), dimensions)


def drawn(count, among, may_repeat=True):
    return np.random.default_rng(0).choice(among, count, replace=may_repeat)


def chain(steps, inputs, dtype, read_bytes):
    """Write what the steps give to an array of this type. Every library casts as it writes.

    `read_bytes` are those that are read for each element of the result.
    """
    words = Dialect(widen=lambda x: x, pad=lambda x: x.pad(BORDERS))

    def lazily():
        return steps(words, *(x if x.dtype == np.int64 else xl.lazy(x) for x in inputs))

    out = np.ones(lazily().dimensions, dtype)

    def ours():
        xl.copyto(out, lazily())
        return [out]

    def with_numpy():
        target = np.ones_like(out)

        def call():
            np.copyto(target, steps(Dialect(), *inputs), casting="unsafe")
            return [target]

        return call

    def with_torch(compiles):
        import torch

        own = Dialect(
            torch.Tensor.float,
            torch.permute,
            lambda images: images.flip(2),
            lambda x: torch.nn.functional.pad(x, (*BORDERS[1], *BORDERS[0])),
        )

        def fill(target, *tensors):
            return [target.copy_(steps(own, *tensors))]

        return torch_call(fill, [np.ones_like(out), *inputs], compiles)

    def with_jax():
        import jax.numpy as jnp

        own = Dialect(pad=lambda x: jnp.pad(x, BORDERS))
        return jax_call(lambda _, *arrays: steps(own, *arrays).astype(dtype), [out, *inputs])

    moved = out.nbytes + out.size * read_bytes
    return Trial(ours, moved, all_peers(with_numpy, with_torch, with_jax))


def all_peers(with_numpy, with_torch, with_jax):
    eager, compiled = (functools.partial(with_torch, compiles) for compiles in (False, True))
    return dict(zip(PEERS, [with_numpy, eager, compiled, with_jax], strict=True))


def torch_call(function, arrays, compiles):
    import torch

    if compiles:
        torch.compiler.reset()  # or the chains, which share their code, would reach its limit
        function = torch.compile(function, dynamic=False)
    return functools.partial(function, *map(tensor_of, arrays))


def jax_call(function, arrays):
    """The first array gives its memory to the result, which takes its place in the next call."""
    import jax

    compiled = jax.jit(function, donate_argnums=0, keep_unused=True)
    held = list(map(jax.numpy.array, arrays))

    def call():
        held[0] = compiled(*held).block_until_ready()
        return held[:1]

    return call


def image_chain(steps, images, *others):
    mean, deviation = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
    return chain(steps, [images, 1 / (255 * deviation), -mean / deviation, *others], BF16, 1)


def normalise(count):
    def steps(do, images, scale, shift):
        return do.permute(do.widen(images) * scale + shift, (0, 3, 1, 2))

    return image_chain(steps, noise(np.uint8, count, 224, 224, 3))


def augment(count):
    def steps(do, images, scale, shift, chosen):
        crops = do.mirror(images[:, 9:233, 21:245][chosen])
        return do.permute(do.widen(crops) * scale + shift, (0, 3, 1, 2))

    return image_chain(steps, noise(np.uint8, 4 * count, 256, 256, 3), drawn(count, 4 * count))


def patchify(count):
    def steps(do, images, scale, shift):
        squares = (do.widen(images) * scale + shift).reshape((count, 14, 16, 14, 16, 3))
        return do.permute(squares, (0, 1, 3, 5, 2, 4)).reshape((-1, 3 * 16 * 16))

    return image_chain(steps, noise(np.uint8, count, 224, 224, 3))


def gather_pages(count):
    def steps(do, pool, pages, scales):
        return do.widen(pool[pages]) * scales

    pool, pages = noise(BF16, 2 * count, *PAGE), drawn(count, 2 * count, may_repeat=False)
    return chain(steps, [pool, pages, noise(np.float32, PAGE[1], 1)], FP8, 2)


def scatter_pages(count):
    pool, pages = noise(BF16, 3 * count, *PAGE), drawn(count, 3 * count, may_repeat=False)
    codes = noise(FP8, count, *PAGE, seed=1)

    def ours():
        xl.copyto(xl.lazy(pool)[pages], codes)
        return [pool]

    def with_numpy():
        target = noise(BF16, *pool.shape)

        def call():
            target[pages] = codes
            return [target]

        return call

    def with_torch(compiles):
        def fill(target, places, values):
            return [target.index_copy_(0, places, values.bfloat16())]

        return torch_call(fill, [noise(BF16, *pool.shape), pages, codes], compiles)

    def with_jax():
        def filled(target, places, values):
            return target.at[places].set(values.astype(BF16), unique_indices=True)

        return jax_call(filled, [noise(BF16, *pool.shape), pages, codes])

    return Trial(ours, 3 * codes.size, all_peers(with_numpy, with_torch, with_jax))


def look_up(count):
    rows = count * 5 // 2
    inputs = noise(BF16, rows, 512), drawn(count, rows)
    return chain(lambda _, table, tokens: table[tokens], inputs, np.float32, 2)


def average(count):
    inputs = [noise(BF16, count, 4096, seed=seed) for seed in range(2)]
    return chain(lambda do, a, b: (do.widen(a) + do.widen(b)) * 0.5, inputs, BF16, 4)


def half_of_experts(count):
    experts = noise(FP8, 8, count, 4096)
    return chain(lambda do, x: do.permute(x, (0, 2, 1))[:, :2048], [experts], FP8, 1)


def pad_and_cast(count):
    return chain(lambda do, x: do.pad(x), [noise(np.float32, count, 4001)], BF16, 4)


def changed_weights(count):
    """One element in a hundred differs. The compilers would need to know how many in advance."""
    old = noise(BF16, count * 4096)
    new = old.copy()
    old_bits, new_bits = old.view(np.int16), new.view(np.int16)
    new_bits[drawn(old.size // 100, old.size)] ^= 1

    def with_numpy():
        def call():
            positions = np.flatnonzero(old_bits != new_bits)
            return positions, new[positions]

        return call

    def with_torch():
        def find(before, after, values):
            positions = (before != after).nonzero()[:, 0]
            return positions, values[positions]

        return torch_call(find, [old_bits, new_bits, new], compiles=False)

    peers = {"NumPy": with_numpy, "torch": with_torch}
    return Trial(lambda: xl.changes(old, new), 2 * old.nbytes, peers)


# Each job, and its number of images, pages, tokens or rows.
CHAINS = {
    "normalise NHWC to NCHW": (normalise, 256),
    "draw, crop, mirror, normalise": (augment, 256),
    "normalise and patchify": (patchify, 256),
    "gather pages, scale to fp8": (gather_pages, 2048),
    "scatter fp8 pages": (scatter_pages, 1365),
    "look up embeddings": (look_up, 40_000),
    "average two weights": (average, 8192),
    "half of transposed experts": (half_of_experts, 2560),
    "pad and cast": (pad_and_cast, 8192),
    "changed weights": (changed_weights, 8192),
}


def trial_of(name):
    make, count = CHAINS[name]
    return make(count)


def installed_peers(trial):
    """Give each peer's call by name. A missing peer is left out."""
    calls = {}
    for name, prepare in trial.peers.items():
        with contextlib.suppress(ImportError):
            calls[name] = prepare()
    return calls
