"""Puts hooks into one attachment's target, and takes them out."""

import logging
import os
import secrets
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.arch.conventions import WINDOWS, Convention
from memscope_mcp.arch.relocate import JUMP_SIZE, needs_false_return, unsafe
from memscope_mcp.calls.caller import Caller
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.target.control import StoppedThread
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.spans import Span
from memscope_mcp.tracing import guards, ledger
from memscope_mcp.tracing.arena import write_exactly
from memscope_mcp.tracing.block import NOT_SHARED
from memscope_mcp.tracing.code_map import CodeMap
from memscope_mcp.tracing.collector import Collector
from memscope_mcp.tracing.coverage import Coverage
from memscope_mcp.tracing.hook import Examined, Hook, Request
from memscope_mcp.tracing.ring import Ring
from memscope_mcp.tracing.rings import Rings
from memscope_mcp.tracing.runtime import LinuxRuntime, Runtime, WindowsRuntime
from memscope_mcp.tracing.site import Site, Sites
from memscope_mcp.tracing.store import Store
from memscope_mcp.tracing.stubs import recorder, sandbox
from memscope_mcp.tracing.tally import Tally
from memscope_mcp.tracing.thunks import implementation_of
from memscope_mcp.tracing.trampolines import Built, Trampolines, move_in

logger = logging.getLogger(__name__)

_STATE = struct.Struct("<QQIB3xI36s")  # as in `recorder`; then the server's pid and the hook's name


class _Ready(NamedTuple):
    """A hook that lacks only the jump to it."""

    function: Examined
    built: Built
    hook: Hook


