"""Importing and exporting Cheat Engine's tables."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.checks import option_fields
from memscope_mcp.functions.new_file import new_file
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Options, Text
from memscope_mcp.paths import user_path
from memscope_mcp.project.projects import project_of

_EXPORT = (
    'defineName("health", "[game.exe!current_player]+0", {type = "int32"})\nlocal file = exportCheatTable("game.CT")'
)
_NAMES_SHOWN = 10


class CheatTables(Functions):
    @lua_function(
        "importCheatTable",
        fails=Fails.ERROR_TABLE,
        example=f'{_EXPORT}\nimportCheatTable(file.path) --> {{names = {{"health"}}}}',
    )
    def import_table(self, path: Text, options: Options = None) -> dict[str, Any]:
        """Saves the entries of a Cheat Engine table (.CT) as names, and gives {names, skipped}. "Rifle Ammo" becomes
        $rifle_ammo. Scripts are never run: skipped lists them as {description, reason}, with each entry whose name
        stands for something else already, unless options.replace is true."""
        from memscope_mcp.project.cheat_tables.document import read_table
        from memscope_mcp.project.cheat_tables.importing import import_table

        replaces = option_fields(options, "replace").boolean("replace")
        with self.session.lease() as lease:
            lease.program.check_alive()
            table = read_table(user_path(path))
            names, skipped = import_table(project_of(lease), table, self.engine.run.check, replaces=replaces)
        return {"names": [name.name for name in names], "skipped": [row._asdict() for row in skipped]}

    @lua_function("exportCheatTable", fails=Fails.ERROR_TABLE, example=f"{_EXPORT}\nfile.count --> 1")
    def export_table(self, path: Text) -> dict[str, Any]:
        """Writes the project's names to a new Cheat Engine table, and gives {path, count}. Patches are left out."""
        from memscope_mcp.project.cheat_tables.document import table_bytes
        from memscope_mcp.project.cheat_tables.exporting import export_table

        place = user_path(path)
        with self.session.lease() as lease:
            lease.program.check_alive()
            table, not_followed = export_table(project_of(lease), self.engine.run.check)
        try:
            with new_file(place) as file:
                file.write(table_bytes(table))
        except OSError as error:
            raise MemscopeError(Code.STORAGE_FAILED, f"Cannot write {place}: {error.strerror or error}.") from None
        if not_followed:
            self.engine.run.note(
                f"Cheat Engine cannot follow {len(not_followed)} of the names, and gets only the address that each has "
                f"now: {', '.join(not_followed[:_NAMES_SHOWN])}."
            )
        return {"path": str(place), "count": len(table[0])}
