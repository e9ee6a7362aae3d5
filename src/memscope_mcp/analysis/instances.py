"""Finds a class's objects by their pointers to its vtable."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import numpy as np

from memscope_mcp.analysis.rtti import Rtti, Vtable
from memscope_mcp.cancel import Token
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.sets import ResultSet, Status
from memscope_mcp.scanning.storage import Array, Storage, Stored
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.session.lease import Lease
from memscope_mcp.target import read_prefix


class ObjectSet(ResultSet):
    kind = "objects"

    def __init__(self, description: str, found: Stored, vtables: dict[int, Vtable], status: Status) -> None:
        """`found` has two numbers for each: where the pointer to its vtable is, and that pointer."""
        super().__init__(description, found.size // 16, status)
        self._found = found
        self._vtables = vtables

    def stored(self) -> Iterator[Stored]:
        yield self._found

    def rows(self, lease: Lease, offset: int, limit: int) -> list[dict[str, Any]]:
        rows, stacks = [], lease.target.stacks()
        for slot, table in self._found.load().reshape(-1, 2)[offset : offset + limit].tolist():
            address = slot - self._vtables[table].offset
            rows.append(
                {
                    "address": address,
                    "at": lease.symbols.describe(address),
                    "class": self._vtables[table].name,
                    "on_stack": any(start <= slot < end for start, end in stacks) or None,
                    "gone": read_prefix(lease.target, slot, 8) != table.to_bytes(8, "little") or None,
                }
            )
        return rows


class InstanceSearch:
    """One pass learns which classes have objects at all, and a second finds those of the wanted ones."""

    def __init__(self, lease: Lease, workers: Workers, token: Token) -> None:
        self.live_classes: set[str] = set()
        self._lease = lease
        self._token = token
        self._words = WritableWords(lease.target, workers, token)
        modules = lease.modules.ordered_by_base
        self._edges = np.array([edge for row in modules for edge in (row.base, row.end_exclusive)] or [0, 0], np.int64)

    def run(self, name: str, storage: Storage, *, derived: bool) -> ObjectSet:
        rtti, wanted = Rtti(self._lease.target, self._lease.modules), {}
        for table in sorted({value for values in self._words.map(self._module_pointers) for value in values.tolist()}):
            if reason := self._token.stop_reason():
                self._words.status = Status(str(reason)).after(self._words.status)
                break
            if vtable := rtti.vtable(table):
                self.live_classes.add(vtable.name)
                if any(fits(each, name) for each in (vtable.name, *(rtti.bases(vtable) if derived else ()))):
                    wanted[table] = vtable
        wanted = _one_for_each_object(wanted)
        tables = np.array(sorted(wanted), np.int64)
        parts = self._words.map(partial(_holders, tables)) if wanted else []
        self._lease.check_alive()
        found = np.concatenate([np.empty(0, np.int64), *parts])
        return ObjectSet(f"objects of {name}", storage.keep(found), wanted, self._words.status)

    def _module_pointers(self, _address: int, words: Array) -> Array:
        words = words[np.flatnonzero((words >= self._edges[0]) & (words < self._edges[-1]))]
        return np.unique(words[(np.searchsorted(self._edges, words, "right") & 1 == 1) & (words & 7 == 0)])


def _holders(tables: Array, address: int, words: Array) -> Array:
    indices = np.flatnonzero((words >= tables[0]) & (words <= tables[-1]))
    indices = indices[np.isin(words[indices], tables)]
    return np.column_stack([address + 8 * indices, words[indices]]).reshape(-1)


def fits(class_name: str, wanted: str) -> bool:
    """Namespaces may be left out, and `*` and `?` are wildcards."""
    name, pattern = (re.sub(r"\b(?:class|struct) | ", "", text) for text in (class_name, wanted))
    pattern = pattern.replace("[", "[[]")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*::{pattern}")


def _one_for_each_object(vtables: dict[int, Vtable]) -> dict[int, Vtable]:
    """An object with several bases has several vtables. Only with MSVC can the first be at another offset than 0."""
    first: dict[str, int] = {}
    for vtable in vtables.values():
        first[vtable.name] = min(first.get(vtable.name, vtable.offset), vtable.offset) if vtable.is_msvc else 0
    return {table: vtable for table, vtable in vtables.items() if vtable.offset == first[vtable.name]}
