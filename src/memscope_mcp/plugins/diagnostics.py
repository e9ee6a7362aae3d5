"""The record of a refused plugin. It shows neither the exception's text nor a path; `doctor` shows those."""

import ast
from contextlib import suppress
from typing import Any

from memscope_mcp.extensions.base import ExtensionContext
from memscope_mcp.extensions.registry import EngineView
from memscope_mcp.plugins.loader import Refusal

_CAUSES = (
    *(ModuleNotFoundError, ImportError, FileNotFoundError, PermissionError, OSError, RecursionError, RuntimeError),
    *(AttributeError, SyntaxError, TypeError, ValueError),
)
_MESSAGES = {
    "PLUGIN_CONTEXT_INCOMPATIBLE": "The plugin uses a withdrawn interface. Use the fields in required_context_fields.",
    "PLUGIN_LOAD_FAILED": "The plugin could not be loaded. `memscope-mcp doctor` shows the cause.",
}
_GUIDANCE = {
    "url": "docs/plugins.md#withdrawn-interfaces",
    "required_context_fields": ["ctx.session", "ctx.table_factory", "ctx.hook_manager"],
}


def diagnostic(refusal: Refusal, channel: str) -> dict[str, Any]:
    code = "PLUGIN_CONTEXT_INCOMPATIBLE" if _uses_withdrawn_interface(refusal) else "PLUGIN_LOAD_FAILED"
    name = _declared_name(refusal)
    cause = next((kind for kind in _CAUSES if isinstance(refusal.error, kind)), Exception)
    return {
        "schema": "memscope-plugin-diagnostic/v1",
        "severity": "warning",
        "code": code,
        "plugin": {"filename": refusal.path.name[:255], "declared_name": name[:255] if name else None},
        "cause": {"type": cause.__name__, "message": _MESSAGES[code]},
        "guidance": _GUIDANCE,
        "channel": channel,
    }


def _uses_withdrawn_interface(refusal: Refusal) -> bool:
    error = refusal.error
    if isinstance(error, AttributeError):
        return error.name == "lua" and isinstance(error.obj, ExtensionContext | EngineView)
    if isinstance(error, ImportError) and error.name == "memscope_mcp.tools":
        with suppress(OSError):
            return b"HOOK_MANAGER" in refusal.path.read_bytes()
    return False


def _declared_name(refusal: Refusal) -> str | None:
    with suppress(Exception):
        if refusal.plugin and isinstance(name := refusal.plugin.name, str):
            return name
    with suppress(OSError, SyntaxError, ValueError, RecursionError):
        classes = [node for node in ast.parse(refusal.path.read_bytes()).body if isinstance(node, ast.ClassDef)]
        for node in sorted(classes, key=lambda node: (not _looks_like_a_plugin(node), node.name)):
            for statement in node.body:
                match statement:
                    case ast.Assign([ast.Name("name")], ast.Constant(str(literal))) | ast.AnnAssign(
                        ast.Name("name"), _, ast.Constant(str(literal))
                    ):
                        return literal
    return None


def _looks_like_a_plugin(node: ast.ClassDef) -> bool:
    return any(ast.unparse(base).endswith(("PluginBase", "LuaExtension")) for base in node.bases)
