"""Finds patterns in a buffer: all rare ones together with Hyperscan, each frequent one with NumPy."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from memscope_mcp.scanning.anchor import choose_anchor
from memscope_mcp.scanning.dense import find_dense
from memscope_mcp.scanning.pattern import Pattern
from memscope_mcp.scanning.sieve import Sieve

_BYTES_PER_CANDIDATE = 4096  # where one pattern has more, the callbacks cost more than NumPy would
_BUFFERS_BEFORE_RETRY = 32


class Matcher:
    """For one thread."""

    def __init__(self, patterns: Sequence[Pattern], alignment: int = 1) -> None:
        self._patterns = patterns
        self._alignment = alignment
        anchors = (choose_anchor(pattern, alone=len(patterns) == 1) for pattern in patterns)
        self._anchors = {index: anchor for index, anchor in enumerate(anchors) if anchor}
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
        rare = {index: anchor for index, anchor in self._anchors.items() if index not in self._frequent}
        self._unanchored = set(range(len(self._patterns))).difference(rare)
        # Single bytes would clog the filter that is shared by longer literals, so they get a pass of their own.
        groups = (
            {index: anchor.expression for index, anchor in rare.items() if anchor.scattered is scattered}
            for scattered in (False, True)
        )
        self._sieves = [Sieve(group) for group in groups if group]

    def _candidates(self, data: memoryview, wanted: Mapping[int, int]) -> dict[int, list[int]]:
        """Where each rare pattern's anchor ends. One that proves frequent is left to NumPy for a while."""
        self._retry_in -= 1
        if not self._retry_in and not self._frequent.isdisjoint(wanted):
            self._frequent.difference_update(wanted)
            self._load()
        found: dict[int, list[int]] = {}
        budget = 16 + len(data) // _BYTES_PER_CANDIDATE
        while not all(sieve.collect(data, found, budget) for sieve in self._sieves):
            self._frequent.update(index for index, ends in found.items() if len(ends) > budget // 4)
            self._retry_in = _BUFFERS_BEFORE_RETRY
            self._load()
            found.clear()
        if self._sieves:
            self.strategy_counts["regex"] += 1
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
