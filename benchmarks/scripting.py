"""Reads from Lua, their memory, and start-up."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.baseline import bare_reader, resident_mebibytes
from benchmarks.peers import published_server
from benchmarks.report import Report, at_most, duration, expect, interleaved, lead
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import SERVER, Server
from tests.support.raw import RawServer

READS = 20_000 if WINDOWS else 500_000
WRITES = 5_000 if WINDOWS else 100_000


def measure(report: Report, home: Path) -> None:
    report.section("Lua and start-up")
    with Child() as child:
        block = child.repeat(b"\x01\0\0\0", 32 * MIB)
        with Server(home) as server:
            server.ok("attach", pid=child.pid)
            read = bare_reader(child.pid, 4)
            script = f"local sum = 0 for i = 0, {READS - 1} do sum = sum + readInteger({block} + 4 * i) end return sum"
            ours, bare = interleaved(
                7,
                lambda: expect(server.lua(script), READS),
                lambda: expect(sum(map(read, range(block, block + 4 * READS, 4))), READS),
            )
            writing = _write_loop(server, child)
        report.row(
            "`readInteger` in a loop", duration(ours / READS), at_most(ours / bare, 3, "× the time of a ctypes read")
        )
        report.row("`writeInteger` in a loop, journalled on disk", duration(writing / WRITES))
        added = _memory_added(home, child, f"kept = readBytes({block}, {4 * MIB}) return #kept", 4 * MIB)
        report.row("`readBytes` of 4 MiB", at_most(added[1], 100, "MiB at its peak"))
        added = _memory_added(home, child, f"kept = readRaw({block}, {32 * MIB}) return #kept", 32 * MIB)
        report.row(
            "`readRaw` of 32 MiB", f"{added[1]:.0f} MiB at its peak", at_most(added[0] / 32, 1.2, "× the bytes kept")
        )
    _measure_start_up(report, home)


def _write_loop(server: Server, child: Child) -> float:
    block = child.map(MIB)
    started = time.perf_counter()
    server.lua(f"for i = 1, {WRITES} do writeInteger({block} + 4 * i, i) end")
    elapsed = time.perf_counter() - started
    expect(int.from_bytes(child.peek(block + 4 * WRITES, 4), "little"), WRITES)
    expect(server.ok("attach", pid=child.pid)["changes"], WRITES)
    return elapsed


def _memory_added(home: Path, child: Child, script: str, expected: int) -> tuple[float, float]:
    """What the script leaves resident, and what it needed at its peak."""
    with Server(home / "fresh") as server:
        server.ok("attach", pid=child.pid)
        server.ok("scan", pattern="00", mode="first")  # so that the scanner's libraries have finished loading
        before, _ = resident_mebibytes(server)
        expect(server.lua(script), expected)
        now, peak = resident_mebibytes(server)
    return now - before, peak - before


def _measure_start_up(report: Report, home: Path) -> None:
    """The server lists its tools before it has loaded them, so the wait for a first call is shown too."""
    commands = list(filter(None, (SERVER, published_server())))
    imports, starts = [], [[] for _ in commands]
    for _ in range(7):
        imports.append(_import_of_the_sdk())
        for command, times in zip(commands, starts, strict=True):
            times.append(_start_up(home, command))
    for stage, (reply, target) in enumerate((("`tools/list`", 0.5), ("a first call", None))):
        ours, *theirs = (statistics.median(each[stage] for each in times) for times in starts)
        report.row(
            f"Start-up, to the reply to {reply}",
            duration(ours),
            at_most(ours / statistics.median(imports), target, "× the time to import the MCP SDK"),
            *(lead("0.4.0", peer / ours, 1) for peer in theirs),
        )


def _start_up(home: Path, command: list[str]) -> tuple[float, float]:
    """Return the seconds until the list of tools, and until the reply to a script that is sent at once."""
    started = time.perf_counter()
    with RawServer(home, command=command) as server:
        tools = server.reply_to(server.request("tools/list"))["tools"]
        listed = time.perf_counter() - started
        reply = server.call("lua", script="addResult('answer', 6 * 7)")
        called = time.perf_counter() - started
        expect((len(tools), reply["results"]["answer"]), (11, 42))
    return listed, called


def _import_of_the_sdk() -> float:
    """The life of a process that does nothing else. It leaves at once, since a server's end is not timed either."""
    started = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import os, mcp.server.lowlevel; os._exit(0)"], check=True)
    return time.perf_counter() - started
