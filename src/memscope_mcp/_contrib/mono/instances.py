"""Tells the core where Mono's objects live, by the tables of whichever collector the runtime has."""

import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from memscope_mcp._contrib.managed.accessors import Accessors
from memscope_mcp._contrib.managed.classes import Element, ManagedClass
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp._contrib.mono.runtime import MonoRuntime
from memscope_mcp.errors import MemscopeError
from memscope_mcp.plugins.runtime import InstanceSource, Module, Resident
from memscope_mcp.plugins.types import size_of

if TYPE_CHECKING:
    from memscope_mcp._contrib.mono.heap import Heap

_RETRY_AFTER = 0.5  # seconds for which a failure to find the collector counts


class MonoInstances(InstanceSource):
    def __init__(self, runtime: MonoRuntime, types: ManagedTypes) -> None:
        self._runtime = runtime
        self._types = types
        self._view = runtime.view
        self._known: tuple[Module, Heap] | None = None
        self._failure: tuple[float, MemscopeError] | None = None

    def first_words(self, fits: Callable[[str], bool], *, derived: bool) -> Mapping[int, str] | None:
        if not self._runtime.module():
            return None
        names, classes = self._types.class_names(), self._runtime.classes()
        wanted = {found for found in classes if fits(found.name) or fits(names.unique(found))}
        if not wanted:
            return None
        if derived:
            wanted |= {found for found in classes if not wanted.isdisjoint(self._types.lineage(found))}
        return {vtable: names.unique(found) for found in wanted for vtable in self._runtime.vtables_of(found).values()}

    def live(self, hits: Any) -> Iterable[int]:
        heap = self._heap()
        live: Iterable[int] = hits[heap.in_use(hits)] if heap and len(hits) else ()
        return live

    def epoch(self) -> int | None:
        heap = self._heap()
        return heap.epoch() if heap else 0

    def moves_objects_at(self, address: int) -> bool:
        heap = self._heap()
        return heap is not None and heap.moves_objects_at(address)

    def object_around(self, address: int) -> Resident | None:
        if not (heap := self._heap()) or self._view.module_at(address):
            return None
        for start in heap.starts_before(address):
            if start <= address and (found := self._runtime.class_of_object(start)):
                size = self._size_of(found, start)
                if address >= start + size or not heap.has_object_at(start):
                    return None
                return Resident(start, size, (start, found.address, heap.tenure(start)), heap.may_move_soon(start))
        return None

    def _size_of(self, found: ManagedClass, start: int) -> int:
        word = self._view.pointer_size
        if found.element == Element.STRING:
            return 2 * word + 4 + 2 * (self._view.number(start + 2 * word, 4) + 1)
        if found.item:
            return 4 * word + self._view.number(start + 3 * word, 4) * size_of(self._types.type_for(found.item))
        return self._runtime.instance_size(found) or 2 * word

    def _heap(self) -> "Heap | None":
        """Return the collector, or None without a runtime. Raises for one that is starting or not understood."""
        if not (module := self._runtime.module()):
            return None
        if self._known and self._known[0] == module:
            return self._known[1]
        if self._failure and time.monotonic() < self._failure[0]:
            raise self._failure[1].recoded(self._failure[1].error)
        try:
            self._known = module, self._find_heap(module)
        except MemscopeError as error:
            self._failure = time.monotonic() + _RETRY_AFTER, error
            raise
        return self._known[1]

    def _find_heap(self, module: Module) -> "Heap":
        # An attach need not wait for NumPy.
        from memscope_mcp._contrib.mono.boehm import Boehm
        from memscope_mcp._contrib.mono.sgen import SGen

        view = self._view
        export = partial(view.export, module)
        accessors = Accessors("Mono's collector", view.read_code, export, view.pointer_size, view.platform == "windows")
        # Only a collector with generations has to look anything up to tell an object's.
        has_generations = export("mono_gc_get_generation") and accessors.variables("mono_gc_get_generation")
        if has_generations:
            return SGen(view, module, accessors, self._runtime.class_of_object)
        return Boehm(view, module, accessors)
