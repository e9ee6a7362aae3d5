"""The program's bytes as they were before the journal's changes, which is how its next run will have them."""

from memscope_mcp.changes.change import Change
from memscope_mcp.changes.journal import Journal
from memscope_mcp.changes.origin import origin_of
from memscope_mcp.program.code import TargetCode
from memscope_mcp.program.program import Program


class Originals:
    """For one operation, under a lease."""

    def __init__(self, program: Program, journal: Journal) -> None:
        self._program, self._journal = program, journal
        journal.inherit()

    def changes_at(self, address: int, size: int) -> list[Change]:
        """Return the journal's changes to these bytes, newest first, without those of a module that has gone."""
        return [
            change
            for change in reversed(self._journal.changes())
            if change.overlaps(address, size)
            and (not change.origin or change.origin.is_same_as(origin_of(self._program, change.address)))
        ]

    def before(self, address: int, now: bytes) -> bytes:
        """Return what was there before the journal's changes, as far as the program has not rewritten them."""
        data = bytearray(now)
        for change in self.changes_at(address, len(now)):
            start, end = max(address, change.address), min(address + len(now), change.address + len(change.old))
            ours, theirs = slice(start - address, end - address), slice(start - change.address, end - change.address)
            if start < end and data[ours] == change.new[theirs]:
                data[ours] = change.old[theirs]
        return bytes(data)

    def code(self) -> TargetCode:
        """Return the code without our hooks and without the journal's changes."""
        symbols = self._program.symbols
        return TargetCode(symbols, lambda address, size: self.before(address, symbols.read_code(address, size)))
