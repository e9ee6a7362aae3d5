"""The full names of entries, and the entries of each name."""

import re
from array import array

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.types.outline import Outline, Outliner, Scopes
from memscope_mcp.formats.dwarf.units import Entry, Unit, Units
from memscope_mcp.formats.image import malformed
from memscope_mcp.settings import MIB
from memscope_mcp.values.model import MAX_NESTING

_GCC_INTEGER = re.compile(r"\b(long long|long|short) (unsigned )?int\b")
_LAST_WORD = re.compile(r"\b\w*$", re.ASCII)
_OFFSET_BITS = 40
_OFFSET_MASK = (1 << _OFFSET_BITS) - 1
_NAME_BYTES_PER_BYTE = 16  # of DWARF. A full name repeats those of its scopes, so damage could make it any size


def _as_written(name: str) -> str:
    """Spell a name as source code does: with no anonymous namespace, and GCC's `Box<long int>` as `Box<long>`."""
    name = name.replace("(anonymous namespace)::", "")
    return _GCC_INTEGER.sub(r"\2\1", name) if " int" in name and "<" in name else name


class Names:
    """Gives an entry its name with those of its namespaces and classes. It reads only the entry's own unit."""

    def __init__(self) -> None:
        self.outliner = Outliner()
        self._scopes: dict[Unit, Scopes] = {}

    def outline(self, unit: Unit) -> Outline:
        outline = self.outliner.outline(unit)
        self._scopes[unit] = outline.scopes if outline.scope_names else _NO_SCOPES
        return outline

    def of(self, entry: Entry) -> str:
        """Return the full name, which is empty if the entry has none."""
        name, declaration = _declared(entry)
        return name and _as_written(self.prefix(self._scope_of(declaration)) + name)

    def prefix(self, scope: Entry | None) -> str:
        """Return what stands before the names in a scope."""
        prefix = ""
        for _ in range(MAX_NESTING):
            if not scope:
                return prefix
            name, declaration = _declared(scope)
            prefix = f"{name}::{prefix}" if name else prefix
            scope = self._scope_of(declaration)
        raise malformed(f"scopes contain each other, or are nested more than {MAX_NESTING} deep")

    def _scope_of(self, entry: Entry) -> Entry | None:
        if entry.unit not in self._scopes:
            self.outline(entry.unit)
        offset = self._scopes[entry.unit].around(entry.offset)
        return entry.unit.entry_at(offset) if offset else None


_NO_SCOPES = Scopes(array("Q"), array("Q"))


def _declared(entry: Entry) -> tuple[str, Entry]:
    """Return an entry's own name, and the entry that stands where it was declared."""
    origins = list((entry.target(dw.AT_SIGNATURE) or entry).with_origins())
    return next(filter(None, (origin.text(dw.AT_NAME) for origin in origins)), ""), origins[-1]


class _Table(dict[str, "array[int]"]):
    """The entries of each name. A number is the index of a unit, above the offset of an entry."""

    def __init__(self) -> None:
        super().__init__()
        self.unnamed = array("Q")  # those whose names are in other entries, until somebody needs them


class Index:
    """The named types and the variables of all units, which are outlined at the first question."""

    def __init__(self, units: Units, names: Names) -> None:
        self._file = units
        self._names = names
        self._units: list[Unit] = []
        self._types, self._variables = _Table(), _Table()
        self._room = 16 * MIB  # for the characters of full names
        self._is_read = False
        self._failure: Exception | None = None

    def may_have(self, name: str) -> bool:
        """Return False if the name's last word is nowhere in the file, which is far quicker to see than its entries."""
        if self._is_read or self._failure:
            return True
        outer, bracket, _ = name.partition("<")
        word = _LAST_WORD.search(outer)
        return not word or self._file.has_text((word[0] + (bracket or "\0")).encode())

    def type_names(self) -> list[str]:
        return list(self._whole(self._types))

    def variable_names(self) -> list[str]:
        return list(self._whole(self._variables))

    def types_named(self, name: str) -> list[tuple[Unit, int]]:
        return self._places(self._whole(self._types), name)

    def variables_named(self, name: str) -> list[tuple[Unit, int]]:
        return self._places(self._whole(self._variables), name)

    def _places(self, table: _Table, name: str) -> list[tuple[Unit, int]]:
        numbers = table.get(_as_written(name), ())
        return [(self._units[number >> _OFFSET_BITS], number & _OFFSET_MASK) for number in numbers]

    def _whole(self, table: _Table) -> _Table:
        """Return the table with all its names. A part of it is never used, since that might lack a namesake."""
        if self._failure:
            raise self._failure.with_traceback(None)
        try:
            if not self._is_read:
                self._read_units()
                self._is_read = True
            for number in table.unnamed:
                entry = self._units[number >> _OFFSET_BITS].entry_at(number & _OFFSET_MASK)
                self._add(table, self._names.of(entry), number)
            del table.unnamed[:]
        except Exception as error:
            self._failure = error
            raise
        return table

    def _read_units(self) -> None:
        self._units = [*self._file, *self._file.old_type_units]
        listed = set(self._units)
        for index, unit in enumerate(self._units):  # it grows by those of a shared file that this module uses
            self._room += _NAME_BYTES_PER_BYTE * (unit.end - unit.offset)
            outline, prefixes, high_bits = self._names.outline(unit), {0: ""}, index << _OFFSET_BITS
            for table, rows in ((self._types, outline.types), (self._variables, outline.variables)):
                for offset, scope, name in rows:
                    if name is None:
                        table.unnamed.append(high_bits | offset)
                        continue
                    full_name = self._prefix(unit, outline, scope, prefixes) + name if scope else name
                    if numbers := table.get(full_name):
                        numbers.append(high_bits | offset)
                    else:
                        self._add(table, _as_written(full_name), high_bits | offset)
            for offset in outline.imports:
                imported = unit.entry_at(offset).target(dw.AT_IMPORT)
                if imported and imported.unit not in listed:
                    listed.add(imported.unit)
                    self._units.append(imported.unit)

    def _add(self, table: _Table, name: str, number: int) -> None:
        if name in table:
            table[name].append(number)
        elif name:
            self._spend(name)
            table[name] = array("Q", [number])

    def _prefix(self, unit: Unit, outline: Outline, scope: int, prefixes: dict[int, str]) -> str:
        unknown, outer = [], scope
        while outer not in prefixes:
            unknown.append(outer)
            outer = outline.scope_names[outer][0]
        for inner in reversed(unknown):
            outer, name = outline.scope_names[inner]
            prefixes[inner] = self._names.prefix(unit.entry_at(inner)) if name is None else f"{prefixes[outer]}{name}::"
            self._spend(prefixes[inner])
        return prefixes[scope]

    def _spend(self, name: str) -> None:
        self._room -= len(name)
        if self._room < 0:
            raise malformed("its names take many times more bytes than its entries")
