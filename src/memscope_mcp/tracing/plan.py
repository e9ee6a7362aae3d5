"""What a hook captures. Nothing in a plan can fault: what cannot be read is zero, or left out."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, is_dataclass
from functools import cached_property
from typing import TypeAlias

from memscope_mcp.arch.conventions import Place

BROKEN_CHAIN = 1  # stands for an address that could not be reached; nothing can be read there


@dataclass(frozen=True)
class Argument:
    """An argument's value as it was on entry, also when it is used after the call."""

    place: Place


@dataclass(frozen=True)
class Result:
    pass


@dataclass(frozen=True)
class Load:
    """The unsigned value of `size` bytes at `base + offset`."""

    base: "Source"
    offset: int
    size: int


@dataclass(frozen=True)
class Behind:
    """The address `offset` behind the pointer that is reached from `base` by reading one at each of `links`.

    It is 0 if one of these pointers is NULL, and `BROKEN_CHAIN` if one cannot be read.
    """

    base: "Source"
    links: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class CopiedFrom:
    """The address of the record's copy with this index, which need not be worked out a second time."""

    index: int


@dataclass(frozen=True)
class Clock:
    """The processor's time stamp counter."""


@dataclass(frozen=True)
class Drops:
    """How many calls this hook has had to drop so far."""


@dataclass(frozen=True)
class LastError:
    """`errno`, given the address of `__errno_location`; without one, Windows' last error. It is 0 for `unless`."""

    locator: int = 0
    unless: int = 0


@dataclass(frozen=True)
class Choose:
    """`if_zero` when the low 32 bits of `condition` are zero, and otherwise `if_set`."""

    condition: "Source"
    if_set: "Source"
    if_zero: "Source"


@dataclass(frozen=True)
class Remember:
    """Windows: keeps the first 31 WSABUFs of a vector under `key`, for another hook. Its value is 0."""

    key: "Source"
    vector: "Source"
    count: "Source"


@dataclass(frozen=True)
class Recall:
    """Windows: the vector of 31 that was kept under `key`, once; or 0."""

    key: "Source"


@dataclass(frozen=True)
class StackCopy:
    """Copies up to `size` bytes of the stack into a slot of a pool. Its value is the slot's number, or 0."""

    pool: int  # its address
    slots: int
    stride: int
    size: int


Source: TypeAlias = (
    Argument
    | Result
    | Load
    | Behind
    | CopiedFrom
    | Clock
    | Drops
    | LastError
    | Choose
    | Remember
    | Recall
    | StackCopy
    | int
)


@dataclass(frozen=True)
class Buffer:
    """A copy of `length` bytes at `pointer`, cut at `limit`."""

    pointer: Source
    length: Source  # its low 32 bits, signed
    limit: int


@dataclass(frozen=True)
class String:
    """A copy of the text at `pointer` with its terminator, cut at `limit` bytes. A character has `unit` bytes."""

    pointer: Source
    unit: int
    limit: int


@dataclass(frozen=True)
class Gather:
    """The first `length` bytes of `count` buffers, which `pointer` lists as WSABUFs or as iovecs."""

    pointer: Source
    count: Source
    length: Source
    limit: int


Copy: TypeAlias = Buffer | String | Gather


@dataclass(frozen=True)
class InRange:
    """Holds if a number lies from `least` to `greatest`, which also give its size. An unreadable one always fails."""

    value: Argument | Load
    least: bytes
    greatest: bytes
    is_floating: bool
    is_negated: bool


@dataclass(frozen=True)
class HasText:
    """Holds if the bytes at `pointer` begin with `start`. It always fails if too few can be read to tell."""

    pointer: Source
    start: bytes
    is_negated: bool


Condition: TypeAlias = InRange | HasText


@dataclass(frozen=True)
class CallSite:
    """The true return address."""


@dataclass(frozen=True)
class NumberKey:
    """The low `size` bytes of a value."""

    value: Argument | Load
    size: int


Key: TypeAlias = CallSite | NumberKey | String


@dataclass(frozen=True)
class Plan:
    """The values and the copies that a hook records, on entry and on return."""

    values: tuple[Source, ...] = ()  # taken on entry
    before: tuple[Copy, ...] = ()
    after: tuple[Copy, ...] = ()
    values_after: tuple[Source, ...] = ()
    only_if_socket: Argument | None = None  # Linux: other calls pass unrecorded
    where: tuple[Condition, ...] = ()  # a call that fails one is only counted as rejected
    count_by: Key | None = None  # calls are counted in a `Tally`, and leave no records

    @property
    def kept_arguments(self) -> list[Argument]:
        """The arguments that must be kept from the entry until the return."""
        parts = _with_their_parts([*self.after, *self.values_after])
        return list(dict.fromkeys(part for part in parts if isinstance(part, Argument)))

    @cached_property
    def reads_memory(self) -> bool:
        """Whether the hook needs to read memory, and not registers alone."""
        parts = [*self.values, *self.before, *self.after, *self.values_after, *self.where, self.count_by]
        return any(
            isinstance(part, Copy | HasText | StackCopy) or is_in_memory(part) for part in _with_their_parts(parts)
        )


def is_in_memory(value: object) -> bool:
    """Return whether this is a number that must be read from memory, which can fail."""
    return isinstance(value, Load) or (isinstance(value, Argument) and isinstance(value.place, int))


def _with_their_parts(parts: Iterable[object]) -> Iterator[object]:
    """Yield these parts of a plan, and then all that they are made of, level by level."""
    waiting = deque(parts)
    while waiting:
        yield (part := waiting.popleft())
        if is_dataclass(part) and not isinstance(part, Argument):
            waiting.extend(vars(part).values())
