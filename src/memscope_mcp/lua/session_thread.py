"""The one thread that runs Lua, plugins and all that changes the session, in order."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any, TypeVar

_Result = TypeVar("_Result")
_STACK_SIZE = 16 << 20  # Lua and Python can call each other 200 levels deep
_IDLE_SECONDS = 0.2  # a client that has its next call ready sends it sooner


class SessionThread:
    """Unlike an executor's, it can be given up: a thread that is stuck in C cannot be stopped, only left behind."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._current: Future[Any] | None = None
        self._idle_job: Callable[[], object] | None = None
        self.replace()

    def submit(self, job: Callable[[], _Result]) -> Future[_Result]:
        future: Future[_Result] = Future()
        self._jobs.put((future, job))
        return future

    def run_when_idle(self, job: Callable[[], object]) -> None:
        """Run a job in the first pause between the others. It must be called from one of those."""
        self._idle_job = job

    def answer_early(self, error: Exception) -> None:
        """Fail the present job for whoever waits for it, although it is still running."""
        if future := self._current:
            with suppress(InvalidStateError):
                future.set_exception(error)

    def replace(self) -> None:
        """Let a new thread take the next job."""
        usual = threading.stack_size(_STACK_SIZE)
        self._thread = threading.Thread(target=self._work, name="session", daemon=True)
        self._thread.start()
        threading.stack_size(usual)

    def _next_job(self) -> tuple[Future[Any], Callable[[], Any]]:
        if not (idle_job := self._idle_job):
            return self._jobs.get()
        try:
            return self._jobs.get(timeout=_IDLE_SECONDS)
        except queue.Empty:
            self._idle_job = None
            return Future(), idle_job

    def _work(self) -> None:
        while self._thread is threading.current_thread():
            future, job = self._next_job()
            if future.set_running_or_notify_cancel():
                self._current = future
                with suppress(InvalidStateError):  # it was answered early
                    try:
                        result = job()
                    except BaseException as error:  # noqa: BLE001 - it belongs to whoever waits
                        future.set_exception(error)
                    else:
                        future.set_result(result)
