"""Tells the functions that share one body, as when a linker has folded them, from other spellings of one function."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from memscope_mcp.program.names.symbol import Symbol

_INNERMOST_BRACKETS = re.compile(r"<[^<>]*>|`[^`']*'|\[abi:\w+\]|::h[0-9a-f]{16}\Z")
# What C libraries and compilers add to a name to make an alias of it
_ALIAS_MARKS = re.compile(r"\A_+(?:(?:GI|EI|libc)_+)*|(?<=_IO_)new_|(?<!f)64(?=_|\Z)|\.(?:localalias|lto_priv)[.\d]*\Z")
_FLOAT_TYPES = {"f32": "f", "f32x": "", "f64": "", "f64x": "l"}  # `sinf32` is `sinf`
_FLOAT_TYPE = re.compile(r"f(?:32|64)x?\Z")
_MOST_WORDS = 12


class _Spellings(NamedTuple):
    """Symbols by their stems."""

    mangled: dict[str, Symbol]
    plain: dict[str, Symbol]


def distinct_functions(symbols: list[Symbol]) -> list[Symbol]:
    """Return one symbol for each function, in the given order. All of them have one address."""
    if len({(symbol.name, symbol.with_parameters, symbol.signature) for symbol in symbols}) == 1:
        return symbols[:1]  # as when both the exports and a file of symbols have it
    exported = {symbol.name for symbol in symbols if symbol.is_export and not symbol.is_old}
    old = {symbol.name for symbol in symbols if symbol.is_old} - exported
    current = [symbol for symbol in symbols if symbol.name not in old] or symbols
    stems = {_stem(symbol.name) for symbol in current}
    # A PDB has most C++ functions twice, mangled and plain, and the two spell templates and scopes differently.
    by_last_word: dict[str, _Spellings] = {}
    for symbol in current:
        if stems.isdisjoint(_public_names(symbol.name)):
            spellings = by_last_word.setdefault(_last_word(_stem(symbol.name)), _Spellings({}, {}))
            of_its_kind = spellings.mangled if symbol.signature else spellings.plain
            of_its_kind.setdefault(_stem(symbol.with_parameters), symbol)
    kept: set[Symbol] = set()
    for mangled, plain in by_last_word.values():
        kept.update(mangled.values() if len(mangled) >= len(plain) else plain.values())
    return [symbol for symbol in dict.fromkeys(current) if symbol in kept]


@lru_cache(64)  # each name at an address is asked about several times
def _stem(name: str) -> str:
    """Return what a name and its aliases share: `open` for `open64` and `__libc_open`, `NtClose` for `ZwClose`."""
    name = _FLOAT_TYPE.sub(lambda match: _FLOAT_TYPES[match[0]], _ALIAS_MARKS.sub("", name))
    return "Nt" + name[2:] if name.startswith("Zw") else name


def _public_names(name: str) -> Iterator[str]:
    """Yield the parts of a reserved name, which may only implement one of them: `memcpy` for `__memcpy_sse2`."""
    if name.startswith("_") and name.isidentifier():
        words = _stem(name).split("_")
        for first, end in combinations(range(min(len(words), _MOST_WORDS) + 1), 2):
            if end - first < len(words):
                yield "_".join(words[first:end])


def _last_word(name: str) -> str:
    """Return what a mangled name and its plain twin have in common."""
    if name.isidentifier():
        return f"::{name}"
    name, is_operator, _ = name.partition("operator")
    while (shorter := _INNERMOST_BRACKETS.sub("", name)) != name:
        name = shorter
    return is_operator or name.rpartition("::")[2]
