"""Finds the rows whose names have some words, in a table of many megabytes."""

from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np

_FRAGMENT = 4
_SHORTEST_INDEXED = 2 * _FRAGMENT - 1
_PLACE_BITS = 32
_SEARCHES_BEFORE_AN_INDEX = 2
_FEW_NAMES = 64  # to go through them takes less time than a search for one more word
_WORDS_KEPT = 256


def rising_order(numbers: Sequence[int], origin: int = 0) -> tuple[Sequence[int], Sequence[int]]:
    """Return the rows by their rising numbers, and those numbers less `origin`. Equal ones keep their order."""
    of_row = (np.asarray(numbers, np.uint64) - np.uint64(origin)).view(np.int64)
    rows = of_row.argsort(kind="stable")
    return rows.data, of_row[rows].data


class BulkSearch:
    """Each row has a name in `names`, which a zero ends. A linker stores one that is the end of another only once."""

    def __init__(self, names: bytes, name_starts: Sequence[int]) -> None:
        self._lower = names.lower()
        self._bytes = np.frombuffer(self._lower, np.uint8)
        self._ends = np.flatnonzero(self._bytes == 0)  # a name's number is that of its end
        starts = np.asarray(name_starts, np.int64)
        self._rows = starts.argsort()
        self._first_rows = np.append(0, starts[self._rows].searchsorted(self._ends, "right"))  # by name, in `_rows`
        self._searches = 0
        self._last_rare = "\0", np.empty(0, np.int64)  # a word that few names have, and those names
        self._names_with = lru_cache(_WORDS_KEPT)(self._search)

    def rows_with(self, words: list[str]) -> list[int]:
        """Return some rows, among which are all that have the words in any case."""
        longest, *others = sorted(words, key=len, reverse=True)
        # Each name that a narrow search has found is then looked for in full, to see whether it is the only one.
        rare_word, names = self._last_rare
        if not any(rare_word in word for word in words):
            names = self._names_with(longest)
            if len(names) <= _FEW_NAMES:
                self._last_rare = longest, names
        for word in others:
            if len(names) > _FEW_NAMES:
                names = np.intersect1d(names, self._names_with(word), assume_unique=True)
        firsts = self._first_rows[names]
        counts = self._first_rows[names + 1] - firsts
        rows: list[int] = self._rows[
            np.repeat(firsts - counts.cumsum() + counts, counts) + np.arange(counts.sum())
        ].tolist()
        return rows

    def _search(self, text: str) -> np.ndarray:
        """Return the numbers of the names that have a word."""
        word = text.encode()
        self._searches += 1
        is_indexed = self._searches > _SEARCHES_BEFORE_AN_INDEX and len(word) >= _SHORTEST_INDEXED
        places = self._places_by_index(word) if is_indexed else self._places_by_scan(word)
        places = places[(places >= 0) & (places <= len(self._bytes) - len(word))]
        # A view with every run of that many bytes, which copies none.
        runs = np.ndarray(max(len(self._bytes) - len(word) + 1, 0), f"S{len(word)}", self._lower, strides=(1,))
        names = self._ends.searchsorted(np.sort(places[runs[places] == word]))
        names = names[names < len(self._ends)]
        return names[np.diff(names, prepend=-1) > 0]

    def _places_by_scan(self, word: bytes) -> np.ndarray:
        """Return the places at which the word's last bytes fit."""
        size = max(size for size in (1, 2, 4, 8) if size <= len(word))
        wanted, found = int.from_bytes(word[-size:], "little"), []
        for phase in range(size):
            numbers = np.frombuffer(self._lower, f"<u{size}", (len(self._lower) - phase) // size, phase)
            found.append(np.flatnonzero(numbers == wanted) * size + (phase + size - len(word)))
        return np.concatenate(found)

    def _places_by_index(self, word: bytes) -> np.ndarray:
        """Return where a fragment fits: the rarest, for each way in which the word can lie across them."""
        keys, places = self._index
        fragments = np.ndarray(len(word) - _FRAGMENT + 1, "<u4", word, strides=(1,))
        lowest = fragments.astype(np.uint64) << np.uint64(_PLACE_BITS)
        firsts, ends = keys.searchsorted(lowest), keys.searchsorted(lowest + np.uint64(1 << _PLACE_BITS))
        counts, found = (ends - firsts).tolist(), []
        for phase in range(_FRAGMENT):
            rarest = min(range(phase, len(counts), _FRAGMENT), key=counts.__getitem__)
            found.append(places[firsts[rarest] : ends[rarest]].astype(np.int64) - rarest)
        return np.concatenate(found)

    @cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """The text cut into fragments and sorted, with the place of each. A long word covers a whole one."""
        count = len(self._lower) // _FRAGMENT
        pairs = np.empty((count, 2), "<u4")  # as one number, a fragment is the high half, and its place the low one
        pairs[:, 0] = np.arange(0, count * _FRAGMENT, _FRAGMENT, dtype="<u4")
        pairs[:, 1] = np.frombuffer(self._lower, "<u4", count)
        keys = pairs.view("<u8").ravel()
        keys.sort()
        return keys, pairs[:, 0]
