"""Reads strings and collections by their fixed layouts, also where the runtime cannot be read."""

import struct
from collections.abc import Callable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.extensions import ExtensionContext
from memscope_mcp.plugins.declare import Address, Fails, Integer, Text, lua_function

if TYPE_CHECKING:
    from memscope_mcp._contrib.il2cpp.packing import Packing

_MAX_STRING = 4096
_MAX_ITEMS = 1 << 20
_SLOTS_AT_ONCE = 128
_ELEMENT_TYPES = ("ptr", "pointer", "int32", "float", "byte")
_SLOT_TYPES = ("ptr", "pointer", "int32", "float", "string")
_NUMBER_CODES = {"int32": "i", "float": "f", "byte": "B"}  # for `struct`; every other type is a pointer


class Layout(NamedTuple):
    """Where objects keep their fields. Each begins with two pointers, `klass` and `monitor`."""

    pointer_code: str
    string_length: int
    string_chars: int
    array_length: int
    array_elements: int
    list_items: int
    list_size: int
    dictionary_entries: int
    dictionary_count: int


_LAYOUTS = {  # by the size of a pointer
    8: Layout(
        pointer_code="Q",
        string_length=0x10,
        string_chars=0x14,
        array_length=0x18,
        array_elements=0x20,
        list_items=0x10,
        list_size=0x18,
        dictionary_entries=0x18,
        dictionary_count=0x20,
    ),
    4: Layout(
        pointer_code="I",
        string_length=0x08,
        string_chars=0x0C,
        array_length=0x0C,
        array_elements=0x10,
        list_items=0x08,
        list_size=0x0C,
        dictionary_entries=0x0C,
        dictionary_count=0x10,
    ),
}


