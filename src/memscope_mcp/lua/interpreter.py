"""What happens when Lua calls Python. No exception crosses back: each becomes a failure value or a Lua error."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from memscope_mcp.errors import Code, MemscopeError, shortened
from memscope_mcp.lua.declaration import Declaration, Fails, declaration_of
from memscope_mcp.lua.parameters import Parameter
from memscope_mcp.lua.plugin_values import PluginValues
from memscope_mcp.lua.run import Run
from memscope_mcp.lua.state import LuaFailureError, Services, State, encode_text
from memscope_mcp.settings import Settings

_FAILURE_VALUES: dict[Fails, Any] = {Fails.NIL: None, Fails.FALSE: False, Fails.EMPTY: [], Fails.ZERO_HEX: "0x0"}
_NEEDS_NO_ROOM = (type(None), bool, float)
_MAX_MESSAGE = 4000
# In Cheat Engine these take one more argument, where true asks for what they do here anyway.
_SAME_WITH_TRUE = ("readBytes", "readInteger", "readSmallInteger")


class Interpreter:
    """A Lua state with the server's functions in it, and the run that it is busy with."""

    def __init__(
        self, settings: Settings, resolve: Callable[[str | int], int], environment_read: Callable[[], None]
    ) -> None:
        self.run: Run | None = None
        self.debug = False
        self._resolve = resolve
        services = Services(self._must_stop, self._write_output, self._exit, environment_read)
        self.state = State(settings, services)
        self.plugin_values = PluginValues(self.state, lambda call: self._plugin_call("a plugin", call), self.active_run)

    def run_of_this_thread(self) -> Run | None:
        run = self.run
        return run if run and run.is_on_this_thread() else None

    def active_run(self) -> Run:
        if not (run := self.run_of_this_thread()):
            raise RuntimeError("Lua can be entered only while a script runs, and on its thread.")
        return run

    def define(self, name: str, function: Callable[..., Any], shortcut: Callable[[Any], Any] | None) -> None:
        declaration = declaration_of(function)
        call = self._declared_call(name, function, declaration) if declaration else self._plugin_call(name, function)
        self.state.define(name, call, shortcut)

    def resolve(self, expression: str | int) -> int:
        return self._resolve(expression)

    def record_failure(self, function: str, error: BaseException) -> None:
        if run := self.run:
            reason = f"{function}: {_kind(error)}: {error}"
            run.record_failure(reason)
            if self.debug:
                run.output.add_line(encode_text(f"[DEBUG] {reason}"))

    def _must_stop(self) -> bool:
        return (run := self.run) is not None and run.stopping.is_set()

    def _write_output(self, data: bytes) -> None:
        self.active_run().output.write(data)

    def _exit(self, status: int) -> None:
        run = self.active_run()
        run.exit_status = status
        run.stopping.set()

    def _declared_call(self, name: str, function: Callable[..., Any], declaration: Declaration) -> Callable[..., Any]:
        parameters, fails, state = declaration.parameters, declaration.fails, self.state
        required = sum(parameter.required for parameter in parameters)
        most = math.inf if parameters and parameters[-1].variadic else len(parameters)
        # A group may need to repeat a call from the reading of its arguments on, or to stop the target for it.
        around = getattr(getattr(function, "__self__", None), "around_call", None)

        def call(*given: Any) -> Any:
            if len(given) < required:
                missing = parameters[len(given)].name
                raise MemscopeError(Code.INVALID_ARGUMENT, f"{missing} is missing from {declaration.signature(name)}")
            if len(given) > most:
                self._refuse_surplus(name, declaration, given)
            try:
                if around:
                    result = around(name, given, lambda: function(*self._arguments(parameters, given)))
                else:
                    result = function(*self._arguments(parameters, given))
            except MemscopeError as error:
                if fails in (Fails.RAISES, Fails.NEVER) or self._must_stop():
                    raise
                self.record_failure(name, error)
                result = (None, error.fields()) if fails is Fails.ERROR_TABLE else _FAILURE_VALUES[fails]
            if isinstance(result, _NEEDS_NO_ROOM):
                return result
            several = type(result) is tuple
            return state.outgoing(tuple(map(state.to_lua, result if several else (result,))))

        return self._guarded(name, call)

    def _refuse_surplus(self, name: str, declaration: Declaration, given: Sequence[Any]) -> None:
        """Raise if the script spells out an argument too many. Further results of an inner call are dropped."""
        most = len(declaration.parameters)
        surplus = [value for value in given[most:] if value is not None and value is not False]
        if not surplus or (name in _SAME_WITH_TRUE and all(value is True for value in surplus)):
            return
        if self.active_run().written_arguments.get(name, 0) > most:
            detail = f"{len(given)} arguments are too many for {declaration.signature(name)}"
            raise MemscopeError(Code.INVALID_ARGUMENT, detail)

    def _arguments(self, parameters: Sequence[Parameter], given: Sequence[Any]) -> list[Any]:
        arguments = []
        for index, parameter in enumerate(parameters):
            try:
                if parameter.variadic:
                    arguments += [parameter.read(value, self) for value in given[index:]]
                elif index < len(given) and (given[index] is not None or parameter.reads_nil):
                    arguments.append(parameter.read(given[index], self))
                elif parameter.required:
                    arguments.append(None if parameter.nullable else parameter.read(None, self))
                else:
                    arguments.append(parameter.default)
            except MemscopeError as error:
                raise MemscopeError(error.error, f"{parameter.name}: {error}", field=parameter.field) from None
        return arguments

    def _plugin_call(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*given: Any) -> Any:
            values = self.plugin_values
            result = function(*map(values.from_lua, given))
            return self.state.outgoing(tuple(map(values.to_lua, result if isinstance(result, tuple) else (result,))))

        return self._guarded(name, call)

    def _guarded(self, name: str, call: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(*given: Any) -> Any:
            try:
                return (self.state.raise_marker, None) if self._must_stop() else call(*given)
            except BaseException as error:  # noqa: BLE001 - sys.exit in a plugin included
                return self._raise_in_lua(name, error)

        return guarded

    def _raise_in_lua(self, name: str, error: BaseException) -> tuple[Any, ...]:
        if isinstance(error, LuaFailureError):
            message, code = str(error), Code.LUA_ERROR
        else:
            message, code = f"{name}: {_kind(error)}: {error}", Code.EXECUTION_ERROR
            if isinstance(error, MemscopeError) and error.error in (Code.LIMIT_EXCEEDED, Code.READ_ONLY):
                code = error.error
        encoded = encode_text(shortened(message, _MAX_MESSAGE))
        if run := self.run:
            run.raised = (encoded.decode(errors="backslashreplace"), code)
        try:
            return self.state.outgoing((self.state.raise_marker, encoded))
        except MemscopeError:
            return self.state.raise_marker, None


def _kind(error: BaseException) -> str:
    return error.error if type(error) is MemscopeError else type(error).__name__
