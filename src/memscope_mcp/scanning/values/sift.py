"""Reads a block's hits afresh and keeps those that pass. A first scan does so too, with every slot as a hit."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from memscope_mcp.scanning.reader import read_around_gaps
from memscope_mcp.scanning.storage import Array, Storage, Stored
from memscope_mcp.scanning.values.blocks import Block, Hits, Values
from memscope_mcp.scanning.values.condition import Condition, Test, dtype_of
from memscope_mcp.target.memory import CACHE_LINE, Memory
from memscope_mcp.target.spans import Span
from memscope_mcp.values.types import Scalar

_WORTH_A_READ = 32 << 10  # a shorter stretch between two hits is quicker to read than to leave out
_SHARE_FOR_LISTS = 6  # with the bitmaps and one copy of the chunk, a sixth of it stays within 1.2 times its size


class Sifted(NamedTuple):
    block: Block
    lost: int  # hits that could not be read
    has_gaps: bool = False  # whether any of that was more than a guard page


class Sifter:
    def __init__(self, memory: Memory, condition: Condition, types: Sequence[Scalar], storage: Storage) -> None:
        self.condition = condition
        self.storage = storage
        self.tests = {scalar: condition.test(scalar) for scalar in types}
        self._memory = memory

    def sift(self, block: Block, buffer: Array) -> Sifted:
        if block.untouched:
            return Sifted(block._replace(hits=list(filter(None, map(self._zeros, block.hits)))), 0)
        shift = block.address % CACHE_LINE
        size = max(hits.slots[-1] + hits.scalar.size for hits in block.hits)
        data = buffer[shift : shift + size]
        holes: list[Span] = []
        has_gaps = False
        for start, end in _needed(block, len(data)):
            unread = read_around_gaps(self._memory, block.address + start, data[start:end].data)
            holes += (Span(hole.start - block.address, hole.end - block.address) for hole in unread.holes)
            has_gaps |= bool(unread.gaps)
        chunk = _Chunk(self, data, holes, len(block.hits))
        kept = [chunk.listed(hits, hits.listed) if hits.listed else chunk.dense(hits) for hits in block.hits]
        return Sifted(block._replace(hits=list(filter(None, kept))), chunk.lost, has_gaps)

    def _zeros(self, hits: Hits) -> Hits | None:
        zeros = np.zeros(1, dtype_of(hits.scalar))
        passes = self.tests[hits.scalar].passes(zeros, zeros)[0]
        return Hits.everywhere(hits.scalar, hits.slots, zeros[0]) if passes else None


def _needed(block: Block, size: int) -> list[tuple[int, int]]:
    """Return the stretches of the block to read, so that a few hits cost by their number."""
    if not all(hits.listed for hits in block.hits) or block.total * _WORTH_A_READ > 8 * size:
        return [(0, size)]
    places = []
    for hits in block.hits:
        places += [(offset, offset + hits.scalar.size) for offset in hits.offsets().tolist()]
    stretches: list[tuple[int, int]] = []
    for start, end in sorted(places):
        if stretches and start - stretches[-1][1] < _WORTH_A_READ:
            start, before = stretches.pop()
            end = max(end, before)
        stretches.append((start, end))
    return stretches


class _Chunk:
    """One block's memory as it is now."""

    def __init__(self, sifter: Sifter, data: Array, holes: list[Span], type_count: int) -> None:
        self.lost = 0
        self._sifter = sifter
        self._keep = sifter.storage.keep
        self._data = data
        self._holes = holes
        self._room_for_a_list = len(data) // (_SHARE_FOR_LISTS * type_count)
        self._copy: Stored | None = None

    def listed(self, hits: Hits, listed: Stored) -> Hits | None:
        """Test hits that are kept as a list of their slots' numbers. Returns those that pass, if any do."""
        test, numbers = self._sifter.tests[hits.scalar], listed.load()
        new, old = hits.view(self._data)[numbers], hits.loaded(hits.values)
        passed = test.passes(new, old)
        for first, end in self._unreadable(hits):
            first, end = np.searchsorted(numbers, (first, end))
            self.lost += int(end - first)
            passed[first:end] = False
        if not passed.any():
            return None
        return self._as_list(hits, test, numbers[passed], new[passed], old[passed] if np.ndim(old) else old)

    def dense(self, hits: Hits) -> Hits | None:
        """Test every slot at once. Returns the hits that pass as a list or as a bitmap, whichever is smaller."""
        test, new, before = self._sifter.tests[hits.scalar], hits.view(self._data), hits.mask()
        old = hits.loaded(hits.values) if self._sifter.condition.looks_back else None
        passed = test.passes(new, old) if old is not None or _may_pass(test, new) else np.zeros(len(new), bool)
        if before is not None:
            passed &= before
        for first, end in self._unreadable(hits):
            self.lost += end - first if before is None else int(np.count_nonzero(before[first:end]))
            passed[first:end] = False
        if not (total := int(np.count_nonzero(passed))):
            return None
        if test.constant is None:
            is_sparse = total * (4 + 2 * hits.scalar.size) <= self._room_for_a_list
        else:
            is_sparse = total * 32 <= len(passed)
        if is_sparse:
            numbers = np.flatnonzero(passed)
            old = hits.loaded(hits.values) if old is None else old
            return self._as_list(hits, test, numbers, new[numbers], old[numbers] if np.ndim(old) else old)
        values = self._dense_values(hits) if test.constant is None else test.constant
        bitmap = hits.bitmap if total == hits.total else self._keep(np.packbits(passed))
        earlier = values if hits.values is None else hits.values
        return Hits(hits.scalar, hits.slots, total, values, earlier, bitmap=bitmap)

    def _as_list(self, hits: Hits, test: Test, numbers: Array, new: Array, old: Any) -> Hits:
        values = self._keep(new) if test.constant is None else test.constant
        earlier = values if old is None else old
        if isinstance(earlier, np.ndarray):
            earlier = self._keep(earlier)
        return Hits(hits.scalar, hits.slots, len(numbers), values, earlier, self._keep(numbers.astype(np.uint32)))

    def _dense_values(self, hits: Hits) -> Values:
        """Return the values to keep, shared with the earlier set, or the chunk's other types, if they can be."""
        old = hits.values
        if old is not None and self._sifter.condition.op == "unchanged":
            return old
        if self._is_all_zeros:
            return np.zeros(1, dtype_of(hits.scalar))[0]
        if not self._copy:
            is_same = isinstance(old, Stored) and _same_bytes(old.load()[: len(self._data)], self._data)
            self._copy = old if isinstance(old, Stored) and is_same else self._keep(self._data, copy=True)
        return self._copy

    @cached_property
    def _is_all_zeros(self) -> bool:
        return not self._data.view(bool).any()

    def _unreadable(self, hits: Hits) -> list[tuple[int, int]]:
        """Return the ranges of the numbers of the slots that touch a hole. They do not overlap."""
        ranges, reached = [], 0
        for start, end in self._holes:
            first = max(reached, bisect_left(hits.slots, start - hits.scalar.size + 1))
            reached = max(first, bisect_left(hits.slots, end))
            ranges.append((first, reached))
        return ranges


def _may_pass(test: Test, values: Array) -> bool:
    """Return False if these values overlap and none of them passes, as is so in most chunks.

    NumPy tests values twice as fast if they lie side by side, so it gets each such row in turn.
    """
    phases = values.itemsize // values.strides[0]
    return phases < 2 or any(test.passes(values[phase::phases], None).any() for phase in range(phases))


def _same_bytes(first: Array, second: Array) -> bool:
    if len(first) != len(second):
        return False
    whole = len(first) // 8 * 8
    these, those = (array[:whole].view(np.uint64) for array in (first, second))
    return np.array_equal(these, those) and np.array_equal(first[whole:], second[whole:])
