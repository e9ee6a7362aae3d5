"""Gives the callers of Mono's code, by Mono's own unwind information."""

from collections.abc import Callable, Mapping

from memscope_mcp._contrib.mono import unwind_info
from memscope_mcp._contrib.mono.compiled import CompiledCode, Piece
from memscope_mcp.arch import flow, iced
from memscope_mcp.plugins.runtime import FrameSource, StackFrame, TargetView

_FRAME_POINTERS = (iced.Register.RBP, iced.Register.EBP)
_STACK_POINTERS = (iced.Register.RSP, iced.Register.ESP)
_LEAVING = (iced.Mnemonic.RET, iced.Mnemonic.JMP)
_LONGEST_METHOD = 1 << 20
# The start of a `MonoContext`, by the size of a pointer
_CONTEXT = {
    8: ("rax", "rcx", "rdx", "rbx", "rsp", "rbp", "rsi", "rdi", *(f"r{number}" for number in range(8, 16)), "rip"),
    4: ("eax", "ebx", "ecx", "edx", "ebp", "esp", "esi", "edi", "eip"),
}
_WORDS_BEFORE_CONTEXT = 12  # at most
_LARGEST_GAP = 4096  # between the stack pointer of a fault and that of its handler


class MonoFrames(FrameSource):
    """`compiled` gives None while the program has no Mono."""

    def __init__(self, view: TargetView, compiled: Callable[[], CompiledCode | None]) -> None:
        self._view = view
        self._compiled = compiled

    def caller_of(self, frame: StackFrame) -> Mapping[str, int] | None:
        if not (compiled := self._compiled()):
            return None
        at_entry = unwind_info.at_entry(self._view.pointer_size)
        if not (piece := compiled.piece_at(frame.instruction)):
            is_in_stub = frame.is_interrupted and compiled.is_stub(frame.instruction)
            return frame.caller_by_dwarf(at_entry, 0) if is_in_stub else None
        if not (instructions := unwind_info.before_epilogue(compiled.instructions(piece))):
            return None
        if frame.is_interrupted and not piece.trampoline and self._has_left_its_frame(piece, frame.instruction):
            return frame.caller_by_dwarf(at_entry, 0)
        names = unwind_info.register_names(instructions)
        return frame.caller_by_dwarf(instructions, frame.instruction - piece.start, names)

    def registers_at_fault(self, frame: StackFrame) -> Mapping[str, int] | None:
        """Mono leaves its signal handler by copying the registers to the thread's stack, and feigning a call."""
        if not self._compiled():
            return None
        arch, word = frame.arch, frame.arch.pointer_size
        top, names = frame.registers[arch.stack_pointer], _CONTEXT[word]
        for start in range(top, top + _WORDS_BEFORE_CONTEXT * word, word):
            saved = {name: frame.word(start + index * word) for index, name in enumerate(names)}
            is_above = start + len(names) * word <= saved[arch.stack_pointer] <= top + _LARGEST_GAP
            if is_above and saved[arch.instruction_pointer] == frame.instruction + 1:
                return saved
        return None

    def _has_left_its_frame(self, piece: Piece, address: int) -> bool:
        """Return whether a method has only its return or its tail call left to do.

        Mono describes no tail call, and in 32 bits no epilogue.
        """
        code = self._view.read_code(piece.start, min(address - piece.start, _LONGEST_METHOD))
        has_frame_pointer, has_left = code.startswith(unwind_info.PUSH_FRAME_POINTER), False
        for instruction in flow.decoder(code, piece.start, self._view.arch):
            if instruction.mnemonic in _LEAVING:
                has_left = False
            elif _gives_up_frame(instruction, has_frame_pointer):
                has_left = True
        return has_left


def _gives_up_frame(instruction: "iced.Instruction", has_frame_pointer: bool) -> bool:
    mnemonic, changed = instruction.mnemonic, instruction.op0_register
    if has_frame_pointer:
        return mnemonic == iced.Mnemonic.LEAVE or (mnemonic == iced.Mnemonic.POP and changed in _FRAME_POINTERS)
    return mnemonic == iced.Mnemonic.ADD and changed in _STACK_POINTERS
