"""Finds where instructions begin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import takewhile

from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.program.names.symbols import Symbols
from memscope_mcp.program.pages import region_at
from memscope_mcp.target.memory import PAGE_SIZE, cached
from memscope_mcp.target.process import Module

_RUN_UP = range(48, 64)  # decoding that begins anywhere falls into step within a few instructions


class TargetCode:
    """A target's code without our hooks. It keeps what it has read, so it serves one operation only."""

    def __init__(self, symbols: Symbols, read: Callable[[int, int], bytes] | None = None) -> None:
        """`read` takes the place of `symbols.read_code`, to leave out more than the hooks."""
        self.symbols = symbols
        self.read_uncached = read or symbols.read_code
        self._read_pages = cached(self.read_uncached)
        self._held_start, self._held = 0, b""
        self._arch_of_page = cache(symbols.arch_at)  # a search asks for each of its candidates

    def read(self, address: int, size: int) -> bytes:
        """Return as many of the bytes at an address as are readable."""
        start = address - self._held_start
        if start >= 0 and start + size <= len(self._held):
            return self._held[start : start + size]
        return self._read_pages(address, size)

    def hold(self, address: int, size: int) -> bytes:
        """Like `read`, for a large piece. Reads inside it are served from it until the next one."""
        self._held_start, self._held = address, self.read_uncached(address, size)
        return self._held

    def arch_at(self, address: int) -> Architecture:
        return self._arch_of_page(address - address % PAGE_SIZE)

    def decode(self, address: int) -> Iterator[iced.Instruction]:
        """Yield one instruction after another. An invalid or unreadable one is the last."""
        return flow.decode(self.read, address, self.arch_at(address))

    def reaching(self, start: int, address: int) -> iced.Instruction | None:
        """Return the instruction over `address`, if decoding from `start` gets that far."""
        return flow.reaching(self.read, start, address, self.arch_at(address))

    def instruction_over(self, address: int) -> iced.Instruction | None:
        """Return the instruction that the byte at `address` is a part of, or None if there is no valid one."""
        return next((instruction for _, instruction in self.instructions_over([address])), None)

    def instruction_before(self, boundary: int) -> iced.Instruction | None:
        """Return the instruction that ends at `boundary`, where one is known to begin, or None if that is unsure."""
        last = boundary - 1
        if (found := self.instruction_over(last)) and found.next_ip == boundary:
            return found
        if self.symbols.boundary_before(last) is not None:
            return None
        # Most guesses can be wrong, as after zeros. Those that end at the boundary still count, if they agree.
        in_step = {guess.ip: guess for guess in self._guesses(last) if guess.next_ip == boundary}
        return in_step.popitem()[1] if len(in_step) == 1 else None

    def instructions_over(self, addresses: Iterable[int]) -> Iterator[tuple[int, iced.Instruction]]:
        """Yield each of some rising addresses with its instruction. A function is decoded once, from its start."""
        current: iced.Instruction | None = None
        function = range(0)
        for address in addresses:
            if not current or address >= current.next_ip:
                if address not in function:
                    function = self.symbols.stretch_around(address)
                start = function.start if function else None
                if start is not None and current and current.ip >= start:
                    start = current.next_ip
                current = None if start is None else self.reaching(start, address)
            if found := current or self._by_vote(address):
                yield address, found

    def is_in_table_of_cases(self, module: Module, address: int) -> bool:
        """Return whether a byte is in a row of pointers to code, as MSVC puts after a 32-bit function for a switch."""
        size = self.arch_at(address).pointer_size

        def points_to_code(place: int) -> bool:
            return self.symbols.images.code_around(module, int.from_bytes(self.read(place, size), "little")) is not None

        word = address - address % size
        return points_to_code(word) and (points_to_code(word - size) or points_to_code(word + size))

    def _by_vote(self, address: int) -> iced.Instruction | None:
        """Return the instruction that most guesses agree on, for code in which no boundary is known."""
        guesses = self._guesses(address)
        votes = Counter(guess.ip for guess in guesses)
        return max(guesses, key=lambda guess: votes[guess.ip], default=None)

    def _guesses(self, address: int) -> list[iced.Instruction]:
        """Decode from several places before `address`, and return the instruction over it that each one gives."""
        if not self.read(address, 1):
            return []
        page = address - address % PAGE_SIZE
        starts = [address - distance for distance in _RUN_UP]
        if address - page < _RUN_UP.stop and self._code_begins_with(page):
            starts = [page]
        elif not self.read(starts[-1], 1):  # a dump's piece of code begins anywhere, even inside an instruction
            held = takewhile(lambda place: self.read(place, 1), range(address, starts[-1], -1))
            starts = list(held)[-len(_RUN_UP) :]
        return [found for start in starts if (found := self.reaching(start, address))]

    def _code_begins_with(self, page: int) -> bool:
        """Return whether a page is the first of a run of code, so that an instruction begins with it."""
        if not self.read(page - 1, 1):
            return bool(self.read(page, 1))
        before, here = (region_at(self.symbols.images.target, place) for place in (page - 1, page))
        return bool(before and here and here.executable and not before.executable)
