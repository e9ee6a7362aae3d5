"""The searches in one loaded library, each of which is made when its result is first wanted."""

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from memscope_mcp._contrib.il2cpp.classes import Classes
from memscope_mcp._contrib.il2cpp.heap import Heap
from memscope_mcp._contrib.il2cpp.layout import BuildFinder
from memscope_mcp._contrib.il2cpp.methods import Methods
from memscope_mcp._contrib.il2cpp.tables import LibraryData
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import Module, TargetView

_RETRY_AFTER = 20  # times as long as the attempt that failed
_T = TypeVar("_T")


class Search(Generic[_T]):
    """Keeps what a search has found. A failure is kept for a while, since every address that is shown asks again."""

    def __init__(self, view: TargetView, find: Callable[[], _T]) -> None:
        self._view = view
        self._find = find
        self._lock = threading.Lock()
        self._found: _T | None = None
        self._failure: tuple[float, MemscopeError] | None = None

    def result(self) -> _T:
        with self._lock:
            if self._found is None:
                if self._failure and time.monotonic() < self._failure[0]:
                    raise self._failure[1].with_traceback(None)
                self._found = self._attempt()
            return self._found

    def _attempt(self) -> _T:
        start = time.monotonic()
        try:
            return self._find()
        except MemscopeError as error:
            self._view.check()
            if error.error is not Code.INVALID_STATE:
                self._failure = start + _RETRY_AFTER * (time.monotonic() - start), error
            raise


class Library:
    def __init__(self, view: TargetView, module: Module) -> None:
        self.module = module
        self._view = view
        self.classes = Search(view, lambda: Classes(view, BuildFinder(view, module).find()))
        self.methods = Search(view, lambda: Methods(view, self.classes.result()))
        self.heap = Search(view, self._heap)

    def _heap(self) -> Heap:
        build = self.classes.result().build
        known = build.slots.static_data.at(self._view.read, build.string)  # the collector holds static fields too
        if heap := Heap.found_in(self._view, LibraryData(self._view, self.module), known):
            return heap
        detail = f"The heap of the IL2CPP in {self.module.name} is not laid out as that of Boehm's collector 7 or 8."
        raise MemscopeError(Code.UNSUPPORTED_TARGET, detail)
