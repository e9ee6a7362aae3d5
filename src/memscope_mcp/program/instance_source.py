"""What a runtime tells `findInstances` about objects whose first word gives their class."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from memscope_mcp.target.spans import Span


class Resident(NamedTuple):
    """A live object."""

    start: int
    size: int
    tenure: Hashable  # differs once another object may have taken its place
    may_move_soon: bool = False  # so that a freeze must stop the threads to write to it, unless it has long stayed
    is_hurried: bool = False  # whether collections race so that even then its place could be another's in no time


class InstanceSource:
    """The server scans `places` for the `first_words`, and keeps the hits that are `live`."""

    def first_words(self, fits: Callable[[str], bool], *, derived: bool) -> Mapping[int, str] | None:
        """Return the first word of the objects of each class whose full name `fits`, with that class's name.

        With `derived`, their subclasses count too. Return None if no class fits, and nothing if none has objects yet.
        """
        return None

    def places(self) -> Sequence[Span] | None:
        """Return where objects can be, or None for all writable memory."""
        return None

    def live(self, hits: Any) -> Iterable[int]:
        """Return those of the hits at which an object lives. They are a NumPy array of rising addresses."""
        return list(hits)

    def epoch(self) -> int | None:
        """Return a number that changes with each collection, or None during one.

        A read or a search that a collection has overtaken is made again.
        """
        return 0

    def moves_objects_at(self, address: int) -> bool:
        """Return whether an address lies in a heap whose objects the collector moves."""
        return False

    def object_around(self, address: int) -> Resident | None:
        """Return the live object that an address lies in."""
        return None

    def is_reserved(self, address: int, size: int, resident: Resident | None) -> bool:
        """Return whether only the runtime may write some of these bytes, as of a reference or an object's header.

        `resident` is the object around the address, if there is one.
        """
        return False
