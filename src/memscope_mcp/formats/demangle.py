"""C++ and Rust names as people write them."""

import math
import re
from collections import Counter
from typing import NamedTuple

_LONGEST = 4096  # the demangler recurses, and MSVC gives a hash for a longer name
_LONGEST_SYMBOL, _LONGEST_CLASS = 4096, 32768  # once demangled
_MOST_GROWTH, _MOST_MSVC_TEMPLATES, _REFERENCES_AT_ONCE = 1 << 20, 20, 8
_FEW_REFERENCES = 20
_BACK_REFERENCE = re.compile(r"[ST][0-9A-Z]{0,2}_")
_MSVC_REFERENCE = re.compile(r"(?:(?<=[@TUV])|(?<=W4))(?![67]B|8\Z)[0-9]+")
_ITANIUM_CLASS = re.compile(r"[NSZ1-9][\w$.]+", re.ASCII)
_MSVC_CLASS = re.compile(r"\.\?A[UV][!-~]+@@?")
_QUALIFIERS = re.compile(r"(?: ?(?:const|volatile|noexcept|__ptr64|__restrict|__unaligned|&))*\Z")
_CLONE = re.compile(r" \((\.[\w.]+)\)\Z")
_OPERATOR = re.compile(r"\boperator\b")
_NESTING = re.compile(r"[<>()`'{} ]")
# Rust's older scheme looks like C++, but ends each name with a hash and escapes its signs.
_RUST_HASH = re.compile(r"::h[0-9a-f]{16}\Z")
_RUST_ESCAPE = re.compile(r"(?:(?:\A|(?<=::))_)?\$(?:u([2-7][0-9a-f])|(SP|BP|RF|LT|GT|LP|RP|C))\$|\.\.")
_RUST_SIGNS = {"SP": "@", "BP": "*", "RF": "&", "LT": "<", "GT": ">", "LP": "(", "RP": ")", "C": ",", None: "::"}
_LLVM_SUFFIX = re.compile(r" \(\.llvm\.\d+\)\Z|\.llvm\.\d+\Z")  # makes a Rust function's name unique, as its hash does
_KEYWORDS = re.compile(r"\b(?:class|struct|union|enum) ")


class Demangled(NamedTuple):
    name: str  # Player::hurt
    with_parameters: str  # Player::hurt(int)
    whole: str  # public: void __cdecl Player::hurt(int)


def demangle(symbol: str) -> Demangled | None:
    """Return the spellings of a mangled name, or None for any other name and for one that is too large."""
    if not symbol.startswith(("_Z", "?", "_R")) or not (whole := _demangled(symbol, _LONGEST_SYMBOL)):
        return None
    if symbol.startswith("_R"):
        return Demangled(_LLVM_SUFFIX.sub("", whole), whole, whole)
    if symbol.startswith(("_ZT", "_ZG")):  # vtable for Player
        return Demangled(whole, whole, whole)
    text, clone = (whole[: match.start()], match[1]) if (match := _CLONE.search(whole)) else (whole, "")
    if hash_at := _RUST_HASH.search(text):
        path = _RUST_ESCAPE.sub(_unescaped, text[: hash_at.start()])
        return Demangled(path + _LLVM_SUFFIX.sub("", clone), path + hash_at[0] + clone, whole)
    head = text[: _parameters_start(text)]
    operator = _OPERATOR.search(head)
    start = _last_word_start(head[: operator.start()] if operator else head)
    if not (name := head[start:].lstrip("*&")) or (name.startswith("(") and not name.startswith("(anonymous")):
        return Demangled(whole, whole, whole)  # it returns a pointer to a function
    return Demangled(name + clone, text[start:].lstrip("*&") + clone, whole)


