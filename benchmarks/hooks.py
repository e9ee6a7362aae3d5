"""Hooked calls, draining the ring, and native calls."""

import statistics
from contextlib import ExitStack
from pathlib import Path

from benchmarks import peers, traces
from benchmarks.report import Report, at_most, duration, expect, interleaved, lead, seconds
from tests.support.child import Child
from tests.support.client import Server
from tests.support.workloads import Workloads

BURST = 30_000  # fits the ring, so that every call is recorded
FLOOD = 5_000_000  # many times what the ring and the server hold
ROUNDS = 15
DRAINED = 10_000
NATIVE_CALLS = 100
_RING = "createRingBuffer({entry_count = 32768, max_data_size = 16})"
_DRAIN = f"""local count, sum = 0, 0
    while count < {DRAINED} do
      for _, entry in ipairs(readRingBuffer(500)) do count, sum = count + 1, sum + entry.arg0 end
    end
    return sum"""


class Subject:
    """A child of its own for each tool."""

    def __init__(self, stack: ExitStack) -> None:
        self.child = stack.enter_context(Child())
        self.work = Workloads(self.child)
        self.function = self.work["mix_framed"]
        self._drive = self.work["time_mix_framed"]

    def nanoseconds_a_call(self, count: int) -> float:
        """Timed inside the child, which answers 0 for a wrong sum."""
        elapsed = self.work.run(self._drive, count)
        expect(elapsed > 0, True)
        return elapsed / count


class Hooked(Subject):
    def __init__(self, stack: ExitStack, home: Path, **options: object) -> None:
        super().__init__(stack)
        self._server = stack.enter_context(Server(home, **options))
        self._server.ok("attach", process_name=self.child.name, pid=self.child.pid)
        self._add = self.child.own_symbol("add_numbers")

    def lua(self, script: str) -> object:
        return self._server.ok("lua", script=script)["results"].get("return")

    def recorded_burst(self, count: int) -> float:
        """In a new ring, since 0.4.0 takes seconds to empty one."""
        expect(self.lua(f"unhookFunction({self.function}) destroyRingBuffer() {_RING} return true"), True)
        expect(self.lua(f"return hookFunction({self.function}) ~= nil"), True)
        cost = self.nanoseconds_a_call(count)
        expect(self.lua("return ringBufferStats().total_captured"), count)
        return cost

    def traced_burst(self, options: str, counted_as: str) -> float:
        """Of calls with a text and a number, all of which `readEvents` must count in the field `counted_as`."""
        trace = self.lua(f"unhookFunction({self.function}) return traceFunction({self.function}, {{{options}}})")
        elapsed = self.work.run("time_mix_framed_text", BURST)
        expect(elapsed > 0, True)
        expect(self.lua(f"stopEvents({trace}) return readEvents({trace}, 0).{counted_as}"), BURST)
        return elapsed / BURST

    def dropped_in_a_flood(self) -> int:
        """Of calls at the highest rate, of which `where` keeps only the last."""
        where = f"where = {{arg = 1, equals = {FLOOD - 1}}}"
        trace = self.lua(f"unhookFunction({self.function}) return traceFunction({self.function}, {{{where}}})")
        self.nanoseconds_a_call(FLOOD)
        fields = "#events.rows, events.rejected + events.dropped, events.dropped"
        *counts, dropped = self.lua(f"stopEvents({trace}) local events = readEvents({trace}) return {{{fields}}}")
        expect(counts, [1, FLOOD - 1])
        return dropped

    def drain_seconds(self) -> float:
        self.recorded_burst(DRAINED)
        return seconds(lambda: expect(self.lua(_DRAIN), sum(range(DRAINED))))

    def native_calls(self) -> None:
        script = f"local sum = 0 for i = 1, {NATIVE_CALLS} do sum = sum + executeCode({self._add}, i, 1) end return sum"
        expect(self.lua(f"allowUnsafeCodeExecution() {script}"), sum(range(2, NATIVE_CALLS + 2)))


def measure(report: Report, home: Path) -> None:
    report.section("Hooks and calls")
    with ExitStack() as stack:
        plain, ours = Subject(stack), Hooked(stack, home)
        servers = [ours]
        if published := peers.published_server():
            servers.append(Hooked(stack, home, command=published))
        rounds = [
            [plain.nanoseconds_a_call(BURST), *(tool.recorded_burst(BURST) for tool in servers)] for _ in range(ROUNDS)
        ]
        bare, cost, *theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        leads = [lead("0.4.0", peer / cost, 0.5) for peer in theirs]
        if peers.folder_of("frida"):
            leads.append(lead("Frida", _frida_nanoseconds(Subject(stack)) / cost, 5))
        report.row("A hooked call, registers only", f"{cost:.0f} ns; {bare:.0f} ns unhooked", *leads)
        _measure_rejected(report, ours)
        rounds = [[tool.drain_seconds() for tool in servers] for _ in range(5)]
        drain, *theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        leads = [lead("0.4.0", peer / drain, 10) for peer in theirs]
        report.row("Draining the ring into Lua", f"{DRAINED / drain:,.0f} entries/s", *leads)
        calls, *theirs = interleaved(7, *(tool.native_calls for tool in servers))
        report.row("A native call", duration(calls / NATIVE_CALLS), *(lead("0.4.0", peer / calls) for peer in theirs))
    traces.measure(report, home)


def _measure_rejected(report: Report, ours: Hooked) -> None:
    """The text differs in its last character, which is the most that a rejection can cost."""
    for title, type_name, other in (("a number", "int64", "1"), ("text", "cstring", "'key:000000000043'")):
        recording = f"args = {{'{type_name}'}}"
        rejecting = f"{recording}, where = {{arg = 1, equals = {other}}}"
        rounds = [(ours.traced_burst(recording, "pending"), ours.traced_burst(rejecting, "rejected")) for _ in range(5)]
        recorded, rejected = (statistics.median(column) for column in zip(*rounds, strict=True))
        share = at_most(rejected / recorded, 1, "× the time of a recorded call")
        report.row(f"A call that `where` rejects: {title}", f"{rejected:,.0f} ns", share)
    report.row(f"{FLOOD:,} rejected calls in a tight loop", at_most(ours.dropped_in_a_flood(), 0, "dropped"))


def _frida_nanoseconds(subject: Subject) -> float:
    with peers.driver("frida", subject.child.pid) as call:
        call("hook", hex(subject.function))
        cost = statistics.median(subject.nanoseconds_a_call(BURST) for _ in range(ROUNDS))
        expect(call("count"), BURST * ROUNDS)
    return cost
