"""The token through which long work learns that it must stop, and tells how far it is."""

import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import StrEnum
from typing import NamedTuple


class Stop(StrEnum):
    CANCELLED = "cancelled"
    TARGET_CHANGED = "target_changed"
    TIMEOUT = "timeout"


class Progress(NamedTuple):
    done: float
    total: float | None
    message: str


class Token:
    """Joins cancellation, a deadline and the retirement of a lease. Any thread may use it."""

    def __init__(self, *, wants_progress: bool = False) -> None:
        self.wants_progress = wants_progress
        self.progress: Progress | None = None
        self.deadline = math.inf
        self._cancelled = False
        self._keeps_progress = False
        self._retired: threading.Event | None = None
        self._parent: Token | None = None

    def child(self, seconds: float, retired: threading.Event | None = None, *, keeps_progress: bool = False) -> "Token":
        """A token that stops with this one, after `seconds`, or when `retired` is set."""
        child = Token(wants_progress=self.wants_progress)
        child.deadline = min(self.deadline, time.monotonic() + seconds)
        child._retired = retired
        child._parent = self
        child._keeps_progress = keeps_progress
        return child

    def cancel(self) -> None:
        self._cancelled = True

    def stop_reason(self) -> Stop | None:
        if self._cancelled:
            return Stop.CANCELLED
        if self._parent and (reason := self._parent.stop_reason()):
            return reason
        if self._retired and self._retired.is_set():
            return Stop.TARGET_CHANGED
        return Stop.TIMEOUT if time.monotonic() >= self.deadline else None

    def report(self, progress: Progress) -> None:
        """Leave `progress` in the nearest token that keeps it, which the outermost always does."""
        if self._parent and not self._keeps_progress:
            self._parent.report(progress)
        else:
            self.progress = progress


# For a plugin's source, which is asked from deep inside jobs that pass no token down.
CURRENT: ContextVar[Token | None] = ContextVar("token", default=None)


@contextmanager
def working_for(token: Token) -> Iterator[None]:
    """Make a token this thread's `CURRENT` one."""
    earlier = CURRENT.set(token)
    try:
        yield
    finally:
        CURRENT.reset(earlier)
