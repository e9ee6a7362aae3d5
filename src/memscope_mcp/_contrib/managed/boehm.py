"""Boehm's collector, as Mono bundles its version 6, and Unity's Mono and IL2CPP a later one. It moves nothing.

Each block of 4 KiB holds objects of one size. An index leads from an address to its block's header, and a table in the
runtime's data leads to the indices. That table is found without exports, since most of its slots hold one empty index.

A free object's first word is a link, so it looks like no object. But a block is swept only when its room is needed, and
one that is freed as a whole keeps its bytes.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from memscope_mcp._contrib.managed.formulas import Read
from memscope_mcp._contrib.managed.heap import (
    Heap,
    Numbers,
    Pace,
    Race,
    bit_is_set,
    blocks_of,
    close_rows_at,
    column,
    rows_at,
)
from memscope_mcp._contrib.managed.module_data import ModuleData
from memscope_mcp._contrib.managed.search import TimeLimit
from memscope_mcp.address import rounded_up
from memscope_mcp.errors import Code, MemscopeError
from memscope_mcp.plugins.runtime import U8, U16, Module, Span, TargetView, Word, layout_of

_BLOCK = 4096
_INDEXED = 1024  # blocks in one index
_LARGEST_SMALL = _BLOCK // 2
_UNCOLLECTABLE = 2  # the kind of the runtime's own tables
_MOST_KINDS = 32
_FREE = 4  # among the flags of a later version's block
_TABLE_SLOTS = {8: 2048, 4: 1024}  # by the size of a pointer
_FEWEST_OLD_HEADERS = 8  # by which an index is recognised. Later headers name their blocks, so one will do
_MOST_INDICES = 1 << 18


class _IndexEnd(NamedTuple):
    """What follows an index's pointers to the headers of its blocks."""

    higher: Word
    lower: Word
    key: Word  # the blocks' address, divided by all their size


class _OldHeader(NamedTuple):
    """Its marks follow, a bit for each word."""

    size: Word  # of an object, in words
    next: Word
    previous: Word
    descriptor: Word
    map: Word  # by the offset in the block; that of a free block has no 0
    kind: U8
    flags: U8
    last_swept: U16


class _NewHeader(NamedTuple):
    """Its marks follow, a byte for each two words."""

    next: Word
    previous: Word
    block: Word
    kind: U8
    flags: U8
    last_swept: U16
    size: Word
    descriptor: Word
    map: Word
    mark_count: Word


