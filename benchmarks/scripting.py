"""Reads from Lua, their memory, and start-up."""

import statistics
import time
from pathlib import Path

from benchmarks.baseline import bare_reader, peer_command, resident_mebibytes
from benchmarks.report import Report, expect, interleaved
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import SERVER, Server
from tests.support.raw import RawServer

READS = 20_000 if WINDOWS else 500_000


def measure(report: Report, home: Path, peer_folder: Path | None) -> None:
    print("\nLua and start-up")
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
        times = f"{ours / READS * 1e6:.2f} us; bare {bare / READS * 1e6:.2f} us"
        report.row("readInteger in a loop", times, report.at_most(ours / bare, 3, "x a ctypes read"))
        added = _memory_added(home, child, f"kept = readBytes({block}, {4 * MIB}) return #kept", 4 * MIB)
        report.row("readBytes of 4 MiB", f"peak {added[1]:.0f} MiB", report.at_most(added[1], 100, "MiB"))
        added = _memory_added(home, child, f"kept = readRaw({block}, {32 * MIB}) return #kept", 32 * MIB)
        report.row("readRaw of 32 MiB", f"peak {added[1]:.0f} MiB", report.at_most(added[0] / 32, 1.2, "x the bytes"))
    commands = [SERVER, *([peer_command(peer_folder)] if peer_folder else [])]
    rounds = [[_start_up(home, command) for command in commands] for _ in range(7)]
    ours, *theirs = (statistics.median(column) for column in zip(*rounds, strict=True))
    report.row("start-up", f"{ours:.2f} s", *(report.at_most(ours / peer, 1, "x 0.4.0") for peer in theirs))


def _memory_added(home: Path, child: Child, script: str, expected: int) -> tuple[float, float]:
    """What the script leaves resident, and what it needed at its peak."""
    with Server(home) as server:
        server.ok("attach", pid=child.pid)
        server.ok("scan", pattern="00", mode="first")  # so that the scanner's libraries have finished loading
        before, _ = resident_mebibytes(server)
        expect(server.lua(script), expected)
        now, peak = resident_mebibytes(server)
    return now - before, peak - before


def _start_up(home: Path, command: list[str]) -> float:
    started = time.perf_counter()
    with RawServer(home, command=command) as server:
        elapsed = time.perf_counter() - started
        expect(server.greeting["serverInfo"]["name"], "memscope-mcp")
    return elapsed
