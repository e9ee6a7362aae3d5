"""Checks of arguments and options that several groups of functions share."""

from typing import Any

from memscope_mcp.address import hex_address, in_pointer_range
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.values.options import Fields

MOST_ROWS = 100_000


def option_fields(options: Any, *keys: str) -> Fields:
    if not isinstance(options, dict) and options not in (None, []):
        detail = f"options must be a table with keys, not {quoted(options)}. Valid here: {', '.join(keys)}."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail, field="options")
    return Fields(options or {}, "options", Code.INVALID_ARGUMENT, keys)


def page_of(fields: Fields, default_limit: int = 100) -> tuple[int, int]:
    return fields.integer("offset", 0, 0, 1 << 62), fields.integer("limit", default_limit, 0, MOST_ROWS)


def within(value: int, least: int, greatest: int) -> int:
    if not least <= value <= greatest:
        raise MemscopeError(Code.VALUE_OUT_OF_RANGE, f"{value} is outside {least} to {greatest}")
    return value


def valid_pointer(value: int) -> int:
    if not in_pointer_range(value):
        raise MemscopeError(Code.INVALID_POINTER, f"{hex_address(value)} is not a valid pointer")
    return value


def could_be_pointer(session: DebugSession, value: int) -> bool:
    """Return whether a value is in the range of user addresses, and not too wide for the target if there is one."""
    lease = session.current
    return in_pointer_range(value) and (lease is None or value < lease.program.arch.address_limit)


def row_count(name: str, count: int) -> int:
    if not 0 <= count <= MOST_ROWS:
        raise MemscopeError(Code.INVALID_ARGUMENT, f"The {name} must be from 0 to {MOST_ROWS}, not {count}.")
    return count