class HookInstaller:
    """Installs and removes hooks. Only the session thread may use it, while it holds `collector.lock`."""

    def __init__(self, attachment: Attachment, caller: Caller) -> None:
        self.attachment = attachment
        self.collector = Collector(attachment.target, self.update_gates, lambda: bool(self.installed))
        self.installed: dict[int, Hook] = {}  # by address, oldest first
        self.next_id = 1
        self._caller = caller
        self._is_windows = attachment.program.convention is WINDOWS
        self._program = attachment.program
        self._target = attachment.target
        self._trampolines = Trampolines(attachment)
        self._guards = guards.Guards(attachment, self._trampolines, self._is_hooked)
        self._guard_sites: dict[int, Site] = {}
        self._sites = Sites(attachment.target, attachment.libraries, attachment.original_code.read)
        self._runtime: Runtime | None = None
        self._rings: Rings | None = None
        attachment.original_code.restore_with(self._without_hooks)

    def convention(self) -> Convention:
        """Return the program's calling convention, or raise why hooks do not work in it."""
        return self._caller.convention_for(self.attachment)

    def survey(self, *, afresh: bool = False) -> None:
        """Find what earlier attachments and other servers have left in the target."""
        if self._trampolines.blocks is None or afresh:
            for trampoline in self._trampolines.survey():
                if trampoline.digest.startswith(guards.MARK):
                    self._guards.placed[trampoline.function] = trampoline
                elif trampoline.function not in self.installed:
                    *_, pid, name = _STATE.unpack(read_prefix(self._target, trampoline.state, 64).ljust(_STATE.size))
                    self._enlist(Hook(self.next_id, name.rstrip(b"\0").decode(errors="ignore"), trampoline, pid))

    def is_installed(self, hook: Hook) -> bool:
        return self.installed.get(hook.address) is hook

    def forget_vanished(self, hooks: Iterable[Hook]) -> None:
        """Remove those of `hooks` whose module was unloaded, or whose jump something else has overwritten."""
        with suppress(MemscopeError):
            vanished = [hook for hook in hooks if not self._trampolines.is_in_place(hook.trampoline)]
            for hook in vanished:
                hook.has_vanished = True
            self.remove(vanished)

    def _without_hooks(self, address: int, present: bytes) -> bytes:
        """Return the bytes that were read at `address` with each of our jumps replaced by what it covers."""
        code = bytearray(present)
        for trampoline in (*self._guards.placed.values(), *(hook.trampoline for hook in self.installed.values())):
            if trampoline.touches(address, len(code)) and self._trampolines.is_in_place(trampoline):
                for patch in trampoline.patches():
                    for at, byte in enumerate(patch.old, patch.address - address):
                        if 0 <= at < len(code):
                            code[at] = byte
        return bytes(code)

    def original_address(self, address: int) -> int:
        """Return where an instruction was before a hook displaced it."""
        return self._trampolines.original_address(address)

    def take_id(self) -> int:
        self.next_id += 1
        return self.next_id - 1

    def refuse_overlap(self, address: int, size: int) -> None:
        """Raise `ALREADY_HOOKED` if a write to these bytes would damage a hook or a guard."""
        self._refuse_hooked(address, size)
        for guard in self._guards.placed.values():
            if guard.touches(address, size) and self._trampolines.is_in_place(guard):
                detail = "Until detach, a jump of ours is there, by which hooks learn that the target enters a sandbox."
                raise MemscopeError(Code.ALREADY_HOOKED, detail)

    def _survey_at(self, address: int, code_map: CodeMap | None) -> None:
        """Survey afresh if a jump here may be another server's hook. That is slow, so once serves a `code_map`."""
        if code_map and code_map.is_surveyed:
            return
        is_known = address in self._guards.placed and self._trampolines.is_in_place(self._guards.placed[address])
        afresh = not is_known and read_prefix(self._target, address, 1) in (b"\xe9", b"\xeb")
        self.survey(afresh=afresh)
        if code_map:
            code_map.is_surveyed = afresh

    def _refuse_hooked(self, address: int, size: int, code_map: CodeMap | None = None) -> None:
        self._survey_at(address, code_map)
        near = [
            hook
            for hook in self.installed.values()
            if hook.trampoline.touches(address, size) or 0 <= address - hook.address < len(hook.moved)
        ]
        self.forget_vanished(near)
        for hook in near:
            if not hook.has_vanished:
                whose = "" if hook.store is not None else f", which the server with pid {hook.owner_pid} put there"
                raise MemscopeError(
                    Code.ALREADY_HOOKED,
                    f"That is already hooked, by '{hook.name}'{whose}. unhookFunction({hook.id}) removes it.",
                )

    def new_ring(self, room: int, largest_record: int) -> Ring:
        self.convention()
        self._rings = self._rings or Rings(self.attachment, self._caller)
        ring = self._rings.new(room, largest_record)
        self.collector.rings.append(ring)
        return ring

    def new_tally(self, room: int) -> Tally:
        assert self._rings  # they came with the first ring
        return Tally(self.attachment.control, self._rings.ledger.new_cell(), room)

    def examine(self, request: Request, address: int) -> Examined:
        """Check that a function can be hooked, or raise why not. Nothing in the target changes."""
        return self._examine(request, address, self._look_afresh())

    def examine_all(
        self, request: Request, addresses: Iterable[int], check: Callable[[], None]
    ) -> list[Examined | MemscopeError]:
        """Like `examine`, but return each function's refusal in its place. `check` raises if the work is to end."""
        code_map = self._look_afresh()
        outcomes: list[Examined | MemscopeError] = []
        claimed: dict[int, int] = {}  # each byte that a patch needs, and the function whose patch that is
        for address in addresses:
            check()
            try:
                examined = self._examine(request, address, code_map)
                self._claim(examined.site, claimed)
                outcomes.append(examined)
            except MemscopeError as error:
                if error.error is Code.TARGET_EXITED:
                    raise
                outcomes.append(error)
        return outcomes

    def _look_afresh(self) -> CodeMap:
        self.convention()
        code_map = CodeMap(self._program)
        self.attachment.libraries.refresh()
        self._sites.refresh()
        return code_map

    def _claim(self, site: Site, claimed: dict[int, int]) -> None:
        """Add a site's bytes to `claimed`, or raise `ALREADY_HOOKED` if another function has one of them."""
        places = list(range(site.address, site.address + len(site.code)))
        if site.pad:
            places += range(site.pad.address, site.pad.address + JUMP_SIZE)
        if other := next(filter(None, map(claimed.get, places)), None):
            detail = f"It shares its first bytes with {self.attachment.libraries.describe(other)}, earlier in the list."
            raise MemscopeError(Code.ALREADY_HOOKED, detail)
        claimed.update(dict.fromkeys(places, site.address))

    def _examine(self, request: Request, asked: int, code_map: CodeMap) -> Examined:
        code_map.check_executable(asked)
        occupant = code_map.checked_occupant(asked)
        self._refuse_hooked(asked, JUMP_SIZE, code_map)
        if (address := implementation_of(self.attachment.libraries.symbols, asked)) != asked:
            code_map.check_executable(address)
            occupant = code_map.occupant(address)
            self._refuse_hooked(address, JUMP_SIZE, code_map)
        if not request.allows_jump and self.attachment.original_code.read(address, 1) == b"\xe9":
            raise MemscopeError(
                Code.ALREADY_HOOKED, "The function begins with a jump: it is a thunk, or hooked already."
            )
        try:
            site = self._sites.examine(address)
            if needs_false_return(site.moved) and self.attachment.control.has_shadow_stack():
                raise unsafe("it begins with a call, which cannot be moved in a process with a shadow stack")
            if site.hazard and not request.intercept_return:
                raise unsafe(f"{site.hazard}; intercept_return = true overrules that")
            if request.intercept_return and not site.is_certain:
                site = site._replace(entry_only=None)
            if site.entry_only and (request.needs_return or request.intercept_return):
                remedy = "" if site.is_certain else "; intercept_return = true overrules that"
                raise unsafe(f"{site.entry_only}, so only its entry can be recorded{remedy}")
        except MemscopeError as error:
            raise self._refusal(address, error) from None
        if request.intercept_return is False:
            site = site._replace(entry_only="that was asked for")
        return Examined(asked, site, occupant)

    def install(
        self, request: Request, functions: list[Examined], ring: Ring, store: Store, tally: Tally | None = None
    ) -> list[Hook]:
        """Patch all of the functions in one stop, and return their hooks; or raise, and patch none.

        It raises if a function or its module has changed since it was examined.
        """
        assert self._rings  # they came with the first ring
        runtime = self._runtime or self._start(self._rings.coverage)
        if not runtime.limitation and not all(function.site.entry_only for function in functions):
            self._rings.coverage.follow_modules()
        try:
            new_guards = self._prepare_for(request, runtime)
        except MemscopeError as error:
            raise self._refusal(functions[0].site.address, error) from None
        try:
            ready = [self._build(request, runtime, function, store, tally) for function in functions]
        finally:
            runtime.announce()  # also after a failure, since the trampolines stay and may serve later
        self._patch(ready, new_guards, ring)
        hooks = [each.hook for each in ready]
        for hook in hooks:
            assert hook.counters
            hook.id = self.next_id
            self.collector.stores[hook.tag] = store
            store.counters.append(hook.counters)
            if not ring.outlives_target or not hook.counters.cell.block.is_shared:
                store.incomplete = NOT_SHARED
            self._enlist(hook)
        return hooks

    def _prepare_for(self, request: Request, runtime: Runtime) -> list[Built] | None:
        """Return the guards that such hooks need, or None if they need none. Raises if there can be no such hooks."""
        if runtime.limitation and request.needs_return:
            raise unsafe(f"{runtime.limitation}, so only entries can be recorded")
        system_calls = runtime.system_calls(request.plan)
        needs_guards = not self._is_windows and bool(system_calls or request.is_timed)
        new_guards = self._build_guards(runtime) if needs_guards else None
        if system_calls and (objection := self.attachment.control.sandbox_objection(system_calls)):
            raise unsafe(f"what it is to record takes system calls, unlike registers alone. {objection}")
        return new_guards

    def _build(
        self, request: Request, runtime: Runtime, function: Examined, store: Store, tally: Tally | None
    ) -> _Ready:
        """Write a function's trampoline, to which nothing leads yet."""
        assert self._rings
        site, makes_system_calls = function.site, bool(runtime.system_calls(request.plan))
        entry_only = site.entry_only or runtime.limitation
        guard = self._guard_routine(runtime, site.address)
        options = recorder.Options(not entry_only, request.any_caller, request.is_timed, makes_system_calls, guard)
        try:
            source = recorder.source(request.plan, runtime.labels, runtime.thread_id, runtime.clock, options)
            built = self._trampolines.build(runtime, source, site)
        except MemscopeError as error:
            raise self._refusal(site.address, error) from None
        tag = secrets.randbits(31) + 1  # not the id, which a straggler of an earlier attachment may carry too
        hook = Hook(0, request.name, built.trampoline, os.getpid(), store, tag, site.code, entry_only)
        hook.thunk = None if function.address == site.address else function.address
        hook.makes_system_calls = makes_system_calls
        hook.tally = tally
        hook.counters = self._rings.ledger.new_counters(built.trampoline.start)
        return _Ready(function, built, hook)

    def _patch(self, ready: list[_Ready], new_guards: list[Built] | None, ring: Ring) -> None:
        """Stop the threads, and have the functions jump to their trampolines if all are still as they were."""
        assert self._runtime
        with self.attachment.writer.stop_threads() as threads:
            code_map = CodeMap(self._program)
            for each in ready:
                self._check_unchanged(each.function, code_map)
            if new_guards is not None:
                self._refuse_changed(new_guards)
                self._guards.put(new_guards, self._runtime.labels["data"] + sandbox.PERMIT, threads)
            for each in ready:
                self._write_state(each.hook, ring)
            move_in(threads, [each.built for each in ready])
            self._connect_all([each.hook for each in ready], threads)

    def _connect_all(self, hooks: list[Hook], threads: Sequence[StoppedThread]) -> None:
        """Write the jumps. If one is refused, take the earlier ones out again, before any thread has run them."""
        for count, hook in enumerate(hooks):
            try:
                self._trampolines.connect(hook.trampoline)
            except MemscopeError:
                for earlier in hooks[:count]:
                    self._guards.take_out(earlier.trampoline, threads)
                raise

    def _check_unchanged(self, function: Examined, code_map: CodeMap) -> None:
        site = function.site
        code_map.check_still(site.address, function.occupant)
        code_map.check_executable(site.address)
        has_pad_changed = site.pad and read_prefix(self._target, site.pad.address, JUMP_SIZE) != site.pad.original
        if has_pad_changed or self.attachment.original_code.read(site.address, len(site.code)) != site.code:
            raise self._refusal(site.address, unsafe("its code has changed meanwhile"))

    def _write_state(self, hook: Hook, ring: Ring) -> None:
        """Tell a hook's code where it is to record and to count."""
        assert hook.counters
        if hook.tally:
            hook.counters.cell.write(ledger.TALLY, hook.tally.cell.address.to_bytes(8, "little"))
        name = hook.name.encode(errors="replace")
        state = _STATE.pack(ring.cell.address, hook.counters.cell.address, hook.tag, 0, hook.owner_pid, name)
        write_exactly(self.attachment, hook.trampoline.state, state)

    def remove(self, hooks: Iterable[Hook], rings: Iterable[Ring] = (), *, is_last: bool = False) -> None:
        """Take hooks and rings out of the target, in one stop of its threads.

        Calls that are under way go on, and their returns are still recorded.
        """
        hooks, rings = list(hooks), list(rings)
        is_alive = self._target.alive()
        if is_alive and (hooks or rings or (is_last and self._guards.are_needed)):
            lifts_guards = self._may_lift_guards(hooks, is_last=is_last)
            with self.attachment.writer.stop_threads() as threads:
                self._target.expect_changes()
                for hook in hooks:
                    self._guards.take_out(hook.trampoline, threads)
                    if hook.store is not None:  # also for the case that another tool's patch still leads here
                        self._shut(hook, True)
                for ring in rings:
                    ring.close()
                if lifts_guards:
                    self._guards.lift(threads)
        leaving = set(hooks)
        still_counting = {hook.tally for hook in self.installed.values() if hook not in leaving}
        for tally in {hook.tally for hook in hooks if hook.tally} - still_counting:
            tally.close()
        for hook in hooks:
            if hook.store is not None and (is_alive or not is_last):  # otherwise a daemon's work has only begun
                hook.store.stop_counting(hook.counters)
            del self.installed[hook.address]
        if rings:
            self.collector.collect()
        for ring in rings:
            self.collector.rings.remove(ring)
            with suppress(MemscopeError):
                ring.free()

    def stop_counting(self) -> None:
        """End the counting in the children of a target that has ended."""
        for store in self.collector.stores.values():
            for counters in list(store.counters):
                store.stop_counting(counters)

    def update_gates(self) -> None:
        """Have the hooks of each full store only count their calls, and the others record them."""
        for hook in () if self.collector.has_stopped else self.installed.values():
            if hook.store is not None and hook.store.is_full != hook.is_shut:
                self._shut(hook, hook.store.is_full)

    def remove_all(self) -> None:
        """Remove this server's hooks and rings, and stop collecting. It never raises."""
        try:
            self.remove(
                [hook for hook in self.installed.values() if hook.store is not None], self.collector.rings, is_last=True
            )
        except MemscopeError as error:
            if error.error is not Code.TARGET_EXITED:
                logger.warning("Hooks stay in the target, where they do no harm. %s", error)
        self.collector.collect()
        self.collector.stop()
        if self._rings:
            self._rings.close()

    def note_call_block(self, block: Span) -> None:
        """Have the calls that the server makes from `block` keep their results."""
        if self._rings:
            self._rings.coverage.cover_call_block(block)

    def _start(self, coverage: Coverage) -> Runtime:
        kind = WindowsRuntime if self._is_windows else LinuxRuntime
        self._runtime = kind(self.attachment, self._caller, self._trampolines.blocks or ())
        self.collector.start(self._runtime, coverage)
        return self._runtime

    def _guard_routine(self, runtime: Runtime, address: int) -> int | None:
        """Return the routine that a hook on this function must call, if it takes the place of a guard."""
        for name in () if self._is_windows else sandbox.GUARDED:
            if self.attachment.libraries.find(name) == address:
                return runtime.labels[f"guard_{name}"]
        return None

    def _build_guards(self, runtime: Runtime) -> list[Built]:
        """Return the guards' trampolines. A program without a shared C library gets none."""
        built = []
        for name in sandbox.GUARDED:
            if address := self.attachment.libraries.find(name):
                try:
                    site = self._guard_site(address)
                    source = sandbox.guard_source(runtime.labels[f"guard_{name}"])
                    built.append(self._trampolines.build(runtime, source, site, guards.MARK))
                except MemscopeError as error:
                    if error.error not in (Code.UNSAFE_PATCH, Code.ALREADY_HOOKED):
                        raise
                    cause = error.detail.rstrip(".")
                    raise unsafe(
                        f"it must learn when the target enters a sandbox, but {name} cannot be patched: {cause}"
                    ) from None
        return built

    def _guard_site(self, address: int) -> Site:
        if not self._is_hooked(address):
            self._refuse_hooked(address, JUMP_SIZE)
        site = self._guard_sites.get(address)
        if not site or self.attachment.original_code.read(address, len(site.code)) != site.code:
            self._sites.refresh()
            site = self._guard_sites[address] = self._sites.examine(address)
        return site

    def _refuse_changed(self, new_guards: list[Built]) -> None:
        for guard in (built.trampoline for built in new_guards):
            if self.attachment.original_code.read(guard.function, JUMP_SIZE) != guard.original:
                raise self._refusal(guard.function, unsafe("its code has changed meanwhile"))

    def _may_lift_guards(self, leaving: list[Hook], *, is_last: bool) -> bool:
        """Return whether neither this attachment nor another server's hook will need the guards."""
        if not self._guards.placed or (self._guards.are_needed and not is_last):
            return False
        self.survey(afresh=True)
        return all(hook in leaving or hook.store is not None for hook in self.installed.values())

    def _is_hooked(self, address: int) -> bool:
        """Return whether a hook of this server is in place there."""
        hook = self.installed.get(address)
        return hook is not None and hook.store is not None and self._trampolines.is_in_place(hook.trampoline)

    def _enlist(self, hook: Hook) -> None:
        self.installed[hook.address] = hook
        self.take_id()

    def _shut(self, hook: Hook, shut: bool) -> None:
        hook.is_shut = shut
        self.attachment.control.write(hook.trampoline.state + recorder.FULL, bytes([shut]))

    def _refusal(self, address: int, error: MemscopeError) -> MemscopeError:
        if error.error not in (Code.UNSAFE_PATCH, Code.INVALID_IMAGE):
            return error
        place = self.attachment.libraries.describe(address)
        return unsafe(f"Cannot hook {place}: {error.detail.rstrip('.')}. Its code is untouched.")
