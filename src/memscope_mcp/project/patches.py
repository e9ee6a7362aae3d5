"""Named patches. Whether one is on is never stored: the bytes in the program say so."""

from enum import StrEnum
from typing import TYPE_CHECKING, Any, NamedTuple

from memscope_mcp.address import hex_address
from memscope_mcp.changes.boundaries import check_whole_instructions
from memscope_mcp.changes.journal import Journal
from memscope_mcp.changes.originals import Originals
from memscope_mcp.changes.patching import patch
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError, quoted, shortened, suggestion
from memscope_mcp.program.pages import region_at
from memscope_mcp.project.project import Project
from memscope_mcp.project.records import Link, Patch, Place, Signature, check_entry_name
from memscope_mcp.values.types import byte_string

if TYPE_CHECKING:
    from memscope_mcp.arch.intel.layout import Assembly

_MOST_BYTES = 4096


class State(StrEnum):
    ON = "on"
    OFF = "off"
    UNUSABLE = "unusable"


class Site(NamedTuple):
    """A patch as it is in this run: its place, its bytes with today's addresses, and the bytes that are there."""

    address: int
    writes: bytes
    expects: bytes
    now: bytes

    @property
    def state(self) -> State:
        return {self.writes: State.ON, self.expects: State.OFF}.get(self.now, State.UNUSABLE)


