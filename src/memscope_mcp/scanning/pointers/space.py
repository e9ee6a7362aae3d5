"""Numbers the addresses that matter without the gaps between them. Such a *place* mostly fits 32 bits."""

from collections.abc import Iterable

import numpy as np

from memscope_mcp.address import rounded_up
from memscope_mcp.scanning.pointers.paths import Reach
from memscope_mcp.scanning.storage import Array
from memscope_mcp.scanning.words import round_down
from memscope_mcp.target.spans import Span, merged

_PIECE_BITS = 16
_PIECES = 1 << 16  # as many as 32 bits can address


class Space:
    """The places of some spans, and of the addresses from which an offset can reach them."""

    grain = 8  # the spans are rounded to this, so that a place is aligned as its address is

    def __init__(self, spans: Iterable[Span], reach: Reach) -> None:
        # With room around each span, an offset never leads from one span into the next.
        widened = [Span(max(start - reach.max_offset, 0), end - reach.min_offset) for start, end in spans]
        self._lowest = max(min(span.start for span in widened), 1)
        self._end = max(span.end for span in widened)
        rounded = merged(Span(round_down(start, self.grain), rounded_up(end, self.grain)) for start, end in widened)
        self._starts, self._ends = np.array(rounded, np.int64).T.copy()
        sizes = self._ends - self._starts
        self._bases = np.cumsum(sizes) - sizes
        self._gaps = self._starts - self._bases  # how much is left out before each span
        self.size = int(sizes.sum())
        self.dtype = np.dtype(np.uint32 if self.size + reach.max_offset < 1 << 32 else np.int64)

    def places(self, addresses: Array) -> Array:
        """Return the place of each address. One in a gap gets the place that follows the gap."""
        index = np.maximum(np.searchsorted(self._starts, addresses, "right") - 1, 0)
        inside = np.clip(addresses, self._starts[index], self._ends[index]) - self._starts[index]
        return (inside + self._bases[index]).astype(self.dtype)

    def edges(self, spans: Iterable[Span]) -> Array:
        """Return the places where these spans start and end, as `is_inside` takes them."""
        return self.places(np.array(merged(spans), np.int64).reshape(-1))

    def addresses(self, places: Array) -> Array:
        index = np.searchsorted(self._bases, places, "right") - 1
        return places - self._bases[index] + self._starts[index]

    def pointers_among(self, words: Array) -> tuple[Array, Array]:
        """Return the indices of the words that lead into the space, and the places that they lead to."""
        indices = np.flatnonzero(self._are_plausible(words))
        values = words.take(indices)
        span = self._starts.searchsorted(values, "right")
        span -= 1
        is_pointer = values < self._ends.take(span)
        values -= self._gaps.take(span)
        return indices[is_pointer], values.astype(self.dtype)[is_pointer]

    def _are_plausible(self, words: Array) -> Array:
        """Return which of the words could be pointers.

        Null is no pointer, and nor is a word with all bits set, however near to them the space comes.
        """
        are_plausible: Array = words >= self._lowest
        are_plausible &= words < min(self._end, np.iinfo(words.dtype).max)
        return are_plausible


class TabledSpace(Space):
    """For 32-bit words. Far more of those are plausible, and a table of all 64 KiB pieces is quicker than a search."""

    grain = 1 << _PIECE_BITS

    def __init__(self, spans: Iterable[Span], reach: Reach) -> None:
        super().__init__(spans, reach)
        pieces = np.arange(_PIECES, dtype=np.int64) << _PIECE_BITS
        self._has_piece = is_inside(np.column_stack([self._starts, self._ends]).reshape(-1), pieces)
        self._gaps_before = (pieces - self.places(pieces)).astype(np.uint32)

    def pointers_among(self, words: Array) -> tuple[Array, Array]:
        are_pointers = self._are_plausible(words)
        are_pointers &= self._has_piece.take(words >> _PIECE_BITS)
        indices = np.flatnonzero(are_pointers)
        values = words.take(indices)
        values -= self._gaps_before.take(values >> _PIECE_BITS)
        return indices, values.astype(self.dtype, copy=False)


SPACE_BY_WORD_SIZE = {8: Space, 4: TabledSpace}


def is_inside(edges: Array, places: Array) -> Array:
    """Return whether each place is in one of the spans, which it is if an odd number of edges come before it."""
    return np.searchsorted(edges, places, "right") & 1 == 1
