"""Finished calls that wait in the server to be read, within bounds."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from heapq import heappop, heappush
from itertools import repeat
from typing import TYPE_CHECKING, NamedTuple

from memscope_mcp.tracing.ledger import Counters
from memscope_mcp.tracing.records import WHY_NO_RESULT, Recorded, Records

if TYPE_CHECKING:
    import numpy as np

_OVERHEAD = 40  # for each call, beside its records
_BATCH_OVERHEAD = 1000
_UNPACKED_AT_ONCE = 1024
_UNBOUNDED = 1 << 62


class Lost(NamedTuple):
    """Calls that have left no record."""

    total: int = 0
    in_children: int = 0  # the part of them that forked children made


class Budget:
    """Memory that stores share. Each may grow while it holds less than is left, so none can starve the others."""

    def __init__(self, size: int) -> None:
        self.size = self.left = size


class _Piece(NamedTuple):
    """Calls that have been unpacked together."""

    calls: list[Recorded]
    offsets: list[int]  # the bytes in the records before each call, and lastly in all of them


class _Run:
    """Calls that rise in sequence. They are unpacked a piece at a time, and taken in slices, which is far quicker."""

    def __init__(self, first_sequence: int, pieces: Iterator[_Piece]) -> None:
        self.next_sequence: int | None = first_sequence  # None once all have been taken
        self._pieces = pieces
        self._piece: _Piece | None = None
        self._position = 0

    def take(self, count: int, most_bytes: int, before: int) -> tuple[list[Recorded], int]:
        """Take one call or more, and return them with their size. Their sequences are less than `before`."""
        calls, offsets = self._piece = self._piece or next(self._pieces)
        start = self._position
        within_bytes = bisect_left(offsets, offsets[start] + most_bytes, start)
        end = self._position = min(start + count, within_bytes, bisect_left(calls, (before,), start))
        if end == len(calls):
            self._piece, self._position = next(self._pieces, None), 0
        self.next_sequence = self._piece.calls[self._position].sequence if self._piece else None
        return calls[start:end], offsets[end] - offsets[start]


class Store:
    """The finished calls of one trace or of the shared ring, and the counts of those that were lost."""

    def __init__(self, capacity: int | Budget) -> None:
        """`capacity` is a number of calls, or a budget of bytes that it shares with other stores."""
        self._most_calls = capacity if isinstance(capacity, int) else _UNBOUNDED
        self._budget = capacity if isinstance(capacity, Budget) else Budget(_UNBOUNDED)
        self._runs: list[tuple[int, _Run]] = []  # a heap, by the next sequence of each
        self._count = 0
        self.size = 0
        self.next_sequence = 0
        self.captured = 0
        self.losses: list[int] = []  # the sequences before which the server has dropped calls, until they are read
        self.dropped = 0  # by the server and by hooks that are gone
        self.dropped_in_children = 0  # by hooks that are gone
        self.counters: list[Counters] = []  # of the other hooks
        # Completes entries as soon as they arrive, and says which of them to keep
        self.prepare: Callable[[Records], tuple[Records, np.ndarray]] | None = None
        self.incomplete: str | None = None  # why calls may be neither here nor counted

    def __len__(self) -> int:
        return self._count

    @property
    def is_full(self) -> bool:
        return self._count >= self._most_calls or self.size > max(self._budget.left, 0)

    def room_for(self, sizes: "np.ndarray") -> int:
        """Return how many calls of these sizes fit, counted from the first."""
        if self.is_full:
            return 0
        within_budget = int((sizes + _OVERHEAD).cumsum().searchsorted((self._budget.left - self.size) // 2)) + 1
        return min(len(sizes), self._most_calls - self._count, within_budget)

    def drop(self, count: int) -> None:
        self.dropped += count
        if count and self.losses[-1:] != [self.next_sequence]:
            self.losses.append(self.next_sequence)

    def lost(self) -> Lost:
        dropped, in_children = self.dropped, self.dropped_in_children
        for counters in self.counters:
            counters.update()
            dropped += counters.dropped
            in_children += counters.in_children
        return Lost(dropped + in_children, in_children)

    def stop_counting(self, counters: Counters | None) -> None:
        """Keep the final counts of one of its hooks."""
        if counters and counters in self.counters:
            self.counters.remove(counters)
            counters.stop()
            self.dropped += counters.dropped
            self.dropped_in_children += counters.in_children

    @property
    def utilization(self) -> float:
        return min(1.0, max(self._count / self._most_calls, 2 * self.size / self._budget.size))

    def add(self, call: Recorded) -> None:
        if self.is_full:
            self.drop(1)
            return
        size = len(call.entered) + len(call.returned or b"")
        self._add_run(call.sequence, iter([_Piece([call], [0, size])]), 1, _OVERHEAD + size)
        if call.tag:  # a marker has none
            self.captured += 1

    def add_many(self, sequences: "np.ndarray", entries: Records, returns: Records | None) -> None:
        """Add calls for which `room_for` has found room. They stay packed until they are read."""
        entries, returns = entries.compacted(), returns and returns.compacted()
        size = entries.words.nbytes + (returns.words.nbytes if returns else 0) + _OVERHEAD * len(sequences)
        self._add_run(int(sequences[0]), _unpacked(sequences, entries, returns), len(sequences), size)
        self.captured += len(sequences)

    def take(self, count: int, most_bytes: int) -> list[Recorded]:
        """Take the `count` calls that were entered first, or fewer once their records pass `most_bytes`."""
        calls: list[Recorded] = []
        size = 0
        while self._runs and len(calls) < count and size < most_bytes:
            _, run = heappop(self._runs)
            next_run = self._runs[0][0] if self._runs else _UNBOUNDED
            taken, taken_size = run.take(count - len(calls), most_bytes - size, next_run)
            calls += taken
            size += taken_size
            if run.next_sequence is None:
                self._grow(0, -_BATCH_OVERHEAD)
            else:
                heappush(self._runs, (run.next_sequence, run))
        self._grow(-len(calls), -size - _OVERHEAD * len(calls))
        return calls

    def clear(self) -> None:
        self._runs.clear()
        self._grow(-self._count, -self.size)

    def _add_run(self, first_sequence: int, pieces: Iterator[_Piece], count: int, size: int) -> None:
        heappush(self._runs, (first_sequence, _Run(first_sequence, pieces)))
        self._grow(count, size + _BATCH_OVERHEAD)

    def _grow(self, count: int, size: int) -> None:
        self._count += count
        self.size += size
        self._budget.left -= size


def _unpacked(sequences: "np.ndarray", entries: Records, returns: Records | None) -> Iterator[_Piece]:
    for start in range(0, len(sequences), _UNPACKED_AT_ONCE):
        part = slice(start, start + _UNPACKED_AT_ONCE)
        chosen = entries.select(part)
        endings = returns.select(part).as_bytes() if returns else repeat(None)
        reasons = repeat(None) if returns else map(WHY_NO_RESULT.get, chosen.handlings().tolist())
        fields = zip(
            sequences[part].tolist(), chosen.tags().tolist(), chosen.as_bytes(), endings, reasons, strict=False
        )
        calls = list(map(tuple.__new__, repeat(Recorded), fields))  # twice as fast as Recorded()
        words = chosen.lengths + (returns.lengths[part] if returns else 0)
        yield _Piece(calls, [0, *(8 * words.cumsum()).tolist()])
