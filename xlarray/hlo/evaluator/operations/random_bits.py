"""XLA's counter-based generators, bit for bit: Threefry-2x32 and Philox-4x32 (Salmon et al., 2011).

The state is a key and a counter. Each block of output is a cipher of one value of the counter.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from xlarray.hlo.evaluator.machine.arrays import Array, Axes, part_of
from xlarray.hlo.evaluator.machine.values import Value
from xlarray.hlo.evaluator.operations.movement import reinterpreted
from xlarray.hlo.ir import Instruction
from xlarray.hlo.shape_rules.check import Check
from xlarray.shape.element_types import PrimitiveType

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_KEY_PARITY = 0x1BD11BDA
_MULTIPLIERS, _KEY_STEPS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85)
_LOW_32, _LOW_64 = 2**32 - 1, 2**64 - 1


def bit_generator(op: Instruction) -> Callable[[Array], Value]:
    check, algorithm = Check(op), op.string("algorithm")
    check.count("the list of operands", op.operands, 1)
    (state,), (new_state, data) = check.arrays(), check.results(2)
    check.that(algorithm in _GENERATORS, f"algorithm must be one of {', '.join(_GENERATORS)}")
    lengths = [(2,)] if algorithm == "rng_three_fry" else [(2,), (3,)]
    is_state = state.element_type is PrimitiveType.U64 and state.dimensions in lengths
    check.that(is_state, f"{state.without_layout()} is no state of {algorithm}")
    check.same("the new state", new_state, state)
    element_type = data.element_type
    check.that(
        element_type.bits >= 8 and not element_type.is_complex, f"it cannot make {element_type}"
    )

    def generate(given: Array) -> Value:
        words, bits = _GENERATORS[algorithm](
            given.tolist(), data.dimensions, element_type.bits == 64
        )
        unsigned = bits.astype(f"u{element_type.bits // 8}")
        return np.array(words, np.uint64), reinterpreted(unsigned, element_type)

    return generate


def threefry(key: Sequence[Array], counter: Sequence[Array]) -> tuple[Array, Array]:
    """Run twenty rounds on pairs of u32, and add the key after every fourth."""
    keys = key[0], key[1], key[0] ^ key[1] ^ np.uint32(_KEY_PARITY)
    x, y = counter[0] + keys[0], counter[1] + keys[1]
    for number in range(1, 6):
        for distance in _ROTATIONS[(number - 1) % 2]:
            x = x + y
            y = ((y << distance) | (y >> (32 - distance))) ^ x
        x, y = x + keys[number % 3], y + keys[(number + 1) % 3] + np.uint32(number)
    return np.asarray(x), np.asarray(y)


def _halves(x: Array) -> tuple[Array, Array]:
    return x.astype(np.uint32), np.asarray(x >> 32).astype(np.uint32)


def _whole(low: Array, high: Array) -> Array:
    return np.asarray(low.astype(np.uint64) | (high.astype(np.uint64) << 32))


def _threefry_bits(state: list[int], sizes: Axes, is_wide: bool) -> tuple[list[int], Array]:
    key, start = state
    # Two narrow numbers of a block are neighbours on the first even axis, or else the longest.
    blocks = list(sizes or (1,))
    axis = next((at for at, n in enumerate(blocks) if n % 2 == 0), blocks.index(max(blocks)))
    if not is_wide:
        blocks[axis] = -(-blocks[axis] // 2)
    count = math.prod(blocks)
    counters = np.arange(count, dtype=np.uint64).reshape(blocks) + np.uint64(start)
    pair = threefry(_halves(np.array(key, np.uint64)), _halves(counters))
    if is_wide:
        bits = _whole(*pair)
    else:
        blocks[axis] *= 2
        bits = part_of(np.stack(pair, axis + 1).reshape(blocks), map(slice, sizes or (1,)))
    return [key, (start + count) & _LOW_64], bits.reshape(sizes)


def _philox_bits(state: list[int], sizes: Axes, is_wide: bool) -> tuple[list[int], Array]:
    # The counter has 128 bits. If the state is too short for that, the key is its upper half.
    key, low, high = state if len(state) == 3 else (*state, state[0])
    size = math.prod(sizes)
    count = -(-size // (2 if is_wide else 4))
    lows = np.arange(count, dtype=np.uint64) + np.uint64(low)
    carries = (lows < low).astype(np.uint64)
    a, b, c, d = *_halves(lows), *_halves(np.uint64(high) + carries)
    first_key, second_key = key & _LOW_32, key >> 32
    for _ in range(10):
        a_low, a_high = _halves(a.astype(np.uint64) * _MULTIPLIERS[0])
        c_low, c_high = _halves(c.astype(np.uint64) * _MULTIPLIERS[1])
        a, b, c, d = c_high ^ b ^ first_key, c_low, a_high ^ d ^ second_key, a_low
        first_key = (first_key + _KEY_STEPS[0]) & _LOW_32
        second_key = (second_key + _KEY_STEPS[1]) & _LOW_32
    bits = np.stack([_whole(a, b), _whole(c, d)] if is_wide else [a, b, c, d], -1)
    counter = (high << 64) + low + count
    words = [key, counter & _LOW_64, (counter >> 64) & _LOW_64]
    return words[: len(state)], bits.reshape(-1)[:size].reshape(sizes)


# The default is that of XLA:CPU and XLA:GPU.
_GENERATORS = {
    "rng_default": _philox_bits,
    "rng_philox": _philox_bits,
    "rng_three_fry": _threefry_bits,
}
