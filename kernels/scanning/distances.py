"""The kernel that measures how far apart two runs of floats are, stretch by stretch, in f64.

It has the same number of lanes on every processor, so that its sums are the same too. Where a value
is not finite, so are they, and its other results mean nothing.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive
from xlarray.kernels.formats import FLOAT32, FLOAT64, Format
from xlarray.kernels.primitives.memory import emit_prefetch, move, smaller
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.rounding import widen
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, Vector, counting, variable
from xlarray.kernels.program import LINE

LANES = 8
# A stretch has four results of `LANES` words each: the sum of the first run's squares, the sum of
# the errors' squares, the largest error among the elements that differ, and their count.
RESULTS = 4
RESULT_BYTES = RESULTS * LANES * WORD


class Tolerances(Record):
    """Each field holds the bits of an f64."""

    absolute: int
    relative: int


class Stretching(Record):
    """Elements are measured in stretches, whose results start as zeros."""

    count: int
    length: int


@kernel
def distance_measurer(first: Format, second: Format, by_bits: bool) -> Callable[..., int]:
    first_size, second_size = first.size, second.size

    @primitive
    def accumulate(builder: Builder, ours: Value, theirs: Value, *given: Value) -> None:
        vectors, results, *tolerances = given
        absolute, relative = (Vector.repeat(builder, bits, 64, LANES) for bits in tolerances)
        known = (Vector.load(builder, results, 64, LANES, n * LANES * WORD) for n in range(RESULTS))
        places = [variable(builder, vector.value) for vector in known]

        def loaded(start: Value, index: Value, form: Format) -> Vector:
            address = builder.add(start, builder.mul(index, INT64(LANES * form.size)))
            emit_prefetch(builder, address, 16 * LINE)
            narrow = widen(Vector.load(builder, address, form.bits, LANES), form, FLOAT32)
            return widen(narrow, FLOAT32, FLOAT64)

        with counting(builder, vectors) as index:
            a, b = loaded(ours, index, first), loaded(theirs, index, second)
            error = a.float_add(b ^ FLOAT64.sign_bit) & FLOAT64.magnitude_mask
            allowed = absolute.float_add(relative.float_multiply(b & FLOAT64.magnitude_mask))
            differs = a.compare("!=", b) if by_bits else error.float_compare(">", allowed)
            squares, errors, largest, count = (Vector(builder, builder.load(p)) for p in places)
            counted = error.constant(0).where(differs, error)
            updated = (
                squares.float_add(a.float_multiply(a)),
                errors.float_add(error.float_multiply(error)),
                largest.where(counted.float_compare(">", largest), counted),
                count - differs.resize(64, signed=True),
            )
            for vector, place in zip(updated, places, strict=True):
                builder.store(vector.value, place)
        for number, place in enumerate(places):
            Vector(builder, builder.load(place)).store(results, number * LANES * WORD)

    @primitive
    def clear(builder: Builder, address: Value) -> None:
        Vector.repeat(builder, INT64(0), 64, 2 * LANES).store(address)

    def work(
        job: Stretching, ours: int, theirs: int, scratch: int, first: int, tolerances: Tolerances
    ) -> int:
        absolute, relative = tolerances.absolute, tolerances.relative
        for at in range(0, job.count, job.length):
            results = first + at // job.length * RESULT_BYTES
            count = smaller(job.length, job.count - at)
            a, b = ours + at * first_size, theirs + at * second_size
            accumulate(a, b, count // LANES, results, absolute, relative)
            rest = count % LANES
            if rest:  # padded with zeros, which add nothing
                clear(scratch)
                move(a + (count - rest) * first_size, scratch, rest * first_size)
                move(b + (count - rest) * second_size, scratch + LINE, rest * second_size)
                accumulate(scratch, scratch + LINE, 1, results, absolute, relative)
        return 0

    return work
