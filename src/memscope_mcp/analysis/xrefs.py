"""Finds the instructions that refer to an address. NumPy finds the bytes that could, and decoding confirms them."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from heapq import merge
from itertools import chain
from typing import NamedTuple

import numpy as np

from memscope_mcp.analysis.operands import Form, Operands, Reference
from memscope_mcp.arch import flow, iced
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.target.process import Module

_CHUNK = 1 << 19  # with its temporary arrays, it stays in the cache
_LOW_HALF = (1 << 32) - 1
_FIELD = 4  # the size of a displacement, and of an entry in a switch's table
_LONGEST_IMMEDIATE = 4  # after a displacement, which counts from the instruction's end
_JUMP, _JUMP_SIZE, _JUMPS_IN_A_TABLE = b"\xe9", 5, 4


class Xref(NamedTuple):
    instruction: iced.Instruction
    kind: str
    via: int | None  # the slot or the stub through which it gets there
    references: list[Reference]  # all that the instruction has


class Xrefs:
    """After a search, `unproven` has the instructions whose offset from the GOT fits, but whose register may not."""

    def __init__(self, code: TargetCode, operands: Operands, check: Callable[[], None]) -> None:
        self.unproven: list[int] = []
        self._code = code
        self._operands = operands
        self._symbols = code.symbols
        self._check = check
        self._ramp = np.arange(0, _CHUNK + _FIELD, _FIELD, dtype=np.uint32)

    def to(self, goal: range, modules: Sequence[Module]) -> list[Xref]:
        """Return the references in these modules, by address."""
        found: list[Xref] = []
        exported_thunks = self._symbols.thunks_to(goal.start)
        for module in modules:
            self._check()
            slots, stubs = self._ways_in(module, goal, exported_thunks)
            wanted = [_just(slot) for slot in slots] + [_just(stub.start) for stub in stubs]
            if module.base <= goal.start < module.end_exclusive:
                wanted.append(goal)
            xrefs = list(self._in_module(module, wanted, goal))
            thunks = [_just(row.instruction.ip) for row in xrefs if self._is_thunk(module, row.instruction)]
            xrefs += self._in_module(module, thunks, goal)
            in_stubs = set(chain.from_iterable(stubs))
            found += (row for row in xrefs if row.instruction.ip not in in_stubs)
        return sorted(found, key=lambda row: row.instruction.ip)

    def _ways_in(self, module: Module, goal: range, thunks: list[int]) -> tuple[list[int], list[range]]:
        """Return the module's slots that hold the goal or one of its thunks, and the stubs that jump through them."""
        with suppress(MemscopeError):
            imports = self._symbols.imports
            leads = imports.destinations(module).items()
            if slots := [slot for slot, address in leads if address in goal or address in thunks]:
                stubs = (stub for stub in imports.stubs(module) if stub.slot in slots)
                return slots, [range(stub.start, stub.start + stub.size) for stub in stubs]
        return [], []

    def _in_module(self, module: Module, wanted: list[range], goal: range) -> Iterator[Xref]:
        if not wanted:
            return
        near: list[int] = []
        for places in wanted:
            if self._symbols.images.code_around(module, places.start):
                branches = flow.possible_short_branches(self._code.read, places)
                near += (place for place in branches if self._symbols.images.code_around(module, place))
        candidates = merge(self._wide_candidates(module, wanted), sorted(near))
        has_offsets = self._symbols.images.arch_of(module).has_relative_operands
        is_table = self._is_table_of_offsets if has_offsets else self._is_table_of_addresses
        seen = None
        for _, instruction in self._code.instructions_over(candidates):
            if instruction.ip == seen:
                continue
            self._check()
            seen = instruction.ip
            references = self._operands.references(instruction)
            if not (reference := _first_wanted(references, wanted)):
                self._note_if_unproven(module, instruction, wanted)
            elif not is_table(module, instruction):
                via = None if reference.address in goal else reference.address
                goes_there = reference.form is Form.BRANCH or (via and reference.is_accessed)
                yield Xref(instruction, _branch_kind(instruction) if goes_there else "data", via, references)

    def _note_if_unproven(self, module: Module, instruction: iced.Instruction, wanted: list[range]) -> None:
        possible = self._operands.tables.possible_target(module, instruction)
        if possible is not None and _is_among(possible, wanted):
            self.unproven.append(instruction.ip)

    def _wide_candidates(self, module: Module, wanted: list[range]) -> Iterator[int]:
        """Yield the places of four bytes that are a wanted address, or the distance to one from there or the GOT.

        They rise, and the code around each is still held when it is decoded.
        """
        table = self._operands.tables.address_in(module)
        origins = (0,) if table is None else (0, table)
        for span in self._symbols.images.code_spans(module):
            for start in range(span.start, span.end, _CHUNK):
                self._check()
                data = self._code.hold(start, min(_CHUNK + _FIELD - 1, span.end - start))
                found = []
                for phase in range(min(_FIELD, len(data) - _FIELD + 1)):
                    words = np.frombuffer(data, "<u4", (len(data) - phase) // _FIELD, phase)
                    found += self._fitting_words(words, start + phase, wanted, origins)
                yield from sorted(found)

    def _fitting_words(self, words: np.ndarray, start: int, wanted: list[range], origins: Sequence[int]) -> list[int]:
        """Return the addresses of those that fit. The sums wrap round, so one comparison tests both ends of a range."""
        found = []
        sums = words + self._ramp[: len(words)]
        for places in wanted:
            least = (places.start - _LONGEST_IMMEDIATE - (start + _FIELD)) & _LOW_HALF
            fits = sums - np.uint32(least) < len(places) + _LONGEST_IMMEDIATE
            for origin in origins:
                fits |= words - np.uint32((places.start - origin) & _LOW_HALF) < len(places)
            found += (np.flatnonzero(fits) * _FIELD + start).tolist()
        return found

    def _is_table_of_addresses(self, module: Module, instruction: iced.Instruction) -> bool:
        """Return whether these bytes are in a switch's table, which MSVC puts at the end of the function."""
        return self._code.is_in_table_of_cases(module, instruction.next_ip - 1)

    def _is_table_of_offsets(self, module: Module, instruction: iced.Instruction) -> bool:
        """Return the same for x64. There the entries are offsets, of which two bytes can look like a short jump."""
        if instruction.len != 2:
            return False
        address = instruction.ip
        entry = int.from_bytes(self._code.read(address - address % _FIELD, _FIELD), "little")
        return (self._symbols.boundary_before(address) or address) <= module.base + entry < address

    def _is_thunk(self, module: Module, instruction: iced.Instruction) -> bool:
        """Return whether a jump is in the table through which MSVC's incremental linker sends every call."""
        if not instruction.is_jmp_near or self._symbols.images.is_elf(module):
            return False
        reach = (_JUMPS_IN_A_TABLE - 1) * _JUMP_SIZE
        around = self._code.read(instruction.ip - reach, 2 * reach + 1)
        return _JUMP * _JUMPS_IN_A_TABLE in around[::_JUMP_SIZE]


def _just(address: int) -> range:
    return range(address, address + 1)


def _first_wanted(references: list[Reference], wanted: list[range]) -> Reference | None:
    for reference in references:
        for places in wanted:
            if reference.address in places:
                return reference
    return None


def _is_among(address: int, ranges: list[range]) -> bool:
    return any(address in each for each in ranges)


def _branch_kind(instruction: iced.Instruction) -> str:
    control = iced.FlowControl
    if instruction.flow_control in (control.CALL, control.INDIRECT_CALL):
        return "call"
    return "data" if instruction.flow_control == control.NEXT else "jump"
