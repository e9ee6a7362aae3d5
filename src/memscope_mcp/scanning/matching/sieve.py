"""One pass of a kernel over a buffer."""

from array import array

import numpy as np

from memscope_mcp.scanning.matching.kernels import GAVE_UP, HIT_COST, JOB, LEAST_ALLOWANCE, can_run_wide, kernel
from memscope_mcp.scanning.matching.tables import Table
from memscope_mcp.target.memory import Judge, RoutineLoader


class Sieve:
    """For one thread, and for buffers of up to `capacity` bytes: nothing else bounds the hits that a kernel writes."""

    def __init__(self, load: RoutineLoader, table: Table, capacity: int) -> None:
        self._indices, self._capacity = table.indices, capacity
        slots = len(table.indices)
        self._table = array("B", table.data)
        self._hits = np.empty((slots * ((LEAST_ALLOWANCE + capacity) // HIT_COST + 1), 2), np.uint32)
        self._job = array("q", JOB.pack(self._table.buffer_info()[0], self._hits.ctypes.data, slots) + bytes(8 * slots))
        is_wide = table.shape.by_nibbles and can_run_wide(load)
        self.judge = Judge(kernel(load, table.shape, is_wide), self._job.buffer_info()[0])

    def collect(self, data: memoryview, found: dict[int, list[int]]) -> list[int]:
        """Add the hits to `found`, or else give up and name the patterns that are frequent."""
        if len(data) > self._capacity:
            raise ValueError("the buffer is larger than the sieve's capacity")
        count = self.judge.routine.call(self.judge.argument, data)
        if count == GAVE_UP:
            allowances = zip(self._indices, self._job[-len(self._indices) :], strict=True)
            return [index for index, left in allowances if left < (LEAST_ALLOWANCE + len(data)) * 3 // 4]
        if count:
            for slot, offset in self._hits[:count].tolist():
                found.setdefault(self._indices[slot], []).append(offset)
        return []
