"""Starts threads in the target. Only `pthread_create` makes one that can use the C library."""

import errno
import os
import signal
import struct
import time
from contextlib import suppress
from functools import lru_cache

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.borrow import WAY_BACK, WRITES, Borrower, Errand, UnfinishedError
from memscope_mcp.backends.linux.tracee import Registers, is_blocked
from memscope_mcp.errors import MemscopeError
from memscope_mcp.target import Control, Libraries, Target, read_prefix
from memscope_mcp.x64.assembler import Program, assemble

_BLOCK_SIZE = 0x40000
_LAYOUT = {"done": 0x1000, "entry": 0x1040, "thread": 0x1048, "old_mask": 0x1050, "vectors": 0x2000}
_NEEDED = ("pthread_create", "pthread_self", "pthread_detach", "sem_post", "__errno_location")
_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGTRAP, signal.SIGSYS)
_GLIBC_SIGNALS = (32, 33)
# The new thread inherits this, and so takes no signal that was meant for one of the program's.
_BLOCKED = (1 << 64) - 1 - sum(1 << number - 1 for number in (*_FAULTS, *_GLIBC_SIGNALS))

_SOURCE = f"""
start:                          ; on the borrowed thread, with the arguments of rt_sigprocmask in place
    syscall
    cld
    mov r12, rsp
    lea rsp, [top]
    mov eax, 0xE7               ; x87, SSE, AVX and AVX-512
    xor edx, edx
    xsave64 [vectors]
    call [__errno_location]
    mov r13, rax
    mov r14d, [r13]
    lea rdi, [thread]
    xor esi, esi
    lea rdx, [body]
    xor ecx, ecx
    call [pthread_create]
    mov ebx, eax
    mov [r13], r14d
    mov eax, 0xE7
    xor edx, edx
    xrstor64 [vectors]
    mov rsp, r12
    mov eax, 14                 ; rt_sigprocmask(SIG_SETMASK, &old_mask)
    mov edi, 2
    lea rsi, [old_mask]
    xor edx, edx
    mov r10d, 8
    syscall
end:
{WAY_BACK}
body:                           ; on the new thread
    push rbx
    call [pthread_self]
    mov rdi, rax
    call [pthread_detach]
    call [entry]
    pop rbx
    lea rdi, [done]
    jmp [sem_post]              ; a jump, so that the thread is out of our code when the flag is set
    align 8
blocked:
    dq {_BLOCKED}
"""


@lru_cache(4)
def _program(functions: str) -> Program:
    return assemble(_SOURCE + functions, 0, {**_LAYOUT, "top": _BLOCK_SIZE})


class LaunchedThread:
    def __init__(self, target: Target, block: int, idle: list[int]) -> None:
        self._target = target
        self._block = block
        self._idle = idle
        self._ended = False

    def wait(self, seconds: float) -> bool:
        give_up, pause = time.monotonic() + seconds, 0.0
        while not self._ended:
            self._ended = any(read_prefix(self._target, self._block + _LAYOUT["done"], 4))
            if self._ended or time.monotonic() >= give_up:
                break
            time.sleep(pause)
            pause = min(pause * 1.2 + 0.00001, 0.005)
        return self._ended

    def close(self) -> None:
        if self._ended:
            self._idle.append(self._block)


class Launcher:
    """`pthread_create` takes the allocator's and the loader's locks, so a thread is borrowed for it only while it
    waits for something or runs the program's own code."""

    def __init__(self, target: Target, control: Control, borrower: Borrower) -> None:
        self._target = target
        self._control = control
        self._borrower = borrower
        self._idle: list[int] = []

    def start(self, entry: int, libraries: Libraries) -> LaunchedThread:
        """Raises OSError."""
        functions = "".join(f"{name}:\ndq {libraries.function(name)}\n" for name in _NEEDED)
        if (stat := procfs.stat(procfs.living_task(self._target.identity.process.pid))) and stat.state == "T":
            raise OSError(errno.EAGAIN, "the target is stopped; let it continue first")
        block = self._idle.pop() if self._idle else self._control.allocate(_BLOCK_SIZE, executable=True)
        code, offsets = _program(functions)
        labels = {name: block + offsets[name] for name in ("blocked", "old_mask", "end")}
        self._control.write(block, code.ljust(_LAYOUT["entry"], b"\0") + struct.pack("<Q", entry))

        def suits(registers: Registers) -> bool:
            is_idle = is_blocked(registers) and registers["orig_rax"] not in WRITES
            return bool(registers["fs_base"]) and (is_idle or libraries.is_program_code(registers["rip"]))

        block_signals = {"rax": 14, "rdi": 0, "rsi": labels["blocked"], "rdx": labels["old_mask"], "r10": 8}
        try:
            if failure := self._borrower.run(Errand(block, labels["end"], block_signals, suits))["rbx"]:
                raise OSError(failure, f"pthread_create failed: {os.strerror(failure)}")
        except UnfinishedError:
            return LaunchedThread(self._target, block, [])  # it may yet start; the block is never used again
        except OSError:
            self._idle.append(block)
            raise
        return LaunchedThread(self._target, block, self._idle)

    def close(self) -> None:
        while self._idle:
            with suppress(MemscopeError):
                self._control.free(self._idle.pop())
