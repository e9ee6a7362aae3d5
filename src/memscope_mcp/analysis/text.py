"""Recognises strings."""

import re
from typing import NamedTuple

from memscope_mcp.values.types import CSTRING, WSTRING, Text

_LEAST_CHARACTERS = 3
_ESCAPES = re.compile(r"[\t\r\n]")


class FoundText(NamedTuple):
    type: Text
    value: str
    size: int  # in bytes, without the terminator


def text_at_start(data: bytes) -> FoundText | None:
    """Printable text up to a terminator or the end of `data`. Most of it must be ASCII, or any bytes would do."""
    for kind in (CSTRING, WSTRING):
        end = kind.find_terminator(data)
        raw = data[:end] if end >= 0 else data[: len(data) // kind.unit * kind.unit]
        value = kind.decode(raw)
        value = value if end >= 0 else value.removesuffix("\ufffd")
        is_printable = _ESCAPES.sub("", value).isprintable() and "\ufffd" not in value
        is_plain = kind is CSTRING or 2 * sum(map(str.isascii, value)) > len(value)
        if len(value) >= _LEAST_CHARACTERS and is_printable and is_plain:
            return FoundText(kind, value, len(raw))
    return None
