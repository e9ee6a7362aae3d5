"""The tools `read`, `write`, `dump` and `chain`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from memscope_mcp.address import hex_address
from memscope_mcp.analysis.chain import follow_chain, parse_offsets
from memscope_mcp.analysis.dump import LEVELS, DumpOptions, SlotDump
from memscope_mcp.arguments import FROM_JSON_TEXT, Address, AnyValue, Arguments, Boolean, Integer
from memscope_mcp.changes.writing import write_typed
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.program.reading import String, read_typed
from memscope_mcp.server.reply import Paged, Reply, truncation, with_note
from memscope_mcp.server.tools.tool import Call, Tool
from memscope_mcp.values.encode import MAX_EXACT_DOUBLE, from_json_text
from memscope_mcp.values.types import MAX_DEPTH, Bytes, Composite, Scalar, Text, ValueType, builtin_type, byte_string

_EXPRESSION = (
    "0x7FF6A0001000, game.exe+0x10, module!export, [game.exe+0x10]+8 (follows a pointer), game!p->a[2].x, $name"
)


_Success = Callable[[Reply], Reply]  # adds what the client should know about how the target was reached


class _Place(NamedTuple):
    program: Program
    address: int
    success: _Success


@contextmanager
def _target(call: Call, *, reconnect: bool) -> Iterator[tuple[Program, _Success]]:
    session = call.app.session
    reconnected = reconnect and session.reconnect_if_exited()
    with session.reading() as program:
        news = {"reconnected": True, "pid": program.pid} if reconnected else {}
        try:
            program.check_alive()
            yield program, lambda reply: {"success": True, **reply, **news}
        except MemscopeError as error:
            raise error.recoded(error.error, **news) from None


@contextmanager
def _place(call: Call, expression: str | int, *, reconnect: bool) -> Iterator[_Place]:
    with _target(call, reconnect=reconnect) as (program, success):
        yield _Place(program, program.resolve(expression), success)


def _shown_name(program: Program, given: str, value_type: ValueType) -> str:
    """Return a type's name for a reply. Only the names of built-in types count in any case."""
    return given.strip().lower() if builtin_type(given, program.types.pointer) == value_type else given.strip()


class ReadArguments(Arguments):
    address: Address = Field(description=_EXPRESSION)
    type_name: str = Field("", description="One of the types; without it, the address's own")
    count: Integer = Field(1, description="Adjacent values, or the length for bytes; above 1, the most of a string")
    depth: Integer = Field(0, ge=0, le=MAX_DEPTH, description="How many times to follow an object's pointers")


def _read(call: Call, given: ReadArguments) -> Reply | Paged:
    with _target(call, reconnect=True) as (program, success):
        if not program.instance_sources:
            return _read_from(call, program, success, given)
        from memscope_mcp.program.collectors import steadily

        return steadily(program, lambda: _read_from(call, program, success, given))


def _read_from(call: Call, program: Program, success: _Success, given: ReadArguments) -> Reply | Paged:
    start = program.resolve(given.address) if given.type_name else 0
    value_type = program.types.named(given.type_name) if given.type_name else None
    if not isinstance(value_type, ValueType):
        from memscope_mcp.server.tools.objects import object_of, read_object

        found_object = object_of(program, given.address, start, value_type)._replace(depth=given.depth)
        if not isinstance(found_object.type, Text | Bytes) or found_object.address is None:
            return read_object(call, program, found_object, given.type_name, given.count, success)
        start, value_type = found_object.address, found_object.type
    type_name = given.type_name or value_type.name
    name = "bytes" if isinstance(value_type, Bytes) else _shown_name(program, type_name, value_type)
    head = {"address": hex_address(start), "type": name}
    try:
        found = read_typed(program, start, value_type, given.count)
    except MemscopeError as error:
        raise error.recoded(error.error, address=head["address"]) from None
    if isinstance(found, String):
        text = {"value": found.value, "size": found.size, "length": len(found.value)}
        return success(with_note({**head, **text}, found.note))

    def build(shown: int) -> Reply:
        size = shown * found.item_size
        cut = truncation("value", shown, found.count, f"Read the rest from {hex_address(start + size)}.")
        return success({**head, "value": found.as_json(shown), "size": size, **cut})

    return Paged(found.count, build)


class WriteArguments(Arguments):
    address: Address = Field(description=_EXPRESSION)
    value: AnyValue = Field(
        description='A number, hex, text, "48 8B 05" for bytes, an address for ptr, or JSON such as {"x":1,"y":2}'
    )
    type_name: str = Field("", description="A type, as for read")
    verify: Boolean = Field(False, description="Require writable pages, return the old bytes and read back")


def _write(call: Call, given: WriteArguments) -> Reply:
    lease = call.app.session.current
    if not lease or not lease.program.instance_sources:
        return _write_now(call, given)
    from memscope_mcp.changes.managed_writes import write_beside_collectors

    return write_beside_collectors(
        lease.program, lease.attachment.writer.stop_threads, given.address, lambda: _write_now(call, given)
    )


