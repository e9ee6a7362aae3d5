"""Timing, and each figure beside its target."""

import statistics
import time
from collections.abc import Callable
from typing import NamedTuple


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def interleaved(rounds: int, *actions: Callable[[], object]) -> list[float]:
    """Each action's median time. They take turns, so that a noisy moment falls on all of them."""
    times = [[seconds(action) for action in actions] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def expect(actual: object, expected: object) -> None:
    if actual != expected:
        raise SystemExit(f"Wrong answer: {str(actual)[:500]}, not {str(expected)[:500]}")


class Figure(NamedTuple):
    text: str
    target: str = ""
    missed: bool = False
    peer: str = ""
    lead: float = 0  # how many times as fast as the peer

    def __str__(self) -> str:
        verdict = ", ".join(filter(None, (self.target, "missed" * self.missed)))
        return f"{self.text} ({verdict})" if verdict else self.text


class Row(NamedTuple):
    section: str
    title: str
    figures: list[Figure]


def number(value: float) -> str:
    return f"{value:,.{0 if abs(value) >= 20 or value == int(value) else 1 if abs(value) >= 2 else 2}f}"


def duration(time: float) -> str:
    unit, scale = next(each for each in (("s", 1), ("ms", 1e3), ("µs", 1e6), ("ns", 1e9)) if time * each[1] >= 1)
    return f"{number(time * scale)} {unit}"


def at_least(value: float, target: float | None, unit: str) -> Figure:
    figure = Figure(f"{number(value)} {unit}")
    return figure if target is None else figure._replace(target=f"≥ {target:g}", missed=value < target)


def at_most(value: float, target: float | None, unit: str) -> Figure:
    figure = Figure(f"{number(value)} {unit}")
    return figure if target is None else figure._replace(target=f"≤ {target:g}", missed=value > target)


def lead(peer: str, ratio: float, target: float | None = None) -> Figure:
    """`ratio` is the peer's time over ours. With no other target, a row that we lose counts as missed."""
    figure = at_least(ratio, target, f"× {peer}")._replace(peer=peer, lead=ratio)
    return figure._replace(missed=ratio < 1) if target is None else figure


class Report:
    """Prints each row as it comes."""

    def __init__(self) -> None:
        self.rows: list[Row] = []
        self._section = ""

    def section(self, title: str) -> None:
        self._section = title
        print(f"\n{title}")

    def row(self, title: str, *figures: Figure | str) -> None:
        self.rows.append(
            Row(self._section, title, [Figure(each) if isinstance(each, str) else each for each in figures])
        )
        print(f"  {title:<52} {'; '.join(map(str, figures))}", flush=True)
