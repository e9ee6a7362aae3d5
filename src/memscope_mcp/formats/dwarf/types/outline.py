"""Lists what a unit declares outside its functions. This pass touches every unit, so it reads nothing but names."""

import struct
from array import array
from bisect import bisect_right
from typing import NamedTuple

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf.abbreviations import Abbreviation
from memscope_mcp.formats.dwarf.cursor import Cursor
from memscope_mcp.formats.dwarf.types.tables import Tables
from memscope_mcp.formats.dwarf.units import Unit
from memscope_mcp.formats.image import malformed

STRUCTURES = {dw.TAG_STRUCTURE_TYPE, dw.TAG_CLASS_TYPE, dw.TAG_UNION_TYPE}
_TYPES = {*STRUCTURES, dw.TAG_ENUMERATION_TYPE, dw.TAG_TYPEDEF, dw.TAG_BASE_TYPE}
_DEEPEST = 1000  # entries within entries
_LONGEST_NAME = 1 << 20

# What to do with an entry
_NOTHING, _TYPE, _VARIABLE, _IMPORT, _SCOPE_ONLY = range(5)
# What to do with its children
_NONE, _LEAP, _HIDE, _ENTER = range(4)
_HIDDEN = -1  # stands for the scope in a function or an enum

_word = struct.Struct("<I").unpack_from

Row = tuple[int, int, str | None]  # an entry's offset, that of its scope or 0, and its name if that was simple to read


class Scopes(NamedTuple):
    """From each of `starts` on, entries lie in the namespace or class at the same index of `scopes`, or in none."""

    starts: "array[int]"
    scopes: "array[int]"

    def around(self, offset: int) -> int:
        index = bisect_right(self.starts, offset)
        return self.scopes[index - 1] if index else 0


class Outline(NamedTuple):
    types: list[Row]  # those that are defined, and have a name
    variables: list[Row]  # those that have a place
    scope_names: dict[int, tuple[int, str | None]]  # as in a row
    imports: list[int]
    scopes: Scopes


class Texts(dict[int, str]):
    """The texts of `.debug_str` by their offsets."""

    def __init__(self, section: bytes) -> None:
        super().__init__()
        self._section = section
        self._room = 8 * len(section) + _LONGEST_NAME  # a linker lets a text share the end of another

    def __missing__(self, offset: int) -> str:
        text = self[offset] = Cursor(self._section, offset).text()
        self._room -= len(text)
        if self._room < 0:
            raise malformed("its names overlap")
        return text


class _Step(NamedTuple):
    size: int  # if that is all there is to know, and else 0
    action: int
    children: int
    name_form: int  # 0 if the name is in another entry
    name_at: int | None
    abbreviation: Abbreviation


def _step(abbreviation: Abbreviation, has_nesting: bool) -> _Step:
    forms, action = abbreviation.forms, _NOTHING
    is_borrowed = dw.AT_SPECIFICATION in forms or dw.AT_ABSTRACT_ORIGIN in forms or dw.AT_SIGNATURE in forms
    is_defined = dw.AT_DECLARATION not in forms and dw.AT_SIGNATURE not in forms
    if abbreviation.tag in _TYPES and is_defined and (is_borrowed or dw.AT_NAME in forms):
        action = _TYPE
    elif abbreviation.tag == dw.TAG_VARIABLE and dw.AT_LOCATION in forms:
        action = _VARIABLE
    elif abbreviation.tag == dw.TAG_IMPORTED_UNIT:
        action = _IMPORT
    if not abbreviation.has_children:
        children = _NONE
    elif abbreviation.tag == dw.TAG_NAMESPACE or (abbreviation.tag in STRUCTURES and has_nesting):
        children, action = _ENTER, action or _SCOPE_ONLY
    else:
        children = _LEAP if abbreviation.ends_with_sibling else _HIDE
    size = 0 if action or children or abbreviation.varying else 1 + abbreviation.last_bytes
    name_form = 0 if is_borrowed else forms.get(dw.AT_NAME, 0)
    return _Step(size, action, children, name_form, abbreviation.place_of(dw.AT_NAME), abbreviation)


