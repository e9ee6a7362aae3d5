"""What a stepper is, and what it has to work with."""

from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeAlias, TypeVar

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.frame_rules import PRESERVED
from memscope_mcp.program.program import Program
from memscope_mcp.stacks.code_map import CodeMap
from memscope_mcp.stacks.frames import Frame
from memscope_mcp.target.threads import ThreadCopy

_Fact = TypeVar("_Fact")


class End(NamedTuple):
    """A stepper's answer that there is no caller to give."""

    reason: str | None  # a sentence on why the stack is broken here; None where the thread started
    is_final: bool = False  # whether a search of the stack could find nothing true beyond


THREAD_START = End(None)
LOST_IN_HOOK = End("The thread is in a hook's code, from which no way back was found.")


class Walk:
    """One walk up one thread's stack."""

    def __init__(self, program: Program, copy: ThreadCopy, code: CodeMap) -> None:
        self.program = program
        self.copy = copy
        self.code = code
        self.arch = program.arch
        self.platform = program.platform
        self.symbols = code.symbols  # one list of modules serves the whole walk
        self.images = code.symbols.images
        self.modules = code.symbols.modules
        self.read_code = code.read
        self.module_at = code.module_at
        self.refusals: dict[int, str] = {}  # why a plugin could not give the caller, by the frame's address
        self.frames: list[Frame] = []  # so far, with the hidden ones; the last is the one to step from

    def remembered(self, subject: str, address: int, key: Hashable, work_out: Callable[[], _Fact]) -> _Fact:
        """Return a fact about the code or the module at an address. It is worked out once for each subject and key."""
        facts: dict[Hashable, _Fact] = self.code.facts(subject, address)
        if key not in facts:
            facts[key] = work_out()
        return facts[key]

    def with_callees_registers(self, frame: Frame) -> dict[str, int]:
        """Return a frame's registers, and from its callee those that calls need not preserve.

        A compiler that knows the function which it calls may rely on one of them.
        """
        callee = self.frames[-2].registers if len(self.frames) > 1 else {}
        return {name: value for name, value in callee.items() if name not in PRESERVED[self.arch]} | frame.registers

    def read(self, address: int, size: int) -> bytes:
        """Return bytes of the stack as they were when it was copied, or raise `READ_ERROR`."""
        data = self.copy.read(address, size) if 0 <= address < self.arch.address_limit else b""
        if len(data) < size:
            raise MemscopeError(Code.READ_ERROR, self._why_missing(address))
        return data

    def word(self, address: int) -> int:
        """Return a pointer from the stack, or raise `READ_ERROR`."""
        return int.from_bytes(self.read(address, self.arch.pointer_size), "little")

    def _why_missing(self, address: int) -> str:
        for stretch in self.copy.stretches:
            if stretch.is_cut and address > stretch.start:
                return f"Only {len(stretch.data)} bytes of the stack were copied, and the next caller lies beyond."
        holder = "the dump" if self.copy.dump else "the copy of the stack"
        return f"The next caller would be found at {hex_address(address)}, which is not in {holder}."


# A stepper gives a frame's caller, or the stack's `End`, or None if it knows nothing of that code. It sets the `cfa` of
# the frame that it was given. A `MemscopeError` from it ends the stack, with the error's text as the reason.
# The unwinder checks that the caller is in code and further up the stack, and hands `guessed` on to it.
Stepper: TypeAlias = Callable[[Walk, Frame], Frame | End | None]
