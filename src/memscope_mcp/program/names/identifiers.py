"""Finds the rows for a C name at once, in a table from which thousands of places are named."""

import re
from collections.abc import Sequence

_WORD = re.compile(r"\w+")
_MAY_BE_MANGLED = re.compile(r"\?|(?<![^\W_])_[ZR]")  # a 32-bit name has a mark before it


class Identifiers:
    """Each row has a name in `names`, which a zero ends."""

    def __init__(self, names: str, name_starts: Sequence[int]) -> None:
        self._rows: dict[str, list[int]] = {}  # by each word, without the `_` that a 32-bit compiler puts before it
        mangled = []
        for row, start in enumerate(name_starts):
            name = names[start : names.find("\0", start)].rstrip()
            if name.isidentifier() and "_Z" not in name and "_R" not in name:
                self._rows.setdefault(name.lstrip("_"), []).append(row)
            elif _MAY_BE_MANGLED.search(name):
                mangled.append(name)
            else:
                for word in {word.lstrip("_") for word in _WORD.findall(name)}:
                    self._rows.setdefault(word, []).append(row)
        self._mangled = " ".join(mangled)

    def rows_like(self, identifier: str) -> list[int] | None:
        """Return some rows, among which are all with that name, or None if a mangled name may be one of them."""
        word = identifier.lstrip("_")
        return None if word in self._mangled else self._rows.get(word, [])
