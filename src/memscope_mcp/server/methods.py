"""MCP's methods, in its two eras: revisions that begin with `initialize`, and later ones that have no handshake.

Each request shows its own era. A client may send `server/discover`, and then `initialize` all the same, as one does
that has tired of waiting. The SDK is not used here because importing it takes longer than some clients wait.
"""

import asyncio
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from memscope_mcp import __version__
from memscope_mcp.cancel import Progress
from memscope_mcp.server.jsonrpc import Fault, Object, ProtocolError, Request, is_id, notification_line
from memscope_mcp.server.late_app import LateApp

HANDSHAKE_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")
STATELESS_VERSIONS = ("2026-07-28",)
TOOL_LIST = Path(__file__).with_name("tool_list.json")  # `python dev.py docs` writes it from the tools' models

_VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
_CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
_SERVER_KEY = "io.modelcontextprotocol/serverInfo"
_SERVER = {"name": "memscope-mcp", "version": __version__}
_CAPABILITIES = {"tools": {"listChanged": False}}
_NOT_TO_BE_CACHED = {"ttlMs": 0, "cacheScope": "private"}

_Value = TypeVar("_Value")


class Methods:
    """Answers one client's requests, and remembers whether it has sent `initialize`."""

    def __init__(self, app: LateApp, instructions: str, send: Callable[[str], None]) -> None:
        """`send` takes the lines of notifications."""
        self._app = app
        self._greeting = {"capabilities": _CAPABILITIES, "instructions": instructions}
        self._send = send
        self._has_shaken_hands = False

    async def answer(self, request: Request) -> Object:
        """Return a request's result, or raise `ProtocolError`."""
        meta = _optional(request.params, "_meta", dict) or {}
        if request.method == "initialize" or _VERSION_KEY not in meta:
            return await self._answer_with_handshake(request, meta)
        result = await self._answer_stateless(request, meta)
        return {**result, "resultType": "complete", "_meta": {_SERVER_KEY: _SERVER}}

    async def _answer_with_handshake(self, request: Request, meta: Object) -> Object:
        match request.method:
            case "initialize":
                return self._initialize(request.params)
            case "ping":
                return {}
            case "tools/list" | "tools/call" if not self._has_shaken_hands:
                raise ProtocolError(Fault.INVALID_PARAMS, "Send initialize first, or the protocol's version in _meta.")
            case "tools/list":
                return self._list_tools(request.params)
            case "tools/call":
                return await self._call_tool(request.params, meta)
        raise _no_such_method(request)

    async def _answer_stateless(self, request: Request, meta: Object) -> Object:
        version = _required(meta, _VERSION_KEY, str)
        if version not in STATELESS_VERSIONS:
            versions = {"requested": version, "supported": STATELESS_VERSIONS}
            raise ProtocolError(Fault.UNSUPPORTED_VERSION, "Unsupported protocol version", versions)
        _required(meta, _CAPABILITIES_KEY, dict)
        match request.method:
            case "server/discover":
                return {"supportedVersions": STATELESS_VERSIONS, **self._greeting, **_NOT_TO_BE_CACHED}
            case "tools/list":
                return {**self._list_tools(request.params), **_NOT_TO_BE_CACHED}
            case "tools/call":
                return await self._call_tool(request.params, meta)
        raise _no_such_method(request)

    def _initialize(self, params: Object) -> Object:
        wanted = _required(params, "protocolVersion", str)
        self._has_shaken_hands = True
        version = wanted if wanted in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[-1]
        return {"protocolVersion": version, "serverInfo": _SERVER, **self._greeting}

    def _list_tools(self, params: Object) -> Object:
        if _optional(params, "cursor", str):
            raise ProtocolError(Fault.INVALID_PARAMS, "Invalid cursor: the list has only one page.")
        asyncio.get_running_loop().call_soon(self._app.dispatcher)  # once this reply is on its way
        return {"tools": json.loads(TOOL_LIST.read_bytes())}

    async def _call_tool(self, params: Object, meta: Object) -> Object:
        name, arguments = _required(params, "name", str), _optional(params, "arguments", dict) or {}
        token = meta.get("progressToken")
        if token is None:
            return await self._app.dispatcher().call(name, arguments, None)
        if not is_id(token):
            raise ProtocolError(Fault.INVALID_PARAMS, "progressToken must be a string or an integer.")

        def send_progress(progress: Progress) -> None:
            fields = {"progressToken": token, "progress": progress.done, "message": progress.message}
            if progress.total is not None:
                fields["total"] = progress.total
            self._send(notification_line("notifications/progress", fields))

        return await self._app.dispatcher().call(name, arguments, send_progress)


def _required(fields: Object, name: str, kind: type[_Value]) -> _Value:
    if not isinstance(value := fields.get(name), kind):
        raise ProtocolError(Fault.INVALID_PARAMS, f"{name} must be {'a string' if kind is str else 'an object'}.")
    return value


def _optional(fields: Object, name: str, kind: type[_Value]) -> _Value | None:
    return None if fields.get(name) is None else _required(fields, name, kind)


def _no_such_method(request: Request) -> ProtocolError:
    return ProtocolError(Fault.METHOD_NOT_FOUND, "Method not found", request.method)
