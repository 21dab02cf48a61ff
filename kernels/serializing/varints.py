"""Protobuf's varints in bulk: seven bits a byte, low first, with the top bit set if more follow.

Nobody knows where a block's output starts until all before it are measured. So each direction has
two workers: one fills a table with each block's size, and once that is summed the other converts.
A block passes through scratch memory, where vectors may run past its end. It is only written out if
it has the size that was measured, since another thread may change the source in between.
"""

from collections.abc import Callable

from llvmlite import ir

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.primitives.memory import emit_read, move, read, smaller, write
from xlarray.kernels.primitives.records import WORD
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, call_intrinsic
from xlarray.kernels.program import LINE, Program

BLOCK_NUMBERS, BLOCK_BYTES = 1024, 2048  # encoded, and decoded, at a time
_LANES = 8
_MOST_BYTES = 10
_TOP_BITS = 0x8080808080808080
# Three steps that each part, or join, neighbouring groups of bits: the lower group, and the gap.
_STEPS = (0x000000000FFFFFFF, 4), (0x00003FFF00003FFF, 2), (0x007F007F007F007F, 1)

# Scratch memory: a copy of the input, each varint's first eight bytes and its others, the output.
_ROOM = WORD * BLOCK_BYTES + 5 * LINE
_INPUT, _LOW, _HIGH, _OUTPUT = (index * _ROOM for index in range(4))


class Varints(Program):
    count: int  # of the source's numbers or bytes
    sizes: int  # a table of each block's output size, which summing turns into offsets


@subroutine
def _write_out(program: Varints, block: int, count: int, size: int, target: int, at: int) -> int:
    """Copy a block's output to the target. Return 1 instead if its count is not as measured."""
    start = read(program.sizes, block)
    if count != read(program.sizes, block + 1) - start:
        return 1
    move(at, target + start * size, count * size)
    return 0


@subroutine
def _numbers(program: Varints, block: int, size: int, source: int, scratch: int) -> tuple[int, int]:
    """Return a block's address and count. A short block is copied and padded with zeros."""
    first = block * BLOCK_NUMBERS
    origin, count = source + first * size, smaller(BLOCK_NUMBERS, program.count - first)
    if count == BLOCK_NUMBERS:
        return origin, count
    for word in range(BLOCK_NUMBERS):
        write(scratch + _INPUT, word, 0)
    move(origin, scratch + _INPUT, count * size)
    return scratch + _INPUT, count


