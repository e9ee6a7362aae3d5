"""Reads and writes JSON-RPC's messages, one to a line."""

import json
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple, TypeAlias

RequestId: TypeAlias = int | str
Object: TypeAlias = dict[str, Any]

_DEEPEST_NESTING = 200
_SURROGATE = re.compile(r"[\ud800-\udfff]")


class Fault(IntEnum):
    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    CONNECTION_CLOSED = -32000
    UNSUPPORTED_VERSION = -32022


class ProtocolError(Exception):
    """A request that cannot be served. A tool that fails is not one: its failure is its result."""

    def __init__(self, code: Fault, message: str, data: object = None) -> None:
        super().__init__(message)
        self.fields: Object = {"code": code, "message": message}
        if data is not None:
            self.fields["data"] = data


class Request(NamedTuple):
    id: RequestId
    method: str
    params: Object


class Notification(NamedTuple):
    method: str
    params: Object


class Unreadable(NamedTuple):
    """What is no valid message, with the error that answers it."""

    id: RequestId | None
    error: ProtocolError


def messages_in(line: str) -> Iterator[Request | Notification | Unreadable]:
    """Yield what a line holds. Responses are passed over, since the server asks the client nothing.

    Revision 2025-03-26 lets a client send a batch, and does not require that the replies form one.
    """
    try:
        decoded = json.loads(line)
    except (ValueError, RecursionError):
        yield Unreadable(None, ProtocolError(Fault.PARSE_ERROR, "Parse error"))
        return
    is_batch = isinstance(decoded, list) and len(decoded) > 0
    for member in decoded if is_batch else [decoded]:
        if message := _message(member):
            yield message


def result_line(request_id: RequestId, result: Object) -> str:
    return _line(id=request_id, result=result)


def error_line(request_id: RequestId | None, error: ProtocolError) -> str:
    """MCP leaves out an id that could not be read, where JSON-RPC has null."""
    return _line(error=error.fields) if request_id is None else _line(id=request_id, error=error.fields)


def notification_line(method: str, params: Object) -> str:
    return _line(method=method, params=params)


def is_id(value: object) -> bool:
    """Return whether a value can name a request or its progress, and can be sent back as it is."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode() == value
    return isinstance(value, int) and not isinstance(value, bool)


def _message(decoded: Any) -> Request | Notification | Unreadable | None:
    fields = decoded if isinstance(decoded, dict) else {}
    if "method" not in fields and ("result" in fields or "error" in fields):
        return None
    request_id = fields["id"] if is_id(fields.get("id")) else None
    method = fields.get("method")
    params = {} if fields.get("params") is None else fields["params"]
    is_sound = fields.get("jsonrpc") == "2.0" and isinstance(params, dict)
    # Some clients give a notification the id null.
    if isinstance(method, str) and request_id is None and ("id" not in fields or method.startswith("notifications/")):
        return Notification(method, params) if is_sound else None
    if not is_sound or not isinstance(method, str) or request_id is None:
        return Unreadable(request_id, ProtocolError(Fault.INVALID_REQUEST, "Invalid request"))
    if not _is_portable(fields):
        return Unreadable(request_id, ProtocolError(Fault.PARSE_ERROR, "Parse error"))
    return Request(request_id, method, params)


def _is_portable(fields: Object) -> bool:
    """Return whether a message is free of deep nesting and lone surrogates, which `json` takes and the SDK does not."""
    level: list[Any] = [fields]
    for _ in range(_DEEPEST_NESTING):
        containers = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
        if not level:
            return not _SURROGATE.search(json.dumps(fields, ensure_ascii=False))
    return False


def _line(**fields: object) -> str:
    return json.dumps({"jsonrpc": "2.0", **fields}, ensure_ascii=False, separators=(",", ":")) + "\n"
