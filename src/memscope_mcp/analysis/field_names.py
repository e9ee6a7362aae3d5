"""Names the fields that some bytes belong to, where an expression, a variable or RTTI tells their type."""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from memscope_mcp.analysis.dissect import Field, with_fewest_digits
from memscope_mcp.analysis.enclosing import words_down_from
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.collectors import can_move, resident_at
from memscope_mcp.program.program import Program
from memscope_mcp.program.types.addresses import locate
from memscope_mcp.program.types.real_classes import classes_of, vtable_named_by
from memscope_mcp.target.memory import PAGE_SIZE
from memscope_mcp.values.layout import fields_of, span_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Array,
    Structure,
    Type,
    as_builtin,
    name_of,
    size_of,
    text_of,
    underlying,
)
from memscope_mcp.values.types import FLOAT, Scalar

_REACH = PAGE_SIZE  # how far before some bytes the start of their object is looked for
_MOST_PARTS = 16  # of a few bytes, which unions and bit-fields multiply
_MOST_VISITS = 1000


class Part(NamedTuple):
    """An innermost field, a whole text, or an element of an array."""

    name: str  # such as `World.players[2].health`, which begins with a variable's name or else a type's
    address: int
    size: int
    type: Type
    is_alone: bool = True  # it is no bit-field, nor in a union


