"""Reads a chunk, going on past whatever has become unreadable since it was planned."""

from collections.abc import Iterator
from typing import NamedTuple

from memscope_mcp.scanning.plan import Chunk
from memscope_mcp.target import PAGE_SIZE, Span, Target


class Piece(NamedTuple):
    address: int
    data: memoryview  # valid until the next piece is read
    gap_follows: bool


class ChunkReader:
    def __init__(self, target: Target, capacity: int) -> None:
        self._target = target
        self._buffer = memoryview(bytearray(capacity))
        self.read_calls = 0
        self.bytes_read = 0

    def pieces(self, chunk: Chunk) -> Iterator[Piece]:
        first = self._read(chunk.start, chunk.end)
        yield first
        if not first.gap_follows:
            return
        position = _next_page(chunk.start + len(first.data))
        # Asking what is mapped now spares a failed read for every page of a block that was freed.
        for region in list(self._target.regions([Span(position, chunk.stop)])):
            position = max(position, region.start)
            while region.readable and position < region.end:
                piece = self._read(position, chunk.end)
                if piece.data:
                    yield piece
                position = _next_page(position + len(piece.data))

    def _read(self, start: int, end: int) -> Piece:
        count = self._target.read_into(start, self._buffer[: end - start])
        self.read_calls += 1
        self.bytes_read += count
        return Piece(start, self._buffer[:count], count < end - start)


def _next_page(address: int) -> int:
    return address - address % PAGE_SIZE + PAGE_SIZE
