"""Turns a type into a function that decodes its bytes. That work is done once, however many objects follow."""

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.types.views import view_of
from memscope_mcp.values.layout import Field, fields_of, span_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Array,
    Enum,
    Object,
    Opaque,
    Pointer,
    Structure,
    Type,
    View,
    WideNumber,
    is_signed,
    name_of,
    nested_too_deeply,
    size_of,
    text_of,
    underlying,
)
from memscope_mcp.values.types import Bytes, Composite, Scalar, Text, byte_string
from memscope_mcp.values.wide import unpack_wide

if TYPE_CHECKING:
    from memscope_mcp.program.types.reader import ObjectReader

# Takes bytes, the object's offset in them, the address of the first of those bytes if they have one, and the depth.
Decode = Callable[[bytes, int, int | None, int], Any]


class Decoder(NamedTuple):
    decode: Decode
    weight: int = 1  # how many values it makes, apart from those that it reads elsewhere
    code: str = ""  # `struct`'s letter, if that alone decodes it


class Decoders:
    """The decoders of one reader, to which they leave all that lies elsewhere in memory."""

    def __init__(self, reader: "ObjectReader") -> None:
        self._reader = reader
        self._known: dict[Type, Decoder] = {}
        self._by_fields: dict[Structure, Decoder] = {}
        self._nesting = 0

    def of(self, found: Type) -> Decoder:
        plain = underlying(found)  # an `Incomplete` may get another definition
        if (known := self._known.get(plain)) is None:
            if self._nesting > MAX_NESTING:
                raise nested_too_deeply(name_of(found))
            self._nesting += 1
            try:
                known = self._known[plain] = self._build(found)
            finally:
                self._nesting -= 1
        return known

    def of_fields(self, structure: Structure) -> Decoder:
        """Return the decoder that shows a structure field by field, whether or not it has a view."""
        if structure not in self._by_fields:
            self._by_fields[structure] = self._structure(structure)
        return self._by_fields[structure]

    def of_bits(self, found: Type, bits: int, bit_offset: int) -> Decoder:
        plain, signed = underlying(found), is_signed(found)
        size = (bit_offset + bits + 7) // 8
        names = _names_by_value(plain) if isinstance(plain, Enum) else {}
        is_flag = isinstance(plain, Scalar) and plain.kind == "bool"

        def decode(data: bytes, offset: int, _base: int | None, _depth: int) -> Any:
            unsigned = bits_in(data[offset : offset + size], bits, bit_offset, signed=False)
            number = unsigned - (1 << bits) if signed and unsigned >> bits - 1 else unsigned
            if is_flag:
                return bool(number)
            # MSVC's enums are signed, so the upper names of one that fills its bits come out negative.
            return names.get(number) or names.get(unsigned) or (str(number) if number.bit_length() > 64 else number)

        return Decoder(decode)

    def of_elements(self, element: Type, count: int) -> Decoder:
        """Return the decoder of a list, also for characters."""
        inner, size = self.of(element), size_of(element)
        decode_one = inner.decode

        def decode(data: bytes, offset: int, base: int | None, depth: int) -> list[Any]:
            if inner.code:
                return list(struct.unpack_from(f"<{count}{inner.code}", data, offset))
            return [decode_one(data, offset + index * size, base, depth) for index in range(count)]

        return Decoder(decode, 1 + count * inner.weight)

    def _build(self, found: Type) -> Decoder:
        plain, size = underlying(found), size_of(found)
        match plain:
            case Structure():
                view = view_of(plain)
                return self._viewed(plain, view) if view else self.of_fields(plain)
            case Array():
                return self._array(plain)
            case Pointer():
                if plain.view:
                    return self._viewed(plain, plain.view)
                return self._pointer(plain)
            case Enum():
                return _enum(plain)
            case Scalar() if plain.kind != "pointer" and plain.byte_order == "little":
                unpack = plain.layout.unpack_from
                return Decoder(lambda data, offset, _base, _depth: unpack(data, offset)[0], 1, plain.layout.format[1:])
            case Scalar() | Composite() if self._reader.as_json:
                return _of_slice(size, lambda data: plain.as_json(plain.unpack(data)))
            case Scalar() | Composite():
                return _of_slice(size, plain.unpack)
            case WideNumber():
                return _of_slice(size, lambda data: unpack_wide(plain, data))
            case Opaque() if not size:
                detail = f"{name_of(found)} has no value to read. Read its bytes, or disassemble a function."
                raise MemscopeError(Code.UNKNOWN_TYPE, detail)
        assert isinstance(plain, Bytes | Opaque)
        return _of_slice(size, byte_string)

    def _array(self, array: Array) -> Decoder:
        text = text_of(array.element)
        if not array.count:
            return self._flexible(text)
        if not text:
            return self.of_elements(array.element, array.count)

        def until_terminator(data: bytes) -> str:
            end = text.find_terminator(data)
            return text.decode(data if end < 0 else data[:end])

        return _of_slice(array.size, until_terminator)

    def _flexible(self, text: Text | None) -> Decoder:
        """Nothing says how long a flexible array is, so unless it is text, its value is its address."""
        reader = self._reader

        def decode(_data: bytes, offset: int, base: int | None, _depth: int) -> Any:
            if base is None:
                return []
            return reader.text_at(base + offset, text) if text else reader.address(base + offset)

        return Decoder(decode)

    def _pointer(self, pointer: Pointer) -> Decoder:
        reader, size, target = self._reader, pointer.size, pointer.target
        # A reference to a character is one character.
        text = None if pointer.is_reference else text_of(target)

        def decode(data: bytes, offset: int, _base: int | None, depth: int) -> Any:
            address = int.from_bytes(data[offset : offset + size], "little")
            if address and text:
                return reader.text_at(address, text)
            return reader.follow_to_object(target, address, depth) if depth else reader.address(address)

        return Decoder(decode)

    def _viewed(self, shown: Structure | Pointer, view: View) -> Decoder:
        reader = self._reader

        def decode(data: bytes, offset: int, base: int | None, depth: int) -> Any:
            address = None if base is None else base + offset
            found = Object(shown, address, data[offset : offset + shown.size], depth)
            return reader.part(address, lambda: view(reader, found))

        return Decoder(decode)

    def _structure(self, structure: Structure) -> Decoder:
        """Plain numbers are unpacked in one call. Other fields keep their place in the order, and follow."""
        fields = fields_of(structure)
        codes, end, weight = ["<"], 0, 1
        others: list[tuple[str, int, Decode]] = []
        for name, field in fields.items():
            decoder = self._field(structure, field)
            weight += decoder.weight
            if decoder.code and field.offset >= end:
                codes.append(f"{field.offset - end}x{decoder.code}")
                end = field.offset + size_of(field.type)
            else:
                codes.append("0s")
                others.append((name, 0 if field.virtual_bases else field.offset, decoder.decode))
        names, unpack = tuple(fields), struct.Struct("".join(codes)).unpack_from

        def decode(data: bytes, offset: int, base: int | None, depth: int) -> dict[str, Any]:
            value = dict(zip(names, unpack(data, offset), strict=True))
            for name, field_offset, decode_field in others:
                value[name] = decode_field(data, offset + field_offset, base, depth)
            return value

        return Decoder(decode, weight)

    def _field(self, structure: Structure, field: Field) -> Decoder:
        """Return a field's decoder, or one that says why the field cannot be shown."""
        if field.virtual_bases:
            return self._in_virtual_base(structure, field)
        try:
            decoder = self.of_bits(field.type, field.bits, field.bit_offset) if field.bits else self.of(field.type)
            self._reader.check_count(decoder.weight)
        except MemscopeError as error:
            if error.error in (Code.INVALID_IMAGE, Code.TARGET_EXITED):
                raise
            failure = error.fields()
            return Decoder(lambda _data, _offset, _base, _depth: failure, len(failure))
        if field.offset < 0 or field.offset + span_of(field) > structure.size:
            detail = f"The field {field.name} lies outside {name_of(structure)}, whose description is damaged."
            raise MemscopeError(Code.INVALID_IMAGE, detail)
        return decoder

    def _in_virtual_base(self, structure: Structure, field: Field) -> Decoder:
        reader = self._reader

        def decode(_data: bytes, offset: int, base: int | None, depth: int) -> Any:
            whole = Object(structure, None if base is None else base + offset, depth=depth)
            return reader.part(None, lambda: reader.value(reader.field(whole, field.name)))

        return Decoder(decode)


def bits_in(data: bytes, bits: int, bit_offset: int, *, signed: bool) -> int:
    number = (int.from_bytes(data, "little") >> bit_offset) % (1 << bits)
    return number - (1 << bits) if signed and number >> bits - 1 else number


def _of_slice(size: int, convert: Callable[[bytes], Any]) -> Decoder:
    return Decoder(lambda data, offset, _base, _depth: convert(data[offset : offset + size]))


def _enum(enum: Enum) -> Decoder:
    names, unpack = _names_by_value(enum), enum.base.layout.unpack_from

    def decode(data: bytes, offset: int, _base: int | None, _depth: int) -> Any:
        (number,) = unpack(data, offset)
        return names.get(number, number)

    return Decoder(decode)


def _names_by_value(enum: Enum) -> dict[int, str]:
    """Of several names for one value, the first counts."""
    return {value: name for name, value in reversed(list(enum.values.items()))}
