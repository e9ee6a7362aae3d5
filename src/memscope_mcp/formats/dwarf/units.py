"""The units of `.debug_info`, and the tree of entries in each.

Damaged data raises `INVALID_IMAGE`, or `IndexError` where it leads past the end of a section.
"""

from bisect import bisect_right
from collections.abc import Iterator, Set
from functools import cached_property, lru_cache, partial
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf import forms
from memscope_mcp.formats.dwarf.abbreviations import Abbreviation, Abbreviations
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.forms import Encoding, Value
from memscope_mcp.formats.dwarf.sections import Sections
from memscope_mcp.formats.image import malformed

_ABBREVIATION_TABLES_KEPT = 32  # parsed, one takes a hundred times its bytes
_LONGEST_CHAIN = 16  # of origins and specifications
_SIGNATURE_SIZE = 8


class Entry(NamedTuple):
    unit: "Unit"
    offset: int
    tag: int
    values: dict[int, Value]  # by attribute

    def number(self, attribute: int, default: int = 0) -> int:
        return self.values[attribute].number if attribute in self.values else default

    def text(self, attribute: int) -> str:
        return self.unit.text(self.values[attribute]) if attribute in self.values else ""

    def target(self, attribute: int) -> "Entry | None":
        """Return the entry that an attribute refers to, if this one has that attribute."""
        return self.unit.referenced(self.values[attribute]) if attribute in self.values else None

    def with_origins(self) -> Iterator["Entry"]:
        """Yield this entry, and then those that it takes its other attributes from."""
        entry = self
        for _ in range(_LONGEST_CHAIN):
            yield entry
            if not (origin := entry.values.get(dw.AT_ABSTRACT_ORIGIN) or entry.values.get(dw.AT_SPECIFICATION)):
                return
            entry = entry.unit.referenced(origin)
        raise malformed("entries refer to each other in a circle")


class Units:
    """All units of one file. `shared` are those that dwz has moved to a file which several modules use."""

    def __init__(self, sections: Sections, shared: "Units | None" = None, section: str = "info") -> None:
        self.sections = sections
        self.section = section
        self.abbreviations = lru_cache(_ABBREVIATION_TABLES_KEPT)(partial(_abbreviations, sections))
        self._shared = shared
        self._units: dict[int, Unit] = {}

    @property
    def shared(self) -> "Units":
        """Raises `NOT_FOUND` without that file."""
        if not self._shared:
            raise MemscopeError(Code.NOT_FOUND, "it refers to a shared file that is missing")
        return self._shared

    @cached_property
    def offsets(self) -> list[int]:
        """Where each unit starts."""
        cursor, offsets = Cursor(self.sections[self.section]), []
        while cursor.position < len(cursor.data):
            start = cursor.position
            end, _ = cursor.table_length()
            if end > cursor.position:  # or else it is padding
                offsets.append(start)
            cursor.position = end
        return offsets

    def __iter__(self) -> Iterator["Unit"]:
        return map(self.starting_at, self.offsets)

    @cached_property
    def old_type_units(self) -> "Units":
        """DWARF 4 has type units in a section of their own."""
        return self if self.section == "types" else Units(self.sections, self._shared, "types")

    def by_signature(self, signature: int) -> Entry:
        """Return the type that a type unit defines."""
        if not (unit := self._type_units.get(signature)):
            raise malformed(f"no type unit has the signature {signature:#x}")
        return unit.entry_at(unit.type_offset)

    @cached_property
    def _type_units(self) -> dict[int, "Unit"]:
        return {unit.signature: unit for unit in (*self, *self.old_type_units) if unit.type_offset}

    def has_text(self, text: bytes) -> bool:
        """Return whether these bytes are in any section that can hold a name."""
        is_own = any(text in self.sections[name] for name in ("str", "line_str", "info", "types"))
        return is_own or bool(self._shared and self._shared.has_text(text))

    def starting_at(self, offset: int) -> "Unit":
        if offset not in self._units:
            self._units[offset] = Unit(self, offset)
        return self._units[offset]

    def entry_at(self, offset: int) -> Entry:
        return self.starting_at(self.offsets[bisect_right(self.offsets, offset) - 1]).entry_at(offset)


