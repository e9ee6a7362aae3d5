"""Turns a value for an object into the bytes to write. What the value does not name is in none of them."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted, shortened, suggestion
from memscope_mcp.values.encode import encode, encode_scalar, from_json_text
from memscope_mcp.values.layout import field_named, span_of
from memscope_mcp.values.model import (
    Array,
    Enum,
    Object,
    Opaque,
    Pointer,
    Structure,
    Type,
    WideNumber,
    is_signed,
    name_of,
    size_of,
    text_of,
    underlying,
)
from memscope_mcp.values.types import Bytes, Scalar, Text, scalar
from memscope_mcp.values.wide import pack_wide, whole_number

_ADDRESS_NOT_TEXT = re.compile(r"\s*0[xX][0-9a-fA-F]+\s*")
_NAME = re.compile(r"\s*[^\W\d]")


class Piece(NamedTuple):
    address: int
    data: bytes


class ObjectEncoder:
    """Encodes one value. `from_lua` takes a negative number for the unsigned 64-bit one with the same bits."""

    def __init__(self, read: Callable[[int, int], bytes], resolve: Callable[[str], int], *, from_lua: bool) -> None:
        self._read = read
        self._resolve = resolve
        self._from_lua = from_lua
        self._parts: list[_Part] = []

    def pieces(self, found: Object, value: Any) -> list[Piece]:
        """Return the runs of bytes to write, in address order, or raise with the field that does not fit.

        Only the bytes that a bit-field shares with its neighbours are read, last of all.
        """
        self._add(found, value, "")
        runs: list[_Run] = []
        for part in sorted(self._parts, key=lambda part: part.address):
            if not runs or part.address > runs[-1].address + len(runs[-1].data):
                runs.append(_Run(part.address))
            runs[-1].add(part)
        return [run.piece(self._read) for run in runs]

    @property
    def shares_bytes(self) -> bool:
        """Whether the value had a bit-field that does not fill its bytes."""
        return any(part.mask.strip(b"\xff") for part in self._parts)

    @property
    def mask(self) -> bytes:
        """The bits of its bytes that the value has set, if it had a single part."""
        return self._parts[0].mask if len(self._parts) == 1 else b""

    def _add(self, found: Object, value: Any, path: str) -> None:
        assert found.address is not None
        if not isinstance(found.type, Text):
            size_of(found.type)  # raises for one that is only declared
        plain = underlying(found.type)
        if isinstance(plain, Structure):
            self._add_fields(found.address, plain, from_json_text(value), path)
        elif isinstance(plain, Array) and not (text_of(plain.element) and isinstance(value, str)):
            self._add_elements(found.address, plain, from_json_text(value), path)
        else:
            try:
                self._parts.append(self._part(found, plain, value, path))
            except MemscopeError as error:
                raise _in_field(path, error) from None

    def _add_fields(self, address: int, structure: Structure, value: Any, path: str) -> None:
        if not isinstance(value, dict) or not value:
            detail = f"{name_of(structure)} takes a table of some of its fields, not {quoted(value)}."
            if structure.view or structure.name.startswith("std::"):
                detail += " A container cannot be written as a whole, since the program owns its memory."
            raise _in_field(path, MemscopeError(Code.INVALID_VALUE_FORMAT, detail))
        for name, item in value.items():
            try:
                field = field_named(structure, name)
                if not field.virtual_bases and not 0 <= field.offset <= structure.size - span_of(field):
                    raise MemscopeError(Code.INVALID_IMAGE, f"{name} lies outside {name_of(structure)}.")
                place = field.address_in(address, self._read)
            except MemscopeError as error:
                raise _in_field(path, error) from None
            inner = Object(field.type, place, bits=field.bits, bit_offset=field.bit_offset)
            self._add(inner, item, f"{path}.{name}" if path else name)

    def _add_elements(self, address: int, array: Array, value: Any, path: str) -> None:
        if not array.count:
            raise _in_field(path, _flexible(array))
        if not isinstance(value, list) or not 1 <= len(value) <= array.count:
            given = f"{len(value)} of them" if isinstance(value, list) else quoted(value)
            detail = f"{array.name} takes a list of its first 1 to {array.count} elements, not {given}."
            code = Code.COMPONENT_COUNT_MISMATCH if isinstance(value, list) else Code.INVALID_VALUE_FORMAT
            raise _in_field(path, MemscopeError(code, detail))
        size = size_of(array.element)
        for index, item in enumerate(value):
            self._add(Object(array.element, address + index * size), item, f"{path}[{index}]")

    def _part(self, found: Object, plain: Type, value: Any, path: str) -> "_Part":
        assert found.address is not None
        if found.bits:
            size = span_of(found)
            number, mask = self._bits(plain, value, found.bits), (1 << found.bits) - 1
            data, used = ((bits << found.bit_offset).to_bytes(size, "little") for bits in (number, mask))
            return _Part(found.address, data, used, path)
        data = self._bytes(plain, value)
        return _Part(found.address, data, b"\xff" * len(data), path)

    def _bytes(self, plain: Type, value: Any) -> bytes:
        match plain:
            case Enum():
                return encode_scalar(plain.base, self._unsigned(plain.base, _enum_number(plain, value)))
            case Pointer():
                return self._pointer(plain, value)
            case WideNumber():
                return pack_wide(plain, value)
            case Array():
                return _text(plain, value)
            case Opaque() if plain.size:
                return encode(Bytes(plain.size), value, self._resolve)
            case Opaque() | Structure():
                raise MemscopeError(Code.UNKNOWN_TYPE, f"{name_of(plain)} has no value to write.")
            case Scalar():
                return encode(plain, self._unsigned(plain, value), self._resolve)
        return encode(plain, value, self._resolve)  # type: ignore[arg-type]

    def _bits(self, plain: Type, value: Any, bits: int) -> int:
        if isinstance(plain, Scalar) and plain.kind == "bool":
            return encode_scalar(plain, value)[0]
        signed = is_signed(plain)
        if isinstance(plain, Enum):
            value = _enum_number(plain, value)
            signed = signed and not (value in plain.values.values() and value >= 0)  # as MSVC's fill their bits
        return whole_number(f"a bit-field of {bits} bits", value, bits, is_signed=signed)

    def _pointer(self, pointer: Pointer, value: Any) -> bytes:
        if pointer.is_managed:
            raise reference_refused()
        is_text = isinstance(value, str) and not _ADDRESS_NOT_TEXT.fullmatch(value)
        if is_text and text_of(pointer.target):  # or else "face" would be taken for an address
            detail = f"{pointer.name} takes an address as a number or with 0x, not {quoted(value)}."
            hint = "To change the text, write a string where it points, or into memory from alloc."
            raise MemscopeError(Code.WRITE_ERROR, detail, hint=hint)
        word = Scalar(pointer.name, scalar(f"uint{8 * pointer.size}").layout, "pointer")
        return encode(word, self._unsigned(word, value), self._resolve)

    def _unsigned(self, number: Scalar, value: Any) -> Any:
        if self._from_lua and type(value) is int and value < 0 and number.bounds == scalar("uint64").bounds:
            return value + (1 << 64)
        return value


class _Part(NamedTuple):
    address: int
    data: bytes
    mask: bytes  # the bits of `data` that count
    path: str


class _Run:
    """Parts that touch or overlap."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.data = bytearray()
        self._mask = bytearray()
        self._last_path = ""

    def add(self, part: _Part) -> None:
        start = part.address - self.address
        shared = min(len(self.data) - start, len(part.data))
        for index in range(shared):
            if (self.data[start + index] ^ part.data[index]) & self._mask[start + index] & part.mask[index]:
                detail = f"{part.path} shares its bytes with {self._last_path}, and their values differ. Give only one."
                raise MemscopeError(Code.VALUE_FORMAT_ERROR, detail, field=part.path)
            self.data[start + index] |= part.data[index]
            self._mask[start + index] |= part.mask[index]
        if shared < len(part.data):
            self._last_path = part.path
        self.data += part.data[shared:]
        self._mask += part.mask[shared:]

    def piece(self, read: Callable[[int, int], bytes]) -> Piece:
        if self._mask.strip(b"\xff"):
            old = read(self.address, len(self.data))
            for index, mask in enumerate(self._mask):
                self.data[index] |= old[index] & ~mask
        return Piece(self.address, bytes(self.data))


