"""Traces: hooks with typed arguments and results, whose calls gather in the server until they are read."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from memscope_mcp.arch.conventions import WINDOWS
from memscope_mcp.errors import Code, MemscopeError, shortened
from memscope_mcp.settings import MIB, Limit
from memscope_mcp.tracing.event_stacks.sizes import copy_size
from memscope_mcp.tracing.hook import Examined, Hook, Request
from memscope_mcp.tracing.installer import HookInstaller
from memscope_mcp.tracing.options import MAX_ARGUMENTS, MAX_TEXT, TraceOptions
from memscope_mcp.tracing.plan import Plan, String
from memscope_mcp.tracing.ring import BURST_ROOM, Ring
from memscope_mcp.tracing.store import Budget, Lost, Store
from memscope_mcp.tracing.stubs.windows import USUAL_STACK_SHARE
from memscope_mcp.tracing.tally import MOST_KEYS, ROOM_FOR_NUMBERS, ROOM_FOR_TEXTS, Tally
from memscope_mcp.tracing.trace_plan import plan_of
from memscope_mcp.tracing.trace_rows import call_rows, count_rows

if TYPE_CHECKING:
    from memscope_mcp.tracing.event_stacks.calls import CallStacks, StackPools
    from memscope_mcp.tracing.event_stacks.reader import StackReader

_VANISHED = "The hook{} is gone, and later calls were not seen: its module was unloaded, or its code overwritten."
_OVERFLOWED = (
    f"count_by has met more than {MOST_KEYS} keys, or {ROOM_FOR_TEXTS // MIB} MiB of them. Calls with further keys "
    "are in dropped; where can narrow the calls down."
)
_LARGEST_RECORD = (MAX_ARGUMENTS + 1) * (4 * MAX_TEXT + 32)


@dataclass
class Trace:
    """The hooks of one function or of a list of them, whose calls gather in one store."""

    hooks: list[Hook]
    store: Store
    options: TraceOptions
    plan: Plan
    stacks: CallStacks | None = None
    names: dict[int, str] | None = None  # for a list: what the rows call each function, by its hook's tag
    reported: Lost = field(default_factory=Lost)
    reported_rejections: int = 0

    @property
    def tally(self) -> Tally | None:
        """With `count_by`, where the hooks count."""
        return self.hooks[0].tally

    @property
    def pending(self) -> int:
        """How many rows wait to be read."""
        return len(self.tally.waiting if self.tally else self.store)

    def take_rejections(self) -> int | None:
        """Return how many calls `where` has rejected since the last time, or None if there is no `where`."""
        if not self.plan.where:
            return None
        before = self.reported_rejections
        self.reported_rejections = sum(hook.counters.rejected for hook in self.hooks if hook.counters)
        return self.reported_rejections - before

    @property
    def note(self) -> str | None:
        notes = []
        if vanished := [hook for hook in self.hooks if hook.has_vanished]:
            whose = f" of {shortened(', '.join(self.names[hook.tag] for hook in vanished), 200)}" if self.names else ""
            notes.append(_VANISHED.format(whose))
        if self.tally and self.tally.has_overflowed:
            notes.append(_OVERFLOWED)
        return " ".join(notes) or None


class Traces:
    """One attachment's traces, which share a ring. A stopped trace can still be read."""

    def __init__(self, installer: HookInstaller, limit: Limit, stack_reader: Callable[[], StackReader]) -> None:
        self.by_id: dict[int, Trace] = {}
        self._installer = installer
        self._budget = Budget(limit.value)
        self._ring: Ring | None = None
        self._stack_reader = stack_reader
        self._pools: StackPools | None = None

    def start(self, address: int, options: TraceOptions) -> Hook:
        """Trace one function, or raise why not. The trace has its hook's id."""
        request = self._request(options)
        trace = self._start(request, [self._installer.examine(request, address)], options)
        (hook,) = trace.hooks
        self.by_id[hook.id] = trace
        return hook

    def examine_all(
        self, addresses: list[int], options: TraceOptions, check: Callable[[], None]
    ) -> list[Examined | MemscopeError]:
        """Return for each function what `start_all` takes, or why it cannot be traced."""
        return self._installer.examine_all(self._request(options), addresses, check)

    def start_all(self, functions: list[Examined], names: list[str], options: TraceOptions) -> int:
        """Trace the functions as one, and return that trace's id; or raise, and trace none of them."""
        trace = self._start(self._request(options), functions, options)
        trace.names = {hook.tag: name for hook, name in zip(trace.hooks, names, strict=True)}
        self.by_id[number := self._installer.take_id()] = trace
        return number

    def _request(self, options: TraceOptions) -> Request:
        plan, intercept_return = plan_of(options, self._installer.convention()), options.intercept_return
        return Request("trace", plan, intercept_return, any_caller=bool(intercept_return), is_timed=False)

    def _start(self, request: Request, functions: list[Examined], options: TraceOptions) -> Trace:
        installer, plan = self._installer, request.plan
        self._forget_old_rows()
        self._ring = self._ring or installer.new_ring(BURST_ROOM, _LARGEST_RECORD)
        store, stacks = Store(self._budget), None
        if options.callers:
            plan, stacks = self._with_stacks(plan, options.callers)
            request, store.prepare = replace(request, plan=plan), stacks.unwind_all
        tally = None
        if plan.count_by:
            tally = installer.new_tally(ROOM_FOR_TEXTS if isinstance(plan.count_by, String) else ROOM_FOR_NUMBERS)
        try:
            hooks = installer.install(request, functions, self._ring, store, tally)
        except MemscopeError:
            if tally:
                tally.close()
            raise
        if stacks:
            stacks.functions = {hook.tag: hook.address for hook in hooks}
            installer.collector.urgent_stores.add(store)
            self._stack_reader().add_user(store)
        return Trace(hooks, store, options, plan, stacks)

    def close(self) -> None:
        """Free what stacks have needed, once the hooks and the ring are gone."""
        for trace in self.by_id.values():
            self._end_stacks(trace)
        if self._pools and self._ring and self._ring.is_freed:
            with suppress(MemscopeError):
                self._pools.free()

    def awaits_rows(self, trace_id: int) -> bool:
        """Return whether a trace has no row to read, but may yet get one."""
        trace = self._up_to_date(trace_id)
        return not trace.pending and self._is_active(trace)

    def read(self, trace_id: int, limit: int, most_bytes: int) -> dict[str, Any]:
        """Take a trace's oldest rows, or its busiest keys: `limit` rows, or fewer once they pass `most_bytes`."""
        trace, collector = self._up_to_date(trace_id), self._installer.collector
        describe = self._installer.attachment.libraries.describe
        if trace.tally:
            counts = trace.tally.take(limit, most_bytes)
            rows = count_rows(counts, trace.options, trace.plan, describe)
            tags = [count.tag for count in counts]
        else:
            calls = trace.store.take(
                limit if not trace.stacks else trace.stacks.most_rows(limit, most_bytes), most_bytes
            )
            rows = call_rows(calls, trace.options, trace.plan, describe)
            tags = [call.tag for call in calls] if trace.names else []
            if trace.stacks:
                trace.stacks.add_to(rows.values, calls)
                if not trace.store and not collector.running_count(trace.store):
                    trace.stacks.forget()
        if trace.names:
            rows.values["name"] = list(map(trace.names.get, tags))
        trace.store.losses.clear()
        self._installer.update_gates()
        before, trace.reported = trace.reported, trace.store.lost()
        waiting = {"pending": trace.pending, "running": collector.running_count(trace.store)}
        return {
            "rows": rows,
            "dropped": trace.reported.total - before.total,
            "rejected": trace.take_rejections(),
            "in_children": trace.reported.in_children - before.in_children or None,
            "incomplete": trace.store.incomplete,
            **waiting,
            "active": self._is_active(trace),
            "note": trace.note,
        }

    def stop(self, trace_id: int) -> None:
        trace = self._find(trace_id)
        if hooks := self._installed(trace):
            self._installer.remove(hooks)
        for hook in trace.hooks:
            trace.store.stop_counting(hook.counters)
        self._end_stacks(trace)

    def _with_stacks(self, plan: Plan, callers: int) -> tuple[Plan, CallStacks]:
        """Return the plan with a copy of the stack as its last value, and what unwinds the copies."""
        from memscope_mcp.tracing.event_stacks.calls import CallStacks, StackPools

        self._stack_reader().refresh()  # now, as the target may not survive the first call
        self._pools = self._pools or StackPools(self._installer.attachment.control)
        for_other_hooks = USUAL_STACK_SHARE if self._installer.convention() is WINDOWS else 0
        pool, copy = self._pools.for_size(copy_size(callers) + for_other_hooks)
        stacks = CallStacks(self._stack_reader(), pool, copy, position=len(plan.values), callers=callers)
        return replace(plan, values=(*plan.values, copy)), stacks

    def _end_stacks(self, trace: Trace) -> None:
        if trace.stacks:
            self._installer.collector.urgent_stores.discard(trace.store)
            self._stack_reader().remove_user(trace.store)

    def _up_to_date(self, trace_id: int) -> Trace:
        trace = self._find(trace_id)
        self._installer.forget_vanished(self._installed(trace))
        self._installer.collector.collect()
        if trace.tally:
            trace.tally.fetch()
        return trace

    def _installed(self, trace: Trace) -> list[Hook]:
        return list(filter(self._installer.is_installed, trace.hooks))

    def _is_active(self, trace: Trace) -> bool:
        return bool(self._installed(trace)) and not self._installer.collector.has_stopped

    def _find(self, trace_id: int) -> Trace:
        if trace := self.by_id.get(trace_id):
            return trace
        known = ", ".join(map(str, list(self.by_id)[-10:])) or "none"
        raise MemscopeError(
            Code.INVALID_ARGUMENT, f"This attachment has no trace or watch {trace_id}. Its newest traces are: {known}."
        )

    def _forget_old_rows(self) -> None:
        """Drop the rows of stopped traces, oldest first, until they hold a quarter of the budget at most."""
        stopped = [trace.store for trace in self.by_id.values() if trace.store and not self._installed(trace)]
        excess = sum(store.size for store in stopped) - self._budget.size // 4
        while excess > 0:
            store = stopped.pop(0)
            excess -= store.size
            store.dropped += len(store)
            store.clear()
