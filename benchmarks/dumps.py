"""Opening and scanning dumps, beside the live process."""

from pathlib import Path

from benchmarks.baseline import resident_mebibytes
from benchmarks.report import Report, at_least, at_most, duration, expect, interleaved, seconds
from tests.support.child import MIB, WINDOWS, Child
from tests.support.client import Server
from tests.support.dump_files import BASE, core

HEAP = 1024 * MIB
MARKER = bytes.fromhex("D3 9A 77 E1 B4 C9 6E 8F")
ROUNDS = 3 if WINDOWS else 9


def measure(report: Report, home: Path) -> None:
    report.section("Dumps")
    small, large = home / "small.dmp", home / "large.dmp"
    with Child() as child, Server(home) as live, Server(home) as dump:
        live.ok("attach", pid=child.pid)
        live.lua(f"saveDump([[{small}]])")
        heap = child.map(HEAP)
        child.do("heap", heap, HEAP)
        child.poke(heap + HEAP - 8, MARKER)
        report.row(
            "Saving the heap, until it is on disk", duration(seconds(lambda: live.lua(f"saveDump([[{large}]])")))
        )
        first, second = interleaved(
            9, *(lambda path=path: dump.ok("attach", dump=str(path)) for path in (small, large))
        )
        report.row("Opening that dump", duration(second), at_most(second / first, 1.5, "× the time for a small one"))
        ours, theirs = interleaved(
            ROUNDS,
            *(
                lambda server=server: expect(server.hits(MARKER.hex(), heap, HEAP), [HEAP - 8])
                for server in (dump, live)
            ),
        )
        report.row(
            "One pattern in it", f"{HEAP / MIB / ours:,.0f} MiB/s", at_least(theirs / ours, 1, "× the live process")
        )
    large.unlink()
    if not WINDOWS:  # where a mapped file's pages would count too
        few, many = (_memory_for_a_sparse_core(home, size) for size in (16 * MIB, 10 * HEAP))
        report.row("Scanning a sparse core of 10 GiB", at_most(many - few, 1, "MiB more than one of 16 MiB"))


def _memory_for_a_sparse_core(home: Path, size: int) -> float:
    with (path := home / f"{size}.core").open("wb") as file:
        file.write(core([(BASE, b"")], sizes={BASE: (size, size)}))
        file.seek(size - len(MARKER), 1)
        file.write(MARKER)
    with Server(home) as server:
        server.ok("attach", dump=str(path))
        expect(server.hits(MARKER.hex(), BASE, size), [size - len(MARKER)])
        expect(server.lua("return scanValue(nil).count"), size // 4)
        return resident_mebibytes(server)[1]
