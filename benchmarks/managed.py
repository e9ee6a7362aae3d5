"""The mono plugin, on a program with many classes and on one with many objects."""

import statistics
import subprocess
from pathlib import Path

from benchmarks.report import Report, at_most, duration, expect, interleaved, seconds
from tests.support.child import WINDOWS
from tests.support.mono import Managed, server_with_mono

CLASSES, SHEEP, ROUNDS = 20_000, 500_000, 5
_LIST = 'return #findTypes("mono!*", 100000)'


def measure(report: Report, home: Path) -> None:
    if WINDOWS:  # where there is no Mono
        return
    report.section("Managed runtimes")
    with Managed() as game, server_with_mono(home / "mono") as server:
        game.ask("Run", _many_classes(home))
        first, again = [], []
        for _ in range(ROUNDS):
            server.ok("attach", pid=game.pid)
            first.append(seconds(lambda: server.lua(_LIST)))
            again.append(seconds(lambda: server.lua(_LIST)))
        expect(server.lua('return #findTypes("mono!Many.*", 100000)'), CLASSES)
        loaded = server.lua(_LIST)
    report.row(
        f"Listing {loaded:,} loaded Mono classes",
        at_most(statistics.median(first) * 10_000 / loaded, 1, "s for each 10,000"),
        f"{duration(statistics.median(again))} for all, the next time",
    )
    _measure_instances(report, home)


def _measure_instances(report: Report, home: Path) -> None:
    with Managed("Herd") as farm, server_with_mono(home / "mono") as server:
        farm.ask("breed", SHEEP)
        farm.ask("collect", 1)
        server.ok("attach", pid=farm.pid)
        lambs = 'return findInstances("Farm.Lamb").count'
        expect(server.lua(lambs), SHEEP // 5)
        search, scan = interleaved(ROUNDS, lambda: server.lua(lambs), lambda: server.lua("scanValue(100)"))
    report.row(
        f"Finding {SHEEP // 5:,} of a Mono program's objects",
        at_most(search / scan, 2, "× a value scan"),
        duration(search),
    )


def _many_classes(home: Path) -> Path:
    """Compile a program that loads all its classes."""
    classes = "".join(f"class C{number} {{ public int health; public string name; }}\n" for number in range(CLASSES))
    main = "class Loader { static void Main() { typeof(Loader).Assembly.GetTypes(); } }"
    (home / "Many.cs").write_text(f"namespace Many {{ {classes} }} {main}")
    subprocess.run(["mcs", "-warn:0", home / "Many.cs"], check=True)
    return home / "Many.exe"
