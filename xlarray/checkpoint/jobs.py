"""Jobs, which write the tensors of a file, and how they share the threads.

A large job is cut into blocks for all threads. Most tensors of a model are only a few blocks, and
threads would spend their time waiting for each other, so each takes whole small jobs instead.
"""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xlarray.checkpoint.header import Entry
from xlarray.checkpoint.tensors import Tensor
from xlarray.checkpoint.writer import BLOCK_BYTES, TensorFile
from xlarray.engine import threads
from xlarray.shape.shape import Shape

_MOST_AT_ONCE = 8  # each has its blocks in memory, and all take turns to write
_SMALL_BYTES_PER_THREAD = 4 * BLOCK_BYTES


class Job(NamedTuple):
    """Tensors that are made together, such as a weight and its scales, and share a file."""

    shapes: dict[str, Shape]
    run: Callable[[TensorFile, Mapping[str, Entry]], str | None]  # gives a warning, if any
    origin: str = ""  # the file that they come from

    @classmethod
    def copying(cls, tensors: Mapping[str, Tensor]) -> Job:
        def run(file: TensorFile, entries: Mapping[str, Entry]) -> None:
            for name, tensor in tensors.items():
                file.write(entries[name], tensor.read_as())

        return cls({name: tensor.shape for name, tensor in tensors.items()}, run)

    @property
    def byte_size(self) -> int:
        return sum(shape.byte_size for shape in self.shapes.values())


def run_jobs(jobs: Sequence[Job], file: TensorFile, entries: Mapping[str, Entry]) -> None:
    """Warnings and the first error come in the order of the jobs, whatever the threads do."""
    limit = threads.available(_MOST_AT_ONCE) * _SMALL_BYTES_PER_THREAD
    for is_small, neighbours in itertools.groupby(jobs, lambda job: job.byte_size <= limit):
        for group in [list(neighbours)] if is_small else [[job] for job in neighbours]:
            for outcome in _run_side_by_side(group, file, entries):
                if isinstance(outcome, Exception):
                    raise outcome
                if outcome:
                    warnings.warn(outcome, RuntimeWarning, stacklevel=1)


def _run_side_by_side(
    jobs: Sequence[Job], file: TensorFile, entries: Mapping[str, Entry]
) -> list[Exception | str | None]:
    outcomes: list[Exception | str | None] = [None] * len(jobs)

    def fails(index: int) -> bool:
        try:
            outcomes[index] = jobs[index].run(file, entries)
        except Exception as error:
            outcomes[index] = error
        return isinstance(outcomes[index], Exception)

    worthwhile = threads.worthwhile(sum(job.byte_size for job in jobs))
    count = threads.available(min(len(jobs), worthwhile, _MOST_AT_ONCE))
    threads.for_each(range(len(jobs)), fails, count)
    return outcomes
