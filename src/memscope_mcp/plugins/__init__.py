"""Plugins: Python files in the data folder that give Lua more functions."""

from abc import abstractmethod

from memscope_mcp.extensions.base import LuaExtension

__all__ = ["PluginBase"]


class PluginBase(LuaExtension):
    """An extension that must also describe itself."""

    @property
    @abstractmethod
    def description(self) -> str:
        """One line, for the index of `help`."""

    @property
    @abstractmethod
    def instructions(self) -> str:
        """What a model should know, for the server's instructions and `help`."""
