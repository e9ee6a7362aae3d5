"""What differs between a 64-bit and a 32-bit program. Jobs ask this record, and never test for one of the two."""

import struct
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True, eq=False)
class Architecture:
    name: str
    bits: int  # the width of a pointer, and the decoder's mode
    pointer: struct.Struct
    registers: tuple[str, ...]  # the general ones in the order of their encodings, and then the instruction pointer
    stack_pointer: str
    instruction_pointer: str
    has_relative_operands: bool  # whether code can reach data by its distance from the instruction pointer
    has_pdata: bool  # whether a PE image lists its functions in a table, for unwinding

    @cached_property
    def pointer_size(self) -> int:
        return self.pointer.size

    @cached_property
    def address_limit(self) -> int:
        """The first number that is too large for an address."""
        return 1 << self.bits


X64 = Architecture(
    name="x64",
    bits=64,
    pointer=struct.Struct("<Q"),
    registers=("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{n}" for n in range(8, 16)), "rip"),
    stack_pointer="rsp",
    instruction_pointer="rip",
    has_relative_operands=True,
    has_pdata=True,
)
X86 = Architecture(
    name="x86",
    bits=32,
    pointer=struct.Struct("<I"),
    registers=("eax", "ecx", "edx", "ebx", "esp", "ebp", "esi", "edi", "eip"),
    stack_pointer="esp",
    instruction_pointer="eip",
    has_relative_operands=False,
    has_pdata=False,
)
