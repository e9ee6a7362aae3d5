"""The session log's record of each tool call, summarised so that it stays short."""

import hashlib
import itertools
import math
from datetime import datetime
from typing import Any

from memscope_mcp.server.reply import Reply
from memscope_mcp.session_log import SessionLog
from memscope_mcp.values.encode import from_json_text

_MAX_STRING, _PREVIEW, _MAX_ITEMS, _MAX_DEPTH = 240, 160, 8, 3


class CallLog:
    def __init__(self, log: SessionLog) -> None:
        self._log = log
        self._request_ids = itertools.count(1)

    def record(self, tool: str, arguments: dict[str, Any], reply: Reply, seconds: float, process: str | None) -> None:
        succeeded = reply.get("success", True)
        record = {
            "request_id": next(self._request_ids),
            "ts": datetime.now().strftime("%H:%M:%S.%f")[:-3],
            "tool": tool,
            "args": {name: _summarise_argument(tool, name, value) for name, value in arguments.items()},
            "success": succeeded,
            "ms": round(1000 * seconds, 1),
        }
        if process:
            record["process"] = process
        if succeeded:
            record["result"] = summarise(reply)
            if cursor := reply.get("next_cursor"):
                record["result"]["next_cursor"] = {"type": "scan_cursor", **_digest(cursor)}
        else:
            record |= {"error": reply["error"], "detail": reply["detail"]}
            if rest := {key: value for key, value in reply.items() if key not in ("success", "error", "detail")}:
                record["failure"] = summarise(rest)
        self._log.append(record)


def withheld(reply: Reply) -> Reply:
    """A script's reply without anything that could hold an environment variable's value."""
    reason = "Withheld, since a script has read an environment."
    if reply.get("success", True):
        return {"success": True, "withheld": reason}
    return {"success": False, "error": reply["error"], "detail": reason}


def summarise(value: Any, depth: int = 0) -> Any:
    if isinstance(value, str) and len(value) > _MAX_STRING:
        return {"type": "str", **_digest(value), "preview": _preview(value, _MAX_STRING)}
    if isinstance(value, float) and not math.isfinite(value):
        return {"type": "float", "value": str(value)}
    if not isinstance(value, dict | list):
        return value
    if depth >= _MAX_DEPTH:
        return {"type": type(value).__name__, "length": len(value), "truncated": True}
    left_out = len(value) - _MAX_ITEMS
    if isinstance(value, dict):
        shown = {key: summarise(value[key], depth + 1) for key in itertools.islice(value, _MAX_ITEMS)}
        return {**shown, "_truncated": f"{left_out} more keys"} if left_out > 0 else shown
    items = [summarise(item, depth + 1) for item in value[:_MAX_ITEMS]]
    return (
        {"type": "list", "length": len(value), "items": items, "truncated_items": left_out} if left_out > 0 else items
    )


def _summarise_argument(tool: str, name: str, value: Any) -> Any:
    match tool, name, value:
        case "lua", "script", str():
            lines = len(value.splitlines())
            return {"type": "lua_source", **_digest(value), "lines": lines, "preview": _preview(value, _PREVIEW)}
        case "scan", "pattern", str():
            return {"type": "scan_pattern", **_digest(value), "preview": _preview(value, _PREVIEW)}
        case "scan", "cursor", str():
            return {"type": "scan_cursor", **_digest(value)}
        case "scan_many", "patterns", _:
            items = map(from_json_text, from_json_text(value))
            return [{"key": item["key"], **_digest(item["pattern"])} for item in items]
    return summarise(value)


def _digest(text: str) -> dict[str, Any]:
    return {"length": len(text), "sha256": hashlib.sha256(text.encode(errors="replace")).hexdigest()}


def _preview(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 3] + "..."