class Unit:
    """What one run of the compiler wrote. Offsets of entries count from the start of the section."""

    def __init__(self, units: Units, offset: int) -> None:
        self.sections = units.sections
        self.offset = offset
        self._units = units
        self.data = self.sections[units.section]
        self.signature = self.type_offset = 0  # of a type unit
        cursor = Cursor(self.data, offset)
        self.end, offset_size = cursor.table_length()
        version = cursor.number(2)
        if not 2 <= version <= 5:
            raise malformed(f"a unit has version {version}, and only 2 to 5 are known")
        if version == 5:
            kind, address_size, self.abbreviations_at = cursor.byte(), cursor.byte(), cursor.number(offset_size)
        else:
            kind, self.abbreviations_at, address_size = dw.UT_COMPILE, cursor.number(offset_size), cursor.byte()
        if address_size not in (4, 8):
            raise malformed(f"a unit has addresses of {address_size} bytes")
        if kind in (dw.UT_SKELETON, dw.UT_SPLIT_COMPILE):
            cursor.take(_SIGNATURE_SIZE)
        elif kind in (dw.UT_TYPE, dw.UT_SPLIT_TYPE) or units.section == "types":
            self.signature, self.type_offset = cursor.number(_SIGNATURE_SIZE), offset + cursor.number(offset_size)
        self.encoding = Encoding(version, address_size, offset_size)
        self.root_offset = cursor.position
        self._sizes = forms.fixed_sizes(self.encoding)

    @property
    def is_split(self) -> bool:
        """Whether its entries are in a .dwo file."""
        return dw.AT_DWO_NAME in self.root.values or dw.AT_GNU_DWO_NAME in self.root.values

    @cached_property
    def root(self) -> Entry:
        return self.entry_at(self.root_offset)

    def entry_at(self, offset: int, only: Set[int] | None = None) -> Entry:
        """Return an entry. If `only` some attributes are needed, others may be left unread."""
        if not self.root_offset <= offset < self.end:
            raise malformed("a reference leads out of its unit")
        cursor, sizes, values = Cursor(self.data, offset), self._sizes, {}
        abbreviation = self._abbreviations()[cursor.unsigned()]
        for attribute, form in abbreviation.attributes:
            if only and attribute not in only and form in sizes:
                cursor.position += sizes[form]
            elif form == dw.FORM_IMPLICIT_CONST:
                values[attribute] = Value(form, abbreviation.constants[attribute])
            else:
                values[attribute] = forms.read_value(cursor, form, sizes)
        return Entry(self, offset, abbreviation.tag, values)

    def walk(self, top: int, tags: set[int], *, is_shallow: bool = False) -> Iterator[tuple[int, int, Abbreviation]]:
        """Yield each entry with one of the tags in the tree at offset `top`, parents first, and read no attribute.

        Each comes as its offset, the offset of the nearest such entry around it or else `top`, and its abbreviation.
        A shallow walk leaps over the children of all but namespaces, where the compiler has noted their end.
        """
        data, abbreviations = self.data, self._abbreviations()
        cursor, position = Cursor(data), top
        around: list[int] = []  # for each open list of children, the nearest entry with one of the tags
        while position < self.end:
            offset, code = position, data[position]
            position += 1
            if code >= 0x80:
                cursor.position = offset
                code, position = cursor.unsigned(), cursor.position
            if code:
                abbreviation = abbreviations[code]
                tag = abbreviation.tag
                if tag in tags:
                    yield offset, around[-1] if around else top, abbreviation
                if abbreviation.varying:
                    position = abbreviation.skip_varying(data, position)
                position += abbreviation.last_bytes
                if is_shallow and abbreviation.ends_with_sibling and tag != dw.TAG_NAMESPACE:
                    position = self.sibling_before(position)
                elif abbreviation.has_children:
                    around.append(offset if tag in tags or not around else around[-1])
            else:
                around.pop()
            if not around:
                return
        if position > self.end:
            raise malformed("an entry runs past the end of its unit")

    def text(self, value: Value) -> str:
        if isinstance(value.stored, str):
            return value.stored
        if value.form == dw.FORM_STRP:
            return Cursor(self.sections["str"], value.number).text()
        if value.form == dw.FORM_LINE_STRP:
            return Cursor(self.sections["line_str"], value.number).text()
        if value.form in forms.SHARED_TEXTS:
            return Cursor(self._units.shared.sections["str"], value.number).text()
        if value.form in forms.TEXT_INDEXES:
            offset = self.indexed_offset("str_offsets", self.root.number(dw.AT_STR_OFFSETS_BASE), value.number)
            return Cursor(self.sections["str"], offset).text()
        raise malformed(f"a value of form {value.form:#x} stands where a text belongs")

    def address(self, value: Value) -> int:
        return self.indexed_address(value.number) if value.form in forms.ADDRESS_INDEXES else value.number

    def indexed_address(self, index: int) -> int:
        table = self.root.number(dw.AT_ADDR_BASE) or self.root.number(dw.AT_GNU_ADDR_BASE)
        size = self.encoding.address_size
        return Cursor(self.sections["addr"], table + index * size).number(size)

    def indexed_offset(self, section: str, table: int, index: int) -> int:
        size = self.encoding.offset_size
        return Cursor(self.sections[section], table + index * size).number(size)

    def referenced(self, value: Value) -> Entry:
        if value.form in forms.UNIT_REFERENCES:
            return self.entry_at(self.offset + value.number)
        if value.form == dw.FORM_REF_ADDR:
            return self._units.entry_at(value.number)
        if value.form in forms.SHARED_REFERENCES:
            return self._units.shared.entry_at(value.number)
        if value.form == dw.FORM_REF_SIG8:
            return self._units.by_signature(value.number)
        raise malformed(f"a value of form {value.form:#x} stands where a reference belongs")

    def sibling_before(self, position: int) -> int:
        if position > len(self.data):
            raise IndexError
        sibling = self.offset + int.from_bytes(self.data[position - 4 : position], "little")
        if sibling < position:
            raise malformed("an entry's sibling lies before it")
        return sibling

    def _abbreviations(self) -> Abbreviations:
        return self._units.abbreviations(self.abbreviations_at, self.encoding)


def _abbreviations(sections: Sections, offset: int, encoding: Encoding) -> Abbreviations:
    return Abbreviations(sections["abbrev"], offset, encoding)
