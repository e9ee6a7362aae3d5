"""The ring buffer that `hookFunction` and plugins share."""

from bisect import bisect_left
from dataclasses import replace
from typing import Any

from memscope_mcp.address import hex_address, rounded_up
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.settings import Limit
from memscope_mcp.tracing.hook import Hook, Request
from memscope_mcp.tracing.installer import HookInstaller
from memscope_mcp.tracing.plan import Plan
from memscope_mcp.tracing.records import (
    SANDBOXED,
    Copied,
    Recorded,
    captured_by,
    entry_layout,
    is_sandboxed,
    largest_record,
    result_layout,
)
from memscope_mcp.tracing.ring import BURST_ROOM
from memscope_mcp.tracing.ring_spec import RingSpec, parse_spec
from memscope_mcp.tracing.store import Budget, Store
from memscope_mcp.values.columns import Columns
from memscope_mcp.values.types import byte_string

_ENTRY_HEADER_SIZE = 80  # as 0.4.0 counts an entry
_RECORD_OVERHEAD = 256
_LEAST_ROOM = 64 << 10  # for calls that are under way, which do not count as entries yet
_FIXED = entry_layout("4Q")  # with the four arguments that every entry has
_RESULT = result_layout("i")
_MARKER = bytes(_FIXED.size)


