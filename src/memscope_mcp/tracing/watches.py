"""Watches: hardware watchpoints, whose hits gather by instruction until they are read."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.analysis.accesses import Accesses
from memscope_mcp.analysis.listing import Listing
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.code import TargetCode
from memscope_mcp.program.names.symbols import Symbols
from memscope_mcp.target.control import MAX_WATCHED_INSTRUCTIONS, WATCHPOINTS, Access, Watchpoint
from memscope_mcp.tracing.event_stacks.sizes import copy_size
from memscope_mcp.tracing.installer import HookInstaller
from memscope_mcp.values.types import Scalar

if TYPE_CHECKING:
    from memscope_mcp.tracing.event_stacks.hits import StackHits
    from memscope_mcp.tracing.event_stacks.reader import EventStack, StackReader
    from memscope_mcp.tracing.following import Following

logger = logging.getLogger(__name__)

_UNKNOWN = "The instruction is not known: the thread came to `after` by a jump or a return, or its code has gone."


class _Waiting(NamedTuple):
    """An instruction's row that has not been read yet."""

    moment: int  # of its newest hit
    row: dict[str, Any]


@dataclass
class Watch:
    watched: range
    reads: bool
    type: Scalar
    point: Watchpoint
    name: str | None  # of the field, if its type is known
    stacks: StackHits | None = None
    following: Following | None = None  # for a field of an object that a garbage collector may move
    stopped: str | None = None  # why it could not follow
    is_armed: bool = True
    dropped: int = 0
    waiting: dict[Hashable, _Waiting] = field(default_factory=dict)  # by the instruction and its callers


class _Decoders(NamedTuple):
    """What explains one watch's hits in one state of the target's code."""

    code: TargetCode
    finder: Accesses
    listing: Listing

    @classmethod
    def of(cls, watch: Watch, symbols: Symbols) -> _Decoders:
        code = TargetCode(symbols)
        return cls(code, Accesses(code, watch.watched, reads=watch.reads), Listing(code))


