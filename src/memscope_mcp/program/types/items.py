"""Adjacent objects for a tool's reply, read at once and decoded only as far as they are shown."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.types.reader import ObjectReader
from memscope_mcp.values.layout import span_of
from memscope_mcp.values.model import Array, Object, name_of, size_of, text_of, underlying


class ObjectItems:
    """It has the members of `Items`, but may read more while it decodes, so it needs the lease until then."""

    def __init__(self, reader: ObjectReader, found: Object, count: int) -> None:
        found = _counted(found, count)
        plain = underlying(found.type)
        self._is_list = count != 1
        if count == 1 and isinstance(plain, Array) and plain.count and not text_of(plain.element):
            found, count, self._is_list = found._replace(type=plain.element), plain.count, True
        self.count = count
        self.item_size = span_of(found)
        self._reader = reader
        self._found = found
        self._values: list[Any] = []
        assert found.address is not None
        self._address = found.address
        self._data = reader.read(found.address, count * self.item_size)

    def decode_up_to(self, characters: int) -> None:
        """Decode the items that a reply of this size can hold, and some more."""
        if not self._is_list:
            self._values = [self._reader.value(self._found._replace(data=self._data))]
            return
        while len(self._values) < self.count and characters > 0:
            start, more = len(self._values) * self.item_size, min(len(self._values) + 1, self.count - len(self._values))
            data = self._data[start : start + more * self.item_size]
            values = self._reader.values(self._found.type, self._address + start, more, self._found.depth, data)
            characters -= len(repr(values)) // 2
            self._values += values

    @property
    def decoded(self) -> int:
        return len(self._values)

    def as_json(self, shown: int) -> Any:
        return self._values[:shown] if self._is_list else self._values[0]


def read_objects(reader: ObjectReader, found: Object, count: int) -> Any:
    """Return an object's value, or for a count other than 1 the list of that many."""
    found = _counted(found, count)
    assert found.address is not None
    return reader.value(found) if count == 1 else reader.values(found.type, found.address, count, found.depth)


def _counted(found: Object, count: int) -> Object:
    """Return the object of which `count` are to be read. For a flexible array, that is its first element."""
    plain = underlying(found.type)
    if isinstance(plain, Array) and not plain.count:
        if count != 1:
            found = found._replace(type=plain.element)
        elif not text_of(plain.element):
            detail = f"Nothing says how long this {plain.name} is. Give a count, or read one {name_of(plain.element)}."
            raise MemscopeError(Code.INVALID_ARGUMENT, detail)
    if count < 0:
        raise MemscopeError(Code.READ_ERROR, f"count must not be negative, but it is {count}.")
    if count != 1 and (found.bits or not size_of(found.type)):
        what = "a bit-field" if found.bits else f"{name_of(found.type)}, which has no size"
        raise MemscopeError(Code.INVALID_ARGUMENT, f"count must be 1 for {what}.")
    return found
