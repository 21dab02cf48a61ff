"""The kernels that encode rows of values.

A *band* is as many rows as there are lanes, and the worker takes its records column by column. A
loader transposes one record of each row into scratch memory. An encoder runs the codec's recipe
on those, transposes the fields back, and packs each row's record. In the last band, the lanes
that have no row of their own repeat the last one.
"""

from collections.abc import Callable

from xlarray.kernels.codecs.codec import VARIANCE, WORD_BYTES, Block
from xlarray.kernels.codecs.fields import Field, pack
from xlarray.kernels.codecs.lanes import LANE_BYTES, LANES, REGISTER_LANES, Floats, LaneArray
from xlarray.kernels.codecs.table import CODECS
from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.copying.transpose import transpose_tile
from xlarray.kernels.formats import FLOAT32, Format
from xlarray.kernels.primitives.memory import call, emit_prefetch, quotient, smaller
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.rounding import widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, counting, variable
from xlarray.kernels.program import LINE, Tile

_LOADED = 32  # values of a row at a time; every record's length is a multiple of this


class Encoding(Record):
    """An encoding is a job of rows, which are encoded a band at a time."""

    rows: int
    records: int  # in a row
    length: int  # of a record, in values
    source_size: int  # of a record's values, in bytes
    target_size: int
    load: int
    encode: int
    weighs_by_row: int


def _row(builder: Builder, start: Value, pitch: Value, lane: Value, last_lane: Value) -> Value:
    row = builder.select(builder.icmp_signed("<", lane, last_lane), lane, last_lane)
    return builder.add(start, builder.mul(row, pitch))


@kernel
def loader(source: Format) -> Callable[..., int]:
    side = REGISTER_LANES

    @primitive
    def load_square(builder: Builder, *given: Value) -> Value:
        """Transpose `side` rows from `lane` on. Return the bits of their largest magnitude."""
        origin, pitch, lane, last_lane, length, ahead, target = given
        lanes = (builder.add(lane, INT64(index)) for index in range(side))
        rows = [_row(builder, origin, pitch, one, last_lane) for one in lanes]
        zeros = Vector.repeat(builder, INT64(0), 32, side)
        largest = variable(builder, zeros.value)
        with counting(builder, builder.udiv(length, INT64(_LOADED))) as step:
            offset = builder.mul(step, INT64(_LOADED * source.size))
            starts = [builder.add(row, offset) for row in rows]
            place = builder.add(target, builder.mul(step, INT64(_LOADED * LANE_BYTES)))
            most = Vector(builder, builder.load(largest))
            for column in range(0, _LOADED, side):
                loaded = []
                for start in starts:
                    if column * source.size % LINE == 0:
                        emit_prefetch(
                            builder, builder.add(start, ahead), column * source.size, level=2
                        )
                    bits = Vector.load(builder, start, source.bits, side, column * source.size)
                    loaded.append(widen(bits, source, FLOAT32))
                    most = most.at_least(loaded[-1] & FLOAT32.magnitude_mask)
                for index, vector in transpose_tile(Tile(side, side, 4), loaded.__getitem__):
                    vector.store(place, (column + index) * LANE_BYTES)
            builder.store(most.value, largest)
        return Vector(builder, builder.load(largest)).largest()

    def load(origin: int, pitch: int, last_lane: int, length: int, ahead: int, target: int) -> int:
        """Load one record of each row, and return the f32 bits of the largest magnitude."""
        most = 0
        for lane in range(0, LANES, side):
            found = load_square(origin, pitch, lane, last_lane, length, ahead, target + lane * 4)
            most = found if found > most else most
        return most

    return load


