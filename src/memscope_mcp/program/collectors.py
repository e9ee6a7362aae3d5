"""Works beside the garbage collectors that plugins know, which can move an object at any moment."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from typing import TypeVar

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.instance_source import Resident
from memscope_mcp.program.program import Program
from memscope_mcp.program.view import check_request

_Result = TypeVar("_Result")
Epoch = tuple[int, ...]
StopThreads = Callable[[], AbstractContextManager[object]]

LEFT = "a collection may have moved or freed its object"
PATIENCE_SECONDS = 3.0
_PAUSE_SECONDS = 0.0002
_TRIES_UNSTOPPED = 4
_QUICK_SECONDS = 0.02  # slower work is not tried again without a stop


def epoch_of(program: Program) -> Epoch | None:
    """Return what changes with each collection, or None during one. A source that fails knows of none."""
    epochs = []
    for source in list(program.instance_sources.values()):
        with suppress(MemscopeError):
            if (epoch := source.epoch()) is None:
                return None
            epochs.append(epoch)
    return tuple(epochs)


def can_move(program: Program, address: int) -> bool:
    """Return whether an address lies in a heap whose objects a collector moves."""
    for source in list(program.instance_sources.values()):
        with suppress(MemscopeError):
            if source.moves_objects_at(address):
                return True
    return False


def resident_at(program: Program, address: int) -> Resident | None:
    """Return the live object around an address, if a plugin knows one."""
    for source in list(program.instance_sources.values()):
        with suppress(MemscopeError):
            if resident := source.object_around(address):
                return resident
    return None


def is_in_managed_heap(program: Program, address: int) -> bool:
    """Return whether an address lies in a live object, or in a heap whose objects move."""
    return can_move(program, address) or resident_at(program, address) is not None


def is_reserved(program: Program, address: int, size: int, resident: Resident | None) -> bool:
    """Return whether a plugin knows that only its runtime may write some of these bytes."""
    for source in list(program.instance_sources.values()):
        with suppress(MemscopeError):
            if source.is_reserved(address, size, resident):
                return True
    return False


def left_behind(address: int) -> MemscopeError:
    detail = f"No object lives at {hex_address(address)}: the collector has moved or freed the one that was there."
    return MemscopeError(Code.INVALID_ADDRESS, detail, hint="An address that starts at a static field follows it.")


def steadily(program: Program, work: Callable[[], _Result]) -> _Result:
    """Return the result, or raise the error, of a run of `work` that no collection has overtaken.

    If collections keep coming, the last run is made with the threads stopped.
    """
    if not program.instance_sources or program.dump:
        return work()
    give_up = time.monotonic() + PATIENCE_SECONDS
    for _ in range(_TRIES_UNSTOPPED):
        epoch, started = _await_rest(program, give_up), time.monotonic()
        if outcome := _within(program, epoch, work):
            return outcome[0]
        if time.monotonic() - started > _QUICK_SECONDS:
            break
    outcome, give_up = [], time.monotonic() + PATIENCE_SECONDS

    def meanwhile() -> None:
        if (epoch := epoch_of(program)) is not None:
            outcome.extend(_within(program, epoch, work))  # which also holds if some thread could not be stopped

    while not outcome:
        _await_rest(program, give_up)
        program.copy_threads_and(meanwhile, None)
    return outcome[0]


def while_stopped(
    program: Program, stop_threads: StopThreads, work: Callable[[], _Result], patience: float = PATIENCE_SECONDS
) -> _Result:
    """Run `work` once, with all threads stopped between two collections."""
    give_up = time.monotonic() + patience
    while True:
        _await_rest(program, give_up)
        with stop_threads():
            if epoch_of(program) is not None:
                return work()


def _within(program: Program, epoch: Epoch, work: Callable[[], _Result]) -> list[_Result]:
    """Return the result in a list, which is empty if the epoch has ended meanwhile."""
    try:
        result = work()
    except MemscopeError:
        if epoch_of(program) == epoch:
            raise
        return []
    return [result] if epoch_of(program) == epoch else []


def _await_rest(program: Program, give_up: float) -> Epoch:
    while time.monotonic() < give_up:
        check_request()
        if (epoch := epoch_of(program)) is not None:
            return epoch
        time.sleep(_PAUSE_SECONDS)
    detail = "The garbage collector does not rest, so objects may be moving. Nothing was read or written."
    raise MemscopeError(Code.TARGET_CHANGED, detail, hint="Try again, or read a dump.")


class Tenancy:
    """Watches one managed object at one address. Once it has left, it stays so, whatever takes its place."""

    is_static = may_be_in_pool = False
    is_collected = True

    def __init__(self, program: Program, address: int, resident: Resident | None) -> None:
        self.address = address
        self.ending: str | None = None
        self.signs = ["collector"]
        self._program = program
        self._tenure = resident and resident.tenure
        self._left_in: Epoch | None = None

    def let_go(self) -> None:
        """Note that nobody looks at it any more, so that the next collection could replace it unseen."""
        self._left_in = self._left_in or epoch_of(self._program) or ()

    def is_alive(self) -> bool:
        if not self.ending:
            resident = resident_at(self._program, self.address)
            is_out_of_sight = self._left_in is not None and self._left_in != epoch_of(self._program)
            if is_out_of_sight or (resident and resident.tenure) != self._tenure:
                self.ending = LEFT
        return not self.ending

    def has_successor(self) -> bool:
        return False
