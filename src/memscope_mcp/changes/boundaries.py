"""Refuses a write to code that would leave a part of an instruction, which the processor would then run."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice, takewhile

from memscope_mcp.address import hex_address
from memscope_mcp.arch import flow, iced
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.program.pages import region_at
from memscope_mcp.program.program import Program

_MOST_INSTRUCTIONS = 1000
_WAY_OUT = "Nothing was written. patchBytes(address, bytes, {allow_partial = true}) writes it as it is."


def check_plain_write(program: Program, address: int, data: bytes, *, code_too: bool = False) -> None:
    """Raise `UNSAFE_PATCH` if a plain write to code would leave a part of an instruction.

    Writable pages often hold data though they are executable, so there only the functions of unwind tables count.
    """
    if _lies_in_a_function(program, address):
        is_concerned = code_too or program.is_writable(address, len(data))
    else:
        is_concerned = code_too and not program.is_writable(address, len(data))
    if is_concerned:
        check_whole_instructions(program, address, data)


def check_whole_instructions(program: Program, address: int, data: bytes, code: TargetCode | None = None) -> None:
    """Raise `UNSAFE_PATCH` unless the code before and after the new bytes still decodes as it did.

    What is not executable, is no valid code, or is unused and so all zeros, may be overwritten in any way.
    `code` stands in for the code as it is now.
    """
    region = region_at(program.memory, address)
    if not data or not region or not region.executable:
        return
    code, end = code or TargetCode(program.symbols), address + len(data)
    first = code.instruction_over(address)
    if not first or not _is_code(code, first):
        return
    last = code.reaching(first.ip, end - 1)
    if not last or not _is_code(code, last):
        return
    patched = code.read(first.ip, address - first.ip) + data + code.read(end, flow.LONGEST_INSTRUCTION)
    decoder = flow.decoder(patched, first.ip, program.arch_at(address))
    new = list(takewhile(lambda instruction: instruction.ip < end, decoder))
    if first.ip < address and new[0].next_ip != first.next_ip and new[0].next_ip != last.next_ip:
        raise MemscopeError(
            Code.UNSAFE_PATCH,
            f"{hex_address(address)} is at +{address - first.ip} in `{first}`, whose first bytes would become a part "
            f"of other code. {last.next_ip - first.ip} bytes fit at {hex_address(first.ip)}. {_WAY_OUT}",
        )
    if (new[-1].next_ip == last.next_ip and not new[-1].is_invalid) or _skips_the_rest(new, last, end):
        return
    cause = f"end inside `{last}`" if end < last.next_ip else "end in an unfinished instruction"
    remedy = f": {last.next_ip - address} bytes fit, so fill up with 90 (nop)" if end < last.next_ip else ""
    raise MemscopeError(
        Code.UNSAFE_PATCH,
        f"The new bytes {cause}, and the code after them would decode differently{remedy}. {_WAY_OUT}",
    )


def whole_instructions(program: Program, code: TargetCode, address: int, count: int) -> list[iced.Instruction]:
    """Return `count` instructions from `address` on, or raise unless one begins there and all are of one function."""
    if not 1 <= count <= _MOST_INSTRUCTIONS:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"count must be from 1 to {_MOST_INSTRUCTIONS}.")
    program.read(address, 1)
    describe, region = program.symbols.describe, region_at(program.memory, address)
    if not region or not region.executable:
        hint = 'watchMemory(address, size, "write") finds the instructions that write to a variable.'
        raise MemscopeError(Code.UNSAFE_PATCH, f"{describe(address)} is not in executable memory.", hint=hint)
    if (over := code.instruction_over(address)) and over.ip != address:
        detail = f"{describe(address)} is inside `{over}`, which begins at {describe(over.ip)}. Nothing was written."
        raise MemscopeError(Code.UNSAFE_PATCH, detail)
    function = program.symbols.function_at(address)
    end = function.end if function else region.end
    valid = takewhile(lambda each: not each.is_invalid and each.next_ip <= end, code.decode(address))
    if len(instructions := list(islice(valid, count))) < count:
        detail = f"{'Its function' if function else 'The code'} has only {len(instructions)} instructions from "
        raise MemscopeError(Code.UNSAFE_PATCH, f"{detail}{describe(address)} on. Nothing was written.")
    return instructions


def _lies_in_a_function(program: Program, address: int) -> bool:
    """Return whether unwind data covers an address. It goes by the modules last seen, so a loop of writes is fast."""
    images = program.loaded.last_seen().images
    module = images.snapshot.find_by_address(address)
    with suppress(MemscopeError):
        if module and images.code_around(module, address):
            function = images.functions(module).preceding(address - module.base)
            return function is not None and address - module.base < function.end
    return False


def _is_code(code: TargetCode, instruction: iced.Instruction) -> bool:
    return any(code.read(instruction.ip, instruction.len))


def _skips_the_rest(new: list[iced.Instruction], cut: iced.Instruction, end: int) -> bool:
    """Return whether the new code, which stops at `end`, returns or jumps away before the rest of `cut`."""
    for instruction in new:
        if cut.ip < instruction.next_ip <= end and not instruction.is_invalid and flow.ends_flow(instruction):
            rest = range(instruction.next_ip, cut.next_ip)
            return not any(flow.branch_target(other) in rest for other in new)
    return False
