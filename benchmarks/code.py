"""References and signatures in a large module, beside objdump and a scan."""

from pathlib import Path

from benchmarks.report import Report, at_most, duration, expect, interleaved, lead, seconds
from tests.support.child import Child
from tests.support.client import Server
from tests.support.foreign_code import ForeignCode

ROUNDS = 7


def measure(report: Report, home: Path) -> None:
    with Child() as child, Server(home) as server:
        foreign = ForeignCode(server, child)
        report.section("Code")
        server.ok("lua", script=f"findXrefs('{child.name}!the_world')")  # loads the libraries

        def finding(goal: int, references: list[object]) -> float:
            script = f"local rows = findXrefs(base + {goal}, {{modules = only, limit = 99999}})"
            script += " local n = 0 for _, row in ipairs(rows) do n = n + (row.via and 0 or 1) end return n"
            return seconds(
                lambda: expect(server.ok("lua", script=foreign.prelude + script)["results"]["return"], len(references))
            )

        *ordinary, busiest = foreign.references
        first = finding(*ordinary[0])
        times = sorted(finding(*each) for each in ordinary)
        for title, time in (
            ("`findXrefs`, the median", times[len(times) // 2]),
            ("`findXrefs` of the most used address", sorted(finding(*busiest) for _ in range(3))[1]),
            ("`findXrefs`, the first call in a module", first),
        ):
            report.row(title, duration(time), lead("objdump -d", foreign.objdump_seconds / time, 20))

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
