"""The one model of types: plain records, which debug information, declarations and plugins all build.

The built-in types of `values.types` are cases of it. Qualifiers such as `const` are left out. A structure's body and a
pointer's target are given as functions, which are called when they are first wanted, so types may refer to each other.
"""

import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.values.types import CSTRING, TYPES, U32STRING, WSTRING, Bytes, Composite, Scalar, Text, ValueType

Encoding: TypeAlias = Literal["signed", "unsigned", "bool", "float", "x87", "char", "unsigned char"]

MAX_NESTING = 64  # of typedefs, bases and members by value. Damaged debug information can make them loop


@dataclass(frozen=True)
class Character(Scalar):
    """An integer of which an array, or a pointer to one, is text. `base_type` makes it."""


@dataclass(frozen=True)
class WideNumber:
    """A number that `struct` cannot unpack: a 128-bit integer or float, or the 80 bits of x87's `long double`."""

    name: str
    size: int
    encoding: Encoding


@dataclass(frozen=True)
class Opaque:
    """A type with no value to show but its bytes, if it has any: `void`, a function, or a pointer to a member."""

    name: str
    size: int = 0
    kind: Literal["void", "function", "opaque"] = "opaque"


VOID = Opaque("void", kind="void")


@dataclass(eq=False)
class Pointer:
    """A pointer, or a C++ reference."""

    load: Callable[[], "Type"]
    size: int
    is_reference: bool = False
    view: "View | None" = None  # shows it in place of the address, also when no depth is left
    is_managed: bool = False  # a garbage collector must see each write to it

    @cached_property
    def target(self) -> "Type":
        return self.load()

    @property
    def name(self) -> str:
        return _spelled(self)


@dataclass(eq=False)
class Array:
    """Adjacent elements. `int[2][3]` is an array of two `int[3]`, and a flexible array has no count."""

    element: "Type"
    count: int | None
    is_vector: bool = False  # such as `__m128`, which is aligned as a whole

    @property
    def size(self) -> int:
        return self.count * size_of(self.element) if self.count else 0

    @property
    def name(self) -> str:
        return _spelled(self)


@dataclass(eq=False)
class Typedef:
    name: str
    target: "Type"
    align: int = 0  # if the source asks for one

    @property
    def size(self) -> int:
        return size_of(self)


@dataclass(eq=False)
class Enum:
    """An integer with names. Each value is as `base` reads it, so it is negative only if that is signed."""

    name: str  # empty if it has none
    base: Scalar
    values: Mapping[str, int]
    where: str = ""  # such as its file and line, which tells it from another type of its name

    @property
    def size(self) -> int:
        return self.base.size


class Member(NamedTuple):
    """A field of a structure. A bit-field begins `bit_offset` bits above the lowest bit of the byte at `offset`."""

    name: str  # empty for an anonymous structure or union, whose own members count as the outer one's
    offset: int
    type: "Type"
    bits: int = 0  # 0 unless it is a bit-field
    bit_offset: int = 0


class VirtualPlace(NamedTuple):
    """Where an object records the place of a virtual base.

    The object has a pointer to a table at `pointer_offset`. The signed number at `entry_offset` in that table is the
    distance from that pointer to the base. For GCC and Clang this is the vtable, and for MSVC the vbtable.
    """

    pointer_offset: int
    pointer_size: int
    entry_offset: int
    entry_size: int


class Base(NamedTuple):
    """A direct base class. A virtual base that is inherited through another may be listed too."""

    type: "Type"
    offset: int | VirtualPlace


class Static(NamedTuple):
    """A static member. `locate` gives its address at this moment, or None if it has none, as a `constant` need not.

    It may raise a `MemscopeError` that says why there is none.
    """

    name: str
    type: "Type"
    locate: Callable[[], int | None] = lambda: None
    constant: int | float | str | None = None


