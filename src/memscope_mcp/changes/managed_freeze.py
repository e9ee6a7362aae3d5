"""A freeze in a heap whose collector a plugin knows."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from memscope_mcp.address import hex_address
from memscope_mcp.changes.change import with_bits
from memscope_mcp.changes.freeze import PLACES_KEPT, Freeze, Place
from memscope_mcp.changes.lifetime import Lifetime
from memscope_mcp.changes.managed_writes import check_managed_write, refuse_reference, refuse_reserved
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.collectors import (
    Epoch,
    Tenancy,
    epoch_of,
    is_in_managed_heap,
    resident_at,
    steadily,
    while_stopped,
)
from memscope_mcp.program.instance_source import Resident
from memscope_mcp.program.program import Program
from memscope_mcp.program.trail import Trail, places_on_way

_ATTEMPTS = 3
_PATIENCE_SECONDS = 0.25  # other freezes wait meanwhile
_SETTLING_SECONDS = 1.0


class _Overtaken(Exception):  # noqa: N818 - no error: the turn is taken again
    """A collection has begun since the path was followed."""


def is_managed(program: Program, expression: str | int) -> bool:
    """Return whether an expression leads into a managed heap, or through one. Raises if it names a reference."""
    if not program.instance_sources:
        return False
    refuse_reference(program, expression)
    places = places_on_way(program, expression)
    if any(is_in_managed_heap(program, place) for place in places):
        return True
    refuse_reserved(program, places[-1], 1, None)
    return False


@dataclass(eq=False)
class ManagedFreeze(Freeze):
    """Writes only between collections. While its object could leave at any moment, it stops the threads."""

    _anchor: Tenancy | None = None  # the object that the expression names by its address, if it does
    _epoch: Epoch | None = None  # in which this turn began; None while the threads are stopped
    _has_begun: bool = False
    _arrived_at: float = 0.0  # when the expression began to lead to `address`
    _arrived_in: Epoch | None = None
    _visited_in: Epoch | None = None  # when its place's tenancy was last renewed

    def locate(self, program: Program) -> int:
        return steadily(program, partial(super().locate, program))

    def apply(self, writer: Writer, rivals: Sequence[Freeze] = ()) -> None:
        if self.stopped:
            return
        if not self._has_begun:
            while_stopped(writer.program, writer.stop_threads, partial(self._begin, writer))
            return
        for _ in range(_ATTEMPTS):
            if (epoch := epoch_of(writer.program)) is None:
                continue
            try:
                if self._turn(writer, rivals, epoch):
                    return
                break
            except _Overtaken:
                continue
            except MemscopeError:
                if epoch_of(writer.program) == epoch:
                    self.address = None
                    raise
        else:
            return  # the program itself stands still for most of this time
        while_stopped(
            writer.program, writer.stop_threads, partial(self._stopped_turn, writer, rivals), _PATIENCE_SECONDS
        )

    def _begin(self, writer: Writer) -> None:
        first = places_on_way(writer.program, self.expression)[0]
        if resident := resident_at(writer.program, first):
            self._anchor = Tenancy(writer.program, first, resident)
        self._stopped_turn(writer, ())
        self._has_begun = True

    def _stopped_turn(self, writer: Writer, rivals: Sequence[Freeze]) -> None:
        self._turn(writer, rivals, None)

    def _turn(self, writer: Writer, rivals: Sequence[Freeze], epoch: Epoch | None) -> bool:
        """Put the value back if it has changed. Return False if that needs the threads stopped."""
        program, size, self._epoch = writer.program, len(self.data), epoch
        if self._anchor and not self._anchor.is_alive():
            self.stopped = (
                f"It goes by the address {hex_address(self._anchor.address)}, and {self._anchor.ending}. "
                "An address that starts at a static field follows the object."
            )
            self.address = None
            return True
        address = self._resolve(Trail(program, is_bit_field=bool(self.mask)))
        present = program.read(address, size)
        wanted = with_bits(present, self.data, self.mask)
        is_held = present == wanted
        self._check_epoch(program)
        if is_held and self._has_begun and (address, epoch) == (self.address, self._visited_in):
            return True
        resident = resident_at(program, address)
        check_managed_write(program, address, wanted, resident)
        if any(rival.contests(address, self) for rival in rivals):
            raise MemscopeError(Code.INVALID_STATE, "A newer freeze leads to the same place.")
        if address != self.address:
            self._arrived_at, self._arrived_in = time.monotonic(), epoch or epoch_of(program)
        if resident and not is_held and epoch is not None and self._could_leave(resident):
            return False
        if address != self.address and self.place and isinstance(self.place.lifetime, Tenancy):
            self.place.lifetime.let_go()
        place = self.places.pop(address, None)
        if place and address == self.address:  # the object has stayed, so one record in the journal serves on
            place.lifetime = Tenancy(program, address, resident)
        elif not place or not place.lifetime.is_alive():
            place = Place(Tenancy(program, address, resident))
        self.address, self.places[address], self._visited_in = address, place, epoch
        if len(self.places) > PLACES_KEPT:
            del self.places[next(iter(self.places))]
        if not is_held or not self._has_begun:
            self._keep(writer, address, place)
        return True

    def _could_leave(self, resident: Resident) -> bool:
        """Return whether a write without a stop might come too late.

        It would do harm only if this thread stood still, between its last check and the write, while a collection took
        the object away and its place was used again. One that has long stayed, through a collection too, is
        old or pinned, and seldom leaves.
        """
        has_settled = self._epoch != self._arrived_in and time.monotonic() > self._arrived_at + _SETTLING_SECONDS
        return resident.is_hurried if has_settled else resident.may_move_soon

    def _write(self, writer: Writer, address: int, lifetime: Lifetime | Tenancy) -> bytes | None:
        writer.check_writable(address, len(self.data))
        old = writer.program.read(address, len(self.data))
        new = with_bits(old, self.data, self.mask)
        self._check_epoch(writer.program)
        if old != new:
            writer.write_at_once(address, new)
        return old

    def _check_epoch(self, program: Program) -> None:
        if self._epoch is not None and epoch_of(program) != self._epoch:
            raise _Overtaken
