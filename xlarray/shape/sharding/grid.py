"""A grid of device numbers, either listed or in XLA's iota form.

An iota, `arange(n).reshape(sizes).transpose(order)` read row-major, counts in a mixed radix: each
digit has a size, and a step by which it moves the device number. `[2,4]T(1,0)` is the digits
(size 4, step 1), (size 2, step 4). So an iota is rearranged without listing it:

- to transpose the grid, deal the digits out to its axes, splitting where need be, and permute;
- to sort along the last axis, take that axis's digits and order them by falling step.

Where the digits do not divide as the axes do, the result is a list. We give up on the same inputs
as XLA, even where an iota exists, because the text and the proto show which form was chosen.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import TYPE_CHECKING, NamedTuple

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_RANK, brief, check_permutation

if TYPE_CHECKING:
    import numpy as np  # imported where it is needed, since `xlarray hlo memory` runs without it
    from numpy.typing import NDArray

MAX_DEVICES = 2**20
MAX_GRID_AXES = 2 * MAX_RANK  # an array's axes, and as many for subgroups


class Digit(NamedTuple):
    size: int
    step: int


@dataclass(frozen=True, slots=True)
class DeviceGrid:
    """Devices are arranged in a grid. Make one with `listed_grid` or `iota_grid`, which
    check it.
    """

    dimensions: tuple[int, ...]
    listed: tuple[int, ...] = ()
    """The devices, row-major; empty for an iota."""
    digits: tuple[Digit, ...] = ()
    """An iota's digits, slowest first. No digit has size 1, and no two neighbours could merge."""

    def devices(self) -> NDArray[np.int64]:
        """List the devices in row-major order."""
        import numpy as np

        if self.listed:
            return np.array(self.listed, np.int64)
        devices = np.zeros(1, np.int64)
        for size, step in self.digits:
            devices = np.add.outer(devices, np.arange(size) * step).ravel()
        return devices

    def iota(self) -> tuple[list[int], list[int]]:
        """Return the sizes and the order in `<=[sizes]T(order)`."""
        if not self.digits:
            return [1], [0]
        by_step = sorted(self.digits, key=_falling_step)
        return [digit.size for digit in by_step], list(map(by_step.index, self.digits))

    def reshape(self, dimensions: Iterable[int]) -> DeviceGrid:
        return DeviceGrid(tuple(dimensions), self.listed, self.digits)

    def transpose(self, axes: Sequence[int]) -> DeviceGrid:
        dimensions = tuple(self.dimensions[axis] for axis in axes)
        # Axes of size 1 move no device, and there may be more of them than NumPy allows.
        wide = [axis for axis, size in enumerate(self.dimensions) if size > 1]
        order = [wide.index(axis) for axis in axes if axis in wide]
        if order == sorted(order):
            return self.reshape(dimensions)
        sizes = [self.dimensions[axis] for axis in wide]
        if not self.listed and (hands := _deal(self.digits, sizes)):
            return DeviceGrid(
                dimensions, digits=_merged(digit for i in order for digit in hands[i])
            )
        devices = self.devices().reshape(sizes).transpose(order)
        return DeviceGrid(dimensions, tuple(devices.ravel().tolist()))

    def sort_last_axis(self) -> DeviceGrid:
        size = self.dimensions[-1]
        if not self.listed and (halves := _split_fastest(self.digits, size)):
            slow, fast = halves
            return DeviceGrid(
                self.dimensions, digits=_merged(slow + sorted(fast, key=_falling_step))
            )
        devices = self.devices().reshape(-1, size)
        devices.sort()
        return DeviceGrid(self.dimensions, tuple(devices.ravel().tolist()))


def listed_grid(dimensions: Sequence[int], devices: Sequence[int]) -> DeviceGrid:
    count = _checked_count(dimensions, "a grid of devices")
    if len(devices) != count:
        raise InvalidValueError(
            f"a grid of {brief(list(dimensions))} needs {count} devices; got {len(devices)}"
        )
    listed = tuple(devices)
    if min(listed) < 0:
        raise InvalidValueError(f"a device's number cannot be negative; got {min(listed)}")
    if len(set(listed)) < count:
        [(device, times)] = Counter(listed).most_common(1)
        raise InvalidValueError(
            f"a grid may name a device only once; it names device {device} {times} times"
        )
    return DeviceGrid(tuple(dimensions), listed)


def iota_grid(dimensions: Sequence[int], sizes: Sequence[int], order: Sequence[int]) -> DeviceGrid:
    count = _checked_count(dimensions, "a grid of devices")
    if _checked_count(sizes, "an iota") != count:
        raise InvalidValueError(
            f"a grid of {brief(list(dimensions))} needs {count} devices; "
            f"the iota {brief(list(sizes))} has {prod(sizes)}"
        )
    check_permutation(tuple(order), len(sizes), "an iota's transposition")
    digits = (Digit(sizes[axis], prod(sizes[axis + 1 :])) for axis in order)
    return DeviceGrid(tuple(dimensions), digits=_merged(digits))


def _checked_count(sizes: Sequence[int], name: str) -> int:
    if not 0 < len(sizes) <= MAX_GRID_AXES:
        raise InvalidValueError(f"{name} needs from 1 to {MAX_GRID_AXES} axes; got {len(sizes)}")
    if min(sizes) < 1:
        raise InvalidValueError(f"the sizes of {name} must be positive; got {brief(list(sizes))}")
    if prod(sizes) > MAX_DEVICES:
        raise InvalidValueError(
            f"{name} may have at most {MAX_DEVICES:,} devices; got {brief(list(sizes))}"
        )
    return prod(sizes)


def _falling_step(digit: Digit) -> int:
    return -digit.step


def _merged(digits: Iterable[Digit]) -> tuple[Digit, ...]:
    merged: list[Digit] = []
    for size, step in digits:
        if size == 1:
            continue
        slower = merged.pop().size if merged and merged[-1].step == size * step else 1
        merged.append(Digit(slower * size, step))
    return tuple(merged)


def _split(digit: Digit, slow_size: int) -> tuple[Digit, Digit]:
    fast_size = digit.size // slow_size
    return Digit(slow_size, fast_size * digit.step), Digit(fast_size, digit.step)


def _deal(digits: Sequence[Digit], sizes: Sequence[int]) -> list[list[Digit]] | None:
    """Distribute the digits among axes of these sizes, or return None if they do not divide so."""
    remaining = list(reversed(digits))
    hands: list[list[Digit]] = []
    for size in sizes:
        hands.append([])
        while size > 1:
            digit = remaining.pop()
            if digit.size > size and digit.size % size == 0:
                digit, rest = _split(digit, size)
                remaining.append(rest)
            elif size % digit.size:
                return None
            hands[-1].append(digit)
            size //= digit.size
    return hands


def _split_fastest(digits: Sequence[Digit], count: int) -> tuple[list[Digit], list[Digit]] | None:
    """Split off the fastest digits whose sizes multiply to `count`, or return None."""
    slow, fast = list(digits), []
    while count > 1:
        digit = slow.pop()
        if digit.size % count == 0:
            rest, digit = _split(digit, digit.size // count)
            slow.append(rest)
        elif count % digit.size:
            return None
        fast.append(digit)
        count //= digit.size
    return slow, fast