def _write_now(call: Call, given: WriteArguments) -> Reply:
    with _target(call, reconnect=False) as (program, success):
        start = program.resolve(given.address) if given.type_name else 0
        writer = call.app.session.lease().attachment.writer  # READ_ONLY outranks any fault in the value
        value_type = program.types.named(given.type_name) if given.type_name else None
        if not isinstance(value_type, ValueType):
            from memscope_mcp.server.tools.objects import object_of, write_to_object

            found = object_of(program, given.address, start, value_type)
            changed = write_to_object(writer, found, given.type_name, given.value, verify=given.verify)
            return success(with_note(changed, _rounding_note(changed["new_value"])))
        head: Reply = {"address": hex_address(start), "type": _shown_name(program, given.type_name, value_type)}
        try:
            written = write_typed(writer, start, value_type, given.value, verify=given.verify)
        except MemscopeError as error:
            raise error.recoded(error.error, **head) from None
    value = given.value
    if isinstance(value_type, Bytes):
        value = byte_string(written.new)
    elif isinstance(value_type, Composite):
        value = from_json_text(value)
    reply = {**head, "new_value": value, "size": len(written.new)}
    if written.old is not None:
        reply |= {"old_value": byte_string(written.old), "verified": True}
    note = _rounding_note(value) if isinstance(value_type, Scalar) and value_type.kind != "float" else None
    return success(with_note(reply, note))


def _rounding_note(value: Any) -> str | None:
    """Return a warning for a large integer that a client which holds numbers as doubles may have rounded."""
    if isinstance(value, dict | list):
        return next(filter(None, map(_rounding_note, value.values() if isinstance(value, dict) else value)), None)
    if isinstance(value, int) and MAX_EXACT_DOUBLE < abs(value) < 1 << 64 and Decimal(repr(float(value))) == value:
        return "Some clients round a JSON number this large. Check new_value, or send it as a string."
    return None


class DumpArguments(Arguments):
    address: Address = Field(description=_EXPRESSION)
    size: Integer = Field(256, description="Bytes to read")
    pointers_only: Boolean = Field(False, description="Keep only pointers to mapped memory")
    start_offset: Integer = Field(0, description="Where in the window to start, 0-4095")
    non_null_only: Boolean = Field(False, description="Drop zero slots")
    max_entries: Integer = Field(100, description="Most slots returned")
    annotation_level: str = Field("normal", description=", ".join(LEVELS))


def _dump(call: Call, given: DumpArguments) -> Paged:
    with _place(call, given.address, reconnect=True) as (program, start, success):
        dump = SlotDump(program, start, DumpOptions(**given.model_dump(exclude={"address"})), given.address)
    total, hint = len(dump.entries), "Call again with start_offset=next_start_offset."
    note = f"A slot takes {dump.slot_size} bytes; use read for fewer." if given.size < dump.slot_size else None
    return Paged(
        total, lambda shown: success(with_note({**dump.page(shown), **truncation("entries", shown, total, hint)}, note))
    )


class ChainArguments(Arguments):
    base: Address = Field(description=_EXPRESSION)
    offsets: Annotated[list[AnyValue], FROM_JSON_TEXT] = Field(description='Such as ["0", "0x10", "-8"]; integers too')
    read_final: str = Field("ptr", description="The final value's type, as for read")


def _chain(call: Call, given: ChainArguments) -> Reply:
    with _place(call, given.base, reconnect=True) as (program, start, success):
        parsed, note = parse_offsets(given.offsets, given.base)
        try:
            return success(with_note(follow_chain(program, start, parsed, given.read_final), note))
        except MemscopeError as error:
            raise error.recoded(error.error, **with_note({}, note)) from None


READ = Tool(
    "read",
    "Read typed values from the target, all or nothing. Types: int8..int64, uint8..uint64, float, double, bool, "
    "char, ptr (as wide as the target's), cstring (UTF-8), wstring (UTF-16), u32string, bytes, bytes[N], vector2, "
    "vector3, vector4, quaternion, color, color32, rect, bounds, matrix4x4; big-endian as int32_be, float_be and so "
    "on; or module!Name from debug information, read by field name. Integers beyond 2^53, NaN and infinities come "
    "as strings.",
    ReadArguments,
    _read,
)
WRITE = Tool(
    "write",
    "Write a typed value into the target, all or nothing; a value that does not fit is refused. Types are those of "
    "read. Strings get a terminator; a structure takes some of its fields. A wrong write can crash the target.",
    WriteArguments,
    _write,
    read_only=False,
    destructive=True,
)
DUMP = Tool(
    "dump",
    "Show unknown memory as slots of a pointer's size, each with a guess: pointer (with its module and symbol), "
    "string, integer or float. Pages through a 4096-byte window that begins at the address.",
    DumpArguments,
    _dump,
)
CHAIN = Tool(
    "chain",
    "Follow a pointer chain and show each step. Every offset is added and then a pointer is read there; the result "
    "is the value at the place of the last read. base itself is not read first, so a static pointer needs a leading "
    "0: base game.exe+0x100 with offsets [0, 0x10, 4] reads [[game.exe+0x100]+0x10]+4.",
    ChainArguments,
    _chain,
)
