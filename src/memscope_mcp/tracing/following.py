"""Keeps a watch on its field while a garbage collector moves the object, or the program replaces it."""

import threading
from collections.abc import Callable
from contextlib import suppress

from memscope_mcp.address import hex_address
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.collectors import Tenancy, can_move, left_behind, resident_at, steadily
from memscope_mcp.program.program import Program
from memscope_mcp.program.trail import places_on_way

_PERIOD_SECONDS = 0.02


class Following:
    """Knows where an expression leads in a managed heap, and whether its object is still there."""

    def __init__(self, program: Program, expression: str | int) -> None:
        self.moves = 0
        self._program = program
        self._expression = expression
        self._anchor: Tenancy | None = None  # the object that the expression names by its address, if it does
        self._has_left = False
        self._ending = threading.Event()
        self._tenancy = steadily(program, self._arrive)

    @property
    def address(self) -> int:
        return self._tenancy.address

    def is_in_place(self) -> bool:
        """Return whether the object is still there, and the expression has not gone on to another."""
        with suppress(MemscopeError):  # a path that is broken just now leads to no other
            if places_on_way(self._program, self._expression)[-1] != self.address:
                self._has_left = True
        return not self._has_left and self._tenancy.is_alive()

    def move_on(self) -> None:
        """Find the field's new place, or raise with the reason why there is none."""
        if self._anchor and not self._anchor.is_alive():
            detail = f"It goes by the address {hex_address(self._anchor.address)}, and {self._anchor.ending}."
            raise MemscopeError(Code.INVALID_ADDRESS, f"{detail} An address that starts at a static field follows it.")
        self._tenancy = steadily(self._program, self._arrive)
        self._has_left = False
        self.moves += 1

    def keep_calling(self, turn: Callable[[], None], lock: "threading.RLock") -> None:
        """Call `turn` under the lock from time to time, on a thread of its own, until `end` is called under it."""

        def run() -> None:
            while not self._ending.wait(_PERIOD_SECONDS):
                with lock:
                    if not self._ending.is_set():
                        turn()

        threading.Thread(target=run, name="watch's object", daemon=True).start()

    def end(self) -> None:
        self._ending.set()

    def _arrive(self) -> Tenancy:
        program = self._program
        places = places_on_way(program, self._expression)
        anchor, resident = resident_at(program, places[0]), resident_at(program, places[-1])
        if not resident and can_move(program, places[-1]):
            raise left_behind(places[-1])
        self._anchor = Tenancy(program, places[0], anchor) if anchor else None
        return Tenancy(program, places[-1], resident)