class SharedRing:
    """Holds `entry_count` finished calls. They wait in the server; the target's memory only carries them there."""

    def __init__(
        self,
        installer: HookInstaller,
        entry_count: int,
        max_data_size: int,
        limit: Limit,
        backlog: int = 0,
    ) -> None:
        """Make the ring. With a `backlog`, it holds as many calls as fit that many bytes instead."""
        if type(entry_count) is not int or entry_count < 4 or entry_count.bit_count() != 1:
            raise _bad(f"entry_count must be a power of two, 4 or more, not {entry_count!r}.")
        if type(max_data_size) is not int or max_data_size < 0:
            raise _bad(f"max_data_size must be a number of bytes, not {max_data_size!r}.")
        limit.check(entry_count * (max_data_size + _RECORD_OVERHEAD), "A ring buffer")
        limit.check(backlog, "A backlog")
        self.entry_count = entry_count
        self.max_data_size = max_data_size
        self.entry_total_size = max_data_size + _ENTRY_HEADER_SIZE
        record_size = rounded_up(max_data_size, 8) + _RECORD_OVERHEAD
        self._installer = installer
        self._ring = installer.new_ring(
            max(entry_count * record_size, _LEAST_ROOM, min(backlog, BURST_ROOM)), record_size
        )
        self._store = Store(Budget(2 * backlog) if backlog > 0 else entry_count)
        self._record_size = record_size
        self._known: dict[int, tuple[Hook, RingSpec]] = {}  # by tag; a removed hook may still have entries
        self.address = self._ring.address
        self.total_size = self._ring.size

    @property
    def incomplete(self) -> str | None:
        """The reason why some calls may be neither recorded nor counted, if there is one."""
        return self._store.incomplete

    def summary(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in ("entry_count", "max_data_size", "total_size")}
        return {"address": hex_address(self.address), **sizes}

    def hooks(self) -> list[tuple[Hook, RingSpec]]:
        return [self._known[hook.tag] for hook in self._installer.installed.values() if hook.store is self._store]

    def install(self, address: int, options: Any, *, allows_jump: bool = True) -> Hook:
        spec = parse_spec(options, self._installer.convention(), self.max_data_size)
        return self._install(address, spec, allows_jump=allows_jump, any_caller=bool(spec.intercept_return))

    def install_plan(self, address: int, name: str, plan: Plan, *, any_caller: bool) -> Hook:
        """Hook a function with a plugin's own plan. Each entry then has what that yields as `captured`."""
        spec = parse_spec({"name": name, "type": "post", "intercept_return": True}, self._installer.convention(), 0)
        plan = replace(plan, values=(*spec.plan.values, *plan.values))
        if largest_record(plan) > self._record_size:
            raise _bad(f"The plan captures more than the ring's max_data_size of {self.max_data_size}.")
        spec = replace(spec, plan=plan, is_own_plan=True)
        return self._install(address, spec, allows_jump=True, any_caller=any_caller)

    def _install(self, address: int, spec: RingSpec, *, allows_jump: bool, any_caller: bool) -> Hook:
        is_post = spec.hook_type == "post"
        request = Request(spec.name, spec.plan, spec.intercept_return, is_post, allows_jump, any_caller)
        function = self._installer.examine(request, address)
        (hook,) = self._installer.install(request, [function], self._ring, self._store)
        self._known[hook.tag] = (hook, spec)
        return hook

    def destroy(self) -> None:
        if remaining := self.hooks():
            raise MemscopeError(
                Code.INVALID_STATE, f"{len(remaining)} hooks still write to the ring. Unhook them first."
            )
        self._installer.remove([], [self._ring])
        self._installer.collector.abandon(self._store)

    def read(self, limit: int, min_result: int | None = None, most_bytes: int = 1 << 62) -> Columns:
        """Take the oldest entries: `limit` of them, or fewer once their records pass `most_bytes`."""
        self._installer.collector.collect()
        calls: list[Recorded] = []
        while self._store and len(calls) < limit and most_bytes > 0:
            taken = self._store.take(limit - len(calls), most_bytes)
            if min_result is not None:
                taken = [call for call in taken if not call.tag or _result(call) >= min_result]
            calls += taken
            if len(calls) < limit:
                most_bytes -= sum(len(call.entered) + len(call.returned or b"") for call in taken)
        self._installer.update_gates()
        return self._entries(calls)

    def stats(self) -> dict[str, Any]:
        self._installer.collector.collect()
        lost = self._store.lost()
        causes = {"in_children": lost.in_children, "incomplete": self.incomplete}
        return {
            "total_captured": self._store.captured,
            "total_dropped": lost.total,
            **{key: value for key, value in causes.items() if value},
            "entries_pending": len(self._store),
            "utilization_pct": round(100 * self._store.utilization, 1),
        }

    def mark(self, label: bytes) -> bool:
        """Queue a marker, and return False if the ring is full."""
        self._installer.collector.collect()
        if self._store.is_full:
            return False
        self._store.add(Recorded(self._store.next_sequence, 0, _MARKER + label[: self.max_data_size], None))
        self._store.next_sequence += 1
        return True

    def _entries(self, calls: list[Recorded]) -> Columns:
        sequences, tags, entered, _, no_results = zip(*calls, strict=True) if calls else [()] * 5
        fixed = zip(*map(_FIXED.unpack_from, entered), strict=True) if calls else [()] * 7
        tids, timestamps, callers, *arguments = map(list, fixed)
        hooks = {tag: self._known[tag][0] for tag in set(tags) if tag}
        ids = {tag: hook.id for tag, hook in hooks.items()}
        names = {tag: hook.name for tag, hook in hooks.items() if self._installer.is_installed(hook)}
        places = {caller: hex_address(caller) for caller in set(callers)}
        values: dict[str, list[Any]] = {
            "sequence": list(sequences),
            "hook_id": [ids.get(tag, 0) for tag in tags],
            "hook_name": list(map(names.get, tags)),
            "tid": tids,
            "timestamp": timestamps,
            "return_addr": list(map(places.get, callers)),
            **{f"arg{index}": column for index, column in enumerate(arguments)},
            "result": list(map(_result, calls)),
            "no_result": list(no_results),
            "is_marker": [not tag for tag in tags],
            **{key: [0] * len(calls) for key in ("data_length", "captured_length")},
            **{
                key: [None] * len(calls)
                for key in ("data", "data_hex", "extra_args", "captured", "follows_loss", "incomplete")
            },
        }
        plain = {tag for tag in hooks if (plan := self._known[tag][1].plan) == Plan(plan.values[:4])}
        for index, call in enumerate(calls):
            if call.tag not in plain:
                for key, value in self._captured(call).items():
                    values[key][index] = value
        while calls and self._store.losses and self._store.losses[0] <= sequences[-1]:
            values["follows_loss"][bisect_left(sequences, self._store.losses.pop(0))] = True
        return Columns(len(calls), values)

    def _captured(self, call: Recorded) -> dict[str, Any]:
        """Return the fields that an entry has beside its registers."""
        if not call.tag:
            return _data_fields(Copied(len(label := call.entered[len(_MARKER) :]), label))
        spec = self._known[call.tag][1]
        captured = captured_by(spec.plan, call)
        copies = captured.after or captured.before
        fields: dict[str, Any] = {}
        if is_sandboxed(call.entered) or is_sandboxed(call.returned):
            fields["incomplete"] = SANDBOXED
        if spec.is_own_plan:
            fields["captured"] = captured._replace(values=captured.values[4:])
        elif spec.stack_args:
            fields["extra_args"] = {f"arg{number}": value for number, value in enumerate(captured.values[4:], 4)}
        for number in spec.deref_args if copies else ():
            if len((pointee := copies.pop(0)).data) == pointee.length:
                fields[f"arg{number - 1}"] = int.from_bytes(pointee.data, "little")
        return fields | _data_fields(copies[0]) if copies else fields


def _result(call: Recorded) -> int:
    return _RESULT.unpack_from(call.returned)[0] if call.returned else 0


def _data_fields(copied: Copied) -> dict[str, Any]:
    lengths = {"data_length": max(copied.length, 0), "captured_length": len(copied.data)}
    return {**lengths, "data": copied.data, "data_hex": byte_string(copied.data)} if copied.data else lengths


def _bad(detail: str) -> MemscopeError:
    return MemscopeError(Code.INVALID_ARGUMENT, detail)
