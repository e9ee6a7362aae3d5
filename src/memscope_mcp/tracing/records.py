"""The two records that a hooked call leaves in a ring: one on entry, and one when it returns."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple

from memscope_mcp.address import rounded_up
from memscope_mcp.tracing.plan import Copy, Plan

if TYPE_CHECKING:
    import numpy as np

# Each begins with its stamp, which is written last; its size; and its hook's tag, which is 0 for a return.
# The size is a multiple of 8, plus 1 if the record lacks something because the target is in a sandbox.
ENTRY = struct.Struct("<QIIIIQQQ")  # then: thread, a `Return`, CPU ticks, caller, place on the stack
RETURN = struct.Struct("<QIIQQ8s")  # then: the entry's stamp, rax, xmm0
COPY = struct.Struct("<iI")  # the length wanted and the length read, before the bytes
THREAD_WORD, CALLER_WORD, FIRST_VALUE_WORD = 2, 4, ENTRY.size // 8  # among an entry's 64-bit words
_RAX_WORD, _XMM0_WORD = 3, 4  # among a return's


class Return(IntEnum):
    """What a hook has done about a call's return."""

    LEFT_ALONE = 0
    INTERCEPTED = 1
    UNCOVERED_CALLER = 2
    SHORT_OF_STACK = 3


WHY_NO_RESULT = {
    Return.LEFT_ALONE: "its return was not intercepted",
    Return.UNCOVERED_CALLER: "its return was not intercepted: no unwind data is known for its caller, which may be "
    "the code of a runtime that walks its stacks",
    Return.SHORT_OF_STACK: "its return was not intercepted, since that takes stack which the program may need",
}
SANDBOXED = "the target has asked for a sandbox, so hooks no longer make system calls"


def entry_layout(values: str) -> struct.Struct:
    """Return what unpacks an entry to its thread, ticks and caller, and then its first values in this format."""
    return struct.Struct(f"<16xI4xQQ8x{values}")


def result_layout(value: str) -> struct.Struct:
    """Return what unpacks a return to its result alone, in this format."""
    return struct.Struct(f"<{8 * _RAX_WORD}x{value}")


def entry_words(entries: list[bytes], values: int) -> "np.ndarray":
    """Return a row of 64-bit words for each entry: its header, and this many values."""
    return _first_words(entries, FIRST_VALUE_WORD + values)


