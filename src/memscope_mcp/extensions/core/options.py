"""Tables of options that several functions read alike."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.values.fields import Fields

MOST_ROWS = 100_000


def option_fields(options: Any, *keys: str) -> Fields:
    if not isinstance(options, dict) and options not in (None, []):
        raise MemscopeError(
            Code.INVALID_ARGUMENT, f"options must be a table with keys, not {quoted(options)}.", field="options"
        )
    return Fields(options or {}, "options", Code.INVALID_ARGUMENT, keys)


def page_of(fields: Fields, default_limit: int = 100) -> tuple[int, int]:
    return fields.integer("offset", 0, 0, 1 << 62), fields.integer("limit", default_limit, 0, MOST_ROWS)
