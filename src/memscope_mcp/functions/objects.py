"""Objects of C++ and of managed runtimes, and their fields."""

from typing import TYPE_CHECKING, Any

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError, quoted
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.making_sets import SetFunctions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Options, Place, Text, located
from memscope_mcp.program.pages import lacks
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import READABLE, read_prefix

if TYPE_CHECKING:
    from memscope_mcp.analysis.field_names import Part

_MOST_BYTES = 0x10000
_OTHERS = 4
_ENEMY = 'local enemy = readPointer("engine.dll!first_enemy")\n'


def _size(name: str, size: int, least: int) -> int:
    if not least <= size <= _MOST_BYTES:
        raise MemscopeError(Code.INVALID_SIZE, f"{name} must be from {least} to {_MOST_BYTES}, not {size}.")
    return size


def _managed_row(program: Program, address: int, found: "Part") -> dict[str, Any]:
    from memscope_mcp.program.types.real_classes import bases_of
    from memscope_mcp.values.model import Structure

    bases = [base.name for base, _ in bases_of(program, found.type, None)] if isinstance(found.type, Structure) else []
    row = {"address": found.address, "offset": address - found.address, "class": found.name, "bases": bases}
    return row | {"vtable": program.read_pointer(found.address), "others": []}


class Objects(SetFunctions):
    @lua_function("getClassName", fails=Fails.ERROR_TABLE, example=f'{_ENEMY}getClassName(enemy) --> "game::Enemy"')
    def class_name(self, address: Address) -> str:
        """The C++ class of the object that starts at an address, or has a base there, from MSVC's or the Itanium ABI's
        RTTI. With a runtime's plugin, also a managed object's."""
        from memscope_mcp.program.rtti import NO_CLASS, Rtti
        from memscope_mcp.values.model import name_of

        with self.session.reading() as program:
            if vtable := Rtti(program).vtable(held := program.read_pointer(address)):
                return vtable.name
            if added := program.types.catalog.type_of_object(address):
                return name_of(added)
            if (module := program.modules.find_by_address(held)) and lacks(program.memory, module, READABLE):
                detail = f"The dump lacks parts of {module.name}, and the rest names no class for that object."
                raise MemscopeError(Code.NOT_FOUND, detail)
            detail = f"{hex_address(address)} holds {program.modules.describe(held)}, which is no vtable with RTTI."
            raise MemscopeError(Code.NOT_FOUND, detail, hint=f"{NO_CLASS} From a field, use getObjectAt.")

    @lua_function(
        "getObjectAt",
        fails=Fails.ERROR_TABLE,
        example=f'{_ENEMY}getObjectAt(enemy + 8) --> {{address = enemy, offset = 8, bases = {{"game::Actor"}}}}',
    )
    def object_at(self, address: Address, max_offset: Integer = 0x1000) -> dict[str, Any]:
        """The nearest C++ object that starts at or before an address: {address, offset, class, bases, vtable, others}.
        RTTI has no sizes, so it may be a member or a neighbour of the one that you want; others has the next four."""
        from memscope_mcp.analysis.enclosing import words_down_from
        from memscope_mcp.analysis.field_names import managed_object_around
        from memscope_mcp.program.collectors import steadily
        from memscope_mcp.program.rtti import NO_CLASS, Rtti

        reach = _size("max_offset", max_offset, 0)
        with self.session.reading() as program:
            program.read(address, 1)
            if managed := steadily(program, lambda: managed_object_around(program, address, reach)):
                return _managed_row(program, address, managed)
            rtti = Rtti(program)
            found: dict[int, dict[str, Any]] = {}
            for slot, table in words_down_from(program, address, reach):
                if vtable := rtti.vtable(table):
                    owner = slot - vtable.offset
                    row: dict[str, Any] = {"address": owner, "at": program.symbols.describe(owner)}
                    row |= {"offset": address - owner, "class": vtable.name}
                    if not found:
                        row |= {"bases": rtti.bases(vtable), "vtable": table}
                    found.setdefault(owner, row)
                    if len(found) > _OTHERS:
                        break
            if found:
                nearest, *others = found.values()
                return {**nearest, "others": others}
        detail = f"No pointer to a vtable with RTTI lies within {max_offset:#x} bytes before {hex_address(address)}."
        raise MemscopeError(
            Code.NOT_FOUND, detail, hint=f"{NO_CLASS} A watch's registers show where the object starts."
        )

    @lua_function(
        "findInstances",
        fails=Fails.ERROR_TABLE,
        example=f'{_ENEMY}findInstances("Enemy").sample[1].class --> "game::Enemy"',
    )
    def instances(self, name: Text, options: Options = None) -> dict[str, Any]:
        """A class's objects in writable memory, as {set, count, sample, status} with rows {address, at, class}. The
        name may lack its namespaces, or have * and ?; one that fits no class is an error with the nearest names.
        options: derived (true adds subclasses), timeout_ms. A freed object that was not overwritten is found too, and
        so is a mere copy of its first word, above all on_stack. A runtime's plugin adds its classes, as in
        "mono!Game.Player", and leaves out the objects that it can tell are dead."""
        from memscope_mcp.analysis.added_instances import AddedInstanceSearch

        fields = option_fields(options, "derived", "timeout_ms")
        with self.session.lease() as lease:
            search = AddedInstanceSearch(lease.program, self.parts.scanner.workers, self.token(lease, fields))
            derived = fields.boolean("derived")
            found = search.run(name, self.storage(), derived=derived)
            if not found.count and not derived:
                self.engine.run.note(f"No object is of {quoted(name)} itself; derived = true adds its subclasses.")
            return self.keep(lease, found)

    @lua_function(
        "dissect",
        fails=Fails.ERROR_TABLE,
        example='dissect(player, 0x10) --> {{type = "int32", value = 731}, {type = "float"}, {type = "ptr"}}',
    )
    def dissect(self, address: Place, size: Integer = 0x100) -> list[dict[str, Any]]:
        """Guesses an object's fields: rows {offset, type, value, note}. A pointer must lead to mapped memory, and its
        note tells what is there: a vtable, an object's class, code, or a string. Where a variable, a typed address or
        RTTI tells the type, nothing is guessed, and field names the row."""
        from memscope_mcp.analysis.dissect import dissect
        from memscope_mcp.analysis.field_names import FieldNames

        start = located("address", address, self.engine.interpreter)
        with self.session.reading() as program:
            if not (data := read_prefix(program.memory, start, _size("size", size, 1))):
                raise program.unreadable(start)
            if len(data) < size:
                self.engine.run.note(f"Readable memory ends at the offset {len(data):#x}.")
            return dissect(program, start, data, FieldNames(program, address, start, len(data)))