class Body(NamedTuple):
    members: Sequence[Member] = ()
    bases: Sequence[Base] = ()
    statics: Sequence[Static] = ()
    template_arguments: Sequence["Type | int"] = ()
    alignment: int | None = None  # what the source asks for the whole, or 0. None if that is not recorded
    member_alignment: int = 0  # the greatest that it asks for a member


# Gives an object's value in its own way, as for a container. It takes an `ObjectReader` and the `Object`.
View: TypeAlias = Callable[[Any, "Object"], Any]


class Elements(NamedTuple):
    """The adjacent elements that an index in an address chooses from."""

    type: "Type"
    address: int
    length: int


# Takes an `ObjectReader`, the `Object`, and a function with which to read any pointer on the way to its elements.
Indexer: TypeAlias = Callable[[Any, "Object", Callable[[int], int]], Elements]


@dataclass(eq=False)
class Structure:
    """A structure, a union or a class. Its name has its namespaces and template arguments, but no `struct`."""

    name: str  # empty if it has none
    kind: Literal["struct", "union", "class"]
    size: int
    load: Callable[[], Body]
    where: str = ""  # such as its file and line, which tells it from another type of its name
    view: View | None = None
    elements: Indexer | None = None  # then `[2]` on it, or on a pointer to it, is one of these
    flattened: Any = field(default=None, init=False, repr=False)  # kept here by `values.layout`

    @cached_property
    def body(self) -> Body:
        return self.load()


@dataclass(eq=False)
class Incomplete:
    """A type that is only declared here. `complete` looks for its definition, which another unit or module may have."""

    name: str
    kind: Literal["struct", "union", "class", "enum"]
    complete: "Completer" = lambda _: None

    @property
    def size(self) -> int:
        return size_of(self)


Completer: TypeAlias = Callable[[Incomplete], Structure | Enum | None]

Type: TypeAlias = (
    Scalar | Composite | Text | Bytes | WideNumber | Opaque | Pointer | Array | Typedef | Enum | Structure | Incomplete
)


class Object(NamedTuple):
    """Something to decode. It lies at an address, or is only bytes, as in a register, or its bytes are read already."""

    type: Type
    address: int | None
    data: bytes | None = None
    depth: int = 0  # how many more times pointers are followed
    bits: int = 0  # as in a `Member`, if it is a bit-field
    bit_offset: int = 0


_INTEGER_CODES = {1: "b", 2: "h", 4: "i", 8: "q"}
_FLOAT_CODES = {2: "e", 4: "f", 8: "d"}
_TEXT_BY_UNIT = {text.unit: text for text in (CSTRING, WSTRING, U32STRING)}
_WIDE_CHARACTER_NAMES = ("wchar_t", "char16_t", "char32_t", "WCHAR")
_NUMBER_NAMES = ("int8_t", "uint8_t", "__int8")  # some headers make these of plain `char`


def base_type(name: str, encoding: Encoding, size: int) -> Scalar | WideNumber | Opaque:
    """Return the type of a number, a flag or a character.

    The two `char` encodings are for what holds text: `char`, `wchar_t` and `char16_t`. C's `signed char` and
    `unsigned char` hold numbers, so they are `signed` and `unsigned`.
    """
    if encoding == "x87":
        return WideNumber(name, size, encoding) if size >= 10 else Opaque(name, size)
    code = (_FLOAT_CODES if encoding == "float" else _INTEGER_CODES).get(size)
    if code is None:
        is_wide = size == 16 and encoding in ("signed", "unsigned", "float")
        return WideNumber(name, size, encoding) if is_wide else Opaque(name, size)
    if encoding == "float":
        return Scalar(name, struct.Struct(f"<{code}"), "float")
    if encoding == "bool" and size == 1:
        return Scalar(name, struct.Struct("<?"), "bool")
    layout = struct.Struct(f"<{code if encoding in ('signed', 'char') else code.upper()}")
    is_character = encoding in ("char", "unsigned char") and size <= 4
    return Character(name, layout, "integer") if is_character else Scalar(name, layout, "integer")


