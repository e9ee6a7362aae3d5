"""Scalar reads sit in hot loops, so a plain one that succeeds skips the general machinery."""

from collections.abc import Callable
from typing import Any

from memscope_mcp.address import in_pointer_range
from memscope_mcp.program.program import Program
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.values.types import scalar

_SHORTCUT_TYPES = {
    "readByte": "uint8",
    "readSmallInteger": "int16",
    "readInteger": "int32",
    "readQword": "int64",
    "readUInt16": "uint16",
    "readUInt32": "uint32",
    "readUInt64": "int64",
    "readPointerRaw": "ptr",
    "readFloat": "float",
    "readDouble": "double",
}
_POINTER_IN_LUA = {4: "uint32", 8: "int64"}  # by its size; Lua's integers are signed and have 64 bits


def read_shortcuts(session: DebugSession) -> dict[str, Callable[[Any], Any]]:
    """Return, by a function's name, a fast way to its result. Where that gives None, the function itself runs."""
    peek_pointer = _shortcut(session, "ptr")

    def read_pointer(address: Any) -> int | None:
        value = peek_pointer(address) or 0
        return value if in_pointer_range(value) else None

    shortcuts = {name: _shortcut(session, type_name) for name, type_name in _SHORTCUT_TYPES.items()}
    return {**shortcuts, "readPointer": read_pointer}


def _shortcut(session: DebugSession, type_name: str) -> Callable[[Any], Any]:
    def shortcut(address: Any) -> Any:
        # No lease is held: a target that another thread closes meanwhile just fails the read.
        if type(address) is not int or not (lease := session.current):
            return None
        if not (peek := lease.peekers.get(type_name)):
            peek = lease.peekers[type_name] = _peeker(lease.program, type_name)
        return peek(address)

    return shortcut


def _peeker(program: Program, type_name: str) -> Callable[[int], Any]:
    if type_name == "ptr":
        type_name = _POINTER_IN_LUA[program.arch.pointer_size]
    return program.memory.peeker(scalar(type_name).layout)
