"""The crash in a dump."""

from typing import Any

from memscope_mcp.errors import Code
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Options
from memscope_mcp.values.options import Fields


class Crashes(Functions):
    @lua_function(
        "getCrash",
        fails=Fails.ERROR_TABLE,
        example='openDump("crash.dmp")\ngetCrash() --> {access = "write", fault_address = 0x45}',
    )
    def get_crash(self, options: Options = None) -> dict[str, Any]:
        """How the program in a dump crashed: {tid, cause, summary, address, at, text, registers}, and frames, complete
        and reason as backtrace gives them. text is the instruction. A memory fault has fault_address and access
        ("read", "write" or "execute"), an abort may have its message, and a C++ exception its type in exception. If a
        crash handler ended the program, this is the fault that it was called for. Options: limit and
        locals, as for backtrace."""
        from memscope_mcp.stacks.crashes.crash import require_crash
        from memscope_mcp.stacks.crashes.details import crash_details, doubt_about
        from memscope_mcp.stacks.locals.option import LocalsOption
        from memscope_mcp.stacks.unwinder import DEFAULT_FRAMES, MOST_FRAMES

        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ["limit", "locals"])
        limit = fields.integer("limit", DEFAULT_FRAMES, 1, MOST_FRAMES)
        option = LocalsOption(fields, self.engine.run.check, self.engine.run.note)
        with self.session.reading() as program:
            program.check_alive()
            details = crash_details(program, require_crash(program), limit, option)
        option.fit(program, details, [details])
        if note := doubt_about(details):
            self.engine.run.note(note)
        return details
