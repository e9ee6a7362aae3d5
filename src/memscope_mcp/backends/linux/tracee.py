"""One thread of the target under ptrace."""

import errno
import os
import platform
import signal
import struct
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.target import Target, read_prefix

PATIENCE_SECONDS = 5.0
WORD = (1 << 64) - 1

_GETREGS, _SETREGS, _DETACH, _SYSCALL, _SEIZE, _INTERRUPT, _GET_RSEQ = 12, 13, 17, 24, 0x4206, 0x4207, 0x420F
_GETFPREGS = 14
_TRACESYSGOOD = 1
_WAIT_ALL = 0x40000000
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_REGISTERS = (  # struct user_regs_struct
    *("r15", "r14", "r13", "r12", "rbp", "rbx", "r11", "r10", "r9", "r8", "rax", "rcx", "rdx", "rsi", "rdi"),
    *("orig_rax", "rip", "cs", "rflags", "rsp", "ss", "fs_base", "gs_base", "ds", "es", "fs", "gs"),
)
_SYS_CLOSE, _SYS_CONNECT = 3, 42  # these take effect even when they fail with EINTR
_SYS_RESTART_SYSCALL = 219
_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK = (-code & WORD for code in (512, 513, 514, 516))
_SYSCALL_SIZE = 2

Registers = dict[str, int]


@contextmanager
def tracer_thread() -> Iterator[ThreadPoolExecutor]:
    """ptrace belongs to the thread that attached. When this one ends, so does its hold, whatever went wrong."""
    if platform.machine() != "x86_64":
        raise OSError(errno.ENOSYS, "this needs an x86-64 processor")
    with ThreadPoolExecutor(1, "ptrace") as tracer:
        yield tracer


def is_blocked(registers: Registers) -> bool:
    """Whether the thread was asleep in a system call, which the kernel will start again."""
    restarts = (_ERESTARTSYS, _ERESTARTNOINTR, _ERESTARTNOHAND, _ERESTART_RESTARTBLOCK)
    return registers["orig_rax"] != WORD and registers["rax"] in restarts


def as_resumed(registers: Registers) -> Registers:
    """The registers with which the kernel would let the thread go on."""
    if not is_blocked(registers):
        return registers
    number = _SYS_RESTART_SYSCALL if registers["rax"] == _ERESTART_RESTARTBLOCK else registers["orig_rax"]
    return {**registers, "rax": number, "rip": registers["rip"] - _SYSCALL_SIZE}


class Tracee:
    """Creating one attaches to the thread and asks it to stop. Use it on a tracer thread only."""

    def __init__(self, libc: Libc, tid: int) -> None:
        self.tid = tid
        self.pending_signal = 0  # on its way to the target, which gets it when the thread goes on
        self._libc = libc
        try:
            libc.ptrace(_SEIZE, tid, _TRACESYSGOOD)
        except PermissionError:
            if (stat := procfs.stat(tid)) is None or stat.state in "ZX":
                raise ProcessLookupError(errno.ESRCH, "the target's thread ended") from None
            if tracer := procfs.status_number(tid, "TracerPid"):
                raise OSError(errno.EPERM, f"a debugger (pid {tracer}) holds the target") from None
            raise
        self.interrupt()

    def interrupt(self) -> None:
        self._libc.ptrace(_INTERRUPT, self.tid)

    def halt(self, give_up: float) -> Registers:
        """Waits for the stop, which makes calls such as epoll_wait fail with EINTR. Those are set to restart."""
        self.wait(give_up)
        registers = self.registers()
        if registers["rax"] == -errno.EINTR & WORD and registers["orig_rax"] not in (WORD, _SYS_CLOSE, _SYS_CONNECT):
            registers["rax"] = _ERESTARTNOHAND  # unless a signal handler is to run
            self.set_registers(registers)
        return registers

    def wait(self, give_up: float) -> bool:
        """Waits for the next stop, and says whether it is at a system call."""
        # WNOWAIT leaves a signal with the thread, so that it is not lost if the server is killed now.
        flags = os.WSTOPPED | os.WEXITED | os.WNOHANG | os.WNOWAIT | _WAIT_ALL
        pause = 0.0
        while not (event := os.waitid(os.P_PID, self.tid, flags)):
            if time.monotonic() > give_up:
                raise OSError(errno.ETIMEDOUT, f"the target's thread {self.tid} does not stop")
            if pause > 0.001 and (stat := procfs.stat(self.tid)) and stat.state == "Z":
                break  # a main thread that ends before the others is not reported
            time.sleep(pause)
            pause = min(pause * 1.5 + 0.00001, 0.005)
        if not event or event.si_code not in (os.CLD_TRAPPED, os.CLD_STOPPED):
            raise ProcessLookupError(errno.ESRCH, "the target's thread ended")
        self.pending_signal = 0 if event.si_status >> 8 or event.si_status == _SYSCALL_STOP else event.si_status
        return event.si_status == _SYSCALL_STOP

    def run_to_system_call(self) -> None:
        self._libc.ptrace(_SYSCALL, self.tid, self.pending_signal)
        self.pending_signal = 0

    def release(self) -> None:
        with suppress(ProcessLookupError):
            self._libc.ptrace(_DETACH, self.tid, self.pending_signal)

    def registers(self) -> Registers:
        words = array("Q", bytes(8 * len(_REGISTERS)))
        self._libc.ptrace(_GETREGS, self.tid, words)
        return dict(zip(_REGISTERS, words, strict=True))

    def floating_registers(self) -> bytes:
        self._libc.ptrace(_GETFPREGS, self.tid, area := array("B", bytes(512)))
        return area.tobytes()

    def set_registers(self, registers: Registers) -> None:
        self._libc.ptrace(_SETREGS, self.tid, array("Q", (registers[name] & WORD for name in _REGISTERS)))

    def outside_critical_section(self, target: Target, registers: Registers) -> Registers:
        """The kernel aborts an interrupted restartable sequence, but not if we lead the thread away."""
        configuration = array("Q", bytes(24))
        with suppress(OSError, struct.error):  # no rseq, or no section in progress
            self._libc.ptrace(_GET_RSEQ, self.tid, configuration, address=24)
            (section,) = struct.unpack("<8xQ", read_prefix(target, configuration[0], 16))
            start, size, abort = struct.unpack("<8xQQQ", read_prefix(target, section, 32))
            if start <= registers["rip"] < start + size:
                return {**registers, "rip": abort}
        return registers