class Watches:
    """An attachment's watches. Their ids and those of hooks are one series. A stopped watch can still be read."""

    def __init__(self, installer: HookInstaller, stack_reader: Callable[[], StackReader]) -> None:
        self.by_id: dict[int, Watch] = {}
        self._installer = installer
        self._stack_reader = stack_reader
        self._attachment = installer.attachment

    def start(self, address: int, kind: Scalar, *, reads: bool, callers: int = 0, name: str | None = None) -> int:
        """Arm a watch on a value of this type, and return its id. Its rows get up to this many callers."""
        control = self._attachment.control
        if address % kind.size:
            largest = address & -address
            raise MemscopeError(
                Code.INVALID_ARGUMENT,
                f"The processor watches {kind.size} bytes only at a multiple of {kind.size}, which "
                f"{hex_address(address)} is not. Watch its first {largest} instead; any access to those counts.",
            )
        self._attachment.program.read(address, kind.size)
        armed = [number for number, watch in self.by_id.items() if watch.is_armed]
        if len(armed) == WATCHPOINTS:
            detail = f"The processor has {WATCHPOINTS} watchpoints, and {', '.join(map(str, armed))} use them."
            raise MemscopeError(Code.LIMIT_EXCEEDED, detail, hint="stopEvents(id) frees one.")
        watched = range(address, address + kind.size)
        if callers:
            self._stack_reader().refresh()  # now, as the target may not survive the first hit
        point = control.watch(watched, self._attachment.libraries, reads=reads, stack_size=copy_size(callers))
        number = self._installer.take_id()
        self.by_id[number] = watch = Watch(watched, reads, kind, point, name)
        self._add_stacks(watch, callers)
        return number

    def follow(self, number: int, following: Following) -> None:
        """Have a watch go with its object, or stop once that has moved."""
        watch = self.by_id[number]
        watch.following = following
        following.keep_calling(partial(self._keep_up, watch), self._installer.collector.lock)

    def read(self, number: int, limit: int) -> dict[str, Any]:
        """Take up to `limit` rows, those of the busiest instructions first, and return `readEvents`' reply."""
        watch = self.by_id[number]
        self._collect(watch)
        busiest = sorted(watch.waiting, key=lambda place: -watch.waiting[place].row["count"])[:limit]
        rows = [watch.waiting.pop(place).row for place in busiest]
        dropped, watch.dropped = watch.dropped, 0
        is_active = watch.is_armed and watch.point.is_armed
        reply = {"rows": rows, "dropped": dropped, "pending": len(watch.waiting), "active": is_active}
        return reply | {"moves": watch.following.moves, "stopped": watch.stopped} if watch.following else reply

    def awaits_rows(self, number: int) -> bool:
        """Return whether a watch has no row to read, but may yet get one."""
        watch = self.by_id[number]
        self._collect(watch)
        return not watch.waiting and watch.is_armed and watch.point.is_armed and self._attachment.target.alive()

    def stop(self, number: int) -> None:
        if (watch := self.by_id[number]).is_armed:
            _disarm(watch)
            self._collect(watch)  # while the code can still be read

    def stop_all(self) -> None:
        for number, watch in self.by_id.items():
            if watch.stacks:
                watch.stacks.stop()
            if watch.following:
                watch.following.end()
            try:
                self.stop(number)
            except MemscopeError as error:
                logger.warning("A watchpoint may stay armed until its next hit, which does no harm. %s", error)

    def _keep_up(self, watch: Watch) -> None:
        """Take the hits that are surely those of the watch's object, and arm it anew if that has moved."""
        assert watch.following
        try:
            self._collect(watch)
            if watch.following.is_in_place():
                return
            watch.point.close()
            if watch.stacks:
                watch.stacks.stop()
            self._collect(watch)
            watch.following.move_on()
            watch.watched = range(watch.following.address, watch.following.address + watch.type.size)
            self._arm(watch, watch.stacks.callers if watch.stacks else 0)
        except MemscopeError as error:
            watch.stopped = error.detail
            with suppress(MemscopeError):
                _disarm(watch)

    def _arm(self, watch: Watch, callers: int) -> None:
        attachment = self._attachment
        size = copy_size(callers)
        watch.point = attachment.control.watch(watch.watched, attachment.libraries, reads=watch.reads, stack_size=size)
        self._add_stacks(watch, callers)

    def _add_stacks(self, watch: Watch, callers: int) -> None:
        if callers:
            from memscope_mcp.tracing.event_stacks.hits import StackHits

            watch.stacks = StackHits(watch.point, watch.watched, self._stack_reader(), callers)

    def _collect(self, watch: Watch) -> None:
        if watch.stacks:
            self._collect_with_stacks(watch, watch.stacks)
            return
        accesses, dropped = watch.point.take()
        watch.dropped += dropped
        if not accesses or _drops_strays(watch, accesses):
            return
        with suppress(MemscopeError):
            self._attachment.libraries.refresh()
        decoders = _Decoders.of(watch, self._attachment.libraries.symbols)
        for access in accesses:
            self._add(watch, access, self._row(watch, access, decoders))

    def _collect_with_stacks(self, watch: Watch, stacks: StackHits) -> None:
        hits, dropped = stacks.take()
        watch.dropped += dropped
        if hits and _drops_strays(watch, [access for access, _ in hits]):
            hits = []
        programs = {stack.program for _, stack in hits}
        decoders = {program: _Decoders.of(watch, program.symbols) for program in programs}
        for access, stack in hits:
            self._add(watch, access, self._row(watch, access, decoders[stack.program], stack))
        self._stack_reader().close_files()

    def _add(self, watch: Watch, access: Access, row: dict[str, Any]) -> None:
        instruction = row.get("address") or -access.next_instruction  # negative, to keep the unknown ones apart
        place = (instruction, "incomplete" in row, *row.get("stack", ()))
        if place not in watch.waiting and len(watch.waiting) >= MAX_WATCHED_INSTRUCTIONS:
            watch.dropped += access.total
            return
        newest = _Waiting(access.moment, row)
        if before := watch.waiting.get(place):
            if before.moment > access.moment:
                newest = before
            newest.row["count"] = before.row["count"] + access.total
        watch.waiting[place] = newest

    def _row(
        self, watch: Watch, access: Access, decoders: _Decoders, stack: EventStack | None = None
    ) -> dict[str, Any]:
        code, finder, listing = decoders
        value, is_later = access.value, access.value_is_later
        ran = range(access.next_instruction, access.next_instruction)  # as long as no instruction is known
        row: dict[str, Any] = {"after": code.symbols.describe(access.next_instruction), "note": _UNKNOWN}
        with suppress(MemscopeError):
            if instruction := finder.instruction(access):
                address = self._installer.original_address(instruction.ip)
                row = {"address": address, "at": code.symbols.describe(address), "text": listing.text(instruction)}
                ran = range(address, address + instruction.len)
                if stored := finder.stored_value(instruction, access):
                    value, is_later = stored, False
        if stack and watch.stacks:
            row["stack"], problem = stack.callers(watch.stacks.callers, ran)
            if problem:
                row["incomplete"] = [problem]
        decoded = watch.type.layout.unpack(value)[0] if len(value) == watch.type.size else None
        state = {"value": decoded, "value_is_later": is_later or None, "tid": access.tid, "registers": access.registers}
        return {**row, "count": access.total, "field": watch.name, **state}


def _disarm(watch: Watch) -> None:
    if watch.following:
        watch.following.end()
    watch.point.close()
    watch.is_armed = False
    if watch.stacks:
        watch.stacks.stop()


def _drops_strays(watch: Watch, accesses: list[Access]) -> bool:
    """Count the hits as dropped if the object has left since the last ones, for they may be another object's."""
    if not watch.following or watch.following.is_in_place():
        return False
    watch.dropped += sum(access.total for access in accesses)
    return True
