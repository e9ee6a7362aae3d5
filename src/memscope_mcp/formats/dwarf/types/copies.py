"""Finds the copies among the entries of one name without building their types, since each unit has its own copy.

Entries count as copies if their members have equal names, places and types, all the way down. Behind a pointer, a
structure counts only by its name. Copies that are stored in different ways are both kept, and the model then finds
them alike. Their bytes cannot be compared, since each unit has its own abbreviations and offsets.
"""

import struct
from collections.abc import Callable, Hashable, Iterable
from operator import itemgetter
from typing import Any, NamedTuple

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf import forms
from memscope_mcp.formats.dwarf.abbreviations import Abbreviation
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.types.outline import STRUCTURES, Outliner
from memscope_mcp.formats.dwarf.units import Unit
from memscope_mcp.formats.image import malformed
from memscope_mcp.values.model import MAX_NESTING

_FACTS = {dw.AT_BYTE_SIZE, dw.AT_DATA_MEMBER_LOCATION, dw.AT_BIT_SIZE, dw.AT_BIT_OFFSET, dw.AT_DATA_BIT_OFFSET}
_FACTS |= {dw.AT_CONST_VALUE, dw.AT_UPPER_BOUND, dw.AT_COUNT, dw.AT_ENCODING, dw.AT_ENDIANITY, dw.AT_SIGNATURE}
_PARTS = {dw.TAG_MEMBER, dw.TAG_INHERITANCE, dw.TAG_ENUMERATOR, dw.TAG_SUBRANGE_TYPE}
_BODIES = {*STRUCTURES, dw.TAG_ENUMERATION_TYPE}
_POINTERS = {dw.TAG_POINTER_TYPE, dw.TAG_REFERENCE_TYPE, dw.TAG_RVALUE_REFERENCE_TYPE, dw.TAG_PTR_TO_MEMBER_TYPE}
_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}
_MOST_REMEMBERED = 40_000  # entries, which take about 80 bytes each

# How much of a structure or an enum counts
_WHOLE, _AS_TARGET = range(2)


class _Reader(NamedTuple):
    """Reads what matters of the entries of one abbreviation."""

    kind: int  # stands for the tag, and for which facts there are
    read: Callable[[bytes, int], tuple[Any, ...]]  # gives the name, the type and the facts
    name_form: int
    type_form: int


