"""Names that no module's tables have, such as those of a managed runtime's methods."""

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from memscope_mcp.errors import MemscopeError


class NamedCode(NamedTuple):
    name: str  # as `address_of` takes it: without the source's name, and without braces
    start: int
    size: int


class NameSource:
    """A subclass overrides what it can answer. Any thread may ask it, and nothing that it says is remembered."""

    def address_of(self, name: str) -> int | None:
        """Return where the code of this name starts, or None for a name that is not one of its own.

        Raise `MemscopeError` for one of its own that has no code yet, or that fits several.
        """
        return None

    def code_at(self, address: int) -> NamedCode | None:
        """Return the code that an address lies in. Every address that is shown comes here, so say no quickly."""
        return None

    def matching(self, glob: str) -> Iterable[NamedCode]:
        """Return the code whose names may fit a glob, in any case. The server drops what does not fit."""
        return ()


def added_code_at(sources: dict[str, NameSource], address: int) -> tuple[str, NamedCode] | None:
    """Return the name of the source that knows an address, and the code there. One that fails knows nothing."""
    for label, source in list(sources.items()):
        with suppress(MemscopeError):
            if code := source.code_at(address):
                return label, code
    return None
