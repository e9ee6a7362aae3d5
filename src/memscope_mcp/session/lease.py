"""Keeps one generation of an attachment from ending while someone works on it."""

import threading
from collections.abc import Callable
from typing import Any, Self

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.session.attachment import Attachment


class Lease:
    """One generation of an attachment, which all who work on it hold with `with`.

    An attach, a detach or a refresh retires it: that sets `retired`, which stops scans, and waits for the holders.
    """

    def __init__(self, attachment: Attachment, generation: int) -> None:
        self.attachment = attachment
        self.program = attachment.program
        self.generation = generation
        self.retired = threading.Event()
        self.peekers: dict[str, Callable[[int], Any]] = {}  # Lua's quick reads by type, which end with the lease
        self._holders: list[int] = []
        self._changed = threading.Condition()

    def __enter__(self) -> Self:
        with self._changed:
            if self.retired.is_set():
                raise MemscopeError(Code.TARGET_CHANGED, "The attachment is being replaced or refreshed. Try again.")
            self._holders.append(threading.get_ident())
        self.program.memory.expect_changes()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._holders.remove(threading.get_ident())
            self._changed.notify_all()

    @property
    def holder_count(self) -> int:
        return len(self._holders)

    def retire(self) -> None:
        """Refuse new holders, tell the present ones to stop, and wait until they have."""
        with self._changed:
            if threading.get_ident() in self._holders:
                raise MemscopeError(Code.TARGET_CHANGED, "Release the lease before attaching, detaching or refreshing.")
            self.retired.set()
            self._changed.wait_for(lambda: not self._holders)
