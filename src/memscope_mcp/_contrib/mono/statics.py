"""Finds the class whose static fields lie at an address."""

from bisect import bisect_right
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice

from memscope_mcp._contrib.managed.classes import ManagedClass
from memscope_mcp._contrib.mono.layout import MonoLayout
from memscope_mcp.errors import MemscopeError
from memscope_mcp.plugins.runtime import TargetView

_FARTHEST = 1 << 16  # from the start of a class's static data


class StaticPlaces:
    """`by_vtable` only grows, and a vtable's static data never moves, so each is read once."""

    def __init__(self, view: TargetView, layout: MonoLayout, by_vtable: Mapping[int, ManagedClass]) -> None:
        self._view = view
        self._layout = layout
        self._by_vtable = by_vtable
        self._taken = 0
        self._places: list[tuple[int, int]] = []  # each start with its vtable, rising

    def near(self, addresses: range) -> list[tuple[int, ManagedClass]]:
        """Return the start and the class of each block of static data that may reach into the addresses."""
        if self._taken < len(self._by_vtable):
            for vtable in islice(self._by_vtable, self._taken, None):
                with suppress(MemscopeError):
                    if start := self._layout.static_data.value(self._view.read, [vtable]):
                        self._places.append((start, vtable))
            self._taken = len(self._by_vtable)
            self._places.sort()
        first, last = (
            bisect_right(self._places, at, key=lambda place: place[0]) for at in (addresses[0], addresses[-1])
        )
        return [
            (start, self._by_vtable[vtable])
            for start, vtable in self._places[max(first - 1, 0) : last]
            if addresses.start - start < _FARTHEST
        ]
