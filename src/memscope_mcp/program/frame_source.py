"""What a runtime tells the unwinder about the frames of its own code."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.formats.frame_rules import FrameRules, ReadWord
from memscope_mcp.formats.image import malformed


@dataclass(frozen=True)
class StackFrame:
    """A call that has not returned, as it was when its stack was copied."""

    arch: Architecture
    instruction: int  # an address within the instruction that it is at, which is a call unless it `is_interrupted`
    is_interrupted: bool  # then that instruction has not run yet
    registers: Mapping[str, int]  # those that are known there, by name; the stack pointer always is
    word: ReadWord  # returns a pointer from the copy of the stack, or raises `READ_ERROR`

    def caller_by_dwarf(self, instructions: bytes, distance: int, names: Sequence[str] = ()) -> dict[str, int]:
        """Return the caller's registers by call frame instructions, run up to `distance` bytes into the function.

        They begin with no rules. Distances in the code count bytes, and those on the stack count words downwards.
        `names` has the registers by number, if the runtime does not number them as the System V ABI does.
        """
        from memscope_mcp.formats.frame_instructions import Factors, RuleTable

        table = RuleTable(self.arch, Factors(1, -self.arch.pointer_size), b"", names)
        try:
            table.run(instructions, distance)
        except LookupError:
            raise malformed("its call frame instructions are damaged") from None
        return FrameRules(self.arch, table.cfa, table.saved).caller_of(self.registers, self.word)[1]


class FrameSource:
    """A stepper that is asked before the server's own. Any thread may ask it, and what it says counts as proof."""

    def caller_of(self, frame: StackFrame) -> Mapping[str, int] | None:
        """Return the caller's registers, with its instruction and stack pointers, or None for code that is not its own.

        Every frame comes here, so say no quickly. If it raises, the server's own ways are tried.
        """
        return None

    def registers_at_fault(self, frame: StackFrame) -> Mapping[str, int] | None:
        """Return a frame's true registers, if the runtime has made a fault there look like a call of its handler.

        Only a frame whose address follows no call comes here.
        """
        return None
