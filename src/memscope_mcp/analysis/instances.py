"""Finds a class's objects by their pointers to its vtable."""

import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any

import numpy as np

from memscope_mcp.analysis.classes import ModulePointers, vtables_by_chunk
from memscope_mcp.cancel import Token
from memscope_mcp.errors import Code, MemscopeError, quoted, suggestion
from memscope_mcp.program.program import Program
from memscope_mcp.program.rtti import NO_CLASS, Rtti, Vtable
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.sets import ResultSet, Status
from memscope_mcp.scanning.storage import Array, Storage, Stored
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.target.memory import read_prefix

_OFFERED = 3
_ROW_SIZE = 2 * np.dtype(np.int64).itemsize


class ObjectSet(ResultSet):
    kind = "objects"

    def __init__(
        self, description: str, found: Stored, names: Mapping[int, str], offsets: Mapping[int, int], status: Status
    ) -> None:
        """`found` has two numbers for each: where the pointer to its vtable is, and that pointer.

        By that pointer, `names` has the class, and `offsets` the pointer's place in the object unless that is 0.
        """
        super().__init__(description, found.size // _ROW_SIZE, status)
        self._found = found
        self._names = names
        self._offsets = offsets

    def stored(self) -> Iterator[Stored]:
        yield self._found

    def rows(self, program: Program, offset: int, limit: int) -> list[dict[str, Any]]:
        rows, stacks, pointer = [], program.stacks(), program.arch.pointer
        for slot, table in self._found.load().reshape(-1, 2)[offset : offset + limit].tolist():
            address = slot - self._offsets.get(table, 0)
            rows.append(
                {
                    "address": address,
                    "at": program.symbols.describe(address),
                    "class": self._names[table],
                    "on_stack": any(start <= slot < end for start, end in stacks) or None,
                    "gone": read_prefix(program.memory, slot, pointer.size) != pointer.pack(table) or None,
                }
            )
        return rows


class InstanceSearch:
    """One pass learns which classes have objects at all, and a second finds those of the wanted ones."""

    def __init__(self, program: Program, workers: Workers, token: Token) -> None:
        self._program = program
        self._token = token
        self._words = WritableWords(program, workers, token)
        self._pointers = ModulePointers(program)

    def run(self, name: str, storage: Storage, *, derived: bool) -> ObjectSet:
        """Return the set, or raise `NOT_FOUND` if no module has such a class."""
        rtti = Rtti(self._program)
        wanted: dict[int, Vtable] = {}
        live: list[Vtable] = []
        for table in self._module_pointers():
            if self._must_stop():
                break
            if vtable := rtti.vtable(table):
                live.append(vtable)
                names = [vtable.name, *rtti.bases(vtable)] if derived else [vtable.name]
                if any(fits(each, name) for each in names):
                    wanted[table] = vtable
        is_partial_dump = self._program.dump and self._words.status.read_gaps_detected
        if not wanted and not is_partial_dump:  # which may lack the class, as its status says
            self._require_class(name, rtti, live)
        wanted = _one_for_each_object(wanted)
        tables = np.array(sorted(wanted), self._words.dtype)
        parts = self._words.map(partial(holders, tables)) if wanted else []
        self._program.check_alive()
        found = np.concatenate([np.empty(0, np.int64), *parts])
        classes = {table: vtable.name for table, vtable in wanted.items()}
        offsets = {table: vtable.offset for table, vtable in wanted.items()}
        return ObjectSet(f"objects of {name}", storage.keep(found), classes, offsets, self._words.status)

    def _require_class(self, name: str, rtti: Rtti, live: list[Vtable]) -> None:
        """Raise `NOT_FOUND` if no module defines such a class. A search that is stopped only says so in its status."""
        known: set[str] = set()
        for vtables in chain([live], vtables_by_chunk(self._program, rtti)):
            names: set[str] = set()
            for vtable in vtables:
                names.update([vtable.name, *rtti.bases(vtable)])
            if self._must_stop() or any(fits(each, name) for each in names - known):
                return
            known |= names
        self._program.check_alive()
        detail = f"None of the {len(known)} classes in the loaded modules is {quoted(name)}.{_nearest(name, known)}"
        raise MemscopeError(Code.NOT_FOUND, detail, hint=NO_CLASS)

    def _must_stop(self) -> bool:
        if reason := self._token.stop_reason():
            self._words.status = Status(str(reason)).after(self._words.status)
        return bool(reason)

    def _module_pointers(self) -> list[int]:
        """Return each address inside a module that writable memory holds, in order."""
        found: set[int] = set()
        for values in self._words.map(lambda _, words: np.unique(words[self._pointers.indices_in(words)])):
            found.update(values.tolist())
        return sorted(found)


def holders(tables: Array, address: int, words: Array) -> Array:
    """Return the address and the value of each word that is one of the sorted `tables`, in one flat array."""
    indices = np.flatnonzero((words >= tables[0]) & (words <= tables[-1]))
    indices = indices[np.isin(words[indices], tables)]
    return np.column_stack([address + words.itemsize * indices, words[indices]]).reshape(-1)


def fits(class_name: str, wanted: str) -> bool:
    """Return whether a class has the wanted name, which may lack its namespaces and have `*` and `?`."""
    name, pattern = (re.sub(r"\b(?:class|struct) | ", "", text) for text in (class_name, wanted))
    pattern = pattern.replace("[", "[[]")
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*::{pattern}")


def _nearest(wanted: str, classes: set[str]) -> str:
    """Offer the classes that are spelled much like `wanted`, or else those that have it in their names."""
    spellings = set(classes)
    for name in classes:
        template, bracket, _ = name.partition("<")
        spellings.add(template.rpartition("::")[2] + ("<*>" if bracket else ""))
    if offer := suggestion(wanted, sorted(spellings), count=_OFFERED):
        return offer
    part = wanted.strip("*").casefold()
    longer = sorted((name for name in classes if part in name.casefold()), key=lambda name: (len(name), name))
    return f" Did you mean {' or '.join(map(quoted, longer[:_OFFERED]))}?" if longer else ""


def _one_for_each_object(vtables: dict[int, Vtable]) -> dict[int, Vtable]:
    """Keep each class's first vtable, of the several that its bases give it. Only MSVC's can be past offset 0."""
    first: dict[str, int] = {}
    for vtable in vtables.values():
        first[vtable.name] = min(first.get(vtable.name, vtable.offset), vtable.offset) if vtable.is_msvc else 0
    return {table: vtable for table, vtable in vtables.items() if vtable.offset == first[vtable.name]}
