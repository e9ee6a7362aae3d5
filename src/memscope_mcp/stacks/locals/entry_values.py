"""Works out what a register held when a function was called, from what its caller passed."""

from itertools import islice
from typing import TYPE_CHECKING

from memscope_mcp.arch import flow, iced
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.locals import lost_since_entry
from memscope_mcp.stacks.return_addresses import calls_before
from memscope_mcp.stacks.walk import Walk
from memscope_mcp.target.memory import read_prefix

if TYPE_CHECKING:
    from memscope_mcp.stacks.locals.state import State

_MOST_FUNCTIONS = 32  # that are followed through tail calls
_JUMP_SIZES = (5, 2, 6)


def entry_value(walk: Walk, callee: "State", register: str) -> int:
    """Return the value, or raise `OPTIMIZED_OUT`. A tail call on the way from the caller would have passed another."""
    caller, entry = callee.caller(), callee.entry
    if caller and (sites := caller.scopes.call_sites):
        try:
            calls = calls_before(walk, caller.frame.address) or ()
            if any(_function_behind(walk, call) == entry for call in calls) or sites.target(caller) == entry:
                value = sites.passed(caller, register)
                if value is not None and not walk.remembered(
                    "reentries", entry, entry, lambda: _may_reenter(walk, entry)
                ):
                    return value
        except MemscopeError as error:
            if error.error not in (Code.VALUE_UNKNOWN, Code.OPTIMIZED_OUT):
                raise
    raise lost_since_entry()


def _may_reenter(walk: Walk, entry: int) -> bool:
    """Return whether tail calls may lead from a function back to it, under the same return address."""
    functions = [entry]
    for function in functions:
        module, scopes = walk.module_at(function), walk.program.sources.scopes_at(function)
        if not module or not scopes or not scopes.call_sites or module.base + scopes.entry != function:
            return True
        if (ends := scopes.call_sites.tail_calls()) is None or len(functions) > _MOST_FUNCTIONS:
            return True
        for end in ends:
            target = _function_jumped_to(walk, module.base + end)
            if target is None or target == entry:
                return True
            if target not in functions:
                functions.append(target)
    return False


def _function_jumped_to(walk: Walk, end: int) -> int | None:
    for size in _JUMP_SIZES:
        jump = flow.decoder(walk.read_code(end - size, size), end - size, walk.arch).decode()
        if jump.mnemonic == iced.Mnemonic.JMP and jump.len == size:
            return _function_behind(walk, jump)
    return None


def _function_behind(walk: Walk, branch: "iced.Instruction") -> int | None:
    """Return the function that a call or a jump names, itself or through the slot or the stub that imports it."""
    if branch.is_ip_rel_memory_operand:
        return _word_in_slot(walk, branch)
    if (target := flow.branch_target(branch)) is None:
        return None
    opening = islice(flow.decode(walk.read_code, target, walk.arch), 2)
    first = next((each for each in opening if each.mnemonic != iced.Mnemonic.ENDBR64), None)
    if first and first.mnemonic == iced.Mnemonic.JMP and first.is_ip_rel_memory_operand:
        return _word_in_slot(walk, first)
    return target


def _word_in_slot(walk: Walk, branch: "iced.Instruction") -> int:
    word = read_prefix(walk.program.memory, branch.ip_rel_memory_address, walk.arch.pointer_size)
    return int.from_bytes(word, "little")
