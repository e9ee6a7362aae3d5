"""Follows code from a function's entry, and finds the branches that lead to a place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from itertools import dropwhile, pairwise, takewhile
from typing import TYPE_CHECKING

from memscope_mcp.arch import iced
from memscope_mcp.arch.architecture import X64, Architecture

if TYPE_CHECKING:
    import numpy as np

ReadCode = Callable[[int, int], bytes]  # as many of the bytes at an address as are readable

LONGEST_INSTRUCTION = 15
_NOP, _FUNCTION_ALIGNMENT = b"\x90", 16
_STRETCH, _LONG_STRETCH = 1024, 4000
_WALK_LIMIT = 2000


def decoder(code: bytes, address: int, arch: Architecture) -> iced.Decoder:
    """Return a decoder for bytes that lie at `address`."""
    return iced.Decoder(arch.bits, code, ip=address)


def decode(read: ReadCode, address: int, arch: Architecture) -> Iterator[iced.Instruction]:
    """Yield one instruction after another. An invalid or unreadable one is the last."""
    while True:
        code = read(address, _STRETCH + LONGEST_INSTRUCTION)
        stretch, end = decoder(code, address, arch), address + _STRETCH
        while address < end:
            instruction = stretch.decode()
            yield instruction
            if instruction.is_invalid:
                return
            address = instruction.next_ip


def reaching(read: ReadCode, start: int, address: int, arch: Architecture) -> iced.Instruction | None:
    """Return the instruction over `address`, if decoding from `start` gets that far. It is faster than `decode`."""
    while start <= address:
        last = min(address, start + _LONG_STRETCH)
        valid = takewhile(bool, decoder(read(start, last - start + LONGEST_INSTRUCTION), start, arch))
        tail = deque(valid, LONGEST_INSTRUCTION)  # a loop of our own would take as long as the decoding
        if not tail or tail[-1].next_ip <= last:
            return None
        instruction = tail.pop()
        while instruction.ip > last:
            instruction = tail.pop()
        if (start := instruction.next_ip) > address:
            return instruction
    return None


def ends_flow(instruction: iced.Instruction) -> bool:
    """Return whether the next instruction never runs straight after this one."""
    flow = iced.FlowControl
    ends = (flow.RETURN, flow.UNCONDITIONAL_BRANCH, flow.INDIRECT_BRANCH, flow.EXCEPTION)
    return instruction.flow_control in ends or instruction.mnemonic in (iced.Mnemonic.INT3, iced.Mnemonic.HLT)


def branch_target(instruction: iced.Instruction) -> int | None:
    """Return where a direct jump or call leads, or None for any other instruction."""
    is_direct = instruction.op0_kind in (iced.OpKind.NEAR_BRANCH64, iced.OpKind.NEAR_BRANCH32)
    return instruction.near_branch_target if is_direct else None


def signed(value: int, bits: int) -> int:
    """Return an unsigned number of that many bits as a signed one."""
    return value - (1 << bits) if value >= 1 << (bits - 1) else value


def displacement(instruction: iced.Instruction) -> int:
    """Return the signed number that a memory operand adds to its registers."""
    return signed(instruction.memory_displacement, 64 if instruction.code_size == iced.CodeSize.CODE64 else 32)


def wide_immediate(instruction: iced.Instruction) -> int | None:
    """Return the immediate, if there is one that is wide enough for an address."""
    last = max(instruction.op_count - 1, 0)
    wide = (iced.OpKind.IMMEDIATE32, iced.OpKind.IMMEDIATE32TO64, iced.OpKind.IMMEDIATE64)
    return instruction.immediate(last) if instruction.op_kind(last) in wide else None


def register_named(name: str) -> int:
    """Return the decoder's number for a register."""
    number: int = getattr(iced.Register, name.upper())
    return number


def reachable(read: ReadCode, entry: int, within: range, arch: Architecture) -> Iterator[iced.Instruction]:
    """Yield the instructions in `within` that direct jumps reach from `entry`, up to a limit."""
    seen: set[int] = set()
    starts = [entry]
    plain, halt = iced.FlowControl.NEXT, iced.Mnemonic.HLT
    while starts and len(seen) < _WALK_LIMIT:
        if (start := starts.pop()) in seen or start not in within:
            continue
        for instruction in decode(read, start, arch):
            if (place := instruction.ip) in seen or place not in within or len(seen) >= _WALK_LIMIT:
                break
            seen.add(place)
            yield instruction
            if instruction.flow_control == plain and instruction.mnemonic != halt:  # as most are
                continue
            if (target := branch_target(instruction)) is not None and not instruction.is_call_near:
                starts.append(target)
            if ends_flow(instruction):
                break


