"""Puts back what journalled writes replaced."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from memscope_mcp.changes.change import Change, with_bits
from memscope_mcp.changes.lifetime import FREED, Lifetime
from memscope_mcp.changes.origin import origin_of
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.heaps.finder import BlockFinder
from memscope_mcp.program.collectors import LEFT, Tenancy, can_move, while_stopped
from memscope_mcp.program.pages import describe_page
from memscope_mcp.target.memory import PAGE_SIZE, read_prefix


class Conflict(NamedTuple):
    change: Change
    now: bytes
    reason: str


class Undo:
    """`guard` raises for a place that must not be written now, and `restore` writes a change's old bytes.
    `lifetime_of` gives what watches the object of a freeze's change.

    A change leaves the journal once it is undone, or once the target has rewritten or freed its place. Others can be
    retried.
    """

    def __init__(
        self,
        writer: Writer,
        guard: Callable[[Change], None],
        restore: Callable[[Change], None],
        lifetime_of: Callable[[Change], Lifetime | Tenancy | None],
    ) -> None:
        self.restored = 0
        self.conflicts: list[Conflict] = []
        self._writer = writer
        self._program = writer.program
        self._journal = writer.journal
        self._guard = guard
        self._restore = restore
        self._lifetime_of = lifetime_of
        self._blocks = BlockFinder(writer.program)
        self._rewritten: dict[int, dict[tuple[int, int], Change]] = {}  # by page

    def run(self, changes: Sequence[Change], frozen: Mapping[int, bytes], check: Callable[[], None]) -> None:
        """Undo the changes, newest first. What the target wrote over one whose id is in `frozen` is no conflict."""
        self._program.loaded.expect_changes()
        for change in reversed(changes):
            check()
            now = read_prefix(self._program.memory, change.address, len(change.new))
            if (mask := frozen.get(change.id)) and len(now) == len(mask):  # the other bits are the target's
                change = change._replace(old=with_bits(now, change.old, mask))
            try:
                self._undo(change, change.new[: len(now)] if change.id in frozen else now)
            except MemscopeError as error:
                if error.error is Code.TARGET_EXITED:
                    raise
                self.conflicts.append(Conflict(change, now, error.detail))

    def _undo(self, change: Change, now: bytes) -> None:
        if self._journal.touched_since(change.id, change.address, len(change.new)):
            raise MemscopeError(Code.INVALID_STATE, "A later change to this place must be undone first.")
        self._guard(change)
        attempt = partial(self._try_to_restore, change, now)
        is_movable = can_move(self._program, change.address) and not self._ending_of(change)
        if reason := while_stopped(self._program, self._writer.stop_threads, attempt) if is_movable else attempt():
            self.conflicts.append(Conflict(change, now, reason))
            for page in _pages(change):
                self._rewritten.setdefault(page, {})[change.address, len(change.new)] = change
        else:
            self.restored += 1
        self._journal.forget(change)

    def _try_to_restore(self, change: Change, now: bytes) -> str | None:
        if not (reason := self._reason_to_leave(change, now)):
            self._restore(change)
        return reason

    def _ending_of(self, change: Change) -> str | None:
        """Return how a change's object has ended. Where objects move, one that nobody has watched counts as gone."""
        if lifetime := self._lifetime_of(change) or self._writer.tenancies.get(change.id):
            return None if lifetime.is_alive() else lifetime.ending
        return LEFT if can_move(self._program, change.address) else None

    def _reason_to_leave(self, change: Change, now: bytes) -> str | None:
        """Return why the old bytes must not be put back, or None if they may."""
        if change.origin and not change.origin.is_same_as(origin_of(self._program, change.address)):
            return f"It was made in {change.origin.name}, which has been unloaded since."
        if len(change.old) < len(change.new):
            return "Its old bytes could not be read."
        if len(now) < len(change.new):
            return f"It cannot be read any more: {describe_page(self._program.memory, change.address + len(now))}."
        if ending := self._ending_of(change) or (FREED if self._blocks.is_free(change.address) else None):
            return f"It is left alone, since {ending}."
        # Under a later change that the target has rewritten, the right bytes are only a coincidence.
        later: list[Change] = []
        for page in _pages(change):
            later += self._rewritten.get(page, {}).values()
        if now != change.new or any(other.overlaps(change.address, len(now)) for other in later):
            return "The target has rewritten it."
        return None


def _pages(change: Change) -> range:
    return range(change.address // PAGE_SIZE, (change.address + len(change.new) - 1) // PAGE_SIZE + 1)
