"""Finds an object's real class, by its RTTI, among the types that are known."""

import re
from collections.abc import Iterator
from contextlib import suppress

from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.rtti import Rtti, Vtable
from memscope_mcp.program.types.catalog import DECLARED
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.process import Module
from memscope_mcp.values.layout import Field, fields_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Incomplete,
    Object,
    Opaque,
    Pointer,
    Structure,
    Type,
    VirtualPlace,
    nested_too_deeply,
    underlying,
)

_MAX_BASES = 4096
# What demanglers and compilers spell differently in one class's name.
_SPELLINGS = [
    (re.compile(r"`anonymous namespace'|\{anonymous\}"), "(anonymous namespace)"),
    (re.compile(r"\b(?:class|struct|union|enum|__ptr64)\b|\[abi:\w+\]"), ""),
    (re.compile(r"\b(long long|long|short) unsigned int\b"), r"unsigned \1"),
    (re.compile(r"\b(long|short) int\b"), r"\1"),
    (re.compile(r"\b__int64\b"), "long long"),
    (re.compile(r"\b(\d+)[uUlL]+\b"), r"\1"),
    (re.compile(r"\btrue\b"), "1"),
    (re.compile(r"\bfalse\b"), "0"),
    (re.compile(r"\bconst ([\w: ]+)"), r"\1 const"),
    (re.compile(r"\s"), ""),
]


def real_object(program: Program, address: int, declared: Type | None) -> Object | None:
    """Return the whole object that a pointer leads into, if it records a class that is known and is not `declared`.

    That class must have `declared` as a base at this very address, since a mere first member has a vtable there too.
    """
    if added := program.types.catalog.type_of_object(address):
        return Object(added, address)
    plain = underlying(declared) if declared else None
    if isinstance(plain, Structure) and not _may_have_vtable(plain):
        return None
    is_void = isinstance(plain, Opaque) and plain.kind == "void"
    if plain and not is_void and not isinstance(plain, Structure | Incomplete):
        return None
    for place in _places_of_vtables(program, address, plain):
        if vtable := vtable_at(program, place):
            start = place - vtable.offset
            classes = classes_of(program, vtable)
            if plain and not is_void:
                wanted = (plain.name, address)
                classes = [found for found in classes if wanted in _named_bases(program, found, start)]
            return Object(classes[0], start) if len(classes) == 1 else None
    return None


def vtable_at(program: Program, address: int) -> Vtable | None:
    """Return the vtable that the word at an address points to."""
    word = read_prefix(program.memory, address, program.arch.pointer_size)
    return vtable_named_by(program, int.from_bytes(word, "little"))


def vtable_named_by(program: Program, table: int) -> Vtable | None:
    """Return the vtable that a word points to, if it does."""
    if not (module := program.modules.find_by_address(table)):
        return None
    cache: dict[Module, dict[int, Vtable]] = program.images.facts.cache("vtables")
    known = cache.setdefault(module, {})
    if table not in known and (vtable := Rtti(program).vtable(table)):
        program.images.facts.note_use(module)
        known[table] = vtable
    return known.get(table)


def classes_of(program: Program, vtable: Vtable) -> list[Structure]:
    """Return the types that have the name of a vtable's class: those of its module, or else the user's."""
    catalog = program.types.catalog
    found: list[Type] = []
    if module := program.modules.find_by_address(vtable.record):
        with suppress(MemscopeError):  # damaged debug information tells no class
            for name in _names_in(program, module, vtable.name):
                found += [row.type for row in catalog.types_in(module.path, name)]
    if not found and DECLARED in catalog.added:
        found += catalog.added[DECLARED].types_named(vtable.name)
    return [plain for plain in dict.fromkeys(map(underlying, found)) if isinstance(plain, Structure)]


def bases_of(program: Program, structure: Structure, address: int | None) -> Iterator[tuple[Structure, int]]:
    """Yield each direct and indirect base with its offset. Without the object's address, virtual ones are left out."""
    waiting = [(structure, 0, 0)]
    for _ in range(_MAX_BASES):
        if not waiting:
            return
        derived, start, nesting = waiting.pop()
        if nesting > MAX_NESTING:
            break
        for base in derived.body.bases:
            if not isinstance(base.offset, VirtualPlace):
                offset = start + base.offset
            elif address is not None:
                way = Field("", base.type, 0, virtual_bases=(base.offset,))
                offset = way.address_in(address + start, program.read) - address
            else:
                continue
            if isinstance(plain := underlying(base.type), Structure):
                yield plain, offset
                waiting.append((plain, offset, nesting + 1))
    raise nested_too_deeply(structure.name)


def _named_bases(program: Program, structure: Structure, address: int) -> set[tuple[str, int]]:
    with suppress(MemscopeError):  # an object that is being freed may have lost its tables
        return {(base.name, address + offset) for base, offset in bases_of(program, structure, address)}
    return set()


def _may_have_vtable(structure: Structure) -> bool:
    """Return False for a structure whose first bytes are a field that is no pointer."""
    for field in fields_of(structure).values():
        if field.offset == 0 and not field.virtual_bases:
            return isinstance(underlying(field.type), Pointer)
    return True


def _places_of_vtables(program: Program, address: int, declared: Type | None) -> Iterator[int]:
    """With MSVC, a class whose virtual functions all come from a virtual base has no vtable at its start."""
    yield address
    if isinstance(declared, Structure):
        yield from sorted({place for _, place in _named_bases(program, declared, address)} - {address})


def _names_in(program: Program, module: Module, name: str) -> list[str]:
    """Return how a module's debug information spells a class that its RTTI calls `name`."""
    if re.fullmatch(r"[\w:]+", name) or program.types.catalog.types_in(module.path, name):
        return [name]
    cache: dict[Module, dict[str, list[str]]] = program.images.facts.cache("spellings of classes")
    known = cache.setdefault(module, {})
    if name not in known:
        wanted = _plainly(name)
        clue = max(
            re.findall(r"\w+", wanted.replace("(anonymousnamespace)", "").partition("<")[0]), key=len, default=""
        )
        names = {other for source in program.types.catalog.sources_of(module) for other in source.names()}
        known[name] = [other for other in names if clue in other and _plainly(other) == wanted]
    return known[name]


def _plainly(name: str) -> str:
    for pattern, replacement in _SPELLINGS:
        name = pattern.sub(replacement, name)
    return name
