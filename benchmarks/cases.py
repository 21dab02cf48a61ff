"""Every case: its input, our call, and the same job as an expression that the peers understand."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import xlarray as xl

from .peers import DEVICES, cast, formula, import_jax, movement, widened

MATRIX = 8192, 4096
LARGE = 8192, 16384
BLOCK = 128, 128
FP8 = xl.PrimitiveType.F8E4M3FN.dtype


@dataclass(frozen=True)
class Case:
    source: str  # a shape
    ours: Callable  # (literal, **options)
    view: Callable | None = None  # (array, its library) -> what is copied row-major
    peers: Callable | None = None  # (NumPy array) -> calls by name, for any other job
    prepare: Callable | None = None  # (literal) -> what `ours` takes in its place
    passes: float | None = None  # over the literal's bytes, for a call without `out`
    spread: float = 2  # of its integers

    def literal(self):
        shape = xl.Shape.parse(self.source)
        noise = np.random.default_rng(0).standard_normal(65_537, np.float32)
        if shape.element_type.is_integer:
            noise = np.abs(noise) * self.spread
        pattern = np.asarray(xl.asliteral(noise).convert(shape.element_type))
        return xl.asliteral(np.resize(pattern, shape.dimensions)).relayout(shape.layout)

    def call(self, literal):
        argument = self.prepare(literal) if self.prepare else literal
        return lambda **options: self.ours(argument, **options)


def text(element_type, dimensions, layout=""):
    return f"{element_type}{list(dimensions)}{layout}"


def permute(x, axes):
    return x.permute(axes) if hasattr(x, "permute") else x.transpose(axes)


def convert(source, target, dimensions=MATRIX):
    return Case(text(source, dimensions), lambda a, **k: a.convert(target, **k), lambda x, _: x)


def transpose(source, dimensions=MATRIX, axes=(1, 0), target=None):
    return Case(
        text(source, dimensions),
        lambda a, **k: a.transpose(axes, element_type=target, **k),
        lambda x, _: permute(x, axes),
    )


def tile(rows, columns):
    return Case(
        text("bf16", (rows, columns)),
        lambda a, **k: a.relayout("{1,0:T(8,128)(2,1)}", **k),
        lambda x, _: permute(x.reshape(rows // 8, 4, 2, columns // 128, 128), (0, 3, 1, 4, 2)),
    )


def cut(source, dimensions=MATRIX, start=(0, 0), strides=(1, 2)):
    return Case(
        text(source, dimensions),
        lambda a, **k: a.slice(start, dimensions, strides, **k),
        lambda x, _: x[tuple(map(slice, start, dimensions, strides))],
    )


def broadcast(source, dimensions=MATRIX, axis=0):
    return Case(
        text(source, [dimensions[axis]]),
        lambda a, **k: a.broadcast(dimensions, [axis], **k),
        lambda x, library: library.broadcast_to(x[None] if axis else x[:, None], dimensions),
    )


def hashed(source, dimensions=MATRIX, layout=""):
    def peers(x):
        from xxhash import xxh3_64_digest

        bits = x.view(f"i{x.itemsize}")
        if bits.flags.c_contiguous:
            return {"NumPy": lambda: xxh3_64_digest(bits)}
        copies = movement(lambda stored, _: stored.T, bits.T, bits.dtype)
        return {
            name: lambda c=copy: xxh3_64_digest(np.asarray(c())) for name, copy in copies.items()
        }

    return Case(text(source, dimensions, layout), xl.Literal.hash, peers=peers, passes=1)


def in_pairs(library, codes):
    return (codes[:, ::2] & 15) | (codes[:, 1::2] << 4)


def pack(source):
    def peers(x):
        return formula(in_pairs, x.view(np.uint8))

    return Case(text(source, LARGE), lambda a, **k: a.relayout("{1,0:E(4)}", **k), peers=peers)


def unpack(source):
    def peers(x):
        pairs = in_pairs(np, x.view(np.uint8))
        return formula(lambda library, both: library.stack([both & 15, both >> 4], -1), pairs)

    return Case(text(source, LARGE, "{1,0:E(4)}"), lambda a, **k: a.relayout("C", **k), peers=peers)


def equal(source, layout, other_layout):
    def peers(x):
        bits = x.view(f"i{x.itemsize}")
        if "E(4)" in layout:
            bits = in_pairs(np, bits)
        other = bits.copy("F" if other_layout == "F" else "C")
        if other.flags.c_contiguous:  # then the widest words are quickest
            bits, other = bits.view(np.int64), other.view(np.int64)
        return formula(lambda library, first, second: (first == second).all(), bits, other)

    def pair(a):
        return a, a.relayout(other_layout)

    return Case(text(source, MATRIX, layout), lambda both: both[0] == both[1], None, peers, pair, 2)


def in_blocks(x):
    return x.reshape(-1, BLOCK[0], x.shape[1] // BLOCK[1], BLOCK[1])


def quantise(source, dimensions=MATRIX):
    def steps(library, blocks):
        wide = widened(blocks)
        scales = library.amax(abs(wide), (1, 3))[:, None, :, None] / 448
        return cast(wide / scales, FP8), scales

    def ours(a):
        return xl.quantize(a, "f8e4m3fn", block=BLOCK)

    return Case(
        text(source, dimensions), ours, None, lambda x: formula(steps, in_blocks(x)), None, 1.5
    )


def dequantise(target, dimensions=MATRIX):
    def prepare(a):
        return xl.quantize(a, "f8e4m3fn", block=BLOCK)

    def peers(x):
        codes, scales = map(np.array, prepare(x))
        inputs = in_blocks(codes), scales[:, None, :, None].copy()
        return formula(lambda _, blocks, by: cast(widened(blocks) * by, x.dtype), *inputs)

    def ours(pair):
        return xl.dequantize(*pair, block=BLOCK, element_type=target)

    return Case(text(target, dimensions), ours, None, peers, prepare, 1.5)


def protos(name, source, spread=2):
    def case(ours, prepare):
        shape = text(source, (5000, 20_000 // xl.PrimitiveType(source).dtype.itemsize))
        return Case(shape, ours, None, lambda x: {"NumPy": x.tobytes}, prepare, 2, spread)

    return {
        f"to_proto {name}": case(xl.Literal.to_proto, None),
        f"from_proto {name}": case(xl.Literal.from_proto, xl.Literal.to_proto),
    }


def encode(name, rows, is_weighted=False):
    importance = np.linspace(0.1, 2, MATRIX[1], dtype=np.float32) if is_weighted else None
    source = text("bf16", (rows, MATRIX[1]))
    return Case(source, lambda a: xl.encode(a, name, importance=importance), passes=1.3)


def decode(name):
    def ours(blocks):
        return xl.decode(blocks, name, element_type="bf16")

    def prepare(a):
        blocks = xl.encode(a[:64], name, importance=np.ones(MATRIX[1]))
        return xl.asliteral(np.resize(blocks, (MATRIX[0], blocks.dimensions[1])))

    return Case(text("bf16", MATRIX), ours, prepare=prepare, passes=1.3)


def reshard(source, before, after):
    """From one partition spec on a 2 x 4 mesh to another or, with None, to the host."""

    def place(literal):
        mesh = xl.Mesh(xl.Client(DEVICES).devices, {"x": 2, "y": 4})
        array = xl.device_put(literal, xl.NamedSharding(mesh, before))
        if after is None:
            return array.to_literal
        target = xl.NamedSharding(mesh, after)
        return lambda: array.reshard(target).block_until_ready()

    def peers(x):
        jax = import_jax()
        mesh = jax.sharding.Mesh(np.reshape(jax.devices("cpu"), (2, 4)), ("x", "y"))
        old, new = (jax.NamedSharding(mesh, jax.P(*spec)) for spec in (before, after or ()))
        shards = [shard.data for shard in jax.device_put(x, old).addressable_shards]
        # An array remembers its host copy, so each call needs a new one.
        array = functools.partial(jax.make_array_from_single_device_arrays, x.shape, old, shards)
        if after is None:
            return {"JAX": lambda: np.asarray(array())}
        compiled = jax.jit(lambda value: value, out_shardings=new)
        return {
            "JAX": lambda: compiled(array()).block_until_ready(),
            "JAX device_put": lambda: jax.device_put(array(), new).block_until_ready(),
        }

    return Case(text(source, MATRIX), lambda move: move(), None, peers, place, 2)


BOARD = {
    "convert f32 to bf16": convert("f32", "bf16"),
    "convert bf16 to f32": convert("bf16", "f32"),
    "convert f32 to s8": convert("f32", "s8"),
    "convert bf16 to f8e4m3fn": convert("bf16", "f8e4m3fn"),
    "convert f8e4m3fn to bf16": convert("f8e4m3fn", "bf16"),
    "transpose f32": transpose("f32"),
    "transpose bf16": transpose("bf16"),
    "transpose u8": transpose("u8"),
    "transpose f32 5003x4999": transpose("f32", (5003, 4999)),
    "transpose f32 to bf16": transpose("f32", target="bf16"),
    "transpose bf16 to f8e4m3fn": transpose("bf16", target="f8e4m3fn"),
    "transpose u8 NHWC to NCHW": transpose("u8", (256, 224, 224, 3), (0, 3, 1, 2)),
    "transpose f32 rank 6": transpose("f32", (15, 15, 15, 15, 15, 32), (5, 4, 3, 2, 1, 0)),
    "transpose bf16 heads": transpose("bf16", (8, 2048, 32, 64), (0, 2, 1, 3)),
    "transpose u8 short axes": transpose("u8", (4237, 18, 18, 21, 3), (0, 2, 4, 3, 1)),
    "transpose u8 11x13 matrices": transpose("u8", (700_000, 11, 13), (0, 2, 1)),
    "relayout bf16 to TPU tiles": tile(*MATRIX),
    "slice f32 box": cut("f32", start=(100, 100), strides=(1, 1)),
    "slice bf16 every other": cut("bf16"),
    "broadcast f32 row": broadcast("f32", axis=1),
    "broadcast bf16 column": broadcast("bf16"),
    "pack s4": pack("s4"),
    "unpack s4": unpack("s4"),
    "hash f32": hashed("f32"),
    "hash bf16 column-major": hashed("bf16", layout="{0,1}"),
    "equal f32": equal("f32", "", "C"),
    "equal bf16 across layouts": equal("bf16", "", "F"),
    "equal s4": equal("s4", "", "C"),
    "equal s4 packed": equal("s4", "{1,0:E(4)}", "K"),
    "quantise bf16 to block fp8": quantise("bf16"),
    "dequantise block fp8 to bf16": dequantise("bf16"),
    **protos("f32", "f32"),
    **protos("s32 below 128", "s32"),
    **protos("s64 below 128", "s64"),
    **protos("s32 token ids", "s32", spread=30_000),
    "reshard f32 rows to columns": reshard("f32", [("x", "y")], [None, ("x", "y")]),
    "reshard bf16 2x4 to 4x2": reshard("bf16", ["x", "y"], ["y", "x"]),
    "reshard f32 2x4 to the host": reshard("f32", ["x", "y"], None),
}

# The sweep is every operation at every element width and size.
OPERATIONS = {
    "convert": lambda source, size: convert(source, "bf16" if source == "f32" else "f32", size),
    "transpose": transpose,
    "slice": cut,
    "broadcast": broadcast,
    "hash": hashed,
}
TYPES = "f8e4m3fn", "bf16", "f32", "f64"
SIZES = {"cache": (256, 256), "memory": (4096, 4096)}
SWEEP = {
    f"{operation} {element_type} {size}": make(element_type, SIZES[size])
    for operation, make in OPERATIONS.items()
    for element_type in TYPES
    for size in SIZES
}
GRID_TYPES = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"
# One block type of each kind, for the gate. `block_types` measures them all.
BLOCKS = {
    **{f"encode {name}": encode(name, 2048) for name in ("q4_0", "q8_0", "mxfp4")},
    **{f"encode {name}": encode(name, 256) for name in ("q3_k", "q4_k", "q6_k", "iq4_xs")},
    "encode q4_k with importance": encode("q4_k", 256, is_weighted=True),
    **{f"encode {name}": encode(name, 64, is_weighted=True) for name in GRID_TYPES},
    **{f"decode {name}": decode(name) for name in ("q5_0", "q4_k", "iq4_xs", *GRID_TYPES)},
}
CASES = BOARD | SWEEP | BLOCKS
