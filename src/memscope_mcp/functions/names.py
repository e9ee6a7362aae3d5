"""Names that outlast a run."""

import re
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Annotated, Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import NOT_NIL, Options, Place, Surplus, Text, Value, argument
from memscope_mcp.lua.state import type_name
from memscope_mcp.project.projects import project_of

if TYPE_CHECKING:
    from memscope_mcp.project.project import Project
    from memscope_mcp.project.records import Name

_DEFINE = 'defineName("health", "[game.exe!current_player]+0", {type = "int32"})'
_MOST_DESCRIPTION_BYTES = 4096
_MOST_BYTES_SHOWN = 256


class SavedNames(Functions):
    @lua_function("defineName", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nreadValue("$health") --> 731')
    def define(self, name: Text, x: Value, options: Options = None, *surplus: Surplus) -> dict[str, Any]:
        """Saves a name in the program's project. $name is then an address in every tool and function, also in later
        runs and in dumps. x is an address expression, which may have other names, or what makeSignature gave. options:
        type, which readValue, writeValue and freezeValue then use; count (elements, or the room of a string or of
        bytes); bits and bit_offset, for a bit-field; description. It replaces an earlier name, and gives its row as
        listNames does."""
        from memscope_mcp.program.types.addresses import Walk
        from memscope_mcp.project.records import check_entry_name

        name, scene = check_entry_name(name.removeprefix("$")), self.engine.interpreter
        given = argument("x", Options if type_name(x) == "table" else Place, x, scene)
        with self.session.lease() as lease:
            lease.program.check_alive()
            project = project_of(lease)
            entry = _entry(project, name, given, options)
            try:
                Walk(lease.program, lease.program.read_pointer).follow(name, project.definition(entry))
            except MemscopeError as error:
                if error.error is not Code.READ_ERROR:  # a path may be broken just now
                    raise
            with project.changing() as contents:
                earlier = contents.names.get(name)
                if earlier and not entry.description:
                    entry = replace(entry, description=earlier.description)
                contents.names[name] = entry
            if earlier and (earlier.place.where, earlier.type) != (entry.place.where, entry.type):
                self.engine.run.note(f"${name} was {earlier.place.text}{earlier.type and f', as {earlier.type}'}.")
            if entry.place.run:
                self.engine.run.note(
                    f"${name} is a bare address, and holds in this run only. scanPointerPaths finds one that lasts."
                )
            return _row(project, entry)

    @lua_function(
        "listNames", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nlistNames("health") --> {{{{value = 731}}}}'
    )
    def list_names(self, glob: Text = "*") -> list[dict[str, Any]]:
        """The saved names that fit, as rows {name, expression, type, description, address, at, value}. A row has count,
        bit_offset and bits if they were given, and problem if it leads nowhere just now. A large value is left out."""
        with self.session.lease() as lease:
            lease.program.check_alive()
            project, rows = project_of(lease), []
            for name, entry in project.contents().names.items():
                if fnmatchcase(name.casefold(), glob.removeprefix("$").casefold()):
                    self.engine.run.check()
                    rows.append(_row(project, entry))
            return rows

    @lua_function("removeName", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nremoveName("health") --> true')
    def remove(self, name: Text) -> bool:
        """Takes a name out of the project."""
        name = name.removeprefix("$")
        with self.session.lease() as lease, (project := project_of(lease)).changing() as contents:
            del contents.names[project.name(name).name]
            places = {
                other: row.place for entries in (contents.names, contents.patches) for other, row in entries.items()
            }
        if users := [other for other, place in places.items() if re.search(rf"\${name}(?!\w)", place.text)]:
            self.engine.run.note(f"${name} is still used by {', '.join(users[:10])}.")
        return True

    @lua_function("confirmOffsets", fails=Fails.ERROR_TABLE, example=f'{_DEFINE}\nconfirmOffsets("health") --> true')
    def confirm(self, name: Annotated[Text, NOT_NIL] = "") -> bool:
        """After an update, a name or a patch with a bare offset such as game.exe+0x10 is refused. This says that the
        one of this name still holds, or that all do. Check first: read the row's expression itself. With a name, it
        also confirms a bare address for this run."""
        with self.session.lease() as lease:
            lease.program.check_alive()
            if name:
                project_of(lease).confirm(name.removeprefix("$"))
            else:
                project_of(lease).confirm_all()
        return True


def _entry(project: "Project", name: str, given: Any, options: Any) -> "Name":
    from memscope_mcp.project.reading import flaw_of
    from memscope_mcp.project.records import Name

    fields = option_fields(options, "type", "count", "bit_offset", "bits", "description")
    kind, description = (
        "" if fields.get(key) in (None, "") else fields.text(key, fields.get(key), _MOST_DESCRIPTION_BYTES)
        for key in ("type", "description")
    )
    count = fields.integer("count", 0, 1, project.program.max_read.value)
    bit_field = fields.integer("bit_offset", 0, 0, 63), fields.integer("bits", 0, 1, 64)
    entry = Name(name, project.place_of(given), kind.strip(), count, *bit_field, description)
    if flaw := flaw_of(entry):
        raise MemscopeError(Code.INVALID_ARGUMENT, f"options.{flaw[1]}.", field=fields.path(flaw[0]))
    if kind:
        project.program.types.named(kind)  # which a broken path would not get to
    return entry


def _row(project: "Project", entry: "Name") -> dict[str, Any]:
    row: dict[str, Any] = {"name": entry.name, "expression": entry.place.text}
    optional = ("type", "count", "bit_offset", "bits", "description")
    row |= {key: getattr(entry, key) for key in optional if getattr(entry, key)}
    try:
        _add_value(project, entry, row)
    except MemscopeError as error:
        if error.error is Code.TARGET_EXITED:
            raise
        row["problem"] = error.detail.removeprefix(f"${entry.name}: ")
    return row


def _add_value(project: "Project", entry: "Name", row: dict[str, Any]) -> None:
    """Add where a name leads and what is there, as far as that can be told."""
    from memscope_mcp.program.reading import read_string
    from memscope_mcp.program.types.addresses import locate, object_in
    from memscope_mcp.program.types.reader import ObjectReader
    from memscope_mcp.values import types
    from memscope_mcp.values.model import Opaque, name_of, size_of, underlying

    program, expression = project.program, f"${entry.name}"
    place = locate(program, expression)
    row |= {"address": place.address, "at": program.symbols.describe(place.address)}
    if place.type is None:
        return
    row.setdefault("type", name_of(place.type))
    if isinstance(place.type, types.Text):
        if (text := read_string(program, place.address, place.type, _MOST_BYTES_SHOWN)).is_terminated:
            row["value"] = text.value
    elif size_of(place.type) <= _MOST_BYTES_SHOWN and not isinstance(underlying(place.type), Opaque):
        row["value"] = ObjectReader(program).value(object_in(program, place, expression))
