"""The stacks of traced calls, from the pool that their hooks fill to the rows."""

from typing import Any

import numpy as np

from memscope_mcp.target.control import Control
from memscope_mcp.target.memory import PAGE_SIZE
from memscope_mcp.tracing.block import Block
from memscope_mcp.tracing.event_stacks.reader import MOST_STACKS, EventStack, StackReader
from memscope_mcp.tracing.plan import StackCopy
from memscope_mcp.tracing.records import ENTRY, Recorded, Records
from memscope_mcp.tracing.stubs.stacks import REGISTERS, SLOT_HEADER

_POOL_SIZE = 128 << 20  # of which only a burst of calls touches more than the start
_BYTES_OF_A_CALLER = 16  # as records are counted


class StackPools:
    """One attachment's pools. Traces whose copies are of about the same size share one."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._by_stride: dict[int, Block] = {}

    def for_size(self, size: int) -> tuple[Block, StackCopy]:
        """Return a pool, and the part of a plan that copies this many bytes of the stack."""
        stride = 1 << (SLOT_HEADER.size + size - 1).bit_length()
        slots = min(_POOL_SIZE // stride, PAGE_SIZE)
        if stride not in self._by_stride:
            self._by_stride[stride] = Block(self._control, PAGE_SIZE + slots * stride)
        pool = self._by_stride[stride]
        return pool, StackCopy(pool.address, slots, stride, size)

    def free(self) -> None:
        """Free them all. Hooks use a pool only while they have a place in the ring, so that must have been freed."""
        while self._by_stride:
            self._by_stride.popitem()[1].free()


class CallStacks:
    """One trace's stacks. Hold the collector's lock to use it.

    A call's record has the number of its slot as its value at `position`, and after `unwind_all` that of its stack.
    """

    def __init__(self, reader: StackReader, pool: Block, copy: StackCopy, *, position: int, callers: int) -> None:
        self.functions: dict[int, int] = {}  # by the tags of their hooks
        self._reader, self._pool, self._copy, self._callers = reader, pool, copy, callers
        self._offset = ENTRY.size + 8 * position
        self._numbers: dict[EventStack, int] = {}  # counted from 0, in the order of the dictionary

    def unwind_all(self, entries: Records) -> tuple[Records, np.ndarray]:
        """Return the entries with their stacks' numbers, and which of them have one. The others are lost."""
        entries = entries.compacted()
        places = entries.starts + self._offset // 8
        slots, tags = entries.words[places], entries.tags()
        is_kept = slots != 0
        self._reader.begin_batch()
        for index in np.flatnonzero(is_kept).tolist():
            stack = self._take(int(slots[index]) - 1, self.functions[int(tags[index])])
            if stack in self._numbers or len(self._numbers) < MOST_STACKS:
                entries.words[places[index]] = self._numbers.setdefault(stack, len(self._numbers))
            else:
                is_kept[index] = False
        return entries, is_kept

    def most_rows(self, limit: int, most_bytes: int) -> int:
        """Return how many rows to take at once, if their stacks count towards `most_bytes`."""
        return min(limit, max(most_bytes // (_BYTES_OF_A_CALLER * self._callers), 1))

    def add_to(self, columns: dict[str, list[Any]], calls: list[Recorded]) -> None:
        """Give the rows of these calls their `stack`, and say in `incomplete` if it ends early."""
        stacks = list(self._numbers)
        numbers = [int.from_bytes(call.entered[self._offset : self._offset + 8], "little") for call in calls]
        named = {number: stacks[number].callers(self._callers) for number in set(numbers)}
        self._reader.close_files()
        columns["stack"] = [named[number][0] for number in numbers]
        for index, number in enumerate(numbers):
            if problem := named[number][1]:
                columns["incomplete"][index] = [*(columns["incomplete"][index] or ()), problem]

    def forget(self) -> None:
        """Forget the stacks, when no call that has one is left."""
        self._numbers.clear()

    def _take(self, slot: int, function: int) -> EventStack:
        start = self._pool.address + PAGE_SIZE + slot * self._copy.stride
        size, *values = SLOT_HEADER.unpack(self._pool.read(start, SLOT_HEADER.size))
        data = self._pool.read(start + SLOT_HEADER.size, min(size, self._copy.size))
        self._pool.write(self._pool.address + slot, b"\0")
        registers = dict(zip(REGISTERS, values, strict=True), rip=function)
        return self._reader.stack_of(registers, data, self._callers + 1, is_at_entry=True)