def functions_from(read: ReadCode, address: int, limit: int, arch: Architecture) -> Iterator[tuple[int, int]]:
    """Yield a guess at each function's bounds: it ends where its flow does, unless a branch leads on."""
    start, furthest = None, 0
    for instruction in decode(read, address, arch):
        if instruction.is_invalid or instruction.ip > limit:
            return
        if start is None and _lies_between_functions(instruction):
            continue
        start = start or instruction.ip
        is_branch = instruction.flow_control == iced.FlowControl.CONDITIONAL_BRANCH
        is_branch = is_branch or instruction.is_jmp_short  # as to the test at the end of a loop
        if is_branch and instruction.near_branch_target < instruction.ip + _STRETCH:  # a far one is a tail call
            furthest = max(furthest, instruction.near_branch_target)
        if furthest < instruction.next_ip and (ends_flow(instruction) or _never_returns(read, instruction, arch)):
            yield start, instruction.next_ip
            start = None


def _never_returns(read: ReadCode, instruction: iced.Instruction, arch: Architecture) -> bool:
    """Return whether this is a call that is followed by padding, and then by aligned code that is no loop."""
    if instruction.mnemonic != iced.Mnemonic.CALL or read(instruction.next_ip, 1) != _NOP:
        return False
    following = dropwhile(_lies_between_functions, decode(read, instruction.next_ip, arch))
    first = next(following, None)
    if not first or first.ip % _FUNCTION_ALIGNMENT:
        return False
    nearby = takewhile(lambda later: later.ip < first.ip + _STRETCH, following)
    return not any(later.mnemonic != iced.Mnemonic.CALL and branch_target(later) == first.ip for later in nearby)


def _lies_between_functions(instruction: iced.Instruction) -> bool:
    if instruction.mnemonic == iced.Mnemonic.LEA:
        return does_nothing(instruction) and instruction.op0_register != iced.Register.RSP
    return instruction.mnemonic in (iced.Mnemonic.INT3, iced.Mnemonic.NOP)


def does_nothing(instruction: iced.Instruction) -> bool:
    """Return whether it changes nothing. GCC pads with `lea rsp, [rsp+0]` or `lea esi, [esi+0]`."""
    if instruction.mnemonic == iced.Mnemonic.LEA:
        register = instruction.op0_register
        is_plain = not instruction.memory_index and not instruction.memory_displacement
        is_whole = instruction.code_size != iced.CodeSize.CODE64 or register == iced.Register.RSP
        return is_plain and is_whole and register == instruction.memory_base
    return instruction.mnemonic in (iced.Mnemonic.NOP, iced.Mnemonic.ENDBR64, iced.Mnemonic.ENDBR32)


def reads_return_address(read: ReadCode, entry: int) -> bool:
    """Return whether x64 code takes the return address from the stack before its first branch or call."""
    above = {iced.Register.RSP: 0}  # how far the return address lies above each register that points into the stack
    for count, instruction in enumerate(decode(read, entry, X64)):
        if instruction.flow_control != iced.FlowControl.NEXT or count > 64:
            return False
        if does_nothing(instruction):
            continue
        mnemonic, written = instruction.mnemonic, instruction.op0_register
        has_immediate = instruction.op1_kind not in (iced.OpKind.REGISTER, iced.OpKind.MEMORY)
        addressed = above.get(instruction.memory_base) == displacement(instruction)
        if (addressed and not instruction.memory_index) or (
            mnemonic == iced.Mnemonic.POP and not above[iced.Register.RSP]
        ):
            return True
        above[iced.Register.RSP] -= instruction.stack_pointer_increment
        if mnemonic == iced.Mnemonic.MOV and written and instruction.op1_register in above:
            above[written] = above[instruction.op1_register]
        elif mnemonic == iced.Mnemonic.SUB and written in above and has_immediate:
            above[written] += signed(instruction.immediate(1), 64)
        elif written in above and mnemonic not in (iced.Mnemonic.PUSH, iced.Mnemonic.CMP, iced.Mnemonic.TEST):
            if written == iced.Register.RSP:
                return False
            del above[written]
    return False


def possible_branches(code: bytes, address: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the sources and targets of all that looks like a long jump or call, even inside an instruction."""
    import numpy as np

    data = np.frombuffer(code, np.uint8)
    conditional = np.flatnonzero((data[:-5] == 0x0F) & (data[1:-4] & 0xF0 == 0x80))
    plain = np.flatnonzero(data[:-4] & 0xFE == 0xE8)
    fields = np.concatenate((conditional + 2, plain + 1))
    displacements = data[fields[:, None] + np.arange(4)].view("<i4").ravel()
    return np.concatenate((conditional, plain)) + address, fields + displacements + (address + 4)


def possible_short_branches(read: ReadCode, targets: range) -> list[int]:
    """Return the places of all that looks like a short jump into `targets`, even inside an instruction."""
    sources = []
    for start in (targets.start - 130, targets.start & ~0xFFF):  # the page before may be unreadable
        if len(code := read(start, targets.stop + 130 - start)) > targets.start - start:
            for at, (opcode, distance) in enumerate(pairwise(code), start):
                is_jump = opcode & 0xF0 == 0x70 or opcode & 0xFC == 0xE0 or opcode == 0xEB
                if is_jump and at + 2 + signed(distance, 8) in targets:
                    sources.append(at)
            break
    return sources
