"""Ten minutes of everything at once, and what the server holds before and after."""

import os
from pathlib import Path

from benchmarks.report import Report, at_most
from tests.support.raw import RawServer
from tests.support.soak import Soak

SECONDS = int(os.environ.get("MEMSCOPE_SOAK_SECONDS") or 600)


def measure(report: Report, home: Path) -> None:
    report.section(f"A soak of {SECONDS} s")
    with RawServer(home) as raw:
        soak = Soak(raw, seed=2)
        warm = soak.run(SECONDS / 5)  # in which pools and caches reach their sizes
        files = len(soak.files())
        later = soak.run(SECONDS * 4 / 5)
    report.row("Steps, all with the right answer", str(soak.counts.total()))
    for name, before, after, most in (
        ("Mebibytes", warm.mebibytes, later.mebibytes, 64),
        ("Threads", warm.threads, later.threads, 0),
        ("Handles", warm.handles, later.handles, 0),
        ("Files", files, len(soak.files()), 0),
    ):
        report.row(name, f"{before:.0f}, then {after:.0f}", at_most(after - before, most, "more"))
