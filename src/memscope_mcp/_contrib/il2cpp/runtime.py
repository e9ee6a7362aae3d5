"""The IL2CPP of one target. It is looked for when something is asked, since it may start after the attach."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from memscope_mcp._contrib.managed.classes import Layout, ManagedClass, Runtime
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

if TYPE_CHECKING:
    from memscope_mcp._contrib.il2cpp.classes import Classes
    from memscope_mcp._contrib.il2cpp.library import Library

_LIBRARIES = ("gameassembly.dll", "gameassembly.so", "libil2cpp.so")


class Il2Cpp(Runtime):
    label = "il2cpp"

    def __init__(self, view: TargetView) -> None:
        self.view = view
        self.pointer_size = view.pointer_size
        self.bound_size = 2 * view.pointer_size
        self._modules: tuple[Module, ...] = ()
        self._library: Library | None = None

    def library(self) -> Library | None:
        """Return None if the program has not loaded one."""
        if (modules := self.view.modules()) is not self._modules:
            module = next((module for module in modules if module.normalized_name in _LIBRARIES), None)
            if not module:
                self._library = None
            elif not self._library or self._library.module != module:
                from memscope_mcp._contrib.il2cpp.library import Library  # it brings NumPy

                self._library = Library(self.view, module)
            self._modules = modules
        return self._library

    def required_library(self) -> Library:
        if library := self.library():
            return library
        raise MemscopeError(Code.NOT_FOUND, "The program has not loaded IL2CPP's library, GameAssembly.")

    def known(self) -> Classes:
        return self.required_library().classes.result()

    def known_if_ready(self) -> Classes | None:
        """For questions that may be about the program's native objects, which must not fail for IL2CPP's sake."""
        try:
            return self.known() if self.library() else None
        except MemscopeError:
            return None

    def classes(self) -> Sequence[ManagedClass]:
        return self.known().all()

    def class_at(self, address: int) -> ManagedClass:
        return self.known().numbered(address)

    def class_of_object(self, address: int) -> ManagedClass | None:
        if address % (2 * self.pointer_size) or not (classes := self.known_if_ready()):
            return None
        if not (found := classes.of_made(int.from_bytes(self.view.read_some(address, self.pointer_size), "little"))):
            return None
        try:
            return found if address in self.required_library().heap.result().starts_before(address) else None
        except MemscopeError:
            return found  # with a heap that is not understood, the first word has to do

    def layout_of(self, found: ManagedClass) -> Layout | None:
        return self.known().layout(found)

    def instance_size(self, found: ManagedClass) -> int | None:
        return self.known().instance_size(found)

    def static_data(self, found: ManagedClass) -> Mapping[int, int]:
        address = self.known().static_data(found)
        return {0: address} if address else {}
