"""What a runtime tells `findInstances` about objects whose first word gives their class."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from memscope_mcp.target.spans import Span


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
        """Return those of the hits, a rising NumPy array of addresses, at which an object lives."""
        return list(hits)

    def epoch(self) -> int | None:
        """Return a number that changes with each collection that can move objects, or None during one.

        A search that such a collection has overtaken is made again.
        """
        return 0
