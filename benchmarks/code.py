"""References, signatures and symbols in large modules, beside objdump, a scan and nm."""

import shutil
import statistics
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

from benchmarks.report import Report, at_most, duration, expect, interleaved, lead, seconds
from tests.support.child import Child
from tests.support.client import Server
from tests.support.foreign_code import ForeignCode
from tests.support.started import started

ROUNDS, COLD_ROUNDS = 7, 3
SYMBOLS_SHOWN = 100
NARROW, BROAD = "uv_fs_re*", ("v8::*", "*string*")


def measure(report: Report, home: Path) -> None:
    report.section("Code")
    _measure_references(report, home)
    if sys.platform == "linux" and (node := shutil.which("node")):
        _measure_symbols(report, home, Path(node).resolve())


def _measure_symbols(report: Report, home: Path, node: Path) -> None:
    def listing() -> str:
        return subprocess.check_output(["nm", "-C", node], text=True, stderr=subprocess.DEVNULL)

    defined = [line.split(" ", 2) for line in listing().splitlines() if not line.startswith(" ")]
    if not defined:
        return  # Debian's node has its code in a library
    # The module's base is not where the file's addresses count from, so both sides count from `main`.
    (main,) = (int(address, 16) for address, _, name in defined if name == "main")
    theirs = [(int(address, 16) - main, name.lower()) for address, _, name in defined]
    # nm gives no address for the stub through which an imported function is called.
    stored = subprocess.check_output(["nm", "--undefined-only", node], text=True).splitlines()
    imports = {f"{line.split()[1].partition('@')[0]}@plt" for line in stored}

    def first_search(pid: int, glob: str) -> float:
        script = f"rows = findSymbols('{node.name}!{glob}') return #rows"
        places = f"""local places, main = {{}}, getAddress('{node.name}!main')
            for index, row in ipairs(rows) do
              places[index] = row.kind == "stub" and (row.mangled or row.name) or row.address - main
            end
            return places"""
        with Server(home) as server:
            time = seconds(lambda: (server.ok("attach", pid=pid), server.ok("lua", script=script)))
            ours = server.ok("lua", script=places)["results"]["return"]
        if glob == NARROW:
            expect(set(ours), {place for place, name in theirs if fnmatchcase(name, glob)})
        else:  # nm puts a template's return type first
            fitting = {place for place, name in theirs if glob.strip("*") in name}
            expect((len(ours), set(ours) - fitting - imports), (SYMBOLS_SHOWN, set()))
        return time

    with started(node, "-e", "console.log(); process.stdin.resume()") as child:
        child.stdout.readline()
        globs = (NARROW, *BROAD)
        rounds = [[seconds(listing), *(first_search(child.pid, glob) for glob in globs)] for _ in range(COLD_ROUNDS)]
    nms_time, *times = map(statistics.median, zip(*rounds, strict=True))
    for glob, time in zip(globs, times, strict=True):
        report.row(f"The first symbol search in node, for `{glob}`", duration(time), lead("nm -C", nms_time / time, 1))


def _measure_references(report: Report, home: Path) -> None:
    with Child() as child, Server(home) as server:
        foreign = ForeignCode(server, child)
        server.ok("lua", script=f"findXrefs('{child.name}!the_world')")  # loads the libraries

        def finding(goal: int, references: list[object]) -> float:
            script = f"local rows = findXrefs(base + {goal}, {{modules = only, limit = 99999}})"
            script += " local n = 0 for _, row in ipairs(rows) do n = n + (row.via and 0 or 1) end return n"
            return seconds(
                lambda: expect(server.ok("lua", script=foreign.prelude + script)["results"]["return"], len(references))
            )

        *ordinary, busiest = foreign.references
        first = finding(*next((goal, references) for goal, references in ordinary if references))
        times = sorted(finding(*each) for each in ordinary)
        for title, time, target in (
            ("`findXrefs`, the median", times[len(times) // 2], 20),
            ("`findXrefs` of the most used address, the first time", finding(*busiest), 10),
            ("`findXrefs` of the most used address", sorted(finding(*busiest) for _ in range(3))[1], 10),
            ("`findXrefs`, the first call in a module", first, 10),
        ):
            report.row(title, duration(time), lead("objdump -d", foreign.objdump_seconds / time, target))

        starts = [row["start"] for row in foreign.functions[:20]]
        scope = {"kind": "modules", "names": [foreign.name]}
        patterns = [
            server.ok("lua", script=f"return makeSignature({foreign.base + start}).pattern")["results"]["return"]
            for start in starts
        ]

        def signing() -> None:
            for start, pattern in zip(starts, patterns, strict=True):
                expect(
                    server.ok("lua", script=f"return makeSignature({foreign.base + start}).pattern")["results"][
                        "return"
                    ],
                    pattern,
                )

        def scanning() -> None:
            for pattern in patterns:
                expect(server.ok("scan", pattern=pattern, scope=scope, mode="count")["count"], 1)

        sign, scan = interleaved(ROUNDS, signing, scanning)
        report.row("`makeSignature`", duration(sign / len(starts)), at_most(sign / scan, 10, "× the time of a scan"))
