"""Finds the names that have some words, in a table that is too small to be worth importing NumPy for."""

from functools import cache
from typing import NamedTuple

_SAMPLE_PIECE, _SAMPLE_RATIO = 256, 128
_BYTES_FOR_A_HIT = 500  # a search passes that many in the time that one name takes
_MOST_KEPT = 10_000  # names for one word; to go through more would take as long as a new search
_MOST_WORDS = 256  # each search goes through them


class _Hit(NamedTuple):
    start: int
    lower_name: str


class WordSearch:
    """`names` each end with a zero."""

    def __init__(self, names: bytes) -> None:
        self._lower = names.lower().decode("latin-1")  # a letter for each byte; `in` is much faster on text
        starts = range(0, len(names), _SAMPLE_PIECE * _SAMPLE_RATIO)
        self._count_in_sample = cache("".join(self._lower[start : start + _SAMPLE_PIECE] for start in starts).count)
        self._kept: dict[str, list[_Hit]] = {}

    def names_with(self, words: list[str]) -> list[_Hit]:
        """Return each name that has all the words, in any case."""
        hits = self._hits_for_one_of(words)
        for word in words:
            hits = [hit for hit in hits if word in hit.lower_name]
        return hits

    def _hits_for_one_of(self, words: list[str]) -> list[_Hit]:
        """What an earlier search found serves again if its word is a part of one of these."""
        text = " ".join(words)
        if earlier := [hits for word, hits in list(self._kept.items()) if word in text]:
            return min(earlier, key=len)
        word = min(words, key=self._effort) if len(words) > 1 else words[0]
        if len(hits := self._hits(word)) <= _MOST_KEPT and len(self._kept) < _MOST_WORDS:
            self._kept[word] = hits
        return hits

    def _effort(self, word: str) -> float:
        """Estimate a search's cost. Each name that has the word takes time, and a longer word is looked for faster."""
        return self._count_in_sample(word) * _SAMPLE_RATIO * _BYTES_FOR_A_HIT + len(self._lower) / len(word)

    def _hits(self, word: str) -> list[_Hit]:
        names, hits, end = self._lower, [], 0
        while (found := names.find(word, end)) >= 0 and (end := names.find("\0", found)) >= 0:
            start = names.rfind("\0", 0, found) + 1
            hits.append(_Hit(start, names[start:end]))
        return hits
