"""Walks up a stack, asking one stepper after another for each frame's caller, and checks what they say."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.program import Program
from memscope_mcp.stacks import added, by_code, guessing
from memscope_mcp.stacks.code_map import CodeMap
from memscope_mcp.stacks.frames import Found, Frame, Stack
from memscope_mcp.stacks.linux import checked_tables, thread_starts
from memscope_mcp.stacks.linux import hooks as linux_hooks
from memscope_mcp.stacks.return_addresses import calls_before, is_code
from memscope_mcp.stacks.walk import THREAD_START, End, Stepper, Walk
from memscope_mcp.target.threads import ThreadCopy

DEFAULT_FRAMES = 200
MOST_FRAMES = 100_000
_MOST_HIDDEN_IN_A_ROW = 64


@cache
def _steppers(platform: str) -> tuple[Stepper, ...]:
    """Return the steppers for a platform. The first that knows the code decides, so those with proof come first."""
    common = (
        checked_tables.step,
        thread_starts.step_new_thread,
        guessing.step_wild_call,
        by_code.step_from_entry,
        by_code.step_to_return,
        guessing.step_by_frame_pointer,
        guessing.step_by_search,
    )
    if platform != "windows":
        return (linux_hooks.step, added.step, *common)
    from memscope_mcp.stacks.windows import stepper as windows  # a Linux program's stack need not wait for it

    return (added.step, windows.step, *common)


def unwind(program: Program, copy: ThreadCopy, limit: int = DEFAULT_FRAMES) -> Stack:
    """Return up to `limit` of a thread's frames. Of the stack, only what `copy` has is read."""
    return unwind_all(program, [copy], limit)[copy.tid]


def unwind_all(program: Program, copies: Iterable[ThreadCopy], limit: int = DEFAULT_FRAMES) -> dict[int, Stack]:
    """Like `unwind` for each thread, by its id, and faster."""
    code = CodeMap(program)
    return {copy.tid: _stack_of(Walk(program, copy, code), limit) for copy in copies}


def unwind_from(program: Program, copy: ThreadCopy, first: Frame, limit: int) -> Stack:
    """Like `unwind`, from a frame that is known otherwise."""
    return _stack_from(Walk(program, copy, CodeMap(program)), first, limit)


def _stack_of(walk: Walk, limit: int) -> Stack:
    arch, copy, registers = walk.arch, walk.copy, walk.copy.registers
    if arch.instruction_pointer not in registers or arch.stack_pointer not in registers:
        return Stack([], False, f"The thread's registers are not known: {copy.problem or 'none were recorded'}.")
    first = Frame(registers[arch.instruction_pointer], dict(registers), Found.CONTEXT, is_interrupted=True)
    return _stack_from(walk, first, limit)


def _stack_from(walk: Walk, first: Frame, limit: int) -> Stack:
    climb = _Climb(walk)
    end = climb.go(first, limit)
    reason = " ".join(filter(None, (climb.doubt, end.reason)))
    return Stack(climb.shown, not reason, reason or None)


def over_limit(limit: int) -> str:
    """Return the reason for a stack that was cut."""
    return f"The stack has more than the limit of {limit} frames."


