"""Cuts a stream's bytes into messages."""

from typing import Any, Literal

from memscope_mcp._contrib.netcap.packets import as_bytes, refusal
from memscope_mcp.errors import Code
from memscope_mcp.plugins.declare import ByteTable, Fails, Fields, Integer, Integers, Options, lua_function

_LARGEST_MESSAGE = 16 << 20
_KEYS = ("length_size", "header_size", "length_offset", "endian", "includes_header")


def _outcome(key: str, parts: list[dict[str, Any]], consumed: int, total: int) -> dict[str, Any]:
    return {key: parts, "consumed": consumed, "remainder": total - consumed}


class Framing:
    @lua_function(
        "splitLengthPrefixed",
        fails=Fails.RAISES,
        example="splitLengthPrefixed({1, 7, 2}, {length_size = 1, header_size = 1}).messages[1].payload --> {7}",
    )
    def length_prefixed(self, bytes: Integers, spec: Options = None) -> dict[str, Any]:
        """Gives {messages = {{offset, header, payload, payload_length, total_size}}, consumed, remainder}. spec:
        length_size (1, 2 or 4), header_size, length_offset (1), endian ("little" or "big"), includes_header."""
        if not (data := as_bytes(bytes)):
            return _outcome("messages", [], 0, 0)
        fields = Fields(spec or {}, "spec", Code.INVALID_ARGUMENT, _KEYS)
        size, start = fields.integer("length_size", 0, 1, 4), fields.integer("length_offset", 1, 1, 1 << 24) - 1
        header = fields.integer("header_size", 0, 1, _LARGEST_MESSAGE)
        order: Literal["little", "big"] = (
            "big" if fields.choice("endian", ("little", "big"), "little") == "big" else "little"
        )
        extra = 0 if fields.boolean("includes_header") else header
        if size not in (1, 2, 4):
            raise fields.refusal("length_size", "must be 1, 2 or 4")
        if header < start + size:
            raise fields.refusal("header_size", f"must cover the length field, and so be at least {start + size}")
        messages, at = [], 0
        while at + header <= len(data):
            total = int.from_bytes(data[at + start : at + start + size], order) + extra
            if not header <= total <= min(_LARGEST_MESSAGE, len(data) - at):
                break
            parts = {"header": ByteTable(data[at : at + header]), "payload": ByteTable(data[at + header : at + total])}
            messages.append({"offset": at + 1, **parts, "payload_length": total - header, "total_size": total})
            at += total
        return _outcome("messages", messages, at, len(data))

    @lua_function("splitDelimited", fails=Fails.RAISES, example='splitDelimited("a\\r\\nb", "\\r\\n").remainder --> 1')
    def delimited(self, bytes: Integers, delimiter: Integers) -> dict[str, Any]:
        """Gives {segments = {{offset, data, length}}, consumed, remainder}, without the delimiters."""
        if not delimiter:
            raise refusal("The delimiter is empty.")
        segments, at = [], 0
        for part in as_bytes(bytes).split(as_bytes(delimiter))[:-1]:
            segments.append({"offset": at + 1, "data": ByteTable(part), "length": len(part)})
            at += len(part) + len(delimiter)
        return _outcome("segments", segments, at, len(bytes))

    @lua_function(
        "splitFixed", fails=Fails.RAISES, example="splitFixed({1, 2, 3, 4, 5}, 2).messages[2].data --> {3, 4}"
    )
    def fixed(self, bytes: Integers, size: Integer) -> dict[str, Any]:
        """Gives {messages = {{offset, data}}, consumed, remainder}."""
        if size < 1:
            raise refusal(f"The size must be at least 1, not {size}.")
        data, end = as_bytes(bytes), len(bytes) // size * size
        messages = [{"offset": at + 1, "data": ByteTable(data[at : at + size])} for at in range(0, end, size)]
        return _outcome("messages", messages, end, len(data))
