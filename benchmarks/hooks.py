"""Hooked calls, draining the ring, and native calls."""

import statistics
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from benchmarks.baseline import peer_command
from benchmarks.report import Report, expect, interleaved, seconds
from tests.support.child import Child
from tests.support.client import Server
from tests.support.workloads import Workloads

BURST = 30_000  # fits the ring, so that every call is recorded
ROUNDS = 15
DRAINED = 10_000
NATIVE_CALLS = 100
_RING = "createRingBuffer({entry_count = 32768, max_data_size = 16})"
_DRAIN = f"""local count, sum = 0, 0
    while count < {DRAINED} do
      for _, entry in ipairs(readRingBuffer(500)) do count, sum = count + 1, sum + entry.arg0 end
    end
    return sum"""
_FRIDA = """
import sys, frida
script = frida.attach(int(sys.argv[1])).create_script('''
    const count = Memory.alloc(8)
    const callbacks = new CModule(`
        #include <gum/guminterceptor.h>
        extern volatile guint64 count;
        void onEnter(GumInvocationContext *call) { count += gum_invocation_context_get_nth_argument(call, 1) != NULL; }
        void onLeave(GumInvocationContext *call) { gum_invocation_context_get_return_value(call); }`, {count})
    Interceptor.attach(ptr("%s"), callbacks)
    rpc.exports = {count: () => count.readU64().toNumber()}''' % sys.argv[2])
script.load()
for _ in sys.stdin:
    print(script.exports_sync.count(), flush=True)
"""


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

    def drain_seconds(self) -> float:
        self.recorded_burst(DRAINED)
        return seconds(lambda: expect(self.lua(_DRAIN), sum(range(DRAINED))))

    def native_calls(self) -> None:
        script = f"local sum = 0 for i = 1, {NATIVE_CALLS} do sum = sum + executeCode({self._add}, i, 1) end return sum"
        expect(self.lua(f"allowUnsafeCodeExecution() {script}"), sum(range(2, NATIVE_CALLS + 2)))


def measure(report: Report, home: Path, peer_folder: Path | None) -> None:
    print("\nHooks and calls")
    with ExitStack() as stack:
        plain, ours = Subject(stack), Hooked(stack, home)
        servers = [ours]
        if peer_folder and sys.platform == "win32":
            servers.append(Hooked(stack, home, command=peer_command(peer_folder)))
        rounds = [
            [plain.nanoseconds_a_call(BURST), *(tool.recorded_burst(BURST) for tool in servers)] for _ in range(ROUNDS)
        ]
        bare, cost, *theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        cells = [f"0.4.0 {peer:.0f} ns: " + report.at_most(cost / peer, 2, "x") for peer in theirs]
        if peer_folder and sys.platform != "win32":
            frida = _frida_nanoseconds(Subject(stack), peer_folder)
            cells.append(f"Frida {frida:.0f} ns: " + report.at_most(cost / frida, 0.2, "x"))
        report.row("a hooked call, registers only", f"{cost:.0f} ns; unhooked {bare:.0f} ns", *cells)
        rounds = [[tool.drain_seconds() for tool in servers] for _ in range(5)]
        drain, *theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
        cells = [report.at_least(peer / drain, 10, "x 0.4.0") for peer in theirs]
        report.row("draining the ring into Lua", f"{DRAINED / drain:,.0f} entries/s", *cells)
        calls, *theirs = interleaved(7, *(tool.native_calls for tool in servers))
        cells = [report.at_most(calls / peer, 1, "x 0.4.0's time") for peer in theirs]
        report.row("a native call", f"{calls / NATIVE_CALLS * 1e3:.2f} ms", *cells)


def _frida_nanoseconds(subject: Subject, folder: Path) -> float:
    command = [sys.executable, "-S", "-c", _FRIDA, str(subject.child.pid), hex(subject.function)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"PYTHONPATH": str(folder)}, text=True, **pipes) as frida:

        def count() -> int:
            print(file=frida.stdin, flush=True)
            return int(frida.stdout.readline())

        expect(count(), 0)
        cost = statistics.median(subject.nanoseconds_a_call(BURST) for _ in range(ROUNDS))
        expect(count(), BURST * ROUNDS)
    return cost
