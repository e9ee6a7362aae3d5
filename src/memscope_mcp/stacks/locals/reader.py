"""Gives a frame's arguments and local variables by name."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.locals import Local, unknown
from memscope_mcp.program.program import Program
from memscope_mcp.stacks.code_map import CodeMap
from memscope_mcp.stacks.frames import Frame
from memscope_mcp.stacks.locals.state import Instant, State
from memscope_mcp.stacks.locals.values import value_of, with_counts
from memscope_mcp.stacks.walk import Walk
from memscope_mcp.target.process import Module
from memscope_mcp.target.threads import ThreadCopy
from memscope_mcp.values.model import Type

_ENDS_THE_CALL = (Code.TARGET_EXITED, Code.CANCELLED, Code.TIMEOUT)
_MOST_CALLERS = 16  # through which an argument is followed back
_MAY_BE_STALE = "It may be left from a block that the function is not in: MSVC lists no blocks in optimised code."

Locals = dict[str, Any]


class LocalsReader:
    """Serves the stacks of one instant. `check` raises to stop the work, and `note` is told why locals are missing."""

    def __init__(
        self, program: Program, copies: Sequence[ThreadCopy], check: Callable[[], None], note: Callable[[str], None]
    ) -> None:
        self._note = cache(note)  # so that each is said once
        self._program = program
        self._check = check
        self._instant = Instant(program, copies)
        code = CodeMap(program)
        self._walks = {copy.tid: Walk(program, copy, code) for copy in copies}

    def of(self, tid: int, frames: Sequence[Frame], index: int) -> list[Locals]:
        """Return those of each inlined call, innermost first, and then the function's; nothing if they are unknown."""
        if not (state := self._state_of(self._walks[tid], frames[index : index + 1 + _MOST_CALLERS])):
            return []
        return [_by_name([(local, self._value(state, local)) for local in call]) for call in state.scopes.calls]

    def _state_of(self, walk: Walk, frames: Sequence[Frame]) -> State | None:
        """Return the state of the first frame. The others are its callers."""
        self._check()
        frame = frames[0]
        if frame.guessed or not (module := walk.module_at(frame.instruction)):
            return None
        try:
            scopes = self._program.sources.scopes_at(frame.instruction)
        except MemscopeError as error:
            if error.error in _ENDS_THE_CALL:
                raise
            self._note(f"Locals are missing. {error.detail}")
            return None

        @cache
        def caller() -> State | None:
            if len(frames) < 2 or frames[1].is_interrupted:
                return None
            is_next = frames[1].registers[walk.arch.stack_pointer] == frame.proven_cfa  # with no hidden frame between
            return self._state_of(walk, frames[1:]) if is_next else None

        return State(walk, self._instant, frame, module, scopes, caller) if scopes else None

    def _value(self, state: State, local: Local) -> Any:
        state.reads_argument = local.is_stored_by_prologue
        try:
            pieces = local.pieces(state)
            failures = [piece.content for piece in pieces if isinstance(piece.content, MemscopeError)]
            if failures and len(failures) == len(pieces):
                raise failures[0]
            found = with_counts(self._type_of(state.module, local), local.counts(state))
            value = value_of(self._program, self._instant, state, found, pieces)
        except MemscopeError as error:
            if error.error in _ENDS_THE_CALL:
                raise
            if not (local.may_be_stale and error.error is Code.LIMIT_EXCEEDED):
                return error.fields()
            return error.fields() | unknown(_MAY_BE_STALE).fields()
        if local.may_be_stale:
            address = {"address": pieces[0].content} if isinstance(pieces[0].content, int) else {}
            return unknown(_MAY_BE_STALE).fields() | {"holds": value} | address
        return value

    def _type_of(self, module: Module, local: Local) -> Type:
        catalog = self._program.types.catalog
        for source in catalog.sources_of(module):
            if found := source.type_of_local(local.type_key):
                return found
        failure = next(iter(catalog.failures_of(module)), None)
        raise failure or MemscopeError(Code.UNKNOWN_TYPE, f"The debug information of {module.name} has no types.")


def _by_name(values: list[tuple[Local, Any]]) -> Locals:
    """The innermost variable of a name has that name, and those that it hides are `name@2` and so on.

    MSVC lists the variables of all blocks together, so among equals one that has a value here comes first.
    """
    namesakes: dict[str, list[tuple[Local, Any]]] = {}
    for local, value in values:
        namesakes.setdefault(local.name, []).append((local, value))
    named = {}
    for name, rows in namesakes.items():
        rows.sort(key=lambda row: (-row[0].depth, _is_optimized_out(row[1])))
        depths: set[int] = set()
        kept = []
        for local, value in rows:
            if local.depth not in depths or not _is_optimized_out(value):
                kept.append(value)
            depths.add(local.depth)
        for number, value in enumerate(kept, 1):
            named[name if number == 1 else f"{name}@{number}"] = value
    return named


def _is_optimized_out(value: Any) -> bool:
    return isinstance(value, dict) and value.get("error") == Code.OPTIMIZED_OUT
