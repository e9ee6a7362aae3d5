"""Declarations as they were written, before any name in them is looked up."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from memscope_mcp.formats.declarations.tokens import Token


class Expression(NamedTuple):
    tokens: Sequence[Token]
    scope: str  # the namespace or class that it stands in
    line: int


@dataclass
class Attributes:
    packed: bool = False
    unaligned: bool = False  # MSVC's word for what a pointer leads to, and IDA's for `packed`
    alignments: list[Expression] = field(default_factory=list)
    has_alignas: bool = False  # which, unlike an attribute, may not ask for less than the type has


class Reference(NamedTuple):
    name: str
    tag: str  # such as `struct`, or empty
    scope: str
    line: int


class PointerTo(NamedTuple):
    target: "Written"
    size: int  # 0 for the program's own width
    is_reference: bool


class ArrayOf(NamedTuple):
    element: "Written"
    length: Expression | None
    line: int


class Function(NamedTuple):
    result: "Written"
    parameters: str


class Field(NamedTuple):
    name: str  # empty for an anonymous structure, and for a bit-field that only pads
    type: "Written"
    line: int
    attributes: Attributes
    bits: Expression | None = None
    place: Expression | None = None  # what follows `@`
    stated_offset: int | None = None  # by its comment, or by the name that Ghidra gave it


@dataclass(eq=False)
class Record:
    name: str
    kind: Literal["struct", "union", "class"]
    line: int
    attributes: Attributes
    pack: int = 0
    bases: list[Reference] = field(default_factory=list)
    fields: list[Field] = field(default_factory=list)
    has_methods: bool = False
    has_virtuals: bool = False
    is_plain: bool | None = True  # "plain old data", whose padding GCC leaves alone. None if compilers disagree
    stated_size: int | None = None  # by its comment
    is_cpp: bool = False  # whether its text has anything that only C++ has


@dataclass(eq=False)
class Enumeration:
    name: str
    line: int
    attributes: Attributes
    base: "Written | None"
    values: dict[str, Expression | None] = field(default_factory=dict)


@dataclass(eq=False)
class Alias:
    name: str
    line: int
    type: "Written"
    attributes: Attributes


@dataclass(eq=False)
class Constant:
    """A `const` variable with its value."""

    name: str
    line: int
    type: "Written"
    value: Expression


Written: TypeAlias = Reference | PointerTo | ArrayOf | Function | Record | Enumeration
Definition: TypeAlias = Record | Enumeration | Alias


@dataclass
class Declarations:
    """What one text or several declare, by full name."""

    types: dict[str, Definition] = field(default_factory=dict)
    constants: dict[str, Constant | Enumeration] = field(default_factory=dict)
    short_names: dict[str, str] = field(default_factory=dict)  # in C, a nested type is known outside too
    assertions: list[Expression] = field(default_factory=list)

    def update(self, later: "Declarations") -> None:
        """Add later declarations, which replace those of their names. A replaced enum takes its constants along."""
        replaced = {self.types.pop(key, None) for name in later.types for key in (name, f"struct {name}")}
        self.types |= later.types
        self.constants = {name: each for name, each in self.constants.items() if each not in replaced}
        self.constants |= later.constants
        self.short_names |= later.short_names


def within(scope: str, name: str) -> str:
    return f"{scope}::{name}" if scope else name
