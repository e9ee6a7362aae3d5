"""Passes over functions and methods, of which only the effect on a class's layout is kept."""

from memscope_mcp.errors import quoted
from memscope_mcp.formats.declarations.abi import NUMBER_WORDS
from memscope_mcp.formats.declarations.attributes import take_attribute, unknown_macro
from memscope_mcp.formats.declarations.syntax import Attributes, Record, Reference, Written
from memscope_mcp.formats.declarations.tokens import Cursor, refusal

_MAKER = "~"  # stands for the name of a constructor or a destructor


def is_constructor(cursor: Cursor, base: Written, record: Record | None) -> bool:
    """Return whether what was read as a type is a constructor's name. Raises if it can only be a macro's."""
    if not isinstance(base, Reference) or base.tag or cursor.text != "(":
        return False
    ahead = Cursor(cursor.tokens, 0)
    ahead.index = cursor.index
    ahead.group()
    if ahead.text in ("(", "[") or base.name.split()[0] in NUMBER_WORDS:
        return False  # as in `Result (*callback)(int)`
    if not record or base.name != record.name.rpartition("::")[2]:
        raise unknown_macro(base.name, base.line)
    return True


def skip_special_method(cursor: Cursor, base: Written | None, words: set[str], record: Record | None) -> None:
    """Pass over a friend, or a method without a result: a constructor, a destructor or a conversion."""
    is_ordinary = "friend" in words or cursor.text == "operator"
    if not is_ordinary and not base and cursor.text != "~":
        raise cursor.unexpected("a type")
    cursor.until("(", ";")
    if "friend" in words and cursor.accept(";"):
        return
    cursor.group()
    skip_method(cursor, "" if is_ordinary else _MAKER, words, record)


def skip_method(cursor: Cursor, name: str, words: set[str], record: Record | None) -> None:
    """Take what follows a function's parameters. `words` are those before its type, such as `virtual`."""
    line = cursor.peek().line
    while take_attribute(cursor, Attributes(), "") or cursor.accept("const", "override", "final", "&", "&&"):
        pass
    if cursor.accept("noexcept", "throw") and cursor.text == "(":
        cursor.group()
    cursor.accept("override", "final")
    if cursor.accept("->"):
        cursor.until("{", ";", "=")
    while cursor.text == ":" or (cursor.text == "," and name == _MAKER):
        cursor.take()
        cursor.name()
        cursor.group("{" if cursor.text == "{" else "(")
    is_written = not cursor.accept("=") or cursor.take().text == "0"
    if cursor.text == "{":
        cursor.group("{")
    elif not cursor.accept(";"):
        raise refusal(line, f"expected ';' after what looks like a function, but found {quoted(cursor.text)}.")
    if not record:
        return
    record.has_methods = True
    record.has_virtuals |= "virtual" in words
    if name == _MAKER and is_written:
        record.is_plain = False
    elif name in (_MAKER, "operator=") and record.is_plain:
        record.is_plain = None
