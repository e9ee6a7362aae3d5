"""How the hits in one chunk of memory are kept."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from memscope_mcp.scanning.storage import Array, Stored
from memscope_mcp.scanning.values.condition import dtype_of
from memscope_mcp.values.types import Scalar

# One value for all hits; or, for listed hits, an array of theirs; or, for the others, a copy of the whole chunk.
Values: TypeAlias = np.generic | Stored


class Hits(NamedTuple):
    """Those of one type. A slot is a place that could be one: all are, unless `listed` or `bitmap` picks some."""

    scalar: Scalar
    slots: range  # offsets from the block's address
    total: int
    values: Values | None = None  # None until they have been read
    earlier: Values | None = None  # what the scan before saw
    listed: Stored | None = None
    bitmap: Stored | None = None

    @classmethod
    def everywhere(cls, scalar: Scalar, slots: range, values: Values | None = None) -> "Hits":
        return cls(scalar, slots, len(slots), values, values)

    def view(self, chunk: Array) -> Array:
        """The value in each slot."""
        return np.ndarray(len(self.slots), dtype_of(self.scalar), chunk, self.slots.start, (self.slots.step,))

    def mask(self) -> Array | None:
        return np.unpackbits(self.bitmap.load(), count=len(self.slots)).view(bool) if self.bitmap else None

    def offsets(self) -> Any:
        """Those of the hits, rising: a range or an array."""
        if self.total == len(self.slots) and not self.listed:
            return self.slots
        numbers = self.listed.load() if self.listed else np.flatnonzero(self.mask())  # type: ignore[arg-type]
        return numbers.astype(np.int64) * self.slots.step + self.slots.start

    def loaded(self, values: Values | None) -> Any:
        """One number for all; or one for each hit if they are listed, and otherwise for each slot."""
        if not isinstance(values, Stored):
            return values
        return values.load() if self.listed else self.view(values.load())


class Row(NamedTuple):
    address: int
    scalar: Scalar
    value: Any
    earlier: Any


class Block(NamedTuple):
    address: int
    size: int  # the last hits may reach past it
    hits: Sequence[Hits]
    untouched: bool = False  # memory that the target has never used: it has any size, and is all zeros

    @property
    def total(self) -> int:
        return sum(hits.total for hits in self.hits)

    def stored(self) -> Iterator[Stored]:
        return (part for hits in self.hits for part in hits if isinstance(part, Stored))

    def part(self, start: int, stop: int, *, untouched: bool) -> "Block":
        """Of an untouched block."""
        parts = []
        for hits in self.hits:
            shift = start - self.address
            inside = hits.slots[bisect_left(hits.slots, shift) : bisect_left(hits.slots, stop - self.address)]
            slots = range(inside.start - shift, inside.stop - shift, inside.step)
            parts += [Hits.everywhere(hits.scalar, slots, hits.values)] if slots else []
        return Block(start, stop - start, parts, untouched)

    def rows(self, skipped: int, limit: int) -> list[Row]:
        """By address, and then in the order of the types."""
        offsets = [hits.offsets() for hits in self.hits]

        def count_before(offset: int) -> int:
            return sum(bisect_left(each, offset) for each in offsets)

        start = bisect_left(range(self.size + 1), skipped + 1, key=count_before) - 1
        skipped -= count_before(start)
        rows: list[Row] = []
        for hits, each in zip(self.hits, offsets, strict=True):
            wanted = slice(first := bisect_left(each, start), first + skipped + limit)
            chosen = np.asarray(each[wanted], np.int64)
            index = wanted if hits.listed else (chosen - hits.slots.start) // hits.slots.step
            now, before = (
                loaded[index].tolist() if np.ndim(loaded) else [loaded.item()] * len(chosen)
                for loaded in (hits.loaded(hits.values), hits.loaded(hits.earlier))
            )
            rows += map(Row, (chosen + self.address).tolist(), [hits.scalar] * len(chosen), now, before)
        return sorted(rows, key=lambda row: row.address)[skipped : skipped + limit]
