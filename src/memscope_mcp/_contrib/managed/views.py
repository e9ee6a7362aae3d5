"""Shows strings, arrays, lists, sets, dictionaries, decimals and boxes as what they hold. Fields are found by name."""

import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from memscope_mcp._contrib.managed.classes import KEYWORDS, Element, ManagedClass, Signature
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.types import Elements, Object, ObjectReader, Structure, View, size_of

if TYPE_CHECKING:
    from memscope_mcp._contrib.managed.source import ManagedTypes

_LIST = "System.Collections.Generic.List<"
_DICTIONARY = "System.Collections.Generic.Dictionary<"
_SET = "System.Collections.Generic.HashSet<"
_FREE_BELOW = -1  # since .NET Core 3, an entry whose `next` is less is free


class Views:
    def __init__(self, types: "ManagedTypes") -> None:
        self._types = types
        self._runtime = types.runtime

    def view_of(self, found: ManagedClass) -> View | None:
        """Return the view of a class's objects, if they are not shown field by field."""
        if found.element == Element.STRING:
            return self._string
        if found.item:
            return partial(self._array, found)
        if _is_instance(found.name, _LIST):
            return partial(self._list, found)
        if _is_instance(found.name, _DICTIONARY):
            return self._dictionary
        if _is_instance(found.name, _SET):
            return self._set
        return partial(self._boxed, found) if found.is_value else None

    def view_of_value(self, found: ManagedClass) -> View | None:
        """Like `view_of`, for a value type that is not boxed."""
        return _decimal if (found.name, found.assembly) == ("System.Decimal", "mscorlib") else None

    def reference(self, declared: Signature, reader: ObjectReader, pointer: Object) -> Any:
        """Show a reference. It takes no depth to follow one to a string or a box, or one declared as a collection."""
        address = reader.number(pointer)
        is_collection = declared.element in (Element.ARRAY, Element.SZARRAY) or _is_instance(
            declared.name, _LIST, _DICTIONARY, _SET
        )
        is_value = is_collection or declared.element == Element.STRING
        if not address or not (is_value or pointer.depth or declared.element == Element.OBJECT):
            return reader.address(address)
        found = self._runtime.class_of_object(address)
        if not found or not (shown := self._types.object_type(found)):
            if not is_value and not pointer.depth:
                return reader.address(address)
            raise _damaged(f"The {declared.name} at 0x{address:X}", "no object starts there")
        is_plain_box = found.is_value and (found.is_enum or found.element in KEYWORDS or self.view_of_value(found))
        if found.element == Element.STRING or is_plain_box or (is_collection and self.view_of(found)):
            return reader.value(Object(shown, address, depth=pointer.depth))
        return reader.follow_to_object(shown, address, pointer.depth)

    def elements(
        self, found: ManagedClass, reader: ObjectReader, whole: Object, read_pointer: Callable[[int], int]
    ) -> Elements:
        """Return the elements of a string, an array or a list. Those of several dimensions are counted row by row."""
        assert whole.address is not None
        word = self._runtime.pointer_size
        if found.element == Element.STRING:
            character = self._types.type_for(Signature(Element.CHAR, "char"))
            return Elements(character, whole.address + 2 * word + 4, self._count(reader, whole.address + 2 * word))
        if found.item:
            return self.array_elements(reader, whole.address)
        if not any(_is_instance(ancestor.name, _LIST) for ancestor in self._types.lineage(found)):
            raise MemscopeError(
                Code.INVALID_ADDRESS, f"A {found.name} has no index: only arrays, lists and strings do."
            )
        items = self._field(reader, whole, "_items")
        assert items.address is not None
        length = reader.number(self._field(reader, whole, "_size"))
        return self._first(reader, read_pointer(items.address), length, "List")

    def array_elements(self, reader: ObjectReader, address: int) -> Elements:
        """Return the elements of the array at an address, by its own class."""
        found, word = self._runtime.class_of_object(address), self._runtime.pointer_size
        if not found or not found.item:
            raise _damaged(f"The array at 0x{address:X}", "no array starts there")
        return Elements(self._types.type_for(found.item), address + 4 * word, self._count(reader, address + 3 * word))

    def _string(self, reader: ObjectReader, whole: Object) -> str:
        start = _place(whole) + 2 * self._runtime.pointer_size
        return _text(reader.read(start + 4, 2 * self._count(reader, start)))

    def _boxed(self, found: ManagedClass, reader: ObjectReader, whole: Object) -> Any:
        inner = self._types.type_for(Signature(found.element, found.name, found.address))
        return reader.value(Object(inner, _place(whole) + 2 * self._runtime.pointer_size, depth=whole.depth))

    def _array(self, found: ManagedClass, reader: ObjectReader, whole: Object) -> Any:
        run = self.array_elements(reader, _place(whole))
        values = _values(reader, run, whole.depth)
        if found.rank < 2 or not values:
            return values
        word = self._runtime.pointer_size
        bounds = int.from_bytes(reader.read(_place(whole) + 2 * word, word), "little")
        lengths = [self._count(reader, bounds + index * self._runtime.bound_size) for index in range(found.rank)]
        if prod(lengths) != run.length:
            raise _damaged("This array", f"its dimensions {lengths} do not make its {run.length} elements")
        for length in reversed(lengths[1:]):
            values = [values[start : start + length] for start in range(0, len(values), length)]
        return values

    def _list(self, found: ManagedClass, reader: ObjectReader, whole: Object) -> list[Any]:
        array = reader.number(self._field(reader, whole, "_items"))
        length = reader.number(self._field(reader, whole, "_size"))
        return _values(reader, self._first(reader, array, length, "List"), whole.depth)

    def _dictionary(self, reader: ObjectReader, whole: Object) -> list[dict[str, Any]]:
        """Return rows of keys and values, in the order in which the program would list them."""
        assert isinstance(whole.type, Structure)
        if any(member.name == "keySlots" for member in whole.type.body.members):
            return self._old_dictionary(reader, whole)
        rows = []
        for entry in self._slots(reader, whole, ("_entries", "entries"), ("_count", "count")):
            hash_code, link = (reader.number(reader.field(entry, name)) for name in ("hashCode", "next"))
            if hash_code >= 0 and link >= _FREE_BELOW:
                rows.append(_row(reader, reader.field(entry, "key"), reader.field(entry, "value")))
        return rows

    def _old_dictionary(self, reader: ObjectReader, whole: Object) -> list[dict[str, Any]]:
        """Mono's own, before it took Microsoft's, has three arrays. The sign of a hash code marks a used slot."""
        columns = (
            self._slots(reader, whole, [name], ["touchedSlots"]) for name in ("linkSlots", "keySlots", "valueSlots")
        )
        return [
            _row(reader, key, value)
            for link, key, value in zip(*columns, strict=True)
            if reader.number(reader.field(link, "HashCode")) < 0
        ]

    def _set(self, reader: ObjectReader, whole: Object) -> Any:
        assert isinstance(whole.type, Structure)
        if not any(member.name in ("_slots", "m_slots") for member in whole.type.body.members):
            return reader.fields(whole)
        slots = self._slots(reader, whole, ("_slots", "m_slots"), ("_lastIndex", "m_lastIndex"))
        used = (slot for slot in slots if reader.number(reader.field(slot, "hashCode")) >= 0)
        return [reader.value(reader.field(slot, "value")) for slot in used]

    def _slots(self, reader: ObjectReader, whole: Object, array: Sequence[str], count: Sequence[str]) -> list[Object]:
        """Return the first elements of an array of a dictionary or a set, from one read."""
        if not (length := reader.number(self._field(reader, whole, *count))):
            return []
        run = self._first(reader, reader.number(self._field(reader, whole, *array)), length, "collection")
        reader.check_count(length)
        size = size_of(run.type)
        data = reader.read(run.address, size * length)
        return [
            Object(run.type, run.address + at, data[at : at + size], whole.depth) for at in range(0, len(data), size)
        ]

    def _first(self, reader: ObjectReader, array: int, length: int, kind: str) -> Elements:
        run = self.array_elements(reader, array)
        if not 0 <= length <= run.length:
            raise _damaged(f"This {kind}", f"its count is {length}, and it has room for {run.length}")
        return run._replace(length=length)

    def _field(self, reader: ObjectReader, whole: Object, name: str, other_name: str = "") -> Object:
        try:
            return reader.field(whole, name)
        except MemscopeError as error:
            if error.error is not Code.NOT_FOUND or not other_name:
                raise
            return reader.field(whole, other_name)

    def _count(self, reader: ObjectReader, address: int) -> int:
        if (count := int.from_bytes(reader.read(address, 4), "little", signed=True)) < 0:
            raise _damaged("This object", f"its length is {count}")
        return count


