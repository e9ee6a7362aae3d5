"""Has a thread of the target run a little of our code, and puts the thread back as it was.

The thread's registers are first pushed on its own stack, and our code ends by popping them. So if the server is
killed halfway, the thread finds its own way back.
"""

import errno
import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.backends.linux.tracee import PATIENCE_SECONDS, WORD, Registers, Tracee, as_resumed, tracer_thread
from memscope_mcp.errors import MemscopeError
from memscope_mcp.formats.elf import ElfImage
from memscope_mcp.formats.image import Image
from memscope_mcp.target import PAGE_SIZE, Target, read_prefix, reader_at, target_exited
from memscope_mcp.x64.assembler import assemble

_SAVED = ("rax", "rbx", "rcx", "rdx", "rsi", "rdi", "rbp", *(f"r{number}" for number in range(8, 16)))
_RED_ZONE = 128
_ARGUMENT_REGISTERS = ("rdi", "rsi", "rdx", "r10", "r8", "r9")
_FLAGS_OF_RECEIVES = {45: 4, 47: 3}  # recvfrom and recvmsg: which argument has them

WRITES = (1, 20, 40, 44, 46, 275, 307)  # write, writev, sendfile, sendto, sendmsg, splice, sendmmsg
WAY_BACK = "\n".join([*(f"pop {name}" for name in _SAVED), "popfq", f"ret {_RED_ZONE}"])


class Errand(NamedTuple):
    """Code whose last system call returns to `end`, where `WAY_BACK` follows."""

    entry: int
    end: int
    registers: Registers
    suits: Callable[[Registers], bool] = lambda _: True


class UnfinishedError(OSError):
    """The thread is still in our code, and will return from it unaided."""


class Borrower:
    def __init__(self, libc: Libc, target: Target, write: Callable[[int, bytes], int]) -> None:
        self._libc = libc
        self._target = target
        self._write = write
        self._system_call_site: int | None = None

    def system_call(self, number: int, *arguments: int) -> int:
        """The call's result. Raises OSError if it failed or could not safely be made."""
        site = self._site()
        registers = {"rax": number, **dict(zip(_ARGUMENT_REGISTERS, arguments, strict=False))}
        result = self.run(Errand(site, site + 2, registers))["rax"]
        if result > WORD - 4095:
            raise OSError(WORD + 1 - result, os.strerror(WORD + 1 - result))
        return result

    def run(self, errand: Errand) -> Registers:
        """The registers at the errand's end. Threads are tried until one stops at a place that suits it."""
        give_up = time.monotonic() + PATIENCE_SECONDS
        with tracer_thread() as tracer:
            while time.monotonic() < give_up:
                for tid in self._candidates():
                    with suppress(ProcessLookupError):
                        if result := tracer.submit(self._attempt, tid, errand, give_up).result():
                            return result
                time.sleep(0.0002)
        raise OSError(errno.EBUSY, "no thread of the target came to a place where it can safely be borrowed")

    def _candidates(self) -> Sequence[int]:
        """Sleeping threads first: they hold up nobody, and are at a known point."""
        if not self._target.alive():
            raise target_exited(self._target.identity.process)
        tasks = procfs.tasks(self._target.identity.process.pid)[:64]
        states = {tid: stat.state for tid in tasks if (stat := procfs.stat(tid)) and stat.state not in "ZXD"}
        # A stopped thread also shows its last system call, but that has ended already.
        free = (tid for tid, state in states.items() if state != "S" or not _is_transferring(tid))
        return sorted(free, key=lambda tid: states[tid] != "S")

    def _attempt(self, tid: int, errand: Errand, give_up: float) -> Registers | None:
        _refuse_if_sandboxed(tid)
        tracee = Tracee(self._libc, tid)
        try:
            saved = tracee.outside_critical_section(self._target, tracee.halt(give_up))
            if not self._target.alive():
                raise target_exited(self._target.identity.process)
            if tracee.pending_signal or not errand.suits(saved):
                return None
            resumed = as_resumed(saved)
            frame = struct.pack("<17Q", *(resumed[name] for name in (*_SAVED, "rflags", "rip")))
            stack = saved["rsp"] - _RED_ZONE - len(frame)
            if stack < 0 or self._write(stack, frame) < len(frame):
                return None
            # Without a new orig_rax the kernel would restart the call that the thread was blocked in.
            tracee.set_registers({**saved, **errand.registers, "rip": errand.entry, "rsp": stack, "orig_rax": WORD})
            result = _follow(tracee, errand)
            tracee.set_registers(saved)
            return result
        finally:
            tracee.release()

    def _site(self) -> int:
        """A system call followed by the way back, in the unused end of a module's last page of code."""
        if self._system_call_site is None:
            code = assemble(f"syscall\n{WAY_BACK}", 0).code
            for place in _unused_code_space(self._target, len(code)):
                if read_prefix(self._target, place, len(code)) == code or self._write(place, code) == len(code):
                    self._system_call_site = place
                    break
            else:
                raise OSError(errno.ENOEXEC, "the target's code cannot be written, or has no unused space")
        return self._system_call_site


def _follow(tracee: Tracee, errand: Errand) -> Registers | None:
    """None if a signal arrived before the errand began; the target must handle that in its own state."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    stops_at_end = 0
    while stops_at_end < 2:  # into the last system call, and out of it
        tracee.run_to_system_call()
        try:
            at_system_call = tracee.wait(give_up)
        except TimeoutError:
            raise UnfinishedError(errno.ETIMEDOUT, "the borrowed thread is taking too long") from None
        registers = tracee.registers()
        if tracee.pending_signal and registers["rip"] == errand.entry:
            return None
        stops_at_end += at_system_call and registers["rip"] == errand.end
    return registers


def _is_transferring(tid: int) -> bool:
    """A stop would end such a call early. And the allocator may hold its lock over a write, as in malloc_stats."""
    fields = (procfs.read_file(tid, "syscall") or b"").split()
    if len(fields) < 7:
        return False
    number, flags = int(fields[0]), _FLAGS_OF_RECEIVES.get(int(fields[0]))
    return number in WRITES or (flags is not None and bool(int(fields[flags], 16) & socket.MSG_WAITALL))


def _unused_code_space(target: Target, size: int) -> list[int]:
    """In modules that never unload: the loader, the C library, and the executable."""
    executable, *others = target.modules()
    places = []
    for module in [*(module for module in reversed(others) if module.name.startswith(("ld-", "libc."))), executable]:
        with suppress(MemscopeError):
            image = ElfImage(Image(reader_at(target, module.base), module.size), module.base)
            for load in image.loads:
                end = load.address + load.memory_size
                place = -(-end // PAGE_SIZE) * PAGE_SIZE - size
                shared = any(end <= other.address < place + size for other in image.loads)
                if load.executable and place >= end and not shared:
                    places.append(module.base + place - image.link_base)
    return places


def _refuse_if_sandboxed(tid: int) -> None:
    """A seccomp filter may kill for an unexpected call. Filters that we run under too, a container's, allow ours."""
    mode, filters = (procfs.status_number(tid, field) for field in ("Seccomp", "Seccomp_filters"))
    own_mode, own_filters = (procfs.status_number(os.getpid(), field) for field in ("Seccomp", "Seccomp_filters"))
    if mode and (mode != own_mode or filters > own_filters):
        raise OSError(errno.EPERM, "the target has a seccomp filter, which might kill it for the system call")
