"""One module's names, by offset and by spelling."""

import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from heapq import merge
from itertools import chain, groupby, product

from memscope_mcp.address import hex_address, spell_symbol
from memscope_mcp.errors import suggestion
from memscope_mcp.formats.image import Export
from memscope_mcp.program.names.clues import ONLY_OWN_WORDS, Clues, clues_of_glob, clues_of_name
from memscope_mcp.program.names.folding import distinct_functions
from memscope_mcp.program.names.name_index import MANY_ROWS, NameIndex
from memscope_mcp.program.names.shortening import LONGEST_SHORT_NAME, shortened
from memscope_mcp.program.names.symbol import Symbol, SymbolKind

_WITH_OFFSET = re.compile(r"(.+)@0x([0-9A-Fa-f]+)")
_OR = " | "
_NAMES_SHOWN, _LONGEST_LIST = 3, 200
_MOST_KEPT = 10_000  # answers to searches
_SEARCHES_BEFORE_AN_INDEX = 32
_RANKS = {kind: rank for rank, kind in enumerate(SymbolKind)}


class _Spellings:
    """What each spelling of some symbols' names means."""

    def __init__(self, symbols: Iterable[Symbol]) -> None:
        self.offsets: dict[str, set[int]] = {}  # by the spelling without its spaces
        self.exported: dict[str, int] = {}  # an export's exact name means that export, whatever else has the name
        marked: dict[str, set[int]] = {}
        for symbol in symbols:
            linked_as = symbol.unmarked or symbol.raw
            for name in {symbol.name, symbol.with_parameters, linked_as, symbol.signature or linked_as}:
                self.offsets.setdefault(_tight(name), set()).add(symbol.offset)
            if symbol.unmarked:
                marked.setdefault(_tight(symbol.raw), set()).add(symbol.offset)
            if symbol.is_export:
                self.exported[symbol.raw] = symbol.offset
        # `_exit` means the function that C calls so, and not `exit`, to which the compiler gave that name.
        for name, offsets in marked.items():
            self.offsets.setdefault(name, offsets)

    def offsets_of(self, name: str) -> set[int]:
        return self.offsets.get(_tight(name), set())


