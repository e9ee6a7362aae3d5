"""One value that is kept in place for as long as its object lives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from memscope_mcp.address import hex_address, resolve
from memscope_mcp.changes.change import Kind, with_bits
from memscope_mcp.changes.lifetime import Lifetime, VtableFinder
from memscope_mcp.changes.origin import origin_of
from memscope_mcp.changes.writer import Writer
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.program.collectors import Tenancy
from memscope_mcp.program.program import Program
from memscope_mcp.program.trail import Trail
from memscope_mcp.target.memory import read_prefix
from memscope_mcp.target.spans import Span

PLACES_KEPT = 1024
_ATTEMPTS = 3


@dataclass
class Place:
    """Where a freeze has led."""

    lifetime: Lifetime | Tenancy
    change_id: int = 0  # of the journal's last record of this freeze here
    seen: int = 0  # the journal's newest id at the last visit


@dataclass(eq=False)
class Freeze:
    expression: str | int
    type_name: str
    value: Any
    data: bytes
    find_vtable: VtableFinder
    mask: bytes = b""  # of a bit-field, the bits of `data` that it keeps
    address: int | None = None  # where the expression last led
    problem: str | None = None
    stopped: str | None = None  # why it writes no more, for as long as the expression leads through the same object
    told: bool = False  # whether a reply has passed that on
    rewrites: int = 0
    places: dict[int, Place] = field(default_factory=dict)  # by address, the longest unvisited first
    _shape: object = None
    _holders: dict[int, Lifetime] = field(default_factory=dict)  # of the path's pointers, by their addresses

    @property
    def path(self) -> str:
        return hex_address(self.expression) if isinstance(self.expression, int) else self.expression

    @property
    def place(self) -> Place | None:
        return None if self.address is None else self.places.get(self.address)

    def apply(self, writer: Writer, rivals: Sequence["Freeze"] = ()) -> None:
        """Write the value if it is not there, and if its object and all those on the way to it still are."""
        if (address := self._follow_path(writer.program)) is None:
            return
        is_new, self.address = address != self.address, address
        if is_new or not self.place or (self._holders and self.place.lifetime.has_successor()):
            self._arrive(writer.program, address)
            # That takes a while, in which the path may have moved on.
            if self._follow_path(writer.program) != address:
                return
        place = self.places[address]
        if not self._is_alive(place.lifetime, address):
            if not self.stopped:
                writer.program.read(address, len(self.data))  # which says so if the page is locked
            return
        if any(rival.contests(address, self) for rival in rivals):
            raise MemscopeError(Code.INVALID_STATE, "A newer freeze leads to the same place.")
        self._keep(writer, address, place)

    def overlaps(self, address: int, size: int) -> bool:
        return self.address is not None and -len(self.data) < self.address - address < size

    def contests(self, address: int, other: "Freeze") -> bool:
        """Return whether another freeze, at that address, keeps some of the same bits."""
        if self.address is None or not self.overlaps(address, len(other.data)):
            return False
        if not self.mask or not other.mask:
            return True
        ours = dict(enumerate(self.mask, self.address))
        return any(bits & ours.get(place, 0) for place, bits in enumerate(other.mask, address))

    def locate(self, program: Program) -> int:
        """Return where the expression leads now."""
        return resolve(self.expression, Trail(program, is_bit_field=bool(self.mask)))

    def _resolve(self, trail: Trail) -> int:
        address = resolve(self.expression, trail)
        self._shape = self._shape or trail.shape
        if trail.shape != self._shape:
            raise MemscopeError(Code.INVALID_STATE, f"{self.path} has been given another type. Freeze it again.")
        return address

    def _follow_path(self, program: Program) -> int | None:
        """Return where the expression leads, or None if that is through an object that has gone."""
        trail = Trail(program, is_bit_field=bool(self.mask))
        try:
            address = self._resolve(trail)
        except MemscopeError:
            if not self._holders_are_alive(program, trail.pointers):
                return None
            self.address, self.stopped, self.told = None, None, False
            raise
        return address if self._holders_are_alive(program, trail.pointers) else None

    def _holders_are_alive(self, program: Program, pointers: list[int]) -> bool:
        """Return whether the objects that hold these pointers are all there. If one has ended, stop the freeze."""
        known, self._holders = self._holders, {}
        for pointer in pointers:
            if not (holder := known.get(pointer)) or holder.has_successor():
                if not read_prefix(program.memory, pointer, program.arch.pointer_size):
                    break  # the path is merely broken here
                holder = Lifetime(program, Span(pointer, pointer + program.arch.pointer_size), self.find_vtable, None)
            self._holders[pointer] = holder
            if not holder.is_alive():
                if holder.ending:
                    self.address = None
                    self.stopped = f"Its path goes through {hex_address(pointer)}, and {holder.ending}."
                return False
        return True

    def _arrive(self, program: Program, address: int) -> None:
        """Begin to watch the object at `address`. A path that comes back may find the same one there, or a new one."""
        self.stopped, self.told = None, False
        place = self.places.pop(address, None)
        if not place or not place.lifetime.is_alive():
            span = Span(address, address + len(self.data))
            is_pointer = self.type_name == program.types.pointer.name
            place = Place(Lifetime(program, span, self.find_vtable, None if is_pointer else self.data))
        self.places[address] = place
        if len(self.places) > PLACES_KEPT:
            del self.places[next(iter(self.places))]

    def _is_alive(self, lifetime: Lifetime | Tenancy, address: int) -> bool:
        is_alive = lifetime.is_alive()
        if lifetime.ending and not self.stopped:
            self.stopped = f"The value was at {hex_address(address)}, and {lifetime.ending}."
        return is_alive

    def _keep(self, writer: Writer, address: int, place: Place) -> None:
        """Rewrite the value. The first write to a place is journalled, and the first after another of ours."""
        journal, size = writer.journal, len(self.data)
        with journal.writing:
            present = writer.program.read(address, size)
            # Or else two bit-fields of one byte would answer each other's records for ever.
            ignored = Kind.FREEZE if self.mask else None
            if not place.change_id or journal.touched_since(place.seen, address, size, ignored):
                if not self._record_and_write(writer, address, place):
                    return
            elif present != with_bits(present, self.data, self.mask):
                if self._write(writer, address, place.lifetime) is None:
                    return
                self.rewrites += 1
            place.seen = journal.newest_id

    def _record_and_write(self, writer: Writer, address: int, place: Place) -> bool:
        journal, old = writer.journal, writer.program.read(address, len(self.data))
        new = with_bits(old, self.data, self.mask)
        change = journal.record(Kind.FREEZE, address, old, new, origin_of(writer.program, address))
        try:
            if self._write(writer, address, place.lifetime) is not None:
                place.change_id = change.id
        finally:
            if place.change_id != change.id:
                journal.forget(change)
        return place.change_id == change.id

    def _write(self, writer: Writer, address: int, lifetime: Lifetime | Tenancy) -> bytes | None:
        """Write the value, and return the bytes that it replaced, or None if the object is not there.

        Nothing can check and write in one step. So all that is slow comes first, and the last thing before the write
        is to see that the bytes are still those that the check saw: a `free` that has put a link there changes them.
        """
        size = len(self.data)
        writer.check_writable(address, size)
        old = writer.program.read(address, size)
        for _ in range(_ATTEMPTS):  # some values never rest
            if not self._is_alive(lifetime, address):
                return None
            checked, old = old, writer.program.read(address, size)
            if old == checked:
                break
        else:
            if not self._is_alive(lifetime, address):
                return None
        if old == (new := with_bits(old, self.data, self.mask)):
            return old
        writer.write_at_once(address, new)
        # Putting `old` back would not help: a link that this write has met came after that was read.
        if not self._is_alive(lifetime, address) and self.stopped:
            self.stopped += " That was within microseconds of a write, which may have damaged the program's memory."
        return old
