"""Puts both platforms' results into the manual, as one table and one chart."""

import json
import os
import platform
import re
from pathlib import Path

from benchmarks.chart import chart
from benchmarks.report import Figure, Row
from devtools.steps import DEV, ROOT

PAGE, CHART = ROOT / "docs" / "performance.md", ROOT / "docs" / "speed.svg"
PLATFORMS = {"linux": "Linux", "win32": "Wine"}
_START, _END = "<!-- Written by `python dev.py bench`. -->", "<!-- End of what it writes. -->"


def results_file(system: str) -> Path:
    return DEV / f"bench-{system}.json"


def table(results: dict[str, list[Row]]) -> str:
    sections: dict[str, dict[str, dict[str, str]]] = {}
    for name, rows in results.items():
        for section, title, figures in rows:
            cell = "<br>".join(f"**{figure}**" if figure.missed else str(figure) for figure in figures)
            sections.setdefault(section, {}).setdefault(title, {})[name] = cell
    lines = [["Work", *results], ["---"] * (1 + len(results))]
    for section, titles in sections.items():
        lines.append([f"**{section}**", *[""] * len(results)])
        lines += ([title, *(cells.get(name, "") for name in results)] for title, cells in titles.items())
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    kernel = re.match(r"\d+\.\d+", platform.release())[0]
    return (
        f"Measured on {os.cpu_count()} cores ({processor}), with Linux {kernel} and Python {platform.python_version()}."
    )


def _rows(system: str) -> list[Row]:
    stored = json.loads(results_file(system).read_text())
    return [Row(section, title, [Figure(*figure) for figure in figures]) for section, title, figures in stored]


if __name__ == "__main__":
    results = {name: _rows(system) for system, name in PLATFORMS.items()}
    page = PAGE.read_text(encoding="utf-8")
    picture = f"![How many times as fast as each peer; the table has the same figures]({CHART.name})"
    written = "\n\n".join((_START, _machine(), picture, table(results), ""))
    PAGE.write_text(page[: page.index(_START)] + written + page[page.index(_END) :], encoding="utf-8")
    CHART.write_text(chart(results), encoding="utf-8")
    print(f"\nThe table is in {PAGE.relative_to(ROOT)}, and the chart in {CHART.relative_to(ROOT)}.")
