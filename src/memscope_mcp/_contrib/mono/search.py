"""Keeps what a search of the runtime's memory has found."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

from memscope_mcp.errors import Code, MemscopeError

_Found = TypeVar("_Found")
_REST_FACTOR = 20  # after a failure, times its cost


class Search(Generic[_Found]):
    """A failure stands for a while: every frame and every address asks again, but a runtime that is starting grows."""

    def __init__(self, find: Callable[[], _Found]) -> None:
        self._find = find
        self._found: _Found | None = None
        self._failure: MemscopeError | None = None
        self._resting_until = 0.0

    def result(self) -> _Found:
        if self._found is not None:
            return self._found
        if self._failure and time.monotonic() < self._resting_until:
            raise self._failure.with_traceback(None)
        started = time.monotonic()
        try:
            self._found = found = self._find()
        except MemscopeError as error:
            if error.error not in (Code.TIMEOUT, Code.CANCELLED):
                self._failure, self._resting_until = error, started + _REST_FACTOR * (time.monotonic() - started)
            raise
        return found
