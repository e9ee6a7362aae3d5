"""What a large project costs."""

from pathlib import Path

from benchmarks.report import Report, at_most, duration, expect, interleaved
from tests.support.child import C_LIBRARY, Child
from tests.support.client import Server

NAMES = 1000
SIGNATURES = 100
ROUNDS = 9

_SIGN = f"""
local signatures = {{}}
for _, row in ipairs(findSymbols("{C_LIBRARY}!*", 2000)) do
  local signature = #signatures < {SIGNATURES} and makeSignature(row.address)
  if signature then signatures[#signatures + 1] = {{address = row.address, signature = signature}} end
end
return signatures"""


def measure(report: Report, home: Path) -> None:
    report.section("Projects")
    with Child() as child, Server(home) as server:

        def attach(label: str) -> dict:
            return server.ok("attach", pid=child.pid, process_name=label)

        def store(label: str, entries: list[str]) -> None:
            (folder := Path(attach(label)["scripts_dir"])).mkdir(parents=True)
            tables = (f"\n[names.name_{number}]\n{entry}\n" for number, entry in enumerate(entries))
            (folder / "project.toml").write_text("version = 1\n" + "".join(tables))

        paths = (f"[[{child.name}+{8 * number:#x}]+0x18]+0x1C" for number in range(NAMES))
        store("large", [f'expression = "{path}"\ntype = "int32"\ndescription = "A value"' for path in paths])
        large, none = interleaved(
            ROUNDS, lambda: expect(attach("large")["project"]["total_names"], NAMES), lambda: attach("none")
        )
        report.row(f"attach with {NAMES:,} names", at_most(1000 * (large - none), 50, "ms more than with none"))

        rows = server.ok("lua", script=_SIGN)["results"]["return"]
        form = 'module = "{module}"\npattern = "{pattern}"\noffset = {offset}'
        store("one", [form.format(**rows[0]["signature"])])
        store("many", [form.format(**row["signature"]) for row in rows])

        def resolve(label: str, count: int) -> None:
            attach(label)
            script = f"local t = {{}} for n = 1, {count} do t[n] = getAddress('$name_' .. n - 1) end return t"
            expect(server.lua(script), [row["address"] for row in rows[:count]])

        many, one = interleaved(ROUNDS, lambda: resolve("many", len(rows)), lambda: resolve("one", 1))
        report.row(
            f"attach, and {len(rows)} signatures in the C library",
            duration(many),
            at_most(many / one, 5, "× the time for one"),
        )
