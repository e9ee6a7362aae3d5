"""Runs scripts, one at a time, and sees that each one ends."""

import math
import re
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from memscope_mcp.cancel import Progress, Token, working_for
from memscope_mcp.errors import Code, MemscopeError, suggestion
from memscope_mcp.lua.interpreter import Interpreter
from memscope_mcp.lua.plain import Flattener
from memscope_mcp.lua.run import Run
from memscope_mcp.lua.session_thread import SessionThread
from memscope_mcp.lua.state import OUT_OF_MEMORY, LuaFailureError, encode_text, type_name
from memscope_mcp.settings import Settings

DEFAULT_TIMEOUT = 180.0
_POLL_SECONDS = 0.02
_PROGRESS_SECONDS = 0.5
_ANSWER_AFTER_SECONDS = 0.5  # for a script that was told to stop and has not
_GIVE_UP_AFTER_SECONDS = 3.0
_STRING_COMMENT_OR_WIDE_HEX = re.compile(
    r"""--[^\n]*|"(?:[^"\\\n]|\\.)*+"?|'(?:[^'\\\n]|\\.)*+'?|\b0[xX]0*+([0-9a-fA-F]{17,})"""
)


class Function(NamedTuple):
    owner: str
    call: Callable[..., Any]
    shortcut: Callable[[Any], Any] | None = None  # tried first, with the first argument; None leaves it to `call`


class Engine:
    def __init__(self, settings: Settings, thread: SessionThread, resolve: Callable[[str | int], int]) -> None:
        self.settings = settings
        self.functions: dict[str, Function] = {}
        self.environment_was_read = False  # globals persist, so any later reply may hold what was read
        self._thread = thread
        self._resolve = resolve
        self._state_was_lost = False
        self._handover = threading.Lock()
        self.interpreter = self._new_interpreter()

    @property
    def run(self) -> Run:
        return self.interpreter.active_run()

    def define(self, name: str, function: Function) -> None:
        self.functions.pop(name, None)
        self.functions[name] = function
        self.interpreter.define(name, function.call, function.shortcut)

    def note_environment_read(self) -> None:
        self.environment_was_read = True

    def execute(
        self,
        source: str,
        token: Token,
        *,
        name: str = "script",
        args: dict[str, Any] | None = None,
        timeout: float | None = None,
        context: dict[str, Any] | None = None,
    ) -> dict[str, Any]:
        """Call on the session thread. Returns `results`, `output` and `context`; a failure carries the last two."""
        timeout = DEFAULT_TIMEOUT if timeout is None else timeout
        run, interpreter = Run(source, token, timeout, self.settings.max_output, context or {}), self.interpreter
        if self._state_was_lost:
            self._state_was_lost = False
            run.note("An earlier script could not be stopped, so Lua was started afresh and its globals are gone.")
        interpreter.run = run
        threading.Thread(target=self._watch, args=(run, token), name="lua-watchdog", daemon=True).start()
        try:
            if math.isnan(timeout) or timeout <= 0:
                raise MemscopeError(Code.TIMEOUT, f"A timeout of {timeout:g} s leaves no time; it must be above 0.")
            with working_for(run.token):
                results = self._evaluate(interpreter, run, source, name, args or {})
        except (MemscopeError, LuaFailureError) as error:
            # A stop can also strike while the arguments or the results are converted.
            failure = error if isinstance(error, MemscopeError) else run.stop_error(run.token.stop_reason())
            raise failure.recoded(failure.error, **run.report()) from None
        finally:
            with self._handover:
                run.finished.set()
                interpreter.run = None
            interpreter.state.clear_hook()
        if run.help_text and not results and not run.output.lines():
            run.output.write(encode_text(run.help_text))  # the script forgot to return it
        return {"results": results, **run.report(), **_wide_literal_warning(source)}

    def _evaluate(self, interpreter: Interpreter, run: Run, source: str, name: str, args: dict[str, Any]) -> Any:
        state = interpreter.state
        state.rawset(state.globals, "args", state.to_lua(args))
        state.rawset(state.globals, "_results", state.table({}))
        chunk = re.sub(r"\A#[^\n]*", "", source.removeprefix("\ufeff"))  # as Lua does for a file
        values, problem = state.execute(encode_text(chunk), name)
        run.check()
        if run.exit_status:
            raise MemscopeError(Code.LUA_ERROR, f"The script called os.exit({run.exit_status}).")
        if problem is not None and run.exit_status is None:
            raise self._failure(interpreter, run, problem)
        flattener = Flattener(state, run.check)
        stored = state.rawget(state.globals, "_results")
        results = flattener.convert(stored, "results", as_object=True) if type_name(stored) == "table" else {}
        if len(values) > 1 or (values and values[0] is not None):
            results["return"] = flattener.convert(values if len(values) > 1 else values[0], "results.return")
        return results

    def _failure(self, interpreter: Interpreter, run: Run, problem: str) -> MemscopeError:
        if problem == OUT_OF_MEMORY or problem.endswith(": resulting string too large"):
            return interpreter.state.heap_full()
        if run.raised and problem.endswith(run.raised[0]):
            return MemscopeError(run.raised[1], problem)
        if missing := re.search(r"attempt to call a nil value \(global '(\w+)'\)", problem):
            hint = f"{suggestion(missing[1], self.functions, 3)} help() lists the functions.".strip()
            return MemscopeError(Code.LUA_ERROR, problem, hint=hint)
        if re.search(r"near '<\\\d{3}>'", problem):
            hint = "There is a character outside ASCII in the code, perhaps a pasted no-break space or curly quote."
            return MemscopeError(Code.LUA_ERROR, problem, hint=hint)
        return MemscopeError(Code.LUA_ERROR, problem or "The script raised an error with no message.")

    def _watch(self, run: Run, client: Token) -> None:
        """Tells the script when to stop. If it is stuck where no hook reaches, answers for it and starts afresh."""
        progress_due = run.started + _PROGRESS_SECONDS
        while not (reason := run.token.stop_reason()):
            if run.finished.wait(min(_POLL_SECONDS, run.token.deadline - time.monotonic())):
                return
            if (now := time.monotonic()) > progress_due:
                progress_due = now + _PROGRESS_SECONDS
                message = run.token.progress.message if run.token.progress else "The script is running"
                client.report(Progress(round(now - run.started, 1), None, message))
        run.stopping.set()
        run.finished.wait(_ANSWER_AFTER_SECONDS)
        with self._handover:
            if run.finished.is_set():
                return
            hint = "It is still inside a call that cannot be interrupted. If that lasts, Lua's globals will be lost."
            error = run.stop_error(reason)
            self._thread.answer_early(error.recoded(error.error, hint=hint, **run.report()))
        run.finished.wait(_GIVE_UP_AFTER_SECONDS)
        with self._handover:
            if not run.finished.is_set():
                self.interpreter.state.abandoned = True
                self.interpreter = self._new_interpreter()
                self._state_was_lost = True
                self._thread.replace()

    def _new_interpreter(self) -> Interpreter:
        interpreter = Interpreter(self.settings, self._resolve, self.note_environment_read)
        for name, function in self.functions.items():
            interpreter.define(name, function.call, function.shortcut)
        return interpreter


def _wide_literal_warning(source: str) -> dict[str, str]:
    if any(match[1] for match in _STRING_COMMENT_OR_WIDE_HEX.finditer(source)):
        return {"_warning": "A hex literal is wider than 64 bits; only its low 64 bits count."}
    return {}