def pointer_to(target: Type, size: int, *, is_reference: bool = False) -> Pointer:
    return Pointer(lambda: target, size, is_reference)


def without_typedefs(found: Type) -> Type:
    """Return the type behind any typedefs, without looking for the definition of an `Incomplete`."""
    for _ in range(MAX_NESTING):
        if not isinstance(found, Typedef):
            return found
        found = found.target
    raise nested_too_deeply(found.name)


def underlying(found: Type) -> Type:
    """Return the type behind any typedefs. It is `Incomplete` only if no definition can be found."""
    plain = without_typedefs(found)
    if isinstance(plain, Incomplete):
        return plain.complete(plain) or plain
    return plain


def text_of(element: Type) -> Text | None:
    """Return the text that an array of this type holds, if it is a character. In C, the wide ones are typedefs."""
    plain, is_wide = without_typedefs(element), False
    while isinstance(element, Typedef):
        if element.name in _NUMBER_NAMES:
            return None
        is_wide = is_wide or element.name in _WIDE_CHARACTER_NAMES
        element = element.target
    if isinstance(plain, Character) or (is_wide and isinstance(plain, Scalar)):
        return _TEXT_BY_UNIT.get(plain.size)
    return None


def as_builtin(found: Type, pointer: Scalar) -> ValueType | None:
    """Return the built-in type that has the same bytes, if there is one."""
    plain = underlying(found)
    if isinstance(plain, Pointer):
        return pointer if plain.size == pointer.size else None
    if isinstance(plain, Enum):
        plain = plain.base
    if isinstance(plain, Scalar) and plain.kind != "pointer":
        scalars = (other for other in TYPES.values() if isinstance(other, Scalar))
        return next((other for other in scalars if other.layout.format == plain.layout.format), None)
    return plain if isinstance(plain, ValueType) else None


def is_signed(found: Type) -> bool:
    plain = underlying(found)
    base = plain.base if isinstance(plain, Enum) else plain
    if isinstance(base, WideNumber):
        return base.encoding == "signed"
    return isinstance(base, Scalar) and base.bounds[0] < 0


def size_of(found: Type) -> int:
    """Return how many bytes a type takes, or raise `UNKNOWN_TYPE` if that is not known."""
    plain = underlying(found)
    if isinstance(plain, Incomplete):
        detail = f"{plain.kind} {plain.name} is only declared: no debug information says what is in it."
        raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint="Give its definition to defineTypes.")
    if isinstance(plain, Text):
        raise MemscopeError(Code.UNKNOWN_TYPE, f"{plain.name} has no fixed size. Use an array of characters.")
    return plain.size


def name_of(found: Type) -> str:
    """Return a type's name as a user sees it, also if it has none."""
    if found.name:
        return found.name
    return f"(anonymous {found.kind if isinstance(found, Structure | Incomplete) else 'enum'})"


def nested_too_deeply(name: str) -> MemscopeError:
    detail = f"The type {name} contains itself, or is nested more than {MAX_NESTING} deep. Its description is damaged."
    return MemscopeError(Code.INVALID_IMAGE, detail)


def _spelled(found: Type) -> str:
    """Return the name of a pointer or an array as C writes it, such as `char *[4]` or `int (*)[4]`."""
    declarator = ""
    for _ in range(MAX_NESTING):
        if isinstance(found, Pointer):
            declarator = ("&" if found.is_reference else "*") + declarator
            found = found.target
        elif isinstance(found, Array):
            if declarator.startswith(("*", "&")):
                declarator = f"({declarator})"
            declarator += f"[{'' if found.count is None else found.count}]"
            found = found.element
        else:
            return name_of(found) + ("" if declarator.startswith("[") else " ") + declarator
    raise nested_too_deeply("of a pointer")
