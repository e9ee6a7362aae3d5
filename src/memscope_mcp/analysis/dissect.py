"""Guesses the fields of an object, for Lua's `dissect` and for the `dump` tool alike."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.analysis.pointers import LARGEST_COUNT, Destination, Leads, Pointers, is_ordinary
from memscope_mcp.analysis.text import text_at_start
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.pages import absence
from memscope_mcp.program.program import Program
from memscope_mcp.values.types import CSTRING, FLOAT, U32STRING, UINT64, WSTRING, byte_string, scalar

if TYPE_CHECKING:
    from memscope_mcp.analysis.field_names import FieldNames

TEXT_PREFIXES = {CSTRING: "", WSTRING: "L", U32STRING: "U"}  # as before a literal in C
_LEAST_INLINE_TEXT = 4
_INT32, _INT64, _DOUBLE = scalar("int32"), scalar("int64"), scalar("double")


class Field(NamedTuple):
    offset: int
    size: int
    type: str
    value: Any
    is_obscure: bool = False  # a number that makes no sense in any reading


class Dissector:
    """Cuts `data` into fields. Pointers are looked for at `first_word`, and at every pointer's size from there.

    What is `known`, by rising offset, is not guessed.
    """

    def __init__(self, program: Program, data: bytes, first_word: int = 0, known: Sequence[Field] = ()) -> None:
        self._known = known
        self.pointers = Pointers(program, data, first_word)
        self._data = data
        self._first_word = first_word
        self._word_size = program.arch.pointer_size

    def fields(self) -> Iterator[Field]:
        """Yield fields that cover all the data, by rising offset."""
        offset = 0
        taken = {place for field in self._known for place in range(field.offset, field.offset + field.size)}
        settled = list(self._known)
        for pointer_at, pointer in self.pointers.likely.items():
            if taken.isdisjoint(range(pointer_at, pointer_at + self._word_size)):
                settled.append(Field(pointer_at, self._word_size, "ptr", pointer))
        for field in sorted(settled, key=lambda field: field.offset):
            yield from self._fields_between(offset, field.offset)
            yield field
            offset = field.offset + field.size
        yield from self._fields_between(offset, len(self._data))

    def _fields_between(self, offset: int, end: int) -> Iterator[Field]:
        while offset < end:
            field = self._field(offset, self._data[offset:end])
            yield field
            offset += field.size

    def _field(self, offset: int, rest: bytes) -> Field:
        to_alignment = (self._first_word - offset) % 4
        if to_alignment or len(rest) < 4:
            odd_bytes = rest[:to_alignment] if to_alignment else rest
            return Field(offset, len(odd_bytes), "bytes", byte_string(odd_bytes))
        if text := _inline_text(offset, rest):
            return text
        if offset in self.pointers.words and len(rest) >= 8:
            if wide := _wide_number(offset, rest[:8]):
                return wide
            if whole_word := self._whole_word(offset, rest[: self._word_size]):
                return whole_word
        return _narrow_number(offset, rest[:4])

    def _whole_word(self, offset: int, word: bytes) -> Field | None:
        """Return a word as one integer if it is zero, or if neither of its halves makes sense alone."""
        if len(word) != UINT64.size:
            return None
        if not any(word):
            return Field(offset, 8, "int64", 0)
        if _narrow_number(offset, word[:4]).is_obscure and _narrow_number(offset, word[4:]).is_obscure:
            return Field(offset, 8, "uint64", UINT64.unpack(word), is_obscure=True)
        return None


def _inline_text(offset: int, rest: bytes) -> Field | None:
    # UTF-32 is left out, since the small integers of an object would pass for it.
    text = text_at_start(rest, (CSTRING, WSTRING))
    if not text or len(text.value) < _LEAST_INLINE_TEXT:
        return None
    if text.size == 4 and not text.value.isalpha():  # many floats are four printable bytes
        return None
    size = text.size + text.type.unit
    padding = -size % 4
    return Field(offset, min(size + padding, len(rest)), text.type.name, text.value)


def _wide_number(offset: int, data: bytes) -> Field | None:
    """Return eight bytes as a double or a negative int64, or None if two halves make better sense."""
    whole, double = _INT64.unpack(data), _DOUBLE.unpack(data)
    if -LARGEST_COUNT < whole < -1:
        return Field(offset, 8, "int64", whole)
    if not is_ordinary(double):
        return None
    low, high = _narrow_number(offset, data[:4]), _narrow_number(offset, data[4:])
    if low.is_obscure or len(repr(double)) < len(repr(high.value)):
        return Field(offset, 8, "double", double)
    return None


def _narrow_number(offset: int, data: bytes) -> Field:
    whole, number = _INT32.unpack(data), FLOAT.unpack(data)
    if abs(whole) <= LARGEST_COUNT:
        return Field(offset, 4, "int32", whole)
    if is_ordinary(number):
        return Field(offset, 4, "float", with_fewest_digits(number))
    return Field(offset, 4, "int32", whole, is_obscure=True)


def with_fewest_digits(number: float) -> float:
    """Return the shortest decimal number that is the same 32-bit float."""
    for digits in range(1, 10):
        shorter = float(f"{number:.{digits}g}")
        if FLOAT.layout.pack(shorter) == FLOAT.layout.pack(number):
            return shorter
    return number


def dissect(program: Program, address: int, data: bytes, names: "FieldNames") -> list[dict[str, Any]]:
    """Return the rows of Lua's `dissect` for the bytes that were read at an address."""
    known = names.known_fields(address, data)
    dissector = Dissector(program, data, -address % program.arch.pointer_size, known)
    own_bytes = range(address, address + len(data))
    doubtful = dissector.pointers.unlikely.keys() - {field.offset for field in known}
    rows = []
    for field in dissector.fields():
        note = None
        if field.type == "ptr" and field.value:
            note = _pointer_note(program, field.value, dissector.pointers.destination(field.value), own_bytes)
        elif field.offset in doubtful and field.type in ("int32", "float"):
            note = f"or a pointer to {program.modules.describe(dissector.pointers.unlikely[field.offset])}"
        elif field.is_obscure:
            note = hex_address(int.from_bytes(data[field.offset : field.offset + field.size], "little"))
        name = names.label(address + field.offset, field.size)
        rows.append({"offset": field.offset, "type": field.type, "value": field.value, "note": note, "field": name})
    return rows


