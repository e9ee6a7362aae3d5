"""Measures one platform."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import (
    capture,
    code,
    dumps,
    exports,
    growth,
    hooks,
    managed,
    projects,
    scans,
    scripting,
    soak,
    stacks,
    types,
    values,
)
from benchmarks.publish import results_file
from benchmarks.report import Report

SUITES = {
    module.__name__.removeprefix("benchmarks."): module.measure
    for module in (
        scans,
        growth,
        values,
        code,
        dumps,
        stacks,
        types,
        managed,
        projects,
        hooks,
        exports,
        capture,
        scripting,
        soak,
    )
}

parser = argparse.ArgumentParser("dev.py bench")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all but soak")
options = parser.parse_args()
if unknown := set(options.suites) - SUITES.keys():
    parser.error(f"there is no suite {unknown.pop()}")
sys.stdout.reconfigure(encoding="utf-8")
report = Report()
with tempfile.TemporaryDirectory() as home:
    for name in options.suites or [name for name in SUITES if name != "soak"]:
        SUITES[name](report, Path(home))
results_file(sys.platform).write_text(json.dumps(report.rows))
print(f"\n{sum(figure.missed for row in report.rows for figure in row.figures)} missed.")
