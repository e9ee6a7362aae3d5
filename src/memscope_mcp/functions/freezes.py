"""Values that are kept in place. The heaps' readers are imported on first use, for the sake of start-up."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from memscope_mcp.address import hex_address
from memscope_mcp.changes.freezer import Freezer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import NOT_NIL, Data, Text, Value, argument, to_address, to_place
from memscope_mcp.program.program import Program
from memscope_mcp.values.encode import encode
from memscope_mcp.values.types import UINT64, Composite, Scalar, ValueType

if TYPE_CHECKING:
    from memscope_mcp.changes.freeze import Freeze
    from memscope_mcp.values.model import Object

_FREEZE = 'freezeValue("[game.exe!current_player]+0", "int32", 999)'
_UNWATCHED = (
    "A frozen value is in no heap that this server can read, so the freeze may not see the end of its object. "
    "Unfreeze it before then."
)
_COLLECTED = (
    "A frozen value is in a garbage collector's heap. A pointer path can follow its object. Any other freeze stops "
    "once it sees that the object has moved, which on .NET is only when the old place is used again."
)
_MAYBE_POOLED = (
    "A frozen value is in a large block, and the freeze sees when all of that is freed. If the program keeps many "
    "objects in the block, it may not see the end of this one. Unfreeze it before then."
)


class Freezes(Functions):
    @lua_function("freezeValue", fails=Fails.ERROR_TABLE, example=f"{_FREEZE}\nreadInteger(player) --> 999")
    def freeze(self, address: Value, type: Value = None, value: Data = None) -> bool:
        """Keeps a value in place by rewriting it every 10 ms, until unfreezeValue, undoChanges or detach. Without a
        value, a number keeps its present one, and with no type or nil, the address's own is used. An address given as
        text is resolved afresh each time, so a pointer path follows its object, and waits while it is broken. It stops
        when it sees that the object has been freed, or moved by a garbage collector, and the next reply says so. A note
        says if the memory is of a kind where that cannot be seen."""
        from memscope_mcp.changes.managed_freeze import ManagedFreeze
        from memscope_mcp.program.collectors import steadily

        if value is None and type is not None and self._is_the_value(address, type):  # as in writeValue(address, value)
            type, value = None, argument("value", Data, type, self.engine.interpreter)
        expression = to_place(address, self.engine.interpreter)
        expression = expression.strip() if isinstance(expression, str) else expression
        with self._paused() as freezer, self.session.changing() as writer:
            freeze = steadily(writer.program, partial(self._freeze_of, writer.program, expression, type, value))
            freezer.add(writer, freeze)
            if isinstance(freeze, ManagedFreeze):
                return True
            if freeze.place and not freeze.place.lifetime.is_static and not freeze.place.lifetime.signs:
                self.engine.run.note(_UNWATCHED)
            elif freeze.place and freeze.place.lifetime.is_collected:
                self.engine.run.note(_COLLECTED)
            elif freeze.place and freeze.place.lifetime.may_be_in_pool:
                self.engine.run.note(_MAYBE_POOLED)
        return True

    @lua_function("unfreezeValue", fails=Fails.ERROR_TABLE, example=f"{_FREEZE}\nunfreezeValue(player) --> 1")
    def unfreeze(self, address: Annotated[Value, NOT_NIL] = None) -> int:
        """Ends the freeze at an address, or all of them, and gives their number. The value stays until the program
        changes it."""
        with self._paused() as freezer:
            ended = freezer.freezes if address is None else self._frozen_at(address, freezer.freezes)
            freezer.remove(ended)
            return len(ended)

    @lua_function(
        "listFreezes",
        fails=Fails.ERROR_TABLE,
        example=f"{_FREEZE}\nlistFreezes() --> {{{{address = player, value = 999}}}}",
    )
    def list_freezes(self) -> list[dict[str, Any]]:
        """Rows {path, address, at, type, value, rewrites, watched, problem, stopped}. watched names the allocator and
        the vtable by which the end of the object would be seen, and stopped says what was seen. problem says why the
        last attempt failed."""
        with self._paused() as freezer:
            rows: list[dict[str, Any]] = [
                {
                    "path": row.path,
                    "address": row.address,
                    "type": row.type_name,
                    "value": row.value,
                    "rewrites": row.rewrites,
                    "watched": row.place.lifetime.signs if row.place else [],
                    "problem": row.problem,
                    "stopped": row.stopped,
                }
                for row in freezer.freezes
            ]
        with self.session.reading() as program:  # the freezes need not wait for symbols
            return [{**row, "at": row["address"] and program.symbols.describe(row["address"])} for row in rows]

    def _freeze_of(self, program: Program, expression: str | int, name: Any, value: Any) -> "Freeze":
        from memscope_mcp.analysis.enclosing import vtable_field_around
        from memscope_mcp.changes.freeze import Freeze
        from memscope_mcp.changes.managed_freeze import ManagedFreeze, is_managed

        place, found = self._object_at(expression, name)
        kind = ManagedFreeze if is_managed(program, expression) else Freeze
        value_type, mask = found.type, b""
        if found.bits or not isinstance(value_type, ValueType):
            from memscope_mcp.changes.objects import frozen_bytes

            offset, data, value, value_type, mask = frozen_bytes(program, found, value)
            if offset:
                expression = place + offset if isinstance(expression, int) else f"({expression})+0n{offset}"
        elif value is None:
            if not isinstance(value_type, Scalar | Composite):
                raise MemscopeError(Code.INVALID_ARGUMENT, f"Freezing a {value_type.name} needs a value.")
            data = program.read(place, value_type.size)
            value = value_type.as_json(value_type.unpack(data))
        else:
            is_word = isinstance(value_type, Scalar) and value_type.bounds == UINT64.bounds
            unsigned = value + (1 << 64) if is_word and isinstance(value, int) and value < 0 else value
            data = encode(value_type, unsigned, program.resolve)
        return kind(expression, value_type.name, value, data, vtable_field_around, mask)

    def _is_the_value(self, address: Any, second: Any) -> bool:
        """Return whether the last of two arguments is no type. Text can be the value only for a saved name."""
        if not isinstance(second, bytes):
            return True
        if not isinstance(address, bytes) or not address.lstrip().startswith(b"$"):
            return False
        with self.session.reading() as program, suppress(MemscopeError):
            program.types.named(second.decode(errors="replace"))
            return False
        return True

    def _object_at(self, expression: str | int, name: Any) -> "tuple[int, Object]":
        """Return the address and the object that is to be frozen: of the named type, or else of the address's own."""
        from memscope_mcp.program.types.addresses import locate, object_in
        from memscope_mcp.values.model import Object

        if name is not None:
            place = self.engine.interpreter.resolve(expression)
            with self.session.changing() as writer:
                found = writer.program.types.named(argument("type", Text, name, self.engine.interpreter))
            return place, Object(found, place)
        with self.session.changing() as writer:
            own = locate(writer.program, expression)
            if not own.bits and own.address != (place := writer.program.evaluate(expression)):
                detail = (
                    f"{hex_address(place)} is a base in the middle of an object. Name one of its fields, or a type."
                )
                raise MemscopeError(Code.UNKNOWN_TYPE, detail)
            return own.address, object_in(writer.program, own, expression)

    @contextmanager
    def _paused(self) -> Iterator[Freezer]:
        with self.session.lease() as lease, lease.attachment.freezer.paused():
            lease.program.check_alive()
            yield lease.attachment.freezer

    def _frozen_at(self, address: Any, freezes: Sequence["Freeze"]) -> list["Freeze"]:
        """Return the freezes at an address. Its text is compared first, since a path may be broken just now."""
        if found := [row for row in freezes if row.expression == _expression(address, -1)]:
            return found
        place = to_address(address, self.engine.interpreter)
        if found := [row for row in freezes if row.overlaps(place, 1)]:
            return found
        raise MemscopeError(Code.INVALID_ARGUMENT, f"Nothing is frozen at {hex_address(place)}.")


def _expression(given: Any, place: int) -> str | int:
    return given.decode(errors="replace").strip() if isinstance(given, bytes) else place
