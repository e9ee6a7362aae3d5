"""C++ and Rust names as people write them."""

import math
import re
from collections import Counter
from typing import NamedTuple

_LONGEST, _LONGEST_RESULT = 2048, 4096  # the demangler recurses
_MOST_GROWTH, _MOST_MSVC_TEMPLATES = 1 << 20, 20
_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]{0,2}_")
_QUALIFIERS = re.compile(r"(?: ?(?:const|volatile|noexcept|__ptr64|__restrict|__unaligned|&))*\Z")
_CLONE = re.compile(r" \((\.[\w.]+)\)\Z")
_OPERATOR = re.compile(r"\boperator\b")
_NESTING = re.compile(r"[<>()`'{} ]")
_KEYWORDS = re.compile(r"\b(?:class|struct|union|enum) ")


class Demangled(NamedTuple):
    name: str  # Player::hurt
    with_parameters: str  # Player::hurt(int)
    whole: str  # public: void __cdecl Player::hurt(int)


def demangle(symbol: str) -> Demangled | None:
    if not symbol.startswith(("_Z", "?", "_R")) or not (whole := _demangled(symbol)):
        return None
    if symbol.startswith(("_ZT", "_ZG", "_R")):  # vtable for Player
        return Demangled(whole, whole, whole)
    text, clone = (whole[: match.start()], match[1]) if (match := _CLONE.search(whole)) else (whole, "")
    head = text[: _parameters_start(text)]
    operator = _OPERATOR.search(head)
    start = _last_word_start(head[: operator.start()] if operator else head)
    if not (name := head[start:].lstrip("*&")) or (name.startswith("(") and not name.startswith("(anonymous")):
        return Demangled(whole, whole, whole)  # it returns a pointer to a function
    return Demangled(name + clone, text[start:].lstrip("*&") + clone, whole)


def itanium_class(name: str) -> str | None:
    """From the name in a `type_info`."""
    whole = _demangled("_ZTS" + name.removeprefix("*"))
    return whole and whole.removeprefix("typeinfo name for ")


def msvc_class(name: str) -> str | None:
    """From the name in a type descriptor, such as `.?AVPlayer@@`."""
    whole = _demangled(f"??_R0{name[1:]}@8") if name.startswith(".?A") else None
    return whole and _KEYWORDS.sub("", whole.removesuffix("`RTTI Type Descriptor'").strip())


def _demangled(symbol: str) -> str | None:
    import pycxxfilt

    if len(symbol) > _LONGEST or not symbol.isprintable() or _may_explode(symbol):
        return None
    try:
        whole = pycxxfilt.demangle(symbol)
    except ValueError:
        return None
    return whole if whole and len(whole) <= _LONGEST_RESULT else None


def _may_explode(symbol: str) -> bool:
    """Each reference to an earlier part can double the result."""
    if symbol.startswith("?"):
        return symbol.count("?$") > _MOST_MSVC_TEMPLATES
    references = _BACK_REFERENCE.findall(symbol)
    return len(references) > 20 and math.prod(1 + count for count in Counter(references).values()) > _MOST_GROWTH


def _parameters_start(text: str) -> int:
    """The length of the text if it has none."""
    close = text.rfind(")")
    if close >= 0 and _QUALIFIERS.match(text, close + 1):
        start = text.rfind("(", 0, close)
        while start > 0 and text.count("(", start, close) <= text.count(")", start, close):
            start = text.rfind("(", 0, start)
        if start > 0:
            return start
    return len(text)


def _last_word_start(text: str) -> int:
    """Spaces inside brackets and quotes do not count."""
    start = depth = 0
    for match in _NESTING.finditer(text):
        if match[0] != " ":
            depth += 1 if match[0] in "<(`{" else -1
        elif not depth and not text.startswith(("const::", "volatile::"), match.end()):
            start = match.end()
    return start
