"""Extensions give Lua its functions: the core's, and those of plugins."""

from memscope_mcp.extensions.base import ExtensionContext, LuaExtension

__all__ = ["ExtensionContext", "LuaExtension"]
