"""Types that the user declares."""

import re
from typing import TYPE_CHECKING, Any

from memscope_mcp.errors import MemscopeError
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Text
from memscope_mcp.project.projects import project_of

if TYPE_CHECKING:
    from memscope_mcp.project.project import Project


class TypeDeclarations(Functions):
    @lua_function(
        "defineTypes",
        fails=Fails.ERROR_TABLE,
        example='defineTypes("struct Hero { int health @ 0x1C; Hero *next @ 0x20; };")[1].name --> "user!Hero"',
    )
    def define(self, text: Text) -> list[dict[str, Any]]:
        """Adds C declarations, as from a header, IDA, Ghidra or ReClass, laid out as the target's compiler would.
        "int health @ 0x1C;" places a field. They are kept in the program's project, and hide the program's types of
        the same name. Rows {name, kind, size, status}; status is "new", "same", "replaced", or "changed" for an earlier
        type that holds a replaced one. A failure names its line, and changes nothing."""
        from memscope_mcp.program.types.describing import summary_of

        with self.session.lease() as lease:
            lease.program.check_alive()
            defined = lease.program.types.define(text, self.engine.run.check)
            self._store(project_of(lease))
            if altered := [row.named.name for row in defined if row.status in ("replaced", "changed")]:
                more = f" and {len(altered) - 10} more" if len(altered) > 10 else ""
                self.engine.run.note(f"defineTypes has redefined {', '.join(altered[:10])}{more}.")
            return [summary_of(row.named) | {"status": row.status} for row in defined]

    @lua_function(
        "removeTypes",
        fails=Fails.ERROR_TABLE,
        example='defineTypes("struct Hero { int health; };")\nremoveTypes("Hero") --> {"Hero"}',
    )
    def remove(self, name: Text) -> list[str]:
        """Takes out of the project each text of defineTypes that declares this type, and gives the names of all types
        that are gone with it. If another text needs one of them, it fails and changes nothing."""
        with self.session.lease() as lease:
            lease.program.check_alive()
            project, types = project_of(lease), lease.program.types
            self._store(project)
            with project.changing() as contents:
                contents.types, gone = types.texts_without(name.removeprefix("user!"), contents.types)
            types.expect_changes()
            users = []
            for entry in contents.names.values():
                if set(re.findall(r"[\w:]+", f"{entry.type} {entry.place.text}")).intersection(gone):
                    users.append(f"${entry.name}")
            if users:
                self.engine.run.note(f"A removed type is still used by {', '.join(users[:10])}.")
            return gone

    def _store(self, project: "Project") -> None:
        """Add the new declarations to the project."""
        types = project.program.types
        if not (texts := types.declarations):
            return
        try:
            with project.changing() as contents:
                contents.types += texts
            types.expect_changes(are_all_stored=True)
        except MemscopeError as error:
            self.engine.run.note(f"These types last only until the next attach or detach. {error.detail}")
