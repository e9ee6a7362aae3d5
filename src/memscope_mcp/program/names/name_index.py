"""Finds the symbols of one source by their offsets and by words in their names, and decodes only those."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import accumulate, compress
from typing import TYPE_CHECKING

from memscope_mcp.formats.image import Export
from memscope_mcp.program.names.clues import Clues, may_have_only_own_words
from memscope_mcp.program.names.identifiers import Identifiers
from memscope_mcp.program.names.symbol import Symbol
from memscope_mcp.program.names.word_search import WordSearch

if TYPE_CHECKING:
    from memscope_mcp.program.names.bulk_search import BulkSearch

MANY_ROWS = 50_000  # from here on, NumPy saves more time than its import takes
_HEAD = 14  # letters, which most names share with many others


class _Column:
    """Finds rows by a number that each has."""

    def __init__(self, numbers: Sequence[int], origin: int = 0) -> None:
        self.rows: Sequence[int]
        self.rising: Sequence[int]
        if len(numbers) > MANY_ROWS:
            from memscope_mcp.program.names.bulk_search import rising_order

            self.rows, self.rising = rising_order(numbers, origin)
        else:
            of_row = [number - origin for number in numbers] if origin else list(numbers)
            self.rows = sorted(range(len(of_row)), key=of_row.__getitem__)
            self.rising = sorted(of_row)

    def rows_between(self, first: int, last: int) -> Sequence[int]:
        start = bisect_left(self.rising, first)
        return self.rows[start : bisect_right(self.rising, last, start)]


class NameIndex:
    """Each row has a name in `names`, which a zero ends, and an address that counts from `link_base`.

    `decode` gives a row's symbol by its number, or None for a row that is of no use. It ends each name with `suffix`.
    """

    def __init__(
        self,
        names: bytes,
        name_starts: Sequence[int],
        addresses: Sequence[int],
        link_base: int,
        decode: Callable[[int], Symbol | None],
        suffix: str = "",
    ) -> None:
        self.suffix = suffix
        self._names = names
        self._name_starts = name_starts
        self._addresses = addresses
        self._link_base = link_base
        self._decode = decode
        self._symbols: dict[int, Symbol | None] = {}

    @classmethod
    def of_rows(cls, rows: list[Export], decode: Callable[[Export], Symbol | None], suffix: str = "") -> "NameIndex":
        names = [f"{row.full_name} {row.unmarked}\0".encode() for row in rows]
        starts = [0, *accumulate(map(len, names))][:-1]
        offsets = [row.offset for row in rows]
        return cls(b"".join(names), starts, offsets, 0, lambda number: decode(rows[number]), suffix)

    def __len__(self) -> int:
        return len(self._addresses)

    @property
    def offsets(self) -> Sequence[int]:
        """The rising offsets of all rows."""
        return self._by_offset.rising

    def at(self, offset: int) -> list[Symbol]:
        rows = self._by_offset.rows_between(offset, offset)
        return list(filter(None, map(self._symbol, rows))) if rows else []

    def offsets_fitting(self, clues: Clues) -> Iterator[int]:
        """Yield the rising offsets of the rows whose stored names fit. Most searches stop after the first few."""
        rows: Iterable[int] = self._by_offset.rows
        if clues.words:
            rows = filter(set(found).__contains__, rows) if (found := self._rows_with(clues.words)) else ()
        return (self._addresses[row] - self._link_base for row in self._fitting(rows, clues))

    def symbols_like(self, clues: Clues) -> list[Symbol]:
        """Return some symbols, among which are all that have the name for which the clues stand."""
        rows = self._fitting(self._rows_with(clues.words) if clues.words else self._rows_by_head(), clues)
        return list(filter(None, map(self._symbol, rows)))

    def symbols_like_identifier(self, name: str) -> list[Symbol] | None:
        """Like `symbols_like`, for a C name. It indexes the whole source, and returns None if that cannot tell."""
        rows = self._identifiers.rows_like(name) if self._identifiers else None
        return None if rows is None else list(filter(None, map(self._symbol, rows)))

    def _symbol(self, row: int) -> Symbol | None:
        if row not in self._symbols:
            self._symbols[row] = self._decode(row)
        return self._symbols[row]

    def _fitting(self, rows: Iterable[int], clues: Clues) -> Iterator[int]:
        _, fits, confirms = clues
        text, starts = self._text, self._name_starts
        for row in rows:
            stored = text[starts[row] : text.find("\0", starts[row])]
            if (not fits or fits(stored)) and (not confirms or confirms(stored)):
                yield row

    def _rows_with(self, words: list[str]) -> list[int]:
        """Return the rows whose names have the words, and the ends of those: a linker stores such a name only once."""
        if len(self) > MANY_ROWS:
            return self._bulk_search.rows_with(words)
        rows: list[int] = []
        for start, name in self._search.names_with(words):
            rows += self._by_name_start.rows_between(start, start + len(name))
        return rows

    def _rows_by_head(self) -> Iterator[int]:
        """Yield the rows whose names begin as one may that has only a demangler's own words."""
        text = self._text
        heads = (text[start : start + _HEAD] for start in self._name_starts)
        return compress(range(len(self)), map(cache(may_have_only_own_words), heads))

    @cached_property
    def _bulk_search(self) -> "BulkSearch":
        from memscope_mcp.program.names.bulk_search import BulkSearch

        return BulkSearch(self._names, self._name_starts)

    @cached_property
    def _text(self) -> str:
        return self._names.decode("latin-1")  # a letter for each byte

    @cached_property
    def _identifiers(self) -> Identifiers | None:
        is_mostly_plain = self._text.count("_Z") < len(self._name_starts) // 4
        return Identifiers(self._text, self._name_starts) if is_mostly_plain else None

    @cached_property
    def _search(self) -> WordSearch:
        return WordSearch(self._names)

    @cached_property
    def _by_offset(self) -> _Column:
        return _Column(self._addresses, self._link_base)

    @cached_property
    def _by_name_start(self) -> _Column:
        return _Column(self._name_starts)
