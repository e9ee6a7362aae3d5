"""Lists and opens Linux processes."""

import os
import shlex
from contextlib import ExitStack, suppress
from pathlib import Path

from memscope_mcp.arch.architecture import Architecture
from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.backends.linux.perf_permission import perf_restriction
from memscope_mcp.backends.linux.process_arch import AT_RANDOM, auxiliary_values, program_arch, unix_arch
from memscope_mcp.backends.linux.target import LinuxTarget
from memscope_mcp.backends.linux.tracer.client import Tracer
from memscope_mcp.backends.routines import cpu_ticks
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.formats.core_notes import image_of
from memscope_mcp.target.host import ENVIRONMENT_LIMIT
from memscope_mcp.target.process import Identity, Process, Service, Thread, no_such_process
from memscope_mcp.target.target import OpenTarget

_YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")
_CAP_DAC_OVERRIDE, _CAP_SYS_PTRACE = 1, 19


class LinuxHost:
    platform = "linux"
    thread_handles = None
    cpu_ticks = staticmethod(cpu_ticks)

    def __init__(self) -> None:
        self._libc = Libc()
        self._tracer = Tracer()

    def processes(self) -> list[Process]:
        return [process for pid in procfs.numbered_entries("/proc") if (process := procfs.process(pid))]

    def process(self, pid: int) -> Process | None:
        # /proc answers for the id of any thread, which would be a second name for a refused process.
        return procfs.process(pid) if procfs.status_number(pid, "Tgid") == pid else None

    def start_time(self, pid: int) -> int | None:
        return stat.started if (stat := procfs.stat(pid)) and not stat.exited else None

    def process_space(self) -> str:
        return f"{os.uname().nodename} {procfs.link(os.getpid(), 'ns/pid')}"

    def image_path(self, pid: int) -> str | None:
        return procfs.program_path(procfs.living_task(pid))

    def arch(self, pid: int) -> Architecture | None:
        return program_arch(procfs.living_task(pid))

    def command_line(self, pid: int) -> str | None:
        return shlex.join(map(os.fsdecode, procfs.arguments(procfs.living_task(pid)))) or None

    def current_directory(self, pid: int) -> str | None:
        return procfs.link(procfs.living_task(pid), "cwd")

    def being_debugged(self, pid: int) -> bool | None:
        return bool(procfs.status_number(procfs.living_task(pid), "TracerPid"))

    def is_critical(self, pid: int) -> bool | None:
        return pid == 1

    def is_helper(self, pid: int) -> bool:
        return pid == self._tracer.pid

    def environment(self, pid: int) -> str | None:
        block = procfs.read_file(procfs.living_task(pid), "environ")
        return None if block is None else os.fsdecode((block.rstrip(b"\0") + b"\0\0")[:ENVIRONMENT_LIMIT])

    def threads(self, pid: int) -> list[Thread]:
        return procfs.threads(pid)

    def restriction(self) -> str | None:
        may_trace = procfs.has_capability(_CAP_SYS_PTRACE)
        if remedy := _yama_remedy(_YAMA_SCOPE, is_privileged=may_trace):
            return remedy
        # The files in /proc/PID belong to that process's user, so the right to trace it does not suffice.
        may_open_all = may_trace and procfs.has_capability(_CAP_DAC_OVERRIDE)
        return None if may_open_all else "Only your own processes can be attached."

    def watch_restriction(self) -> str | None:
        return perf_restriction()

    def services(self) -> list[Service]:
        return []

    def open(self, pid: int, *, writable: bool) -> OpenTarget:
        if not (stat := procfs.stat(pid)) or not (process := self.process(pid)):
            raise no_such_process(pid)
        if stat.kernel_thread:
            raise MemscopeError(Code.UNSUPPORTED_TARGET, f"{process.name} (pid {pid}) is a kernel thread.")
        task = procfs.living_task(pid)
        try:
            arch = unix_arch(task)
            memory = os.open(f"/proc/{task}/mem", os.O_RDWR if writable else os.O_RDONLY)
        except MemscopeError as error:
            raise _unsupported(process, error.detail) from None
        except PermissionError:
            raise access_denied(process) from None
        except (FileNotFoundError, ProcessLookupError):
            raise no_such_process(pid) from None
        # Name it again: only now is it tied to one run of one program.
        now, process = procfs.stat(pid), procfs.process(pid)
        if not now or not process or now.started != stat.started:
            os.close(memory)
            raise no_such_process(pid)
        identity = Identity(process, procfs.program_path(task), stat.started, _image_of(task, memory, arch))
        target = LinuxTarget(self._libc, self._tracer, identity, arch, memory, writable=writable)
        with ExitStack() as on_failure:
            on_failure.callback(target.close)
            if target.platform == "windows":
                target.modules()  # which refuses a program of another width than its process
            on_failure.pop_all()
        return target


def _image_of(task: int, memory: int, arch: Architecture) -> str:
    """Return text that changes with an `exec`. That keeps the pid, but gives the program 16 new random bytes."""
    vector = procfs.read_file(task, "auxv") or b""
    with suppress(OSError, KeyError):
        return image_of(vector, os.pread(memory, 16, auxiliary_values(vector, arch)[AT_RANDOM]))
    return image_of(vector, b"")


def _unsupported(process: Process, kind: str) -> MemscopeError:
    detail = f"{process.name} (pid {process.pid}) is {kind}; x64 and x86 are supported."
    return MemscopeError(Code.UNSUPPORTED_TARGET, detail)


def access_denied(process: Process, scope_file: Path = _YAMA_SCOPE) -> MemscopeError:
    return MemscopeError(
        Code.ACCESS_DENIED,
        f"Linux refuses access to {process.name} (pid {process.pid}). Run the server as that process's user, which "
        "will not do if it is privileged or not dumpable, or with CAP_SYS_PTRACE and CAP_DAC_OVERRIDE (as root; in a "
        f"container, with --cap-add SYS_PTRACE). {_yama_remedy(scope_file)}".strip(),
    )


def _yama_remedy(scope_file: Path, *, is_privileged: bool = False) -> str:
    try:
        scope = scope_file.read_text().strip()
    except OSError:
        return ""
    if scope == "3":
        return "kernel.yama.ptrace_scope is 3, which forbids all inspection until it is lowered and Linux restarts."
    if scope == "0" or is_privileged:
        return ""
    remedy = "`sudo sysctl kernel.yama.ptrace_scope=0` opens them"
    return f"kernel.yama.ptrace_scope is {scope}, which closes even your own processes; {remedy}."
