"""The entries of a project."""

import unicodedata
from dataclasses import dataclass, field
from typing import NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError, quoted

MAX_NAME_LENGTH = 200


class Signature(NamedTuple):
    """As `makeSignature` gives it: the place is `offset` bytes after the pattern's one hit in the module."""

    module: str
    pattern: str
    offset: int = 0


class Place(NamedTuple):
    """Where an entry lies, in a form that outlasts a run. `Project.place_of` makes one, and `resolve` finds it."""

    where: str | Signature  # an address expression, or a signature
    builds: tuple[tuple[str, str], ...] = ()  # the module and build of each bare offset, if not as the project has it
    run: str = ""  # for an address outside all modules, the one run of the program in which it holds

    @property
    def text(self) -> str:
        """The expression, or the signature as a person would read it."""
        if isinstance(self.where, str):
            return self.where
        module, pattern, offset = self.where
        return f"{hex_address(offset)} after {pattern} in {module}" if offset else f"{pattern} in {module}"


@dataclass(frozen=True, slots=True)
class Name:
    """What `$name` stands for."""

    name: str
    place: Place
    type: str = ""  # without one, it has that of its expression, if any
    count: int = 0  # elements, or the most characters of a string, or the length of bytes; 0 for a single value
    bit_offset: int = 0  # of a bit-field, from the lowest bit of the first byte
    bits: int = 0  # 0 unless it is a bit-field
    description: str = ""


class Link(NamedTuple):
    """An address in a patch's bytes, which is filled in for each run."""

    side: str  # "writes" or "expects"
    offset: int
    size: int  # 0 if nothing is filled in, and the bytes only depend on the place being found
    counted_from: int  # for a distance, the offset of its instruction's end; 0 for a whole address
    to: Place  # it keeps its own builds, since nobody who confirms the patch's place has checked this one


@dataclass(frozen=True, slots=True)
class Patch:
    """Bytes to write at a place, and those that they replace."""

    name: str
    place: Place
    writes: bytes
    expects: bytes
    description: str = ""
    links: tuple[Link, ...] = ()


@dataclass
class Contents:
    """All that a project holds. Names and patches are keyed by their names, in the order of the file."""

    names: dict[str, Name] = field(default_factory=dict)
    patches: dict[str, Patch] = field(default_factory=dict)
    types: tuple[str, ...] = ()  # texts of C declarations, in order
    builds: dict[str, str] = field(default_factory=dict)  # by module, the build that the entries were made for

    def copy(self) -> "Contents":
        return Contents(dict(self.names), dict(self.patches), self.types, dict(self.builds))


def is_name_character(character: str) -> bool:
    """Return whether it is a letter, a digit or `_`. Many scripts write a part of a letter as a combining mark."""
    return character.isalnum() or character == "_" or unicodedata.category(character) in ("Mn", "Mc")


def check_entry_name(name: str) -> str:
    """Return the name of a `Name` or a `Patch`, or raise `INVALID_ARGUMENT` if it cannot be one."""
    is_spelled_well = name.replace("_", "a").isalnum() or all(map(is_name_character, name))
    if not is_spelled_well or not 1 <= len(name) <= MAX_NAME_LENGTH:
        detail = f"A name is 1 to {MAX_NAME_LENGTH} letters, digits and _, so {quoted(name)} cannot be one."
        raise MemscopeError(Code.INVALID_ARGUMENT, detail)
    return name
