"""Value scans and pointer paths on a live heap, beside the copy limit, scanmem and PyMemoryEditor."""

import random
import re
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.baseline import bare_chunks, copy_loop, resident_mebibytes
from benchmarks.report import Report, expect, interleaved, seconds
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import Server, lua_scope

HEAP = 1024 * MIB
RARE, PLANTED, ROOTS = 0x5EED_F00D, 10, 200
OFFSETS = (0x150, 0x18, 0x7A8, 0x40, 0x1C)
ROUNDS = 3 if WINDOWS else 7
_MEMORY_EDITOR = """
import sys, time
from PyMemoryEditor import OpenProcess
with OpenProcess(pid=int(sys.argv[1])) as process:
    started = time.perf_counter()
    found = list(process.search_by_value(int, 4, int(sys.argv[2]), writeable_only=True))
print(time.perf_counter() - started, *found)
"""


class Heap:
    """Holds a rare number ten times, and one true path of depth 5 among those from 200 other roots."""

    def __init__(self, child: Child, size: int) -> None:
        self.child, self.size = child, size
        self.start = child.map(size)
        self.scope = lua_scope(self.start, size)
        child.do("heap", self.start, size)
        rng = random.Random(1)
        places = rng.sample(range(self.start, self.start + size - 4096, 4096), PLANTED + len(OFFSETS) + ROOTS)
        self.planted = sorted(place + 12 for place in places[:PLANTED])
        for place in self.planted:
            child.poke(place, struct.pack("<i", RARE))
        child.poke(child.own_symbol("zeroed_globals"), struct.pack(f"<{ROOTS}Q", *places[-ROOTS:]))
        self.goal = self.root = child.own_symbol("the_world")
        for place, offset in zip(places[PLANTED:], OFFSETS, strict=False):
            child.poke(self.goal, struct.pack("<Q", place))
            self.goal = place + offset
        self.zeros = self.pointers = 0
        for chunk in bare_chunks(child.pid, self.start, size):
            words = np.frombuffer(chunk, np.int64)
            self.zeros += int((words.view(np.int32) == 0).sum())
            self.pointers += int(((words >= self.start) & (words < self.start + size)).sum())

    def first_scan(self, server: Server) -> None:
        script = f"local found = scanValue({RARE}, {{{self.scope}}}) return scanResults(found), dropScan(found)"
        expect([row["address"] for row in server.lua(script)[0]], self.planted)

    def zero_scan(self, server: Server) -> None:
        script = f"local found = scanValue(0, {{{self.scope}}}) dropScan(found) return found.count"
        expect(server.lua(script), self.zeros)

    def unknown_then_changed(self, server: Server, step: int = MIB) -> None:
        expect(server.lua(f"all = scanValue(nil, {{{self.scope}}}) return all.count"), self.size // 4)
        self.child.do("bump", self.start + 12, self.size - 12, f"{step:x}")
        script = "local changed = refineScan(all, 'changed') dropScan(all) dropScan(changed) return changed.count"
        expect(server.lua(script), self.size // step)

    def paths(self, server: Server) -> None:
        script = f"""local found = scanPointerPaths({self.goal})
            local all = filterPointerPaths(found, {{address = {self.goal}}})
            local true_path = "[[[[[" .. formatAddress({self.root}) .. "{"".join(f"]+0x{n:X}" for n in OFFSETS)}"
            local has_it = false
            for _, row in ipairs(scanResults(found, {{limit = 10000}})) do has_it = has_it or row.path == true_path end
            return {{has_it, all.count == found.count, found.status.termination ~= "search_limit"}}"""
        expect(server.ok("lua", script=script)["results"]["return"], [True, True, True])


def measure(report: Report, home: Path, editor_folder: Path | None) -> None:
    print("\nValues and pointer paths in a 1 GiB heap")
    with Child() as child, Child() as small_child:
        heap, tenth = Heap(child, HEAP), Heap(small_child, HEAP // 10 // MIB * MIB)
        copy = copy_loop(child.pid, heap.start, HEAP)

        def timed(title: str, work: Callable[[Heap, Server], None]) -> tuple[float, float, float]:
            """Its time, the copy's, and the bytes that it added to a new server."""
            with _attached(home, heap) as server, _attached(home, tenth) as other:
                before = resident_mebibytes(server)[0]
                limit, whole, part = interleaved(ROUNDS, copy, lambda: work(heap, server), lambda: work(tenth, other))
                report.row(f"{title}, 10 x the heap", report.at_most(whole / part, 12, "x"))
                return whole, limit, (resident_mebibytes(server)[1] - before) * MIB

        ours, limit, _ = timed("first int32 scan", Heap.first_scan)
        report.row("first int32 scan", f"{ours * 1000:.0f} ms", report.at_least(limit / ours, 0.6, "x copy"))
        if not WINDOWS and editor_folder:
            for name, theirs, target in (
                ("scanmem", _scanmem(heap), 15),
                ("PyMemoryEditor", _memory_editor(heap, editor_folder), None),
            ):
                report.row(f"  {name}", f"{theirs:.1f} s", report.at_least(theirs / ours, target, "x"))
        with _attached(home, heap) as server:
            server.lua(f"few = scanValue({RARE}, {{{heap.scope}}})")
            (time,) = interleaved(ROUNDS, lambda: expect(server.lua(f"return refineScan(few, {RARE}).count"), PLANTED))
        report.row("refining 10 hits", f"{time * 1000:.1f} ms", report.at_most(time / limit, 0.1, "x the copy time"))
        time, limit, added = timed("scan for 0", Heap.zero_scan)
        report.row("scan for 0", f"{time * 1000:.0f} ms", report.at_most(added / HEAP, 1.2, "x the bytes"))
        for title, work, most_time, unit, most_memory in (
            ("pointer paths, depth 5", Heap.paths, 40, (heap.pointers, "bytes a pointer"), 32),
            ("unknown, then changed", Heap.unknown_then_changed, 12, (HEAP, "x the bytes"), 1.2),
            (
                "  a quarter changed, which spills",
                partial(Heap.unknown_then_changed, step=16),
                None,
                (HEAP, "x the bytes"),
                None,
            ),
        ):
            time, limit, added = timed(title, work)
            speed = report.at_most(time / limit, most_time, "x the copy time")
            report.row(title, f"{time:.2f} s", speed, report.at_most(added / unit[0], most_memory, unit[1]))


@contextmanager
def _attached(home: Path, heap: Heap) -> Iterator[Server]:
    with Server(home) as server:
        server.ok("attach", pid=heap.child.pid)
        server.lua(f"dropScan(scanValue(nil, {{{lua_scope(heap.start, 16)}}}))")  # loads the libraries
        yield server


def _scanmem(heap: Heap) -> float:
    command = ["scanmem", "--pid", str(heap.child.pid), "-c", f"option scan_data_type int32;{RARE};list;exit"]
    output: list[str] = []
    time = seconds(lambda: output.append(subprocess.run(command, capture_output=True, text=True, input="").stdout))
    found = [int(address, 16) for address in re.findall(r"^\[ *\d+\] +([0-9a-f]+),", output[0], re.MULTILINE)]
    expect([address for address in found if address % 4 == 0 and 0 <= address - heap.start < HEAP], heap.planted)
    return time


def _memory_editor(heap: Heap, folder: Path) -> float:
    command = [sys.executable, "-S", "-c", _MEMORY_EDITOR, str(heap.child.pid), str(RARE)]
    time, *found = subprocess.check_output(command, env={"PYTHONPATH": str(folder)}, text=True).split()
    expect([address for address in map(int, found) if 0 <= address - heap.start < HEAP], heap.planted)
    return float(time)