class FieldNames:
    """Knows the objects in `size` bytes at an address. Debug information that is missing or damaged names nothing."""

    def __init__(self, program: Program, expression: str | int, address: int, size: int) -> None:
        self._program = program
        self._start = address
        self._owners: list[Part | None] = [None] * size  # of each byte
        self._visits = 0
        module = program.modules.find_by_address(address)
        if module and program.images.code_around(module, address):
            return
        # In a module, variables tell more than RTTI, and tables such as the GOT also point to vtables.
        has_variables = bool(module and program.types.catalog.sources_of(module))
        with suppress(MemscopeError):
            for whole in self._variables(address, size) if has_variables else self._objects_with_rtti(address, size):
                self._assign(whole)
            if has_variables and self._owners and (arena := self._owners[0]) and _is_plain_bytes(arena.type):
                for whole in self._objects_with_rtti(address, size):
                    if arena.address <= whole.address <= arena.address + arena.size - whole.size:
                        self._assign(whole)
        with suppress(MemscopeError):
            if own := self._object_of(expression):
                self._assign(own)

    def label(self, address: int, size: int) -> str | None:
        """Return the names of the fields in a few bytes, with the offset into one that begins before them."""
        names = []
        for part in self.parts(address, size):
            names.append(f"{part.name}+{address - part.address:#x}" if part.address < address else part.name)
        return ", ".join(names) or None

    def parts(self, address: int, size: int) -> list[Part]:
        """Return the fields that overlap a few of the bytes."""
        wanted, found = range(address, address + size), list[Part]()
        self._visits = 0
        owners = self._owners[address - self._start : address - self._start + size]
        for whole in dict.fromkeys(filter(None, owners)):
            with suppress(MemscopeError):
                found += islice(self._parts_of(whole, wanted, 0), _MOST_PARTS)
        return found[:_MOST_PARTS]

    def known_fields(self, address: int, data: bytes) -> list[Field]:
        """Return the numbers, pointers and texts whose types are known, among bytes that were read at an address."""
        fields, end, pointer = [], 0, self._program.types.pointer
        for slot in range(0, len(data), pointer.size):
            for part in self.parts(address + slot, pointer.size):
                offset = part.address - address
                if not part.is_alone or offset < end:
                    continue
                end = offset + part.size
                own_bytes, plain = data[offset:end], underlying(part.type)
                if isinstance(plain, Array) and (text := text_of(plain.element)):
                    fields.append(Field(offset, len(own_bytes), text.name, text.decode(own_bytes).partition("\0")[0]))
                elif isinstance(kind := as_builtin(plain, pointer), Scalar) and end <= len(data):
                    value = kind.unpack(own_bytes)
                    shown = with_fewest_digits(value) if kind is FLOAT and math.isfinite(value) else value
                    fields.append(Field(offset, part.size, kind.name, shown))
        return fields

    def _object_of(self, expression: str | int) -> Part | None:
        """Return the outermost object that an expression leads into, unless a variable's name is better for it."""
        place = locate(self._program, expression)
        whole = place.whole or place
        if not whole.type or not isinstance(underlying(whole.type), Structure | Array):
            return None
        if not whole.is_open and self._program.types.catalog.variable_at(whole.address):
            return None
        return Part(name_of(whole.type), whole.address, size_of(whole.type), whole.type)

    def _objects_with_rtti(self, address: int, size: int) -> Iterator[Part]:
        """Yield them by rising address. Of two that overlap, the later is a member or has taken over the memory."""
        for place, word in reversed(list(words_down_from(self._program, address + size - 1, size + _REACH))):
            vtable = vtable_named_by(self._program, word) if word else None
            if word and not vtable and (added := self._program.types.catalog.type_of_object(place)):
                yield Part(name_of(added), place, size_of(added), added)
            elif vtable and len(classes := classes_of(self._program, vtable)) == 1:
                yield Part(classes[0].name, place - vtable.offset, classes[0].size, classes[0])

    def _variables(self, address: int, size: int) -> Iterator[Part]:
        end = address + size
        while address < end:
            variable = self._program.types.catalog.variable_at(address)
            address += 1
            if variable:
                whole = Part(variable.name, variable.address, size_of(variable.type), variable.type)
                yield whole
                address = max(address, whole.address + whole.size)

    def _assign(self, whole: Part) -> None:
        first = max(whole.address - self._start, 0)
        end = min(whole.address + whole.size - self._start, len(self._owners))
        if first < end:
            self._owners[first:end] = [whole] * (end - first)

    def _parts_of(self, whole: Part, wanted: range, nesting: int) -> Iterator[Part]:
        self._visits += 1
        if nesting > MAX_NESTING or self._visits > _MOST_VISITS:
            return
        plain = underlying(whole.type)
        if isinstance(plain, Structure):
            inner = self._fields(whole, plain, wanted)
        elif isinstance(plain, Array) and not text_of(plain.element):
            inner = _elements(whole, plain, wanted)
        else:
            yield whole
            return
        for part in inner:
            yield from self._parts_of(part, wanted, nesting + 1)

    def _fields(self, whole: Part, structure: Structure, wanted: range) -> Iterator[Part]:
        for field in fields_of(structure).values():
            address = field.address_in(whole.address, self._program.read)
            if address < wanted.stop and wanted.start < address + (size := span_of(field)) and size:
                is_alone = whole.is_alone and not field.bits and not field.in_union
                yield Part(f"{whole.name}.{field.name}", address, size, field.type, is_alone)


def managed_object_around(program: Program, address: int, reach: int) -> Part | None:
    """Return the object that an address lies in, if a plugin's source of types knows one that starts within reach."""
    catalog = program.types.catalog
    if resident := resident_at(program, address):
        found = catalog.type_of_object(resident.start)
        return Part(name_of(found), resident.start, resident.size, found) if found else None
    if not catalog.added or can_move(program, address):
        return None
    for place, word in words_down_from(program, address, reach):
        if word and (found := catalog.type_of_object(place)):
            return Part(name_of(found), place, size_of(found), found) if address < place + size_of(found) else None
    return None


def _is_plain_bytes(found: Type) -> bool:
    """Return whether it is an array of bytes, from which a program may carve its objects."""
    plain = underlying(found)
    return isinstance(plain, Array) and size_of(plain.element) == 1


def _elements(whole: Part, array: Array, wanted: range) -> Iterator[Part]:
    if size := size_of(array.element):
        first = max(wanted.start - whole.address, 0) // size
        last = min((wanted.stop - 1 - whole.address) // size, (array.count or 0) - 1)
        for index in range(first, last + 1):
            yield Part(f"{whole.name}[{index}]", whole.address + index * size, size, array.element, whole.is_alone)
