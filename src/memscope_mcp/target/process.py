"""Records that describe a process and its parts."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target.crash import Incident


@dataclass(frozen=True, slots=True)
class Module:
    name: str
    base: int
    size: int
    path: str

    def __hash__(self) -> int:
        return self.base  # every address that is named looks its module up several times

    @property
    def end_exclusive(self) -> int:
        return self.base + self.size

    @property
    def normalized_name(self) -> str:
        return self.name.casefold()


class ThreadState(StrEnum):
    RUNNING = "running"  # or ready to run
    WAITING = "waiting"
    UNINTERRUPTIBLE = "uninterruptible"  # Linux's state D
    STOPPED = "stopped"  # suspended, or stopped by a signal or a debugger


class Thread(NamedTuple):
    tid: int
    priority: int
    name: str = ""
    state: ThreadState | None = None  # if the system says


class Process(NamedTuple):
    pid: int
    name: str
    parent_pid: int
    threads: int
    image_name: str | None = (
        None  # Linux: the executable's file name, which a script or a renamed process does not show
    )

    def row(self) -> dict[str, Any]:
        return {"pid": self.pid, "name": self.name, "parent_pid": self.parent_pid, "threads": self.threads}

    @property
    def names(self) -> set[str]:
        """The case-folded names that the process answers to."""
        return {self.name.casefold(), (self.image_name or self.name).casefold()}


class Service(NamedTuple):
    name: str
    display_name: str
    pid: int
    state: str


class Identity(NamedTuple):
    """One run of a program. The pid alone is not enough, since the system gives it out again."""

    process: Process
    path: str | None
    started: int  # in the system's own unit
    image: str = "0"  # letters and digits that change when a Linux process replaces its program by `exec`


class Dump(NamedTuple):
    path: Path
    notes: list[str]  # on what it lacks
    read_table: Callable[[int, int], bytes]  # reads memory, or else the loader's tables as a module's file has them
    code_views: dict[int, bytes]  # by base, the records that name the PDBs of modules whose headers it lacks
    wow64_bases: set[int]  # those of a 32-bit program's 64-bit modules, which their headers may not be there to show
    incident: Incident | None = None


class SocketEnd(NamedTuple):
    address: str
    port: int


class Socket(NamedTuple):
    family: str  # IPv4 or IPv6
    local: SocketEnd | None
    remote: SocketEnd | None


def target_exited(process: Process) -> MemscopeError:
    return MemscopeError(
        Code.TARGET_EXITED,
        f"The target {process.name} (pid {process.pid}) has exited or become another program. Attach again.",
    )


def no_such_process(pid: int) -> MemscopeError:
    return MemscopeError(Code.PROCESS_NOT_FOUND, f"No running process has the id {pid}.")
