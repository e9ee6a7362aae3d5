"""Keeps rewriting values, on a thread of its own."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.session.debug_session import DebugSession
from memscope_mcp.session.journal import Change, Kind
from memscope_mcp.session.lease import Lease
from memscope_mcp.target import read_prefix

MAX_FREEZES = 256
_PERIOD_SECONDS = 0.01
_REST_FACTOR = 4  # slow rounds take a fifth of the time at most
_PLACES_KEPT = 1024


class _Place(NamedTuple):
    change_id: int
    seen: int  # the journal's newest id at the last visit


@dataclass(eq=False)
class Freeze:
    expression: str | int
    type_name: str
    value: Any
    data: bytes
    address: int | None = None  # where the expression last led
    problem: str | None = None
    rewrites: int = 0
    places: dict[int, _Place] = field(default_factory=dict)  # by address, the longest unvisited first

    def apply(self, lease: Lease, rivals: Sequence["Freeze"] = ()) -> None:
        """The journal gets the first write to a place, and the first after any other write of ours to it."""
        journal, size = lease.attachment.journal, len(self.data)
        self.address = None
        self.address = address = lease.resolve(self.expression).value
        if any(rival.overlaps(address, size) for rival in rivals):
            raise MemscopeError(Code.INVALID_STATE, "A newer freeze leads to the same place.")
        with journal.writing:
            seen, place = journal.newest_id, self.places.get(address)
            if not place or journal.touched_since(place.seen, address, size):
                seen = lease.write(address, self.data, kind=Kind.FREEZE)
                place = _Place(seen, seen)
            elif read_prefix(lease.target, address, size) != self.data:
                lease.write(address, self.data, kind=None)
                self.rewrites += 1
        self.places.pop(address, None)
        self.places[address] = place._replace(seen=seen)
        if len(self.places) > _PLACES_KEPT:
            del self.places[next(iter(self.places))]

    def overlaps(self, address: int, size: int) -> bool:
        return self.address is not None and -len(self.data) < self.address - address < size


class Freezer:
    """The freezes of one attachment. Its thread holds no lease: it is stopped before the attachment closes."""

    def __init__(self, session: DebugSession, lease: Lease) -> None:
        self.freezes: list[Freeze] = []
        self._session = session
        self._target = lease.target
        self._lock = threading.Lock()
        self._is_running = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """The other methods need this."""
        with self._lock:
            yield

    def add(self, lease: Lease, freeze: Freeze) -> None:
        """It takes the place of any that it overlaps."""
        address = lease.resolve(freeze.expression).value
        kept = [
            other
            for other in self.freezes
            if other.expression != freeze.expression and not other.overlaps(address, len(freeze.data))
        ]
        if len(kept) >= MAX_FREEZES:
            raise MemscopeError(Code.LIMIT_EXCEEDED, f"At most {MAX_FREEZES} values can be frozen at once.")
        freeze.apply(lease)
        self.freezes = [*kept, freeze]
        if not self._is_running:
            self._is_running = True
            threading.Thread(target=self._run, name="freezer", daemon=True).start()

    def remove(self, freezes: list[Freeze]) -> None:
        self.freezes = [freeze for freeze in self.freezes if freeze not in freezes]

    def behind(self, changes: list[Change]) -> list[Freeze]:
        ids = {change.id for change in changes}
        return [freeze for freeze in self.freezes if any(row.change_id in ids for row in freeze.places.values())]

    def apply_all(self, lease: Lease) -> set[int]:
        """Gives the ids of the changes that are being kept in place just now."""
        applied: list[Freeze] = []
        for freeze in reversed(self.freezes):
            try:
                freeze.apply(lease, applied)
                freeze.problem = None
                applied.append(freeze)
            except MemscopeError as error:
                freeze.problem = error.detail
        return {freeze.places[freeze.address].change_id for freeze in applied if freeze.address}

    def close(self) -> None:
        with self.paused():
            self.freezes = []

    def _run(self) -> None:
        rest = _PERIOD_SECONDS
        while True:
            time.sleep(rest)
            with self._lock:
                started, lease = time.monotonic(), self._session.current
                if not self.freezes or not lease or lease.target is not self._target or not self._target.alive():
                    self._is_running = False
                    return
                self.apply_all(lease)
            rest = max(_PERIOD_SECONDS, _REST_FACTOR * (time.monotonic() - started))


class Freezing:
    """The freezer of whichever process is attached."""

    def __init__(self, session: DebugSession) -> None:
        self._session = session
        self._current: Freezer | None = None

    @contextmanager
    def use(self) -> Iterator[tuple[Freezer, Lease]]:
        with self._session.lease() as lease:
            self._current = freezer = self._current or Freezer(self._session, lease)
            lease.attachment.at_close("freezes", self.close)
            with freezer.paused():
                lease.check_alive()
                yield freezer, lease

    def close(self) -> None:
        freezer, self._current = self._current, None
        if freezer:
            freezer.close()
