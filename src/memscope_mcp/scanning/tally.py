"""Puts the results of chunks together in address order, however the threads finish."""

from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class Finding:
    """What one pattern has found."""

    wanted: int
    count: int = 0
    addresses: list[int] = field(default_factory=list)
    first_gap: int | None = None  # as it stood when the pattern had all its hits

    @property
    def satisfied(self) -> bool:
        return self.count == self.wanted


class PieceResult(NamedTuple):
    hits: dict[int, tuple[int, list[int]]]  # by pattern: the count, and the addresses if they are kept
    examined: int
    gap: int | None  # unreadable memory right after the piece


class Tally:
    def __init__(self, pattern_count: int, wanted: int) -> None:
        self.findings = [Finding(wanted) for _ in range(pattern_count)]
        # Replaced and never changed, so that threads can read it without the lock.
        self.remaining = dict.fromkeys(range(pattern_count), wanted)
        self.first_gap: int | None = None
        self.bytes_examined = 0
        self.chunks_counted = 0
        self._waiting: dict[int, list[PieceResult]] = {}

    def add(self, chunk_number: int, results: list[PieceResult]) -> None:
        self._waiting[chunk_number] = results
        while self.chunks_counted in self._waiting:
            for result in self._waiting.pop(self.chunks_counted):
                if self.remaining:
                    self._count(result)
            self.chunks_counted += 1

    def _count(self, result: PieceResult) -> None:
        self.bytes_examined += result.examined
        if result.hits:
            for index, (count, addresses) in result.hits.items():
                finding = self.findings[index]
                room = finding.wanted - finding.count
                finding.count += min(count, room)
                finding.addresses += addresses[:room]
            self.remaining = {
                index: finding.wanted - finding.count
                for index, finding in enumerate(self.findings)
                if not finding.satisfied
            }
        if result.gap is not None and self.first_gap is None and self.remaining:
            self.first_gap = result.gap
            for index in self.remaining:
                self.findings[index].first_gap = result.gap
