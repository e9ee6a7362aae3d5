"""Turns the copies that are made at events into callers."""

import threading
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from time import perf_counter
from typing import cast
from weakref import WeakSet

from memscope_mcp.address import hex_address
from memscope_mcp.errors import MemscopeError
from memscope_mcp.program.names.added import NamedCode, added_code_at
from memscope_mcp.program.original_code import OriginalCode
from memscope_mcp.program.program import Program
from memscope_mcp.session.attachment import Attachment
from memscope_mcp.settings import Settings
from memscope_mcp.stacks.frames import Found, Frame, Stack
from memscope_mcp.stacks.rows import frame_rows, row_text
from memscope_mcp.stacks.unwinder import unwind, unwind_from
from memscope_mcp.target.memory import Region
from memscope_mcp.target.spans import Span, overlapping
from memscope_mcp.target.target import Target
from memscope_mcp.target.threads import Stretch
from memscope_mcp.tracing.event_stacks.lasting import LastingTarget
from memscope_mcp.tracing.event_stacks.memo import NotingCopy, StackMemo, shape_of

# Asking for the modules is paid for by a rest of this multiple of its cost. For rare events it is done on credit.
_REST_FACTOR = 20
_CREDIT_SECONDS = 5.0
_NAMING_SECONDS = 0.05
_DOUBT_SECONDS = 0.25  # by then every copy from before a refresh has been unwound
MOST_STACKS = 1 << 15


@dataclass(eq=False)
class _Place:
    """A frame without its registers, which all stacks that pass through it share."""

    frame: Frame
    program: Program  # with the modules of that time

    @cached_property
    def lines(self) -> list[str]:
        """One line for each call that is inlined there, and then that of the function."""
        return [row_text(row) for row in frame_rows(self.program, [self.frame])]


@dataclass(eq=False)
class EventStack:
    """The frames of one or more events. The first is where the thread itself was."""

    places: tuple[_Place, ...]
    reason: str | None  # why there are fewer than were asked for, unless the thread started there

    @property
    def program(self) -> Program:
        return self.places[0].program

    def callers(self, count: int, instruction: range | None = None) -> tuple[list[str], str | None]:
        """Return up to `count` callers as text, and a clause on why there are fewer if any are missing.

        They are those of `instruction` if that is given, which the thread has just run.
        """
        own, *outer = self.places
        lines = []
        if instruction is not None:
            has_called = outer and own.frame.address != instruction.stop == outer[0].frame.address
            outer = outer[1:] if has_called else outer
            lines = _Place(replace(own.frame, address=instruction.start), self.program).lines[1:]
        lines += [line for place in outer for line in place.lines]
        is_short = self.reason and len(lines) < count
        return lines[:count], f"the stack may lack callers. {self.reason}" if is_short else None


