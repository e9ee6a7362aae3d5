"""Searches of a runtime's memory: how long one may take, and for how long its outcome is kept."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, TypeVar

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView

SECONDS = 2
_REST_FACTOR = 20  # a failure stands for this many times as long as the search took
_T = TypeVar("_T")


class TimeLimit:
    """Ends one search. Only its thread's own work counts, so that a busy machine does not fail a sound runtime."""

    def __init__(self, view: TargetView, wanted: str, seconds: int | None = None) -> None:
        self._view = view
        self._wanted = wanted
        self._seconds = seconds or SECONDS
        self._earliest_end = time.monotonic() + self._seconds  # this clock is far cheaper to ask
        self._end_of_work = time.thread_time() + self._seconds

    def check(self) -> None:
        """Raise `TIMEOUT` once the time is up, or the request's own error once that must stop."""
        self._view.check()
        if time.monotonic() >= self._earliest_end and time.thread_time() >= self._end_of_work:
            detail = f"The search for {self._wanted} has found nothing sound within {self._seconds} seconds."
            raise MemscopeError(Code.TIMEOUT, detail, hint="The runtime may be damaged, or of an unknown kind.")

    def over(self, candidates: Iterable[_T]) -> Iterator[_T]:
        """Yield the candidates, with a `check` before each."""
        for candidate in candidates:
            self.check()
            yield candidate


class Search(Generic[_T]):
    """Keeps what a search has found. A failure stands for a while, since every address that is shown asks again."""

    def __init__(self, view: TargetView, find: Callable[[], _T]) -> None:
        self._view = view
        self._find = find
        self._lock = threading.Lock()
        self._found: _T | None = None
        self._failure: MemscopeError | None = None
        self._resting_until = 0.0

    def result(self) -> _T:
        with self._lock:
            if self._found is None:
                if self._failure and time.monotonic() < self._resting_until:
                    raise self._failure.with_traceback(None)
                self._found = self._attempt()
            return self._found

    def _attempt(self) -> _T:
        start = time.monotonic()
        try:
            return self._find()
        except MemscopeError as error:
            self._view.check()  # the end of a request says nothing about the runtime
            if error.error is not Code.INVALID_STATE:  # nor does one that is starting stay so
                self._failure, self._resting_until = error, start + _REST_FACTOR * (time.monotonic() - start)
            raise
