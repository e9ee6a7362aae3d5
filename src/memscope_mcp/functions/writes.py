"""Typed writes."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

from memscope_mcp.changes.boundaries import check_plain_write
from memscope_mcp.changes.writing import write_typed
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import valid_pointer, within
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import (
    Address,
    ByteList,
    Flag,
    Length,
    Number,
    Place,
    Text,
    Value,
    Whole,
    argument,
    to_object_value,
    to_typed_value,
)
from memscope_mcp.lua.state import encode_text
from memscope_mcp.program.program import Program
from memscope_mcp.values.encode import float_bytes, integer_bytes
from memscope_mcp.values.types import ValueType, builtin_type


class Writes(Functions):
    def around_call(self, name: str, given: Sequence[Any], write: Callable[[], Any]) -> Any:
        """Keep a garbage collector from moving the object between the reading of its address and the write."""
        lease = self.session.current
        if not lease or not lease.program.instance_sources or not name.startswith("write"):
            return write()
        from memscope_mcp.changes.managed_writes import write_beside_collectors

        place = argument("address", Place, given[0], self.engine.interpreter)
        return write_beside_collectors(lease.program, lease.attachment.writer.stop_threads, place, write)

    @lua_function("isWritableMemory", fails=Fails.FALSE, example="isWritableMemory(player) --> true")
    def is_writable(self, address: Address) -> bool:
        """Whether a write there would be allowed."""
        with self.session.lease() as lease:
            return lease.attachment.target.control is not None and lease.program.is_writable(address, 1)

    @lua_function(
        "writeValue",
        fails=Fails.ERROR_TABLE,
        example='writeValue(player, "uint16_be", 0x0102)\nreadUInt16(player) --> 0x0201',
    )
    def value(self, address: Value, type: Value, value: Value = None) -> bool:
        """Writes a value of any type as the write tool does, so also into code, and returns true. A value that does
        not fit the type is refused. A structure takes a table of some of its fields, and an enum a name; all is checked
        before anything is written. writeValue(address, value) uses the address's own type."""
        scene = self.engine.interpreter
        if type is None or value is None:
            return self._write_own(argument("address", Place, address, scene), type, value)
        start, name = argument("address", Address, address, scene), argument("type", Text, type, scene)
        with self.session.changing() as writer:
            found = writer.program.types.named(name)
            if isinstance(found, ValueType):
                write_typed(writer, start, found, to_typed_value(value, found, scene))
                return True
            from memscope_mcp.changes.objects import write_object
            from memscope_mcp.values.model import Object

            write_object(writer, Object(found, start), to_object_value(value, scene), from_lua=True)
        return True

    @lua_function("writeByte", fails=Fails.FALSE, example="writeByte(player, 0xFF)\nreadByte(player) --> 0xFF")
    def byte(self, address: Address, value: Whole) -> bool:
        """Writes an 8-bit integer, signed or unsigned, and returns true. Like every writer, it refuses a value that
        does not fit, a fraction too."""
        return self._write(address, integer_bytes(value, 1))

    @lua_function(
        "writeSmallInteger", fails=Fails.FALSE, example="writeSmallInteger(player, -2)\nreadUInt16(player) --> 0xFFFE"
    )
    def int16(self, address: Address, value: Whole) -> bool:
        """Writes a signed 16-bit integer, which must fit."""
        return self._write(address, integer_bytes(within(value, -0x8000, 0x7FFF), 2))

    @lua_function(
        "writeInteger", fails=Fails.FALSE, example="writeInteger(player, 0xFFFFFFFF)\nreadInteger(player) --> -1"
    )
    def int32(self, address: Address, value: Whole) -> bool:
        """Writes a 32-bit integer, signed or unsigned, which must fit."""
        return self._write(address, integer_bytes(value, 4))

    @lua_function(
        "writeQword",
        "writeUInt64",
        fails=Fails.FALSE,
        example="writeQword(player, 1 << 40)\nreadQword(player) --> 1 << 40",
    )
    def int64(self, address: Address, value: Whole) -> bool:
        """Writes a 64-bit integer."""
        return self._write(address, integer_bytes(value, 8))

    @lua_function(
        "writeUInt16", fails=Fails.FALSE, example="writeUInt16(player, 0x2345)\nreadInteger(player) --> 0x2345"
    )
    def uint16(self, address: Address, value: Whole) -> bool:
        """Writes a 16-bit integer, unsigned or signed, which must fit."""
        return self._write(address, integer_bytes(value, 2))

    @lua_function(
        "writeUInt32", fails=Fails.FALSE, example="writeUInt32(player, -1)\nreadUInt32(player) --> 0xFFFFFFFF"
    )
    def uint32(self, address: Address, value: Whole) -> bool:
        """Writes a 32-bit integer, unsigned or signed, which must fit."""
        return self._write(address, integer_bytes(value, 4))

    @lua_function(
        "writePointer",
        fails=Fails.FALSE,
        example="writePointer(player + 8, player)\nreadPointer(player + 8) --> player",
    )
    def pointer(self, address: Address, value: Address) -> bool:
        """Writes a pointer of the target's width, without checking where it leads."""
        return self._write(address, integer_bytes(value, self.session.lease().program.arch.pointer_size))

    @lua_function("writeFloat", fails=Fails.FALSE, example="writeFloat(player + 4, 2.5)\nreadFloat(player + 4) --> 2.5")
    def float32(self, address: Address, value: Number) -> bool:
        """Writes a 32-bit float. A number that would become infinite or zero is refused."""
        return self._write(address, float_bytes(value))

    @lua_function("writeDouble", fails=Fails.FALSE, example="writeDouble(player, 0.1)\nreadDouble(player) --> 0.1")
    def float64(self, address: Address, value: Number) -> bool:
        """Writes a 64-bit float."""
        return self._write(address, struct.pack("<d", value))

    @lua_function("writeBool", fails=Fails.FALSE, example="writeBool(player, 0)\nreadBool(player) --> false")
    def boolean(self, address: Address, value: Flag) -> bool:
        """Writes one byte, 1 or 0. The number 0 counts as false."""
        return self._write(address, bytes([value]))

    @lua_function(
        "writeString",
        fails=Fails.FALSE,
        example='writeString(player + 0x10, "Zoë")\nreadString(player + 0x10) --> "Zoë"',
    )
    def string(self, address: Address, text: Text, maxlen: Length | None = None) -> bool:
        """Writes UTF-8 text and a terminator. With maxlen, the text is cut between two characters so that both fit in
        that many bytes."""
        data = encode_text(text)
        if maxlen is not None and len(data) >= within(maxlen, 1, 1 << 63):
            self.engine.run.note(f"writeString cut its text to fit maxlen={maxlen}.")
            data = _cut(text, maxlen - 1)
        return self._write(address, data + b"\0")

    @lua_function("writeBytes", fails=Fails.FALSE, example="writeBytes(player, {1, 2})\nreadUInt16(player) --> 0x201")
    def byte_table(self, address: Address, bytes: ByteList) -> bool:
        """Writes a table of bytes, each from -128 to 255."""
        if not bytes:
            raise MemscopeError(Code.INVALID_BYTES_FORMAT, "the table is empty")
        return self._write(address, bytes)

    def _write_own(self, place: int | str, second: Any, third: Any) -> bool:
        from memscope_mcp.changes.objects import write_object
        from memscope_mcp.program.types.addresses import object_at

        with self.session.changing() as writer:
            # With a variable that is nil, writeValue(name, "cstring", text) must not write the word "cstring".
            if isinstance(second, bytes) and _is_a_type(writer.program, second.decode(errors="replace")):
                detail = "expected a value after the type, got nil"
                hint = "If that is the value, put nil before it: writeValue(address, nil, value)."
                raise MemscopeError(Code.INVALID_ARGUMENT, detail, hint=hint)
            value = to_object_value(third if second is None else second, self.engine.interpreter)
            write_object(writer, object_at(writer.program, place), value, from_lua=True)
        return True

    def _write(self, address: int, data: bytes) -> bool:
        with self.session.changing() as writer:
            check_plain_write(writer.program, valid_pointer(address), data)
            writer.write(address, data)
        return True


def _is_a_type(program: Program, text: str) -> bool:
    """Return whether a text is plainly a type: a built-in one, or one that is spelt with its module or its brackets."""
    if builtin_type(text, program.types.pointer):
        return True
    if not text.rstrip().endswith(("]", "*")) and "!" not in text:
        return False
    try:
        program.types.named(text)
    except MemscopeError:
        return False
    return True


def _cut(text: str, room: int) -> bytes:
    """Return as many whole characters as fit in `room` bytes."""
    text = text[:room]
    while (excess := len(encode_text(text)) - room) > 0:
        text = text[: -max(1, excess // 4)]  # a character has at most 4 bytes
    return encode_text(text)
