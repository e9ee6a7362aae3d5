"""The tables in which Mono lists its compiled code by address.

Each domain has a table of chunks, and a chunk points at up to 64 records (`MonoJitInfo`), sorted by their code's end.
Mono changes them without stopping its readers, so nothing is remembered here that is not read again before its use.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

from memscope_mcp._contrib.managed.accessors import Accessors
from memscope_mcp._contrib.managed.formulas import Read
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import TargetView

_CHUNK_SLOTS = 64
_MOST_CHUNKS = 1 << 15
_DOMAIN_WORDS = 192  # that are searched for the table
_TRIES = 4


class Record(NamedTuple):
    """One piece of code."""

    start: int
    size: int
    owner: int  # its method, a trampoline's description, or an image that was compiled ahead; 0 once it is freed
    unwind_index: int

    @property
    def end(self) -> int:
        return self.start + self.size


class _Shape(NamedTuple):
    """The offsets that no accessor shows."""

    table: int  # in a domain. The root domain's next word is its table of the images that were compiled ahead
    chunks: int  # in a table, which begins with its domain and its number of chunks
    records: int  # in a chunk, which begins with a count of references, its number of records, and their code's end


class _Seen(NamedTuple):
    """A table as it was. Each part counts only while the bytes that led to it are the same."""

    data: bytes
    chunks: tuple[int, ...]
    ends: list[int]  # of the code of each chunk but the last
    # By chunk: its records' places, and those that were read.
    records: dict[int, tuple[tuple[int, ...], dict[int, Record]]]


class CodeTables:
    """Raises `UNSUPPORTED_TARGET` if the root domain has no table that agrees with itself."""

    def __init__(self, view: TargetView, accessors: Accessors, root: int) -> None:
        self._view, self._root, self._word = view, root, view.pointer_size
        self._letter = "Q" if view.pointer_size == 8 else "I"
        self._start = accessors.field("mono_jit_info_get_code_start")
        self._size = accessors.field("mono_jit_info_get_code_size")
        self._owner = accessors.field("mono_jit_info_get_method")
        self._record_size = max(self._start.end, self._size.end, self._owner.end)
        self._seen: dict[int, _Seen] = {}  # by the place of the pointer to the table
        if not (shape := self._find_shape()):
            raise accessors.refusal("the root domain has no table of compiled code, or none yet")
        self._shape = shape
        accessors.found["the table of compiled code"] = f"+0x{shape.table:X}"

    def record_at(self, domain: int, address: int) -> Record | None:
        return self._look_up(domain, domain + self._shape.table, address)

    def image_at(self, address: int) -> Record | None:
        """Return the record of the image whose code, which was compiled ahead of time, has an address."""
        return self._look_up(self._root, self._root + self._shape.table + self._word, address)

    def images(self) -> list[Record]:
        chunks = self._all_chunks(self._root, self._root + self._shape.table + self._word)
        return [record for chunk in chunks for record in self.records_of(chunk, self._view.read)]

    def chunks(self, domain: int) -> list[tuple[int, ...]]:
        """Return the addresses of a domain's records, chunk by chunk."""
        return self._all_chunks(domain, domain + self._shape.table)

    def records_of(self, chunk: tuple[int, ...], read: Read) -> Iterator[Record]:
        """Yield a chunk's records, but for those of freed code."""
        for address in chunk:
            with suppress(MemscopeError):
                if (record := self._record(address, read)).owner:
                    yield record

    def is_domain(self, address: int) -> bool:
        return self._holds_table(address, self._shape.table)

    def _holds_table(self, domain: int, offset: int) -> bool:
        with suppress(MemscopeError):
            return self._view.pointer(self._view.pointer(domain + offset)) == domain
        return False

    def _look_up(self, domain: int, place: int, address: int) -> Record | None:
        """Mono shifts a chunk's records to add one, and frees a table when it makes a larger one, so try again."""
        for _ in range(_TRIES):
            with suppress(_ChangedError):
                table = self._view.pointer(place)
                return self._search(domain, place, table, address) if table else None
            self._seen.pop(place, None)
        raise _unsteady()

    def _search(self, domain: int, place: int, table: int, address: int) -> Record | None:
        """Most addresses are those of data, and take three reads if the table is as it was."""
        seen = self._seen.get(place)
        if not seen or self._view.read_some(table, len(seen.data)) != seen.data:
            seen = self._seen[place] = self._see(domain, table, seen)
        for chunk in seen.chunks[bisect_right(seen.ends, address) :]:
            if found := self._first_beyond(seen, chunk, address):
                slot, record = found
                if not record.start <= address < record.end:
                    return None
                if self._record(slot, self._view.read_some) != record or self._view.pointer(place) != table:
                    raise _ChangedError
                return record
            self._view.check()
        return None

    def _see(self, domain: int, table: int, earlier: _Seen | None) -> _Seen:
        """Read a table anew. Its chunks seldom change, and of their ends only the last one's does."""
        data = self._view.read_some(table, self._shape.chunks)
        chunks = self._chunks_of(domain, table, self._shape)
        data += struct.pack(f"<{len(chunks)}{self._letter}", *chunks)
        if earlier and earlier.chunks == chunks:
            return earlier._replace(data=data)
        return _Seen(data, chunks, [self._chunk(chunk, self._shape)[0] for chunk in chunks[:-1]], {})

    def _first_beyond(self, seen: _Seen, chunk: int, address: int) -> tuple[int, Record] | None:
        """Return the place and the contents of a chunk's first record that ends after an address, and is not freed."""
        slots = self._chunk(chunk, self._shape)[1]
        earlier, records = seen.records.get(chunk, ((), {}))
        if slots != earlier:
            slots, records = seen.records[chunk] = self._steady_slots(chunk), {}

        def record_in(slot: int) -> Record:
            if slot not in records:
                records[slot] = self._record(slot, self._view.read_some)
            return records[slot]

        first = bisect_right(slots, address, key=lambda slot: record_in(slot).end)
        return next(((slot, record_in(slot)) for slot in slots[first:] if record_in(slot).owner), None)

    def _all_chunks(self, domain: int, place: int) -> list[tuple[int, ...]]:
        for _ in range(_TRIES):
            if not (table := self._view.pointer(place)):
                return []
            with suppress(_ChangedError):
                chunks = [self._steady_slots(chunk) for chunk in self._chunks_of(domain, table, self._shape)]
                if self._view.pointer(place) == table:
                    return chunks
        raise _unsteady()

    def _steady_slots(self, chunk: int) -> tuple[int, ...]:
        for _ in range(_TRIES):
            if (slots := self._chunk(chunk, self._shape)[1]) == self._chunk(chunk, self._shape)[1]:
                return slots
        raise _ChangedError

    def _chunks_of(self, domain: int, table: int, shape: _Shape) -> tuple[int, ...]:
        owner, count = self._unpack(f"{self._letter}i", table)
        if owner != domain or not 0 < count <= _MOST_CHUNKS:
            raise _ChangedError
        return self._unpack(f"{count}{self._letter}", table + shape.chunks)

    def _chunk(self, address: int, shape: _Shape) -> tuple[int, tuple[int, ...]]:
        """Return where a chunk's code ends, and the addresses of its records."""
        gap = shape.records - 8 - self._word
        users, count, end, *slots = self._unpack(f"ii{self._letter}{gap}x{_CHUNK_SLOTS}{self._letter}", address)
        if users <= 0 or not 0 <= count <= _CHUNK_SLOTS:
            raise _ChangedError
        return end, tuple(slots[:count])

    def _record(self, address: int, read: Read) -> Record:
        data = read(address, self._record_size)
        if len(data) < self._record_size:
            raise _ChangedError
        # It lies just before the size in every version.
        unwind_index = int.from_bytes(data[self._size.offset - 4 : self._size.offset], "little")
        return Record(self._start.within(data), self._size.within(data), self._owner.within(data), unwind_index)

    def _unpack(self, layout: str, address: int) -> tuple[int, ...]:
        size = struct.calcsize(f"<{layout}")
        if len(data := self._view.read_some(address, size)) < size:
            raise _ChangedError
        return struct.unpack(f"<{layout}", data)

    def _find_shape(self) -> _Shape | None:
        word = self._word
        places = range(0, _DOMAIN_WORDS * word, word)
        for offsets in product(places, sorted({2 * word, word + 8}), (8 + word, 8 + 2 * word)):
            with suppress(MemscopeError):
                if self._agrees(shape := _Shape(*offsets)):
                    return shape
        return None

    def _agrees(self, shape: _Shape) -> bool:
        """Return whether the first chunk has sorted records, of which the last ends where the chunk says."""
        table = self._view.pointer(self._root + shape.table)
        end, slots = self._chunk(self._chunks_of(self._root, table, shape)[0], shape)
        ends = [self._record(slot, self._view.read_some).end for slot in slots]
        is_of_images = self._holds_table(self._root, shape.table - self._word)  # that one has the same form
        return ends == sorted(ends) and ends[-1:] == [end] and not is_of_images


class _ChangedError(MemscopeError):
    """What was read is no part of a table: it has been freed meanwhile, or is damaged."""

    def __init__(self) -> None:
        super().__init__(Code.READ_ERROR, "A part of Mono's table of compiled code is gone.")


def _unsteady() -> MemscopeError:
    return MemscopeError(Code.READ_ERROR, "Mono's table of compiled code is damaged, or changes whenever it is read.")
