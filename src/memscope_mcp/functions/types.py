"""The types of a program."""

from typing import Any

from memscope_mcp.functions.checks import row_count
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Integer, Text


class TypeLookups(Functions):
    @lua_function("findTypes", fails=Fails.ERROR_TABLE, example='findTypes("NoSuchType*") --> {}')
    def find(self, glob: Text, limit: Integer = 100) -> list[dict[str, Any]]:
        """Searches debug information and declared types for "name" or "module!name", in any case, with * and ? as
        wildcards. Rows {name, kind, size}; name means exactly that type wherever one is taken."""
        from memscope_mcp.program.types.describing import summary_of
        from memscope_mcp.program.types.searching import types_matching

        most, rows = row_count("limit", limit), []
        with self.session.reading() as program:
            program.check_alive()
            for found in types_matching(program.types.catalog, glob, self.engine.run.note):
                self.engine.run.check()
                rows.append(summary_of(found))
                if len(rows) > most:
                    self.engine.run.note(f"More than {most} types fit; raise the limit, or name a module.")
                    break
        if not rows:
            self.engine.run.note(
                "No type fits. Types come from debug information, which most released programs lack. "
                "Without it, declare them with defineTypes."
            )
        return rows[:most]

    @lua_function(
        "getType",
        fails=Fails.ERROR_TABLE,
        example='getType("vector3").fields[2] --> {name = "y", offset = 4, type = "float"}',
    )
    def describe(self, name: Text) -> dict[str, Any]:
        """{name, kind, size, fields = {{name, offset, type, size}}}, with inherited fields at their offsets. A
        bit-field adds bits and bit_offset, from the lowest bit of the byte at offset. A static field has static = true
        and its address. A field of a virtual base has virtual = true and no offset. An enum has values, by name."""
        from memscope_mcp.program.types.describing import description_of

        with self.session.reading() as program:
            program.check_alive()
            return description_of(program, program.types.look_up(name))
