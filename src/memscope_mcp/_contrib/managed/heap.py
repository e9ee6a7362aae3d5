"""What is asked of a runtime's collector, and how its tables are read as arrays."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from memscope_mcp._contrib.managed.formulas import Read
from memscope_mcp.plugins.runtime import TargetView

Numbers: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_CALM_SECONDS = 1.0
_MOST_A_SECOND, _COUNTING_SECONDS = 20, 0.25
_PAGE = 4096


class Pace:
    """Tells whether collections come in quick succession, as far as their count was looked at."""

    def __init__(self) -> None:
        self._count: object = None
        self._changed = self._calm_from = 0.0

    def is_quick(self, count: object) -> bool:
        now = time.monotonic()
        if count != self._count:
            if now < self._changed + _CALM_SECONDS:
                self._calm_from = now + _CALM_SECONDS
            self._count, self._changed = count, now
        return now < self._calm_from


class Race:
    """Tells whether collections come many times a second."""

    def __init__(self) -> None:
        self._count, self._counted_at, self._was_on = 0, 0.0, False

    def is_on(self, count: int) -> bool:
        now = time.monotonic()
        is_on = count - self._count > _MOST_A_SECOND * max(now - self._counted_at, _COUNTING_SECONDS)
        if now >= self._counted_at + _COUNTING_SECONDS:
            self._count, self._counted_at, self._was_on = count, now, is_on
        return is_on or self._was_on


class Heap(ABC):
    @abstractmethod
    def epoch(self) -> int | None:
        """Return a number that changes with each collection, or None during one."""

    @abstractmethod
    def in_use(self, addresses: Numbers) -> Numbers:
        """Return for each of some rising addresses whether the collector may have a live object that starts there."""

    @abstractmethod
    def starts_before(self, address: int) -> Iterable[int]:
        """Return the places at which an object around an address could start, the nearest first."""

    def has_object_at(self, address: int) -> bool:
        return bool(self.in_use(np.array([address], np.int64))[0])

    def moves_objects_at(self, address: int) -> bool:
        return False

    def tenure(self, start: int) -> Hashable:
        """Return what changes whenever a collection is likely to have moved the object at an address."""
        return None

    @abstractmethod
    def may_move_soon(self, start: int) -> bool:
        """Return whether a collection may be about to move or free the object at an address."""

    @abstractmethod
    def is_hurried(self, start: int) -> bool:
        """Return whether the collections that could move or free the object at an address come many times a second."""


def rows_at(view: TargetView, addresses: Iterable[int], size: int) -> Numbers:
    """Return a row of bytes for each address, with zeros for what cannot be read."""
    rows = [data.ljust(size, b"\0") for data in view.read_each(addresses, size)]
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, size)


def close_rows_at(read: Read, addresses: Numbers, size: int) -> Numbers:
    """Like `rows_at`, with one read for all that begin in the same page."""
    rows, order = np.zeros((len(addresses), size), np.uint8), np.argsort(addresses)
    for group in np.split(order, np.flatnonzero(np.diff(addresses[order] // _PAGE)) + 1):
        places = addresses[group]
        first, length = int(places[0]), int(places[-1] - places[0]) + size
        data = read(first, length).ljust(length, b"\0")
        rows[group] = np.ndarray((length - size + 1, size), np.uint8, data, strides=(1, 1))[places - first]
    return rows


def blocks_of(addresses: Numbers, size: int) -> tuple[Numbers, Numbers]:
    """Return the blocks that some rising addresses lie in, and for each address the number of its block."""
    blocks = addresses & -size
    is_first = np.diff(blocks, prepend=-1) != 0
    return blocks[is_first], np.cumsum(is_first) - 1


def column(rows: Numbers, offset: int, size: int) -> Numbers:
    """Return the unsigned number that each row has at an offset."""
    return rows[:, offset : offset + size].copy().view(f"<u{size}").reshape(-1).astype(np.int64)


def bit_is_set(rows: Numbers, row_numbers: Numbers, offset: int, bits: Numbers) -> Numbers:
    """Look up bits in the bitmaps that the rows have at an offset."""
    is_set: Numbers = (rows[row_numbers, offset + (bits >> 3)] >> (bits & 7)) & 1 == 1
    return is_set
