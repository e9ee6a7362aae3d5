"""A table's value types, to and from those of names."""

from dataclasses import replace
from xml.etree.ElementTree import Element

from memscope_mcp.errors import quoted
from memscope_mcp.program.program import Program
from memscope_mcp.project.cheat_tables.document import EntryError, add_text, text_in
from memscope_mcp.project.records import Name
from memscope_mcp.values.model import Array, Type, as_builtin, size_of, text_of, underlying
from memscope_mcp.values.types import Scalar, Text

_INTEGERS = {1: "Byte", 2: "2 Bytes", 4: "4 Bytes", 8: "8 Bytes"}
_FLOATS = {4: "Float", 8: "Double"}
# The custom types that come with Cheat Engine. Any other is a script.
_CUSTOM = {"2 Byte Big Endian": "uint16_be", "4 Byte Big Endian": "uint32_be", "Float Big Endian": "float_be"}
_PLAIN = {
    **{title.lower(): f"uint{8 * size}" for size, title in _INTEGERS.items()},
    **{title.lower(): title.lower() for title in _FLOATS.values()},
    "pointer": "ptr",
}
_UNENDED_TEXT_LENGTH = 256  # a table's strings need a length


def with_type_of(entry: Element, name: Name) -> Name:
    """Return a name with the type that an entry gives. As in Cheat Engine, an integer is unsigned unless it says so."""
    kind = text_in(entry, "VariableType").lower()
    if not kind or text_in(entry, "GroupHeader") == "1":
        return name
    if kind in ("string", "unicode string"):
        is_wide = kind != "string" or text_in(entry, "Unicode") == "1"
        return replace(name, type="wstring" if is_wide else "cstring", count=_number(entry, "Length"))
    if kind == "array of byte":
        return replace(name, type="bytes", count=_number(entry, "ByteLength"))
    if kind == "binary":
        start, bits = _number(entry, "BitStart"), _number(entry, "BitLength")
        if not bits or start + bits > 64:
            raise EntryError(f"{bits} bits from bit {start} are no bit-field of up to 64 bits.")
        size = min(size for size in _INTEGERS if start + bits <= 8 * size)
        return replace(name, type=f"uint{8 * size}", bit_offset=start, bits=bits)
    found = _CUSTOM.get(text_in(entry, "CustomType")) if kind == "custom" else _PLAIN.get(kind)
    if not found:
        title = text_in(entry, "CustomType") or text_in(entry, "VariableType")
        raise EntryError(f"Its type {quoted(title)} is unknown, or is a script. Its address is {name.place.text}.")
    return replace(name, type=found.removeprefix("u") if text_in(entry, "ShowAsSigned") == "1" else found)


def add_type(entry: Element, program: Program, found: Type | None, bit_offset: int, bits: int) -> None:
    """Give an entry the nearest type that a table has."""
    title, details = ("Binary", {"BitStart": bit_offset, "BitLength": bits}) if bits else _nearest(program, found)
    add_text(entry, "VariableType", title)
    for tag, value in details.items():
        add_text(entry, tag, value)


def _nearest(program: Program, found: Type | None) -> tuple[str, dict[str, object]]:
    plain = underlying(found or program.types.pointer)
    text = text_of(plain.element) if isinstance(plain, Array) else plain
    if isinstance(text, Text):
        length = (plain.count if isinstance(plain, Array) else 0) or _UNENDED_TEXT_LENGTH
        if text.unit > 2:
            return "Array of byte", {"ByteLength": length * text.unit, "ShowAsHex": 1}
        return "String", {"Length": length, "Unicode": int(text.unit == 2), "ZeroTerminate": 1}
    scalar = as_builtin(plain, program.types.pointer)
    if isinstance(scalar, Scalar):
        is_signed = scalar.kind == "integer" and scalar.bounds[0] < 0
        if scalar.byte_order == "little" and scalar.kind == "float":
            return _FLOATS[scalar.size], {}
        if scalar.byte_order == "little":
            return _INTEGERS[scalar.size], {"ShowAsSigned": int(is_signed), "ShowAsHex": int(scalar.kind == "pointer")}
        for title, type_name in _CUSTOM.items():
            if scalar.name in (type_name, type_name.removeprefix("u")):
                return "Custom", {"CustomType": title, "ShowAsSigned": int(is_signed)}
    return "Array of byte", {"ByteLength": size_of(plain), "ShowAsHex": 1}


def _number(entry: Element, tag: str) -> int:
    """Return a length or a count, which a table gives in decimal."""
    text = text_in(entry, tag) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 9):
        raise EntryError(f"Its {tag}, {quoted(text)}, is no number from 0 to 999999999.")
    return int(text)
