"""One pass over a plan. Each thread takes the next chunk, reads it and matches it while it is still in its cache."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, wait
from typing import TYPE_CHECKING, NamedTuple

from memscope_mcp.cancel import Progress, Stop, Token
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.scanning.pattern import Pattern
from memscope_mcp.scanning.plan import Chunk, Plan
from memscope_mcp.scanning.reader import BufferPool, ChunkReader
from memscope_mcp.scanning.tally import PieceResult, Tally
from memscope_mcp.settings import MIB
from memscope_mcp.target import Target

if TYPE_CHECKING:
    from memscope_mcp.scanning.matching.matcher import Matcher

EXHAUSTED = "scope_exhausted"
READER_ERROR = "reader_error"
_PROGRESS_SECONDS = 0.25

Routine = Callable[[int, memoryview], int]
RoutineLoader = Callable[[bytes], Routine | None]  # makes machine code callable in our own process, if it can


class Query(NamedTuple):
    patterns: Sequence[Pattern]
    wanted: int  # hits for each pattern
    keep_addresses: bool
    alignment: int = 1


class Workers(NamedTuple):
    pool: Executor
    helpers: int  # beside the calling thread
    buffers: BufferPool
    load_routine: RoutineLoader | None = None


class Pass:
    """After `run`: `tally` holds what was found, and `termination` says why any pattern still lacks hits."""

    def __init__(self, target: Target, plan: Plan, query: Query, workers: Workers, token: Token) -> None:
        self.plan = plan
        self.tally = Tally(len(query.patterns), query.wanted)
        self.termination: str = EXHAUSTED
        self.cause: str | None = None
        self.counters: Counter[str] = Counter()
        self.strategy_counts: Counter[str] = Counter()
        self._target = target
        self._query = query
        self._workers = workers
        self._token = token
        overlap = max(pattern.size for pattern in query.patterns) - 1
        self._chunks = enumerate(plan.chunks(workers.buffers.chunk_size, overlap, self._wants_zeros))
        self._lock = threading.Lock()
        self._helpers: list[Future[None]] = []
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS
        self._total_bytes: int | None = None

    def run(self) -> None:
        try:
            self._work()
        finally:
            started = [helper for helper in self._helpers if not helper.cancel()]
            wait(started)
        for helper in started:
            helper.result()
        # A target that has gone has no regions left, which must not pass for the end of the scope.
        if self.termination == EXHAUSTED and self.tally.remaining and not self._target.alive():
            self._stop(Stop.TARGET_CHANGED, "The target has exited.")

    def _work(self) -> None:
        from memscope_mcp.scanning.matching.matcher import Matcher

        matcher = Matcher(self._query.patterns, self._query.alignment, self._workers.load_routine)
        with self._workers.buffers.borrow() as buffer:
            self._take_chunks(ChunkReader(self._target, buffer), matcher)

    def _take_chunks(self, reader: ChunkReader, matcher: "Matcher") -> None:
        try:
            done = None
            while task := self._exchange(done):
                results = self._search(task[1], reader, matcher)
                done = None if results is None else (task[0], results)
        except MemscopeError as error:
            self._stop(Stop.TARGET_CHANGED if error.error is Code.TARGET_EXITED else READER_ERROR, error.detail)
        except BaseException:
            self._stop(READER_ERROR, None)
            raise
        with self._lock:
            self.counters.update(reads=reader.read_calls, bytes=reader.bytes_read, candidates=matcher.candidate_count)
            self.strategy_counts.update(matcher.strategy_counts)

    def _exchange(self, done: tuple[int, list[PieceResult]] | None) -> tuple[int, Chunk] | None:
        """Hand in one chunk's results and take the next chunk, if the pass is to go on."""
        with self._lock:
            if done:
                self.tally.add(*done)
            if not self.tally.remaining or self.termination != EXHAUSTED or not (task := next(self._chunks, None)):
                return None
            self.counters["polls"] += 1
            if self._must_stop():
                return None
            if task[0] == 1:  # a scan that ends in its first chunk needs no help
                self._helpers = [self._workers.pool.submit(self._work) for _ in range(self._workers.helpers)]
            if self._token.wants_progress and time.monotonic() > self._progress_due:
                self._report_progress()
            return task

    def _search(self, chunk: Chunk, reader: ChunkReader, matcher: "Matcher") -> list[PieceResult] | None:
        """None if the pass was stopped halfway through the chunk."""
        results = []
        for address, data, gap_follows in reader.pieces(chunk):
            owned = min(len(data), chunk.stop - address)
            hits = {}
            for index, offsets in matcher.find(data, address, owned, self.tally.remaining):
                if self._must_stop():  # many long, frequent patterns can take seconds for one chunk
                    return None
                if offsets:
                    kept = [address + offset for offset in offsets] if self._query.keep_addresses else []
                    hits[index] = (len(offsets), kept)
            # A gap in the overlap is the next chunk's to report, after any hits that it has before the gap.
            results.append(PieceResult(hits, owned, address + owned if gap_follows and len(data) <= owned else None))
        return results

    def _must_stop(self) -> bool:
        if reason := self._token.stop_reason():
            self._stop(reason, None)
        return reason is not None

    def _wants_zeros(self) -> bool:
        return any(self._query.patterns[index].matches_zeros for index in self.tally.remaining)

    def _stop(self, termination: str, cause: str | None) -> None:
        if self.termination == EXHAUSTED:
            self.termination, self.cause = termination, cause

    def _report_progress(self) -> None:
        if self._total_bytes is None:
            self._total_bytes = self.plan.total_bytes()
        done = self.plan.bytes_planned
        total = max(done, self._total_bytes)
        self._token.report(Progress(done, total, f"Scanned {done // MIB} of {total // MIB} MiB"))
        self._progress_due = time.monotonic() + _PROGRESS_SECONDS