def reference_refused() -> MemscopeError:
    detail = (
        "This would change a reference to a managed object. The garbage collector must see each such write, or it may "
        "free or move an object that is in use. Nothing was written."
    )
    return MemscopeError(Code.WRITE_ERROR, detail, hint="Write the fields or the elements of the object itself.")


def _enum_number(enum: Enum, value: Any) -> Any:
    """Return the number for a name, or for names joined by `|`. Any other value is left to be read as a number."""
    if not isinstance(value, str) or not _NAME.match(value):
        return value
    number = 0
    for spelled in value.split("|"):
        scope, _, name = spelled.strip().rpartition("::")
        if name not in enum.values or not f"::{enum.name}".endswith(f"::{scope}" if scope else ""):
            advice = suggestion(name, enum.values, 3) or f" It has {shortened(', '.join(enum.values), 400)}."
            raise MemscopeError(Code.WRITE_ERROR, f"{name_of(enum)} has no value {quoted(spelled.strip())}.{advice}")
        number |= enum.values[name]
    return number


def _text(array: Array, value: str) -> bytes:
    text = text_of(array.element)
    assert isinstance(text, Text)
    if not array.count:
        raise _flexible(array)
    data = encode(text, value, int)
    if len(data) > array.size:
        detail = f"The text takes {len(data) // text.unit} elements with its terminator, and {array.name} is too small."
        raise MemscopeError(Code.VALUE_OUT_OF_RANGE, detail, hint="A list of numbers is written without a terminator.")
    return data


def _flexible(array: Array) -> MemscopeError:
    detail = f"Nothing says how long this {array.name} is. Write at its address, as a {name_of(array.element)}[N]."
    return MemscopeError(Code.WRITE_ERROR, detail)


def _in_field(path: str, error: MemscopeError) -> MemscopeError:
    if not path:
        return error
    return MemscopeError(error.error, f"{path}: {error.detail}", **{**error.extra, "field": path})
