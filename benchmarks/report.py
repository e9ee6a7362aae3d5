"""Timing, and printing each figure beside its target."""

import statistics
import time
from collections.abc import Callable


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


class Report:
    def __init__(self) -> None:
        self.targets = 0
        self.missed = 0

    def at_least(self, value: float, target: float | None, unit: str) -> str:
        return self._judged(f"{value:.2f} {unit}", target is not None and (f">= {target:g}", value >= target))

    def at_most(self, value: float, target: float | None, unit: str) -> str:
        return self._judged(f"{value:.2f} {unit}", target is not None and (f"<= {target:g}", value <= target))

    @staticmethod
    def row(title: str, *cells: str) -> None:
        print(f"{title:<40}", *(f"{cell:<36}" for cell in cells), flush=True)

    def _judged(self, figure: str, verdict: tuple[str, bool] | bool) -> str:
        if not isinstance(verdict, tuple):
            return figure
        self.targets += 1
        self.missed += not verdict[1]
        return f"{figure} ({verdict[0]}{'' if verdict[1] else ', MISSED'})"
