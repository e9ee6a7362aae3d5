"""A table in the target, in which a trace's hooks count their calls by a key. No rate of calls can outrun it.

It begins with slots, by the key's hash. Each holds the offset of an entry, or 0. The entries follow, and never move.
"""

import struct
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.errors import MemscopeError
from memscope_mcp.settings import MIB
from memscope_mcp.target.control import Control
from memscope_mcp.tracing.block import Block
from memscope_mcp.tracing.ledger import Cell

MOST_KEYS = 65536
MOST_KEY_BYTES = 1024
SLOT_BITS = 17  # so that half of the slots stay free
SLOTS = 1 << SLOT_BITS
_SLOTS_SIZE = 4 * SLOTS
ROOM_FOR_NUMBERS, ROOM_FOR_TEXTS = 3 * MIB, 8 * MIB

TABLE, SIZE, USED, KEYS, USERS, CLOSED, HAS_OVERFLOWED = 0, 8, 16, 24, 32, 40, 41  # in its cell of the ledger
_CONTROL = struct.Struct("<QQQQQ??")
COUNT, LENGTH, KEY = 0, 8, 16  # in an entry
TAG_SIZE = 8  # each key begins with the tag of the hook that counts it


class Count(NamedTuple):
    tag: int
    key: bytes
    calls: int


class Tally:
    """One such table, and the counts that have been fetched from it but not yet read."""

    def __init__(self, control: Control, cell: Cell, room: int) -> None:
        import numpy as np

        self.cell = cell
        self.block = Block(control, _SLOTS_SIZE + room)
        self.waiting: Counter[bytes] = Counter()
        self.has_overflowed = False
        self._size = _SLOTS_SIZE + room
        self._fetched: np.ndarray | None = np.zeros(SLOTS, np.uint64)  # each slot's count; None once closed
        cell.write(0, _CONTROL.pack(self.block.address, self._size, _SLOTS_SIZE, 0, 0, False, False))

    def fetch(self) -> None:
        """Add the calls since the last fetch to `waiting`."""
        import numpy as np

        if self._fetched is None:
            return
        with suppress(MemscopeError):  # only a table that is not shared can be lost, and its store says so
            offsets = np.frombuffer(self.block.read(self.block.address, _SLOTS_SIZE), np.uint32)
            _, _, used, _, _, _, self.has_overflowed = _CONTROL.unpack(self.cell.read(0, _CONTROL.size))
            table = self.block.read(self.block.address, min(used, self._size))
            words = np.frombuffer(table, np.uint64)
            taken = np.flatnonzero(offsets)
            counts = words[(offsets[taken] + COUNT) // 8]
            has_grown = counts > self._fetched[taken]
            grown, counts = taken[has_grown], counts[has_grown]
            for offset, calls in zip(offsets[grown].tolist(), (counts - self._fetched[grown]).tolist(), strict=True):
                length = words.item((offset + LENGTH) // 8)
                self.waiting[table[offset + KEY : offset + KEY + length]] += calls
            self._fetched[grown] = counts

    def take(self, limit: int, most_bytes: int) -> list[Count]:
        """Take the `limit` busiest of the waiting keys with their counts, or fewer once they pass `most_bytes`."""
        taken, size = [], 0
        for key, _ in self.waiting.most_common(limit):
            if size >= most_bytes:
                break
            taken.append(Count(int.from_bytes(key[:TAG_SIZE], "little"), key[TAG_SIZE:], self.waiting.pop(key)))
            size += KEY + len(key)
        return taken

    def close(self) -> None:
        """Fetch the final counts, and free the table. It stays if a thread that is inside it does not finish."""
        with suppress(MemscopeError):
            self.cell.write(CLOSED, b"\1")
            is_unused = self._await_users()
            self.fetch()
            if is_unused:
                self.block.free()
        self._fetched = None

    def _await_users(self) -> bool:
        for _ in range(100):
            time.sleep(0.001)  # first, so that a thread which has not seen the table closed shows as a user
            if not any(self.cell.read(USERS, 8)):
                return True
        return False
