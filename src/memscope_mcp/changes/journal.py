"""The writes that were made to one run of a program, each with the bytes that it replaced."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from time import time_ns

from memscope_mcp.changes.change import Change, Kind, Origin
from memscope_mcp.changes.journal_file import Contents
from memscope_mcp.changes.journal_folder import JournalFiles
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.settings import Limit
from memscope_mcp.target.spans import Span, overlapping

logger = logging.getLogger(__name__)

_ENTRY_COST = 256


class Journal:
    """The changes that can be undone. Past its limit it drops the oldest, and counts them. Any thread may use it.

    Once it is given files, it keeps on disk all that it has, so that the next attachment to the process can undo it.
    """

    def __init__(self, limit: Limit, read: Callable[[int, int], bytes]) -> None:
        self.limit = limit
        self.dropped = 0
        self.newest_id = 0
        self.writing = threading.RLock()  # so that a freeze cannot come between a write and its record
        self._read = read
        self._changes: OrderedDict[int, Change] = OrderedDict()
        self._size = 0
        self._files: JournalFiles | None = None
        self._lock = threading.Lock()

    def open(self, files: JournalFiles) -> None:
        self._files = files
        self.inherit()

    def inherit(self) -> None:
        """Take what other attachments have left, unless we have changes, among which theirs could not be ordered."""
        with self._lock:
            if not (files := self._files) or self._changes:
                return
            left = files.take_over(lambda change: self._read(change.address, len(change.old)) != change.old)
            if not left:
                return
            for change in left.changes:
                self._changes[self.newest_id + change.id] = change._replace(id=self.newest_id + change.id)
                self._size += _cost(change)
            self.newest_id = max(self._changes, default=self.newest_id)
            self.dropped += left.dropped
            if files.is_writable:
                with suppress(OSError):  # the first write will say so
                    files.rewrite(self._contents())

    def close(self) -> None:
        with self._lock:
            files, self._files = self._files, None
            if files:
                files.release(keep=bool(self._changes or self.dropped))

    def elsewhere(self) -> dict[int, int]:
        """Count the changes to the process that are not ours, by the pid of their running server, or else 0."""
        with self._lock:
            return self._files.elsewhere() if self._files else {}

    def record(self, kind: Kind, address: int, old: bytes, new: bytes, origin: Origin | None = None) -> Change:
        """Record a write that is about to be made; `forget` it if it fails.

        Raises `STORAGE_FAILED` if the record cannot be put on disk.
        """
        with self._lock:
            change = Change(self.newest_id + 1, kind, address, old, new, origin, time_ns())
            if _cost(change) > self.limit.value:
                self._store(None)
                self._note_removal(change, is_dropped=True)
            else:
                self._store(change)
                self._changes[change.id] = change
                self._size += _cost(change)
            self.newest_id = change.id
            while self._size > self.limit.value:
                oldest = self._changes.popitem(last=False)[1]
                self._size -= _cost(oldest)
                self._note_removal(oldest, is_dropped=True)
            return change

    def changes(self) -> list[Change]:
        """Return all changes, oldest first."""
        with self._lock:
            return list(self._changes.values())

    def touched_since(self, change_id: int, address: int, size: int, ignored: Kind | None = None) -> bool:
        """Return whether a change after the one with this id has written to any of these bytes."""
        with self._lock:
            newer: Iterator[Change] = takewhile(lambda row: row.id > change_id, reversed(self._changes.values()))
            return any(change.overlaps(address, size) for change in newer if change.kind is not ignored)

    def forget(self, change: Change) -> None:
        with self._lock:
            if self._changes.pop(change.id, None):
                self._size -= _cost(change)
                self._note_removal(change, is_dropped=False)

    def forget_within(self, spans: Sequence[Span]) -> None:
        """Forget the changes that begin in one of these spans, which must rise."""
        for change in self.changes() if spans else ():
            if any(overlapping(spans, Span(change.address, change.address + 1))):
                self.forget(change)

    def _store(self, change: Change | None) -> None:
        if not (files := self._files):
            return
        try:
            if files.needs_rewrite(self._size):
                files.rewrite(self._contents())
            if change:
                files.add(change)
        except OSError as error:
            raise MemscopeError(
                Code.STORAGE_FAILED,
                f"Nothing was written, since the journal that would undo it cannot be kept in {files.folder}: "
                f"{error.strerror}. Make room there, or set MEMSCOPE_HOME to a folder that can be written.",
            ) from None

    def _note_removal(self, change: Change, *, is_dropped: bool) -> None:
        self.dropped += is_dropped
        try:
            if self._files:
                self._files.remove(change, is_dropped=is_dropped)
        except OSError as error:  # an undo must work on a full disk too
            logger.warning("The journal on disk keeps a change too many. %s", error)

    def _contents(self) -> Contents:
        return Contents(list(self._changes.values()), self.dropped)


def note_on_other_servers(counts: dict[int, int]) -> str:
    """Word what `Journal.elsewhere` gives."""
    notes = [
        f"Another server (pid {pid}) is attached too, and has made {count} changes. Undo them there, or here once it "
        "has detached or ended."
        if pid
        else f"A server that has gone has left {count} more changes. Attach again to list and undo them."
        for pid, count in counts.items()
    ]
    return " ".join(notes)


def _cost(change: Change) -> int:
    return _ENTRY_COST + len(change.old) + len(change.new)
