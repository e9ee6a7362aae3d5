"""A hook as it is asked for, and as it stands in the target."""

from dataclasses import dataclass
from typing import NamedTuple

from memscope_mcp.changes.origin import Occupant
from memscope_mcp.program.hook_marks import Trampoline
from memscope_mcp.tracing.ledger import Counters
from memscope_mcp.tracing.plan import Plan
from memscope_mcp.tracing.site import Site
from memscope_mcp.tracing.store import Store
from memscope_mcp.tracing.tally import Tally


@dataclass(frozen=True)
class Request:
    """What a caller asks of new hooks."""

    name: str
    plan: Plan
    intercept_return: bool | None = None  # None: if it is safe
    needs_return: bool = False
    allows_jump: bool = True
    any_caller: bool = False  # intercept the return also where no unwind data covers the caller
    is_timed: bool = True


class Examined(NamedTuple):
    """A function that can be hooked, for as long as the same module occupies its address."""

    address: int  # that was asked for, which may be a thunk's
    site: Site
    occupant: Occupant


@dataclass(eq=False)
class Hook:
    """One function's patch, whether this server or another has put it there."""

    id: int
    name: str
    trampoline: Trampoline
    owner_pid: int
    store: Store | None = None  # None for the hook of another server
    tag: int = 0
    moved: bytes = b""
    entry_only: str | None = None  # why its calls have no results
    thunk: int | None = None  # the address that was asked for, if that only leads here
    makes_system_calls: bool = False
    is_shut: bool = False
    has_vanished: bool = False
    counters: Counters | None = None
    tally: Tally | None = None  # where it counts, if its plan has `count_by`; the hooks of a trace share one

    @property
    def address(self) -> int:
        """The address of the function that is patched."""
        return self.trampoline.function

    @property
    def requested_address(self) -> int:
        return self.thunk or self.address
