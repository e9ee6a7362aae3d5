"""Has a thread of the target make one system call, and puts the thread back as it was."""

import errno
import os
import platform
import signal
import time
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.target import MemoryType, Target, target_exited

_GETREGS, _SETREGS, _DETACH, _SYSCALL, _SEIZE, _INTERRUPT = 12, 13, 17, 24, 0x4206, 0x4207
_TRACESYSGOOD = 1
_WAIT_ALL = 0x40000000
_SYSCALL_STOP = signal.SIGTRAP | 0x80
_SYSCALL_INSTRUCTION = b"\x0f\x05"

# Indices into struct user_regs_struct.
_REGISTER_COUNT, _RAX, _ORIG_RAX, _RIP = 27, 10, 15, 16
_ARGUMENT_REGISTERS = (14, 13, 12, 7, 9, 8)  # rdi, rsi, rdx, r10, r8, r9
_WORD = (1 << 64) - 1
_SYS_CLOSE, _SYS_CONNECT = 3, 42  # these take effect even when they fail with EINTR
_ERESTARTNOHAND = 514
_PATIENCE_SECONDS = 5.0


def remote_syscall(libc: Libc, target: Target, number: int, arguments: Sequence[int]) -> int:
    """The call's result. Raises OSError if it failed or could not safely be made."""
    if platform.machine() != "x86_64":
        raise OSError(errno.ENOSYS, "this needs an x86-64 processor")
    instruction = _find_syscall_instruction(target)
    tid = procfs.living_task(target.identity.process.pid)
    _refuse_if_sandboxed(tid)
    # ptrace belongs to the thread that attached. When this one ends, so does its hold, whatever went wrong.
    with ThreadPoolExecutor(1, "ptrace") as tracer:
        result = tracer.submit(_Tracee(libc, target, tid).call, instruction, number, arguments).result()
    if result > _WORD - 4095:
        raise OSError(_WORD + 1 - result, os.strerror(_WORD + 1 - result))
    return result


def _refuse_if_sandboxed(tid: int) -> None:
    """A seccomp filter may kill for an unexpected call. Filters that we run under too, a container's, allow ours."""
    mode, filters = (procfs.status_number(tid, field) for field in ("Seccomp", "Seccomp_filters"))
    own_mode, own_filters = (procfs.status_number(os.getpid(), field) for field in ("Seccomp", "Seccomp_filters"))
    if mode and (mode != own_mode or filters > own_filters):
        raise OSError(errno.EPERM, "the target has a seccomp filter, which might kill it for the system call")


def _find_syscall_instruction(target: Target) -> int:
    """The two bytes will do wherever they lie. The highest code is the loader's or the vDSO, which never unload."""
    code = [region for region in target.regions() if region.executable and region.type is MemoryType.IMAGE]
    for region in reversed(code):
        buffer = bytearray(min(region.end - region.start, 1 << 20))
        if (offset := buffer.find(_SYSCALL_INSTRUCTION, 0, target.read_into(region.start, memoryview(buffer)))) >= 0:
            return region.start + offset
    raise OSError(errno.ENOEXEC, "the target's code has no syscall instruction")


class _Tracee:
    def __init__(self, libc: Libc, target: Target, tid: int) -> None:
        self._libc = libc
        self._target = target
        self._tid = tid
        self._pending_signal = 0

    def call(self, instruction: int, number: int, arguments: Sequence[int]) -> int:
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < give_up:
            self._seize()
            try:
                self._libc.ptrace(_INTERRUPT, self._tid)
                self._wait(give_up)
                self._undo_interruption()
                if not self._target.alive():
                    raise target_exited(self._target.identity.process)
                if not self._pending_signal and (result := self._run(instruction, number, arguments)) is not None:
                    return result
            finally:
                with suppress(ProcessLookupError):
                    self._libc.ptrace(_DETACH, self._tid, self._pending_signal)
        raise OSError(errno.EINTR, "signals kept interrupting the target")

    def _seize(self) -> None:
        try:
            self._libc.ptrace(_SEIZE, self._tid, _TRACESYSGOOD)
        except PermissionError:
            if tracer := procfs.status_number(self._tid, "TracerPid"):
                raise OSError(errno.EPERM, f"a debugger (pid {tracer}) holds the target") from None
            raise

    def _undo_interruption(self) -> None:
        """Our stop makes calls such as epoll_wait fail with EINTR. Have them restart, unless a handler is to run."""
        registers = self._registers()
        if registers[_RAX] == -errno.EINTR & _WORD and registers[_ORIG_RAX] not in (_WORD, _SYS_CLOSE, _SYS_CONNECT):
            registers[_RAX] = -_ERESTARTNOHAND & _WORD
            self._libc.ptrace(_SETREGS, self._tid, registers)

    def _run(self, instruction: int, number: int, arguments: Sequence[int]) -> int | None:
        """None if a signal arrived before the call began; the target must handle that in its own state."""
        saved = self._registers()
        registers = saved[:]
        registers[_RIP], registers[_RAX] = instruction, number
        registers[_ORIG_RAX] = _WORD  # or the kernel would restart the call that the thread was blocked in
        for index, value in zip(_ARGUMENT_REGISTERS, arguments, strict=False):
            registers[index] = value & _WORD
        self._libc.ptrace(_SETREGS, self._tid, registers)
        try:
            syscall_stops = 0
            while syscall_stops < 2:  # entry, then exit
                self._libc.ptrace(_SYSCALL, self._tid)
                syscall_stops += self._wait(None)
                if self._pending_signal:
                    return None
            return self._registers()[_RAX]
        finally:
            with suppress(ProcessLookupError):
                self._libc.ptrace(_SETREGS, self._tid, saved)

    def _registers(self) -> "array[int]":
        registers = array("Q", bytes(8 * _REGISTER_COUNT))
        self._libc.ptrace(_GETREGS, self._tid, registers)
        return registers

    def _wait(self, give_up: float | None) -> bool:
        """Wait for the next stop, and say whether it is at a system call."""
        self._pending_signal = 0
        while not (event := os.waitpid(self._tid, _WAIT_ALL | (os.WNOHANG if give_up else 0)))[0]:
            if give_up and time.monotonic() > give_up:
                raise OSError(errno.ETIMEDOUT, "the target's thread does not stop")
            time.sleep(0.00005)
        status = event[1]
        if not os.WIFSTOPPED(status):
            raise OSError(errno.ESRCH, "the target's thread ended")
        if os.WSTOPSIG(status) == _SYSCALL_STOP:
            return True
        if not status >> 16:  # not a ptrace event, so a signal on its way to the target
            self._pending_signal = os.WSTOPSIG(status)
        return False
