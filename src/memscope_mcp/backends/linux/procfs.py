"""What `/proc` says of a process. Each reader answers None or nothing for one that has gone or is closed to us."""

import os
import re
import threading
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from memscope_mcp.target.process import Process, Thread, ThreadState

_COMM_LENGTH, _LONGEST_LINE = 15, 4096
_WINE = re.compile(r"wine(64)?([-.][a-z]+)?")
_KERNEL_THREAD = 0x200000
_STATES = {"R": ThreadState.RUNNING, "D": ThreadState.UNINTERRUPTIBLE} | dict.fromkeys("Tt", ThreadState.STOPPED)


class Stat(NamedTuple):
    comm: bytes
    state: str
    parent_pid: int
    kernel_thread: bool
    priority: int
    threads: int
    started: int
    processor: int  # on which it last ran

    @property
    def exited(self) -> bool:
        # A main thread that ends before the others is a zombie in a living process.
        return self.state in "ZX" and self.threads <= 1


def read_file(pid: int | str, name: str) -> bytes | None:
    try:
        # Every write reads the map, and a `Path` and a buffer would make it a sixth slower.
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:  # noqa: PTH123
            return file.readall()
    except OSError:
        return None


def _read_line(path: str) -> bytes | None:
    """Read a file of one line in three system calls, where `read_file` takes seven."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return os.read(descriptor, _LONGEST_LINE)
        finally:
            os.close(descriptor)
    except OSError:
        return None


def numbered_entries(folder: str) -> list[int]:
    try:
        return sorted(map(int, filter(str.isdigit, os.listdir(folder))))  # noqa: PTH208 - a stopped target waits for it
    except OSError:
        return []


def stat(pid: int) -> Stat | None:
    # The file one level up adds the times of all threads, and so takes the longer the more there are.
    if not (text := _read_line(f"/proc/{pid}/task/{pid}/stat")):
        return None
    # The name may hold any character, so only the last parenthesis is sure to end it.
    head, _, tail = text.rpartition(b") ")
    fields = tail.split()
    return Stat(
        comm=head.partition(b"(")[2],
        state=fields[0].decode(),
        parent_pid=int(fields[1]),
        kernel_thread=bool(int(fields[6]) & _KERNEL_THREAD),
        priority=int(fields[15]),
        threads=int(fields[17]),
        started=int(fields[19]),
        processor=int(fields[36]),
    )


def status_words(pid: int, field: str) -> list[bytes]:
    """Return the words of one line of `status`, or none if there is no such line."""
    _, found, rest = (read_file(pid, "status") or b"").rpartition(f"\n{field}:".encode())
    return rest.partition(b"\n")[0].split() if found else []


def status_number(pid: int, field: str) -> int:
    """Return the number in one line of `status`, or 0 if there is no such line."""
    return int(words[0]) if (words := status_words(pid, field)) else 0


def has_capability(number: int) -> bool:
    """Return whether the calling thread has a capability. Root in a container lacks most, and others may have some."""
    words = status_words(threading.get_native_id(), "CapEff")
    return bool(words and int(words[0], 16) >> number & 1)


def own_id(tid: int) -> int:
    """Return the id by which a thread knows itself, which differs inside a container."""
    return int(words[-1]) if (words := status_words(tid, "NSpid")) else tid


def tasks(pid: int) -> list[int]:
    return numbered_entries(f"/proc/{pid}/task")


def threads(pid: int) -> list[Thread]:
    return [
        Thread(tid, found.priority, found.comm.decode(errors="replace"), _STATES.get(found.state, ThreadState.WAITING))
        for tid in tasks(pid)
        if (found := stat(tid)) and found.state not in "ZX"
    ]


def is_uninterruptible(tid: int) -> bool:
    return (found := stat(tid)) is not None and found.state == "D"


def is_our_tracer(pid: int) -> bool:
    """Return whether a process is the tracer of this server or of another."""
    return any(f"{__package__}.tracer".encode() in word for word in arguments(pid))


def living_task(pid: int) -> int:
    """Return a thread through which the process's memory can be reached: the main one unless that has ended."""
    return pid if _is_living(pid) else next(filter(_is_living, tasks(pid)), pid)


def _is_living(tid: int) -> bool:
    return (found := stat(tid)) is not None and found.state not in "ZX"


def link(pid: int, name: str) -> str | None:
    try:
        return str(Path(f"/proc/{pid}/{name}").readlink()).removesuffix(" (deleted)")
    except OSError:
        return None


def arguments(pid: int) -> list[bytes]:
    text = (read_file(pid, "cmdline") or b"").rstrip(b"\0")
    return text.split(b"\0") if text else []


def windows_program(pid: int) -> str | None:
    """Return the program that a process runs under Wine, as it was named at its start, or None."""
    if _WINE.fullmatch((link(pid, "exe") or "").rpartition("/")[2]) and (first := arguments(pid)[:1]):
        program = os.fsdecode(first[0])
        return None if _WINE.fullmatch(program.rpartition("/")[2]) else program
    return None


def program_path(pid: int) -> str | None:
    """Return the path of the executable, which under Wine is the Windows program's."""
    if not (program := windows_program(pid)):
        return link(pid, "exe")
    from memscope_mcp.backends.linux.maps import parse_maps  # the tracer's start need not wait for the file formats

    paths = (mapping.file_path for mapping in parse_maps(read_file(pid, "maps") or b""))
    name = f"/{PureWindowsPath(program).name.casefold()}"
    return next((path for path in paths if path.casefold().endswith((name, f"{name}.exe"))), program)


def process(pid: int) -> Process | None:
    if not (found := stat(pid)) or found.exited:
        return None
    task = living_task(pid) if found.state in "ZX" else pid
    path = link(task, "exe")
    image_name = path.rpartition("/")[2] if path else None
    name = found.comm
    if image_name and _WINE.fullmatch(image_name) and (program := windows_program(task)):
        name = os.fsencode(PureWindowsPath(program).name)
    elif len(name) == _COMM_LENGTH:
        # The kernel cut it; the whole name is that of the executable, of a link to it, or of a script.
        candidates = [os.fsencode(image_name or ""), *(part.rpartition(b"/")[2] for part in arguments(task)[:3])]
        name = next((whole for whole in candidates if whole.startswith(name)), name)
    return Process(pid, os.fsdecode(name), found.parent_pid, found.threads, image_name)
