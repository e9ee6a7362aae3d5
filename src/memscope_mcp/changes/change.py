"""One write to a target, as the journal keeps it."""

from enum import StrEnum
from typing import NamedTuple


class Kind(StrEnum):
    WRITE = "write"
    PATCH = "patch"
    FREEZE = "freeze"


class Origin(NamedTuple):
    """The module that a change was made in. Another may be loaded in its place."""

    name: str
    build: int  # a checksum of what tells its builds apart; 0 if that is unknown

    def is_same_as(self, other: "Origin | None") -> bool:
        if not other or other.name != self.name:
            return False
        return self.build == other.build or not self.build or not other.build


def with_bits(present: bytes, wanted: bytes, mask: bytes) -> bytes:
    """Return the present bytes with the bits under a mask as in `wanted`. With no mask, that is all of them."""
    if not mask:
        return wanted
    return bytes(old & ~bits | new & bits for old, new, bits in zip(present, wanted, mask, strict=False))


class Change(NamedTuple):
    id: int
    kind: Kind
    address: int
    old: bytes  # shorter than `new` where the memory could be written but not read
    new: bytes
    origin: Origin | None
    moment: int  # nanoseconds since 1970, which order the changes of several servers

    def overlaps(self, address: int, size: int) -> bool:
        return address < self.address + len(self.new) and self.address < address + size
