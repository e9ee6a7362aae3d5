"""The two records that a hooked call leaves in a ring: one on entry, and one when it returns."""

import struct
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from memscope_mcp.hooking.plan import Copy, Plan

if TYPE_CHECKING:
    import numpy as np

# Each begins with its stamp, which is written last; its size; and its hook's tag, which is 0 for a return.
ENTRY = struct.Struct("<QIIIIQQQ")  # then: thread, whether a return will follow, CPU ticks, caller, place on the stack
RETURN = struct.Struct("<QIIQQ8s")  # then: the entry's stamp, rax, xmm0
COPY = struct.Struct("<iI")  # the length wanted and the length read, before the bytes


class Copied(NamedTuple):
    length: int  # before it was cut
    data: bytes


class Captured(NamedTuple):
    """What a plan has yielded. The last two are empty for a call without a return."""

    values: list[int]
    before: list[Copied]
    values_after: list[int]
    after: list[Copied]


class Recorded(NamedTuple):
    """One call. Calls sort by their order of entry."""

    sequence: int
    tag: int
    entered: bytes
    returned: bytes | None
    no_result: str | None = None


class Records:
    """Many at once, as 64-bit words and the word at which each starts."""

    def __init__(self, words: "np.ndarray", starts: "np.ndarray") -> None:
        self.words = words
        self.starts = starts
        self.lengths = (self.word(1) & 0xFFFFFFFF).astype(starts.dtype) // 8

    def word(self, index: int) -> "np.ndarray":
        column: np.ndarray = self.words[self.starts + index]
        return column

    def tags(self) -> "np.ndarray":
        tags: np.ndarray = self.word(1) >> 32
        return tags

    def select(self, chosen: "np.ndarray | slice") -> "Records":
        return Records(self.words, self.starts[chosen])

    def compacted(self) -> "Records":
        """A copy that holds no words but its own."""
        import numpy as np

        starts = np.cumsum(self.lengths) - self.lengths
        wanted = np.repeat(self.starts - starts, self.lengths) + np.arange(self.lengths.sum())
        return Records(self.words[wanted], starts)

    def as_bytes(self) -> list[bytes]:
        """Of records in rising order."""
        first = self.starts[0]
        starts, ends = 8 * (self.starts - first), 8 * (self.starts + self.lengths - first)
        data = self.words[first : first + ends[-1] // 8].tobytes()
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]

    def bytes_of(self, index: int) -> bytes:
        start = self.starts.item(index)
        return self.words[start : start + self.lengths.item(index)].tobytes()


def room_for(length: int, limit: int) -> int:
    return -(-max(0, min(length, limit)) // 8) * 8


def largest_record(plan: Plan) -> int:
    return max(
        header.size + 8 * len(values) + sum(COPY.size + room_for(copy.limit, copy.limit) for copy in copies)
        for header, values, copies in ((ENTRY, plan.values, plan.before), (RETURN, plan.values_after, plan.after))
    )


def captured_by(plan: Plan, call: Recorded) -> Captured:
    def parts(record: bytes, start: int, count: int, copies: Sequence[Copy]) -> tuple[list[int], list[Copied]]:
        return list(struct.unpack_from(f"<{count}Q", record, start)), copies_in(record, start + 8 * count, copies)

    after = parts(call.returned, RETURN.size, len(plan.values_after), plan.after) if call.returned else ([], [])
    return Captured(*parts(call.entered, ENTRY.size, len(plan.values), plan.before), *after)


def copies_in(record: bytes, offset: int, copies: Sequence[Copy]) -> list[Copied]:
    found = []
    for copy in copies:
        length, count = COPY.unpack_from(record, offset)
        offset += COPY.size
        found.append(Copied(length, record[offset : offset + count]))
        offset += room_for(length, copy.limit)
    return found
