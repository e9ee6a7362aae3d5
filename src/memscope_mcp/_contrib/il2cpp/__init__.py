"""Gives the core the classes, objects and methods of a Unity IL2CPP program. It only reads."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from memscope_mcp._contrib.il2cpp.readers import Readers
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.extensions import ExtensionContext
from memscope_mcp.plugins import PluginBase
from memscope_mcp.plugins.bundled import SUMMARIES
from memscope_mcp.plugins.declare import Address, Fails, declared_functions, lua_function

if TYPE_CHECKING:
    from memscope_mcp._contrib.il2cpp.packing import Packing
    from memscope_mcp._contrib.il2cpp.runtime import Il2Cpp


class MethodLists:
    def __init__(self) -> None:
        self.runtime: Il2Cpp | None = None

    @lua_function("listIL2CppMethodsAt", fails=Fails.ERROR_TABLE, example="listIL2CppMethodsAt(frame.address)")
    def methods_at(self, address: Address) -> list[str]:
        """The names of all the methods whose code an address lies in. The linker gives equal methods one place."""
        if not self.runtime:
            raise MemscopeError(Code.NOT_ATTACHED, "No process is attached.")
        return self.runtime.required_library().methods.result().names_at(address)


class Plugin(PluginBase):
    name = "il2cpp"
    description = SUMMARIES["il2cpp"]
    instructions = (
        'il2cpp: findTypes("il2cpp!*Player*"), findInstances, readValue(object); freeze or watch '
        "il2cpp!Game.Player.Local->health; code is il2cpp!Game.Player::Hurt. Without classes: readIL2CppString."
    )
    _packing: "Packing"

    def register(self, ctx: ExtensionContext) -> Mapping[str, Callable[..., Any]]:
        self._lists = MethodLists()
        return {**declared_functions(Readers(ctx, lambda: self._packing)), **declared_functions(self._lists)}

    def on_process_attached(self, session: Any) -> None:
        # Start-up need not wait for these.
        from memscope_mcp._contrib.il2cpp.packing import Packing
        from memscope_mcp._contrib.il2cpp.runtime import Il2Cpp
        from memscope_mcp._contrib.il2cpp.sources import Instances, MethodNames
        from memscope_mcp._contrib.managed.source import ManagedTypes

        runtime = self._lists.runtime = Il2Cpp(session.view())
        types = ManagedTypes(runtime)
        self._packing = Packing(types)
        session.add_types(self.name, types)
        session.add_names(self.name, MethodNames(runtime, types))
        session.add_instances(self.name, Instances(runtime, types))

    def on_process_detaching(self, session: Any, process_alive: bool) -> None:
        self._lists.runtime = None
