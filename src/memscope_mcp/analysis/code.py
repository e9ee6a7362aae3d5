"""Finds where instructions begin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from memscope_mcp.session.symbols import Symbols
from memscope_mcp.target import PAGE_SIZE, cached
from memscope_mcp.x64 import flow, iced

_RUN_UP = range(48, 64)  # decoding that begins anywhere falls into step within a few instructions


class Code:
    """A target's code without our hooks, for one operation: what it has read, it keeps."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.read = cached(symbols.read_code)

    def instruction_over(self, address: int) -> iced.Instruction | None:
        """The one that the byte at `address` is a part of."""
        return next((instruction for _, instruction in self.instructions_over([address])), None)

    def instructions_over(self, addresses: Iterable[int]) -> Iterator[tuple[int, iced.Instruction]]:
        """The same for rising addresses. Each function is decoded once, from its start."""
        stream: Iterator[iced.Instruction] = iter(())
        current: iced.Instruction | None = None
        for address in addresses:
            if not current or address >= current.next_ip:
                start = self.symbols.boundary_before(address)
                if start is not None and (not current or current.ip < start):
                    stream = flow.decode(self.read, start)
                current = None if start is None else _reaching(stream, address)
            if found := current or self._by_vote(address):
                yield address, found

    def _by_vote(self, address: int) -> iced.Instruction | None:
        if not self.read(address, 1):
            return None
        if not self.read(address - _RUN_UP.stop, 1):  # the memory begins with this page
            return _reaching(flow.decode(self.read, address - address % PAGE_SIZE), address)
        found = [_reaching(flow.decode(self.read, address - distance), address) for distance in _RUN_UP]
        votes = Counter(instruction.ip for instruction in found if instruction)
        return next(flow.decode(self.read, votes.most_common(1)[0][0])) if votes else None


def _reaching(stream: Iterator[iced.Instruction], address: int) -> iced.Instruction | None:
    for instruction in stream:
        if instruction.next_ip > address:
            return None if instruction.is_invalid else instruction
    return None


def referenced_address(instruction: iced.Instruction) -> int | None:
    """Where a branch leads, or what an operand relative to RIP is."""
    if instruction.is_ip_rel_memory_operand:
        return instruction.ip_rel_memory_address
    return flow.branch_target(instruction)


def constants(instruction: iced.Instruction) -> list[int]:
    """Its immediate and its displacement, if they are wide enough to be absolute addresses."""
    wide = (iced.OpKind.IMMEDIATE32, iced.OpKind.IMMEDIATE32TO64, iced.OpKind.IMMEDIATE64)
    found = [
        instruction.immediate(index) for index in range(instruction.op_count) if instruction.op_kind(index) in wide
    ]
    if instruction.memory_displ_size >= 4 and not instruction.is_ip_rel_memory_operand:
        found.append(instruction.memory_displacement)
    return found
