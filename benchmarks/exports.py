"""Hooks every exported function of this CPython, in batches, while it runs part of its own tests."""

import re
from collections import Counter
from pathlib import Path

from benchmarks.report import Report
from tests.support.client import Server
from tests.support.cpython import hook_exports

BATCH = 200


def measure(report: Report, home: Path, _peer_folder: Path | None) -> None:
    print("\nEvery export of CPython")
    with Server(home) as server:
        tally = hook_exports(server, lambda names: [names[at : at + BATCH] for at in range(0, len(names), BATCH)])
    accepted = 100 - 100 * len(tally.refusals) / tally.functions
    report.row(f"{tally.functions} functions", report.at_least(accepted, 98, "% accepted"))
    report.row(f"{tally.tests} tests, output unchanged", f"{tally.calls:,} calls of {tally.called} functions")
    causes = Counter(re.sub(r"\S*\d\S*", "N", refusal.partition(": ")[2]) for refusal in tally.refusals)
    for cause, count in causes.most_common():
        print(f"  {count} refused: {cause}")