class Boehm(Heap):
    """`counter` is the address of the number of collections, if that is known."""

    def __init__(self, view: TargetView, module: Module, counter: int | None = None) -> None:
        self._view = view
        self._word = view.pointer_size
        self._end = layout_of(_IndexEnd, view.arch)
        self._old, self._new = layout_of(_OldHeader, view.arch), layout_of(_NewHeader, view.arch)
        self._counter = counter
        # Without these, the marks could be those of half a collection.
        self._collecting, self._marking = view.export(module, "GC_collecting"), view.export(module, "GC_mark_state")
        self._pace, self._race = Pace(), Race()
        self._some_index, self._is_new = self._find_index(module)
        self._seen_indices: dict[int, int] = {}  # the collector never frees one
        self._header = self._new if self._is_new else self._old
        self._marks = rounded_up(self._header.size, self._word)
        self._marks_size = _BLOCK // (2 * self._word) if self._is_new else _BLOCK // self._word // 8

    def epoch(self) -> int | None:
        if self._collecting and self._view.number(self._collecting, 4):
            return None
        return self._count()

    def in_use(self, addresses: Numbers) -> Numbers:
        blocks, numbers = blocks_of(addresses, _BLOCK)
        read, epoch = self._view.read_some, self.epoch()
        rows = close_rows_at(read, self._headers(blocks), self._marks + self._marks_size)
        sizes = self._sizes(rows, read)[numbers]
        offsets = addresses & (_BLOCK - 1)
        is_slot = (sizes > 0) & (offsets % np.maximum(sizes, 1) == 0)
        is_slot &= np.where(sizes > _LARGEST_SMALL, offsets == 0, offsets + sizes <= _BLOCK)
        are_marks_whole = self._collecting and self._marking and not self._view.number(self._marking, 4)
        if are_marks_whole and epoch is not None and epoch == self.epoch():  # a collection clears them as it begins
            is_swept = column(rows, self._header.offsets["last_swept"], 2) == epoch & 0xFFFF
            is_slot &= is_swept[numbers] | self._is_marked(rows, numbers, offsets)
        in_use: Numbers = is_slot
        return in_use

    def starts_before(self, address: int) -> Iterable[int]:
        slot = self.slot_around(address)
        return [slot.start] if slot else []

    def slot_around(self, address: int) -> Span | None:
        """Return the room for one object that an address lies in. It may be free."""
        read, block = self._view.read_some, address - address % _BLOCK
        # The later blocks of a large object have, in place of a header, how many blocks to go back.
        while 0 < (header := self._entry(block)) < _BLOCK:
            self._view.check()
            block -= header * _BLOCK
        if not header or (size := int(self._sizes(rows_at(self._view, [header], self._header.size), read)[0])) <= 0:
            return None
        if size > _LARGEST_SMALL:
            return Span(block, block + size) if address < block + size else None
        start = address - (address - block) % size
        return Span(start, start + size) if start + size <= block + _BLOCK else None

    def spans(self) -> list[Span]:
        """Return the stretches of address space that the heap has blocks in."""
        size = _BLOCK * _INDEXED
        return [Span(key * size, (key + 1) * size) for key in sorted(self._indices())]

    def may_move_soon(self, start: int) -> bool:
        return self._pace.is_quick(self._count())

    def is_hurried(self, start: int) -> bool:
        return self._race.is_on(self._count())

    def _is_marked(self, rows: Numbers, numbers: Numbers, offsets: Numbers) -> Numbers:
        if not self._is_new:
            return bit_is_set(rows, numbers, self._marks, offsets // self._word)
        marks = rows[:, self._marks :]
        is_unknown = marks.max(axis=1) > 1  # a build may have bits in place of bytes
        is_marked: Numbers = is_unknown[numbers] | (marks[numbers, offsets // (2 * self._word)] == 1)
        return is_marked

    def _count(self) -> int:
        return self._view.number(self._counter, 4) if self._counter else 0

    def _sizes(self, rows: Numbers, read: Read) -> Numbers:
        """Return the size of the objects of each header's block, or 0 if it is free or has no managed ones."""
        offsets = self._header.offsets
        sizes = column(rows, offsets["size"], self._word)
        if self._is_new:
            is_used = rows[:, offsets["flags"]] & _FREE == 0
        else:
            maps, numbers = np.unique(column(rows, offsets["map"], self._word), return_inverse=True)
            is_used = np.array([read(place, 1) == b"\0" for place in maps.tolist()], bool)[numbers]
            sizes *= self._word
        in_use: Numbers = sizes * (is_used & (rows[:, offsets["kind"]] != _UNCOLLECTABLE))
        return in_use

    def _headers(self, blocks: Numbers) -> Numbers:
        """Return the address of each block's header, or 0."""
        keys, numbers = np.divmod(blocks // _BLOCK, _INDEXED)
        headers = np.zeros(len(blocks), np.int64)
        for key, index in self._indices().items():
            if (is_here := keys == key).any():
                entries = np.frombuffer(self._view.read(index, _INDEXED * self._word), f"<u{self._word}")
                headers[is_here] = entries[numbers[is_here]]
        return np.where(headers < _BLOCK, 0, headers)

    def _entry(self, block: int) -> int:
        key, number = divmod(block // _BLOCK, _INDEXED)
        if key not in self._seen_indices:
            self._seen_indices = self._indices()
        if not (index := self._seen_indices.get(key)):
            return 0
        return int.from_bytes(self._view.read_some(index + number * self._word, self._word), "little")

    def _indices(self) -> dict[int, int]:
        """Return the address of each index by its key."""
        indices: dict[int, int] = {}
        waiting = [self._some_index]
        while waiting and len(indices) < _MOST_INDICES:
            address = waiting.pop()
            if address and (end := self._end_of(address)) and end.key not in indices:
                indices[end.key] = address
                waiting += [end.higher, end.lower]
        return indices

    def _end_of(self, index: int) -> _IndexEnd | None:
        data = self._view.read_some(index + _INDEXED * self._word, self._end.size)
        return self._end.unpack(data) if len(data) == self._end.size else None

    def _find_index(self, module: Module) -> tuple[int, bool]:
        """Return the address of any one index, and whether it is that of a later version."""
        data = ModuleData(self._view, module, TimeLimit(self._view, f"the collector's heap in {module.name}"))
        for candidate in data.values_among_repeats(_TABLE_SLOTS[self._word]):
            if not (headers := self._headers_in(candidate)):
                continue
            rows = rows_at(self._view, headers.values(), self._old.size)
            names_own_block = column(rows, self._new.offsets["block"], self._word) == list(headers)
            if 2 * names_own_block.sum() > len(headers):
                return candidate, True
            if len(headers) >= _FEWEST_OLD_HEADERS and self._are_old_headers(rows):
                return candidate, False
        detail = f"No variable of {module.name} leads to a heap like that of Boehm's collector 6, 7 or 8."
        raise MemscopeError(Code.UNSUPPORTED_TARGET, detail)

    def _headers_in(self, index: int) -> dict[int, int]:
        """Return the addresses of an index's headers by their blocks, or nothing if no index is at this address."""
        end, read = self._end_of(index), self._view.read_some
        if not end or end.key >= self._view.arch.address_limit // (_BLOCK * _INDEXED):
            return {}
        higher, lower = self._end_of(end.higher), self._end_of(end.lower)
        if end.higher and not (higher and higher.lower == index):
            return {}
        if end.lower and not (lower and lower.higher == index):
            return {}
        size = _INDEXED * self._word
        entries = np.frombuffer(read(index, size).ljust(size, b"\0"), f"<u{self._word}").tolist()
        headers = {(end.key * _INDEXED + at) * _BLOCK: entry for at, entry in enumerate(entries) if entry >= _BLOCK}
        return headers if headers and read(min(headers), 1) else {}

    def _are_old_headers(self, rows: Numbers) -> bool:
        offsets = self._old.offsets
        sizes, maps = column(rows, offsets["size"], self._word), column(rows, offsets["map"], self._word)
        is_header = (sizes > 0) & (sizes < 1 << 30) & (maps > _BLOCK) & (rows[:, offsets["kind"]] < _MOST_KINDS)
        return bool(is_header.all())
