"""Checks unwind data against the code. Damaged data can lead to a true return address that is not the frame's."""

from contextlib import suppress
from dataclasses import replace

from memscope_mcp.arch import flow
from memscope_mcp.errors import MemscopeError
from memscope_mcp.stacks import by_code, dwarf
from memscope_mcp.stacks.frames import Frame
from memscope_mcp.stacks.return_addresses import calls_before
from memscope_mcp.stacks.walk import End, Walk

_LARGEST_FUNCTION = 1024  # bytes; to follow a larger one would slow the first stack too much


def step(walk: Walk, frame: Frame) -> Frame | End | None:
    """Step by DWARF, and end the stack if the function's own code gives another caller."""
    caller = dwarf.step(walk, frame)
    if not isinstance(caller, Frame) or caller.is_interrupted or frame.is_hidden or frame.guessed:
        return caller
    key = frame.instruction, caller.address
    function = walk.remembered("to check", frame.instruction, key, lambda: _function_to_check(walk, frame, caller))
    if function and _code_disagrees(walk, frame, function, caller):
        place = walk.modules.describe(frame.address)
        return End(f"At {place} the unwind data and the code give different callers: it or the stack is damaged.")
    return caller


def _code_disagrees(walk: Walk, frame: Frame, function: range, caller: Frame) -> bool:
    """Return whether the function's code leads to a plausible caller that is not this one."""
    if not (rule := by_code.rule_in(walk, frame, function)):
        return False
    stack_pointer = walk.arch.stack_pointer
    expected = caller.address, caller.registers[stack_pointer]
    with suppress(MemscopeError):
        if rule.place_of_caller(walk, frame) == expected:  # as it nearly always is, so the other registers can wait
            return False
    other = by_code.caller_from_entry(walk, replace(frame), function)  # the table's `cfa` stays
    return other is not None and (other.address, other.registers[stack_pointer]) != expected


def _function_to_check(walk: Walk, frame: Frame, caller: Frame) -> range | None:
    """Return the frame's function, unless the caller plainly calls it."""
    module = walk.module_at(frame.instruction)
    if not module or not walk.images.is_elf(module):
        return None
    function = by_code.function_by_symbol(walk, frame)
    with suppress(MemscopeError):
        listed = walk.images.functions(module).preceding(frame.instruction - module.base)
        if not function and listed and listed.is_entry:
            function = range(module.base + listed.start, module.base + listed.end)
    if not function or frame.instruction not in function or function.stop - function.start > _LARGEST_FUNCTION:
        return None
    is_called = any(flow.branch_target(call) == function.start for call in calls_before(walk, caller.address) or ())
    return None if is_called else function