class StackReader:
    """Unwinds one attachment's copies, each kind of stack once. Any thread may use it.

    Its own thread follows the modules, and names new stacks while their modules' files are likely to be there.
    """

    def __init__(self, attachment: Attachment, settings: Settings) -> None:
        self._attachment, self._settings = attachment, settings
        self._arch = attachment.program.arch
        self._lock = threading.RLock()
        self._memos: dict[tuple[int, bool], StackMemo[EventStack]] = {}  # by `stack_of`'s last arguments
        self._places: dict[tuple[int, bool, bool], _Place] = {}
        self._stacks: dict[tuple[tuple[_Place, ...], bool], EventStack] = {}
        self._generated: dict[int, NamedCode | None] = {}  # what plugins had at each place outside modules
        self._unnamed: deque[_Place] = deque()
        self._doubtful: list[Span] = []  # where one module has taken another's place, at an unknown moment
        self._doubtful_until = self._resting_until = self._next_refresh = 0.0
        self._targets: WeakSet[LastingTarget] = WeakSet()  # the present one, and those that stacks still use
        self._is_refreshed = False  # since the present batch began
        self._code: list[Region] = []
        self._users: set[object] = set()
        self._stopping = threading.Event()
        self._start_afresh()

    def add_user(self, user: object) -> None:
        """Follow the modules until `remove_user`."""
        with self._lock:
            self.refresh()
            if not self._users:
                self._stopping = threading.Event()
                threading.Thread(target=self._keep_up, args=(self._stopping,), name="stacks", daemon=True).start()
            self._users.add(user)

    def remove_user(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._stopping.set()

    def begin_batch(self) -> None:
        """Call this after taking some copies, and before giving them to `stack_of`."""
        with self._lock:
            self._is_refreshed = False
            if (started := perf_counter()) + _CREDIT_SECONDS > self._resting_until:
                with suppress(MemscopeError):
                    has_changed = self._target.has_other_modules()
                    self._forget_replaced_code()
                    self._resting_until = max(self._resting_until, started) + _REST_FACTOR * (perf_counter() - started)
                    if has_changed:
                        self.refresh()
            if self._doubtful and perf_counter() > self._doubtful_until:
                self._doubtful, self._memos = [], {}

    def stack_of(self, registers: dict[str, int], data: bytes, depth: int, *, is_at_entry: bool = False) -> EventStack:
        """Return up to `depth` frames. `data` is the copy of the stack, from the stack pointer on."""
        with self._lock:
            kind = depth, is_at_entry
            if kind in self._memos and (known := self._memos[kind].find(registers, data)):
                return known
            copy = NotingCopy(0, registers, [Stretch(registers[self._arch.stack_pointer], data, is_cut=True)])
            frames, _, reason = unwind(self.program, copy, depth)
            is_proven = frames and not frames[-1].guessed and (len(frames) == depth or not reason)
            if not is_proven and not self._is_refreshed:  # there may be new code outside modules
                self.refresh()
                frames, _, reason = unwind(self.program, copy, depth)
            if not frames or not frames[0].is_interrupted:  # the thread is in a hook's code, which the unwinder hides
                frames.insert(
                    0, Frame(registers[self._arch.instruction_pointer], registers, Found.CONTEXT, is_interrupted=True)
                )
            if is_at_entry and (len(frames) < 2 or frames[1].guessed):
                outer = self._from_return_address(copy, depth - 1)
                frames, reason = [frames[0], *outer.frames], outer.reason
            has_ended = len(frames) < depth
            stack = self._intern(frames, reason if has_ended else None)
            shape = shape_of(copy, frames, self._arch, self._is_code, has_ended=has_ended)
            self._memos.setdefault(kind, StackMemo(self._arch)).add(registers, data, shape, stack)
            return stack

    def stack_in_other_mode(self, address: int) -> EventStack:
        """Return the stack of a thread that runs code of the other width, as WOW64's own is."""
        with self._lock:
            own = Frame(address, {}, Found.CONTEXT, is_interrupted=True)
            return self._intern([own], f"The thread was not running {self._arch.bits}-bit code.")

    def close_files(self) -> None:
        """Let go of the files that were opened for modules that have gone."""
        with self._lock:
            targets = list(self._targets)
        for target in targets:
            target.close_files()

    def refresh(self) -> None:
        """Learn which modules the target has now. After its end the last ones stand."""
        with self._lock:
            started, modules = perf_counter(), self._target.modules()
            with suppress(MemscopeError):
                if replaced := self._target.refresh():
                    self._start_afresh()
                    self._doubtful += replaced
                    self._doubtful_until = perf_counter() + _DOUBT_SECONDS
            if self._target.modules() != modules:
                self.program.loaded.expect_changes()
                self._memos, self._places = {}, {}  # an address may have a name now
            self._code = [region for region in self._target.regions() if region.executable]
            self.program.name_sources.update(self._attachment.program.name_sources)
            self.program.frame_sources.update(self._attachment.program.frame_sources)
            self._is_refreshed = True
            self._next_refresh = perf_counter() + _REST_FACTOR * (perf_counter() - started)

    def _start_afresh(self) -> None:
        """Begin with the modules that the target has now. Earlier stacks keep the program that they were found in."""
        lasting = LastingTarget(self._attachment.target, self._attachment.original_code.read)
        lasting.refresh()
        target = cast(Target, lasting)
        self._target, self.program = lasting, Program(target, OriginalCode(target), self._settings)
        self._targets.add(lasting)
        self._memos, self._places, self._stacks = {}, {}, {}
        # Reading a large program's symbols again would take seconds.
        self.program.images.facts.cache("symbols").update(self._attachment.program.images.facts.cache("symbols"))

    def _forget_replaced_code(self) -> None:
        """Unwind and name all stacks anew if a runtime has put other code at one of their places."""
        for address, before in self._generated.items():
            if (added := added_code_at(self.program.name_sources, address)) and added[1] != before:
                self._memos, self._places, self._generated = {}, {}, {}
                return

    def _note_place(self, place: _Place) -> None:
        """Have a new place named. A runtime's names are only in its memory, so they cannot wait."""
        address, sources = place.frame.instruction, self.program.name_sources
        added = added_code_at(sources, address)
        if sources and not self.program.modules.find_by_address(address):
            self._generated[address] = added[1] if added else None
        if added:
            place.lines  # noqa: B018
        else:
            self._unnamed.append(place)

    def _from_return_address(self, copy: NotingCopy, depth: int) -> Stack:
        """Unwind a thread that is at a function's entry, where the caller is known without any unwind data."""
        arch, top = self._arch, copy.registers[self._arch.stack_pointer]
        address = int.from_bytes(copy.read(top, arch.pointer_size), "little")
        if not self._is_code(address - 1):
            return Stack([], False, f"The return address, {hex_address(address)}, is not in code.")
        registers = copy.registers | {arch.instruction_pointer: address, arch.stack_pointer: top + arch.pointer_size}
        return unwind_from(self.program, copy, Frame(address, registers, Found.CODE), depth)

    def _is_code(self, address: int) -> bool:
        return any(overlapping(self._code, Span(address, address + 1)))

    def _intern(self, frames: list[Frame], reason: str | None) -> EventStack:
        """Return the one stack that stands for all with these frames, wherever they lie."""
        if max(len(self._stacks), len(self._places)) >= MOST_STACKS:
            self._places, self._stacks, self._generated = {}, {}, {}
        places, is_doubtful = [], False
        for frame in frames:
            is_doubtful |= any(start <= frame.address < end for start, end in self._doubtful)
            guessed = frame.guessed or is_doubtful
            if (key := (frame.address, frame.is_interrupted, guessed)) not in self._places:
                self._places[key] = _Place(replace(frame, registers={}, cfa=None, guessed=guessed), self.program)
                self._note_place(self._places[key])
            places.append(self._places[key])
        return self._stacks.setdefault((tuple(places), bool(reason)), EventStack(tuple(places), reason))

    def _keep_up(self, stopping: threading.Event) -> None:
        while True:
            is_last = stopping.wait(_NAMING_SECONDS)
            if perf_counter() > self._next_refresh and not is_last:
                self.refresh()
            with suppress(IndexError):  # when none is left
                while True:
                    self._unnamed.popleft().lines  # noqa: B018
            self.close_files()
            if is_last:
                return
