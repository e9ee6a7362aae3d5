"""Reads a chunk, going on past whatever has become unreadable since it was planned."""

import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from memscope_mcp.scanning.pattern import MAX_PATTERN_BYTES
from memscope_mcp.scanning.plan import Chunk
from memscope_mcp.target import CACHE_LINE, PAGE_SIZE, Judge, Span, Target


class Piece(NamedTuple):
    address: int
    data: memoryview  # valid until the next piece is read
    gap_follows: bool


class BufferPool:
    """Keeps buffers between scans, since faulting in a new one takes longer than scanning a module."""

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size
        self._idle: list[memoryview] = []

    @contextmanager
    def borrow(self) -> Iterator[memoryview]:
        try:
            buffer = self._idle.pop()
        except IndexError:
            size = self.chunk_size + MAX_PATTERN_BYTES + CACHE_LINE
            buffer = memoryview(mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
        try:
            yield buffer
        finally:
            self._idle.append(buffer)


class ChunkReader:
    def __init__(self, target: Target, buffer: memoryview) -> None:
        self._target = target
        self._buffer = buffer
        self.read_calls = 0
        self.bytes_read = 0
        self._held: Span | None = None  # what a skim has left in the buffer

    def skim(self, chunks: Sequence[Chunk], judge: Judge) -> int:
        """How many of the first chunks are whole and have no hit."""
        spans = [Span(chunk.start, chunk.end) for chunk in chunks]
        cleared, holds_next = self._target.skim(spans, self._buffer, judge)
        self._held = spans[cleared] if holds_next else None
        self.read_calls += cleared
        self.bytes_read += sum(end - start for start, end in spans[:cleared])
        return cleared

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
        buffer = self._buffer[start % CACHE_LINE :][: end - start]
        count = len(buffer) if self._held == (start, end) else self._target.read_into(start, buffer)
        self._held = None
        self.read_calls += 1
        self.bytes_read += count
        return Piece(start, buffer[:count], count < end - start or start == end)


def read_around_gaps(target: Target, address: int, buffer: memoryview) -> list[Span]:
    """Fills `buffer` wherever the memory is readable, and returns the gaps."""
    end = address + len(buffer)
    reached = address + target.read_into(address, buffer)
    gaps = []
    position = _next_page(reached)
    for region in list(target.regions([Span(position, end)])) if position < end else ():
        position = max(position, region.start)
        while region.readable and position < region.end:
            if count := target.read_into(position, buffer[position - address :]):
                gaps.append(Span(reached, position))
                reached = position + count
            position = _next_page(position + count)
    return [*gaps, Span(reached, end)] if reached < end else gaps


def _next_page(address: int) -> int:
    return address - address % PAGE_SIZE + PAGE_SIZE
