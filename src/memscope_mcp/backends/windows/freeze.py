"""Suspends every thread of a process, under a guardian's eye."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from memscope_mcp.backends.windows.guardian import MAX_THREADS, Guardian
from memscope_mcp.backends.windows.threads import WindowsThreads
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.target import Target


class FrozenThread:
    def __init__(self, threads: WindowsThreads, handle: int) -> None:
        self._threads = threads
        self._handle = handle
        self.next_instruction, self.stack_pointer = threads.position(handle)

    def goes_on_within(self, addresses: range) -> bool:
        return self.next_instruction in addresses

    def move(self, new_addresses: dict[int, int]) -> None:
        if new := new_addresses.get(self.next_instruction):
            try:
                self._threads.set_instruction_pointer(self._handle, new)
            except OSError as error:
                raise MemscopeError(Code.THREAD_FAILED, f"Cannot move a thread out of the patch: {error}.") from None
            self.next_instruction = new


@contextmanager
def frozen(threads: WindowsThreads, target: Target, guardian: Guardian) -> Iterator[list[FrozenThread]]:
    """Lists threads until no new one appears. Raises OSError if one that cannot be stopped does not go away."""
    pid = target.identity.process.pid
    settled = {guardian.tid}
    refusals: dict[int, int] = {}
    stopped: list[FrozenThread] = []
    with ExitStack() as stack:
        while fresh := [thread.tid for thread in target.threads() if thread.tid not in settled]:
            for tid in fresh:
                if len(stopped) == MAX_THREADS:
                    raise OSError(f"the target has more than {MAX_THREADS} threads")
                try:
                    with ExitStack() as attempt:
                        guardian.note(len(stopped), tid)
                        attempt.callback(guardian.note, len(stopped), 0)
                        if thread := threads.suspend(tid, pid):
                            attempt.callback(threads.resume, [thread])
                            stopped.append(FrozenThread(threads, thread.handle))
                            stack.push(attempt.pop_all())
                    settled.add(tid)
                except OSError:  # a thread that is just ending refuses too
                    refusals[tid] = refusals.get(tid, 0) + 1
                    if refusals[tid] > 50:
                        raise
        yield stopped
