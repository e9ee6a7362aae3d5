"""Finds patterns in a buffer: all rare ones in one Hyperscan pass, each frequent one with NumPy."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import hyperscan

from memscope_mcp.scanning.anchor import choose_anchor
from memscope_mcp.scanning.dense import find_dense
from memscope_mcp.scanning.pattern import Pattern

_CANDIDATE_BUDGET = 256  # for one pattern in one buffer; past it, the callbacks cost more than NumPy would
_BUFFERS_BEFORE_RETRY = 32


@lru_cache(maxsize=64)
def _compile(expressions: tuple[bytes, ...]) -> hyperscan.Database:
    database = hyperscan.Database()
    database.compile(expressions, ids=list(range(len(expressions))), flags=hyperscan.HS_FLAG_DOTALL)
    return database


class Matcher:
    """For one thread."""

    def __init__(self, patterns: Sequence[Pattern], alignment: int = 1) -> None:
        self._patterns = patterns
        self._alignment = alignment
        self._anchors = {index: anchor for index, pattern in enumerate(patterns) if (anchor := choose_anchor(pattern))}
        self._numbers = [(int.from_bytes(values), int.from_bytes(masks)) for values, masks in patterns]
        self._frequent: set[int] = set()
        self._retry_in = 0
        self._load()
        self.candidate_count = 0
        self.strategy_counts: Counter[str] = Counter()

    def find(
        self, data: memoryview, address: int, owned: int, wanted: Mapping[int, int]
    ) -> Iterator[tuple[int, list[int]]]:
        """For each index in `wanted`, that many at most of the rising offsets below `owned` where the pattern is.

        `address` is where `data` lies, for alignment. A pattern without a hit may be left out.
        """
        candidates = self._candidates(data, wanted)
        for index in wanted if self._unanchored else candidates.keys() & wanted.keys():
            pattern = self._patterns[index]
            starts = range(-address % self._alignment, min(owned, len(data) - pattern.size + 1), self._alignment)
            if index in self._unanchored:
                self.strategy_counts["anchor" if any(pattern.masks) else "all_wildcard"] += 1
                yield index, find_dense(pattern, data, starts, wanted[index])
            elif index in candidates:
                yield index, self._verified(index, data, candidates[index], starts)[: wanted[index]]

    def _load(self) -> None:
        self._rare = [index for index in self._anchors if index not in self._frequent]
        self._unanchored = set(range(len(self._patterns))).difference(self._rare)
        if self._rare:
            self._database = _compile(tuple(self._anchors[index].expression for index in self._rare))
            self._scratch = hyperscan.Scratch(self._database)

    def _candidates(self, data: memoryview, wanted: Mapping[int, int]) -> dict[int, list[int]]:
        """Where each rare pattern's anchor ends. One that proves frequent is left to NumPy for a while."""
        self._retry_in -= 1
        if not self._retry_in and not self._frequent.isdisjoint(wanted):
            self._frequent.difference_update(wanted)
            self._load()
        found: dict[int, list[int]] = {}

        def on_match(slot: int, _start: int, end: int, _flags: int, _context: object) -> bool:
            ends = found.setdefault(self._rare[slot], [])
            ends.append(end)
            return len(ends) > _CANDIDATE_BUDGET

        while self._rare and data:
            try:
                self._database.scan(data, on_match, scratch=self._scratch)  # type: ignore[type-var]
                self.strategy_counts["regex"] += 1
                break
            except hyperscan.ScanTerminated:
                self._frequent.update(index for index, ends in found.items() if len(ends) > _CANDIDATE_BUDGET // 4)
                self._retry_in = _BUFFERS_BEFORE_RETRY
                self._load()
                found.clear()
        return found

    def _verified(self, index: int, data: memoryview, ends: list[int], starts: range) -> list[int]:
        self.candidate_count += len(ends)
        value, mask = self._numbers[index]
        size, anchor_end = self._patterns[index].size, self._anchors[index].end
        return [
            start
            for end in sorted(ends)
            if (start := end - anchor_end) in starts and int.from_bytes(data[start : start + size]) & mask == value
        ]
