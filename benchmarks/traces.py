"""Tracing many functions at once, and reading a full trace. These rows belong to the suite `hooks`."""

import statistics
from pathlib import Path

from benchmarks.report import Report, at_most, duration, expect, seconds
from tests.support.child import Child
from tests.support.client import Server, lua_list
from tests.support.crowd import crowd, object_functions
from tests.support.workloads import Workloads

THREADS, FUNCTIONS = 220, 100
BURST, BURSTS = 100_000, 8  # a burst fits the ring, and all of them the server's store
ROUNDS = 3
_PAGE = 20_000
# Both scripts look at the first and the last row of each page. Looking at all would add the same time to both.
_CHECK = "count, sum = count + #rows, sum + rows[1].sequence + rows[#rows].sequence + rows[#rows].args[1]"
_READ = f"""local count, sum = 0, 0
    repeat
      local events = readEvents(id, {_PAGE})
      local rows = events.rows
      {_CHECK}
    until events.pending == 0
    return {{count, sum}}"""
_BUILD = f"""local count, sum = 0, 0
    for first = 0, {BURST * BURSTS} - 1, {_PAGE} do
      local rows = {{}}
      for i = 1, {_PAGE} do
        local n = first + i - 1
        rows[i] = {{sequence = n, tid = 1, caller = 2, at = "a!b+0x10", result = n, args = {{n % {BURST}, n, n, n}}}}
      end
      {_CHECK}
    end
    return {{count, sum}}"""


def measure(report: Report, home: Path) -> None:
    with Server(home) as server:
        _measure_reading(report, server)
        _measure_many(report, server)


def _measure_reading(report: Report, server: Server) -> None:
    last_rows = range(_PAGE - 1, BURST * BURSTS, _PAGE)
    answer = [BURST * BURSTS, sum((last - _PAGE + 1) + last + last % BURST for last in last_rows)]
    with Child() as child:
        work = Workloads(child)
        server.ok("attach", pid=child.pid)

        def fill() -> None:
            server.lua(f"id = traceFunction({work['mix_framed']})")
            for burst in range(1, BURSTS + 1):
                expect(work.run("time_mix_framed", BURST) > 0, True)
                expect(server.lua("return readEvents(id, 0).pending"), burst * BURST)
            server.lua("stopEvents(id)")

        rounds = []
        for _ in range(ROUNDS):
            fill()
            rounds.append(
                [seconds(lambda script=script: expect(server.lua(script), answer)) for script in (_READ, _BUILD)]
            )
    reading, building = (statistics.median(column) for column in zip(*rounds, strict=True))
    share = at_most(reading / building, 5, "× the time that Lua takes to build them")
    report.row(f"Reading a full trace of {BURST * BURSTS:,} rows", duration(reading), share)


def _measure_many(report: Report, server: Server) -> None:
    """Each round has a new program, so no function's hook is left from an earlier one."""
    names = object_functions()
    rounds = []
    for _ in range(ROUNDS):
        with crowd(THREADS) as program:
            digest = program.work()
            server.ok("attach", pid=program.pid)
            server.lua(f"stopEvents(traceFunction({names[0]!r}))")  # which sets up what all hooks share
            ones = [_time_trace(server, repr(name)) for name in names[1:4]]
            starting = seconds(lambda: _start(server, lua_list(names[4 : 4 + FUNCTIONS])))
            expect(server.lua("return #listHooks()"), FUNCTIONS)
            expect(program.work(), digest)
            stopping = seconds(lambda: server.lua("stopEvents(id)"))
            expect(server.lua("return {#listHooks(), readEvents(id, 0).pending > 0}"), [0, True])
            expect(program.work(), digest)
        rounds.append([starting, stopping, *(statistics.median(column) for column in zip(*ones, strict=True))])
    starting, stopping, starting_one, stopping_one = (statistics.median(column) for column in zip(*rounds, strict=True))
    for title, many, one in (("Tracing", starting, starting_one), ("Restoring", stopping, stopping_one)):
        share = at_most(many / one, 5, f"× one, which takes {duration(one)}")
        report.row(f"{title} {FUNCTIONS} functions among {THREADS} threads", duration(many), share)


def _start(server: Server, functions: str) -> None:
    server.lua(f"id = traceFunction({functions})")


def _time_trace(server: Server, function: str) -> tuple[float, float]:
    return seconds(lambda: _start(server, function)), seconds(lambda: server.lua("stopEvents(id)"))
