"""The operations. Each has right arguments and overrules no safeguard, so any harm that follows is the server's."""

import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from random import Random

from zoo.animal import Animal
from zoo.places import Function, Places
from zoo.record import Record
from zoo.server import RefusedError, Server

_MOVES = {0x89: 0x8B, 0x8B: 0x89}
_REX_W, _REX_R, _REX_B = 0x48, 0x04, 0x01
_TWO_REGISTERS = 0xC0
# glibc links such a block through its first word. No animal favours the size, which matters because a freeze cannot
# see a block being given out again at once in the same size.
_RARE_BLOCK_SIZE = 936
# Most arguments are no such pointers, so these have hooks follow every kind of bad one.
_QUESTIONS = (
    {"args": ["cstring@[+8]", "int32@0x10"]},
    {"args": ["ptr", "cstring@[+8]"], "where": {"arg": 2, "not_equals": "key"}},
    {"args": ["uint8@[+0]+1"], "where": {"arg": 1, "max": 127}, "count_by": "caller"},
)


@dataclass
class Operations:
    """Each kind of operation counts itself as done only when it has seen its effect."""

    server: Server
    animal: Animal
    places: Places
    record: Record
    random: Random
    folder: Path

    def trace(self) -> None:
        """Trace some functions that are known to run, some that they call, and some others."""
        called = self._sample(self.places.called, 4)
        callees = self._sample(self.places.callees(self.server, called[0]), 3)
        others = self.places.any_functions(self.server, self.random, 4)
        functions = list(dict.fromkeys([*called, *callees, *others]))
        self.record.done["trace"] += len(self._trace(functions, self.random.uniform(0, 0.2)))

    def hard_trace(self) -> None:
        """Trace all the hard functions together, for long enough to meet a garbage collection."""
        functions = [function for functions in self.places.hard.values() for function in functions]
        called = self._trace(functions, 0.6)
        if all(called.intersection(functions) for functions in self.places.hard.values()):
            self.record.done["hard trace"] += 1

    def brief_trace(self) -> None:
        """Start a trace and stop it at once. Half the time, do the same with a list of functions."""
        functions = self._sample(self.places.called, 4)
        self.record.last_traced = [function.name for function in functions]
        addresses = [function.address for function in functions]
        self.server.lua("stopEvents", self.server.lua("traceFunction", addresses[0]))
        self.record.done["brief trace"] += 1
        if self.random.random() < 0.5:
            self.server.lua("stopEvents", self.server.lua("traceFunction", addresses))

    def call(self) -> None:
        library, number = self.animal.species.c_library, self.random.randrange(1, 1000)
        if not library:
            self.server.lua("callFunction", f"{self.animal.species.name}!main.nothing", {"ret": "void"})
        else:
            function, argument = self.random.choice([("labs", -number), ("strlen", "x" * number)])
            result = self.server.lua("callFunction", f"{library}!{function}", {"args": [argument], "ret": "int32"})
            self._check(result == number, f"result of {function}", f"{result} instead of {number}")
        self.record.done["call"] += 1

    def allocate(self) -> None:
        size = self.random.choice([8, 4096, 1 << 20])
        block = self.server.lua("alloc", size)
        self._check(self.server.lua("readInteger", block + size - 4) == 0, "contents of a new block")
        self.server.lua("writeInteger", block + size - 4, 7)
        self.server.lua("freeMemory", block)
        self.record.done["allocate"] += 1

    def watch(self) -> None:
        """Watch a variable that the animal is changing."""
        for address in self._sample(self.places.busy_data(self.server), 1):
            on, options = self.random.choice(["write", "access"]), self.random.choice([{}, {"stack": 8}])
            watch = self.server.lua("watchMemory", address, 4, on, options)
            time.sleep(self.random.uniform(0.05, 0.2))
            self.server.lua("stopEvents", watch)
            if rows := self.server.lua("readEvents", watch, 5)["rows"]:
                self.record.done["watch"] += 1
            for row in rows:
                self.record.accesses_watched += row["count"]
                self.places.note_running(self.server, row.get("address", 0))

    def patch(self) -> None:
        """Give an instruction of a running function its other encoding, and then perhaps undo that."""
        rows = self.server.lua("disassemble", self.random.choice(self.places.called).address)
        choices = [(row["address"], new) for row in rows if (new := other_encoding(bytes.fromhex(row["bytes"])))]
        for address, new in self._sample(choices, 1):
            if self.random.random() < 0.5:
                self.server.lua("patchBytes", address, list(new))
            else:
                self.server.lua("definePatch", "other_encoding", address, list(new))
                self.server.lua("setPatch", "other_encoding", True)
                self.server.lua("removePatch", "other_encoding")
            self._check(self.server.lua("readBytes", address, len(new)) == list(new), "code after a patch")
            self.record.done["patch"] += 1
            if self.random.random() < 0.5:
                self.server.lua("undoChanges")

    def freeze(self) -> None:
        """Freeze a variable that the animal never reads, change it, and see the frozen value come back."""
        variable, value = self.animal.species.spare_integer, self.random.randrange(2, 1000)
        self.server.lua("freezeValue", variable, "int32", value)
        self.server.lua("writeInteger", variable, 1)
        for _ in range(100):
            if self.server.lua("readInteger", variable) == value:
                self.record.done["freeze"] += 1
                break
            time.sleep(0.01)
        self.server.lua("unfreezeValue", variable)

    def freeze_and_free(self) -> None:
        """Freeze the first field of a block from the animal's malloc, free it there, and see the freeze stop."""
        library = self.animal.species.malloc_library
        block = self.server.lua("callFunction", f"{library}!malloc", {"args": [_RARE_BLOCK_SIZE], "ret": "ptr"})
        self.server.lua("writeQword", block, 1)  # as its owner would: malloc can leave an old link there
        self.server.lua("freezeValue", block, "int64", self.random.randrange(2, 1000))
        try:
            time.sleep(0.03)
            reason = self._reason_of_stop(block)
            self._check(not reason, "stop of a freeze whose block is in use", reason)
            self.server.lua("callFunction", f"{library}!free", {"args": [block], "ret": "void"})
            for _ in range(200):
                if reason := self._reason_of_stop(block):
                    self.record.done["freeze and free"] += 1
                    break
                time.sleep(0.01)
            self._check(bool(reason), "state of a freeze whose block is free", "It has not stopped")
        finally:
            self.server.lua("unfreezeValue", block)

    def stacks(self) -> None:
        """Take all stacks at one instant, and then ask about each of some threads, which may have ended by then."""
        detail = self.random.choice(["text", "locals"])
        groups = self.server.lua("backtraces", {"limit": 20, detail: True})["groups"]
        tids = [tid for group in groups for tid in group["tids"]]
        self._check(len(set(tids)) == len(tids) > 0, "list of threads with stacks", str(tids))
        for thread in self._sample(self.server.lua("getThreads"), 2):
            with self.noting_refusal():
                self._check("rsp" in self.server.lua("getRegisters", thread["tid"]), "set of registers")
        if any(len(group["frames"]) > 1 for group in groups):
            self.record.done["stacks"] += 1

    def dump(self, kind: str = "dump") -> None:
        path = self.folder / f"{secrets.token_hex(4)}.dump"
        try:
            with self.animal.clock.paused():
                size = self.server.lua("saveDump", str(path))["size"]
            self._check(size == path.stat().st_size > 0, "size of a dump")
            self.record.done[kind] += 1
        finally:
            with suppress(OSError):  # a killed server may still have it open, and its guardian deletes it then
                path.unlink()

    def remove_foreign_hooks(self) -> None:
        """Clear up after a killed server. A refusal would leave the animal changed, and so is a harm."""
        try:
            for hook in self.server.lua("listHooks"):
                self.server.lua("unhookFunction", hook["hook_id"])
                self.record.done["unhook"] += 1
            self._check(not self.server.lua("listHooks"), "list of hooks after all were removed")
        except RefusedError as refusal:
            self.record.add_harm("a killed server's hooks could not be removed", str(refusal))

    @contextmanager
    def noting_refusal(self) -> Iterator[None]:
        try:
            yield
        except RefusedError as refusal:
            self.animal.check_health()
            self.record.add_refusal(refusal.cause, str(refusal))

    def _trace(self, functions: Sequence[Function], seconds: float) -> set[Function]:
        """Return those that were called meanwhile."""
        traces = {}
        self.record.last_traced = [function.name for function in functions]
        for function in functions:
            with self.noting_refusal():
                options = self.random.choice(_QUESTIONS) if self.random.random() < 0.25 else {}
                if "count_by" not in options and self.random.random() < 0.25:
                    options = {**options, "stack": 8}
                traces[function] = self.server.lua("traceFunction", function.address, options)
        time.sleep(seconds)
        for trace in traces.values():
            with self.noting_refusal():
                self.server.lua("stopEvents", trace)
        return {function for function, trace in traces.items() if self._read_calls(function, trace)}

    def _read_calls(self, function: Function, trace: int) -> int:
        events = self.server.lua("readEvents", trace, 5)
        count = len(events["rows"]) + events["pending"] + events["dropped"] + events["running"]
        count += events.get("rejected", 0)
        self.record.calls_traced += count
        if count:
            self.places.note_running(self.server, function.address)
        for row in self._sample(events["rows"], 1):
            self.places.note_running(self.server, row["caller"] - 1)
        return count

    def _reason_of_stop(self, address: int) -> str:
        (freeze,) = [row for row in self.server.lua("listFreezes") if row["address"] == address]
        return freeze.get("stopped", "")

    def _sample(self, choices: Sequence, most: int) -> list:
        return self.random.sample(choices, min(most, len(choices)))

    def _check(self, is_right: bool, what: str, detail: str = "") -> None:
        if not is_right:
            self.record.add_harm(f"the server gave a wrong {what}", detail)


def other_encoding(instruction: bytes) -> bytes | None:
    """Return the second way to write a `mov` between two 64-bit registers, or None for any other instruction."""
    if len(instruction) != 3:
        return None
    rex, opcode, operands = instruction
    if rex & ~(_REX_R | _REX_B) != _REX_W or opcode not in _MOVES or operands < _TWO_REGISTERS:
        return None
    # The other opcode moves the other way, so the two registers change places.
    first, second = operands >> 3 & 7, operands & 7
    swapped_rex = _REX_W | (_REX_B if rex & _REX_R else 0) | (_REX_R if rex & _REX_B else 0)
    return bytes([swapped_rex, _MOVES[opcode], _TWO_REGISTERS | second << 3 | first])
