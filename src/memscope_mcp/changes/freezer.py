"""Keeps rewriting values, on a thread of its own."""

from __future__ import annotations

import threading
import time
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from memscope_mcp.changes.change import Change
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import as_invalid_address

if TYPE_CHECKING:
    from memscope_mcp.changes.freeze import Freeze
    from memscope_mcp.changes.lifetime import Lifetime
    from memscope_mcp.program.collectors import Tenancy

MAX_FREEZES = 256
_PERIOD_SECONDS = 0.01
_REST_FACTOR = 4  # slow rounds take a fifth of the time at most
_LIFETIMES_KEPT = 4096
_STOPS_TOLD = 3


class Freezer:
    """The freezes of one attachment. Its thread holds no lease: it is stopped before the attachment closes."""

    def __init__(self) -> None:
        self.freezes: list[Freeze] = []
        self._lifetimes: OrderedDict[int, Lifetime | Tenancy] = OrderedDict()  # by change; they outlast freezes
        self._telling = threading.Lock()
        self._lock = threading.Lock()
        self._is_running = False

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the thread from writing. Hold this to use any method but `take_news` and `stop_all`."""
        with self._lock:
            yield

    def add(self, writer: Writer, freeze: Freeze) -> None:
        """Start a freeze in the place of any that it overlaps. Raises `INVALID_ADDRESS` if its object has gone."""
        with as_invalid_address():
            address = freeze.locate(writer.program)
        kept = [
            other
            for other in self.freezes
            if other.expression != freeze.expression and not other.contests(address, freeze)
        ]
        if len(kept) >= MAX_FREEZES:
            kept = [other for other in kept if not other.stopped]
        if len(kept) >= MAX_FREEZES:
            raise MemscopeError(Code.LIMIT_EXCEEDED, f"At most {MAX_FREEZES} values can be frozen at once.")
        writer.check_writable(address, len(freeze.data))
        self._apply(writer, freeze, [])
        if freeze.stopped:
            raise MemscopeError(Code.INVALID_ADDRESS, f"{freeze.stopped} Nothing was frozen.")
        self.freezes = [*kept, freeze]
        if not self._is_running:
            self._is_running = True
            threading.Thread(target=self._run, args=(writer,), name="freezer", daemon=True).start()

    def remove(self, freezes: list[Freeze]) -> None:
        self.freezes = [freeze for freeze in self.freezes if freeze not in freezes]

    def behind(self, changes: list[Change]) -> list[Freeze]:
        """Return the freezes that made any of these changes."""
        ids = {change.id for change in changes}
        found = []
        for freeze in self.freezes:
            if any(place.change_id in ids for place in freeze.places.values()):
                found.append(freeze)
        return found

    def lifetime_of(self, change: Change) -> Lifetime | Tenancy | None:
        """Return what watches the object that a freeze made this change to."""
        return self._lifetimes.get(change.id)

    def apply_all(self, writer: Writer) -> dict[int, bytes]:
        """Give each freeze one turn, and return the changes that are being kept in place: their masks, by id."""
        applied: list[Freeze] = []
        for freeze in reversed(self.freezes):
            try:
                self._apply(writer, freeze, applied)
                freeze.problem = None
            except MemscopeError as error:
                freeze.problem = error.detail
            if not freeze.stopped and not freeze.problem:
                applied.append(freeze)
        return {freeze.place.change_id: freeze.mask for freeze in applied if freeze.place}

    def take_news(self) -> str | None:
        """Return a note on the freezes that have stopped since the last time. Any thread may ask, without waiting."""
        news = []
        with self._telling:
            for freeze in self.freezes:
                if (reason := freeze.stopped) and not freeze.told:
                    freeze.told = True
                    news.append(f"The freeze of {freeze.path} has stopped. {reason}")
        if len(news) > _STOPS_TOLD:
            news[_STOPS_TOLD:] = [f"So have {len(news) - _STOPS_TOLD} more; listFreezes() says why."]
        return " ".join(news) or None

    def stop_all(self) -> None:
        """Remove every freeze. Once this returns, the thread writes no more."""
        with self.paused():
            self.freezes = []

    def _apply(self, writer: Writer, freeze: Freeze, rivals: list[Freeze]) -> None:
        freeze.apply(writer, rivals)
        if place := freeze.place:
            self._lifetimes[place.change_id] = place.lifetime
            self._lifetimes.move_to_end(place.change_id)
            if len(self._lifetimes) > _LIFETIMES_KEPT:
                self._lifetimes.popitem(last=False)

    def _run(self, writer: Writer) -> None:
        rest = _PERIOD_SECONDS
        while True:
            time.sleep(rest)
            with self._lock:
                started = time.monotonic()
                if not self.freezes or not writer.program.memory.alive():
                    self._is_running = False
                    return
                self.apply_all(writer)
            rest = max(_PERIOD_SECONDS, _REST_FACTOR * (time.monotonic() - started))