class _Climb:
    """Collects the frames of one walk."""

    def __init__(self, walk: Walk) -> None:
        self.shown: list[Frame] = []
        self.doubt = ""  # a sentence on why frames are guessed
        self._walk = walk
        self._stack_pointer = walk.arch.stack_pointer
        self._visited: set[tuple[int, int]] = set()

    def go(self, frame: Frame, limit: int) -> End:
        """Add a frame and its callers to `shown`, and return why there are no more."""
        walk, steppers, hidden = self._walk, _steppers(self._walk.platform), 0
        while True:
            walk.frames.append(frame)
            self._visited.add((frame.address, frame.registers[self._stack_pointer]))
            caller = self._caller_of(frame, steppers)
            if isinstance(caller, End) and caller != THREAD_START and not caller.is_final:
                caller = self._second_try(frame) or caller
            hidden = hidden + 1 if frame.is_hidden else 0
            if not hidden:
                if len(self.shown) >= limit:
                    return End(over_limit(limit))
                self._show(frame, caller)
            if isinstance(caller, End):
                return caller
            if hidden > _MOST_HIDDEN_IN_A_ROW:
                return End("The stack loops within a hook's code.")
            caller.guessed |= frame.guessed
            frame = caller

    def _second_try(self, frame: Frame) -> Frame | None:
        """Look for a caller in another way, after the unwind data has given none."""
        trial = replace(frame)  # so that the frame keeps its `cfa` if nothing comes of this
        if frame.guessed:  # an earlier guess may have misled the unwind data
            caller = self._caller_of(trial, (guessing.step_by_search,))
        elif frame.is_interrupted:  # the unwind data of hand-written code, such as glibc's `memcpy`, can be wrong
            caller = self._caller_of(trial, (by_code.step_to_return,))
        else:
            return None
        if not isinstance(caller, Frame) or (caller.guessed and not frame.guessed):
            return None
        frame.cfa = trial.cfa
        return caller

    def _show(self, frame: Frame, caller: Frame | End) -> None:
        walk = self._walk
        if frame.guessed and not self.doubt:
            callee = walk.frames[max(len(walk.frames) - 2, 0)]
            self.doubt = f"Frames are guessed, since {self._lack_at(callee)}."
        is_proven_return = not frame.is_interrupted and not frame.guessed and caller != THREAD_START
        if is_proven_return and calls_before(walk, frame.address) == []:
            if isinstance(caller, Frame) and caller.is_interrupted:
                frame.is_interrupted = True  # it is where a signal handler returns to
            elif not linux_hooks.covers_call(walk, frame.address):
                frame.guessed = True
                place = walk.modules.describe(frame.address)
                self.doubt = f"Frames are guessed, since no call precedes {place}, as in a coroutine or after damage."
        self.shown.append(frame)

    def _caller_of(self, frame: Frame, steppers: tuple[Stepper, ...]) -> Frame | End:
        try:
            for step in steppers:
                answer = step(self._walk, frame)
                if isinstance(answer, End):
                    return answer
                if answer:
                    objection = self._objection(frame, answer)
                    frame.proven_cfa = None if answer.guessed else frame.cfa
                    if not objection or not answer.guessed:  # after a bad guess, the next stepper's may be better
                        return objection or answer
                frame.cfa = None  # it may be that of a caller that was turned down
        except MemscopeError as error:
            if error.error is Code.TARGET_EXITED:
                raise
            return End(error.detail)
        return End(f"No caller was found, and {self._lack_at(frame)}.")

    def _objection(self, frame: Frame, caller: Frame) -> End | None:
        """Return why this cannot be the frame's caller, or None if it can."""
        walk = self._walk
        if self._stack_pointer not in caller.registers:
            return End(f"The stack pointer is lost at {walk.modules.describe(frame.address)}.")
        here, there = frame.registers[self._stack_pointer], caller.registers[self._stack_pointer]
        if not caller.is_interrupted and not is_code(walk, caller.instruction):
            return End(
                f"The next return address, {hex_address(caller.address)}, is not in code: "
                "the stack is overwritten, or its unwind data is wrong."
            )
        # Only the innermost function can have its return address off the stack, and only a signal can change stacks.
        has_risen = there > here or (there == here and (frame.is_interrupted or frame.is_hidden))
        goes_on = has_risen or caller.is_interrupted or walk.copy.stretch_at(here) is not walk.copy.stretch_at(there)
        if not goes_on or (caller.address, there) in self._visited:
            return End(f"The stack loops after {walk.modules.describe(frame.address)}: it is overwritten.")
        return None

    def _lack_at(self, frame: Frame) -> str:
        """Return a clause on why nothing proves a frame's caller."""
        walk = self._walk
        if refusal := walk.refusals.get(frame.address):
            return f"at {walk.modules.describe(frame.address)} {refusal}"
        if module := walk.module_at(frame.instruction):
            if walk.program.dump and not (walk.read_code(frame.instruction, 1) and walk.images.build_of(module)):
                return f"the dump lacks the code of {module.name}, and no file of its build was found"
            if is_code(walk, frame.instruction):
                return f"{walk.modules.describe(frame.address)} has no unwind data"
        if is_code(walk, frame.instruction):
            return f"{hex_address(frame.address)} is in code that no module has, as a JIT compiler's is"
        return f"{hex_address(frame.address)} is not in code"
