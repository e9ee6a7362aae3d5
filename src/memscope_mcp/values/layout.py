"""The fields of a structure as a user names them: its own, those of its anonymous members, and those it inherits."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted, shortened, suggestion
from memscope_mcp.values.model import (
    MAX_NESTING,
    Member,
    Object,
    Static,
    Structure,
    Type,
    VirtualPlace,
    name_of,
    nested_too_deeply,
    size_of,
    underlying,
)

MAX_FIELDS = 100_000


class Field(NamedTuple):
    name: str  # `Base::name` if another field hides it, or has the same name
    type: Type
    offset: int  # from the start of the object, or of the last of `virtual_bases`
    bits: int = 0
    bit_offset: int = 0  # below 8
    owner: str = ""  # the class that declares it
    virtual_bases: tuple[VirtualPlace, ...] = ()  # the way to the base that it lies in
    in_union: bool = False

    def address_in(self, address: int, read: Callable[[int, int], bytes]) -> int:
        """Return its address in the object at `address`. Memory is read only for a field of a virtual base."""
        for place in self.virtual_bases:
            address += place.pointer_offset
            table = int.from_bytes(read(address, place.pointer_size), "little")
            address += int.from_bytes(read(table + place.entry_offset, place.entry_size), "little", signed=True)
        return address + self.offset


def fields_of(structure: Structure) -> Mapping[str, Field]:
    """Return the fields by name, with the inherited ones first. Static members are not among them."""
    return _flattened(structure).fields


def statics_of(structure: Structure) -> Mapping[str, Static]:
    """Return the static members by name, with the inherited ones."""
    return _flattened(structure).statics


def field_named(structure: Structure, name: str) -> Field:
    """Return a field, or raise `NOT_FOUND` with the nearest names."""
    fields = fields_of(structure)
    if found := fields.get(name):
        return found
    for field in fields.values():
        if f"{field.owner}::{field.name}" == name:
            return field
    if inherited := [other for other in fields if other.endswith(f"::{name}")]:
        advice = f" Several of its bases have one: {', '.join(inherited)}."
    else:
        advice = suggestion(name, fields, 3) or f" It has {shortened(', '.join(fields), 400) or 'none'}."
    raise MemscopeError(Code.NOT_FOUND, f"{name_of(structure)} has no field {quoted(name)}.{advice}")


class _Flattened(NamedTuple):
    fields: dict[str, Field]
    statics: dict[str, Static]


class _Place(NamedTuple):
    """Where a base or an anonymous member lies in the outermost structure."""

    offset: int = 0
    virtual_bases: tuple[VirtualPlace, ...] = ()
    in_union: bool = False
    classes: tuple[str, ...] = ()  # from the outermost one to the one that declares its fields


def _flattened(structure: Structure) -> _Flattened:
    known: _Flattened | None = structure.flattened
    if known is None:
        walk = _Walk()
        walk.visit(structure, _Place(classes=(structure.name,)), 0)
        known = structure.flattened = _Flattened(_by_unique_name(walk.found), walk.statics)
    return known


class _Walk:
    def __init__(self) -> None:
        self.found: list[tuple[Field, tuple[str, ...]]] = []
        self.statics: dict[str, Static] = {}
        self._virtual_bases: set[str] = set()
        self._steps = 0

    def visit(self, structure: Structure, place: _Place, nesting: int) -> None:
        body = structure.body
        self._steps += 1 + len(body.members)
        if nesting > MAX_NESTING or self._steps > MAX_FIELDS:
            raise nested_too_deeply(place.classes[0])
        if structure.kind == "union":
            place = place._replace(in_union=True)
        for base in body.bases:
            self._visit_base(base.type, base.offset, place, nesting)
        for member in body.members:
            extra_bytes, bit_offset = divmod(member.bit_offset, 8)
            offset = place.offset + member.offset + extra_bytes
            if member.name:
                owner, way = place.classes[-1], place.virtual_bases
                field = Field(member.name, member.type, offset, member.bits, bit_offset, owner, way, place.in_union)
                self.found.append((field, place.classes))
            elif isinstance(inner := underlying(member.type), Structure):
                self.visit(inner, place._replace(offset=offset), nesting + 1)
        self.statics.update((static.name, static) for static in body.statics)

    def _visit_base(self, base_type: Type, offset: int | VirtualPlace, place: _Place, nesting: int) -> None:
        base = underlying(base_type)
        place = place._replace(classes=(*place.classes, base.name))
        if isinstance(offset, int):
            place = place._replace(offset=place.offset + offset)
        elif base.name in self._virtual_bases:
            return  # an object has one, however many ways lead to it
        else:
            self._virtual_bases.add(base.name)
            step = offset._replace(pointer_offset=place.offset + offset.pointer_offset)
            place = place._replace(offset=0, virtual_bases=(*place.virtual_bases, step))
        if isinstance(base, Structure):
            self.visit(base, place, nesting + 1)
        else:
            # A base that is only declared stands as one field, which says so when it is read.
            field = Field(base.name, base, place.offset, owner=base.name, virtual_bases=place.virtual_bases)
            self.found.append((field, place.classes))


def _by_unique_name(found: list[tuple[Field, tuple[str, ...]]]) -> dict[str, Field]:
    """Name the fields as C++ does: a plain name is that of the one field that hides all others of that name."""
    counts = Counter(field.name for field, _ in found)
    rivals: dict[str, list[tuple[str, ...]]] = {}
    for field, classes in found:
        if counts[field.name] > 1:
            rivals.setdefault(field.name, []).append(classes)
    fields: dict[str, Field] = {}
    for field, classes in found:
        others = rivals.get(field.name, [])
        if not all(other[: len(classes)] == classes for other in others):
            is_repeated_base = sum(other[-1] == field.owner for other in others) > 1
            field = field._replace(name="::".join([*(classes[1:] if is_repeated_base else classes[-1:]), field.name]))
        if field.name in fields:
            field = field._replace(name=f"{field.name}@{field.offset}")
        fields[field.name] = field
    return fields


def span_of(field: Field | Member | Object) -> int:
    """Return how many bytes a field touches."""
    return (field.bit_offset + field.bits + 7) // 8 if field.bits else size_of(field.type)
