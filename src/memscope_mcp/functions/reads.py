"""Typed reads."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from memscope_mcp.address import in_pointer_range, parse_offset
from memscope_mcp.analysis.chain import parse_offsets
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.functions.checks import option_fields, valid_pointer, within
from memscope_mcp.functions.parts import Functions, Parts
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Flag, Integer, Length, Options, Place, Text, Value, Whole, argument
from memscope_mcp.lua.run import Run
from memscope_mcp.lua.state import ByteTable, encode_text, type_name
from memscope_mcp.program.program import Program
from memscope_mcp.program.reading import Items, String, read_string, read_typed
from memscope_mcp.values import types
from memscope_mcp.values.types import (
    CSTRING,
    MAX_DEPTH,
    TYPES,
    WSTRING,
    Bytes,
    Composite,
    Scalar,
    ValueType,
    byte_string,
)

if TYPE_CHECKING:
    from memscope_mcp.program.types.reader import ObjectReader
    from memscope_mcp.values.model import Object


class Reads(Functions):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._readers: WeakKeyDictionary[Run, ObjectReader] = WeakKeyDictionary()

    def around_call(self, name: str, given: Sequence[Any], read: Callable[[], Any]) -> Any:
        """Read again if a garbage collection has overtaken a read of several steps."""
        lease = self.session.current
        if not lease or not lease.program.instance_sources or not given:
            return read()
        if isinstance(given[0], int) and (name != "readValue" or _is_builtin(given[1:2])):
            return read()
        from memscope_mcp.program.collectors import steadily

        return steadily(lease.program, read)

    @lua_function("readValue", fails=Fails.ERROR_TABLE, example='readValue(player, "uint16_be", 2) --> {0xDB02, 0}')
    def value(self, address: Value, type: Value = None, count: Value = None, options: Options = None) -> Any:
        """A value of any type of the read tool, or without one of the address's own. A structure is a table by field
        name: enums are their names, char arrays and char * are text, and a part that cannot be read is {error, detail}.
        A count other than 1 gives a table of that many, or is the length for bytes and the most code units for text.
        options, which may stand in place of type or count: count; depth, how many times pointers are followed (0, at
        most 32). A ptr is a number, bytes are a table, and floats are not rounded."""
        scene, depth = self.engine.interpreter, 0
        if options is not None or not isinstance(type, bytes) or not (count is None or isinstance(count, int)):
            type, count, depth = self._sort_out(type, count, options)
        if type is None:
            return self._own_value(argument("address", Place, address, scene), count, depth)
        start, name = argument("address", Address, address, scene), type.decode(errors="surrogateescape")
        return self._named_value(start, name, 1 if count is None else int(count), depth)

    @lua_function("readByte", fails=Fails.NIL, example="readByte(player) --> 0xDB")
    def byte(self, address: Address) -> Any:
        """An unsigned 8-bit integer."""
        return self._value(address, "uint8")

    @lua_function("readSmallInteger", fails=Fails.NIL, example="readSmallInteger(player) --> 731")
    def int16(self, address: Address) -> Any:
        """A signed 16-bit integer."""
        return self._value(address, "int16")

    @lua_function("readInteger", fails=Fails.NIL, example="readInteger(player) --> 731")
    def int32(self, address: Address) -> Any:
        """A signed 32-bit integer."""
        return self._value(address, "int32")

    @lua_function("readIntegerSafe", fails=Fails.NIL, example="readIntegerSafe(player, 1000) --> 731")
    def plausible_int32(self, address: Address, max: Integer = 0x7FFFFFFF) -> int:
        """A 32-bit integer, if it is from 0 to max."""
        return within(self.int32(address), 0, max)

    @lua_function("readQword", "readUInt64", fails=Fails.NIL, example="readQword(player + 8) --> player + 0x10")
    def int64(self, address: Address) -> Any:
        """A 64-bit integer. From 2^63 up it is negative in Lua, with the same bits."""
        return self._value(address, "int64")

    @lua_function("readUInt16", fails=Fails.NIL, example="readUInt16(player) --> 731")
    def uint16(self, address: Address) -> Any:
        """An unsigned 16-bit integer."""
        return self._value(address, "uint16")

    @lua_function("readUInt32", fails=Fails.NIL, example="readUInt32(player + 4) --> 0x3FC00000")
    def uint32(self, address: Address) -> Any:
        """An unsigned 32-bit integer."""
        return self._value(address, "uint32")

    @lua_function("readPointer", fails=Fails.NIL, example='readPointer("game.exe!current_player") --> player')
    def pointer(self, address: Address, validate: Flag = True) -> int:
        """A pointer of the target's width. With validate, NULL and any other value outside 0x10000 to 0x7FFFFFFFFFFF
        is a failure."""
        with self.session.reading() as program:
            value = program.read_pointer(address)
        return valid_pointer(value) if validate else value

    @lua_function("readPointerRaw", fails=Fails.NIL, example="readPointerRaw(player + 0x18) --> 0")
    def unchecked_pointer(self, address: Address) -> int:
        """A pointer, whatever its value."""
        return self.pointer(address, validate=False)

    @lua_function("readFloat", fails=Fails.NIL, example="readFloat(player + 4) --> 1.5")
    def float32(self, address: Address) -> Any:
        """A 32-bit float."""
        return self._value(address, "float")

    @lua_function("readDouble", fails=Fails.NIL, example="readDouble(player + 0x70) --> 2.5")
    def float64(self, address: Address) -> Any:
        """A 64-bit float."""
        return self._value(address, "double")

    @lua_function("readBool", fails=Fails.NIL, example="readBool(player) --> true")
    def boolean(self, address: Address) -> Any:
        """Whether a byte is not 0."""
        return self._value(address, "bool")

    @lua_function("readString", fails=Fails.NIL, example='readString(player + 0x10) --> "Alice"')
    def string(self, address: Address, maxlen: Length | None = None) -> str:
        """UTF-8 text up to its terminator, or at most maxlen bytes if that is given. Bad sequences become U+FFFD. Text
        of over 64 MiB is a failure."""
        return self._text(address, CSTRING, maxlen)

    @lua_function("readWideString", fails=Fails.NIL, example='readWideString(player + 0x20) --> "Chief"')
    def wide_string(self, address: Address, maxlen: Length | None = None) -> str:
        """UTF-16 text up to its terminator, or at most maxlen code units, as UTF-8."""
        return self._text(address, WSTRING, maxlen)

    @lua_function("readBytes", fails=Fails.EMPTY, example="readBytes(player, 2) --> {0xDB, 0x02}")
    def byte_table(self, address: Address, count: Integer) -> ByteTable:
        """A table of bytes, 4 MiB at most. readRaw is far lighter."""
        self.session.settings.max_byte_table.check(count, "A byte table")
        return ByteTable(self.raw(address, count))

    @lua_function("readBytesHex", fails=Fails.NIL, example='readBytesHex(player, 2) --> "DB 02"')
    def hex_bytes(self, address: Address, count: Integer) -> str:
        """Bytes as spaced hex pairs."""
        return byte_string(self.raw(address, count))

    @lua_function("readRaw", fails=Fails.ERROR_TABLE, example='string.unpack("<i4", readRaw(player, 4)) --> 731')
    def raw(self, address: Address, count: Integer) -> bytes:
        """Bytes as one Lua string, for string.unpack."""
        with self.session.lease() as lease:
            return lease.program.read(address, count)

    @lua_function("readPointerArray", fails=Fails.EMPTY, example="readPointerArray(player + 8, 1) --> {player + 0x10}")
    def pointers(self, address: Address, count: Integer) -> list[int | None]:
        """Pointers at the indices 1 to count, with nil for any that is not valid."""
        return [value if in_pointer_range(value) else None for value in self._array(address, "ptr", count)]

    @lua_function("readIntArray", fails=Fails.EMPTY, example="readIntArray(player, 2) --> {731, 0x3FC00000}")
    def integers(self, address: Address, count: Integer) -> list[Any]:
        """A table of signed 32-bit integers."""
        return self._array(address, "int32", count)

    @lua_function("readFloatArray", fails=Fails.EMPTY, example="readFloatArray(player + 0x30, 3) --> {1, 2, 3}")
    def floats(self, address: Address, count: Integer) -> list[Any]:
        """A table of 32-bit floats."""
        return self._array(address, "float", count)

    @lua_function("readVector3", fails=Fails.NIL, example="readVector3(player + 0x30) --> {x = 1, y = 2, z = 3}")
    def vector3(self, address: Address) -> Any:
        """{x, y, z} from three floats."""
        return self._value(address, "vector3")

    @lua_function("readVector4", "readQuaternion", fails=Fails.NIL, example="readVector4(player + 0x30).w --> 4")
    def vector4(self, address: Address) -> Any:
        """{x, y, z, w} from four floats."""
        return self._value(address, "vector4")

    @lua_function(
        "readMatrix4x4",
        fails=Fails.NIL,
        example="readMatrix4x4(player + 0x30) --> {m10 = 2, m01 = 5, position = {x = 13}}",
    )
    def matrix(self, address: Address) -> dict[str, Any]:
        """Sixteen floats, column by column, as m00 to m33 (row first), with position = {x, y, z}."""
        values = self._array(address, "float", 16)
        cells = {f"m{index % 4}{index // 4}": value for index, value in enumerate(values)}
        return {**cells, "position": dict(zip("xyz", values[12:15], strict=True))}

    @lua_function(
        "readStruct",
        fails=Fails.NIL,
        example='readStruct(player, {health = "int32@0", name = "cstring@0x10"}) --> {health = 731, name = "Alice"}',
    )
    def structure(self, address: Address, fields: Value) -> Any:
        """Named fields, each given as "type@offset" with a type of the read tool. A field that fails is left out."""
        self.session.lease().program.check_alive()
        valid_pointer(address)
        if type_name(fields) != "table":
            raise MemscopeError(Code.INVALID_ARGUMENT, 'fields must be a table such as {health = "int32@0x10"}')
        entries = list(self.engine.interpreter.state.entries(fields))
        _refuse_mixed_bases([field for _, field in entries])
        values = {}
        for key, field in entries:
            try:
                values[key] = self._field(address, field)
            except MemscopeError as error:
                name = key.decode(errors="replace") if isinstance(key, bytes) else key
                cause = MemscopeError(error.error, f"field {name}: {error}")
                self.engine.interpreter.record_failure("readStruct", cause)
                if error.error is Code.UNKNOWN_TYPE:
                    self.engine.run.output.add_line(encode_text(f"readStruct: {cause}"))
        return values

    @lua_function("backupMemory", fails=Fails.NIL, example="backupMemory(player, 2) --> {0xDB, 0x02}")
    def backup(self, address: Address, count: Integer) -> ByteTable:
        """A table of bytes that writeBytes can put back."""
        return self.byte_table(address, count)

    def _field(self, base: int, field: Any) -> Any:
        text = field.decode(errors="replace") if isinstance(field, bytes) else type_name(field)
        kind, separator, offset_text = text.partition("@")
        if not separator or (offset := parse_offset(offset_text)) is None:
            raise MemscopeError(Code.INVALID_ARGUMENT, f'{quoted(text)} is not of the form "type@offset"')
        return self._named_value(base + offset, kind)

    def _sort_out(self, kind: Any, count: Any, options: Any) -> tuple[bytes | None, int, int]:
        """Return the type, the count and the depth that `readValue` was given."""
        scene = self.engine.interpreter
        if options is None and type_name(count) == "table":
            count, options = None, argument("options", Options, count, scene)
        elif options is None and count is None and type_name(kind) == "table":
            kind, options = None, argument("options", Options, kind, scene)
        fields = option_fields(options, "depth", *(["count"] if count is None else []))
        count = fields.integer("count", 1, 0, 1 << 62) if count is None else argument("count", Whole, count, scene)
        name = None if kind is None else encode_text(argument("type", Text, kind, scene))
        return name, count, fields.integer("depth", 0, 0, MAX_DEPTH)

    def _own_value(self, place: int | str, count: int, depth: int) -> Any:
        from memscope_mcp.program.types.addresses import object_at

        with self.session.reading() as program:
            return self._object(program, object_at(program, place)._replace(depth=depth), count)

    def _named_value(self, address: int, name: str, count: int = 1, depth: int = 0) -> Any:
        with self.session.lease() as lease:
            found = lease.program.types.named(name)
            if isinstance(found, ValueType):
                return self._builtin(lease.program, address, found, count)
            from memscope_mcp.values.model import Object

            return self._object(lease.program, Object(found, address, depth=depth), count)

    def _object(self, program: Program, found: "Object", count: int) -> Any:
        from memscope_mcp.program.types.items import read_objects

        if isinstance(found.type, ValueType) and not found.bits and found.address is not None:
            return self._builtin(program, found.address, found.type, count)
        return read_objects(self._reader(program), found, count)

    def _reader(self, program: Program) -> "ObjectReader":
        """Return the reader of this script, so that a loop over objects builds their decoder only once."""
        from memscope_mcp.program.types.reader import ObjectReader

        reader = self._readers.get(self.engine.run)
        if not reader or reader.program is not program:
            reader = self._readers[self.engine.run] = ObjectReader(program, check=lambda: self.engine.run.check())
        reader.renew_limits()
        return reader

    def _value(self, address: int, kind: str) -> Any:
        value_type = TYPES[kind]
        with self.session.lease() as lease:  # quicker than `reading`, which counts in a script's loop
            return self._builtin(lease.program, address, value_type, 1)

    def _builtin(self, program: Program, address: int, value_type: ValueType, count: int) -> Any:
        if count == 1 and isinstance(value_type, (Scalar, Composite)):
            return value_type.unpack(program.read(address, value_type.size))
        if not isinstance(value_type, types.Text):
            self._check_table(count * value_type.size)
        found = read_typed(program, address, value_type, count)
        if isinstance(found, String):
            if found.note:
                self.engine.run.note(found.note)
            return found.value
        value = found.value()
        if isinstance(value_type, Bytes):
            return ByteTable(value) if isinstance(value, bytes) else [ByteTable(item) for item in value]
        return value

    def _text(self, address: int, text: types.Text, max_units: int | None) -> str:
        with self.session.reading() as program:
            return read_string(program, address, text, max_units).value

    def _array(self, address: int, kind: str, count: int) -> list[Any]:
        with self.session.reading() as program:
            element = program.types.find(kind)
            assert isinstance(element, Scalar)
            self._check_table(count * element.size)
            return Items(program, address, element, count).as_list()

    def _check_table(self, size: int) -> None:
        self.session.settings.max_byte_table.check(size, "A table")


def _refuse_mixed_bases(fields: list[Any]) -> None:
    """Raise if one field's offset is bare hex, such as 1C, and another's would be read as decimal, such as 10."""
    offsets = []
    for field in fields:
        if isinstance(field, bytes):
            _, _, offset = field.decode(errors="replace").partition("@")
            if parse_offset(offset) is not None:
                offsets.append(offset)
    parse_offsets(offsets)


def _is_builtin(names: Sequence[Any]) -> bool:
    return any(isinstance(name, bytes) and name.decode(errors="replace") in TYPES for name in names)
