"""The steppers that follow a frame's instructions, for code that has no unwind data."""

from contextlib import suppress
from dataclasses import replace

from memscope_mcp.arch import flow
from memscope_mcp.errors import MemscopeError
from memscope_mcp.stacks.frames import Frame
from memscope_mcp.stacks.plausibility import is_plausible
from memscope_mcp.stacks.return_addresses import calls_before, is_generated
from memscope_mcp.stacks.symbolic.linux import Exit, nearest_exit, rule_from_entry
from memscope_mcp.stacks.symbolic.rules import CallerRule
from memscope_mcp.stacks.walk import Walk


def step_from_entry(walk: Walk, frame: Frame) -> Frame | None:
    """Follow a function of an ELF module from its entry, which its symbol gives. That is proof."""
    function = function_by_symbol(walk, frame)
    return caller_from_entry(walk, frame, function) if function else None


def function_by_symbol(walk: Walk, frame: Frame) -> range | None:
    """Return the frame's function in an ELF module, unless it is in a part that the compiler has split off."""
    module = walk.module_at(frame.instruction)
    if not module or not walk.images.is_elf(module):
        return None
    symbol = walk.symbols.table(module).preceding(frame.instruction - module.base)
    if not symbol or ".cold" in symbol.name or frame.instruction >= module.base + symbol.offset + symbol.size:
        return None
    start = module.base + symbol.offset
    return range(start, start + symbol.size)


def rule_in(walk: Walk, frame: Frame, function: range) -> CallerRule | None:
    """Return the rule that the paths from the function's entry to the frame's address give."""

    def follow() -> CallerRule | None:
        return rule_from_entry(walk.read_code, function, frame.address, walk.arch)

    return walk.remembered("rules from entry", frame.instruction, (function, frame.address), follow)


def caller_from_entry(walk: Walk, frame: Frame, function: range) -> Frame | None:
    """Return the caller by the paths through the frame's function, if they give a plausible one."""
    rule = rule_in(walk, frame, function)
    with suppress(MemscopeError):
        if rule and (caller := caller_by(walk, frame, rule)) and is_plausible(walk, frame, caller):
            return caller
    return None


def step_to_return(walk: Walk, frame: Frame) -> Frame | None:
    """Follow the code to its return. In a module, that is proof if the path passes no call, or is confirmed."""

    def follow() -> Exit | None:
        return nearest_exit(walk.read_code, frame.address, walk.arch)

    in_module = walk.module_at(frame.instruction)
    way_out = walk.remembered("exits", frame.instruction, frame.address, follow)
    with suppress(MemscopeError):
        if way_out and (caller := caller_by(walk, frame, way_out.rule)):
            is_certain = frame.is_interrupted and not way_out.passes_calls
            caller.guessed = not in_module or not (is_certain or _is_confirmed(walk, frame, caller, way_out))
            if is_plausible(walk, frame, caller) or (not in_module and is_generated(walk, caller)):
                return caller
    return None


def caller_by(walk: Walk, frame: Frame, rule: CallerRule) -> Frame | None:
    """Like `CallerRule.caller_of`, with the callee's registers as a last resort. It sets the frame's `cfa`."""
    caller = rule.caller_of(walk, frame)
    if not caller:
        caller = rule.caller_of(walk, replace(frame, registers=walk.with_callees_registers(frame)))
    if caller:
        frame.cfa = caller.registers[walk.arch.stack_pointer]
    return caller


def _is_confirmed(walk: Walk, frame: Frame, caller: Frame, way_out: Exit) -> bool:
    """Return whether the caller's own call gives the function's entry, and the paths from there the same return."""
    end, stack_pointer = max(frame.address, way_out.instruction.next_ip), walk.arch.stack_pointer
    for call in calls_before(walk, caller.address) or ():
        entry = flow.branch_target(call)
        if entry and entry <= frame.instruction and (again := caller_from_entry(walk, frame, range(entry, end))):
            return again.registers[stack_pointer] == caller.registers[stack_pointer]
    return False
