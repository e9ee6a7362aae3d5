"""The data of a runtime's module, in which a search looks for variables that are not exported."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np

from memscope_mcp._contrib.managed.heap import Numbers
from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp.plugins.runtime import Module, TargetView

_PIECE = 1 << 20


class _Piece(NamedTuple):
    start: int
    words: Numbers
    is_writable: bool


class ModuleData:
    """A copy of a module's data, as words. It serves one search."""

    def __init__(self, view: TargetView, module: Module, limit: TimeLimit) -> None:
        self._view = view
        self._module = module
        self._width = view.pointer_size
        self._limit = limit

    def holds(self, address: int) -> bool:
        return self._module.base <= address < self._module.end_exclusive

    def values_among_repeats(self, slots: int) -> Iterator[int]:
        """Yield what else may be in a table of so many slots, of which a quarter or more hold one pointer."""
        places, values = self._variables
        different, counts = np.unique(values, return_counts=True)
        for repeated in self._tried(different[counts >= slots // 4]):
            if not self.holds(repeated) and self._view.read_some(repeated, 1):
                own = places[values == repeated]
                is_near = np.abs(places - own[len(own) // 2]) < slots * self._width
                yield from self._tried(np.unique(values[is_near & (values != repeated)]))

    def _tried(self, candidates: Numbers) -> Iterator[int]:
        return self._limit.over(candidates.tolist())

    def _places_of(self, value: int) -> Iterator[int]:
        for piece in self._pieces:
            yield from self._tried(piece.start + self._width * np.flatnonzero(piece.words == value))

    @cached_property
    def _variables(self) -> tuple[Numbers, Numbers]:
        """The places and the values of the writable words that are not zero."""
        places: list[Numbers] = [np.empty(0, np.int64)]
        values: list[Numbers] = [np.empty(0, f"<u{self._width}")]
        for piece in self._pieces:
            if piece.is_writable:
                indices = np.flatnonzero(piece.words)
                places.append(piece.start + self._width * indices)
                values.append(piece.words[indices])
        return np.concatenate(places), np.concatenate(values).astype(np.int64)

    @cached_property
    def _pieces(self) -> list[_Piece]:
        pieces = []
        for region in self._view.regions(self._module.base, self._module.end_exclusive):
            if region.readable and (region.writable or not region.executable):
                for start in self._limit.over(range(region.start, region.end, _PIECE)):
                    data = self._view.read_some(start, min(_PIECE, region.end - start))
                    words = np.frombuffer(data, f"<u{self._width}", len(data) // self._width)
                    pieces.append(_Piece(start, words, region.writable))
        return pieces
