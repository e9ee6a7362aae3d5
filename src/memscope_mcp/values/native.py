"""The types that a native function can take or return in one register."""

from typing import Any, TypeAlias

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.values.types import Scalar, Text, find_type

NativeType: TypeAlias = Scalar | Text


def native_type(name: Any) -> NativeType:
    if not isinstance(name, str):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"A type is a name such as 'int32', not {quoted(name)}.")
    if not isinstance(found := find_type(name), Scalar | Text):
        detail = f"{quoted(name)} is not passed in one register. Use a number type, ptr, cstring or wstring."
        raise MemscopeError(Code.UNKNOWN_TYPE, detail)
    return found


def result_type(name: Any) -> NativeType | None:
    return None if name == "void" else native_type("int64" if name is None else name)


def is_floating(kind: NativeType) -> bool:
    return isinstance(kind, Scalar) and kind.kind == "float"


def register_format(kind: NativeType) -> str:
    """For `struct`. The bits above the type's own mean nothing, and a text is its address."""
    return f"{kind.layout.format[-1]}{8 - kind.size}x" if isinstance(kind, Scalar) else "Q"
