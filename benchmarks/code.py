"""References and signatures in a large module, beside objdump and a scan."""

from pathlib import Path

from benchmarks.report import Report, expect, interleaved, seconds
from tests.support.child import Child
from tests.support.client import Server
from tests.support.foreign_code import ForeignCode

ROUNDS = 7


def measure(report: Report, home: Path, _peer_folder: Path | None) -> None:
    with Child() as child, Server(home) as server:
        foreign = ForeignCode(server, child)
        print(f"\nCode in {foreign.name}")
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
        for title, time, target in (
            ("findXrefs, median of 250", times[len(times) // 2], 20),
            (f"  with {len(busiest[1])} references", min(finding(*busiest) for _ in range(3)), None),
            ("  the first, which reads the symbols", first, None),
        ):
            report.row(
                title, f"{time * 1000:.1f} ms", report.at_least(foreign.objdump_seconds / time, target, "x objdump -d")
            )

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
        report.row("makeSignature", f"{sign / len(starts) * 1000:.1f} ms", report.at_most(sign / scan, 10, "x a scan"))
