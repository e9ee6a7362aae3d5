"""Where compilers put bases and fields: the rules of GCC on Linux, of MinGW and of MSVC."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

from memscope_mcp.address import rounded_up
from memscope_mcp.formats.declarations.abi import Abi
from memscope_mcp.formats.declarations.tokens import refusal
from memscope_mcp.values.model import Type

MAX_ALIGNMENT = 8192


class Shape(NamedTuple):
    """A type, with what its place in another depends on."""

    type: Type
    size: int
    align: int
    required: int = 0  # an alignment that was asked for, which no packing lowers in MSVC
    base_size: int = 0  # how much of it a derived class keeps clear of
    has_vtable: bool = False
    is_plain: bool | None = True
    empties: int = 0  # a bit for each empty class within it; see `empties_of`
    depth: int = 0
    most_align: int = 0  # where debug information leaves the alignment open, it is from `align` up to this
    most_required: int = 0
    has_virtual_bases: bool = False
    is_end_open: bool = False  # `base_size` may be more, up to its size

    @property
    def is_align_open(self) -> bool:
        return self.most_align > self.align or self.most_required > self.required

    def least_aligned(self) -> "Shape":
        return self._replace(most_align=0, most_required=0)

    def most_aligned(self) -> "Shape":
        return self._replace(align=max(self.align, self.most_align), required=max(self.required, self.most_required))


class Slot(NamedTuple):
    """A field to be placed."""

    shape: Shape
    line: int
    is_named: bool
    packed: bool
    align: int  # 0 unless one was asked for
    bits: int | None
    place: int | None


class Plan(NamedTuple):
    line: int
    is_union: bool
    pack: int  # 0 without a `#pragma pack`
    packed: bool
    align: int
    has_virtuals: bool
    bases: Sequence[Shape]
    slots: Sequence[Slot]


class Layout(NamedTuple):
    bases: dict[int, int]  # offsets, by index
    fields: list[int]  # in bits
    size: int
    align: int
    required: int
    data_size: int  # without the padding that a derived class may use
    has_own_vtable: bool


def empties_of(name: str, is_empty: bool, parts: Sequence[Shape]) -> int:
    """Return a set of bits for a class and its parts. Two names may share a bit, which can only cause a refusal."""
    bits = 1 << zlib.crc32(name.encode(errors="replace")) % 4096 if is_empty else 0
    for part in parts:
        bits |= part.empties
    return bits


def lay_out(plan: Plan, abi: Abi) -> Layout:
    if abi.is_msvc:
        return _Msvc(plan, abi).run()
    return _Mingw(plan, abi).run() if abi.is_windows else _Gcc(plan, abi).run()


class _Placer:
    """Positions are in bits, and alignments in bytes."""

    def __init__(self, plan: Plan, abi: Abi) -> None:
        self.plan = plan
        self.abi = abi
        self.has_own_vtable = plan.has_virtuals and not any(base.has_vtable for base in plan.bases)
        self.bases: dict[int, int] = {}
        self.fields: list[int] = []
        self.next = 0
        self.end = 0
        self.align = 1

    def move_to(self, position: int) -> None:
        self.next = position
        self.end = max(self.end, position)

    def put(self, slot: Slot, align: int) -> int:
        """Give a field whole bytes, and return where they begin."""
        start = rounded_up(self.next, 8 * align) if slot.place is None else 8 * slot.place
        if start % (8 * align) == 0:
            self.align = max(self.align, align)
        self.move_to(start + 8 * slot.shape.size)
        return start


class _Gcc(_Placer):
    def run(self) -> Layout:
        plan = self.plan
        if plan.packed and (plan.bases or plan.has_virtuals or any(not slot.shape.is_plain for slot in plan.slots)):
            raise refusal(plan.line, "GCC and Clang differ on a packed class with C++ parts. Use #pragma pack(1).")
        if self.has_own_vtable:
            self.align = self._capped(self.abi.pointer_size)
            self.move_to(8 * self.abi.pointer_size)
        primary = next((index for index, base in enumerate(plan.bases) if base.has_vtable), None)
        for index in sorted(range(len(plan.bases)), key=lambda index: index != primary):
            self._put_base(index, plan.bases[index])
        for slot in plan.slots:
            if plan.is_union:
                self.next = 0
            self.fields.append(self._put_field(slot) if slot.bits is None else self._put_bits(slot, slot.bits))
        self._check_empty_bases()
        align, data_size = max(self.align, plan.align), rounded_up(self.end, 8) // 8
        least = max([data_size, 0 if plan.slots else 1, *(base.size for base in plan.bases if not base.base_size)])
        size = rounded_up(least, align)
        return Layout(self.bases, self.fields, size, align, 0, data_size, self.has_own_vtable)

    def _capped(self, align: int) -> int:
        return min(align, self.plan.pack or align)

    def _put_base(self, index: int, base: Shape) -> None:
        align = self._capped(base.align) if base.base_size else base.align
        self.align = max(self.align, align)
        self.bases[index] = rounded_up(self.next // 8, align) if base.base_size else 0
        if base.base_size:
            self.move_to(8 * (self.bases[index] + base.base_size))

    def _natural_align(self, slot: Slot) -> int:
        return 1 if slot.packed or self.plan.packed else self._capped(slot.shape.align)

    def _put_field(self, slot: Slot) -> int:
        return self.put(slot, max(self._natural_align(slot), self._capped(slot.align)))

    def _put_bits(self, slot: Slot, bits: int) -> int:
        unit, is_packed = 8 * slot.shape.align, slot.packed or self.plan.packed
        start = self.next
        straddles = start % unit + bits > 8 * slot.shape.size
        if slot.place is not None:
            start = 8 * slot.place
        elif not bits or (straddles and not is_packed and not self.plan.pack):
            start = rounded_up(start, unit)
        if slot.is_named and (self.plan.pack or not is_packed):
            self.align = max(self.align, self._capped(slot.shape.align))
        self.move_to(start + bits)
        return start

    def _check_empty_bases(self) -> None:
        """Two empty objects of one class may not share an address, and the rules that part them are left out here."""
        seen = 0
        for base in self.plan.bases:
            if seen & base.empties:
                raise refusal(self.plan.line, "it inherits one empty class twice. Leave the empty base out.")
            seen |= base.empties
        for slot in self.plan.slots:
            if seen & slot.shape.empties:
                raise refusal(slot.line, "this field has an empty class that is also a base. Leave that base out.")


class _Mingw(_Gcc):
    """As with MSVC, adjacent bit-fields share a whole unit of their type if their types have one size."""

    _unit_size = 0  # of the bit-field just before, if there is one
    _free_bits = 0

    def _put_field(self, slot: Slot) -> int:
        # GCC asks whether a field is aligned before it skips the rest of the unit, and then only aligns for the type.
        last_bit = self.next - self._free_bits
        seems_aligned = self._free_bits and slot.align and last_bit % (8 * self._capped(slot.align)) == 0
        self._unit_size = self._free_bits = 0
        if seems_aligned:
            self.align = max(self.align, self._capped(slot.align))
            slot = slot._replace(align=0)
        return super()._put_field(slot)

    def _put_bits(self, slot: Slot, bits: int) -> int:
        size, align = slot.shape.size, self._natural_align(slot)
        if bits or self._unit_size:
            self.align = max(self.align, align if bits else self._capped(slot.shape.align))
        if self.plan.is_union:
            self.move_to(bits)
            return 0
        if slot.place is not None:
            self.next, self._free_bits = 8 * slot.place, 0
        elif size != self._unit_size and (bits or self._unit_size):
            self.move_to(rounded_up(self.next, 8 * align))
            self._free_bits = 0
        if not bits:
            self._unit_size = self._free_bits = 0
            return self.next
        if bits > self._free_bits:
            self.move_to(self.next + 8 * size)
            self._unit_size, self._free_bits = size, 8 * size
        self._free_bits -= bits
        return self.next - self._free_bits - bits


class _Msvc(_Placer):
    def __init__(self, plan: Plan, abi: Abi, start: int = 0) -> None:
        super().__init__(plan, abi)
        self._pack = 1 if plan.packed else plan.pack if plan.pack <= abi.pointer_size else 0
        self._required = 0
        self._unit_size = 0  # of the bit-field just before, if there is one
        self._free_bits = 0
        self._start = start
        self.move_to(8 * start)

    def run(self) -> Layout:
        plan = self.plan
        if sum(bool(base.empties) for base in plan.bases) > 1:
            raise refusal(plan.line, "MSVC may pad between bases with empty classes. Leave the empty ones out.")
        for index in sorted(range(len(plan.bases)), key=lambda index: not plan.bases[index].has_vtable):
            self._put_base(index, plan.bases[index])
        for slot in plan.slots:
            if plan.is_union:
                self.next = 0
            self.fields.append(self._put_field(slot))
        if self.has_own_vtable:
            if not self._start:  # the pointer moves all else by a multiple of its alignment, which is only now known
                return _Msvc(plan, self.abi, rounded_up(self.abi.pointer_size, max(self.align, self._required))).run()
            self.align = max(self.align, self._capped(self.abi.pointer_size))
        data_size = rounded_up(self.end // 8, self._capped(self.align))
        required = max(self._required, plan.align)
        align = max(self.align, required)
        size = rounded_up(data_size, max(self._capped(align), required)) or (align if required else 1)
        return Layout(self.bases, self.fields, size, align, required, data_size, self.has_own_vtable)

    def _capped(self, align: int) -> int:
        return min(align, self._pack or align)

    def _put_base(self, index: int, base: Shape) -> None:
        self.align = max(self.align, self._capped(base.align))
        self._required = max(self._required, base.required)
        self.bases[index] = rounded_up(self.next // 8, max(self._capped(base.align), base.required))
        self.move_to(8 * (self.bases[index] + base.base_size))

    def _put_field(self, slot: Slot) -> int:
        shape = slot.shape
        required = max(slot.align, shape.required)
        align = max(1 if slot.packed else self._capped(shape.align), required)
        unit_size, self._unit_size = self._unit_size, shape.size if slot.bits else 0
        if slot.bits is None:
            self._required = max(self._required, required)
            return self.put(slot, align)
        if self.plan.is_union:
            self.move_to(8 * shape.size if slot.bits or unit_size else 0)
            return 0
        if not slot.bits:
            return self.put(slot._replace(shape=shape._replace(size=0)), align) if unit_size else self.next
        if unit_size != shape.size or slot.bits > self._free_bits or slot.place is not None:
            self.put(slot, align)
            self._free_bits = 8 * shape.size
        self._free_bits -= slot.bits
        return self.next - self._free_bits - slot.bits