class Readers:
    def __init__(self, ctx: ExtensionContext, packing: Callable[[], "Packing"]) -> None:
        self._packing = packing
        self._session = ctx.session
        self._log_error = ctx.log_error

    @lua_function("readIL2CppString", "readUnityString", fails=Fails.NIL, example="readIL2CppString(name)")
    def string(self, address: Address) -> str:
        """A String's text, of up to 4096 UTF-16 units."""
        layout = self._layout
        length = self._length(address + layout.string_length, "The String's length", _MAX_STRING)
        return self._session.read_bytes(address + layout.string_chars, 2 * length).decode("utf-16-le", errors="replace")

    @lua_function("readIL2CppArray", fails=Fails.NIL, example='readIL2CppArray(scores, "int32").elements')
    def array(self, address: Address, type: Text = "ptr", limit: Integer = 50) -> dict[str, Any]:
        """An Array as {length, elements}, with its first `limit` elements. Types: ptr, int32, float, byte."""
        code = self._code(type, _ELEMENT_TYPES)
        length = self._length(address + self._layout.array_length, "The Array's length")
        return {"length": length, "elements": self._elements(address, code, _bounded(length, limit))}

    @lua_function("readIL2CppList", fails=Fails.NIL, example="readIL2CppList(enemies).items")
    def list_items(self, address: Address, limit: Integer = 50) -> dict[str, Any]:
        """A List as {count, items}, with its first `limit` values. Unless its class is known, each is taken to be as
        wide as a pointer."""
        array, count = self._list(address)
        return {"count": count, "items": self._elements(array, self._layout.pointer_code, _bounded(count, limit))}

    @lua_function("readListCount", fails=Fails.NIL, example="readListCount(enemies)")
    def list_count(self, address: Address) -> int:
        """A List's count, unchecked."""
        return self._session.read_int32(address + self._layout.list_size)

    @lua_function("readListElement", fails=Fails.NIL, example="readListElement(enemies, 0)")
    def list_element(self, address: Address, index: Integer) -> Any:
        """The value at an index that counts from 0, as readIL2CppList gives it."""
        array, count = self._list(address)
        if not 0 <= index < count:
            raise MemscopeError(Code.VALUE_OUT_OF_RANGE, f"The index {index} is outside a List of {count}.")
        return self._elements(array, self._layout.pointer_code, 1, index)[0]

    @lua_function("readIL2CppDict", fails=Fails.NIL, example='readIL2CppDict(items, "string", "int32").entries')
    def dictionary(
        self, address: Address, key_type: Text = "int32", value_type: Text = "ptr", limit: Integer = 50
    ) -> dict[str, Any]:
        """A Dictionary as {count, entries}, with its first `limit` used slots as {key, value}. Types: int32, float,
        ptr, string."""
        layout = self._layout
        key_code, value_code = self._code(key_type, _SLOT_TYPES), self._code(value_type, _SLOT_TYPES)
        array, count = self._backing(
            address + layout.dictionary_entries, address + layout.dictionary_count, "Dictionary"
        )
        slot = self._packing().slot(array, key_code, value_code)
        used = islice(self._used_slots(array, count, slot), _bounded(count, limit))
        entries = [{"key": self._field(key, key_type), "value": self._field(value, value_type)} for key, value in used]
        return {"count": count, "entries": entries}

    @lua_function("readDictCount", fails=Fails.NIL, example="readDictCount(items)")
    def dictionary_count(self, address: Address) -> int:
        """A Dictionary's count, unchecked. It includes the slots of removed entries."""
        return self._session.read_int32(address + self._layout.dictionary_count)

    @property
    def _layout(self) -> Layout:
        return _LAYOUTS[self._session.pointer_size]

    def _code(self, name: str, choices: tuple[str, ...]) -> str:
        if name not in choices:
            detail = f"There is no type {quoted(name)}. The types are {', '.join(choices)}."
            raise MemscopeError(Code.UNKNOWN_TYPE, detail)
        return _NUMBER_CODES.get(name, self._layout.pointer_code)

    def _length(self, address: int, what: str, greatest: int = 0x7FFFFFFF) -> int:
        if not 0 <= (length := self._session.read_int32(address)) <= greatest:
            raise MemscopeError(Code.VALUE_OUT_OF_RANGE, f"{what} is {length}, outside 0 to {greatest}.")
        return length

    def _list(self, address: int) -> tuple[int, int]:
        return self._backing(address + self._layout.list_items, address + self._layout.list_size, "List")

    def _backing(self, pointer_at: int, count_at: int, kind: str) -> tuple[int, int]:
        """Return a collection's Array and its count, or raise if the count does not fit in the Array."""
        if not self._session.is_valid_pointer(array := self._session.read_ptr(pointer_at)):
            raise MemscopeError(Code.INVALID_POINTER, f"The {kind}'s array pointer is {array:#x}.")
        room = self._length(array + self._layout.array_length, f"The length of the {kind}'s array")
        return array, self._length(count_at, f"The {kind}'s count", room)

    def _elements(self, array: int, code: str, count: int, first: int = 0) -> list[Any]:
        element = self._packing().element(array, code)
        data = self._session.read_bytes(
            array + self._layout.array_elements + element.size * first, element.size * count
        )
        return [value for (value,) in element.iter_unpack(data)]

    def _used_slots(self, array: int, count: int, slot: struct.Struct) -> Iterator[tuple[Any, Any]]:
        """Yield the key and the value of each slot that is in use."""
        start = array + self._layout.array_elements
        for first in range(0, count, _SLOTS_AT_ONCE):
            if first >= _MAX_ITEMS:
                raise MemscopeError(Code.LIMIT_EXCEEDED, f"One call looks at no more than {_MAX_ITEMS} slots.")
            data = self._session.read_bytes(start + slot.size * first, slot.size * min(_SLOTS_AT_ONCE, count - first))
            for hash_code, key, value in slot.iter_unpack(data):
                if hash_code >= 0:
                    yield key, value

    def _field(self, value: Any, type_name: str) -> Any:
        if type_name != "string" or isinstance(value, float):
            return value
        try:
            return self.string(value) if value else None
        except MemscopeError as error:
            self._log_error("readIL2CppDict", error)
            return None


def _bounded(count: int, limit: int) -> int:
    if (wanted := max(0, min(count, limit))) > _MAX_ITEMS:
        raise MemscopeError(Code.LIMIT_EXCEEDED, f"One call reads at most {_MAX_ITEMS} items, not {wanted}.")
    return wanted