class SymbolTable:
    """Decodes and demangles only the names that a question may be about."""

    def __init__(self, sources: list[NameIndex], problems: list[str], undecided: list[Export]) -> None:
        self.problems = problems  # why there may be fewer names than there could be
        self.undecided = undecided  # indirect functions whose implementation was unknown when the table was made
        self._sources = sources
        self._by_offset: dict[int, list[Symbol]] = {}
        self._plainest: dict[int, Symbol] = {}
        self._by_name: dict[str, _Spellings] = {}
        self._functions: dict[int, list[Symbol]] = {}
        self._labels: dict[int, str] = {}

    # By offset

    def all_at(self, offset: int) -> list[Symbol]:
        """Return the symbols at an offset, the plainest first."""
        if offset not in self._by_offset:
            self._by_offset[offset] = _in_order([row for source in self._sources for row in source.at(offset)])
        return self._by_offset[offset]

    def exactly_at(self, offset: int) -> Symbol | None:
        """Return the plainest symbol at an offset, with the largest size that any there has."""
        if offset not in self._plainest:
            if not (symbols := self.all_at(offset)):
                return None
            size = max([symbol.size for symbol in symbols])
            self._plainest[offset] = symbols[0] if symbols[0].size == size else symbols[0]._replace(size=size)
        return self._plainest[offset]

    def preceding(self, offset: int) -> Symbol | None:
        """Return the last symbol at or before `offset`."""
        offsets = self._offsets
        for index in range(bisect_right(offsets, offset) - 1, -1, -1):
            if symbol := self.exactly_at(offsets[index]):
                return symbol
        return None

    def next_offset(self, offset: int, limit: int) -> int:
        """Return the first place after `offset` at which there may be a symbol, or `limit` if that is less."""
        index = bisect_right(self._offsets, offset)
        return min(self._offsets[index], limit) if index < len(self._offsets) else limit

    @cached_property
    def _offsets(self) -> list[int]:
        """The rising offsets of all rows, of which some may be of no use."""
        return sorted(chain.from_iterable(source.offsets for source in self._sources))

    def functions_at(self, offset: int) -> list[Symbol]:
        """Return one symbol for each function whose code this is: several, where a linker has folded them."""
        if offset not in self._functions:
            own = [row for row in self.all_at(offset) if row.kind in (SymbolKind.EXPORT, SymbolKind.FILE)]
            self._functions[offset] = distinct_functions(own) if len(own) > 1 else own
        return self._functions[offset]

    def names_at(self, offset: int) -> list[str]:
        """Return the names of the functions at an offset. Overloads have their parameters."""
        functions = self.functions_at(offset)
        counts = Counter(row.name for row in functions)
        return [row.name if counts[row.name] == 1 else row.with_parameters for row in functions]

    # By name

    def candidates(self, glob: str = "*") -> Iterator[Symbol]:
        """Yield, by rising offset, all symbols that a glob can fit in any spelling and any case, and some others."""
        fitting = [source.offsets_fitting(clues) for clues, source in product(clues_of_glob(glob), self._sources)]
        for offset, _ in groupby(merge(*fitting)):
            yield from self.all_at(offset)

    def offsets_named(self, name: str) -> set[int]:
        """Return the places that a name can mean. It may also be any label that this table gave."""
        if found := self._spellings_like(name).offsets_of(name) or self._offsets_labelled(name):
            return found
        # Words that were written without the space between them are not found by a search.
        return self._all_spellings.offsets_of(name) if "(" in name or "<" in name else set()

    def suggestion(self, name: str) -> str:
        """Return a sentence that offers the nearest name. In a large table, one half of the name must be right."""
        middle = len(name) // 2
        is_large = sum(map(len, self._sources)) > MANY_ROWS
        globs = (f"{name[:middle]}*", f"*{name[middle:]}") if is_large else ("*",)
        rows = chain.from_iterable(map(self.candidates, globs))
        return suggestion(name, (row.name for row in rows if abs(len(row.name) - len(name)) < 3))

    def _offsets_labelled(self, label: str) -> set[int]:
        first, is_list, _ = label.partition(_OR)
        if is_list:
            symbols = filter(None, map(self.exactly_at, self.offsets_named(first)))
            if found := {row.offset for row in symbols if label in (self.code_label(row), self.short_label(row))}:
                return found
        if parts := name_and_offset(label):
            name, offset = parts
            alike = self.all_at(offset)
            if _Spellings(alike).offsets_of(name) or any(shortened(row.name) == name for row in alike):
                return {offset}
        return set()

    def _spellings_like(self, name: str) -> _Spellings:
        """Return the spellings of some symbols, among which are all that have this name."""
        if not (spellings := self._by_name.get(name)):
            is_worth_an_index = (
                len(self._by_name) > _SEARCHES_BEFORE_AN_INDEX and name.isidentifier() and name.isascii()
            )
            spellings = self._by_identifier(name) if is_worth_an_index else self._by_clues(name)
            if len(self._by_name) >= _MOST_KEPT:
                self._by_name.clear()
            self._by_name[name] = spellings
        return spellings

    def _by_identifier(self, name: str) -> _Spellings:
        symbols: list[Symbol] = []
        for source in self._sources:
            found = source.symbols_like_identifier(name)
            symbols += source.symbols_like(clues_of_name(name)) if found is None else found
        return _Spellings(_in_order(symbols))

    def _by_clues(self, name: str) -> _Spellings:
        clues = clues_of_name(name)
        if not clues.fits:
            return self._all_spellings
        with_suffix = [source for source in self._sources if source.suffix and name.endswith(source.suffix)]
        if clues is ONLY_OWN_WORDS and not with_suffix:
            return self._with_only_own_words
        return _fitting(with_suffix or self._sources, clues)

    @cached_property
    def _with_only_own_words(self) -> _Spellings:
        return _fitting(self._sources, ONLY_OWN_WORDS)

    @cached_property
    def _all_spellings(self) -> _Spellings:
        return _Spellings(self.candidates())

    # Labels

    def label(self, symbol: Symbol) -> str:
        """Return the shortest name that means this symbol alone."""
        for name in (symbol.name, symbol.with_parameters, symbol.raw):
            if self._means_only(name, symbol):
                return name
        return with_offset(symbol.name, symbol.offset)

    def code_label(self, symbol: Symbol) -> str:
        """Return the `label`, or for the code of several functions a list: `a | b | c | 5 more`."""
        if symbol.offset not in self._labels:
            self._labels[symbol.offset] = self._one_or_a_list(symbol, self.label)
        return self._labels[symbol.offset]

    def short_label(self, symbol: Symbol) -> str:
        """Like `code_label`, but never mangled, and with `...` in the brackets of a long name."""
        return self._one_or_a_list(symbol, self._short_name)

    def _short_name(self, symbol: Symbol) -> str:
        for name in (symbol.name, symbol.with_parameters):
            if len(name) <= LONGEST_SHORT_NAME and self._means_only(name, symbol):
                return name
        return with_offset(shortened(symbol.name), symbol.offset)

    def _means_only(self, name: str, symbol: Symbol) -> bool:
        spellings = self._spellings_like(symbol.name)  # its other spellings have the same words, and more
        means_it = spellings.exported.get(name) == symbol.offset or spellings.offsets_of(name) == {symbol.offset}
        return means_it and spell_symbol(name) is not None

    def _one_or_a_list(self, symbol: Symbol, label: Callable[[Symbol], str]) -> str:
        if len(functions := self.functions_at(symbol.offset)) < 2:
            return label(symbol)
        first, others = functions[0], self.names_at(symbol.offset)[1:]
        shown = [first.raw if _OR in first.with_parameters else label(first)]
        for name in others[: _NAMES_SHOWN - 1]:
            if spell_symbol(name) and sum(map(len, shown)) + len(name) <= _LONGEST_LIST:
                shown.append(name)
        hidden = 1 + len(others) - len(shown)
        return _OR.join([*shown, f"{hidden} more"] if hidden else shown)


def with_offset(name: str, offset: int) -> str:
    """Return the label that tells one of several places with the same name by its offset in the module."""
    return f"{name}@{hex_address(offset)}"


def name_and_offset(label: str) -> tuple[str, int] | None:
    """Return what `with_offset` made a label from, or None for another label."""
    match = _WITH_OFFSET.fullmatch(label)
    return (match[1], int(match[2], 16)) if match else None


def _fitting(sources: list[NameIndex], clues: Clues) -> _Spellings:
    return _Spellings(_in_order([row for source in sources for row in source.symbols_like(clues)]))


def _in_order(symbols: list[Symbol]) -> list[Symbol]:
    return sorted(symbols, key=_order) if len(symbols) > 1 else symbols


def _order(symbol: Symbol) -> tuple[int, int, bool, int, str, str]:
    """Return a key that sorts the plainest of one place's names first: `malloc`, not `__libc_malloc`."""
    name = symbol.name
    return symbol.offset, _RANKS[symbol.kind], name.startswith("_"), len(name), name, symbol.with_parameters


def spelled(label: str) -> str:
    """Return a label as an address expression takes it after `module!`."""
    return spell_symbol(label) or label


def _tight(name: str) -> str:
    return name.replace(" ", "")
