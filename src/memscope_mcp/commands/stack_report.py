"""Lays out a program's crash, waits and stacks as lines of text."""

import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from memscope_mcp.address import hex_address
from memscope_mcp.program.program import Program
from memscope_mcp.stacks.copying import copy_for_showing
from memscope_mcp.stacks.crashes.crash import find_crash
from memscope_mcp.stacks.crashes.details import crash_details, doubt_about
from memscope_mcp.stacks.groups import Backtrace, grouped
from memscope_mcp.stacks.locks.finder import find_waits
from memscope_mcp.stacks.locks.runtimes import unseen_locks
from memscope_mcp.stacks.locks.waits import Kind, wait_row
from memscope_mcp.stacks.rows import row_text
from memscope_mcp.stacks.unwinder import unwind_all

_WIDTH, _REGISTERS_IN_A_LINE, _FEWEST_FOLDED = 110, 4, 4


def printable(text: str) -> str:
    """Spell out what a terminal would act on. Names come from the target, which may have put anything into them."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


class Report:
    """One instant of a program, with up to `limit` frames of each thread."""

    def __init__(self, program: Program, limit: int) -> None:
        self._program = program
        self._names = {thread.tid: thread.name for thread in program.threads()}
        copies = copy_for_showing(program)
        stacks = unwind_all(program, copies, limit)
        self._count = len(copies)
        self._waits = find_waits(program, copies, stacks)
        self._groups = grouped(program, stacks, limit)
        crash = find_crash(program)
        self._crash = crash_details(program, crash, limit) if crash else None

    def lines(self) -> Iterator[str]:
        yield from self._heading()
        if self._crash:
            yield from self._crash_lines(self._crash)
        yield from self._wait_lines()
        for group in self._groups:
            if tids := [tid for tid in group["tids"] if not self._is_shown_with_crash(tid, group)]:
                yield ""
                yield from _wrapped(self._threads(tids).replace("thread", "Thread", 1), indent="")
                yield from self._frame_lines(group)

    def _heading(self) -> Iterator[str]:
        program = self._program
        threads = "1 thread" if self._count == 1 else f"{self._count} threads"
        source = f", from {program.dump.path}" if program.dump else ""
        yield f"{program.identity.process.name} (pid {program.pid}), {program.arch.bits}-bit, {threads}{source}"
        for note in program.dump.notes if program.dump else ():
            yield from _wrapped(note)
        if program.dump and not self._crash:
            yield "  The dump records no crash."

    def _crash_lines(self, crash: dict[str, Any]) -> Iterator[str]:
        yield from ("", f"Crash in {self._threads([crash['tid']])}")
        yield from _wrapped(crash["summary"])
        if doubt := doubt_about(crash):
            yield from _wrapped(doubt)
        if crash["text"]:
            yield f"  Instruction: {crash['text']}"
        digits = 2 * self._program.arch.pointer_size
        cells = [f"{name:>6} 0x{value:0{digits}X}" for name, value in crash["registers"].items()]
        for first in range(0, len(cells), _REGISTERS_IN_A_LINE):
            yield " ".join(cells[first : first + _REGISTERS_IN_A_LINE])
        yield from self._frame_lines(crash)

    def _is_shown_with_crash(self, tid: int, group: Backtrace) -> bool:
        """Return False for a thread that has gone on into its crash handler, whose frames are worth a look too."""
        crash = self._crash
        return crash is not None and tid == crash["tid"] and crash["frames"][:1] == group["frames"][:1]

    def _wait_lines(self) -> Iterator[str]:
        others = dict(self._waits.by_tid)
        for cycle in self._waits.deadlocks():
            yield from ("", "Deadlock")
            for tid in cycle:
                del others[tid]
                yield from _wrapped(self._wait_sentence([tid]))
        unseen = None if self._crash else unseen_locks(self._program, self._waits, self._count)
        for doubt in filter(None, (self._waits.doubt(), unseen)):
            yield from ("", *_wrapped(doubt, indent=""))
        if others:
            yield from ("", "Waits")
        for wait in dict.fromkeys(others.values()):
            yield from _wrapped(self._wait_sentence([tid for tid in others if others[tid] == wait]))

    def _wait_sentence(self, tids: Sequence[int]) -> str:
        """Say what some threads wait for, which is the same for all of them."""
        wait = self._waits.by_tid[tids[0]]
        row = wait_row(self._program, wait)
        owner = "an unknown thread" if wait.owner is None else self._threads([wait.owner])
        goal = f"{owner} to end" if wait.kind is Kind.JOIN else f"the {row['kind']} at {row['at']}, held by {owner}"
        sentence = f"{self._threads(tids)} {'waits' if len(tids) == 1 else 'wait'} for {goal}"
        ending = ", with a timeout." if wait.is_timed else "."
        return f"{sentence.replace('thread', 'Thread', 1)}{ending} {row.get('note', '')}".rstrip()

    def _threads(self, tids: Sequence[int]) -> str:
        """Name some threads. Neighbours that have the same name share it."""
        parts = []
        for name, same in groupby(tids, key=self._names.get):
            numbers = ", ".join(map(str, same))
            parts.append(f"{numbers} ({printable(name)})" if name else numbers)
        return f"{'thread' if len(tids) == 1 else 'threads'} {', '.join(parts)}"

    def _frame_lines(self, backtrace: Backtrace) -> Iterator[str]:
        number, width = 0, max((len(hex_address(row["address"])) for row in backtrace["frames"]), default=0)
        for row, equal in groupby(backtrace["frames"]):
            count = len(list(equal))
            shown = 1 if count >= _FEWEST_FOLDED else count
            for index in range(number, number + shown):
                yield f"  {f'#{index}':<4} {hex_address(row['address']):>{width}}  {row_text(row)}"
            if shown < count:
                yield f"       ... and {count - shown} more of the same"
            number += count
        if not backtrace["complete"]:
            yield from _wrapped(f"Incomplete. {backtrace.get('reason') or ''}")


def _wrapped(text: str, indent: str = "  ") -> list[str]:
    wrapper = textwrap.TextWrapper(_WIDTH, indent, "    ", break_long_words=False, break_on_hyphens=False)
    return wrapper.wrap(printable(text))
