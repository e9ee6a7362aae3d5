"""Reads the name of a type as a user spells it, such as `game!struct Player *[4]` or `game!Node#2`."""

import re
from functools import lru_cache
from typing import NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.values.model import VOID, Array, Encoding, Type, base_type, pointer_to

_MAX_LENGTH = 1 << 16
_MAX_DECLARATORS = 16
_NAMES_CACHED = 256  # a script's loop asks for the same few
_LEADING_WORDS = re.compile(r"(?:(?:const|volatile)\s+)*(?:(struct|union|class|enum)\s+)?")
_MODULE = re.compile(r"([^<>!]+)!(?!=)")
_COUNT = r"\[\s*(0[xX][0-9a-fA-F]{1,16}|[0-9]{1,19})?\s*\]"
_LAST_PART = re.compile(rf"(?:{_COUNT}|(?P<star>[*&])|\((?P<stars>\s*\*[\s*]*)\)|\b(?:const|volatile))$")
_CHOICE = re.compile(r"#([1-9][0-9]{0,5})$")

_C_TYPES: dict[str, tuple[Encoding, int]] = {
    "char": ("char", 1),
    "signed char": ("signed", 1),
    "unsigned char": ("unsigned", 1),
    "char16_t": ("unsigned char", 2),
    "char32_t": ("unsigned char", 4),
    "short": ("signed", 2),
    "unsigned short": ("unsigned", 2),
    "int": ("signed", 4),
    "unsigned": ("unsigned", 4),
    "long long": ("signed", 8),
    "unsigned long long": ("unsigned", 8),
    "__int64": ("signed", 8),
    "unsigned __int64": ("unsigned", 8),
    "__int128": ("signed", 16),
    "unsigned __int128": ("unsigned", 16),
    "float": ("float", 4),
    "double": ("float", 8),
    "bool": ("bool", 1),
    "_Bool": ("bool", 1),
    **{f"int{8 * size}_t": ("signed", size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}_t": ("unsigned", size) for size in (1, 2, 4, 8)},
}


class Spelling(NamedTuple):
    module: str  # or empty
    tag: str  # such as `struct`, or empty
    name: str
    choice: int  # from 1, among the different types of that name; 0 if none is chosen
    declarators: tuple[str | int | None, ...]  # innermost first: `*`, `&`, or an array's count

    def around(self, found: Type, pointer_size: int) -> Type:
        """Return the pointers and arrays that it spells, of the type that its name stands for."""
        for declarator in self.declarators:
            if isinstance(declarator, str):
                found = pointer_to(found, pointer_size, is_reference=declarator == "&")
            else:
                found = Array(found, declarator)
        return found


@lru_cache(_NAMES_CACHED)
def parse_spelling(text: str) -> Spelling:
    """Take a name apart, or raise `UNKNOWN_TYPE` if it is absurdly long."""
    rest, module, tag = text.strip(), "", ""
    for _ in range(2):  # `struct` may stand before the module or after it
        words = _LEADING_WORDS.match(rest)
        assert words
        tag, rest = words[1] or tag, rest[words.end() :]
        if not module and (prefix := _MODULE.match(rest)):
            module, rest = prefix[1].strip(), rest[prefix.end() :].lstrip()
    parts: list[re.Match[str]] = []
    while part := _LAST_PART.search(rest, max(0, len(rest) - 64)):
        parts.append(part)
        rest = rest[: part.start()].rstrip()
        if len(parts) > _MAX_DECLARATORS:
            break
    if len(text) > _MAX_LENGTH or len(parts) > _MAX_DECLARATORS:
        raise MemscopeError(Code.UNKNOWN_TYPE, f"{quoted(text)} is too long for the name of a type.")
    choice = _CHOICE.search(rest)
    name = " ".join(rest[: choice.start() if choice else None].split())
    return Spelling(module, tag, name, int(choice[1]) if choice else 0, _declarators(parts[::-1]))


def _declarators(parts: list[re.Match[str]]) -> tuple[str | int | None, ...]:
    """In `X *(*)[2][3]`, the first star applies first, then the counts from the last, then the star in brackets."""
    done: list[str | int | None] = []
    pending: list[str | int | None] = []
    for part in parts:
        if part["star"]:
            done += [*pending, part["star"]]
            pending = []
        elif part["stars"]:
            pending = [*"*" * part["stars"].count("*"), *pending]
        elif part[0].startswith("["):
            pending.insert(0, int(part[1], 16 if part[1][:2] in ("0x", "0X") else 10) if part[1] else None)
    return (*done, *pending)


@lru_cache(_NAMES_CACHED)
def c_type(name: str, platform: str, pointer_size: int) -> Type | None:
    """Return one of C's own types, which need no debug information. Its words may be in any order, as GCC has them."""
    if name == "void":
        return VOID
    is_windows = platform == "windows"
    long_size = 4 if is_windows else pointer_size
    known: dict[str, tuple[Encoding, int]] = {
        **_C_TYPES,
        "long": ("signed", long_size),
        "unsigned long": ("unsigned", long_size),
        "wchar_t": ("unsigned char", 2) if is_windows else ("char", 4),
        "size_t": ("unsigned", pointer_size),
        "uintptr_t": ("unsigned", pointer_size),
        "intptr_t": ("signed", pointer_size),
    }
    if not is_windows:  # where it is 8 bytes for MSVC and more for MinGW
        known["long double"] = ("x87", 8 + pointer_size)
    words = sorted(name.split(), key=lambda word: (word not in ("signed", "unsigned"), word != "long"))
    if len(words) > 1 and "int" in words:
        words.remove("int")
    if words[:1] == ["signed"] and "char" not in words:
        words = words[1:] or ["int"]
    found = known.get(" ".join(words))
    return base_type(name, *found) if found else None
