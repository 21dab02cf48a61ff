"""A field of packed varints, to and from integers, on all threads."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from xlarray.engine.buffers import Buffer, address_of, allocate
from xlarray.kernels.formats import Format, Kind


class ChangedError(Exception):
    """Another thread has written to the values since they were measured."""


class Encoded:
    """Integers become varints, which are measured on construction and written later."""

    def __init__(self, values: Buffer, form: Format) -> None:
        from xlarray.kernels.serializing import varints

        self._values, self._count = values, values.size // form.size
        kind = form.size, form.kind is Kind.SIGNED
        self._encoder = varints.varint_encoder(*kind).address
        measurer = varints.length_measurer(*kind).address
        self._sizes = _measure(measurer, values, self._count, varints.BLOCK_NUMBERS)

    def __len__(self) -> int:
        return int(self._sizes[-1])

    def write(self, target: Buffer) -> None:
        if _run(self._encoder, self._values, self._count, self._sizes, target):
            raise ChangedError


def decode(payload: memoryview, form: Format) -> memoryview | None:
    """Give the integers' bytes, or None if the payload is not whole varints of up to 64 bits."""
    from xlarray.kernels.serializing import varints

    if not payload or payload[-1] & 0x80:
        return None
    source = Buffer.borrow(np.frombuffer(payload, np.uint8))
    sizes = _measure(varints.varint_counter().address, source, source.size, varints.BLOCK_BYTES)
    target = allocate(int(sizes[-1]) * form.size)
    faults = _run(varints.varint_decoder(form.size).address, source, source.size, sizes, target)
    return None if faults else np.asarray(target).data


def _measure(worker: int, source: Buffer, count: int, in_block: int) -> NDArray[np.int64]:
    """Give where each block's output starts, and where the last ends."""
    sizes = np.zeros(-(-count // in_block) + 1, np.int64)
    _run(worker, source, count, sizes, source)
    return sizes.cumsum()


def _run(worker: int, source: Buffer, count: int, sizes: NDArray[np.int64], target: Buffer) -> int:
    from xlarray.engine.execution.driving import drive, most_threads
    from xlarray.kernels.serializing.varints import Varints

    program = Varints(worker=worker, blocks=len(sizes) - 1, count=count, sizes=address_of(sizes))
    most = most_threads(program.blocks, source.size + target.size)
    return drive(program, source.address, target.address, most, (source, target, sizes))
