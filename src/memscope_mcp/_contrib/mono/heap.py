"""What is asked of either of Mono's collectors."""

import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from typing import Any, TypeAlias

import numpy as np

from memscope_mcp._contrib.managed.formulas import Read

Numbers: TypeAlias = np.ndarray[Any, np.dtype[Any]]

_CALM_SECONDS = 1.0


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


class Heap(ABC):
    @abstractmethod
    def epoch(self) -> int | None:
        """Return a number that changes with each collection, or None during one."""

    @abstractmethod
    def in_use(self, addresses: Numbers) -> Numbers:
        """Return for each address whether the collector may have a live object that starts there."""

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


def rows_at(read: Read, addresses: Iterable[int], size: int) -> Numbers:
    """Return a row of bytes for each address, with zeros for what cannot be read."""
    rows = [read(address, size).ljust(size, b"\0") for address in addresses]
    return np.frombuffer(b"".join(rows), np.uint8).reshape(-1, size)


def column(rows: Numbers, offset: int, size: int) -> Numbers:
    """Return the unsigned number that each row has at an offset."""
    return rows[:, offset : offset + size].copy().view(f"<u{size}").reshape(-1).astype(np.int64)


def bit_is_set(rows: Numbers, row_numbers: Numbers, offset: int, bits: Numbers) -> Numbers:
    """Look up bits in the bitmaps that the rows have at an offset."""
    is_set: Numbers = (rows[row_numbers, offset + (bits >> 3)] >> (bits & 7)) & 1 == 1
    return is_set