@kernel
def encoder(name: str, is_weighted: bool, keeps_flaws: bool) -> Callable[..., int]:
    codec = CODECS[name]
    recipe = codec.weighted if is_weighted else codec.plain

    @primitive
    def encode_records(
        builder: Builder, scratch: Value, importance: Value, *target: Value
    ) -> Value:
        assert recipe is not None
        block = Block(builder, codec, scratch, importance, keeps_flaws)
        recipe(block)
        fields, pitch = _by_lane(block), block.words.length * WORD_BYTES
        start, target_pitch, last_lane = target
        with counting(builder, builder.add(last_lane, INT64(1))) as lane:
            own = builder.add(fields, builder.mul(lane, INT64(pitch)))

            def load(field: Field) -> Vector:
                return Vector.load(
                    builder, own, 8, codec.count(field), block.starts[field] * WORD_BYTES
                )

            pack(codec.sections, load, builder.add(start, builder.mul(lane, target_pitch)))
        return builder.zext((block.overflows.value > 0).any(), INT64)

    def encode(scratch: int, importance: int, target: int, pitch: int, last_lane: int) -> int:
        """Return 0 if all scales are finite."""
        return encode_records(scratch, importance, target, pitch, last_lane)

    return encode


def _by_lane(block: Block) -> Value:
    """Transpose the block's words so that each lane's are contiguous. Return their address."""
    builder, words = block.builder, block.words
    result, pitch = block.new_array(words.length).address, words.length * WORD_BYTES
    with counting(builder, INT64(words.length // 4)) as index:
        four, place = words.part(index, 4), builder.add(result, builder.mul(index, INT64(16)))
        for lane, vector in transpose_tile(Tile(4, LANES, WORD_BYTES), lambda at: four[at].bits):
            vector.store(place, lane * pitch)
    return result


@primitive
def _add_squares(builder: Builder, scratch: Value, length: Value, is_first: Value) -> None:
    values, sums = (
        LaneArray(builder, scratch, 0),
        LaneArray(builder, builder.add(scratch, INT64(VARIANCE)), 1),
    )
    so_far = sums[0].bits
    kept = so_far.where(Vector.repeat(builder, is_first, 32, LANES).compare("!=", 0), 0)
    total = values.variable(Floats.of_bits(kept))
    with counting(builder, length) as index:
        total.value += values[index] * values[index]
    sums[0] = total.value


@primitive
def _take_mean(builder: Builder, scratch: Value, count: Value) -> None:
    sums = LaneArray(builder, builder.add(scratch, INT64(VARIANCE)), 1)
    sums[0] = sums[0] / Floats.of_integers(Vector.repeat(builder, count, 32, LANES))


@kernel
def band_encoder() -> Callable[..., int]:
    def work(
        job: Encoding, source: int, target: int, scratch: int, weights: int, limit: int
    ) -> int:
        """Return 0 unless a scale is too large, or a value's magnitude exceeds `limit`.

        `limit` is the bits of an f32. `weights`, if used, has an f32 for each column.
        """
        records, length, source_size = job.records, job.length, job.source_size
        pitch, target_pitch = records * source_size, records * job.target_size
        # With one record in a row, prefetch the next band. Otherwise prefetch along the rows.
        ahead = source_size * LANES if records == 1 else source_size + 4 * LINE
        faults = 0
        for band in range(quotient(job.rows + LANES - 1, LANES)):
            origin, destination = (
                source + band * LANES * pitch,
                target + band * LANES * target_pitch,
            )
            last_lane = smaller(job.rows - band * LANES, LANES) - 1
            if job.weighs_by_row:
                for record in range(records):
                    start = origin + record * source_size
                    call(job.load, start, pitch, last_lane, length, ahead, scratch)
                    _add_squares(scratch, length, record == 0)
                _take_mean(scratch, records * length)
            for record in range(records):
                start, place = origin + record * source_size, destination + record * job.target_size
                peak = call(job.load, start, pitch, last_lane, length, ahead, scratch)
                faults += peak > limit
                importance = weights + record * length * 4
                faults += call(job.encode, scratch, importance, place, target_pitch, last_lane)
        return faults

    return work
