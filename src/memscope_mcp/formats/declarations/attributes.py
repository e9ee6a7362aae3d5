"""Reads the words that qualify a declaration. Those that may change a layout are understood or refused."""

from memscope_mcp.errors import MemscopeError, quoted
from memscope_mcp.formats.declarations.syntax import Attributes, Expression
from memscope_mcp.formats.declarations.tokens import Cursor, Token, refusal

_CONVENTIONS = "cdecl stdcall fastcall thiscall vectorcall usercall userpurge pascal"
_IDLE_WORDS = (
    "volatile __volatile__ restrict __restrict __restrict__ mutable register inline __inline __inline__ __forceinline "
    "explicit extern typename __extension__ _Noreturn __noreturn __pure __hidden __hex __dec __oct __bin __bitmask "
    "__off __udec __far __near WINAPI CALLBACK APIENTRY NTAPI STDMETHODCALLTYPE"
)
_IDLE = {*_IDLE_WORDS.split(), *(f"{mark}{word}" for word in _CONVENTIONS.split() for mark in ("_", "__"))}
_IDLE_WITH_ARGUMENTS = {"__shifted", "__spoils", "__strlit", "__tabform", "__offset", "__enum", "__asm__", "__asm"}
_IDLE_ATTRIBUTES = (
    f"{_CONVENTIONS} ms_abi sysv_abi regparm unused maybe_unused used deprecated may_alias visibility nonstring "
    "noreturn nodiscard nothrow leaf const pure malloc nonnull format warn_unused_result always_inline noinline weak "
    "access alloc_size cold dllimport dllexport novtable uuid selectany transparent_union flag_enum counted_by"
)
_HARMLESS = set(_IDLE_ATTRIBUTES.split())


def take_attribute(cursor: Cursor, into: Attributes, scope: str) -> bool:
    """Take one qualifier, calling convention or list of attributes, if that comes next."""
    word, line = cursor.text, cursor.peek().line
    if word in _IDLE or word in ("__packed", "__unaligned"):
        cursor.take()
        into.packed |= word == "__packed"
        into.unaligned |= word == "__unaligned"
    elif word in _IDLE_WITH_ARGUMENTS:
        cursor.take()
        cursor.group()
    elif word in ("alignas", "_Alignas", "DECLSPEC_ALIGN"):
        cursor.take()
        into.has_alignas |= word != "DECLSPEC_ALIGN"
        into.alignments.append(Expression(cursor.group().tokens, scope, line))
    elif word in ("__attribute__", "__attribute", "__declspec", "_declspec"):
        cursor.take()
        _read_list(cursor.group() if word.endswith("declspec") else cursor.group().group(), into, scope)
    elif word == "[" == cursor.peek(1).text:
        _read_list(cursor.group("[").group("["), into, scope)
    else:
        return False
    return True


def take_attributes(cursor: Cursor, into: Attributes, scope: str) -> None:
    while take_attribute(cursor, into, scope):
        pass


def unknown_macro(name: str, line: int) -> MemscopeError:
    return refusal(line, f"{quoted(name)} looks like a macro that is not defined here. Define it, or write it out.")


def _read_list(cursor: Cursor, into: Attributes, scope: str) -> None:
    while cursor.text:
        if cursor.accept(","):
            continue
        line, name = cursor.peek().line, cursor.name().removeprefix("gnu::").strip("_")
        arguments = cursor.group().tokens if cursor.text == "(" else [Token("number", "16", line)]
        if name == "packed":
            into.packed = True
        elif name in ("aligned", "align"):
            into.alignments.append(Expression(arguments, scope, line))
        elif name not in _HARMLESS:
            raise refusal(line, f"the attribute {quoted(name)} may change the layout. Remove it, if it does not.")
