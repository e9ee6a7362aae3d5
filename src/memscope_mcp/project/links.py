"""Finds the addresses in a patch's bytes. They differ in the next run, so they are stored by what they lead to."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from memscope_mcp.address import hex_address, in_pointer_range
from memscope_mcp.analysis.got import GlobalOffsetTables
from memscope_mcp.arch import flow, iced
from memscope_mcp.arch.intel.layout import Assembly
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.program.pages import region_at
from memscope_mcp.project.project import Project
from memscope_mcp.project.records import Link, Place

_FOUR_GIB = 1 << 32


class _Field(NamedTuple):
    """Bytes that hold an address, or a number that may be one."""

    offset: int
    size: int
    target: int
    counted_from: int = 0  # as in a `Link`
    is_jump: bool = False
    is_certain: bool = True


class Linker:
    """For one patch, which is being defined. `code` is the program's, without any change of ours."""

    def __init__(self, project: Project, code: TargetCode, address: int, expects: bytes, writes: Assembly) -> None:
        self._project, self._program = project, project.program
        self._address, self._expects, self._writes = address, expects, writes
        self._code = code
        self._tables = GlobalOffsetTables(self._code)
        self._module = self._program.modules.find_by_address(address)
        self._old = list(self._fields(expects))

    def links(self) -> tuple[Link, ...]:
        """Raises `UNSAFE_PATCH` for an address in the new bytes that no later run could find again."""
        links = [self._link("expects", field) for field in self._old if self._moves(field)]
        new = list(self._fields(self._writes.code))
        links += [self._link("writes", field) for field in new if self._needs_link(field)]
        in_table = self._reached_from_table(self._writes.code) - self._reached_from_table(self._expects)
        links += [Link("writes", 0, 0, 0, self._project.place_of(target)) for target in sorted(in_table)]
        for target, expression in self._writes.places.items():
            if all(field.target != target for field in new) and not expression.endswith("-GOT"):
                raise _refused(f"The code uses {expression} in a way that cannot be worked out again in another run.")
        return tuple(links)

    def _moves(self, field: _Field) -> bool:
        """Return whether a field of the old bytes is to be linked. One that is not must match byte for byte."""
        module = self._program.modules.find_by_address(field.target)
        return bool(module) and not self._is_inside(field) and not (field.is_jump and module == self._module)

    def _needs_link(self, field: _Field) -> bool:
        if self._is_inside(field):
            return False
        for old in self._old:
            if old.target == field.target and bool(old.counted_from) == bool(field.counted_from):
                return self._moves(old)  # if the old field is matched byte for byte, that vouches for the new one
        if field.is_certain or field.target in self._writes.places or field.target in self._writes.labels:
            return True
        if field.target in self._writes.constants or not region_at(self._program.memory, field.target):
            return False
        raise _refused(
            f"The new bytes hold {hex_address(field.target)}, which may be a number or the address "
            f'{self._program.symbols.describe(field.target)}. Give them as {{assembly = "..."}}, with an address as '
            "a name, or a number in decimal."
        )

    def _is_inside(self, field: _Field) -> bool:
        return bool(field.counted_from) and 0 <= field.target - self._address <= len(self._expects)

    def _link(self, side: str, field: _Field) -> Link:
        size = min(field.size, len(self._expects) - field.offset)  # an early `ret` may end within an old field
        if field.offset < 0 or (size < field.size and side == "writes"):
            raise _refused("The bytes cover only a part of an address. Make the patch of whole instructions.")
        written = self._writes.places.get(field.target, "") if side == "writes" else ""
        return Link(side, field.offset, size, field.counted_from, self._place_of(field.target, written))

    def _place_of(self, target: int, written: str) -> Place:
        """Return a `$name`, a path or a symbol, which hold in any build, or else an offset, which holds in this one."""
        module = self._program.modules.find_by_address(target)
        if written and ("$" in written or not module) and not (place := self._project.place_of(written)).run:
            return place
        if not module:
            raise _refused(
                f"The new bytes lead to {hex_address(target)}, which is in no module, and will be elsewhere in the "
                'next run. Use patchBytes for this run, or give {assembly = "..."} with a $name that finds the place.'
            )
        symbol = self._program.symbols.symbol_at(target)
        if symbol and "+0x" not in symbol and self._program.evaluate(symbol) == target:
            return Place(symbol)
        return self._project.place_of(target)

    def _reached_from_table(self, data: bytes) -> set[int]:
        """Return what 32-bit code may reach by its distance from the GOT, which is the same only in this build."""
        if not (module := self._module):
            return set()
        targets = (self._tables.possible_target(module, instruction) for instruction, _ in self._instructions(data))
        return {target for target in targets if target}

    def _instructions(self, data: bytes) -> Iterator[tuple[iced.Instruction, iced.ConstantOffsets]]:
        """Yield the instructions that would have a part in these bytes, if they are code."""
        region, end = region_at(self._program.memory, self._address), self._address + len(data)
        if not region or not region.executable:
            return
        first = self._code.instruction_over(self._address)
        start = first.ip if first else self._address
        whole = self._code.read(start, self._address - start) + data + self._code.read(end, flow.LONGEST_INSTRUCTION)
        decoder = flow.decoder(whole, start, self._code.arch_at(start))
        for instruction in decoder:
            if instruction.ip >= end or instruction.is_invalid:
                return
            yield instruction, decoder.get_constant_offsets(instruction)

    def _fields(self, data: bytes) -> Iterator[_Field]:
        """Yield the fields of the instructions, and then the pointers in what follows as data."""
        reached, data_start = 0, len(data)
        for instruction, offsets in self._instructions(data):
            if instruction.ip - self._address >= data_start:
                break
            reached = instruction.next_ip - self._address
            for field in self._fields_of(instruction, offsets):
                if field.offset < len(data) and field.offset + field.size > 0:
                    yield field
            is_relative = instruction.is_ip_rel_memory_operand and instruction.mnemonic != iced.Mnemonic.LEA
            if is_relative and reached <= instruction.ip_rel_memory_address - self._address < data_start:
                data_start = instruction.ip_rel_memory_address - self._address  # as in `jmp [rip]; dq target`
        pointer = self._code.arch_at(self._address).pointer
        first = min(reached, data_start) or -self._address % pointer.size
        for offset in range(first, len(data) - pointer.size + 1, pointer.size):
            yield from self._number(offset, pointer.size, *pointer.unpack_from(data, offset))

    def _fields_of(self, instruction: iced.Instruction, offsets: iced.ConstantOffsets) -> Iterator[_Field]:
        start, following = instruction.ip - self._address, instruction.next_ip - self._address
        displacement = start + offsets.displacement_offset, offsets.displacement_size
        immediate = start + offsets.immediate_offset, offsets.immediate_size
        if instruction.is_ip_rel_memory_operand:
            yield _Field(*displacement, instruction.ip_rel_memory_address, following)
        elif offsets.displacement_size >= 4 and instruction.segment_prefix not in (iced.Register.FS, iced.Register.GS):
            is_alone = not instruction.memory_base and not instruction.memory_index
            yield from self._number(*displacement, instruction.memory_displacement, is_accessed=is_alone)
        if (target := flow.branch_target(instruction)) is not None:
            yield _Field(*immediate, target, following, is_jump=not instruction.is_call_near)
        elif (number := flow.wide_immediate(instruction)) is not None:
            yield from self._number(*immediate, number)

    def _number(self, offset: int, size: int, number: int, *, is_accessed: bool = False) -> Iterator[_Field]:
        if in_pointer_range(number):
            is_wide = number >= _FOUR_GIB and region_at(self._program.memory, number) is not None
            yield _Field(offset, size, number, is_certain=is_accessed or is_wide)


def _refused(cause: str) -> MemscopeError:
    return MemscopeError(Code.UNSAFE_PATCH, f"{cause} Nothing was stored.")
