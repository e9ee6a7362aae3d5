"""The server's side of the tracer."""

import errno
import os
import platform
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import memscope_mcp
from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.tracer import guests
from memscope_mcp.backends.linux.tracer.messages import PATIENCE_SECONDS, Errand, Failure, Held
from memscope_mcp.backends.linux.tracer.registers import Registers
from memscope_mcp.formats.seccomp import SystemCall

_START = f"""import sys
sys.path[:] = sys.argv[3:]
from {__package__}.service import main
main(channel=int(sys.argv[1]), server=int(sys.argv[2]))
"""


class _Start(NamedTuple):
    """A tracer that may not be ready yet."""

    starter: "subprocess.Popen[bytes]"  # it ends once it has forked the tracer
    tracer: Connection


class Tracer:
    """Starts the tracer on first use. Its methods raise OSError, and ProcessLookupError for a thread that has ended."""

    def __init__(self) -> None:
        self.pid: int | None = None
        self._own: Connection | None = None
        self._starting: _Start | None = None
        self._holder_of: dict[int, Connection] = {}  # by the id of each thread that we hold
        self._turn = threading.RLock()
        self._holding = threading.RLock()  # a freeze may stop threads too, from its own

    def prepare(self) -> None:
        """Let the tracer start while the caller does other work. A failure is left for the first use to report."""
        with self._turn, suppress(OSError):
            if not self._own and not self._starting:
                self._starting = _start()

    @contextmanager
    def holding(
        self, tids: Sequence[int], patience: float = PATIENCE_SECONDS, *, is_lenient: bool = False
    ) -> Iterator[list[Held]]:
        """Keep those of the threads stopped that still exist. `patience` is for one that another server holds.

        If it `is_lenient`, it does without those that cannot be stopped.
        """
        give_up = time.monotonic() + patience
        is_first_try = True
        while True:
            with self._holding, ExitStack() as holds:
                try:
                    shares = {self._connection(): list(tids)} if is_first_try else self._shares(tids, holds)
                    held: list[Held] = []
                    for tracer, own in shares.items():
                        held += self._hold(tracer, own, holds, is_lenient)
                except (BlockingIOError, BrokenPipeError):
                    if not is_first_try and time.monotonic() >= give_up:
                        raise
                else:
                    yield held
                    return
            time.sleep(0 if is_first_try else 0.02)
            is_first_try = False

    def set_instruction_pointer(self, tid: int, address: int) -> None:
        self._ask(self._holder_of[tid], "set_instruction_pointer", tid, address)

    def floating_registers(self, tid: int) -> bytes:
        return bytes(self._ask(self._holder_of[tid], "floating_registers", tid))

    def sandbox_objection(self, tid: int, calls: Sequence[SystemCall]) -> str | None:
        objection: str | None = self._ask(self._holder_of[tid], "sandbox_objection", tid, calls)
        return objection

    def run_errand(self, tid: int, errand: Errand) -> Registers | Failure:
        outcome: Registers | Failure = self._ask(self._holder_of[tid], "run_errand", tid, errand)
        return outcome

    def _shares(self, tids: Sequence[int], holds: ExitStack) -> dict[Connection, list[int]]:
        """Which tracer to ask for which threads: some are with that of another server."""
        by_tracer: dict[int, list[int]] = {}
        for tid in tids:
            by_tracer.setdefault(procfs.status_number(tid, "TracerPid"), []).append(tid)
        shares: dict[Connection, list[int]] = {}
        for tracer, own in by_tracer.items():
            visit = guests.visit(tracer) if tracer else None
            shares.setdefault(holds.enter_context(closing(visit)) if visit else self._connection(), []).extend(own)
        return shares

    def _hold(self, tracer: Connection, tids: Sequence[int], holds: ExitStack, is_lenient: bool) -> list[Held]:
        held: list[Held] = self._ask(tracer, "hold", tids, is_lenient)
        self._holder_of.update((thread.tid, tracer) for thread in held)
        holds.callback(self._release, tracer, [thread.tid for thread in held])
        return held

    def _release(self, tracer: Connection, tids: Sequence[int]) -> None:
        for tid in tids:
            del self._holder_of[tid]
        with suppress(BrokenPipeError):
            self._ask(tracer, "release", tids)

    def _ask(self, tracer: Connection, request: str, *arguments: object) -> Any:
        with self._turn:
            try:
                tracer.send((request, arguments))
                answer = tracer.recv()
            except (EOFError, OSError):
                if tracer is self._own:
                    self._own = self.pid = None
                raise BrokenPipeError(errno.EPIPE, "the server's tracer process has ended") from None
        if isinstance(answer, OSError):
            raise answer
        return answer

    def _connection(self) -> Connection:
        with self._turn:
            if not self._own:
                starter, tracer = self._starting or _start()
                self._starting = None
                try:
                    self.pid, self._own = tracer.recv(), tracer
                except EOFError:
                    raise BrokenPipeError(errno.EPIPE, "the server's tracer process did not start") from None
                finally:
                    starter.wait()
            return self._own


def _start() -> _Start:
    if platform.machine() != "x86_64":
        raise OSError(errno.ENOSYS, "this needs an x86-64 processor")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        folders = [Path(memscope_mcp.__file__).parents[1], *(Path(folder).absolute() for folder in sys.path)]
        starter = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, str(theirs.fileno()), str(os.getpid()), *folders],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,  # a client waits until the server's streams are closed
            pass_fds=[theirs.fileno()],
            cwd="/",
            start_new_session=True,
        )
        return _Start(starter, Connection(ours.detach()))
