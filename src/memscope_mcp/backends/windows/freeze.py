"""Suspends every thread of a process, under a guardian's eye."""

import re
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from memscope_mcp.backends.windows.guardian import MAX_THREADS, Guardian
from memscope_mcp.backends.windows.threads import RIP_OFFSET, DebugRegisters, WindowsThreads, still_running
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import SuspendedThread, Target, read_prefix

_HANDLER_STACK = 32 << 10
_REFUSAL_SECONDS = 2
_CODE_SEGMENT_OFFSET = 0x38
# A CONTEXT from its flags on: they say x64; MXCSR; then the segments, of which code and stack are always the same.
_SAVED_CONTEXT = re.compile(rb"(?<=.\0\x10.....)\x33\0.{8}\x2B\0", re.DOTALL)


class FrozenThread:
    def __init__(self, threads: WindowsThreads, target: Target, thread: SuspendedThread) -> None:
        self.tid, self._handle = thread
        self._threads = threads
        self._target = target
        self.next_instruction, self.stack_pointer = threads.position(thread.handle)

    def goes_on_within(self, addresses: range) -> bool:
        return any(address in addresses for address in (self.next_instruction, *self._saved_contexts().values()))

    def move(self, new_addresses: dict[int, int]) -> None:
        if new := new_addresses.get(self.next_instruction):
            try:
                self._threads.set_instruction_pointer(self._handle, new)
            except OSError as error:
                raise MemscopeError(Code.THREAD_FAILED, f"Cannot move a thread out of the patch: {error}.") from None
            self.next_instruction = new
        for context, address in self._saved_contexts().items() if new_addresses else ():
            if (new := new_addresses.get(address)) and self._target.control:
                if not self._threads.may_move(self._target):  # Windows would refuse only later, and in the target
                    detail = "Cannot move a thread out of the patch: the target's stack protection forbids it."
                    raise MemscopeError(Code.THREAD_FAILED, detail)
                self._target.control.write(context + RIP_OFFSET, struct.pack("<Q", new))

    def context(self) -> bytes:
        return self._threads.whole_context(self._handle)

    def debug_registers(self) -> DebugRegisters:
        return self._threads.debug_registers(self._handle)

    def set_debug_registers(self, registers: DebugRegisters) -> None:
        self._threads.set_debug_registers(self._handle, registers)

    def _saved_contexts(self) -> dict[int, int]:
        """Where a thread that is handling an exception will go on, by the CONTEXT on its stack that says so."""
        stack, found = read_prefix(self._target, self.stack_pointer, _HANDLER_STACK), {}
        for match in _SAVED_CONTEXT.finditer(stack):
            start = match.start() - _CODE_SEGMENT_OFFSET
            if (self.stack_pointer + start) % 16 == 0 <= start <= len(stack) - RIP_OFFSET - 8:
                found[self.stack_pointer + start] = int(*struct.unpack_from("<Q", stack, start + RIP_OFFSET))
        return found


@contextmanager
def frozen(threads: WindowsThreads, target: Target, guardian: Guardian | None) -> Iterator[list[FrozenThread]]:
    """Raises OSError if a thread that cannot be stopped does not go away."""
    pid = target.identity.process.pid
    settled = {guardian.tid} if guardian else set()
    first_refusals: dict[int, float] = {}
    stopped: list[FrozenThread] = []
    with ExitStack() as stack:
        may_have_missed_one = True
        while may_have_missed_one:
            may_have_missed_one = False
            for tid in still_running(target, settled):
                if len(stopped) == MAX_THREADS:
                    raise OSError(f"the target has more than {MAX_THREADS} threads")
                try:
                    with ExitStack() as attempt:
                        if guardian:
                            guardian.note(len(stopped), tid)
                            attempt.callback(guardian.note, len(stopped), 0)
                        if thread := threads.suspend(tid, pid):
                            attempt.callback(threads.resume, [thread])
                            stopped.append(FrozenThread(threads, target, thread))
                            stack.push(attempt.pop_all())
                            settled.add(tid)
                except OSError:  # a thread that is ending refuses too, for as long as it waits for a processor or I/O
                    if time.monotonic() - first_refusals.setdefault(tid, time.monotonic()) > _REFUSAL_SECONDS:
                        raise
                    may_have_missed_one = True
                    time.sleep(0.001)
        yield stopped
