"""Answers the lines that the SDK would drop in silence, leaving their sender to wait."""

import json
from collections.abc import Iterator
from typing import Any

from mcp import types


def messages_in(line: str) -> Iterator[str | types.JSONRPCError]:
    """Each message for the SDK, or the error that answers it.

    Revision 2025-03-26 lets a client send a batch, and does not require that the replies form one.
    """
    try:
        decoded = json.loads(line)
        is_batch = isinstance(decoded, list) and bool(decoded)
        messages = [(member, json.dumps(member)) for member in decoded] if is_batch else [(decoded, line)]
    except json.JSONDecodeError:
        yield _error(None, types.PARSE_ERROR, "Parse error")
        return
    except (ValueError, RecursionError):  # past Python's limits, which the SDK does answer
        yield line
        return
    for message, text in messages:
        yield text if _is_message(message) else _error(_id_of(message), types.INVALID_REQUEST, "Invalid request")


def _is_message(decoded: Any) -> bool:
    match decoded:
        case {"method": str()} | {"result": _} | {"error": _}:
            return True
    return False


def _id_of(decoded: Any) -> int | str | None:
    """None for one that is absent or could not be sent back."""
    match decoded:
        case {"id": int(number)} if not isinstance(number, bool):
            return number
        case {"id": str(text)} if text.encode(errors="replace").decode() == text:
            return text
    return None


def _error(request_id: int | str | None, code: int, message: str) -> types.JSONRPCError:
    return types.JSONRPCError(jsonrpc="2.0", id=request_id, error=types.ErrorData(code=code, message=message))
