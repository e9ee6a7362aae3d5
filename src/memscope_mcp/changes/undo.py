"""Puts back what journalled writes replaced."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from memscope_mcp.changes.change import Change, with_bits
from memscope_mcp.changes.journal import Journal
from memscope_mcp.changes.lifetime import FREED
from memscope_mcp.changes.origin import origin_of
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.heaps.finder import BlockFinder
from memscope_mcp.program.pages import describe_page
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import PAGE_SIZE, read_prefix


class Conflict(NamedTuple):
    change: Change
    now: bytes
    reason: str


class Undo:
    """`guard` raises for a place that must not be written now, and `restore` writes a change's old bytes.
    `ending_of` says how the object of a change is known to have ended.

    A change leaves the journal once it is undone, or once the target has rewritten or freed its place. Others can be
    retried.
    """

    def __init__(
        self,
        program: Program,
        journal: Journal,
        guard: Callable[[Change], None],
        restore: Callable[[Change], None],
        ending_of: Callable[[Change], str | None],
    ) -> None:
        self.restored = 0
        self.conflicts: list[Conflict] = []
        self._program = program
        self._journal = journal
        self._guard = guard
        self._restore = restore
        self._ending_of = ending_of
        self._blocks = BlockFinder(program)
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
        if reason := self._reason_to_leave(change, now):
            self.conflicts.append(Conflict(change, now, reason))
            for page in _pages(change):
                self._rewritten.setdefault(page, {})[change.address, len(change.new)] = change
        else:
            self._restore(change)
            self.restored += 1
        self._journal.forget(change)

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
