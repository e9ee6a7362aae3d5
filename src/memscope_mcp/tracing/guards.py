"""The guards of `stubs.sandbox`: patches on the C library's two ways into a sandbox, which record nothing.

Hooks have their permit only while the guards stand. They stay until detach, since a call may return long after its
hook has gone.
"""

from collections.abc import Callable, Sequence

from memscope_mcp.program.hook_marks import Trampoline
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.target.control import StoppedThread
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.tracing.arena import write_exactly
from memscope_mcp.tracing.stubs import sandbox
from memscope_mcp.tracing.trampolines import Built, Trampolines, move_in

MARK = b"guard"  # begins the digest of a guard's trampoline, whose state is the address of its permit


class Guards:
    """Puts the guards into one target, and lifts them.

    `is_hooked` says whether one of this server's hooks is on a function. Such a hook does the guard's work.
    """

    def __init__(self, attachment: Attachment, trampolines: Trampolines, is_hooked: Callable[[int], bool]) -> None:
        self.placed: dict[int, Trampoline] = {}  # by function; also those of other servers
        self.are_needed = False  # by this attachment
        self._attachment = attachment
        self._trampolines = trampolines
        self._is_hooked = is_hooked

    def put(self, guards: Sequence[Built], permit: int, threads: Sequence[StoppedThread]) -> None:
        """Put these guards in place of any others, and grant the permit unless it was withdrawn.

        Call it with the threads stopped.
        """
        if not all(self._stands(guard.trampoline) for guard in guards):
            self.lift(threads)
            for guard in guards:
                trampoline = guard.trampoline
                write_exactly(self._attachment, trampoline.state, permit.to_bytes(8, "little"))
                if not self._is_hooked(trampoline.function):
                    move_in(threads, [guard])
                    self._trampolines.connect(trampoline)
                self.placed[trampoline.function] = trampoline
        if read_prefix(self._attachment.target, permit, 1) == bytes([sandbox.NOT_GRANTED]):
            write_exactly(self._attachment, permit, bytes([sandbox.GRANTED]))
        self.are_needed = True

    def lift(self, threads: Sequence[StoppedThread]) -> None:
        """Withdraw the permit, and restore the functions. Call it with the threads stopped."""
        for guard in self.placed.values():
            if permit := int.from_bytes(read_prefix(self._attachment.target, guard.state, 8), "little"):
                write_exactly(self._attachment, permit, bytes([sandbox.NOT_GRANTED]))
            self._trampolines.disconnect(guard, threads)
        self.placed = {}

    def take_out(self, hook: Trampoline, threads: Sequence[StoppedThread]) -> None:
        """Disconnect a hook. A guard whose work it has done gets its place back."""
        if (guard := self.placed.get(hook.function)) and self._trampolines.is_in_place(hook):
            for patch in guard.patches():
                self._trampolines.write_entry(patch.address, patch.new)
        else:
            self._trampolines.disconnect(hook, threads)

    def _stands(self, guard: Trampoline) -> bool:
        is_patched = self._is_hooked(guard.function) or self._trampolines.is_in_place(guard)
        return is_patched and self.placed.get(guard.function) == guard
