import argparse
import os
import platform
import tempfile
from pathlib import Path

from benchmarks import capture, code, dumps, exports, growth, hooks, scans, scripting, soak, values
from benchmarks.report import Report

SUITES = {
    "scans": scans.measure,
    "values": values.measure,
    "code": code.measure,
    "dumps": dumps.measure,
    "growth": growth.measure,
    "scripting": scripting.measure,
    "hooks": hooks.measure,
    "capture": capture.measure,
    "exports": exports.measure,
    "soak": soak.measure,
}

parser = argparse.ArgumentParser("dev.py bench")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"any of {', '.join(SUITES)}; by default all but soak")
parser.add_argument("--peer", type=Path, help="the folder in which memscope-mcp 0.4.0 is installed")
parser.add_argument("--frida", type=Path, help="the folder in which Frida is installed")
parser.add_argument("--editor", type=Path, help="the folder in which PyMemoryEditor is installed")
options = parser.parse_args()
if unknown := set(options.suites) - SUITES.keys():
    parser.error(f"there is no suite {unknown.pop()}")
print(f"{os.cpu_count()} cores, Python {platform.python_version()}")
report = Report()
with tempfile.TemporaryDirectory() as home:
    for name in options.suites or [name for name in SUITES if name != "soak"]:
        SUITES[name](report, Path(home), options.peer or {"hooks": options.frida, "values": options.editor}.get(name))
print(f"\n{report.missed} of {report.targets} targets missed.")
