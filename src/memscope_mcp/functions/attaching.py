"""Attaching to a process, and detaching."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Integer, Value, to_integer
from memscope_mcp.program.runtimes import advice_on, runtime_of
from memscope_mcp.session.lease import Lease
from memscope_mcp.target.process import no_such_process


def attached_process(lease: Lease) -> dict[str, Any]:
    return {
        "pid": lease.program.pid,
        "name": lease.attachment.label,
        "module_count": len(lease.program.modules.names()),
    }


class Attaching(Functions):
    @lua_function("attach", fails=Fails.NIL, example='attach("game.exe") --> {pid = 1234, name = "game.exe"}')
    def attach(self, name_or_pid: Value, pid: Integer | None = None) -> dict[str, Any]:
        """Makes a process the target of the whole server, and returns {pid, name, module_count}. A failure keeps the
        old target."""
        if isinstance(name_or_pid, bytes):
            return self._arrived(self.session.attach(name_or_pid.decode(errors="replace"), pid))
        return self.open_process(to_integer(name_or_pid))

    @lua_function("openProcess", fails=Fails.NIL, example="openProcess(1234).pid --> 1234")
    def open_process(self, pid: Integer) -> dict[str, Any]:
        """The same as attach(pid)."""
        if not pid:
            raise no_such_process(pid)
        return self._arrived(self.session.attach(None, pid))

    @lua_function("detach", fails=Fails.FALSE, example="detach() --> true")
    def detach(self) -> bool:
        """Lets go of the target, and frees what was allocated in it."""
        if not self.session.detach():
            raise MemscopeError(Code.NOT_ATTACHED, "No process is attached.")
        return True

    @lua_function("isAttached", fails=Fails.NEVER, example="isAttached() --> true")
    def is_attached(self) -> bool:
        """Whether there is a target. It does not test that the target still runs."""
        return self.session.current is not None

    @lua_function("getAttachedProcess", fails=Fails.NIL, example="getAttachedProcess().pid --> 1234")
    def attached(self) -> dict[str, Any]:
        """{pid, name, module_count} of the target."""
        return attached_process(self.session.lease())

    def _arrived(self, lease: Lease) -> dict[str, Any]:
        if advice := advice_on(runtime_of(lease.program.modules), self.parts.extension_names()):
            self.engine.run.note(advice)
        return attached_process(lease)