def _is_instance(name: str, *definitions: str) -> bool:
    """The name of a class within a collection, such as `List<int>.Enumerator`, begins alike."""
    return name.startswith(definitions) and name.endswith(">")


def _decimal(reader: ObjectReader, whole: Object) -> str:
    """Return it as text, since a float would round it."""
    flags, high, low = struct.unpack("<IIQ", reader.bytes_of(whole))
    return f"{Decimal((flags >> 31, tuple(map(int, str(high << 64 | low))), -(flags >> 16 & 0xFF))):f}"


def _place(whole: Object) -> int:
    if whole.address is None:
        raise MemscopeError(Code.READ_ERROR, f"What this {whole.type.name} holds is not among the bytes at hand.")
    return whole.address


def _values(reader: ObjectReader, run: Elements, depth: int) -> list[Any]:
    return reader.values(run.type, run.address, run.length, depth)


def _row(reader: ObjectReader, key: Object, value: Object) -> dict[str, Any]:
    return {"key": reader.value(key), "value": reader.value(value)}


def _text(data: bytes) -> str:
    return data.decode("utf-16-le", errors="replace")


def _damaged(what: str, cause: str) -> MemscopeError:
    return MemscopeError(Code.READ_ERROR, f"{what} is damaged, has been moved, or is just being changed: {cause}.")
