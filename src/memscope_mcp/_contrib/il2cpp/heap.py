"""The heap of Boehm's collector, versions 7 and 8, which tells an object from a mere copy of its first word.

Each block of 4 KiB holds objects of one size. An index of two levels leads from an address to its block's header.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Annotated, NamedTuple

from memscope_mcp._contrib.il2cpp.tables import LibraryData
from memscope_mcp.plugins.runtime import U8, At, Span, TargetView, Word, cached, layout_of

_BLOCK = 4096
_BOTTOM = 1024  # the blocks of one lower index
_TOP = {8: 2048, 4: 1024}  # by the size of a pointer. In 64 bits the upper index is a hash table
_IS_FREE = 4
_MAX_CHAIN = 16
_MAX_JUMPS = 256  # each of up to 16 MiB


class BlockHeader(NamedTuple):
    block: Annotated[Word, At(0x10, x86=0x08)]
    kind: U8
    flags: U8
    object_size: Word


class IndexEnd(NamedTuple):
    """What follows the headers' addresses in a lower index."""

    higher: Word
    lower: Word
    key: Word
    same_hash: Word  # only in 64 bits, where two keys can share a slot


class Heap:
    def __init__(self, view: TargetView, top: int) -> None:
        self._view = view
        self._top = top
        self._width = view.pointer_size
        self._indices: dict[int, int] = {}  # the lower ones by key. The collector never frees one

    @classmethod
    def found_in(cls, view: TargetView, data: LibraryData, known_object: int) -> "Heap | None":
        """Find the upper index, most of whose slots point to one empty lower index. It must lead to a known object."""
        width, slots = view.pointer_size, _TOP[view.pointer_size]
        key, read = known_object // _BLOCK // _BOTTOM, cached(view.read_some)
        for middle in data.middles_of_repeats(slots // 4):
            for place in range(middle - slots * width, middle + slots * width, width):
                heap = cls(view, place - key % slots * width)
                if key in heap._chain(key % slots, read) and heap.starts_object(known_object):
                    return heap
        return None

    def starts_object(self, address: int) -> bool:
        return any(self.objects_among([address]))

    def objects_among(self, addresses: Iterable[int]) -> Iterator[int]:
        """Yield those of some rising addresses at which the collector has placed an object."""
        block, size = -1, 0
        for address in addresses:
            offset = address % _BLOCK
            if address - offset != block:
                self._view.check()
                block, size = address - offset, self._object_size(address - offset)
            if size and offset % size == 0 and (offset == 0 or offset + size <= _BLOCK):
                yield address

    def slot_around(self, address: int) -> Span | None:
        """Return the room for one object that an address lies in. It may be free."""
        block = address - address % _BLOCK
        for _ in range(_MAX_JUMPS):
            if not 0 < (back := self._entry(block)) < _BLOCK:
                break
            block -= back * _BLOCK
        if not (size := self._object_size(block)):
            return None
        start = address - (address - block) % size
        return Span(start, start + size) if self.starts_object(start) else None

    def spans(self) -> list[Span]:
        """Return the stretches of address space that the heap has blocks in."""
        size, read = _BLOCK * _BOTTOM, cached(self._view.read_some)
        keys = {key for slot in range(_TOP[self._width]) for key in self._chain(slot, read)}
        return [Span(key * size, (key + 1) * size) for key in sorted(keys)]

    def _object_size(self, block: int) -> int:
        """Return the size of the objects that start in a block, or 0 if none does."""
        place, layout = self._entry(block), layout_of(BlockHeader, self._view.arch)
        if place < _BLOCK or len(data := self._view.read_some(place, layout.size)) < layout.size:
            return 0
        header = layout.unpack(data)
        return header.object_size if header.block == block and not header.flags & _IS_FREE else 0

    def _entry(self, block: int) -> int:
        """Return the address of a block's header, or within a large object how many blocks to go back, or 0."""
        read = self._view.read_some
        key, number = divmod(block // _BLOCK, _BOTTOM)
        if not (index := self._indices.get(key) or self._chain(key % _TOP[self._width], read).get(key)):
            return 0
        if key:  # the empty index has the key 0 too
            self._indices[key] = index
        return int.from_bytes(read(index + number * self._width, self._width), "little")

    def _chain(self, slot: int, read: Callable[[int, int], bytes]) -> dict[int, int]:
        """Return the lower indices in one slot of the upper, by their keys."""
        layout = layout_of(IndexEnd, self._view.arch)
        is_hashed = _TOP[self._width] * _BOTTOM * _BLOCK < 1 << 8 * self._width
        index = int.from_bytes(read(self._top + slot * self._width, self._width), "little")
        chain: dict[int, int] = {}
        for _ in range(_MAX_CHAIN if is_hashed else 1):
            if not index:
                break
            end = layout.unpack(read(index + _BOTTOM * self._width, layout.size).ljust(layout.size, b"\0"))
            chain.setdefault(end.key, index)
            index = end.same_hash
        return chain
