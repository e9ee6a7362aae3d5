"""How a scan's time and memory grow with what it covers."""

from collections.abc import Callable
from pathlib import Path

from benchmarks.baseline import resident_mebibytes
from benchmarks.report import Report, at_most, duration, expect, interleaved
from tests.support.child import MIB, PAGE, WINDOWS, Child
from tests.support.client import Server, addresses, span

MARKER = bytes.fromhex("D3 9A 77 E1 B4 C9 6E 8F")
HEAP = 1000 * MIB
ROUNDS = 3 if WINDOWS else 9


def measure(report: Report, home: Path) -> None:
    report.section("How pattern scans grow")
    with Child() as child, Server(home) as server:
        before, _ = resident_mebibytes(server)
        server.ok("attach", pid=child.pid)

        def finding_marker(start: int, size: int) -> Callable[[], None]:
            child.poke(start + 8, MARKER)
            return lambda: expect(server.hits(MARKER.hex(), start, size), [8])

        heap = child.map(HEAP)
        child.do("heap", heap, HEAP)
        tenth, whole = interleaved(ROUNDS, finding_marker(heap, HEAP // 10), finding_marker(heap, HEAP))
        report.row("10 × the bytes", at_most(whole / tenth, 12, "× the time"))

        for pattern in ("00 00", "?? ??"):
            (time,) = interleaved(ROUNDS, lambda: _first_page(server, pattern, heap))  # noqa: B023 - called at once
            report.row(
                f"The first page of `{pattern}`", duration(time), at_most(time / whole, 0.1, "× the time for the heap")
            )
        frequent = [{"key": str(value), "pattern": f"{value:02X} ??"} for value in range(32)]
        server.ok("scan_many", patterns=frequent, scope=span(heap, HEAP), mode="count", max_matches=100_000)
        added = resident_mebibytes(server)[1] - before
        report.row("Peak memory added, libraries included", at_most(added, 64, "MiB"))

        def empty(start: int) -> Callable[[], None]:
            return lambda: expect(server.hits(MARKER.hex(), start, 1 << 40), [])

        spaces = {"reserved": child.do("reserve", b=1 << 40)}
        if not WINDOWS:  # which cannot commit memory that it lacks
            spaces["untouched"] = child.map(1 << 40)
        for kind, start in spaces.items():
            (time,) = interleaved(ROUNDS, empty(start))
            report.row(f"1 TiB {kind}", duration(time), at_most(time / whole, 0.1, "× the time for the heap"))

    with Child() as few, Child() as many, Server(home) as first, Server(home) as second:
        tenth, whole = interleaved(ROUNDS, _striped(few, first, 2000), _striped(many, second, 20_000))
        report.row("10 × the regions (20,000)", at_most(whole / tenth, 12, "× the time"))


def _first_page(server: Server, pattern: str, heap: int) -> None:
    reply = server.ok("scan", pattern=pattern, scope=span(heap, HEAP))
    expect((len(addresses(reply)), addresses(reply)[-1] < heap + PAGE), (50, True))


def _striped(child: Child, server: Server, regions: int) -> Callable[[], None]:
    size = regions * PAGE
    block = child.repeat(b"\x01", size)
    child.poke(block + size - 2 * PAGE, MARKER)
    child.do("stripe", block, size)
    server.ok("attach", pid=child.pid)
    return lambda: expect(server.hits(MARKER.hex(), block, size), [size - 2 * PAGE])
