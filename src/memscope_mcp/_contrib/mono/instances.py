"""Tells the core where Mono's objects live, by the tables of whichever collector the runtime has."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from memscope_mcp._contrib.managed.classes import Element, ManagedClass
from memscope_mcp._contrib.managed.reserved import is_reserved_in_object, is_reserved_in_statics
from memscope_mcp._contrib.managed.search import Search
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp._contrib.mono.runtime import MonoRuntime
from memscope_mcp.plugins.runtime import InstanceSource, Module, Resident
from memscope_mcp.plugins.types import size_of

if TYPE_CHECKING:
    from memscope_mcp._contrib.managed.heap import Heap


class MonoInstances(InstanceSource):
    def __init__(self, runtime: MonoRuntime, types: ManagedTypes) -> None:
        self._runtime = runtime
        self._types = types
        self._view = runtime.view
        self._search: tuple[Module, Search[Heap]] | None = None

    def first_words(self, fits: Callable[[str], bool], *, derived: bool) -> Mapping[int, str] | None:
        if not self._runtime.module() or not (wanted := self._types.classes_fitting(fits, derived=derived)):
            return None
        return {vtable: name for found, name in wanted.items() for vtable in self._runtime.vtables_of(found).values()}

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
                tenure = start, found.address, heap.tenure(start)
                return Resident(start, size, tenure, heap.may_move_soon(start), heap.is_hurried(start))
        return None

    def is_reserved(self, address: int, size: int, resident: Resident | None) -> bool:
        if not resident:
            return not self._view.module_at(address) and any(
                is_reserved_in_statics(self._types, found, range(address - start, address - start + size))
                for start, found in self._runtime.statics_near(range(address, address + size))
            )
        return is_reserved_in_object(self._types, resident.start, address, size)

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
        if not self._search or self._search[0] != module:
            from memscope_mcp._contrib.mono.collector import find_heap  # an attach need not wait for NumPy

            self._search = module, Search(self._view, partial(find_heap, self._runtime, module))
        return self._search[1].result()
