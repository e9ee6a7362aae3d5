"""Tells which words of a readable name must also be in the stored one, so that a search need not demangle them all.

Every scheme of mangling keeps the programmer's identifiers as they are. It abbreviates only words of its own, which
are listed here as LLVM's demanglers write them.
"""

import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from memscope_mcp.formats.demangle import quickly_demangled

_SUFFIXES = "got iat plt thunk"
_ABBREVIATED = """
    std allocator char_traits string basic_string istream basic_istream ostream basic_ostream iostream basic_iostream
    operator decltype nullptr_t
"""
_IN_ANY_NAME = f"""
    {_SUFFIXES} {_ABBREVIATED}
    void bool char wchar_t char8_t short int long signed unsigned float double half __int64 __float128 _float16 decimal
    bfloat16_t _bitint _accum _fract _sat complex imaginary pixel vector auto nullptr true false ul ull ll fp fpt tt
    const volatile restrict noexcept throw this struct union enum typename template requires friend enable_if abi
    new delete co_await sizeof alignof typeid __uuidof const_cast dynamic_cast reinterpret_cast static_cast
    anonymous namespace lambda unnamed literal block
"""
# By how the stored name begins
_IN_SOME_NAMES = {
    "_ZT": """
        vtable vtt typeinfo name for in construction non virtual covariant return to thread local wrapper routine
        initialization parameter object
    """,
    "_ZG": "guard variable reference temporary for initializer module transaction clone",
    "_R": "as dyn fn for mut unsafe extern closure shim str isize usize",
    "?": """
        public protected private static virtual extern class __restrict __unaligned __ptr64 __ptrauth typeof
        __cdecl __pascal __thiscall __stdcall __fastcall __clrcall __eabi __vectorcall __regcall __attribute__
        __swiftcall__ __swiftasynccall__ vftable vbtable vcall vbase vtordisp vtordispex adjustor flat displacement map
        ctor dtor constructor destructor scalar deleting default copy closure iterator managed eh placement local thread
        guard dynamic initializer atexit for at udt returning rtti type name descriptor base array hierarchy complete
        object locator
    """,
}
# The second kind is such as `v8`. A demangler puts numbers only after the letters that it leaves out.
_WORD = re.compile(r"[a-z_]{2,}|(?<![\w*?.])(?![fintu])[a-z][0-9]+")
_BETWEEN_PIECES = re.compile(r"[*?.@]|[^ -~]")  # wildcards, the start of a suffix, and what may be encoded
_IDENTIFIER = re.compile(r"[A-Za-z_]\w*")
_PART_OF_A_PATH = re.compile(r"(?:\A|(?<=::))[A-Za-z_]\w*(?=::|[<(]|\Z)")
_NO_DIGITS = str.maketrans("", "", "0123456789")
_ABBREVIATED_WORDS = frozenset(_ABBREVIATED.split())
_OWN_WORDS = frozenset(" ".join([_IN_ANY_NAME, *_IN_SOME_NAMES.values(), "f i n t u"]).translate(_NO_DIGITS).split())
_NAMES_KEPT = 4096  # the instances of one template are labelled in a row, and each looks at all the others
_OWN_TEXT = "".join(f" {word}" for word in _OWN_WORDS)
_FIRST_LENGTH = re.compile(r"_Z(?:T[VIST]|GV|[ZNKL]|St)*(\d{1,4})(?!\d|_GLOBAL__N)")


class Clues(NamedTuple):
    """What a stored name must be like."""

    words: list[str]  # in lower case
    fits: Callable[[str], bool] | None  # None if any name does
    confirms: Callable[[str], bool] | None = None  # a closer and slower test, for a stored name that fits


