"""The aligned, pointer-sized words of all writable memory, for searches that look for pointers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from memscope_mcp.address import rounded_up
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.cancel import Token
from memscope_mcp.program.program import Program
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.plan import Plan
from memscope_mcp.scanning.reader import read_around_gaps
from memscope_mcp.scanning.scope import WRITABLE_MEMORY
from memscope_mcp.scanning.sets import Status
from memscope_mcp.scanning.storage import Array
from memscope_mcp.scanning.sweep import Sweep
from memscope_mcp.target.spans import ALL_MEMORY, Span

_Result = TypeVar("_Result")

# Each holds every address of its width, and mixes with int64; uint64 and int64 would give floats.
_DTYPE_BY_SIZE: dict[int, np.dtype[Any]] = {8: np.dtype(np.int64), 4: np.dtype(np.uint32)}


def word_dtype(arch: Architecture) -> np.dtype[Any]:
    return _DTYPE_BY_SIZE[arch.pointer_size]


def round_down(address: int, size: int) -> int:
    return address - address % size


class WritableWords:
    """`size` is the number of bytes in a word, and `dtype` is the type of the arrays that `map` hands out."""

    def __init__(
        self,
        program: Program,
        workers: Workers,
        token: Token,
        *,
        uncached: bool = False,
        within: Sequence[Span] = ALL_MEMORY,
    ) -> None:
        self.size = size = program.arch.pointer_size
        self.dtype = word_dtype(program.arch)
        self.spans: list[Span] = []
        plan = Plan(program.memory, within, WRITABLE_MEMORY.selects, uncached=uncached)
        for chunk in plan.chunks(workers.buffers.chunk_size, size):
            # A word belongs to the chunk in which it starts.
            start = rounded_up(chunk.start, size)
            end = min(rounded_up(chunk.stop, size), round_down(chunk.end, size))
            if start < end:
                self.spans.append(Span(start, end))
        self.status = Status(read_gaps_detected=plan.has_gaps, skipped_bytes=plan.skipped_bytes)
        self._memory, self._workers, self._token = program.memory, workers, token

    def map(self, work: Callable[[int, Array], _Result]) -> list[_Result]:
        """Call `work` with each span's address and words, and return its results in order.

        A word that cannot be read has all its bits set. The array is only valid during the call.
        """

        def read(span: Span, buffer: Array) -> _Result:
            data = buffer[: span.end - span.start]
            unread = read_around_gaps(self._memory, span.start, data.data)
            for start, end in unread.holes:
                data[round_down(start - span.start, self.size) : rounded_up(end - span.start, self.size)] = 0xFF
            if unread.gaps:
                self.status = self.status._replace(read_gaps_detected=True)
            return work(span.start, data.view(self.dtype))

        sweep = Sweep(((span, span.end - span.start) for span in self.spans), read)
        results = sweep.run(self._workers, self._token)
        self.status = Status(sweep.termination).after(self.status)
        return results
