"""Threads' stacks."""

from functools import partial
from typing import Any

from memscope_mcp.errors import Code, quoted
from memscope_mcp.functions.parts import Functions
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Integer, Options
from memscope_mcp.values.options import Fields

_MOST_TIDS = 100_000
_SHARE_OF_A_REPLY = 0.9  # the rest is for notes, and what else a script gives


class Stacks(Functions):
    @lua_function(
        "backtrace",
        fails=Fails.ERROR_TABLE,
        example="#backtrace(getThreads()[1].tid, {limit = 1}).frames --> 1",
    )
    def backtrace(self, tid: Integer, options: Options = None) -> dict[str, Any]:
        """A thread's stack: {frames, complete}, and if that is false, the reason. A frame is {address, at, file, line,
        inlined, guessed}, innermost first; guessed marks one that was found without proof. Options: limit (200 frames,
        up to 100,000); text = true for each frame as one line; and locals = true, which gives each frame with debug
        information its arguments and variables as locals = {name = value}. Values are as readValue shows them, and one
        that is optimised out or not known is {error, detail}."""
        from memscope_mcp.stacks.copying import copy_for_showing
        from memscope_mcp.stacks.groups import backtrace_of
        from memscope_mcp.stacks.locals.option import LocalsOption
        from memscope_mcp.stacks.unwinder import DEFAULT_FRAMES, MOST_FRAMES, unwind

        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ["limit", "text", "locals"])
        limit, as_text = fields.integer("limit", DEFAULT_FRAMES, 1, MOST_FRAMES), fields.boolean("text")
        option = LocalsOption(fields, self.engine.run.check, self.engine.run.note)
        with self.session.reading() as program:
            (copy,) = copy_for_showing(program, [tid])
            variables = option.reader(program, [copy])
            locals_of = partial(variables.of, tid) if variables else None
            stack = backtrace_of(program, unwind(program, copy, limit), limit, as_text=as_text, locals_of=locals_of)
        option.fit(program, stack, [stack])
        return stack

    @lua_function("backtraces", fails=Fails.ERROR_TABLE, example="#backtraces().groups[1].tids >= 1 --> true")
    def backtraces(self, options: Options = None) -> dict[str, Any]:
        """Every thread's stack at one instant: {groups, deadlocks, waiting_on}. A group is as backtrace gives it, with
        the tids that have that stack, and their names; the rarest come first. waiting_on has rows {tids, kind, lock,
        at, owner, timed, note} for locks whose owner is recorded, and a deadlock lists threads that each wait for the
        next. Options: those of backtrace, and tids to take only those threads. Without a limit, stacks are cut to the
        depth at which all fit in one reply."""
        from memscope_mcp.stacks.copying import copy_for_showing
        from memscope_mcp.stacks.groups import fitted, grouped, json_size, named, own_names
        from memscope_mcp.stacks.locals.option import LocalsOption
        from memscope_mcp.stacks.locks.finder import find_waits, waits_holding_up
        from memscope_mcp.stacks.locks.runtimes import unseen_locks
        from memscope_mcp.stacks.unwinder import DEFAULT_FRAMES, MOST_FRAMES, unwind_all

        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ["limit", "text", "tids", "locals"])
        limit, as_text = fields.integer("limit", DEFAULT_FRAMES, 1, MOST_FRAMES), fields.boolean("text")
        option = LocalsOption(fields, self.engine.run.check, self.engine.run.note)
        with self.session.reading() as program:
            names = own_names(program)
            copies = copy_for_showing(program, tids := _tids(fields))
            stacks = unwind_all(program, copies, limit)
            waits = find_waits(program, copies, stacks) if tids is None else waits_holding_up(program, tids)
            locks = {"deadlocks": waits.deadlocks(), "waiting_on": waits.rows(program)}
            groups = grouped(program, stacks, limit, as_text=as_text, variables=option.reader(program, copies))
            for doubt in filter(None, (waits.doubt(), unseen_locks(program, waits, len(stacks)))):
                self.engine.run.note(doubt)
        if fields.get("limit") is not None:
            return {**locks, "groups": named(groups, names)}
        option.fit(program, {**locks, "groups": named(groups, names)}, groups)
        room = int(program.settings.max_reply.value * _SHARE_OF_A_REPLY) - json_size(locks)
        groups, depth = fitted(groups, names, room)
        if depth:
            ways = "limit or tids" if as_text else "text = true, limit or tids"
            self.engine.run.note(
                f"To fit one reply, stacks were cut to {depth} frames, so the threads of a group may differ "
                f"beyond them. For more, give {ways}."
            )
        return {**locks, "groups": groups}


def _tids(fields: Fields) -> list[int] | None:
    if fields.get("tids") is None:
        return None
    tids = fields.array("tids", _MOST_TIDS)
    for tid in tids:
        if type(tid) is not int:
            raise fields.refusal("tids", f"must have threads' ids, not {quoted(tid)}")
    return tids