@kernel
def length_measurer(size: int, signed: bool) -> Callable[..., int]:
    """Measure the varints of `size`-byte integers. A negative one takes ten bytes, as an int64."""
    lanes = 4 * LINE // size

    @primitive
    def more_bytes(builder: Builder, origin: Value) -> Value:
        """Count the bytes that the varints take beyond the first of each."""
        total = Vector.repeat(builder, INT64(0), 8 * size, lanes // 8)
        for part in range(8):
            numbers = Vector.load(builder, origin, 8 * size, lanes // 8, part * LINE // 2)
            for bits in range(7, 8 * size - 1, 7):
                total -= numbers.compare(">=", 1 << bits).resize(8 * size, signed=True)
            top = numbers.shift_signed(8 * size - 1)
            total += top & (_MOST_BYTES - 1 if signed or size == 8 else 4)
        name = f"llvm.vector.reduce.add.v{total.lanes}i{total.bits}"
        return builder.zext(
            call_intrinsic(builder, name, total.value.type.element, total.value), INT64
        )

    def work(program: Varints, source: int, _: int, scratch: int, first: int, last: int) -> int:
        for block in range(first, last):
            origin, length = _numbers(program, block, size, source, scratch)
            for index in range(0, BLOCK_NUMBERS, lanes):
                length += more_bytes(origin + index * size)
            write(program.sizes, block + 1, length)
        return 0

    return work


@kernel
def varint_encoder(size: int, signed: bool) -> Callable[..., int]:
    @primitive
    def narrow(builder: Builder, origin: Value, destination: Value) -> None:
        (Vector.load(builder, origin, 8 * size, 4 * _LANES).resize(8) & 0x7F).store(destination)

    @primitive
    def spread(builder: Builder, origin: Value, lows: Value, highs: Value) -> None:
        """Write the first eight bytes of each varint, and its other two."""
        numbers = Vector.load(builder, origin, 8 * size, _LANES).resize(64, signed=signed)
        low, high = numbers & ((1 << 56) - 1), numbers >> 56
        for mask, gap in _STEPS:
            low = (low & mask) | ((low & ~mask) << gap)
        later = (low >> 8) | (high << 56)
        for bits in 8, 16, 32:
            later |= later >> bits
        follows = later.regroup(8).compare("!=", 0).resize(8, signed=True).regroup(64)
        (low | (follows & _TOP_BITS)).store(lows)
        (high | 0x100).store(highs)

    @primitive
    def put(builder: Builder, lows: Value, highs: Value, index: Value, place: Value) -> Value:
        """Write all ten bytes, of which the next number overwrites some. Return the length."""
        low, high = emit_read(builder, lows, index), emit_read(builder, highs, index)
        Vector.repeat(builder, low, 64, 1).store(place)
        length = builder.add(builder.ctpop(builder.and_(low, INT64(_TOP_BITS))), INT64(1))
        if size < 8 and not signed:
            return length
        Vector.repeat(builder, high, 16, 1).store(place, WORD)
        return builder.add(length, builder.and_(builder.lshr(high, INT64(7)), INT64(1)))

    def work(
        program: Varints, source: int, target: int, scratch: int, first: int, last: int
    ) -> int:
        """Encode the blocks, and count those that have changed since they were measured."""
        lows, highs, output, changed = scratch + _LOW, scratch + _HIGH, scratch + _OUTPUT, 0
        for block in range(first, last):
            origin, count = _numbers(program, block, size, source, scratch)
            length = 0
            if read(program.sizes, block + 1) - read(program.sizes, block) == count:
                for index in range(0, count, 4 * _LANES):
                    narrow(origin + index * size, output + index)
                length = count
            else:
                for index in range(0, count, _LANES):
                    spread(origin + index * size, lows + index * WORD, highs + index * WORD)
                for index in range(count):
                    length += put(lows, highs, index, output + length)
            changed += _write_out(program, block, length, 1, target, output)
        return changed

    return work


@primitive
def _ends(builder: Builder, address: Value) -> Value:
    """Return a bit for each of 64 bytes, which is set if a varint ends there."""
    return builder.bitcast(Vector.load(builder, address, 8, LINE).compare(">=", 0).value, INT64)


@primitive
def _count_bits(builder: Builder, bits: Value) -> Value:
    return builder.ctpop(bits)


@primitive
def _lowest_bit(builder: Builder, bits: Value) -> Value:
    return builder.cttz(bits, ir.IntType(1)(1))


@primitive
def _word_at(builder: Builder, address: Value) -> Value:
    return Vector.load(builder, address, 64, 1).lane(0)


@subroutine
def _bytes(program: Varints, block: int, source: int, scratch: int) -> tuple[int, int]:
    """Copy a block to scratch memory, and return the copy's address and its count.

    The bytes that precede the block come before it, or zeros at the start. The padding after it has
    the top bit set, so no varint ends there.
    """
    first, start = block * BLOCK_BYTES, scratch + _INPUT + LINE
    count, before = smaller(BLOCK_BYTES, program.count - first), smaller(first, LINE)
    write(start, -1, 0)
    move(source + first - before, start - before, before + count)
    for word in range(LINE // WORD):
        write(start + count, word, -1)
    return start, count


@kernel
def varint_counter() -> Callable[..., int]:
    """Count each block's varints. A varint belongs to the block in which it ends."""

    def work(program: Varints, source: int, _: int, scratch: int, first: int, last: int) -> int:
        for block in range(first, last):
            start, count, found = source + block * BLOCK_BYTES, BLOCK_BYTES, 0
            if block + 1 == program.blocks:
                start, count = _bytes(program, block, source, scratch)
            for index in range(0, count, LINE):
                found += _count_bits(_ends(start + index))
            write(program.sizes, block + 1, found)
        return 0

    return work


@kernel
def varint_decoder(size: int) -> Callable[..., int]:
    """Decode varints. A number that is too wide keeps its low bits, as in protobuf."""

    @primitive
    def widen(builder: Builder, origin: Value, destination: Value) -> None:
        Vector.load(builder, origin, 8, 4 * _LANES).resize(8 * size).store(destination)

    @primitive
    def gather(builder: Builder, lows: Value, highs: Value, destination: Value) -> Value:
        """Decode a vector of varints, and count those that do not fit in 64 bits."""
        low, high = (Vector.load(builder, words, 64, _LANES) for words in (lows, highs))
        ends = (low ^ -1) & _TOP_BITS
        high = high.constant(0).where(ends.compare("==", 0), high)
        tenth = high.constant(0).where((high & 0x80).compare("!=", 0), (high >> 8) & 0xFF)
        numbers = low & (ends ^ (ends - 1)) & ~_TOP_BITS
        for mask, gap in reversed(_STEPS):
            numbers = (numbers & mask) | ((numbers & ~mask) >> gap)
        (numbers | ((high & 0x7F) << 56) | (tenth << 63)).resize(8 * size).store(destination)
        return tenth.compare(">", 1).count()

    def work(
        program: Varints, source: int, target: int, scratch: int, first: int, last: int
    ) -> int:
        """Return more than 0 if a varint is too long, or a block has changed."""
        lows, highs, output, faults = scratch + _LOW, scratch + _HIGH, scratch + _OUTPUT, 0
        for block in range(first, last):
            start, count = _bytes(program, block, source, scratch)
            origin, found = start, 0
            while _word_at(origin - 1) & 0x80 and start - origin < _MOST_BYTES:
                origin -= 1
            expected = read(program.sizes, block + 1) - read(program.sizes, block)
            if origin == start and expected == count:
                for index in range(0, count, 4 * _LANES):
                    widen(start + index, output + index * size)
                found = count
            else:
                for index in range(0, count, LINE):
                    ends = _ends(start + index)
                    while ends:
                        write(lows, found, _word_at(origin))
                        write(highs, found, _word_at(origin + WORD))
                        origin = start + index + _lowest_bit(ends) + 1
                        ends, found = ends & (ends - 1), found + 1
                for index in range(_LANES):
                    write(lows, found + index, 0)
                for index in range(0, found, _LANES):
                    faults += gather(
                        lows + index * WORD, highs + index * WORD, output + index * size
                    )
            faults += _write_out(program, block, found, size, target, output)
        return faults

    return work
