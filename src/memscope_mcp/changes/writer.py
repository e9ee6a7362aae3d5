"""Makes the writes that a user asks for, and keeps each in the journal."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from memscope_mcp.address import hex_address
from memscope_mcp.changes.change import Kind
from memscope_mcp.changes.journal import Journal
from memscope_mcp.changes.origin import origin_of
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.pages import covering, describe_page, region_at
from memscope_mcp.program.program import Program
from memscope_mcp.target.control import Control, Libraries, StoppedThread
from memscope_mcp.target.memory import PAGE_SIZE, MemoryType, Region, read_prefix
from memscope_mcp.target.spans import Span

if TYPE_CHECKING:
    from memscope_mcp.program.collectors import Tenancy

_TENANCIES_KEPT = 1 << 16


class Writer:
    """A job that changes a program's own memory takes this. A dump and a read-only server have none."""

    def __init__(self, program: Program, control: Control, journal: Journal, libraries: Libraries) -> None:
        self.program = program
        self.journal = journal
        self.tenancies: OrderedDict[int, Tenancy] = OrderedDict()  # of the managed objects written to, by change
        self._memory = program.memory
        self._control = control
        self._libraries = libraries

    def write(
        self, address: int, data: bytes, *, code_too: bool = False, forced: bool = False, kind: Kind | None = Kind.WRITE
    ) -> int:
        """Write all of `data` or none of it, and return the change's id in the journal, or 0 if it has none.

        `code_too` admits executable pages that are not writable, and `forced` all that can be read. `kind` is what
        the journal calls it; None leaves it out, as for an undo or the filling of a new block.
        """
        write = self._control.overwrite if forced else self._control.write
        regions = self.check_writable(address, len(data), code_too=code_too, forced=forced)
        tenancy = None
        if self.program.instance_sources:
            from memscope_mcp.changes.managed_writes import check_managed_write
            from memscope_mcp.program.collectors import Tenancy, resident_at

            resident = resident_at(self.program, address)
            check_managed_write(self.program, address, data, resident)
            tenancy = Tenancy(self.program, address, resident) if resident else None
        with self.journal.writing:
            old = read_prefix(self._memory, address, len(data))
            change = None
            if kind and data:
                origin = origin_of(self.program, address) if regions[0].type is MemoryType.IMAGE else None
                change = self.journal.record(kind, address, old, data, origin)
                if tenancy:
                    self.tenancies[change.id] = tenancy
                    if len(self.tenancies) > _TENANCIES_KEPT:
                        self.tenancies.popitem(last=False)
            # Region by region: Windows decides from the first page whether to lift a protection for the whole call.
            for region in regions:
                part = data[region.start - address : region.end - address]
                try:
                    if write(region.start, part) < len(part):
                        raise _refused(region.start)
                except MemscopeError:
                    self.program.check_alive()
                    self._restore(address, old[: region.end - address], data, write)
                    if change:
                        self.journal.forget(change)
                    raise
            return change.id if change else 0

    def write_at_once(self, address: int, data: bytes) -> None:
        """Write in one system call, for a caller that has checked the pages and keeps the journal itself."""
        if self._control.write(address, data) < len(data):
            self.program.check_alive()
            raise _refused(address)

    def check_writable(self, address: int, size: int, *, code_too: bool = False, forced: bool = False) -> list[Region]:
        """Return the range, cut where its regions meet, or raise `MEMORY_NOT_WRITABLE`."""

        def accepts(region: Region) -> bool:
            is_own_code = region.executable and region.type is not MemoryType.MAPPED
            return region.writable or (code_too and is_own_code) or (forced and region.readable)

        parts, bad = covering(self._memory, Span(address, address + size), accepts)
        if bad is not None:
            detail = f"Cannot write at {hex_address(bad)}: {describe_page(self._memory, bad)}. Nothing was written."
            raise MemscopeError(Code.MEMORY_NOT_WRITABLE, detail)
        return parts

    def protect(self, address: int, size: int, protection: int) -> int:
        """Change the protection of pages, and return what the first had before."""
        if size <= 0 or not (region := region_at(self._memory, address)):
            raise MemscopeError(Code.WRITE_ERROR, f"There are no pages to protect at {hex_address(address)}.")
        self._control.protect(address, size, protection)
        return int(region.protection)

    def stop_threads(self) -> AbstractContextManager[Sequence[StoppedThread]]:
        """Keep all threads stopped for the time of a `with` block, or raise `THREAD_FAILED`."""
        return self._control.stop_threads(self._libraries)

    def _restore(self, address: int, old: bytes, new: bytes, write: Callable[[int, bytes], int]) -> None:
        """Put back each page's old bytes where the new ones have arrived."""
        first_page = address - address % PAGE_SIZE
        for page in range(first_page, address + len(old), PAGE_SIZE):
            start, end = max(page - address, 0), min(page + PAGE_SIZE - address, len(old))
            if read_prefix(self._memory, address + start, end - start) == new[start:end]:
                write(address + start, old[start:end])


def _refused(address: int) -> MemscopeError:
    return MemscopeError(Code.WRITE_ERROR, f"The system refused the write at {hex_address(address)}.")
