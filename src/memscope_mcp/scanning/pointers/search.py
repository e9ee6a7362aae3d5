"""Finds the cheapest paths through a pointer map.

Backwards from the goal, each level notes every slot that can reach it in so many steps, with the least cost of doing
so. A slot is noted once however many ways lead on from it, so cycles and hubs cannot multiply the work. Then, forwards
from the roots, those costs tell exactly which beginnings of paths are worth going on with.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np

from memscope_mcp.cancel import Progress, Stop, Token
from memscope_mcp.scanning.engine import EXHAUSTED
from memscope_mcp.scanning.pointers.paths import Reach
from memscope_mcp.scanning.pointers.pile import Pointers
from memscope_mcp.scanning.pointers.pointer_map import BATCH, PointerMap
from memscope_mcp.scanning.pointers.space import is_inside
from memscope_mcp.scanning.storage import Array

# A byte of offset costs 1.
STEP_COST = 64
OBJECT_COST = 8192  # for each place passed that something points at: the offset has probably left its object there
STACK_COST = 8 * OBJECT_COST
# By the size of a word, the cost of a pointer for each remainder after 8, to which allocators align. Many plain 32-bit
# numbers look like pointers, and most of them give themselves away here.
_ODD, _HALF_ALIGNED = 2 * OBJECT_COST, OBJECT_COST // 4
ALIGNMENT_COSTS = {8: np.zeros(8, np.int64), 4: np.array([0, _ODD, _ODD, _ODD, _HALF_ALIGNED, _ODD, _ODD, _ODD])}
NO_ROOT = -1  # the cost of a pointer in a module where paths must not start
MAX_RESULTS, SEARCH_LIMIT = "max_results", "search_limit"
_MOST_COST = (1 << 31) - 1
_UNREACHABLE = 1 << 62
_ZONE_BITS = 18  # the space is cut into about 2**18 zones, to note which of them the roots reach
_LEAST_WIDTH, _POINTERS_PER_WIDTH = 500_000, 6
_HURRIED_WIDTH, _HURRIED_ROOM, _HURRIED_PAIRS = 2000, 500, 200_000  # once the time is up


class _StoppedError(Exception):
    def __init__(self, reason: Stop) -> None:
        self.reason = reason


class _Level(NamedTuple):
    """Slots by rising place, the goal among them; what each holds; and the least cost from each to the goal."""

    slots: Array
    values: Array
    costs: Array


class _Partial(NamedTuple):
    """Beginnings of paths."""

    totals: Array  # the cost of each one's cheapest ending
    spent: Array
    steps: Array  # a row for each: the root's slot, the value there, the next slot, its value, and so on


class Search:
    def __init__(self, pointers: PointerMap, goal: int, reach: Reach, token: Token, width: int | None = None) -> None:
        """`width` is the most slots that a level keeps."""
        self.termination: str = EXHAUSTED
        self._pointers = pointers
        self._dtype = pointers.space.dtype
        self._goal = pointers.space.places(np.array([goal]))
        self._min_offset, self._max_offset = reach
        self._zone_shift = max(pointers.space.size.bit_length() - _ZONE_BITS, 0)
        self._token = token
        self._is_hurried = False
        self._width = width or max(_LEAST_WIDTH, len(pointers.others.slots) // _POINTERS_PER_WIDTH)

    def run(self, root_costs: Array, max_depth: int, max_results: int) -> list[tuple[int, ...]]:
        """Return each path as the address of its root and then its offsets, cheapest first."""
        levels = [self._goal_level()]
        finished: list[_Partial] = []
        try:
            self._go_backwards(levels, root_costs, max_depth)
            # Some beginnings will turn out to end only in cycles.
            self._go_forwards(levels, root_costs, 2 * max_results + 1000, finished)
        except _StoppedError as stop:
            if stop.reason is Stop.TIMEOUT:
                self._finish_in_a_hurry(levels, root_costs, max_depth, finished)
            self.termination = str(stop.reason)
        return self._paths(finished, max_results)

    def _finish_in_a_hurry(self, levels: list[_Level], root_costs: Array, depth: int, finished: list[_Partial]) -> None:
        """Take the best paths through the levels that are whole, and look for longer ones with very narrow levels."""
        self._is_hurried, self._width = True, min(self._width, _HURRIED_WIDTH)
        with suppress(_StoppedError):
            self._go_forwards(levels, root_costs, _HURRIED_ROOM, finished)
            if len(levels) < depth:
                narrow = [self._goal_level()]
                self._go_backwards(narrow, root_costs, depth)
                self._go_forwards(narrow, root_costs, _HURRIED_ROOM, finished)

    def _go_backwards(self, levels: list[_Level], root_costs: Array, depth: int) -> None:
        """Add levels until there are `depth`. The last would be the largest, but needs only what the roots reach."""
        while len(levels) < depth:
            self._token.report(Progress(len(levels), depth, f"Searching pointers at depth {len(levels)}"))
            is_last = len(levels) == depth - 1
            pointers = self._reached_from_roots(root_costs) if is_last else self._pointers.others
            levels.append(self._level_above(levels[-1], pointers))

    def _reached_from_roots(self, root_costs: Array) -> Pointers:
        """Return the pointers in the zones that the roots reach."""
        others, is_reached = self._pointers.others, self._zones_of_roots(root_costs)
        room, count = len(others.slots) // 2, 0
        slots, values = np.empty((2, room), self._dtype)
        for first in range(0, len(others.slots), BATCH):
            batch = others.chosen(slice(first, first + BATCH))
            wanted = np.flatnonzero(is_reached.take(batch.slots >> self._zone_shift))
            end = count + len(wanted)
            if end >= room:  # most are reached, and a copy of them would only take memory
                return others
            slots[count:end], values[count:end] = batch.chosen(wanted)
            count = end
        return Pointers(slots[:count], values[:count])

    def _zones_of_roots(self, root_costs: Array) -> Array:
        """Return, for each zone of the space, whether an offset from some root's pointer reaches into it."""
        values = self._pointers.roots.values[root_costs != NO_ROOT].astype(np.int64)
        firsts = np.maximum(values + self._min_offset, 0) >> self._zone_shift
        ends = ((values + self._max_offset) >> self._zone_shift) + 1
        count = ((self._pointers.space.size + self._max_offset) >> self._zone_shift) + 2
        open_windows = np.cumsum(np.bincount(firsts, minlength=count) - np.bincount(ends, minlength=count))
        return open_windows > 0

    def _go_forwards(self, levels: list[_Level], root_costs: Array, room: int, finished: list[_Partial]) -> None:
        """Add the paths to `finished` as they arrive. At most `room` beginnings are followed."""
        partial = self._best(self._roots(levels[-1], root_costs), room)
        for level in reversed(levels):
            if self._is_hurried:  # the last may not get their turn
                partial = _chosen(partial, np.argsort(partial.totals))
            partial = self._best(self._extended(partial, level, room), room)
            has_arrived = partial.steps[:, -2] == self._goal[0]
            finished.append(_chosen(partial, has_arrived))
            partial = _chosen(partial, ~has_arrived)

    def _goal_level(self) -> _Level:
        return _Level(self._goal, self._goal, np.zeros(1, np.int32))

    def _level_above(self, level: _Level, others: Pointers) -> _Level:
        """Return the slots of those pointers from which one step leads into `level`."""
        ranks = self._ranks(level)
        firsts = self._search(others.values, level.slots.astype(np.int64) - self._max_offset)
        ends = self._search(others.values, level.slots + abs(self._min_offset), "right")
        np.maximum(firsts[1:], ends[:-1], out=firsts[1:])  # each pointer once
        parts = [self._goal_level()]
        for _, index in self._batches(firsts, ends):
            slots, values = others.chosen(index[others.slots[index] != self._goal[0]])
            costs = self._least_costs(values, level, ranks) + self._step_costs(slots, values)
            parts.append(_Level(slots, values, np.minimum(costs, _MOST_COST).astype(np.int32)))
            if sum(len(part.slots) for part in parts) > self._width * 3 // 2:
                parts = [self._narrowed(parts)]
        del ranks, firsts, ends
        found = self._narrowed(parts)
        parts.clear()
        order = np.argsort(found.slots)
        return _Level(*(column[order] for column in found))

    def _narrowed(self, parts: list[_Level]) -> _Level:
        """Join the parts, and keep the cheapest slots if there are more than a level may have."""
        joined = _Level(*map(np.concatenate, zip(*parts, strict=True)))
        if len(joined.slots) <= self._width:
            return joined
        self.termination = SEARCH_LIMIT
        cheapest = np.argpartition(joined.costs, self._width)[: self._width]
        return _Level(*(column[cheapest] for column in joined))

    def _roots(self, level: _Level, root_costs: Array) -> list[_Partial]:
        """Return the first steps: the roots from which an offset leads into `level`."""
        roots = self._pointers.roots
        firsts, ends = self._windows(roots.values, level)
        is_useful = (firsts < ends) & (root_costs != NO_ROOT)
        slots, values = roots.chosen(is_useful)
        spent = root_costs[is_useful] + STEP_COST + self._alignment_costs(values)
        totals = spent + self._least_costs(values, level, self._ranks(level))
        return [_Partial(totals, spent, np.stack([slots, values], 1))]

    def _extended(self, partial: _Partial, level: _Level, room: int) -> list[_Partial]:
        """Go one step further, in every way that can still reach the goal and comes to no object twice."""
        held, ranks = partial.steps[:, -1], self._ranks(level)
        distances = self._distance(held)
        before = partial.spent - distances
        parts = [_Partial(partial.totals[:0], partial.spent[:0], np.empty((0, partial.steps.shape[1] + 2), held.dtype))]
        ceiling = np.iinfo(np.int64).max
        for owner, index in self._batches(*self._windows(held, level)):
            totals = before[owner] + ranks[index]
            if self._min_offset:  # that sum has taken the cost of a negative offset off, instead of adding it
                totals += 2 * np.maximum(distances[owner] - (ranks[index] - level.costs[index]), 0)
            is_cheap = totals < ceiling
            owner, index, totals = owner[is_cheap], index[is_cheap], totals[is_cheap]
            slots, values = level.slots[index], level.values[index]
            is_new = (partial.steps[owner, 1::2] != values[:, None]).all(1) | (slots == self._goal[0])
            spent = totals - level.costs[index] + self._step_costs(slots, values)
            steps = np.column_stack([partial.steps[owner], slots, values])
            parts.append(_chosen(_Partial(totals, spent, steps), is_new))
            if sum(len(part.totals) for part in parts) > 2 * room:
                parts = [self._best(parts, room)]
                ceiling = parts[0].totals.max()
        return parts

    def _best(self, parts: list[_Partial], room: int) -> _Partial:
        """Join the parts, and keep the `room` beginnings that have the cheapest endings."""
        joined = _Partial(*map(np.concatenate, zip(*parts, strict=True)))
        if len(joined.totals) <= room:
            return joined
        self._note_more_results()
        return _chosen(joined, np.argpartition(joined.totals, room)[:room])

    def _paths(self, finished: list[_Partial], max_results: int) -> list[tuple[int, ...]]:
        ranked: set[tuple[int, tuple[int, ...]]] = set()
        totals = np.sort(np.concatenate([np.empty(0, np.int64), *(part.totals for part in finished)]))
        wanted = totals if self._is_hurried else totals[:max_results]  # in a hurry, some are found twice
        for part in finished:
            part = _chosen(part, part.totals <= wanted.max(initial=0))
            steps = part.steps.astype(np.int64)
            later_slots, values = steps[:, 2::2], steps[:, 1:-1:2]
            rows = np.column_stack([self._pointers.space.addresses(steps[:, 0]), later_slots - values])
            ranked.update(zip(part.totals.tolist(), map(tuple, rows.tolist()), strict=True))
        if len(totals) > max_results:
            self._note_more_results()
        return [path for _, path in sorted(ranked)[:max_results]]

    def _note_more_results(self) -> None:
        if self.termination == EXHAUSTED:
            self.termination = MAX_RESULTS

    def _distance(self, places: Array) -> Array:
        """Return a measure of each place, such that an offset costs the difference between its two ends."""
        return places + OBJECT_COST * self._search(self._pointers.object_starts, places, "right")

    def _ranks(self, level: _Level) -> Array:
        """Return each slot's distance plus its cost. Of the slots after a pointer, the least is the best way on."""
        ranks = self._distance(level.slots)
        ranks += level.costs
        return ranks

    def _step_costs(self, slots: Array, values: Array) -> Array:
        """Return the cost of following each of these pointers, without that of the offset after it."""
        stack_costs = np.where(is_inside(self._pointers.stack_edges, slots), STACK_COST, 0)
        return STEP_COST + stack_costs + self._alignment_costs(values)

    def _alignment_costs(self, values: Array) -> Array:
        return ALIGNMENT_COSTS[self._pointers.word_size].take(values & 7)

    def _windows(self, values: Array, level: _Level) -> tuple[Array, Array]:
        """Return, for each value, the range of the level's slots that an offset can reach."""
        lowest = values.astype(np.int64) + self._min_offset if self._min_offset else values
        return self._search(level.slots, lowest), self._search(level.slots, values + self._max_offset, "right")

    def _least_costs(self, values: Array, level: _Level, ranks: Array) -> Array:
        """Return the least cost from each value to the goal. The values rise, and each has a slot in its window."""
        if not len(values):
            return np.empty(0, np.int64)
        firsts, ends = self._windows(values, level)
        origin, end = firsts[0], ends[-1]
        distances = self._distance(values)
        middles = self._search(level.slots, values) if self._min_offset else firsts
        least: Array = _least_in_ranges(ranks[origin:end], middles - origin, ends - origin) - distances
        if self._min_offset:
            # For the slots before a pointer, it is the cost minus the distance that counts.
            back_ranks = 2 * level.costs[origin:end].astype(np.int64) - ranks[origin:end]
            least = np.minimum(least, _least_in_ranges(back_ranks, firsts - origin, middles - origin) + distances)
        return least

    def _search(self, rising: Array, places: Array, side: Literal["left", "right"] = "left") -> Array:
        # With two types of number, NumPy would convert the whole of the larger array.
        needles = places if places.dtype == self._dtype else np.maximum(places, 0).astype(self._dtype)
        return np.searchsorted(rising, needles, side)

    def _batches(self, firsts: Array, ends: Array) -> Iterator[tuple[Array, Array]]:
        """Yield all indices in these ranges, in batches: the number of each one's range, and the indices."""
        totals = np.cumsum(ends - firsts)
        count = int(totals[-1]) if len(totals) else 0
        if self._is_hurried:
            count = min(count, _HURRIED_PAIRS)
        for start in range(0, count, BATCH):
            reason = self._token.stop_reason()
            if reason and not (reason is Stop.TIMEOUT and self._is_hurried):
                raise _StoppedError(reason)
            numbers = np.arange(start, min(start + BATCH, count))
            owner = np.searchsorted(totals, numbers, "right")
            yield owner, ends[owner] - (totals[owner] - numbers)


def _least_in_ranges(numbers: Array, firsts: Array, ends: Array) -> Array:
    """Return the least of `numbers[first:end]` for each range, or `_UNREACHABLE` for an empty one.

    The least of a range is that of two parts which overlap, and whose size is a power of two.
    """
    least = np.full(len(firsts), _UNREACHABLE, np.int64)
    sizes, table, size = ends - firsts, numbers, 1
    while True:  # `table` holds the least of each `size` neighbours
        fitting = np.flatnonzero((sizes >= size) & (sizes < 2 * size))
        least[fitting] = np.minimum(table[firsts[fitting]], table[ends[fitting] - size])
        if 2 * size > sizes.max():
            return least
        table, size = np.minimum(table[:-size], table[size:]), 2 * size


def _chosen(partial: _Partial, index: Array) -> _Partial:
    return _Partial(*(column[index] for column in partial))