def clues_of_glob(glob: str) -> list[Clues]:
    """Return clues of which a stored name fits one, if the glob can fit any of its spellings in any case."""
    words = [word for word in _WORD.findall(glob.lower()) if word not in _IN_ANY_NAME]
    confirms = _having_pieces_of(glob)
    if not words:
        return [Clues([], None, confirms)]
    choices = [_in_any_case("", words)]
    for beginning, own_words in _IN_SOME_NAMES.items():
        others = [word for word in words if word not in own_words]
        if others != words:
            choices.append(_in_any_case(beginning, others))
    return [clues._replace(confirms=confirms) for clues in choices]


def clues_of_name(name: str) -> Clues:
    """Return the clues for a whole name."""
    if not name.isascii():  # Rust encodes such an identifier
        return Clues([], None)
    found = [word for word in _IDENTIFIER.findall(name) if not _may_be_own(word)]
    found += [word for word in _PART_OF_A_PATH.findall(name) if word not in _ABBREVIATED_WORDS]
    if not (words := list(dict.fromkeys(found))):
        return ONLY_OWN_WORDS

    return Clues([word.lower() for word in words], partial(_has_words, tuple(words)), _having_pieces_of(name))


@lru_cache(_NAMES_KEPT)
def _has_words(words: tuple[str, ...], stored: str) -> bool:
    return all(map(stored.__contains__, words)) and all(_stands_out(word, stored) for word in words)


def _having_pieces_of(text: str) -> Callable[[str], bool] | None:
    """Return a test of whether a stored name may read so. It takes a tenth of the time of making a symbol."""
    pieces = [piece for piece in _BETWEEN_PIECES.split(text.lower().replace(" ", "")) if piece not in _SUFFIXES]

    def confirms(stored: str) -> bool:
        text = _all_spellings(stored)
        return text is None or all(map(text.__contains__, pieces))

    return confirms if pieces else None


@lru_cache(_NAMES_KEPT)
def _all_spellings(stored: str) -> str | None:
    """Return a text that has every spelling of a stored name, in lower case and without spaces. None if unsure."""
    if whole := quickly_demangled(stored.rstrip()):
        stored += whole
    elif "_Z" in stored or "_R" in stored or "?" in stored:
        return None
    return stored.lower().replace(" ", "")


@lru_cache(4096)
def _may_be_own(word: str) -> bool:
    """Return whether a demangler can write this word of itself. It numbers some, as in `lambda0` and `u32`."""
    return len(word) == 1 or word.lower().translate(_NO_DIGITS) in _OWN_WORDS


def _in_any_case(beginning: str, words: list[str]) -> Clues:
    def fits(stored: str) -> bool:
        # A 32-bit Windows name may have a mark before its beginning.
        return beginning in stored and all(map(stored.lower().__contains__, words))

    return Clues(words or [beginning.lower()], fits)


def _stands_out(word: str, stored: str) -> bool:
    """Return whether the word is not merely inside a longer one. A scheme may put its letters on one side of it."""
    start = stored.find(word)
    while start >= 0:
        after = stored[start + len(word) : start + len(word) + 1]
        if not stored[start - 1 : start].isalpha() or not (after.isalpha() or after == "_"):
            return True
        start = stored.find(word, start + 1)
    return False


def may_have_only_own_words(stored: str) -> bool:
    """Judge by the first identifier, where that is easy to find. The beginning of a stored name will do."""
    if length := _FIRST_LENGTH.match(stored):
        stored = stored[length.end() : length.end() + int(length[1])]
        if len(stored) < int(length[1]):
            return _may_begin_own(stored)
    elif stored.startswith(("_", "?")):
        return True
    elif stored.isidentifier():
        return _may_begin_own(stored) or _may_be_own(stored)
    first = _IDENTIFIER.match(stored)
    return not first or _may_be_own(first[0])


def _may_begin_own(letters: str) -> bool:
    if not (first := _IDENTIFIER.match(letters)) or len(first[0]) == 1:
        return True
    return f" {first[0].lower().translate(_NO_DIGITS)}" in _OWN_TEXT


ONLY_OWN_WORDS = Clues([], may_have_only_own_words)  # as for `operator new`