class Outliner:
    """Outlines the units of one module."""

    def __init__(self) -> None:
        self.tables = Tables()
        self._steps: dict[bool, dict[Abbreviation, _Step]] = {False: {}, True: {}}
        self._texts: dict[int, Texts] = {}

    def texts_of(self, unit: Unit) -> Texts:
        if id(unit.sections) not in self._texts:
            self._texts[id(unit.sections)] = Texts(unit.sections["str"])
        return self._texts[id(unit.sections)]

    def outline(self, unit: Unit) -> Outline:
        table, cursor = self.tables.of(unit), Cursor(unit.data, unit.root_offset)
        outline = Outline([], [], {}, [], Scopes(array("Q"), array("Q")))
        try:
            root = table[cursor.unsigned()]
            if root.has_children:
                has_nesting = root.number(unit.data, cursor.position, dw.AT_LANGUAGE) not in dw.LANGS_C
                start = root.skip_varying(unit.data, cursor.position) + root.last_bytes
                self._fill(outline, unit, start, self._steps_of(table, has_nesting))
        except KeyError as error:
            raise malformed(f"an entry has the unknown abbreviation {error}") from None
        return outline

    def _steps_of(self, table: dict[int, Abbreviation], has_nesting: bool) -> dict[int, _Step]:
        known = self._steps[has_nesting]
        for abbreviation in table.values():
            if abbreviation not in known:
                known[abbreviation] = _step(abbreviation, has_nesting)
        return {code: known[abbreviation] for code, abbreviation in table.items()}

    def _fill(self, outline: Outline, unit: Unit, position: int, steps: dict[int, _Step]) -> None:  # noqa: C901
        """One loop with no call for most entries, since it runs for hundreds of thousands of them."""
        data, end, base, texts = unit.data, unit.end, unit.offset, self.texts_of(unit)
        types, variables, scope_names, imports, (starts, scopes) = outline
        has_short_offsets = unit.encoding.offset_size == 4
        sizes = [0] * 256  # of the entries that need only be passed, by their first byte
        for code, step in steps.items():
            if code < 0x80:
                sizes[code] = step.size
        scope = 0
        outer: list[int] = []
        while position < end:
            code = data[position]
            if size := sizes[code]:
                position += size
                continue
            offset = position
            position += 1
            if not code:
                if not outer:
                    break
                inner, scope = scope, outer.pop()
                if inner != _HIDDEN:
                    starts.append(position)
                    scopes.append(scope)
                continue
            if code >= 0x80:
                cursor = Cursor(data, offset)
                code, position = cursor.unsigned(), cursor.position
            _, action, children, name_form, name_at, abbreviation = steps[code]
            if action and scope != _HIDDEN:
                if name_form == dw.FORM_STRP and has_short_offsets and name_at is not None:
                    name: str | None = texts[_word(data, position + name_at)[0]]
                else:
                    name = unit.text(abbreviation.value(data, position, dw.AT_NAME)) if name_form else None
                if action == _TYPE:
                    types.append((offset, scope, name))
                elif action == _VARIABLE:
                    variables.append((offset, scope, name))
                elif action == _IMPORT:
                    imports.append(offset)
            if abbreviation.varying:
                position = abbreviation.skip_varying(data, position)
            position += abbreviation.last_bytes
            if children == _LEAP:
                sibling = base + _word(data, position - 4)[0]
                if sibling < position:
                    raise malformed("an entry's sibling lies before it")
                position = sibling
            elif children:
                outer.append(scope)
                if len(outer) > _DEEPEST:
                    raise malformed(f"entries are nested more than {_DEEPEST} deep")
                if children == _ENTER and scope != _HIDDEN:
                    scope_names[offset] = scope, name
                    starts.append(position)
                    scopes.append(offset)
                    scope = offset
                else:
                    scope = _HIDDEN
        if position > end or outer or data[position:end].strip(b"\0"):
            raise malformed("a unit's entries do not end where it does")
