"""Hooks every exported function of this CPython, in batches, while it runs part of its own tests."""

import re
from collections import Counter
from pathlib import Path

from benchmarks.report import Report, at_least
from tests.support.client import Server
from tests.support.cpython import hook_exports

BATCH = 200


def measure(report: Report, home: Path) -> None:
    report.section("Hooks and calls")
    with Server(home) as server:
        tally = hook_exports(server, lambda names: [names[at : at + BATCH] for at in range(0, len(names), BATCH)])
    accepted = 100 - 100 * len(tally.refusals) / tally.functions
    hooked = at_least(accepted, 98, "%")._replace(
        text=f"{tally.functions - len(tally.refusals):,} of {tally.functions:,}", target="≥ 98%"
    )
    report.row("CPython's exports that can be hooked", hooked, f"{tally.tests} of its tests unchanged")
    causes = Counter(re.sub(r"\S*\d\S*", "N", refusal.partition(": ")[2]) for refusal in tally.refusals)
    for cause, count in causes.most_common():
        print(f"  {count} refused: {cause}")
