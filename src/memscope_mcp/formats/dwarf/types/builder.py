"""Turns entries into types. The members of a structure and the target of a pointer are read when they are wanted."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import PureWindowsPath
from typing import Literal, TypeVar

from memscope_mcp.formats.dwarf import constants as dw
from memscope_mcp.formats.dwarf import forms
from memscope_mcp.formats.dwarf.lines import LineTable
from memscope_mcp.formats.dwarf.types.index import Names
from memscope_mcp.formats.dwarf.types.members import check_members, member_of, offset_of, virtual_place
from memscope_mcp.formats.dwarf.types.scalars import CHARACTERS, base_type_of, constant, integer
from memscope_mcp.formats.dwarf.units import Entry, Unit
from memscope_mcp.formats.image import malformed
from memscope_mcp.values import model
from memscope_mcp.values.model import (
    Array,
    Base,
    Body,
    Enum,
    Incomplete,
    Opaque,
    Pointer,
    Static,
    Structure,
    Type,
    without_typedefs,
)
from memscope_mcp.values.types import Scalar

_Result = TypeVar("_Result")

_QUALIFIERS = {dw.TAG_CONST_TYPE, dw.TAG_VOLATILE_TYPE, dw.TAG_RESTRICT_TYPE, dw.TAG_ATOMIC_TYPE, dw.TAG_IMMUTABLE_TYPE}
_POINTERS = {dw.TAG_POINTER_TYPE, dw.TAG_REFERENCE_TYPE, dw.TAG_RVALUE_REFERENCE_TYPE}
_KINDS: dict[int, Literal["struct", "union", "class"]] = {
    dw.TAG_STRUCTURE_TYPE: "struct",
    dw.TAG_UNION_TYPE: "union",
    dw.TAG_CLASS_TYPE: "class",
}
_ARGUMENTS = {dw.TAG_TEMPLATE_TYPE_PARAMETER, dw.TAG_TEMPLATE_VALUE_PARAMETER, dw.TAG_GNU_TEMPLATE_PARAMETER_PACK}
_PARTS = {dw.TAG_MEMBER, dw.TAG_VARIABLE, dw.TAG_INHERITANCE, *_ARGUMENTS}
_UNUSUAL_ARRAY = {dw.AT_BIT_STRIDE, dw.AT_DATA_LOCATION, dw.AT_ORDERING}
_REFERENCES = {*forms.UNIT_REFERENCES, *forms.SHARED_REFERENCES, dw.FORM_REF_ADDR}


class TypeBuilder:
    """`guard` is entered for each lazy read, and `locate` gives the address of a static member by its full name."""

    def __init__(
        self,
        names: Names,
        guard: Callable[[], AbstractContextManager[None]],
        complete: model.Completer,
        locate: Callable[[str], int | None],
    ) -> None:
        self._names = names
        self._guard = guard
        self._complete = complete
        self._locate = locate
        self._built: dict[tuple[Unit, int], Type] = {}

    def type_of(self, user: Entry, nesting: int = 0) -> Type:
        """Return the type that a variable, a member or another type refers to."""
        for origin in user.with_origins():
            if target := origin.target(dw.AT_TYPE):
                return self.build(target, nesting + 1)
        return model.VOID

    def build(self, entry: Entry, nesting: int = 0) -> Type:
        """Return the type that an entry describes."""
        key = entry.unit, entry.offset
        if key not in self._built:
            if nesting > model.MAX_NESTING:
                raise malformed(f"a type contains itself, or is nested more than {model.MAX_NESTING} deep")
            self._built[key] = self._build(entry, nesting)
        return self._built[key]

    def note_place(self, entry: Entry) -> None:
        """Give a structure or an enum its file and line. That takes time, and only matters if it has a namesake."""
        for _ in range(model.MAX_NESTING):
            if (entry.tag not in _QUALIFIERS and entry.tag != dw.TAG_TYPEDEF) or dw.AT_TYPE not in entry.values:
                break
            entry = entry.unit.referenced(entry.values[dw.AT_TYPE])
        found = self.build(entry)
        if isinstance(found, Structure | Enum) and not found.where and dw.AT_DECL_FILE in entry.values:
            file = LineTable(entry.unit, "", has_rows=False).file(entry.number(dw.AT_DECL_FILE))
            found.where = f"{PureWindowsPath(file).name}:{entry.number(dw.AT_DECL_LINE)}"

    def _build(self, entry: Entry, nesting: int) -> Type:
        if in_type_unit := entry.target(dw.AT_SIGNATURE):
            return self.build(in_type_unit, nesting + 1)
        if entry.tag in _QUALIFIERS:
            return self.type_of(entry, nesting)
        if entry.tag in _POINTERS:
            size = entry.number(dw.AT_BYTE_SIZE, entry.unit.encoding.address_size)
            if size not in (4, 8):
                raise malformed(f"a pointer has {size} bytes")
            return Pointer(self._later(self.type_of, entry), size, is_reference=entry.tag != dw.TAG_POINTER_TYPE)
        if entry.tag in _KINDS:
            return self._structure(entry)
        match entry.tag:
            case dw.TAG_BASE_TYPE:
                return base_type_of(entry)
            case dw.TAG_TYPEDEF:
                return self._typedef(entry, nesting)
            case dw.TAG_ARRAY_TYPE:
                return self._array(entry, nesting)
            case dw.TAG_ENUMERATION_TYPE:
                return self._enum(entry, nesting)
        return self._opaque(entry, nesting)

    def _later(self, read: Callable[..., _Result], *arguments: object) -> Callable[[], _Result]:
        def guarded() -> _Result:
            with self._guard():
                return read(*arguments)

        return guarded

    def _children(self, parent: Entry, tags: set[int]) -> list[Entry]:
        rows = self._names.outliner.tables.children(parent.unit, parent.offset)
        return [parent.unit.entry_at(offset) for offset, _, abbreviation in rows if abbreviation.tag in tags]

    def _typedef(self, entry: Entry, nesting: int) -> Type:
        name, target = self._names.of(entry), self.type_of(entry, nesting)
        if name in CHARACTERS and isinstance(plain := without_typedefs(target), Scalar):
            return model.base_type(name, "char" if plain.bounds[0] < 0 else "unsigned char", plain.size)
        return model.Typedef(name, target, entry.number(dw.AT_ALIGNMENT)) if name else target

    def _opaque(self, entry: Entry, nesting: int) -> Opaque:
        name, size, word = self._names.of(entry), entry.number(dw.AT_BYTE_SIZE), entry.unit.encoding.address_size
        if entry.tag == dw.TAG_SUBROUTINE_TYPE:
            return Opaque(name, size) if size else Opaque("function", kind="function")  # Go's are values
        if entry.tag == dw.TAG_PTR_TO_MEMBER_TYPE:
            target = without_typedefs(self.type_of(entry, nesting))
            is_method = isinstance(target, Opaque) and target.kind == "function"
            return Opaque("pointer to member", size or (2 * word if is_method else word))
        if entry.tag == dw.TAG_UNSPECIFIED_TYPE:
            return Opaque(name, word) if "nullptr" in name else model.VOID
        if not size:
            raise malformed(f"an entry with the tag {entry.tag:#x} stands where a type belongs")
        return Opaque(name or "unknown", size)

    def _array(self, entry: Entry, nesting: int) -> Type:
        found = self.type_of(entry, nesting)
        ranges = self._children(entry, {dw.TAG_SUBRANGE_TYPE, dw.TAG_ENUMERATION_TYPE})
        is_foreign = entry.unit.root.number(dw.AT_LANGUAGE) in dw.LANGS_COUNTING_FROM_ONE
        for part in (entry, *ranges):
            has_gaps = dw.AT_BYTE_STRIDE in part.values and part.number(dw.AT_BYTE_STRIDE) != model.size_of(found)
            if is_foreign or has_gaps or _UNUSUAL_ARRAY & part.values.keys() or part.tag == dw.TAG_ENUMERATION_TYPE:
                return Opaque(entry.text(dw.AT_NAME) or "array", entry.number(dw.AT_BYTE_SIZE))
        if len(ranges) > model.MAX_NESTING:
            raise malformed(f"an array has {len(ranges)} dimensions")
        for count in [_count(part) for part in reversed(ranges)] or [None]:
            found = Array(found, count, dw.AT_GNU_VECTOR in entry.values)
        return found

    def _enum(self, entry: Entry, nesting: int) -> Type:
        name, size = self._names.of(entry), entry.number(dw.AT_BYTE_SIZE)
        if dw.AT_DECLARATION in entry.values and not size:
            return Incomplete(name, "enum", self._complete)
        enumerators = self._children(entry, {dw.TAG_ENUMERATOR})
        stored = {row.text(dw.AT_NAME): row.values[dw.AT_CONST_VALUE] for row in enumerators}
        base = without_typedefs(self.type_of(entry, nesting))
        if base is model.VOID:  # before DWARF 3
            is_signed = any(isinstance(value.stored, int) and value.stored < 0 for value in stored.values())
        else:
            is_signed, size = isinstance(base, Scalar) and base.bounds[0] < 0, size or model.size_of(base)
        base_name = base.name if isinstance(base, Scalar) else f"{'int' if is_signed else 'uint'}{8 * size}"
        base = model.base_type(base_name, "signed" if is_signed else "unsigned", size)
        if not isinstance(base, Scalar) or entry.number(dw.AT_ENDIANITY) == dw.END_BIG:
            return Opaque(name, size)
        values = {label: integer(value, size, is_signed=is_signed) for label, value in stored.items()}
        return Enum(name, base, values)

    def _structure(self, entry: Entry) -> Type:
        name, kind, size = self._names.of(entry), _KINDS[entry.tag], entry.values.get(dw.AT_BYTE_SIZE)
        if dw.AT_DECLARATION in entry.values:
            return Incomplete(name, kind, self._complete)
        if not size or not _is_constant(size):
            return Opaque(f"{name or kind} of varying size")
        is_foreign = entry.unit.root.number(dw.AT_LANGUAGE) not in (*dw.LANGS_C, *dw.LANGS_C_PLUS_PLUS)
        if is_foreign and self._children(entry, {dw.TAG_VARIANT_PART}):
            return Opaque(name, size.number)  # such as Rust's enums, whose members depend on the value
        structure = Structure(name, kind, size.number, Body)
        structure.load = self._later(self._body, entry, structure)
        return structure

    def _body(self, entry: Entry, structure: Structure) -> Body:
        members, bases, statics = [], [], []
        parts = self._children(entry, _PARTS)
        for part in parts:
            if part.tag == dw.TAG_INHERITANCE:
                place = virtual_place(part) if part.number(dw.AT_VIRTUALITY) else offset_of(part)
                if isinstance(place, int) and place > structure.size:
                    raise malformed(f"a base lies outside the {structure.size} bytes of {structure.name}")
                bases.append(Base(self.type_of(part), place))
            elif part.tag == dw.TAG_VARIABLE or (part.tag == dw.TAG_MEMBER and _is_static(part)):
                statics.append(self._static(part))
            elif part.tag == dw.TAG_MEMBER:
                member = member_of(part, self.type_of(part))
                if member.name or not member.bits:
                    members.append(member)
        check_members(structure, members)
        arguments = self._arguments([part for part in parts if part.tag in _ARGUMENTS])
        member_alignment = max((part.number(dw.AT_ALIGNMENT) for part in parts if part.tag == dw.TAG_MEMBER), default=0)
        return Body(members, bases, statics, list(arguments), entry.number(dw.AT_ALIGNMENT), member_alignment)

    def _static(self, entry: Entry) -> Static:
        found, locate = self.type_of(entry), partial(self._locate, self._names.of(entry))
        return Static(entry.text(dw.AT_NAME), found, locate, constant(entry, found))

    def _arguments(self, parts: list[Entry]) -> Iterator[Type | int]:
        for part in parts:
            is_pack = part.tag == dw.TAG_GNU_TEMPLATE_PARAMETER_PACK
            for argument in self._children(part, _ARGUMENTS) if is_pack else [part]:
                found = self.type_of(argument)
                known = constant(argument, found)
                yield int(known) if isinstance(known, int) else found


def _is_static(member: Entry) -> bool:
    return dw.AT_DECLARATION in member.values or dw.AT_EXTERNAL in member.values


def _is_constant(value: forms.Value) -> bool:
    return isinstance(value.stored, int) and value.form not in _REFERENCES


def _count(subrange: Entry) -> int | None:
    """Return None for a flexible array, and for one whose length is only known when the program runs."""
    if count := subrange.values.get(dw.AT_COUNT):
        return count.number if _is_constant(count) and count.stored not in (-1, (1 << 64) - 1) else None
    last = subrange.values.get(dw.AT_UPPER_BOUND)
    if not last or not _is_constant(last):
        return None
    size = subrange.unit.encoding.address_size
    return max(0, integer(last, size, is_signed=True) + 1 - subrange.number(dw.AT_LOWER_BOUND))
