"""What every kind of debug information gives for a function's arguments and local variables."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.errors import Code, MemscopeError


class FrameState(Protocol):
    """What is known of one frame. Each method raises `VALUE_UNKNOWN`, with the cause, for what is not."""

    arch: Architecture

    def register(self, name: str) -> int: ...

    def frame_register(self, name: str) -> int:
        """Return a register that the frame is addressed by, as it is once the prologue has set the frame up."""

    def entry_value(self, name: str) -> int:
        """Return what a register held when the function was called, or raise `OPTIMIZED_OUT`."""

    def virtual_frame(self) -> int:
        """Return what the PDB of a 32-bit module calls VFRAME."""

    def cfa(self) -> int: ...

    def static_address(self, offset: int) -> int:
        """Return the address of an offset in the frame's module."""

    def read(self, address: int, size: int) -> bytes: ...


class Piece(NamedTuple):
    """Some of a variable's bytes: their address, or they themselves, or why they cannot be had."""

    content: int | bytes | MemscopeError
    offset: int = 0  # in the variable
    size: int | None = None  # None for all the rest
    is_one_field: bool = False  # it ends where the field at `offset` does, if not before


class Local(NamedTuple):
    """An argument or a local variable, at one instruction."""

    name: str
    type_key: Any  # what the module's source of types makes its type from
    pieces: Callable[[FrameState], Sequence[Piece]]  # raises as `FrameState` does, and `INVALID_IMAGE`
    # Its place is given for all of the function, although an argument is only there once the prologue has put it there.
    is_stored_by_prologue: bool = False
    counts: Callable[[FrameState], Sequence[int | None]] = lambda _: ()  # of each dimension, where that is variable
    depth: int = 0  # how many blocks lie around it
    may_be_stale: bool = False  # it may belong to a block that the function is not in


class CallSites(Protocol):
    """What a compiler has recorded of a function's calls. A frame of that function is in one of them."""

    def tail_calls(self) -> list[int] | None:
        """Return where each jump to another function ends, as an offset from the module's base. None if not known."""

    def target(self, state: FrameState) -> int | None:
        """Return where the frame's indirect call led, if that is recorded."""

    def passed(self, state: FrameState, register: str) -> int | None:
        """Return what the frame's call passed in a register, if that is recorded."""


class Scopes(NamedTuple):
    """The variables that can be seen at an instruction."""

    entry: int  # of the function, as an offset from the module's base
    calls: list[list[Local]]  # those of each inlined call, innermost first, and then those of the function
    call_sites: CallSites | None = None


def optimized_out() -> MemscopeError:
    return MemscopeError(Code.OPTIMIZED_OUT, "Optimised out.")


def lost_since_entry() -> MemscopeError:
    return MemscopeError(Code.OPTIMIZED_OUT, "Optimised out: it was last held at the function's entry.")


def unknown(cause: str) -> MemscopeError:
    return MemscopeError(Code.VALUE_UNKNOWN, cause)


def in_vector_register() -> MemscopeError:
    return unknown("In a vector or floating-point register, which is not copied.")
