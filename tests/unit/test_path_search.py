"""The search for pointer paths agrees with one that tries every offset, and so does its ranking."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from memscope_mcp.arch.architecture import X64, X86
from memscope_mcp.cancel import Stop, Token
from memscope_mcp.scanning.engine import Workers
from memscope_mcp.scanning.pointers import pile, pointer_map, search
from memscope_mcp.scanning.pointers.paths import Reach
from memscope_mcp.scanning.pointers.pointer_map import PointerMap
from memscope_mcp.scanning.pointers.search import ALIGNMENT_COSTS, OBJECT_COST, STACK_COST, STEP_COST, Search
from memscope_mcp.scanning.pointers.space import SPACE_BY_WORD_SIZE, TabledSpace
from memscope_mcp.scanning.reader import BufferPool
from memscope_mcp.scanning.words import WritableWords
from memscope_mcp.target.spans import Span
from tests.support.child import PAGE
from tests.support.fake_target import FakeTarget, region
from tests.support.tokens import Expiring

BASE = 0x400000
MODULE, HEAP, STACK = (Span(BASE + first * PAGE, BASE + end * PAGE) for first, end in ((0, 1), (1, 3), (5, 6)))


def searched(words, goal, max_depth, max_offset, max_results, more_space=(), min_offset=0, arch=X64, **search_options):
    memory, reach = bytearray(6 * PAGE), Reach(min_offset, max_offset)
    for slot, value in words.items():
        arch.pointer.pack_into(memory, slot - BASE, value)
    program = SimpleNamespace(
        memory=FakeTarget(BASE, memory, [region(*span) for span in (MODULE, HEAP, STACK)]), arch=arch
    )
    with ThreadPoolExecutor(1) as pool:
        writable = WritableWords(program, Workers(pool, 1, BufferPool(1004)), Token())
        space = SPACE_BY_WORD_SIZE[arch.pointer_size]([MODULE, HEAP, STACK, *more_space], reach)
        pointers = PointerMap(writable, space, [MODULE], [STACK])
    run = Search(pointers, goal, reach, **{"token": Token(), **search_options})
    return run.run(np.zeros(len(pointers.roots.slots), np.int64), max_depth, max_results), run.termination


def points_into_itself(words, slot, size):
    """As an empty list or map does, or a short string."""
    if 0 <= slot - words[slot] <= 3 * size:
        return True
    length, buffer = words.get(slot + size, 0), slot + 2 * size
    text = b"".join(words.get(place, 0).to_bytes(size, "little") for place in range(buffer, buffer + 16, size))
    return words[slot] == buffer and length < 16 and text[length] == 0 and (not length or text[length - 1] != 0)


def naive_costs(words, goal, max_depth, max_offset, min_offset=0, size=8):
    aligned = (slot for slot in words if slot < STACK.start and words[slot] % 8 == 0)
    starts = {words[slot] for slot in aligned if not points_into_itself(words, slot, size)}
    places = [goal, *(slot for slot in words if slot >= HEAP.start and slot != goal)]

    def paths_from(slot, path, seen, cost):
        if (value := words[slot]) in seen or len(path) > max_depth:
            return
        cost += STEP_COST + STACK_COST * (slot >= STACK.start) + int(ALIGNMENT_COSTS[size][value % 8])
        for place in places:
            if min_offset <= place - value <= max_offset:
                low, high = sorted((value, place))
                total = cost + high - low + OBJECT_COST * sum(low < start <= high for start in starts)
                if place == goal:
                    yield (*path, place - value), total
                else:
                    yield from paths_from(place, (*path, place - value), {*seen, value}, total)

    return dict(path for root in words if root < MODULE.end for path in paths_from(root, (root,), set(), 0))


def random_heap(rng, count, size=8):
    def place(step=size):
        return rng.randrange(*rng.choice([MODULE, HEAP, HEAP, HEAP, STACK]), step)

    hub, beside = place(), [STACK.start - 16, HEAP.end + 16]
    words = {
        place(): rng.choice([place(), place(), place(), place(1), hub, rng.choice(beside), 7]) for _ in range(count)
    }
    for slot in (rng.randrange(HEAP.start, HEAP.end - 32, size) for _ in range(count // 8)):
        if (slot - BASE) % 1004 < 960:  # a string is not recognised across the end of a chunk
            words[slot] = slot + size * rng.choice([2, 2, 2, 1, 0, -3, -4])
            words[slot + size], words[slot + 2 * size] = rng.choice([0, 3, 3, 33]), rng.choice([0, 0x636261, 0x636261])
    return words


@pytest.mark.parametrize("arch", [X64, X86], ids=["x64", "x86"])
@pytest.mark.parametrize("seed", range(90))
def test_agrees_with_a_naive_search(seed, arch, monkeypatch):
    rng = random.Random(seed)
    for module in (pointer_map, search):
        monkeypatch.setattr(module, "BATCH", (7, 1000)[seed % 2])
    monkeypatch.setattr(pile, "BLOCK_ROWS", (5, 64, 1000)[seed % 3])
    monkeypatch.setattr(search, "_ZONE_BITS", rng.choice([3, 10, 15]))
    words = random_heap(rng, rng.choice([0, 30, 150, 150]), arch.pointer_size)
    goal = rng.choice([rng.randrange(*HEAP), *[slot for slot in words if slot >= HEAP.start][:1]])
    limits, min_offset = (rng.randint(1, 5), rng.choice([0, 200, 400, 400])), rng.choice([0, 0, -20, -150])
    costs, max_results = naive_costs(words, goal, *limits, min_offset, arch.pointer_size), rng.choice([3, 10_000])
    vast = rng.choice([[Span(0x8000, 0x9000)], [Span(1 << 40, 1 << 41)]])  # with the second, places take 64 bits
    found, termination = searched(words, goal, *limits, max_results, vast, min_offset, arch)
    assert found == sorted(costs, key=lambda path: (costs[path], path))[:max_results]
    assert termination == ("scope_exhausted" if len(costs) <= max_results else "max_results")


def test_null_and_minus_one_are_no_pointers_however_far_the_offsets_reach():
    space = TabledSpace([Span(0x10000, 0x20000), Span(0xFFFF0000, 0xFFFFE000)], Reach(-0x10000, 0x10000))
    indices, _ = space.pointers_among(np.array([0, 0xFFFFFFFF, 0xFFFFFFF0, 8], np.uint32))
    assert indices.tolist() == [2, 3]


def test_a_narrowed_search_says_so_and_gives_only_real_paths():
    words = random_heap(random.Random(1), 150)
    found, termination = searched(words, HEAP.start + 3000, 4, 600, 10_000, width=12)
    assert termination == "search_limit"
    assert set() < set(found) < set(naive_costs(words, HEAP.start + 3000, 4, 600))


def test_whenever_the_time_runs_out_the_best_paths_so_far_are_given(monkeypatch):
    monkeypatch.setattr(search, "BATCH", 50)
    words, goal, counter = random_heap(random.Random(1), 150), HEAP.start + 3000, Expiring(10**6)
    whole, _ = searched(words, goal, 4, 600, 10_000, token=counter)
    assert len(whole) > 50
    for looks in range(0, 10**6 - counter.looks, 3):
        found, termination = searched(words, goal, 4, 600, 10_000, token=Expiring(looks))
        assert (termination, found[:20], len(set(found))) == ("timeout", whole[:20], len(found))
        assert set(found) <= set(whole)
    assert searched(words, goal, 4, 600, 10_000, token=Expiring(0, Stop.CANCELLED)) == ([], "cancelled")


def test_a_heap_in_which_everything_leads_to_everything():
    words = {slot: HEAP.start + slot * 40 % PAGE for slot in range(MODULE.start, HEAP.end, 8)}
    found, termination = searched(words, HEAP.start + PAGE, 12, PAGE, 100)
    assert (len(set(found)), termination) == (100, "max_results")
