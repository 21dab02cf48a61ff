"""Random lazy arrays and targets, each beside what NumPy makes of the same steps.

Every array touches an inaccessible page with its first byte or with its last. Few can do both, so
`check_twice` draws each case once for either side.
"""

import math
import operator
from typing import NamedTuple

import numpy as np

import xlarray as xl
from xlarray.engine.buffers import Buffer
from xlarray.graph.nodes import FileSource
from xlarray.literal.interop.ndarrays import node_of_ndarray
from xlarray.literal.lazy import of_node

from support import (
    assert_same,
    guarded,
    permutation,
    random_array,
    random_dimensions,
    random_layout,
    stored_bytes,
)

MOST_ELEMENTS = 30_000
SPECIALS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-40, -1e-45, 5e-324, 1.0, -1.0, 3e38]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv]


class MemoryFile:
    """It stands for a file, and gives each range next to an inaccessible page."""

    def __init__(self, data, is_remote=False, is_compressed=False, at_end=True):
        self.data, self.is_remote, self.is_compressed = bytes(data), is_remote, is_compressed
        self.at_end, self.reads, self.has_changed = at_end, [], False

    @property
    def whole(self):
        return self

    def check_unchanged(self):
        if self.has_changed:
            raise xl.errors.InvalidValueError("the file has changed")

    def read(self, start, stop):
        assert 0 <= start <= stop <= len(self.data)
        self.reads.append(stop - start)
        memory = guarded(stop - start, self.at_end)
        memory[:] = np.frombuffer(self.data, np.uint8)[start:stop]
        return Buffer.borrow(memory)


def in_file(array, **options):
    """Give a lazy array with these values and strides, and the file that it reads."""
    source = node_of_ndarray(array)
    file = MemoryFile(b"header!" + np.asarray(source.buffer).tobytes(), **options)
    return of_node(FileSource(source.element_type, source.view, file, 7)), file


def type_of(array):
    return xl.lazy(array).shape.element_type


def cast(array, row, saturate=False):
    """NumPy is the reference for the common floats. Else it is a plain, dense conversion."""
    if array.dtype == row.dtype and not saturate:
        return array
    if {str(type_of(array)), str(row)} <= {"f16", "bf16", "f32", "f64"} and not saturate:
        return array.astype(row.dtype)
    flat = xl.asliteral(array.flatten()).convert(row, saturate=saturate)
    return np.asarray(flat).reshape(array.shape)


def is_nan(array):
    return array != array


