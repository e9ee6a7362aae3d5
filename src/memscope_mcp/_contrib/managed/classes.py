"""Classes and fields as any runtime of ECMA-335 has them, and what a plugin tells about its own."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

STATIC, LITERAL = 0x10, 0x40  # among a field's attributes


class Element(IntEnum):
    """The kinds of types in a signature."""

    VOID = 0x01
    BOOLEAN = 0x02
    CHAR = 0x03
    I1 = 0x04
    U1 = 0x05
    I2 = 0x06
    U2 = 0x07
    I4 = 0x08
    U4 = 0x09
    I8 = 0x0A
    U8 = 0x0B
    R4 = 0x0C
    R8 = 0x0D
    STRING = 0x0E
    PTR = 0x0F
    BYREF = 0x10
    VALUETYPE = 0x11
    CLASS = 0x12
    VAR = 0x13
    ARRAY = 0x14
    GENERICINST = 0x15
    TYPEDBYREF = 0x16
    I = 0x18  # noqa: E741
    U = 0x19
    FNPTR = 0x1B
    OBJECT = 0x1C
    SZARRAY = 0x1D
    MVAR = 0x1E


_KEYWORDS = "void bool char sbyte byte short ushort int uint long ulong float double string"
# How C# spells the types that have an element of their own. These stand in the names of arrays and generic classes.
KEYWORDS: Mapping[int, str] = {
    **dict(enumerate(_KEYWORDS.split(), Element.VOID)),
    Element.I: "nint",
    Element.U: "nuint",
    Element.OBJECT: "object",
}


class Signature(NamedTuple):
    """The type of a field or of an array's elements.

    A generic instance is a `VALUETYPE` or a `CLASS` here, so that the element alone tells a value from a reference.
    """

    element: int
    name: str
    class_address: int = 0  # 0 if the class is not loaded, and may be so for one of the `KEYWORDS`


class ManagedField(NamedTuple):
    name: str
    type: Signature
    offset: int  # from the object's header, also in a value type; or in the static data, and then -1 if thread-static
    is_static: bool = False
    is_constant: bool = False
    constant: int | float | str | None = None


class Layout(NamedTuple):
    size: int  # of an object with its header; for a value type, of a boxed one
    fields: Sequence[ManagedField]  # without the inherited ones


@dataclass(eq=False)
class ManagedClass:
    """A loaded class. A runtime gives the same record each time, for as long as the class stays loaded."""

    address: int
    name: str  # with its namespace, outer classes and generic arguments
    assembly: str
    parent: int = 0
    element: int = Element.CLASS  # as in a `Signature` of this class
    is_value: bool = False
    is_enum: bool = False
    item: Signature | None = None  # of an array
    rank: int = 0
    shown: dict[str, Any] = field(default_factory=dict, repr=False)  # its types, which `ManagedTypes` keeps here


class Runtime(ABC):
    """What `ManagedTypes` asks of a runtime. Any thread may ask, and damage raises a `MemscopeError`."""

    label: str  # what stands before the `!`
    pointer_size: int
    bound_size: int = 8  # of the length and the lower bound of one dimension of an array

    @abstractmethod
    def classes(self) -> Sequence[ManagedClass]:
        """Return the classes that are loaded now. While they stay the same, so should the sequence's identity."""

    @abstractmethod
    def class_at(self, address: int) -> ManagedClass:
        """Return the class that a `Signature` or a `parent` names."""

    @abstractmethod
    def class_of_object(self, address: int) -> ManagedClass | None:
        """Return the class of the object that starts at an address, or None if none does. Any address may come."""

    @abstractmethod
    def layout_of(self, found: ManagedClass) -> Layout | None:
        """Return a class's size and fields, or None if the runtime has not worked them out yet."""

    @abstractmethod
    def static_data(self, found: ManagedClass) -> Mapping[int, int]:
        """Return the address of a class's static fields by the id of each domain in which it is initialised."""

    def instance_size(self, found: ManagedClass) -> int | None:
        """Return the `size` of a class's layout. A listing asks only this, which may be had without the fields."""
        layout = self.layout_of(found)
        return layout.size if layout else None

    def unlisted_class(self, name: str) -> ManagedClass | None:
        """Return a class that `classes` lacks, such as a generic value type that is only known as a field's."""
        return None

    def is_declared(self, name: str) -> bool:
        """Return whether an assembly has a class of this name, which need not be loaded."""
        return False


def array_name(item: str, rank: int) -> str:
    return f"{item}[{',' * (rank - 1)}]"


def generic_name(definition: str, arguments: Sequence[str]) -> str:
    """Return `Dictionary<int,string>.Entry` for the definition ``Dictionary`2.Entry``."""
    left = list(arguments)

    def take(match: re.Match[str]) -> str:
        taken, left[:] = left[: int(match[1])], left[int(match[1]) :]
        return f"<{','.join(taken)}>"

    name = re.sub(r"`([0-9]{1,4})", take, definition)
    return f"{name}<{','.join(left)}>" if left else name
