"""Reads objects as values: numbers, text, lists, and dictionaries by field name."""

from collections.abc import Callable
from typing import Any

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.types.decoders import Decoder, Decoders, bits_in
from memscope_mcp.program.types.real_classes import real_object
from memscope_mcp.program.types.views import view_of
from memscope_mcp.settings import Limit
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.values.layout import field_named, span_of
from memscope_mcp.values.model import (
    MAX_NESTING,
    Incomplete,
    Object,
    Opaque,
    Structure,
    Type,
    is_signed,
    name_of,
    size_of,
    text_of,
    underlying,
)
from memscope_mcp.values.types import Text

MAX_TEXT = 1 << 16  # code units of the text that a pointer in an object leads to
_FIRST_READ_OF_TEXT = 256
_BYTES_PER_VALUE = 64  # of text, as a script's result counts it
_ENDS_THE_READ = (Code.TARGET_EXITED, Code.CANCELLED, Code.TIMEOUT)


class ObjectReader:
    """Serves one request, whose limits it keeps. With `as_json`, values are as a tool shows them.

    `check` is called before each read, and raises to stop the work.
    """

    def __init__(self, program: Program, *, as_json: bool = False, check: Callable[[], None] = lambda: None) -> None:
        self.program = program
        self.as_json = as_json
        self._check = check
        self._decoders = Decoders(self)
        self._max_values = program.settings.max_result_values
        self._values_left = self._max_values.value
        self._bytes_left = program.max_read.value
        self._open: list[tuple[int | None, str]] = []  # the objects that are being decoded, outermost first
        self._texts: dict[tuple[int, int], Any] = {}

    def renew_limits(self) -> None:
        """Begin another request, with the decoders that this one has built."""
        self._values_left = self._max_values.value
        self._bytes_left = self.program.max_read.value
        self._texts.clear()

    # Values

    def value(self, found: Object) -> Any:
        """Return an object's value, or raise if its own bytes cannot be read.

        A part that cannot be read, or whose view raises, is `{error, detail}` and does not fail the whole.
        """
        plain = underlying(found.type)
        if found.bits:
            return self._decoded(found, self._decoders.of_bits(plain, found.bits, found.bit_offset))
        if isinstance(plain, Structure) and (view := view_of(plain)):
            whole = found._replace(type=plain, data=self.bytes_of(found))
            self._spend(1)
            return self._inside(whole, lambda: view(self, whole))
        return self._decoded(found, self._decoders.of(found.type))

    def fields(self, found: Object) -> dict[str, Any]:
        """Return a structure's value field by field, whether or not it has a view."""
        fields: dict[str, Any] = self._decoded(found, self._decoders.of_fields(structure_of(found.type)))
        return fields

    def values(self, element: Type, address: int, count: int, depth: int = 0, data: bytes | None = None) -> list[Any]:
        """Return adjacent values, with one read unless `data` has them. Raises `LIMIT_EXCEEDED` for too many."""
        if count < 0:
            raise MemscopeError(Code.READ_ERROR, f"count must not be negative, but it is {count}.")
        decoder = self._decoders.of_elements(element, count)
        self.check_count(decoder.weight)
        whole = self.read(address, count * size_of(element)) if data is None else data
        self._spend(decoder.weight)
        values: list[Any] = self._inside(Object(element, None), lambda: decoder.decode(whole, 0, address, depth))
        return values

    def follow(self, target: Type, address: int, depth: int) -> Any:
        """Return the value of a pointer: text, what it points to while `depth` lasts, or else the address."""
        if address and (text := text_of(target)):
            return self.text_at(address, text)
        return self.follow_to_object(target, address, depth)

    def follow_to_object(self, target: Type, address: int, depth: int) -> Any:
        """Like `follow`, but never text. A pointer to an object that it lies within stays an address, so loops end."""
        if not address or depth <= 0:
            return self.address(address)

        def followed() -> Any:
            found = real_object(self.program, address, target) or Object(target, address)
            plain = underlying(found.type)
            if isinstance(plain, Opaque | Incomplete) or (found.address, plain.name) in self._open:
                return self.address(address)
            return self.value(found._replace(depth=depth - 1))

        return self.part(address, followed)

    def text_at(self, address: int, text: Text) -> Any:
        """Return the text at an address as a part of an object."""
        key = (address, text.unit)
        if key not in self._texts:
            self._texts[key] = self.part(address, lambda: self._text(address, text))
        self._spend(len(self._texts[key]) // _BYTES_PER_VALUE)
        return self._texts[key]

    def address(self, address: int) -> int | str:
        return hex_address(address) if self.as_json else address

    def part(self, address: int | None, read: Callable[[], Any]) -> Any:
        """Return what `read` gives, or the failure in its place. Only what ends the whole read is raised."""
        try:
            return read()
        except MemscopeError as error:
            if error.error in _ENDS_THE_READ or self._values_left < 0 or self._bytes_left < 0:
                raise
            failure = error.fields() if address is None else {**error.fields(), "address": self.address(address)}
        self._spend(len(failure))
        return failure

    # Parts of objects, for views

    def field(self, found: Object, *names: str) -> Object:
        """Return a field of an object, or a field of that field and so on. Raises `NOT_FOUND`."""
        for name in names:
            field = field_named(structure_of(found.type), name)
            address = None if found.address is None else field.address_in(found.address, self.read)
            data = None
            if found.data is not None and not field.virtual_bases:
                data = found.data[field.offset : field.offset + span_of(field)]
            found = Object(field.type, address, data, found.depth, field.bits, field.bit_offset)
        return found

    def number(self, found: Object) -> int:
        """Return an integer, an enum or a pointer as a plain number."""
        data = self.bytes_of(found)
        return bits_in(data, found.bits or 8 * len(data), found.bit_offset, signed=is_signed(found.type))

    def bytes_of(self, found: Object) -> bytes:
        size = span_of(found)
        if found.data is not None and len(found.data) >= size:
            return found.data[:size]
        if found.address is None:
            raise MemscopeError(Code.READ_ERROR, f"This {name_of(found.type)} is not in memory as a whole.")
        return self.read(found.address, size)

    def read(self, address: int, size: int) -> bytes:
        """Read exactly `size` bytes, or raise `READ_ERROR`."""
        self.program.max_read.check(size, "A read")
        data = self._read_prefix(address, max(size, 0))
        if len(data) != size:
            raise self._unreadable(address + len(data))
        return data

    def memory_at(self, address: int, size: int) -> bytes:
        """Return as many of the bytes as can be read. All reads end here, so a subclass can show another instant."""
        return read_prefix(self.program.memory, address, size)

    # Limits

    def check_count(self, count: int) -> None:
        """Raise `LIMIT_EXCEEDED` if no read may give that many values."""
        if count > self._max_values.value:
            raise _too_much(self._max_values, f"A read of {count} values")

    def _spend(self, count: int) -> None:
        self._values_left -= count
        if self._values_left < 0:
            raise _too_much(self._max_values, "The number of values in a read")

    def _read_prefix(self, address: int, size: int) -> bytes:
        self._check()
        data = self.memory_at(address, size) if address >= 0 else b""
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise _too_much(self.program.max_read, "The number of bytes in a read")
        return data

    def _unreadable(self, address: int) -> MemscopeError:
        if not self._open:
            return self.program.unreadable(address)
        # Finding the cause takes a listing of the regions, which is too slow for each of many stray pointers.
        self.program.check_alive()
        return MemscopeError(Code.READ_ERROR, f"Cannot read {hex_address(address)}.")

    def _decoded(self, found: Object, decoder: Decoder) -> Any:
        self.check_count(decoder.weight)
        data = self.bytes_of(found)
        self._spend(decoder.weight)
        return self._inside(found, lambda: decoder.decode(data, 0, found.address, found.depth))

    def _inside(self, found: Object, decode: Callable[[], Any]) -> Any:
        too_deep = f"Objects are nested more than {MAX_NESTING} deep."
        if len(self._open) >= MAX_NESTING:
            raise MemscopeError(Code.LIMIT_EXCEEDED, too_deep)
        self._open.append((found.address, underlying(found.type).name))
        try:
            return decode()
        except RecursionError:
            raise MemscopeError(Code.LIMIT_EXCEEDED, too_deep) from None
        finally:
            self._open.pop()

    def _text(self, address: int, text: Text) -> str:
        data = b""
        while len(data) <= MAX_TEXT * text.unit:
            size = max(_FIRST_READ_OF_TEXT, len(data))
            more = self._read_prefix(address + len(data), size)
            data += more
            if (end := text.find_terminator(data)) >= 0:
                if end > MAX_TEXT * text.unit:
                    break
                return text.decode(data[:end])
            if len(more) < size:
                raise self._unreadable(address + len(data))
        raise MemscopeError(
            Code.LIMIT_EXCEEDED,
            f"The text is longer than {MAX_TEXT} code units. Read its address as a {text.name}.",
            start=text.decode(data[:_FIRST_READ_OF_TEXT]),
        )


def _too_much(limit: Limit, what: str) -> MemscopeError:
    return limit.exceeded(what).recoded(Code.LIMIT_EXCEEDED, hint="Ask for a lower depth or count, or for one field.")


def structure_of(found: Type) -> Structure:
    """Return the structure behind any typedefs, or raise if the type has no fields."""
    size_of(found)  # raises for one that is only declared
    if not isinstance(plain := underlying(found), Structure):
        raise MemscopeError(Code.NOT_FOUND, f"{name_of(found)} has no fields.")
    return plain