def assert_same_but_for_nans(actual, expected):
    """The sign and payload of a computed NaN depend on the processor."""
    actual, expected = np.array(actual), np.array(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    both = is_nan(actual) & is_nan(expected)
    actual[both] = expected[both]
    assert_same(actual, expected)


class Pair(NamedTuple):
    lazy: xl.Lazy
    values: np.ndarray
    is_computed: bool = False

    def check(self, actual):
        (assert_same_but_for_nans if self.is_computed else assert_same)(actual, self.values)


class Chains:
    """It draws arrays, steps and targets. `log` tells what it has drawn."""

    def __init__(self, seed, types, at_end):
        self.rng, self.at_end, self.log = np.random.default_rng(seed), at_end, []
        self.types = [xl.PrimitiveType(name) for name in types]

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def below(self, limit):
        return int(self.rng.integers(limit))

    # Arrays.

    def dimensions(self):
        sizes = random_dimensions(self.rng, MOST_ELEMENTS // 2, 4)
        if self.chance(0.3):
            sizes = self.factors(self.pick([720, 2310, 4096, 12_000]))
        return (*sizes, 0)[::-1] if self.chance(0.02) else sizes

    def factors(self, count):
        if not count:
            return self.pick([(0,), (3, 0), (0, 2, 0)])
        sizes = []
        for _ in range(self.below(4)):
            sizes.append(self.pick([n for n in range(1, min(count, 400) + 1) if count % n == 0]))
            count //= sizes[-1]
        return tuple(self.rng.permutation([*sizes, count]).tolist())

    def values(self, row, dimensions):
        values = random_array(self.rng, row, dimensions)
        if row.is_floating and self.chance(0.7):
            numbers = np.array(self.rng.normal(0, 4, dimensions))
            is_special = self.rng.random(dimensions) < 0.05
            numbers[is_special] = self.rng.choice(SPECIALS, np.count_nonzero(is_special))
            return numbers.astype(row.dtype)
        return values

    def strided(self, values, may_misfit=True):
        """Give an ndarray with gaps, flips and any order of axes, and the bytes that it spans."""
        dtype, is_dense = values.dtype, self.chance(0.4)
        step = dtype.itemsize
        if may_misfit and self.chance(0.1):
            step += self.pick([1, 3])  # as for a field of a structured array
        if may_misfit and dtype.kind in "iufc" and dtype.isbuiltin == 1 and self.chance(0.1):
            dtype = dtype.newbyteorder()
        strides, axes = [0] * values.ndim, range(values.ndim)[::-1]
        for axis in axes if self.chance(0.5) else permutation(self.rng, values.ndim):
            step *= 1 if is_dense else self.pick([1, 1, 1, 2])
            strides[axis] = step if is_dense or self.chance(0.8) else -step
            step *= values.shape[axis] + (0 if is_dense else self.below(2))
        reaches = [max(n - 1, 0) * stride for n, stride in zip(values.shape, strides, strict=True)]
        skew = self.pick([0, 0, 0, 1])  # which leaves it unaligned
        memory = guarded(sum(map(abs, reaches)) + dtype.itemsize + skew, self.at_end)
        memory[:] = 0xA5
        offset = skew - sum(reach for reach in reaches if reach < 0)
        array = np.ndarray(values.shape, dtype, memory, offset, strides)
        array[...] = values
        self.log.append(f"ndarray {dtype} {values.shape} strides {strides} skew {skew}")
        return array, memory

    def literal(self, values):
        """Give a Literal that may be tiled and packed, and its bytes."""
        row, layout = type_of(values), random_layout(self.rng, values.ndim)
        if row.bits in (1, 2, 4) and self.chance(0.8):
            tiles = layout.tiles if self.chance(0.4) else ()
            layout = xl.Layout(layout.minor_to_major, tiles=tiles, element_size_in_bits=row.bits)
        shape = xl.Shape(row, values.shape, layout)
        if shape.byte_size > 50 * MOST_ELEMENTS:
            shape = xl.Shape(row, values.shape)
        memory = guarded(shape.byte_size, self.at_end)
        memory[:] = np.frombuffer(stored_bytes(values, shape.layout), np.uint8)
        self.log.append(f"literal {shape}")
        return xl.Literal.from_buffer(memory, shape), memory

    def source(self, dimensions, row=None):
        values, kind = self.values(row or self.pick(self.types), dimensions), self.rng.random()
        if kind < 0.25 and values.size:
            return Pair(xl.lazy(self.literal(values)[0]), values)
        if kind < 0.4:
            options = {"is_remote": self.chance(0.3), "is_compressed": self.chance(0.2)}
            self.log.append(f"in a file {options}:")
            array, _ = self.strided(values, may_misfit=False)
            return Pair(in_file(array, at_end=self.at_end, **options)[0], values)
        return Pair(xl.lazy(self.strided(values)[0]), values)

    # Steps that only move elements. Each takes a pair and gives one.

    def entry(self, size):
        if size and self.chance(0.12):
            return self.below(2 * size) - size
        if self.chance(0.4):
            return slice(None, None, self.pick([1, 1, -1]))
        low, high = self.below(size // 3 + 1), size - self.below(size // 3 + 1)
        step = self.pick([1, 1, 1, 2, 3, 7])
        return slice(low, high, step) if self.chance(0.75) else slice(high, low or None, -step)

    def indices(self, size, most):
        count = min(self.pick([1, 2, 6, size, 2 * size]), most) if size else 0
        indices = self.rng.integers(-size, max(size, 1), count)
        if self.chance(0.25) and count:
            indices = indices.reshape(self.factors(count)[0], -1)
        return indices.tolist() if self.chance(0.3) and count else indices

    def index(self, pair, takes=False):
        sizes = pair.values.shape
        key = [self.entry(size) for size in sizes]
        if takes and sizes:
            axis = self.below(len(sizes))
            key = key if self.chance(0.5) else [slice(None)] * len(sizes)
            most = MOST_ELEMENTS * sizes[axis] // max(pair.values.size, 1)
            key[axis] = self.indices(sizes[axis], max(most, 1))
        if self.chance(0.3):
            first = last = self.below(len(key) + 1)
            while last < len(key) and isinstance(key[last], slice) and self.chance(0.7):
                last += 1
            key[first:last] = [...]
        if self.chance(0.15):
            key.insert(self.below(len(key) + 1), None)
        self.log.append(f"[{key}]"[:300])
        key = tuple(key)
        whole = key if any(entry is ... for entry in key) else (*key, ...)  # never a scalar
        return pair._replace(lazy=pair.lazy[key], values=pair.values[whole])

    def take(self, pair):
        return self.index(pair, takes=True)

    def transpose(self, pair):
        rank = pair.values.ndim
        axes = [axis - rank * self.below(2) for axis in permutation(self.rng, rank)]
        self.log.append(f"transpose {axes}")
        return pair._replace(lazy=pair.lazy.transpose(axes), values=pair.values.transpose(axes))

    def reshape(self, pair, sizes=None):
        if sizes is None:
            old, axis = pair.values.shape, self.below(pair.values.ndim + 1)
            last = axis + self.pick([1, 2, 2, 5])
            count = math.prod(old[axis:last])
            sizes = (
                *old[:axis],
                *(self.factors(count) if self.chance(0.6) else [count]),
                *old[last:],
            )
            sizes = sizes if len(sizes) < 7 else (pair.values.size,)
        self.log.append(f"reshape {sizes}")
        return pair._replace(lazy=pair.lazy.reshape(sizes), values=pair.values.reshape(sizes))

    def broadcast(self, pair):
        axis, count = self.below(pair.values.ndim + 1), self.pick([1, 2, 5, 70])
        if pair.values.size * count > MOST_ELEMENTS:
            return pair
        values = np.expand_dims(pair.values, axis).repeat(count, axis)
        axes = [other for other in range(values.ndim) if other != axis]
        self.log.append(f"broadcast {values.shape} {axes}")
        return pair._replace(lazy=pair.lazy.broadcast(values.shape, axes), values=values)

    def pad(self, pair):
        widths = [(self.pick([0, 0, 1, 3]), self.pick([0, 0, 2])) for _ in pair.values.shape]
        inner = [slice(low, low + n) for (low, _), n in zip(widths, pair.values.shape, strict=True)]
        sizes = [own.stop + high for own, (_, high) in zip(inner, widths, strict=True)]
        if math.prod(sizes) > MOST_ELEMENTS:
            return pair
        constant = self.values(type_of(pair.values), ())
        values = np.broadcast_to(constant, sizes).copy()
        values[(*inner, ...)] = pair.values
        self.log.append(f"pad {widths}")
        return pair._replace(lazy=pair.lazy.pad(widths, constant), values=values)

    def concatenate(self, pair):
        sizes = pair.values.shape
        if not sizes or pair.values.size > MOST_ELEMENTS // 2:
            return pair
        axis, parts = self.below(len(sizes)), [pair]
        for _ in range(20 if pair.values.size < 500 and self.chance(0.1) else self.pick([1, 2])):
            own = *sizes[:axis], self.below(sizes[axis] + 2), *sizes[axis + 1 :]
            part = pair if self.chance(0.3) else self.source(own, type_of(pair.values))
            parts.insert(self.below(len(parts) + 1), part)
        self.log.append(f"concatenate {[part.values.shape for part in parts]} along {axis}")
        lazy = xl.concatenate([part.lazy for part in parts], axis - len(sizes) * self.below(2))
        values = np.concatenate([part.values for part in parts], axis)
        return pair._replace(lazy=lazy, values=values)

    # Steps that compute.

    def type_for(self, pair):
        """Draw a type that the values convert to, with a result that no NaN's sign decides."""
        own = type_of(pair.values)
        has_nans = pair.is_computed and is_nan(pair.values).any()
        fitting = [
            row
            for row in self.types
            if (row.is_complex or not own.is_complex)
            and not (has_nans and row.is_floating and row.bits < 8)
        ]
        return self.pick(fitting or [own])

    def convert(self, pair):
        row, saturate = self.type_for(pair), self.chance(0.15)
        self.log.append(f"convert {row} saturate={saturate}")
        lazy = pair.lazy.convert(row, saturate=saturate)
        return Pair(lazy, cast(pair.values, row, saturate), True)

    def as_operand(self, pair):
        row = type_of(pair.values)
        if row.is_floating or row.bits <= 16:
            return pair
        return Pair(pair.lazy.convert("f32"), cast(pair.values, xl.PrimitiveType.F32), True)

    def operand_for(self, pair, earlier):
        """Draw a number, an array that broadcasts, or a step of the chain so far."""
        sizes, kind = pair.values.shape, self.rng.random()
        if kind < 0.3:
            number = self.pick([2, 0.1, -3.5, True, *SPECIALS])
            return Pair(number, number)
        real = [one for one in earlier if one.values.dtype.kind != "c"]
        alike = [one for one in real if one.values.size == pair.values.size]
        if kind < 0.55 and alike:
            return self.as_operand(self.reshape(self.pick(alike), sizes))
        own = tuple(1 if self.chance(0.3) else size for size in sizes)
        row = self.pick([row for row in self.types if not row.is_complex])
        return self.as_operand(self.source(own[self.below(2) :], row))

    def arithmetic(self, pair, earlier):
        if pair.values.dtype.kind == "c":
            return pair
        operation = self.pick([*BINARY, *BINARY, operator.neg, abs])
        operands = [self.as_operand(pair)]
        if operation in BINARY:
            operands.insert(self.below(2), self.operand_for(pair, earlier))
        is_wide = any(getattr(one.values, "dtype", None) == np.float64 for one in operands)
        wide = np.float64 if is_wide else np.float32
        self.log.append(f"{operation.__name__} {[one.lazy for one in operands]}")
        values = operation(*(np.asarray(one.values).astype(wide) for one in operands))
        return Pair(operation(*(one.lazy for one in operands)), np.asarray(values), True)

    def chain(self):
        pairs = [self.source(self.dimensions())]
        moves = [self.index, self.take, self.transpose, self.reshape]
        steps = [*moves, *moves, self.broadcast, self.pad, self.concatenate, self.convert]
        for _ in range(self.below(8)):
            if self.chance(0.25):
                pairs.append(self.arithmetic(pairs[-1], pairs))
            else:
                pairs.append(self.pick(steps)(pairs[-1]))
            assert pairs[-1].lazy.dimensions == pairs[-1].values.shape
        return pairs[-1]

    # Targets.

    def target(self, row, dimensions, may_misfit=True):
        """Give an array, its values, and a check that it has some others and no stray byte."""
        before = self.values(row, dimensions)
        if self.chance(0.3) and before.size:
            literal, memory = self.literal(before)

            def check_literal(pair):
                pair.check(actual := np.asarray(literal.convert(row, layout="C")))
                assert memory.tobytes() == stored_bytes(actual, literal.shape.layout)

            return literal, before, check_literal
        array, memory = self.strided(before, may_misfit)

        def check_ndarray(pair):
            pair.check(array.astype(row.dtype))
            array[...] = np.frombuffer(b"\xa5" * array.itemsize, array.dtype).reshape(())
            assert (memory == 0xA5).all(), "a byte between the elements was written"

        return array, before, check_ndarray

    def selection(self, array):
        """Give a lazy view or take of an array, beside the position of each of its elements."""
        lazy = xl.lazy(array)
        pair = Pair(lazy, np.arange(math.prod(lazy.dimensions)).reshape(lazy.dimensions))
        for _ in range(self.below(5)):
            pair = self.pick([self.index, self.take, self.transpose, self.reshape])(pair)
        return pair


def scattered(before, positions, values):
    """Of repeated positions the last wins, which NumPy's own assignment does not promise."""
    places, last = np.unique(positions.ravel()[::-1], return_index=True)
    after = before.flatten()
    after[places] = np.broadcast_to(values, positions.shape).ravel()[::-1][last]
    return after.reshape(before.shape)


def check_twice(case, seed, types):
    for at_end in False, True:
        chains = Chains(seed, types, at_end)
        try:
            with np.errstate(all="ignore"):
                case(chains)
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}, types {types}:", *chains.log]))
            raise
