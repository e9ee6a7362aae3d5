"""One look at where a target's code lies, which serves the checks of many functions."""

from memscope_mcp.calls.caller import check_executable
from memscope_mcp.changes.origin import Occupant, check_still, checked_occupant, occupant_now
from memscope_mcp.program.program import Program
from memscope_mcp.target.memory import Region
from memscope_mcp.target.process import Module
from memscope_mcp.target.spans import Span


class CodeMap:
    """The modules and their code as they are now. It stays true only while the threads are stopped."""

    def __init__(self, program: Program) -> None:
        self.is_surveyed = False  # whether the hooks of other servers have been looked for too
        self._program = program
        self._images = program.loaded.unremembered()
        self._regions: dict[Module, list[Region]] = {}

    def occupant(self, address: int) -> Occupant:
        return occupant_now(self._program, address, self._images)

    def checked_occupant(self, address: int) -> Occupant:
        """Like `occupant`, but raise `TARGET_CHANGED` if the address may stem from a module that has gone since."""
        return checked_occupant(self._program, address, self._images)

    def check_still(self, address: int, occupant: Occupant) -> None:
        """Raise `TARGET_CHANGED` unless the address still has this occupant."""
        check_still(self._program, address, occupant, self._images)

    def check_executable(self, address: int) -> None:
        """Raise `INVALID_ADDRESS` unless the address holds code."""
        if module := self._images.snapshot.find_by_address(address):
            if module not in self._regions:
                self._regions[module] = list(self._program.memory.regions([Span(module.base, module.end_exclusive)]))
            if any(region.executable and region.start <= address < region.end for region in self._regions[module]):
                return
        check_executable(self._program, address)