def quickly_demangled(symbol: str) -> str | None:
    """Return a text from which all spellings of a C++ name are cut, but for a clone's suffix. None if unsure."""
    is_plain = symbol.startswith(("_Z", "?")) and symbol.isascii()
    if symbol.startswith("_Z") and ("$" in symbol or ".." in symbol):  # Rust's escapes
        return None
    return _demangled(symbol, _LONGEST_SYMBOL) if is_plain else None


def itanium_class(name: str) -> str | None:
    """Return the class that the name in a `type_info` stands for. One that is too large stays mangled."""
    name = name.removeprefix("*")
    if whole := _demangled(f"_ZTS{name}", _LONGEST_CLASS):
        return whole.removeprefix("typeinfo name for ")
    return name if _ITANIUM_CLASS.fullmatch(name) and _is_too_large(f"_ZTS{name}") else None


def msvc_class(name: str) -> str | None:
    """Return the class for a type descriptor's name, such as `.?AVPlayer@@`. One that is refused stays mangled."""
    if not name.startswith(".?A"):
        return None
    if whole := _demangled(f"??_R0{name[1:]}@8", _LONGEST_CLASS):
        return _KEYWORDS.sub("", whole.removesuffix("`RTTI Type Descriptor'").strip())
    return name if _MSVC_CLASS.fullmatch(name) else None


def _unescaped(escape: re.Match[str]) -> str:
    return chr(int(escape[1], 16)) if escape[1] else _RUST_SIGNS[escape[2]]


def _demangled(symbol: str, longest: int) -> str | None:
    whole = None if _may_explode(symbol) else _unchecked(symbol)
    return whole if whole and len(whole) <= longest else None


def _unchecked(symbol: str) -> str | None:
    import pycxxfilt

    try:
        return pycxxfilt.demangle(symbol) if symbol.isprintable() else None
    except ValueError:
        return None


def _is_too_large(symbol: str) -> bool:
    return _may_explode(symbol) or len(_unchecked(symbol) or "") > _LONGEST_CLASS


def _may_explode(symbol: str) -> bool:
    """Return whether the result could be huge: each reference to an earlier part can double it."""
    if len(symbol) > _LONGEST:
        return True
    if symbol.startswith("?"):
        return symbol.count("?$") > _MOST_MSVC_TEMPLATES and not _grows_slowly(symbol)
    if symbol.count("_") <= _FEW_REFERENCES:  # each reference ends with one
        return False
    references = _BACK_REFERENCE.findall(symbol)
    return (
        len(references) > _FEW_REFERENCES
        and math.prod(1 + count for count in Counter(references).values()) > _MOST_GROWTH
    )


def _grows_slowly(symbol: str) -> bool:
    """Try an MSVC name with a few more of its references each time. The rest are 0, the template's own bare name."""
    places = [at for match in _MSVC_REFERENCE.finditer(symbol) for at in range(*match.span())]
    letters = list(symbol)
    for at in places:
        letters[at] = "0"
    for first in range(0, len(places), _REFERENCES_AT_ONCE):
        if not (whole := _unchecked("".join(letters))) or len(whole) > _LONGEST_CLASS:
            return False
        for at in places[first : first + _REFERENCES_AT_ONCE]:
            letters[at] = symbol[at]
    return True


def _parameters_start(text: str) -> int:
    """Return where the list of parameters opens, or the length of the text if it has none."""
    close = text.rfind(")")
    if close >= 0 and _QUALIFIERS.match(text, close + 1):
        start = text.rfind("(", 0, close)
        while start > 0 and text.count("(", start, close) <= text.count(")", start, close):
            start = text.rfind("(", 0, start)
        if start > 0:
            return start
    return len(text)


def _last_word_start(text: str) -> int:
    """Return where the last word starts. Spaces inside brackets and quotes do not count."""
    start = depth = 0
    for match in _NESTING.finditer(text):
        if match[0] != " ":
            depth += 1 if match[0] in "<(`{" else -1
        elif not depth and not text.startswith(("const::", "volatile::"), match.end()):
            start = match.end()
    return start
