"""Stops every thread of a process. If the server dies meanwhile, the kernel lets them go."""

import re
import struct
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from memscope_mcp.backends.linux import procfs
from memscope_mcp.backends.linux.libc import Libc
from memscope_mcp.backends.linux.tracee import PATIENCE_SECONDS, Registers, Tracee, as_resumed, tracer_thread
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import Target, read_prefix, target_exited

_HANDLER_STACK = 32 << 10
_USER_CODE_SEGMENT = b"\x33\0\0\0\0\0"  # with gs and fs

_Result = TypeVar("_Result")


class FrozenThread:
    def __init__(self, target: Target, tracer: Executor, tracee: Tracee, registers: Registers) -> None:
        self.tid = tracee.tid
        self.thread_pointer = registers["fs_base"]
        self.next_instruction = as_resumed(registers)["rip"]
        self.stack_pointer = registers["rsp"]
        self._target = target
        self._tracer = tracer
        self._tracee = tracee
        self.registers = registers

    def move(self, new_addresses: dict[int, int]) -> None:
        if new := new_addresses.get(self.next_instruction):
            self.registers["rip"] += new - self.next_instruction
            self._on_tracer(lambda: self._tracee.set_registers(self.registers))
            self.next_instruction = new
        for place, address in self._saved_contexts().items() if new_addresses else ():
            if (new := new_addresses.get(address)) and self._target.control:
                self._target.control.write(place, struct.pack("<Q", new))

    def floating_registers(self) -> bytes:
        return self._on_tracer(self._tracee.floating_registers)

    def goes_on_within(self, addresses: range) -> bool:
        return any(address in addresses for address in (self.next_instruction, *self._saved_contexts().values()))

    def _on_tracer(self, request: Callable[[], _Result]) -> _Result:
        try:
            return self._tracer.submit(request).result()
        except ProcessLookupError:  # SIGKILL ends even a thread that we hold
            raise target_exited(self._target.identity.process) from None

    def _saved_contexts(self) -> dict[int, int]:
        """Where a thread in a signal handler will go on, by the place on its stack that says so: rip, rflags, cs."""
        stack = read_prefix(self._target, self.stack_pointer, _HANDLER_STACK)
        places = (match.start() - 16 for match in re.finditer(_USER_CODE_SEGMENT, stack) if match.start() >= 16)
        return {self.stack_pointer + at: int.from_bytes(stack[at : at + 8], "little") for at in places}


@contextmanager
def frozen(libc: Libc, target: Target) -> Iterator[list[FrozenThread]]:
    held: dict[int, Tracee] = {}
    with ExitStack() as stack:
        try:
            tracer = stack.enter_context(tracer_thread())
            stack.callback(lambda: tracer.submit(_release_all, held).result())
            stopped = tracer.submit(_stop_all, libc, target, held).result()
        except OSError as error:
            raise MemscopeError(Code.THREAD_FAILED, f"Cannot stop the threads: {error.strerror}.") from None
        yield [FrozenThread(target, tracer, tracee, registers) for tracee, registers in stopped]


def _stop_all(libc: Libc, target: Target, held: dict[int, Tracee]) -> list[tuple[Tracee, Registers]]:
    """Lists threads until no new one appears, since one may start another before it is stopped."""
    give_up = time.monotonic() + PATIENCE_SECONDS
    tried: set[int] = set()
    stopped = []
    while target.alive() and (fresh := set(procfs.tasks(target.identity.process.pid)) - tried):
        tried |= fresh
        for tid in fresh:
            with suppress(ProcessLookupError):
                held[tid] = Tracee(libc, tid)
        for tid in fresh & held.keys():
            with suppress(ProcessLookupError, ChildProcessError):
                stopped.append((held[tid], held[tid].halt(give_up)))
    if not target.alive():
        raise target_exited(target.identity.process)
    return stopped


def _release_all(held: dict[int, Tracee]) -> None:
    for tracee in held.values():
        tracee.release()
