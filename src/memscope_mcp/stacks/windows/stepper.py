"""The stepper for Windows programs, on Windows and under Wine."""

from memscope_mcp.stacks import dwarf
from memscope_mcp.stacks.frames import Found, Frame
from memscope_mcp.stacks.return_addresses import follows_a_call, is_code
from memscope_mcp.stacks.symbolic.rules import CallerRule, Value
from memscope_mcp.stacks.walk import THREAD_START, End, Walk
from memscope_mcp.stacks.windows import functions, hooks, small_dumps, wine
from memscope_mcp.stacks.windows.by_code import first_caller
from memscope_mcp.stacks.windows.dispatchers import Entrance, entrance_at, interrupted_frame
from memscope_mcp.stacks.windows.thread_starts import is_first_frame
from memscope_mcp.target.process import Module

_BY_EBP = CallerRule({"eip": Value("ebp", 4).loaded(), "esp": Value("ebp", 8)}, Found.FRAME_POINTER)
_NO_CONTEXT = End("The registers that an exception or an APC has saved on the stack are overwritten.")


def step(walk: Walk, frame: Frame) -> Frame | End | None:
    """Return the caller of a frame in a Windows program, in a hook there, or in Wine's dispatcher of system calls."""
    module = walk.module_at(frame.instruction)
    if module and walk.images.is_elf(module):
        return wine.caller_of_dispatcher(walk, frame, module)
    if not module and is_code(walk, frame.instruction) and (answer := hooks.step(walk, frame)):
        return answer
    caller = _caller_of(walk, frame, module)
    if not isinstance(caller, Frame) or caller.is_interrupted:
        return caller
    frame.cfa = caller.registers[walk.arch.stack_pointer]
    return THREAD_START if is_first_frame(walk, frame, caller) else caller


def _caller_of(walk: Walk, frame: Frame, module: Module | None) -> Frame | End | None:
    match module and entrance_at(walk, module, frame.instruction):
        case Entrance.START:
            return THREAD_START
        case Entrance.INTERRUPTION:
            return interrupted_frame(walk, frame) or _machine_frame(walk, frame, module) or _NO_CONTEXT
        case Entrance.CALLBACK:
            return wine.caller_of_callback(walk, frame) or _machine_frame(walk, frame, module)
    if module and not walk.arch.has_pdata:
        return _in_32_bit_module(walk, frame, module) or _start_by_frame_pointer(walk, frame)
    if module and walk.program.dump and not walk.images.build_of(module):
        return functions.caller_of(walk, frame, module) or small_dumps.guess(walk, frame)
    return functions.caller_of(walk, frame, module)


def _in_32_bit_module(walk: Walk, frame: Frame, module: Module) -> Frame | End | None:
    """MinGW's code has DWARF. That leaves out the `push ebp` of a prologue that is made for hot patches."""
    described = dwarf.step(walk, frame)
    is_wrong = isinstance(described, Frame) and frame.is_interrupted and not follows_a_call(walk, described)
    if described and not is_wrong:
        return described
    return functions.caller_of(walk, frame, module) or described


def _start_by_frame_pointer(walk: Walk, frame: Frame) -> End | None:
    """Know a 32-bit thread's first function, which has no exported name and never returns, by the end of the chain."""
    caller = None if frame.is_interrupted else first_caller(walk, frame, [_BY_EBP])
    return THREAD_START if caller and is_first_frame(walk, frame, caller) else None


def _machine_frame(walk: Walk, frame: Frame, module: Module | None) -> Frame | None:
    """No call leads to a dispatcher, so its unwind data counts only if that gives the interrupted registers."""
    caller = functions.caller_of(walk, frame, module)
    return caller if caller and caller.is_interrupted else None
