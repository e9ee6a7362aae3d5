"""The writes that were made through one attachment, each with the bytes that it replaced."""

import threading
from collections import OrderedDict
from collections.abc import Iterator
from enum import StrEnum
from itertools import takewhile
from typing import NamedTuple

from memscope_mcp.settings import Limit

_ENTRY_COST = 256


class Kind(StrEnum):
    WRITE = "write"
    PATCH = "patch"
    FREEZE = "freeze"


class Change(NamedTuple):
    id: int
    kind: Kind
    address: int
    old: bytes  # shorter than `new` where the memory could be written but not read
    new: bytes

    def overlaps(self, address: int, size: int) -> bool:
        return address < self.address + len(self.new) and self.address < address + size


class Journal:
    """Any thread may use it. Past its limit it drops the oldest changes, and counts them."""

    def __init__(self, limit: Limit) -> None:
        self.limit = limit
        self.dropped = 0
        self.newest_id = 0
        self.writing = threading.RLock()  # so that a freeze cannot come between a write and its record
        self._changes: OrderedDict[int, Change] = OrderedDict()
        self._size = 0
        self._lock = threading.Lock()

    def record(self, kind: Kind, address: int, old: bytes, new: bytes) -> int:
        with self._lock:
            self.newest_id += 1
            change = Change(self.newest_id, kind, address, old, new)
            if _cost(change) > self.limit.value:
                self.dropped += 1
                return change.id
            self._changes[change.id] = change
            self._size += _cost(change)
            while self._size > self.limit.value:
                self._size -= _cost(self._changes.popitem(last=False)[1])
                self.dropped += 1
            return change.id

    def changes(self) -> list[Change]:
        """Oldest first."""
        with self._lock:
            return list(self._changes.values())

    def touched_since(self, change_id: int, address: int, size: int) -> bool:
        with self._lock:
            newer: Iterator[Change] = takewhile(lambda row: row.id > change_id, reversed(self._changes.values()))
            return any(change.overlaps(address, size) for change in newer)

    def forget(self, change: Change) -> None:
        with self._lock:
            if self._changes.pop(change.id, None):
                self._size -= _cost(change)


def _cost(change: Change) -> int:
    return _ENTRY_COST + len(change.old) + len(change.new)
