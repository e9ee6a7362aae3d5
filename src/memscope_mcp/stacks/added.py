"""Steps by what plugins know of their runtimes' frames."""

from collections.abc import Mapping

from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.frame_source import StackFrame
from memscope_mcp.stacks.frames import Found, Frame
from memscope_mcp.stacks.return_addresses import calls_before
from memscope_mcp.stacks.walk import End, Walk


def step(walk: Walk, frame: Frame) -> Frame | End | None:
    """Return the caller that a plugin gives. One that fails, as all do once the target has ended, knows nothing."""
    if not walk.program.frame_sources:
        return None
    arch = walk.arch
    missing: list[MemscopeError] = []

    def word(address: int) -> int:
        try:
            return walk.word(address)
        except MemscopeError as error:
            missing.append(error)
            raise

    def asked() -> StackFrame:
        return StackFrame(arch, frame.instruction, frame.is_interrupted, dict(frame.registers), word)

    for label, source in list(walk.program.frame_sources.items()):
        try:
            if not frame.is_interrupted and calls_before(walk, frame.address) == []:
                at_fault = source.registers_at_fault(asked())
                if at_fault and _is_usable(walk, at_fault) and at_fault[arch.instruction_pointer] == frame.address:
                    frame.registers, frame.is_interrupted = dict(at_fault), True
            registers = source.caller_of(asked())
        except MemscopeError as error:
            if error in missing:  # the caller lies beyond the copy, so a guess could only be wrong
                return End(error.detail)
            walk.refusals[frame.address] = f"the plugin {label} has failed: {error.detail.rstrip('.')}"
            continue
        if registers is None:
            continue
        if not _is_usable(walk, registers):
            return End(f"The plugin {label} has given a caller without its instruction and stack pointers.")
        frame.cfa = registers[arch.stack_pointer]
        return Frame(registers[arch.instruction_pointer], dict(registers), Found.TABLE)
    return None


def _is_usable(walk: Walk, registers: object) -> bool:
    arch = walk.arch
    if not isinstance(registers, Mapping) or not {arch.instruction_pointer, arch.stack_pointer} <= registers.keys():
        return False
    return all(isinstance(value, int) and 0 <= value < 1 << arch.bits for value in registers.values())
