"""SGen, Mono's usual collector. It moves the objects that survive its nursery into blocks, and at times between those.

Large objects stay where they are. A place that an object has left keeps its bytes until it is used again.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import numpy as np

from memscope_mcp._contrib.managed.accessors import Accessors
from memscope_mcp._contrib.managed.heap import Heap, Numbers, Pace, Race, bit_is_set, blocks_of, column, rows_at
from memscope_mcp.address import rounded_up
from memscope_mcp.plugins.runtime import I32, I64, U16, U32, Module, Span, TargetView, Word, layout_of

_ALIGNMENT = 8
_SMALLEST, _LARGEST_SMALL = 8, 8000  # bytes of an object in the nursery or in a block
_BLOCK, _PAGE, _SECTION = 16 << 10, 4 << 10, 1 << 20
_MARKS_SIZE = _BLOCK // _ALIGNMENT // 8
_MOST_SIZES = 64
_CHECKING, _SWEEPING = 2, 4  # in the states from one to the other, a block's marks tell what lives
_MOST_FRAGMENTS = 100_000
_LOW_ROOM = 8  # with less than this part of the nursery free, a collection is near


class _Statistics(NamedTuple):
    minor_count: I32
    major_count: I32
    minor_time: I64
    major_time: I64  # a concurrent collection is counted when it begins, but moves objects when it ends


class _Fragment(NamedTuple):
    """A free stretch of the nursery. What lies before `free` has been given out."""

    next: Word
    start: Word
    free: Word
    end: Word


class _Block(NamedTuple):
    """The head of a block of objects of one size. Its marks follow."""

    object_size: U16
    size_index: U16
    state: U32
    flags: U32
    free_list: Word
    next_free: Word
    cards: Word


class _Section(NamedTuple):
    """The head of a megabyte of large objects. A byte for each of its pages follows, which is 1 for a free one."""

    next: Word
    free_pages: Word
    map: Word


class SGen(Heap):
    def __init__(
        self, view: TargetView, module: Module, accessors: Accessors, is_object: Callable[[int], object]
    ) -> None:
        self._view = view
        self._is_object = is_object
        self._word = word = view.pointer_size

        def variables(function: str, bits: int) -> list[int]:
            loads = accessors.follow(function).loads
            places = [load.address.constant for load in loads if not load.address.terms and load.bits == bits]
            if not (found := [place for place in places if module.base <= place < module.end_exclusive]):
                raise accessors.refusal(f"the code of {function} shows no variable of the collector")
            return found

        self._statistics = min(variables("mono_gc_collection_count", 32))
        bits = view.number(variables("mono_gc_get_generation", 32)[0], 4)
        start = view.pointer(variables("mono_gc_get_generation", 8 * word)[-1])
        if not 12 <= bits <= 40 or not start or start % (1 << bits):
            raise accessors.refusal(f"the nursery would have {bits} bits at 0x{start:X}, or is not set up yet")
        self._nursery = range(start, start + (1 << bits))
        # A walk of the heap begins by clearing the free fragments. Before those it reads only a small number.
        walked = variables("mono_gc_walk_heap", 8 * word)
        self._fragments = next(place for place in walked if not 0 < view.pointer(place) < _PAGE)
        arguments = accessors.follow("mono_gc_get_used_size").first_arguments
        locks = [place for place in arguments if module.base <= place < module.end_exclusive]
        if not locks:
            raise accessors.refusal("the code of mono_gc_get_used_size shows no lock")
        # A mutex begins with its state, and a critical section has its owner after a pointer and two counts.
        self._lock = locks[0] + (word + 8 if view.platform == "windows" else 0)
        self._accessors = accessors
        self._block = layout_of(_Block, view.arch)
        self._first_slot = rounded_up(self._block.size + _MARKS_SIZE, 16)
        self._minor, self._major = Pace(), Pace()
        self._minor_race, self._major_race = Race(), Race()

    def epoch(self) -> int | None:
        before = self._counts()
        return None if self._view.pointer(self._lock) or self._counts() != before else hash(before)

    def in_use(self, addresses: Numbers) -> Numbers:
        is_young = (addresses >= self._nursery.start) & (addresses < self._nursery.stop)
        in_use = np.zeros(len(addresses), bool)
        if is_young.any():
            edges = np.array(sorted(self._free_spans()), np.int64).reshape(-1)
            in_use[is_young] = np.searchsorted(edges, addresses[is_young], "right") % 2 == 0
        if not is_young.all():
            in_use[~is_young] = self._in_blocks(addresses[~is_young])
        for index in np.flatnonzero(~is_young & ~in_use):
            in_use[index] = self._is_large(int(addresses[index]))
        in_use &= addresses & (_ALIGNMENT - 1) == 0
        return in_use

    def starts_before(self, address: int) -> Iterable[int]:
        if address in self._nursery:
            last = address - address % _ALIGNMENT
            first = max(last - _LARGEST_SMALL, self._nursery.start)
            words = np.frombuffer(self._view.read(first, last + _ALIGNMENT - first), f"<u{self._word}")
            words = words[:: _ALIGNMENT // self._word]
            could_be_vtable = (words > _PAGE) & ((words < self._nursery.start) | (words >= self._nursery.stop))
            return [first + _ALIGNMENT * int(index) for index in np.flatnonzero(could_be_vtable)[::-1]]
        if size := self._slot_size(address):
            offset = address % _BLOCK - self._first_slot
            return [address - offset % size] if offset >= 0 else []
        return self._large_starts(address)

    def moves_objects_at(self, address: int) -> bool:
        return address in self._nursery or bool(self._slot_size(address))

    def tenure(self, start: int) -> Hashable:
        return self._counts() if start in self._nursery else None

    def may_move_soon(self, start: int) -> bool:
        counts = self._counts()
        is_busy, is_compacting = self._minor.is_quick(counts), self._major.is_quick(counts.major_time)
        if start in self._nursery:
            return is_busy or sum(end - free for free, end in self._free_spans()) < len(self._nursery) // _LOW_ROOM
        return is_compacting

    def is_hurried(self, start: int) -> bool:
        counts = self._counts()
        if start in self._nursery:
            return self._minor_race.is_on(counts.minor_count + counts.major_count)
        return self._major_race.is_on(counts.major_count)

    def _counts(self) -> _Statistics:
        layout = layout_of(_Statistics)
        return layout.unpack(self._view.read(self._statistics, layout.size))

    def _free_spans(self) -> list[Span]:
        layout, spans = layout_of(_Fragment, self._view.arch), list[Span]()
        link = self._view.pointer(self._fragments)
        for _ in range(_MOST_FRAGMENTS):
            if not (address := link & ~3):  # the low bits mark one that is being taken out
                return spans
            fragment = layout.unpack(self._view.read(address, layout.size))
            if not self._nursery.start <= fragment.start <= fragment.free <= fragment.end <= self._nursery.stop:
                break
            spans.append(Span(fragment.free, fragment.end))
            link = fragment.next
        raise self._accessors.refusal(f"the list at 0x{self._fragments:X} is not that of the nursery's free parts")

    def _heads(self, blocks: Iterable[int]) -> tuple[Numbers, Numbers, Numbers]:
        """Return each block's head, its state, and the size of its slots, which is 0 for what is no block."""
        heads, offsets = rows_at(self._view, blocks, self._first_slot), self._block.offsets
        sizes, states = column(heads, offsets["object_size"], 2), column(heads, offsets["state"], 4)
        is_block = (sizes >= _SMALLEST) & (sizes <= _BLOCK // 2) & (sizes % _ALIGNMENT == 0) & (states <= _SWEEPING)
        is_block &= column(heads, offsets["size_index"], 2) < _MOST_SIZES
        return heads, states, sizes * is_block

    def _slot_size(self, address: int) -> int:
        """Return the size of the slots in the block around an address, or 0 if there is none.

        A write is refused for lying in a block, so this looks closer than a search needs to.
        """
        block = address - address % _BLOCK
        data = self._view.read_some(block, self._first_slot)
        if len(data) < self._first_slot:
            return 0
        head = self._block.unpack(data)
        size = head.object_size
        if not _SMALLEST <= size <= _BLOCK // 2 or size % _ALIGNMENT or head.state > _SWEEPING:
            return 0
        if not head.free_list:
            return size if self._is_object(block + self._first_slot) else 0
        is_slot = (head.free_list - block - self._first_slot) % size == 0 and 0 < head.free_list - block < _BLOCK
        return size if is_slot else 0

    def _in_blocks(self, addresses: Numbers) -> Numbers:
        blocks, numbers = blocks_of(addresses, _BLOCK)
        heads, states, sizes = self._heads(blocks.tolist())
        offsets, size = addresses & (_BLOCK - 1), sizes[numbers]
        is_slot = (size > 0) & (offsets >= self._first_slot) & (offsets + size <= _BLOCK)
        is_slot &= (offsets - self._first_slot) % np.maximum(size, 1) == 0
        is_marked = bit_is_set(heads, numbers, self._block.size, offsets // _ALIGNMENT)
        in_use: Numbers = is_slot & (is_marked | (states[numbers] < _CHECKING))
        return in_use

    def _large_starts(self, address: int) -> Iterable[int]:
        """Return what follows the likely sizes before an address in its section. Larger objects are not looked for."""
        section = address - address % _SECTION
        if not self._free_pages(section):
            return []
        words = np.frombuffer(self._view.read(section, _SECTION), f"<u{self._word}").astype(np.int64)
        starts = section + self._word * np.arange(3, len(words))
        sizes = np.where(words[1:-2] > _LARGEST_SMALL, words[1:-2], words[:-3])
        fits = (sizes > _LARGEST_SMALL) & (sizes < _SECTION) & (starts <= address) & (address < starts + sizes)
        found: list[int] = starts[fits & (words[2:-1] == 0) & (words[3:] > _PAGE)].tolist()
        return reversed(found)

    def _is_large(self, address: int) -> bool:
        """A large object follows its size and a word or two, somewhere in the first of its pages."""
        head = address - 2 * self._word
        if not (size := int.from_bytes(self._view.read_some(head, self._word), "little")):
            head -= self._word
            size = int.from_bytes(self._view.read_some(head, self._word), "little")
        if not _LARGEST_SMALL < size < 1 << 40 or not self._view.read_some(address + size - _ALIGNMENT, 1):
            return False
        if free_pages := self._free_pages(address - address % _SECTION):
            return not free_pages[head % _SECTION // _PAGE]
        # A larger one has a mapping of its own, which is empty before it, and is gone once it has died.
        before = self._view.read_some(head - head % _PAGE, head % _PAGE - self._word)  # but for a link to the next
        return size > _SECTION // 2 and not any(before)

    def _free_pages(self, section: int) -> bytes:
        """Return a section's byte for each page, or nothing if there is no section."""
        layout = layout_of(_Section, self._view.arch)
        size = layout.size + _SECTION // _PAGE
        data = self._view.read_some(section, size)
        return data[layout.size :] if len(data) == size and layout.unpack(data).map == section + layout.size else b""
