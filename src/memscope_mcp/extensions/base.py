"""The public base of every extension."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from memscope_mcp.extensions.hook_manager import HookManager
from memscope_mcp.extensions.session import Session
from memscope_mcp.lua.plugin_values import Table


class TableFactory(Protocol):
    def __call__(self, /, *items: Any, **fields: Any) -> Table:
        """A new Lua table. Works only during `register` or a running script, and on that thread."""


@dataclass(frozen=True)
class ExtensionContext:
    engine: Any
    session: Session
    table_factory: TableFactory
    log_error: Callable[[str, BaseException], None]
    hook_manager: HookManager = None  # type: ignore[assignment]  # the server always sets it


class LuaExtension(ABC):
    """`name`, `description` and `instructions` may be class attributes or properties."""

    @property
    @abstractmethod
    def name(self) -> str:
        """The owner that `listLuaFunctions` shows, and the extension's topic in `help`."""

    @property
    def description(self) -> str:
        return ""

    @property
    def instructions(self) -> str:
        """What a model should know, for the server's instructions and `help`."""
        return ""

    @abstractmethod
    def register(self, ctx: ExtensionContext) -> Mapping[str, Callable[..., Any]]:
        """Called once at start-up. Returns the functions to give Lua, by global name."""

    def on_process_attached(self, session: Session) -> None:  # noqa: B027 - optional
        """Called after each attach and reconnect."""

    def on_process_detaching(self, session: Session, process_alive: bool) -> None:  # noqa: B027 - optional
        """Called before each detach. Memory is still usable if `process_alive`."""