def result_words(returns: list[bytes], *, is_floating: bool) -> "np.ndarray":
    """Return the register that holds each return's result."""
    return _first_words(returns, RETURN.size // 8)[:, _XMM0_WORD if is_floating else _RAX_WORD]


def return_values(returns: list[bytes]) -> "np.ndarray":
    """Return the first of the values that each return has after its header."""
    return _first_words(returns, RETURN.size // 8 + 1)[:, -1]


def _first_words(records: list[bytes], count: int) -> "np.ndarray":
    import numpy as np

    return np.array(records, f"S{8 * count}").view(np.uint64).reshape(len(records), count)  # which cuts each to size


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


class Entry(NamedTuple):
    """The fields of `ENTRY`."""

    stamp: int
    size: int
    tag: int
    tid: int
    handling: int
    ticks: int
    caller: int
    place: int

    @classmethod
    def of(cls, entered: bytes) -> "Entry":
        return cls._make(ENTRY.unpack_from(entered))


def is_sandboxed(record: bytes | None) -> bool:
    """Return whether a sandbox has kept something out of this entry or return."""
    return record is not None and bool(record[8] & 1)


def entry_stamp_of(returned: bytes) -> int:
    stamp: int = RETURN.unpack_from(returned)[3]
    return stamp


class Records:
    """Many records at once: an array of 64-bit words, and the index at which each record starts."""

    def __init__(self, words: "np.ndarray", starts: "np.ndarray") -> None:
        self.words = words
        self.starts = starts
        self.lengths = (self._word(1) & 0xFFFFFFFF).astype(starts.dtype) // 8

    def stamps(self) -> "np.ndarray":
        return self._word(0)

    def tags(self) -> "np.ndarray":
        tags: np.ndarray = self._word(1) >> 32
        return tags

    def handlings(self) -> "np.ndarray":
        """Return each entry's `Return`."""
        handlings: np.ndarray = self._word(2) >> 32
        return handlings

    def callers(self) -> "np.ndarray":
        """Return each entry's return address."""
        return self._word(4)

    def places(self) -> "np.ndarray":
        """Return where on the stack each entry's return address lay."""
        return self._word(5)

    def entry_stamps(self) -> "np.ndarray":
        """Return, for each return, the stamp of its entry."""
        return self._word(2)

    def select(self, chosen: "np.ndarray | slice") -> "Records":
        return Records(self.words, self.starts[chosen])

    def compacted(self) -> "Records":
        """Return a copy that holds no words but those of its own records."""
        import numpy as np

        starts = np.cumsum(self.lengths) - self.lengths
        wanted = np.repeat(self.starts - starts, self.lengths) + np.arange(self.lengths.sum())
        return Records(self.words[wanted], starts)

    def as_bytes(self) -> list[bytes]:
        """Return each record's bytes. The records must be in rising order."""
        first = self.starts[0]
        starts, ends = 8 * (self.starts - first), 8 * (self.starts + self.lengths - first)
        data = self.words[first : first + ends[-1] // 8].tobytes()
        return [data[start:end] for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]

    def bytes_of(self, index: int) -> bytes:
        start = self.starts.item(index)
        return self.words[start : start + self.lengths.item(index)].tobytes()

    def _word(self, index: int) -> "np.ndarray":
        column: np.ndarray = self.words[self.starts + index]
        return column


def largest_record(plan: Plan) -> int:
    return max(
        header.size + 8 * len(values) + sum(COPY.size + _room_for(copy.limit, copy.limit) for copy in copies)
        for header, values, copies in ((ENTRY, plan.values, plan.before), (RETURN, plan.values_after, plan.after))
    )


def captured_by(plan: Plan, call: Recorded) -> Captured:
    values, before = _values(call.entered, ENTRY.size, len(plan.values)), copied_before(plan, call.entered)
    if not (returned := call.returned):
        return Captured(values, before, [], [])
    return Captured(
        values, before, _values(returned, RETURN.size, len(plan.values_after)), copied_after(plan, returned)
    )


def copied_before(plan: Plan, entered: bytes) -> list[Copied]:
    return _copies(entered, ENTRY.size + 8 * len(plan.values), plan.before)


def copied_after(plan: Plan, returned: bytes) -> list[Copied]:
    return _copies(returned, RETURN.size + 8 * len(plan.values_after), plan.after)


def copied_columns(records: list[bytes], offset: int, copies: Sequence[Copy]) -> list[list[bytes]]:
    """Return for each copy what each record holds of it. The first copy lies at `offset` in all of them."""
    import numpy as np

    sizes = np.fromiter(map(len, records), np.int64, len(records))
    places = sizes.cumsum() - sizes + offset
    data = b"".join(records)
    halves = np.frombuffer(data, np.int32)
    columns = []
    for copy in copies:
        lengths, counts = halves[places // 4], halves[places // 4 + 1]  # as in `COPY`
        starts = places + COPY.size
        columns.append(
            [data[start:end] for start, end in zip(starts.tolist(), (starts + counts).tolist(), strict=True)]
        )
        places = starts + (lengths.clip(0, copy.limit) + 7) // 8 * 8
    return columns


def _values(record: bytes, offset: int, count: int) -> list[int]:
    return list(struct.unpack_from(f"<{count}Q", record, offset))


def _copies(record: bytes, offset: int, copies: Sequence[Copy]) -> list[Copied]:
    found = []
    for copy in copies:
        length, count = COPY.unpack_from(record, offset)
        offset += COPY.size
        found.append(Copied(length, record[offset : offset + count]))
        offset += _room_for(length, copy.limit)
    return found


def _room_for(length: int, limit: int) -> int:
    return rounded_up(max(0, min(length, limit)), 8)
