"""An abbreviation says which attributes an entry has, and in which forms. From that follows how to skip it unread."""

import re
from collections.abc import Iterator
from functools import lru_cache

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.forms import Encoding, Value, fixed_sizes, read_value
from memscope_mcp.formats.image import malformed

_ABBREVIATIONS_KEPT = 1024  # most recur in many units

# A code, a tag, whether there are children, and then attributes with their forms. Form 0x21 is followed by a value.
_NUMBER = rb"[\x80-\xff]{0,18}+[\0-\x7f]"
_NOT_ZERO = rb"(?:[\1-\x7f]|[\x80-\xff]{1,9}+[\0-\x7f])"
_ATTRIBUTE = rb"%b(?:\x21%b|(?!\x21)%b)" % (_NOT_ZERO, _NUMBER, _NOT_ZERO)
_DECLARATION = re.compile(rb"(%b)(%b[\0\1](?:%b){0,100}+)\0\0" % (_NOT_ZERO, _NUMBER, _ATTRIBUTE))


class Abbreviation:
    """How the entries that use it are laid out. Places and positions count from the end of an entry's code."""

    def __init__(self, declaration: bytes, encoding: Encoding) -> None:
        cursor = Cursor(declaration)
        self.sizes = fixed_sizes(encoding)
        self.tag, self.has_children = cursor.unsigned(), bool(cursor.byte())
        self.attributes: list[tuple[int, int]] = []  # each with its form
        self.constants: dict[int, int] = {}  # the values that are stored here and not in the entry, by attribute
        self.varying: list[tuple[int, int]] = []  # each form of no fixed size, after the count of fixed bytes before it
        self.last_bytes = 0  # the count of fixed bytes after those
        while cursor.position < len(declaration):
            attribute, form = cursor.unsigned(), cursor.unsigned()
            self.attributes.append((attribute, form))
            if form == dw.FORM_IMPLICIT_CONST:
                self.constants[attribute] = cursor.signed()
            elif form in self.sizes:
                self.last_bytes += self.sizes[form]
            else:
                self.varying.append((self.last_bytes, form))
                self.last_bytes = 0
        self.forms = dict(self.attributes)
        self.has_code = dw.AT_LOW_PC in self.forms or dw.AT_RANGES in self.forms
        # The last four bytes then say where its children end, as GCC writes it.
        self.ends_with_sibling = self.attributes[-1:] == [(dw.AT_SIBLING, dw.FORM_REF4)]

    def place_of(self, wanted: int) -> int | None:
        """Return where an attribute lies, unless it is missing or something of no fixed size comes first."""
        place = 0
        for attribute, form in self.forms.items():
            if attribute == wanted:
                return place
            if form not in self.sizes:
                break
            place += self.sizes[form]
        return None

    def value(self, data: bytes, position: int, wanted: int) -> Value:
        """Return an attribute that these entries have."""
        if wanted in self.constants:
            return Value(dw.FORM_IMPLICIT_CONST, self.constants[wanted])
        cursor = Cursor(data, position)
        for attribute, form in self.forms.items():
            if attribute == wanted:
                break
            if form in self.sizes:
                cursor.position += self.sizes[form]
            else:
                read_value(cursor, form, self.sizes)
        return read_value(cursor, self.forms[wanted], self.sizes)

    def values(self, data: bytes, position: int) -> dict[int, int | str | bytes]:
        """Return all attributes as they are stored."""
        cursor = Cursor(data, position)
        stored = {attribute: read_value(cursor, form, self.sizes).stored for attribute, form in self.forms.items()}
        return stored | self.constants

    def number(self, data: bytes, position: int, wanted: int) -> int:
        return self.value(data, position, wanted).number if wanted in self.forms else 0

    def skip_varying(self, data: bytes, position: int) -> int:
        """Return where an entry's `last_bytes` begin."""
        for fixed_bytes, form in self.varying:
            position += fixed_bytes
            if form == dw.FORM_STRING:
                position = (data.find(0, position) + 1) or len(data)
            elif form == dw.FORM_EXPRLOC and data[position] < 0x80:  # most are, so it saves three calls
                position += 1 + data[position]
            else:
                cursor = Cursor(data, position)
                read_value(cursor, form, self.sizes)
                position = cursor.position
        return position


_parsed = lru_cache(_ABBREVIATIONS_KEPT)(Abbreviation)


class Abbreviations(dict[int, Abbreviation]):
    """One table, by code. It is parsed only as far as the codes that are asked for."""

    def __init__(self, section: bytes, offset: int, encoding: Encoding) -> None:
        super().__init__()
        self._section = section
        self._next = offset
        self._encoding = encoding
        self._declarations: dict[int, bytes] = {}

    def __missing__(self, wanted: int) -> Abbreviation:
        if wanted not in self._declarations:
            for code, declaration, end in declarations(self._section, self._next):
                self._declarations[code], self._next = declaration, end
                if code == wanted:
                    break
            else:
                raise malformed(f"an entry has the unknown abbreviation {wanted}")
        self[wanted] = _parsed(self._declarations[wanted], self._encoding)
        return self[wanted]


def declarations(section: bytes, position: int) -> Iterator[tuple[int, bytes, int]]:
    """Yield the code, the unparsed rest and the end of each abbreviation in a table."""
    while found := _DECLARATION.match(section, position):
        code, declaration = found.groups()
        position = found.end()
        yield code[0] if len(code) == 1 else Cursor(code).unsigned(), declaration, position