class NamedPatches:
    """For one operation, under a lease."""

    def __init__(self, project: Project, journal: Journal) -> None:
        self._project, self._program, self._journal = project, project.program, journal
        self._originals = Originals(project.program, journal)

    def entry(self, name: str) -> Patch:
        """Return the patch of this name, or raise `NOT_FOUND`."""
        patches = self._project.contents().patches
        if name not in patches:
            detail = f"There is no patch {quoted(name)} in {self._project.path}.{suggestion(name, patches)}"
            raise MemscopeError(Code.NOT_FOUND, detail, hint="listPatches lists them, and definePatch adds one.")
        return patches[name]

    def define(self, name: str, place: Place, writes: "Assembly", description: str) -> Patch:
        """Store a patch with the original bytes of its place. Nothing is written to the program."""
        from memscope_mcp.project.links import Linker

        check_entry_name(name)
        if not 0 < len(writes.code) <= _MOST_BYTES:
            raise MemscopeError(Code.INVALID_ARGUMENT, f"A named patch has 1 to {_MOST_BYTES} bytes.")
        address = self._project.resolve(place)
        expects = self._originals.before(address, self._read(address, len(writes.code)))
        if expects == writes.code:
            detail = "The patch would change nothing: as far as the journal knows, these are the original bytes."
            raise MemscopeError(Code.INVALID_ARGUMENT, detail, hint="If another tool wrote them, restart the program.")
        code = self._originals.code()
        check_whole_instructions(self._program, address, writes.code, code)
        links = Linker(self._project, code, address, expects, writes).links()
        builds = dict(self._project.place_of(address).builds) | dict(place.builds)
        blank = _blanked(writes.code, links, "writes"), _blanked(expects, links, "expects")
        entry = Patch(name, place._replace(builds=tuple(builds.items())), *blank, description, links)
        site = self.site(entry)
        if (site.writes, site.expects) != (writes.code, expects):
            raise MemscopeError(Code.UNSAFE_PATCH, "An address in the bytes has no name that leads back to it.")
        earlier = self._project.contents().patches.get(name)
        former = self.site_if_on(earlier) if earlier else None
        if former and (former.address, former.writes) != (address, writes.code):
            detail = f"The patch {name} is on, with other bytes. Switch it off before you define it anew."
            raise MemscopeError(Code.INVALID_STATE, detail)
        with self._project.changing() as contents:
            contents.patches[name] = entry
        return entry

    def site(self, entry: Patch) -> Site:
        """Work out a patch for this run, or raise if its place or an address in it cannot be found."""
        address = self._project.resolve(entry.place)
        now = self._read(address, len(entry.writes))
        sides = {"writes": bytearray(entry.writes), "expects": bytearray(entry.expects)}
        original, moved = self._originals.before(address, now), None
        for link in entry.links:
            field = slice(link.offset, link.offset + link.size)
            try:
                sides[link.side][field] = self._field(link, address)
            except MemscopeError as error:
                # A signature leaves addresses open too: in a new build, the same instruction may hold another.
                is_open = link.side == "expects" and isinstance(entry.place.where, Signature)
                if not is_open or error.error is not Code.TARGET_CHANGED:
                    raise
                sides["expects"][field], moved = original[field], error
        if moved and (sides["expects"] != original or original == sides["writes"]):
            raise moved
        return Site(address, bytes(sides["writes"]), bytes(sides["expects"]), now)

    def site_if_on(self, entry: Patch) -> Site | None:
        try:
            site = self.site(entry)
        except MemscopeError:
            return None
        return site if site.state is State.ON else None

    def switch(self, writer: Writer, entry: Patch, site: Site) -> None:
        """Switch a patch to its other state, or raise `UNSAFE_PATCH` if it is in neither."""
        address, writes, expects, now = site
        if site.state is State.UNUSABLE:
            raise MemscopeError(Code.UNSAFE_PATCH, f"{self._mismatch(entry, site)} Nothing was written.")
        if site.state is State.OFF:
            patch(writer, address, writes, expected=expects)
            return
        self._check_no_part_is_left(address, len(now))
        newest = next(iter(self._originals.changes_at(address, len(now))), None)
        if newest and (newest.address, newest.old, newest.new) == (address, expects, writes):
            patch(writer, address, expects, kind=None, expected=writes)
            self._journal.forget(newest)
            return
        original = self._originals.before(address, now)
        if original != expects and (original != writes or not self._is_of_this_build(entry, address)):
            detail = f"The bytes of {entry.name} are there, but nothing shows that they replaced those that it expects."
            raise MemscopeError(Code.UNSAFE_PATCH, f"{detail} Nothing was written.")
        patch(writer, address, expects, allows_partial=True, expected=writes)

    def row(self, entry: Patch) -> dict[str, Any]:
        """Return a row of `listPatches`."""
        row = {"name": entry.name, "expression": entry.place.text, "description": entry.description or None}
        try:
            site = self.site(entry)
        except MemscopeError as error:
            self._program.check_alive()
            return {**row, "state": State.UNUSABLE.value, "problem": error.detail}
        return {
            **row,
            "state": site.state.value,
            "address": site.address,
            "at": self._program.symbols.describe(site.address),
            "writes": byte_string(site.writes),
            "expects": byte_string(site.expects),
            "problem": self._mismatch(entry, site) if site.state is State.UNUSABLE else None,
        }

    def _field(self, link: Link, address: int) -> bytes:
        """Return the bytes that lead to a link's target in this run."""
        try:
            target = self._project.resolve(link.to)
        except MemscopeError as error:
            is_of_old_build = error.error is Code.TARGET_CHANGED and link.to.builds
            cause = "That is an offset in another build. Define the patch anew." if is_of_old_build else error.detail
            raise MemscopeError(error.error, f"The patch's bytes refer to {link.to.text}. {cause}") from None
        if not link.size:
            return b""
        arch, bits = self._program.arch_at(address), 8 * link.size
        number = target - (address + link.counted_from) if link.counted_from else target
        if link.side == "writes" and bits < arch.bits and not -(1 << bits - 1) <= number < 1 << bits - 1:
            detail = f"In this run {link.to.text} is at {hex_address(target)}, out of the instruction's reach."
            raise MemscopeError(Code.UNSAFE_PATCH, detail)
        return (number % (1 << bits)).to_bytes(link.size, "little")

    def _read(self, address: int, size: int) -> bytes:
        """Return the bytes as they are but for our hooks."""
        self._program.read(address, size)
        return self._program.symbols.read_code(address, size)

    def _check_no_part_is_left(self, address: int, size: int) -> None:
        """Raise if another change has altered the rest of an instruction of which these bytes are a part."""
        code, end, region = self._originals.code(), address + size, region_at(self._program.memory, address)
        first, last = code.instruction_over(address), code.instruction_over(end - 1)
        if not (first and last and region and region.executable):
            return
        for start, stop in ((first.ip, address), (end, last.next_ip)):
            if start < stop and code.read(start, stop - start) != self._read(start, stop - start):
                detail = (
                    "Another change lies in the same instruction. Nothing was written; undoChanges takes both back."
                )
                raise MemscopeError(Code.UNSAFE_PATCH, detail)

    def _is_of_this_build(self, entry: Patch, address: int) -> bool:
        """Return whether the original bytes are known without the journal. Another build may have the new ones."""
        here = self._project.place_of(address)
        recorded = self._project.contents().builds | dict(entry.place.builds)
        return bool(here.builds) and all(recorded.get(module) == build for module, build in here.builds)

    def _mismatch(self, entry: Patch, site: Site) -> str:
        now, expects = (shortened(byte_string(data), 100) for data in (site.now, site.expects))
        cause = f"{self._program.symbols.describe(site.address)} holds {now}, and {entry.name} expects {expects}."
        for other in self._project.contents().patches.values():
            over = self.site_if_on(other) if other.name != entry.name else None
            if over and over.address < site.address + len(site.now) and site.address < over.address + len(over.now):
                return f"{cause} The patch {other.name} is on there; switch it off first."
        if changes := self._originals.changes_at(site.address, len(site.now)):
            return f"{cause} undoChanges({changes[0].id}) takes back the last change there."
        return f"{cause} If the program was updated, find the code again and define the patch anew."


def _blanked(data: bytes, links: tuple[Link, ...], side: str) -> bytes:
    """Put zeros in place of this run's addresses."""
    blank = bytearray(data)
    for link in links:
        if link.side == side:
            blank[link.offset : link.offset + link.size] = bytes(link.size)
    return bytes(blank)