class Copies:
    """Gives each entry a number that only its copies share."""

    def __init__(self, outliner: Outliner) -> None:
        self._outliner = outliner
        self._readers: dict[Abbreviation, _Reader] = {}
        self._kinds: dict[Hashable, int] = {}
        self._numbers: dict[Hashable, int] = {}
        self._known: dict[Unit, dict[int, int]] = {}
        self._remembered = 0

    def without_copies(self, places: Iterable[tuple[Unit, int]]) -> list[tuple[Unit, int]]:
        if len(places := list(places)) < 2:
            return places
        if self._remembered > _MOST_REMEMBERED:
            self._numbers, self._known, self._remembered = {}, {}, 0
        firsts: dict[int, tuple[Unit, int]] = {}
        for unit, offset in places:
            firsts.setdefault(self._number(unit, offset), (unit, offset))
        return list(firsts.values())

    def _number(self, unit: Unit, top: int) -> int:
        tables, texts = self._outliner.tables, self._outliner.texts_of(unit)
        data, base, table, readers, numbers = unit.data, unit.offset, tables.of(unit), self._readers, self._numbers
        known = self._known.setdefault(unit, {})

        def of_entry(offset: int, extent: int, nesting: int) -> int:
            if nesting > 3 * MAX_NESTING:
                raise malformed(f"a type contains itself, or is nested more than {MAX_NESTING} deep")
            code, position = data[offset], offset + 1
            if code >= 0x80:
                cursor = Cursor(data, offset)
                code, position = cursor.unsigned(), cursor.position
            abbreviation = table[code]
            tag = abbreviation.tag
            key: Any = (tag,)  # all functions are alike
            if tag != dw.TAG_SUBROUTINE_TYPE:
                key = describe(position, abbreviation, _AS_TARGET if tag in _POINTERS else extent, nesting)
                if tag in _BODIES and extent == _AS_TARGET:
                    key = key[1] or key
                elif abbreviation.has_children:
                    parts = []
                    for _, at, part in tables.children(unit, offset):
                        if part.tag in _PARTS and dw.AT_DECLARATION not in part.forms:  # as a static member has
                            parts.append(describe(at, part, _WHOLE, nesting))
                    key += tuple(parts)
            number = known[offset * 2 + extent] = numbers.setdefault(key, len(numbers) + 1)
            return number

        def describe(position: int, abbreviation: Abbreviation, extent: int, nesting: int) -> tuple[Any, ...]:
            kind, read, name_form, type_form = readers.get(abbreviation) or self._reader(abbreviation)
            name, target, facts = read(data, position)
            if name_form == dw.FORM_STRP:
                name = texts[name]
            elif name_form in forms.TEXT_INDEXES:
                name = unit.text(forms.Value(name_form, name))
            if type_form in forms.UNIT_REFERENCES:
                target += base
                target = known.get(target * 2 + extent) or of_entry(target, extent, nesting + 1)
            elif type_form:  # in another unit, where all that use it share one entry
                target = type_form, target, id(unit.sections)
            return kind, name, target, facts

        before = len(known)
        number = known.get(top * 2 + _WHOLE) or of_entry(top, _WHOLE, 0)
        self._remembered += len(known) - before
        return number

    def _reader(self, abbreviation: Abbreviation) -> _Reader:
        facts = [attribute for attribute in abbreviation.forms if attribute in _FACTS]
        if abbreviation.tag in _BODIES and dw.AT_DECL_LINE in abbreviation.forms:
            facts.append(dw.AT_DECL_LINE)
        name_form, type_form = abbreviation.forms.get(dw.AT_NAME, 0), abbreviation.forms.get(dw.AT_TYPE, 0)
        kind = self._kinds.setdefault((abbreviation.tag, *facts), len(self._kinds))
        self._readers[abbreviation] = _Reader(kind, _read_function(abbreviation, facts), name_form, type_form)
        return self._readers[abbreviation]


def _read_function(abbreviation: Abbreviation, facts: list[int]) -> Callable[[bytes, int], tuple[Any, ...]]:
    """Return a function that gives an entry's name, type and facts as they are stored, with one `unpack` if it can."""
    wanted = [dw.AT_NAME, dw.AT_TYPE, *(facts or [0])]
    starts_with_text = abbreviation.attributes[:1] == [(dw.AT_NAME, dw.FORM_STRING)]
    fixed = abbreviation.attributes[1:] if starts_with_text else abbreviation.attributes
    if any(form not in abbreviation.sizes or form == dw.FORM_STRX3 for _, form in fixed):

        def read_each(data: bytes, position: int) -> tuple[Any, ...]:
            values = abbreviation.values(data, position)
            return values.get(dw.AT_NAME), values.get(dw.AT_TYPE), itemgetter(*facts)(values) if facts else None

        return read_each
    layout, order = "<", []
    for attribute, form in fixed:
        size = abbreviation.sizes[form]
        if size and attribute in wanted:
            layout += _CODES.get(size, f"{size}s")
            order.append(attribute)
        else:
            layout += f"{size}x"
    rest = [attribute for attribute in wanted if attribute not in order]
    unpack, constants = struct.Struct(layout).unpack_from, tuple(map(abbreviation.constants.get, rest))
    name_at, type_at, *others = map((order + rest).index, wanted)
    pick = itemgetter(*others)

    def read(data: bytes, position: int) -> tuple[Any, ...]:
        values = unpack(data, position) + constants
        return values[name_at], values[type_at], pick(values)

    def read_after_text(data: bytes, position: int) -> tuple[Any, ...]:
        end = data.find(0, position)
        values = unpack(data, end + 1) + constants
        return data[position:end].decode(errors="replace"), values[type_at], pick(values)

    return read_after_text if starts_with_text else read
