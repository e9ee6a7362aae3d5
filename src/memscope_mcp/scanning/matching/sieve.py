"""One pass of a kernel over a buffer."""

from array import array

import numpy as np

from memscope_mcp.scanning.engine import RoutineLoader
from memscope_mcp.scanning.matching.kernels import HIT_COST, JOB, kernel
from memscope_mcp.scanning.matching.tables import Table

_LEAST_ALLOWANCE = 16 * HIT_COST  # and one for each byte; past that, NumPy is the faster
_HIT_SIZE = 8


class Sieve:
    """For one thread."""

    def __init__(self, load: RoutineLoader, table: Table) -> None:
        self._kernel = kernel(load, table.shape)
        self._indices = table.indices
        self._table = array("B", table.data)
        self._largest = -1
        self._prepare(0)

    def collect(self, data: memoryview, found: dict[int, list[int]]) -> list[int]:
        """Add the hits to `found`, or else give up and name the patterns that are frequent."""
        if len(data) != self._size:
            self._prepare(len(data))
        job = self._job[:]
        if not self._kernel(job.buffer_info()[0], data):
            allowances = zip(self._indices, job[JOB.size // job.itemsize :], strict=True)
            return [index for index, left in allowances if left < self._job[-1] * 3 // 4]
        if written := job[3] - self._job[3]:
            for slot, offset in self._hits[: written // _HIT_SIZE].tolist():
                found.setdefault(self._indices[slot], []).append(offset)
        return []

    def _prepare(self, size: int) -> None:
        self._size = size
        allowance = _LEAST_ALLOWANCE + size
        if size > self._largest:  # nothing but their allowance bounds the hits
            self._largest = size
            self._hits = np.empty((len(self._indices) * (allowance // HIT_COST + 1), 2), np.uint32)
            self._addresses = self._table.buffer_info()[0], self._hits.ctypes.data
        self._job = array("q", (0, size, *self._addresses, *[allowance] * len(self._indices)))
