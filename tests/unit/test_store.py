"""A store gives its calls back in their order, however they arrived and however they are asked for."""

import struct

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from memscope_mcp.tracing.records import WHY_NO_RESULT, Recorded, Records, Return
from memscope_mcp.tracing.store import Budget, Store

TAG = 7


def record(sequence):
    size = 48 + 8 * (sequence % 3)
    return struct.pack("<QII", sequence, size, TAG).ljust(size, b"\0")


def packed(sequences):
    records = list(map(record, sequences))
    starts = np.cumsum([0, *map(len, records)])[:-1] // 8
    return Records(np.frombuffer(b"".join(records), np.uint64), starts)


@settings(max_examples=40, deadline=None)
@given(
    st.lists(st.tuples(st.sampled_from(["whole", "entry", "single"]), st.sampled_from([1, 2, 5, 700])), max_size=8),
    st.sampled_from([1, 100, 1024, 5000]),
    st.sampled_from([1, 96, 10_000, 1 << 40]),
)
def test_interleaved_runs_come_back_in_order_and_within_both_limits(stretches, limit, most_bytes):
    ways = [way for way, length in stretches for _ in range(length)]
    reason = WHY_NO_RESULT[Return.LEFT_ALONE]
    waiting = [
        Recorded(n, TAG, record(n), None, reason) if way == "entry" else Recorded(n, TAG, record(n), record(n))
        for n, way in enumerate(ways)
    ]
    store = Store(budget := Budget(1 << 30))
    if whole := [n for n, way in enumerate(ways) if way == "whole"]:
        store.add_many(np.array(whole), packed(whole), packed(whole))
    if entries := [n for n, way in enumerate(ways) if way == "entry"]:
        store.add_many(np.array(entries), packed(entries), None)
    for call in reversed(waiting):
        if ways[call.sequence] == "single":
            store.add(call)
    while waiting:
        expected, size = [], 0
        while waiting and len(expected) < limit and size < most_bytes:
            expected.append(call := waiting.pop(0))
            size += len(call.entered) + len(call.returned or b"")
        assert store.take(limit, most_bytes) == expected
    assert (len(store), store.size, budget.left) == (0, 0, budget.size)
