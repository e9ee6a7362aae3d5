"""How an Array's elements are packed. Its class says so; if that is not known, the type that the user names does."""

import struct

from memscope_mcp._contrib.managed.classes import Signature
from memscope_mcp._contrib.managed.source import ManagedTypes
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.types import Enum, Scalar, size_of

_POINTER_CODES = "IQ"


class Packing:
    """A `code` is a format of `struct`. That of a pointer also stands for a number of the class's own type."""

    def __init__(self, types: ManagedTypes) -> None:
        self._types = types
        self._runtime = types.runtime

    def element(self, array: int, code: str) -> struct.Struct:
        if not (item := self._item(array)):
            return struct.Struct(f"<{code}")
        return _placed([(0, self._code_for(item, code))], size_of(self._types.type_for(item)))

    def slot(self, array: int, key_code: str, value_code: str) -> struct.Struct:
        """Return the format of a Dictionary's slot, which gives its hash code, its key and its value."""
        width, item = self._runtime.pointer_size, self._item(array)
        layout = self._runtime.layout_of(self._runtime.class_at(item.class_address)) if item else None
        if not item or not layout:
            return _placed([(0, "i"), (8, key_code), (8 + width, value_code)], 8 + 2 * width)
        fields, parts = {field.name: field for field in layout.fields}, []
        for name, code in (("hashCode", "i"), ("key", key_code), ("value", value_code)):
            if name not in fields:
                raise MemscopeError(Code.UNKNOWN_TYPE, f"That is no Dictionary: its slots would be of {item.name}.")
            parts.append((fields[name].offset - 2 * width, self._code_for(fields[name].type, code)))
        return _placed(parts, layout.size - 2 * width)

    def _item(self, array: int) -> Signature | None:
        found = self._runtime.class_of_object(array)
        return found.item if found else None

    def _code_for(self, signature: Signature, code: str) -> str:
        """Return how to read the start of a value, so that nothing beyond it is taken."""
        own = self._types.type_for(signature)
        number = own.base if isinstance(own, Enum) else own
        size, wanted = size_of(own), struct.calcsize(f"<{code}")
        if isinstance(number, Scalar) and (code in _POINTER_CODES or wanted > size):
            return number.layout.format[-1].replace("?", "B")
        if wanted > size or (code in _POINTER_CODES and wanted != size):
            detail = f"A {signature.name} has {size} bytes, and so is not one value of {wanted}."
            raise MemscopeError(Code.UNKNOWN_TYPE, detail, hint="readValue reads the whole collection by its class.")
        return code


def _placed(parts: list[tuple[int, str]], size: int) -> struct.Struct:
    """Return the format of `size` bytes with these codes at these rising offsets."""
    codes = "<"
    for offset, code in [*parts, (size, "")]:
        if (gap := offset - struct.calcsize(codes)) < 0:
            raise MemscopeError(Code.INVALID_IMAGE, "The fields of the collection's class overlap.")
        codes += f"{gap}x{code}"
    return struct.Struct(codes)