def managed_class(program: Program, address: int) -> str | None:
    """Return the class of the object at an address, if a runtime's plugin knows one."""
    with suppress(MemscopeError):
        if program.instance_sources and (found := program.types.catalog.type_of_object(address)):
            return found.name
    return None


def class_note(destination: Destination) -> str | None:
    """Return the words for a vtable or for an object that has one, or None for any other destination."""
    if not (vtable := destination.vtable):
        return None
    if destination.kind is Leads.VTABLE:
        return f"vtable of {vtable.name}" + (f", for its base at +{vtable.offset:#x}" if vtable.offset else "")
    return vtable.name + (f"+{vtable.offset:#x}" if vtable.offset else "")


def _pointer_note(program: Program, pointer: int, destination: Destination, own_bytes: range) -> str:
    content = class_note(destination)
    if not content and (managed := managed_class(program, pointer)):
        return f"-> {managed}"
    if content and destination.kind is Leads.VTABLE:
        return content
    if pointer in own_bytes:
        place = f"+{hex_address(pointer - own_bytes.start)} here"
    else:
        place = program.symbols.describe(pointer) if program.modules.find_by_address(pointer) else ""
    if destination.kind is Leads.CODE:
        return f"-> code at {place}"
    if destination.kind is Leads.POINTER:
        (held,) = program.arch.pointer.unpack_from(destination.data)
        content = f"pointer to {program.symbols.describe(held)}"
    elif text := destination.text:
        content = TEXT_PREFIXES[text.type] + json.dumps(text.value, ensure_ascii=False)
        content += "" if text.is_terminated else "..."
    elif not content:
        content = byte_string(destination.data[:16]) or absence(program.memory, pointer) or "unreadable memory"
    return f"-> {content} ({place})" if place else f"-> {content}"
