"""Value scans and pointer paths on a live heap, beside the copy limit, scanmem and PyMemoryEditor."""

import json
import random
import struct
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import peers
from benchmarks.baseline import bare_chunks, copy_loop, copy_mebibytes, resident_mebibytes
from benchmarks.peers import scanmem
from benchmarks.report import Figure, Report, at_least, at_most, duration, expect, interleaved, lead
from tests.support.child import MIB, PAGE, TARGET, WINDOWS, Child, built_for
from tests.support.client import Server, lua_scope

HEAP = 1024 * MIB
RARE, PLANTED, ROOTS = 0x5EED_F00D, 10, 200
OFFSETS = (0x150, 0x18, 0x7A8, 0x40, 0x1C)
ROUNDS = 3 if WINDOWS else 5
UNITS = 4_200_000  # in 1.2 GiB
SCANMEM_SHARE = 16 * MIB  # it would take minutes to follow an unknown value through the whole heap


class Heap:
    """Holds a rare number ten times, and one true path of depth 5 among those from 200 other roots."""

    def __init__(self, child: Child, size: int) -> None:
        self.child, self.size = child, size
        self.start = child.map(size + 2 * PAGE) + PAGE
        for fence in (self.start - PAGE, self.start + size):  # a peer can only be told to scan a whole region
            child.protect(fence, "none")
        self.scope = lua_scope(self.start, size)
        child.do("heap", self.start, size)
        rng = random.Random(1)
        places = rng.sample(range(self.start, self.start + size - 4096, 4096), PLANTED + len(OFFSETS) + ROOTS)
        self.planted = sorted(place + 12 for place in places[:PLANTED])
        for place in self.planted:
            child.poke(place, struct.pack("<i", RARE))
        child.poke(child.own_symbol("zeroed_globals"), b"".join(map(child.pointer, places[-ROOTS:])))
        self.goal = self.root = child.own_symbol("the_world")
        for place, offset in zip(places[PLANTED:], OFFSETS, strict=False):
            child.poke(self.goal, child.pointer(place))
            self.goal = place + offset
        self.zeros = self.pointers = 0
        for chunk in bare_chunks(child.pid, range(self.start, self.start + size, MIB)):
            words = np.frombuffer(chunk, f"<u{child.pointer_size}")
            self.zeros += int((words.view(np.int32) == 0).sum())
            self.pointers += int(((words >= self.start) & (words < self.start + size)).sum())

    def bump(self, step: int = MIB) -> None:
        self.child.do("bump", self.start + 12, self.size - 12, f"{step:x}")

    def first_scan(self, server: Server, alignment: int = 4) -> list[int]:
        options = f"{{alignment = {alignment}, {self.scope}}}"
        script = f"local found = scanValue({RARE}, {options}) return scanResults(found), dropScan(found)"
        found = [row["address"] for row in server.lua(script)[0]]
        expect([address for address in found if address % 4 == 0], self.planted)
        return found

    def zero_scan(self, server: Server) -> None:
        script = f"local found = scanValue(0, {{{self.scope}}}) dropScan(found) return found.count"
        expect(server.lua(script), self.zeros)

    def unknown_then_changed(self, server: Server, step: int = MIB) -> None:
        expect(server.lua(f"all = scanValue(nil, {{{self.scope}}}) return all.count"), self.size // 4)
        self.bump(step)
        script = "local changed = refineScan(all, 'changed') dropScan(all) dropScan(changed) return changed.count"
        expect(server.lua(script), self.size // step)

    def unknown_at_every_offset(self, server: Server) -> list[int]:
        expect(server.lua(f"all = scanValue(nil, {{alignment = 1, {self.scope}}}) return all.count"), self.size - 3)
        self.bump()
        script = "local changed = refineScan(all, 'changed') dropScan(all)"
        rows, _ = server.lua(f"{script} return scanResults(changed, {{limit = 1000}}), dropScan(changed)")
        return [row["address"] for row in rows]

    def paths(self, server: Server) -> None:
        _find_paths(server, self.root, self.goal)


class ObjectHeap:
    """CPython with so many objects that about every second word is a pointer. It also has one true path of depth 5."""

    def __init__(self, children: ExitStack, units: int) -> None:
        command = [sys.executable, "-P", str(Path(__file__).with_name("object_heap.py")), str(units), str([*OFFSETS])]
        process = children.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        self.pid, self.root, self.goal = json.loads(process.stdout.readline())

    def writable_regions(self, server: Server) -> list[range]:
        rows = server.lua("""local rows = {}
            for _, region in ipairs(getMemoryRegions("RW", 100000)) do rows[#rows + 1] = {region.base, region.size} end
            return rows""")
        return sorted((range(start, start + size) for start, size in rows), key=lambda region: region.start)

    def paths(self, server: Server) -> None:
        _find_paths(server, self.root, self.goal)


def _find_paths(server: Server, root: int, goal: int) -> None:
    script = f"""local found = scanPointerPaths({goal})
        local all = filterPointerPaths(found, {{address = {goal}}})
        local true_path = "[[[[[" .. formatAddress({root}) .. "{"".join(f"]+0x{n:X}" for n in OFFSETS)}"
        local has_it = false
        for _, row in ipairs(scanResults(found, {{limit = 10000}})) do has_it = has_it or row.path == true_path end
        return {{has_it, all.count == found.count, found.status.termination ~= "search_limit"}}"""
    expect(server.ok("lua", script=script)["results"]["return"], [True, True, True])


class Timing(NamedTuple):
    copy: float
    whole: float
    tenth: float
    added: float  # bytes, in a new server at its peak

    def time(self, target: float) -> Figure:
        return at_most(self.whole / self.copy, target, "× the copy time")

    def memory(self, target: float) -> Figure:
        return at_most(self.added / HEAP, target, "× the bytes in memory")

    def growth(self) -> Figure:
        return at_most(self.whole / self.tenth, 12, "× the time for a tenth")


class Bench:
    """A heap and one of a tenth its size, each in a program of this width."""

    def __init__(self, report: Report, home: Path, children: ExitStack, bits: int) -> None:
        self._report, self._home = report, home
        child, small_child = (children.enter_context(Child(built_for(bits, TARGET), bits=bits)) for _ in range(2))
        self.heap, self.tenth = Heap(child, HEAP), Heap(small_child, HEAP // 10 // MIB * MIB)
        self._copy = copy_loop(child.pid, self.heap.start, HEAP)

    def timed(self, work: Callable[[Heap, Server], None]) -> Timing:
        with self.attached(self.heap) as server, self.attached(self.tenth) as other:
            before = resident_mebibytes(server)[0]
            times = interleaved(ROUNDS, self._copy, lambda: work(self.heap, server), lambda: work(self.tenth, other))
            return Timing(*times, (resident_mebibytes(server)[1] - before) * MIB)

    def attached(self, heap: Heap) -> AbstractContextManager[Server]:
        return _attached(self._home, heap.child.pid, heap.start)

    def row(self, title: str, timing: Timing, *figures: Figure) -> None:
        self._report.row(title, duration(timing.whole), *figures, timing.growth())

    def paths(self, title: str) -> None:
        run = self.timed(Heap.paths)
        self.row(title, run, run.time(40), at_most(run.added / self.heap.pointers, 32, "bytes a pointer"))


def measure(report: Report, home: Path) -> None:
    report.section("Values and pointer paths")
    with ExitStack() as children:
        bench = Bench(report, home, children, 64)
        heap = bench.heap
        run = bench.timed(Heap.first_scan)
        speed = at_least(run.copy / run.whole, 0.6, "× copy")
        bench.row("First `int32` scan", run, speed, *_against_pymemoryeditor(heap, run.whole))
        with bench.attached(heap) as server:
            _first_scan_at_every_offset(report, heap, server)
            server.lua(f"few = scanValue({RARE}, {{{heap.scope}}})")
            (time,) = interleaved(ROUNDS, lambda: expect(server.lua(f"return refineScan(few, {RARE}).count"), PLANTED))
        report.row("Refining 10 hits", duration(time), at_most(time / run.copy, 0.1, "× the copy time"))
        run = bench.timed(Heap.zero_scan)
        bench.row("Scan for 0", run, run.memory(1.2))
        bench.paths("Pointer paths, depth 5")
        run = bench.timed(Heap.unknown_then_changed)
        bench.row("Unknown value, then `changed`", run, run.time(12), run.memory(1.2))
        run = bench.timed(partial(Heap.unknown_then_changed, step=16))
        bench.row("The same with a quarter changed, so that 1 GiB spills to disk", run, run.time(12), run.memory(1.2))
    with Child() as child, _attached(home, child.pid, (heap := Heap(child, SCANMEM_SHARE)).start) as server:
        _unknown_value_at_every_offset(report, heap, server)
    with ExitStack() as children:
        Bench(report, home, children, 32).paths("Pointer paths in a 32-bit program")
    _paths_among_objects(report, home)


@contextmanager
def _attached(home: Path, pid: int, readable: int) -> Iterator[Server]:
    with Server(home) as server:
        server.ok("attach", pid=pid)
        server.lua(f"dropScan(scanValue(nil, {{{lua_scope(readable, 16)}}}))")  # loads the libraries
        yield server


def _against_pymemoryeditor(heap: Heap, ours: float) -> Iterator[Figure]:
    if peers.folder_of("pymemoryeditor"):
        with peers.driver("pymemoryeditor", heap.child.pid) as call:
            theirs, found = call("scan_int32", RARE, heap.start, heap.size)
        expect(found, heap.planted)
        yield lead("PyMemoryEditor", theirs / ours)


def _first_scan_at_every_offset(report: Report, heap: Heap, server: Server) -> None:
    """scanmem tests every offset, so here we do too."""
    (ours,) = interleaved(ROUNDS, lambda: heap.first_scan(server, alignment=1))
    leads = []
    if scanmem.INSTALLED:
        theirs, found = scanmem.scan_int32(heap.child.pid, heap.start, heap.size, str(RARE))
        expect(found, heap.first_scan(server, alignment=1))
        leads.append(lead("scanmem", theirs / ours, 15))
    report.row("First `int32` scan, at every offset", duration(ours), *leads)


def _unknown_value_at_every_offset(report: Report, heap: Heap, server: Server) -> None:
    # Each bump changes the lowest byte of a number, and so the four values that hold this byte.
    bumped = range(heap.start + 12, heap.start + heap.size, MIB)
    changed = [address for place in bumped for address in range(place - 3, place + 1)]
    for place in bumped:
        heap.child.poke(place, b"\0")  # so that no bump carries into the next byte
    (ours,) = interleaved(ROUNDS, lambda: expect(heap.unknown_at_every_offset(server), changed))
    leads = []
    if scanmem.INSTALLED:
        theirs, found = scanmem.scan_int32(heap.child.pid, heap.start, heap.size, "snapshot", heap.bump, "!=")
        expect(found, changed)
        leads.append(lead("scanmem", theirs / ours))
    report.row(f"Unknown value, then `changed`, at every offset of {heap.size // MIB} MiB", duration(ours), *leads)


def _paths_among_objects(report: Report, home: Path) -> None:
    with ExitStack() as stack:
        heap, tenth = ObjectHeap(stack, UNITS), ObjectHeap(stack, UNITS // 10)
        server, other = (stack.enter_context(_attached(home, each.pid, each.root)) for each in (heap, tenth))
        regions = heap.writable_regions(server)
        mebibytes = [start for region in regions for start in range(region.start, region.stop - MIB + 1, MIB)]
        pointers = _count_pointers(heap.pid, mebibytes, regions)
        before = resident_mebibytes(server)[0]
        actions = (copy_mebibytes(heap.pid, mebibytes), partial(heap.paths, server), partial(tenth.paths, other))
        run = Timing(*interleaved(3, *actions), (resident_mebibytes(server)[1] - before) * MIB)
    report.row(
        "Pointer paths in CPython's heap, which is dense with pointers",
        f"{duration(run.whole)} for {pointers / 1e6:.0f} million in {len(mebibytes) / 1024:.1f} GiB",
        run.time(20),
        at_most(run.added / pointers, 16, "bytes a pointer"),
        run.growth(),
    )


def _count_pointers(pid: int, mebibytes: list[int], regions: list[range]) -> int:
    """Counts the words in these mebibytes that lead into one of the regions."""
    edges = np.array([(region.start, region.stop) for region in regions], np.uint64).reshape(-1)
    count = 0
    for chunk in bare_chunks(pid, mebibytes):
        count += int(np.count_nonzero(np.searchsorted(edges, np.frombuffer(chunk, np.uint64), "right") & 1))
    return count
