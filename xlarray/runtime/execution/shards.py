"""Shards, and the accounts of the memory that they take.

An array has a *claim* that owns its shards, and work in flight has one that only uses them. Only
claims keep a shard's data, so a traceback that has the shard does not. They are ended explicitly,
so that the figures are settled by the time a future is done.

An interrupt may come between any two steps, so the truth is only the set of open claims, which
changes in one step. The counts follow from it, and are made anew if a change was cut short. A claim
that is dropped ends too. No Python code runs then, since that would swallow an interrupt: the
claim's entry goes to a queue, which the ledger empties before it does anything else.
"""

from __future__ import annotations

import collections
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from xlarray.engine import threads
from xlarray.engine.buffers import Buffer
from xlarray.errors import OutOfMemoryError
from xlarray.runtime.execution.futures import Promise
from xlarray.shape.shape import Shape

_FIRST_NAP, _LONGEST_NAP = 50e-6, 5e-3  # seconds


@dataclass(eq=False, slots=True)
class Account:
    """An account counts the bytes in one kind of a device's memory."""

    device: int
    kind: str
    capacity: int | None
    in_use: int = 0
    owned: int = 0  # the part in use that will still be when all work is done
    peak: int = 0


@dataclass(eq=False, slots=True)
class _Charge:
    """A charge is what the ledger knows of a shard."""

    account: Account
    size: int
    claims: int = 0
    owners: int = 0  # of those claims


class _Cell:
    __slots__ = ("__weakref__", "data")


class Shard:
    """A shard is what one device holds of an array. It never changes once it is ready."""

    __slots__ = ("_cell", "_unclaimed", "account", "charge", "ready", "shape", "sizes")

    def __init__(
        self, account: Account, shape: Shape, sizes: tuple[int, ...], ready: Promise[None]
    ) -> None:
        self.account, self.shape, self.sizes, self.ready = account, shape, sizes, ready
        self.charge = _Charge(account, shape.byte_size)
        self._unclaimed: _Cell | None = _Cell()
        self._cell: Callable[[], Any] = weakref.ref(self._unclaimed)

    @property
    def data(self) -> Any:
        """Return the backend's handle on the bytes: a buffer, or a Dask future."""
        return self._cell().data

    @data.setter
    def data(self, data: Any) -> None:
        self._cell().data = data

    def hand_over(self) -> object:
        """Return the cell that holds the data, and keep only a weak reference to it."""
        cell, self._unclaimed = self._cell(), None
        return cell


class _LedgerEntry(weakref.ref["Claim"]):
    __slots__ = ("charges", "owns")
    __hash__ = object.__hash__  # a weak reference's own hash would need the claim alive
    charges: list[_Charge]
    owns: bool


class Claim:
    """A claim is a hold on some shards, which counts from when it is opened until it is ended or
    dropped.
    """

    __slots__ = ("__weakref__", "_cells", "entry", "ledger")

    def __init__(self, ledger: Ledger, shards: Sequence[Shard], owns: bool = True) -> None:
        self.ledger, self.entry = ledger, _LedgerEntry(self, ledger.ended.append)
        self.entry.charges, self.entry.owns = [shard.charge for shard in shards], owns
        self._cells = [shard.hand_over() for shard in shards]

    @property
    def is_open(self) -> bool:
        return self.ledger.has(self.entry)

    def open(self) -> Claim:
        """Charge all the shards to their memories or, if one is too small, charge none and raise.

        Memory that is about to be freed is waited for, so timing never decides what fits.
        """
        if not self.ledger.try_to_open(self.entry):
            with threads.blocking():
                nap = _FIRST_NAP
                while not self.ledger.try_to_open(self.entry):
                    time.sleep(nap)
                    nap = min(2 * nap, _LONGEST_NAP)
        return self

    def end(self) -> None:
        """Release the shards. This is safe to repeat, and on a claim that was never opened."""
        self.ledger.ended.append(self.entry)
        self._cells = []
        self.ledger.settle()


class ClaimedBuffer(Buffer):
    """A claimed buffer is a read-only view of a shard's memory, which counts as in use for as long
    as this lives.
    """

    __slots__ = ("_claim",)

    def __init__(self, data: Buffer, claim: Claim) -> None:
        super().__init__(data, data.address, data.size, writable=False)
        self._claim = claim


class Ledger:
    """A ledger tracks the claims on one client's shards."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.ended: collections.deque[Any] = collections.deque()
        self._open: set[_LedgerEntry] = set()
        self._is_torn = False  # whether the counts are in the middle of a change

    def has(self, entry: _LedgerEntry) -> bool:
        self.settle()
        return entry in self._open

    def try_to_open(self, entry: _LedgerEntry) -> bool:
        with self.lock:
            self.settle()
            if fits := _fits(entry.charges):
                self._is_torn = True
                self._open.add(entry)
                _count(entry, 1)
                self._is_torn = False
            return fits

    def settle(self) -> None:
        """Bring the accounts up to date."""
        with self.lock:
            if self._is_torn:
                self._recount()
            self._is_torn = True
            while self.ended:
                if (entry := self.ended[0]) in self._open:
                    self._open.remove(entry)
                    _count(entry, -1)
                self.ended.popleft()
            self._is_torn = False

    def _recount(self) -> None:
        charges = [charge for entry in [*self._open, *self.ended] for charge in entry.charges]
        for charge in charges:
            charge.claims = charge.owners = charge.account.in_use = charge.account.owned = 0
        for entry in self._open:
            _count(entry, 1)


def _fits(charges: Iterable[_Charge]) -> bool:
    needed: dict[Account, int] = {}
    for charge in charges:
        if charge.account.capacity is not None and not charge.claims:
            needed[charge.account] = needed.get(charge.account, 0) + charge.size
    fits = True
    for account, size in needed.items():
        capacity = account.capacity or 0
        if account.owned + size > capacity:
            raise OutOfMemoryError(
                f"the {account.kind} memory of Device({account.device}) cannot take {size:,} more "
                f"bytes: arrays have {account.owned:,} of its {capacity:,}"
            )
        fits = fits and account.in_use + size <= capacity
    return fits


def _count(entry: _LedgerEntry, change: int) -> None:
    """Add a claim, or with -1 take it away."""
    edge = 1 if change > 0 else 0  # the count after the first claim is added, or the last removed
    for charge in entry.charges:
        account = charge.account
        if entry.owns:
            charge.owners += change
            if charge.owners == edge:
                account.owned += change * charge.size
        charge.claims += change
        if charge.claims == edge:
            account.in_use += change * charge.size
            account.peak = max(account.peak, account.in_use)
