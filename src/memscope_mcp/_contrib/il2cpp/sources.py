"""Gives the core the names of IL2CPP's methods, and its objects."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from memscope_mcp._contrib.il2cpp.runtime import Il2Cpp
from memscope_mcp._contrib.managed.classes import Element
from memscope_mcp._contrib.managed.reserved import is_reserved_in_object
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.plugins.runtime import InstanceSource, NamedCode, NameSource, Resident, Span


class MethodNames(NameSource):
    def __init__(self, runtime: Il2Cpp, types: ManagedTypes) -> None:
        self._runtime = runtime
        self._types = types

    def address_of(self, name: str) -> int | None:
        class_name, mark, method = name.partition("::")
        if not mark or not (found := self._types.class_named(class_name)):
            return None
        methods, code = self._runtime.required_library().methods.result(), {}
        for owner in self._types.lineage(found):
            shape = self._runtime.known().shape_of(owner)
            if shape.element == Element.CLASS and (code := methods.named(shape, method)):
                break
        if not code:
            detail = f"{found.name} has no compiled method {quoted(method)}."
            hint = (
                f'findSymbols("il2cpp!{found.name.partition("<")[0].partition("`")[0]}*") lists those that there are.'
            )
            raise MemscopeError(Code.INVALID_ADDRESS, detail, hint=hint)
        if len(code) > 1:
            choices = [f"il2cpp!{{{choice}}}" for choice in code]
            detail = f"{quoted(name, 200)} fits {len(code)} methods: {', '.join(choices[:20])}."
            raise MemscopeError(Code.INVALID_ADDRESS, detail, hint=f"Name one, such as {choices[0]}.", choices=choices)
        ((whole, address),) = code.items()
        if not address:
            raise MemscopeError(Code.INVALID_ADDRESS, f"{whole} has no code: it is abstract, generic or left out.")
        return address

    def code_at(self, address: int) -> NamedCode | None:
        library = self._runtime.library()
        if not library or not library.module.base <= address < library.module.end_exclusive:
            return None
        return library.methods.result().code_at(address)

    def matching(self, glob: str) -> Iterable[NamedCode]:
        library = self._runtime.library()
        return library.methods.result().all() if library else ()


class Instances(InstanceSource):
    def __init__(self, runtime: Il2Cpp, types: ManagedTypes) -> None:
        self._runtime = runtime
        self._types = types

    def first_words(self, fits: Callable[[str], bool], *, derived: bool) -> Mapping[int, str] | None:
        if not (known := self._runtime.known_if_ready()):
            return None
        if not (wanted := self._types.classes_fitting(fits, derived=derived)):
            return None
        return {made: name for found, name in wanted.items() if (made := known.made(found))}

    def places(self) -> Sequence[Span]:
        return self._runtime.required_library().heap.result().spans()

    def live(self, hits: Any) -> Iterable[int]:
        heap = self._runtime.required_library().heap.result()
        live: Iterable[int] = hits[heap.in_use(hits)] if len(hits) else ()
        return live

    def object_around(self, address: int) -> Resident | None:
        if not self._runtime.known_if_ready():
            return None
        slot = self._runtime.required_library().heap.result().slot_around(address)
        if not slot or not (found := self._runtime.class_of_object(slot.start)):
            return None
        return Resident(slot.start, slot.end - slot.start, (slot.start, found.address))

    def is_reserved(self, address: int, size: int, resident: Resident | None) -> bool:
        return resident is not None and is_reserved_in_object(self._types, resident.start, address, size)
