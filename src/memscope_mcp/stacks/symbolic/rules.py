"""A rule for finding a frame's caller. Instructions, and Windows' unwind codes and frame data, each give one."""

from typing import NamedTuple, TypeAlias

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.stacks.frames import Found, Frame
from memscope_mcp.stacks.walk import Walk

# What every Windows function gives back to its caller as it was, apart from the stack pointer
WINDOWS_PRESERVED = {X64: ("rbx", "rbp", "rsi", "rdi", "r12", "r13", "r14", "r15"), X86: ("ebx", "ebp", "esi", "edi")}


class Value(NamedTuple):
    """A sum. Its base is a register's name, or the word at another `Value`. Any other name is an unknown number."""

    base: "str | Value"
    offset: int = 0

    def plus(self, amount: int) -> "Value":
        return Value(self.base, self.offset + amount)

    def loaded(self) -> "Value":
        """Return the word at this address."""
        return Value(self)

    @property
    def root(self) -> str:
        """The name that it is worked out from."""
        return self.base if isinstance(self.base, str) else self.base.root


NUMBER = ""  # the base of a plain number
Registers: TypeAlias = dict[str, Value]


class CallerRule(NamedTuple):
    """The caller's registers, in terms of a frame's own. Arguments that the function would pop are still there."""

    registers: Registers
    found: Found
    is_interrupted: bool = False  # the processor or the system left the return address, and not a call

    def is_at_hand(self, walk: Walk, frame: Frame) -> bool:
        """Return whether the frame's registers and the copy of the stack have all that the caller's address needs."""
        needed = (walk.arch.stack_pointer, walk.arch.instruction_pointer)
        return all(_is_at_hand(walk, self.registers[name], frame.registers) for name in needed)

    def place_of_caller(self, walk: Walk, frame: Frame) -> tuple[int, int] | None:
        """Return the caller's address and stack pointer alone. It fails as `caller_of` does."""
        arch, known = walk.arch, frame.registers
        address, stack_pointer = self.registers[arch.instruction_pointer], self.registers[arch.stack_pointer]
        if address.root not in known or stack_pointer.root not in known:
            return None
        return _evaluate(walk, address, known), _evaluate(walk, stack_pointer, known)

    def caller_of(self, walk: Walk, frame: Frame) -> Frame | None:
        """Return the caller, or None if that takes an unknown register. Raises `READ_ERROR` beyond the stack's copy."""
        if not (place := self.place_of_caller(walk, frame)):
            return None
        arch, known, (address, stack_pointer) = walk.arch, frame.registers, place
        registers = {arch.stack_pointer: stack_pointer, arch.instruction_pointer: address}
        for name, value in self.registers.items():
            if name not in registers and _is_at_hand(walk, value, known):
                registers[name] = _evaluate(walk, value, known)
        return Frame(address, registers, self.found, self.is_interrupted)


def _evaluate(walk: Walk, value: Value, known: dict[str, int]) -> int:
    base = known[value.base] if isinstance(value.base, str) else walk.word(_evaluate(walk, value.base, known))
    return (base + value.offset) % walk.arch.address_limit


def _is_at_hand(walk: Walk, value: Value, known: dict[str, int]) -> bool:
    if isinstance(value.base, str):
        return value.base in known
    size = walk.arch.pointer_size
    return (
        _is_at_hand(walk, value.base, known) and len(walk.copy.read(_evaluate(walk, value.base, known), size)) == size
    )
