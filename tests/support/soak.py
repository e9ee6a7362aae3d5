"""Everything at once and for a long time, against targets that change and end. Each answer is checked."""

import random
import struct
import time
from collections import Counter
from contextlib import ExitStack

from tests.support.child import ENGINE, LIBRARY, LIBRARY_SUFFIX, MIB, Child, copy_as
from tests.support.client import addresses, lua_scope, span
from tests.support.raw import strict_json
from tests.support.usage import usage
from tests.support.workloads import Workloads

SIZE = 8 * MIB
MOST_PER_TARGET = 8  # of threads and of libraries
_UNTIL = """local function until_true(test)
    for _ = 1, 2000 do if test() then return end sleep(5) end
    error("it never happened")
end
"""


class Soak:
    def __init__(self, raw, seed):
        self.raw, self.rng = raw, random.Random(seed)
        self.counts = Counter()
        self._stack = ExitStack()
        self._steps = [getattr(self, name) for name in vars(Soak) if name.startswith("step_")]

    def run(self, seconds):
        """Every step at least once. Gives the server's usage afterwards, at rest."""
        end = time.monotonic() + seconds
        with self._stack:
            self._start_target()
            while True:
                for step in self.rng.sample(self._steps, len(self._steps)):
                    step()
                    self.counts[step.__name__] += 1
                if time.monotonic() > end:
                    break
            self._check_unharmed()
            self.lua("detach()")
            time.sleep(0.5)  # for threads that end by themselves
            self.lua(f"attach({self.child.pid}) detach()")  # an attachment's events are kept until the next one
        return usage(self.raw.process.pid)

    def files(self):
        """What the server has left in its data folder."""
        return [path for path in self.raw.home.rglob("*") if path.is_file() and path.parent.name != "libraries"]

    def lua(self, script):
        reply = self.raw.call("lua", script=script)
        assert reply["success"] and "warnings" not in reply, (script, reply)
        return reply["results"].get("return")

    def _start_target(self):
        self._stack.close()
        self.child = child = self._stack.enter_context(Child())
        self.work, self.engine = Workloads(child), Workloads(child, ENGINE)
        self.health, self.block = child.do("world", b=self.rng.randrange(1, 99)), child.repeat(b"\x11\x22\x33", SIZE)
        self.number = self.rng.randrange(1 << 30, 1 << 31)
        self.planted = sorted(self.block + 64 * index for index in self.rng.sample(range(SIZE // 64), 5))
        for address in self.planted:
            child.poke(address, struct.pack("<I", self.number))
        self.added = 0
        self.engine.run("start_two_adders")
        assert self.raw.call("attach", pid=child.pid)["success"]

    def _check_unharmed(self):
        assert self.engine.run("join_adders", 1)
        assert self.work.run("identity", 7) == 7

    def _replies(self, numbers):
        replies = {}
        while replies.keys() < set(numbers):
            if (message := self.raw.next_reply())["id"] in numbers:
                replies[message["id"]] = strict_json(message["result"]["content"][0]["text"])
        return [replies[number] for number in numbers]

    def _start_scan(self):
        return self.raw.start("scan", pattern=struct.pack("<I", self.number).hex(), scope=span(self.block, SIZE))

    def _check_scan(self, reply, *, may_be_cut):
        if reply["success"] and reply["status"]["termination"] == "scope_exhausted":
            assert addresses(reply) == self.planted
        else:
            assert may_be_cut and (reply.get("error") or reply["status"]["termination"].upper()) == "TARGET_CHANGED", (
                reply
            )

    def step_overlapping_scans(self):
        numbers = [self._start_scan() for _ in range(6)]  # more than can run at once
        read = self.raw.start("read", address=self.planted[0], type_name="uint32")
        *scans, value = self._replies([*numbers, read])
        assert value["value"] == self.number
        for reply in scans:
            self._check_scan(reply, may_be_cut=False)

    def step_refresh_or_attach_under_a_scan(self):
        scan = self._start_scan()
        change = self.rng.choice([("modules", {"refresh": True}), ("attach", {"pid": self.child.pid})])
        reply, changed = self._replies([scan, self.raw.start(change[0], **change[1])])
        assert changed["success"], changed
        self._check_scan(reply, may_be_cut=True)

    def step_cancel(self):
        body = self.rng.choice(
            ["", "dropScan(scanValue(nil))", f"dropScan(scanPointerPaths({self.health}))", "sleep(9)"]
        )
        number = self.raw.start("lua", script=f"while true do {body} end")
        time.sleep(self.rng.random() / 10)
        self.raw.notify("cancelled", requestId=number)
        script = "for _, row in ipairs(listScans()) do dropScan(row.set) end return 1"
        assert self._replies([self.raw.start("lua", script=script)])[0]["results"] == {"return": 1}

    def step_values_and_paths(self):
        script = f"""local all = scanValue(nil, {{{lua_scope(self.block, SIZE)}}})
            local few, paths = refineScan(all, "eq", {self.number}), scanPointerPaths({self.health}, {{max_depth = 3}})
            dropScan(all) dropScan(few) dropScan(paths)
            return {{few.sample, paths.sample[1].address}}"""
        rows, goal = self.lua(script)
        assert ([row["address"] for row in rows], goal) == (self.planted, self.health)

    def step_freeze_and_undo(self):
        self.lua(f"freezeValue({self.health}, 'int32', 999)")
        self.child.poke(self.health, bytes(4))
        self.lua(_UNTIL + f"until_true(function() return readInteger({self.health}) == 999 end)")
        assert (self.lua("return undoChanges().conflicts"), self.child.peek(self.health, 2)) == ([], b"\xdb\x02")

    def step_trace_watch_and_call(self):
        counter, add, mix = self.engine.held_by("counter_address"), self.engine["add_at"], self.work["mix"]
        first, second = self.rng.sample(["watch", "busy"], 2)
        script = f"""local watch, busy, mix = watchMemory({counter}, 8), traceFunction({add}), traceFunction({mix})
            local result = callFunction({mix}, {{args = {{2, 3}}}})
            local function check(id, is_right)
                local rows = readEvents(id, 999).rows
                for _, row in ipairs(rows) do assert(is_right(row), "a stray row") end
                return #rows > 0
            end
            local function adds(row) return row.address == {add} end
            local function counts(row) return row.args[1] == {counter} end
            until_true(function() return check(watch, adds) end)
            until_true(function() return check(busy, counts) end)
            sleep(20) stopEvents(mix) stopEvents({first}) stopEvents({second})
            check(watch, adds) check(busy, counts)
            return {{result, readEvents(mix).rows[1].result}}"""
        assert self.lua(_UNTIL + script) == [2 * 31 + (3 ^ 0x5555)] * 2

    def step_types_and_names(self):
        script = f"""defineTypes("struct Vitals {{ int mana, health; char spare[{self.rng.randrange(1, 99)}]; }};")
            defineName("health", "{self.child.name}!the_world->team->leader->health")
            local values = {{readValue("$health"), readValue("$health-4", "Vitals").health}}
            removeName("health")
            return values"""
        assert self.lua(script) == [731, 731]

    def step_patch(self):
        number = self.rng.randrange(1000)
        self.lua(f"definePatch('fixed', {self.work['mix']}, {{assembly = 'mov eax, {number}; ret'}})")
        self.lua("setPatch('fixed', true)")
        assert self.work.run("drive_mix", 1) == number
        self.lua("setPatch('fixed', false) removePatch('fixed')")
        assert self.work.run("drive_mix", 1) == 7 ^ 0x5555

    def step_stacks(self):
        groups = self.lua("return backtraces({locals = true}).groups")
        serving = [frame for group in groups for frame in group["frames"] if "!serve" in frame["at"]]
        assert serving and all("line" in frame["locals"] for frame in serving)

    def step_target_changes(self):
        scan = self.raw.start("scan", pattern=struct.pack("<I", self.number).hex(), scope={"kind": "process"})
        self.child.release(self.child.repeat(b"\1", MIB), MIB)
        if self.added < MOST_PER_TARGET:
            self.added += 1
            self.child.do("thread")
            path = self.raw.home / "libraries" / f"{self.added}{LIBRARY_SUFFIX}"
            self.child.do("load", text=str(path if path.exists() else copy_as(LIBRARY, path)))
        assert set(self.planted) <= set(addresses(self._replies([scan])[0]))

    def step_target_ends(self):
        if self.rng.random() < 0.6:
            return
        counter = self.engine.held_by("counter_address")
        self.lua(
            f"watchMemory({counter}, 8) traceFunction({self.engine['add_at']}) freezeValue({self.health}, 'int32', 1)"
        )
        self._check_unharmed()
        scan = self._start_scan()
        time.sleep(self.rng.random() / 100)
        self.child.kill()
        self._check_scan(self._replies([scan])[0], may_be_cut=True)
        self._start_target()
