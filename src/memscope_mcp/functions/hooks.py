"""Hooks that record calls in the shared ring buffer."""

from typing import Any

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.functions.events import CALL_EXAMPLE, EventFunctions, capped_limit
from memscope_mcp.lua.declaration import Fails, lua_function
from memscope_mcp.lua.parameters import Address, Integer, Options, Text
from memscope_mcp.lua.state import ByteTable, encode_text
from memscope_mcp.tracing.rows import installed_summary, listed
from memscope_mcp.values.columns import Columns
from memscope_mcp.values.options import Fields

_HOOK = 'createRingBuffer()\nlocal hook = hookFunction("game.exe!add_numbers", {name = "add"})\n'


class RingHooks(EventFunctions):
    @lua_function(
        "createRingBuffer", fails=Fails.NIL, example="createRingBuffer({entry_count = 16}).entry_count --> 16"
    )
    def create_ring(self, options: Options = None) -> dict[str, Any]:
        """Makes the ring that hookFunction needs. options: entry_count (512; a power of two) and max_data_size (4096).
        Gives {address, entry_count, max_data_size, total_size}."""
        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ("entry_count", "max_data_size"))
        sizes = fields.integer("entry_count", 512, 0, 1 << 40), fields.integer("max_data_size", 4096, 0, 1 << 40)
        with self.parts.tracing.use() as instruments:
            return instruments.create_ring(*sizes).summary()

    @lua_function("hookFunction", fails=Fails.NIL, example=f"{_HOOK}hook.hook_id --> 1")
    def hook(self, address: Address, spec: Options = None) -> dict[str, Any]:
        """Records a function's calls in the ring, with a buffer if wanted; help("hooking") has the spec. Gives
        {hook_id, trampoline, saved_bytes, jmp_size}."""
        with self.parts.tracing.use() as instruments:
            hook = instruments.ring.install(address, spec)
        self.note_missing_results(hook)
        return installed_summary(hook)

    @lua_function("unhookFunction", fails=Fails.FALSE, example=f"{_HOOK}unhookFunction(hook.hook_id) --> true")
    def unhook(self, address_or_id: Address) -> bool:
        """Restores the code under any hook that listHooks shows."""
        with self.parts.tracing.use() as instruments:
            instruments.installer.attachment.check_changeable()
            if not (hook := instruments.find(address_or_id)):
                raise MemscopeError(
                    Code.INVALID_ARGUMENT, f"No hook has the address or the id {address_or_id} ({address_or_id:#x})."
                )
            instruments.installer.remove([hook])
        return True

    @lua_function("listHooks", fails=Fails.NIL, example=f'{_HOOK}listHooks() --> {{{{name = "add", type = "pre"}}}}')
    def list_hooks(self) -> list[dict[str, Any]]:
        """Rows {hook_id, name, address, type, buffer_arg, length_arg, stack_args}, oldest first. type is "pre", "post"
        or "trace"; or "foreign", with owner_pid, for the hook of another server or of one that was killed. leads_to
        is the function that is patched, where address is a thunk."""
        if not self.session.current:
            return []
        with self.parts.tracing.use() as instruments:
            instruments.installer.survey()
            instruments.installer.forget_vanished(instruments.installer.installed.values())
            specs = dict(instruments.shared.hooks() if instruments.shared else ())
            return [
                listed(hook, specs.get(hook), "trace")
                if hook.store is not None
                else {**listed(hook, None, "foreign"), "owner_pid": hook.owner_pid}
                for hook in instruments.installer.installed.values()
            ]

    @lua_function(
        "readRingBuffer",
        fails=Fails.NIL,
        example=f"{_HOOK}{CALL_EXAMPLE}readRingBuffer() --> {{{{arg0 = 40, result = 42}}}}",
    )
    def read_ring(self, limit: Integer = 100, options: Options = None) -> Columns:
        """Takes the oldest finished calls: {sequence, hook_id, hook_name, tid, timestamp, return_addr, arg0 to arg3,
        result (32 bits), data, data_hex, data_length, captured_length, extra_args, is_marker}. Those whose result is
        below options.min_result are taken unseen."""
        fields = Fields(options or {}, "options", Code.INVALID_ARGUMENT, ("min_result",))
        min_result = fields.integer("min_result", 0, -(1 << 63), 1 << 63) if "min_result" in fields else None
        with self.parts.tracing.events() as instruments:
            entries = instruments.ring.read(capped_limit(limit), min_result, self.most_bytes)
            self.report_incomplete(instruments, "readRingBuffer", instruments.ring.incomplete)
        del entries.values["captured"]
        entries.values["data"] = [data and ByteTable(data) for data in entries.values["data"]]
        return entries

    @lua_function(
        "ringBufferStats", fails=Fails.NIL, example=f"{_HOOK}{CALL_EXAMPLE}ringBufferStats().total_captured --> 1"
    )
    def ring_stats(self) -> dict[str, Any]:
        """Gives {total_captured, total_dropped, entries_pending, utilization_pct}. in_children counts the dropped
        calls that forked children made."""
        with self.parts.tracing.events() as instruments:
            return instruments.ring.stats()

    @lua_function(
        "ringBufferMarker", fails=Fails.FALSE, example='createRingBuffer()\nringBufferMarker("login") --> true'
    )
    def mark(self, label: Text) -> bool:
        """Queues an entry with is_marker and the label as its data."""
        with self.parts.tracing.use() as instruments:
            if not instruments.ring.mark(encode_text(label)):
                raise MemscopeError(Code.INVALID_STATE, "The ring is full.")
        return True

    @lua_function("destroyRingBuffer", fails=Fails.FALSE, example="createRingBuffer()\ndestroyRingBuffer() --> true")
    def destroy_ring(self) -> bool:
        """Frees the ring, once no hook writes to it."""
        with self.parts.tracing.use() as instruments:
            instruments.destroy_ring()
        return True
