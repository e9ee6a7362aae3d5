"""Collects pointers from several threads and sorts them, in little more memory than the pointers take."""

import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from memscope_mcp.scanning.storage import Array

BLOCK_ROWS = 1 << 22  # a block is so large that the allocator gives it back to the system as soon as it is freed


class Pointers(NamedTuple):
    """Where some pointers are, and where they lead. Both are places."""

    slots: Array
    values: Array

    def chosen(self, index: Array | slice) -> "Pointers":
        return Pointers(self.slots[index], self.values[index])


class Pile:
    """Pointers in no order. Each is a row of its slot and its value, and the rows lie in blocks."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._dtype = dtype
        self._blocks: list[Array] = []
        self._count = 0
        self._lock = threading.Lock()

    def add(self, pointers: Pointers) -> None:
        while len(pointers.slots):
            room = self._take_rows(len(pointers.slots))
            room[:, 0], room[:, 1] = pointers.chosen(slice(len(room)))
            pointers = pointers.chosen(slice(len(room), None))

    def by_value(self) -> Pointers:
        """Return all the pointers by rising value. The pile is then empty."""
        rows = np.empty((self._count, 2), self._dtype)
        while self._blocks:
            first = (len(self._blocks) - 1) * BLOCK_ROWS
            rows[first : self._count] = self._blocks.pop()[: self._count - first]
            self._count = first
        if rows.itemsize == 4:
            _sort(rows.view(np.uint64).reshape(-1))  # a row is one number, with the value as its high half
        else:
            order = np.argsort(rows[:, 1])
            for column in rows.T:
                column[:] = column[order]
        return Pointers(rows[:, 0], rows[:, 1])

    def _take_rows(self, wanted: int) -> Array:
        """Return rows for the caller to fill. There are fewer than it wants at the end of a block."""
        with self._lock:
            used = self._count % BLOCK_ROWS
            if not used:
                self._blocks.append(np.empty((BLOCK_ROWS, 2), self._dtype))
            room = self._blocks[-1][used : used + wanted]
            self._count += len(room)
            return room


def _sort(numbers: Array) -> None:
    """Sort in place. Many numbers are parted into a lower and an upper half, and each half gets a thread."""
    if len(numbers) < BLOCK_ROWS:
        numbers.sort()
        return
    middle = len(numbers) // 2
    numbers.partition(middle)
    with ThreadPoolExecutor(1, "scan-helper") as helper:
        lower = helper.submit(numbers[:middle].sort)
        numbers[middle:].sort()
        lower.result()
